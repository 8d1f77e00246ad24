"""The attacks, grounding and re-ranking against the outputs of the official code."""

import sys
from collections import UserDict
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms.functional import to_pil_image

from pytest_vlprobust import evaluate
from pytest_vlprobust.attacks import Problem
from pytest_vlprobust.attacks.optimisers import FixedSteps
from pytest_vlprobust.attacks.published.coattack import BertAttack
from pytest_vlprobust.data import Dataset, Sample
from pytest_vlprobust.data.samples import ENTAILMENT_LABELS
from pytest_vlprobust.engine.evaluation import Evaluation
from pytest_vlprobust.engine.prepared_model import PreparedModel
from pytest_vlprobust.perturbations import language_models
from pytest_vlprobust.settings import Run
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.tasks import grounding
from pytest_vlprobust.tasks.contest import NOBODY
from pytest_vlprobust.tasks.entailment import Entailment
from tests import golden

INPUTS = golden.tensors("inputs")
COUNT = len(INPUTS["images"])
ONE_BATCH = {"batch_size": COUNT, "device": "cpu"}
ALPHA = 3
# After the first step, pixels round differently and a few near-zero gradients change sign: up to 1.5e-5 was seen.
LATER_LOSS_TOLERANCE = 1e-4
# Options that are left out are the defaults for the model and task, which this checks too.
ATTACKS = {
    "image_uni_cls": {"attack": "pgd", "target": "uni"},
    "image_uni_full": {"attack": "pgd", "target": "uni", "pooling": "full"},
    "image_multi_cls": {"attack": "pgd", "pooling": "cls"},
    "image_multi_full": {"attack": "pgd"},
    "image_logit": {"attack": "ssap", "task": "entailment"},
    "coattack_uni_cls": {"attack": "coattack", "target": "uni"},
    "coattack_multi_cls": {"attack": "coattack", "pooling": "cls"},
    "coattack_multi_full": {"attack": "coattack"},
    "coattack_logit": {"attack": "coattack", "task": "entailment"},
}


def pairs():
    """Each sample's id is its row in the reference tensors."""
    rows = enumerate(zip(INPUTS["images"], golden.CAPTIONS["raw"], strict=True))
    return Dataset(
        [
            Sample(str(row), to_pil_image((image * 255).round().byte()), (text,), hypotheses=[(text, "entailment")])
            for row, (image, text) in rows
        ]
    )


def rows_of(task, cases):
    return [int(task.data[case.sample].id) for case in cases]


def replay(task="retrieval", **arguments):
    """Run a named attack from the saved start with the saved captions, and record each step."""
    rows, losses, gradients, take_step = [], [], [], FixedSteps.step

    def saved_start(problem, *_):
        rows[:] = rows_of(problem.task, problem.cases)
        return INPUTS["start_delta"][rows] / problem.eps

    def saved_captions(_, problem):
        return [(golden.CAPTIONS["adversarial_captions"][row],) for row in rows_of(problem.task, problem.cases)]

    def saved_label(entailment, query):
        # The paper's protocol keeps entailment pairs only, and the reference has all three labels.
        return ENTAILMENT_LABELS[INPUTS["ve_labels"][int(entailment.data[query.sample].id)]]

    def recorded_step(optimiser, walk, loss, gradient, step):
        # The official loss is the batch's mean.
        losses.append(loss.mean())
        gradients.append(gradient[torch.tensor(rows).argsort()] / COUNT)
        return take_step(optimiser, walk, loss, gradient, step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Problem, "uniform", saved_start)
        patch.setattr(BertAttack, "swap", saved_captions)
        patch.setattr(language_models, "masked_language_model", lambda *_: None)
        patch.setattr(Entailment, "expected", saved_label)
        patch.setattr(FixedSteps, "step", recorded_step)
        model = golden.model("ve" if task == "entailment" else "retrieval", task)
        result = evaluate(model, pairs(), task=task, protocol="paper", **ONE_BATCH, **arguments)
    scored = {int(query.sample): torch.from_numpy(query.witness.image) for query in result.queries}
    final_image = torch.stack([scored[row] for row in range(COUNT)])
    return SimpleNamespace(losses=torch.stack(losses), gradient=gradients[0], final_image=final_image)


