"""The marker, the fixtures and the options, through real pytest runs."""

import json
import re
import subprocess
import sys
import time

import pytest
import torch

from pytest_vlprobust import evaluate
from pytest_vlprobust.attacks import Inputs
from pytest_vlprobust.plugin.options import OPTIONS
from tests import tiny, toys
from tests.tiny import scenes

TOY = "py:tests.toys:Linear"
WEAK = 'attack="pgd", target="logit", eps="12/255"'
HOLDS = 'attack="pgd", target="logit", eps="1/255"'
CONFTEST = """
from tests import toys

def pytest_vlp_load_data(spec):
    return toys.data() if spec == "toys" else None
"""


@pytest.fixture
def run(pytester, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    pytester.makeconftest(CONFTEST)

    def run(source, *arguments, model=TOY, data="toys"):
        pytester.makepyfile(test_it="import pytest\nfrom pytest_vlprobust import vlp_robust\n" + source)
        options = [f"--vlp-{name}={value}" for name, value in (("model", model), ("data", data)) if value]
        outcome = pytester.runpytest(*options, "--vlp-json=out.json", "-rA", *arguments)
        report = pytester.path / "out.json"
        outcome.records = json.loads(report.read_text())["results"] if report.exists() else None
        return outcome

    return run


def gate(arguments, parameters="", body="..."):
    return f"@vlp_robust({arguments})\ndef test_gate({parameters}):\n    {body}\n"


def test_a_weak_model_fails_in_the_call_and_the_message_explains(run):
    outcome = run(gate(WEAK))
    outcome.assert_outcomes(failed=1, errors=0)
    outcome.stdout.fnmatch_lines(
        [
            "attack success rate 100% (12 of 12) is over the limit of 50%",
            "*TR@1: clean 100%, adversarial 0%, drop 100 points, ASR 100% (95% interval 76% to 100%)",
            "*retrieved instead: *",
            "What to do next:",
            "*docs/hardening.md*",
            "*= robustness =*",
        ]
    )
    (record,) = outcome.records
    assert record.items() >= {"test": f"test_it.py::test_gate[{TOY}]", "passed": False, "eps": "12/255"}.items()
    assert list(record["metrics"]) == ["TR@1", "TR@5", "TR@10", "IR@1", "IR@5", "IR@10"]


def test_a_pass_under_a_published_attack_suggests_auto(run):
    outcome = run(gate(HOLDS))
    outcome.assert_outcomes(passed=1, warnings=0)
    outcome.stdout.fnmatch_lines(['*attack="auto"*'])


def test_the_body_may_assert_more_and_the_gate_still_applies(run):
    run(gate(HOLDS, "vlp_result", "assert vlp_result.asr < 0")).assert_outcomes(failed=1)
    run(gate(WEAK, "vlp_result", "assert vlp_result.asr > 0")).assert_outcomes(failed=1)
    run(gate(HOLDS, "vlp_result", "assert vlp_result.metrics['IR@1'].clean == 1")).assert_outcomes(passed=1)


def test_lists_models_and_stacked_markers_make_one_test_each(run):
    source = '@vlp_robust(attack="margin", eps="3/255")\n' + gate('attack=["pgd", "fgsm"], eps=[1/255, "2/255"]')
    outcome = run(source, "--collect-only", "-q", "--vlp-model=other")
    found = {line.partition("[")[2][:-1] for line in outcome.outlines if "::" in line}
    names = ["margin-3/255", "pgd-1/255", "pgd-2/255", "fgsm-1/255", "fgsm-2/255"]
    assert found == {f"{model}-{name}" for model in (TOY, "other") for name in names}


@pytest.mark.parametrize(
    "source",
    [
        f"@pytest.mark.vlp_robust({WEAK})\ndef test_gate(): ...",
        f"pytestmark = vlp_robust({WEAK})\ndef test_gate(): ...",
        f"@vlp_robust({WEAK})\nclass TestIt:\n    def test_gate(self): ...",
        f"import unittest\nclass T(unittest.TestCase):\n    @vlp_robust({WEAK})\n    def test_gate(self): ...",
        f"@pytest.mark.parametrize('x', [pytest.param(1, marks=vlp_robust({WEAK}))])\ndef test_gate(x): ...",
        f"@pytest.mark.parametrize('x', [pytest.param(1, marks=vlp_robust({WEAK}))])\n" + gate(HOLDS, "x"),
    ],
    ids=["raw", "module", "class", "unittest", "param", "param-and-marker"],
)
def test_a_marker_is_judged_wherever_it_is(run, source):
    outcome = run(source)
    outcome.assert_outcomes(failed=1)
    outcome.stdout.fnmatch_lines(["attack success rate 100%*"])


def test_a_marked_test_whose_attack_never_ran_fails(run):
    outcome = run(
        gate(HOLDS)
        .replace("@vlp_robust", "#")
        .replace("()", "(request)")
        .replace("...", "request.applymarker(vlp_robust())")
    )
    outcome.assert_outcomes(failed=1)
    outcome.stdout.fnmatch_lines(["*its attack never ran*"])


def test_a_test_with_no_verdict_fails_and_keeps_its_entry(run, pytester):
    pytester.makepyfile(
        broken="""
        from tests import toys
        class Cut(toys.Linear):
            def encode_image(self, images):
                return super().encode_image(images.detach())
        """
    )
    outcome = run(gate(HOLDS), model="py:broken:Cut")
    outcome.assert_outcomes(failed=1)
    assert [(each["passed"], each["asr"]) for each in outcome.records] == [(False, None)]
    measured = "def test_it(vlp_evaluate):\n    vlp_evaluate(words=0, max_steps=2, eps='1/255')"
    run(measured, model="py:broken:Cut").stdout.fnmatch_lines(["inconclusive: the gradient is cut*"])


def test_a_task_that_the_model_cannot_do_is_an_error_unless_the_test_opts_out(run, tmp_path):
    data = scenes.write(tmp_path, 4)
    run(gate('task="entailment"'), data=data).assert_outcomes(errors=1)
    outcome = run(gate('task="entailment", skip_unsupported=True'), data=data)
    outcome.assert_outcomes(skipped=1)
    outcome.stdout.fnmatch_lines(["*Linear cannot do entailment*"])
    assert outcome.ret == pytest.ExitCode.TESTS_FAILED


def test_a_run_with_all_our_tests_skipped_fails_and_one_with_some_does_not(run):
    skipped = "def test_other(): ...\n@pytest.mark.skip\n" + gate(WEAK).replace("test_gate", "test_skipped")
    assert run(skipped).ret == pytest.ExitCode.TESTS_FAILED
    assert run(skipped + gate(HOLDS)).ret == pytest.ExitCode.OK


def test_xfail_can_name_a_weak_model(run):
    run("@pytest.mark.xfail(raises=AssertionError, strict=True)\n" + gate(WEAK)).assert_outcomes(xfailed=1)


@pytest.mark.parametrize(
    ("marker", "option", "ini", "limit"),
    [
        (None, None, None, 0.5),
        (None, None, 0.6, 0.6),
        (None, 0.7, 0.6, 0.7),
        (0.8, 0.7, 0.6, 0.8),
        (0, 0.7, None, 0),
        ({TOY: 0.3}, 0.7, None, 0.3),
        ({"another": 0.3, "*": 0.4}, 0.7, None, 0.4),
        ({"another": 0.3, "*": None}, 0.7, None, 0.7),
        ({"another": 0.3, "*": None}, None, None, 0.5),
    ],
)
def test_the_marker_beats_the_command_line_which_beats_the_ini_file(run, pytester, marker, option, ini, limit):
    pytester.makeini("[pytest]\n" + (f"vlp_max_asr = {ini}" if ini else ""))
    outcome = run(gate(f"{WEAK}, max_asr={marker}"), *[f"--vlp-max-asr={option}"] * bool(option))
    outcome.stdout.fnmatch_lines([f"*is over the limit of {limit:.0%}"])


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML settings came with pytest 9")
def test_options_come_from_the_ini_file(run, pytester):
    values = {"model": [TOY], "data": ["toys"], "samples": 3, "seed": 5, "batch_size": 2, "precision": "fp32"}
    pytester.makepyprojecttoml("[tool.pytest]\n" + "".join(f"vlp_{k} = {json.dumps(v)}\n" for k, v in values.items()))
    (record,) = run(gate(HOLDS), model=None, data=None).records
    assert (record["metrics"]["TR@1"]["queries"], record["provenance"]["seed"], record["provenance"]["batch_size"]) == (
        3,
        5,
        2,
    )


def test_the_docs_list_every_option(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "configuration.md").read_text()
    assert [name for name in OPTIONS if f"`--vlp-{name.replace('_', '-')}" not in page] == []


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ("eps=8", [], "*Did you mean 8/255?*"),
        ("eps='a bit'", [], "*is not a number*"),
        ("max_asr=50", [], "*Did you mean 0.5?*"),
        ("max_asr=1", [], "*no result could fail*"),
        ("eps=0, words=0", [], "*no result could fail*"),
        ("attack='co-attack'", [], "*Did you mean 'coattack'?*"),
        ("attack='pgd', step=3", [], "*Did you mean 'steps'?*"),
        ("attack='pgd', steps=0", [], "*steps=0 must be*"),
        ("attack='pgd', step_size=1.25", [], "*Did you mean 1.25/255?*"),
        ("attack='margin', eps=0", [], "*with eps=0 and no words to change, margin attacks nothing*"),
        ("attack='bert-attack', words=0", [], "*with no words to change, bert-attack attacks nothing*"),
        ("max_regression=0.1", [], "*Give baseline=FILE too*"),
        ("max_asr={'sigilp': 0.1}", [], "*no entry for the model 'py:tests.toys:Linear'. Its keys are: 'sigilp'*"),
        ("max_asr={}", [], "*no entry for the model*"),
        ("attack='radius', min_radius='1/255', max_asr={'*': 0.1}", [], "*in place of max_asr*"),
        ("model=''", [], "*each take a spec*"),
        ("", ["--vlp-compare="], "*--vlp-compare was given no value*"),
        ("", ["--vlp-model=retrieval="], "*--vlp-model was given no value*"),
        ("", ["-o", "vlp_max_ars=0.1"], "*Did you mean 'vlp_max_asr'?*"),
        ("", ["-o", "vlp-max-asr=0.1"], "*Did you mean 'vlp_max_asr'?*"),
        ("attack=[]", [], "*empty list*"),
        ("attack='radius'", [], "*no default limit*"),
        ("task='retreival'", [], "*Did you mean 'retrieval'?*"),
        ("model='sigilp'", [], "*Did you mean 'siglip'?*"),
        ("model='albef:nowhere.pth'", [], "*nowhere.pth*"),
        ("data='nowhere.json'", [], "*nowhere.json*"),
        ("", ["--vlp-max-asr=50"], "*Did you mean 0.5?*"),
        ("", ["--vlp-precision=half"], "*unknown precision*"),
        ("", [f"--vlp-device=cuda:{torch.cuda.device_count()}"], "*is not available on this machine*"),
    ],
)
def test_bad_input_gets_one_message_and_no_traceback(run, arguments, options, message):
    outcome = run(gate(arguments, body="raise SystemExit('the test ran')"), *options)
    assert outcome.ret != pytest.ExitCode.OK
    output = pytest.LineMatcher(outcome.outlines + outcome.errlines)
    output.fnmatch_lines([message])
    for sign in ("*Traceback*", "*.py:[0-9]*: *", "E  *", "*the test ran*"):
        output.no_fnmatch_line(sign)


