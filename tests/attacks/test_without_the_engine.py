"""`craft`, and the named attacks on a plain classifier."""

from unittest.mock import patch

import pytest
import torch

from pytest_vlprobust import InputError, craft
from pytest_vlprobust.attacks import Problem
from pytest_vlprobust.attacks.auto import Auto
from pytest_vlprobust.attacks.radius import Radius
from pytest_vlprobust.tasks.objective import ClassScores
from pytest_vlprobust.threats.l2 import L2
from pytest_vlprobust.threats.linf import Linf
from tests import toys

IMAGES = torch.stack([toys.pixels(number) for number in range(6)])


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(IMAGES[0].numel(), 5))


@pytest.mark.parametrize(("norm", "eps", "order", "dual"), [("linf", 4 / 255, torch.inf, 1), ("l2", 0.5, 2, 2)])
def test_craft_reaches_the_optimum_of_a_linear_loss_and_leaves_the_model_alone(layer, norm, eps, order, dual):
    with torch.no_grad():
        found = craft(lambda images: layer(images)[:, 0], IMAGES, eps=eps, norm=norm)
        gains = (layer(found) - layer(IMAGES))[:, 0]
    assert gains.tolist() == pytest.approx([eps * layer[1].weight[0].norm(dual).item()] * 6, rel=1e-3)
    assert (found - IMAGES).flatten(1).norm(order, 1).max() <= eps + 1e-6
    assert not found.requires_grad
    assert layer[1].weight.grad is None


def test_craft_leaves_a_loss_that_is_flat_at_the_clean_images(layer):
    def drift(images):
        return (layer(images) - layer(IMAGES)).square().sum(1)

    noise = 2 / 255 * torch.randn_like(IMAGES).sign()
    assert drift(craft(drift, IMAGES, eps="2/255", steps=3)).min() > 20 * drift(IMAGES + noise).mean()


def test_craft_stays_between_black_and_white():
    found = craft(lambda images: images.sum((1, 2, 3)), torch.full((1, 1, 4, 4), 0.99), eps=0.1)
    assert found.unique().tolist() == [1]


@pytest.mark.parametrize(
    ("loss", "images", "message"),
    [
        (lambda images: images.sum(), IMAGES, "one value for each of 6 images"),
        (lambda images: images.detach().sum((1, 2, 3)), IMAGES, "gradient is zero"),
        (lambda images: images.sum((1, 2, 3)), 2 * IMAGES - 1, r"pixels in \[0, 1]"),
        (lambda images: images.sum((1, 2, 3)), IMAGES.half(), "float32"),
    ],
)
def test_craft_refuses_what_would_give_no_attack(loss, images, message):
    with pytest.raises(InputError, match=message):
        craft(loss, images, eps="2/255")


@pytest.mark.parametrize(("threat", "dual"), [(Linf, 1), (L2, 2)])
@torch.no_grad()
def test_attacks_run_on_any_function_that_gives_logits(layer, threat, dual):
    layer[1].weight *= 100  # As a trained model's, its logits are then far apart beside the margin for a tie.
    logits, weight = layer(IMAGES), layer[1].weight
    labels = logits.argmax(1)
    distances = (logits.amax(1, keepdim=True) - logits) / (weight[labels, None] - weight).norm(dual, 2)
    exact = distances.nan_to_num(torch.inf).amin(1)

    problem = Problem(ClassScores(layer, IMAGES, labels), IMAGES, threat(0.9))
    Radius().run(problem)
    assert [problem.radius(query) for query in problem.objective.clean] == pytest.approx(exact.tolist(), rel=0.06)

    eps = exact.sort().values[2:4].mean().item()
    problem = Problem(ClassScores(layer, IMAGES, labels), IMAGES, threat(eps))
    Auto(max_steps=400).run(problem)
    assert [not problem.is_standing(query) for query in problem.objective.clean] == (exact < eps).tolist()


def test_a_radius_is_found_where_only_the_descents_own_images_break_the_model():
    """A long descent on a transformer ends in a valley that narrow. SigLIP's did, in float32."""
    leads, visited = torch.linspace(0.2, 1, len(IMAGES)) / 255, set()

    def logits(images):
        keys = [image.detach().numpy().tobytes() for image in images]
        visited.update(keys if images.requires_grad else ())
        nearest = torch.cdist(images.flatten(1), IMAGES.flatten(1)).argmin(1)
        left = 1 - (images - IMAGES[nearest]).mean((1, 2, 3)) / leads[nearest]
        in_valley = torch.tensor([key in visited for key in keys])
        return torch.stack([10 * left.where(in_valley, left.clamp(min=0.7)), 0 * left], 1)

    problem = Problem(ClassScores(logits, IMAGES, torch.zeros(len(IMAGES), dtype=torch.long)), IMAGES, Linf(8 / 255))
    with patch.object(Radius, "_challenge"), patch.object(Radius, "_beaten", return_value=[]):
        Radius(steps=30).run(problem)
    assert list(map(problem.radius, problem.objective.clean)) == pytest.approx(leads.tolist(), rel=0.03)
