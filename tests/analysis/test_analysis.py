"""The analyses of the paper's figures, on the small trained model."""

import sys
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cosine_similarity

from pytest_vlprobust import Dataset, InconclusiveError, InputError, analysis, evaluate, load_model
from pytest_vlprobust.runtime.model_input_images import preprocess
from tests import tiny
from tests.tiny import scenes

DATA = scenes.dataset(8)
BY_ID = {sample.id: sample for sample in DATA}


def write_masked_lm(folder):
    """A small BERT that offers the scenes' colours and forms for every word."""
    from transformers import BertConfig, BertForMaskedLM, BertTokenizer

    words = (Path(tiny.__file__).parent / "plain" / "vocab.txt").read_text().split()
    words = list(dict.fromkeys([*words, "[MASK]"]))
    config = BertConfig(vocab_size=len(words), hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = BertForMaskedLM(config)
    model.cls.predictions.bias.data[[words.index(word) for word in (*scenes.COLOURS, *scenes.FORMS)]] = 5
    model.save_pretrained(folder)
    BertTokenizer({word: at for at, word in enumerate(words)}).save_pretrained(folder)
    return str(folder)


class TwoTowers(nn.Module):
    """The small model with no fusion encoder."""

    def __init__(self):
        super().__init__()
        self.model = load_model(tiny.PLAIN)
        self.image_size = self.model.image_size

    def encode_image(self, pixels):
        return self.model.encode_image(pixels)

    def encode_text(self, texts):
        return self.model.encode_text(texts)


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return {"masked_lm": write_masked_lm(tmp_path_factory.mktemp("bert")), "steps": 3, "device": "cpu"}


def drawn(figure):
    figure.savefig(BytesIO(), dpi=30)
    return figure.axes


def keys(queries):
    return {(query.sample, query.index) for query in queries}


def test_conflicts_are_those_of_the_named_attacks(model, quick):
    settings = {"task": "entailment", "target": "multi", "device": "cpu"}
    found = analysis.count_conflicts(model, DATA, alpha=2, **quick | settings)
    options = {"pgd": {"steps": 3}, "bert-attack": {"masked_lm": quick["masked_lm"]}, "vanilla": quick}
    options["coattack"] = quick | {"alpha": 2}
    broken = {
        attack: keys(query for query in evaluate(model, DATA, attack=attack, **more | settings).queries if query.broken)
        for attack, more in options.items()
    }
    alone = broken["pgd"] | broken["bert-attack"]
    for attack in ("vanilla", "coattack"):
        assert keys(found.cancelled(attack)) == alone - broken[attack]
        assert found.counts[attack] == len(alone - broken[attack])
    assert found.counts["vanilla"] > 0
    assert [found.broken[name] for name in ("image", "text", "vanilla", "coattack")] == list(map(len, broken.values()))
    bars = [[bar.get_height() for bar in axes.patches] for axes in drawn(found.plot())]
    assert bars == [list(found.broken.values()), list(found.counts.values())]


def angle_by_hand(model, query, space):
    images = torch.stack([preprocess(model, BY_ID[query.sample].image), torch.from_numpy(query.witness.image)]) / 255
    texts = [*query.clean_texts, *query.texts]
    if space == "uni":
        return cosine_similarity(model.encode_image(images).diff(dim=0), model.encode_text(texts).diff(dim=0)).acos()
    clean, by_text, by_image, _ = model.fuse(model.image_tokens(images), *model.text_tokens(texts * 2))[:, 0]
    return cosine_similarity(by_image - clean, by_text - clean, dim=0).acos()


def test_angles(model, quick):
    angles = analysis.perturbation_angles(model, DATA, samples=4, **quick)
    assert set(angles.radians) == {(space, attack) for space in ("multi", "uni") for attack in ("vanilla", "coattack")}
    for (space, attack), result in angles.results.items():
        assert (result.attack, result.settings["options"]["target"]) == (attack, space)
        expected = [angle_by_hand(model, query, space).item() for query in result.queries if query.kind == "IR"]
        assert len(expected) == 8
        np.testing.assert_allclose(angles.radians[space, attack], expected, atol=1e-3)
    assert [sum(bar.get_height() for bar in axes.patches) for axes in drawn(angles.plot())] == [16, 16]


def test_a_text_that_stays_has_no_angle_and_a_dual_encoder_one_space(quick):
    data = Dataset([replace(sample, captions=(sample.captions[0], "and a")) for sample in DATA])
    angles = analysis.perturbation_angles(TwoTowers(), data, **quick)
    assert list(angles.radians) == [("uni", "vanilla"), ("uni", "coattack")]
    assert np.isnan(angles.radians["uni", "coattack"]).tolist() == [False, True] * len(DATA)
    # Eq. 7 pushes the image away from the swapped text.
    assert np.nanmean(angles.radians["uni", "coattack"]) > np.nanmean(angles.radians["uni", "vanilla"])
    (axes,) = drawn(angles.plot())
    assert sum(bar.get_height() for bar in axes.patches) == 2 * len(DATA)


def test_panels_show_each_attacks_own_inputs(model, quick):
    panels = analysis.grad_cam_panels(model, DATA, eps="4/255", **quick)
    assert len(panels.rows) == 4
    for row in panels.rows:
        clean = row["clean"]
        changes = {name: (each.text != clean.text, (each.image != clean.image).any()) for name, each in row.items()}
        assert changes == {"clean": (0, 0), "text": (1, 0), "image": (0, 1), "vanilla": (1, 1), "coattack": (1, 1)}
        assert len({each.heat.tobytes() for each in row.values()}) == len(row)
        assert np.array_equal(row["image"].image, row["vanilla"].image)
        true_box = next(phrase.box for phrase in BY_ID[clean.sample].phrases if phrase.text == clean.text)
        assert clean.box == pytest.approx([side / scenes.SIZE for side in true_box])
        down, across = (np.argwhere(clean.heat == clean.heat.max())[0] + 0.5) / len(clean.heat)
        x, y, width, height = clean.box
        assert (x < across < x + width and y < down < y + height) == clean.right
    assert len(drawn(panels.plot())) == 20

    odd = replace(panels.rows[0]["clean"], text=r"a $\broken{$ price", heat=np.zeros((6, 6)))
    assert odd.text in drawn(analysis.Panels([panels.rows[0] | {"clean": odd}]).plot())[0].get_xlabel()
    with pytest.raises(InputError, match="too many for one figure"):
        analysis.Panels(panels.rows * 20).plot()


def test_alpha_sweep(model):
    settings = {"task": "entailment", "words": 0, "steps": 3}
    sweep = analysis.sweep_alpha(model, DATA, alphas=[3, 0], **settings)
    metrics = [
        evaluate(model, DATA, attack="coattack", alpha=alpha, **settings).metrics["accuracy"] for alpha in (0, 3)
    ]
    assert metrics[0].drop < metrics[1].drop
    assert sweep.curves() == {"accuracy": [metric.drop for metric in metrics]}
    assert sweep.curves("asr") == {"accuracy": [metric.asr for metric in metrics]}
    (line,) = drawn(sweep.plot())[0].lines
    assert line.get_xydata().tolist() == [[0, 100 * metrics[0].drop], [3, 100 * metrics[1].drop]]
    with pytest.raises(InputError, match="unknown measure"):
        sweep.plot("rate")


def test_only_plots_need_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    sweep = analysis.sweep_alpha(tiny.PLAIN, DATA, words=0, steps=1, samples=1)
    assert list(sweep.results) == [0, 1, 2, 3, 4, 5]
    with pytest.raises(InputError, match=r"pytest-vlprobust\[plots\]"):
        sweep.plot()


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (analysis.count_conflicts, {"attack": "pgd"}, "sets attack itself"),
        (analysis.count_conflicts, {"words": 0}, "eps and words above 0"),
        (analysis.count_conflicts, {"task": "classification"}, "a task with texts"),
        (analysis.perturbation_angles, {"eps": 0}, "eps and words above 0"),
        (analysis.perturbation_angles, {"target": "logit"}, "unknown target"),
        (analysis.perturbation_angles, {"source": tiny.ROBUST}, "not a transfer"),
        (analysis.grad_cam_panels, {"task": "retrieval"}, "are for grounding"),
        (analysis.sweep_alpha, {"alpha": 1}, "sets alpha itself"),
        (analysis.sweep_alpha, {"alphas": []}, "one or more numbers"),
        (analysis.sweep_alpha, {"alphas": 3}, "one or more numbers"),
        (analysis.sweep_alpha, {"alphas": [1, -1]}, "0 or more"),
        (analysis.sweep_alpha, {"eps": 0}, "changes nothing"),
    ],
)
def test_bad_input(model, function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(model, DATA, **arguments)


def test_an_attack_that_did_nothing_gives_no_figure(model, quick):
    """With nothing broken by the text, the count would read as "no conflicts"."""
    every_label = [("there is a", label) for label in ("entailment", "neutral", "contradiction")]
    unswappable = Dataset([replace(sample, hypotheses=every_label) for sample in DATA])
    with pytest.raises(InconclusiveError, match=r"\(text alone\): the attack could not change"):
        analysis.count_conflicts(model, unswappable, task="entailment", **quick)


def test_a_model_that_is_never_right_gives_no_figure(model):
    mislabelled = Dataset([replace(sample, hypotheses=[(sample.hypotheses[0].text, "neutral")]) for sample in DATA])
    with pytest.raises(InconclusiveError, match="no accuracy query is right"):
        analysis.sweep_alpha(model, mislabelled, task="entailment", words=0, steps=1)