def test_there_is_no_default_model(run):
    outcome = run(gate(HOLDS), model=None)
    outcome.assert_outcomes(errors=1)
    outcome.stdout.fnmatch_lines(["*Pass --vlp-model=SPEC*"])


def test_a_conftest_may_override_the_fixtures(run, pytester):
    pytester.makeconftest(
        """
        import pytest
        from tests import toys

        @pytest.fixture(scope="session")
        def vlp_model():
            return toys.Linear()

        @pytest.fixture(scope="session")
        def vlp_data():
            return [(toys.photo(n), [f"item {n}"]) for n in range(5)]
        """
    )
    (record,) = run(gate(WEAK), model=None, data=None).records
    assert (record["test"], record["model"], record["metrics"]["TR@1"]["queries"]) == (
        "test_it.py::test_gate",
        "Linear",
        5,
    )


def test_each_task_gets_its_own_model_and_data(run, tmp_path):
    source = gate(HOLDS) + gate('attack="fgsm", task="entailment", eps="1/255"').replace("test_gate", "test_entailment")
    source += "def test_both(vlp_evaluate):\n    vlp_evaluate(attack='fgsm', task='entailment')\n"
    source += "    vlp_evaluate(attack='fgsm')"
    outcome = run(source, f"--vlp-model=entailment={tiny.ROBUST}", f"--vlp-data=entailment={scenes.write(tmp_path, 4)}")
    outcome.assert_outcomes(passed=3)
    assert {(each["task"], each["model"]) for each in outcome.records} == {
        ("retrieval", TOY),
        ("entailment", tiny.ROBUST),
    }


