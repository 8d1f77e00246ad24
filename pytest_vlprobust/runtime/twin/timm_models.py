"""Twins of timm's image models."""

from typing import Any

import torch
from torch import nn

from pytest_vlprobust.runtime.twin.convert import block_stack
from pytest_vlprobust.runtime.twin.copying import frozen_copy
from pytest_vlprobust.runtime.twin.first_and_last_layers import PatchMatmul, ProbePool
from pytest_vlprobust.runtime.twin.precision import LowPrecision

# What timm's families call the layers between the stem and the head.
_STAGES = ("blocks", "stages", "layers", "layer1", "layer2", "layer3", "layer4")


def timm_vit_twin(vit: nn.Module, dtype: torch.dtype, *, class_token_only: bool = False) -> Any:
    """A frozen twin of a `VisionTransformer`, called as it is, with float32 in and out. See also `compile_blocks`."""
    twin: Any = frozen_copy(vit)
    if hasattr(twin.patch_embed, "proj"):
        twin.patch_embed.proj = PatchMatmul.replacing(twin.patch_embed.proj)
    stack = block_stack(twin.blocks, dtype, pooled_at=0 if class_token_only else None)
    twin.blocks = nn.Sequential(stack or LowPrecision(twin.blocks, dtype))
    return twin.eval()


def timm_twin(model: Any, dtype: torch.dtype) -> Any:
    """A frozen twin of any timm model, of which only the pooled output is wanted."""
    from timm.models.vision_transformer import VisionTransformer

    if type(model) is VisionTransformer:
        twin = timm_vit_twin(model, dtype, class_token_only=model.global_pool == "token" and model.attn_pool is None)
        twin.attn_pool = _probe_pool(twin.attn_pool) or twin.attn_pool
        return twin
    twin = frozen_copy(model)
    for name in _STAGES:
        stages = getattr(twin, name, None)
        if isinstance(stages, nn.Sequential):
            setattr(twin, name, LowPrecision(stages, dtype))
        elif isinstance(stages, nn.ModuleList):
            setattr(twin, name, nn.ModuleList(LowPrecision(stage, dtype) for stage in stages))
    return twin.eval()


def _probe_pool(pool: Any) -> ProbePool | None:
    from timm.layers.attention_pool import AttentionPoolLatent

    if type(pool) is not AttentionPoolLatent or pool.latent_len != 1 or pool.pool not in {"token", "avg"}:
        return None
    if pool.pos_embed is not None or type(pool.k_norm) is not nn.Identity or pool.kv.bias is None or pool.mlp is None:
        return None
    mlp = nn.Sequential(pool.norm, pool.mlp)
    return ProbePool(pool.q(pool.latent), (pool.kv.weight, pool.kv.bias), pool.num_heads, pool.proj, mlp)
