"""Figure 5: where a grounding model looks under each attack."""

from dataclasses import dataclass
from textwrap import fill
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from pytest_vlprobust.analysis.attack_comparison import ATTACKS, TITLES, Study
from pytest_vlprobust.analysis.plot_helpers import new_figure
from pytest_vlprobust.data.images import open_image
from pytest_vlprobust.data.samples import Box, Sample
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.result import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_ROWS_DRAWN = 50


@dataclass(frozen=True)
class Panel:
    sample: str
    text: str
    image: NDArray[Any]
    """3 x H x W, as it was scored: uint8, or float32 in [0, 1]."""
    heat: NDArray[Any]
    """Grad-CAM, on the model's patch grid."""
    box: Box
    """The true box, in shares of the image's width and height."""
    right: bool

    def draw(self, axes: Axes) -> None:
        # Grounding stretches the map over the whole image, so both fill the unit square.
        axes.imshow(self.image.transpose(1, 2, 0), extent=(0, 1, 1, 0))
        share = self.heat / max(self.heat.max(), np.finfo(np.float32).tiny)
        # What matplotlib calls bicubic is a blur. Catmull-Rom is near to the resizing that boxes are scored on.
        smooth: dict[str, Any] = {"interpolation": "catrom", "interpolation_stage": "data"}
        axes.imshow(share, "inferno", extent=(0, 1, 1, 0), alpha=0.5, vmin=0, vmax=1, **smooth)
        x, y, width, height = self.box
        axes.plot([x, x + width, x + width, x, x], [y, y, y + height, y + height, y], color="white")
        caption = f"{fill(self.text, 28, max_lines=3)}\n{'right' if self.right else 'wrong'}"
        axes.set_xlabel(caption, fontsize=9, color="black" if self.right else "firebrick", parse_math=False)
        axes.set(xticks=[], yticks=[], xlim=(0, 1), ylim=(1, 0))


@dataclass(frozen=True)
class Panels:
    rows: list[dict[str, Panel]]
    """For each phrase, the panels "clean", "text", "image", "vanilla" and "coattack"."""

    def plot(self) -> Figure:
        if len(self.rows) > MOST_ROWS_DRAWN:
            raise InputError(
                f"{len(self.rows)} rows are too many for one figure. Plot Panels(rows[:{MOST_ROWS_DRAWN}])."
            )
        figure = new_figure(2.2 * len(TITLES), 2.6 * len(self.rows) + 0.3)
        grid = figure.subplots(len(self.rows), len(TITLES), squeeze=False)
        for row, row_axes in zip(self.rows, grid, strict=True):
            for panel, axes in zip(row.values(), row_axes, strict=True):
                panel.draw(axes)
        for name, axes in zip(self.rows[0], grid[0], strict=True):
            axes.set_title(TITLES[name])
        return figure


def grad_cam_panels(
    model: nn.Module | str, data: Any = "sample", *, samples: int | None = 2, **arguments: Any
) -> Panels:
    """Grad-CAM for each phrase of a few images. As in the paper's figure, the target is the full fused embedding."""
    if arguments.get("task", "grounding") != "grounding":
        raise InputError("Grad-CAM panels are for grounding. Leave task out.")
    study = Study(model, data, {"target": "multi", **arguments, "task": "grounding", "samples": samples})
    study.require_both_modalities()
    results = {attack: study.run(attack) for attack in ATTACKS}
    by_id = {sample.id: sample for sample in study.data}
    return Panels([_row(results, at, by_id[query.sample]) for at, query in enumerate(results["text"].queries)])


def _row(results: dict[str, Result], at: int, sample: Sample) -> dict[str, Panel]:
    width, height = open_image(sample.image).size
    x, y, wide, high = sample.phrases[results["text"].queries[at].index].box
    box, row = (x / width, y / height, wide / width, high / height), {}
    for attack, result in results.items():
        query = result.queries[at]
        seen = result.evidence(query)
        assert seen.clean_heat is not None and seen.heat is not None
        row["clean"] = Panel(sample.id, query.clean_texts[0], seen.clean_image, seen.clean_heat, box, query.right_clean)
        row[attack] = Panel(sample.id, query.texts[0], query.witness.image, seen.heat, box, query.right_adversarial)
    return row
