"""Every corruption at every severity, and properties over the same range.

Each gate has the default limit, 10%, or --vlp-max-asr. A model is expected to fail at the harsh end: the table shows
where. To gate on today's figures instead, use --vlp-save and --vlp-compare.
"""

import pytest
from hypothesis import given, settings

from pytest_vlprobust import strategies as vlp
from pytest_vlprobust import vlp_robust
from pytest_vlprobust.attacks.corruptions import CORRUPTIONS
from pytest_vlprobust.perturbations.typos import SLIPS

EVERY_KIND = list(CORRUPTIONS)
PERTURBATIONS = {
    "images": vlp.image_corruptions(max_severity=5),
    "typos": vlp.typos(max_edits=5, kinds=list(SLIPS)),
    "word-swaps": vlp.word_swaps(max_words=2),
    "jpeg-and-a-typo": vlp.compositions(vlp.image_corruptions(max_severity=2, kinds="jpeg"), vlp.typos()),
}


@vlp_robust(attack=EVERY_KIND, severity=1)
def test_severity_1(): ...


@vlp_robust(attack=EVERY_KIND, severity=2)
def test_severity_2(): ...


@vlp_robust(attack=EVERY_KIND, severity=3)
def test_severity_3(): ...


@vlp_robust(attack=EVERY_KIND, severity=4)
def test_severity_4(): ...


@vlp_robust(attack=EVERY_KIND, severity=5)
def test_severity_5(): ...


@pytest.mark.parametrize("kind", PERTURBATIONS)
def test_match_survives(vlp_model, vlp_data, kind):
    @settings(vlp.model_settings, max_examples=200, derandomize=True)
    @given(pick=vlp.picks(), perturb=PERTURBATIONS[kind])
    def match_survives(pick, perturb):
        vlp.assert_stable(vlp_model, vlp_data, perturb, pick=pick)

    match_survives()
