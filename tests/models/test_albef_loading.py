"""Checkpoint files in every official layout, and those that must be refused."""

import argparse
import json
import shutil

import pytest
import torch

from pytest_vlprobust import InputError, load_model
from pytest_vlprobust.models.albef.config import AlbefConfig, read_config
from pytest_vlprobust.models.loaders.albef_specs import random_albef
from tests import golden

MANIFESTS = golden.FULL_FOLDER.with_name("manifests")
TOKEN_TYPES = "text_encoder.embeddings.token_type_embeddings.weight"
QUERY = "text_encoder.encoder.layer.3.crossattention.self.query.weight"


@pytest.fixture
def state():
    return torch.load(golden.FOLDER / "tiny_retrieval.pth", weights_only=True)


@pytest.fixture
def path(tmp_path, state):
    for name in ("config.json", "vocab.txt"):
        shutil.copy(golden.FOLDER / name, tmp_path)
    torch.save(state, tmp_path / "model.pth")
    return tmp_path / "model.pth"


def configure(path, section, **values):
    config = json.loads(path.with_name("config.json").read_bytes())
    config[section] = {key: value for key, value in (config[section] | values).items() if value is not None}
    path.with_name("config.json").write_text(json.dumps(config))


def as_training_dict(state):
    prefixed = {key.replace("text_encoder.", "text_encoder.bert."): value for key, value in state.items()}
    momentum = {key.replace(".", "_m.", 1): value + 1 for key, value in prefixed.items() if "." in key}
    training_only = {"image_queue": torch.ones(16, 8), "text_encoder.cls.predictions.bias": torch.ones(9)}
    return {"model": prefixed | momentum | training_only, "optimizer": {"state": {}}, "config": {"k": 1}, "epoch": 29}


@pytest.mark.parametrize(
    "layout",
    [
        lambda state: state,
        lambda state: {"model": state},
        lambda state: {f"module.{key}": value.double() for key, value in state.items()},
        as_training_dict,
    ],
    ids=["bare", "wrapped", "data-parallel", "pre-training"],
)
def test_every_layout_gives_the_same_weights(path, state, layout):
    torch.save(layout(state), path)
    generator = torch.get_rng_state()
    model = load_model(f"tcl:{path}")
    path.write_bytes(b"overwritten by the next epoch")

    torch.testing.assert_close(model.state_dict(), {key: state[key] for key in state if key != "temp"}, rtol=0, atol=0)
    assert not model.training
    assert torch.equal(torch.get_rng_state(), generator)


def test_tasks_follow_the_heads():
    assert load_model(golden.spec("retrieval"), "entailment").tasks == ("retrieval", "classification", "grounding")
    assert load_model(golden.spec("ve")).tasks == ("entailment",)


def test_the_image_size_is_the_checkpoints_own_unless_one_is_given(path):
    shutil.copy(golden.FOLDER / "tiny_pretrain_48px.pth", path)
    assert load_model(f"albef:{path}").image_size == 64
    configure(path, "vision", image_size=None)
    assert load_model(f"albef:{path}").image_tokens(torch.zeros(1, 3, 48, 48)).shape == (1, 10, 32)


def test_config_gives_the_rerank_depth_and_the_gradcam_layer(path):
    configure(path, "retrieval", k_test=5)
    configure(path, "grounding", block_num=3)
    model = load_model(f"albef:{path}")
    assert (model.rerank_depth, model.config.gradcam_layer) == (5, 3)
    path.with_name("config.json").write_text("{}")
    assert read_config(path.with_name("config.json"), AlbefConfig()) == AlbefConfig()


@pytest.mark.parametrize("key", [QUERY, "visual_encoder.pos_embed", "visual_encoder.norm.bias", "itm_head.weight"])
def test_a_missing_key_is_named(path, state, key):
    del state[key]
    torch.save(state, path)
    with pytest.raises(InputError, match=key):
        load_model(f"albef:{path}")


