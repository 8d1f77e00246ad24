"""Crafting on a Ray cluster. Ray places the actors, hands out the chunks and retries those of an actor that dies."""

import copyreg
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from io import BytesIO
from typing import Any, Self

import torch
from torch import Tensor, nn

from pytest_vlprobust.attacks import Attacker
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.engine.crafting import Chunk, Crafter
from pytest_vlprobust.engine.prepared_model import PreparedModel
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.tasks.contest import Case, Outcome, QueryId

RETRIES = 3
CAPTURING = "transformers.utils.output_capturing"
SECONDS_TO_WAIT_FOR_ROOM = 120.0
SECONDS_TO_RELEASE = 5.0


@dataclass
class _Gallery:
    batch: tuple[int, int]
    image_embeddings: dict[int, Tensor]
    text_embeddings: dict[Any, Tensor]

    @classmethod
    def of(cls, prepared: PreparedModel) -> Self:
        memory = prepared.gallery.memory
        return cls(
            (prepared.batch.images, prepared.batch.texts),
            # A fused model needs each image's tokens too, which are too large to send.
            {}
            if prepared.judge.fused
            else {position: row.cpu().clone() for position, row in memory.embeddings.items()},
            {texts: table.cpu() for texts, table in memory.tables.items() if isinstance(table, Tensor)},
        )

    def give_to(self, prepared: PreparedModel) -> None:
        prepared.batch.images, prepared.batch.texts = self.batch
        memory = prepared.gallery.memory
        memory.embeddings |= {position: row.to(prepared.device) for position, row in self.image_embeddings.items()}
        memory.tables |= {texts: table.to(prepared.device) for texts, table in self.text_embeddings.items()}


@dataclass
class _Job:
    model: nn.Module
    helper: nn.Module | None
    data: Dataset
    spec: Spec
    run: Run
    attack: Attacker
    kinds: tuple[str, ...]
    clean_outcomes: Mapping[QueryId, Outcome]
    galleries: list[_Gallery]


class _Worker:
    """Crafts with the same code as a local run, and starts from the driver's clean gallery."""

    def __init__(self, packed: bytes, threads: int, has_gpu: bool) -> None:
        self.packed, self.has_gpu, self.crafter = packed, has_gpu, None
        torch.set_num_threads(threads)

    def _unpack(self) -> _Job:
        """What was on the driver's GPU goes to this actor's own, which Ray shows it alone, or else to the CPU."""
        device = "cuda" if self.has_gpu and torch.cuda.is_available() else "cpu"

        def place(storage: Any, location: str) -> Any:
            return storage.cuda() if location != "cpu" and device == "cuda" else storage

        job: _Job = torch.load(BytesIO(self.packed), map_location=place, weights_only=False)
        return replace(job, run=replace(job.run, device=device))

    def _start(self) -> Crafter:
        job = self._unpack()
        crafter = Crafter(PreparedModel(job.model, job.data, job.spec, job.run), job.helper, job.attack, job.kinds)
        for gallery, prepared in zip(job.galleries, crafter.models, strict=True):
            gallery.give_to(prepared)
        crafter.clean_outcomes = job.clean_outcomes
        return crafter

    def craft(self, cases: Sequence[Case]) -> Chunk | Exception:
        try:
            crafter = self.crafter = self.crafter or self._start()  # type: ignore[assignment]
            with crafter.active():
                return crafter.craft(cases)
        except (InputError, AssertionError) as error:
            return error  # Raised, it would come back wrapped in Ray's traceback.


@contextmanager
def crafting_on_ray(
    crafter: Crafter, data: Dataset, chunks: Sequence[Sequence[Case]]
) -> Iterator[Callable[[Sequence[Case]], Chunk]]:
    """Start on `chunks`, and yield a function that waits for one. They must be asked for in order."""
    if not chunks:
        yield crafter.craft
        return
    prepared = crafter.prepared
    with ExitStack() as stack:
        ray = _connect(str(prepared.run.ray), stack)
        packed = BytesIO()
        _send_transformers_globals_too()
        torch.save(_job(crafter, data), packed, pickle_module=ray.cloudpickle)
        job = ray.put(packed.getvalue())  # Held to the end, since an actor that restarts reads it again.
        actors = _start_actors(ray, job, prepared.run.device, len(chunks), stack)
        results = zip(
            chunks, ray.util.ActorPool(actors).map(lambda actor, cases: actor.craft.remote(cases), chunks), strict=True
        )

        def craft(cases: Sequence[Case]) -> Chunk:
            # Those passed over reached the cache from another process in the meantime.
            chunk = next((found for done, found in results if done == cases), None)
            if isinstance(chunk, Exception):
                raise chunk
            return crafter.craft(cases) if chunk is None else crafter.readmit(cases, chunk)

        yield craft


