"""The built-in tasks, behind the same hook as anyone's."""

from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.classification import Classification
from pytest_vlprobust.tasks.detection import GroundingOrDetection
from pytest_vlprobust.tasks.entailment import Entailment
from pytest_vlprobust.tasks.image_search import ImageSearch
from pytest_vlprobust.tasks.reranking import RetrievalOrReranking
from pytest_vlprobust.tasks.vqa import Vqa


def pytest_vlp_tasks() -> dict[str, type[Task]]:
    tasks = (RetrievalOrReranking, Classification, Entailment, GroundingOrDetection, ImageSearch, Vqa)
    return {each.name: each for each in tasks}
