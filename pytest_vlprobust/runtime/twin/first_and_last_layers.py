"""The float32 ends of a twin's towers, rearranged to cost less."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pytest_vlprobust.runtime.twin.block import BlockStack


class PatchMatmul(nn.Module):
    """A convolution over patches that do not overlap, as the matrix product whose backward pass is quicker."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    @classmethod
    def replacing(cls, layer: Any) -> Any:
        fits = type(layer) is nn.Conv2d and layer.stride == layer.kernel_size and layer.padding in {"valid", (0, 0)}
        return cls(layer).eval() if fits and layer.groups == 1 and layer.dilation == (1, 1) else layer

    def forward(self, pixels: Tensor) -> Tensor:
        height, width = self.weight.shape[2:]
        rows, columns = pixels.shape[2] // height, pixels.shape[3] // width
        if pixels.shape[2:] != (rows * height, columns * width):
            pixels = pixels[:, :, : rows * height, : columns * width]
        patches = pixels.unflatten(3, (columns, width)).unflatten(2, (rows, height)).permute(0, 2, 4, 1, 3, 5)
        # The caller's transpose undoes this permutation, which leaves the tokens contiguous.
        return F.linear(patches.flatten(3), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class ProbePool(nn.Module):
    """SigLIP's head, which attends from one learnt query.

    No token is projected: the query is folded into the key weights, and values are projected once averaged.
    """

    scorer: Tensor
    value_weight: Tensor
    value_bias: Tensor

    def __init__(self, query: Tensor, kv: tuple[Tensor, Tensor], heads: int, out: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        key_weight, value_weight = kv[0].unflatten(0, (2, heads, -1))
        query = query.view(heads, -1)
        # The keys' bias adds the same to every score of a head, so the softmax ignores it.
        self.register_buffer("scorer", torch.einsum("hd,hdw->hw", query, key_weight) * query.shape[1] ** -0.5)
        self.register_buffer("value_weight", value_weight)
        self.register_buffer("value_bias", kv[1].chunk(2)[1])
        self.out, self.mlp = out, mlp
        self.eval()

    def forward(self, tokens: Tensor) -> Tensor:
        averages = F.linear(tokens, self.scorer).transpose(1, 2).softmax(-1) @ tokens
        pooled = self.out(torch.einsum("bhw,hdw->bhd", averages, self.value_weight).flatten(1) + self.value_bias)
        features: Tensor = pooled + self.mlp(pooled)
        return features


class TextTower(nn.Module):
    """A text tower that takes only its pooled token through the last block, the final norm and the projection."""

    def __init__(self, embedding: nn.Module, positions: Tensor, stack: BlockStack, norm: nn.Module, head: Any) -> None:
        super().__init__()
        self.embedding, self.positions, self.stack, self.norm, self.head = embedding, positions, stack, norm, head
        self.eval()

    def forward(self, input_ids: Tensor, ends: Tensor | None) -> Tensor:
        tokens = self.embedding(input_ids) + self.positions[: input_ids.shape[1]]
        return project(self.norm(self.stack(tokens, pooled=ends)[:, 0]), self.head)


def project(pooled: Tensor, head: Any) -> Tensor:
    """`head` is a layer, a W x D matrix or None."""
    if head is None:
        return pooled
    return pooled @ head if isinstance(head, Tensor) else head(pooled)
