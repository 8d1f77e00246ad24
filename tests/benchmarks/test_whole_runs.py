"""pytest from start to exit, beside the first release in the same run."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pytest_vlprobust.runtime.devices import choose_precision
from tests.benchmarks.conftest import FLICKR
from tests.benchmarks.full_size import DEVICE

pytestmark = pytest.mark.real_weights
ROOT, RELEASE = Path(__file__).parents[2], "ecad8dd"
TWO_GATES = """
import json
from pathlib import Path

import pytest

@pytest.mark.parametrize("attack", ["auto", "jpeg"])
def test_gate(vlp_evaluate, attack):
    result = vlp_evaluate(attack=attack, samples=8)
    outcomes = [(q.sample, q.kind, q.index, q.right_clean, q.clean_rank, q.broken) for q in result.queries]
    Path(f"{attack}.json").write_text(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def run_pytest(source, folder, *arguments):
    report = folder / "report.json"
    command = [sys.executable, "-m", "pytest", "-q", "--vlp-no-cache", f"--vlp-json={report}", *arguments]
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(source)}) as process:
        _, status, usage = os.wait4(process.pid, 0)
    whole = time.perf_counter() - started
    assert status == 0
    crafting = sum(record["seconds"] or 0 for record in json.loads(report.read_text())["results"])
    return {"seconds": whole, "outside crafting": whole - crafting, "peak GB": usage.ru_maxrss * 1024 / 1e9}


def test_two_gates_in_a_large_gallery(figures, flickr, release, tmp_path):
    def run(name, source):
        (folder := tmp_path / name).mkdir()
        (folder / "test_gates.py").write_text(TWO_GATES)
        return run_pytest(source, folder, "--vlp-model=siglip", f"--vlp-data={FLICKR}")

    found = figures(lambda: {"now": run("now", ROOT), "release": run("release", release)})
    for file in ("auto.json", "jpeg.json"):
        assert json.loads((tmp_path / "now" / file).read_text()) == json.loads(
            (tmp_path / "release" / file).read_text()
        )
    wanted = 2 if choose_precision("auto", DEVICE) == "bf16" else 1.3
    assert found["release"]["seconds"] >= wanted * found["now"]["seconds"]


def test_the_main_job(figures, release, tmp_path):
    def run(name, source):
        (folder := tmp_path / name).mkdir()
        return run_pytest(source, folder, source / "suites")

    now, before = figures(lambda: {"now": run("now", ROOT), "release": run("release", release)}).values()
    assert now["seconds"] <= (180 if choose_precision("auto", DEVICE) == "bf16" else 300)
    assert 2 * now["outside crafting"] <= before["outside crafting"]
    assert now["peak GB"] < 2.5
