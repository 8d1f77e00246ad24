"""Figure 1: queries that one modality breaks, and both together do not."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from pytest_vlprobust.analysis.attack_comparison import ATTACKS, TITLES, Study
from pytest_vlprobust.analysis.plot_helpers import new_figure
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.gate.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

JOINT_ATTACKS = ("vanilla", "coattack")


@dataclass(frozen=True)
class Conflicts:
    results: dict[str, Result]
    """Of "text", "image", "vanilla" and "coattack"."""

    def cancelled(self, attack: str = "vanilla") -> list[Query]:
        """The queries that the text or the image alone breaks, and that stand under `attack`."""
        text, image, joint = (self.results[name].gated_queries for name in ("text", "image", attack))
        return [
            query
            for query, *alone in zip(joint, text, image, strict=True)
            if query.right_adversarial and any(each.broken for each in alone)
        ]

    @property
    def counts(self) -> dict[str, int]:
        """For "vanilla" and "coattack", how many queries are `cancelled`."""
        return {attack: len(self.cancelled(attack)) for attack in JOINT_ATTACKS}

    @property
    def broken(self) -> dict[str, int]:
        """How many queries each attack breaks."""
        return {name: sum(query.broken for query in result.gated_queries) for name, result in self.results.items()}

    def plot(self) -> Figure:
        figure = new_figure(8, 3.2)
        right = sum(query.right_clean for query in self.results["vanilla"].gated_queries)
        charts = {
            f"Broken, of {right} right when clean": self.broken,
            "Broken by one modality,\nnot by both": self.counts,
        }
        for axes, (title, counts) in zip(figure.subplots(1, 2, width_ratios=(2, 1)), charts.items(), strict=True):
            colours = [f"C{list(self.results).index(name)}" for name in counts]
            axes.bar_label(axes.bar([TITLES[name] for name in counts], list(counts.values()), color=colours))
            axes.set(title=title, ylabel="queries", ylim=(0, 1.15 * max(*counts.values(), 1)))
            axes.locator_params(axis="y", integer=True)
        return figure


def count_conflicts(model: nn.Module | str, data: Any = "sample", **arguments: Any) -> Conflicts:
    """Attack the text, the image, and both, to find where the two perturbations work against each other."""
    study = Study(model, data, arguments)
    study.require_both_modalities()
    return Conflicts({attack: study.run(attack) for attack in ATTACKS})
