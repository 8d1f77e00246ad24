"""Reading the libraries' transformer blocks into ours."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pytest_vlprobust.runtime.twin.block import ACTIVATIONS, Affine, Block, BlockSettings, BlockStack, Weights

_QUICK_GELU_SLOPE = 1.702


class _Parts(NamedTuple):
    attention_norm: Any
    qkv: list[Any]
    attention_out: Any
    mlp_norm: Any
    mlp_in: Any
    activation: Any
    mlp_out: Any
    heads: int


def _transformers(layer: Any) -> _Parts:
    attention, mlp = layer.self_attn, layer.mlp
    qkv = [attention.q_proj, attention.k_proj, attention.v_proj]
    mlp_parts = mlp.fc1, mlp.activation_fn, mlp.fc2
    return _Parts(layer.layer_norm1, qkv, attention.out_proj, layer.layer_norm2, *mlp_parts, attention.num_heads)


def _open_clip(layer: Any) -> _Parts:
    attention = layer.attn
    qkv = [Affine(attention.in_proj_weight, attention.in_proj_bias)]
    mlp_parts = layer.mlp.c_fc, layer.mlp.gelu, layer.mlp.c_proj
    return _Parts(layer.ln_1, qkv, attention.out_proj, layer.ln_2, *mlp_parts, attention.num_heads)


def _timm(layer: Any) -> _Parts:
    attention = layer.attn
    mlp_parts = layer.mlp.fc1, layer.mlp.act, layer.mlp.fc2
    return _Parts(layer.norm1, [attention.qkv], attention.proj, layer.norm2, *mlp_parts, attention.num_heads)


# By name, so that one library is not imported for another's sake. A subclass may compute anything, and is left alone.
_READERS: dict[str, Callable[[Any], _Parts]] = {
    "transformers.models.clip.modeling_clip.CLIPEncoderLayer": _transformers,
    "transformers.models.owlv2.modeling_owlv2.Owlv2EncoderLayer": _transformers,
    "transformers.models.owlvit.modeling_owlvit.OwlViTEncoderLayer": _transformers,
    "transformers.models.siglip.modeling_siglip.SiglipEncoderLayer": _transformers,
    "open_clip.transformer.ResidualAttentionBlock": _open_clip,
    "timm.models.vision_transformer.Block": _timm,
}


def block_stack(
    layers: Iterable[nn.Module], dtype: torch.dtype, *, causal: bool = False, pooled_at: int | None = None
) -> BlockStack | None:
    """Our version of a frozen copy's blocks, or None if any of them computes something else."""
    blocks = []
    for layer in layers:
        converted = _convert(layer, dtype, causal)
        if converted is None:
            return None
        blocks.append(converted)
    stack = BlockStack(blocks, dtype, pooled_at)
    return stack.eval() if blocks else None


def _convert(layer: nn.Module, dtype: torch.dtype, causal: bool) -> Block | None:
    reader = _READERS.get(f"{type(layer).__module__}.{type(layer).__name__}")
    if reader is None:
        return None
    try:
        parts = reader(layer)
    except AttributeError:  # timm lets a block have any attention and any MLP.
        return None
    norms = [parts.attention_norm, parts.mlp_norm]
    linears = [*parts.qkv, parts.attention_out, parts.mlp_in, parts.mlp_out]
    activation = _activation_name(parts.activation)
    if not (
        activation
        and all(isinstance(norm, nn.LayerNorm) and norm.elementwise_affine for norm in norms)
        and all(type(linear) in {nn.Linear, Affine} for linear in linears)
        and _holds_only(layer, [*norms, *linears])
    ):
        return None

    qkv = _affine(parts.qkv[0])
    if len(parts.qkv) > 1:
        qkv = Affine(*(torch.cat(tensors) for tensors in zip(*map(_affine, parts.qkv), strict=True)))
    mlp_in, mlp_out = _affine(parts.mlp_in), _affine(parts.mlp_out)
    if len(qkv.weight) != 3 * qkv.weight.shape[1] or len(mlp_in.weight) != mlp_out.weight.shape[1]:
        return None
    if activation == "quick_gelu":
        # x sigmoid(a x) is silu(a x) / a: one kernel in place of three.
        mlp_in = Affine(mlp_in.weight * _QUICK_GELU_SLOPE, mlp_in.bias * _QUICK_GELU_SLOPE)
        mlp_out = Affine(mlp_out.weight / _QUICK_GELU_SLOPE, mlp_out.bias)
        activation = "silu"
    weights = Weights(_affine(norms[0]), qkv, _affine(parts.attention_out), _affine(norms[1]), mlp_in, mlp_out)
    return Block(weights, BlockSettings(parts.heads, norms[0].eps, activation, causal), dtype)


def _affine(layer: Any) -> Affine:
    return Affine(layer.weight, layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias)


def _holds_only(layer: nn.Module, parts: list[Any]) -> bool:
    """Whether the layer has no other weights, such as a layer scale, a gate or a norm of the queries."""
    read = {id(tensor) for part in parts for tensor in (part.weight, part.bias)}
    return all(id(weight) in read for weight in layer.parameters())


def _activation_name(activation: Callable[[Tensor], Tensor]) -> str | None:
    """Each library has several classes for the same function, so it is recognised by its values."""
    if isinstance(activation, nn.Module) and any(True for _ in activation.parameters()):
        return None
    points = torch.linspace(-8, 8, 33, dtype=torch.float32)
    known = {name: function(points) for name, function in ACTIVATIONS.items()}
    known["quick_gelu"] = points * torch.sigmoid(_QUICK_GELU_SLOPE * points)
    values = activation(points.clone())
    return next((name for name, expected in known.items() if torch.allclose(values, expected, atol=1e-5)), None)
