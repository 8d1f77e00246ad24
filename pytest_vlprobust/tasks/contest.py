"""Queries, and the contest between right and wrong answers that decides each."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.errors import InconclusiveError, no_verdict
from pytest_vlprobust.runtime.devices import tensor_on

NOBODY = -1
# A rival from here down is no answer, but a way to a wrong one that a search may miss unless it is aimed at.
STAND_IN = -2
# Scores closer than this, in units of 1 / temperature, differ by rounding alone and so are tied.
TIE = 1e-4
FAR = 1e4


class Case(NamedTuple):
    """One image with some texts: the unit that an attack works on."""

    sample: int
    texts: tuple[str, ...]
    slots: tuple[int, ...]
    """Which of the sample's texts each one stands for, in rising order."""

    def part(self, slot: int | None) -> Case:
        """With only the texts that bear on the query of that slot."""
        return self if slot is None else Case(self.sample, (self.texts[bisect_left(self.slots, slot)],), (slot,))


class QueryId(NamedTuple):
    sample: int
    kind: str
    slot: int | None
    """None when the image is the query."""


class Outcome(NamedTuple):
    margin: float
    rank: int
    rivals: list[int]
    """The best wrong answers, best first."""
    said: str | None = None
    """What the model answered, where that is made anew for each image and is not one of a fixed set."""


@dataclass(frozen=True)
class Contest:
    """The scores of Q queries, padded with minus infinity."""

    right: Tensor
    """Q x M, for the right answers."""
    wrong: Tensor
    """Q x R, for the best wrong answers, best first."""
    rivals: Tensor
    """Q x R: which answers those are."""

    @classmethod
    def among(cls, scores: Tensor, is_right: Tensor, depth: int) -> Contest:
        """From the Q x C scores of all answers."""
        return cls(scores.masked_fill(~is_right, -inf), *best(scores.masked_fill(is_right, -inf), depth))

    def __getitem__(self, rows: Tensor) -> Contest:
        return Contest(self.right[rows], self.wrong[rows], self.rivals[rows])

    def with_gradient_of(self, guide: Contest) -> Contest:
        """These scores, each of which moves as another model's score for the same answer does."""
        right, wrong = ((each - each.detach()).where(each.isfinite(), 0) for each in (guide.right, guide.wrong))
        return Contest(self.right + right, self.wrong + self.of_our_rivals(guide, wrong), self.rivals)

    def of_our_rivals(self, other: Contest, values: Tensor) -> Tensor:
        """From a finite value for each of the other's rivals, to one for each of ours. It is 0 where it has none."""
        return ((self.rivals[:, :, None] == other.rivals[:, None]) * values[:, None]).sum(2)

    @classmethod
    def join(cls, parts: Sequence[Contest]) -> Contest:
        width = max(part.right.shape[1] for part in parts)
        right = torch.cat([widen(part.right, width, -inf) for part in parts])
        return cls(right, torch.cat([part.wrong for part in parts]), torch.cat([part.rivals for part in parts]))


def widen(rows: Tensor, width: int, fill: float) -> Tensor:
    return functional.pad(rows, (0, width - rows.shape[1]), value=fill)


def best(scores: Tensor, depth: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The `depth` highest of each row, and their columns or `ids`."""
    values, columns = scores.topk(min(depth, scores.shape[1]), dim=1)
    found = (columns if ids is None else ids.gather(1, columns)).masked_fill(values == -inf, NOBODY)
    return widen(values, depth, -inf), widen(found, depth, NOBODY)


def both(one: Tensor, other: Tensor) -> Tensor:
    """Of two leads that a break needs: the value of the lesser, with a gradient that raises each."""
    smooth = -torch.logaddexp(-one.clamp(-FAR, FAR), -other.clamp(-FAR, FAR))
    return one.minimum(other).detach() + (smooth - smooth.detach())


def padded(device: torch.device, rows: Sequence[Sequence[int]]) -> Tensor:
    """Ragged indices as a matrix, filled with NOBODY."""
    width = max(map(len, rows))
    return tensor_on(device, [[*row, *[NOBODY] * (width - len(row))] for row in rows]).reshape(len(rows), width)


def pick(scores: Tensor, columns: Tensor) -> Tensor:
    """Each row's scores at the `padded` columns."""
    return scores.gather(1, columns.clamp(min=0)).masked_fill(columns == NOBODY, -inf)


@dataclass(frozen=True)
class Rule:
    """A query is right if a right answer is among the top `k`."""

    k: int
    temperature: float
    """Turns a difference of scores into something like a logit."""

    @property
    def tie(self) -> float:
        return TIE / self.temperature

    def margins(self, contest: Contest) -> Tensor:
        """Above 0 where the query is right. A tie counts against the model."""
        return contest.right.amax(1) - contest.wrong[:, self.k - 1] - self.tie

    def outcomes(self, contest: Contest) -> Iterator[Outcome]:
        scores = torch.cat([contest.right, contest.wrong], 1)
        if (scores.isnan() | scores.isposinf()).any():
            raise InconclusiveError(no_verdict("the model gives NaN or infinite scores"))
        lead = contest.right.amax(1, keepdim=True) - contest.wrong - self.tie
        # With no right answer on offer the lead is minus infinity or NaN, and the query is wrong.
        lead = lead.nan_to_num(-inf, inf, -inf)
        return map(
            Outcome, lead[:, self.k - 1].tolist(), (lead <= 0).sum(1).tolist(), contest.rivals.tolist(), strict=True
        )
