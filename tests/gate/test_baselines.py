"""Recording a baseline and gating on it, with the two tiny trained models."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from math import comb
from pathlib import Path

import numpy as np
import pytest
import torch

from pytest_vlprobust import InconclusiveError, InputError, RobustnessError, evaluate, load_data, load_model
from pytest_vlprobust.attacks import Inputs
from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.gate.baseline_file import ACCURACY, RADIUS, Baseline, Entry, save
from pytest_vlprobust.gate.paired_statistics import sign_flip_p
from pytest_vlprobust.gate.regression import Reference
from pytest_vlprobust.plugin.fixtures import GATE_RUNS
from pytest_vlprobust.tasks import task_named
from tests import tiny, toys
from tests.benchmarks.test_false_alarms import accuracy_pair, could_be_5_percent, entry, radius_pair, rates
from tests.tiny import scenes

FORMAT_1 = Path(__file__).parent / "baseline_format_1.json"
MARGIN = 'attack="margin", task="classification", eps="4/255", steps=4'
RADIUS_GATE = 'attack="radius", task="classification", eps="32/255", steps=3, targets=1'
ROBUST, PLAIN = f"--vlp-model={tiny.ROBUST}", f"--vlp-model={tiny.PLAIN}"
SAVE, COMPARE = "--vlp-save=base.json", "--vlp-compare=base.json"


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    load_model(tiny.PLAIN)  # pytester unloads what a test imports, and parts of torch cannot be imported twice.
    return scenes.write(tmp_path_factory.mktemp("scenes"), 8)


class Project:
    def __init__(self, pytester, labels):
        self.pytester, self.file = pytester, pytester.path / "base.json"
        pytester.makeini(f"[pytest]\nvlp_data = {labels}\n")

    def write(self, **gates):
        tests = [f"@vlp_robust({arguments})\ndef test_{name}(): ..." for name, arguments in gates.items()]
        self.pytester.makepyfile(**{"gates/test_gates": "\n".join(["from pytest_vlprobust import vlp_robust", *tests])})

    def run(self, *arguments, **outcomes):
        self.baselines = []
        result = self.pytester.runpytest(*arguments, plugins=[self])
        if outcomes:
            result.assert_outcomes(**outcomes)
        self.status = result.ret
        return result.stdout.str() + result.stderr.str()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item):
        self.baselines += [trial.baseline for trial in item.stash.get(GATE_RUNS, [])]

    @property
    def entries(self):
        return Baseline.read(self.file).entries


@pytest.fixture
def project(pytester, labels):
    return Project(pytester, labels)


@pytest.fixture
def recorded(project):
    project.write(margin=MARGIN)
    project.run(ROBUST, SAVE, passed=1)
    return project


def test_the_same_model_passes_under_another_name_seed_and_batch_size(recorded):
    recorded.write(renamed=MARGIN)
    recorded.run(ROBUST, COMPARE, "--vlp-seed=3", "--vlp-batch-size=3", passed=1)
    (found,) = recorded.baselines
    assert (found["mode"], found["loss"], found["same_weights"], found["regressed"]) == ("compared", 0, True, False)
    assert found["lines"][1].startswith("SAME WEIGHTS")
    assert found["lines"][2] == "the smallest detectable regression on 8 images is 62.5 points"


def test_a_weaker_model_fails_with_the_queries_that_newly_break(recorded):
    output = recorded.run(PLAIN, COMPARE, failed=1)
    (found,) = recorded.baselines
    assert json.loads(json.dumps(found)) == found
    assert (found["before"], found["after"], found["p_value"], found["same_weights"]) == (1, 0, 2**-8, False)
    assert found["newly_broken"] == [{"sample": each, "kind": "accuracy", "index": 0} for each in sample_ids(recorded)]
    assert (found["model"], found["asr"], found["curve"], found["clean_before"]) == (tiny.ROBUST, 0, [], 1)
    assert "docs/hardening.md" in output
    assert f"against the baseline of {tiny.ROBUST!r}, robust accuracy went from" in output
    assert "went from 100.0% to 0.0%: a loss of 100.0 points, over the limit of 2.0 points and beyond chance" in output
    assert f"8 queries newly break:\n  {sample_ids(recorded)[0]!r}" in output


def sample_ids(project):
    return list(project.entries[0].outcomes["accuracy"])


def test_the_marker_names_a_radius_baseline_beside_its_file(project):
    project.write(radius=f'{RADIUS_GATE}, baseline="shipped.json"')
    assert "there is no baseline at" in project.run(ROBUST, errors=1)
    assert project.status == pytest.ExitCode.INTERRUPTED
    project.run(ROBUST, "--vlp-save=gates/shipped.json", passed=1)
    assert project.baselines == [{"mode": "recorded", "measure": "radius", "lines": ["recorded, not gated"]}]
    assert "8 queries break at a smaller eps" in project.run(PLAIN, failed=1)
    project.run(PLAIN, SAVE, passed=1)
    project.run(PLAIN, COMPARE, passed=1)


def test_saving_drops_the_default_limit_alone_and_warns_of_a_saturated_baseline(project):
    project.write(default=MARGIN, given=f"{MARGIN}, max_asr=0.9")
    project.run(PLAIN, SAVE, passed=1, failed=1)
    assert project.baselines[0]["lines"][0] == "recorded, not gated"
    assert 'Use attack="radius"' in project.baselines[0]["lines"][1]
    assert "too weak to regress from" in project.run(ROBUST, COMPARE, failed=2)


def test_a_given_limit_applies_beside_the_baseline(recorded):
    """None of 8 is broken, but so few cannot show that the rate is under 20%."""
    recorded.write(estimate=f"{MARGIN}, max_asr=0.2", upper_end=f"{MARGIN}, max_asr=0.2, confidence=0.95")
    assert "at 95% confidence" in recorded.run(ROBUST, COMPARE, passed=1, failed=1)


def test_a_test_that_does_not_fit_fails_before_the_attack(recorded, monkeypatch, tmp_path):
    monkeypatch.setattr(Evaluation, "result", lambda self: pytest.exit("the attack ran"))
    cases = {
        "eps is '2/255' here and '4/255' in the baseline": MARGIN.replace("4/255", "2/255"),
        "steps is 5 here and 4 in the baseline": MARGIN.replace("steps=4", "steps=5"),
        "samples is 7 here and 8 in the baseline": f"{MARGIN}, samples=7",
        "attack is 'radius' here and 'margin' in the baseline": RADIUS_GATE,
        "the data's images or labels are not those": f"{MARGIN}, data={str(scenes.write(tmp_path, 8, seed=1))!r}",
        "8 images can detect, 62.5 points. It needs 50 images": f"{MARGIN}, max_regression=0.1",
        "It needs infinitely many images": f"{MARGIN}, max_regression=0",
    }
    recorded.write(**{f"case_{number}": gate for number, gate in enumerate(cases.values())})
    output = recorded.run(ROBUST, COMPARE, failed=len(cases))
    assert [message for message in cases if message not in output] == []


def test_a_file_keeps_other_entries_and_holds_one_model(project):
    project.write(margin=MARGIN, entailment=MARGIN.replace("classification", "entailment"))
    project.run(ROBUST, SAVE, "-k", "margin", passed=1)
    assert "1 recorded, 1 kept" in project.run(ROBUST, SAVE, "-k", "entailment", passed=1)
    before = project.file.read_bytes()
    assert "NOT RECORDED: a baseline holds one model" in project.run(PLAIN, SAVE, "-k", "margin", passed=1)
    assert (project.status, project.file.read_bytes()) == (pytest.ExitCode.TESTS_FAILED, before)
    project.run(PLAIN, SAVE, passed=2)
    assert (project.status, [each.model for each in project.entries]) == (pytest.ExitCode.OK, [tiny.PLAIN] * 2)


def test_two_models_in_one_run_are_not_recorded(project):
    project.write(one=MARGIN, other=f"{MARGIN}, samples=7, model={tiny.PLAIN!r}")
    assert "takes one --vlp-model" in project.run(ROBUST, PLAIN, SAVE)
    assert "a baseline holds one model, and this run tested" in project.run(ROBUST, SAVE)
    assert (project.status, project.file.exists()) == (pytest.ExitCode.TESTS_FAILED, False)


class Idle:
    def run(self, problem):
        return Inputs(images=problem.images)


def test_a_result_with_doubts_or_poor_clean_accuracy_is_not_recorded(project, tmp_path):
    labels = scenes.write(tmp_path, 8)
    content = json.loads(labels.read_text())
    content["samples"][0]["label"] = content["samples"][1]["label"]
    labels.write_text(json.dumps(content))
    idle = f'attack=__import__("sys").modules[{__name__!r}].Idle(), task="classification"'
    project.write(poor=f"{MARGIN}, min_clean=1.0, data={str(labels)!r}", doubtful=idle)
    output = project.run(ROBUST, SAVE, failed=2)
    assert "too poor to judge" in output
    assert "the attack changed no image" in output
    assert not project.file.exists()


def test_comparing_while_saving_never_records_a_regression(recorded):
    before = recorded.file.read_bytes()
    recorded.run(PLAIN, SAVE, COMPARE, failed=1)
    assert recorded.file.read_bytes() == before


CELLS = "--vlp-model=py:tests.gate.test_baselines:cells:{}".format
CELLS_GATE = 'attack="radius", direction="TR", eps="48/255"'


def cells(fragility):
    return toys.Cells(float(fragility))


def blind_to_three():
    return toys.Cells(1.2, back=lambda cells: torch.cat([cells[:, :3] - 1, cells[:, 3:]], 1))


@pytest.fixture
def on_cells(project):
    project.pytester.makeini("[pytest]")
    project.pytester.makeconftest("from tests import toys\ndef pytest_vlp_load_data(): return toys.cells_data()")
    project.write(radius=f"{CELLS_GATE}, data='cells'")
    project.run(CELLS(1.2), SAVE, passed=1)
    return project


@pytest.mark.parametrize(
    "options",
    [(COMPARE, SAVE), ("-o", "vlp_save=base.json"), ("-o", f"addopts={SAVE}")],
    ids=["both", "ini", "addopts"],
)
def test_a_baseline_rises_by_itself_and_never_drifts_down(on_cells, options):
    before = on_cells.file.read_bytes()
    assert "weaker than its baseline, which stays" in on_cells.run(CELLS(1.28), *options, passed=1)
    assert (on_cells.status, on_cells.file.read_bytes()) == (pytest.ExitCode.OK, before)
    on_cells.run(CELLS(1.38), *options, failed=1)
    assert on_cells.file.read_bytes() == before
    output = on_cells.run(CELLS(1), *options, passed=1)
    assert ("a gain of" in output, "within the limit" in output) == (True, False)
    on_cells.run(CELLS(1.2), COMPARE, failed=1)
    on_cells.run(CELLS(3), SAVE, passed=1)
    on_cells.run(CELLS(3), COMPARE, passed=1)


def test_no_loss_reaches_a_second_file_either(on_cells):
    other = on_cells.pytester.path / "other.json"
    on_cells.run(CELLS(1.28), COMPARE, "--vlp-save=other.json", passed=1)
    assert other.read_bytes() == on_cells.file.read_bytes()
    on_cells.run(CELLS(1), "--vlp-save=other.json", passed=1)
    higher = other.read_bytes()
    assert "which stays" in on_cells.run(CELLS(1.1), COMPARE, "--vlp-save=other.json", passed=1)
    assert other.read_bytes() == higher


def test_saving_in_the_ini_file_leaves_the_markers_baseline_in_force(on_cells):
    on_cells.write(radius=f"{CELLS_GATE}, data='cells', baseline='../base.json'")
    before = on_cells.file.read_bytes()
    for path in ("base.json", "other.json"):
        on_cells.run(CELLS(3), "-o", f"vlp_save={path}", failed=1)
    assert on_cells.file.read_bytes() == before


def test_radii_of_an_earlier_search_must_be_recorded_again_and_the_rest_applies(project, labels):
    # The scenes are written afresh, and their bytes differ between Pillow's releases.
    recorded = Baseline.read(FORMAT_1).entries[0].settings["data"]
    project.file.write_text(
        FORMAT_1.read_text().replace(recorded, task_named("classification").fingerprint(load_data(labels)))
    )
    project.write(margin=MARGIN, radius=RADIUS_GATE)
    output = project.run(ROBUST, COMPARE, passed=1, failed=1)
    assert "earlier version of that attack, so its figures are not comparable. Record it again" in output
    assert "is 2 here" not in output
    project.run(ROBUST, SAVE, passed=2)
    assert [each.settings["revision"] for each in project.entries] == [1, 2]
    project.run(ROBUST, COMPARE, passed=2)


def test_saving_on_the_command_line_sets_aside_the_ini_files_comparison(project):
    project.write(margin=MARGIN)
    project.run(ROBUST, "-o", "vlp_compare=base.json", SAVE, passed=1)
    project.run(PLAIN, "-o", "vlp_compare=base.json", failed=1)


@pytest.mark.slow
def test_workers_record_what_one_process_does(project):
    project.write(seven=f"{MARGIN}, samples=7", eight=MARGIN)
    project.run(ROBUST, "--vlp-save=alone.json", passed=2)
    project.run(ROBUST, SAVE, "-n2", passed=2)
    assert project.file.read_bytes() == (project.pytester.path / "alone.json").read_bytes()
    assert "bar 0.025" in project.run(PLAIN, COMPARE, "-k", "eight", failed=1)


@pytest.mark.parametrize("option", [SAVE, COMPARE])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "is damaged"),
        (lambda text: text.replace('"robust"', '"nan"'), "is damaged"),
        (lambda text: '{"format": 1, "results": []}', "is not a baseline"),
        (lambda text: '{"format": 2}', "Upgrade pytest-vlprobust"),
    ],
)
def test_a_bad_file_stops_the_run_at_its_start(project, option, damage, message):
    project.file.write_text(damage(FORMAT_1.read_text()))
    assert message in project.run(ROBUST, option)
    assert project.status == pytest.ExitCode.USAGE_ERROR


def test_a_missing_file_stops_the_run_at_its_start(project):
    assert "there is no baseline at" in project.run(ROBUST, COMPARE)
    assert project.status == pytest.ExitCode.USAGE_ERROR


def test_format_1_opens():
    by_measure = {each.measure: each for each in Baseline.read(FORMAT_1).entries}
    assert by_measure[ACCURACY].radii("accuracy")["scene-0-0000"] == [np.inf]
    assert all(0 < radius < 32 / 255 for (radius,) in by_measure[RADIUS].radii("accuracy").values())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file size limits")
@pytest.mark.parametrize(("on_signal", "status"), [("SIG_IGN", 1), ("SIG_DFL", -25)], ids=["no room", "killed"])
def test_a_write_that_stops_halfway_leaves_the_baseline_whole(tmp_path, on_signal, status):
    """Past a file size limit the kernel refuses the write, as on a full disk, or else kills the process."""
    path = tmp_path / "base.json"
    path.write_bytes(FORMAT_1.read_bytes())
    script = f"""
