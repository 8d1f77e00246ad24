"""An export loads as data, and what the attack broke is wrong when that is scored."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pytest_vlprobust import InputError, Question, evaluate, load_data, load_model
from pytest_vlprobust.data.images import open_image
from pytest_vlprobust.errors import UnsupportedTaskError
from tests import tiny
from tests.tiny import scenes

pytestmark = pytest.mark.slow

CONFTEST = """
import pytest
from tests.report import test_export_as_data as here

vlp_model = pytest.fixture(lambda: here.{model}, name="vlp_model")
vlp_data = pytest.fixture(lambda: here.{data}, name="vlp_data")
"""
GATE = "@vlp_robust({})\ndef test_{}(): ...\n"
MARGIN = 'attack="margin", eps="8/255", steps=10'


def plain():
    return load_model(tiny.PLAIN)


def cropping():
    """It is shown the middle square, at half its size."""
    model = plain()
    squash = model.preprocess

    def preprocess(image):
        side = min(image.size)
        left, top = (image.width - side) // 2, (image.height - side) // 2
        return squash(image.crop((left, top, left + side, top + side)).resize((48, 48), Image.Resampling.BOX))

    model.preprocess = preprocess
    return model


def six_scenes():
    return scenes.dataset(6)


def wide_scenes():
    """At twice the size, with 40 pixels more on each side. One more phrase and its box lie out there."""

    def moved(x, y, width, height):
        return 2 * x + 40, 2 * y, 2 * width, 2 * height

    def widened(sample):
        canvas = Image.new("RGB", (176, 96), "grey")
        canvas.paste(sample.image.resize((96, 96), Image.Resampling.NEAREST), (40, 0))
        phrases = [*((text, moved(*box)) for text, box in sample.phrases), ("the ring", (0, 0, 30, 30))]
        proposals = [*(moved(*box) for box in sample.proposals), (0, 0, 30, 30)]
        return replace(sample, image=canvas, phrases=phrases, proposals=proposals)

    return replace(six_scenes(), samples=list(map(widened, six_scenes())))


def pairs_of_scenes():
    mirrored = [replace(each, id=f"{each.id}-b", image=each.image.transpose(0)) for each in six_scenes()]
    return replace(six_scenes(), samples=[replace(each, group=each.id[:12]) for each in [*six_scenes(), *mirrored]])


@pytest.fixture
def export(pytester):
    def run(*gates, model="plain()", data="six_scenes()"):
        pytester.makeconftest(CONFTEST.format(model=model, data=data))
        source = "".join(GATE.format(gate, name) for gate, name in zip(gates, "abc", strict=False))
        pytester.makepyfile(test_gates=f"from pytest_vlprobust import vlp_robust\n{source}")
        pytester.runpytest("--vlp-export=out", "--vlp-no-cache")
        results = json.loads(Path("out/manifest.json").read_text())["results"]
        assert len(results) == len(gates)
        return results[0] if len(gates) == 1 else results

    return run


def rewrite(change):
    manifest = json.loads(Path("out/manifest.json").read_text())
    change(manifest)
    Path("out/manifest.json").write_text(json.dumps(manifest))


def scored(data, model=None, **settings):
    """Each query's outcome on the data as it is."""
    queries = evaluate(model or plain(), data, attack="noise", severity=1, **settings).queries
    queries = [each for each in queries if each.kind == settings.get("direction", each.kind)]
    return Counter((each.sample.partition("#")[0], each.clean_texts, each.right_clean) for each in queries)


def reported(result):
    assert any(each["right_clean"] and not each["right_adversarial"] for each in result["queries"])
    return Counter((each["sample"], tuple(each["texts"]), each["right_adversarial"]) for each in result["queries"])


