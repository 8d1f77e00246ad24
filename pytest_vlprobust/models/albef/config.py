"""ALBEF's sizes and settings. The defaults are those of the released checkpoints."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from timm.data.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from pytest_vlprobust.errors import InputError


@dataclass(frozen=True)
class AlbefConfig:
    image_size: int = 384
    patch_size: int = 16
    image_width: int = 768
    image_layers: int = 12
    image_heads: int = 12
    image_mlp_ratio: float = 4.0
    image_norm_eps: float = 1e-6
    qkv_bias: bool = True
    pixel_mean: tuple[float, ...] = OPENAI_CLIP_MEAN
    pixel_std: tuple[float, ...] = OPENAI_CLIP_STD

    vocab_size: int = 30522
    text_width: int = 768
    text_layers: int = 12
    """The text encoder's layers and the fusion layers together."""
    first_fusion_layer: int = 6
    text_heads: int = 12
    text_mlp_width: int = 3072
    text_norm_eps: float = 1e-12
    text_positions: int = 512
    token_types: int = 2
    embed_dim: int = 256

    lavis: bool = False
    """Clean captions as LAVIS does, and add no token type embedding."""
    max_words: int = 30
    append_sep: bool = False
    retrieval_length: int = 30
    """Tokens kept for retrieval and classification."""
    other_length: int = 512
    """Tokens kept for entailment and grounding."""
    rerank_depth: int = 128
    rerank_adds_cosine: bool = False
    gradcam_layer: int = 8


LAVIS = AlbefConfig(
    lavis=True, max_words=50, append_sep=True, retrieval_length=35, other_length=40, rerank_adds_cosine=True
)

# Where config.json keeps each field.
_KEYS = {
    "image_size": "vision.image_size",
    "patch_size": "vision.patch_size",
    "image_width": "vision.width",
    "image_layers": "vision.depth",
    "image_heads": "vision.heads",
    "image_mlp_ratio": "vision.mlp_ratio",
    "image_norm_eps": "vision.layer_norm_eps",
    "qkv_bias": "vision.qkv_bias",
    "pixel_mean": "image_mean",
    "pixel_std": "image_std",
    "vocab_size": "bert.vocab_size",
    "text_width": "bert.hidden_size",
    "text_layers": "bert.num_hidden_layers",
    "first_fusion_layer": "bert.fusion_layer",
    "text_heads": "bert.num_attention_heads",
    "text_mlp_width": "bert.intermediate_size",
    "text_norm_eps": "bert.layer_norm_eps",
    "text_positions": "bert.max_position_embeddings",
    "token_types": "bert.type_vocab_size",
    "embed_dim": "embed_dim",
    "rerank_depth": "retrieval.k_test",
    "gradcam_layer": "grounding.block_num",
}
_ORIGINAL_KEYS = {
    "max_words": "text.max_words",
    "append_sep": "text.append_sep",
    "retrieval_length": "text.padded_length",
    "rerank_adds_cosine": "retrieval.add_itc_score",
}
_LAVIS_KEYS = {
    "max_words": "lavis.max_words",
    "append_sep": "lavis.append_sep",
    "retrieval_length": "lavis.retrieval_padded_length",
    "other_length": "lavis.ve_max_length",
    "rerank_adds_cosine": "lavis.add_itc_score",
}
_KINDS = {field.name: field.type for field in fields(AlbefConfig)}


def read_config(path: Path, defaults: AlbefConfig) -> AlbefConfig:
    """`defaults`, with whatever the config.json at `path` sets."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as JSON: {error}") from error
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a JSON object.")
    given = dict(document)
    for section, content in document.items():
        if isinstance(content, dict):
            given |= {f"{section}.{key}": value for key, value in content.items()}

    for key in ("vision.activation", "bert.hidden_act"):
        if given.get(key, "gelu") != "gelu":
            raise InputError(f"{path}: {key} is {given[key]!r}, but ALBEF is built with 'gelu' only.")
    keys = _KEYS | (_LAVIS_KEYS if defaults.lavis else _ORIGINAL_KEYS)
    values = {name: _checked(given[key], _KINDS[name], f"{path}: {key}") for name, key in keys.items() if key in given}
    config = replace(defaults, **values)
    if "gradcam_layer" not in values:
        # The released model's layer is a third of the way through its fusion layers.
        config = replace(config, gradcam_layer=(2 * config.first_fusion_layer + config.text_layers) // 3)

    for whole, part in (("image_size", "patch_size"), ("image_width", "image_heads"), ("text_width", "text_heads")):
        size, divisor = getattr(config, whole), getattr(config, part)
        if size % divisor:
            raise InputError(f"{path}: {keys[whole]} ({size}) must be a multiple of {keys[part]} ({divisor}).")
    if not config.first_fusion_layer <= config.gradcam_layer < config.text_layers:
        raise InputError(
            f"{path}: it must hold that bert.fusion_layer ({config.first_fusion_layer}) <= grounding.block_num "
            f"({config.gradcam_layer}) < bert.num_hidden_layers ({config.text_layers})."
        )
    return config


def _checked(value: Any, kind: object, where: str) -> Any:
    if kind is bool:
        fits, wanted = type(value) is bool, "true or false"
    elif kind is int:
        fits, wanted = type(value) is int and value > 0, "a positive integer"
    elif kind is float:
        fits, wanted = type(value) in (int, float) and value > 0, "a positive number"
    else:
        fits = type(value) is list and len(value) == 3 and all(type(number) in (int, float) for number in value)
        wanted = "a list of three numbers"
    if not fits:
        raise InputError(f"{where} must be {wanted}, not {value!r}.")
    return tuple(value) if type(value) is list else value
