"""How time and memory grow with the data. Each size runs in a process of its own, so that its peak is its own."""

import json
import resource
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image
from torch import nn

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
    return {"crafting seconds": result.seconds, "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10}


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
    figures(lambda: {count: apart(folder, "Cheap", count, count) for count in (500, 5000)})


def test_a_fused_model_on_a_gallery_whose_tokens_are_9_gb(figures, folder):
    figures(lambda: apart(folder, "CheapFused", 5000, 256))


def test_start_up_with_the_plugin_unused(figures, tmp_path):
    (tmp_path / "test_nothing.py").write_text("def test_nothing(): ...")

    def run(*options):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, capture_output=True, check=True)
        return time.perf_counter() - started

    def measure():
        with_it, without = zip(*((run(), run("-p", "no:vlprobust")) for _ in range(12)), strict=True)
        return {"milliseconds later": 1000 * (min(with_it) - min(without))}

    figures(measure)


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