@cache
def outputs_of(name):
    run = replay(**ATTACKS[name])
    outputs = {"loss": run.losses[0], "grad": run.gradient, "loss_per_step": run.losses}
    if name.startswith("coattack"):
        first = replay(**ATTACKS[name], alpha=0, steps=1).losses[0]
        outputs |= {"terms": torch.stack([first, (run.losses[0] - first) / ALPHA]), "final_image": run.final_image}
    return outputs


def assert_attack_matches(tensor, actual):
    if tensor.endswith(".loss_per_step"):
        expected = golden.tensors("attacks")[tensor]
        torch.testing.assert_close(actual, expected, rtol=0, atol=LATER_LOSS_TOLERANCE, msg=f"{tensor}: ".__add__)
    else:
        golden.assert_matches("attacks", tensor, actual)


@pytest.mark.parametrize("tensor", sorted(golden.tensors("attacks")))
def test_attack(tensor):
    name, part = tensor.split(".")
    assert_attack_matches(tensor, outputs_of(name)[part])


def test_a_step_that_is_slightly_too_long_does_not_match():
    run = replay(attack="coattack", step_size="0.251/255")
    for part, actual in (("loss_per_step", run.losses), ("final_image", run.final_image)):
        with pytest.raises(AssertionError, match=part):
            assert_attack_matches(f"coattack_multi_full.{part}", actual)


def judged(model, data, kinds, **arguments):
    """The task, its cases in the reference's order, and their scores."""
    session = PreparedModel(model, data, Spec.parse(arguments), Run(**ONE_BATCH))
    with session.active():
        task = session.task(kinds)
        cases = sorted(map(task.whole, range(COUNT)), key=lambda case: task.data[case.sample].id)
        seen = task.gallery.seen([case.sample for case in cases])
        return task, cases, seen, task.scorer(task.judge, cases)(seen)


@pytest.mark.parametrize(("kind", "tensor"), [("TR", "score_i2t"), ("IR", "score_t2i")])
@pytest.mark.parametrize(
    ("checkpoint", "family", "protocol", "file"),
    [
        ("retrieval", "albef", "paper", "retrieval"),
        ("retrieval", "albef", None, "retrieval"),
        # The paper's protocol would clean the captions by ALBEF's rules, which are not LAVIS's.
        ("retrieval", "albef-lavis", None, "lavis"),
    ],
)
def test_reranked_scores(checkpoint, family, protocol, file, kind, tensor):
    task, _, _, contest = judged(golden.model(checkpoint, family=family), pairs(), (kind,), protocol=protocol)
    scores = torch.full((COUNT, COUNT), torch.nan)
    for row, rivals in enumerate(contest.rivals.tolist()):
        columns = [int(task.data[rival].id) for rival in rivals if rival != NOBODY]
        scores[row, row], scores[row, columns] = contest.right[row, 0], contest.wrong[row, : len(columns)]
    # Off the shortlist the official score is -100. Ours adds the cosine, to keep those in order.
    golden.assert_matches(file, tensor, scores.masked_fill((scores + 100).abs() <= 1, -100))


def test_reranked_recall():
    result = evaluate(golden.model("retrieval"), pairs(), attack="pgd", eps=0, protocol="paper", **ONE_BATCH)
    assert (result.metrics["TR@1"].clean, result.metrics["IR@1"].clean) == (0, 0.5)


def scenes_to_ground():
    """The reference made up an original size for each image, so a blank of that size stands for its pixels."""
    model = golden.model("retrieval", "grounding")
    model.preprocess = lambda blank: INPUTS["images"][(blank.getpixel((0, 0))[0] - blank.getpixel((0, 0))[1]) % COUNT]
    samples = [
        Sample(
            str(row),
            Image.new("RGB", (each["width"], each["height"]), (row, 0, 0)),
            phrases=[(golden.CAPTIONS["raw"][row], each["true_box_xywh"])],
            proposals=each["boxes_xywh"],
        )
        for row, each in enumerate(golden.GROUNDING)
    ]
    return model, Dataset(samples)


