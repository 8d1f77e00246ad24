"""Small dual encoders of each library, with seeded random weights and no need of a network."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import open_clip
import sentencepiece
import torch
import transformers
from PIL import Image

import pytest_vlprobust
from pytest_vlprobust.models.hf_dual import TransformersDual
from pytest_vlprobust.models.open_clip_dual import OpenClipDual

PHOTOS = Path(pytest_vlprobust.__file__).parent / "data" / "sample" / "images"
TEXTS = [
    "A dog.",
    "Two men , one in a red hat , climb a steep hill above the sea .",
    "",
    "Café & 猫",
    "a long road " * 40,
]
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
VIT = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3}
TEXT = {"context_length": 24, "width": 32, "heads": 2, "layers": 3}
TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}


def timm_tower(name, pool, **options):
    return {"image_size": 32, "timm_model_name": name, "timm_pool": pool, "timm_model_kwargs": options}


OPEN_CLIP = {
    "vit": {"vision_cfg": VIT, "quick_gelu": True},
    "wide": {"vision_cfg": VIT | {"image_size": [24, 40], "pool_type": "avg"}, "custom_text": True},
    "resnet": {"vision_cfg": {"image_size": 64, "layers": [1, 2, 1, 1], "width": 8, "head_width": 16}},
    "siglip": {
        "vision_cfg": timm_tower("vit_base_patch16_siglip_224", "map", **TIMM_VIT),
        "text_cfg": TEXT | {"no_causal_mask": True, "pool_type": "last", "proj_bias": True},
        "custom_text": True,
    },
    "timm-token": {"vision_cfg": timm_tower("vit_base_patch16_clip_quickgelu_224", "token", **TIMM_VIT)},
    # Blocks and towers that the twin's own block cannot stand in for.
    "layer-scale": {"vision_cfg": VIT | {"ls_init_value": 0.5}, "text_cfg": TEXT | {"qk_norm": True}},
    "timm-qk-norm": {"vision_cfg": timm_tower("vit_base_patch16_224", "token", qk_norm=True, **TIMM_VIT)},
    "convnext": {"vision_cfg": timm_tower("convnext_atto", "", depths=[1, 1, 1, 1], dims=[8, 8, 16, 16])},
    "eva": {"vision_cfg": timm_tower("eva02_tiny_patch14_224", "token", **TIMM_VIT)},
}
KINDS = ["hf-clip", "hf-siglip", *OPEN_CLIP]


def photos():
    """Wide, tall, and smaller than any model's input."""
    cat, tower = (Image.open(PHOTOS / name).convert("RGB") for name in ("cat.jpg", "eiffelTower.jpg"))
    return [cat, tower.resize((201, 333)), cat.resize((19, 13))]


def randomised(model, seed=0):
    """Fresh models have zero biases and unit norms, which would hide a weight that was put in the wrong place."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.copy_(noise * tensor[0].numel() ** -0.5)
            else:
                tensor.copy_(noise * 0.1 + name.endswith(("weight", "running_var", "gamma")))
    return model.eval()


@cache
def simple_tokenizer(length=24):
    return open_clip.SimpleTokenizer(context_length=length)


@cache
def clip_tokenizer():
    """CLIP's real vocabulary, which open_clip ships."""
    simple = simple_tokenizer()
    names = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {names.get(token, token): index for token, index in simple.encoder.items()}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=list(simple.bpe_ranks))


@cache
def _sentencepiece_folder():
    folder = TemporaryDirectory()
    sentencepiece.SentencePieceTrainer.train(
        input=str(PHOTOS.parent / "labels.json"),
        model_prefix=f"{folder.name}/spiece",
        **{"vocab_size": 300, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2, "num_threads": 1},
    )
    return folder


def siglip_tokenizer(inputs=("input_ids",)):
    file = f"{_sentencepiece_folder().name}/spiece.model"
    return transformers.SiglipTokenizer(file, model_input_names=list(inputs))


def hf_parts(kind, size=(32, 32)):
    """The model, its tokenizer and its image processor."""
    vision = LAYERS | {"image_size": 32, "patch_size": 8}
    text = LAYERS | {"max_position_embeddings": 24}
    shape = {"height": size[0], "width": size[1]}
    if kind == "hf-clip":
        model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": max(size)}, crop_size=shape)
        return randomised(model), clip_tokenizer(), processor
    text |= {"vocab_size": 300, "bos_token_id": None, "eos_token_id": 1}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=vision))
    return randomised(model), siglip_tokenizer(), transformers.SiglipImageProcessor(size=shape)


def open_clip_folder(folder, kind, **preprocessing):
    """Write the config of an `open_clip:local-dir:` model, and return that model."""
    config = {"model_cfg": {"embed_dim": 32, "text_cfg": TEXT} | OPEN_CLIP[kind], "preprocess_cfg": preprocessing}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return randomised(open_clip.create_model(f"local-dir:{folder}", load_weights=False))


def adapter(kind):
    if kind.startswith("hf-"):
        return TransformersDual(*hf_parts(kind))
    with TemporaryDirectory() as folder:
        return OpenClipDual(open_clip_folder(Path(folder), kind), simple_tokenizer())


def embeddings(model, images=None, texts=TEXTS):
    """Of the images and then the texts, through the adapter."""
    with torch.no_grad():
        pixels = torch.stack([model.preprocess(image) for image in images or photos()])
        return torch.cat([model.encode_image(pixels), model.encode_text(texts)])


def transformers_embeddings(model, tokenizer, processor, images=None, texts=TEXTS, **options):
    """The same, as transformers' documentation has it."""
    length = model.config.text_config.max_position_embeddings
    tokens = tokenizer(texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    with torch.no_grad():
        seen = model.get_image_features(**processor(images or photos(), return_tensors="pt"), **options)
        return torch.cat([seen.pooler_output, model.get_text_features(**tokens).pooler_output])


def open_clip_embeddings(model, tokenizer, transform=None, images=None, texts=TEXTS):
    """The same, as open_clip's documentation has it."""
    config = open_clip.transform.PreprocessCfg(**model.visual.preprocess_cfg)
    transform = transform or open_clip.transform.image_transform_v2(config, is_train=False)
    with torch.no_grad():
        pixels = torch.stack([transform(image) for image in images or photos()])
        return torch.cat([model.eval().encode_image(pixels), model.encode_text(tokenizer(texts))])


def assert_same(actual, expected, tolerance=2e-5):
    """Row by row, relative to each row's length."""
    assert actual.shape == expected.shape
    assert actual.dtype == expected.dtype
    error = (actual - expected).flatten(1).double().norm(dim=1) / expected.flatten(1).double().norm(dim=1)
    assert error.max() < tolerance
