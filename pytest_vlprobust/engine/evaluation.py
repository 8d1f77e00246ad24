"""One evaluation, from settings to a result."""

import json
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, is_dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from pytest_vlprobust.attacks import build_attack, squares
from pytest_vlprobust.attacks.base import traits_of
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.engine.cache import Cache
from pytest_vlprobust.engine.crafting import Chunk, Crafter
from pytest_vlprobust.engine.probe import digest
from pytest_vlprobust.engine.scoring import Scoreboard, evidence_for
from pytest_vlprobust.engine.session import Session, arrange
from pytest_vlprobust.errors import InconclusiveError, InputError
from pytest_vlprobust.gate.limits import no_verdict
from pytest_vlprobust.gate.results import Query, Result
from pytest_vlprobust.models import load_model
from pytest_vlprobust.models.hardware import choose_device, synchronize
from pytest_vlprobust.models.runner import check_can_do, fuses
from pytest_vlprobust.perturbations import language
from pytest_vlprobust.progress import progress
from pytest_vlprobust.spec import Run, Spec, format_distance
from pytest_vlprobust.tasks.base import Case

MOST_BROKEN_WITHOUT_GRADIENTS = 0.02


class Evaluation:
    """Making one is quick, and checks all that can be checked without running the model."""

    def __init__(self, model: nn.Module, data: Dataset, spec: Spec, run: Run) -> None:
        self.model, self.data, self.spec, self.run = model, data, spec, run
        choose_device(run.device)
        attack = build_attack(spec)
        check_can_do(model, spec.task)
        self.source = load_model(spec.source, spec.task) if isinstance(spec.source, str) else spec.source
        crafted_on = model if self.source is None else self.source
        check_can_do(crafted_on, spec.task)
        self.attack = attack.fitted(spec.task, fuses(crafted_on, spec.task)) if hasattr(attack, "fitted") else attack
        self.traits = traits_of(self.attack)
        if not self.traits.changes_image and spec.task == "classification":
            raise InputError(f"{spec.attack_name} changes only text, and classification has none to change.")
        retrieval_in_full = spec.task == "retrieval" and not self.traits.stops_early
        self.kinds = ("TR", "IR") if retrieval_in_full else spec.gated_kinds
        self.settings = self._describe()

    def _describe(self) -> dict[str, Any]:
        spec, traits, attack = self.spec, self.traits, self.attack
        bounded = traits.family != "corruption"
        settings = {
            "task": spec.task,
            "data": self.data.fingerprint(spec.task),
            "templates": self.data.templates if spec.task == "classification" else None,
            "samples": arrange(self.data, spec)[1],
            "attack": spec.attack_name,
            "revision": traits.revision,
            "options": asdict(attack) if is_dataclass(attack) and not isinstance(attack, type) else dict(spec.options),
            "eps": format_distance(spec.eps, digits=6) if bounded and traits.changes_image else None,
            "words": spec.words if bounded and traits.changes_text and spec.task != "classification" else 0,
            **{name: getattr(spec, name) for name in ("k", "direction", "gallery", "protocol", "quantize")},
            "source": spec.source if isinstance(spec.source, str | None) else type(spec.source).__name__,
        }
        return json.loads(json.dumps(settings, default=repr))  # type: ignore[no-any-return]

    def result(self) -> Result:
        session = Session(self.model, self.data, self.spec, self.run)
        crafting = session if self.source is None else Session(self.source, self.data, self.spec, self.run, session)
        with ExitStack() as stack:
            for each in dict.fromkeys((session, crafting)):
                stack.enter_context(each.active())
            crafter = Crafter(crafting, self.attack, self.kinds)
            masking = crafting.probe.masking if crafter.needs_gradient else None
            self._load_helpers_needed_anyway(session.device)
            board = Scoreboard(session, crafter.task if crafting is session else session.task(self.kinds))
            crafter.clean_outcomes = board.clean if crafting is session else None
            if masking and self.traits.family == "paper" and any(each.margin > 0 for each in board.clean.values()):
                raise InconclusiveError(no_verdict(f'{masking}. Mend the model, or use attack="auto" to look further'))
            self.notes, self.reused = [*self.data.notes, *getattr(self.model, "notes", ())], 0
            seconds, doubtful = self._craft(crafter, board)
            queries = board.score()
            commonest = board.task.commonest_answer(session.count)
        return Result(
            spec=self.spec,
            attack=self.spec.attack_name,
            family=self.traits.family,
            settings=self.settings,
            queries=queries,
            seconds=seconds,
            commonest_answer=commonest,
            doubts=tuple(dict.fromkeys(self._doubts(queries, masking, doubtful))),
            notes=(*self.notes, *crafting.notes, *self._unchanged_texts(queries)),
            provenance=self._provenance(session, crafter),
            evidence=partial(evidence_for, session.pixels, session.judge if self.spec.task == "grounding" else None),
        )

    def _load_helpers_needed_anyway(self, device: torch.device) -> None:
        """So that a missing download stops the run before its slow part."""
        if self.traits.family == "paper" and self.settings["words"] and self.traits.helpers:
            language.masked_language_model(self.traits.helpers[0], device)

    def _craft(self, crafter: Crafter, board: Scoreboard) -> tuple[float, dict[str, str]]:
        """Fill the board. Returns the seconds taken, and by sample id the doubts that came up."""
        chunks, session, doubts = crafter.chunks(), crafter.session, {}
        session.batch.halving(lambda: crafter.search)  # Setting up the search is part of loading.
        synchronize(session.device)
        started = time.perf_counter() - language.seconds_loading()
        label = f"{self.spec.attack_name} on {self.spec.task}"
        with progress(label, sum(map(len, chunks)), "case") as advance:
            for cases, chunk in zip(chunks, self._finished_chunks(crafter, chunks), strict=True):
                for crafted in chunk.crafted:
                    board.add(crafted)
                doubts |= {session.data[case.sample].id: reason for case, reason in chunk.doubts.items()}
                advance(len(cases))
        return time.perf_counter() - language.seconds_loading() - started, doubts

    def _finished_chunks(self, crafter: Crafter, chunks: Sequence[Sequence[Case]]) -> Iterator[Chunk]:
        session = crafter.session
        cacheable = self.run.cache_dir and self.traits.revision is not None and not session.probe.is_random
        cache = Cache(self.run.cache_dir) if cacheable and self.run.cache_dir else None
        # Which samples are attacked does not affect a chunk, so a longer run reuses a shorter one.
        context = (
            session.identity,
            self.settings | {"samples": None},
            type(self.attack).__qualname__,
            self.run.seed,
            crafter.search.label,
            version("pytest-vlprobust"),
        )

        def key(cases: Sequence[Case]) -> str:
            pixels = session.pixels.levels([case.sample for case in cases])
            return digest(context, cases, pixels, list(map(language.helper_version, self.traits.helpers)))

        with ExitStack() as stack:
            craft = crafter.craft
            if self.run.ray:
                from pytest_vlprobust.engine.cluster import crafting_on_ray

                missing = [cases for cases in chunks if not (cache and cache.get(key(cases)))]
                craft = stack.enter_context(crafting_on_ray(self, crafter, missing))
            for cases, following in zip(chunks, [*chunks[1:], ()], strict=True):
                session.pixels.prefetch([case.sample for case in (*cases, *following)])
                if cache is None:
                    yield craft(cases)
                    continue
                with cache.claim(key(cases)):
                    if chunk := cache.get(key(cases)):
                        chunk, self.reused = crafter.readmit(cases, chunk), self.reused + len(cases)
                    elif not (chunk := craft(cases)).doubts:
                        cache.put(key(cases), chunk)
                yield chunk
        if cache and cache.failure:
            self.notes.append(cache.failure)

    def _doubts(self, queries: Sequence[Query], masking: str | None, doubtful: dict[str, str]) -> Iterator[str]:
        right = [query for query in queries if query.kind in self.spec.gated_kinds and query.right_clean]
        if masking:
            yield masking
        yield from (doubtful[query.sample] for query in right if query.sample in doubtful and not query.broken)
        lucky = sum(query.broken and query.stage == squares.STAGE for query in right)
        if lucky > max(1, MOST_BROKEN_WITHOUT_GRADIENTS * len(right)):
            yield f"a search with no gradient broke {lucky} queries that gradients could not, so those may be masked"
        had_budget = self.spec.eps or self.settings["words"] or self.traits.family == "corruption"
        if (
            right
            and had_budget
            and not self.traits.stops_early
            and all(query.changed == "nothing" for query in queries)
        ):
            yield "the attack changed no image and no text"
        elif (
            right
            and not (self.spec.eps and self.traits.changes_image)
            and all(query.changed == "nothing" for query in right)
        ):
            yield "the attack changed no text, and had no budget for the image"

    def _unchanged_texts(self, queries: Sequence[Query]) -> Iterator[str]:
        if self.settings["words"] and self.traits.family == "paper":
            texts = [query for query in queries if query.kind != "TR"]
            if unchanged := sum(query.texts == query.clean_texts for query in texts):
                yield f"the text attack could not change {unchanged} of {len(texts)} texts"

    def _provenance(self, session: Session, crafter: Crafter) -> dict[str, Any]:
        device = session.device
        return {
            "weights": session.weights,
            "behaviour": session.probe.behaviour,
            "data": session.data_digest,
            "data_name": self.data.name,
            "gallery_images": len(session.data),
            "gallery_captions": sum(len(sample.captions) for sample in session.data),
            "seed": self.run.seed,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "precision": crafter.search.label.split()[0],
            "batch_size": crafter.session.batch.images,
            "cases_from_cache": self.reused,
            "versions": {"python": platform.python_version()}
            | {name: version(name) for name in ("pytest-vlprobust", "torch", "transformers")},
        }