import pathlib, resource, signal
from pytest_vlprobust.gate.baseline_file import Baseline, save
path = pathlib.Path("base.json")
signal.signal(signal.SIGXFSZ, signal.{on_signal})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
save(path, Baseline.read(path).entries)
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "cannot write base.json" in done.stderr) == (status, status == 1)
    assert path.read_bytes() == FORMAT_1.read_bytes()


def test_runs_that_save_at_once_lose_no_entry(tmp_path):
    first = Baseline.read(FORMAT_1).entries[0]
    entries = [[replace(first, settings=first.settings | {"k": k})] for k in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(partial(save, tmp_path / "base.json"), entries))
    assert len(Baseline.read(tmp_path / "base.json").entries) == 8


def test_check_gates_on_a_baseline_outside_pytest(tmp_path):
    run = partial(evaluate, data=scenes.dataset(8), attack="margin", eps="4/255", steps=4)
    shipped, weaker, path = run(tiny.ROBUST), run(tiny.PLAIN), tmp_path / "base.json"
    save(path, [Entry.of(shipped)])
    shipped.check(baseline=path)
    with pytest.raises(RobustnessError, match=r"(?s)R@1 robust accuracy went from 100.*\(IR\) '\w+"):
        weaker.check(baseline=str(path), max_regression=0.75)
    with pytest.raises(InconclusiveError):
        replace(shipped, doubts=("the gradient is cut",)).check(baseline=path)
    with pytest.raises(InputError, match="Give baseline=FILE too"):
        shipped.check(max_regression=0.1)


