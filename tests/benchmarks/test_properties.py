"""How soon a property finds a counterexample, what an example costs, and what guidance by the margin is worth."""

import os
import time
from contextlib import suppress
from itertools import pairwise
from statistics import median

import pytest
from hypothesis import Phase, given, seed, settings
from PIL import Image

from pytest_vlprobust import InconclusiveError, RobustnessError, load_data, load_model
from pytest_vlprobust import strategies as vlp
from pytest_vlprobust.engine.prepared_model import forget_galleries
from pytest_vlprobust.strategies import stability_assertion
from tests import tiny
from tests.tiny import scenes

MODEL = os.environ.get("VLP_BENCHMARK_MODEL", "siglip")
DATA = os.environ.get("VLP_BENCHMARK_DATA", "sample")
PICTURE = os.environ.get("VLP_BENCHMARK_PICTURE")
SEEDS = int(os.environ.get("VLP_BENCHMARK_SEEDS", 20))
LIMIT_SECONDS = 120
MOST_COST = 1.3
EXAMPLES_TIMED = 30
EXAMPLES_SEARCHED = 100


def run_property(model, data, strategy, using, random_seed=0, check=vlp.assert_stable, **options):
    """The counterexample, if there is one."""

    @seed(random_seed)
    @settings(using, database=None)
    @given(pick=vlp.picks(), perturb=strategy)
    def holds(pick, perturb):
        check(model, data, perturb, pick=pick, **options)

    try:
        holds()
    except InconclusiveError:
        raise
    except RobustnessError as error:
        return error
    return None


@pytest.mark.real_weights
def test_find_and_shrink_a_counterexample(benchmark):
    """From nothing: loading the model and encoding the gallery are timed too."""
    ends = []

    def counted(*arguments, **options):
        try:
            vlp.assert_stable(*arguments, **options)
        finally:
            ends.append(time.perf_counter())

    def find():
        forget_galleries()
        strategy = vlp.image_corruptions(max_severity=3)
        return run_property(load_model(MODEL), load_data(DATA), strategy, vlp.model_settings, check=counted)

    error = benchmark.pedantic(find, rounds=1)
    assert error is not None
    benchmark.extra_info.update(counterexample=str(error), examples=len(ends), search_seconds=ends[-1] - ends[0])
    if PICTURE:
        (query,) = error.result.worst(1)
        evidence = error.result.evidence(query)
        panels = [
            each for each in (evidence.clean_image, query.witness.image, evidence.rival_image) if each is not None
        ]
        _, height, width = panels[0].shape
        picture = Image.new("RGB", (len(panels) * (width + 8) - 8, height), "white")
        for at, panel in enumerate(panels):
            picture.paste(Image.fromarray(panel.transpose(1, 2, 0)), (at * (width + 8), 0))
        picture.save(PICTURE)
    assert benchmark.stats["max"] < LIMIT_SECONDS


@pytest.mark.real_weights
@pytest.mark.parametrize("changed", ["image", "text"])
def test_cost_of_an_example(benchmark, monkeypatch, changed):
    """All of an example, Hypothesis included, against a dual encoder's pass on the inputs that it changed."""
    model, data = load_model(MODEL), load_data(DATA)
    strategy, method = (vlp.image_corruptions(), "encode_image") if changed == "image" else (vlp.typos(), "encode_text")
    encode, calls, ends = getattr(model, method), [], []

    def timed(inputs):
        started = time.perf_counter()
        encoded = encode(inputs).cpu()
        calls.append(time.perf_counter() - started)
        return encoded

    def example(*arguments, **options):
        with suppress(RobustnessError):
            vlp.assert_stable(*arguments, **options)
        ends.append((time.perf_counter(), list(calls)))
        calls.clear()

    monkeypatch.setattr(model, method, timed)
    using = settings(vlp.model_settings, max_examples=EXAMPLES_TIMED + 1)
    benchmark.pedantic(run_property, (model, data, strategy, using), {"check": example, "device": "cpu"}, rounds=1)
    # The first example encodes the gallery. A text that comes up again needs no pass, so it has no ratio.
    costs = [(end - start, passes) for (start, _), (end, passes) in pairwise(ends) if passes]
    assert {len(passes) for _, passes in costs} == {1}
    ratio = sum(whole for whole, _ in costs) / sum(passes[0] for _, passes in costs)
    benchmark.extra_info.update(
        examples=len(costs),
        example_seconds=median(whole for whole, _ in costs),
        forward_seconds=median(passes[0] for _, passes in costs),
        ratio=ratio,
    )
    assert ratio <= MOST_COST


@pytest.mark.parametrize(("spec", "severity"), [(tiny.PLAIN, 1), (tiny.ROBUST, 2)], ids=["plain", "robust"])
def test_guided_against_unguided(benchmark, monkeypatch, spec, severity):
    """How many seeds find a failure in the same number of examples. This reports, and holds neither to a figure."""
    model, data, strategy = load_model(spec), scenes.dataset(100), vlp.image_corruptions(severity)

    def failures(*phases):
        using = settings(vlp.model_settings, max_examples=EXAMPLES_SEARCHED, phases=phases)
        found = [run_property(model, data, strategy, using, each, task="classification") for each in range(SEEDS)]
        return {each for each, error in enumerate(found) if error is not None}

    guided = benchmark.pedantic(failures, (Phase.generate, Phase.target), rounds=1)
    # Hypothesis also steers its mutations by targets, outside the target phase.
    monkeypatch.setattr(stability_assertion, "target", lambda observation, label: None)
    unguided = failures(Phase.generate)
    benchmark.extra_info.update(
        seeds=SEEDS, examples=EXAMPLES_SEARCHED, guided=len(guided), unguided=len(unguided), both=len(guided & unguided)
    )
    assert guided | unguided, "there is nothing to find, so the comparison says nothing"
