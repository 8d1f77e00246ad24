"""A model with no gradient of its own, or in half precision, is judged as it is and searched through a surrogate."""

import copy
import warnings
from statistics import median

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pytest_vlprobust import InconclusiveError, InputError, RobustnessError, evaluate, load_model
from pytest_vlprobust import strategies as vlp
from pytest_vlprobust.gate.baseline_file import Entry, save
from tests import tiny, toys
from tests.tiny import scenes

pytestmark = pytest.mark.slow
DATA = toys.data(24)
TR = {"direction": "TR", "words": 0}
SCENES = scenes.dataset(12, seed=5)


def broken(result):
    return {int(query.sample[3:]) for query in result.queries if query.broken}


def breakable(model, levels):
    return {n for n, radius in enumerate(toys.exact_radii(model, len(DATA))) if 0 < radius < levels / 255}


@pytest.mark.parametrize("attack", [{"attack": "auto", "max_steps": 80}, {"attack": "margin"}], ids=str)
def test_it_breaks_just_what_the_closed_form_says(attack):
    model = toys.Linear(noise=2)
    result = evaluate(toys.Exported(model), DATA, surrogate=model, eps="3/255", **TR, **attack)
    assert broken(result) == breakable(model, 3)
    assert 0 < result.asr < 1
    assert not result.doubts
    assert (result.model, result.provenance["surrogate"]) == ("Exported", "Linear")


def test_the_search_goes_on_until_the_model_under_test_is_broken():
    # The surrogate has the same gradient and another threshold, so it mostly breaks first.
    surrogate, model = toys.Linear(noise=0), toys.Linear(noise=0)
    surrogate.layer.bias = nn.Parameter(torch.linspace(-2, 2, 24))
    gate = {"attack": "radius", "eps": "32/255", "direction": "TR"}
    found = evaluate(toys.Exported(model), DATA, surrogate=surrogate, **gate).queries
    exact = toys.exact_radii(model, len(DATA))
    assert all(each.broken and each.radius >= 0.999 * exact[int(each.sample[3:])] for each in found)
    assert evaluate(surrogate, DATA, **gate).radius < 0.9 * median(each.radius for each in found)


def test_an_export_is_compared_with_its_original(tmp_path):
    gate = {"attack": "radius", "eps": "32/255", "direction": "TR"}
    model, baseline = toys.Linear(noise=2), tmp_path / "baseline.json"
    save(baseline, [Entry.of(evaluate(model, DATA, **gate))])
    export = evaluate(toys.Exported(model), DATA, surrogate=model, **gate)
    export.check(baseline=baseline)
    exact = toys.exact_radii(model, len(DATA))
    assert all(
        each.radius == pytest.approx(exact[int(each.sample[3:])], rel=0.04) for each in export.queries if each.broken
    )
    for flaw in (lambda pixels: pixels + 0.15, lambda pixels: pixels * (np.arange(toys.SIZE) > 5)):
        with pytest.raises(RobustnessError):
            evaluate(toys.Exported(model, flaw), DATA, surrogate=model, **gate).check(baseline=baseline)


@pytest.mark.parametrize("attack", [{"attack": "margin"}, {"attack": "pgd", "target": "logit"}], ids=str)
def test_a_surrogate_that_lacks_the_models_weak_spot_gives_no_pass(attack):
    def gate(model):
        return evaluate(toys.Exported(model), toys.cells_data(), surrogate=toys.Cells(), eps="7/255", **TR, **attack)

    gate(toys.Cells()).check(max_asr=0.1)
    with pytest.raises(InconclusiveError, match=r"surrogate is unlike the model.*noise"):
        gate(toys.Cells(fragility=3)).check(max_asr=0.5)


def test_a_surrogate_whose_attack_does_not_transfer_gives_no_pass():
    # Large changes pass as they do in the surrogate, and small ones are dropped.
    deaf = toys.Cells(front=lambda levels: nn.functional.hardshrink(levels, 7.5))
    result = evaluate(
        toys.Exported(deaf), toys.cells_data(), surrogate=toys.Cells(), attack="margin", eps="7/255", **TR
    )
    with pytest.raises(InconclusiveError, match=r"surrogate is unlike the model.*moved their margins"):
        result.check(max_asr=0.5)


def test_another_models_space_will_do_if_it_gives_the_same_scores():
    model, turned = toys.Linear(noise=2), toys.Linear(noise=2)
    turned.layer.weight.data, turned.meanings = turned.layer.weight.flip(0), turned.meanings.flip(1)
    result = evaluate(toys.Exported(model), DATA, surrogate=turned, attack="margin", eps="3/255", **TR)
    assert (broken(result), result.doubts) == (breakable(model, 3), ())


def test_a_random_model_gives_no_pass():
    model = toys.Linear(noise=0)
    noisy = toys.Exported(model, lambda pixels: pixels + 1e-3 * np.random.default_rng().random(pixels.shape))
    assert "outputs are random" in str(evaluate(noisy, DATA, surrogate=model, attack="margin", **TR).doubts)


def quantised(model):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


def test_with_no_surrogate_the_message_names_the_remedy():
    with pytest.raises(InputError, match=r"Exported has no gradient.*surrogate=SPEC.*square"):
        evaluate(toys.Exported(toys.Linear()), DATA)
    with pytest.raises(InputError, match="Exported has no gradient"):
        evaluate(toys.Linear(), DATA, surrogate=toys.Exported(toys.Linear()))
    with pytest.raises(RobustnessError, match="surrogate=SPEC"), warnings.catch_warnings(action="ignore"):
        evaluate(quantised(toys.Linear(noise=0)), DATA, attack="margin", **TR).check()


