"""Full-size models with seeded random weights, and Flickr-sized data, for timing with no network."""

import json
import random
import re
import time

import open_clip
import torch
import transformers

from pytest_vlprobust import load_data
from pytest_vlprobust.data.images import open_image
from pytest_vlprobust.models.blip import BlipRetrieval
from pytest_vlprobust.models.loaders.hub import load_tokenizer
from pytest_vlprobust.models.open_clip_dual import OpenClipDual
from pytest_vlprobust.perturbations.language_models import MASKED_LM
from pytest_vlprobust.runtime.devices import choose_device, synchronize

DEVICE = choose_device("auto")
ON_GPU = DEVICE.type == "cuda"
VOCABULARY_SIZE = 30522


def seconds(work):
    synchronize(DEVICE)
    started = time.perf_counter()
    work()
    synchronize(DEVICE)
    return time.perf_counter() - started


def clip(architecture="ViT-B-16-quickgelu"):
    torch.manual_seed(0)
    return OpenClipDual(open_clip.create_model(architecture), open_clip.get_tokenizer(architecture))


def blip():
    torch.manual_seed(0)
    config = transformers.BlipConfig(text_config={"num_attention_heads": 12}, vision_config={"initializer_range": 0.02})
    processor = transformers.BlipImageProcessor()
    return BlipRetrieval(transformers.BlipForImageTextRetrieval(config), load_tokenizer(MASKED_LM), processor)


def write_masked_lm(folder, data):
    """A BERT of the real size that knows the data's words, and proposes only those."""
    words = sorted(
        {word for sample in data for text in sample.captions for word in re.findall(r"\w+|\S", text.lower())}
    )
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    vocabulary = tokens + [f"[unused{number}]" for number in range(VOCABULARY_SIZE - len(tokens))]
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig())
    model.cls.predictions.bias.data[len(tokens) :] = -100
    model.save_pretrained(folder)
    transformers.BertTokenizer(vocab={token: index for index, token in enumerate(vocabulary)}).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    return folder


def write_photos(folder, data, count, captions=5):
    """`count` different JPEG files with different captions, cut and spliced from a smaller set."""
    rng, rows = random.Random(0), []
    words = [word for sample in data for text in sample.captions for word in text.split() if len(word) > 4]
    for number in range(count):
        sample, turn = data[number % len(data)], number // len(data)
        image = open_image(sample.image)
        image.crop((turn, turn, *image.size)).save(folder / f"{number}.jpg", quality=90)
        texts = [sample.captions[at % len(sample.captions)].split() for at in range(captions)]
        for text in texts if turn or len(sample.captions) < captions else ():
            text[rng.randrange(len(text))] = rng.choice(words)
        rows.append({"image": f"{number}.jpg", "caption": [" ".join(text) for text in texts]})
    (folder / "retrieval.json").write_text(json.dumps(rows))
    return load_data(folder / "retrieval.json")
