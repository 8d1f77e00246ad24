"""One evaluation, from settings to a result."""

import json
import platform
from collections.abc import Iterator, Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from pytest_vlprobust import registry
from pytest_vlprobust.attacks.auto import Auto
from pytest_vlprobust.attacks.base import traits_of
from pytest_vlprobust.attacks.squares import Square
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.engine.attack_checks import find_doubts, is_unsettled, too_poor_to_craft_on, words_unsearched
from pytest_vlprobust.engine.crafting import Crafter
from pytest_vlprobust.engine.dispatch import Dispatcher
from pytest_vlprobust.engine.gradient_masking import masking_where_searched
from pytest_vlprobust.engine.gradient_probe import RANDOM
from pytest_vlprobust.engine.input_checks import example_text
from pytest_vlprobust.engine.prepared_model import PreparedModel, arrange, forget_galleries
from pytest_vlprobust.engine.query_pictures import evidence_for
from pytest_vlprobust.engine.scoring import Scoreboard
from pytest_vlprobust.engine.surrogate_checks import REMEDY, check_fits, check_gives_gradients, unlikeness
from pytest_vlprobust.errors import InconclusiveError, InputError, no_verdict
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.gate.result import Result
from pytest_vlprobust.models import model_from
from pytest_vlprobust.perturbations import language_models
from pytest_vlprobust.runtime.devices import choose_device, device_kind
from pytest_vlprobust.runtime.fingerprints import files_of, function_name, name_of
from pytest_vlprobust.runtime.half_precision import NAMES, half_type
from pytest_vlprobust.runtime.runner import Runner
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec


