"""The HTML report, in a real browser."""

import os
import re
import shutil
import subprocess
import sys
from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from pytest_vlprobust.report import html_page
from tests import tiny
from tests.report.test_reports import MARKUP, SPELT_OUT, named, read_json, run_suite
from tests.tiny import scenes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium or google-chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def run(browser, tmp_path_factory):
    return run_suite(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def compared(browser, tmp_path_factory):
    """The folder of a run in which both tiny models met a radius gate, whose baseline is the robust one."""
    folder = tmp_path_factory.mktemp("compared")
    gate = 'vlp_robust(attack="radius", task="classification", eps="32/255", steps=3, targets=1)'
    (folder / "test_gate.py").write_text(f"import pytest\n@pytest.mark.{gate}\ndef test_gate(): ...")
    data = f"--vlp-data={scenes.write(folder / 'scenes', 8)}"
    command = [sys.executable, "-m", "pytest", data, f"--vlp-model={tiny.ROBUST}", "--vlp-device=cpu"]
    environment = os.environ | {"VLPROBUST_HOME": str(folder / "home"), "GITHUB_STEP_SUMMARY": ""}
    comparing = [f"--vlp-model={tiny.PLAIN}", "--vlp-compare=base.json", "--vlp-html=r.html", "--vlp-json=r.json"]
    for arguments, status in ((["--vlp-save=base.json"], 0), (comparing, 1)):
        done = subprocess.run([*command, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
    return folder


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if that page fetches anything, opens a dialog or logs an error."""
    pages, events = [], []

    def visit(path, width=1200, scheme="light"):
        page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
        pages.append(page)
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: events.append(message.text))
        page.goto(path.as_uri())
        return page

    yield visit
    for page in pages:
        page.close()
    assert events == []


def cases_of(page, test):
    """The first worst case of a test, reached by its verdict's link."""
    link = page.locator(".verdict", has_text=test).get_by_role("link", name="Worst cases")
    return page.locator(f"{link.get_attribute('href')} + .case")


def pictures_of(case):
    sources = {each.get_attribute("alt"): each.get_attribute("src") for each in case.locator("img").all()}
    return {
        name: np.int16(Image.open(BytesIO(b64decode(source.partition(",")[2])))) for name, source in sources.items()
    }


def test_verdicts_come_first_and_failures_lead(run, visit):
    page = visit(run.folder / "r.html")
    assert page.locator("h2").all_inner_texts() == ["Verdicts", "Queries broken, by size of change", "Worst cases"]
    badges = page.locator(".verdict .badge").all_inner_texts()
    assert badges == ["failed"] * 3 + ["no verdict", "xfailed"] + ["passed"] * 4 + ["skipped"]
    first = page.locator(".verdict").first
    assert first.locator(".reason").inner_text() == "attack success rate 67% (2 of 3) is over the limit of 50%"
    assert first.locator("td").all_inner_texts() == ["TR@1", "100%", "33%", "67% (21% to 94%)", "50%"]
    first.locator("summary").click()
    facts = dict(zip(*(first.locator(f".facts {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    provenance = named(run.report, "margin[4/255]")["provenance"]
    assert (facts["weights"], facts["data"], facts["seed"]) == (provenance["weights"], provenance["data"], "0")
    assert (facts["device"], facts["precision"]) == (provenance["device"], provenance["precision"])
    assert facts["torch"] == provenance["versions"]["torch"]


def test_the_charts_put_each_rate_where_the_axes_say(run, visit):
    page = visit(run.folder / "r.html")
    gates, radius = (page.locator(".chart", has_text=f"{task} on") for task in ("retrieval", "classification"))

    def place(chart, eps, asr):
        x, y = (chart.locator(f"text:text-is('{label}')") for label in (eps, asr))
        return pytest.approx((float(x.get_attribute("x")), float(y.get_attribute("y")) - 4), abs=0.2)

    dots = [tuple(float(dot.get_attribute(name)) for name in ("cx", "cy")) for dot in gates.locator("circle").all()]
    assert gates.locator("circle title").all_text_contents() == ["0% at 1/255", "67% at 4/255"]
    assert dots[0] == place(gates, "1", "0%")
    corners = [
        tuple(map(float, each.split(","))) for each in radius.locator("g polyline").get_attribute("points").split()
    ]
    assert (corners[0], corners[-1]) == (place(radius, "0", "0%"), place(radius, "16", "100%"))
    assert len(corners) == 2 + 2 * len(named(run.report, "radius")["curve"]) == 8


def test_a_case_shows_the_scored_image_and_its_magnified_difference(run, visit):
    pictures = pictures_of(cases_of(visit(run.folder / "r.html"), "margin[4/255]"))
    assert list(pictures) == ["clean", "attacked, by 4/255", "difference \N{MULTIPLICATION SIGN} 31.8"]
    clean, attacked, difference = pictures.values()
    exported = [Image.open(run.folder / "out" / each["image"]) for each in named(run.manifest, "[4/255]")["witnesses"]]
    assert any(np.array_equal(attacked, each) for each in exported)
    assert np.array_equal(difference, np.rint(128 + (attacked - clean) * 127 / 4))


def test_the_changed_word_is_marked_and_users_text_stays_text(run, visit):
    page = visit(run.folder / "r.html")
    case = cases_of(page, "test_words")
    assert (case.locator("del").all_inner_texts(), case.locator("ins").all_inner_texts()) == (["red"], ["blue"])
    assert case.locator("dd").all_inner_texts() == [f"a redblue {MARKUP}{SPELT_OUT}", f"../../blue{MARKUP}{SPELT_OUT}"]
    assert pictures_of(case)["retrieved instead"][0, 0].tolist() == [128, 128, 150]
    assert page.locator("script, img:not([src^='data:image/'])").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_a_failed_property_has_its_picture(run, visit):
    clean, perturbed, *_ = pictures_of(cases_of(visit(run.folder / "r.html"), "test_property")).values()
    assert np.array_equal(perturbed, 255 - clean)


# Of each piece of text, its colour and the colour behind it.
COLOURS = """[...document.querySelectorAll('body *')]
    .filter(element => [...element.childNodes].some(node => node.nodeType == Node.TEXT_NODE && node.data.trim()))
    .map(element => {
        let behind = element;
        while (getComputedStyle(behind).backgroundColor == 'rgba(0, 0, 0, 0)') behind = behind.parentElement;
        const style = getComputedStyle(element);
        return [element.tagName == 'text' ? style.fill : style.color, getComputedStyle(behind).backgroundColor]
            .map(colour => colour.match(/\\d+/g).map(Number));
    })"""


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 1200), ("light", 340), ("dark", 700)])
def test_it_is_readable(run, compared, visit, scheme, width):
    for folder in (run.folder, compared):
        assert_readable(visit(folder / "r.html", width, scheme), scheme, width)


def assert_readable(page, scheme, width):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.querySelectorAll('.card')].every(each => each.scrollWidth <= each.clientWidth)")
    luminance = ((np.array(page.evaluate(COLOURS)) / 255 + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05
    text, behind = luminance.T
    assert (text / behind if scheme == "dark" else behind / text).min() >= 4.5


@pytest.mark.parametrize(("media", "width"), [("screen", 1200), ("screen", 340), ("print", 680)])
def test_a_failed_comparison_tells_its_whole_story_with_no_click(compared, visit, media, width):
    page, result = visit(compared / "r.html", width), named(read_json(compared / "r.json"), "plain")
    page.emulate_media(media=media)
    card, baseline = page.locator(".verdict").first, result["baseline"]
    assert card.locator("h3").inner_text() == (
        f"failed The model {tiny.PLAIN!r} is less robust than the baseline {tiny.ROBUST!r}."
    )
    was, now = (f"{255 * baseline[name]:.3g}/255" for name in ("before", "after"))
    for words in (
        "on 8 images from 'labels.json'",
        "by up to 32 of its 255 levels",
        f"went from {was} in the baseline to {now}: a loss of {baseline['loss']:.1%}",
        "The limit is a loss of 10.0%",
        "What to do next: Keep the baseline's model. To make the model more robust, follow docs/hardening.md",
        *(f"fingerprint {each}" for each in (result["provenance"]["weights"], baseline["weights"])),
    ):
        assert words in card.inner_text()
    assert card.locator("td").all_inner_texts() == ["accuracy", "100%", f"mean {now}, was {was}", "10.0% lost"]
    assert re.fullmatch(r"Run on \d{4}-\d\d-\d\d \d\d:\d\d UTC\. Commit: .+", page.locator("#stamp").inner_text())
    assert page.locator(".models td:nth-child(2)").all_inner_texts() == [tiny.ROBUST, tiny.PLAIN]


def test_the_baselines_curve_is_that_of_the_model_that_was_recorded(compared, visit):
    chart = visit(compared / "r.html").locator(".chart")
    labels = [label.split(" (")[0] for label in chart.locator(".legend li").all_inner_texts()]
    assert labels == [tiny.PLAIN, f"baseline {tiny.ROBUST}", tiny.ROBUST]
    plain, baseline, robust = (
        np.float32(re.split("[ ,]", line.get_attribute("points").strip())) for line in chart.locator("g polyline").all()
    )
    assert baseline == pytest.approx(robust, abs=0.2)
    assert plain[-4] < baseline[2]


def test_it_prints_dark_on_white_with_its_details_open(compared, visit):
    page = visit(compared / "r.html", 680, "dark")
    assert not page.evaluate("document.querySelector('.facts').checkVisibility()")
    page.emulate_media(media="print")
    assert page.evaluate("document.querySelector('.facts').checkVisibility()")
    assert page.locator("a:visible, summary:visible").count() == 0
    assert_readable(page, "light", 680)
    assert 2 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 4


def test_a_regression_in_grounding_shows_the_change_and_grad_cam(pytester, visit):
    pytester.makepyfile("""
        from pytest_vlprobust import vlp_robust

        @vlp_robust(attack="margin", eps="4/255", task="grounding", min_clean=0.5)
        def test_gate(): ...
    """)
    data = f"--vlp-data={scenes.write(pytester.path / 'scenes', 8)}"
    pytester.runpytest(data, f"--vlp-model={tiny.PLAIN}", "--vlp-save=weak.json", "--vlp-html=saved.html")
    assert visit(pytester.path / "saved.html").locator(".verdict .badge").all_inner_texts() == ["recorded"]
    pytester.runpytest(data, f"--vlp-model={tiny.ROBUST}", "--vlp-save=base.json").assert_outcomes(passed=1)
    reports = "--vlp-html=r.html", "--vlp-export=out"
    pytester.runpytest(data, f"--vlp-model={tiny.PLAIN}", "--vlp-compare=base.json", *reports).assert_outcomes(failed=1)

    page, (result,) = visit(pytester.path / "r.html"), read_json(pytester.path / "out/manifest.json")["results"]
    assert result["max_asr"] is None
    assert "stay right went from 100.0% in the baseline to" in page.locator(".story").inner_text()
    case, worst = cases_of(page, "test_gate"), result["baseline"]["newly_broken"][0]
    assert case.locator("h4").inner_text() == f"{worst['sample']} grounding newly broken"
    pictures = pictures_of(case)
    assert not np.array_equal(pictures["Grad-CAM, clean"], pictures["Grad-CAM, attacked"])
    sample = next(each for each in result["samples"] if each["id"] == worst["sample"])
    frame = case.locator(".frame").last
    outer, box = frame.bounding_box(), frame.locator(".box.right").bounding_box()
    drawn = np.array([box["x"] - outer["x"], box["y"] - outer["y"], box["width"], box["height"]]) / outer["width"]
    assert drawn * sample["size"][0] == pytest.approx(sample["phrases"][worst["index"]]["box"], abs=0.7)


@pytest.mark.parametrize("changed", ["a {} big {} cat", "a {} dog {} and a cat"])
def test_a_long_captions_changes_are_found_without_matching_every_word(changed, monkeypatch):
    monkeypatch.setattr(html_page, "SequenceMatcher", None)
    filler = "long " * 500
    before, after = f"a {filler} dog {filler} cat", changed.format(filler, filler)
    edits = list(html_page._edits(before, after))
    assert ["".join(side) for side in zip(*edits, strict=True)] == [before, after]
    assert [now.strip() for was, now in edits if was != now] in (["big"], ["and a"])
