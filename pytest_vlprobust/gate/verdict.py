"""The one place where a result becomes a verdict, for a marker and for `Result.check` alike."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_vlprobust.errors import InconclusiveError, InputError, no_verdict
from pytest_vlprobust.families import Family
from pytest_vlprobust.gate.baseline_file import Baseline, Entry
from pytest_vlprobust.gate.fixed_limits import check_asr, check_judgeable, check_radius
from pytest_vlprobust.gate.measurement import Measurement
from pytest_vlprobust.gate.regression import Comparison, Reference
from pytest_vlprobust.settings import Limits
from pytest_vlprobust.units import parse_number

if TYPE_CHECKING:
    from pytest_vlprobust.spec import Spec


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What a whole run asks of every gate. Outside pytest it asks nothing."""

    max_asr: float | None = None
    max_regression: float | None = None
    compare: Path | None = None
    save: Path | None = None
    accepts_a_loss: bool = False
    """Whether `save` stands in place of any comparison. Only a person may ask for that, and not a settings file."""

    def baseline(self, own: object, folder: Path) -> Path | None:
        """What a gate is compared with, given the baseline that it names, whose path starts from `folder`."""
        if own is not None and not (own and isinstance(own, str | PathLike)):
            raise InputError(f"baseline={own!r} must be the path of a file that --vlp-save wrote.")
        if self.compare or self.accepts_a_loss:
            return self.compare
        if own is not None:
            return folder / Path(own).expanduser()
        return self.save if self.save and self.save.exists() else None

    def rules(self, given: Limits, family: Family, baseline: Path | None) -> Rules:
        """A gate's own limits beat the run's."""
        recording, shared = self.save is not None, {}
        if given.max_asr is None and not family.measures_radius:
            shared["max_asr"] = self.max_asr
        if given.max_regression is None and (baseline or recording):
            shared["max_regression"] = self.max_regression
        return Rules(replace(given, **shared), family, baseline, recording)


@dataclass(frozen=True)
class Rules:
    """All that one result is held to."""

    limits: Limits
    family: Family
    baseline: Path | None
    recording: bool

    @property
    def max_asr(self) -> float | None:
        """A baseline, compared or being recorded, takes the place of the default limit."""
        if self.limits.max_asr is not None or self.baseline or self.recording:
            return self.limits.max_asr
        return self.family.default_max_asr

    def check_can_fail(self, spec: Spec) -> None:
        """Refuse limits that would not apply, or that no result could fail. It needs no result, so call it early."""
        limits, has_baseline = self.limits, self.baseline or self.recording
        if limits.max_regression is not None and not has_baseline:
            raise InputError("max_regression limits the loss against a baseline. Give baseline=FILE too.")
        if not self.family.measures_radius:
            if limits.min_radius is not None:
                raise InputError('min_radius is a limit for attack="radius". Other attacks take max_asr.')
        elif limits.max_asr is not None:
            raise InputError('attack="radius" takes min_radius or a baseline, in place of max_asr.')
        elif limits.least_radius is None and not has_baseline:
            raise InputError(
                'attack="radius" has no default limit, so no result could fail. '
                "Give min_radius, or record a baseline with --vlp-save=FILE and gate on it with --vlp-compare=FILE."
            )
        elif spec.unit.parse("min_radius", limits.min_radius or 0) > spec.eps:
            ceiling = spec.unit.write(spec.eps)
            raise InputError(f"the radius is sought only up to eps={ceiling}: raise it above min_radius.")
        if limits.confidence is not None and self.max_asr is None and (self.family.measures_radius or self.baseline):
            raise InputError("confidence applies to max_asr alone, and this gate has none.")

    def reference(self, settings: Mapping[str, Any]) -> Reference | None:
        """All that can go wrong in a comparison before there is a result."""
        if self.baseline is None:
            return None
        return Reference.find(Baseline.read(self.baseline), settings, self.limits.max_regression)


def check_has_budget(attack: str, budget: Mapping[str, Any], family: Family) -> None:
    """`budget` has the `eps` and `words` that the attack can use."""
    if family.has_budget and not parse_number("eps", budget["eps"] or 0) and not budget["words"]:
        given = {"eps=0": budget["eps"] is not None, "no words to change": True}
        raise InputError(
            f"with {' and '.join(name for name, applies in given.items() if applies)}, "
            f"{attack} attacks nothing, and no result could fail."
        )


class Verdict:
    """`reach` raises unless the result passes. The attributes then say what reports and baselines need, either way."""

    def __init__(self, result: Measurement, rules: Rules, model: str) -> None:
        self.result, self.rules, self.model = result, rules, model
        self.reference: Reference | None = None
        self.comparison: Comparison | None = None
        self.entry: Entry | None = None
        """The result, if it is fit to be recorded."""
        self.is_conclusive = False
        """Whether the model was good enough to judge, with no doubt on the attack or on a loss. It may still fail."""

    def reach(self) -> None:
        __tracebackhide__ = True
        result, rules, limits = self.result, self.rules, self.rules.limits
        check_has_budget(result.attack, result.settings, result.family)
        rules.check_can_fail(result.spec)
        entry, self.reference = Entry.of(result, self.model), rules.reference(result.settings)
        self.comparison = self.reference.compare(entry) if self.reference else None
        check_judgeable(result, limits.min_clean)
        self.is_conclusive = not result.doubts and not (self.comparison and self.comparison.samples_to_settle)
        if rules.recording and not self.comparison and not result.doubts:
            self.entry = entry
        if rules.max_asr is not None:
            check_asr(result, rules.max_asr, limits.confidence)
        if limits.least_radius is not None:
            check_radius(result, limits.least_radius)
        # A doubt means that the truth may be worse, so it does not stand in the way of a failure.
        if result.doubts and not (self.comparison and self.comparison.regressed):
            raise InconclusiveError(no_verdict(*result.doubts))
        if self.comparison:
            self.comparison.enforce(result)
            self.entry = entry if rules.recording else None
