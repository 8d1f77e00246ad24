"""How much each attack breaks on real SigLIP. These take hours on a CPU: set BENCHMARK_CACHE to a folder to resume."""

import os
from math import comb
from statistics import fmean

import pytest

from pytest_vlprobust import evaluate, load_model
from pytest_vlprobust.attacks import Inputs
from pytest_vlprobust.runtime.model_input_images import as_pixels
from tests import tiny
from tests.tiny import scenes

IMAGES = 100
# Fewer images are a subset of more, so what a slow attack leaves standing here, it leaves standing among all.
IMAGES_BESIDE_AUTO = {"coattack": 24, "sga": 8}
FEW_STEPS = {"auto, 2 steps": {"attack": "auto", "max_steps": 2}, "coattack": {"attack": "coattack"}}


def attack(model, data, **arguments):
    return evaluate(model, data, **{"samples": IMAGES, "cache_dir": os.environ.get("BENCHMARK_CACHE")} | arguments)


def counts(result):
    """Broken, and right when clean."""
    return {name: (result.metrics[name].broken, result.metrics[name].right_clean) for name in result.gated}


def broken(found):
    return sum(count for count, _ in found.values())


def standing(result, name):
    return result.metrics[name].right_clean - result.metrics[name].broken


def test_auto_at_one_level(figures, siglip, flickr):
    def measure():
        auto = attack(siglip, flickr, attack="auto", eps="1/255", words=0)
        found = {"auto": counts(auto), "stages": auto.stages, "doubts": auto.doubts}
        for name, count in IMAGES_BESIDE_AUTO.items():
            other = attack(siglip, flickr, attack=name, eps="1/255", words=0, samples=count)
            found[name] = counts(other)
            found[f"standing, auto on all : {name} on some"] = [
                (standing(auto, m), standing(other, m)) for m in auto.gated
            ]
        return found

    assert all(count >= 0.99 * right for count, right in figures(measure)["auto"].values())


def test_time_of_a_few_steps_of_auto_beside_coattack(figures, siglip, flickr):
    def measure():
        common = {"eps": "2/255", "words": 0, "samples": 8}
        return {name: evaluate(siglip, flickr, **common | each).seconds for name, each in FEW_STEPS.items()}

    found = figures(measure)
    assert found["auto, 2 steps"] <= found["coattack"] / 2


def test_a_few_steps_of_auto_beside_coattack(figures, siglip, flickr):
    found = figures(
        lambda: {name: counts(attack(siglip, flickr, eps="2/255", words=0, **each)) for name, each in FEW_STEPS.items()}
    )
    assert found["auto, 2 steps"]["TR@1"][0] >= 0.95 * found["coattack"]["TR@1"][0]


class Together:
    """Vanilla is the two single attacks side by side, so their witnesses need not be crafted again."""

    def __init__(self, images, texts):
        self.images, self.texts = images, texts

    def run(self, problem):
        ids = [problem.task.data[case.sample].id for case in problem.cases]
        images, texts = ({query.sample: query.witness for query in each.queries} for each in (self.images, self.texts))
        pixels = as_pixels([images[sample].image for sample in ids], problem.images.device)
        return Inputs(pixels, [texts[sample].texts for sample in ids])


def test_the_papers_order_of_attacks(figures, siglip, flickr_one_caption):
    def measure():
        results = {name: attack(siglip, flickr_one_caption, attack=name) for name in ("bert-attack", "coattack", "pgd")}
        both = Together(results["pgd"], results["bert-attack"])
        results["vanilla"] = attack(siglip, flickr_one_caption, attack=both)
        return {name: counts(result) for name, result in results.items()}

    found = {name: broken(each) for name, each in figures(measure).items()}
    assert found["coattack"] > found["vanilla"] > max(found["pgd"], found["bert-attack"])


@pytest.mark.parametrize(
    ("precision", "changed"), [("bf16", "image"), ("int8", "image"), ("int8", "text")], ids=lambda value: value
)
def test_lower_precision_is_no_weaker(figures, siglip, flickr, flickr_one_caption, precision, changed):
    def measure():
        data, settings = flickr, {"attack": "coattack", "eps": "2/255", "words": 0}
        if changed == "text":
            data, settings = flickr_one_caption, {"attack": "bert-attack"}
        lower = attack(siglip, data, precision=precision, **settings)
        full = attack(siglip, data, precision="fp32", **settings)
        assert lower.provenance["precision"] == precision
        lead = dict.fromkeys((query.sample for query in full.queries), 0)
        for one, other in zip(full.queries, lower.queries, strict=True):
            lead[one.sample] += one.broken - other.broken
        weaker, stronger = sum(each > 0 for each in lead.values()), sum(each < 0 for each in lead.values())
        differing = weaker + stronger
        chance = sum(comb(differing, n) for n in range(weaker, differing + 1)) / 2**differing
        images = {"images where it broke fewer": weaker, "more": stronger, "sign test p, one-sided": chance}
        falls = {
            f"mean fall of the margin, {name}": fmean(query.clean_margin - query.margin for query in result.queries)
            for name, result in (("fp32", full), (precision, lower))
        }
        return {"fp32": counts(full), precision: counts(lower)} | images | falls

    assert figures(measure)["sign test p, one-sided"] > 0.05


@pytest.mark.parametrize("task", ["retrieval", "entailment", "grounding"])
def test_the_papers_order_on_the_small_trained_model(figures, task):
    model, data = load_model(tiny.PLAIN), scenes.dataset(100, seed=21)
    names = ("bert-attack", "pgd", "vanilla", "coattack")
    found = figures(lambda: {name: counts(evaluate(model, data, attack=name, task=task, samples=40)) for name in names})
    text, image, both, together = (broken(found[name]) for name in names)
    assert min(both, together) > max(text, image)
    assert together > both or task == "retrieval"
