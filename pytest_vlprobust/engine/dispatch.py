"""Getting every chunk crafted: from the cache, from a Ray cluster, or here."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import is_dataclass
from typing import Any

from pytest_vlprobust.data import Dataset
from pytest_vlprobust.engine.cache import Cache
from pytest_vlprobust.engine.crafting import Chunk, Crafted, Crafter
from pytest_vlprobust.engine.ray_cluster import crafting_on_ray
from pytest_vlprobust.perturbations import language_models
from pytest_vlprobust.progress import progress
from pytest_vlprobust.runtime.devices import synchronize
from pytest_vlprobust.runtime.fingerprints import digest, package_digest, setup_digest
from pytest_vlprobust.tasks.contest import Case


class Dispatcher:
    def __init__(self, crafter: Crafter, data: Dataset, settings: dict[str, Any]) -> None:
        self.crafter, self.data = crafter, data
        self.prepared = prepared = crafter.prepared
        self.seconds, self.reused = 0.0, 0
        self.doubts: dict[str, str] = {}
        """By sample id."""
        # Any other object may keep its options where we cannot see them.
        options_are_known = is_dataclass(crafter.attack) or isinstance(prepared.spec.attack, str)
        is_random = prepared.probe.is_random or crafter.target.probe.is_random
        cacheable = options_are_known and crafter.traits.revision is not None and not is_random
        self._cache = Cache(prepared.run.cache_dir) if prepared.run.cache_dir and cacheable else None
        search = prepared.batch.halving(lambda: crafter.search)
        # Which other samples are attacked does not affect a chunk, so a longer run reuses a shorter one.
        attack = (
            settings | {"samples": None},
            *map(setup_digest, (crafter.attack, prepared.spec.threat)),
            package_digest(),
        )
        self._context = (prepared.identity, attack, prepared.run.seed, search.label)

    def deliver(self, receive: Callable[[Crafted], None]) -> None:
        prepared, chunks = self.prepared, self.crafter.chunks()
        label = f"{prepared.spec.attack_name} on {prepared.spec.task.name}"
        synchronize(prepared.device)
        started = time.perf_counter() - language_models.seconds_loading()
        with ExitStack() as stack, progress(label, sum(map(len, chunks)), "case") as advance:
            craft: Callable[[Sequence[Case]], Chunk] = self.crafter.craft
            if prepared.run.ray:
                missing = [cases for cases in chunks if not (self._cache and self._cache.get(self._key(cases)))]
                craft = stack.enter_context(crafting_on_ray(self.crafter, self.data, missing))
            for cases, following in zip(chunks, [*chunks[1:], ()], strict=True):
                prepared.pixels.prefetch([case.sample for case in (*cases, *following)])
                chunk = self._through_cache(self._cache, cases, craft) if self._cache else craft(cases)
                for crafted in chunk.crafted:
                    receive(crafted)
                self.doubts |= {prepared.data[case.sample].id: reason for case, reason in chunk.doubts.items()}
                advance(len(cases))
        self.seconds = time.perf_counter() - language_models.seconds_loading() - started
        if self._cache and self._cache.failure:
            prepared.notes.append(self._cache.failure)

    def _key(self, cases: Sequence[Case]) -> str:
        pixels = self.prepared.pixels.levels([case.sample for case in cases])
        helpers = list(map(language_models.helper_version, self.crafter.traits.helpers))
        # What the model makes of these very cases, with their rivals, to within the noise of a batch's arithmetic.
        clean = [self.crafter.clean_outcomes[query] for case in cases for query in self.crafter.task.queries(case)]
        return digest(self._context, cases, pixels, helpers, [round(outcome.margin, 3) for outcome in clean])

    def _through_cache(self, cache: Cache, cases: Sequence[Case], craft: Callable[[Sequence[Case]], Chunk]) -> Chunk:
        key = self._key(cases)
        with cache.claim(key):
            if chunk := cache.get(key):
                self.reused += len(cases)
                return self.crafter.readmit(cases, chunk)
            chunk = craft(cases)
            # An entry cannot hold a doubt, so doubtful work is done again.
            if not chunk.doubts:
                cache.put(self._key(cases), chunk)  # Crafting may have downloaded a helper, which is in the key.
            return chunk
