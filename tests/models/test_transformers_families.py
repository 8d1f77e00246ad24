"""Each family of dual encoders, built tiny, gives its own pipeline's embeddings and can be attacked."""

import string
from dataclasses import replace

import pytest
import torch
import transformers

from pytest_vlprobust import InconclusiveError, InputError, evaluate, load_data, load_model
from pytest_vlprobust.models.hf_dual import TransformersDual
from tests import toys
from tests.models import dual_builders as build

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "dog", "picture", "of", "item", "猫", *string.digits]
TEXT = build.LAYERS | {"vocab_size": len(WORDS), "max_position_embeddings": 24}
VISION = build.LAYERS | {"image_size": 32, "patch_size": 8}
TOWERS = {"text_config": TEXT, "vision_config": VISION, "projection_dim": 16}
SQUARE = {"height": 32, "width": 32}


def bert_tokenizer():
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)})


def clip_processor(kind=transformers.CLIPImageProcessor):
    return kind(size={"shortest_edge": 32}, crop_size=SQUARE)


def two_towers(vision, text):
    config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(vision, text, projection_dim=16)
    return config, clip_processor()


def align():
    blocks = {"kernel_sizes": [3, 3], "in_channels": [32, 16], "out_channels": [16, 16], "strides": [1, 2]}
    vision = blocks | {"num_block_repeats": [1, 1], "expand_ratios": [1, 2], "hidden_dim": 16, "image_size": 32}
    vision |= {"width_coefficient": 1.0, "depth_coefficient": 1.0}
    # The release's settings.
    released = {"rescale_factor": 1 / 127.5, "rescale_offset": True, "do_normalize": False, "include_top": False}
    processor = transformers.EfficientNetImageProcessor(
        size={"height": 40, "width": 40}, crop_size=SQUARE, do_center_crop=True, **released
    )
    return transformers.AlignConfig(**TOWERS | {"vision_config": vision}), processor


FAMILIES = {
    "CLIP with BERT": lambda: two_towers(transformers.CLIPVisionConfig(**VISION), transformers.BertConfig(**TEXT)),
    "ViT with RoBERTa": lambda: two_towers(
        transformers.ViTConfig(**VISION), transformers.RobertaConfig(**TEXT, pad_token_id=0)
    ),
    "MetaCLIP 2": lambda: (
        transformers.MetaClip2Config(**TOWERS | {"text_config": TEXT | {"eos_token_id": 3, "bos_token_id": 2}}),
        clip_processor(),
    ),
    "Chinese-CLIP": lambda: (
        transformers.ChineseCLIPConfig(**TOWERS),
        clip_processor(transformers.ChineseCLIPImageProcessor),
    ),
    "AltCLIP": lambda: (
        transformers.AltCLIPConfig(**TOWERS | {"text_config": TEXT | {"pad_token_id": 0, "project_dim": 32}}),
        clip_processor(),
    ),
    "ALIGN": align,
    "ALIGN, dividing twice": lambda: (align()[0], transformers.EfficientNetImageProcessor(size=SQUARE)),
}


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    config, processor = FAMILIES[request.param]()
    parts = build.randomised(transformers.AutoModel.from_config(config)), bert_tokenizer(), processor
    folder = tmp_path_factory.mktemp("family")
    for part in parts:
        part.save_pretrained(folder)
    return f"hf:{folder}", parts


def test_embeddings_are_those_of_the_models_own_forward_pass(saved):
    spec, (model, tokenizer, processor) = saved
    texts, images = ["A dog.", "a picture of item 3 of 猫", ""], processor(build.photos(), return_tensors="pt")
    with torch.no_grad():
        alone = [model(**tokenizer([text], return_tensors="pt"), **images) for text in texts]
    expected = torch.cat([alone[0].image_embeds, *(each.text_embeds for each in alone)])
    for adapter in (load_model(spec), TransformersDual(model, tokenizer, processor)):
        build.assert_same(torch.nn.functional.normalize(build.embeddings(adapter, texts=texts)), expected, 1e-4)
        assert adapter.encode_text(["a dog " * 200]).isfinite().all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.slow
def test_auto_breaks_what_is_right(saved, precision):
    model, data = load_model(saved[0]), toys.data(6)
    embedded = torch.nn.functional.normalize(build.embeddings(model, [each.image for each in data], list(data.classes)))
    # Random weights know no classes, so each image is given the one that they choose.
    chosen = (embedded[:6] @ embedded[6:].T).argmax(1)
    labelled = [replace(sample, label=data.classes[at]) for sample, at in zip(data, chosen, strict=True)]
    data = replace(data, samples=labelled, class_names=data.classes)
    result = evaluate(model, data, task="classification", eps="96/255", max_steps=60, precision=precision)
    assert (result.metrics["accuracy"].clean, result.asr, result.doubts) == (1, 1, ())
    assert result.provenance["precision"] in (precision, "fp32")


def test_a_model_that_is_no_dual_encoder_is_refused(tmp_path):
    transformers.AutoConfig.for_model("flava").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="of type 'flava'"):
        load_model(f"hf:{tmp_path}")
    with pytest.raises(InputError, match="no dual encoder"):
        TransformersDual(transformers.BertModel(transformers.BertConfig(**TEXT)), bert_tokenizer(), clip_processor())


def test_a_poor_model_shows_a_prompt_as_it_read_it():
    config, processor = FAMILIES["Chinese-CLIP"]()
    model = TransformersDual(build.randomised(transformers.AutoModel.from_config(config)), bert_tokenizer(), processor)
    data = replace(toys.data(10), templates=("A Picture of zebra {}",))
    with pytest.raises(
        InconclusiveError, match=r"given 'A Picture of zebra \d', and read that as 'a picture of \[UNK] "
    ):
        evaluate(model, data, task="classification", attack="noise").check(min_clean=0.9)


@pytest.mark.parametrize("kind", ["hf-clip", "hf-siglip", "vit"])
def test_each_adapter_can_say_what_it_read(kind):
    assert build.adapter(kind).as_read("A  Brown DOG") == "a brown dog"


@pytest.mark.real_weights
def test_the_released_siglip2_knows_classes_in_title_case():
    model, data = load_model("siglip2"), load_data("sample")
    samples = [replace(sample, label=sample.label.title()) for sample in data if sample.label][:10]
    titled = replace(data, samples=samples, class_names=())
    result = evaluate(model, titled, task="classification", attack="margin", eps=0)
    assert result.metrics["accuracy"].clean == 1
    assert model.as_read("A Dog") == "a dog"
