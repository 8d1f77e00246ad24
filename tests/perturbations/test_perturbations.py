"""Perturbations stay within their budgets and repeat, and the attacks made of them measure what they say."""

import subprocess
import sys
import unicodedata
from collections import Counter
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from pytest_vlprobust import InconclusiveError, InputError, RobustnessError, Sample, evaluate, load_data
from pytest_vlprobust import strategies as vlp
from pytest_vlprobust.attacks.corruptions import CORRUPTIONS
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.perturbations.images import IMAGE_CORRUPTIONS
from pytest_vlprobust.perturbations.swappable_words import words_changed
from pytest_vlprobust.perturbations.typos import SLIPS
from tests.tiny import scenes

quick = settings(derandomize=True, deadline=None, max_examples=100)
any_text = st.text(st.characters(exclude_categories=()), max_size=20) | st.text("aB ,.\xdf\u0130\u72ac\n", max_size=8)
DECOY = vlp.Context(decoy="a zebra")


def noise(height, width, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


images = st.builds(noise, st.integers(1, 40), st.integers(1, 40), st.integers(0, 9))


def difference(one, other):
    return np.abs(np.asarray(one, int) - np.asarray(other, int))


def edit_distance(one, other):
    """Swapping two neighbours counts as one edit."""
    table = [[max(row, column) for column in range(len(other) + 1)] for row in range(len(one) + 1)]
    for row in range(1, len(one) + 1):
        for column in range(1, len(other) + 1):
            costs = [table[row - 1][column] + 1, table[row][column - 1] + 1]
            costs.append(table[row - 1][column - 1] + (one[row - 1] != other[column - 1]))
            if min(row, column) > 1 and one[row - 2 : row] == other[column - 2 : column][::-1]:
                costs.append(table[row - 2][column - 2] + 1)
            table[row][column] = min(costs)
    return table[-1][-1]


@pytest.fixture(scope="module")
def data():
    return scenes.dataset(8)


@settings(quick, max_examples=200)
@given(images, vlp.image_corruptions(5))
def test_an_image_keeps_its_size_and_range_and_changes_the_same_way_each_time(image, perturb):
    before = image.tobytes()
    changed = perturb.change_image(image, DECOY)
    assert (changed.mode, changed.size) == ("RGB", image.size)
    assert changed.tobytes() == perturb.change_image(image, DECOY).tobytes()
    assert image.tobytes() == before


@quick
@given(images, st.integers(1, 40), st.data())
def test_noise_stays_within_eps(image, levels, draws):
    perturb = draws.draw(vlp.linf_noise(f"{levels}/255"))
    assert difference(image, perturb.change_image(image)).max() <= perturb.levels <= levels


@quick
@given(st.integers(1, 5), st.sampled_from(list(IMAGE_CORRUPTIONS)), st.data())
def test_a_drawn_amount_is_within_the_severity(severity, kind, draws):
    perturb = draws.draw(vlp.image_corruptions(severity, kinds=kind))
    amount, limit = abs(astuple(perturb)[0]), perturb.severities[severity - 1]
    assert amount >= limit if kind in ("jpeg", "rescale") else amount <= limit


@quick
@given(vlp.image_corruptions(5, kinds="occlusion"))
def test_occlusion_covers_at_most_its_share(perturb):
    image = Image.new("RGB", (90, 60))
    assert 0.7 <= difference(image, perturb.change_image(image)).any(2).mean() * 100 / perturb.percent <= 1


@pytest.mark.parametrize("kind", IMAGE_CORRUPTIONS.values())
def test_each_severity_does_more_than_the_one_before(kind):
    photo = Image.open(load_data("sample")[0].image)
    changed = [kind.of(amount, 1, True).change_image(photo, DECOY) for amount in kind.severities]
    damage = [0, *(difference(photo, each).mean() for each in changed)]
    assert damage == sorted(set(damage))
    if kind.is_seeded():
        assert difference(changed[-1], kind.of(kind.severities[-1], 2, True).change_image(photo, DECOY)).any()


@settings(quick, max_examples=300)
@given(any_text, st.integers(1, 3), st.data())
def test_typos_take_any_text_and_stay_within_their_edits(text, edits, draws):
    perturb = draws.draw(vlp.typos(edits, kinds=list(SLIPS)))
    parts, changed = getattr(perturb, "parts", [perturb]), text
    for part in parts:
        before, changed = changed, part.change_text(changed)
        assert edit_distance(before, changed) <= 1
    assert len(parts) <= edits
    assert perturb.change_text(text) == changed
    assert bool(changed.strip()) == bool(text.strip())


@quick
@given(any_text)
def test_any_text_can_be_written_on_an_image(text):
    image = Image.new("RGB", (64, 48))
    written = vlp.Typographic(percent=16, text=text).change_image(image)
    assert difference(image, written).any() == any(each.isprintable() and not each.isspace() for each in text)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("keyboard", "S", {"W", "E", "A", "D", "Z", "X"}),
        ("dropped-letters", "a cat", {"a at", "a ct", "a ca"}),
        ("swapped-letters", "a bee", {"a ebe"}),
        ("case", "a B", {"A B", "a b"}),
        ("spacing", "a by", {"aby", "a  by", "a b y"}),
        ("punctuation", "a.", {"a"}),
        ("punctuation", "a", {"a,", "a.", "a!", "a?", "a-", "a'"}),
        ("lookalikes", "go", {"g" + unicodedata.lookup("CYRILLIC SMALL LETTER O")}),
    ],
)
def test_what_each_slip_can_do(kind, text, expected):
    assert {vlp.Typo(kind, choice).change_text(text) for choice in range(10)} == expected