def _job(crafter: Crafter, data: Dataset) -> _Job:
    target, *helpers = crafter.models
    return _Job(
        target.model,
        helpers[0].model if helpers else None,
        data,
        target.spec,
        replace(target.run, ray=None, cache_dir=None),
        crafter.attack,
        crafter.kinds,
        crafter.clean_outcomes,
        list(map(_Gallery.of, crafter.models)),
    )


def _connect(address: str, stack: ExitStack) -> Any:
    try:
        import ray
    except ImportError:
        raise InputError("--vlp-ray needs Ray. Install this package with its `ray` extra.") from None
    if ray.is_initialized():
        return ray
    try:
        if address == "local":
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            ray.init(address="local", include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        else:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot use the Ray cluster at {address}: {error}") from None
    stack.callback(ray.shutdown)
    return ray


def _start_actors(ray: Any, job: Any, device: str, chunks: int, stack: ExitStack) -> list[Any]:
    """One for each free GPU or, with none, one for each machine, with all its free cores."""
    shares = _wait_for(lambda: _free_shares(ray, device), SECONDS_TO_WAIT_FOR_ROOM)
    worker = ray.remote(max_restarts=RETRIES, max_task_retries=RETRIES)(_Worker)
    actors = [
        worker.options(num_cpus=cpus, num_gpus=gpus).remote(job, max(cpus, 1), bool(gpus))
        for cpus, gpus in shares[:chunks]
    ]
    # Ray frees an actor's resources a moment after it is killed, and the next evaluation must find them free.
    stack.callback(_wait_for, lambda: Counter(_free_shares(ray, device)) >= Counter(shares), SECONDS_TO_RELEASE)
    for actor in actors:
        stack.callback(ray.kill, actor)
    # Another job may have taken a share in the meantime, and work given to that actor would wait for ever.
    starting = {actor.__ray_ready__.remote(): actor for actor in actors}
    ready, _ = ray.wait(list(starting), num_returns=len(starting), timeout=SECONDS_TO_WAIT_FOR_ROOM)
    if not ready:
        raise InputError(
            f"the Ray cluster had no free CPU or GPU for {SECONDS_TO_WAIT_FOR_ROOM:.0f} seconds. "
            "Wait for its other jobs, or leave out --vlp-ray."
        )
    return [starting[each] for each in ready]


def _free_shares(ray: Any, device: str) -> list[tuple[int, int]]:
    """The CPUs and GPUs of each actor that there is room for now, the largest first."""
    from ray._private.state import available_resources_per_node  # Ray has no public call that tells machines apart.

    machines = available_resources_per_node().values()
    gpus = 0 if device == "cpu" else sum(int(machine.get("GPU", 0)) for machine in machines)
    cores = sorted((int(machine.get("CPU", 0)) for machine in machines), reverse=True)
    return [(0, 1)] * gpus or [(count, 0) for count in cores if count]


def _wait_for[T](find: Callable[[], T], seconds: float) -> T:
    deadline = time.monotonic() + seconds
    while not (found := find()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def _send_transformers_globals_too() -> None:
    """A model that has given its hidden states has hooks on a global that cannot be pickled.

    They also need a table that is filled as a model is built, and so is empty in an actor.
    """
    if module := sys.modules.get(CAPTURING):
        table = dict(module._CAN_RECORD_REGISTRY)
        copyreg.pickle(type(module._active_collector), lambda _: (_actors_collector, (table,)))


def _actors_collector(table: Mapping[str, object]) -> object:
    module = import_module(CAPTURING)
    module._CAN_RECORD_REGISTRY.update(table)
    return module._active_collector
