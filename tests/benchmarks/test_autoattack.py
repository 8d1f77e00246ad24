"""`auto` beside AutoAttack's APGD-CE and targeted APGD, on zero-shot classification."""

from dataclasses import replace

import pytest
import torch

from pytest_vlprobust import evaluate, load_data, load_model
from pytest_vlprobust.tasks import task_named
from tests import tiny
from tests.benchmarks.full_size import DEVICE, ON_GPU, seconds
from tests.benchmarks.published import ZeroShot
from tests.benchmarks.test_speed import pixels_of
from tests.tiny import scenes


def compare(model, data, eps, targets=9, **arguments):
    pyautoattack = pytest.importorskip("pyautoattack")
    ours = evaluate(model, data, task="classification", eps=eps, targets=targets, **arguments)
    classifier, images = ZeroShot(model.to(DEVICE).requires_grad_(False), data), pixels_of(model, data)
    peer = pyautoattack.AutoAttack(
        classifier, attacks=["apgd-ce", "apgd-t"], eps=eps, seed=0, version="custom", device=DEVICE
    )
    # The settings of its standard version.
    peer.apgd.n_restarts, peer.apgd_targeted.n_restarts, peer.apgd_targeted.n_target_classes = 1, 1, targets
    found = []
    theirs = seconds(lambda: found.append(peer.run_standard_evaluation(images, classifier.labels)[0]))

    def accuracy(pixels):
        with torch.no_grad():
            return (classifier(pixels).argmax(1) == classifier.labels).sum().item() / len(pixels)

    return {
        "robust accuracy": {
            "auto": ours.metrics["accuracy"].adversarial,
            "AutoAttack": accuracy(found[0]),
            "AutoAttack, rounded to 8 bits": accuracy((found[0] * 255).round() / 255),
        },
        "seconds": {"auto": ours.seconds, "AutoAttack": theirs},
        "stages": ours.stages,
    }


def check(found, slack=0.0):
    assert found["robust accuracy"]["auto"] <= found["robust accuracy"]["AutoAttack, rounded to 8 bits"] + slack
    assert found["seconds"]["auto"] <= found["seconds"]["AutoAttack"]


@pytest.mark.parametrize("levels", [10, 12, 14])
def test_on_the_adversarially_trained_model(figures, levels):
    data = scenes.dataset(500 if ON_GPU else 100, seed=77)
    # Two searches with other random starts differ on about one image in a hundred.
    check(figures(lambda: compare(load_model(tiny.ROBUST), data, levels / 255)), slack=0.01)


@pytest.mark.real_weights
def test_on_siglip(figures):
    data = load_data("sample")
    chosen = [data[position] for position in task_named("classification").choose(data)[: None if ON_GPU else 3]]
    some = replace(data, samples=chosen, class_names=data.classes)
    check(figures(lambda: compare(load_model("siglip"), some, 2 / 255)))