@quick
@given(
    vlp.compositions(vlp.image_corruptions(5), vlp.typos(2, kinds=list(SLIPS)), vlp.word_swaps(2, nli_models=("a'b",)))
    | vlp.linf_noise()
)
def test_the_printed_code_makes_the_same_perturbation(perturb):
    assert eval(repr(perturb), {"vlp": vlp}) == perturb


@pytest.mark.parametrize("name", [name for name in CORRUPTIONS if name != "word-swaps"])
def test_each_attack_changes_every_input_of_its_own_kind(model, data, name):
    result = evaluate(model, data, attack=name, severity=2, samples=3)
    assert (result.family, result.settings["eps"], result.settings["options"]["severity"]) == ("corruption", None, 2)
    assert {query.changed for query in result.queries} == {"image" if name in IMAGE_CORRUPTIONS else "text"}
    assert not result.doubts


def test_an_attack_follows_the_seed_and_not_the_batch_size(model, data):
    def inputs(attack, **run):
        result = evaluate(model, data, attack=attack, samples=3, direction="TR", **run)
        return [(query.witness.image.tobytes(), query.texts) for query in result.gated_queries]

    for attack in ("occlusion", "typos"):
        assert inputs(attack, batch_size=1) == inputs(attack, batch_size=4) != inputs(attack, seed=1)


def test_severity_is_the_number_of_edits(model, data):
    for query in evaluate(model, data, attack="dropped-letters", severity=4, direction="IR").gated_queries:
        assert len(query.clean_texts[0]) - len(query.texts[0]) == 4


def test_a_harsh_corruption_fails_the_default_limit(model, data):
    with pytest.raises(RobustnessError, match=r"(?s)over the limit of 10%.*severity=5"):
        evaluate(model, data, attack="rescale", severity=5, task="classification").check(min_clean=0.5)


class Counting(nn.Module):
    """A dual encoder that reads any script: a text is its characters, and an image a hidden copy of their counts."""

    image_size = 8

    def encode_image(self, pixels):
        return pixels[:, 0].flatten(1)

    def encode_text(self, texts):
        counts = [Counter(ord(each) % 64 for each in text) for text in texts]
        return torch.tensor([[count[at] + 1e-3 for at in range(64)] for count in counts])


def counted(captions_of_images):
    levels = [Counting().encode_text(captions[:1])[0].mul(60).byte().view(8, 8) for captions in captions_of_images]
    rows = enumerate(zip(levels, captions_of_images, strict=True))
    return Dataset(
        [Sample(str(at), Image.fromarray(image.numpy()).convert("RGB"), texts) for at, (image, texts) in rows]
    )


