"""A model as tasks and attacks call it: in batches, with unit embeddings, at one precision."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from xxhash import xxh3_128_intdigest

from pytest_vlprobust.capabilities import (
    Classifies,
    Embeds,
    Fuses,
    FusesPooled,
    Generates,
    HasTextEncoder,
    PoolsImages,
    VariesByTask,
    can,
    is_joint,
    why_not,
)
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.devices import BatchSize, tensor_on

RECENT_TEXTS = 50_000


def batched[T](items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def pad_tokens(tokens: Tensor, length: int) -> Tensor:
    """Pad T x L, or T x L x W, on the right with zeros."""
    return functional.pad(tokens, (0, 0) * (tokens.dim() - 2) + (0, length - tokens.shape[1]))


@dataclass(frozen=True)
class Seen:
    """What a model made of B images. A part that the model or the task has no use for is B x 0."""

    embedding: Tensor
    """B x D, of unit length. For a classifier, its scores, with the columns in the order of their classes' names."""
    tokens: Tensor
    """B x N x W. For a model that takes images and texts in one call, the pixels themselves."""

    def __getitem__(self, rows: Tensor | slice | list[int]) -> Seen:
        return Seen(self.embedding[rows], self.tokens[rows])

    def detach(self) -> Seen:
        return Seen(self.embedding.detach(), self.tokens.detach())

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Seen:
        if len(parts) == 1:
            return parts[0]
        return Seen(torch.cat([part.embedding for part in parts]), torch.cat([part.tokens for part in parts]))


@dataclass(frozen=True)
class Pairing:
    """Encoded texts for each of B images, filled up to T each by repeats, ready to be fused many times."""

    states: Tensor
    """B x T x L x W."""
    mask: Tensor
    """B x T x L."""
    real: Tensor
    """Which of the B * T are not repeats."""


