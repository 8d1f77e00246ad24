"""The released checkpoints: which one serves a task, and where it is."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_vlprobust.errors import InputError, UnsupportedTaskError
from pytest_vlprobust.files import cache_home
from pytest_vlprobust.models.albef.config import LAVIS, AlbefConfig
from pytest_vlprobust.models.loaders.albef_checkpoints import read_tensors
from pytest_vlprobust.models.loaders.weight_downloads import download

HOST = "https://storage.googleapis.com"
MIRROR_VARIABLE = "VLPROBUST_MIRROR"
_ALBEF = "sfr-pcl-data-research/ALBEF"
_LAVIS = "sfr-vision-language-research/LAVIS/models/ALBEF"
_TCL_LINK = "https://drive.google.com/file/d/1eHinvFP7TnZYAL2Ft-M8rPott7mpVN2R/view"
_COATTACK_LINK = "https://pan.baidu.com/s/1hHkSBgv23rx0zSywBXwwWA?pwd=iqvp"
_RETRIEVAL = ("retrieval", "classification")


@dataclass(frozen=True)
class Release:
    location: str
    tasks: tuple[str, ...]
    config: AlbefConfig
    notes: tuple[str, ...] = ()

    def fetch(self) -> Path:
        """The file, which is downloaded the first time."""
        host = os.environ.get(MIRROR_VARIABLE, "").rstrip("/") or HOST
        path = cache_home() / "checkpoints" / self.location.rpartition("/")[2]
        otherwise = (
            f"Fetch {HOST}/{self.location} another way and name it as "
            f"{'albef-lavis' if self.config.lavis else 'albef'}:FILE, or set {MIRROR_VARIABLE} to a mirror."
        )
        return download(f"{host}/{self.location}", path, read=read_tensors, otherwise=otherwise)


RELEASES = {
    "albef": (
        Release(f"{_ALBEF}/flickr30k.pth", _RETRIEVAL, AlbefConfig()),
        Release(f"{_ALBEF}/refcoco.pth", ("grounding",), AlbefConfig()),
        Release(
            f"{_LAVIS}/albef_snli_ve_lavis.pt",
            ("entailment",),
            LAVIS,
            notes=("These are LAVIS's SNLI-VE weights: ALBEF's authors released none for entailment.",),
        ),
    ),
    "albef-coco": (Release(f"{_ALBEF}/mscoco.pth", _RETRIEVAL, replace(AlbefConfig(), rerank_depth=256)),),
    "tcl": (),
}


def find_release(name: str, task: str) -> Release:
    for release in RELEASES[name]:
        if task in release.tasks:
            return release
    if name == "tcl" and task in _RETRIEVAL:
        raise InputError(
            f"TCL's checkpoints have no direct link. Fetch them from {_TCL_LINK} and name one as tcl:FILE."
        )
    if name == "tcl" and task == "entailment":
        advice = f"Co-Attack's authors share theirs at {_COATTACK_LINK}: name it as tcl:FILE."
    else:
        advice = f"Use albef, or name your own as {name.removesuffix('-coco')}:FILE."
    raise UnsupportedTaskError(f"{name} has no released checkpoint for {task}. {advice}")
