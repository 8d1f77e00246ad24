"""Mild, everyday damage should not change what the model retrieves. full/test_corruptions.py has the whole range."""

from hypothesis import given, settings

from pytest_vlprobust import strategies as vlp
from pytest_vlprobust import vlp_robust


# The limit is the default for corruptions, 10%, for every model: here that is no image and one caption in sixteen.
# SigLIP loses none of these 24 queries on the sample set.
@vlp_robust(attack="jpeg", severity=2, samples=8, skip_unsupported=True)
def test_jpeg(): ...


# The limit is the default, no flip at all, since these changes are barely visible. On the sample set SigLIP keeps a
# margin over 0.01 at the end of each range. If your data has borderline cases, leave them out with min_margin.
@settings(vlp.model_settings, max_examples=8, derandomize=True)
@given(pick=vlp.picks(), perturb=vlp.image_corruptions(max_severity=1, kinds=["jpeg", "noise", "brightness"]))
def test_match_survives(vlp_model, vlp_data, pick, perturb):
    vlp.assert_stable(vlp_model, vlp_data, perturb, pick=pick, skip_unsupported=True)
