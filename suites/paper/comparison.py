"""Our figures beside the published ones."""

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING, Any

from .published import DATA_SETS, ROWS, Row

if TYPE_CHECKING:
    from pytest_vlprobust import Result

TOLERANCE = 3.0
WHY_THAT_TOLERANCE = (
    f"The default tolerance is {TOLERANCE:g} points. A rerun of the released code came within 0.8 of Table 7's CLIP "
    "row, and our word swaps differ from its own in their stop words and in words of many pieces."
)
COCO_RERANK_DEPTH = 256
LEAST_QUERIES = 1000

Comparison = dict[str, Any]
"""Built-in types only, so that xdist can carry it."""


def compare(row: Row, result: Result, spec: str, model: object, tolerance: float) -> Comparison:
    ours = {name: 100 * result.metrics[name].drop for name in row.drops}
    misses = [name for name, published in row.drops.items() if not abs(ours[name] - published) <= tolerance]
    clean = {name: 100 * result.metrics[name].clean for name in row.drops}
    unlike = list(_unlike_the_paper(row, result, model))
    # In another experiment, agreement would be luck.
    verdict = "reported only" if not row.judged else "outside" if misses else "not comparable" if unlike else "within"
    figures = {"ours": ours, "clean": clean, "misses": misses}
    return {"row": row.id, "model": spec, "verdict": verdict, "unlike": unlike, **figures}


def _unlike_the_paper(row: Row, result: Result, model: object) -> Iterator[str]:
    """What makes this run another experiment than the published one."""
    images, expected = result.provenance["gallery_images"], DATA_SETS[row.data].images
    if expected and images != expected:
        yield f"{row.data} has {images} images here, and {expected} in the paper."
    if not expected and len(result.queries) < LEAST_QUERIES:
        yield f"{row.data} has under {LEAST_QUERIES} queries here, and its test sets have thousands."
    if result.spec.samples:
        yield f"--vlp-samples attacked at most {result.spec.samples} images, and the paper attacked all."
    depth = getattr(model, "rerank_depth", None)
    if row.model == "albef-coco" and depth != COCO_RERANK_DEPTH:
        yield f"{row.model} re-ranks {depth} here, and {COCO_RERANK_DEPTH} in the paper: set k_test in its config.json."


def failure(row: Row, compared: Comparison, tolerance: float) -> str:
    if not compared["misses"]:
        return "\n".join(["the figures agree, but this is not the paper's experiment", *compared["unlike"]])
    lines = [
        f"{len(compared['misses'])} of {len(row.drops)} figures are over {tolerance:g} points from Table {row.table}"
    ]
    for name in compared["misses"]:
        ours, published = compared["ours"][name], row.drops[name]
        lines.append(
            f"  {name}: our drop is {ours:.2f}, the paper's {published:.2f} ({ours - published:+.2f}); "
            f"clean is {compared['clean'][name]:.2f}"
        )
    return "\n".join(filter(None, [*lines, *compared["unlike"], row.caveat, WHY_THAT_TOLERANCE]))


def closing_lines(comparisons: list[Comparison], tolerance: float) -> Iterator[str]:
    by_row = {each["row"]: each for each in comparisons}
    rows = [row for row in ROWS if row.id in by_row]
    yield f"Clean less attacked, in points: ours (the paper's). * is over {tolerance:g} points away."
    for _, alike in groupby(rows, key=lambda row: row[:4]):
        first, *_ = block = list(alike)
        yield f"\nTable {first.table}: {first.model} on {first.data} {first.split}".rstrip()
        yield f"ours is {by_row[first.id]['model']}"
        yield _line("", [f"{name:>6}" for name in first.drops])
        yield _line("clean", [f"{value:6.2f}" for value in by_row[first.id]["clean"].values()])
        for row in block:
            compared = by_row[row.id]
            marked = compared["misses"] if row.judged else ()
            cells = [
                f"{compared['ours'][name]:6.2f} ({each:5.2f}){'*' * (name in marked)}"
                for name, each in row.drops.items()
            ]
            yield _line(row.attack, [*cells, compared["verdict"]])
    yield f"\n{len(rows)} of the paper's {len(ROWS)} rows were measured."
    yield from dict.fromkeys(f"note: {note}" for row in rows for note in by_row[row.id]["unlike"])


def _line(label: str, cells: list[str]) -> str:
    return (f"{label:17}" + "".join(f"{cell:16}" for cell in cells)).rstrip()
