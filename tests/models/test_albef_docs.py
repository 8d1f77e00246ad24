"""The examples of docs/fused-models.md."""

import re
from pathlib import Path

import pytest
import torch

from pytest_vlprobust import Dataset, evaluate, load_model
from pytest_vlprobust.models.albef.config import LAVIS, AlbefConfig, read_config
from tests.models import own_fused
from tests.tiny import scenes

PAGE = (Path(__file__).parents[2] / "docs" / "fused-models.md").read_text(encoding="utf-8")


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.mark.parametrize("defaults", [AlbefConfig(), LAVIS])
def test_the_config_shown_holds_the_defaults(tmp_path, defaults):
    (tmp_path / "config.json").write_text(example("json"))
    assert read_config(tmp_path / "config.json", defaults) == defaults


def test_the_model_shown_is_the_one_tested():
    assert example("python") == Path(own_fused.__file__).read_text(encoding="utf-8")


@pytest.fixture
def model(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        torch.save(own_fused.OwnFusedModel().state_dict(), tmp_path / "weights.pt")
    return load_model(f"py:tests.models.own_fused:load:{tmp_path / 'weights.pt'}")


def test_the_model_shown_keeps_to_the_protocol(model):
    pixels = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    texts = ["a dog", "two cats asleep", "", "a café"]
    tokens, (states, mask) = model.image_tokens(pixels), model.text_tokens(texts)
    fused, attention = model.fuse_with_attention(tokens, states, mask)

    assert attention.shape == (4, 4, mask.shape[1], 17)
    assert model.encode_image(pixels).shape[1] == model.encode_text(texts).shape[1]
    assert model.entailment_logits(fused[:, 0]).shape == (4, 3)
    torch.testing.assert_close(fused[3, 0], model.fuse(tokens[1:], *model.text_tokens(texts[3:]))[0, 0])
    for gradient in torch.autograd.grad(model.match_logit(fused[:, 0]).sum(), [pixels, attention]):
        assert gradient.flatten(1).abs().sum(1).all()


@pytest.mark.parametrize("task", ["retrieval", "classification", "entailment", "grounding"])
def test_the_model_shown_can_be_attacked_on_every_task(model, task):
    """Its weights are random, so the data is small enough for some answers to be right by luck."""
    samples = scenes.dataset(3 if task in ("retrieval", "classification") else 6)
    result = evaluate(model, Dataset(list(samples)), task=task, attack="margin", eps="64/255")
    assert result.asr > 0
