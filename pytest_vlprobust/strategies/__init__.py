"""Hypothesis strategies for perturbations, and the assertion that goes with them. See docs/properties.md."""

from hypothesis import Phase, settings

from pytest_vlprobust.perturbations.base import Compose, Context, Perturbation
from pytest_vlprobust.perturbations.images import (
    Blur,
    Brightness,
    Colour,
    Contrast,
    Crop,
    GaussianNoise,
    Jpeg,
    LinfNoise,
    Occlusion,
    Rescale,
    Rotate,
    Typographic,
)
from pytest_vlprobust.perturbations.synonyms import WordSwap
from pytest_vlprobust.perturbations.typos import Typo
from pytest_vlprobust.strategies.drawn_perturbations import (
    attacks,
    budgets,
    compositions,
    image_corruptions,
    linf_noise,
    picks,
    typos,
    word_swaps,
)
from pytest_vlprobust.strategies.real_attacks import Attack
from pytest_vlprobust.strategies.stability_assertion import assert_stable

__all__ = [
    "Attack",
    "Blur",
    "Brightness",
    "Colour",
    "Compose",
    "Context",
    "Contrast",
    "Crop",
    "GaussianNoise",
    "Jpeg",
    "LinfNoise",
    "Occlusion",
    "Perturbation",
    "Rescale",
    "Rotate",
    "Typo",
    "Typographic",
    "WordSwap",
    "assert_stable",
    "attacks",
    "budgets",
    "compositions",
    "image_corruptions",
    "linf_noise",
    "model_settings",
    "picks",
    "typos",
    "word_swaps",
]

model_settings = settings(
    deadline=None,
    max_examples=50,
    # Explaining a failure, and looking for a second one, would each run the model hundreds of times more.
    phases=[phase for phase in settings().phases if phase != Phase.explain],
    report_multiple_bugs=False,
)
