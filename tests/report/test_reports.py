"""The terminal table, JSON, JUnit, Markdown and the export, from real runs."""

import json
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import torchvision  # noqa: F401  # pytester unloads what a run imports, and this cannot be imported twice.
from markdown_it import MarkdownIt
from PIL import Image

from pytest_vlprobust.report.markdown import markdown_report
from pytest_vlprobust.report.records import Findings
from tests import tiny

pytestmark = pytest.mark.slow
FORMAT_1 = Path(__file__).with_name("report_format_1.json")
MARKUP = "<img src=x onerror=alert(1)>|`[a](b)`</details>]]>&amp;"
CONTROLS, SPELT_OUT = "\x1b[2J\x00\u202e\n", r"\x1b[2J\x00\u202e\n"
TIMES_AND_ADDRESSES = r'"seconds": [^,]+|<time>.*</time>| at 0x\w+'
REPORTS = ("--vlp-json=r.json", "--vlp-html=r.html", "--vlp-export=out", "--junitxml=r.xml")

# A dual encoder simple enough to score again in NumPy: an image's embedding is its mean colour less grey.
CONFTEST = f"""
import sys
import pytest

COLOURS = ("red", "green", "blue")

@pytest.fixture(scope="session")
def vlp_model():
    import torch

    class Colours(torch.nn.Module):
        image_size = 8
        notes = ["a note " + {MARKUP + CONTROLS!r} + chr(0xD800)]

        def encode_image(self, pixels):
            return pixels.mean((2, 3)) - 0.5

        def encode_text(self, texts):
            return torch.tensor([[0.01 + text.split().count(name) for name in COLOURS] for text in texts])

    return Colours()

@pytest.fixture(scope="session")
def vlp_data():
    from PIL import Image
    from pytest_vlprobust import Dataset, Sample

    odd, colours = {MARKUP + CONTROLS!r}, [(131, 128, 128), (128, 133, 128), (128, 128, 150)]
    samples = [
        Sample(f"../../{{name}}{{odd}}", Image.new("RGB", (8, 8), colour), (f"a {{name}} {{odd}}",), label=name)
        for name, colour in zip(COLOURS, colours)
    ]
    return Dataset(samples, name=odd + chr(0xDC80), templates=["a {{}} one"])

def pytest_unconfigure(config):
    if config.getoption("numprocesses") and not hasattr(config, "workerinput"):
        print("controller imported torch:", "torch" in sys.modules)
"""

SUITE = f"""
import pytest
from hypothesis import Phase, given, settings, strategies
from pytest_vlprobust import RobustnessError, evaluate, vlp_robust
from pytest_vlprobust.attacks.base import Inputs, Traits

class Recolour:
    name = "recolour" + {MARKUP!r} + chr(0xD800)

    def run(self, problem):
        return Inputs(texts=[[text.replace("a red", "a blue") for text in texts] for texts in problem.texts])

class Invert:
    name = "invert(strength=1.0) >> brighten(by=0.0, in_every_channel=True)"
    traits = Traits(family="corruption", changes_text=False)

    def run(self, problem):
        return Inputs(images=1 - problem.images)

@vlp_robust(attack="margin", eps=["1/255", "4/255"], direction="TR", min_clean=0.5)
def test_margin(): ...

@vlp_robust(attack="radius", eps="16/255", min_radius="1/255", task="classification")
def test_radius(): ...

@pytest.mark.parametrize("name", [{MARKUP + CONTROLS!r} + chr(0xD800)])
@vlp_robust(attack=Recolour(), direction="IR", max_asr=0.1)
def test_words(name): ...

@vlp_robust(attack="margin", data="missing.json")
def test_no_data(): ...

@pytest.mark.skip(reason="not today")
@vlp_robust(attack="margin")
def test_skipped(): ...

@pytest.mark.xfail(raises=RobustnessError)
@vlp_robust(attack="margin", eps="8/255", task="classification")
def test_expected(): ...

def test_two_runs(vlp_evaluate):
    assert vlp_evaluate(attack="margin", eps="2/255", samples=2).asr <= vlp_evaluate(attack="margin", eps="8/255").asr

@settings(deadline=None, derandomize=True, database=None, phases=[Phase.generate, Phase.shrink])
@given(level=strategies.integers(0, 9))
def test_property(vlp_model, vlp_data, level):
    if level > 3:
        error = RobustnessError("the match did not survive " + chr(0xD800))
        error.result = evaluate(vlp_model, vlp_data, attack=Invert(), samples=1)
        raise error
"""
ONE_GATE = """
from pytest_vlprobust import vlp_robust

@vlp_robust(attack="margin", eps="{}/255", direction="TR", max_asr=0.9)
def test_gate(): ...
"""


