"""The attacks, against closed forms and on the small trained models."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch import nn

from pytest_vlprobust import Dataset, InputError, RobustnessError, Sample, evaluate, load_model
from pytest_vlprobust.attacks import Inputs
from pytest_vlprobust.attacks.auto import Auto
from pytest_vlprobust.runtime.model_input_images import preprocess, resize
from pytest_vlprobust.runtime.preprocessing_geometry import visible_window
from pytest_vlprobust.tasks.retrieval import Retrieval
from tests import tiny, toys
from tests.tiny import TASKS, scenes

pytestmark = pytest.mark.slow
SCENES = scenes.dataset(40, seed=11)
IMAGE_ATTACKS = ["fgsm", "pgd", "ssap", "ssap-mim", "ssap-si", "fooling-vqa", "margin"]
JOINT_ATTACKS = ["vanilla", "coattack", "coattack-si", "sga"]


@pytest.fixture(scope="module")
def plain():
    return load_model(tiny.PLAIN)


def broken(result):
    return {query.sample for query in result.queries if query.broken}


class Affine(toys.Linear):
    """Its embedding's length hardly moves, so the margin between two classes is linear in the pixels."""

    def encode_image(self, images):
        return nn.functional.pad(super().encode_image(images), (0, 1), value=1e3)

    def encode_text(self, texts):
        return nn.functional.pad(super().encode_text(texts), (0, 1))


@pytest.mark.parametrize("attack", ["pgd", "fgsm", "ssap-mim"])
def test_pgd_reaches_a_linear_models_optimum(attack):
    model = Affine()
    result = evaluate(
        model, toys.data(2), attack=attack, task="classification", eps="4/255", quantize=False, precision="fp32"
    )
    texts = nn.functional.normalize(model.meanings[:2])
    for query in result.queries:
        number = int(query.sample[3:])
        slope = ((texts[1 - number] - texts[number]) @ model.layer.weight.detach()).view(3, toys.SIZE, toys.SIZE)
        optimum = toys.pixels(number) + 4 / 255 * slope.sign()
        assert np.abs(query.witness.image - optimum.numpy()).max() < 1e-6


@pytest.mark.parametrize("levels", [1, 2, 3, 4])
@pytest.mark.parametrize("task", [{"direction": "TR"}, {"task": "classification"}])
def test_auto_breaks_exactly_what_can_be_broken_on_a_linear_model(levels, task):
    model = toys.Linear()
    breakable = {f"toy{n}" for n, radius in enumerate(toys.exact_radii(model, 64)) if 0 < radius < levels / 255}
    result = evaluate(model, toys.data(64), eps=levels / 255, words=0, **task)
    assert broken(result) == breakable
    assert 0 < len(breakable) < 62
    assert not result.doubts


def test_radius_is_within_five_percent_on_a_linear_model():
    model = toys.Linear()
    exact = toys.exact_radii(model, 64)
    result = evaluate(model, toys.data(64), attack="radius", direction="TR")
    ratios = [query.radius / exact[int(query.sample[3:])] for query in result.queries if query.right_clean]
    assert len(ratios) > 60
    assert 1 <= min(ratios) <= max(ratios) < 1.05
    assert result.radius == pytest.approx(np.median([radius for radius in exact if radius > 0]), rel=0.05)
    assert min(eps for eps, _ in result.curve) < 1 / 255
    assert [asr for _, asr in result.curve] == sorted(asr for _, asr in result.curve)
    result.check(min_radius=0.9 * result.radius)
    with pytest.raises(RobustnessError, match=r"median radius .* is under the limit"):
        result.check(min_radius=1.1 * result.radius)


def test_a_radius_past_the_ceiling_counts_as_the_ceiling():
    result = evaluate(toys.Linear(), toys.data(), attack="radius", direction="TR", eps="1/255")
    assert result.radius == 1 / 255
    assert max(query.distance for query in result.queries) <= 1 / 255


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("attack", IMAGE_ATTACKS)
def test_every_image_attack_lowers_accuracy(plain, attack, task):
    result = evaluate(plain, SCENES, attack=attack, task=task, eps="8/255", samples=6)
    assert all(result.metrics[name].clean > 0.8 for name in result.gated)
    assert max(result.metrics[name].drop for name in result.gated) > 0
    assert {query.changed for query in result.queries if query.right_clean} == {"image"}


