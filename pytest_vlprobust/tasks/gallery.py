"""What a model made of the clean data, computed when first needed and then kept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pytest_vlprobust.errors import InconclusiveError
from pytest_vlprobust.gate.limits import no_verdict
from pytest_vlprobust.models.hardware import total_memory
from pytest_vlprobust.models.pixels import Pixels, as_pixels, input_size
from pytest_vlprobust.models.runner import Runner, Seen, batched
from pytest_vlprobust.progress import progress

SHARE_OF_MEMORY_FOR_TOKENS = 1 / 4
TEXTS_BETWEEN_UPDATES = 4

LoadImage = Callable[[], NDArray[Any]]


def check_finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise InconclusiveError(no_verdict(f"the model gives NaN or infinite {what}"))
    return values


@dataclass
class Memory:
    """What evaluations of one model on one data set can share. It holds no reference to the model."""

    embeddings: dict[int, Tensor] = field(default_factory=dict)
    tokens: dict[int, Tensor] = field(default_factory=dict)
    tables: dict[Any, Any] = field(default_factory=dict)


class Gallery:
    """Images go through the model in fixed batches, so their low bits do not depend on who asked first."""

    def __init__(
        self, judge: Runner, pixels: Pixels, memory: Memory, replaced: Mapping[int, LoadImage] | None = None
    ) -> None:
        """`replaced` gives the attacked images that stand in for clean ones."""
        self.judge, self.pixels, self.memory, self.replaced = judge, pixels, memory, replaced or {}
        self.size = len(pixels.data)

    def with_images(self, replaced: Mapping[int, LoadImage]) -> "Gallery":
        memory = Memory(
            *(
                {at: row for at, row in rows.items() if at not in replaced}
                for rows in (self.memory.embeddings, self.memory.tokens)
            )
        )
        return Gallery(self.judge, self.pixels, memory, replaced)

    def _encode(self, positions: Sequence[int]) -> Seen:
        images = torch.empty(len(positions), 3, *input_size(self.pixels.model), device=self.judge.device)
        if rows := [row for row, position in enumerate(positions) if position in self.replaced]:
            images[rows] = as_pixels([self.replaced[positions[row]]() for row in rows], images.device)
        if rows := [row for row, position in enumerate(positions) if position not in self.replaced]:
            images[rows] = self.pixels([positions[row] for row in rows])
        seen = self.judge.see(images)
        check_finite(seen.embedding, "image embeddings")
        room = SHARE_OF_MEMORY_FOR_TOKENS * total_memory(self.judge.device)
        for row, position in enumerate(positions):
            self.memory.embeddings.setdefault(position, seen.embedding[row])
            # Scans come back to every image in turn, so keeping the first ones beats evicting.
            if self.judge.fused and (len(self.memory.tokens) + 1) * seen.tokens[row].nbytes <= room:
                self.memory.tokens.setdefault(position, seen.tokens[row].clone())
        return seen

    def _complete(self, positions: Sequence[int]) -> None:
        step = self.judge.batch.images
        starts = sorted(
            {position - position % step for position in positions if position not in self.memory.embeddings}
        )
        with progress("encoding images", len(starts) * step, "image") as advance:
            for start, following in zip(starts, [*starts[1:], self.size], strict=False):
                for begin in (start, following):
                    self.pixels.prefetch([at for at in range(begin, begin + step) if at not in self.replaced])
                self._encode(range(start, min(start + step, self.size)))
                advance(step)

    def each(self, positions: Sequence[int]) -> Iterator[Seen]:
        """What the model saw in each image in turn. Tokens that there was no room to keep are computed again."""
        self._complete(positions)
        for some in batched(positions, self.judge.batch.images):
            if not self.judge.fused:
                yield from (Seen(row[None], row[None, :0]) for row in map(self.memory.embeddings.__getitem__, some))
                continue
            lost = [position for position in dict.fromkeys(some) if position not in self.memory.tokens]
            again = dict(zip(lost, self._encode(lost).tokens, strict=True)) if lost else {}
            for position in some:
                tokens = again[position] if position in again else self.memory.tokens[position]
                yield Seen(self.memory.embeddings[position][None], tokens[None])

    def seen(self, positions: Sequence[int]) -> Seen:
        return Seen.join(list(self.each(positions)))

    def embedding(self, position: int) -> Tensor:
        self._complete([position])
        return self.memory.embeddings[position]

    def embeddings(self) -> Tensor:
        """N x D, for every image."""
        self._complete(range(self.size))
        return torch.stack([self.memory.embeddings[position] for position in range(self.size)])

    def text_embeddings(self, texts: tuple[str, ...]) -> Tensor:
        if texts not in self.memory.tables:
            parts = []
            with progress("encoding texts", len(texts), "text") as advance:
                for some in batched(texts, TEXTS_BETWEEN_UPDATES * self.judge.batch.texts):
                    parts.append(check_finite(self.judge.encode_texts(some), "text embeddings"))
                    advance(len(some))
            self.memory.tables[texts] = torch.cat(parts)
        return self.memory.tables[texts]  # type: ignore[no-any-return]
