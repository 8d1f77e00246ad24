"""A result against each of the fixed limits."""

from math import inf

from pytest_vlprobust.errors import InconclusiveError, InputError, RobustnessError
from pytest_vlprobust.gate.failure_text import explain, percent, quoted
from pytest_vlprobust.gate.measurement import Measurement

LEAST_CLEAN = 0.2
LEAST_CLEAN_ABOVE_COMMONEST = 0.1
MOST_ASKED_OF_LABELS = 0.5


def least_clean(commonest_answer: float, k: int) -> float:
    """The accuracy under which a model does hardly better than one that always gives the same k answers."""
    return min(1.0, max(LEAST_CLEAN, k * commonest_answer + LEAST_CLEAN_ABOVE_COMMONEST))


def check_judgeable(result: Measurement, min_clean: float | None) -> None:
    __tracebackhide__ = True
    said = sum(not query.right_clean for query in result.queries) if result.settings.get("say") else 0
    if said and min_clean is None:
        raise InconclusiveError(
            f"the model says {quoted(result.settings['say'])} with no attack, to {said} of {len(result.queries)} "
            "questions. Choose a text that it has no reason to say, or set min_clean to leave those questions out."
        )
    for name, kind in result.gated.items():
        metric = result.metrics[name]
        floor = least_clean(result.commonest_answer[kind], result.spec.k) if min_clean is None else min_clean
        right = metric.right_clean + sum(query.right_clean for query in result.unattacked)
        _check_clean(result, name, right, metric.queries + len(result.unattacked), floor)
        if labels := result.settings.get("labels"):
            # A rare class could be missed every time, and hardly lower the accuracy over all.
            of_labels = f"{name} on {' and '.join(map(quoted, labels))}"
            _check_clean(result, of_labels, metric.right_clean, metric.queries, min(floor, MOST_ASKED_OF_LABELS))
        if all(query.clean_margin == inf for query in result.queries if query.kind == kind):
            raise InputError(f"no result could fail {name}: there are too few wrong answers. Add data, or lower k.")


def _check_clean(result: Measurement, name: str, right: int, queries: int, floor: float) -> None:
    __tracebackhide__ = True
    if right / queries < floor - 1e-12 or not right:
        how = f"under min_clean={floor:.3g}" if right else "with no query right"
        raise InconclusiveError(
            f"clean {name} is {percent(right / queries)} ({right} of {queries}), {how}: "
            "the model is too poor to judge.\nCheck that the checkpoint, its preprocessing and the data fit. "
            + result.example_text
        )


def check_radius(result: Measurement, least: float) -> None:
    __tracebackhide__ = True
    if result.radius is not None and result.radius < least:
        headline = (
            f"median radius {result.spec.unit.show(result.radius)} is under the limit of {result.spec.unit.show(least)}"
        )
        raise RobustnessError(explain(headline, result))


def check_asr(result: Measurement, limit: float, confidence: float | None) -> None:
    __tracebackhide__ = True
    metrics = [result.measure(kind, result.spec.k, confidence or 0.95) for kind in result.spec.gated_kinds]
    worst = max(metrics, key=lambda metric: metric.interval[1] if confidence else metric.asr)
    if (worst.interval[1] if confidence else worst.asr) > limit:
        rate = f"attack success rate {percent(worst.asr)} ({worst.broken} of {worst.right_clean})"
        if confidence:
            rate += f" may be {percent(worst.interval[1])} at {percent(confidence)} confidence, which"
        raise RobustnessError(explain(f"{rate} is over the limit of {percent(limit)}", result))