@pytest.mark.real_weights
@pytest.mark.parametrize("task", ["retrieval", "entailment", "grounding"])
@pytest.mark.parametrize("attack", ["bert-attack", *JOINT_ATTACKS])
def test_every_attack_with_text_lowers_accuracy(plain, attack, task):
    result = evaluate(plain, SCENES, attack=attack, task=task, eps="4/255", samples=4)
    assert max(result.metrics[name].drop for name in result.gated) > 0
    assert {query.changed for query in result.queries} & {"text", "both"}


@pytest.mark.real_weights
@pytest.mark.parametrize("protocol", [None, "paper"])
@pytest.mark.parametrize("pooling", ["cls", "full"])
@pytest.mark.parametrize("target", ["uni", "multi"])
def test_the_twelve_settings_of_table_1(plain, target, pooling, protocol):
    settings = {"target": target, "pooling": pooling, "protocol": protocol, "eps": "8/255", "samples": 6}
    text, image, both = (evaluate(plain, SCENES, attack=each, **settings) for each in ("bert-attack", "pgd", "vanilla"))
    assert min(text.asr, image.asr, both.asr) > 0
    for of_text, of_image, of_both in zip(text.queries, image.queries, both.queries, strict=True):
        assert of_both.texts == of_text.texts
        assert np.array_equal(of_both.witness.image, of_image.witness.image)


@pytest.mark.parametrize("task", TASKS)
def test_auto_is_at_least_as_strong_as_the_paper_and_agrees_with_radius(plain, task):
    settings = {"task": task, "eps": "2/255" if task == "grounding" else "1/255", "words": 0, "samples": 6}
    auto, paper = (
        evaluate(plain, SCENES, max_steps=25, **settings),
        evaluate(plain, SCENES, attack="coattack", **settings),
    )
    radius = evaluate(plain, SCENES, attack="radius", **settings)
    assert not auto.doubts
    assert auto.asr > 0
    assert auto.asr >= paper.asr
    assert sum(auto.stages.values()) == sum(query.broken for query in auto.queries) == auto.broken_by["image"]
    assert abs(sum(auto.stages.values()) - sum(radius.stages.values())) <= 2


def test_the_gate_passes_the_defended_model_and_fails_its_twin(plain):
    settings = {"task": "classification", "eps": "8/255", "samples": 6}
    evaluate(load_model(tiny.ROBUST), SCENES, max_steps=160, **settings).check(max_asr=0.2)
    with pytest.raises(RobustnessError, match="attack success rate 100%"):
        evaluate(plain, SCENES, **settings).check(max_asr=0.2)


@pytest.mark.parametrize("k", [1, 5])
def test_an_attack_that_stops_early_reports_no_deeper_metric(k):
    result = evaluate(toys.Linear(), toys.data(30), eps="12/255", words=0, k=k, direction="IR", max_steps=20)
    assert list(result.metrics) == ["IR@1", "IR@5"][: 1 + (k == 5)]
    assert result.asr > 0.9
    assert all(query.rank >= k for query in result.queries if query.broken)


def test_a_fused_model_is_attacked_at_depth(plain):
    assert evaluate(plain, SCENES, attack="margin", eps="8/255", k=5, samples=4).metrics["TR@5"].asr == 1


def test_work_per_survivor_is_capped():
    passes = {}
    for cap in (20, 200):
        model = toys.Counting(noise=0)
        assert evaluate(model, toys.data(), eps="1/255", words=0, direction="TR", max_steps=cap, samples=2).asr == 0
        passes[cap] = model.images / 2
    assert passes[20] < 20 + 20
    assert 150 < passes[200] < 200 + 30


def test_auto_among_attacked_distractors_does_not_stop_at_the_clean_ones():
    result = evaluate(toys.Linear(), toys.data(30), eps="8/255", words=0, gallery="attacked")
    assert result.asr == 1
    assert len({query.witness for query in result.queries}) == 30


def test_an_attacked_gallery_encodes_only_the_captions_that_changed():
    class Reading(toys.Linear):
        def encode_text(self, texts):
            read.extend(texts)
            return super().encode_text(texts)

    class Renumber:
        def run(self, problem):
            return Inputs(texts=[["picture of item 40"]] * len(problem.cases))

    read = []
    result = evaluate(Reading(noise=0.1), toys.data(), attack=Renumber(), gallery="attacked", samples=1)
    assert result.metrics["IR@1"].asr == 1
    assert sorted(int(text.split()[-1]) for text in read if "item" in text) == [*range(12), 40]


