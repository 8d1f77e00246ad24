"""Gates on what ships: exports and copies of released SigLIP, and an upload path. Plain code checks each witness."""

import copy
import io
import json
import re
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from pytest_vlprobust import RobustnessError, evaluate, load_model
from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.gate.baseline_file import Entry, save
from pytest_vlprobust.models.loaders.specs import ALIASES
from pytest_vlprobust.report.export import export
from pytest_vlprobust.runtime.runner import Runner
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from tests.models import onnx_exports

PHOTOS = 40
RELEASED = ALIASES["siglip"].removeprefix("hf:")
COPIES = ("float ONNX", "int8 ONNX", "torch int8", "bfloat16")


@pytest.fixture(scope="module")
def photos(flickr_one_caption):
    return replace(flickr_one_caption, samples=flickr_one_caption[300 : 300 + PHOTOS])


@cache
def processor():
    return transformers.AutoProcessor.from_pretrained(RELEASED)


@pytest.fixture(scope="module")
def onnx_folder(siglip, request):
    folder = request.config.cache.mkdir("siglip-onnx")
    if not any(folder.glob("onnx/*_quantized.onnx")):
        onnx_exports.export_transformers_js(siglip.model, processor().tokenizer, processor().image_processor, folder)
        onnx_exports.quantise(folder)
    return folder


def plain_torch(model):
    def images(pixels):
        return model.get_image_features(pixel_values=pixels).pooler_output

    return images, lambda ids: model.get_text_features(input_ids=ids).pooler_output


def plain_onnx(folder, suffix):
    import onnxruntime

    def tower(name, given):
        session = onnxruntime.InferenceSession(folder / "onnx" / f"{name}_model{suffix}.onnx")
        return lambda inputs: torch.tensor(session.run(["pooler_output"], {given: inputs.numpy()})[0])

    return tower("vision", "pixel_values"), tower("text", "input_ids")


def shipped(name, siglip, request):
    """The model to gate, and a maker of its two towers as plain code runs them."""
    if name.endswith("ONNX"):
        folder, variant = request.getfixturevalue("onnx_folder"), "quantized" * name.startswith("int8")
        return load_model(f"onnx:{folder}:{variant}".rstrip(":")), lambda: plain_onnx(folder, variant and f"_{variant}")
    model = copy.deepcopy(siglip)
    if name == "bfloat16":
        model.model.bfloat16()
    else:
        # The second layer of each MLP has outliers, which would ruin the model.
        layers = {each: torch.ao.quantization.per_channel_dynamic_qconfig for each, part in model.named_modules()
                  if type(part) is torch.nn.Linear and ".layers." in each and not each.endswith("fc2")}  # fmt: skip
        with warnings.catch_warnings(action="ignore"):
            torch.ao.quantization.quantize_dynamic(model, layers, inplace=True)
    return model, lambda: plain_torch(model.model)


def exported(model, data, folder, **arguments):
    evaluation = Evaluation(model, data, Spec.parse(arguments), Run())
    result = evaluation.result()
    return result, export(folder, result, evaluation)


@torch.no_grad()
def still_broken(manifest, folder, towers, path=lambda image: image, batch=1):
    """How many of the broken queries plain code gets wrong too, from the files alone."""

    def embed(tower, inputs):
        return torch.nn.functional.normalize(torch.cat([tower(some) for some in inputs.split(batch)]).float())

    def images(files):
        opened = [path(Image.open(folder / file)) for file in files]
        return embed(towers[0], processor()(images=opened, return_tensors="pt")["pixel_values"])

    def texts(captions):
        return embed(towers[1], processor()(text=captions, padding="max_length", return_tensors="pt")["input_ids"])

    samples = manifest["samples"]
    gallery, captions = images([each["image"] for each in samples]), texts([each["captions"][0] for each in samples])
    broken = [query for query in manifest["queries"] if query["right_clean"] and not query["right_adversarial"]]
    witnesses = [manifest["witnesses"][query["witness"]] for query in broken]
    attacked, own = images([each["image"] for each in witnesses]), texts([each["texts"][0] for each in witnesses])
    count = 0
    for query, image, text in zip(broken, attacked, own, strict=True):
        others = torch.tensor([each["id"] != query["sample"] for each in samples])
        count += bool((captions @ image if query["kind"] == "TR" else gallery @ text)[others].max() >= image @ text)
    return count


