"""The one pre-norm transformer block that twins run."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pytest_vlprobust.runtime.twin.precision import run_in

# The table of scores grows with the square of this, and is kept for the backward pass.
MOST_TOKENS_UNFUSED = 600
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class Weights(NamedTuple):
    attention_norm: Affine
    qkv: Affine
    attention_out: Affine
    mlp_norm: Affine
    mlp_in: Affine
    mlp_out: Affine


class BlockSettings(NamedTuple):
    heads: int
    eps: float
    activation: str
    causal: bool


def block(tokens: Tensor, weights: Weights, settings: BlockSettings, pooled: Tensor | None = None) -> Tensor:
    """B x N x W to B x N x W. Given B positions as `pooled`, only those tokens are computed: B x 1 x W."""
    batch, count, width = tokens.shape
    heads = (settings.heads, width // settings.heads)
    normed = F.layer_norm(tokens, (width,), *weights.attention_norm, settings.eps)
    visible = None
    if pooled is None:
        # Split before transposing, so that the backward pass joins the three gradients with a single copy.
        query, key, value = F.linear(normed, *weights.qkv).view(batch, count, 3, *heads).unbind(2)
    else:
        weight, bias = weights.qkv
        key, value = F.linear(normed, weight[width:], bias[width:]).view(batch, count, 2, *heads).unbind(2)
        tokens = tokens.gather(1, pooled.view(batch, 1, 1).expand(batch, 1, width))
        normed = F.layer_norm(tokens, (width,), *weights.attention_norm, settings.eps)
        query = F.linear(normed, weight[:width], bias[:width]).view(batch, 1, *heads)
        if settings.causal:
            visible = torch.arange(count, device=tokens.device) <= pooled.view(batch, 1, 1, 1)
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    attended = _attend(query, key, value, visible, causal=settings.causal and pooled is None)
    tokens = tokens + F.linear(attended.transpose(1, 2).flatten(2), *weights.attention_out)
    hidden = F.linear(F.layer_norm(tokens, (width,), *weights.mlp_norm, settings.eps), *weights.mlp_in)
    return tokens + F.linear(ACTIVATIONS[settings.activation](hidden), *weights.mlp_out)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, *, causal: bool) -> Tensor:
    # In bfloat16 on a CPU, the fused kernel is the slower one, and its gradient is the less exact.
    plain = query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= MOST_TOKENS_UNFUSED
    if plain and visible is None and not causal:
        scores: Tensor = (query * query.shape[3] ** -0.5) @ key.mT
        return scores.softmax(3) @ value
    return F.scaled_dot_product_attention(query, key, value, attn_mask=visible, is_causal=causal)


@cache
def _compiled_block() -> Callable[..., Tensor]:
    return torch.compile(block)


class Block(nn.Module):
    """One layer's arguments to `block`. They are buffers, so that they move with the twin."""

    def __init__(self, weights: Weights, settings: BlockSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self.settings = settings
        for index, tensor in enumerate(tensor for pair in weights for tensor in pair):
            self.register_buffer(str(index), tensor.detach().to(dtype))

    def weights(self) -> Weights:
        tensors: list[Any] = list(self._buffers.values())
        return Weights(*map(Affine, tensors[::2], tensors[1::2], strict=True))


class BlockStack(nn.Module):
    """A tower's blocks: float32 in and out, and `dtype` between. With `pooled_at`, only that token comes out."""

    def __init__(self, blocks: Iterable[Block], dtype: torch.dtype, pooled_at: int | None = None) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(blocks)
        self.dtype, self.pooled_at = dtype, pooled_at
        self.compiled = False

    def forward(self, tokens: Tensor, mask: None = None, *, pooled: Tensor | None = None, **_: object) -> Tensor:
        """Libraries pass their image blocks an empty `mask`, and options that concern only their own."""
        if pooled is None and self.pooled_at is not None:
            pooled = torch.full((len(tokens),), self.pooled_at % tokens.shape[1], device=tokens.device)
        return run_in(self.dtype, partial(self._run, pooled=pooled), tokens)

    def _run(self, tokens: Tensor, pooled: Tensor | None) -> Tensor:
        tokens = tokens.to(self.dtype).contiguous()
        *body, last = self.blocks
        for layer in body:
            tokens = self._whole(tokens, layer)
        return self._whole(tokens, last) if pooled is None else block(tokens, last.weights(), last.settings, pooled)

    def _whole(self, tokens: Tensor, layer: Block) -> Tensor:
        # A pass with no gradient, or with one image, would need a compilation of its own and is too rare to repay it.
        if self.compiled and tokens.requires_grad and len(tokens) > 1:
            torch._dynamo.maybe_mark_dynamic(tokens, 0)
            try:
                return _compiled_block()(tokens, layer.weights(), layer.settings)
            except torch._dynamo.exc.TorchDynamoException as error:  # Many GPU images have no C compiler.
                self.compiled = False
                warnings.warn(f"the search runs uncompiled, since torch.compile failed: {error}", stacklevel=1)
        return block(tokens, layer.weights(), layer.settings)


def compile_blocks(twin: nn.Module) -> None:
    """Have the twin's passes with a gradient, which are its image passes, share one compiled `block`."""
    for stack in twin.modules():
        if isinstance(stack, BlockStack):
            stack.compiled = True
