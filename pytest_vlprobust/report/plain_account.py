"""A record in plain sentences, for a reader who knows neither the project nor its terms."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_vlprobust.gate.baseline_file import RADIUS, UNATTACKED
from pytest_vlprobust.gate.failure_text import HOW_TO_HARDEN, percent, quoted
from pytest_vlprobust.gate.regression import level_text, loss_text
from pytest_vlprobust.report import figures, summary
from pytest_vlprobust.report.records import Record, comparison_of, family_of
from pytest_vlprobust.units import LINF, Unit

_QUERIES = {
    "TR": "finding an image's caption",
    "IR": "finding a caption's image",
    "II": "finding an image's matches",
}
_BUDGETS = {
    LINF: "change each colour value of each pixel by up to {eps:g} of its 255 levels",
    "l2": "change each image by up to {eps:g} in L2 length, with pixels from 0 to 1",
    "patch": "paint over one square of {percent:g}% of each image",
}


class Account(NamedTuple):
    conclusion: str
    story: str
    """The data, what the attacker was allowed, what happened and the limit. Empty if nothing was measured."""
    next_step: str


def account(record: Record) -> Account:
    story = [*_setting(record), *_outcome(record), *_limits(record)] if record["metrics"] else []
    return Account(_conclusion(record), " ".join(story), _next_step(record))


def _has_limit(record: Record) -> bool:
    return record["max_asr"] is not None or record["min_radius"] is not None or comparison_of(record) is not None


def _conclusion(record: Record) -> str:
    verdict, baseline = record["verdict"], comparison_of(record)
    model = f"The model {quoted(record['model'])}" if record["model"] else "The model"
    other = baseline and f"the baseline {quoted(baseline['model'] or baseline['weights'])}"
    against = f" against {other}" if baseline else ""
    if verdict == "skipped":
        return f"{model} has no verdict, since this test was skipped."
    if verdict == "no verdict":
        return f"{model} could not be judged{against}, so the test fails."
    if baseline and baseline["regressed"]:
        return f"{model} is less {'accurate' if baseline['metric'] == UNATTACKED else 'robust'} than {other}."
    if verdict == "recorded":
        return f"{model} was measured for a baseline, and not judged."
    if verdict == "passed":
        return f"{model} passed this gate{against}." if _has_limit(record) else f"{model} was measured, with no limit."
    return f"{model} failed this test{against}{', as was expected' * (verdict == 'xfailed')}."


def _setting(record: Record) -> Iterator[str]:
    settings, images = record["settings"], record["settings"]["samples"]
    labels = f" labelled {' or '.join(map(quoted, settings['labels']))}" if settings.get("labels") else ""
    data = f"{images} image{'s' * (images != 1)}{labels} from {quoted(record['provenance']['data_name'])}"
    yield f"It was tested at {record['task']}, on {data}."
    if not family_of(record).has_budget:
        severity = settings["options"].get("severity")
        yield f"The inputs were altered by {quoted(record['attack'])}{f' at severity {severity}' if severity else ''}."
    else:
        allowed = " and ".join(_allowances(settings)) or "change nothing"
        yield f"An attacker, using the method {quoted(record['attack'])}, was allowed to {allowed}."
    if settings["source"]:
        yield f"The attacker could study only another model, {quoted(settings['source'])}."
    if settings.get("pipeline"):
        yield f"Each image then went through {quoted(settings['pipeline'])}."
    if settings.get("say"):
        yield f"A query counts as broken when the model's output contains {quoted(settings['say'])}."


def _allowances(settings: dict[str, Any]) -> Iterator[str]:
    unit, words = Unit.of(settings), settings["words"]
    if eps := unit.parse("eps", settings["eps"] or 0):
        wording = _BUDGETS.get(unit.norm, "change each image by up to {eps:g} ({norm})")
        yield wording.format(eps=eps * unit.scale, percent=100 * eps, norm=unit.norm)
    if words:
        yield f"replace {words} word{'s' * (words > 1)} of each text"


def _outcome(record: Record) -> Iterator[str]:
    if record["asr"] is None:
        yield "It was wrong even before the attack, so there was nothing to break."
    elif not family_of(record).measures_radius:
        name = max(record["gated"], key=lambda name: record["metrics"][name]["asr"])
        metric = record["metrics"][name]
        counts = f"{metric['broken']} of {metric['right_clean']}"
        yield f"That broke {percent(metric['asr'])} of the queries that the model had right ({counts}){_at(name)}."
    elif figures.shows_median(record):
        radius = f"{figures.median_text(record)}{_at(record['radius_metric'])}"
        yield f"The smallest change that makes the model wrong, its radius, has a median of {radius}."
    if baseline := comparison_of(record):
        yield from _change(baseline, Unit.of(record["settings"]))
    if record["doubts"]:
        yield "The attack may have been too weak, so the truth may be worse."


def _change(baseline: dict[str, Any], unit: Unit) -> Iterator[str]:
    measure, metric, loss = baseline["measure"], baseline["metric"], baseline["loss"]
    subject = "The share of queries that stay right"
    if measure == RADIUS:
        subject = "On average, the smallest change that makes the model wrong, its radius,"
    elif metric == UNATTACKED:
        subject = "Accuracy on the images that were not attacked"
    was, now = (level_text(measure, unit, baseline[name]) for name in ("before", "after"))
    change = f"a {'loss' if loss > 0 else 'gain'} of {loss_text(measure, abs(loss))}" if loss else "no change"
    yield f"{subject} went from {was} in the baseline to {now}{_at(metric)}: {change}."
    if metric != UNATTACKED:
        was, now = percent(baseline["clean_before"]), percent(baseline["clean_after"])
        yield f"With no attack, accuracy {f'stayed at {now}' if was == now else f'went from {was} to {now}'}."
    if baseline["same_weights"]:
        yield "These are the baseline's own weights, so no new checkpoint was judged."


def _at(metric: str) -> str:
    """Which of a task's kinds of query a figure is of."""
    meaning = _QUERIES.get(metric.partition("@")[0])
    return f", in {meaning} ({metric})" if meaning else ""


