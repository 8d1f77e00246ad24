"""The Co-Attack paper's objectives, which push an embedding away from where it was. Equations are the paper's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.attacks.losses import ABSENT, cross_entropy
from pytest_vlprobust.attacks.task_problem import TaskProblem
from pytest_vlprobust.capabilities import StatesNormalisation, can
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.runner import Pairing, Seen
from pytest_vlprobust.tasks.contest import Case
from pytest_vlprobust.tasks.objective import Harm

TextsOfCases = Sequence[Sequence[str]]
SeenLoss = Callable[[Seen], Tensor]
"""From what the model saw in B images, one value to raise for each."""


class Embedded(NamedTuple):
    values: Tensor
    """P x L x W, where L is 1 for a class token."""
    mask: Tensor | None = None
    """P x L, False on padding that must not count."""

    def rows(self, rows: Tensor) -> Embedded:
        return Embedded(self.values[rows], None if self.mask is None else self.mask[rows])

    def unit(self) -> Embedded:
        return Embedded(functional.normalize(self.values, dim=2))


def _side_by_side(first: Embedded, second: Embedded, fill: float) -> tuple[Tensor, Tensor]:
    """Both, flattened, over the tokens that both have."""
    length = min(first.values.shape[1], second.values.shape[1])
    one, other = first.values[:, :length], second.values[:, :length]
    if first.mask is not None and second.mask is not None:
        padding = ~(first.mask[:, :length] & second.mask[:, :length])[:, :, None]
        one, other = one.masked_fill(padding, fill), other.masked_fill(padding, fill)
    return one.flatten(1), other.flatten(1)


def divergence(moved: Embedded, reference: Embedded) -> Tensor:
    """KL(softmax(reference) || softmax(moved)), for each row."""
    logs = [each.log_softmax(1) for each in _side_by_side(moved, reference, ABSENT)]
    return functional.kl_div(logs[0], logs[1], reduction="none", log_target=True).sum(1)


def distance(moved: Embedded, reference: Embedded) -> Tensor:
    return torch.sub(*_side_by_side(moved, reference, 0)).square().sum(1).sqrt()


def mean_by_case(problem: TaskProblem, counts: Sequence[int]) -> Tensor:
    """The B x P matrix that averages each case's `counts` consecutive values."""
    owners = problem.search.tensor([row for row, count in enumerate(counts) for _ in range(count)])
    member = (problem.search.tensor(range(len(counts)))[:, None] == owners).float()
    return member / member.sum(1, keepdim=True)


