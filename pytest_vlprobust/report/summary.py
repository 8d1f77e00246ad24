"""A record in words, the same in the terminal, on the page and in Markdown."""

from collections import Counter

from pytest_vlprobust.gate.failure_text import quoted
from pytest_vlprobust.report.records import Findings, Record

VERDICTS = ("failed", "no verdict", "xfailed", "recorded", "passed", "skipped")
"""Worst first."""
FAILING = VERDICTS[:2]
WEAK_PASS = 'A published attack says little when it fails. For a release gate use attack="auto": it is stronger.'
_ENDINGS = {
    None: "This run has not finished.",
    1: "The pytest run failed for a reason that is not listed here: see its output.",
    2: "The run was interrupted, so tests may be missing.",
}


def budget(record: Record) -> str:
    """What the attack was allowed, such as "2/255, 1 word"."""
    settings = record["settings"]
    if not settings:
        return record["eps"] or ""
    words, severity = settings.get("words"), settings.get("options", {}).get("severity")
    parts = [
        settings.get("eps") and record["eps"],
        settings.get("norm"),
        words and f"{words} word{'s' * (words > 1)}",
        severity and f"severity {severity}",
        settings.get("pipeline") and f"through {settings['pipeline']}",
        settings.get("labels") and f"on {' and '.join(settings['labels'])}",
        settings.get("say") and f"to say {quoted(settings['say'])}",
    ]
    return ", ".join(filter(None, parts))


def attack_label(record: Record) -> str:
    return ", ".join(filter(None, (record["attack"], budget(record))))


def headline(record: Record) -> str:
    return str(record["message"]).partition("\n")[0]


def change(record: Record) -> str:
    """How the result stands to its baseline, in a sentence or two."""
    if not (baseline := record["baseline"]):
        return ""
    own = ". These are the baseline's own weights" if baseline.get("same_weights") else ""
    return f"{baseline['lines'][0]}{own}"


def change_is_headline(record: Record) -> bool:
    return bool(record["baseline"]) and headline(record).endswith(change(record))


def worst_first(records: list[Record]) -> list[Record]:
    return sorted(records, key=lambda record: VERDICTS.index(record["verdict"]))


def tally(records: list[Record]) -> str:
    counts = Counter(record["verdict"] for record in worst_first(records))
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "no results"


def warning(findings: Findings) -> str:
    """What a list of passes would hide."""
    verdicts = {record["verdict"] for record in findings.records}
    if findings.exit_status in (0, 1, 5) and verdicts <= {"skipped"}:
        return "No robustness gate ran, so nothing was checked."
    if findings.exit_status == 0 or (findings.exit_status == 1 and verdicts.intersection(FAILING)):
        return ""
    return _ENDINGS.get(findings.exit_status, f"pytest stopped with exit status {findings.exit_status}.")


def facts(record: Record) -> dict[str, str]:
    """How a result was made: device, precision, seed, fingerprints and versions."""
    provenance = dict(record["provenance"])
    versions, files = provenance.pop("versions", {}), provenance.pop("files", {})
    return {name: str(value) for name, value in (provenance | files | versions).items()}
