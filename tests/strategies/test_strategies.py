"""Properties find planted weaknesses, shrink to their boundaries, and never pass without having checked."""

import copy
import json
import re
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import FailedHealthCheck, Unsatisfiable
from PIL import Image
from torch import nn

from pytest_vlprobust import InconclusiveError, InputError, RobustnessError, Sample, evaluate, load_model
from pytest_vlprobust import strategies as vlp
from pytest_vlprobust.data import Dataset
from pytest_vlprobust.engine.prepared_model import forget_galleries
from pytest_vlprobust.strategies import stability_assertion
from tests import tiny, toys
from tests.tiny import scenes

pytestmark = pytest.mark.slow
seeded = settings(vlp.model_settings, derandomize=True)
NAMES = ("cat", "horse", "bird", "whale")


def photo(at):
    return Image.fromarray(np.random.default_rng(at).integers(40, 216, (4, 4, 3), np.uint8)).resize((16, 16))


def pixels_of(images):
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255


PHOTOS = Dataset([Sample(name, photo(at), (f"a {name}",), label=name) for at, name in enumerate(NAMES)])


class Planted(nn.Module):
    """Answers with the nearest photo and the nearest name, but takes what is planted for the next animal."""

    image_size = 16

    def __init__(self, images=(), texts=(), margins=(1, 1, 1, 1)):
        super().__init__()
        self.images, self.texts, self.passes = [pixels_of([image]) for image in images], texts, Counter()
        self.known = pixels_of([sample.image for sample in PHOTOS]).flatten(1)
        self.answers = nn.Parameter(torch.eye(4) + torch.eye(4).roll(1, 1) * (1 - torch.tensor(margins))[:, None])

    def encode_image(self, pixels):
        self.passes["image"] += len(pixels)
        planted = torch.tensor([any(torch.equal(row, each[0]) for each in self.images) for row in pixels])
        return self.answers[(torch.cdist(pixels.flatten(1), self.known).argmin(1) + planted) % 4]

    def encode_text(self, texts):
        self.passes["text"] += len(texts)
        nearest = [max(NAMES, key=lambda name: (Counter(name) & Counter(text.split()[-1])).total()) for text in texts]
        return torch.eye(4)[
            [(NAMES.index(name) + (text in self.texts)) % 4 for name, text in zip(nearest, texts, strict=True)]
        ]


def weak_to_jpeg(quality=37, samples=(2,), **options):
    return Planted(
        [vlp.Jpeg(each).change_image(photo(at)) for at in samples for each in range(1, quality + 1)], **options
    )


def search(model, strategy, data=PHOTOS, using=seeded, picks=None, examples=(), **options):
    @using
    @given(pick=vlp.picks() if picks is None else picks, perturb=strategy)
    def holds(pick, perturb):
        vlp.assert_stable(model, data, perturb, pick=pick, **options)

    for each in examples:
        holds = each(holds)
    holds()


def counterexample(*arguments, **options):
    with pytest.raises(RobustnessError) as caught:
        search(*arguments, **options)
    assert not isinstance(caught.value, InconclusiveError), caught.value
    return caught.value


@pytest.fixture(scope="module")
def data():
    return scenes.dataset(8)


@pytest.mark.parametrize(
    ("planted", "strategy", "code", "sample"),
    [
        (weak_to_jpeg(), vlp.image_corruptions(5, kinds=["blur", "jpeg"]), "vlp.Jpeg(quality=37)", "bird"),
        (
            weak_to_jpeg(),
            vlp.compositions(vlp.typos(2), vlp.image_corruptions(5, kinds="jpeg")),
            "vlp.Jpeg(quality=37)",
            "bird",
        ),
        (Planted(texts=["a hosre"]), vlp.typos(), "vlp.Typo(kind='swapped-letters', choice=2)", "horse"),
    ],
)
def test_a_planted_weakness_shrinks_to_its_boundary_and_its_code_reproduces_it(planted, strategy, code, sample):
    error = counterexample(planted, strategy, using=settings(seeded, max_examples=500))
    assert (error.result.attack, error.result.family) == (code, "corruption")
    assert {query.sample for query in error.result.queries} == {sample}
    assert f"perturb={code}" in "".join(error.__notes__)
    pasted = eval(re.search(r"@(example\(.*)", str(error))[1], {"vlp": vlp, "example": example})
    again = counterexample(planted, strategy, using=settings(seeded, phases=[Phase.explicit]), examples=[pasted])
    assert str(again) == str(error)


