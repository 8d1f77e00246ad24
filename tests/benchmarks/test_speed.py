"""Speed beside the published procedures and beside the hardware's limit. Run these on a quiet machine."""

import copy
from dataclasses import replace

import open_clip
import pytest
import torch
from torch.nn.functional import normalize

from pytest_vlprobust import evaluate, load_data
from pytest_vlprobust.data.images import open_image
from pytest_vlprobust.engine.prepared_model import PreparedModel, forget_galleries
from pytest_vlprobust.models.loaders.albef_specs import random_albef
from pytest_vlprobust.perturbations.language_models import MASKED_LM, masked_language_model
from pytest_vlprobust.runtime.devices import DTYPES
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from tests.benchmarks import full_size, published
from tests.benchmarks.conftest import FLICKR
from tests.benchmarks.floors import matrix_rate
from tests.benchmarks.full_size import DEVICE, ON_GPU, seconds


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

    figures(lambda: side_by_side(siglip, flickr, captions, MASKED_LM, parts))


@pytest.mark.parametrize("captions", [1, 5])
def test_coattack_on_clip(figures, clip, photos, random_bert, captions):
    tokenize = open_clip.get_tokenizer("ViT-B-16")

    def parts(model):
        return {
            "of_images": lambda pixels: normalize(model.encode_image(pixels)),
            "of_texts": lambda texts: model.model.encode_text(tokenize(texts).to(DEVICE), normalize=True),
        }

    figures(lambda: side_by_side(clip, photos, captions, str(random_bert), parts))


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
    figures(lambda: side_by_side(albef, data, 1, str(random_bert), parts, target=target))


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

    figures(measure)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["clip", "albef"])
def test_flickr30k_protocol(figures, request, photos, random_bert, name):
    model = request.getfixturevalue(name)

    def measure():
        forget_galleries()
        results, arguments = [], {"attack": "coattack", "gallery": "attacked", "masked_lm": str(random_bert)}
        whole = seconds(lambda: results.append(evaluate(model, photos, **arguments)))
        return {"seconds": whole, "of which crafting": results[0].seconds, "batch": results[0].provenance["batch_size"]}

    figures(measure)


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

    figures(measure)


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

    figures(measure)
