"""The examples of docs/shipped-models.md."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pytest_vlprobust import evaluate
from tests import toys

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[1] / "docs" / "shipped-models.md").read_text(encoding="utf-8")
SERVED, UPLOAD, CLASSIFIERS, LABELS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
HARMFUL = range(4)


def defined(source, **names):
    exec(source, names)
    return names


def original():
    return toys.Linear(noise=0)


def served(flaw=""):
    export = toys.Exported(original(), lambda pixels: pixels + 0.2 * bool(flaw))
    parts = {"vision": lambda array: export.encode_image(torch.from_numpy(array)), "text": export.encode_text}
    return defined(SERVED.replace("224", str(toys.SIZE)), **parts)["Served"]()


def threshold():
    return defined(CLASSIFIERS)["Threshold"](original(), [f"item {n}" for n in HARMFUL], 0.8)


def linear_head():
    encoder, head = original(), torch.nn.Linear(24, 2, bias=False)
    wanted = torch.tensor([[n not in HARMFUL, n in HARMFUL] for n in range(12)]).float()
    head.weight.data = (encoder.meanings[:12].pinverse() @ wanted).T
    return defined(CLASSIFIERS)["LinearHead"](encoder, head)


def pytest_vlp_load_data(spec):
    data = toys.data(12)
    return replace(
        data, samples=[replace(each, label="harmful" if n in HARMFUL else "safe") for n, each in enumerate(data)]
    )


@pytest.fixture
def run(pytester):
    pytester.makeconftest(f"from {__name__} import pytest_vlp_load_data")

    def run(source, model, *options):
        pytester.makepyfile(test_it=source)
        return pytester.runpytest(f"--vlp-model=py:{__name__}:{model}", "--vlp-data=toys", *options)

    return run


def test_an_export_is_gated_on_its_originals_baseline(run):
    gate = "import pytest\n@pytest.mark.vlp_robust(attack='radius', eps='32/255', direction='TR')\ndef test_gate(): ..."
    compare = f"--vlp-surrogate=py:{__name__}:original", "--vlp-compare=original.json"
    run(gate, "original", "--vlp-save=original.json").assert_outcomes(passed=1)
    passed = run(gate, "served", *compare)
    passed.assert_outcomes(passed=1)
    passed.stdout.no_fnmatch_line("*SAME WEIGHTS*")
    run(gate, "served:wrong mean", *compare).assert_outcomes(failed=1)
    alone = run(gate, "served", compare[1])
    alone.assert_outcomes(errors=1)
    alone.stdout.fnmatch_lines(["*has no gradient*--vlp-surrogate=SPEC*"])


def test_the_upload_path(run):
    result = run(UPLOAD.replace('eps="4/255"', 'eps="24/255", words=0, max_steps=10, max_asr=0.1'), "original")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*attack success rate*", "*pipeline='upload'*"])


@pytest.mark.parametrize(("make", "outcome"), [(threshold, "passed"), (linear_head, "failed")])
def test_the_classifiers(run, make, outcome):
    run(LABELS, make.__name__).assert_outcomes(**{outcome: 1})
    result = evaluate(make(), pytest_vlp_load_data(""), task="classification", labels=["harmful"], eps="16/255")
    assert (result.metrics["accuracy"].clean, result.metrics["accuracy"].broken, len(result.queries)) == (1, 4, 4)
