"""`onnx:DIR`, on small random models in each published layout."""

import copy
import io
import json
import shutil
import sys
from functools import cache
from hashlib import sha256

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from torch.nn.functional import normalize

from pytest_vlprobust import evaluate
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models import load_model
from pytest_vlprobust.models.hf_dual import TransformersDual
from tests.models import onnx_exports
from tests.models.dual_builders import TEXTS, assert_same, clip_tokenizer, embeddings, hf_parts, photos, randomised

pytestmark = pytest.mark.slow

EXPORTERS = {
    "js": onnx_exports.export_transformers_js,
    "optimum": onnx_exports.export_optimum,
    "immich": onnx_exports.export_immich,
}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"


@cache
def parts(layout, kind):
    model, tokenizer, processor = hf_parts(f"hf-{kind}")
    if (layout, kind) == ("immich", "siglip"):  # immich needs a tokenizer.json, which SigLIP's own class does not save.
        pieces = tokenizer.sp_model
        scored = [(pieces.id_to_piece(index), pieces.get_score(index)) for index in range(len(pieces))]
        tokenizer = transformers.T5Tokenizer(vocab=scored, pad_token="</s>", model_input_names=["input_ids"])
    return model, tokenizer, processor


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    @cache
    def original(layout, kind):
        folder = tmp_path_factory.mktemp(layout)
        EXPORTERS[layout](*parts(layout, kind), folder)
        return folder

    return original


@pytest.fixture
def exported(originals, tmp_path):
    """A copy that the test may change."""
    return lambda layout, kind="clip": shutil.copytree(originals(layout, kind), tmp_path / f"{layout}-{kind}")


@pytest.fixture
def refused(capfd):
    def check(spec, message):
        capfd.readouterr()
        with pytest.raises(InputError, match=message):
            load_model(f"onnx:{spec}")
        assert capfd.readouterr() == ("", "")

    return check


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def move_weights_out(file):
    onnx.save(onnx.load(file), file, save_as_external_data=True, location=f"{file.name}_data")
    return file.with_name(f"{file.name}_data")


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@pytest.mark.parametrize("layout", ["js", "optimum"])
def test_embeddings_are_those_of_the_torch_model(exported, layout, kind):
    model, original = load_model(f"onnx:{exported(layout, kind)}"), TransformersDual(*parts(layout, kind))
    expected = embeddings(original)
    assert_same(embeddings(model), normalize(expected) if layout == "optimum" else expected)
    assert all(torch.equal(model.preprocess(image), original.preprocess(image)) for image in photos())
    assert list(map(model.as_read, TEXTS)) == list(map(original.as_read, TEXTS))
    assert (model.image_size, model.has_gradient, model.state_dict()) == (32, False, {})


@pytest.mark.parametrize(("kind", "batch"), [("clip", 1), ("siglip", 1), ("clip", 2)])
def test_immich_embeddings_are_those_of_the_torch_model(tmp_path, kind, batch):
    onnx_exports.export_immich(*parts("immich", kind), tmp_path, batch)
    model, original = load_model(f"onnx:{tmp_path}"), TransformersDual(*parts("immich", kind))
    pixels = torch.stack([model.preprocess(image) for image in photos()])
    cleaned = [text.translate(dict.fromkeys(b".,&")).lower() for text in TEXTS] if kind == "siglip" else TEXTS
    with torch.no_grad():
        assert_same(model.encode_image(pixels), normalize(original.encode_image(pixels)))
        assert_same(model.encode_text(TEXTS), normalize(original.encode_text(cleaned)))
    assert model.as_read(" A \n Dog!") == {"clip": "a dog !", "siglip": "a dog"}[kind]


@pytest.mark.parametrize(
    ("settings", "size", "resized", "corner"),
    [
        ({}, (111, 100), (35, 32), (1, 0)),
        ({}, (100, 123), (32, 39), (0, 3)),
        ({"resize_mode": "squash", "interpolation": "bilinear"}, (111, 100), (32, 32), (0, 0)),
    ],
)
def test_immich_resizes_as_its_server_does(exported, settings, size, resized, corner):
    folder, image = exported("immich"), photos()[0].resize(size)
    edit(folder / "visual/preprocess_cfg.json", **settings)
    expected = image.resize(resized, Image.BILINEAR if settings else Image.BICUBIC)
    expected = np.array(expected.crop((*corner, corner[0] + 32, corner[1] + 32)))
    assert torch.equal(load_model(f"onnx:{folder}").preprocess(image), torch.tensor(expected).permute(2, 0, 1) / 255)


def test_an_encoder_that_takes_raw_pixels_is_not_given_normalised_ones(exported):
    folder, original = exported("immich"), TransformersDual(*parts("immich", "clip"))
    expected = embeddings(load_model(f"onnx:{folder}"))
    onnx_exports.export(
        original,
        lambda raw: normalize(original.encode_image(raw.permute(0, 3, 1, 2).float() / 255)),
        {"image": torch.zeros(1, 32, 32, 3, dtype=torch.uint8)},
        ["embedding"],
        folder / "visual/model.onnx",
        dynamic=False,
    )
    assert_same(embeddings(load_model(f"onnx:{folder}")), expected)


