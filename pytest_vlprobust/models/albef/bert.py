"""BERT with cross-attention to an image.

The modules only hold weights, under BERT's names. The functions run them, and run transformers' BLIP layers as well,
which have the same names.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from pytest_vlprobust.models.albef.config import AlbefConfig


class Embeddings(nn.Module):
    def __init__(self, config: AlbefConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.text_width)
        self.position_embeddings = nn.Embedding(config.text_positions, config.text_width)
        self.token_type_embeddings = None if config.lavis else nn.Embedding(config.token_types, config.text_width)
        self.LayerNorm = nn.LayerNorm(config.text_width, config.text_norm_eps)

    def forward(self, ids: Tensor) -> Tensor:
        words = self.word_embeddings(ids)
        if self.token_type_embeddings is not None:
            words = words + self.token_type_embeddings.weight[0]
        states: Tensor = self.LayerNorm(words + self.position_embeddings.weight[: ids.shape[1]])
        return states


class Projections(nn.Module):
    def __init__(self, config: AlbefConfig, source_width: int) -> None:
        super().__init__()
        self.num_attention_heads = config.text_heads
        self.query = nn.Linear(config.text_width, config.text_width)
        self.key = nn.Linear(source_width, config.text_width)
        self.value = nn.Linear(source_width, config.text_width)


class AddAndNorm(nn.Module):
    def __init__(self, config: AlbefConfig, update_width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(update_width, config.text_width)
        self.LayerNorm = nn.LayerNorm(config.text_width, config.text_norm_eps)

    def forward(self, update: Tensor, states: Tensor) -> Tensor:
        output: Tensor = self.LayerNorm(self.dense(update) + states)
        return output


def build_bert(config: AlbefConfig) -> nn.Module:
    def attention(source_width: int) -> nn.Module:
        return nn.ModuleDict({"self": Projections(config, source_width), "output": AddAndNorm(config, width)})

    def layer(fuses: bool) -> nn.Module:
        parts = {"attention": attention(width)}
        if fuses:
            parts["crossattention"] = attention(config.image_width)
        parts["intermediate"] = nn.Sequential()
        parts["intermediate"].add_module("dense", nn.Linear(width, config.text_mlp_width))
        parts["intermediate"].add_module("activation", nn.GELU())
        return nn.ModuleDict(parts | {"output": AddAndNorm(config, config.text_mlp_width)})

    width = config.text_width
    layers = nn.ModuleList(layer(index >= config.first_fusion_layer) for index in range(config.text_layers))
    return nn.ModuleDict({"embeddings": Embeddings(config), "encoder": nn.ModuleDict({"layer": layers})})


def run_layers(
    layers: Iterable[Any], states: Tensor, mask: Tensor, image_tokens: Tensor | None = None, *, pooled: bool = False
) -> Tensor:
    """T x L x W states through `layers`. With `pooled`, only the class token goes through the last: T x 1 x W."""
    layers = list(layers)
    for layer in layers:
        states = _attend_to_text(layer, states[:, :1] if pooled and layer is layers[-1] else states, states, mask)
        if image_tokens is not None:
            attended = scaled_dot_product_attention(*_project_for_image(layer, states, image_tokens))
            states = layer.crossattention.output(_join_heads(attended, states), states)
        states = _feed_forward(layer, states)
    return states


def run_layer_with_attention(layer: Any, states: Tensor, mask: Tensor, image_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """One fusion layer's output, and the T x heads x L x N cross-attention weights that it was computed from."""
    states = _attend_to_text(layer, states, states, mask)
    queries, keys, values = _project_for_image(layer, states, image_tokens)
    by_image = (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1, dtype=torch.float32)
    weights = by_image.unflatten(2, (-1, states.shape[1])).transpose(1, 2).flatten(0, 1)
    # Grouped by image again, so that the output depends on the very tensor that is returned.
    by_image = weights.unflatten(0, (len(image_tokens), -1)).transpose(1, 2).flatten(2, 3)
    states = layer.crossattention.output(_join_heads(by_image.to(values.dtype) @ values, states), states)
    return _feed_forward(layer, states), weights


def _attend_to_text(layer: Any, queries: Tensor, states: Tensor, mask: Tensor) -> Tensor:
    attended = scaled_dot_product_attention(*_project(layer.attention.self, queries, states), mask[:, None, None])
    output: Tensor = layer.attention.output(_join_heads(attended, queries), queries)
    return output


def _project_for_image(layer: Any, states: Tensor, image_tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An image's texts become one long sequence of queries, so that its keys and values are projected once."""
    if len(states) % len(image_tokens):
        raise ValueError(f"{len(states)} texts cannot be shared evenly among {len(image_tokens)} images")
    return _project(layer.crossattention.self, states.reshape(len(image_tokens), -1, states.shape[-1]), image_tokens)


def _project(projections: Any, queries: Tensor, source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def by_head(tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, -1, (projections.num_attention_heads, -1)).transpose(1, 2)

    return by_head(projections.query(queries)), by_head(projections.key(source)), by_head(projections.value(source))


def _join_heads(attended: Tensor, like: Tensor) -> Tensor:
    return attended.transpose(1, 2).reshape(like.shape)


def _feed_forward(layer: Any, states: Tensor) -> Tensor:
    output: Tensor = layer.output(layer.intermediate(states), states)
    return output
