"""What ALBEF and BLIP share: a BERT that reads an image, with contrastive and matching heads."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy, deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pytest_vlprobust.errors import UnsupportedTaskError
from pytest_vlprobust.models.albef.bert import run_layers


class FusedBert(nn.Module, ABC):
    """The towers may run in a lower precision. What goes in and comes out is float32, as are the heads."""

    text_encoder: Any
    visual_encoder: Any
    pixel_mean: Tensor
    pixel_std: Tensor
    tasks: tuple[str, ...]

    def __init__(self, mean: Sequence[float], std: Sequence[float], text_depth: int, first_fusion_layer: int) -> None:
        super().__init__()
        for name, values in (("pixel_mean", mean), ("pixel_std", std)):
            self.register_buffer(name, torch.tensor(values, device="cpu").float().view(3, 1, 1), persistent=False)
        self.text_depth = text_depth
        self.first_fusion_layer = first_fusion_layer
        self.task = "retrieval"
        self.padded = False

    @abstractmethod
    def tokenize(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """T x L ids and their mask, on the CPU."""

    @abstractmethod
    def _see(self, normalized: Tensor) -> Tensor:
        """The image tower's tokens."""

    @abstractmethod
    def _visual_twin(self, dtype: torch.dtype) -> nn.Module:
        """What takes the place of `visual_encoder` in the twin."""

    def image_tokens(self, pixels: Tensor) -> Tensor:
        return self._full_precision(self._see((pixels - self.pixel_mean) / self.pixel_std))

    def text_tokens(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        return self._read(texts, self.first_fusion_layer)

    def text_encoder_tokens(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        return self._read(texts, self.text_depth)

    def fuse(self, image_tokens: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        return self._fuse(image_tokens, states, mask, pooled=False)

    def fuse_pooled(self, image_tokens: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        return self._fuse(image_tokens, states, mask, pooled=True)[:, 0]

    def encode_image(self, pixels: Tensor) -> Tensor:
        return self.pool_image(self.image_tokens(pixels))

    def pool_image(self, image_tokens: Tensor) -> Tensor:
        return normalize(self._head("vision_proj", image_tokens[:, 0]), dim=-1)

    def encode_text(self, texts: list[str]) -> Tensor:
        states, _ = self._read(texts, self.text_depth, pooled=True)
        return normalize(self._head("text_proj", states[:, 0]), dim=-1)

    def match_logit(self, pooled: Tensor) -> Tensor:
        return self._head("itm_head", pooled)[:, 1]

    def for_task(self, task: str, padded: bool = False) -> Self:
        view = copy(self)
        view.task, view.padded = task, padded
        return view

    def for_search(self, dtype: torch.dtype) -> Self:
        twin = copy(self)
        twin._modules = dict(self._modules)
        twin.visual_encoder = self._visual_twin(dtype)
        twin.text_encoder = deepcopy(self.text_encoder).to(dtype).requires_grad_(False)
        return twin

    @property
    def _layers(self) -> list[nn.Module]:
        return list(self.text_encoder.encoder.layer)

    def _read(self, texts: list[str], depth: int, pooled: bool = False) -> tuple[Tensor, Tensor]:
        device = next(self.text_encoder.parameters()).device
        ids, mask = (tensor.to(device) for tensor in self.tokenize(texts))
        states = run_layers(self._layers[:depth], self.text_encoder.embeddings(ids), mask, pooled=pooled)
        return self._full_precision(states), mask

    def _fuse(self, image_tokens: Tensor, states: Tensor, mask: Tensor, pooled: bool) -> Tensor:
        image_tokens, states = self._tower_precision(image_tokens), self._tower_precision(states)
        layers = self._layers[self.first_fusion_layer :]
        return self._full_precision(run_layers(layers, states, mask, image_tokens, pooled=pooled))

    def _head(self, name: str, features: Tensor) -> Tensor:
        if not hasattr(self, name):
            raise UnsupportedTaskError(f"this checkpoint has no {name}. It can do: {', '.join(self.tasks)}.")
        output: Tensor = getattr(self, name)(features)
        return output

    def _tower_precision(self, tokens: Tensor) -> Tensor:
        return tokens.to(next(self.text_encoder.parameters()).dtype)

    def _full_precision(self, tokens: Tensor) -> Tensor:
        return tokens.to(self.pixel_mean.dtype)
