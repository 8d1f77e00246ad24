"""What is judged is this model, as its owner runs it, on this data as it is now."""

import copy
import gc
import json
import subprocess
import sys
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pytest_vlprobust import Dataset, InconclusiveError, InputError, Sample, evaluate, load_data
from pytest_vlprobust.attacks import Inputs, Traits
from pytest_vlprobust.attacks.margin import Margin
from tests import toys

ATTACK = {"attack": "margin", "eps": "7/255", "direction": "TR", "steps": 3}


class Forgetful(toys.Cells):
    """Its tokenizer, which no fingerprint can look into, may lose one caption."""

    def __init__(self, lost):
        super().__init__()
        self.is_lost = frozenset(lost).__contains__

    def encode_text(self, texts):
        return super().encode_text(texts) * torch.tensor([[-1 if self.is_lost(text) else 1] for text in texts])


def test_a_second_model_is_not_scored_with_the_first_ones_captions(tmp_path):
    data = toys.cells_data()
    whole, lossy = (evaluate(Forgetful(lost), data, cache_dir=tmp_path, **ATTACK) for lost in ([], ["cell 9"]))
    assert (whole.metrics["TR@1"].right_clean, lossy.metrics["TR@1"].right_clean) == (16, 15)
    assert lossy.provenance["cases_from_cache"] == 0


def test_a_setting_that_changes_in_place_gets_a_new_gallery():
    class Switch(toys.Cells):
        lost = ""

        def encode_text(self, texts):
            return super().encode_text(texts) * torch.tensor([[-1 if text == self.lost else 1] for text in texts])

    model, data = Switch(), toys.cells_data()
    assert evaluate(model, data, **ATTACK).metrics["TR@1"].right_clean == 16
    model.lost = "cell 9"
    assert evaluate(model, data, **ATTACK).metrics["TR@1"].right_clean == 15


def test_models_that_differ_only_far_from_the_clean_images_share_no_cached_inputs(tmp_path):
    def run(width):
        model = toys.Cells(3, hide=lambda levels: nn.functional.hardshrink(levels, width))
        return evaluate(model, toys.cells_data(), cache_dir=tmp_path, **ATTACK).provenance["cases_from_cache"]

    assert [run(100.0), run(100.0), run(60.0)] == [0, 16, 0]


class Push:
    traits = Traits(revision=1)

    def __init__(self, levels):
        self.levels = levels

    def run(self, problem):
        return Inputs(problem.images + self.levels / 255)


@dataclass
class PushByTensor(Push):
    """A tensor's repr leaves out most of it."""

    pattern: torch.Tensor

    def run(self, problem):
        return Inputs(problem.images + self.pattern[1000] / 255)


@pytest.mark.parametrize("make", [Push, lambda levels: PushByTensor(torch.eye(2000)[1000] * levels)])
def test_an_attack_object_never_gets_another_options_inputs(tmp_path, make):
    found = [evaluate(toys.Cells(), toys.cells_data(), attack=make(n), eps="8/255", cache_dir=tmp_path) for n in (1, 8)]
    assert [round(255 * each.queries[0].distance) for each in found] == [1, 8]


def test_a_plain_attack_objects_options_are_part_of_a_baselines_key():
    assert evaluate(toys.Cells(), toys.cells_data(), attack=Push(2)).settings["options"] == {"levels": 2}


class Adapted(toys.Cells):
    """With its adapter, merged or not, every query breaks. Without it, none does."""

    def __init__(self, when):
        super().__init__()
        self.when, self.merged, self.adapter = when, False, nn.Parameter(torch.tensor(3.1))

    def merge(self):
        if not self.merged:
            self.fragility.data += self.adapter.data
            self.merged = True
            if "deletes" in self.when:
                del self.adapter

    def train(self, mode=True):
        if "eval" in self.when and not mode:
            self.merge()
        return super().train(mode)

    def encode_image(self, images):
        if "first use" in self.when:
            self.merge()
        return super().encode_image(images)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("when", ["eval", "first use", "eval, and deletes it", "first use, and deletes it"])
def test_a_model_that_changes_itself_is_judged_so_and_returned_as_it_was(when, dtype):
    model = Adapted(when).to(dtype)
    state = copy.deepcopy(model.state_dict())
    for _ in range(2):
        assert evaluate(model, toys.cells_data(), **ATTACK).asr == 1
        assert (model.training, model.merged) == (True, False)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.fixture
def on_disk(tmp_path):
    for sample in toys.cells_data():
        sample.image.save(tmp_path / f"{sample.id}.png")
    return load_data([(tmp_path / f"{sample.id}.png", sample.captions) for sample in toys.cells_data()])


