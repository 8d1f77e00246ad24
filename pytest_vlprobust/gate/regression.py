"""The verdict against a baseline: is the model less robust than the recorded one, and where?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from math import inf
from statistics import fmean
from typing import Any

from pytest_vlprobust.errors import InconclusiveError, InputError, RobustnessError
from pytest_vlprobust.gate.baseline_file import ACCURACY, RADIUS, UNATTACKED, Baseline, Entry
from pytest_vlprobust.gate.failure_text import HOW_TO_HARDEN, answer_lines, quoted
from pytest_vlprobust.gate.measurement import Measurement, asr_curve
from pytest_vlprobust.gate.paired_statistics import GeometricRadius, PairedTest, Radii, RobustAccuracy
from pytest_vlprobust.units import Unit

FALSE_ALARMS = 0.05
QUERIES_LISTED = 10
SAME_WEIGHTS = "SAME WEIGHTS: this is the baseline's own checkpoint. To judge a new one, name it with --vlp-model."


def level_text(measure: str, unit: Unit, level: float) -> str:
    return unit.show(level) if measure == RADIUS else f"{level:.1%}"


def loss_text(measure: str, loss: float) -> str:
    return (GeometricRadius if measure == RADIUS else RobustAccuracy).amount(loss)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The figures are those of the worst gated metric."""

    model: str
    """The baseline's."""
    weights: str
    measure: str
    metric: str
    before: float
    after: float
    clean_before: float
    clean_after: float
    asr: float
    """The baseline's, on its worst metric."""
    curve: list[tuple[float, float]]
    """The baseline's (eps, ASR), for a radius."""
    loss: float
    max_regression: float
    p_value: float
    detectable: float
    regressed: bool
    samples_to_settle: int | None
    """Set where the loss is over the limit but within chance, which is no verdict."""
    same_weights: bool
    blind_spots: list[str]
    newly_broken: list[dict[str, Any]]
    lines: list[str]
    """The first one sums up the change."""

    def enforce(self, result: Measurement) -> None:
        """Raise if the loss is over the limit."""
        __tracebackhide__ = True
        if not self.regressed and self.samples_to_settle is None:
            return
        what = "break at a smaller eps" if self.measure == RADIUS else "newly break"
        doubts = [f"the true loss may be larger: {doubt}" for doubt in result.doubts]
        lines = [*self.lines, *doubts, "", f"{len(self.newly_broken)} queries {what}:"]
        for query in result.named(self.newly_broken[:QUERIES_LISTED]):
            lines.append(" ".join([f"  {quoted(query.sample)} ({query.kind})", *map(quoted, query.clean_texts[:1])]))
            lines += answer_lines(query) if query.clean_answer else []
        lines += ["  ..."] * (len(self.newly_broken) > QUERIES_LISTED)
        lines += ["", "--vlp-json=FILE lists them all. To accept this model, record it with --vlp-save=FILE alone."]
        if self.regressed:
            raise RobustnessError("\n".join([*lines, HOW_TO_HARDEN]))
        raise InconclusiveError("inconclusive: " + "\n".join(lines))