def compare(measure, before, after, max_regression=None):
    before, after = (entry(measure, {"TR@1": np.array(words.split())[:, None]}) for words in (before, after))
    return Reference(before, 1, max_regression).compare(after)


@pytest.mark.parametrize(
    ("measure", "before", "after", "loss", "regressed"),
    [
        (ACCURACY, "robust " * 10, "wrong " * 5 + "robust " * 5, 0.5, True),
        (ACCURACY, "robust " * 10, "broken " * 4 + "robust " * 6, 0.4, False),
        (ACCURACY, "robust " * 400, "broken " * 8 + "robust " * 392, 0.02, False),
        (ACCURACY, "robust " * 400, "broken " * 9 + "robust " * 391, 0.0225, True),
        (RADIUS, "1 2 3 4 5", "0.8 1.6 2.4 3.2 4", 0.2, True),
        (RADIUS, "1 2 3 4 5", "0.95 1.9 2.85 3.8 4.75", 0.05, False),
        (RADIUS, "1 1 1 1 1", "2 2 2 2 2", -1, False),
        (RADIUS, "robust " * 5, "4 " * 5, 0.5, True),
        (RADIUS, "1 " * 10, "wrong " * 5 + "1 " * 5, 0.75, True),
        (RADIUS, "0.001 1 1 1 1", "wrong 1 1 1 1", 1 - 0.5**0.2, False),
    ],
)
def test_a_regression_is_over_the_limit_and_beyond_chance(measure, before, after, loss, regressed):
    found = compare(measure, before, after)
    assert (found.loss, found.regressed) == (pytest.approx(loss), regressed)