class Evaluation:
    """Making one is quick, and checks all that can be checked without running the model."""

    def __init__(self, model: nn.Module, data: Dataset, spec: Spec, run: Run) -> None:
        spec = replace(spec, surrogate=None) if spec.surrogate is model else spec
        self.model, self.data, self.spec, self.run = model, data, spec, run
        choose_device(run.device)
        attack = spec.build_attack()
        spec.task.check_model(model)
        spec.task.for_model(model).check_data(model, data)
        self.helper = self._helper(spec.needs_gradient(traits_of(attack)))
        """The source or the surrogate."""
        crafted_on = model if self.helper is None else self.helper
        form = spec.task.for_model(crafted_on)
        self.attack = attack.fitted(form, spec.task.fuses(crafted_on)) if hasattr(attack, "fitted") else attack
        self.traits = traits_of(self.attack)
        if not self.traits.changes_image and not spec.task.text_noun:
            raise InputError(f"{spec.attack_name} changes only text, and {spec.task.name} has none to change.")
        # An attack that stops early has not tried to break the other kinds.
        self.kinds = spec.gated_kinds if self.traits.family.stops_early else spec.task.query_kinds
        self.settings = self._describe()

    def _helper(self, needs_gradient: bool) -> nn.Module | None:
        spec, helper = self.spec, None
        if spec.source is not None:
            spec.task.check_model(helper := model_from(spec.source, spec.task.checkpoint))
        elif needs_gradient and spec.surrogate is not None:
            spec.task.check_model(helper := model_from(spec.surrogate, spec.task.checkpoint))
            check_fits(helper, self.model, spec.task)
        elif needs_gradient and half_type(self.model) and not spec.task.generates():
            helper = self.model  # Widened to float32.
        if needs_gradient:
            check_gives_gradients(self.model if helper is None else helper)
        return helper

    def _describe(self) -> dict[str, Any]:
        spec, traits, attack = self.spec, self.traits, self.attack
        settings = {
            "task": spec.task.name,
            "data": spec.task.fingerprint(self.data),
            "templates": spec.task.shared_labels(self.data).get("templates"),
            "samples": arrange(self.data, spec)[1],
            "attack": spec.attack_name,
            "revision": traits.revision,
            "options": _options_of(attack, spec),
            **spec.budget(traits),
            **{name: getattr(spec, name) for name in ("k", "direction", "gallery", "protocol")},
            "quantize": spec.threat.quantize,
            "source": spec.source if isinstance(spec.source, str | None) else type(spec.source).__name__,
            # A surrogate is left out, so that an export can be compared with its original.
            **({"pipeline": function_name(spec.pipeline)} if spec.pipeline is not None else {}),
            **({"labels": spec.labels} if spec.labels else {}),
            **({"say": spec.say} if spec.say else {}),
        }
        return json.loads(json.dumps(settings, default=repr))  # type: ignore[no-any-return]

    def result(self, prepared: PreparedModel | None = None) -> Result:
        self._tell_the_host()
        prepared = prepared or PreparedModel(self.model, self.data, self.spec, self.run)
        crafter = Crafter(prepared, self.helper, self.attack, self.kinds)
        crafting = crafter.prepared
        with crafter.active():
            masking = crafting.probe.masking if crafter.needs_gradient else None
            self._load_helpers_needed_anyway(prepared.device)
            board = Scoreboard(prepared, crafter.task_under_test)
            crafter.start(board.clean)
            if masking and self.traits.family.is_fixed_recipe and any(each.margin > 0 for each in board.clean.values()):
                reason = f'{self._with_remedy(masking)}. To look further, use attack="auto"'
                raise InconclusiveError(no_verdict(reason))
            dispatcher = Dispatcher(crafter, self.data, self.settings)
            dispatcher.deliver(board.add)
            queries, unattacked = board.score(), board.unattacked()
            unsettled = [query for query in queries if is_unsettled(query, self.spec, self.traits)]
            if crafter.needs_gradient and not masking:
                masking = self._masking_where_searched(crafting, unsettled)
            held = [prepared.data.position_of[query.sample] for query in unsettled]
            masking = masking and self._with_remedy(masking)
            doubts = [
                *find_doubts(queries, self.spec, self.traits, masking, dispatcher.doubts),
                self.settings["words"] and words_unsearched(queries, self.spec, self.attack, prepared.device),
                self.spec.source is not None
                and too_poor_to_craft_on(crafter.task, crafter.clean_outcomes, self.spec, len(prepared.positions)),
                crafter.needs_gradient and not masking and held and crafter.task.doubt_about_gradient(held),
                crafter.judge_guides_the_search and prepared.probe.is_random and RANDOM,
                crafter.has_surrogate
                and unsettled
                and not masking
                and unlikeness(crafter.task_under_test, crafter.task, unsettled),
            ]
        self._check_data_is_unchanged(prepared)
        notes = [
            *getattr(self.model, "notes", ()),
            *crafting.notes,
            *self._unchanged_texts(queries),
            *_turned_to_valid_answers(queries),
            *(self.attack.notes(self.spec.eps) if unsettled and isinstance(self.attack, Auto | Square) else ()),
        ]
        found = self._result(board, queries, crafter.search, dispatcher.reused)
        surrogate = name_of(self.helper) if self.helper is not None and crafter.has_surrogate else None
        return replace(
            found,
            unattacked=unattacked,
            provenance=found.provenance | {"surrogate": surrogate},
            seconds=dispatcher.seconds,
            doubts=tuple(each for each in doubts if each),
            notes=(*found.notes, *notes),
        )

    def _result(self, board: Scoreboard, queries: Sequence[Query], search: Runner, reused: int) -> Result:
        prepared = board.prepared
        judged_in_half = [f"the model was judged in {NAMES[prepared.half]}, as it was given"] if prepared.half else []
        return Result(
            spec=self.spec,
            attack=self.spec.attack_name,
            model=name_of(self.model),
            example_text=example_text(self.model, board.task.shared_labels(self.data).get("templates"), queries),
            family=self.traits.family,
            settings=self.settings,
            queries=queries,
            seconds=0.0,
            commonest_answer=board.commonest_answer,
            doubts=(),
            notes=(*self.data.notes, *judged_in_half),
            tie=board.task.rule.tie,
            provenance=self._provenance(prepared, search, reused),
            evidence=partial(evidence_for, prepared.pixels, prepared.task_type, prepared.judge),
        )

    def _tell_the_host(self) -> None:
        if registry.hosts:
            registry.hosts[-1]().will_judge(self.model)

    def _check_data_is_unchanged(self, prepared: PreparedModel) -> None:
        if not self.settings["data"] == prepared.data_digest == self.spec.task.fingerprint(self.data):
            forget_galleries()
            reason = f"the images or labels of {self.data.name!r} changed during the test. Run it again"
            raise InconclusiveError(no_verdict(reason))

    def _with_remedy(self, masking: str) -> str:
        if self.helper is not None and self.helper is not self.model:
            return f"in {name_of(self.helper)}, which gives the gradients, {masking}"
        return masking if masking == RANDOM or self.spec.task.generates() else f"{masking}. {REMEDY}"

    def _masking_where_searched(self, prepared: PreparedModel, unsettled: Sequence[Query]) -> str | None:
        # A property's examples share a prepared model, and would each cost several times more.
        if unsettled and not prepared.probe.is_coarse and self.spec.eps not in prepared.masking_by_eps:
            check = partial(masking_where_searched, prepared, unsettled)
            prepared.masking_by_eps[self.spec.eps] = prepared.batch.halving(check)
        return prepared.masking_by_eps.get(self.spec.eps)

    def _load_helpers_needed_anyway(self, device: torch.device) -> None:
        """So that a missing download stops the run before its slow part."""
        if self.traits.family.is_fixed_recipe and self.settings["words"] and self.traits.helpers:
            language_models.masked_language_model(self.traits.helpers[0], device)

    def _unchanged_texts(self, queries: Sequence[Query]) -> Iterator[str]:
        if self.settings["words"] and self.traits.family.is_fixed_recipe:
            texts = [query for query in queries if query.kind != "TR"]
            if unchanged := sum(query.texts == query.clean_texts for query in texts):
                yield f"the text attack could not change {unchanged} of {len(texts)} texts"

    def _provenance(self, prepared: PreparedModel, search: Runner, reused: int) -> dict[str, Any]:
        return {
            "weights": prepared.weights,
            "files": files_of(prepared.model),
            "behaviour": prepared.probe.behaviour,
            "data": prepared.data_digest,
            "data_name": self.data.name,
            "gallery_images": len(prepared.data),
            "gallery_captions": sum(len(sample.captions) for sample in prepared.data),
            "seed": self.run.seed,
            "device": device_kind(prepared.device),
            "precision": search.precision,
            "batch_size": search.batch.images,
            "cases_from_cache": reused,
            "versions": {"python": platform.python_version()}
            | {name: version(name) for name in ("pytest-vlprobust", "torch", "transformers")},
        }


def _turned_to_valid_answers(queries: Sequence[Query]) -> Iterator[str]:
    if turned := [query.is_valid for query in queries if query.broken and query.is_valid is not None]:
        yield f"{sum(turned)} of the {len(turned)} broken answers were turned to another valid answer"


def _options_of(attack: Any, spec: Spec) -> dict[str, Any]:
    if is_dataclass(attack) and not isinstance(attack, type):
        return asdict(attack)
    if isinstance(spec.attack, str):
        return dict(spec.options)
    plain = (bool, int, float, str, tuple)
    return {
        name: value
        for name, value in getattr(attack, "__dict__", {}).items()
        if isinstance(value, plain) and name[0] != "_"
    }
