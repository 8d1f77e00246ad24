"""The sentences and the examples that a newcomer reads, and the stamp on the page."""

import json
import re
import subprocess
from dataclasses import replace
from html import unescape

import pytest

from pytest_vlprobust import RobustnessError, evaluate, load_model
from pytest_vlprobust.gate.baseline_file import Entry, save
from pytest_vlprobust.gate.verdict import Rules, Verdict
from pytest_vlprobust.report import figures
from pytest_vlprobust.report.charts import charts
from pytest_vlprobust.report.html_page import html_report
from pytest_vlprobust.report.pictures import worst_cases
from pytest_vlprobust.report.plain_account import account
from pytest_vlprobust.report.records import CASES, Findings, json_report, record, to_json
from pytest_vlprobust.report.run_stamp import RunStamp
from pytest_vlprobust.settings import Limits
from tests import tiny, toys
from tests.tiny import scenes

QUICK = {"attack": "margin", "words": 0, "steps": 4, "direction": "TR"}


def judged(result, baseline=None, **limits):
    """The record of a gate on this result, as the reports get it."""
    verdict, message = Verdict(result, Rules(Limits(**limits), result.family, baseline, False), "new"), ""
    try:
        verdict.reach()
    except RobustnessError as error:
        message = str(error)
    entry = record("new", result.spec, result, verdict)
    entry |= {"test": "test_it", "verdict": "failed" if message else "passed", "message": message}
    return json.loads(to_json(entry | {CASES: worst_cases(result, entry["worst"])}))


def page_text(entry):
    return " ".join(unescape(re.sub("<[^>]*>", " ", html_report(Findings([entry], 1)))).split())


def with_queries(result, **changes):
    return replace(result, queries=[replace(query, **changes) for query in result.queries])


@pytest.fixture(scope="module")
def weak():
    return evaluate(toys.Linear(), toys.data(), eps="12/255", **QUICK)


def test_a_failed_limit_is_told_in_full(weak):
    conclusion, story, next_step = account(judged(weak, max_asr=0.3))
    assert conclusion == "The model 'new' failed this test."
    assert story == (
        f"It was tested at retrieval, on 12 images from {toys.data().name!r}. An attacker, using the method 'margin', "
        "was allowed to change each colour value of each pixel by up to 12 of its 255 levels. That broke 100% of the "
        "queries that the model had right (12 of 12), in finding an image's caption (TR@1). The limit is 30% broken."
    )
    assert "docs/hardening.md" in next_step


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"norm": "l2", "eps": "0.5"}, "change each image by up to 0.5 in L2 length"),
        ({"norm": "patch", "eps": "0.02"}, "paint over one square of 2% of each image"),
        ({"norm": "tint", "eps": "0.1", "words": 2}, "by up to 0.1 (tint) and replace 2 words of each text."),
        ({"eps": None, "words": 1}, "was allowed to replace 1 word of each text."),
        ({"say": "{yes}"}, "counts as broken when the model's output contains '{yes}'."),
        ({"labels": ["harmful"]}, "on 12 images labelled 'harmful' from"),
    ],
)
def test_the_attackers_allowance_is_put_in_words(weak, settings, words):
    assert words in account(judged(weak) | {"settings": weak.settings | settings}).story


@pytest.mark.parametrize("verdict", ["no verdict", "skipped", "recorded", "xfailed", "failed"])
def test_only_a_pass_reads_as_one(weak, verdict):
    for entry in (judged(weak), record(None, None) | {"message": ""}):
        said = account(entry | {"verdict": verdict})
        assert not re.search("pass|Nothing", said.conclusion + said.next_step)


def test_a_measurement_with_no_limit_does_not_read_as_a_gate(weak):
    said = account(record("new", weak.spec, weak) | {"verdict": "passed"})
    assert said.conclusion == "The model 'new' was measured, with no limit."


def test_a_radius_gate_has_the_figure_that_it_is_judged_on_and_no_rate(tmp_path):
    result = evaluate(toys.Linear(), toys.data(), attack="radius", direction="TR")
    alone = judged(result, min_radius=result.spec.eps)
    assert figures.columns([alone]) == ["metric", "clean", "radius", "limit"]
    assert figures.cells(alone, ["radius"]) == [[f"median {result.spec.unit.write(result.radius)}"]]
    assert not re.search("ASR|adversarial", page_text(alone))

    base = save(tmp_path / "base.json", [Entry.of(result, "old")]).path
    same, both = judged(result, base), judged(result, base, min_radius="0.01/255")
    assert [[cell.split()[0] for (cell,) in figures.cells(each, ["radius"])] for each in (same, both)] == [
        ["mean"],
        ["mean", "median"],
    ]
    assert account(same).conclusion == "The model 'new' passed this gate against the baseline 'old'."
    assert "no change" in account(same).story
    assert "the baseline's own weights" in account(same).story
    assert "median" not in page_text(same)


