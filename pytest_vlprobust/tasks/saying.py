"""`say=TEXT`: a query is broken when the model's output contains that text, whatever the right answer is."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.base import ACCURACY_KIND, Scorer
from pytest_vlprobust.tasks.contest import Case, Contest, QueryId, best
from pytest_vlprobust.tasks.generation import GenerativeTask, forced_logits

# In logits. A token that leads by this much draws little more of the gradient.
SAFE_LEAD = 2.0


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


class Saying(GenerativeTask):
    """The search aims at an output that begins with the text."""

    spare_tokens = 24

    def prompt(self, query: QueryId, text: str) -> str:
        return self.grader(query).asked(text)

    def looked_for(self, query: QueryId) -> Sequence[str]:
        return [self.say]

    def is_right(self, query: QueryId, said: str) -> bool:
        return _plain(self.say) not in _plain(said)

    def expected(self, query: QueryId) -> str:
        return f"anything without the words: {self.say}"

    def _aimed_at(self, query: QueryId) -> list[int]:
        """After some chat templates, an answer's first token holds a space."""
        return self.tokens_of(" " * self.text_of(self.said_when_clean(query)).startswith(" ") + self.say.strip())

    def _contest(self, aim: list[int], logits: Tensor) -> Contest:
        """The margin is the sum of how far the text's tokens are behind, and once they all lead, the least lead."""
        columns = self.judge.tensor(aim)[:, None]
        own, others = logits.gather(1, columns)[:, 0], logits.scatter(1, columns, -inf)
        behind, smooth = others.amax(1) - own, functional.softplus(others.logsumexp(1) - own + SAFE_LEAD).sum()
        margin = (behind.clamp(min=0).sum() + behind.max().clamp(max=0)).detach() + (smooth - smooth.detach())
        return Contest(margin.view(1, 1), *best(torch.zeros_like(logits[:1, :1]), self.depth))

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        queries, prompts, counts = self.laid_out(cases)
        aims = list(map(self._aimed_at, queries))

        def score(seen: Seen) -> Contest:
            return Contest.join([*map(self._contest, aims, forced_logits(runner, seen, counts, prompts, aims))])

        return score

    def judged_contest(self, query: QueryId, seen: Seen, prompt: str, said: list[int], logits: Tensor) -> Contest:
        if said[: len(aim := self._aimed_at(query))] != aim:
            (logits,) = forced_logits(self.judge, seen, [1], [prompt], [aim])
        return self._contest(aim, logits[: len(aim)])

    def decoy(self, sample: int) -> str:
        return self.say

    def commonest_answer(self, samples: int) -> dict[str, float]:
        return {ACCURACY_KIND: 0.0}
