"""Figure 6: Co-Attack's success against the weight of its second term."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from pytest_vlprobust.analysis.attack_comparison import Study
from pytest_vlprobust.analysis.plot_helpers import new_figure
from pytest_vlprobust.attacks.published.coattack import CoAttack
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.validation import check_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MEASURES = {"drop": "clean less attacked, in points", "asr": "attack success rate, in percent"}


@dataclass(frozen=True)
class AlphaSweep:
    results: dict[float, Result]
    """By alpha, from the least."""

    def curves(self, measure: str = "drop") -> dict[str, list[float]]:
        """For each metric, a fraction for each alpha: "drop", which is the paper's measure, or "asr"."""
        check_choice("measure", measure, MEASURES)
        metrics = [result.metrics for result in self.results.values()]
        return {name: [getattr(each[name], measure) for each in metrics] for name in metrics[0]}

    def plot(self, measure: str = "drop") -> Figure:
        figure, alphas = new_figure(5.6, 3.4), list(self.results)
        axes = figure.subplots()
        for name, curve in self.curves(measure).items():
            axes.plot(alphas, [100 * value for value in curve], "s--" if name.startswith("IR") else "o-", label=name)
        axes.set(title="Co-Attack", xlabel="alpha", ylabel=MEASURES[measure], xticks=alphas)
        figure.legend(loc="outside right center")
        return figure


def sweep_alpha(
    model: nn.Module | str, data: Any = "sample", *, alphas: Iterable[float] = range(6), **arguments: Any
) -> AlphaSweep:
    """Run Co-Attack once for each alpha."""
    if not isinstance(alphas, Iterable) or not (checked := {CoAttack(alpha=alpha).alpha for alpha in alphas}):
        raise InputError("alphas must be a list of one or more numbers, such as [0, 1, 3].")
    study = Study(model, data, arguments, "alpha")
    if not study.spec.eps:
        raise InputError("alpha steers the attack on the image, so with eps=0 it changes nothing. Give an eps.")
    return AlphaSweep({alpha: study.run("coattack", alpha=alpha) for alpha in sorted(checked)})