@cache
def run_suite(base, *arguments):
    """The suite above, run once in a process of its own with every report."""
    folder = base / f"reports{len(arguments)}" / "project"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "conftest.py").write_text(CONFTEST)
    (folder / "test_suite.py").write_text(SUITE)
    (folder / "summary.md").write_text("An earlier step's text.\n")
    environment = {"GITHUB_STEP_SUMMARY": "summary.md", "COLUMNS": "100", "CI": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "pytest", "--vlp-no-cache", "--vlp-device=cpu", "--color=no", *REPORTS, *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert "3 failed, 3 passed, 1 skipped, 1 xfailed, 1 error" in done.stdout, done.stdout + done.stderr
    report, manifest = (read_json(folder / name) for name in ("r.json", "out/manifest.json"))
    return SimpleNamespace(folder=folder, output=done.stdout, report=report, manifest=manifest)


@pytest.fixture
def run(tmp_path_factory):
    return run_suite(tmp_path_factory.getbasetemp())


@pytest.fixture
def project(pytester):
    pytester.makeconftest(CONFTEST)
    pytester.makepyfile(test_gate=ONE_GATE.format(4))
    return pytester


def read_json(path):
    return json.loads(path.read_text(), parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def named(report, name):
    return next(each for each in report["results"] if name in each["test"])


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_json_has_an_entry_for_every_ending(run):
    endings = [
        (each["test"].split("::test_")[1][:13], each["verdict"], each["passed"]) for each in run.report["results"]
    ]
    assert endings == [
        ("expected", "xfailed", False),
        ("margin[1/255]", "passed", True),
        ("margin[4/255]", "failed", False),
        ("no_data", "no verdict", False),
        ("property", "failed", False),
        ("radius", "passed", True),
        ("skipped", "skipped", False),
        ("two_runs", "passed", True),
        ("two_runs", "passed", True),
        ("words[<img sr", "failed", False),
    ]
    assert len({tuple(sorted(each)) for each in run.report["results"]}) == 1
    assert (run.report["format"], run.report["exit_status"]) == (1, 1)
    failed = named(run.report, "margin[4/255]")
    assert (failed["asr"], failed["max_asr"], failed["eps"]) == (2 / 3, 0.5, "4/255")
    assert {"weights", "data", "seed", "device", "precision", "versions"} <= failed["provenance"].keys()
    assert named(run.report, "words")["attack"] == f"recolour{MARKUP}\ud800"


def shape(value, path=""):
    if isinstance(value, dict):
        return {each for name in value for each in shape(value[name], f"{path}.{name}")}
    if isinstance(value, list):
        return {each for item in value for each in shape(item, f"{path}[]")}
    return {(path, type(value).__name__)}


def test_a_reader_of_format_1_still_finds_all_its_fields(run):
    assert shape(read_json(FORMAT_1)) - shape(run.report) == set()


def test_the_terminal_table_fits_100_columns(run):
    table = run.output.split(" robustness ")[1].split("--vlp-json wrote")[0].splitlines()[1:]
    assert max(len(line) for line in table if "::test_words" not in line) <= 100
    row = table[table.index("failed: test_suite.py::test_margin[4/255] on Colours") + 1]
    assert " ".join(row.split()[:-1]) == "margin, 4/255 TR@1 100% 33% 67% (21% to 94%) 50%"
    assert row.index("67%") == table[0].index("ASR")
    at = table.index("passed: test_suite.py::test_radius on Colours")
    assert table[at - 1].split() == ["attack", "metric", "clean", "radius", "limit", "seconds"]
    assert re.fullmatch(r"radius, 16/255 accuracy 100% median \S+ min 1/255 \S+", " ".join(table[at + 1].split()))
    assert (
        "there is no data at 'missing.json'"
        in table[table.index("no verdict: test_suite.py::test_no_data on vlp_model") + 1]
    )


def test_the_short_summary_is_one_line_even_in_ci(run):
    lines = run.output.split("short test summary info")[1].splitlines()[1:]
    assert (
        lines[0]
        == "FAILED test_suite.py::test_margin[4/255] - attack success rate 67% (2 of 3) is over the limit of 50%"
    )
    assert lines[1].startswith("FAILED ")


def test_a_failed_property_keeps_its_falsifying_example(run):
    found = named(run.report, "property")
    assert (found["family"], found["eps"], found["asr"], found["max_asr"]) == ("corruption", None, 1.0, None)
    assert found["attack"].startswith("invert(strength=1.0)")
    assert "level=4" in found["message"]
    assert "level=4" in run.output.split("_ test_property _")[1].split("_ test_words")[0]


@pytest.mark.parametrize("name", ["terminal", "r.html", "r.xml", "summary.md"])
def test_control_characters_are_spelt_out(run, name):
    text = run.output if name == "terminal" else (run.folder / name).read_text(encoding="utf-8")
    assert SPELT_OUT + r"\udc80" in text or SPELT_OUT + r"\ud800" in text
    assert not re.search("[\x00\x1b\u202e]", text)


def junit_properties(run):
    cases = ElementTree.parse(run.folder / "r.xml").iter("testcase")
    return {case.get("name"): {each.get("name"): each.get("value") for each in case.iter("property")} for case in cases}


@pytest.mark.parametrize(("setting", "has_properties"), [("xunit1", True), ("xunit2", False)])
@pytest.mark.parametrize("on_the_command_line", [False, True])
def test_junit_properties_are_left_out_where_the_schema_forbids_them(
    pytester, setting, has_properties, on_the_command_line
):
    pytester.makeini("[pytest]" if on_the_command_line else f"[pytest]\njunit_family = {setting}")
    pytester.makepyfile("import pytest\n@pytest.mark.vlp_robust(attack='noise', samples=1)\ndef test_gate(): ...")
    options = [
        f"--vlp-model={tiny.PLAIN}",
        "--junitxml=r.xml",
        *["-o", f"junit_family={setting}"] * on_the_command_line,
    ]
    pytester.runpytest(*options)
    assert ("vlp.verdict" in (pytester.path / "r.xml").read_text()) == has_properties


def test_junit_has_the_figures_and_how_they_were_made(run):
    by_test, record = junit_properties(run), named(run.report, "margin[4/255]")
    found = by_test["test_margin[4/255]"]
    assert (found["vlp.verdict"], float(found["vlp.asr"]), found["vlp.TR@1.clean"]) == ("failed", record["asr"], "1.0")
    assert found["vlp.provenance.weights"] == record["provenance"]["weights"]
    assert found["vlp.provenance.data_name"] == rf"{MARKUP}{SPELT_OUT}\udc80"
    assert (by_test["test_two_runs"]["vlp.eps"], by_test["test_two_runs"]["vlp.2.eps"]) == ("2/255", "8/255")
    assert by_test["test_no_data"]["vlp.verdict"] == "no verdict"


def test_markdown_is_appended_and_users_text_stays_text(run):
    rendered = MarkdownIt("commonmark").enable("table").render((run.folder / "summary.md").read_text(encoding="utf-8"))
    page = ElementTree.fromstring(f"<page>{rendered}</page>")
    assert page[0].text == "An earlier step's text."
    assert page[1].text == "Robustness: 3 failed, 1 no verdict, 1 xfailed, 4 passed, 1 skipped"
    assert not {"img", "a"} & {each.tag for each in page.iter()}
    rows = [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]
    assert rows[1][:7] == [
        "failed",
        "test_suite.py::test_margin[4/255]",
        "margin 4/255",
        "TR@1",
        "100%",
        "33%",
        "67% (21% to 94%)",
    ]
    (words,) = (row for row in rows if "test_words" in row[1])
    assert (MARKUP in words[1], MARKUP in words[2], words[3]) == (True, True, "IR@1")
    assert f"torch: {torch.__version__.split('+')[0]}" in "".join(page.find("details").itertext())


def test_markdown_stays_under_githubs_limit(run):
    long = dict.fromkeys(("test", "model", "attack", "message"), "\N{GRINNING FACE}" * 20_000)
    passed, failed = named(run.report, "radius") | long, named(run.report, "margin[4/255]") | long
    text = markdown_report(Findings([passed] * 2000 + [failed], 1))
    assert len(text.encode()) < 2**20 / 2
    assert "**failed**" in text
    assert "1941 more results are left out" in text


def test_all_reports_are_the_same_under_xdist(run, tmp_path_factory):
    spread = run_suite(tmp_path_factory.getbasetemp(), "-n2")
    assert "controller imported torch: False" in spread.output
    for name in ("r.json", "r.html", "summary.md", "out/manifest.json"):
        ours, theirs = (
            re.sub(TIMES_AND_ADDRESSES, "", (each.folder / name).read_text().replace(str(each.folder), ""))
            for each in (run, spread)
        )
        assert ours == theirs, name
    assert files_in(run.folder / "out") == files_in(spread.folder / "out")
    ours, theirs = (junit_properties(each)["test_radius"] | {"vlp.seconds": 0} for each in (run, spread))
    assert ours == theirs


def test_the_export_holds_what_its_manifest_names_and_stays_in_its_folder(run):
    named_files = {
        each["image"] for result in run.manifest["results"] for each in result["witnesses"] + result["samples"]
    }
    assert files_in(run.folder / "out") == named_files | {"manifest.json"}
    assert all(re.fullmatch(r"(attacked|clean)/\w+-[0-9a-f]{16}\.(png|npy)", name, re.ASCII) for name in named_files)
    assert {path for path in files_in(run.folder.parent) if path.endswith((".png", ".npy"))} == {
        f"project/out/{name}" for name in named_files
    }
    words = named(run.manifest, "words")
    assert len(words["witnesses"]) == 3 < len(words["queries"])
    (query,) = (each for each in words["queries"] if each["kind"] == "IR" and not each["right_adversarial"])
    assert (query["sample"], query["texts"]) == (f"../../red{MARKUP}{CONTROLS}", [f"a blue {MARKUP}{CONTROLS}"])


def read_pixels(path):
    """3 x H x W in [0, 1]."""
    return np.load(path) if path.suffix == ".npy" else np.float32(Image.open(path)).transpose(2, 0, 1) / 255


def margins_from_files(folder, result, embed_image, embed_text):
    """Each query's margin, from nothing but the export and two functions that give unit vectors."""
    image_vector = cache(lambda name: embed_image(read_pixels(folder / name)))
    text_vector = cache(embed_text)
    for query in result["queries"]:
        witness = result["witnesses"][query["witness"]]
        image = image_vector(witness["image"])
        others = [sample for sample in result["samples"] if sample["id"] != query["sample"]]
        if query["kind"] == "TR":
            right = max(image @ text_vector(text) for text in witness["texts"])
            wrong = max(image @ text_vector(text) for sample in others for text in sample["captions"])
        elif query["kind"] == "IR":
            text = text_vector(witness["texts"][query["index"]])
            right, wrong = image @ text, max(image_vector(sample["image"]) @ text for sample in others)
        else:
            scores = {name: image @ text_vector(result["templates"][0].format(name)) for name in result["classes"]}
            right, wrong = scores.pop(query["expected"]), max(scores.values())
        yield float(right - wrong) - result["tie"]


def assert_outcomes_hold(folder, result, embed_image, embed_text):
    margins = list(margins_from_files(folder, result, embed_image, embed_text))
    assert [margin > 0 for margin in margins] == [query["right_adversarial"] for query in result["queries"]]
    assert margins == pytest.approx([query["margin"] for query in result["queries"]], abs=2e-5)
    # So the clean images, exported by mistake, would not do.
    assert max(query["clean_margin"] - query["margin"] for query in result["queries"]) > 0.01


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(("name", "suffix"), [("margin[4/255]", ".png"), ("words", ".png"), ("radius", ".npy")])
def test_exported_files_give_the_reported_outcomes(run, name, suffix):
    result = named(run.manifest, name)
    assert {Path(witness["image"]).suffix for witness in result["witnesses"]} == {suffix}
    assert_outcomes_hold(
        run.folder / "out",
        result,
        lambda pixels: unit(pixels.mean((1, 2), np.float64) - 0.5),
        lambda text: unit(np.array([0.01 + text.split().count(colour) for colour in ("red", "green", "blue")])),
    )


@pytest.mark.real_weights
def test_plain_transformers_code_gives_siglips_reported_outcomes(pytester):
    from transformers import AutoModel, AutoProcessor

    model, processor = (each.from_pretrained("google/siglip-base-patch16-224") for each in (AutoModel, AutoProcessor))
    pytester.makepyfile("""
        import pytest
        from pytest_vlprobust import Dataset, load_data, vlp_robust

        @pytest.fixture(scope="session")
        def vlp_data():
            alike = ("cat", "jaguar", "koala", "lemur", "giant panda", "red panda")
            return Dataset([sample for sample in load_data("sample") if sample.label in alike])

        # One step breaks nothing among six photos unless it is very large.
        @vlp_robust(attack="fgsm", eps="80/255", words=0, samples=2)
        def test_gate(): ...
    """)
    pytester.runpytest("--vlp-model=siglip", "--vlp-export=out", "--vlp-html=r.html")
    (result,) = read_json(pytester.path / "out/manifest.json")["results"]
    assert (len(result["samples"]), len(result["witnesses"]), len(result["queries"])) == (6, 2, 6)
    assert result["asr"] > 0

    def embed_image(pixels):
        image = Image.fromarray(np.rint(pixels * 255).astype(np.uint8).transpose(1, 2, 0))
        return unit(model.get_image_features(**processor(images=image, return_tensors="pt")).pooler_output[0].numpy())

    def embed_text(text):
        tokens = processor(text=text, padding="max_length", return_tensors="pt")
        return unit(model.get_text_features(**tokens).pooler_output[0].numpy())

    with torch.no_grad():
        assert_outcomes_hold(pytester.path / "out", result, embed_image, embed_text)


def test_exporting_again_removes_our_old_files_and_no_other(project):
    project.runpytest("--vlp-export=out").assert_outcomes(passed=1)
    out = project.path / "out"
    edited, renamed, *stale = sorted((out / "attacked").iterdir())
    edited.write_bytes(b"drawn over")
    own = [edited, renamed.rename(renamed.with_name(f"keep_{renamed.name}")), out / "notes.txt", out / "clean/mine.png"]
    own[2].write_text("mine")
    shutil.copy(stale[0], own[3])
    (out / "manifest.json").unlink()  # Nothing but the files themselves says whose they are.
    project.makepyfile(test_gate=ONE_GATE.format(1))
    project.runpytest("--vlp-export=out").assert_outcomes(passed=1)
    (result,) = read_json(out / "manifest.json")["results"]
    current = {each["image"] for each in result["witnesses"] + result["samples"]} | {"manifest.json"}
    assert files_in(out) == current | {path.relative_to(out).as_posix() for path in own}
    assert not stale[0].exists()


def test_an_empty_run_leaves_no_stale_report_but_collecting_does(project):
    project.runpytest(*REPORTS).assert_outcomes(passed=1)
    project.runpytest(*REPORTS, "--collect-only")
    assert len(read_json(project.path / "r.json")["results"]) == 1
    project.runpytest(*REPORTS, "-k", "nothing")
    assert read_json(project.path / "r.json") == {"format": 1, "exit_status": 5, "results": []}
    assert files_in(project.path / "out") == {"manifest.json"}
    assert "nothing was checked" in (project.path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--vlp-json=taken/manifest.json/r.json"], "cannot be written"),
        (["--vlp-html=taken"], "not a regular file"),
        (["--vlp-export=taken/manifest.json"], "cannot be written"),
        (["--vlp-export=taken"], "manifest.json that pytest-vlprobust did not write"),
        (["--vlp-json=taken/manifest.json"], "not our JSON report"),
        (["--vlp-html=taken/manifest.json"], "not our HTML report"),
        (["--vlp-json=same", "--vlp-html=same"], "name the same file"),
        (["--vlp-json=same", "--vlp-save=same"], "name the same file"),
    ],
)
def test_a_path_that_cannot_be_written_stops_the_run_at_its_start(project, arguments, cause):
    theirs = project.mkdir("taken") / "manifest.json"
    theirs.write_text('{"name": "my app"}')
    result = project.runpytest(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert cause in result.stderr.str()
    assert "test_gate" not in result.stdout.str()
    assert files_in(theirs.parent) == {"manifest.json"}
    assert read_json(theirs) == {"name": "my app"}


def test_a_report_replaces_an_empty_file_or_an_old_report_but_never_a_baseline(project):
    saved = {
        name: next(Path(__file__).parents[1].glob(f"*/{name}_format_1.json")).read_bytes()
        for name in ("baseline", "report")
    }
    path = project.path / "r.json"
    for content, replaced in ((saved["baseline"], False), (saved["report"], True), (b"", True)):
        path.write_bytes(content)
        status = project.runpytest("--vlp-json=r.json").ret
        assert (status == pytest.ExitCode.OK, path.read_bytes() != content) == (replaced, replaced)


@pytest.mark.parametrize("spoil", ["out/attacked", "reports"])
def test_a_report_that_fails_later_fails_the_run_but_not_the_other_reports(project, spoil):
    body = f"\n    import shutil; shutil.rmtree({spoil!r}); open({spoil!r}, 'w').close()"
    project.makepyfile(test_gate=ONE_GATE.format(4).replace(" ...", body))
    result = project.runpytest("--vlp-json=reports/r.json", "--vlp-html=r.html", "--vlp-export=out")
    result.assert_outcomes(passed=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines("A report is incomplete, so the run fails: *")
    assert "test_gate" in (project.path / "r.html").read_text(encoding="utf-8")


def test_an_interrupted_run_does_not_look_like_a_pass(project):
    stop = '\n@vlp_robust(attack="margin")\ndef test_stop(): raise KeyboardInterrupt'
    project.makepyfile(test_gate=ONE_GATE.format(4) + stop)
    project.runpytest(*REPORTS, no_reraise_ctrlc=True)
    report = read_json(project.path / "r.json")
    assert (report["exit_status"], [each["verdict"] for each in report["results"]]) == (2, ["passed", "no verdict"])
    assert "The run was interrupted" in (project.path / "r.html").read_text(encoding="utf-8")


def test_a_run_without_our_tests_adds_nothing_to_the_job_summary(pytester, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(pytester.path / "summary.md"))
    pytester.makepyfile("def test_other(): ...")
    assert "robustness" not in pytester.runpytest().stdout.str()
    assert not (pytester.path / "summary.md").exists()