def test_data_that_changed_between_two_evaluations_gets_a_new_fingerprint(on_disk):
    model, in_memory = toys.Cells(), toys.cells_data()
    changes = [
        (on_disk, lambda: toys.photo(0).save(on_disk[3].image)),
        (in_memory, lambda: in_memory[3].image.paste(toys.photo(0))),
        (in_memory, lambda: in_memory.samples.__setitem__(4, Sample("4", toys.photo(1), ("cell 4",)))),
    ]
    for data, change in changes:
        before = evaluate(model, data, **ATTACK)
        change()
        after = evaluate(model, data, **ATTACK)
        assert after.settings["data"] != before.settings["data"]
        assert after.metrics["TR@1"].right_clean == before.metrics["TR@1"].right_clean - 1


def test_data_that_changes_during_an_evaluation_is_no_verdict(on_disk):
    class Meddle:
        def run(self, problem):
            toys.photo(0).save(on_disk[3].image)
            return Inputs(problem.images + problem.eps)

    with pytest.raises(InconclusiveError, match="changed during the test"):
        evaluate(toys.Cells(), on_disk, attack=Meddle())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_default_dtype_changes_nothing(dtype):
    def run():
        result = evaluate(copy.deepcopy(model), data, **ATTACK)
        return result.queries, result.doubts, result.evidence(result.queries[0]).clean_image.tobytes()

    model, data = toys.Linear(), toys.data()
    expected = run()
    torch.set_default_dtype(dtype)
    try:
        assert (run(), torch.get_default_dtype()) == (expected, dtype)
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_image_with_the_very_same_caption_is_right_in_image_retrieval():
    def run(twins_caption, **attack):
        twin = Sample(
            "twin", toys.cells_data()[0].image.point(lambda level: level + 9 * (level > toys.GREY)), (twins_caption,)
        )
        result = evaluate(toys.Cells(), Dataset([*toys.cells_data(), twin]), direction="IR", **attack)
        return result, next(query for query in result.queries if query.sample == "0")

    assert not run("cell 00", attack="fgsm")[1].right_clean
    for attack in ({"attack": "margin", "eps": "60/255"}, {"attack": "radius", "eps": "120/255"}):
        result, query = run("cell 0", **attack)
        assert (query.right_clean, query.broken, result.doubts) == (True, False, ())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file size limits")
@pytest.mark.slow
def test_a_full_temporary_folder_gets_a_message(pytestconfig):
    script = """
import json, resource
from pytest_vlprobust import InputError, evaluate
from tests import toys
resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
try:
    evaluate(toys.Cells(), toys.cells_data(), attack="fgsm")
except InputError as error:
    print(json.dumps(str(error)))
"""
    done = subprocess.run([sys.executable, "-Bc", script], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "Make room there, or set TMPDIR" in json.loads(done.stdout)
    assert not done.stderr


@pytest.mark.parametrize("through", [lambda images: images, lambda images: images.data], ids=["itself", "data"])
def test_a_model_that_normalises_its_input_in_place_is_attacked_as_any_other(through):
    class InPlace(toys.Cells):
        def encode_image(self, images):
            through(images).sub_(0.5)
            return super().encode_image(images + 0.5)

    result = evaluate(InPlace(3), toys.cells_data(), **ATTACK)
    assert (result.asr, result.doubts) == (1, ())


def test_what_an_attack_submits_counts_beside_what_it_returns():
    class Both:
        def run(self, problem):
            Margin(steps=2).run(problem)
            return Inputs(problem.images + problem.eps)

    assert evaluate(toys.Cells(3), toys.cells_data(), attack=Both(), eps="7/255", direction="TR").asr == 1


@pytest.mark.parametrize(("scale", "message"), [(255, "from 0 to 255"), (0, "only the change")])
def test_an_attack_that_returns_the_wrong_thing_is_refused(scale, message):
    attack = SimpleNamespace(run=lambda problem: Inputs(scale * problem.images + problem.eps))
    with pytest.raises(InputError, match=message):
        evaluate(toys.Cells(3), toys.cells_data(), attack=attack)


@pytest.mark.parametrize(
    "arguments", [{}, {"surrogate": toys.Linear(), "pipeline": toys.unchanged}], ids=["plain", "shipped"]
)
def test_an_evaluations_threads_end_with_its_result(arguments):
    """While they live, torch's own threads stop spinning, and small models run at half their speed."""
    before = set(threading.enumerate())
    gc.disable()
    try:
        evaluate(toys.Linear(), toys.data(4), attack="margin", steps=1, **arguments)
        for thread in set(threading.enumerate()) - before:
            thread.join(5 * thread.name.startswith("ThreadPool"))
            assert not (thread.name.startswith("ThreadPool") and thread.is_alive())
    finally:
        gc.enable()