class Reference:
    """An entry, with its share of the false alarms.

    The share follows from the file alone, so it is the same however the tests are selected or spread.
    """

    def __init__(self, entry: Entry, entries: int, max_regression: float | None = None) -> None:
        self.entry, self.entries, self.alpha = entry, entries, FALSE_ALARMS / entries / len(entry.outcomes)
        self.tests = {metric: self._test(metric) for metric in entry.outcomes}
        default = self._attacked[0].default_max_regression
        self.max_regression = default if max_regression is None else max_regression
        self._limit_was_given = max_regression is not None

    @classmethod
    def find(cls, baseline: Baseline, settings: Mapping[str, Any], max_regression: float | None) -> Reference:
        """All that can go wrong in a comparison before there is a result."""
        reference = cls(baseline.entry_for(settings), len(baseline.entries), max_regression)
        if flaw := reference.flaw():
            raise InputError(flaw)
        return reference

    def _test(self, metric: str) -> PairedTest:
        before = self.entry.radii(metric)
        if self.entry.measure == RADIUS and metric != UNATTACKED:
            return GeometricRadius(before, self.alpha, self.entry.unit.parse("eps", self.entry.settings["eps"]))
        return RobustAccuracy(before, self.alpha)

    @property
    def _attacked(self) -> list[PairedTest]:
        return [test for metric, test in self.tests.items() if metric != UNATTACKED]

    def _limit(self, test: PairedTest) -> float:
        """A share of a radius says nothing of an accuracy."""
        return self.max_regression if type(test) is type(self._attacked[0]) else test.default_max_regression

    def flaw(self) -> str | None:
        """Why this would not be the gate that it seems to be, if so."""
        able = [test for test in self._attacked if test.can_fail(self.max_regression)]
        if not able:
            return f"no result could fail against the baseline of {self.entry.label}: {self._why_it_cannot_fail()}"
        coarsest = max(able, key=lambda test: test.detectable(test.before))
        detectable = coarsest.detectable(coarsest.before)
        if not self._limit_was_given or self.max_regression >= detectable - 1e-12:
            return None
        needed = coarsest.images_to_detect(self.max_regression) if self.max_regression else "infinitely many"
        return (
            f"max_regression={self.max_regression:g} is under the smallest regression that {len(coarsest.before)} "
            f"images can detect, {coarsest.amount(detectable)}. It needs {needed} images: "
            "record a baseline on that many, or raise max_regression."
        )

    def _why_it_cannot_fail(self) -> str:
        test = max(self._attacked, key=lambda test: test.images_with_something_to_lose)
        images, could_lose = len(test.before), test.images_with_something_to_lose
        needs = f"{test.fewest_images} images must get worse for a loss to be beyond chance"
        if self.entries > 1:
            needs += f" in a file of {self.entries} entries"
        if images < test.fewest_images:
            return f"{needs}, and it has {images}. Record it on more samples."
        advice = "Record it on more samples." if self.entry.measure == RADIUS else 'Use attack="radius" to compare.'
        if could_lose < test.fewest_images:
            return f"it is too weak to regress from. {needs}, and {could_lose} of {images} could. {advice}"
        most, allowed = test.amount(test.loss(test.all_wrong)), test.amount(self.max_regression)
        return f"it is too weak to regress from. It can lose {most}, and max_regression allows {allowed}. {advice}"

    def _outcomes_of(self, new: Entry) -> dict[str, Radii]:
        if new.shape != self.entry.shape:
            raise InputError(f"the baseline of {self.entry.label} is damaged: it holds other queries. Record it again.")
        return {metric: new.radii(metric) for metric in new.outcomes}

    def compare(self, new: Entry) -> Comparison:
        after = self._outcomes_of(new)
        losses = {metric: test.loss(after[metric]) for metric, test in self.tests.items()}
        chances = {metric: test.p_value(after[metric]) for metric, test in self.tests.items()}
        over = {metric: loss > self._limit(self.tests[metric]) + 1e-12 for metric, loss in losses.items()}
        metric = max(
            losses,
            key=lambda name: (over[name] and chances[name] <= self.alpha, over[name], name != UNATTACKED, losses[name]),
        )
        test, loss, p_value = self.tests[metric], losses[metric], chances[metric]
        regressed, same_weights = over[metric] and p_value <= self.alpha, new.weights == self.entry.weights
        was, now, detectable = test.level(test.before), test.level(after[metric]), test.detectable(after[metric])
        subject = {"accuracy": new.measure, UNATTACKED: f"the {metric}"}.get(metric, f"{metric} {new.measure}")
        to_settle = test.images_to_settle(after[metric]) if over[metric] and not regressed else None
        change = f"a gain of {test.amount(-loss)}" if loss < 0 else "no change"
        if loss > 0:
            side = "over" if over[metric] else "within"
            change = f"a loss of {test.amount(loss)}, {side} the limit of {test.amount(self._limit(test))}"
        if over[metric]:
            change += f" {'and beyond' if regressed else 'but within'} chance (p={p_value:.2g}, bar {self.alpha:.2g})"
        against = f"against the baseline of {quoted(self.entry.model or self.entry.weights)}"
        measure = ACCURACY if metric == UNATTACKED else new.measure
        old_level, new_level = (level_text(measure, new.unit, level) for level in (was, now))
        curve = asr_curve(chain(*each.before.values()) for each in self._attacked)
        lines = [
            f"{against}, {subject} went from {old_level} to {new_level}: {change}",
            *[f"about {to_settle} samples would settle it: record the baseline's model on that many"] * bool(to_settle),
            *[SAME_WEIGHTS] * same_weights,
            f"the smallest detectable regression on {len(test.before)} images is {test.amount(detectable)}",
            *self.blind_spots(),
        ]
        return Comparison(
            model=self.entry.model,
            weights=self.entry.weights,
            measure=measure,
            metric=metric,
            before=was,
            after=now,
            clean_before=_clean_accuracy(test.before),
            clean_after=_clean_accuracy(after[metric]),
            asr=curve[-1][1] if curve else 0.0,
            curve=curve if new.measure == RADIUS else [],
            loss=loss,
            max_regression=self._limit(test),
            p_value=p_value,
            detectable=detectable,
            regressed=regressed,
            samples_to_settle=to_settle,
            same_weights=same_weights,
            blind_spots=list(self.blind_spots()),
            newly_broken=self._newly_broken(after),
            lines=lines,
        )

    def is_lowered_by(self, new: Entry) -> bool:
        """Whether any metric would be held to less, however little, with `new` in this entry's place."""
        return any(test.loss(self._outcomes_of(new)[metric]) > 0 for metric, test in self.tests.items())

    def blind_spots(self) -> Iterator[str]:
        """Regressions that would pass unseen, although others could fail."""
        for metric, test in self.tests.items():
            radii = [radius for each in test.before.values() for radius in each]
            if not test.can_fail(self._limit(test)):
                yield f"the baseline's {metric} is too weak to regress from, so it is not gated"
            elif isinstance(test, GeometricRadius) and radii.count(inf) > len(radii) / 2:
                yield f"most of the baseline's {metric} radii are over eps, where a loss is not seen: raise eps"

    def _newly_broken(self, after: Mapping[str, Radii]) -> list[dict[str, Any]]:
        """The queries that each lost more than the limit, worst first."""
        found = []
        for metric, test in self.tests.items():
            for sample, radii in test.before.items():
                for index, (was, now) in enumerate(zip(radii, after[metric][sample], strict=True)):
                    if (loss := test.as_loss(test.score(was) - test.score(now))) > self._limit(test):
                        kind = "accuracy" if metric == UNATTACKED else metric.partition("@")[0]
                        found.append((loss, {"sample": sample, "kind": kind, "index": index}))
        return [query for _, query in sorted(found, key=lambda each: -each[0])]


def _clean_accuracy(radii: Radii) -> float:
    return fmean(radius > 0 for radius in chain(*radii.values()))