@pytest.mark.parametrize(
    "settings",
    [{"task": "classification"}, {"task": "entailment"}, {"task": "grounding"}, {"direction": "TR"}],
    ids=str,
)
def test_scoring_it_again_gives_the_reported_outcomes(export, settings):
    result = export(f'attack="margin", eps="1/255", steps=10, **{settings}')
    assert scored(load_data("out"), **settings) == reported(result)


def test_an_export_that_is_the_data_is_not_replaced(export, pytester):
    export(f"{MARGIN}, samples=2")
    manifest = Path("out/manifest.json").read_bytes()
    run = pytester.runpytest("--vlp-data=out", "--vlp-export=out")
    run.stderr.fnmatch_lines(["*would replace the export that is the data*"])
    assert Path("out/manifest.json").read_bytes() == manifest


def test_classes_and_prompts_are_kept(export):
    export(f'{MARGIN}, task="classification", samples=2')
    data = load_data("out")
    assert (len(data), data.classes, data.templates) == (2, six_scenes().classes, scenes.TEMPLATES)


def test_attacked_texts_keep_their_labels(export):
    result = export('attack="typos", task="entailment"')
    data, clean = load_data("out"), {sample.id: sample for sample in six_scenes()}
    expected = [
        (q["sample"], q["texts"][0], clean[q["sample"]].hypotheses[q["index"]].label) for q in result["queries"]
    ]
    assert any(each["texts"] != each["clean_texts"] for each in result["queries"])
    assert sorted((sample.id, *claim) for sample in data for claim in sample.hypotheses) == sorted(expected)


def test_several_images_of_a_sample_are_right_for_each_other(export):
    result = export(f"{MARGIN}, samples=3")
    data = load_data("out")
    attacked = [sample for sample in data if sample.image.parent.name == "attacked"]
    assert {f"attacked/{sample.image.name}" for sample in attacked} == {each["image"] for each in result["witnesses"]}
    assert len(attacked) > 3 == len(data) - len(attacked)
    assert len({(sample.id.partition("#")[0], sample.group) for sample in attacked}) == 3
    assert len({sample.group or sample.id for sample in attacked}) == 3
    assert "not attacked are included clean" in data.notes[1]
    assert "that was broken may be right" in data.notes[2]
    queries = evaluate(plain(), data, attack="noise", severity=1, direction="IR").queries
    assert all(each.answer.partition("#")[0] != each.sample.partition("#")[0] for each in queries)


def test_one_attacked_image_among_clean_ones_is_not_found_by_its_captions(export):
    result = export('attack="pgd", eps="8/255", samples=1')
    assert scored(load_data("out"), samples=1) == reported(result)


def test_image_search(export):
    result = export(f'{MARGIN}, task="image-search", samples=1', data="pairs_of_scenes()")
    data = load_data("out")
    assert {sample.id: sample.group for sample in data} == {sample.id: sample.group for sample in pairs_of_scenes()}
    assert scored(data, task="image-search", samples=1) == reported(result)


def test_boxes_follow_the_model_s_crop(export):
    result = export(f'{MARGIN}, task="grounding"', model="cropping()", data="wide_scenes()")
    data, small = load_data("out"), {sample.id: sample for sample in six_scenes()}
    for sample in [sample for sample in data if sample.phrases]:
        original = small[sample.id.partition("#")[0]]
        assert set(sample.phrases) <= set(original.phrases)
        assert sample.proposals == original.proposals
    assert "outside the model's crop" in data.notes[1]
    inside = Counter({key: count for key, count in reported(result).items() if key[1] != ("the ring",)})
    assert scored(data, cropping(), task="grounding") == inside


def test_the_first_release_s_export_has_no_window(export):
    def as_released(manifest):
        [result] = manifest["results"]
        del result["inputs"]
        for sample in result["samples"]:
            del sample["window"]

    export('attack="noise", task="grounding", samples=1', data="wide_scenes()")
    rewrite(as_released)
    assert load_data("out")[0].proposals[-1] == pytest.approx((0, 0, 30 * 48 / 176, 15))


