"""A built-in attack cannot change its results and keep its revision, which baselines rely on.

revisions.json holds what each revision does to a toy. A revision that is not there yet is added when this runs outside
CI. One that is there is never rewritten.
"""

import json
import os
from pathlib import Path
from statistics import fmean
from zlib import crc32

import pytest
import torch

from pytest_vlprobust import Dataset, Sample, evaluate
from pytest_vlprobust.attacks.named import pytest_vlp_attacks
from pytest_vlprobust.perturbations.images import IMAGE_CORRUPTIONS
from pytest_vlprobust.spec import Spec
from tests import toys

FILE = Path(__file__).parent / "revisions.json"
CAPTIONS = [
    "A large dog runs across the wet grass",
    "Two children sit on a wooden bench",
    "A man rides his red bicycle",
]
CASES = {name: {"attack": name} for name in pytest_vlp_attacks()} | {
    "auto, cut short": {"max_steps": 400},
    "auto, one target": {"targets": 1},
}
# Over a thousand random choices, the last bits of a sum would tip one.
CASES["square"]["queries"] = 12


class Smooth(toys.Linear):
    """Bent enough that each detail of a search shows, and smooth enough that the last bits of a sum do not."""

    images = 0

    def encode_image(self, images):
        self.images += len(images)
        return torch.tanh(super().encode_image(images))

    def encode_text(self, texts):
        words = [[crc32(word.encode()) % 60 + 4 for word in text.split()] for text in texts]
        return super().encode_text(texts) + torch.stack([self.meanings[each].mean(0) for each in words])


def cases():
    for name, arguments in CASES.items():
        needs_downloads = Spec.parse(arguments).build_attack().traits.helpers
        yield pytest.param(name, marks=[pytest.mark.real_weights] * bool(needs_downloads))


@pytest.mark.parametrize("name", list(cases()))
def test_an_attacks_results_change_only_with_its_revision(name):
    data = Dataset([Sample(str(n), toys.photo(n), (f"{text} {n}",)) for n, text in enumerate(CAPTIONS)])
    model = Smooth()
    result = evaluate(model, data, device="cpu", precision="fp32", batch_size=4, **CASES[name])
    found = {
        "margins": [query.margin for query in result.queries],
        "mean distance in levels": 255 * fmean(query.distance for query in result.queries),
        "texts": crc32(ascii([query.texts for query in result.queries]).encode()),
        "images seen": model.images,
    }
    key, known = f"{name}, revision {result.settings['revision']}", json.loads(FILE.read_text())
    if key not in known and not os.environ.get("CI"):
        known[key] = json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 5))
        FILE.write_text(
            "{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(known.items())) + "\n}\n"
        )
    advice = f"{name} no longer does what its revision did. Raise the revision, and say so in the changelog."
    expected = known[key]
    assert found["texts"] == expected["texts"], advice
    # Pillow's releases round differently, by a level.
    margin, levels = (0.05, 1) if name in IMAGE_CORRUPTIONS else (2e-3, 0)
    assert found["margins"] == pytest.approx(expected["margins"], abs=margin), advice
    distance = "mean distance in levels"
    assert found[distance] == pytest.approx(expected[distance], rel=0.01, abs=levels), advice
    # The checks on the model add a few, and are no part of the attack.
    assert found["images seen"] == pytest.approx(expected["images seen"], rel=0.03, abs=10), advice
