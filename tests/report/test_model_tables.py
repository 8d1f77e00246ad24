"""One gate on several models."""

import json
import re
from copy import deepcopy
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from pytest_vlprobust.plugin.run_state import RECORDS
from pytest_vlprobust.report.markdown import markdown_report
from pytest_vlprobust.report.model_tables import model_tables
from pytest_vlprobust.report.records import CONTENDER, Findings

pytestmark = pytest.mark.slow

ZOO = """
import torch
from PIL import Image
from pytest_vlprobust import Dataset, Sample

class Sturdy(torch.nn.Module):
    image_size, classes, offset = 8, ["dark", "light"], 0.0

    def classify(self, pixels):
        lightness = pixels.mean((1, 2, 3)) - 0.5 - self.offset
        return 100 * torch.stack([-lightness, lightness], 1)

class Frail(Sturdy):
    offset = 8 / 255

class Poor(Sturdy):
    offset = 0.4

class Cut(Sturdy):
    def classify(self, pixels):
        return super().classify(pixels.detach()) + 0 * pixels.sum()

def data():
    shades = [("dark", 117), ("light", 138)] * 8
    return Dataset([Sample(str(n), Image.new("RGB", (8, 8), (shade,) * 3), label=label)
                    for n, (label, shade) in enumerate(shades)], name="shades")
"""
GATES = """
import pytest, zoo
from pytest_vlprobust import vlp_robust

@pytest.fixture(scope="session")
def vlp_data():
    return zoo.data()

@vlp_robust(attack="margin", task="classification", eps="4/255", steps=4, max_asr=0.2)
def test_gate(): ...
"""


@pytest.fixture
def judge(pytester):
    """Runs the gate on these models. Its result has the `records` that reached the controller."""
    pytester.makepyfile(zoo=ZOO, test_gates=GATES)
    pytester.syspathinsert()

    def judge(models, *arguments):
        by_test = {}

        class Listener:
            def pytest_runtest_logreport(self, report):
                if hasattr(report, RECORDS):
                    by_test[report.nodeid] = json.loads(getattr(report, RECORDS))["records"]

        specs = [f"--vlp-model=py:zoo:{name}" for name in models.split()]
        result = pytester.runpytest(*specs, "--vlp-device=cpu", *arguments, plugins=[Listener()])
        result.records = [record for records in by_test.values() for record in records]
        return result

    return judge


def standings(records):
    return [[(row.rank, row.model[7:], row.against_the_best) for row in table.rows] for table in model_tables(records)]


@pytest.mark.parametrize("arguments", [[], ["-n2"]])
def test_every_report_has_the_one_table(judge, pytester, monkeypatch, arguments):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(pytester.path / "summary.md"))
    output = judge("Cut Frail Missing Poor Sturdy", "--vlp-html=r.html", "--vlp-json=r.json", *arguments).stdout.str()
    expected = [
        ["rank", "model", "clean", "robust accuracy", "against the best", "verdict"],
        ["1", "py:zoo:Sturdy", "100.0%", "100.0%", "best of those ranked", "passed"],
        ["2", "py:zoo:Frail", "100.0%", "50.0%", "worse (p=0.0039)", "failed"],
        ["-", "py:zoo:Cut", "100.0%", "", "not ranked: attack in doubt", "no verdict"],
        ["-", "py:zoo:Poor", "50.0%", "", "not ranked: inconclusive", "no verdict"],
        ["-", "py:zoo:Missing", "", "", "not ranked: no result", "no verdict"],
    ]
    _, table = output.split("models, best first: classification on shades, attacked by margin, 4/255\n")
    shown = [re.split("  +", line.strip()) for line in table.splitlines()[:6]]
    assert shown == [[rank, *filter(None, rest), model] for rank, model, *rest in expected]
    summary = MarkdownIt("commonmark").enable("table").render((pytester.path / "summary.md").read_text())
    for page in (summary, (pytester.path / "r.html").read_text(encoding="utf-8")):
        (table,) = re.findall("<table>.*?</table>", page.split("Models, best first")[1], re.DOTALL)
        assert [
            ["".join(cell.itertext()) for cell in row] for row in ElementTree.fromstring(table).iter("tr")
        ] == expected
    assert CONTENDER not in (pytester.path / "r.json").read_text()


def test_an_expected_failure_does_not_make_an_unusable_result_rank(judge, pytester):
    mark = "from pytest_vlprobust import InconclusiveError\n@pytest.mark.xfail(raises=InconclusiveError)\n@vlp_robust"
    pytester.makepyfile(test_gates=GATES.replace("@vlp_robust", mark))
    (table,) = model_tables(judge("Cut Frail Poor").records)
    assert [(row.rank, row.against_the_best, row.verdict) for row in table.rows] == [
        ("1", "the only one ranked", "failed"),
        ("-", "not ranked: attack in doubt", "xfailed"),
        ("-", "not ranked: inconclusive", "xfailed"),
    ]


def test_only_results_with_the_same_data_and_settings_are_paired(judge):
    frail, sturdy = judge("Frail Sturdy").records
    assert standings([frail, sturdy]) == [[("1", "Sturdy", "best"), ("2", "Frail", "worse (p=0.0039)")]]
    assert standings([frail]) == standings([frail, frail]) == []
    for setting, value in (("data", "other"), ("samples", 4), ("eps", "1/255"), ("options", {"steps": 1})):
        other = deepcopy(sturdy) | {"model": "py:zoo:Other"}
        other[CONTENDER]["entry"]["settings"][setting] = value
        assert standings([frail, other]) == []
        assert standings([frail, sturdy, other])[0][2] == ("-", "Other", "not ranked: other settings")


def test_a_model_that_was_measured_twice_is_held_to_its_worse_result(judge):
    frail, sturdy = judge("Frail Sturdy").records
    assert standings([frail, sturdy, sturdy | {"verdict": "no verdict"}]) == [
        [("1", "Frail", "the only one ranked"), ("-", "Sturdy", "not ranked: inconclusive")]
    ]


def test_models_that_all_break_are_tied_and_the_table_says_what_to_use(judge, pytester):
    pytester.makepyfile(test_gates=GATES.replace("4/255", "40/255").replace("steps=4", "steps=10"))
    (table,) = model_tables(judge("Frail Sturdy").records)
    assert [(row.rank, row.robustness, row.against_the_best) for row in table.rows] == [("1", "0.0%", "tied")] * 2
    assert 'Use attack="radius"' in table.explanation


def test_many_models_with_hostile_names_stay_text_and_under_githubs_limit(judge):
    (record,) = judge("Sturdy").records
    records = []
    for gate in range(12):
        alike = deepcopy(record) | {"test": f"test_{gate}"}
        alike[CONTENDER]["entry"] |= {"data": "<img src=x>", "settings": record["settings"] | {"samples": gate}}
        records += [alike | {"model": f"{at}|`<img src=x>" + "\N{GRINNING FACE}" * 5000} for at in range(25)]
    text = markdown_report(Findings(records, 0))
    assert len(text.encode()) < 2**20 / 2
    assert ("5 more models are left out" in text, "2 more tables of models are left out" in text) == (True, True)
    assert "<img" not in MarkdownIt("commonmark").enable("table").render(text)
