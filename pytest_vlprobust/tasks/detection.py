"""Grounding by a detector: its best-scoring box must overlap the true one."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from pytest_vlprobust.capabilities import Locates, LocatesMany, can
from pytest_vlprobust.data.images import image_size
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.model_input_images import input_size
from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.base import ACCURACY_KIND, Scorer, Task
from pytest_vlprobust.tasks.contest import NOBODY, STAND_IN, Case, Contest, Outcome, QueryId, best, both
from pytest_vlprobust.tasks.gallery import check_finite
from pytest_vlprobust.tasks.grounding import LEAST_OVERLAP, Grounding, box_text, overlaps, proposal_grid

# The rival that wins when the best box keeps its score and slips off its object.
SLIPS = STAND_IN
RIVALS = 32
LOGITS_PER_OVERLAP = 10.0
FAINT = 1e-3


def locate(runner: Runner, seen: Seen, texts_of_images: Sequence[Sequence[str]]) -> tuple[Tensor, Tensor]:
    """For each of P texts: N x 4 boxes as shares of the model's input, and N scores."""
    texts, counts = [text for each in texts_of_images for text in each], list(map(len, texts_of_images))
    if max(counts) > 1 and can(runner.model, LocatesMany):
        with runner.around(seen.tokens):
            pairs = zip(seen.tokens.split(1), texts_of_images, strict=True)
            parts = [runner.model.locate_many(image.clone(), list(theirs)) for image, theirs in pairs]
    else:
        parts = runner.with_each_text(lambda pixels, some: runner.model.locate(pixels, texts[some]), seen, counts)
    if not all(map(_is_boxes_and_scores, parts)) or sum(len(part[1]) for part in parts) != len(texts):
        raise InputError(
            "locate must return two tensors: B x N x 4 boxes, and then their B x N scores. N is at least 1."
        )
    boxes, scores = (torch.cat(column).float().to(runner.device) for column in zip(*parts, strict=True))
    return boxes / runner.tensor(input_size(runner.model)[::-1] * 2), scores


def _is_boxes_and_scores(part: object) -> bool:
    if not (isinstance(part, tuple | list) and len(part) == 2 and all(map(torch.is_tensor, part))):
        return False
    return bool(part[1].dim() == 2 and part[1].shape[1] and part[0].shape == (*part[1].shape, 4))


class Detection(Grounding):
    temperature = 1.0
    needs = (Locates,)
    slow_to_judge = True

    @classmethod
    def probed(cls, runner: Runner, seen: Seen, text: str) -> Tensor:
        boxes, scores = locate(runner, seen, [[text]] * len(seen.tokens))
        # One number for each box, since boxes that never move would look like saturated outputs.
        return scores + (boxes * runner.tensor([4, 7, -5, 9])).sum(2)

    def _on_the_originals(self, runner: Runner, seen: Seen, cases: Sequence[Case]) -> tuple[Tensor, Tensor]:
        boxes, scores = locate(runner, seen, [case.texts for case in cases])
        windows = [self.gallery.pixels.window(case.sample) for case in cases for _ in case.slots]
        start, size = runner.tensor(windows, torch.float32)[:, None].split(2, 2)
        return torch.cat([start + boxes[..., :2] * size, boxes[..., 2:] * size], 2), scores

    def _contest(self, cases: Sequence[Case], boxes: Tensor, scores: Tensor) -> Contest:
        truths = [self.data[case.sample].phrases[slot].box for case in cases for slot in case.slots]
        fit = LOGITS_PER_OVERLAP * (overlaps(boxes, self.judge.tensor(truths, torch.float32)[:, None]) - LEAST_OVERLAP)
        # Once the best box is wrong, the nearest to being on top and on the object, so the margin is smooth across 0.
        lead, top = scores - scores.masked_fill(fit >= 0, -inf).amax(1, keepdim=True), scores.argmax(1, keepdim=True)
        champion = top.where(fit.gather(1, top) >= 0, lead.minimum(fit).argmax(1, keepdim=True))
        is_right, slipped = (fit >= 0).scatter(1, champion, True), scores.gather(1, champion) - fit
        # Another right box has to both rise and slip.
        wrong = both(scores, slipped).where(is_right, scores).scatter(1, champion, slipped.gather(1, champion))
        wrong = torch.cat([wrong, slipped.gather(1, champion)], 1)
        ids = self.judge.tensor([*range(scores.shape[1]), SLIPS]).expand_as(wrong)
        # Where boxes or scores are fixed, an aim at those would have no gradient, and look like a hidden one.
        pull = FAINT * (wrong.logsumexp(1, keepdim=True) - scores.gather(1, champion))
        wrong = wrong + (pull - pull.detach())
        return Contest(scores.masked_fill(~is_right, -inf), *best(wrong, RIVALS, ids))

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        return lambda seen: self._contest(cases, *self._on_the_originals(runner, seen, cases))

    def outcomes(self, cases: Sequence[Case], seen: Seen) -> list[dict[QueryId, Outcome]]:
        boxes, scores = self._on_the_originals(self.judge, seen, cases)
        picks = check_finite(boxes, "boxes")[range(len(boxes)), scores.argmax(1)].tolist()
        outcomes = zip(self.rule.outcomes(self._contest(cases, boxes, scores)), picks, strict=True)
        rows = (outcome._replace(said=box_text(pick)) for outcome, pick in outcomes)
        return [{query: next(rows) for query in self.queries(case)} for case in cases]

    def targets(self, query: QueryId, outcome: Outcome, count: int) -> list[list[int]]:
        return [[SLIPS], *([rival] for rival in outcome.rivals if rival > NOBODY)][:count]

    def commonest_answer(self, samples: int) -> dict[str, float]:
        """Of a model that always gives the same part of the image."""
        if samples == 1:
            return {ACCURACY_KIND: 0.0}
        shares = [
            torch.tensor(phrase.box) / torch.tensor(image_size(sample.image) * 2)
            for sample in self.data[:samples]
            for phrase in sample.phrases
        ]
        hits = overlaps(torch.stack(shares)[:, None], torch.tensor(proposal_grid(1, 1))) >= LEAST_OVERLAP
        return {ACCURACY_KIND: float(hits.float().mean(0).max())}


class GroundingOrDetection(Grounding):
    """What the name "grounding" gives."""

    @classmethod
    def for_model(cls, model: object) -> type[Task]:
        return Detection if can(model, Locates) else Grounding
