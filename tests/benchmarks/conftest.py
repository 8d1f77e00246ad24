import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from pytest_vlprobust import load_data, load_model

FLICKR = Path(os.environ.get("FLICKR_JSON") or Path(__file__).parents[3] / "shared/data/flickr/retrieval.json")


@pytest.fixture(scope="session")
def siglip():
    return load_model("siglip")


@pytest.fixture(scope="session")
def flickr():
    if not FLICKR.exists():
        pytest.skip("set FLICKR_JSON to 400 Flickr photos with five captions each, in ALBEF's JSON layout")
    return load_data(FLICKR)


@pytest.fixture(scope="session")
def flickr_one_caption(flickr):
    return replace(flickr, samples=[replace(sample, captions=sample.captions[:1]) for sample in flickr])


@pytest.fixture
def figures(benchmark, request, capsys):
    """Runs a measurement once, and prints and records the figures that it returns."""

    def measure(work):
        found = benchmark.pedantic(work, rounds=1, iterations=1)
        benchmark.extra_info.update(found)
        with capsys.disabled():
            print(f"\n{request.node.name}: {json.dumps(found, default=str)}", flush=True)
        return found

    return measure
