import os

import pytest
import torch
from huggingface_hub import constants

from pytest_vlprobust import load_model
from tests import tiny

# pytester unloads what an in-process run was the first to import, and torch's libraries cannot be imported twice.
load_model(tiny.PLAIN)

# pytester moves HOME, which would lose the downloaded models.
os.environ.setdefault("HF_HOME", constants.HF_HOME)
# Some tests call the hub's client themselves, and it overflows on the endless timeout that a machine may have set.
constants.HF_HUB_ETAG_TIMEOUT = 600
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """No test reads the user's cache of crafted inputs, contacts a checkpoint host or writes to CI's summary."""
    monkeypatch.setenv("VLPROBUST_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("VLPROBUST_MIRROR", "http://127.0.0.1:9")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.delenv("VLPROBUST_WORKER", raising=False)
    monkeypatch.delenv("VLPROBUST_EXCHANGE", raising=False)


@pytest.fixture(scope="module")
def model():
    return load_model(tiny.PLAIN)


def pytest_itemcollected(item):
    if item.get_closest_marker("real_weights"):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
