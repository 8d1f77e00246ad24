"""Several attacks on one model and data set, under the same settings."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from pytest_vlprobust.data import load_data
from pytest_vlprobust.engine import evaluate
from pytest_vlprobust.engine.attack_checks import UNSWAPPABLE
from pytest_vlprobust.errors import InconclusiveError, InputError
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.models import model_from
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.validation import take

# Vanilla attacks each modality as if the other were clean, so these are its two halves and take the same options.
ATTACKS: dict[str, dict[str, Any]] = {
    "text": {"attack": "vanilla", "eps": 0},
    "image": {"attack": "vanilla", "words": 0},
    "vanilla": {"attack": "vanilla"},
    "coattack": {"attack": "coattack"},
}
TITLES = {"clean": "clean", "text": "text alone", "image": "image alone", "vanilla": "Vanilla", "coattack": "Co-Attack"}


class Study:
    def __init__(self, model: nn.Module | str, data: Any, arguments: Mapping[str, Any], *chosen_here: str) -> None:
        """`chosen_here` names the arguments that the analysis sets itself."""
        if taken := [name for name in ("attack", *chosen_here) if name in arguments]:
            raise InputError(f"this analysis sets {' and '.join(taken)} itself. Leave that out.")
        of_spec = {**arguments, "attack": "coattack"}
        self.run_settings = Run(**take(Run, of_spec))
        self.arguments, self.spec = arguments, Spec.parse(of_spec)
        self.data = load_data(data, task=self.spec.task.name)
        self.model = model_from(model, self.spec.task.checkpoint)

    def require_both_modalities(self) -> None:
        if not self.spec.eps or not self.spec.words or not self.spec.task.text_noun:
            raise InputError(
                "this analysis compares an attack on the image with one on the text. "
                "It needs eps and words above 0, and a task with texts: retrieval, entailment or grounding."
            )

    def run(self, attack: str, **changes: Any) -> Result:
        arguments = {**self.arguments, **ATTACKS[attack], **changes}
        if attack != "coattack":
            arguments.pop("alpha", None)
        result = evaluate(self.model, self.data, **arguments)
        # A figure claims no budget of words, and shows which texts stayed.
        has_swaps = any(query.texts != query.clean_texts for query in result.queries)
        reasons = [doubt for doubt in result.doubts if not (has_swaps and doubt.startswith(UNSWAPPABLE))]
        reasons += [f"no {name} query is right" for name in result.gated if not result.metrics[name].right_clean]
        if reasons:
            raise InconclusiveError(f"inconclusive ({TITLES[attack]}): {'; '.join(reasons)}. A figure would mislead.")
        return result
