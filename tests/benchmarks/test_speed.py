"""Speed beside the published procedures and beside the hardware's limit. Run these on a quiet machine."""

import copy
from dataclasses import replace

import open_clip
import pytest
import torch
import transformers
from torch.nn.functional import normalize

from pytest_vlprobust import Dataset, Question, Sample, evaluate, load_data
from pytest_vlprobust.data import Phrase
from pytest_vlprobust.data.images import open_image
from pytest_vlprobust.engine.prepared_model import PreparedModel, forget_galleries
from pytest_vlprobust.models.hf_detector import TransformersDetector
from pytest_vlprobust.models.hf_generative import TransformersGenerative
from pytest_vlprobust.models.loaders.albef_specs import random_albef
from pytest_vlprobust.perturbations.language_models import MASKED_LM, masked_language_model
from pytest_vlprobust.runtime.devices import DTYPES
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from tests.benchmarks import full_size, published
from tests.benchmarks.conftest import FLICKR
from tests.benchmarks.floors import matrix_rate
from tests.benchmarks.full_size import DEVICE, ON_GPU, seconds
from tests.models import generative_builders
from tests.models.dual_builders import clip_tokenizer

TWICE = 2
CLEAN = {"attack": "margin", "task": "classification", "eps": 0}


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    source = load_data(FLICKR if FLICKR.exists() else "sample")
    return full_size.write_photos(tmp_path_factory.mktemp("photos"), source, 1000 if ON_GPU else 16)


@pytest.fixture(scope="session")
def random_bert(tmp_path_factory, photos):
    return full_size.write_masked_lm(tmp_path_factory.mktemp("bert"), photos)


@pytest.fixture(scope="session")
def clip():
    return full_size.clip().to(DEVICE)


@pytest.fixture(scope="session")
def albef(random_bert):
    return random_albef(random_bert / "vocab.txt").to(DEVICE)


def first(data, images, captions=5):
    return replace(data, samples=[replace(sample, captions=sample.captions[:captions]) for sample in data[:images]])


def pixels_of(model, samples):
    return torch.stack([model.preprocess(open_image(sample.image)) for sample in samples]).to(DEVICE)


def side_by_side(model, data, captions, bert, parts, **options):
    """Seconds an image. `parts(model)` gives the published procedure its encoders."""
    pairs = [(sample, text.lower().strip(" .")) for sample in data for text in sample.captions[:captions]]
    pairs = pairs[: 40 if ON_GPU else published.BATCH]
    images, texts = pixels_of(model, [sample for sample, _ in pairs]), [text for _, text in pairs]
    encoders, proposer = parts(copy.deepcopy(model).to(DEVICE).requires_grad_()), masked_language_model(bert, DEVICE)
    ours = first(data, 512 if ON_GPU else 8 if captions == 1 else 4, captions)

    def run():
        forget_galleries()
        return evaluate(model, ours, attack="coattack", masked_lm=bert, **options)

    if ON_GPU:  # Its first kernels are slow to load.
        published.coattack(proposer, images[:4], texts[:4], **encoders)
        evaluate(model, first(data, 8, captions), attack="coattack", masked_lm=bert, **options)
    theirs = seconds(lambda: published.coattack(proposer, images, texts, **encoders)) / len(pairs) * captions
    result = run()
    mine = result.seconds / len(ours)
    return {"published": theirs, "ours": mine, "ratio": theirs / mine, "precision": result.provenance["precision"]}


@pytest.mark.real_weights
@pytest.mark.parametrize("captions", [1, 5])
def test_coattack_on_siglip(figures, siglip, flickr, captions):
    def parts(model):
        return {
            "of_images": lambda pixels: normalize(model.encode_image(pixels)),
            "of_texts": lambda texts: normalize(model.encode_text(texts)),
        }

    found = figures(lambda: side_by_side(siglip, flickr, captions, MASKED_LM, parts))
    assert found["ratio"] >= ({1: 7, 5: 20}[captions] if found["precision"] == "bf16" else TWICE)


