"""Minimum-norm searches on fixed queries: ours and adv-lib's, with the slow runs kept in known_radii/."""

import json
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import MagicMock, patch

import pytest
import torch
from filelock import FileLock

from pytest_vlprobust import evaluate
from pytest_vlprobust.attacks import Traits
from pytest_vlprobust.attacks.margin_search import Scores, aims_by_query
from pytest_vlprobust.attacks.radius import Radius
from pytest_vlprobust.attacks.radius_boundary import find_boundary
from pytest_vlprobust.families import Family
from pytest_vlprobust.files import cache_home
from pytest_vlprobust.runtime.runner import Runner, batched
from pytest_vlprobust.tasks import task_named

KNOWN = Path(__file__).parent / "known_radii"


@dataclass(frozen=True)
class Peer:
    """One of adv-lib's attacks, on the margins, the fast twin and the final line search that ours has."""

    name: str
    options: dict
    traits = Traits(family=Family.RADIUS, changes_text=False)

    def run(self, problem):
        sys.modules.setdefault("visdom", MagicMock())  # Only for its plots.
        attack = getattr(pytest.importorskip("adv_lib.attacks"), self.name)
        for aims in batched(aims_by_query(problem), problem.search.batch.images):
            scores, clean = Scores(problem, aims), problem.images[[aim.row for aim in aims]]

            def logits(images, scores=scores):
                margins = problem.task.temperature * problem.task.margins(scores(images))
                return torch.stack([margins, 0 * margins], 1)

            with torch.enable_grad():
                norm = [torch.inf] if problem.threat.unit.in_levels else []
                found = attack(logits, clean, torch.zeros(len(aims), dtype=torch.long), *norm, **self.options)
            radii = problem.threat.distance(found - clean)
            directions = (found - clean) / radii.clamp(min=1e-30)[:, None, None, None]
            find_boundary(problem, aims, directions, (1.01 * radii).where(radii > 0, problem.eps).tolist(), self.name)


@dataclass(frozen=True)
class Queries:
    """The first `count` queries of one kind that a model gets right."""

    name: str
    model: torch.nn.Module
    data: object
    settings: dict
    count: int

    @cached_property
    def samples(self):
        order = [
            self.data[position].id for position in task_named(self.settings.get("task", "retrieval")).choose(self.data)
        ]
        clean = evaluate(self.model, self.data, attack="noise", samples=3 * self.count // 2, **self._task).gated_queries
        right = sorted(order.index(query.sample) for query in clean if query.right_clean)
        return right[self.count - 1] + 1

    @property
    def _task(self):
        return {name: value for name, value in self.settings.items() if name not in ("eps", "norm")}

    def measure(self, attack="radius", **options):
        """Each query's radius (in levels, for L-infinity), and the gradients and seconds that a query took."""
        samples, passes, see = self.samples, Counter(), Runner._see

        def counted(runner, pixels):
            if pixels.requires_grad:
                pixels.register_hook(lambda gradient: passes.update(gradients=len(gradient)))
            return see(runner, pixels)

        with patch.object(Runner, "_see", counted):
            result = evaluate(
                self.model, self.data, attack=attack, samples=samples, quantize=False, **self.settings, **options
            )
        right = [query for query in result.gated_queries if query.right_clean]
        return {
            "radii": {
                query.sample: round(result.spec.unit.scale * min(query.radius, result.spec.eps), 4) for query in right
            },
            "gradients": round(passes["gradients"] / len(right), 1),
            "seconds": round(result.seconds / len(right), 2),
            "doubts": list(result.doubts),
        }

    def descent(self, steps):
        """Where our search stands after so many gradients, in its first descent."""
        with patch.object(Radius, "_beaten", return_value=[]), patch.object(Radius, "_challenge"):
            return self.keep(f"radius, cut at {steps} steps", self.measure(steps=min(steps, 10), max_steps=steps))

    @property
    def _file(self):
        return KNOWN / f"{self.name}.json"

    @property
    def known(self):
        return json.loads(self._file.read_text()) if self._file.exists() else {}

    def keep(self, label, run):
        with FileLock(cache_home() / "locks" / "known-radii"):
            kept = {name: run[name] for name in ("gradients", "radii")}
            self._file.write_text(json.dumps(self.known | {label: kept}, indent=1, sort_keys=True) + "\n")
        return run

    def once(self, label, attack="radius", **options):
        """A run that is made only if the file lacks it."""
        return self.known.get(label) or self.keep(label, self.measure(attack, **options))


def best_known(runs):
    return {sample: min(run["radii"].get(sample, torch.inf) for run in runs) for run in runs for sample in run["radii"]}


def mean_radius(runs, samples=None):
    """The geometric mean, over runs on several kinds of query, or over the `samples` given for each."""
    chosen = samples or [run["radii"] for run in runs]
    return geometric_mean(run["radii"][sample] for run, some in zip(runs, chosen, strict=True) for sample in some)
