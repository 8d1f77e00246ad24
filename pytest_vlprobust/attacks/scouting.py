"""Choosing a few wrong answers to aim at, by a short search at each.

An encoder moves far more easily in some directions than in others, so neither the clean scores nor the distances
between embeddings tell which answer a budget can reach.
"""

from collections.abc import Sequence
from math import inf

from pytest_vlprobust.attacks.margin_search import Aim, searches, targeted
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.tasks.contest import STAND_IN

STAGE = "scouting"
CANDIDATES = 12
STEPS_EACH = 8


def scouted(problem: Problem, aims: Sequence[Aim], count: int, steps_each: int) -> list[list[Aim]]:
    """As `targeted`, in the order of how near each search came. Stand-ins keep their places."""
    if not steps_each:
        return targeted(problem, aims, count)
    options = [[each for turn in targeted(problem, [aim], CANDIDATES) for each in turn] for aim in aims]
    tried = [aim for theirs in options if len(theirs) > count for aim in theirs if _is_answer(aim)]
    reached = {
        (aim.queries, *aim.target): loss
        for search in searches(problem, tried, steps_each, STAGE)
        for aim, loss in search.reached()
    }
    turns: list[list[Aim]] = [[] for _ in range(count)]
    for theirs in options:
        answers = sorted(filter(_is_answer, theirs), key=lambda aim: -reached.get((aim.queries, *aim.target), -inf))
        for turn, aim in zip(turns, theirs, strict=False):
            turn.append(answers.pop(0) if _is_answer(aim) else aim)
    return turns


def _is_answer(aim: Aim) -> bool:
    return aim.target[0] > STAND_IN
