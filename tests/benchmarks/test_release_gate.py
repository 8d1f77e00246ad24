"""The shipped release gate, on real SigLIP, and the cache."""

import copy
from pathlib import Path

import pytest
import torch

from pytest_vlprobust import RobustnessError, evaluate, load_data
from pytest_vlprobust.engine.prepared_model import forget_galleries
from suites.test_gate import test_no_less_robust_than_the_baseline as shipped
from tests.benchmarks.full_size import clip, seconds

(MARK,) = (mark for mark in shipped.pytestmark if mark.name == "vlp_robust")
SETTINGS = {name: MARK.kwargs[name] for name in ("attack", "direction", "samples")}
BASELINE = Path(__file__).parents[2] / "suites" / MARK.kwargs["baseline"]


def verdict(model, **arguments):
    result = evaluate(model, load_data("sample"), **SETTINGS, **arguments)
    try:
        result.check(baseline=BASELINE)
    except RobustnessError as error:
        return {"median radius x 255": result.radius * 255, "verdict": str(error).partition("\n")[0]}
    return {"median radius x 255": result.radius * 255, "verdict": "passed"}


def with_noise(model, share):
    """Each matrix of the image tower gets noise of `share` times its own spread."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in model.model.vision_model.encoder.parameters():
        if weight.dim() == 2:
            weight.data += share * weight.std() * torch.randn(weight.shape, generator=generator)
    return model


@pytest.mark.parametrize("share", [0, 0.15])
def test_weight_noise(figures, siglip, share):
    def measure():
        model = with_noise(siglip, share)
        saturated = evaluate(model, load_data("sample"), direction="TR", samples=6, words=0, max_steps=10)
        return verdict(model) | {"clean": saturated.metrics["TR@1"].clean, "ASR at 2/255": saturated.asr}

    assert (figures(measure)["verdict"] == "passed") == (not share)


def test_the_unchanged_model_under_other_seeds_and_precisions(figures, siglip):
    def measure():
        found = {f"seed {seed}": verdict(siglip, seed=seed) for seed in range(1, 6)}
        return found | {"bf16": verdict(siglip, precision="bf16")}

    assert {each["verdict"] for each in figures(measure).values()} == {"passed"}


def test_a_second_run_from_the_cache(figures, tmp_path):
    model, results = clip("ViT-B-32"), []
    evaluate(model, load_data("sample")[:2], attack="bert-attack")  # Loads BERT.

    def run():
        forget_galleries()
        results.append(evaluate(model, load_data("sample"), attack="coattack", cache_dir=tmp_path))

    found = figures(
        lambda: {"first": seconds(run), "second": seconds(run), "reused": results[1].provenance["cases_from_cache"]}
    )
    assert found["reused"] == 64
    assert found["second"] <= found["first"] / 4
