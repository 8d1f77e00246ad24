"""How time and memory grow with the data. Each size runs in a process of its own, so that its peak is its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import pytest
import torch
from PIL import Image
from torch import nn

import pytest_vlprobust
from pytest_vlprobust import evaluate


class Cheap(nn.Module):
    """Does next to no arithmetic, but has a real model's input and embedding sizes."""

    image_size = 224

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.image, self.words = nn.Linear(3 * 14 * 14, 768), nn.Embedding(30_000, 768)

    def encode_image(self, pixels):
        return self.image(nn.functional.adaptive_avg_pool2d(pixels - 0.5, 14).flatten(1))

    def encode_text(self, texts):
        return self.words(
            torch.tensor([int(text) if text.isdigit() else 0 for text in texts]).to(self.words.weight.device)
        )


class CheapFused(Cheap):
    """With ALBEF's 577 x 768 tokens, 1.8 MB an image."""

    def image_tokens(self, pixels):
        return self.encode_image(pixels)[:, None].repeat(1, 577, 1)

    def text_tokens(self, texts):
        states = self.encode_text(texts)[:, None]
        return states, torch.ones_like(states[:, :, 0]).bool()

    def fuse(self, image_tokens, states, mask):
        return states * image_tokens[:, :1].repeat_interleave(len(states) // len(image_tokens), 0)

    def match_logit(self, pooled):
        return pooled.sum(1)


def measure(folder, kind, images, attacked):
    captions = 5 if kind == "Cheap" else 1
    data = [(f"{folder}/{n}.jpg", [str(captions * n + at) for at in range(captions)]) for n in range(images)]
    result = evaluate(globals()[kind](), data, attack="fgsm", target="uni", samples=attacked)
    # getrusage would give the peak of the process that started this one, if that is higher.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    return {"crafting seconds": result.seconds, "peak MB": int(peak) >> 10}


def apart(*arguments):
    command = [sys.executable, "-m", "tests.benchmarks.test_growth", json.dumps(arguments, default=str)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("photos"), torch.Generator().manual_seed(0)
    for number in range(5000):
        patches = torch.randint(256, (14, 14, 3), generator=generator, dtype=torch.uint8)
        Image.fromarray(patches.numpy()).resize((224, 224), Image.Resampling.NEAREST).save(folder / f"{number}.jpg")
    return folder


def test_ten_times_the_images(figures, folder):
    def measure_thrice():
        runs = [{count: apart(folder, "Cheap", count, count) for count in (500, 5000)} for _ in range(3)]
        return {f"{name}, {count}": [run[count][name] for run in runs] for count in runs[0] for name in runs[0][count]}

    found = {name: median(runs) for name, runs in figures(measure_thrice).items()}
    assert found["crafting seconds, 5000"] <= 12 * found["crafting seconds, 500"]
    assert found["peak MB, 5000"] <= 1.5 * found["peak MB, 500"]


def test_a_fused_model_on_a_gallery_whose_tokens_are_9_gb(figures, folder):
    assert figures(lambda: apart(folder, "CheapFused", 5000, 256))["peak MB"] < 9000 / 2


def test_reports_on_a_large_gallery(figures, folder, pytester, pytestconfig):
    rows = [{"image": f"{folder}/{n}.jpg", "caption": [str(n)]} for n in range(2000)]
    pytester.makefile(".json", labels=json.dumps(rows))
    pytester.makeini(f"[pytest]\npythonpath = {pytestconfig.rootpath}\nvlp_model = py:{__name__}:Cheap")
    pytester.makepyfile(
        """
        from pytest_vlprobust import vlp_robust

        @vlp_robust(attack=["jpeg", "blur", "noise", "fgsm"], data="labels.json", samples=100)
        def test_gate(): ...
        """
    )
    reports = {"none": [], "html and json": ["--vlp-html=r.html", "--vlp-json=r.json"], "export": ["--vlp-export=out"]}
    run = partial(pytester.runpytest_subprocess, "--vlp-no-cache")
    found = figures(lambda: {name: run(*options).duration for name, options in reports.items()})
    assert found["html and json"] <= 1.2 * found["none"]
    assert len(list(pytester.path.glob("out/clean/*"))) == len(rows)


@pytest.mark.parametrize("bytecode", ["cached", "not cached"])
def test_start_up_with_the_plugin_unused(figures, tmp_path, bytecode):
    (tmp_path / "test_nothing.py").write_text("def test_nothing(): ...")
    # Other plugins take half a second to load, and their noise would hide ours.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    bytecode_folders = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(pytest_vlprobust.__file__).parent, tmp_path / "site/pytest_vlprobust", ignore=bytecode_folders)
    environment["PYTHONPATH"] = str(tmp_path / "site")
    if bytecode == "cached":
        del environment["PYTHONDONTWRITEBYTECODE"]

    def run(*options):
        started, command = time.perf_counter(), [sys.executable, "-m", "pytest", "test_nothing.py", *options]
        subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True)
        return time.perf_counter() - started

    found = figures(lambda: {"later": median(run("-p", "vlprobust") - run() for _ in range(41)), "of": run()})
    assert found["later"] <= 0.25 * found["of"]


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
