"""A problem that also shows its model and task, for attacks on embeddings and for the user's own."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.runtime.runner import Runner, Seen
from pytest_vlprobust.tasks.base import Scorer, Task
from pytest_vlprobust.tasks.task_objective import TaskObjective


@dataclass
class TaskProblem(Problem):
    objective: TaskObjective

    @property
    def task(self) -> Task:
        return self.objective.task

    @property
    def search(self) -> Runner:
        """The model, perhaps at a lower precision. It is for searching: only `submit` says what is broken."""
        return self.objective.search

    @cached_property
    def clean(self) -> Seen:
        return self.task.gallery.seen([case.sample for case in self.cases])

    def scorer(self, texts: Sequence[Sequence[str]]) -> Scorer:
        """The task's differentiable scores for every case, with these texts, from `search.see(images)`."""
        cases = [case._replace(texts=tuple(theirs)) for case, theirs in zip(self.cases, texts, strict=True)]
        return self.task.scorer(self.search, cases, [self.leads(self.task.queries(case)) for case in cases])

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Share work on these cases with the other evaluations of this model and data. It gives built-in types."""
        return self.task.gallery.memory.once((key, tuple(self.cases), self.search.label, self.as_published), compute)
