"""Under xdist, each worker's share of the machine."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_vlprobust.spec import Run

_SHARE = "VLPROBUST_WORKER"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs: list[Any]) -> None:
    # A crashed worker's replacement has a new id but the same spec, so the place goes in the spec.
    local = [spec for spec in specs if spec.popen and "CUDA_VISIBLE_DEVICES" not in spec.env]
    for place, spec in enumerate(local):
        spec.env[_SHARE] = f"{place}/{len(local)}"


def take_share(run: Run) -> Run:
    """Limit this process to its share of the cores, and choose its own GPU."""
    import torch

    if _SHARE not in os.environ:
        return run
    place, workers = map(int, os.environ[_SHARE].split("/"))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // workers, 1))
    if run.device in ("auto", "cuda") and torch.cuda.is_available():
        return replace(run, device=f"cuda:{place % torch.cuda.device_count()}")
    return run