def test_the_result_holds_the_inputs_that_were_scored():
    vlp.assert_stable(planted := weak_to_jpeg(), PHOTOS, vlp.Jpeg(38))
    with pytest.raises(RobustnessError, match=r"breaks 25% of the queries \(1 of 4\)") as caught:
        vlp.assert_stable(planted, PHOTOS, vlp.Jpeg(37))
    (query,) = caught.value.result.worst(5)
    assert np.array_equal(query.witness.image.transpose(1, 2, 0), vlp.Jpeg(37).change_image(photo(2)))
    assert np.array_equal(caught.value.result.evidence(query).clean_image.transpose(1, 2, 0), photo(2))


def test_a_failure_replays_from_the_database():
    database = InMemoryExampleDatabase()
    stored = settings(vlp.model_settings, derandomize=False, database=database, max_examples=500)
    planted, strategy = weak_to_jpeg(), vlp.image_corruptions(5, kinds="jpeg")
    first = counterexample(planted, strategy, using=stored)
    assert str(counterexample(planted, strategy, using=settings(stored, phases=[Phase.reuse]))) == str(first)


def test_the_margin_is_the_target_of_each_assertion(monkeypatch):
    planted, targets, real = Planted(margins=(1, 0.25, 1, 1)), [], stability_assertion.target
    monkeypatch.setattr(stability_assertion, "target", lambda value, label: targets.append(real(value, label=label)))

    @settings(seeded, max_examples=1)
    @given(vlp.linf_noise())
    def holds(perturb):
        for pick in (0, "cat"):
            vlp.assert_stable(planted, PHOTOS, perturb, pick=pick, direction="TR")

    holds()
    assert targets == pytest.approx([-0.2, -1], abs=1e-4)


def test_what_is_wrong_or_borderline_when_clean_is_no_counterexample():
    strategy, harsh = vlp.image_corruptions(5, kinds="jpeg"), vlp.Jpeg(10)
    search(Planted(margins=(1, 1, -1, 1)), strategy, direction="TR")
    borderline = weak_to_jpeg(margins=(1, 1, 0.1, 1))
    counterexample(borderline, strategy)
    search(borderline, strategy, direction="TR", min_margin=0.2)
    with pytest.raises(InconclusiveError, match="'bird' is not checked"):
        vlp.assert_stable(borderline, PHOTOS, harsh, pick="bird", direction="TR", min_margin=0.2)


def test_max_flip_rate_is_the_most_that_may_flip():
    planted = weak_to_jpeg(samples=(0, 2))
    vlp.assert_stable(planted, PHOTOS, vlp.Jpeg(10), max_flip_rate=0.5)
    with pytest.raises(RobustnessError, match=r"\(2 of 4\), over the limit of 49%"):
        vlp.assert_stable(planted, PHOTOS, vlp.Jpeg(10), max_flip_rate=0.49)


def test_unchanged_samples_do_not_dilute_the_rate():
    class OnlyHorses(vlp.Perturbation):
        def change_text(self, text, context):
            return text.replace("horse", "hosre")

    with pytest.raises(RobustnessError, match=r"OnlyHorses\(\) breaks 100%"):
        vlp.assert_stable(Planted(texts=["a hosre"]), PHOTOS, OnlyHorses(), max_flip_rate=0.5)


def test_a_property_with_no_sample_to_check_fails():
    with pytest.raises(InconclusiveError, match="no sample to check"):
        search(Planted(), vlp.linf_noise(), min_margin=2)
    with pytest.raises(InconclusiveError, match="too poor to judge"):
        search(Planted(margins=(-1, -1, -1, -1)), vlp.linf_noise())


def test_a_model_with_one_answer_is_not_called_stable():
    constant = Planted()
    constant.answers.data[:] = torch.eye(4)[0]
    with pytest.raises(InconclusiveError, match="too poor to judge"):
        vlp.assert_stable(constant, PHOTOS, vlp.Jpeg(10), task="classification")


def test_a_property_that_changes_nothing_fails(caplog):
    nothing = vlp.Brightness(0)
    with pytest.raises((Unsatisfiable, FailedHealthCheck)):
        search(Planted(), vlp.typos(), task="classification")
    assert caplog.text.count("changed no image and no text") == 1
    with pytest.raises(InconclusiveError, match="changed no image and no text"):
        search(Planted(), vlp.linf_noise(), examples=[example(pick=0, perturb=nothing)])
    with pytest.raises(InconclusiveError, match="changed no image and no text"):
        vlp.assert_stable(Planted(), PHOTOS, nothing)
    search(Planted(), vlp.linf_noise() | st.just(nothing))


