"""Figure 4: the angle between what the image's perturbation and the text's do to an embedding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from pytest_vlprobust.analysis.attack_comparison import TITLES, Study
from pytest_vlprobust.analysis.plot_helpers import new_figure
from pytest_vlprobust.engine.prepared_model import PreparedModel
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.runtime.model_input_images import as_pixels
from pytest_vlprobust.runtime.runner import batched
from pytest_vlprobust.validation import check_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SPACES = {"multi": "multimodal embedding", "uni": "unimodal embeddings"}
BINS = 36
# A smaller move, as a share of the embedding's length, may be rounding alone and has no direction.
LEAST_MOVE = 1e-5


@dataclass(frozen=True)
class Angles:
    """Both are keyed by the space, "multi" or "uni", and the attack, "vanilla" or "coattack"."""

    radians: dict[tuple[str, str], NDArray[np.float32]]
    """One for each of the result's queries that is a text, in order. NaN where the image or the text moved nothing."""
    results: dict[tuple[str, str], Result]

    def plot(self) -> Figure:
        spaces = list(dict.fromkeys(space for space, _ in self.radians))
        figure = new_figure(4.8 * len(spaces), 3.4)
        axes_of = dict(zip(spaces, figure.subplots(1, len(spaces), squeeze=False)[0], strict=True))
        for (space, attack), radians in self.radians.items():
            degrees = np.degrees(radians[~np.isnan(radians)])
            label = f"{TITLES[attack]}: " + (
                f"mean {degrees.mean():.0f}° of {len(degrees)}" if len(degrees) else "none"
            )
            axes_of[space].hist(degrees, BINS, range=(0, 180), alpha=0.6, label=label)
        for space, axes in axes_of.items():
            axes.set(title=SPACES[space], xlabel="angle between the two moves, in degrees", ylabel="pairs")
            axes.set(xlim=(0, 180), xticks=range(0, 181, 45))
            axes.margins(y=0.3)  # Room for the legend.
            axes.locator_params(axis="y", integer=True)
            axes.legend(loc="upper right")
        return figure


def perturbation_angles(
    model: nn.Module | str, data: Any = "sample", *, target: str | None = None, **arguments: Any
) -> Angles:
    """Attack an embedding by Vanilla and by Co-Attack, and measure the angles in that space.

    `target` is "multi" or "uni". With none, it is each that the model has.
    """
    if target is not None:
        check_choice("target", target, SPACES)
    if arguments.get("source") is not None:
        raise InputError(
            "angles are measured on the model that is attacked, so this is not a transfer. Leave source out."
        )
    study = Study(model, data, arguments)
    study.require_both_modalities()
    if study.spec.pipeline is not None:
        raise InputError("angles are measured on the model's own pixels. Leave out pipeline.")
    spaces = [target] if target else list(SPACES) if study.spec.task.fuses(study.model) else ["uni"]
    results = {
        (space, attack): study.run(attack, target=space) for space in spaces for attack in ("vanilla", "coattack")
    }
    prepared = PreparedModel(study.model, study.data, study.spec, study.run_settings)
    with prepared.active():
        return Angles({key: _angles(prepared, result, key[0]) for key, result in results.items()}, results)


def _angles(prepared: PreparedModel, result: Result, space: str) -> NDArray[np.float32]:
    parts = []
    for queries in batched([query for query in result.queries if query.kind != "TR"], prepared.batch.images):
        images = prepared.pixels([prepared.data.position_of[query.sample] for query in queries])
        by_image, by_text = (_move(*ends) for ends in _embeddings(prepared, images, queries, space))
        parts.append(functional.cosine_similarity(by_image, by_text).clamp(-1, 1).acos())
    return torch.cat(parts).numpy(force=True)


def _move(before: Tensor, after: Tensor) -> Tensor:
    move = after - before
    return move.where(move.norm(dim=1, keepdim=True) > LEAST_MOVE * before.norm(dim=1, keepdim=True), torch.nan)


def _embeddings(prepared: PreparedModel, images: Tensor, queries: Sequence[Query], space: str) -> list[list[Tensor]]:
    """The class token before and after the image's perturbation, and before and after the text's."""
    judge = prepared.judge
    seen = [judge.see(images), judge.see(as_pixels([query.witness.image for query in queries], prepared.device))]
    texts = [[query.clean_texts[0] for query in queries], [query.texts[0] for query in queries]]
    if space == "multi":
        clean, by_image, by_text = (
            judge.over_pairs(judge.pooled, seen[image].tokens, judge.pair([[each] for each in texts[text]]))
            for image, text in ((0, 0), (1, 0), (0, 1))
        )
        return [[clean, by_image], [clean, by_text]]
    # The space that Eq. 7 works in: before the projections under the paper's protocol, or where there are none.
    if judge.fused and (prepared.spec.paper or not judge.aligned):
        of_texts = [judge.text_tokens(each, unimodal=True)[0][:, 0] for each in texts]
        return [[each.tokens[:, 0] for each in seen], of_texts]
    return [[each.embedding for each in seen], [judge.encode_texts(each) for each in texts]]
