"""`radius` against the best radii known, and beside tuned FMN and PDPGD, and in L2 beside DDN."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean, geometric_mean

import pytest

from pytest_vlprobust import load_model
from tests import tiny
from tests.benchmarks.minimum_norm import Peer, Queries, best_known, mean_radius
from tests.tiny import scenes

RELEASED = {"siglip": "siglip", "siglip2": "siglip2", "clip": "clip-vit"}
DIRECTIONS = {"TR": {"direction": "TR"}, "IR": {"direction": "IR"}}
# Each set of queries, with its first Flickr photo. The number of challenges was chosen after seeing "siglip-IR-seen".
# The search was tuned on no other.
SETS = {f"{name}-{kind}": 0 for name in RELEASED for kind in DIRECTIONS}
SETS |= {"siglip-IR": 128, "siglip2-TR": 64, "siglip-IR-seen": 64}
# The best of 7 to 11 settings each, on the sample set and on other scenes.
TUNED = {
    "released": {
        "fmn": {
            "\N{GREEK SMALL LETTER ALPHA}_init": 1.0,
            "\N{GREEK SMALL LETTER ALPHA}_final": 0.1,
            "\N{GREEK SMALL LETTER GAMMA}_init": 0.2,
        },
        "pdpgd": {
            "primal_lr": 0.002,
            "primal_lr_decrease": 0.03,
            "dual_ratio_init": 3e4,
            "dual_lr": 0.5,
            "dual_ema": 0.5,
        },
    },
    "defended": {
        "fmn": {"\N{GREEK SMALL LETTER ALPHA}_init": 30.0, "\N{GREEK SMALL LETTER GAMMA}_init": 0.1},
        "pdpgd": {"primal_lr": 0.04, "primal_lr_decrease": 0.05, "dual_ratio_init": 300, "dual_lr": 0.3},
    },
}
# PDPGD is slow on SigLIP, and far behind.
STEPS_OF_PEERS = defaultdict(lambda: (25, 50, 100), {("siglip", "pdpgd"): (25, 50)})
# Its defaults, but off the 8-bit grid as ours is, and from a start near SigLIP's radii.
DDN = {"steps": 200, "levels": None, "init_norm": 0.2}


def with_one_caption(data, first, count):
    # In lower case, which SigLIP 2 was trained on.
    chosen = data[first : first + count]
    return replace(data, samples=[replace(each, captions=(each.captions[0].lower(),)) for each in chosen])


def query_sets(name, flickr, count=None):
    if name == "defended":
        model, data = load_model(tiny.ROBUST), with_one_caption(scenes.dataset(150, seed=78), 0, 150)
        kinds = DIRECTIONS | {"classes": {"task": "classification"}}
        return [Queries(f"{name}-{kind}", model, data, each | {"eps": "32/255"}, 100) for kind, each in kinds.items()]
    model = load_model(RELEASED[name])
    return [
        Queries(label, model, with_one_caption(flickr, first, 64), DIRECTIONS[label.split("-")[1]], count or 12)
        for label, first in SETS.items()
        if label.startswith(f"{name}-")
    ]


def peer(queries, name, steps):
    options = TUNED["defended" if queries.name.startswith("defended") else "released"][name]
    return queries.once(
        f"{name}, {steps} steps", Peer(name, options | {"steps" if name == "fmn" else "num_steps": steps})
    )


@pytest.mark.parametrize("name", [*RELEASED, "defended"])
def test_the_default_is_near_the_best_known(figures, flickr, name):
    def compare(queries):
        peer(queries, "fmn", 100)
        queries.once("radius, 100 steps", steps=100)
        default = queries.keep("radius", queries.measure())
        assert not default["doubts"]
        best = best_known(queries.known.values())
        ratios = [radius / best[sample] for sample, radius in default["radii"].items()]
        found = {"radius": mean_radius([default]), "over the best": geometric_mean(ratios), "worst": max(ratios)}
        return found | {"queries": len(ratios), "gradients": default["gradients"]}

    unseen = [queries for queries in query_sets(name, flickr) if not queries.name.endswith("-seen")]
    for found in figures(lambda: {queries.name: compare(queries) for queries in unseen}).values():
        assert found["over the best"] <= 1.1
        assert found["worst"] <= 1.5


@pytest.mark.parametrize("name", ["siglip", "defended"])
def test_half_the_gradients_of_the_peers(figures, flickr, name):
    def point(runs, samples=None):
        return fmean(run["gradients"] for run in runs), round(mean_radius(runs, samples), 3)

    def curves():
        sets = [each for each in query_sets(name, flickr, 6) if each.name != "siglip-IR"]
        ours = [[queries.descent(steps) for queries in sets] for steps in (10, 11, 12, 22, 45)]
        samples = [run["radii"] for run in ours[0]]
        return {"radius": [point(runs) for runs in ours]} | {
            each: [
                point([peer(queries, each, steps) for queries in sets], samples) for steps in STEPS_OF_PEERS[name, each]
            ]
            for each in ("fmn", "pdpgd")
        }

    found = figures(curves)
    for gradients, radius in found["fmn"] + found["pdpgd"]:
        assert any(ours <= gradients / 2 and reached <= radius for ours, reached in found["radius"])


def test_l2_beside_ddn(figures, flickr, siglip):
    def compare():
        data = with_one_caption(flickr, 192, 64)
        sets = [
            Queries(f"siglip-l2-{kind}", siglip, data, each | {"norm": "l2"}, 4) for kind, each in DIRECTIONS.items()
        ]
        theirs = [queries.once("ddn, 200 steps", Peer("ddn", DDN)) for queries in sets]
        ours = [queries.keep("radius", queries.measure()) for queries in sets]
        assert not any(run["doubts"] for run in ours)
        runs = {"radius": ours, "cut": [queries.descent(45) for queries in sets], "ddn": theirs}
        return {name: (fmean(run["gradients"] for run in each), mean_radius(each)) for name, each in runs.items()}

    found = figures(compare)
    assert max(found["radius"][1], found["cut"][1]) <= 1.1 * found["ddn"][1]
    assert found["cut"][0] <= found["ddn"][0] / 4