def test_an_example_costs_one_pass_of_what_it_changed():
    planted, costs = Planted(), []

    @seeded
    @given(vlp.picks(), vlp.linf_noise("8/255") | vlp.typos(kinds="case"))
    def holds(pick, perturb):
        planted.passes.clear()
        vlp.assert_stable(planted, PHOTOS, perturb, pick=pick, max_flip_rate=0.5)
        costs.append((type(perturb), *planted.passes.items()))

    forget_galleries()
    holds()
    # A text that comes up again costs nothing.
    assert set(costs[1:]) - {(vlp.Typo,)} == {(vlp.LinfNoise, ("image", 1)), (vlp.Typo, ("text", 1))}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda planted: planted.answers.data.neg_(),
        lambda planted: planted.load_state_dict({"answers": -planted.answers}),
        lambda planted: setattr(planted, "answers", nn.Parameter(-planted.answers)),
    ],
)
def test_weights_changed_within_an_example_are_not_judged_by_the_old_gallery(spoil):
    @settings(seeded, max_examples=1)
    @given(vlp.linf_noise())
    def holds(perturb):
        vlp.assert_stable(planted := Planted(), PHOTOS, perturb)
        spoil(planted)
        with pytest.raises(InconclusiveError, match="too poor to judge"):
            vlp.assert_stable(planted, PHOTOS, perturb)

    holds()


@pytest.mark.parametrize("task", ["retrieval", "classification", "entailment", "grounding"])
def test_each_task_agrees_with_the_gate(model, data, task):
    result = evaluate(model, data, attack="rescale", severity=5, task=task)
    with pytest.raises(RobustnessError, match=f"breaks {result.asr:.0%} of the queries") as caught:
        vlp.assert_stable(model, data, vlp.Rescale(percent=15), task=task)
    found = caught.value.result.queries
    same = [query for query in result.queries if query.sample == found[0].sample]
    assert [query.margin for query in found] == pytest.approx([query.margin for query in same], abs=1e-3)
    vlp.assert_stable(model, data, vlp.LinfNoise(levels=1), task=task, min_margin=0.05)


def test_crops_do_not_count_in_grounding(model, data):
    with pytest.raises(InconclusiveError, match="out of their boxes"):
        vlp.assert_stable(model, data, vlp.Compose(vlp.Jpeg(90), vlp.Crop(5)), task="grounding")


def test_a_real_attack_is_searched_and_shrunk(data):
    model, strategy = load_model(tiny.ROBUST), vlp.attacks("margin", max_eps="40/255", steps=st.integers(3, 4))
    error = counterexample(model, strategy, data, picks=st.just(3), task="classification", min_clean=0.5)
    attack = eval(error.result.attack, {"vlp": vlp})
    (query,) = error.result.queries
    level = int(attack.arguments["eps"].split("/")[0])
    assert query.broken
    assert query.distance == pytest.approx(level / 255)
    milder = vlp.Attack("margin", **attack.arguments | {"eps": f"{level - 1}/255"})
    vlp.assert_stable(model, data, milder, pick=query.sample, task="classification")


def test_coattack_on_one_sample_is_the_gates_own(model, data):
    settings = {"eps": "8/255", "words": 0, "steps": 3, "seed": 4}
    whole = evaluate(model, data, attack="coattack", batch_size=1, **settings)
    sample = [query.sample for query in whole.queries if query.broken][-1]
    with pytest.raises(RobustnessError) as caught:
        vlp.assert_stable(model, data, vlp.Attack("coattack", **settings), pick=sample, batch_size=1)
    expected = [query.margin for query in whole.queries if query.sample == sample]
    assert [query.margin for query in caught.value.result.queries] == pytest.approx(expected, abs=1e-3)


def test_an_example_of_a_real_attack_costs_only_its_own_passes():
    model, data = toys.Counting(noise=0), toys.data()
    for seed in range(2):
        model.images = 0
        vlp.assert_stable(model, data, vlp.Attack("pgd", eps="1/255", steps=3, seed=seed), pick="toy5")
    assert model.images == 3 + 1


def test_a_transfer_attack_is_made_on_the_picked_sample():
    model, attack = toys.Linear(), vlp.Attack("margin", eps="30/255", source=toys.Linear())
    for pick in ("toy2", "toy7"):
        with pytest.raises(RobustnessError, match=f"breaks .{pick}"):
            vlp.assert_stable(model, toys.data(), attack, pick=pick)


