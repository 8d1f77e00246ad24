"""Every feature beside its floor. Each time is a whole call, with its checks, gallery and scoring."""

import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_vlprobust import RobustnessError, evaluate, load_data, load_model
from pytest_vlprobust import strategies as vlp
from pytest_vlprobust.engine.prepared_model import forget_galleries
from pytest_vlprobust.models.loaders.albef_specs import random_albef
from pytest_vlprobust.perturbations import language_models, synonyms
from pytest_vlprobust.strategies.reuse_between_examples import forget_scored_models
from tests.benchmarks import full_size
from tests.benchmarks.floors import beside_floor, matrix_rate
from tests.benchmarks.full_size import DEVICE, seconds

pytestmark = pytest.mark.real_weights
SAMPLE = load_data("sample")
MOST_OVER_THE_FLOOR = 1.5


def some(data, count):
    """From the end of the set, which nothing was tuned on."""
    return replace(data, samples=data[-count:], class_names=())


class Own(nn.Module):
    """A user's model: it has no twin."""

    def __init__(self, model):
        super().__init__()
        self.model, self.image_size = model, model.image_size

    def encode_image(self, pixels):
        return self.model.encode_image(pixels)

    def encode_text(self, texts):
        return self.model.encode_text(texts)


@pytest.fixture(scope="module", autouse=True)
def loaded_language_models():
    language_models.masked_language_model(language_models.MASKED_LM, DEVICE)
    language_models.meaning_filter(language_models.NLI_MODELS, DEVICE)


@pytest.fixture(scope="module")
def model(request, siglip):
    builders = {
        "clip-vit": lambda: load_model("clip-vit"),
        "clip-cnn": lambda: full_size.clip("RN101-quickgelu"),
        "own": lambda: Own(siglip),
        "albef": lambda: random_albef(hf_hub_download(language_models.MASKED_LM, "vocab.txt")),
        "blip": full_size.blip,
    }
    return builders[request.param]()


def cold(model, data, **arguments):
    forget_galleries()
    return beside_floor(lambda: evaluate(model, data, **arguments))


def check(*rows):
    assert max(row["ratio"] for row in rows) <= MOST_OVER_THE_FLOOR


def named(cases):
    return pytest.mark.parametrize("arguments", cases, ids=lambda case: "-".join(map(str, case.values())))


@named(
    [
        *({"attack": name} for name in ("auto", "margin", "fgsm", "pgd", "bert-attack", "vanilla", "coattack")),
        *({"attack": name, "steps": 2} for name in ("coattack-si", "sga", "ssap-mim", "fooling-vqa")),
        *({"attack": name} for name in ("jpeg", "blur", "typographic", "typos", "word-swaps")),
        {"attack": "radius", "direction": "TR"},
        {"attack": "auto", "eps": 0},
        {"attack": "coattack", "protocol": "paper", "steps": 2},
        {"attack": "pgd", "source": "clip-vit", "steps": 2},
        {"attack": "auto", "task": "classification"},
    ]
)
def test_small_runs_on_siglip(figures, siglip, arguments):
    check(figures(lambda: cold(siglip, some(SAMPLE, 8), samples=2, **arguments)))


@pytest.mark.parametrize("model", ["clip-vit", "clip-cnn", "own", "albef", "blip"], indirect=True)
@named([{"attack": "coattack", "steps": 3}, {"attack": "auto", "task": "classification", "max_steps": 3}])
def test_each_family(figures, model, arguments):
    check(figures(lambda: cold(model, some(SAMPLE, 3), **arguments)))


@pytest.mark.parametrize("model", ["albef"], indirect=True)
@named([{"task": task, "attack": "coattack", "steps": 3} for task in ("entailment", "grounding")])
def test_fused_tasks(figures, model, arguments):
    check(figures(lambda: cold(model, SAMPLE, samples=1, **arguments)))