def test_a_corruption_that_can_change_nothing_gives_no_verdict():
    data = counted([["\u72ac\u304c\u8d70\u308b"], ["\u732b\u3068\u9b5a"], ["\u8d64\u3044\u8eca"]])
    assert {query.changed for query in evaluate(Counting(), data, attack="typos", severity=1).queries} == {"text"}
    with pytest.raises(InconclusiveError, match="inconclusive: the attack"):
        evaluate(Counting(), data, attack="keyboard").check()


@settings(quick, max_examples=20)
@given(
    st.lists(st.text("abcdefgh\xe9\u72ac", min_size=2, max_size=4), min_size=8, max_size=8, unique=True),
    st.sampled_from(["gaussian-noise", "occlusion", "typos"]),
    st.integers(1, 5),
)
def test_metrics_agree_with_a_naive_count(captions, attack, severity):
    model, data = Counting(), counted([captions[at : at + 2] for at in range(0, 8, 2)])
    result = evaluate(model, data, attack=attack, severity=severity)
    clean = {sample.id: np.asarray(sample.image)[..., 0] for sample in data}

    def score(image, text):
        return torch.cosine_similarity(torch.tensor(image).flatten().float(), model.encode_text([text])[0], 0).item()

    def is_right(query, image, texts):
        others = [sample for sample in data if sample.id != query.sample]
        wrong = [score(clean[other.id], texts[0]) for other in others]
        if query.kind == "TR":
            wrong = [score(image, text) for other in others for text in other.captions]
        return max(score(image, text) for text in texts) > max(wrong) + 1e-6

    for kind in ("TR", "IR"):
        pairs = [
            (
                is_right(query, clean[query.sample], query.clean_texts),
                is_right(query, query.witness.image[0], query.texts),
            )
            for query in result.queries
            if query.kind == kind
        ]
        metric = result.metrics[f"{kind}@1"]
        assert (metric.clean, metric.adversarial) == pytest.approx(tuple(np.mean(pairs, 0)))
        assert (metric.right_clean, metric.broken) == (sum(was for was, _ in pairs), pairs.count((True, False)))


def test_the_typographic_attack_writes_the_best_wrong_class(model, data, monkeypatch):
    decoys = []
    monkeypatch.setattr(
        vlp.Typographic, "change_image", lambda _, image, context: decoys.append(context.decoy) or image
    )
    result = evaluate(model, data, attack="typographic", task="classification")
    assert decoys == [query.answer for query in result.queries]
    assert all(query.answer != query.expected for query in result.queries)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attack": "jpeg", "severity": 6}, "severity runs from 1 to 5"),
        ({"attack": "typos", "severity": 0.5}, "whole number"),
        ({"attack": "blur", "severty": 1}, "Did you mean 'severity'"),
        ({"attack": "crop", "task": "grounding"}, "out of their boxes"),
        ({"attack": "typos", "task": "classification"}, "changes only text"),
    ],
)
def test_bad_settings_are_refused(model, data, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, data, **arguments)


@pytest.mark.real_weights
def test_word_swaps_replace_one_word_and_keep_the_meaning():
    text = "A large dog is running on the grass."
    swapped = {vlp.WordSwap(choice).change_text(text) for choice in range(16)}
    assert "A big dog is running on the grass." in swapped
    assert all(words_changed(text, each) == 1 and "small" not in each and "cat" not in each for each in swapped)
    assert vlp.WordSwap(0).change_text("\u72ac") == "\u72ac"
    result = evaluate(Counting(), counted([[text], ["\u72ac"]]), attack="word-swaps", severity=1, direction="IR")
    assert sorted(words_changed(*query.clean_texts, *query.texts) for query in result.gated_queries) == [0, 1]


def test_the_manual_gives_every_attack_and_amount():
    rows = (Path(__file__).parents[2] / "docs" / "corruptions.md").read_text(encoding="utf-8").splitlines()
    for name in CORRUPTIONS:
        (row,) = [row for row in rows if row.startswith(f"| `{name}` |")]
        if name in IMAGE_CORRUPTIONS:
            assert tuple(map(int, row.split("|")[-6:-1])) == IMAGE_CORRUPTIONS[name].severities


@pytest.mark.slow
def test_the_attacks_do_not_import_hypothesis():
    code = "import sys, pytest_vlprobust.attacks.named; sys.exit('hypothesis' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
