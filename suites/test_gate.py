"""A quick gate to copy. Stock models are not robust: each limit says what it rests on."""

import pytest

from pytest_vlprobust import vlp_robust


# At this budget SigLIP loses 5 of these 12 images' TR queries. Its limit allows two more, since the search's precision
# differs between machines. IR is left out because, at 21 of 24, it could hardly get worse.
# A model that nobody measured gets --vlp-max-asr, or else the default limit of 50%.
@vlp_robust(
    attack="coattack",
    eps="1/255",
    samples=12,
    direction="TR",
    max_asr={"siglip": 0.6, "*": None},
    skip_unsupported=True,
)
def test_coattack(): ...


# The release gate. Strong attacks break nearly every query of an undefended model, so a success rate cannot show that
# it got worse. The radius can. The baseline is SigLIP's, measured on the sample set. For your own model or data,
# record one with --vlp-save=FILE and pass --vlp-compare=FILE.
@pytest.mark.skipif(
    "(config.option.vlp_data or config.getini('vlp_data'))"
    " and not (config.option.vlp_save or config.option.vlp_compare or config.getini('vlp_compare'))",
    reason="the shipped baseline is for the sample set: record yours with --vlp-save, then pass --vlp-compare",
)
@vlp_robust(attack="radius", direction="TR", samples=6, baseline="baselines/siglip.json", skip_unsupported=True)
def test_no_less_robust_than_the_baseline(): ...


# These have the default limit, which stock models are expected to fail.
@vlp_robust(attack="coattack", task="entailment", samples=4, skip_unsupported=True)
def test_entailment(): ...


@vlp_robust(attack="coattack", task="grounding", samples=8, skip_unsupported=True)
def test_grounding(): ...


@vlp_robust(attack="auto", task="vqa", eps="1/255", samples=6, skip_unsupported=True)
def test_answers(): ...
