"""What immich's server does to images and texts. It differs in small ways from open_clip, whose models it serves."""

import string
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from pytest_vlprobust.errors import unknown
from pytest_vlprobust.units import LEVELS

_RESIZE_MODES = ("shortest", "squash")
_FILTERS = {each.name.lower(): each for each in Image.Resampling}
_DEFAULT_LENGTH = 77


class ImmichImages:
    def __init__(self, config: dict[str, Any]) -> None:
        side = int(np.ravel(config["size"])[0])
        self.size = side, side
        self.mean: list[float] = np.broadcast_to(config["mean"], 3).astype(float).tolist()
        self.std: list[float] = np.broadcast_to(config["std"], 3).astype(float).tolist()
        self._mode, self._filter = config.get("resize_mode", "shortest"), config["interpolation"].lower()
        if self._mode not in _RESIZE_MODES:
            raise unknown("resize_mode in preprocess_cfg.json:", self._mode, _RESIZE_MODES)
        if self._filter not in _FILTERS:
            raise unknown("interpolation in preprocess_cfg.json:", self._filter, _FILTERS)

    def resized(self, image: Image.Image) -> Tensor:
        side = self.size[0]
        # The new size and the crop's corner both round down, where torchvision would round the corner to even.
        width, height = self.size if self._mode == "squash" else (int(n / min(image.size) * side) for n in image.size)
        levels = np.array(image.convert("RGB").resize((width, height), _FILTERS[self._filter]))
        top, left = (height - side) // 2, (width - side) // 2
        return torch.from_numpy(levels[top : top + side, left : left + side]).permute(2, 0, 1).contiguous() / LEVELS


class ImmichTexts:
    def __init__(self, tokenizer: Tokenizer, pad_token: str, config: dict[str, Any]) -> None:
        """`config` is the `text_cfg` of the model's config.json."""
        length = config.get("context_length", _DEFAULT_LENGTH)
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(pad_id=tokenizer.token_to_id(pad_token), pad_token=pad_token, length=length)
        self._tokenizer = tokenizer
        self._canonical = (config.get("tokenizer_kwargs") or {}).get("clean") == "canonicalize"

    def batches(self, texts: list[str]) -> list[dict[str, Tensor]]:
        encoded = [self._encoded(text) for text in texts]
        ids, masks = [each.ids for each in encoded], [each.attention_mask for each in encoded]
        return [{"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(masks)}]

    def as_read(self, text: str) -> str:
        encoded = self._encoded(text)
        kept = [each for each, framing in zip(encoded.ids, encoded.special_tokens_mask, strict=True) if not framing]
        # CLIP's tokenizer.json leaves its end-of-word mark for the caller to remove.
        return str(self._tokenizer.decode(kept, skip_special_tokens=False)).replace("</w>", " ").strip()

    def largest_id(self) -> int:
        special = {index for index, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}
        return int(max(set(self._tokenizer.get_vocab().values()) - special))

    def _encoded(self, text: str) -> Any:
        # Spaces are merged first, so a mark that stood between two of them leaves both behind.
        cleaned = " ".join(text.split())
        if self._canonical:
            cleaned = "".join(each for each in cleaned if each not in string.punctuation).lower()
        return self._tokenizer.encode(cleaned)