@pytest.mark.parametrize("captions", [1, 5])
def test_coattack_on_clip(figures, clip, photos, random_bert, captions):
    tokenize = open_clip.get_tokenizer("ViT-B-16")

    def parts(model):
        return {
            "of_images": lambda pixels: normalize(model.encode_image(pixels)),
            "of_texts": lambda texts: model.model.encode_text(tokenize(texts).to(DEVICE), normalize=True),
        }

    assert figures(lambda: side_by_side(clip, photos, captions, str(random_bert), parts))["ratio"] >= TWICE


@pytest.mark.parametrize("target", ["multi", "uni"], ids=["eq6", "eq7"])
def test_coattack_on_albef(figures, albef, photos, random_bert, target):
    def parts(model):
        model = model.for_task("retrieval", padded=True)
        if target == "multi":
            return {
                "of_pairs": lambda pixels, texts: model.fuse(
                    model.image_tokens(pixels), *model.text_tokens(texts)
                ).flatten(1)
            }
        return {
            "of_images": lambda pixels: model.image_tokens(pixels)[:, 0],
            "of_texts": lambda texts: model.text_tokens(texts)[0][:, 0],
        }

    data = first(photos, 128 if ON_GPU else 4)
    assert figures(lambda: side_by_side(albef, data, 1, str(random_bert), parts, target=target))["ratio"] >= TWICE


def test_reranking(figures, albef, photos):
    data = first(photos, 128, 2) if ON_GPU else first(photos, 6, 3)
    captions = [text for sample in data for text in sample.captions]
    owners = [position for position, sample in enumerate(data) for _ in sample.captions]

    def measure():
        theirs, ours, images = {}, {}, pixels_of(albef, data)
        forget_galleries()
        session = PreparedModel(albef, data, Spec.parse({}), Run())
        with session.active():
            slow = seconds(
                lambda: theirs.update(published.recalls_one_query_at_a_time(albef, images, captions, owners))
            )
            quick = seconds(lambda: ours.update(session.clean_outcomes(session.task(("TR", "IR")))))
        hits = {kind: [each.rank == 0 for query, each in ours.items() if query.kind == kind] for kind in ("TR", "IR")}
        assert {f"{kind}@1": sum(found) / len(found) for kind, found in hits.items()} == theirs
        return {"published": slow, "ours": quick, "ratio": slow / quick, "recalls": theirs}

    assert figures(measure)["ratio"] >= (TWICE if ON_GPU else 1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["clip", "albef"])
def test_flickr30k_protocol(figures, request, photos, random_bert, name):
    model = request.getfixturevalue(name)

    def measure():
        forget_galleries()
        results, arguments = [], {"attack": "coattack", "gallery": "attacked", "masked_lm": str(random_bert)}
        whole = seconds(lambda: results.append(evaluate(model, photos, **arguments)))
        return {"seconds": whole, "of which crafting": results[0].seconds, "batch": results[0].provenance["batch_size"]}

    assert figures(measure)["seconds"] <= {"clip": 10, "albef": 100}[name]


@pytest.mark.gpu
def test_the_radius_of_a_thousand_images(figures, clip, photos):
    # Random weights would get no caption right, so each image's class is the one that they choose for it.
    named = replace(photos, class_names=load_data("sample").classes)
    guesses = evaluate(clip, replace(named, samples=[replace(each, label=named.classes[0]) for each in named]), **CLEAN)
    label_of = {query.sample: query.expected if query.right_clean else query.answer for query in guesses.queries}
    data = replace(named, samples=[replace(each, label=label_of[each.id]) for each in named])

    def measure():
        results = []
        whole = seconds(lambda: results.append(evaluate(clip, data, attack="radius", task="classification")))
        found = results[0]
        return {"seconds": whole, "right": found.metrics["accuracy"].right_clean, "median": 255 * found.radius}

    found = figures(measure)
    assert found["right"] >= 990
    assert found["seconds"] <= 60


def vit_step_operations(tokens, width=768, layers=12):
    """One forward pass, and the backward pass to the input, which for attention costs two forward passes."""
    return layers * (2 * 24 * tokens * width**2 + 3 * 4 * tokens**2 * width)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["clip", "albef"])