def test_a_lavis_file_is_pointed_to_its_conventions(path, state):
    del state[TOKEN_TYPES]
    torch.save(state, path)
    with pytest.raises(InputError, match="albef-lavis:"):
        load_model(f"albef:{path}")
    assert load_model(f"albef-lavis:{path}").rerank_adds_cosine


@pytest.mark.parametrize(
    ("section", "values", "message"),
    [
        ("vision", {"depth": 1}, r"not used \(visual_encoder.blocks.1.*config.json"),
        ("bert", {"intermediate_size": 64}, r"another shape \(text_encoder.encoder.layer.0.intermediate"),
        ("vision", {"heads": None}, r"vision.width \(32\) must be a multiple of vision.heads \(12\)"),
        ("vision", {"image_size": 70}, "must be a multiple of vision.patch_size"),
        ("vision", {"depth": "2"}, "vision.depth must be a positive integer, not '2'"),
        ("bert", {"hidden_act": "relu"}, "bert.hidden_act is 'relu'"),
        ("bert", {"vocab_size": 30522}, r"vocab.txt has \d+ tokens, but the model has 30522"),
        ("grounding", {"block_num": 1}, r"grounding.block_num \(1\)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(path, section, values, message):
    configure(path, section, **values)
    with pytest.raises(InputError, match=message):
        load_model(f"albef:{path}")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "there is no file"),
        (lambda path: path.write_bytes(b""), "cannot be read as weights"),
        (lambda path: path.write_bytes(path.read_bytes()[:100_000]), "cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: torch.save({"args": argparse.Action([], "x")}, path), r"argparse.Action\), and loading"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "1.6.*torch.save it again"),
        (lambda path: torch.save({"fc.weight": torch.ones(2)}, path), "not an ALBEF or TCL checkpoint"),
        (lambda path: torch.save([1, 2], path), "holds no state dict"),
        (lambda path: path.with_name("config.json").write_text("{"), "config.json as JSON"),
        (lambda path: path.with_name("vocab.txt").write_text("dog\n"), "not a BERT vocabulary"),
    ],
)
def test_a_bad_file_is_refused(path, spoil, message):
    spoil(path)
    with pytest.raises(InputError, match=message):
        load_model(f"albef:{path}")


def test_random_weights_follow_their_seed():
    config = read_config(golden.FOLDER / "config.json", AlbefConfig())
    first, again, other = (
        random_albef(golden.FOLDER / "vocab.txt", config, seed).encode_text(["a dog"]) for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)


def write_full_size(manifest, folder):
    """A checkpoint with a released file's keys and shapes. Each tensor repeats one number, so the file is small."""
    listed = json.loads((MANIFESTS / f"{manifest}.json").read_bytes())
    state = {
        key: torch.tensor(index if key in listed["int64_keys"] else index / 1024).expand(shape)
        for index, (key, shape) in enumerate(listed["shapes"].items())
    }
    torch.save(state if manifest.endswith("released") else {"model": state}, folder / "model.pth")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *map(str, range(30518))]
    (folder / "vocab.txt").write_text("\n".join(words))
    return listed, state


@pytest.mark.skipif(not MANIFESTS.exists(), reason="the key lists of the released checkpoints are absent")
@pytest.mark.parametrize("manifest", sorted(path.stem for path in MANIFESTS.glob("*.json")) or ["none"])
@pytest.mark.slow
def test_each_released_key_list_loads_at_full_size(tmp_path, manifest):
    listed, state = write_full_size(manifest, tmp_path)
    model = load_model(f"{manifest.split('_')[0].replace('lavis', 'albef-lavis')}:{tmp_path / 'model.pth'}")
    assert model.image_size == listed["image_size"]
    assert ("entailment" in model.tasks) == manifest.endswith("_ve") != ("retrieval" in model.tasks)
    assert len(model.state_dict()) == listed["key_count_by_role"]["inference"]
    for key, tensor in model.state_dict().items():
        source = state.get(key, state.get(key.replace("text_encoder.", "text_encoder.bert.")))
        assert (tensor.shape, tensor[(0,) * tensor.ndim]) == (source.shape, source[(0,) * tensor.ndim]), key
