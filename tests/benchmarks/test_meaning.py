"""Lists the swaps that `auto` makes, for a reader to judge whether each leaves its caption true."""

from dataclasses import replace

import pytest

from pytest_vlprobust import evaluate, load_model


@pytest.mark.parametrize("keep_meaning", [True, False], ids=["filtered", "unfiltered"])
def test_a_hundred_swaps(figures, flickr, keep_meaning):
    data = replace(flickr, samples=[replace(sample, captions=sample.captions[:3]) for sample in flickr[-120:-56]])

    def measure():
        result = evaluate(
            load_model("clip-vit"),
            data,
            eps=0,
            direction="IR",
            keep_meaning=keep_meaning,
            samples=None if keep_meaning else 40,
        )
        swapped = [query for query in result.queries if query.texts != query.clean_texts]
        swaps = [
            " ".join(
                old if old == new else f"[{old} > {new}]"
                for old, new in zip(before.split(), after.split(), strict=True)
            )
            for (before,), (after,) in ((query.clean_texts, query.texts) for query in swapped[:100])
        ]
        return {"ASR": result.asr, "swaps": swaps}

    assert len(figures(measure)["swaps"]) == 100
