"""What the fused protocol promises, on ALBEF and on its twin."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import BertWordPieceTokenizer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from pytest_vlprobust.errors import UnsupportedTaskError
from tests import golden

IMAGES = golden.tensors("inputs")["images"]
CAPTIONS = golden.CAPTIONS["raw"]
VOCABULARY = (golden.FOLDER / "vocab.txt").read_text().split()


@pytest.fixture(scope="module")
def model():
    return golden.model("retrieval")


def pieces(model, text):
    return [VOCABULARY[index] for index in model.tokenize([text])[0][0]]


def match_gradient(model, pixels, scale=1.0):
    pixels = pixels.clone().requires_grad_()
    logits = model.match_logit(model.fuse_pooled(model.image_tokens(pixels), *model.text_tokens(CAPTIONS)))
    return torch.autograd.grad(scale * logits.sum(), pixels)[0].flatten() / scale


def gradcam_energy(model, pixels):
    states, mask = model.text_tokens(CAPTIONS)
    with sdpa_kernel(SDPBackend.MATH):
        fused, attention = model.fuse_with_attention(model.image_tokens(pixels), states.requires_grad_(), mask)
    (gradient,) = torch.autograd.grad(model.match_logit(fused[:, 0]).sum(), attention, create_graph=True)
    return (attention * gradient).square().sum()


def gradcam_gradient(model, pixels):
    pixels = pixels.clone().requires_grad_()
    return torch.autograd.grad(gradcam_energy(model, pixels), pixels)[0]


def test_each_image_goes_with_its_consecutive_texts(model):
    tokens, (states, mask) = model.image_tokens(IMAGES[:2]), model.text_tokens(CAPTIONS)
    one_each = tokens.repeat_interleave(3, 0)
    expected, expected_attention = model.fuse_with_attention(one_each, states, mask)
    assert_close(model.fuse(tokens, states, mask), expected)
    assert_close(model.fuse_pooled(tokens, states, mask), expected[:, 0])
    assert_close(model.fuse_with_attention(tokens, states, mask), (expected, expected_attention))
    with pytest.raises(ValueError, match="6 texts cannot be shared evenly among 4 images"):
        model.fuse(one_each[:4], states, mask)


def test_an_image_is_projected_once_and_the_last_layer_sees_only_the_class_token(model):
    last, shapes = model.text_encoder.encoder.layer[-1], []
    with (
        last.crossattention.self.key.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)),
        last.intermediate.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)),
    ):
        model.fuse_pooled(model.image_tokens(IMAGES[:2]), *model.text_tokens(CAPTIONS))
    assert shapes == [(2, 17, 32), (6, 1, 32)]


def test_padding_changes_nothing_and_a_view_leaves_the_model_alone(model):
    padded = model.for_task("retrieval", padded=True)
    tokens = model.image_tokens(IMAGES[:3])
    (short, short_mask), (long, long_mask) = model.text_tokens(CAPTIONS[:3]), padded.text_tokens(CAPTIONS[:3])
    assert (short.shape[1], long.shape[1]) == (11, 30)
    assert_close(model.fuse_pooled(tokens, short, short_mask), model.fuse_pooled(tokens, long, long_mask))
    assert padded.itm_head is model.itm_head


def test_gradcam_has_the_gradient_that_finite_differences_give(model):
    gradient = gradcam_gradient(model, IMAGES)
    step = 0.01 * gradient / gradient.norm()
    slope = (gradcam_energy(model, IMAGES + step) - gradcam_energy(model, IMAGES - step)) / 0.02
    assert slope.item() == pytest.approx(gradient.norm().item(), rel=0.01)


@pytest.mark.parametrize("family", ["albef", "albef-lavis"])
def test_a_literal_unk_is_the_only_special_token_that_a_caption_can_hold(family):
    model = golden.model("retrieval", family=family)
    assert pieces(model, "A [UNK] Dog.")[:4] == ["[CLS]", "a", "[UNK]", "dog"]
    assert not {"[PAD]", "[CLS]", "[SEP]"} & set(pieces(model, "a [PAD] [CLS] [SEP] dog")[1:-1])


@pytest.mark.parametrize("text", ["", " ", "a\tman\nin\x1fa\u00a0red", "CAF\u00c9 \u72d7dog \U0001f415", "dog" * 50])
def test_word_by_word_tokenising_equals_berts(model, text):
    bert = BertWordPieceTokenizer(str(golden.FOLDER / "vocab.txt"))
    assert pieces(model, text) == bert.encode(text).tokens[:-1]


def test_an_untruncated_text_still_fits_the_position_table(model):
    assert model.for_task("entailment").text_tokens(["snowboarders " * 30])[0].shape[1] == 48


def test_images_are_squashed_with_bicubic_on_eight_bits(model):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 90, 3), dtype=np.uint8))
    expected = torch.from_numpy(np.array(image.resize((64, 64), Image.Resampling.BICUBIC))).permute(2, 0, 1) / 255
    assert torch.equal(model.preprocess(image), expected)


def test_a_missing_head_says_so(model):
    with pytest.raises(UnsupportedTaskError, match="no cls_head"):
        model.entailment_logits(torch.zeros(1, 32))


def test_a_pickled_model_gives_the_same_numbers(model):
    expected = match_gradient(model, IMAGES)
    assert torch.equal(match_gradient(pickle.loads(pickle.dumps(model)), IMAGES), expected)


def test_image_and_fusion_passes_never_read_a_value():
    """Meta tensors hold none, so anything that would wait for a GPU raises."""
    model = golden.model("retrieval").to("meta")
    tokens, text = model.image_tokens(IMAGES.to("meta")), model.text_tokens(CAPTIONS)
    outputs = model.fuse(tokens, *text), model.fuse_pooled(tokens, *text), *model.fuse_with_attention(tokens, *text)
    assert all(output.is_meta for output in outputs)


CUDA = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-3), (torch.float16, 0.02), (torch.bfloat16, 0.15)])
def test_the_twin_follows_the_model_even_for_tiny_gradients(device, dtype, limit):
    model, pixels = golden.model("retrieval").to(device), IMAGES.to(device)
    before = match_gradient(model, pixels), gradcam_gradient(model, pixels)
    twin = model.for_search(dtype)
    seen = []
    twin.search_text.encoder.layer[-1].output.register_forward_hook(lambda *call: seen.append(call[-1].dtype))

    for expected, actual in zip(
        before, (match_gradient(twin, pixels, 1e-9), gradcam_gradient(twin, pixels)), strict=True
    ):
        assert (actual - expected).norm() / expected.norm() < limit
    tokens, (states, mask) = twin.image_tokens(pixels), twin.text_tokens(CAPTIONS)
    outputs = tokens, states, twin.fuse(tokens, states, mask), *twin.fuse_with_attention(tokens, states, mask)
    assert {output.dtype for output in outputs} == {torch.float32}
    assert seen[0] == dtype
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert_close(match_gradient(model, pixels), before[0])
