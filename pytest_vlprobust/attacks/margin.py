"""`margin`: one short search on the decision itself."""

from dataclasses import dataclass

import torch

from pytest_vlprobust.attacks import squares
from pytest_vlprobust.attacks.base import Inputs, Traits
from pytest_vlprobust.attacks.margin_search import aims_by_case, aims_by_query, search_margins, still_standing, targeted
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.families import Family
from pytest_vlprobust.tasks.contest import STAND_IN
from pytest_vlprobust.validation import check_count


@dataclass(frozen=True, kw_only=True)
class Margin:
    steps: int = 20

    def __post_init__(self) -> None:
        check_count("steps", self.steps, 1)

    @property
    def traits(self) -> Traits:
        return Traits(family=Family.ADAPTIVE, changes_text=False, revision=1)

    def run(self, problem: Problem) -> Inputs | None:
        if not problem.eps:
            return Inputs()
        aims = aims_by_case(problem)
        found = search_margins(problem, aims, self.steps, "margin")
        if problem.blind:
            return Inputs(torch.cat(found))
        # A query that cannot be broken holds back those that share its image.
        shared = {aim.row for aim in still_standing(problem, aims) if len(aim.queries) > 1}
        search_margins(
            problem, [aim for aim in aims_by_query(problem) if aim.row in shared], self.steps, "margin", "witness"
        )
        (nearest,) = targeted(problem, aims_by_query(problem), 1)
        search_margins(problem, [aim for aim in nearest if aim.target[0] <= STAND_IN], self.steps, "margin")
        squares.search_squares(problem, aims_by_query(problem), squares.TRIES, squares.while_promising)
        return None