def counts(result):
    return {name: sum(getattr(each, name) for each in result.metrics.values()) for name in ("right_clean", "broken")}


class Timed:
    """Adds up the time of one model's image passes, and counts all gradients."""

    def __init__(self, model):
        self.seconds = self.gradients = 0
        see = Runner._see

        def timed(runner, pixels):
            if pixels.requires_grad:
                pixels.register_hook(self._count)
            started, seen = time.perf_counter(), see(runner, pixels)
            self.seconds += (time.perf_counter() - started) * (runner.model is model and self.gradients > 1)
            return seen

        self.patch = patch.object(Runner, "_see", timed)

    def _count(self, gradient):
        self.gradients += len(gradient)


@pytest.mark.parametrize("name", COPIES)
def test_through_a_surrogate(figures, siglip, photos, tmp_path, request, name):
    def measure():
        model, towers = shipped(name, siglip, request)
        result, manifest = exported(model, photos, tmp_path, surrogate=siglip, words=0)
        towers = towers()
        plain = {f"in batches of {size}": still_broken(manifest, tmp_path, towers, batch=size) for size in (1, 8)}
        return counts(result) | plain | {"stages": result.stages, "doubts": result.doubts}

    found = figures(measure)
    assert found["broken"] >= 0.95 * found["right_clean"]
    assert found["in batches of 1"] == found["broken"]


def test_blind_transfer(figures, siglip, photos, request):
    """Five steps, which is about what a query takes through a surrogate. Blind, `auto` would take 50 for each."""

    def measure():
        models = {name: shipped(name, siglip, request)[0] for name in COPIES}
        settings = {"source": siglip, "words": 0, "max_steps": 5}
        return {name: counts(evaluate(model, photos, **settings)) for name, model in models.items()}

    assert all(each["broken"] for each in figures(measure).values())


@pytest.mark.parametrize("name", ["float ONNX", "int8 ONNX"])
def test_the_cost_of_a_surrogate(figures, siglip, photos, request, name):
    def cost(model, **arguments):
        timed = Timed(model if arguments else None)
        with timed.patch:
            result = evaluate(model, photos, words=0, samples=16, **arguments)
        return (result.seconds - timed.seconds) / counts(result)["broken"]

    found = figures(lambda: {"float": cost(siglip), name: cost(shipped(name, siglip, request)[0], surrogate=siglip)})
    assert found[name] <= 2 * found["float"]


def flawed(folder, flaw, tmp_path):
    import onnx

    (tmp_path / "onnx").mkdir(parents=True)
    for file in filter(lambda each: each.is_file(), folder.rglob("*")):
        (tmp_path / file.relative_to(folder)).symlink_to(file)
    if flaw == "wrong mean":
        config = json.loads((file := tmp_path / "preprocessor_config.json").read_text())
        file.unlink()
        file.write_text(json.dumps(config | {"image_mean": [0.485, 0.456, 0.406]}))
    else:
        graph = onnx.load(file := tmp_path / "onnx" / "vision_model.onnx")
        layer = [each for each in graph.graph.initializer if list(each.dims) == [768, 3072]][5]
        layer.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(layer) * 0.5, layer.name))
        file.unlink()
        onnx.save(graph, file)
    return load_model(f"onnx:{tmp_path}")


