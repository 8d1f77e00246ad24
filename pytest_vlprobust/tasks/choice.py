"""Tasks in which each query has one right answer among a fixed few."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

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

    def scorer(self, runner: Runner, cases: Sequence[Case], leads: Sequence[Sequence[int]] | None = None) -> Scorer:
        right = [self.answers.index(self.expected(query)) for case in cases for query in self.queries(case)]
        is_right = runner.tensor(right)[:, None] == runner.tensor(range(len(self.answers)))
        scores = self.scores(runner, cases)
        return lambda seen: Contest.among(scores(seen), is_right, self.depth)

    def describe(self, query: QueryId, answer: int) -> str:
        return self.answers[answer]

    def commonest_answer(self, samples: int) -> dict[str, float]:
        queries = (query for at in self.with_queries(self.data) for query in self.queries(self.whole(at)))
        return {ACCURACY_KIND: commonest_share(map(self.expected, queries))}
