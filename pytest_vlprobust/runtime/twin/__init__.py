"""Twins: faster copies of a model that attacks search with. They give input gradients only, and never score."""

from pytest_vlprobust.runtime.twin.block import BlockStack, compile_blocks
from pytest_vlprobust.runtime.twin.convert import block_stack
from pytest_vlprobust.runtime.twin.copying import frozen_copy
from pytest_vlprobust.runtime.twin.first_and_last_layers import PatchMatmul, ProbePool, TextTower, project
from pytest_vlprobust.runtime.twin.precision import LowPrecision, autocast
from pytest_vlprobust.runtime.twin.timm_models import timm_twin, timm_vit_twin

__all__ = [
    "BlockStack",
    "LowPrecision",
    "PatchMatmul",
    "ProbePool",
    "TextTower",
    "autocast",
    "block_stack",
    "compile_blocks",
    "frozen_copy",
    "project",
    "timm_twin",
    "timm_vit_twin",
]
