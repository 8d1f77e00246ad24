"""BLIP retrieval models of the transformers library."""

from typing import Any

import torch
from PIL import Image
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models.albef.fused import FusedBert
from pytest_vlprobust.models.hf_processors import ProcessorSteps
from pytest_vlprobust.models.tokenising_by_word import decoded
from pytest_vlprobust.runtime import twin

PADDED_LENGTH = 35
"""What BLIP's own evaluation pads and cuts captions to."""


class BlipRetrieval(FusedBert):
    """Adapts a `BlipForImageTextRetrieval`, whose weights it shares and whose scores it gives.

    One BERT serves as the text encoder, without its cross-attention, and as the fusion encoder, with it.
    """

    tasks = ("retrieval", "classification")
    rerank_depth = 128
    rerank_adds_cosine = True

    def __init__(self, transformers_model: Any, tokenizer: Any, image_processor: Any) -> None:
        layers = transformers_model.text_encoder.encoder.layer
        if not hasattr(transformers_model, "itm_head") or not all(hasattr(each, "crossattention") for each in layers):
            raise InputError(
                f"this {type(transformers_model).__name__} cannot match an image with a text. "
                "Give a BlipForImageTextRetrieval whose text_config has is_decoder=True, for its cross-attention."
            )
        steps = ProcessorSteps(image_processor)
        super().__init__(steps.mean, steps.std, text_depth=len(layers), first_fusion_layer=0)
        self.visual_encoder = transformers_model.vision_model
        self.text_encoder = transformers_model.text_encoder
        self.vision_proj = transformers_model.vision_proj
        self.text_proj = transformers_model.text_proj
        self.itm_head = transformers_model.itm_head
        self.tokenizer, self.image_processor = tokenizer, image_processor
        self.image_size, self._steps = steps.size, steps
        self.eval()

    def preprocess(self, image: Image.Image) -> Tensor:
        return self._steps.resized(image)

    def tokenize(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        positions = self.text_encoder.config.max_position_embeddings
        encoded = self.tokenizer(
            texts,
            padding="max_length" if self.padded else "longest",
            padding_side="right",
            truncation=True,
            max_length=min(PADDED_LENGTH, positions) if self.padded else positions,
            return_token_type_ids=False,
            return_attention_mask=True,
            return_tensors="np",
        )
        return torch.from_numpy(encoded["input_ids"]), torch.from_numpy(encoded["attention_mask"]).bool()

    def as_read(self, text: str) -> str:
        return decoded(self.tokenizer, self.tokenize([text])[0][0].tolist())

    def _see(self, normalized: Tensor) -> Tensor:
        tokens: Tensor = self.visual_encoder(normalized, interpolate_pos_encoding=True).last_hidden_state
        return tokens

    def _speed_up_vision(self, dtype: torch.dtype) -> None:
        embeddings, encoder = self.visual_encoder.embeddings, self.visual_encoder.encoder
        embeddings.patch_embedding = twin.PatchMatmul.replacing(embeddings.patch_embedding)
        stack = twin.block_stack(map(_as_timm_block, encoder.layers), dtype)
        encoder.layers = nn.ModuleList(
            [stack] if stack else [twin.LowPrecision(each, dtype) for each in encoder.layers]
        )


def _as_timm_block(layer: Any) -> nn.Module:
    """BLIP's image blocks are timm's under other names."""
    with torch.device("meta"):
        block: Any = Block(layer.self_attn.embed_dim, layer.self_attn.num_heads)
    block.norm1, block.attn.qkv, block.attn.proj = layer.layer_norm1, layer.self_attn.qkv, layer.self_attn.projection
    block.norm2, block.mlp.act = layer.layer_norm2, layer.mlp.activation_fn
    block.mlp.fc1, block.mlp.fc2 = layer.mlp.fc1, layer.mlp.fc2
    converted: nn.Module = block
    return converted
