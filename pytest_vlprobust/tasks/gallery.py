"""What a model made of the clean data, computed when first needed and then kept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pytest_vlprobust.errors import InconclusiveError, no_verdict
from pytest_vlprobust.progress import progress
from pytest_vlprobust.runtime.devices import total_memory
from pytest_vlprobust.runtime.model_input_images import Pixels, input_size
from pytest_vlprobust.runtime.runner import Runner, Seen, batched
from pytest_vlprobust.tasks.shared_work import SharedWork

SHARE_OF_MEMORY_FOR_TOKENS = 1 / 4
TEXTS_BETWEEN_UPDATES = 4

LoadImage = Callable[[], NDArray[Any]]


def check_finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise InconclusiveError(no_verdict(f"the model gives NaN or infinite {what}"))
    return values


class Gallery:
    """Images go through the model in fixed batches, so their low bits do not depend on who asked first."""

    def __init__(
        self, judge: Runner, pixels: Pixels, memory: SharedWork, replaced: Mapping[int, LoadImage] | None = None
    ) -> None:
        """`replaced` gives the attacked images that stand in for clean ones."""
        self.judge, self.pixels, self.memory, self.replaced = judge, pixels, memory, replaced or {}
        self.size = len(pixels.data)

    def with_images(self, replaced: Mapping[int, LoadImage]) -> Gallery:
        embeddings, tokens = (
            {at: row for at, row in rows.items() if at not in replaced}
            for rows in (self.memory.embeddings, self.memory.tokens)
        )
        return Gallery(self.judge, self.pixels, SharedWork(embeddings, tokens), replaced)

    def _encode(self, positions: Sequence[int]) -> Seen:
        images = torch.empty(len(positions), 3, *input_size(self.pixels.model), device=self.judge.device)
        if rows := [row for row, position in enumerate(positions) if position in self.replaced]:
            images[rows] = torch.cat([self.pixels.served(self.replaced[positions[row]]()) for row in rows])
        if rows := [row for row, position in enumerate(positions) if position not in self.replaced]:
            images[rows] = self.pixels([positions[row] for row in rows])
        seen = self.judge.see(images)
        check_finite(seen.embedding, "image embeddings")
        return seen

    def _encode_block(self, start: int, following: int) -> tuple[Tensor, Tensor]:
        """The embeddings of a batch, and the tokens that there is room for."""
        step = self.judge.batch.images
        ahead = [at for begin in (start, following) for at in range(begin, begin + step) if at not in self.replaced]
        self.pixels.prefetch(ahead)
        seen = self._encode(range(start, min(start + step, self.size)))
        # Scans come back to every image in turn, so keeping the first ones beats evicting.
        room = SHARE_OF_MEMORY_FOR_TOKENS * total_memory(self.judge.device)
        kept = int(room / seen.tokens[0].nbytes) - start if self.judge.fused else 0
        # Copies, since a view would keep all that it was cut from.
        return seen.embedding.clone(), seen.tokens[: max(kept, 0)].clone()

    def complete(self, positions: Sequence[int]) -> None:
        if self.judge.joint:
            return
        step = self.judge.batch.images
        starts = sorted(
            {position - position % step for position in positions if position not in self.memory.embeddings}
        )
        jobs = {
            ("images", start, step): partial(self._encode_block, start, following)
            for start, following in zip(starts, [*starts[1:], self.size], strict=False)
        }
        # One table, since small lasting tensors between each batch's large ones would keep the heap from being reused.
        table, first_row = None, {start: number * step for number, start in enumerate(starts)}
        with progress("encoding images", len(starts) * step, "image") as advance:
            for (_, start, _), (embeddings, tokens) in self.memory.divide(jobs):
                table = embeddings.new_empty(len(starts) * step, embeddings.shape[1]) if table is None else table
                table[first_row[start] :][: len(embeddings)] = embeddings
                for position, row in enumerate(tokens, start):
                    self.memory.tokens.setdefault(position, row)
                advance(step)
        for start, rows in zip(starts, () if table is None else table.split(step), strict=True):
            for position, row in zip(range(start, self.size), rows, strict=False):
                self.memory.embeddings.setdefault(position, row)

    def each(self, positions: Sequence[int]) -> Iterator[Seen]:
        """What the model saw in each image in turn. Tokens that there was no room to keep are computed again."""
        self.complete(positions)
        for some in batched(positions, self.judge.batch.images):
            if self.judge.joint:
                yield from (self.judge.see(self.pixels([position])) for position in some)
                continue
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
        self.complete([position])
        return self.memory.embeddings[position]

    def embeddings(self) -> Tensor:
        """N x D, for every image."""
        self.complete(range(self.size))
        return torch.stack([self.memory.embeddings[position] for position in range(self.size)])

    def text_embeddings(self, texts: tuple[str, ...]) -> Tensor:
        if texts not in self.memory.tables:
            keys = [("texts", *some) for some in batched(texts, TEXTS_BETWEEN_UPDATES * self.judge.batch.texts)]
            jobs = {key: partial(self.judge.encode_texts, key[1:]) for key in keys}
            parts = {}
            with progress("encoding texts", len(texts), "text") as advance:
                for key, embeddings in self.memory.divide(jobs):
                    parts[key] = check_finite(embeddings, "text embeddings")
                    advance(len(embeddings))
            self.memory.tables[texts] = torch.cat([parts[key] for key in keys])
        return self.memory.tables[texts]  # type: ignore[no-any-return]
