"""Visual question answering, in generated text."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import inf

import torch
from torch import Tensor

from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.answer_grading import Grader, ShortAnswer, grader_for
from pytest_vlprobust.tasks.base import ACCURACY_KIND, Scorer, Task
from pytest_vlprobust.tasks.contest import Case, Contest, QueryId, best
from pytest_vlprobust.tasks.generation import GenerativeTask, forced_logits
from pytest_vlprobust.tasks.saying import Saying

# At each place in an answer, this many of the likeliest tokens are graded.
TOKENS_GRADED = 48


class Vqa(GenerativeTask):
    """At each place in the answer, the best token that may lead to a right answer must beat all that cannot."""

    spare_tokens = 12

    @classmethod
    def saying(cls) -> type[Task]:
        return Saying

    def prompt(self, query: QueryId, text: str) -> str:
        return f"{self.grader(query).asked(text)}\n{self.grader(query).instruction}"

    def looked_for(self, query: QueryId) -> Sequence[str]:
        return self.grader(query).question.answers

    def is_right(self, query: QueryId, said: str) -> bool:
        return self.grader(query).is_right(said)

    def expected(self, query: QueryId) -> str:
        return self.grader(query).expected

    def _stays_right(self, query: QueryId, tokens: list[int]) -> bool:
        grader, text = self.grader(query), self.text_of(tokens)
        return grader.is_right(text) if tokens[-1] in self.judge.model.end_tokens else grader.may_become_right(text)

    def _follow(self, query: QueryId, path: list[int], logits: Tensor) -> tuple[Contest, list[int]]:
        """Along a path of tokens, as far as the model would follow it. With the path to look along next."""
        values, tokens = logits.topk(min(TOKENS_GRADED, logits.shape[1]), 1)
        is_favoured, stay_right = (logits[range(len(path)), path] >= values[:, 0]).tolist(), []
        for place, likeliest in enumerate(tokens.tolist()):
            stay_right.append([self._stays_right(query, [*path[:place], token]) for token in likeliest])
            if stay_right[-1][0] and not is_favoured[place]:
                # It now prefers another spelling, and what it says after that is seen in the next pass.
                path = self._ended([*path[:place], likeliest[0], *path[place + 1 :]])
                break
            if not self._stays_right(query, path[: place + 1]):
                break
        places = len(stay_right)
        ids = tokens[:places] + logits.shape[1] * self.judge.tensor(range(places))[:, None]
        return self._contest(values[:places], self.judge.tensor(stay_right, torch.bool), ids), path

    def _ended(self, path: list[int]) -> list[int]:
        ends = self.judge.model.end_tokens
        return next((path[: at + 1] for at, token in enumerate(path) if token in ends), [*path, min(ends)])

    def _contest(self, values: Tensor, stays_right: Tensor, ids: Tensor) -> Contest:
        """The rivals are the wrong tokens of every place, each measured from the best right one there."""
        # With no right token among those graded, the best one is no higher than the last.
        unseen = values[:, -1:].masked_fill(stays_right.any(1, keepdim=True), -inf)
        right = torch.cat([values.masked_fill(~stays_right, -inf), unseen], 1)
        # All spellings share the gradient, but the value must be the true lead.
        smooth = right.logsumexp(1, keepdim=True)
        wrong = (values - smooth - (right.amax(1, keepdim=True) - smooth).detach()).masked_fill(stays_right, -inf)
        return Contest(values.new_zeros(1, 1), *best(wrong.view(1, -1), self.depth, ids.view(1, -1)))

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        queries, prompts, counts = self.laid_out(cases)
        paths = list(map(self.said_when_clean, queries))

        def score(seen: Seen) -> Contest:
            logits = forced_logits(runner, seen, counts, prompts, paths)
            contests, paths[:] = zip(*map(self._follow, queries, paths, logits), strict=True)
            return Contest.join(contests)

        return score

    def judged_contest(self, query: QueryId, seen: Seen, prompt: str, said: list[int], logits: Tensor) -> Contest:
        return self._follow(query, said, logits)[0]

    @cached_property
    def _all_graders(self) -> list[Grader]:
        return [grader_for(question) for sample in self.data for question in sample.questions]

    @cached_property
    def _short_answers(self) -> list[str]:
        return [*dict.fromkeys(each.right[0] for each in self._all_graders if isinstance(each, ShortAnswer))]

    def is_valid(self, query: QueryId, said: str) -> bool:
        return self.grader(query).read(said) in self.grader(query).others(self._short_answers)

    def decoy(self, sample: int) -> str:
        wrong = self.grader(self.queries(self.whole(sample))[0]).others(self._short_answers)
        return f"Answer: {wrong[0]}" if wrong else ""

    def commonest_answer(self, samples: int) -> dict[str, float]:
        """Of a model that tells the kinds of question apart, and gives one answer to all of a kind."""
        votes = Counter((type(grader), answer) for grader in self._all_graders for answer in grader.right)
        most = {kind: count for (kind, _), count in reversed(votes.most_common())}
        varied = Counter(kind for kind, _ in votes)
        return {ACCURACY_KIND: sum(most[kind] for kind in most if varied[kind] > 1) / len(self._all_graders)}
