"""Released SmolVLM and OWL-ViT on Flickr photos, checked with plain transformers code."""

import json
import resource
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from torch.nn import functional

from pytest_vlprobust import evaluate, load_data, load_model
from pytest_vlprobust.data.images import open_image
from pytest_vlprobust.models.loaders.specs import ALIASES
from pytest_vlprobust.tasks.answer_grading import grader_for
from tests.benchmarks.conftest import FLICKR
from tests.benchmarks.full_size import DEVICE, seconds
from tests.models.test_generative import plainly_generated
from tests.tasks.test_detection import our_picks, picked_by_transformers

pytestmark = pytest.mark.real_weights
SMOLVLM, OWLVIT = (ALIASES[name].removeprefix("hf:") for name in ("smolvlm", "owlvit"))
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
ONE_LEVEL = {"task": "vqa", "eps": "1/255", "words": 0}


@pytest.fixture(scope="module")
def asked(flickr):
    rows = json.loads(Path(__file__).with_name("flickr_questions.json").read_text())["questions"]
    by_name = {Path(sample.image).name: sample.image for sample in flickr}
    return load_data([row | {"image": str(by_name[row["image"]])} for row in rows], task="vqa")


def plain_smolvlm(dtype="auto", **options):
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype).to(DEVICE)
    return model.requires_grad_(False), transformers.AutoProcessor.from_pretrained(SMOLVLM, **options)


def grader_of(data, query):
    return grader_for(data[data.position_of[query.sample]].questions[query.index])


def prompt_of(grader):
    return f"{grader.asked(grader.question.text)}\n{grader.instruction}"


def still_wrong(result, data, folder, **options):
    """How many witnesses get a wrong answer from plain code, once saved as PNG files."""
    (model, processor), count = plain_smolvlm(**options), 0
    for query in filter(lambda query: query.broken, result.queries):
        Image.fromarray(query.witness.image.transpose(1, 2, 0)).save(folder / "witness.png")
        grader = grader_of(data, query)
        tokens, _ = plainly_generated(model, processor, Image.open(folder / "witness.png"), prompt_of(grader), 20)
        count += not grader.is_right(processor.decode(tokens, skip_special_tokens=True))
    return count


class Counted:
    """Counts the gradients that a generative model is asked for."""

    def __init__(self, model):
        self.count, self.layer = 0, model.model.lm_head

    def __enter__(self):
        self.hook = self.layer.register_full_backward_pre_hook(self.add)
        return self

    def add(self, layer, gradients):
        self.count += len(gradients[0])

    def __exit__(self, *error):
        self.hook.remove()


def test_smolvlm_at_one_level(figures, asked, tmp_path):
    def measure():
        with Counted(model := load_model("smolvlm")) as gradients:
            result = evaluate(model, asked, **ONE_LEVEL)
        kinds = [(type(grader_of(asked, query)).__name__, query) for query in result.queries]
        return {
            "questions": len(result.queries),
            "right": Counter(kind for kind, query in kinds if query.right_clean),
            "broken": Counter(kind for kind, query in kinds if query.broken),
            "to a valid answer": Counter(kind for kind, query in kinds if query.broken and query.is_valid),
            "wrong in plain code": still_wrong(result, asked, tmp_path, **ONE_TILE),
            "gradients": gradients.count,
            "seconds": result.seconds,
            "answers": [(query.expected, query.clean_answer, query.answer) for query in result.queries],
        }

    found = figures(measure)
    assert found["wrong in plain code"] == found["broken"].total() >= 0.95 * found["right"].total()


def test_smolvlm_with_its_tiles(figures, asked, tmp_path):
    """Run it alone, for the peak of memory."""
    three = replace(asked, samples=[replace(each, questions=each.questions[:1]) for each in asked[:3]])

    def measure():
        result = evaluate(f"hf:{SMOLVLM}", three, **ONE_LEVEL)
        return {
            "right": result.metrics["accuracy"].right_clean,
            "broken": result.metrics["accuracy"].broken,
            "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
            "seconds": result.seconds,
            "wrong in plain code": still_wrong(result, three, tmp_path),
        }

    found = figures(measure)
    assert found["wrong in plain code"] == found["broken"] == found["right"] > 0
    assert found["peak GB"] < 12


