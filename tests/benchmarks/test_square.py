"""`square` beside pyautoattack's Square, at equal queries, on the small trained models."""

import pytest
import torch

from pytest_vlprobust import evaluate, load_model
from tests import tiny
from tests.benchmarks.published import ZeroShot
from tests.benchmarks.test_speed import pixels_of
from tests.tiny import scenes


def broken_by_each(spec, levels, queries, seed, count=100):
    square = pytest.importorskip("pyautoattack.square").SquareAttack
    model, data = load_model(spec), scenes.dataset(count, seed=seed)
    ours = evaluate(
        model, data, task="classification", attack="square", queries=queries, eps=levels / 255, device="cpu"
    )
    classifier, images = ZeroShot(model.requires_grad_(False), data), pixels_of(model, data)
    with torch.no_grad():
        right = classifier(images).argmax(1) == classifier.labels
        found = square(classifier, n_queries=queries, eps=levels / 255, device="cpu").perturb(images, classifier.labels)
        theirs = right & (classifier(found).argmax(1) != classifier.labels)
    return {"right": int(right.sum()), "square": ours.metrics["accuracy"].broken, "pyautoattack": int(theirs.sum())}


@pytest.mark.parametrize("queries", [200, 1000])
@pytest.mark.parametrize(("name", "levels"), [("PLAIN", 3), ("ROBUST", 13)])
def test_square_beside_pyautoattack(figures, name, levels, queries):
    # Its shapes were chosen on other scenes.
    found = figures(lambda: broken_by_each(getattr(tiny, name), levels, queries, seed=91))
    assert found["square"] >= found["pyautoattack"] > 0
