"""examples/harden.py, as a user runs it. Random weights test the wiring."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from pytest_vlprobust import craft, load_model
from tests.models.dual_builders import PHOTOS, hf_parts, photos

SCRIPT = str(Path(__file__).parents[1] / "examples" / "harden.py")


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [SCRIPT, *map(str, arguments)])
    with torch.random.fork_rng():
        runpy.run_path(SCRIPT, run_name="__main__")


def drift_under_attack(model):
    """How far an attack moves the embedding."""
    clean = torch.stack([model.preprocess(photo) for photo in photos()])

    def drift(images):
        return 1 - torch.cosine_similarity(model.encode_image(images), model.encode_image(clean))

    torch.manual_seed(0)
    return float(drift(craft(drift, clean, eps="16/255")).mean().detach())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hf-clip", "hf-siglip"])
def test_the_recipe_saves_an_adapter_that_hf_loads_and_that_an_attack_moves_less(kind, tmp_path, monkeypatch, capsys):
    for part in hf_parts(kind):
        part.save_pretrained(tmp_path / "stock")
    run(monkeypatch, tmp_path / "stock", PHOTOS, tmp_path / "hard", "--steps=40", "--eps=16/255", "--rate=0.02")
    assert "hardening: 100%" in capsys.readouterr().err
    stock, hardened = (load_model(f"hf:{tmp_path / name}") for name in ("stock", "hard"))
    assert drift_under_attack(hardened) < 0.9 * drift_under_attack(stock)
    assert hardened.encode_text(["a cat"]).equal(stock.encode_text(["a cat"]))


def test_a_folder_with_no_photos_is_refused(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="there are no photos in"):
        run(monkeypatch, "any", tmp_path, tmp_path / "out")