def test_corruptions_and_properties_need_no_surrogate_until_they_need_a_gradient():
    model = toys.Linear(noise=2)
    export = toys.Exported(model)
    plain, exported = (evaluate(each, DATA, attack="noise", severity=5) for each in (model, export))
    assert [each.margin for each in exported.queries] == pytest.approx(
        [each.margin for each in plain.queries], abs=1e-5
    )

    @given(st.integers(4, 9))
    @settings(max_examples=3, deadline=None, database=None)
    def attacked(levels):
        vlp.assert_stable(export, DATA, vlp.Attack("margin", eps=levels / 255), surrogate=model, direction="TR")

    with pytest.raises(RobustnessError, match="breaks"):
        attacked()


def test_an_int8_copy_is_judged_one_image_at_a_time_and_its_witnesses_hold_in_a_batch():
    model = toys.Linear(noise=2)
    narrow = quantised(model)
    result = evaluate(narrow, DATA, surrogate=model, attack="margin", eps="12/255", **TR)
    witnesses = [query for query in result.queries if query.broken]
    assert len(witnesses) >= len(breakable(model, 10)) > 10
    images = torch.stack([torch.from_numpy(query.witness.image) / 255 for query in witnesses])
    texts = nn.functional.normalize(narrow.meanings[: len(DATA)])
    alone = torch.cat([narrow.encode_image(image[None]) for image in images])
    for embeddings in (alone, narrow.encode_image(images)):
        chosen = (embeddings @ texts.T).argmax(1).tolist()
        assert all(answer != int(query.sample[3:]) for answer, query in zip(chosen, witnesses, strict=True))
    model.layer.weight.data *= 2
    other = evaluate(quantised(model), DATA, attack="noise", surrogate=model)
    assert other.provenance["weights"] != result.provenance["weights"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_half_precision_is_judged_so(dtype):
    model = toys.Linear(noise=2).to(dtype)
    result = evaluate(model, DATA, attack="margin", eps="3/255", device="cpu", **TR)
    texts = nn.functional.normalize(model.meanings[: len(DATA)].float())
    for query in result.queries:
        image, number = torch.from_numpy(query.witness.image)[None] / 255, int(query.sample[3:])
        scores = nn.functional.normalize(model.encode_image(image.to(dtype)).detach().float())[0] @ texts.T
        assert query.margin == pytest.approx(
            float(scores[number] - scores[torch.arange(len(DATA)) != number].max()), abs=1e-5
        )
    assert breakable(copy.deepcopy(model).float(), 2.8) <= broken(result)
    assert not result.doubts
    assert str(dtype).removeprefix("torch.") in str(result.notes)
    assert model.layer.weight.dtype == dtype


def test_a_model_of_mixed_precisions_runs_or_says_what_to_do():
    class Mixed(toys.Linear):
        def encode_image(self, images):
            return super().encode_image(images) @ torch.eye(24)

    class Refusing(toys.Linear):
        def encode_image(self, images):
            return torch.linalg.inv(super().encode_image(images))

    assert evaluate(Mixed().bfloat16(), DATA, attack="margin", eps="16/255", **TR).asr == 1
    with pytest.raises(InputError, match=r"bfloat16 weights and is judged so.*call float"):
        evaluate(Refusing().bfloat16(), DATA)


@pytest.mark.parametrize("task", ["retrieval", "entailment", "grounding"])
def test_a_fused_model_in_half_precision(task):
    settings = {"task": task, "attack": "margin", "steps": 5, "eps": "4/255", "samples": 4}
    half, full = (evaluate(model, SCENES, **settings) for model in (load_model(tiny.PLAIN).bfloat16(), tiny.PLAIN))
    assert half.asr >= full.asr - 0.15 > 0.3
    defended = evaluate(load_model(tiny.ROBUST).bfloat16(), SCENES, **settings | {"samples": 2, "steps": 2})
    assert defended.asr < 0.5
    assert not defended.doubts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"surrogate": toys.Linear(), "source": toys.Linear()}, "Give one"),
        ({"surrogate": tiny.PLAIN}, "does not do retrieval as Linear does"),
        ({"surrogate": object()}, "must be a torch.nn.Module, or have image_size"),
    ],
)
def test_a_surrogate_that_cannot_serve_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(toys.Linear(), DATA, **arguments)


def test_a_faint_part_that_is_spread_over_all_pixels_counts_beside_a_sparse_surrogate():
    class Sparse(toys.Linear):
        def __init__(self, faint):
            super().__init__(noise=0)
            self.layer.weight.data *= (torch.arange(3 * toys.SIZE**2) % 16 == 0) + faint
            self.meanings = self.encode_image(torch.stack(list(map(toys.pixels, range(64))))).detach()

    model, surrogate, gate = Sparse(0.04), Sparse(0), {"attack": "margin", "eps": "16/255", **TR}
    through = evaluate(toys.Exported(model), DATA, surrogate=surrogate, **gate)
    assert through.asr < evaluate(model, DATA, **gate).asr - 0.2
    assert "unlike" in str(through.doubts)


def test_an_int8_copy_of_a_defended_model_can_pass():
    model = load_model(tiny.ROBUST)
    result = evaluate(quantised(model), SCENES, surrogate=model, task="classification", attack="margin", eps="6/255")
    result.check(max_asr=0.3)


def test_a_copy_that_torchao_quantised():
    quantization = pytest.importorskip("torchao.quantization")
    model, narrow = toys.Linear(noise=2), toys.Linear(noise=2)
    quantization.quantize_(narrow, quantization.Int8DynamicActivationInt8WeightConfig())
    result = evaluate(narrow, DATA, surrogate=model, attack="margin", eps="3/255", device="cpu", **TR)
    assert breakable(model, 2.5) <= broken(result)
    assert not result.doubts