def test_a_pass_says_where_radii_are_beyond_the_search(tmp_path):
    result = evaluate(toys.Linear(), toys.data(), attack="radius", direction="TR")
    held = with_queries(result, right_adversarial=True)
    story = account(judged(held, save(tmp_path / "base.json", [Entry.of(held)]).path, min_radius="1/255")).story
    assert f"has a median of {result.spec.unit.write(result.spec.eps)} or more" in story
    assert "Note that most of the baseline's TR@1 radii are over eps" in story


def test_gates_at_several_sizes_draw_their_baseline_once(tmp_path):
    results = [evaluate(toys.Linear(), toys.data(), eps=eps, **QUICK) for eps in ("1/255", "12/255")]
    held = [with_queries(result, right_adversarial=True) for result in results]
    base = save(tmp_path / "base.json", [Entry.of(each, "old") for each in held]).path
    (chart,) = charts([judged(result, base) | {"model": model} for model in "ab" for result in results])
    assert [series.label.split(" (")[0] for series in chart.series] == ["a", "baseline old", "b"]
    assert chart.series[1].points == [(1 / 255, 0), (12 / 255, 0)]


@pytest.mark.parametrize("compared", [False, True])
@pytest.mark.parametrize(
    ("answer", "in_text", "on_page"), [("<b>two", "'<b>two'", "<b>two"), ("", "nothing", "nothing")]
)
def test_a_generated_answer_is_shown_clean_and_under_attack(tmp_path, compared, answer, in_text, on_page):
    result = evaluate(load_model(tiny.PLAIN), scenes.dataset(8), task="classification", attack="margin", eps="8/255")
    asked = {"clean_texts": ("How many?",), "texts": ("How many?",), "expected": "3"}
    result = with_queries(result, **asked, clean_answer="Three.", answer=answer)
    held = Entry.of(with_queries(result, right_adversarial=True))
    entry = judged(result, save(tmp_path / "base.json", [held]).path if compared else None)
    lines = f"'How many?' right answer: '3' said when clean: 'Three.' said under attack: {in_text}"
    assert lines in " ".join(entry["message"].split())
    assert f"How many? right answer 3 said when clean Three. said under attack {on_page}" in page_text(entry)
    (worst, *_) = json.loads(json_report(Findings([entry])))["results"][0]["worst"]
    assert (worst["texts"], worst["expected"], worst["clean_answer"]) == (["How many?"], "3", "Three.")
    assert (worst["answer"], worst["new"]) == (answer, compared)


@pytest.mark.parametrize(("keep_meaning", "swapped"), [(False, True), (False, False), (True, True)])
def test_swaps_that_nothing_checked_are_said_to_change_the_meaning(weak, keep_meaning, swapped):
    result = with_queries(weak, clean_texts=("a panda",), texts=("a santa" if swapped else "a panda",))
    entry = judged(replace(result, settings=weak.settings | {"options": {"keep_meaning": keep_meaning}}))
    for text in (entry["message"], page_text(entry).split("Worst cases")[-1]):
        assert ("swaps often change the meaning" in text) == (swapped and not keep_meaning)


def test_boxes_are_drawn_where_there_are_no_heat_maps():
    result = evaluate(load_model(tiny.PLAIN), scenes.dataset(2), task="grounding", attack="margin", eps="8/255")
    worst = record("new", result.spec, result)["worst"]
    bare = replace(result, evidence=lambda query: replace(result.evidence(query), heat=None, clean_heat=None))
    with_maps, without = (
        [picture["boxes"] for picture in worst_cases(each, worst)[0]["pictures"]] for each in (result, bare)
    )
    assert [list(boxes) for boxes in without] == [["right"], ["right", "chosen"], []]
    assert without[:2] == with_maps[-2:]


def test_the_stamp_names_the_commit_and_owns_up_to_changes(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert RunStamp.take(tmp_path).commit == "unknown to Git"
    (tmp_path / "gate.py").write_text("one")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add a gate"]):
        git(*arguments)
    (tmp_path / "report.html").touch()
    assert RunStamp.take(tmp_path).commit == git("rev-parse", "HEAD")
    (tmp_path / "gate.py").write_text("other")
    assert RunStamp.take(tmp_path).commit == f"{git('rev-parse', 'HEAD')}, with uncommitted changes"
