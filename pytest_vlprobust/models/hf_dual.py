"""Dual encoders of the transformers library."""

from inspect import signature
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models.dual_adapter import DualAdapter
from pytest_vlprobust.models.hf_processors import ProcessorSteps
from pytest_vlprobust.models.hf_tokenizer import DualTokenizer
from pytest_vlprobust.models.tokenising_by_word import Tokenize, keeps_words_apart, memoised
from pytest_vlprobust.runtime import twin

_WITH_TWINS = ("clip", "siglip")


def is_dual_encoder(model: object) -> bool:
    return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")


class TransformersDual(DualAdapter):
    """Adapts a model with `get_image_features` and `get_text_features`, its tokenizer and its image processor."""

    def __init__(self, model: Any, tokenizer: Any, image_processor: Any) -> None:
        if not is_dual_encoder(model):
            raise InputError(f"{type(model).__name__} is no dual encoder: it must embed both images and texts.")
        steps = ProcessorSteps(image_processor)
        super().__init__(steps.size, steps.mean, steps.std)
        self.model, self.image_processor, self._steps = model, image_processor, steps
        config = model.config
        self._causal = config.model_type == "clip"
        is_resized = self.image_size != getattr(config.vision_config, "image_size", self.image_size)
        self._interpolates = (
            "interpolate_pos_encoding" in signature(model.vision_model.forward).parameters and is_resized
        )
        self._encode = DualTokenizer(model, tokenizer)
        self._ids: Tokenize | None = None
        # A mask makes no difference to a causal tower, and the released SigLIP tokenizers give none.
        if (self._causal and tokenizer.padding_side == "right") or not self._encode.has_mask:
            self._ids = memoised(self._encode.ids) if keeps_words_apart(tokenizer) else self._encode.ids
        self.eval()

    def preprocess(self, image: Image.Image) -> Tensor:
        return self._steps.resized(image)

    def as_read(self, text: str) -> str:
        return self._encode.as_read(text)

    def for_search(self, dtype: torch.dtype) -> Self | None:
        return super().for_search(dtype) if self.model.config.model_type in _WITH_TWINS else None

    def _image_features(self, normalised: Tensor) -> Tensor:
        options = {"interpolate_pos_encoding": True} if self._interpolates else {}
        features: Tensor = self.model.get_image_features(pixel_values=normalised, **options).pooler_output
        return features

    def _tokenize(self, texts: list[str]) -> dict[str, Tensor]:
        if self._ids is not None:
            return {"input_ids": self._ids(texts)}
        encoded = self._encode(texts)
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def _end_positions(self, input_ids: Tensor) -> Tensor | None:
        if not self._causal:
            return None
        end = self.model.config.text_config.eos_token_id
        # Old configs give 2 whatever the end token is. For them, transformers takes the largest id.
        return (input_ids if end == 2 else (input_ids == end).int()).argmax(1)

    def _text_features(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        features: Tensor = self.model.get_text_features(
            input_ids=input_ids, attention_mask=attention_mask
        ).pooler_output
        return features

    def _speed_up(self, dtype: torch.dtype) -> None:
        vision, text = self.model.vision_model, self.model.text_model
        vision.embeddings.patch_embedding = twin.PatchMatmul.replacing(vision.embeddings.patch_embedding)
        layers = vision.encoder.layers
        stack = twin.block_stack(layers, dtype, pooled_at=0 if self._causal else None)
        vision.encoder.layers = nn.ModuleList([stack] if stack else [twin.LowPrecision(each, dtype) for each in layers])
        if not self._causal and type(vision.head.attention) is nn.MultiheadAttention:
            vision.head = _probe_pool(vision.head)

        if stack := twin.block_stack(text.encoder.layers, dtype, causal=self._causal, pooled_at=-1):
            self.search_text = twin.TextTower(
                text.embeddings.token_embedding,
                text.embeddings.position_embedding.weight,
                stack,
                text.final_layer_norm,
                self.model.text_projection if self._causal else text.head,
            )


def _probe_pool(head: Any) -> twin.ProbePool:
    attention = head.attention
    weight, bias, width = attention.in_proj_weight, attention.in_proj_bias, attention.embed_dim
    query = nn.functional.linear(head.probe, weight[:width], bias[:width])
    mlp = nn.Sequential(head.layernorm, head.mlp)
    return twin.ProbePool(query, (weight[width:], bias[width:]), attention.num_heads, attention.out_proj, mlp)
