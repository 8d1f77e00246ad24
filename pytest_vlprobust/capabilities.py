"""What a model can do. It needs no base class: it has a capability if it has its members.

Shapes: B images, T texts, N image tokens and L text tokens (each with the class token first), W the width of a token,
D the width of the shared embedding. Pixels are float32 in [0, 1]: the model normalises them.

The first line of each docstring completes "it cannot ...", in the error for a model that lacks it.
"""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, Protocol, TypeGuard

import torch
from PIL import Image
from torch import Tensor, nn


class Embeds(Protocol):
    """embed images and texts in one space

    Embeddings need not have unit length.
    """

    def encode_image(self, pixels: Tensor) -> Tensor:
        """B x 3 x H x W to B x D."""

    def encode_text(self, texts: list[str]) -> Tensor:
        """T texts to T x D."""


class EmbedsImages(Protocol):
    """embed images"""

    def encode_image(self, pixels: Tensor) -> Tensor:
        """B x 3 x H x W to B x D."""


class Classifies(Protocol):
    """score an image for each of its own classes"""

    classes: Sequence[str]

    def classify(self, pixels: Tensor) -> Tensor:
        """B x 3 x H x W to B x C, in the order of `classes`. The highest score decides. Names may repeat."""


class Fuses(Protocol):
    """fuse an image and a text into one embedding, as ALBEF and BLIP do"""

    def image_tokens(self, pixels: Tensor) -> Tensor:
        """B x 3 x H x W to B x N x W."""

    def text_tokens(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """The T x L x W states that `fuse` takes, and a T x L mask that is False on the padding at the right."""

    def fuse(self, image_tokens: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        """T x L x W. T is a multiple of B, and each image goes with its T / B consecutive texts."""


class Matches(Protocol):
    """score how well a text fits an image

    Optional: `rerank_depth` (default 128), and `rerank_adds_cosine` (default False) to rank by logit plus cosine.
    """

    def match_logit(self, pooled: Tensor) -> Tensor:
        """The fused class tokens, T x W, to T scores: higher is a better match."""


class Entails(Protocol):
    """say whether an image entails a text"""

    def entailment_logits(self, pooled: Tensor) -> Tensor:
        """The fused class tokens, T x W, to T x 3: contradiction, neutral, entailment."""


class Attends(Protocol):
    """show where in an image a text looks"""

    def fuse_with_attention(self, image_tokens: Tensor, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`fuse`, and the T x heads x L x N cross-attention weights that it was computed from, in the same graph."""


class Locates(Protocol):
    """find the box that a phrase describes"""

    def locate(self, pixels: Tensor, texts: list[str]) -> tuple[Tensor, Tensor]:
        """For B images with one text each: B x N x 4 boxes, and their B x N logits. The highest decides.

        A box is x, y, width and height in `pixels`. Give all of them, with no threshold or suppression.
        """


class Generates(Protocol):
    """answer a question about an image in its own words

    It gets an image at its own size, and does its own resizing and tiling.
    """

    tokenizer: Any
    """With `encode` and `decode`, as in transformers."""
    end_tokens: Collection[int]

    def answer(self, image: Tensor, prompt: str, most_tokens: int) -> list[int]:
        """The tokens that it says by greedy decoding, for one 3 x H x W image, with the end token if it got there."""

    def answer_logits(self, pixels: Tensor, prompts: list[str], answers: list[list[int]]) -> Tensor:
        """B x L x V, with a gradient: the logits from which each token of each answer would be chosen.

        L is the length of the longest answer. The logits past the end of a shorter one are not read.
        """


# No task needs those below. Each is used where a model has it.


class NamesImageTower(Protocol):
    def tower_to_run_once(self) -> nn.Module | None:
        """The part of a generative model that the question does not reach, so the judge runs it once for an image."""


class Preprocesses(Protocol):
    def preprocess(self, image: Image.Image) -> Tensor:
        """3 x H x W in [0, 1]. Without this, images are resized whole to `image_size`."""


class ShowsItsReading(Protocol):
    def as_read(self, text: str) -> str:
        """A text as the tokenizer leaves it."""


class HasTwin(Protocol):
    def for_search(self, dtype: torch.dtype) -> Any:
        """A faster copy that attacks search with, or None. It is never used to score."""


class Compiles(Protocol):
    def compile_blocks(self) -> None: ...


class VariesByTask(Protocol):
    def for_task(self, task: str, padded: bool = False) -> Any:
        """A view that shares the weights and follows that task's rules of text length.

        `padded` asks for the fixed length that Co-Attack's released code uses in every attack step.
        """


class PoolsImages(Protocol):
    def pool_image(self, image_tokens: Tensor) -> Tensor:
        """B x N x W to the B x D of `encode_image`, so that one pass over an image serves both."""


class FusesPooled(Protocol):
    def fuse_pooled(self, image_tokens: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        """A cheaper `fuse(...)[:, 0]`."""


class LocatesMany(Protocol):
    def locate_many(self, image: Tensor, texts: list[str]) -> tuple[Tensor, Tensor]:
        """A cheaper `locate` for T texts on one 1 x 3 x H x W image: T x N x 4 and T x N."""


class HasTextEncoder(Protocol):
    def text_encoder_tokens(self, texts: list[str]) -> tuple[Tensor, Tensor]:
        """The text encoder's states and mask, where they are not what `fuse` takes."""


class StatesNormalisation(Protocol):
    """Both are 3 x 1 x 1. `protocol="paper"` needs them."""

    pixel_mean: Tensor
    pixel_std: Tensor


@cache
def _members(capability: type) -> list[str]:
    return [name for name in (*vars(capability), *getattr(capability, "__annotations__", ())) if name[0] != "_"]


def lacking(model: object, capability: type) -> list[str]:
    # `isinstance` would miss the members that a module keeps as its children, or that a wrapper passes on.
    return [name for name in _members(capability) if not hasattr(model, name)]


def can[T](model: object, capability: type[T]) -> TypeGuard[T]:
    return not lacking(model, capability)


def is_joint(needs: tuple[type, ...]) -> bool:
    """Whether a model with these takes images and texts in one call, and so shows nothing of an image by itself."""
    return Generates in needs or Locates in needs


def has_head(model: object, name: str) -> bool:
    """A model may list its `tasks`, where its methods promise more than its weights hold."""
    return name in getattr(model, "tasks", [name])


def has_gradient(model: object) -> bool:
    """A model that runs outside torch says so, and is never asked for one."""
    return bool(getattr(model, "has_gradient", True))


def why_not(model: object, needs: tuple[type, ...], head: str, *, names_members: bool = False) -> str | None:
    """The names of the missing members help only whoever wrote the model's class."""
    for capability in needs:
        if missing := lacking(model, capability):
            members = f" (it has no {', '.join(missing)})" * names_members
            return f"it cannot {str(capability.__doc__).splitlines()[0]}{members}"
    return None if has_head(model, head) else "its weights have no head for that"