def test_an_export_against_its_original(figures, siglip, photos, onnx_folder, tmp_path):
    gate, baseline = {"attack": "radius", "direction": "TR", "samples": 6}, tmp_path / "baseline.json"

    def verdict(model):
        result = evaluate(model, photos, surrogate=siglip, **gate)
        try:
            result.check(baseline=baseline)
        except RobustnessError as error:
            return {"radius": 255 * result.radius, "verdict": str(error).partition("\n")[0]}
        return {"radius": 255 * result.radius, "verdict": "passed"}

    def measure():
        save(baseline, [Entry.of(original := evaluate(siglip, photos, **gate), "siglip")])
        found = {flaw: verdict(flawed(onnx_folder, flaw, tmp_path / flaw)) for flaw in ("wrong mean", "damaged layer")}
        return found | {"export": verdict(load_model(f"onnx:{onnx_folder}")), "original": 255 * original.radius}

    found = figures(measure)
    assert found["export"]["verdict"] == "passed"
    assert "passed" not in (found["wrong mean"]["verdict"], found["damaged layer"]["verdict"])


def upload(image):
    image.thumbnail((384, 384))
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)


def upload_by_torchvision(image):
    """The same path, written apart. Its JPEG codec is another build than Pillow's."""
    from torchvision.io import decode_jpeg, encode_jpeg

    small = image.convert("RGB")
    small.thumbnail((384, 384))
    levels = decode_jpeg(encode_jpeg(torch.from_numpy(np.array(small)).permute(2, 0, 1).contiguous(), quality=75))
    return Image.fromarray(levels.permute(1, 2, 0).numpy())


def test_behind_an_upload_path(figures, siglip, photos, tmp_path):
    def measure():
        result, manifest = exported(siglip, photos, tmp_path, pipeline=upload, eps="4/255", words=0)
        plain = still_broken(manifest, tmp_path, plain_torch(siglip.model), upload_by_torchvision, batch=8)
        return counts(result) | {
            "by plain code": plain,
            "stages": result.stages,
            "doubts": result.doubts,
            "seconds": result.seconds,
        }

    found = figures(measure)
    assert found["by plain code"] == found["broken"] >= 0.9 * found["right_clean"]


def test_behind_a_crop(figures, siglip, photos, tmp_path):
    def cropped(image):
        return upload(image.crop((image.width // 10, 0, image.width, 9 * image.height // 10)))

    def measure():
        result, manifest = exported(siglip, photos, tmp_path, pipeline=cropped, eps="4/255", words=0, samples=8)
        plain = still_broken(manifest, tmp_path, plain_torch(siglip.model), cropped, batch=8)
        return counts(result) | {"by plain code": plain, "doubts": result.doubts}

    found = figures(measure)
    assert found["by plain code"] == found["broken"] >= 0.9 * found["right_clean"]


LARGE = """
import io, pytest
from PIL import Image
from pytest_vlprobust import vlp_robust

def upload(image):
    image.thumbnail((1024, 1024))
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return Image.open(file)

@vlp_robust(pipeline=upload, eps="4/255", words=0, samples=3)
def test_gate(): ...
"""
# A child's peak by getrusage starts from its parent's.
KEEPS_ITS_PEAK = """
import shutil

def pytest_unconfigure():
    shutil.copyfile("/proc/self/status", "status")
"""


def test_memory_with_12_megapixel_uploads(figures, flickr, tmp_path):
    for sample in flickr[300:308]:
        Image.open(sample.image).resize((4000, 3000)).save(tmp_path / f"{sample.id}.jpg", quality=92)
        (tmp_path / f"{sample.id}.txt").write_text("\n".join(sample.captions))
    (suite := tmp_path / ".suite").mkdir()
    (suite / "test_large.py").write_text(LARGE)
    (suite / "conftest.py").write_text(KEEPS_ITS_PEAK)
    options = [f"--vlp-data={tmp_path}", "--vlp-model=siglip", "--vlp-no-cache", "--vlp-json=out.json"]

    def measure():
        reports = ["--vlp-export=export", "--vlp-html=page.html"]
        subprocess.run([sys.executable, "-m", "pytest", *options, *reports], cwd=suite, capture_output=True)
        (result,) = json.loads((suite / "out.json").read_text())["results"]
        peak = int(re.findall(r"VmHWM:\s*(\d+)", (suite / "status").read_text())[0]) * 1024 / 1e9
        return {"peak GB": peak} | {name: result[name] for name in ("asr", "stages", "seconds", "doubts")}

    found = figures(measure)
    assert found["asr"] >= 0.9
    assert found["peak GB"] < 4
