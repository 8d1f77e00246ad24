"""Tasks: what "right" and "margin" mean."""

from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.grounding import Grounding
from pytest_vlprobust.tasks.labels import Classification, Entailment
from pytest_vlprobust.tasks.reranking import Reranking
from pytest_vlprobust.tasks.retrieval import Retrieval


def task_class(name: str, fused: bool) -> type[Task]:
    retrieval = Reranking if fused else Retrieval
    classes: tuple[type[Task], ...] = (retrieval, Classification, Entailment, Grounding)
    return next(each for each in classes if each.name == name)
