"""Many workers and many machines give the result of one."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from pytest_vlprobust import load_data
from tests import tiny
from tests.tiny import scenes

pytestmark = pytest.mark.slow
UNSHARE = ["unshare", "--map-root-user", "--net"]


def test_xdist_gives_the_serial_outcome_for_every_query(pytester, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)  # This test may be on a worker itself.
    pytester.makepyfile(
        """
        import os, pathlib, torch
        from pytest_vlprobust import vlp_robust

        @vlp_robust(attack=["margin", "coattack"], eps="1/255", words=0, max_asr=0.99)
        def test_gate(vlp_result):
            workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
            assert torch.get_num_threads() <= max(len(os.sched_getaffinity(0)) // workers, 1) or workers == 1
            found = [(q.sample, q.kind, q.index, q.right_clean, q.right_adversarial) for q in vlp_result.queries]
            pathlib.Path(f"{vlp_result.attack}-{workers}.txt").write_text(repr(found))
        """
    )
    options = [f"--vlp-model={tiny.PLAIN}", f"--vlp-data={scenes.write(pytester.path / 'data', 12)}", "--vlp-no-cache"]
    pytester.runpytest(*options).assert_outcomes(passed=2)
    pytester.runpytest(*options, "-n2").assert_outcomes(passed=2)
    for attack in ("margin", "coattack"):
        assert (pytester.path / f"{attack}-1.txt").read_text() == (pytester.path / f"{attack}-2.txt").read_text()


@pytest.mark.parametrize("model", ["dual", "fused"])
def test_xdist_workers_encode_each_clean_input_once_between_them(pytester, monkeypatch, model):
    monkeypatch.setenv("TMPDIR", str(pytester.mkdir("temporary")))
    monkeypatch.setattr("tempfile.tempdir", None)
    pytester.makeconftest(
        f"""
        import os, time, zlib, torch
        from pytest_vlprobust import load_model

        def note(kind, inputs):
            time.sleep(0.02)  # So that neither worker is done before the other starts.
            with open(f"{{kind}}-{{os.getpid()}}.log", "a") as log:
                log.writelines(f"{{each}}\\n" for each in inputs)

        class Noting(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = load_model({tiny.PLAIN!r})
                self.image_size, self.encode_text = self.model.image_size, self.read
                if {model == "fused"}:
                    for name in ("text_tokens", "fuse", "match_logit", "pool_image"):
                        setattr(self, name, getattr(self.model, name))

            def image_tokens(self, pixels):
                note("images", [zlib.crc32(image.detach().contiguous().numpy().data) for image in pixels])
                return self.model.image_tokens(pixels)

            def encode_image(self, pixels):
                return self.model.pool_image(self.image_tokens(pixels))

            def read(self, texts):
                note("texts", texts)
                return self.model.encode_text(texts)

        def pytest_vlp_load_model(spec):
            return Noting() if spec == "noting" else None
        """
    )
    pytester.makepyfile(
        """
        from pytest_vlprobust import vlp_robust

        @vlp_robust(attack=["jpeg", "noise"], severity=1, samples=2, max_asr=0.99)
        def test_gate(): ...
        """
    )
    data = scenes.write(pytester.path / "data", 24)
    pytester.runpytest("--vlp-model=noting", f"--vlp-data={data}", "--vlp-batch-size=2", "-n2").assert_outcomes(
        passed=2
    )
    for kind, clean in (("images", 24), ("texts", len({text for each in load_data(data) for text in each.captions}))):
        first, second = ({*log.read_text().splitlines()} for log in pytester.path.glob(f"{kind}-*.log"))
        # Each worker probes the model for itself, with the same one image or three texts.
        assert len(first & second) <= 3
        assert len(first | second) > clean
    assert not list((pytester.path / "temporary").glob("vlprobust-*"))


def test_xdist_workers_take_the_gpus_in_turn(pytester):
    pytester.makeconftest(
        """
        import torch
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
        """
    )
    pytester.makepyfile(
        """
        import pathlib
        from pytest_vlprobust.plugin.xdist_workers import take_share
        from pytest_vlprobust.settings import Run

        def test_device(worker_id):
            pathlib.Path(worker_id).write_text(take_share(Run()).device)
            assert take_share(Run(device="cpu")).device == "cpu"
        """
    )
    pytester.runpytest_subprocess("-n3", "--dist=each").assert_outcomes(passed=3)
    assert [(pytester.path / f"gw{place}").read_text() for place in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]


def test_a_ray_cluster_gives_the_serial_result_and_survives_a_killed_worker(tmp_path, pytestconfig):
    pytest.importorskip("ray")
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs unshare, ip, and the right to make a network namespace")
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath), "RAY_USAGE_STATS_ENABLED": "0"}
    command = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, "-m", "tests.ray_cluster", tmp_path]
    subprocess.run([*UNSHARE, *command], env=environment, check=True, timeout=300)
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["serial"] == found["two nodes"] == found["local"]
    assert {right for _, _, right, *_ in found["serial"]} == {True, False}
    for here, on_ray in (found["an export behind a pipeline"], found["a generative model"]):
        assert here == on_ray
    assert (tmp_path / "killed").exists()
    assert (found["workers"], found["from the cache"]) == (3, 16)
    assert found["GPU of each actor"] == ["0", "1"]
    assert found["beside another job"] == found["serial"]
    assert found["GPU beside another job"] in (["0"], ["1"])
    assert "no free CPU or GPU" in found["with no room"]
