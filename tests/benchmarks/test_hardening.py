"""SigLIP before and after examples/harden.py. It trains on the first 200 Flickr photos, and is measured on the rest."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import pytest

from pytest_vlprobust import RobustnessError, evaluate, load_data, load_model
from pytest_vlprobust.models.loaders.specs import ALIASES
from pytest_vlprobust.tasks import task_named
from tests.benchmarks.test_autoattack import compare
from tests.test_harden_example import SCRIPT

pytestmark = pytest.mark.real_weights
RADIUS = {"attack": "radius", "direction": "TR", "samples": 8}


@pytest.fixture(scope="module")
def hardened(flickr, tmp_path_factory):
    """Set HARDENED to a folder that this made, to spare the training."""
    if not (folder := os.environ.get("HARDENED")):
        photos, folder = tmp_path_factory.mktemp("photos"), tmp_path_factory.mktemp("hardened")
        for sample in flickr[:200]:
            (photos / Path(sample.image).name).symlink_to(sample.image)
        subprocess.run([sys.executable, SCRIPT, ALIASES["siglip"].removeprefix("hf:"), photos, folder], check=True)
    return load_model(f"hf:{folder}")


@pytest.fixture(scope="module")
def unseen(flickr):
    return replace(flickr, samples=flickr[200:])


def radii(result):
    return {query.sample: round(255 * query.radius, 3) for query in result.gated_queries if query.right_clean}


def test_from_red_to_green(figures, siglip, hardened, unseen):
    results = []

    def measure(model):
        clean = evaluate(model, unseen, attack="margin", eps=0).metrics
        results.append(found := evaluate(model, unseen, **RADIUS))
        recalls = {name: clean[name].clean for name in ("TR@1", "IR@1")}
        return recalls | {"median": 255 * found.radius, "radii": radii(found), "doubts": found.doubts}

    stock, ours = figures(lambda: {"stock": measure(siglip), "hardened": measure(hardened)}).values()
    both = stock["radii"].keys() & ours["radii"].keys()
    assert geometric_mean(ours["radii"][each] / stock["radii"][each] for each in both) >= 3
    assert all(ours[name] >= stock[name] - 0.03 for name in ("TR@1", "IR@1"))
    with pytest.raises(RobustnessError, match="under the limit"):
        results[0].check(min_radius="0.5/255")
    results[1].check(min_radius="0.5/255")


def test_the_radius_beside_a_long_run(figures, hardened, unseen):
    def measure():
        default, long = (radii(evaluate(hardened, unseen, **RADIUS | {"samples": 4}, steps=each)) for each in (10, 200))
        return {"default": default, "long": long, "ratios": [default[each] / long[each] for each in default]}

    ratios = figures(measure)["ratios"]
    assert geometric_mean(ratios) <= 1.1
    assert max(ratios) <= 1.5


def test_beside_autoattack(figures, hardened):
    data = load_data("sample")
    chosen = [data[position] for position in task_named("classification").choose(data)[:12]]
    twelve = replace(data, samples=chosen, class_names=data.classes)
    # At one level three quarters survive and at two few do, so both attacks go off the 8-bit grid.
    found = figures(lambda: compare(hardened, twelve, 1.5 / 255, targets=3, quantize=False))
    assert 1 / 3 <= found["robust accuracy"]["AutoAttack"] <= 2 / 3
    assert found["robust accuracy"]["auto"] <= found["robust accuracy"]["AutoAttack"]
    assert found["seconds"]["auto"] < found["seconds"]["AutoAttack"]