def test_pixels_may_require_a_gradient(exported):
    pixels = torch.rand(2, 3, 32, 32, requires_grad=True)
    assert not load_model(f"onnx:{exported('js')}").encode_image(pixels).requires_grad


def test_each_half_of_a_single_file_runs_alone(exported):
    model = load_model(f"onnx:{exported('optimum')}")
    assert [each.name for each in model._vision.session.get_inputs()] == ["pixel_values"]
    assert [each.name for each in model._text.session.get_inputs()] == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("layout", EXPORTERS)
def test_variants_are_near_the_plain_model(exported, layout):
    folder = exported(layout, "siglip")
    onnx_exports.quantise(folder)
    onnx_exports.halve(folder, keep_io_types=layout == "js")
    plain = embeddings(load_model(f"onnx:{folder}"))
    for variant, tolerance in {"quantized": 0.1, "fp16": 0.01}.items():
        model = load_model(f"onnx:{folder}:{variant}")
        assert_same(embeddings(model), plain, tolerance)
        assert not torch.equal(embeddings(model), plain)


def test_a_quantised_embedding_does_not_depend_on_its_batch(exported):
    onnx_exports.quantise(folder := exported("js"))
    model = load_model(f"onnx:{folder}:quantized")
    assert torch.equal(embeddings(model)[[0, 3]], embeddings(model, photos()[:1], TEXTS[:1]))


def test_a_variant_is_taken_unasked_only_if_it_is_alone(exported, refused):
    plain = exported("optimum") / "model.onnx"
    folder = plain.parent
    refused(f"{folder}:int8", "no variant 'int8'. Choose from:\n  onnx:.*clip$")
    plain.rename(folder / "model_q4.onnx")
    assert "model_q4.onnx" in load_model(f"onnx:{folder}").files
    shutil.copy(folder / "model_q4.onnx", folder / "model_fp16.onnx")
    refused(folder, "several variants.*\n.*:fp16\n.*:q4")


def test_files_for_one_tower_come_before_one_for_both(exported):
    folder = exported("js")
    shutil.copy(exported("optimum") / "model.onnx", folder / "onnx")
    assert "onnx/model.onnx" not in load_model(f"onnx:{folder}").files