def _limits(record: Record) -> Iterator[str]:
    if record["max_asr"] is not None:
        sure = f", with {percent(record['confidence'])} confidence" if record["confidence"] else ""
        yield f"The limit is {percent(record['max_asr'])} broken{sure}."
    if record["min_radius"] is not None:
        yield f"The median must be at least {Unit.of(record['settings']).write(record['min_radius'])}."
    if baseline := comparison_of(record):
        limit = f"The limit is a loss of {loss_text(baseline['measure'], baseline['max_regression'])}"
        if baseline["regressed"]:
            limit += ", and this one is too consistent to be chance"
        elif baseline["samples_to_settle"]:
            limit += ", but on so few images this one may be chance"
        yield f"{limit}."
        yield from (f"Note that {blind_spot}." for blind_spot in baseline["blind_spots"])


def _next_step(record: Record) -> str:
    verdict, baseline, family = record["verdict"], comparison_of(record) or {}, family_of(record)
    if verdict == "skipped":
        return "Run this test before you rely on it."
    if baseline.get("samples_to_settle") and verdict == "no verdict" and not record["doubts"]:
        return f"Record the baseline's model on about {baseline['samples_to_settle']} images, and compare again."
    if verdict == "no verdict":
        return "Mend the cause that the test gives, and run it again."
    if baseline.get("regressed"):
        return (
            f"Keep the baseline's model. {HOW_TO_HARDEN} "
            "To accept the loss instead, record this model as the baseline: run pytest with --vlp-save=FILE alone."
        )
    if verdict == "recorded":
        return "Judge later models against it with --vlp-compare=FILE."
    if verdict == "passed" and not _has_limit(record):
        return "To gate on this result, give it a limit or a baseline."
    if verdict == "passed":
        return summary.WEAK_PASS if family.is_fixed_recipe else "Nothing. A pass covers only this data and this attack."
    if not _has_limit(record):
        return "Read the test's own message, which says what it expected."
    if not family.has_budget:
        return "Train with this corruption, or choose a severity and a limit that fit your users' inputs."
    return f"{HOW_TO_HARDEN} To accept it as it is and only catch regressions, follow docs/release-gates.md."