@pytest.mark.parametrize("name", ["margin", "coattack"])
def test_an_attack_with_no_gradient_to_follow_gives_no_verdict(name):
    with pytest.raises(InconclusiveError, match="gradient"):
        search(Planted(), vlp.attacks(name, max_words=0, steps=1), using=settings(seeded, phases=[Phase.generate]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vlp.image_corruptions(6), "from 1 to 5"),
        (lambda: vlp.image_corruptions(kinds="jpg"), "Did you mean 'jpeg'"),
        (lambda: vlp.typos(kinds=[]), "nothing to draw"),
        (lambda: vlp.linf_noise(0), "would change no image"),
        (lambda: vlp.attacks("coatack"), "Did you mean 'coattack'"),
        (lambda: vlp.Jpeg(101), "takes 1 to 100"),
        (lambda: vlp.Compose(vlp.Attack("pgd")), "cannot be composed"),
        (lambda: vlp.Attack("pgd", task="grounding"), "to assert_stable"),
        (lambda: vlp.assert_stable(Planted(), PHOTOS, vlp.typos()), "not a perturbation"),
        (lambda: vlp.assert_stable(Planted(), PHOTOS, vlp.Attack("pgd", eps=0, words=0)), "no result could fail"),
        (lambda: vlp.assert_stable(Planted(), PHOTOS, vlp.Jpeg(9), max_flip_rate=1), "no result could fail"),
        (lambda: vlp.assert_stable(Planted(), PHOTOS, vlp.Jpeg(9), k=4), "no result could fail"),
        (lambda: vlp.assert_stable(Planted(), PHOTOS, vlp.Jpeg(9), min_margin=-1), "0 or more"),
        (lambda: vlp.assert_stable(Planted(), PHOTOS, vlp.Jpeg(9), pick="dog"), "no sample's id"),
        (lambda: vlp.assert_stable(Planted(), PHOTOS, vlp.Jpeg(9), min_marg=1), "Did you mean 'min_margin'"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


PROPERTIES = """
from hypothesis import given, settings
from pytest_vlprobust import strategies as vlp

@settings(vlp.model_settings, max_examples=12, derandomize=True)
@given(pick=vlp.picks(), perturb=vlp.linf_noise("1/255"))
def test_holds(vlp_model, vlp_data, pick, perturb):
    vlp.assert_stable(vlp_model, vlp_data, perturb, pick=pick, task="entailment", min_margin=1)

@settings(vlp.model_settings, derandomize=True)
@given(pick=vlp.picks(), perturb=vlp.image_corruptions(5, kinds="rescale"))
def test_breaks(vlp_model, vlp_data, pick, perturb):
    vlp.assert_stable(vlp_model, vlp_data, perturb, pick=pick)
"""


@pytest.fixture
def options(pytester):
    pytester.makepyfile(PROPERTIES)
    return [f"--vlp-model={tiny.PLAIN}", f"--vlp-data={scenes.write(pytester.path / 'scenes', 8)}"]


def test_properties_follow_the_options_and_reach_the_reports(pytester, options):
    profile = settings.default
    run = pytester.runpytest(*options, "--vlp-seed=7", "--vlp-batch-size=2", "--vlp-json=r.json", "--vlp-html=r.html")
    run.assert_outcomes(passed=1, failed=1)
    run.stdout.fnmatch_lines(["*@example(pick='*', perturb=vlp.Rescale(percent=*))"])
    (record,) = [each for each in json.loads((pytester.path / "r.json").read_text())["results"] if not each["passed"]]
    assert (record["provenance"]["seed"], record["provenance"]["batch_size"]) == (7, 2)
    page = (pytester.path / "r.html").read_text()
    assert record["attack"] in page
    assert "data:image/" in page
    assert settings.default is profile


def test_a_property_of_another_task_gets_that_tasks_model(pytester, options):
    run = pytester.runpytest(*options, "--vlp-model=entailment=albef:absent.pth", "-k", "test_holds")
    run.assert_outcomes(failed=1)
    run.stdout.fnmatch_lines(["*absent.pth*"])


def test_properties_run_under_xdist(pytester, options):
    run = pytester.runpytest(*options, "-n1")
    run.assert_outcomes(passed=1, failed=1)
    run.stdout.fnmatch_lines(["*@example(pick='*', perturb=vlp.Rescale(percent=*))"])


class Darken(vlp.Perturbation):
    def __init__(self, levels, *, channel=0):
        self._table = [max(level - levels * (band == channel), 0) for band in range(3) for level in range(256)]

    def change_image(self, image, context=None):
        return image.point(self._table)


def test_a_perturbation_that_is_no_dataclass_prints_as_the_code_that_made_it():
    drawn = vlp.Compose(Darken(90, channel=2), vlp.Jpeg(quality=50))
    assert repr(drawn) == "vlp.Compose(Darken(90, channel=2), vlp.Jpeg(quality=50))"
    assert repr(copy.deepcopy(drawn)) == repr(eval(repr(drawn))) == repr(drawn)
