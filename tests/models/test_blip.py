"""The BLIP adapter against transformers' own forward pass, on a tiny random model."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from transformers import BertTokenizer, BlipConfig, BlipForImageTextRetrieval, BlipImageProcessor

from pytest_vlprobust import InputError, load_model
from pytest_vlprobust.models.blip import BlipRetrieval
from tests import golden

CAPTIONS = [*golden.CAPTIONS["raw"][1:], "a [UNK] dog"]
PHOTOS = [Image.fromarray(pixels) for pixels in np.random.default_rng(0).integers(0, 256, (2, 40, 56, 3), np.uint8)]


def build(**text_options):
    vocabulary = {token: index for index, token in enumerate((golden.FOLDER / "vocab.txt").read_text().split())}
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
    config = BlipConfig(
        text_config={"vocab_size": len(vocabulary), "hidden_size": 32, **sizes, **text_options},
        vision_config={"image_size": 32, "patch_size": 8, "hidden_size": 48, **sizes},
        image_text_hidden_size=16,
    )
    original, generator = BlipForImageTextRetrieval(config).eval(), torch.Generator().manual_seed(0)
    for name, weight in original.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.data.normal_(float(is_gain), 0.2, generator=generator)
    return original, BertTokenizer(vocab=vocabulary), BlipImageProcessor(size={"height": 32, "width": 32})


@pytest.fixture(scope="module")
def parts():
    return build()


@pytest.fixture(scope="module")
def model(parts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blip")
    for part in parts:
        part.save_pretrained(folder)
    return load_model(f"hf:{folder}")


def logits_and_gradient(model):
    pixels = torch.stack([model.preprocess(photo) for photo in PHOTOS]).requires_grad_()
    logits = model.match_logit(model.fuse_pooled(model.image_tokens(pixels), *model.text_tokens(CAPTIONS)))
    return logits, torch.autograd.grad(logits.sum(), pixels)[0]


def test_scores_and_gradients_equal_those_of_transformers(parts, model):
    original, tokenizer, processor = parts
    text = tokenizer(CAPTIONS, padding=True, return_tensors="pt", return_token_type_ids=False)
    normalized = processor(PHOTOS, return_tensors="pt")["pixel_values"].requires_grad_()
    fused = original(pixel_values=normalized.repeat_interleave(3, 0), **text)
    unimodal = original(pixel_values=normalized, use_itm_head=False, **text)
    (gradient,) = torch.autograd.grad(fused.itm_score[:, 1].sum(), normalized)

    pixels = torch.stack([model.preprocess(photo) for photo in PHOTOS])
    close = {"atol": 1e-4, "rtol": 1e-4}
    assert_close(logits_and_gradient(model), (fused.itm_score[:, 1], gradient / model.pixel_std), **close)
    assert_close(model.fuse(model.image_tokens(pixels), *model.text_tokens(CAPTIONS)), fused.question_embeds, **close)
    assert_close(model.encode_image(pixels) @ model.encode_text(CAPTIONS).T, unimodal.itm_score, **close)
    assert_close(model.text_encoder_tokens(CAPTIONS)[0], unimodal.question_embeds, **close)
    assert model.for_task("retrieval", padded=True).text_tokens(["a dog"])[1].shape == (1, 35)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_the_twin_follows_the_model(model, dtype, limit):
    _, expected = logits_and_gradient(model)
    twin = model.for_search(dtype)
    assert len(twin.visual_encoder.encoder.layers) == 1, "the image blocks were not converted"
    assert (logits_and_gradient(twin)[1] - expected).norm() / expected.norm() < limit
    assert torch.equal(logits_and_gradient(model)[1], expected)


def test_it_can_be_pickled(model):
    assert_close(logits_and_gradient(pickle.loads(pickle.dumps(model))), logits_and_gradient(model))


def test_a_text_tower_that_would_ignore_the_image_is_refused():
    with pytest.raises(InputError, match="is_decoder=True"):
        BlipRetrieval(*build(is_decoder=False))
