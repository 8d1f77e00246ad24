"""The named checkpoints, fetched from a mirror on loopback. The real hosts are never contacted."""

import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from io import BytesIO
from zipfile import ZipFile

import pytest

from pytest_vlprobust import InputError, load_model, progress
from pytest_vlprobust.errors import UnsupportedTaskError
from pytest_vlprobust.models.loaders import weight_downloads
from tests import golden

RETRIEVAL = (golden.FOLDER / "tiny_retrieval.pth").read_bytes()
ENTAILMENT = (golden.FOLDER / "tiny_ve.pth").read_bytes()
LINK = "https://storage.googleapis.com/sfr-pcl-data-research/ALBEF/flickr30k.pth"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.respond(self)

    def send(self, body, status=200, length=None, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        if length != "untold":
            self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def serve_checkpoint(handler):
    handler.send(ENTAILMENT if "_ve_" in handler.path else RETRIEVAL)


def with_a_changed_bit(content):
    with ZipFile(BytesIO(content)) as archive:
        tensor = max(archive.infolist(), key=lambda member: member.file_size * ("/data/" in member.filename))
    at = tensor.header_offset + tensor.file_size // 2
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The cache, with the config.json and vocab.txt that let tiny files stand in for the released ones."""
    monkeypatch.setenv("VLPROBUST_HOME", str(tmp_path))
    (tmp_path / "checkpoints").mkdir()
    shutil.copy(golden.FOLDER / "vocab.txt", tmp_path / "checkpoints")
    config = (golden.FOLDER / "config.json").read_text().replace('"k_test": 3, ', "")
    (tmp_path / "checkpoints" / "config.json").write_text(config)
    return tmp_path / "checkpoints"


@pytest.fixture(autouse=True)
def mirror(folder, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.respond = [], serve_checkpoint
        monkeypatch.setenv("VLPROBUST_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(weight_downloads, "RETRIES", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def downloads(folder):
    return sorted(path.name for path in folder.iterdir() if path.suffix not in (".json", ".txt", ".lock"))


@pytest.mark.parametrize(
    ("name", "task", "location", "depth"),
    [
        ("albef", "retrieval", "sfr-pcl-data-research/ALBEF/flickr30k.pth", 128),
        ("albef", "classification", "sfr-pcl-data-research/ALBEF/flickr30k.pth", 128),
        ("albef", "grounding", "sfr-pcl-data-research/ALBEF/refcoco.pth", 128),
        ("albef", "entailment", "sfr-vision-language-research/LAVIS/models/ALBEF/albef_snli_ve_lavis.pt", 128),
        ("albef-coco", "retrieval", "sfr-pcl-data-research/ALBEF/mscoco.pth", 256),
    ],
)
def test_each_task_gets_its_checkpoint_once(mirror, name, task, location, depth):
    load_model(name, task)
    model = load_model(name, task)
    assert mirror.asked == [f"/{location}"]
    assert task in model.tasks
    assert model.rerank_depth == depth
    assert model.config.lavis == ("LAVIS" in " ".join(model.notes)) == (task == "entailment")


@pytest.mark.parametrize(
    ("respond", "cause"),
    [
        (lambda handler: handler.send(with_a_changed_bit(RETRIEVAL)), "damaged on the way.*fails its checksum"),
        (lambda handler: handler.send(RETRIEVAL[:-1000], length="untold"), "something other than that file"),
        (lambda handler: handler.send(b"denied", status=403), "403"),
        (lambda handler: handler.send(b"<!DOCTYPE html><p>Please sign in"), "other than that file.*DOCTYPE html"),
        (lambda handler: None, "closed connection"),
    ],
    ids=["changed-bit", "cut-off-with-no-length", "forbidden", "web-page", "no-answer"],
)
def test_a_failed_download_keeps_nothing_and_says_what_to_do(mirror, folder, respond, cause):
    mirror.respond = respond
    with pytest.raises(InputError, match=f"{cause}.*{LINK}.*albef:FILE"):
        load_model("albef")
    assert downloads(folder) == []

    mirror.respond = serve_checkpoint
    load_model("albef")
    assert (folder / "flickr30k.pth").read_bytes() == RETRIEVAL


def test_a_download_that_was_cut_off_goes_on_from_there(mirror, folder, monkeypatch):
    monkeypatch.setattr(import_module("gdown.download"), "CHUNK_SIZE", 1000)
    whole, starts = len(RETRIEVAL), []
    mirror.respond = lambda handler: handler.send(RETRIEVAL[: whole - 1000], length=whole)
    with pytest.raises(InputError, match=LINK):
        load_model("albef")

    def from_where_it_is_asked(handler):
        if not (wanted := handler.headers["Range"]):
            return handler.send(bytes(whole))
        starts.append(start := int(wanted.removeprefix("bytes=").partition("-")[0]))
        handler.send(RETRIEVAL[start:], 206, headers={"Content-Range": f"bytes {start}-{whole - 1}/{whole}"})

    mirror.respond = from_where_it_is_asked
    load_model("albef")
    assert starts[0] > 0
    assert (downloads(folder), (folder / "flickr30k.pth").read_bytes()) == (["flickr30k.pth"], RETRIEVAL)


def test_a_stalled_download_ends(mirror, monkeypatch):
    monkeypatch.setattr(weight_downloads, "TIMEOUT_SECONDS", 0.05)
    mirror.respond = lambda _: time.sleep(0.5)
    with pytest.raises(InputError, match="timed out"):
        load_model("albef")


def test_with_no_network_the_message_gives_the_link(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("VLPROBUST_MIRROR", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(InputError, match=r"https://storage.*albef_snli_ve_lavis\.pt.*albef-lavis:FILE"):
            load_model("albef", "entailment")


def test_workers_share_one_download(mirror, folder):
    def slowly(handler):
        time.sleep(0.2)
        serve_checkpoint(handler)

    mirror.respond = slowly
    with ThreadPoolExecutor(3) as workers:
        models = list(workers.map(load_model, ["albef"] * 3))
    assert [model.image_size for model in models] == [64] * 3
    assert len(mirror.asked) == 1
    assert downloads(folder) == ["flickr30k.pth"]


def test_progress_is_shown(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    load_model("albef")
    assert "downloading flickr30k.pth" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "task", "kind", "message"),
    [
        ("tcl", "retrieval", InputError, "https://drive.google.com/.* tcl:FILE"),
        ("tcl", "entailment", UnsupportedTaskError, "https://pan.baidu.com/.* tcl:FILE"),
        ("tcl", "grounding", UnsupportedTaskError, "tcl has no released checkpoint for grounding"),
        ("albef-coco", "entailment", UnsupportedTaskError, "Use albef,"),
    ],
)
def test_what_cannot_be_downloaded_is_explained(mirror, name, task, kind, message):
    with pytest.raises(InputError, match=message) as raised:
        load_model(name, task)
    assert raised.type is kind
    assert mirror.asked == []
