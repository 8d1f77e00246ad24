"""Visual question answering, in generated text."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from heapq import heappop, heappush
from math import inf

import torch
from torch import Tensor

from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.answer_grading import Grader, ShortAnswer, grader_for
from pytest_vlprobust.tasks.base import ACCURACY_KIND, Scorer, Task
from pytest_vlprobust.tasks.contest import Case, Contest, QueryId, best, both
from pytest_vlprobust.tasks.generation import GenerativeTask, forced_logits, leads_of
from pytest_vlprobust.tasks.saying import Saying

# At each place in an answer, this many of the likeliest tokens are graded.
TOKENS_GRADED = 48
STARTS_TRIED = 24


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

    def _follow(self, query: QueryId, path: list[int], logits: Tensor, route: list[int]) -> tuple[Contest, list[int]]:
        """Along a path that starts with the route, as far as the model would go. With the path to look along next."""
        values, tokens = logits.topk(min(TOKENS_GRADED, logits.shape[1]), 1)
        is_favoured, stay_right = (logits[range(len(path)), path] >= values[:, 0]).tolist(), []
        for place, likeliest in enumerate(tokens[len(route) :].tolist(), len(route)):
            stay_right.append([self._stays_right(query, [*path[:place], token]) for token in likeliest])
            if stay_right[-1][0] and not is_favoured[place]:
                # It now prefers another spelling, and what it says after that is seen in the next pass.
                path = self.ended([*path[:place], likeliest[0], *path[place + 1 :]])
                break
            if not self._stays_right(query, path[: place + 1]):
                break
        places = self.judge.tensor(range(len(route), len(route) + len(stay_right)))
        ids = tokens[places] + logits.shape[1] * places[:, None]
        contest = self._contest(values[places], self.judge.tensor(stay_right, torch.bool), ids)
        if route:
            wrong = both(contest.wrong, leads_of(route, logits).min())
            contest = Contest(contest.right, wrong, torch.full_like(contest.rivals, self.as_rival(route)))
        return contest, path

    def other_routes(self, query: QueryId) -> list[list[int]]:
        """Starts such as "The answer is", which are right so far. The likeliest are tried first."""
        clean, ends, found = self.said_when_clean(query), self.judge.model.end_tokens, []
        frontier: list[tuple[float, list[int]]] = [(0.0, [])]
        for _ in range(STARTS_TRIED):
            if not frontier:
                break
            behind, start = heappop(frontier)
            logits = self.clean_logits(query, self.ended(start))[-1]
            values, tokens = (each.tolist() for each in logits.topk(min(TOKENS_GRADED, len(logits))))
            # A right answer can go on for ever, and would use up the tries.
            goes_on, nearest = not (start and self.is_right(query, self.text_of(start[:-1]))), inf
            for value, token in zip(values, tokens, strict=True):
                if not self._stays_right(query, [*start, token]):
                    nearest = min(nearest, behind + values[0] - value)
                elif goes_on and token not in ends:
                    heappush(frontier, (behind + values[0] - value, [*start, token]))
            if start != clean[: len(start)] and nearest < inf:
                found.append((nearest, start))
        return [start for _, start in sorted(found)]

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
        routes = self.routes_among(cases, leads)
        paths = [
            self.ended(route) if route else self.said_when_clean(query)
            for query, route in zip(queries, routes, strict=True)
        ]

        def score(seen: Seen) -> Contest:
            logits = forced_logits(runner, seen, counts, prompts, paths)
            contests, paths[:] = zip(*map(self._follow, queries, paths, logits, routes, strict=True), strict=True)
            return Contest.join(contests)

        return score

    def judged_contest(self, query: QueryId, seen: Seen, prompt: str, said: list[int], logits: Tensor) -> Contest:
        route = said[: next((at for at in range(len(said)) if not self._stays_right(query, said[: at + 1])), 0)]
        is_another = route and route != self.said_when_clean(query)[: len(route)]
        return self._follow(query, said, logits, route if is_another else [])[0]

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
