"""The verdict: a result against its limits."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING

from pytest_vlprobust.errors import InconclusiveError, InputError, RobustnessError
from pytest_vlprobust.gate.explain import explain, percent
from pytest_vlprobust.spec import Limits, Spec, format_distance

if TYPE_CHECKING:
    from pytest_vlprobust.gate.results import Result

DEFAULT_MAX_ASR = 0.5
DEFAULT_MAX_ASR_OF_CORRUPTIONS = 0.1
LEAST_CLEAN = 0.2
LEAST_CLEAN_ABOVE_COMMONEST = 0.1


def check_can_fail(spec: Spec, family: str, limits: Limits, *, has_baseline: bool = False) -> None:
    """Refuse limits that do not fit the attack, or that no result could fail. Needs no result, so call it early."""
    if family != "corruption" and not spec.eps and (not spec.words or spec.task == "classification"):
        raise InputError("with eps=0 and no words to change, nothing is attacked and no result could fail.")
    if family != "radius":
        if limits.min_radius is not None:
            raise InputError('min_radius is a limit for attack="radius". Other attacks take max_asr.')
    elif limits.max_asr is not None or limits.confidence is not None:
        raise InputError('attack="radius" takes min_radius or a baseline, in place of max_asr and confidence.')
    elif limits.least_radius is None and not has_baseline:
        raise InputError(
            'attack="radius" has no default limit, so no result could fail. '
            "Give min_radius, or record a baseline with --vlp-save=FILE and gate on it with --vlp-compare=FILE."
        )
    elif (limits.least_radius or 0) > spec.eps:
        raise InputError(f"the radius is sought only up to eps={format_distance(spec.eps)}: raise it above min_radius.")


def asr_limit(family: str, limits: Limits, *, has_baseline: bool = False) -> float | None:
    """The limit on the success rate that applies, if any."""
    if limits.max_asr is not None or has_baseline or family == "radius":
        return limits.max_asr
    return DEFAULT_MAX_ASR_OF_CORRUPTIONS if family == "corruption" else DEFAULT_MAX_ASR


def enforce(result: Result, limits: Limits, *, has_baseline: bool = False) -> None:
    """Raise unless the result passes. With a baseline, compared or being recorded, the default limit is left out."""
    __tracebackhide__ = True
    check_can_fail(result.spec, result.family, limits, has_baseline=has_baseline)
    check_judgeable(result, limits)
    limit = asr_limit(result.family, limits, has_baseline=has_baseline)
    if limit is not None:
        _check_asr(result, limit, limits.confidence)
    radius, least = result.radius, limits.least_radius
    if radius is not None and least is not None and radius < least:
        headline = f"median radius {format_distance(radius)} is under the limit of {format_distance(least)}"
        raise RobustnessError(explain(headline, result))
    if result.doubts:
        raise InconclusiveError(no_verdict(*result.doubts))


def no_verdict(*reasons: str) -> str:
    return f"inconclusive: {'; '.join(reasons)}.\nThe test fails, since a broken attack looks like a robust model."


def check_judgeable(result: Result, limits: Limits) -> None:
    __tracebackhide__ = True
    for name, kind in result.gated.items():
        metric = result.metrics[name]
        floor = limits.min_clean
        if floor is None:
            floor = min(1.0, max(LEAST_CLEAN, result.commonest_answer[kind] + LEAST_CLEAN_ABOVE_COMMONEST))
        if metric.clean < floor - 1e-12 or not metric.right_clean:
            how = f"under min_clean={floor:.3g}" if metric.right_clean else "with no query right"
            raise InconclusiveError(
                f"clean {name} is {percent(metric.clean)} ({metric.right_clean} of {metric.queries}), {how}: "
                "the model is too poor to judge.\nCheck that the checkpoint, its preprocessing and the data fit."
            )
        if all(query.clean_margin == inf for query in result.queries if query.kind == kind):
            raise InputError(f"no result could fail {name}: there are too few wrong answers. Add data, or lower k.")


def _check_asr(result: Result, limit: float, confidence: float | None) -> None:
    __tracebackhide__ = True
    metrics = [result.measure(kind, result.spec.k, confidence or 0.95) for kind in result.spec.gated_kinds]
    worst = max(metrics, key=lambda metric: metric.interval[1] if confidence else metric.asr)
    if (worst.interval[1] if confidence else worst.asr) > limit:
        rate = f"attack success rate {percent(worst.asr)} ({worst.broken} of {worst.right_clean})"
        if confidence:
            rate += f" may be {percent(worst.interval[1])} at {percent(confidence)} confidence, which"
        raise RobustnessError(explain(f"{rate} is over the limit of {percent(limit)}", result))
