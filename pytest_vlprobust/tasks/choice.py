"""Tasks in which each query has one right answer among a fixed few."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

from torch import Tensor

from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.base import ACCURACY_KIND, Scorer, Task, commonest_share
from pytest_vlprobust.tasks.contest import Case, Contest, QueryId


class ChoiceTask(Task):
    """A subclass needs a `name`, `answers`, `expected` and `scores`."""

    @property
    @abstractmethod
    def answers(self) -> Sequence[str]: ...

    @abstractmethod
    def scores(self, runner: Runner, cases: Sequence[Case]) -> Callable[[Seen], Tensor]:
        """From what the model saw in the cases' images, to a score for each query and answer."""

    @cached_property
    def _first_columns(self) -> dict[str, int]:
        """An answer may have several columns, and the highest speaks for it."""
        return {answer: column for column, answer in reversed(list(enumerate(self.answers)))}

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        right = [self._first_columns[self.expected(query)] for case in cases for query in self.queries(case)]
        is_right = runner.tensor(right)[:, None] == runner.tensor([self._first_columns[each] for each in self.answers])
        scores = self.scores(runner, cases)
        return lambda seen: Contest.among(scores(seen), is_right, self.depth)

    def describe(self, query: QueryId, answer: int) -> str:
        return self.answers[answer]

    def commonest_answer(self, samples: int) -> dict[str, float]:
        queries = (query for at in self.with_queries(self.data) for query in self.queries(self.whole(at)))
        return {ACCURACY_KIND: commonest_share(map(self.expected, queries))}