@pytest.mark.parametrize("layout", EXPORTERS)
def test_external_data_is_read_digested_and_pickled(exported, layout):
    folder = exported(layout, "siglip")
    expected = embeddings(load_model(f"onnx:{folder}"))
    for file in list(folder.rglob("*.onnx")):
        move_weights_out(file)
    model = load_model(f"onnx:{folder}")
    files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    assert vars(model)["files"] == {
        name: f"sha256:{sha256(file.read_bytes()).hexdigest()}" for name, file in files.items()
    }
    shutil.rmtree(folder)
    torch.save(model, saved := io.BytesIO())
    for each in (model, copy.deepcopy(model), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert_same(embeddings(each), expected)


def test_the_extra_is_named(monkeypatch, refused):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    refused("model", "needs onnxruntime. Install .* `onnx` extra")


def test_the_folder_must_hold_one_export(exported, refused, tmp_path):
    refused(tmp_path / "absent:fp16", "there is no folder .*absent\\.")
    refused(tmp_path, "holds no ONNX dual encoder")
    folder = exported("js")
    refused(folder / "onnx/text_model.onnx", "is a file")
    (folder / "model.onnx").touch()
    refused(folder, "holds exports in onnx/ and in the folder itself")


@pytest.mark.parametrize(
    ("layout", "pattern", "message"),
    [
        ("js", "onnx/vision_model.onnx", "the image encoder .* is missing"),
        ("js", "onnx/text_model.onnx", "the text encoder .* is missing"),
        ("js", "config.json", "has no model config"),
        ("js", "preprocessor_config.json", "has no preprocessor config"),
        ("js", "tokenizer*", "has no tokenizer"),
        ("js", "tokenizer.json", "tokenizer files are missing"),
        ("immich", "textual/model.onnx", "the text encoder .* is missing"),
        ("immich", "visual/preprocess_cfg.json", "has no preprocessor config"),
        ("immich", "textual/tokenizer.json", "has no tokenizer"),
    ],
)
def test_a_missing_file_is_named(exported, refused, layout, pattern, message):
    folder = exported(layout)
    for file in folder.glob(pattern):
        file.unlink()
    refused(folder, message)


@pytest.mark.parametrize("name", ["onnx/vision_model.onnx", "onnx/vision_model.onnx_data", "tokenizer.json"])
def test_a_damaged_file_is_named(exported, refused, name):
    folder = exported("js")
    move_weights_out(folder / "onnx/vision_model.onnx")
    whole = (folder / name).read_bytes()
    for content, message in {POINTER: "is a Git LFS pointer", whole[:999]: ".*cut short", b"": ".*cut short"}.items():
        (folder / name).write_bytes(content)
        refused(folder, f"{name} {message}")


def test_external_data_must_be_beside_the_graph(exported, refused):
    file = exported("optimum") / "model.onnx"
    move_weights_out(file).rename(file.parents[1] / "weights")
    refused(file.parent, "model.onnx_data, which is missing")
    model = onnx.load(file, load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = "../weights" if entry.key == "location" else entry.value
    file.write_bytes(model.SerializeToString())
    refused(file.parent, "outside its folder")


def test_an_operator_that_onnxruntime_lacks(exported, refused):
    file = exported("immich") / "visual/model.onnx"
    model = onnx.load(file)
    model.graph.node[-1].op_type = "Unheard"
    onnx.save(model, file)
    refused(file.parents[1], "onnxruntime cannot load .*Unheard")


@pytest.mark.parametrize(
    ("layout", "name", "changes", "message"),
    [
        ("js", "preprocessor_config.json", {"crop_size": 48}, "cannot take the preprocessor config's 48 x 48 images"),
        ("js", "config.json", {"model_type": "bert"}, "is of type 'bert'"),
        ("immich", "visual/preprocess_cfg.json", {"size": 48}, "48 x 48 images: its input is 3 x 32 x 32"),
        ("immich", "visual/preprocess_cfg.json", {"resize_mode": "longest"}, "unknown resize_mode"),
        ("immich", "config.json", {"text_cfg": {}}, "texts of 77 tokens: its input is 24"),
        ("immich", "textual/tokenizer_config.json", {"pad_token": "<none>"}, "lacks the pad_token"),
    ],
)
def test_configs_must_fit_the_encoders(exported, refused, layout, name, changes, message):
    folder = exported(layout)
    edit(folder / name, **changes)
    refused(folder, message)


@pytest.mark.parametrize("layout", ["js", "immich"])
def test_swapped_encoders(exported, refused, layout):
    folder = exported(layout)
    for file, content in zip(files := list(folder.rglob("*.onnx")), [f.read_bytes() for f in files[::-1]], strict=True):
        file.write_bytes(content)
    refused(folder, "is no image encoder.*swapped")


def test_towers_of_different_widths(exported, refused):
    folder = exported("immich")
    shutil.copy(exported("immich", "siglip") / "visual/model.onnx", folder / "visual")
    refused(folder, "of width 32, and .* of width 512")


def test_an_unprojected_output_of_the_same_width_is_not_taken(tmp_path, refused):
    model, *others = parts("js", "clip")
    model = randomised(transformers.CLIPModel(type(model.config).from_dict(model.config.to_dict(), projection_dim=32)))
    onnx_exports.export_transformers_js(model, *others, tmp_path)
    inputs, names = {"pixel_values": onnx_exports.examples(model)[0]}, ["last_hidden_state", "pooler_output"]
    file = tmp_path / "onnx/vision_model.onnx"
    onnx_exports.export(model, lambda pixels: model.vision_model(pixels)[:2], inputs, names, file)
    refused(tmp_path, "has no projected image embedding: it gives last_hidden_state, pooler_output")


def test_an_output_for_each_token_is_not_taken(exported, refused):
    folder = exported("immich")
    shutil.copy(exported("js") / "onnx/vision_model.onnx", folder / "visual/model.onnx")
    refused(folder, "has no pooled embedding")


@pytest.mark.parametrize(("layout", "place"), [("js", ""), ("immich", "textual")])
def test_a_tokenizer_with_too_many_ids(exported, refused, layout, place):
    folder = exported(layout, "siglip")
    clip_tokenizer().save_pretrained(folder / place)
    refused(folder, "cannot take the tokenizer's ids, which go up to 49407")


def test_a_gate_judges_the_export_with_the_originals_gradients(exported):
    model, original = load_model(f"onnx:{exported('js')}"), TransformersDual(*parts("js", "clip"))
    data = list(zip(photos(), TEXTS, strict=False))
    theirs, ours = (evaluate(each, data, attack="margin", k=2, surrogate=original) for each in (original, model))
    assert [query.clean_margin for query in ours.queries] == pytest.approx(
        [query.clean_margin for query in theirs.queries], abs=1e-4
    )
    assert [query.broken for query in ours.queries] == [query.broken for query in theirs.queries]
    assert any(query.margin < query.clean_margin for query in ours.queries)
    assert not ours.doubts
    other = evaluate(load_model(f"onnx:{exported('js', 'siglip')}"), data, attack="noise")
    assert other.provenance["weights"] != ours.provenance["weights"]
    with pytest.raises(InputError, match="has no gradient"):
        evaluate(model, data)
