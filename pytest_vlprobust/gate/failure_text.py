"""The text of a failed gate."""

from collections.abc import Mapping
from math import isnan
from typing import Any

from pytest_vlprobust.gate.measurement import Measurement, Query
from pytest_vlprobust.units import Unit

EXAMPLES_SHOWN = 3
LONGEST_TEXT = 200

HOW_TO_HARDEN = "To make the model more robust, follow docs/hardening.md in pytest-vlprobust."
RADIUS_MEANING = "A query's radius is the smallest change to its image that makes the model wrong. Larger is better."
ADVICE = f"""What to do next:
  - An undefended model is expected to fail this. To accept today's model and catch regressions, use attack="radius",
    record it with --vlp-save=FILE, and gate later models with --vlp-compare=FILE.
  - {HOW_TO_HARDEN}
  - To hold the model to a fixed bar, choose eps and the limit from what you measure.
  - To see the cases, add --vlp-html=FILE."""
ADVICE_ON_CORRUPTIONS = """What to do next:
  - Choose the severity and max_asr from what your users' inputs look like, or train with this corruption.
  - To see the cases, add --vlp-html=FILE."""


def percent(share: float) -> str:
    return "n/a" if isnan(share) else f"{share:.0%}"


def quoted(text: str) -> str:
    """Users' text on one line, with no control character left to steer a terminal."""
    return repr(text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "...")


def explain(headline: str, result: Measurement) -> str:
    lines = [headline, "", f"{result.spec.task.name}, {describe_attack(result)}"]
    for name in result.gated:
        metric = result.metrics[name]
        low, high = map(percent, metric.interval)
        rates = (
            f", adversarial {percent(metric.adversarial)}, drop {100 * metric.drop:.0f} points, "
            f"ASR {percent(metric.asr)} (95% interval {low} to {high})"
        )
        lines.append(f"  {name}: clean {percent(metric.clean)}" + rates * (not result.family.measures_radius))
    lines += [f"  {RADIUS_MEANING}"] * result.family.measures_radius
    if result.family.stops_early and not result.family.measures_radius and result.stages:
        lines.append(f"  broken in stage: {_counts(result.stages)}; by a change of: {_counts(result.broken_by)}")
    worse = "radius may be smaller" if result.family.measures_radius else "rate may be higher"
    lines += [f"  the true {worse}: {doubt}" for doubt in result.doubts]
    if worst := result.worst(EXAMPLES_SHOWN):
        lines += ["", "Worst cases:", *(line for query in worst for line in example_lines(query, result.spec.unit))]
        if any(query.texts != query.clean_texts for query in worst) and (caveat := swaps_caveat(result.settings)):
            lines.append(f"  {caveat}")
    return "\n".join([*lines, "", ADVICE if result.family.has_budget else ADVICE_ON_CORRUPTIONS])


def swaps_caveat(settings: Mapping[str, Any]) -> str:
    """What to say beside swapped words that nothing has checked, as in the published attacks."""
    if settings["options"].get("keep_meaning", True):
        return ""
    return (
        'This attack\'s word swaps often change the meaning, as from "giant panda" to "giant santa". '
        "The model may then be right to answer differently."
    )


def describe_attack(result: Measurement) -> str:
    options = result.settings["options"]
    parts = [f"{name}={options[name]}" for name in ("severity", "target", "pooling", "queries") if options.get(name)]
    if result.settings["eps"]:
        unit, eps = result.spec.unit, result.spec.eps
        parts.append(f"eps={unit.show(eps)}" + f" ({eps:.4f})" * unit.in_levels)
    if result.settings["words"]:
        parts.append(f"words={result.spec.words}")
    if labels := result.settings.get("labels"):
        parts.append(f"labels={', '.join(map(quoted, labels))}")
    if say := result.settings.get("say"):
        parts.append(f"say={quoted(say)}")
    if pipeline := result.settings.get("pipeline"):
        parts.append(f"pipeline={quoted(pipeline)}")
    if surrogate := result.provenance.get("surrogate"):
        parts.append(f"gradients from {quoted(surrogate)}")
    return f"{result.attack} with {', '.join(parts)}" if parts else result.attack


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def example_lines(query: Query, unit: Unit) -> list[str]:
    image = f"image changed by {unit.show(query.distance)}" if query.distance else "image unchanged"
    lines = [f"  {quoted(query.sample)} ({query.kind}), {image}"]
    pairs = list(zip(query.clean_texts, query.texts, strict=True))
    for before, after in ([pair for pair in pairs if pair[0] != pair[1]] or pairs)[:2]:
        lines.append(f"    {'asked:' if query.clean_answer else 'text: '}   {quoted(before)}")
        if after != before:
            lines.append(f"    became:  {quoted(after)}")
    if query.clean_answer:
        return lines + answer_lines(query)
    wanted = f" in place of {quoted(query.expected)}" if query.kind == "accuracy" else ""
    return [*lines, f"    {'chose:  ' if wanted else 'retrieved instead:'} {quoted(query.answer)}{wanted}"]


def answer_lines(query: Query) -> list[str]:
    """For a model that generates its answers."""
    return [
        f"    right answer:      {quoted(query.expected)}",
        f"    said when clean:   {quoted(query.clean_answer)}",
        f"    said under attack: {quoted(query.answer) if query.answer else 'nothing'}",
    ]
