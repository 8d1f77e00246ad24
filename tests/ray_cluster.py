"""Run by test_scale.py in a network namespace that has only loopback. It writes what each kind of run gave."""

import json
import os
import signal
import sys
import time
import zlib
from pathlib import Path
from unittest.mock import patch

import pytest
import ray
import torch
from PIL import ImageOps
from ray.cluster_utils import Cluster
from ray.util import placement_group

from pytest_vlprobust import InputError, evaluate
from pytest_vlprobust.models.hf_generative import TransformersGenerative
from tests import toy_speakers, toys
from tests.models import generative_builders

SETTINGS = {"attack": "auto", "eps": "3/255", "words": 0, "max_steps": 15, "batch_size": 2, "device": "cpu"}


class Fragile(toys.Linear):
    """Notes who crafts with it, and kills the first worker that gets well into its work."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.driver, self.passes = folder, os.getpid(), 0

    def encode_image(self, images):
        if os.getpid() != self.driver:
            self.passes += 1
            (self.folder / f"worker-{os.getpid()}").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
            if self.passes == 30 and not (self.folder / "killed").exists():
                (self.folder / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return super().encode_image(images)


def outcomes(result):
    return [
        (q.sample, q.kind, q.right_adversarial, q.stage, zlib.crc32(q.witness.image.tobytes())) for q in result.queries
    ]


def beside_another_job(address, folder, data):
    """It holds a core of the largest machine and one GPU, then all that there is."""
    ray.init(address=address)
    try:
        assert placement_group([{"CPU": 1, "GPU": 1}]).wait(30)
        assert placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD").wait(30)
        time.sleep(1)
        (on_gpu := folder / "one gpu").mkdir()
        (on_gpu / "killed").touch()
        with weights_on_a_gpu():
            found = {"beside another job": outcomes(evaluate(toys.Linear(), data, ray=address, **SETTINGS))}
        evaluate(Fragile(on_gpu), data, ray=address, **SETTINGS | {"device": "auto"})
        found["GPU beside another job"] = [file.read_text() for file in on_gpu.glob("worker-*")]
        assert placement_group([{"CPU": 1}]).wait(30)
        with (
            patch("pytest_vlprobust.engine.ray_cluster.SECONDS_TO_WAIT_FOR_ROOM", 1),
            pytest.raises(InputError) as raised,
        ):
            evaluate(toys.Linear(), data, ray=address, **SETTINGS)
        return found | {"with no room": str(raised.value)}
    finally:
        ray.shutdown()


def weights_on_a_gpu():
    """Tensors are pickled with the name of their device, which is all that an actor can see of the driver's."""
    return patch("torch.serialization.location_tag", return_value="cuda:1")


def main(folder):
    torch.set_num_threads(1)
    data, found = toys.data(16), {}
    found["serial"] = outcomes(evaluate(Fragile(folder), data, **SETTINGS))
    small = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    try:
        cluster.add_node(**small)
        on_ray = {"ray": cluster.address, "cache_dir": folder / "cache"}
        found["two nodes"] = outcomes(evaluate(Fragile(folder), data, **SETTINGS | on_ray))
        shipped = SETTINGS | {"surrogate": toys.Linear(), "pipeline": ImageOps.autocontrast, "samples": 4}
        found["an export behind a pipeline"] = [
            outcomes(evaluate(toys.Exported(toys.Linear()), data, ray=each, **shipped))
            for each in (None, cluster.address)
        ]
        speaker, asked = TransformersGenerative(*generative_builders.build("llava")), toy_speakers.questions(1, 3, 9)
        found["a generative model"] = [
            outcomes(evaluate(speaker, asked, task="vqa", say="z", ray=each, **SETTINGS))
            for each in (None, cluster.address)
        ]
        # Ray takes our word for these GPUs, so where the actors are placed can be seen with none.
        cluster.add_node(**small | {"num_cpus": 2, "num_gpus": 2})
        (on_gpus := folder / "gpus").mkdir()
        (on_gpus / "killed").touch()
        evaluate(Fragile(on_gpus), data, ray=cluster.address, **SETTINGS | {"device": "auto"})
        found["GPU of each actor"] = sorted(file.read_text() for file in on_gpus.glob("worker-*"))
        found |= beside_another_job(cluster.address, folder, data)
    finally:
        cluster.shutdown()
    found["workers"] = len(list(folder.glob("worker-*")))
    again = evaluate(Fragile(folder), data, cache_dir=folder / "cache", **SETTINGS)
    found["from the cache"] = again.provenance["cases_from_cache"]
    found["local"] = outcomes(evaluate(Fragile(folder), data, ray="local", **SETTINGS))
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