class Enlarged(nn.Module):
    """The same model behind another input size."""

    image_size = (2 * toys.SIZE, 3 * toys.SIZE)

    def __init__(self):
        super().__init__()
        self.inner = toys.Linear()

    def encode_image(self, images):
        assert images.shape[2:] == self.image_size
        return self.inner.encode_image(resize(images, (toys.SIZE, toys.SIZE)))

    def encode_text(self, texts):
        return self.inner.encode_text(texts)


@pytest.mark.parametrize("attack", ["auto", "sga", "coattack"])
def test_transfer_crafts_on_the_source_within_the_targets_budget(attack):
    class NoGradient(toys.Linear):
        def encode_image(self, images):
            return super().encode_image(images).detach()

    result = evaluate(NoGradient(), toys.data(), attack=attack, source=Enlarged(), eps="12/255", words=0)
    assert result.asr > 0.25
    assert not result.doubts
    for query in result.queries:
        clean = (toys.pixels(int(query.sample[3:])) * 255).round().numpy()
        assert np.abs(query.witness.image - clean).max() == 12


def test_transfer_between_trained_models_is_weaker_than_a_direct_attack(plain):
    settings = {"attack": "margin", "task": "classification", "eps": "2/255", "samples": 12}
    assert evaluate(plain, SCENES, source=tiny.ROBUST, **settings).asr < evaluate(plain, SCENES, **settings).asr


@pytest.mark.parametrize("classes", [2, 3])
def test_few_classes_and_a_gallery_smaller_than_the_recall_depth(plain, classes):
    assert evaluate(toys.Linear(), toys.data(classes), task="classification", eps="16/255").asr == 1
    few = replace(SCENES, samples=SCENES[:classes])
    assert evaluate(plain, few, attack="pgd").metrics["IR@10"].adversarial == 1


def test_a_grid_of_boxes_stands_in_for_missing_proposals(plain):
    data = replace(SCENES, samples=[replace(sample, proposals=()) for sample in SCENES[:8]])
    result = evaluate(plain, data, attack="margin", task="grounding", eps="8/255")
    assert result.metrics["accuracy"].clean > 0
    assert result.commonest_answer["accuracy"] > 0
    assert result.asr > 0.8


@pytest.mark.parametrize("setting", [{"target": "multi"}, {"pooling": "full"}])
def test_a_dual_encoder_has_no_fused_settings(setting):
    with pytest.raises(InputError, match="need a fused model"):
        evaluate(toys.Linear(), toys.data(), attack="pgd", **setting)


