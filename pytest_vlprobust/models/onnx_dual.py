"""Dual encoders that were exported to ONNX. They give no gradient."""

from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pytest_vlprobust.errors import InputError, first_line
from pytest_vlprobust.models.onnx_encoder import OnnxEncoder
from pytest_vlprobust.units import LEVELS

# Each name that exports give to a text input, and what a tokenizer calls it.
_TEXT_INPUTS = {"input_ids": "input_ids", "text": "input_ids", "attention_mask": "attention_mask"}
_SAME_EXPORT = "Take all the files from one export."


class ImageSteps(Protocol):
    size: tuple[int, int]
    mean: list[float]
    std: list[float]

    def resized(self, image: Image.Image) -> Tensor:
        """3 x H x W in [0, 1], on the 8-bit grid."""


class TextSteps(Protocol):
    def batches(self, texts: list[str]) -> list[dict[str, Tensor]]:
        """The texts' `input_ids` and `attention_mask`, in order. No text's padding depends on another text."""

    def as_read(self, text: str) -> str: ...

    def largest_id(self) -> int:
        """Special tokens aside: released tokenizers list some that their models never see."""


class OnnxDual(nn.Module):
    """Joins two encoders to their preprocessing, and tries them once to see that the four parts fit."""

    has_gradient = False

    def __init__(
        self, vision: OnnxEncoder, text: OnnxEncoder, images: ImageSteps, texts: TextSteps, files: dict[str, str]
    ) -> None:
        super().__init__()
        self._vision, self._text, self._images, self._texts = vision, text, images, texts
        self.image_size = images.size[0] if images.size[0] == images.size[1] else images.size
        self.files = files
        """The digests of the files that it was read from."""
        image_width, text_width = self._try_vision(), self._try_text()
        if image_width != text_width:
            raise InputError(
                f"{vision.source} gives embeddings of width {image_width}, and {text.source} of width {text_width}. "
                + _SAME_EXPORT
            )
        self.eval()

    def preprocess(self, image: Image.Image) -> Tensor:
        return self._images.resized(image)

    def as_read(self, text: str) -> str:
        return self._texts.as_read(text)

    def encode_image(self, pixels: Tensor) -> Tensor:
        return self._vision(self._image_inputs(pixels.detach().cpu())).to(pixels.device)

    def encode_text(self, texts: list[str]) -> Tensor:
        return torch.cat([self._text(self._text_inputs(tokens)) for tokens in self._texts.batches(texts)])

    def _image_inputs(self, pixels: Tensor) -> dict[str, Tensor]:
        ((name, taken),) = self._vision.inputs.items()
        if taken.dtype == np.uint8:  # immich gives such a graph the raw image, and it normalises for itself.
            return {name: (pixels * LEVELS).round().clamp(0, LEVELS).permute(0, 2, 3, 1)}
        mean, std = pixels.new_tensor([self._images.mean, self._images.std])[..., None, None]
        return {name: (pixels - mean) / std}

    def _text_inputs(self, tokens: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tokens[_TEXT_INPUTS[name]] for name in self._text.inputs}

    def _try_vision(self) -> int:
        _check_input_names(self._vision, list(self._vision.inputs)[:1])
        height, width = self._images.size
        inputs = self._image_inputs(torch.full((1, 3, height, width), 0.5))
        return _width(self._vision, inputs, f"the preprocessor config's {height} x {width} images")

    def _try_text(self) -> int:
        _check_input_names(self._text, list(_TEXT_INPUTS))
        for text in ("a long text " * 200, "a short text"):
            (tokens,) = self._texts.batches([text])
            # Plain ids first, so that a wrong length and a wrong vocabulary are told apart.
            blank = tokens | {"input_ids": torch.zeros_like(tokens["input_ids"])}
            length = tokens["input_ids"].shape[1]
            _width(self._text, self._text_inputs(blank), f"the config's texts of {length} tokens")
        tokens["input_ids"][0, 1] = self._texts.largest_id()
        largest = int(tokens["input_ids"].max())
        return _width(self._text, self._text_inputs(tokens), f"the tokenizer's ids, which go up to {largest}")


def _check_input_names(encoder: OnnxEncoder, known: list[str]) -> None:
    if others := [name for name in encoder.inputs if name not in known]:
        raise InputError(
            f"{encoder.source} needs an input that onnx: does not give: {', '.join(others)}. "
            "Export it without that input, or wrap it for py:MODULE:FACTORY."
        )


def _width(encoder: OnnxEncoder, inputs: dict[str, Tensor], described: str) -> int:
    """Of the encoder's embedding of one row."""
    refusal = f"{encoder.source} cannot take {described}"
    for name, taken in encoder.inputs.items():
        if any(size not in (None, given) for size, given in zip(taken.shape[1:], inputs[name].shape[1:], strict=False)):
            shape = " x ".join(str(size or "any") for size in taken.shape[1:])
            raise InputError(f"{refusal}: its input is {shape}. {_SAME_EXPORT}")
    try:
        embedding = encoder(inputs)
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        reason = first_line(error).rpartition("Status Message: ")[2]
        raise InputError(f"{refusal}. {_SAME_EXPORT} onnxruntime says: {reason}") from error
    if embedding.dim() != 2:
        raise InputError(
            f"{encoder.source} has no pooled embedding: it gives {list(embedding.shape[1:])} for each input. "
            "Export the encoder with its pooling and its projection."
        )
    return embedding.shape[1]