@pytest.fixture(scope="module")
def grounded():
    task, cases, seen, contest = judged(*scenes_to_ground(), ("accuracy",), task="grounding", protocol="paper")
    heat = grounding.heat_maps(task.judge, seen.tokens, task.judge.pair([case.texts for case in cases]))
    return SimpleNamespace(heat=heat, contest=contest)


def box_scores(heat, boxes, expected):
    size = expected["width"], expected["height"]
    rows, columns = grounding.box_weights(np.array(boxes, np.float64), (0, 0, *size), heat.shape)
    return ((rows @ heat) * columns).sum(1)


def test_heat_maps(grounded):
    golden.assert_matches("grounding", "gradcam_block2", grounded.heat)


@pytest.mark.parametrize("row", range(COUNT))
def test_enlarged_map(grounded, row):
    """The task never enlarges a map, but the score of a box of one pixel is that pixel of it."""
    expected = golden.GROUNDING[row]
    pixels = [(x, y, 1, 1) for y in range(expected["height"]) for x in range(expected["width"])]
    enlarged = box_scores(grounded.heat[row], pixels, expected).view(expected["height"], expected["width"])
    golden.assert_matches("grounding", f"upsampled_{row}", enlarged)


@pytest.mark.parametrize("row", range(COUNT))
def test_box_scores_and_pick(grounded, row):
    expected, contest = golden.GROUNDING[row], grounded.contest
    official = torch.tensor(expected["scores"])
    assert (box_scores(grounded.heat[row], expected["boxes_xywh"], expected) - official).norm() < 1e-4 * official.norm()

    shares, wrong = contest.right[row].clone(), contest.rivals[row] != NOBODY
    shares[contest.rivals[row, wrong]] = contest.wrong[row, wrong]
    # The task puts "no box" first, and divides by the top score.
    torch.testing.assert_close(shares[1 : len(official) + 1], official / official.abs().max(), rtol=0, atol=1e-4)
    assert shares.argmax() - 1 == expected["picked"]


def verdicts():
    spec = Spec.parse({"attack": "pgd", "eps": 0, "task": "grounding", "protocol": "paper"})
    # One of the made-up boxes overhangs its image by more than `evaluate` accepts.
    queries = Evaluation(*scenes_to_ground(), spec, Run(**ONE_BATCH)).result().queries
    return [query.right_clean for query in sorted(queries, key=lambda query: query.sample)]


def test_grounding_verdicts():
    assert verdicts() == [each["correct"] for each in golden.GROUNDING]
    assert set(verdicts()) == {True, False}


@pytest.mark.parametrize("row", range(COUNT))
def test_the_verdict_turns_at_the_official_overlap(monkeypatch, row):
    for shift, is_right in ((-1e-6, True), (1e-6, False)):
        monkeypatch.setattr(grounding, "LEAST_OVERLAP", golden.GROUNDING[row]["iou"] + shift)
        assert verdicts()[row] is is_right


def test_every_reference_tensor_is_covered(pytester, monkeypatch):
    """Runs the tests that compare, and notes each tensor that they read."""
    covered, tensors = set(), golden.tensors

    class Noting(UserDict):
        def __init__(self, file):
            super().__init__(tensors(file))
            self.file = file

        def __getitem__(self, name):
            covered.add((self.file, name))
            return super().__getitem__(name)

    monkeypatch.setattr(golden, "tensors", Noting)
    for module in [name for name in sys.modules if name.endswith("test_albef_golden")]:
        monkeypatch.delitem(sys.modules, module)  # It reads the inputs when it is imported.
    chosen = [golden.FOLDER.parent / "models" / "test_albef_golden.py"]
    chosen += [f"{__file__}::{name}" for name in ("test_attack", "test_enlarged_map")]
    run = pytester.inline_run(*chosen, "-m", "not real_weights", "-k", "not can_fail", "-p", "no:cacheprovider")
    assert run.ret == pytest.ExitCode.OK

    files = [file for folder in (golden.FOLDER, golden.FULL_FOLDER) for file in folder.glob("*.safetensors")]
    assert covered == {(file.stem, name) for file in files for name in load_file(file)}
