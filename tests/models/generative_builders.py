"""Tiny image-text-to-text models with seeded random weights, each with its family's real processor."""

import tokenizers
import torch
import transformers

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 280,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
CONTROL = ["<pad>", "<s>", "</s>", "<image>", "<boi>", "<eoi>", "<video>"]
IMAGE, BEGIN, END, VIDEO = 3, 4, 5, 6


def tokenizer(**named):
    """One token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({t: n for n, t in enumerate(CONTROL + alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        padding_side="left",
        extra_special_tokens={"image_token": "<image>", "video_token": "<video>", **named},
    )


def template(image):
    return (
        "<s>{% for part in messages[0].content %}{{ part.text if part.type == 'text' else '" + image + "' }}"
        "{% endfor %}{{ ' A:' if add_generation_prompt }}"
    )


def _llava_parts():
    config = {
        "vision_config": transformers.CLIPVisionConfig(**VISION),
        "text_config": transformers.LlamaConfig(**TEXT),
        "image_token_index": IMAGE,
    }
    processing = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    processing |= {"tokenizer": tokenizer(), "chat_template": template("<image>")}
    return config, processing, {"size": {"shortest_edge": 32}, "crop_size": SQUARE}


def llava():
    config, processing, sizes = _llava_parts()
    processor = transformers.LlavaProcessor(transformers.CLIPImageProcessor(**sizes), **processing)
    return transformers.LlavaConfig(**config), processor


def llava_next():
    (config, processing, sizes), grid = _llava_parts(), {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
    processor = transformers.LlavaNextProcessor(transformers.LlavaNextImageProcessor(**sizes, **grid), **processing)
    return transformers.LlavaNextConfig(**config, **grid), processor


def qwen2_vl():
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100}},
        vision_config={"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 4},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=BEGIN,
        vision_end_token_id=END,
    )
    return config, transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1600}),
        tokenizer(boi_token="<boi>", eoi_token="<eoi>"),
        transformers.Qwen2VLVideoProcessor(),
        chat_template=template("<boi><image><eoi>"),
    )


def gemma3():
    config = transformers.Gemma3Config(
        text_config=TEXT
        | {
            "head_dim": 16,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
            "tie_word_embeddings": False,
        },
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=BEGIN,
        eoi_token_index=END,
        tie_word_embeddings=False,
    )
    return config, transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size=SQUARE),
        tokenizer(boi_token="<boi>", eoi_token="<eoi>"),
        chat_template=template("<boi>"),
        image_seq_length=4,
    )


def paligemma():
    config = transformers.PaliGemmaConfig(
        text_config=TEXT | {"model_type": "gemma", "head_dim": 16, "tie_word_embeddings": False},
        vision_config=VISION | {"model_type": "siglip_vision_model", "vision_use_head": False},
        image_token_index=IMAGE,
        projection_dim=32,
        hidden_size=32,
        tie_word_embeddings=False,
    )
    images = transformers.SiglipImageProcessor(size=SQUARE, image_seq_length=16)
    return config, transformers.PaliGemmaProcessor(images, tokenizer())


FAMILIES = {each.__name__: each for each in (llava, llava_next, qwen2_vl, gemma3, paligemma)}


def build(family):
    config, processor = FAMILIES[family]()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        for name, weight in model.named_parameters():
            # Some projections start at zero, or so small that the image would not matter.
            if weight.dim() > 1 and ("projector" in name or "merger" in name):
                weight.data.normal_(0, 0.3)
    return model, processor


def saved(family, folder, **generation):
    model, processor = build(family)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"hf:{folder}"
