"""Model specs: each loads what it names, or stops with one clear message."""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
import torch
from huggingface_hub import constants

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models import load_model
from pytest_vlprobust.models.loaders import hub
from tests.models import dual_builders as build

ZOO = """
import torch

def build(width="2") -> ImportedOnlyForTypeChecking:
    return torch.nn.Linear(len(width), 2).half()

def needs_a_path(path): ...

def broken():
    raise ZeroDivisionError
"""


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("siglp", "unknown model 'siglp'. Did you mean 'siglip'"),
        ("openai/clip-vit-base-patch16", "write hf:openai/clip-vit-base-patch16"),
        ("", "unknown model"),
        ("hf:", "incomplete. Write hf:ID_OR_DIR"),
        ("hf:./nowhere", "no folder nowhere"),
        (f"hf:{__file__}", "is a file"),
        ("open_clip:ViT-B-16", "names no weights"),
        ("open_clip:ViT-B16:openai", "Did you mean 'ViT-B-16'"),
        ("open_clip:ViT-B-16-quickgelu:opnai", "Did you mean 'openai'"),
        ("open_clip:ViT-B-16:nowhere/epoch_1.pt", "no checkpoint file nowhere/epoch_1.pt"),
        ("open_clip:local-dir:nowhere", "has no open_clip_config.json"),
        ("py:zoo", "Write py:MODULE:FACTORY"),
        ("py:zoo/models.py:build", "Write py:MODULE:FACTORY"),
        ("py:nowhere.models:build", "no module 'nowhere.models'"),
        ("py:my_zoo:biuld", "Did you mean 'build'"),
        ("py:my_zoo:needs_a_path", "missing a required argument"),
        ("py:my_zoo:needs_a_path:x", "the model is a NoneType"),
    ],
)
def test_a_bad_spec_is_named(zoo, spec, message):
    with pytest.raises(InputError, match=message):
        load_model(spec)


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    (tmp_path / "my_zoo.py").write_text(ZOO)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in {"", "."}])
    yield
    sys.modules.pop("my_zoo", None)


def test_a_factory_in_the_working_directory_gets_its_whole_argument(zoo):
    model = load_model("py:my_zoo:build:C:/a")
    assert (model.in_features, model.weight.dtype, model.training) == (4, torch.float16, False)


def test_the_users_own_errors_keep_their_traceback(zoo, tmp_path):
    with pytest.raises(ZeroDivisionError):
        load_model("py:my_zoo:broken")
    (tmp_path / "needy.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        load_model("py:needy:build")


@pytest.fixture
def hub_that_answers(request, tmp_path, monkeypatch):
    """A local stand-in that gives every request the status in the parameter, or hangs up. Yields the paths asked."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if request.param:
                self.send_response(request.param)
                self.send_header("X-Error-Code", "RepoNotFound")
                self.send_header("Content-Length", "0")
                self.end_headers()

        do_HEAD = do_GET

        def log_message(self, *_): ...

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield asked
        server.shutdown()
    hub._answers.cache_clear()


def ours(paths):
    """Leaves out the request for its own settings that the hub's client may make once in a process."""
    return [path for path in paths if not path.startswith("/api/") or path.startswith("/api/models")]


@pytest.mark.parametrize("hub_that_answers", [None, 503], indirect=True)
@pytest.mark.parametrize("spec", ["siglip", "clip-cnn", "open_clip:hf-hub:timm/ViT-B-16-SigLIP"])
def test_no_network_costs_one_request(hub_that_answers, spec, capfd):
    with pytest.raises(InputError, match="the hub cannot be reached"):
        load_model(spec)
    assert ours(hub_that_answers) == ["/"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("hub_that_answers", [404], indirect=True)
@pytest.mark.parametrize("spec", ["hf:some/model", "open_clip:hf-hub:some/model"])
def test_a_missing_repository_is_named(hub_that_answers, spec, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    with pytest.raises(InputError, match=r"cannot load some/model: .*(not a valid model|no such repository)"):
        load_model(spec)


@pytest.mark.parametrize("hub_that_answers", [None], indirect=True)
def test_a_cached_model_loads_with_no_network_and_no_noise(hub_that_answers, tmp_path, capfd, recwarn):
    repository, commit = tmp_path / "cache" / "models--some--model", "0" * 40
    parts = build.hf_parts("hf-siglip")
    for part in parts:
        part.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    capfd.readouterr()
    recwarn.clear()
    generator = torch.get_rng_state()

    model = load_model("hf:some/model")

    assert torch.equal(torch.get_rng_state(), generator)
    assert (capfd.readouterr(), recwarn.list, ours(hub_that_answers)) == (("", ""), [], ["/"])
    build.assert_same(build.embeddings(model), build.transformers_embeddings(*parts))
