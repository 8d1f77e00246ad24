"""The built-in tasks, behind the same hook as anyone's."""

from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.classification import Classification
from pytest_vlprobust.tasks.entailment import Entailment
from pytest_vlprobust.tasks.grounding import Grounding
from pytest_vlprobust.tasks.image_search import ImageSearch
from pytest_vlprobust.tasks.reranking import RetrievalOrReranking


def pytest_vlp_tasks() -> dict[str, type[Task]]:
    return {each.name: each for each in (RetrievalOrReranking, Classification, Entailment, Grounding, ImageSearch)}
