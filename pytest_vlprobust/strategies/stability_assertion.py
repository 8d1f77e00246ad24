"""The assertion that a perturbation leaves the model's answers right."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from numbers import Real
from typing import Any, NoReturn

import pytest
from hypothesis import currently_in_test_context, target
from hypothesis.control import current_build_context
from hypothesis.errors import InvalidArgument, UnsatisfiedAssumption

from pytest_vlprobust.errors import (
    InconclusiveError,
    InputError,
    RobustnessError,
    UnsupportedTaskError,
    no_verdict,
    unknown,
)
from pytest_vlprobust.families import Family
from pytest_vlprobust.gate.failure_text import example_lines, percent, quoted
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.perturbations.base import Perturbation
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.strategies.real_attacks import Attack
from pytest_vlprobust.strategies.reuse_between_examples import scored_model_for
from pytest_vlprobust.strategies.scored_model import ScoredModel
from pytest_vlprobust.validation import check_count, check_fraction, names_of

# Margins can be infinite, and a target cannot.
LARGEST_TARGET = 1e9


def assert_stable(
    model: Any,
    data: Any,
    perturb: Perturbation | Attack,
    *,
    pick: int | str | None = None,
    task: str = "retrieval",
    min_margin: float = 0.0,
    max_flip_rate: float = 0.0,
    min_clean: float | None = None,
    samples: int | None = None,
    k: int = 1,
    direction: str = "both",
    surrogate: Any = None,
    pipeline: Any = None,
    labels: Sequence[str] | None = None,
    skip_unsupported: bool = False,
    **run: Any,
) -> None:
    """Raise `RobustnessError` if `perturb` makes the model wrong where it was right.

    `pick` is a number from `picks()` or a sample's id. Without it, every sample is checked. Queries whose clean margin
    is `min_margin` or less are left out, and a share `max_flip_rate` of the rest may flip. `run` takes `seed`,
    `device`, `precision` and `batch_size`, which default to pytest's options.
    """
    __tracebackhide__ = True
    _check_arguments(perturb, min_margin, max_flip_rate, run)
    arguments = {"task": task, "samples": samples, "k": k, "direction": direction}
    shipped = {"surrogate": surrogate, "pipeline": pipeline, "labels": labels}
    try:
        scored = scored_model_for(model, data, Spec.parse(arguments | shipped), run)
    except UnsupportedTaskError as error:
        if skip_unsupported:
            pytest.skip(str(error))
        raise
    positions = _choose(scored, pick, min_margin, min_clean)
    try:
        result = scored.under(perturb, positions)
    except UnsupportedTaskError as error:
        _discard(scored, str(error).removesuffix("."))
    checked = [query for query in result.gated_queries if query.clean_margin > min_margin]
    if checked:
        by_kind = [[query for query in checked if query.kind == kind] for kind in result.spec.gated_kinds]
        worst = min(filter(None, by_kind), key=lambda queries: _deciding_margin(queries, max_flip_rate))
        margin = _deciding_margin(worst, max_flip_rate)
        _guide(margin)
        if margin <= 0:
            raise _counterexample(result, worst, perturb, pick, max_flip_rate)
    if result.doubts:
        raise InconclusiveError(no_verdict(*result.doubts))
    if not checked:
        _discard(scored, "the perturbation changed no image and no text of a query that is checked")


def _check_arguments(perturb: object, min_margin: float, max_flip_rate: float, run: dict[str, Any]) -> None:
    if not isinstance(perturb, Perturbation | Attack):
        raise InputError(
            f"perturb is a {type(perturb).__name__}, not a perturbation. "
            "Draw one from a strategy with @given, or write one, such as vlp.Jpeg(quality=50)."
        )
    if not isinstance(min_margin, Real) or not min_margin >= 0:
        raise InputError(f"min_margin={min_margin!r} must be a number, 0 or more.")
    check_fraction("max_flip_rate", max_flip_rate)
    if max_flip_rate == 1:
        raise InputError("no result could fail max_flip_rate=1. Set a real limit.")
    for name in run.keys() - names_of(Run):
        raise unknown("argument of assert_stable:", name, [*names_of(Run), *(assert_stable.__kwdefaults__ or ())])


def _choose(scored: ScoredModel, pick: int | str | None, min_margin: float, min_clean: float | None) -> Sequence[int]:
    __tracebackhide__ = True
    eligible = scored.eligible(min_margin, min_clean)
    if not eligible:
        widest = max(query.clean_margin for query in scored.clean.queries)
        reason = f"there is no sample to check: min_margin is {min_margin:g}, and the widest margin is {widest:.3g}"
        raise InconclusiveError(no_verdict(reason))
    if pick is None:
        return sorted(eligible)
    if not isinstance(pick, str):
        check_count("pick", pick, 0)
        return [eligible[pick % len(eligible)]]
    data = scored.prepared.data
    if named := [position for position in eligible if data[position].id == pick]:
        return named
    if all(sample.id != pick for sample in data):
        raise InputError(f"pick={quoted(pick)} is no sample's id. Ids here look like {quoted(data[0].id)}.")
    _discard(
        scored, f"{quoted(pick)} is not checked: it is wrong when clean, within min_margin, or left out by samples"
    )


def _discard(scored: ScoredModel, reason: str) -> NoReturn:
    """An example that checked nothing does not count, and Hypothesis fails a property that has only those."""
    __tracebackhide__ = True
    # Hypothesis would skip an @example in silence. It runs those as final.
    if currently_in_test_context() and not current_build_context().is_final:
        if reason not in scored.reasons_logged:
            # Hypothesis's own message only speaks of filters.
            logging.getLogger(__name__).warning("some examples did not count: %s", reason)
            scored.reasons_logged.add(reason)
        raise UnsatisfiedAssumption(reason)
    raise InconclusiveError(no_verdict(reason))


def _deciding_margin(queries: Sequence[Query], max_flip_rate: float) -> float:
    """The margin of the query whose flip would be one too many."""
    allowed = sum(flips / len(queries) <= max_flip_rate for flips in range(1, len(queries)))
    return sorted(query.margin for query in queries)[allowed]


def _guide(margin: float) -> None:
    if currently_in_test_context():
        # A label can be used once in an example, and a test may assert more than once.
        for call in count(1):
            with suppress(InvalidArgument):
                target(min(max(-margin, -LARGEST_TARGET), LARGEST_TARGET), label=f"minus the margin, assertion {call}")
                return


def _counterexample(
    result: Result, queries: Sequence[Query], perturb: object, pick: int | str | None, max_flip_rate: float
) -> RobustnessError:
    worst, flips = min(queries, key=lambda query: query.margin), sum(query.broken for query in queries)
    headline, example = f"{perturb!r} breaks {quoted(worst.sample)}", f"pick={worst.sample!r}, "
    if pick is None:
        rate = f"{percent(flips / len(queries))} of the queries ({flips} of {len(queries)})"
        headline, example = f"{perturb!r} breaks {rate}, over the limit of {percent(max_flip_rate)}", ""
    lines = [
        headline,
        *example_lines(worst, result.spec.unit),
        f"    margin:  {worst.clean_margin:.3g} when clean, now {worst.margin:.3g}",
        "To check this case in every run, add:",
        f"  @example({example}perturb={perturb!r})",
    ]
    error = RobustnessError("\n".join(lines))
    error.result = replace(
        result,
        attack=repr(perturb),
        family=Family.CORRUPTION,
        spec=replace(result.spec, attack=repr(perturb), samples=1),
        settings=result.settings | {"attack": repr(perturb), "samples": 1},
        queries=[query for query in result.queries if query.sample == worst.sample],
    )
    return error
