"""Each adapter computes what its library's own pipeline computes."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import open_clip
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.models import load_model
from pytest_vlprobust.models.hf_dual import TransformersDual
from pytest_vlprobust.models.open_clip_dual import OpenClipDual
from tests.models import dual_builders as build
from tests.models.dual_builders import TEXTS, assert_same, embeddings

MAIN_KINDS = ["hf-clip", "hf-siglip", "vit", "resnet", "siglip"]


@pytest.fixture(scope="module", params=MAIN_KINDS)
def model(request):
    return build.adapter(request.param)


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize("kind", ["hf-clip", "hf-siglip"])
def test_transformers_models_match_their_pipeline(kind, size):
    parts = build.hf_parts(kind, size)
    model = TransformersDual(*parts)
    assert model.image_size == (32 if size == (32, 32) else size)
    assert_same(embeddings(model), build.transformers_embeddings(*parts, interpolate_pos_encoding=size != (32, 32)))


@pytest.mark.parametrize("options", [{"do_normalize": False}, {"rescale_factor": 1 / 127.5}, {"image_mean": 0.25}])
def test_a_processors_own_arithmetic_is_followed(options):
    model, tokenizer, _ = build.hf_parts("hf-siglip")
    parts = model, tokenizer, transformers.SiglipImageProcessorPil(size={"height": 32, "width": 32}, **options)
    assert_same(embeddings(TransformersDual(*parts)), build.transformers_embeddings(*parts))


def test_a_mask_is_passed_where_the_tokenizer_gives_one():
    model, _, processor = build.hf_parts("hf-siglip")
    parts = model, build.siglip_tokenizer(["input_ids", "attention_mask"]), processor
    expected = build.transformers_embeddings(*parts)
    assert_same(embeddings(TransformersDual(*parts)), expected)
    assert_same(embeddings(TransformersDual(*parts).for_search(torch.float32)), expected)


def test_old_clip_configs_pool_at_the_largest_id():
    parts = build.hf_parts("hf-clip")
    parts[0].config.text_config.eos_token_id = parts[0].text_model.eos_token_id = 2
    assert_same(
        embeddings(TransformersDual(*parts), texts=TEXTS[:2]), build.transformers_embeddings(*parts, texts=TEXTS[:2])
    )


def test_a_processor_with_no_fixed_size_is_refused():
    model, tokenizer, _ = build.hf_parts("hf-clip")
    with pytest.raises(InputError, match="varying size"):
        TransformersDual(model, tokenizer, transformers.CLIPImageProcessor(do_center_crop=False))


@pytest.mark.parametrize(
    ("kind", "resize_mode"),
    [("vit", "shortest"), ("wide", "shortest"), ("wide", "longest"), ("resnet", "shortest"), ("siglip", "squash")],
)
def test_open_clip_models_match_their_pipeline(tmp_path, kind, resize_mode):
    library = build.open_clip_folder(tmp_path, kind, resize_mode=resize_mode, mean=[0.2, 0.4, 0.6])
    model = OpenClipDual(library.train(), build.simple_tokenizer())
    for texts in (TEXTS, TEXTS[:2]):  # Only the short ones are cut.
        actual = embeddings(model, texts=texts)
        assert_same(actual, build.open_clip_embeddings(library, build.simple_tokenizer(), texts=texts))


@pytest.mark.parametrize(
    ("name", "architecture"), [("clip-vit", "ViT-B-16-quickgelu"), ("clip-cnn", "RN101-quickgelu")]
)
@pytest.mark.slow
def test_openai_names_match_open_clip_at_full_size(name, architecture, tmp_path, monkeypatch):
    """With seeded random weights in the place of the download."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        library, _, transform = open_clip.create_model_and_transforms(architecture)
    if name == "clip-cnn":  # Its residual branches start at zero.
        for key, weight in library.state_dict().items():
            if key.endswith("bn3.weight"):
                weight.fill_(0.3)
    torch.save(library.state_dict(), file := tmp_path / "weights.pt")
    asked = []

    def download(repository, *_, **__):
        asked.append(repository)
        return file

    monkeypatch.setattr("pytest_vlprobust.models.loaders.open_clip_checkpoints._download_weights", download)
    monkeypatch.setattr("pytest_vlprobust.models.loaders.hub._answers", lambda _: False)
    few = {"images": build.photos()[:1], "texts": TEXTS[:2]}
    expected = build.open_clip_embeddings(library, open_clip.get_tokenizer(architecture), transform, **few)
    assert_same(embeddings(load_model(name), **few), expected)
    assert asked == [
        {"clip-vit": "timm/vit_base_patch16_clip_224.openai", "clip-cnn": "timm/resnet101_clip.openai"}[name]
    ]
    file.unlink()