def test_resizing_matches_torch():
    images = torch.rand(2, 3, 10, 14, generator=torch.Generator().manual_seed(0))
    for antialias in (False, True):
        expected = nn.functional.interpolate(images, (7, 21), mode="bicubic", antialias=antialias).clamp(0, 1)
        assert torch.allclose(resize(images, (7, 21), antialias), expected, atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_variable_says_which_kind_of_cpu_to_run_as(monkeypatch, precision):
    monkeypatch.setenv("VLPROBUST_CPU_PRECISION", precision)
    for attack in ("radius", "fgsm"):
        assert evaluate(toys.Linear(), toys.data(2), attack=attack, device="cpu").provenance["precision"] == precision


@pytest.mark.parametrize("max_steps", [None, 100, 310, 700, 940])
def test_more_targets_take_no_step_from_any_stage(max_steps):
    plans = [Auto(max_steps=max_steps, targets=targets).plan for targets in range(14)]
    for fewer, more in pairwise(plans):
        assert all(more[stage] == steps for stage, steps in fewer.items() if stage[0] != "scouting")
    assert max_steps or all(not Auto(targets=targets).cut_stages for targets in range(14))


class Decoys(nn.Module):
    """Four classes are close behind and out of reach. The last is far behind, and one level darker takes it ahead."""

    image_size, classes = toys.SIZE, tuple("abcdef")

    def classify(self, pixels):
        brighter = 255 * (pixels - toys.pixels(0)).mean((1, 2, 3))[:, None]
        slopes = pixels.new_tensor([0, 0.1, 0.1, 0.1, 0.1, -21])
        return brighter * slopes - pixels.new_tensor([0, 1, 1.1, 1.2, 1.3, 20])


@pytest.mark.parametrize("targets", [0, 1, 3, 9])
def test_few_targets_are_those_that_the_budget_can_reach(targets):
    data = Dataset([Sample("photo", toys.photo(0), label="a")])
    result = evaluate(Decoys(), data, task="classification", eps="1/255", targets=targets, precision="fp32")
    assert [query.answer for query in result.queries if query.broken] == ["f"] * bool(targets)


def test_a_budget_that_cuts_a_stage_says_so():
    held = {"eps": "1/255", "words": 0, "direction": "TR", "samples": 1}
    cut, whole = (evaluate(toys.Cells(), toys.cells_data(), max_steps=each, **held) for each in (310, None))
    assert (cut.notes, whole.notes) == (("max_steps=310 cut these stages of auto short: joint, targeted",), ())
    assert (whole.settings["revision"], whole.settings["options"]["max_steps"]) == (1, 940)


@pytest.mark.real_weights
@pytest.mark.parametrize("attack", [{"max_steps": 2}, {"attack": "coattack"}])
@pytest.mark.parametrize(
    ("foreign", "searched"), [(0, True), (6, False), (12, False)], ids=["English", "half English", "Chinese"]
)
def test_a_budget_of_words_that_could_not_be_used_is_no_verdict(attack, foreign, searched):
    texts = ["\u4e00\u53ea\u72d7"] * foreign + ["A large dog is running on the grass"] * (12 - foreign)
    data = Dataset([Sample(str(n), toys.photo(n), (f"{text} {n}",)) for n, text in enumerate(texts)])
    result = evaluate(toys.Linear(noise=0), data, eps="1/255", direction="IR", **attack)
    assert ["write words=0" in doubt for doubt in result.doubts] == [True] * (not searched)
    evaluate(toys.Linear(noise=0), data, eps="1/255", direction="IR", words=0, **attack).check()


@pytest.mark.parametrize(
    "attack", [{"attack": "margin", "steps": 2}, {"max_steps": 62, "words": 0}, {"attack": "radius"}]
)
def test_work_grows_in_step_with_one_images_captions(attack, monkeypatch):
    def texts_scored(captions):
        scored.clear()
        first = Sample("many", toys.photo(0), tuple(f"v{n} item 0" for n in range(captions)))
        evaluate(toys.Linear(noise=0), Dataset([first, *toys.data(4)[1:]]), eps="1/255", **attack)
        return sum(scored)

    scored, texts_of = [], Retrieval.texts_of
    monkeypatch.setattr(
        Retrieval, "texts_of", lambda *given: scored.extend(len(case.texts) for case in given[2]) or texts_of(*given)
    )
    assert texts_scored(80) < 5 * texts_scored(20)


@pytest.mark.parametrize(
    ("fit", "window"),
    [(ImageOps.fit, (100, 0, 200, 200)), (ImageOps.pad, (0, -100, 400, 400)), (Image.Image.resize, (0, 0, 400, 200))],
)
def test_the_part_of_an_image_that_the_model_is_shown(fit, window):
    assert visible_window(partial(preprocess, fitting(fit)), (400, 200)) == pytest.approx(window, abs=1)


def fitting(fit):
    model = load_model(tiny.PLAIN)
    model.preprocess = lambda image: torch.from_numpy(np.array(fit(image, (48, 48)))).permute(2, 0, 1) / 255
    return model


def test_grounding_follows_the_models_own_crop():
    def widened(sample):
        image = ImageOps.expand(sample.image, (24, 0, 24, 0))

        def moved(box):
            return (box[0] + 24, *box[1:])

        phrases = [phrase._replace(box=moved(phrase.box)) for phrase in sample.phrases]
        return replace(sample, image=image, phrases=phrases, proposals=list(map(moved, sample.proposals)))

    model = fitting(ImageOps.fit)
    square, wide = (
        evaluate(model, Dataset(list(map(change, SCENES[:8]))), task="grounding", attack="noise")
        for change in (lambda sample: sample, widened)
    )
    assert [each.clean_margin for each in wide.queries] == pytest.approx([each.clean_margin for each in square.queries])
