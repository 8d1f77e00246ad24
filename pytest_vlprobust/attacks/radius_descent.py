"""The descent to the nearest image that breaks a query. Each query stops once it has stopped improving."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, log, log1p

import torch
from torch import Tensor

from pytest_vlprobust.attacks.gradient_loop import Walk
from pytest_vlprobust.attacks.losses import smooth_lead
from pytest_vlprobust.attacks.margin_search import Aim, Scores, walk_for
from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.tasks.contest import Contest
from pytest_vlprobust.threats.base import TINY, per_row
from pytest_vlprobust.units import LEVELS

# The direction's first turn crosses the whole ball, and turn number t is FIRST_TURN / (1 + t / half-life).
FIRST_TURN = 2.0
LEAST_HALF_LIFE = 5
# A defended model has more local optima to get past.
BOLDER_ABOVE = 2.5 / LEVELS
# A query has converged when its radius has fallen by less than this share in a window of steps.
LEAST_GAIN = 0.015
LEAST_WINDOW = 10
MOST_WINDOW = 25
STEPS_PER_WINDOW = 4
# The clean margin spans this many logits at first, and one more with each step, so ever fewer rivals share the loss.
FIRST_SHARPNESS = 10
MOST_SHARPENING = 30
# A radius far over the boundary leads into rough ground, so it moves by at most this logarithm in a step.
MOST_CHANGE = 0.4
# That limit halves each time that the boundary is crossed, or the radius would swing for ever across a cliff.
LEAST_CHANGE = 0.03
RECOVERY = 1.2
# Until this share of the margin has gone, the radius is only finding its scale, and may grow by a larger factor.
WARM = 0.2
MOST_GROWTH_WHILE_COLD = 8
NEAR = 0.1
ROUNDED_DOWN = 0.999
# The radius is pulled in by this logarithm at each step, so a slow descent settles just short of the boundary.
PULL = 0.01
# After this many steps there it is pushed out until it crosses, so that a real witness is never far behind.
MOST_STEPS_SHORT = 10


@dataclass(frozen=True)
class Descent:
    """For each aim, directions of distance 1, each with a radius."""

    directions: Tensor
    radii: list[float]
    """At which the search model would break, if the margin were linear along the direction."""
    sure_directions: Tensor
    sure_radii: list[float]
    """The least at which it did break, or infinity."""
    unconverged: list[Aim]


def shrink(problem: Problem, aims: Sequence[Aim], least: int, most: int, start: Tensor | None = None) -> Descent:
    """Take from `least` to `most` steps on aims of one query each, from the clean images or from broken ones."""
    walk = walk_for(problem, aims, start)
    return _run(_Shrinking(problem, aims, walk, least, clock=0 if start is None else LEAST_HALF_LIFE), most)


def challenge(problem: Problem, aims: Sequence[Aim], most: int) -> Descent:
    """Descend within each aim's own budget, for as long as it may yet get under that.

    An aim with a `draw` starts from a random corner. From the clean image, the budget alone changes the path.
    """
    walk = walk_for(problem, aims)
    if aims[0].draw:
        walk.scatter(torch.cat([problem.uniform([aim.row], aim.queries, *aim.draw) for aim in aims]).round())
    return _run(_Challenger(problem, aims, walk, least=0, clock=0), most)


def _run(search: _Shrinking, most: int) -> Descent:
    search.problem.ascend(search.walk, search.loss, search, most, watcher=search)
    unconverged = [search.aims[at] for at in search.unfinished]
    best, sure = search.best_radii.tolist(), search.sure_radii.tolist()
    return Descent(search.best_directions, best, search.sure_directions, sure, unconverged)


class _Shrinking:
    """The perturbation is a radius times a direction. The direction ascends, and the radius follows the boundary.

    The loss is the share of the clean margin that is left, negated, so that no setting depends on a model's scale.
    """

    least_half_life = LEAST_HALF_LIFE

    def __init__(self, problem: Problem, aims: Sequence[Aim], walk: Walk, least: int, clock: int) -> None:
        self.problem, self.aims, self.least, self.steps = problem, list(aims), least, 0
        self.half_life = max(self.least_half_life, least / 8)
        self.scores, self.walk = Scores(problem, aims), walk
        self.unfinished = list(range(len(aims)))
        margins = [problem.objective.clean[aim.queries[0]].margin + problem.overshoot for aim in aims]
        change = walk.image - walk.clean
        radius = problem.threat.distance(change)
        self.best_directions, self.best_radii = change / per_row(radius.clamp(min=TINY)), radius.clone()
        self.sure_directions, self.sure_radii = self.best_directions.clone(), torch.full_like(radius, inf)
        walk.memory |= {
            "place": problem.objective.tensor(range(len(aims))),
            "clean_margin": problem.objective.tensor(margins, torch.float32),
            "radius": radius,
            "direction": self.best_directions.clone(),
            "reach": torch.full_like(radius, MOST_CHANGE),
            "broken": torch.full_like(radius, bool(clock), dtype=torch.bool),
            "clock": torch.full_like(radius, clock),
            "steps_short": torch.zeros_like(radius),
            # The least logarithm of the radius so far, before the first step and after each.
            "least": radius.new_full((len(aims), 1), inf),
        }

    def loss(self, images: Tensor) -> Tensor:
        rule, state, contest = self.problem.objective.rule, self.walk.memory, self.scores(images)
        sharpness = (FIRST_SHARPNESS + state["clock"]) / (rule.temperature * state["clean_margin"])
        factor, top = sharpness.clamp(max=MOST_SHARPENING)[:, None], contest.right.detach().amax(1, keepdim=True)
        sharpened = Contest((contest.right - top) * factor, (contest.wrong - top) * factor, contest.rivals)
        smooth = smooth_lead(rule, sharpened) / (rule.temperature * factor[:, 0])
        # All near answers share the gradient, but the value must be the true margin.
        exact = -rule.margins(contest).detach() - self.problem.overshoot
        return (exact + (smooth - smooth.detach())) / state["clean_margin"]

    def watch(self, images: Tensor) -> tuple[Tensor, list[int]]:
        least = self.walk.memory["least"]
        # A query that has been slow so far gains in fits and starts, so the window grows with the descent.
        window = min(max(LEAST_WINDOW, self.steps // STEPS_PER_WINDOW), MOST_WINDOW)
        gain = least[:, max(self.steps - window, 0)] - least[:, -1]
        stops = (gain < self._least_gain(least[:, -1])) & (self.steps >= self.least)
        self.unfinished = (~stops).nonzero().flatten().tolist()
        return self.loss(images), self.unfinished

    def _least_gain(self, least: Tensor) -> Tensor:
        return torch.full_like(least, log1p(LEAST_GAIN))

    def keep(self, kept: list[int]) -> None:
        self.aims, self.unfinished = [self.aims[at] for at in kept], list(range(len(kept)))
        self.scores = Scores(self.problem, self.aims)

    def step(self, walk: Walk, loss: Tensor, gradient: Tensor, step: int) -> Tensor:
        state, left, self.steps = walk.memory, -loss, step + 1
        gradient, radius = gradient / self.problem.objective.loss_scale, state["radius"]
        # How much of the margin goes when the radius grows by a factor of e. It is 1 on a linear model.
        slope = (gradient * (walk.image - walk.clean)).sum((1, 2, 3)).clamp(0.5, 4)
        at_ceiling = radius >= ROUNDED_DOWN * walk.eps
        self._record(state, left, left / slope, at_ceiling)
        self._turn(state, gradient)
        cold = (left > 1 - WARM) & ~at_ceiling & state["least"][:, -1].isinf()
        crossed, state["broken"] = state["broken"] != (left <= 0), left <= 0
        reach = state["reach"] = (state["reach"] * torch.where(crossed, 0.5, RECOVERY)).clamp(LEAST_CHANGE, MOST_CHANGE)
        state["steps_short"] = (state["steps_short"] + 1) * ((left > 0) & (left < NEAR))
        pull = torch.where(state["steps_short"] > MOST_STEPS_SHORT, -PULL, PULL)
        change = (left / slope.clamp(min=1.2) - pull).clamp(-reach, reach)
        growth = (1.5 * WARM / (1 - left).clamp(min=TINY)).log().clamp(max=log(MOST_GROWTH_WHILE_COLD))
        linear = left.clamp(min=NEAR) / (gradient * walk.threat.steepest(gradient)).sum((1, 2, 3)).clamp(min=TINY)
        state["radius"] = (radius * growth.where(cold, change).exp()).where(radius > 0, linear).minimum(walk.eps)
        state["clock"] = state["clock"] + ~cold
        return walk.clean + per_row(state["radius"]) * state["direction"]

    def _record(self, state: dict[str, Tensor], left: Tensor, to_go: Tensor, at_ceiling: Tensor) -> None:
        """Keep the direction with the least radius. That can be told only near the boundary, or past it."""
        near = (to_go < NEAR) & (left < 2 * NEAR) & (state["radius"] > 0)
        beyond = to_go.clamp(min=-NEAR).where(near, left.clamp(min=NEAR).where(at_ceiling, inf))
        estimate, least = state["radius"].clamp(min=TINY).log() + beyond, state["least"]
        better, places = estimate <= least[:, -1], state["place"]
        self.best_directions[places] = state["direction"].where(per_row(better), self.best_directions[places])
        self.best_radii[places] = estimate.exp().where(better, self.best_radii[places])
        state["least"] = torch.cat([least, estimate.where(better, least[:, -1])[:, None]], 1)
        surer = (left <= 0) & (state["radius"] < self.sure_radii[places])
        self.sure_directions[places] = state["direction"].where(per_row(surer), self.sure_directions[places])
        self.sure_radii[places] = state["radius"].where(surer, self.sure_radii[places])

    def _turn(self, state: dict[str, Tensor], gradient: Tensor) -> None:
        boldness = (state["radius"] / (BOLDER_ABOVE * self.problem.widest)).sqrt().clamp(1, 2)
        size = boldness * FIRST_TURN / (1 + state["clock"] / self.half_life)
        state["direction"] = self.problem.threat.turn(state["direction"], gradient, size, state)


class _Challenger(_Shrinking):
    least_half_life = 2 * LEAST_HALF_LIFE

    def _least_gain(self, least: Tensor) -> Tensor:
        """While it is over its budget, two more windows like the last must be enough to get it under."""
        return super()._least_gain(least).maximum((least - self.walk.eps.log()) / 2)