@named(
    [
        {"model": "smolvlm", "task": "vqa", "eps": "1/255", "words": 0},
        {"model": "smolvlm", "task": "vqa", "attack": "jpeg"},
        {"model": "owlvit", "task": "grounding", "words": 0},
        {"model": "siglip", "attack": "margin", "norm": "l2", "eps": 1},
        {"model": "siglip", "attack": "margin", "patch": 0.02},
    ]
)
def test_other_models_and_threats(figures, arguments):
    model = load_model((rest := dict(arguments)).pop("model"))
    check(figures(lambda: cold(model, some(SAMPLE, 8), samples=3, **rest)))


def test_large_runs_on_siglip(figures, siglip, flickr):
    data = some(flickr, 200)

    def measure():
        first = cold(siglip, data, attack="jpeg", samples=100)
        later = {
            "auto": {"samples": 24},
            "coattack": {"samples": 8, "gallery": "attacked"},
            "typos": {"samples": 60},
        }
        return {"jpeg, with the gallery": first} | {
            name: beside_floor(lambda name=name, more=more: evaluate(siglip, data, attack=name, **more))
            for name, more in later.items()
        }

    check(*figures(measure).values())


PERTURBATIONS = {
    "image": [vlp.Jpeg(quality) for quality in range(30, 50)],
    "typo": [vlp.Typo("keyboard", choice) for choice in range(20)],
    "word swap": [vlp.WordSwap(8 * choice) for choice in range(8)],
    "fgsm": [vlp.Attack("fgsm", seed=seed) for seed in range(6)],
    "margin": [vlp.Attack("margin", seed=seed) for seed in range(4)],
}


@pytest.mark.parametrize("kind", PERTURBATIONS)
def test_examples_of_a_property(figures, siglip, kind):
    data = some(SAMPLE, 16)

    def run(perturbations):
        for pick, perturb in enumerate(perturbations):
            with suppress(RobustnessError):
                vlp.assert_stable(siglip, data, perturb, pick=pick)

    # Outside Hypothesis, each call would read every weight again.
    @settings(vlp.model_settings, max_examples=1, database=None)
    @given(st.just(PERTURBATIONS[kind]))
    def measure(perturbations):
        first, *rest = perturbations

        def start_anew():
            for forget in (forget_scored_models, synonyms._proposals.cache_clear, synonyms._faithful.cache_clear):
                forget()
            run([first])

        # An example makes so many small calls that counting them would add much to its time.
        start_anew()
        taken = seconds(lambda: run(rest))
        start_anew()
        check(figures(lambda: beside_floor(lambda: run(rest), taken) | {"examples": len(rest)}))

    measure()


CONFTEST = """
import json, pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    if session.config.option.collectonly:
        return (yield)
    from tests.benchmarks.floors import Operations

    with Operations() as operations:
        result = yield
    with open("operations.json", "w") as file:
        json.dump({str(dtype).removeprefix("torch."): count for dtype, count in operations.counts.items()}, file)
    return result
"""
SUITE = """
from pytest_vlprobust import vlp_robust

@vlp_robust(attack=["margin", "jpeg", "coattack"], max_asr=0.99)
def test_gate(): ...
"""


def test_whole_pytest_runs(figures, tmp_path, pytestconfig):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_gate.py").write_text(SUITE)
    (tmp_path / "pytest.ini").write_text(f"[pytest]\npythonpath = {pytestconfig.rootpath}\nvlp_model = siglip")

    def run(*options):
        command = [sys.executable, "-m", "pytest", "--vlp-samples=4", f"--vlp-cache-dir={tmp_path / 'cache'}", *options]
        finished = []
        taken = seconds(lambda: finished.append(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)))
        assert finished[0].returncode in (0, 1), finished[0].stdout
        if "--collect-only" in options:
            return {"seconds": round(taken, 2)}
        counts = json.loads((tmp_path / "operations.json").read_text())
        floor = sum(count / matrix_rate(getattr(torch, name)) for name, count in counts.items())
        return {"seconds": round(taken, 2), "floor": round(floor, 2), "ratio": round(taken / floor, 2)}

    reports = "--vlp-html=report.html", "--vlp-json=report.json", "--vlp-export=export"
    runs = {"collection": ["--collect-only"], "first": [], "from the cache": [], "with all reports": reports}
    check(
        *(row for row in figures(lambda: {name: run(*each) for name, each in runs.items()}).values() if "ratio" in row)
    )