@pytest.mark.parametrize(
    ("before", "after", "needed"),
    [
        ("1 " * 8, "0.3 0.4 0.4 1 1.1 1.1 1 1.1", 21),
        ("1 " * 36, "wrong " * 4 + "1 " * 32, 56),
        ("1 " * 8, "0.95 " * 8, None),
        ("1 " * 8, "0.8 " * 8, None),
    ],
)
def test_a_loss_over_the_limit_but_within_chance_says_how_many_samples_would_settle_it(before, after, needed):
    assert compare(RADIUS, before, after).samples_to_settle == needed
    if needed:
        times = -(-needed // len(before.split()))
        assert compare(RADIUS, f"{before} " * times, f"{after} " * times).regressed


def test_a_few_images_that_go_wrong_when_clean_are_no_verdict(on_cells):
    output = on_cells.run("--vlp-model=py:tests.gate.test_baselines:blind_to_three", COMPARE, failed=1)
    assert "no verdict: " in output
    assert re.search(
        r"inconclusive: against the baseline .* but within chance.*\nabout \d+ samples would settle it", output
    )


def test_one_images_captions_count_once():
    before, after = np.full((8, 10), "robust"), np.full((8, 10), "robust")
    after[0] = "broken"
    assert Reference(entry(ACCURACY, {"IR@1": before}), 1).compare(entry(ACCURACY, {"IR@1": after})).p_value == 0.5


def test_sharing_the_false_alarms_can_leave_too_few_images():
    eight = entry(RADIUS, {"TR@1": np.full((8, 1), "1")})
    assert Reference(eight, 12).flaw() is None
    assert "9 images must get worse" in Reference(eight, 13).flaw()
    assert "It needs 67 images" in Reference(eight, 1, 0.02).flaw()


@pytest.mark.parametrize("images", [7, 18])
def test_the_p_value_is_that_of_flipping_every_sign(images):
    losses = np.random.default_rng(0).normal(0.5, 1, images)
    totals = np.array(list(product((1, -1), repeat=images)), dtype=np.int8) @ losses
    exact = np.mean(totals >= losses.sum() - 1e-9)
    assert sign_flip_p(losses.tolist()) == pytest.approx(exact, abs=0 if images == 7 else 0.01)


@pytest.mark.parametrize("flips", [8, 16, 25, 40, 60])
def test_false_alarms_summed_over_every_way_that_queries_can_flip(flips):
    before = "robust " * 200 + "broken " * 200
    rate = 0
    for lost in range(flips + 1):
        gained = flips - lost
        after = "broken " * lost + "robust " * (200 - lost + gained) + "broken " * (200 - gained)
        rate += compare(ACCURACY, before, after, max_regression=0).regressed * comb(flips, lost) / 2**flips
    assert 0.02 < rate <= 0.05


def test_simulated_false_alarms_and_power():
    assert could_be_5_percent(rates(partial(accuracy_pair, images=400, loss=0), 200)["failed"], 200)
    assert rates(partial(accuracy_pair, images=400, loss=0.1), 100)["failed"] >= 0.95
    assert rates(partial(radius_pair, images=8, loss=0), 200)["passed"] >= 0.95
    assert rates(partial(radius_pair, images=8, loss=0.2), 200)["failed"] >= 0.9
    assert rates(partial(radius_pair, images=8, loss=0.3, scatter=0.3), 200)["passed"] <= 0.05
