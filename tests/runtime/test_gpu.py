"""What only a GPU can show. `.ci/gpu` runs these, with no network."""

from pathlib import Path

import pytest
import torch

from pytest_vlprobust import evaluate
from pytest_vlprobust.attacks import gradient_loop
from pytest_vlprobust.engine.prepared_model import forget_galleries
from pytest_vlprobust.models.albef.config import AlbefConfig
from pytest_vlprobust.models.loaders.albef_specs import random_albef
from tests import tiny, toy_speakers, toys
from tests.tiny import TASKS, scenes

pytestmark = pytest.mark.gpu
SCENES = scenes.dataset(100, seed=3)
VOCABULARY = Path(tiny.__file__).parent / "plain" / "vocab.txt"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("task", TASKS)
def test_half_precision_is_about_as_strong_as_float32(model, task, precision):
    arguments = {"attack": "margin", "task": task, "eps": "2/255" if task == "grounding" else "1/255", "device": "cuda"}
    half, full = (evaluate(model, SCENES, precision=each, **arguments) for each in (precision, "fp32"))
    assert (half.provenance["precision"], half.doubts) == (precision, ())
    assert half.asr >= full.asr - 0.04 > 0.2


@pytest.mark.parametrize("task", TASKS)
def test_the_judge_is_true_float32_whatever_the_caller_set(model, task, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    forget_galleries()
    gpu, cpu = (evaluate(model, SCENES, attack="fgsm", task=task, samples=8, device=each) for each in ("cuda", "cpu"))
    assert [q.clean_margin for q in gpu.queries] == pytest.approx([q.clean_margin for q in cpu.queries], abs=2e-4)
    assert torch.backends.cuda.matmul.allow_tf32
    assert all(weight.device.type == "cpu" for weight in model.parameters())


@pytest.mark.parametrize("attack", ["coattack", "coattack-si", "sga", "fooling-vqa", "auto", "radius"])
def test_a_run_repeats_exactly(model, attack):
    def run():
        forget_galleries()
        return evaluate(model, SCENES, attack=attack, eps="1/255", words=0, samples=16, device="cuda").queries

    assert run() == run()


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_a_run_with_long_attention_repeats_exactly(precision):
    config = AlbefConfig(
        image_layers=2,
        text_layers=2,
        first_fusion_layer=1,
        gradcam_layer=1,
        vocab_size=len(VOCABULARY.read_text().split()),
    )
    albef = random_albef(VOCABULARY, config)
    first, second = (evaluate(albef, SCENES[:8], attack="pgd", precision=precision, device="cuda") for _ in range(2))
    assert not first.notes
    assert all((a.witness.image == b.witness.image).all() for a, b in zip(first.queries, second.queries, strict=True))
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_second_run_comes_from_the_cache(model, tmp_path):
    first, second = (evaluate(model, SCENES, attack="pgd", device="cuda", cache_dir=tmp_path) for _ in range(2))
    assert (first.provenance["cases_from_cache"], second.provenance["cases_from_cache"]) == (0, len(SCENES))


@pytest.mark.parametrize("target", ["uni", "multi", "logit"])
def test_a_step_never_waits_for_the_device(model, monkeypatch, target):
    class Strict:
        """Forbids waiting from the end of the first step to the end of the last."""

        def __init__(self, optimiser):
            self.optimiser = optimiser

        def step(self, walk, loss, gradient, step):
            torch.cuda.set_sync_debug_mode("error" if step < 2 else "default")
            return self.optimiser.step(walk, loss, gradient, step)

    def ascend(walk, loss, optimiser, steps, **options):
        return gradient_loop.ascend(walk, loss, Strict(optimiser), steps, **options)

    monkeypatch.setattr("pytest_vlprobust.attacks.problem.ascend", ascend)
    try:
        assert evaluate(model, SCENES, attack="coattack", target=target, words=0, steps=3, device="cuda").seconds > 0
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_users_model_is_searched_in_half_precision_and_reaches_the_optimum():
    toy = toys.Linear()
    result = evaluate(toy, toys.data(), direction="TR", eps="3/255", words=0, device="cuda")
    assert result.provenance["precision"] != "fp32"
    assert {q.sample for q in result.queries if q.broken} == {
        f"toy{n}" for n, radius in enumerate(toys.exact_radii(toy, 12)) if 0 < radius < 3 / 255
    }


def shrunk(image):
    return image.resize((image.width * 3 // 4, image.height * 3 // 4))


@pytest.mark.parametrize(
    "arguments",
    [
        {"norm": "l2", "eps": 0.3},
        {"patch": 0.02},
        {"pipeline": shrunk, "eps": "4/255"},
        {"source": tiny.ROBUST, "eps": "8/255"},
        {"attack": "square", "queries": 100, "eps": "8/255"},
        {"task": "image-search"},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_each_threat_and_path_breaks_as_much_as_on_a_cpu(model, arguments):
    arguments = {"attack": "margin", "task": "classification", "samples": 24} | arguments
    gpu, cpu = (evaluate(model, SCENES, device=each, **arguments) for each in ("cuda", "cpu"))
    assert gpu.asr >= cpu.asr - 0.13
    assert (gpu.asr > 0, gpu.doubts) == (True, ())


@pytest.mark.parametrize("shipped", ["export", "half"])
def test_a_model_with_no_exact_gradient_is_broken_as_its_original_is(shipped):
    arguments = {"direction": "TR", "eps": "3/255", "words": 0, "device": "cuda"}
    if shipped == "export":
        result = evaluate(toys.Exported(toys.Linear()), toys.data(), surrogate=toys.Linear(), **arguments)
    else:
        result = evaluate(toys.Linear().half(), toys.data(), **arguments)
    assert result.asr == evaluate(toys.Linear(), toys.data(), **arguments).asr > 0


def test_answers_and_boxes_have_their_closed_form_radii():
    answers = evaluate(toy_speakers.yes_man(), toy_speakers.questions(3), attack="radius", task="vqa", device="cuda")
    detector, halves = toy_speakers.Detector(raises=1), toy_speakers.left_halves()
    boxes = evaluate(detector, halves, attack="radius", task="grounding", device="cuda")
    assert [255 * answers.radius, 255 * boxes.radius] == pytest.approx([1.75, 2.5], rel=0.04)