class Runner:
    def __init__(
        self,
        model: Any,
        task: str,
        needs: tuple[type, ...],
        device: torch.device,
        batch: BatchSize,
        *,
        padded: bool = False,
        label: str = "fp32",
        around: Callable[[Tensor | None], AbstractContextManager[object]] = nullcontext,
        prepare: Callable[[Tensor], Tensor] = lambda pixels: pixels,
    ) -> None:
        """`needs` are the capabilities that the task uses.

        `around` is entered for each call of the model, given its pixels if any. `prepare` maps pixels first.
        """
        self.model: Any = model.for_task(task, padded=padded) if can(model, VariesByTask) else model
        self.device, self.batch, self.around, self.prepare = device, batch, around, prepare
        self.label = label
        self.last_seen: dict[int, Seen] | None = None
        """Where set, a pass with no gradient reuses the pass before it, for the images that were in it.

        Runners whose outputs have the same bits may share one.
        """
        self.task, self.needs, self.fused = task, needs, Fuses in needs
        self.aligned = Embeds in needs or (self.fused and not why_not(model, (Embeds,), "retrieval"))
        """Whether it has embeddings of images and texts in one space."""
        self.generates, self.joint = Generates in needs, is_joint(needs)
        self._recent_texts: dict[str, Tensor] = {}
        self._front: Callable[[Tensor], Tensor] = lambda images: images

    def behind(self, front: Callable[[Tensor], Tensor]) -> Self:
        """The same runner, for images that `front` turns into the model's pixels."""
        runner = copy(self)
        runner._front = front
        return runner

    @property
    def precision(self) -> str:
        return self.label.split()[0]

    def tensor(self, values: Sequence[Any] | NDArray[Any], dtype: torch.dtype = torch.long) -> Tensor:
        return tensor_on(self.device, values, dtype)

    def see(self, images: Tensor) -> Seen:
        pixels = self._front(images)
        if self.joint:
            return Seen(pixels.new_empty(len(pixels), 0), self.prepare(pixels))
        digests = (
            []
            if self.last_seen is None
            else [xxh3_128_intdigest(image.contiguous().numpy().data) for image in pixels.detach()]
        )
        if self.last_seen and not torch.is_grad_enabled() and self.last_seen.keys() >= set(digests):
            return Seen.join([self.last_seen[digest] for digest in digests])
        seen = Seen.join([self._see(self.prepare(part)) for part in pixels.split(self.batch.images)])
        if self.last_seen is not None:
            self.last_seen.clear()
            self.last_seen |= {digest: seen.detach()[row : row + 1] for row, digest in enumerate(digests)}
        return seen

    def _see(self, pixels: Tensor) -> Seen:
        nothing = pixels.new_empty(len(pixels), 0)
        # Copies, since a model may normalise its input in place.
        with self.around(pixels):
            if Classifies in self.needs:
                return Seen(self._classify(pixels.clone()), nothing)
            tokens = self.model.image_tokens(pixels.clone()).float() if self.fused else nothing
            if self.fused and not self.aligned:
                return Seen(nothing, tokens)
            if self.fused and can(self.model, PoolsImages):
                return Seen(_unit("pool_image", self.model.pool_image(tokens), len(pixels)), tokens)
            return Seen(
                _unit("encode_image", self.model.encode_image(pixels.clone()), len(pixels)).to(self.device), tokens
            )

    def _classify(self, pixels: Tensor) -> Tensor:
        classes = list(map(str, self.model.classes))
        scores = _rows("classify", self.model.classify(pixels), len(pixels), len(classes))
        return scores.to(self.device)[:, sorted(range(len(classes)), key=classes.__getitem__)]

    def with_each_text[T](self, call: Callable[[Tensor, slice], T], seen: Seen, counts: Sequence[int]) -> list[T]:
        """For a joint model, where each image has so many texts: `call` gets a batch of texts, with an image each."""
        owners, size = [row for row, count in enumerate(counts) for _ in range(count)], self.batch.images
        parts = []
        for start in range(0, len(owners), size):
            # Unlike an index, this has a deterministic gradient.
            pixels = torch.stack([seen.tokens[row] for row in owners[start : start + size]])
            with self.around(pixels):
                parts.append(call(pixels, slice(start, start + size)))
        return parts

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """T x D, of unit length."""
        # Texts of like length share a batch, so that little of it is padding.
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        parts = []
        with self.around(None), torch.no_grad():
            for indices in batched(order, self.batch.texts):
                encoded = self.model.encode_text([texts[index] for index in indices])
                parts.append(_unit("encode_text", encoded, len(indices)).to(self.device))
        return torch.cat(parts)[self.tensor(order).argsort()]

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """`encode_texts`, but a text that was encoded lately is not encoded again."""
        if len(self._recent_texts) > RECENT_TEXTS:
            self.forget()
        if new := [text for text in dict.fromkeys(texts) if text not in self._recent_texts]:
            self._recent_texts.update(zip(new, self.encode_texts(new).unbind(), strict=True))
        return torch.stack([self._recent_texts[text] for text in texts])

    def forget(self) -> None:
        self._recent_texts.clear()
        if self.last_seen:
            self.last_seen.clear()

    def text_tokens(self, texts: Sequence[str], *, unimodal: bool = False) -> tuple[Tensor, Tensor]:
        """T x L x W states and their T x L mask: the text encoder's output if `unimodal`, else what `fuse` takes."""
        has_own = unimodal and can(self.model, HasTextEncoder)
        encode = self.model.text_encoder_tokens if has_own else self.model.text_tokens
        with self.around(None), torch.no_grad():
            parts = [encode(list(part)) for part in batched(texts, self.batch.texts)]
        length = max(mask.shape[1] for _, mask in parts)
        states, masks = ([pad_tokens(part, length) for part in column] for column in zip(*parts, strict=True))
        return torch.cat(states).float(), torch.cat(masks).bool()

    def pair(self, texts_of_images: Sequence[Sequence[str]]) -> Pairing:
        most = max(map(len, texts_of_images))
        unique = {text: None for texts in texts_of_images for text in texts}
        row_of = {text: row for row, text in enumerate(unique)}
        states, mask = self.text_tokens(list(unique))
        rows = self.tensor(
            [[row_of[texts[min(at, len(texts) - 1)]] for at in range(most)] for texts in texts_of_images]
        )
        real = [image * most + at for image, texts in enumerate(texts_of_images) for at in range(len(texts))]
        return Pairing(states[rows], mask[rows], self.tensor(real))

    def over_pairs(self, compute: Callable[[Tensor, Tensor, Tensor], Tensor], tokens: Tensor, texts: Pairing) -> Tensor:
        """Call `compute` as `fuse` is called, a batch at a time. Returns one row for each real pair."""
        images_at_once = min(max(self.batch.texts // texts.mask.shape[1], 1), self.batch.images)
        parts = []
        with self.around(None):
            for images, states, mask in zip(
                *(part.split(images_at_once) for part in (tokens, texts.states, texts.mask)), strict=True
            ):
                for some, their_mask in zip(
                    states.split(self.batch.texts, 1), mask.split(self.batch.texts, 1), strict=True
                ):
                    parts.append(compute(images, some.flatten(0, 1), their_mask.flatten(0, 1)).float())
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined if len(joined) == len(texts.real) else joined[texts.real]

    def pooled(self, tokens: Tensor, states: Tensor, mask: Tensor) -> Tensor:
        """The fused class tokens."""
        if can(self.model, FusesPooled):
            return self.model.fuse_pooled(tokens, states, mask)
        return self.model.fuse(tokens, states, mask)[:, 0]  # type: ignore[no-any-return]

    def match(self, tokens: Tensor, texts: Pairing) -> Tensor:
        return self.over_pairs(lambda *inputs: self.model.match_logit(self.pooled(*inputs)), tokens, texts)


def as_tensor(output: object) -> object:
    """A model may return a NumPy array, and then write to it again."""
    return torch.from_numpy(output.copy()) if isinstance(output, np.ndarray) else output


def _rows(method: str, output: object, count: int, width: int | None = None) -> Tensor:
    rows = as_tensor(output)
    if not isinstance(rows, Tensor) or rows.dim() != 2 or len(rows) != count or width not in (None, rows.shape[1]):
        got = f"shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
        given = f"{count} inputs" + f" and {width} classes" * (width is not None)
        raise InputError(
            f"{method} must return a tensor or an array of {count} x {width or 'D'} for {given}, and returned {got}."
        )
    return rows.float()


def _unit(method: str, embedding: object, count: int) -> Tensor:
    return functional.normalize(_rows(method, embedding, count), dim=1)