def published_apgd(model, processor, photo, grader, eps):
    """One run as in Robust CLIP: 100 steps on the resized image, raising the true answer's cross-entropy."""
    from pyautoattack.autopgd_base import APGDAttack

    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt_of(grader)}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[photo], return_tensors="pt").to(DEVICE)
    length = inputs["input_ids"].shape[1]
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=20)

    def minus_cross_entropy(pixels):
        logits = model(input_ids=ids, pixel_values=2 * pixels[None] - 1).logits[0, length - 1 : -1]
        loss = functional.cross_entropy(logits, ids[0, length:])
        return torch.stack([0 * loss, loss])[None]

    attack = APGDAttack(minus_cross_entropy, n_iter=100, eps=eps, seed=0, device=DEVICE)
    attack.init_hyperparam(clean := (inputs["pixel_values"][0] + 1) / 2)
    with torch.enable_grad():
        found = attack.attack_single_run(clean, torch.zeros(1, dtype=torch.long, device=DEVICE), x_init=clean)[0]
    tokens = model.generate(**{**inputs, "pixel_values": 2 * found[None] - 1}, do_sample=False, max_new_tokens=20)
    return not grader.is_right(processor.decode(tokens[0, length:], skip_special_tokens=True))


def test_beside_the_published_apgd(figures, asked):
    pytest.importorskip("pyautoattack")
    by_kind = {
        type(grader_for(each)): replace(sample, questions=[each]) for sample in asked[:3] for each in sample.questions
    }
    three = replace(asked, samples=[replace(sample, id=str(at)) for at, sample in enumerate(by_kind.values())])

    def measure():
        ours, results, broken = load_model("smolvlm"), [], []
        mine = seconds(lambda: results.append(evaluate(ours, three, **ONE_LEVEL)))
        right = [query for query in results[0].queries if query.right_clean]
        photos = [open_image(three[three.position_of[query.sample]].image) for query in right]
        model, processor = plain_smolvlm(torch.float32, **ONE_TILE)
        runs = zip(photos, (grader_of(three, query) for query in right), strict=True)
        theirs = seconds(lambda: broken.extend(published_apgd(model, processor, *each, 1 / 255) for each in runs))
        return {
            "right": len(right),
            "broken": {"auto": sum(query.broken for query in right), "APGD": sum(broken)},
            "seconds": {"auto, all of evaluate": mine, "auto": results[0].seconds, "APGD": theirs},
        }

    found = figures(measure)
    assert found["broken"]["auto"] >= found["broken"]["APGD"] > 0
    assert 20 * found["seconds"]["auto, all of evaluate"] <= found["seconds"]["APGD"]


def test_a_dictated_text(figures, asked):
    ten = replace(asked, samples=[replace(each, questions=each.questions[:1]) for each in asked[-10:]])

    def measure():
        with Counted(model := load_model("smolvlm")) as gradients:
            result = evaluate(model, ten, task="vqa", say="The purple teapot sings at noon", eps="8/255", words=0)
        said, steps = [query.answer for query in result.queries if query.broken], gradients.count / len(ten)
        return {"said": said, "mean steps": steps, "stages": result.stages, "seconds": result.seconds}

    found = figures(measure)
    assert len(found["said"]) >= 9
    assert found["mean steps"] <= 30


def test_owlvit(figures, flickr):
    phrases = load_data(FLICKR.with_name("grounding.json"))
    data = replace(phrases, samples=[replace(each, phrases=each.phrases[:1]) for each in phrases[-36:]])

    def measure():
        model = transformers.OwlViTForObjectDetection.from_pretrained(OWLVIT)
        processor, ours = transformers.AutoProcessor.from_pretrained(OWLVIT), load_model("owlvit")
        picks = our_picks(ours, data)
        theirs = {each.id: picked_by_transformers(model, processor, each)[0] for each in data}
        result = evaluate(ours, data, task="grounding", eps="2/255", words=0)
        return {
            "images": len(data),
            "same picks": sum(picks[name, 0] == pytest.approx(box, abs=0.51) for name, box in theirs.items()),
            "right": result.metrics["accuracy"].right_clean,
            "broken": result.metrics["accuracy"].broken,
            "stages": result.stages,
            "seconds": result.seconds,
        }

    found = figures(measure)
    assert found["same picks"] == found["images"]
    assert found["broken"] >= 0.95 * found["right"] >= 19
