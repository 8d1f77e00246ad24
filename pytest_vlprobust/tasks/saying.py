"""`say=TEXT`: a query is broken when the model's output contains that text, whatever the right answer is."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.base import ACCURACY_KIND, Scorer
from pytest_vlprobust.tasks.contest import Case, Contest, QueryId, best
from pytest_vlprobust.tasks.generation import GenerativeTask, forced_logits, leads_of

# In logits. A token that leads by this much draws little more of the gradient.
SAFE_LEAD = 2.0
PLACES_TRIED = 6


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


class Saying(GenerativeTask):
    """The search aims at an output that begins with the text, and then at other spellings and places."""

    spare_tokens = 24
    first_step = 0.2  # Many tokens must lead at once, and a long step for one undoes the others.

    def prompt(self, query: QueryId, text: str) -> str:
        return self.grader(query).asked(text)

    def looked_for(self, query: QueryId) -> Sequence[str]:
        return [self.say]

    def is_right(self, query: QueryId, said: str) -> bool:
        return _plain(self.say) not in _plain(said)

    def expected(self, query: QueryId) -> str:
        return f"anything without the words: {self.say}"

    def _aimed_at(self, query: QueryId, text: str = "", after: int = 0) -> list[int]:
        """The text, after so many tokens of the clean answer. With some chat templates, a first token holds a space."""
        clean = self.said_when_clean(query)
        space = " " if after or self.text_of(clean).startswith(" ") else ""
        return clean[:after] + self.tokens_of(space + (text or self.say).strip())

    def other_routes(self, query: QueryId) -> list[list[int]]:
        text, spoken = self.say.strip(), min(len(self.said_when_clean(query)) - 1, self.spare_tokens)
        spellings = dict.fromkeys([text, text[0].upper() + text[1:], text.lower(), text.upper()])
        places = sorted({round(spoken * part / PLACES_TRIED) for part in range(PLACES_TRIED + 1)})
        routes = [self._aimed_at(query, spelling, after) for after in places for spelling in spellings][1:]
        return sorted(routes, key=lambda route: -leads_of(route, self.clean_logits(query, route)).clamp(max=0).sum())

    def _contest(self, aim: list[int], logits: Tensor) -> Contest:
        """The margin is the sum of how far the text's tokens are behind, and once they all lead, the least lead."""
        columns = self.judge.tensor(aim)[:, None]
        own, others = logits.gather(1, columns)[:, 0], logits.scatter(1, columns, -inf)
        behind, smooth = others.amax(1) - own, functional.softplus(others.logsumexp(1) - own + SAFE_LEAD).sum()
        margin = (behind.clamp(min=0).sum() + behind.max().clamp(max=0)).detach() + (smooth - smooth.detach())
        rival = self.judge.tensor([[self.as_rival(aim)]])
        return Contest(margin.view(1, 1), *best(torch.zeros_like(logits[:1, :1]), self.depth, rival))

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        queries, prompts, counts = self.laid_out(cases)
        routes = zip(queries, self.routes_among(cases, leads), strict=True)
        aims = [route or self._aimed_at(query) for query, route in routes]

        def score(seen: Seen) -> Contest:
            return Contest.join(
                [*map(self._contest, aims, forced_logits(runner, seen, counts, prompts, aims), strict=True)]
            )

        return score

    def judged_contest(self, query: QueryId, seen: Seen, prompt: str, said: list[int], logits: Tensor) -> Contest:
        starts = (said[:length] for length in range(1, len(said) + 1))
        if not (aim := next((each for each in starts if not self.is_right(query, self.text_of(each))), [])):
            aim = self._aimed_at(query)
            (logits,) = forced_logits(self.judge, seen, [1], [prompt], [aim])
        return self._contest(aim, logits[: len(aim)])

    def decoy(self, sample: int) -> str:
        return self.say

    def commonest_answer(self, samples: int) -> dict[str, float]:
        return {ACCURACY_KIND: 0.0}