def test_preprocessing_gives_unnormalised_8_bit_pixels(model):
    colour = torch.tensor([255, 128, 0])
    flat = model.preprocess(Image.new("RGB", (50, 70), tuple(colour.tolist())))
    assert torch.equal(flat, (colour / 255).view(3, 1, 1).expand(3, model.image_size, model.image_size))
    for image in [*build.photos(), build.photos()[0].convert("L")]:
        pixels = model.preprocess(image)
        assert pixels.shape == flat.shape
        assert torch.equal(pixels, (pixels * 255).round().clamp(0, 255) / 255)


def test_the_statistics_are_each_models_own_buffers():
    clip, siglip = (dict(build.adapter(kind).named_buffers()) for kind in ("hf-clip", "hf-siglip"))
    torch.testing.assert_close(clip["pixel_mean"], torch.tensor(open_clip.OPENAI_DATASET_MEAN).view(3, 1, 1))
    torch.testing.assert_close(clip["pixel_std"], torch.tensor(open_clip.OPENAI_DATASET_STD).view(3, 1, 1))
    assert siglip["pixel_mean"].tolist() == siglip["pixel_std"].tolist() == [[[0.5]]] * 3


def test_threads_preprocess_alike(model):
    images = build.photos() * 6
    with ThreadPoolExecutor(6) as pool:
        assert all(map(torch.equal, pool.map(model.preprocess, images), map(model.preprocess, images), strict=True))


def test_the_gradient_reaches_the_pixels(model):
    pixels = model.preprocess(build.photos()[0])[None].requires_grad_()
    (gradient,) = torch.autograd.grad(model.encode_image(pixels)[0, 0], pixels)
    step = 1e-4 * gradient.sign()
    rise = (model.encode_image(pixels + step) - model.encode_image(pixels - step))[0, 0].item()
    assert rise > 0
    assert rise == pytest.approx(2 * (gradient * step).sum().item(), rel=0.05)


def test_an_embedding_does_not_depend_on_its_batch(model):
    images = build.photos()
    together = embeddings(model)
    for index, image in enumerate(images):
        assert_same(embeddings(model, [image], [TEXTS[index]]), together[[index, len(images) + index]])


@pytest.mark.parametrize("kind", ["hf-clip", "vit"])
def test_a_causal_tower_stops_at_the_last_end_token(kind):
    model, lengths = build.adapter(kind), []
    embedding = model.model.token_embedding if kind == "vit" else model.model.text_model.embeddings.token_embedding
    embedding.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    model.encode_text(["a dog", "a big red dog"])
    assert lengths == [6]


def test_adapters_can_be_pickled(model):
    assert torch.equal(embeddings(pickle.loads(pickle.dumps(model))), embeddings(model))


def test_a_pickle_needs_no_file_of_this_machine(tmp_path):
    library, tokenizer, processor = build.hf_parts("hf-siglip")
    tokenizer.save_pretrained(tmp_path)
    model = TransformersDual(library, transformers.SiglipTokenizer.from_pretrained(tmp_path), processor)
    (tmp_path / "spiece.model").unlink()
    assert torch.equal(pickle.loads(pickle.dumps(model)).encode_text(TEXTS), model.encode_text(TEXTS))


@pytest.mark.real_weights
def test_both_copies_of_the_released_siglip_agree_with_their_libraries_and_each_other():
    few = {"images": build.photos()[:2], "texts": ["A cat, close up.", "The Eiffel Tower"]}
    name = "google/siglip-base-patch16-224"
    processor = transformers.AutoProcessor.from_pretrained(name)
    parts = transformers.AutoModel.from_pretrained(name), processor.tokenizer, processor.image_processor
    first = embeddings(load_model("siglip"), **few)
    assert_same(first, build.transformers_embeddings(*parts, **few))
    del parts

    second = embeddings(load_model("open_clip:hf-hub:timm/ViT-B-16-SigLIP"), **few)
    folder = "local-dir:" + snapshot_download("timm/ViT-B-16-SigLIP", allow_patterns=["*.json", "*.safetensors"])
    library, transform = open_clip.create_model_from_pretrained(folder)
    assert_same(second, build.open_clip_embeddings(library, open_clip.get_tokenizer(folder), transform, **few))

    # The libraries differ in the last bit of the resize, and in whether GELU is approximated.
    assert torch.cosine_similarity(first, second).min() > 0.999
    assert (first[:2] @ first[2:].T).argmax(1).tolist() == [0, 1]


@pytest.mark.real_weights
def test_the_released_clip_vit_agrees_with_open_clip():
    try:
        library, transform = open_clip.create_model_from_pretrained("ViT-B-16-quickgelu", "openai")
    except RuntimeError as error:
        pytest.skip(f"open_clip itself cannot fetch OpenAI's weights: {error}")
    few = {"images": build.photos()[:2], "texts": ["A cat, close up.", "The Eiffel Tower"]}
    expected = build.open_clip_embeddings(library, open_clip.get_tokenizer("ViT-B-16-quickgelu"), transform, **few)
    model = load_model("clip-vit")
    assert_same(embeddings(model, **few), expected)
    assert_same(embeddings(model.for_search(torch.float32), **few), expected)
