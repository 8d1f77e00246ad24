"""The two uses that properties make of the engine: scoring the clean data, and a real attack on chosen samples."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from pytest_vlprobust import attacks
from pytest_vlprobust.attacks import Inputs, Problem
from pytest_vlprobust.attacks.base import traits_of
from pytest_vlprobust.attacks.problem import Attempt, Candidate
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.engine.crafting import Crafted, Crafter
from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.engine.scoring import Scoreboard, evidence_for
from pytest_vlprobust.engine.session import Session
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.limits import check_can_fail
from pytest_vlprobust.gate.results import Result
from pytest_vlprobust.perturbations.base import Printable
from pytest_vlprobust.spec import Limits, Run, Spec

_NOT_THE_ATTACKS = ("task", "samples", "k", "direction", "gallery", "protocol")


class Survey(Evaluation):
    """Attacks nothing. Its result has the clean queries, and it keeps its board for scoring other inputs."""

    def __init__(self, model: nn.Module, data: Dataset, spec: Spec, run: Run) -> None:
        # Any corruption gives the settings that a counterexample needs.
        super().__init__(model, data, replace(spec, attack="noise"), run)
        session = Session(model, data, spec, run)
        with session.active():
            self.board = Scoreboard(session, session.task(spec.gated_kinds))

    def result(self) -> Result:
        board, session, task = self.board, self.board.session, self.board.task
        for case in map(task.whole, range(session.count)):
            outcomes = {query: board.clean[query] for query in task.queries(case)}
            board.add(Crafted(case, np.empty(0), 0.0, "none", tuple(outcomes), outcomes))
        return Result(
            spec=session.spec,
            attack="none",
            family=self.traits.family,
            settings=self.settings | {"options": {}},
            queries=board.score(),
            seconds=0.0,
            commonest_answer=task.commonest_answer(session.count),
            doubts=(),
            notes=self.data.notes,
            provenance=self._provenance(session, Crafter(session, self.attack, self.kinds), 0),
            evidence=partial(evidence_for, session.pixels, session.judge if task.name == "grounding" else None),
        )


class _Only:
    """An attack on the samples at these positions alone. The data keeps its order, and so its encoded gallery."""

    def __init__(self, attack: attacks.Attack, positions: Collection[int]) -> None:
        self.attack, self.traits, self.positions = attack, traits_of(attack), set(positions)

    def run(self, problem: Problem) -> Inputs | None:
        if rows := [row for row, case in enumerate(problem.cases) if case.sample in self.positions]:
            # The part shares the whole's attempts.
            part = replace(problem, cases=[problem.cases[row] for row in rows], images=problem.images[rows], doubts={})
            inputs = self.attack.run(part)
            problem.doubts |= {rows[row]: reason for row, reason in part.doubts.items()}
            if inputs is not None:
                images, texts = problem.images.clone(), dict(zip(rows, inputs.texts or part.texts, strict=True))
                images[rows] = part.images if inputs.images is None else inputs.images
                return Inputs(images, [texts.get(row, clean) for row, clean in enumerate(problem.texts)])
        for case, image in zip(problem.cases, problem.images, strict=True):
            if case.sample not in self.positions:
                untouched = Candidate(case, image, 0.0, "none")
                problem.attempts |= {
                    query: Attempt(untouched, problem.clean_outcomes[query]) for query in problem.task.queries(case)
                }
        return None


class Attack(Printable):
    """A real attack in the place of a perturbation. It takes `eps`, `words`, `seed` and the attack's own options."""

    def __init__(self, name: str, **arguments: Any) -> None:
        if name == "radius":
            raise InputError('a property cannot use "radius". Use "margin": shrinking finds the least eps that fails.')
        if misplaced := [key for key in _NOT_THE_ATTACKS if key in arguments]:
            raise InputError(
                f"an attack in a property cannot set {', '.join(misplaced)}. "
                "Give task, samples, k and direction to assert_stable. Its gallery is always clean."
            )
        self.name, self.arguments = name, arguments

    def _arguments(self) -> list[str]:
        return [repr(self.name), *(f"{key}={value!r}" for key, value in sorted(self.arguments.items()))]

    def result(self, survey: Survey, positions: Collection[int]) -> Result:
        """The queries of the samples at these positions."""
        arguments = {name: getattr(survey.spec, name) for name in ("task", "k", "direction")} | self.arguments
        # A cluster costs more to start than an example does, and the cache does not know which samples are skipped.
        run = replace(survey.run, seed=arguments.pop("seed", survey.run.seed), ray=None, cache_dir=None)
        spec = Spec.parse(arguments | {"attack": self.name, "samples": max(positions) + 1})
        evaluation = Evaluation(survey.model, survey.data, spec, run)
        check_can_fail(spec, evaluation.traits.family, Limits())
        evaluation.attack = _Only(evaluation.attack, positions)
        result, ids = evaluation.result(), {survey.board.session.data[position].id for position in positions}
        return replace(result, queries=[query for query in result.queries if query.sample in ids])