def test_float_pixels_are_not_rounded_back_to_the_clean_image(export):
    export('attack="margin", eps="0.4/255", quantize=False, task="classification"')
    data, clean = load_data("out"), {sample.id: np.asarray(sample.image, int) for sample in six_scenes()}
    changes = [np.abs(np.asarray(open_image(sample.image)) - clean[sample.id]).max() for sample in data]
    assert max(changes) == 1
    assert "Rounded float pixels" in data.notes[1]
    result = export('attack="radius", eps="8/255", min_radius="1/255", task="classification"')
    assert scored(load_data("out"), task="classification") == reported(result)


def test_questions_are_read_with_their_attacked_texts(export):
    def as_questions(manifest):
        [result] = manifest["results"]
        for sample in result["samples"]:
            questions = [Question(each["text"], (each["label"],), options) for each in sample.pop("hypotheses")]
            sample["questions"] = [each._asdict() for each in questions]

    options = ("neutral", "entailment", "contradiction")
    export('attack="typos", task="entailment"')
    expected = [[Question(text, (label,), options) for text, label in each.hypotheses] for each in load_data("out")]
    rewrite(as_questions)
    assert [list(sample.questions) for sample in load_data("out", task="vqa")] == expected


def test_several_results_are_never_mixed(export):
    gate = 'attack="margin", steps=2, eps="{}/255", task="{}", samples={}'.format
    export(gate(1, "classification", 1), gate(2, "classification", 2), gate(1, "grounding", 1))
    with pytest.raises(InputError, match=r"(?s)holds 3 results.*':1'.*2: test_gates.py::test_b.*classification.*2/255"):
        load_data("out")
    with pytest.raises(InputError, match="holds 2 results"):
        load_data("out", task="classification")
    with pytest.raises(UnsupportedTaskError, match="no result for retrieval"):
        load_data("out", task="retrieval")
    with pytest.raises(InputError, match="no result 'test_d'"):
        load_data("out:test_d")
    assert [len(load_data(spec)) for spec in ("out:1", "out:2", "out:test_b", "out/manifest.json:2")] == [1, 2, 2, 2]
    data = load_data("out", task="grounding")
    assert "test_gates.py::test_c" in data.notes[0]
    assert data.notes[1] == "Left out the export's other results: 1, 2."


def test_it_is_the_data_of_a_later_run_even_when_zipped(export, pytester):
    export(f'{MARGIN}, task="classification"')
    shutil.make_archive("evidence", "zip", base_dir="out")
    pytester.makeconftest("")
    for spec in ("out", "evidence.zip"):
        pytester.runpytest(f"--vlp-data={spec}", f"--vlp-model={tiny.PLAIN}", "--vlp-json=r.json")
        [result] = json.loads(Path("r.json").read_text())["results"]
        assert (result["metrics"]["accuracy"]["queries"], result["metrics"]["accuracy"]["clean"]) == (6, 0)
        assert any("Read the attacked inputs of test_gates.py::test_a" in note for note in result["notes"])


def test_what_cannot_be_read_says_why(export):
    result = export('attack="noise", task="classification", samples=1')
    for name in ("first", "second"):
        shutil.copytree("out", f"runs/{name}")
    with pytest.raises(InputError, match=r"has an export in .*first"):
        load_data("runs")
    Path("out", result["witnesses"][0]["image"]).unlink()
    for change, message in [
        (lambda manifest: None, "lacks attacked/"),
        (lambda manifest: manifest["results"][0].pop("queries"), "expected the manifest as it was exported"),
        (lambda manifest: manifest["results"][0].pop("tie"), "counterexample has no labels"),
        (lambda manifest: manifest["results"].clear(), "holds no results"),
        (lambda manifest: manifest.update(format=2), "has format 2"),
    ]:
        rewrite(change)
        with pytest.raises(InputError, match=message):
            load_data("out")