@dataclass(frozen=True)
class EmbeddingLosses:
    """The losses of one column of Table 1, or their logit-wise form."""

    problem: TaskProblem
    target: str
    pooling: str

    @property
    def _before_projection(self) -> bool:
        search = self.problem.search
        return search.fused and (self.pooling == "full" or self.problem.as_published or not search.aligned)

    def _pooled(self, tokens: Tensor, mask: Tensor | None = None) -> Embedded:
        if self.pooling == "cls":
            return Embedded(tokens[:, :1])
        return Embedded(tokens, None if self.problem.as_published else mask)

    def _of_images(self, seen: Seen) -> Embedded:
        return self._pooled(seen.tokens) if self._before_projection else Embedded(seen.embedding[:, None])

    def _of_texts(self, texts: Sequence[str]) -> Embedded:
        if self._before_projection:
            return self._pooled(*self.problem.search.text_tokens(texts, unimodal=True))
        return Embedded(self.problem.task.embed_texts(self.problem.search, texts)[:, None])

    def _of_pairs(self, seen: Seen, texts: Pairing) -> Embedded:
        search = self.problem.search
        if self.pooling == "cls":
            return Embedded(search.over_pairs(search.pooled, seen.tokens, texts)[:, None])
        return self._pooled(
            search.over_pairs(search.model.fuse, seen.tokens, texts), texts.mask.flatten(0, 1)[texts.real]
        )

    def _cross_entropy(self, texts: TextsOfCases) -> SeenLoss:
        problem, task = self.problem, self.problem.task
        scorer = problem.scorer(texts)
        mean = mean_by_case(problem, [len(task.queries(case)) for case in problem.cases])
        return lambda seen: mean @ cross_entropy(task.rule, scorer(seen))

    def _unimodal(self) -> SeenLoss:
        reference = self._of_images(self.problem.clean)
        return lambda seen: divergence(self._of_images(seen), reference)

    def _multimodal(
        self, texts: TextsOfCases, weighted_references: Sequence[tuple[float, TextsOfCases]] = ()
    ) -> SeenLoss:
        """The fused embedding's divergence from that of the clean image with `texts`, and with any other texts."""
        search, clean = self.problem.search, self.problem.clean
        pairing, mean = search.pair(texts), mean_by_case(self.problem, list(map(len, texts)))
        references = [(1.0, self._of_pairs(clean, pairing))]
        references += [(weight, self._of_pairs(clean, search.pair(other))) for weight, other in weighted_references]

        def loss(seen: Seen) -> Tensor:
            fused = self._of_pairs(seen, pairing)
            return mean @ torch.stack([weight * divergence(fused, each) for weight, each in references]).sum(0)

        return loss

    def _steering(self, texts: TextsOfCases) -> TextsOfCases:
        # The released code attacks an image once for each caption, and keeps only the last result.
        return [each[-1:] for each in texts] if self.problem.as_published else texts

    def image_loss(self) -> SeenLoss:
        """Eq. 2 and 5."""
        if self.target == "logit":
            return self._cross_entropy(self.problem.texts)
        return self._unimodal() if self.target == "uni" else self._multimodal(self._steering(self.problem.texts))

    def collaborative_loss(self, swapped: TextsOfCases, alpha: float) -> SeenLoss:
        """Eq. 6 and 7, and their logit-wise form."""
        texts = self._steering(swapped)
        if self.target == "multi":
            return self._multimodal(texts, [(alpha, self._steering(self.problem.texts))])
        if self.target == "uni":
            first, second = self._unimodal(), self._from_texts(texts)
        elif self.problem.search.joint:  # It shows no embedding for the first term to move.
            return self._cross_entropy(swapped)
        else:
            first = self._multimodal(texts) if self.problem.search.fused else self._unimodal()
            second = self._cross_entropy(swapped)
        return lambda seen: first(seen) + alpha * second(seen)

    def _from_texts(self, texts: TextsOfCases) -> SeenLoss:
        references = self._of_texts([text for each in texts for text in each]).unit()
        mean = mean_by_case(self.problem, list(map(len, texts)))
        if references.values.shape[2] != self._of_images(self.problem.clean).values.shape[2]:
            raise InputError("Eq. 7 compares the towers' class tokens here, and this model's differ in width.")
        spread = (mean.T > 0).float()
        return lambda seen: (
            mean @ divergence(Embedded((spread @ self._of_images(seen).unit().values[:, 0])[:, None]), references)
        )

    def text_harm(self) -> Harm:
        """Eq. 3 and 4."""
        problem, search = self.problem, self.problem.search
        if self.target == "logit":
            return problem.objective.text_harm(problem.cases, None, for_image_query=False)
        measure = divergence if problem.as_published else distance
        if self.target == "uni":
            originals = self._of_texts([text for texts in problem.texts for text in texts])

            def harm(owners: Sequence[int], variants: Sequence[str]) -> Tensor:
                # A few batches at a time bound the memory, and still let texts of like length go together.
                step, rows = search.batch.texts * (1 if self._before_projection else 16), search.tensor(owners)
                parts = [slice(start, start + step) for start in range(0, len(variants), step)]
                return torch.cat(
                    [measure(self._of_texts(variants[part]), originals.rows(rows[part])) for part in parts]
                )

            return harm
        seen = self._unnormalised() if problem.as_published else problem.clean
        fused = self._of_pairs(seen, search.pair(problem.texts))

        def fused_harm(images: Seen, varied: list[Case], owners: list[int]) -> Tensor:
            moved = self._of_pairs(images, search.pair([case.texts for case in varied]))
            return measure(moved, fused.rows(search.tensor(owners)))

        return problem.objective.with_images(problem.cases, seen, fused_harm)

    def _unnormalised(self) -> Seen:
        """The released text attack hands the encoder [0, 1] pixels where it expects normalised ones."""
        model = self.problem.search.model
        if not can(model, StatesNormalisation):
            raise InputError('protocol="paper" needs the model\'s pixel_mean and pixel_std for this text attack.')
        return self.problem.search.see(self.problem.images * model.pixel_std + model.pixel_mean)