def test_gradient_steps_beside_the_matrix_rate(figures, request, monkeypatch, photos, name, compiled):
    model = request.getfixturevalue(name)
    monkeypatch.setattr("pytest_vlprobust.engine.crafting.WORTH_COMPILING_BYTES", 0 if compiled else float("inf"))
    count, steps = (256, 20) if ON_GPU else (4, 2)
    # Of CLIP's last layer, only the keys and values and the class token are computed.
    operations = vit_step_operations(197, layers=11 + 1 / 6) if name == "clip" else vit_step_operations(577)

    def measure():
        # The difference between a long and a short run leaves out all that is done once a batch.
        data, arguments = first(photos, count, 1), {"attack": "pgd", "target": "uni"}
        cold, short, long = (evaluate(model, data, steps=each, **arguments) for each in (1, 1, 1 + steps))
        rate = count * steps * operations / (long.seconds - short.seconds)
        limit = matrix_rate(DTYPES[long.provenance["precision"]])
        return {
            "TFLOP/s": rate / 1e12,
            "limit": limit / 1e12,
            "share": rate / limit,
            "warm-up": cold.seconds - short.seconds,
        }

    assert figures(measure)["share"] >= (0.45 if ON_GPU else 0.75)


@pytest.mark.real_weights
def test_pgd_beside_foolbox(figures, siglip):
    foolbox = pytest.importorskip("foolbox")
    data, steps = first(load_data("sample"), 8), 3

    def measure():
        result = evaluate(siglip, data, attack="pgd", task="classification", steps=steps)
        classifier = published.ZeroShot(copy.deepcopy(siglip).to(DEVICE), data)
        attack, model = foolbox.attacks.LinfPGD(steps=steps), foolbox.PyTorchModel(classifier, (0, 1), DEVICE)
        images = pixels_of(siglip, data)
        theirs = seconds(lambda: attack.run(model, images, classifier.labels, epsilon=2 / 255))
        rate = len(data) * steps * vit_step_operations(196) / result.seconds
        limit = matrix_rate(DTYPES[result.provenance["precision"]])
        return {
            "foolbox": theirs,
            "ours": result.seconds,
            "ratio": theirs / result.seconds,
            "share of limit": rate / limit,
        }

    assert figures(measure)["ratio"] >= TWICE


@pytest.mark.gpu
def test_a_generative_model_of_seven_billion_weights(figures, photos):
    """LLaVA-1.5's shape. With random weights nothing is said, so every image takes every step."""
    _, processor = generative_builders.llava()
    processor.image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336)
    processor.patch_size = 14
    config = transformers.LlavaConfig(image_token_index=generative_builders.IMAGE)
    with torch.device(DEVICE):
        weights = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model, size, steps = TransformersGenerative(weights, processor), weights.get_memory_footprint(), 10
    question = Question("What is this?", ("cat",))
    data = [Sample(each.id, open_image(each.image).resize((500, 375)), questions=[question]) for each in photos[:8]]

    def measure():
        torch.cuda.reset_peak_memory_stats()
        arguments = {"task": "vqa", "say": "The purple teapot", "attack": "pgd", "eps": "8/255"}
        short, long = (evaluate(model, Dataset(data), steps=each, **arguments) for each in (1, 1 + steps))
        each = (long.seconds - short.seconds) / len(data) / steps
        operations = 2 * 2 * (6.5e9 * (576 + 40) + 0.3e9 * 577)
        return {
            "seconds a gradient": each,
            "share": operations / each / matrix_rate(torch.bfloat16),
            "batch": long.provenance["batch_size"],
            "peak over the weights": torch.cuda.max_memory_allocated() / size,
        }

    assert figures(measure)["share"] >= 0.45


@pytest.mark.gpu
def test_a_detector_of_full_size(figures, photos):
    torch.manual_seed(0)
    weights = transformers.OwlViTForObjectDetection(transformers.OwlViTConfig())
    model = TransformersDetector(weights, clip_tokenizer(), transformers.OwlViTImageProcessor())
    data, steps = [replace(each, phrases=[Phrase("a dog", (0, 0, 99, 99))]) for each in photos[:128]], 20

    def measure():
        arguments = {"task": "grounding", "attack": "pgd"}
        _, short, long = (evaluate(model, Dataset(data), steps=each, **arguments) for each in (1, 1, 1 + steps))
        rate = len(data) * steps * vit_step_operations(577) / (long.seconds - short.seconds)
        return {"share": rate / matrix_rate(torch.bfloat16), "precision": long.provenance["precision"]}

    assert figures(measure)["share"] >= 0.45