def test_hooks_add_models_and_attacks(run, pytester):
    pytester.makeconftest(
        CONFTEST
        + """
from dataclasses import dataclass
from pytest_vlprobust.attacks import Inputs

@dataclass
class Brighten:
    by: ImportedOnlyForTypeChecking = 1.0
    def run(self, problem):
        return Inputs(problem.images + self.by * problem.eps)

def pytest_vlp_attacks():
    return {"brighten": Brighten}

def pytest_vlp_load_model(spec):
    return toys.Linear() if spec == "zoo" else None
"""
    )
    outcome = run(gate('attack="brighten", by=0.5'), model="zoo")
    outcome.assert_outcomes(passed=1)
    assert outcome.records[0]["settings"]["options"] == {"by": 0.5}


def test_an_unused_plugin_imports_nothing_heavy_and_prints_nothing(pytester):
    heavy = ("torch", "transformers", "numpy", "PIL", "pytest_vlprobust.spec", "pytest_vlprobust.plugin.report_writer")
    pytester.makepyfile(f"import sys\ndef test_light():\n    assert not sys.modules.keys() & set({heavy})")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:benchmark"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(finished.stdout.splitlines()) == 2
    assert not finished.stderr


def test_one_long_batch_shows_that_it_is_still_running(monkeypatch, capsys):
    monkeypatch.setattr("pytest_vlprobust.progress.SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("pytest_vlprobust.progress.TICK_SECONDS", 0.01)

    class Slow:
        def run(self, problem):
            time.sleep(0.3)
            return Inputs()

    evaluate(toys.Linear(), toys.data(), attack=Slow())
    assert "Slow on retrieval: case 0 of 12, 00:00 so far" in capsys.readouterr().err


@pytest.mark.parametrize("on_a_terminal", [False, True])
@pytest.mark.parametrize("attack", [{"attack": "pgd", "steps": 6}, {"attack": "square", "queries": 6}])
def test_progress_counts_the_steps_within_a_batch(monkeypatch, capsys, attack, on_a_terminal):
    for name, seconds in (("SECONDS_BETWEEN_LINES", 0), ("QUIET_SECONDS", 0), ("TICK_SECONDS", 0.01)):
        monkeypatch.setattr(f"pytest_vlprobust.progress.{name}", seconds)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_a_terminal)

    class Slow(toys.Linear):
        def encode_image(self, images):
            time.sleep(0.06)
            return super().encode_image(images)

    evaluate(Slow(), toys.data(), eps="1/255", words=0, direction="TR", **attack)
    assert len(set(re.findall(r"(?:0/12|case 0 of 12).*?step (\d) of this batch", capsys.readouterr().err))) > 1


def test_long_work_prints_the_time_left(run, monkeypatch):
    monkeypatch.setattr("pytest_vlprobust.progress.SECONDS_BETWEEN_LINES", 0)
    lines = []
    monkeypatch.setattr("pytest_vlprobust.progress.print", lambda text, **_: lines.append(text), raising=False)
    run(gate(HOLDS), "--vlp-batch-size=4")
    assert any("pgd on retrieval: case 4 of 12" in line and line.endswith("left") for line in lines)
