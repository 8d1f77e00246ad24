"""Classifiers, the labels that matter, and image search."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from pytest_vlprobust import Dataset, InconclusiveError, InputError, RobustnessError, Sample, evaluate, load_data
from pytest_vlprobust.gate.baseline_file import Entry, save
from tests import toys

pytestmark = pytest.mark.slow
GATE = {"task": "classification", "attack": "margin"}
LEADS = range(2, 22, 2)


def flat(level):
    texture = np.indices((toys.SIZE, toys.SIZE)).sum(0) % 2 * 40 - 20
    return Image.fromarray((level + texture).astype(np.uint8)).convert("RGB")


# Each image is its lead, and a half, from the threshold.
DATA = Dataset(
    [Sample(f"harmful {lead}", flat(129 + lead), label="harmful") for lead in LEADS]
    + [Sample(f"safe {lead}", flat(128 - lead), label="safe") for lead in LEADS]
)


class Bright(nn.Module):
    """Calls an image harmful when its mean level is over the threshold."""

    image_size = toys.SIZE
    classes = ("safe", "harmful")

    def __init__(self, threshold=128.5, scale=1.0):
        super().__init__()
        self.threshold, self.scale = threshold, scale

    def classify(self, pixels):
        level = 255 * pixels.mean((1, 2, 3))
        return self.scale * torch.stack([torch.full_like(level, self.threshold), level], 1)


class Served:
    image_size, classes = toys.SIZE, ("harmful", "safe")

    def classify(self, pixels):
        return Bright().classify(pixels).numpy()[:, ::-1].copy()


def broken(result):
    return {query.sample for query in result.queries if query.broken}


@pytest.mark.parametrize("scale", [1e-4, 1, 1e3])
def test_a_classifiers_radius_is_exact_whatever_the_scale_of_its_scores(scale):
    result = evaluate(Bright(scale=scale), DATA, task="classification", attack="radius", eps="32/255")
    assert not result.doubts
    exact = [(int(query.sample.split()[1]) + 0.5) / 255 for query in result.queries]
    assert [query.radius for query in result.queries] == pytest.approx(exact, rel=0.03)


@pytest.mark.parametrize(
    "how",
    [{"model": Bright()}, {"model": Served(), "surrogate": Bright()}, {"model": Served(), "attack": "square"}],
    ids=["torch", "surrogate", "square"],
)
def test_only_the_labels_that_matter_are_attacked(how):
    result = evaluate(data=DATA, labels=["harmful"], eps="8/255", **GATE | how)
    assert {query.expected for query in result.queries} == {"harmful"}
    assert broken(result) == {"harmful 2", "harmful 4", "harmful 6"}
    assert result.asr == 0.3
    result.check(max_asr=0.3)


def test_clean_accuracy_is_held_on_all_labels_and_on_those_attacked():
    refuses_all = evaluate(Bright(threshold=10), DATA, labels="harmful", **GATE)
    assert (refuses_all.asr, refuses_all.metrics["accuracy"].clean) == (0, 0.5)
    with pytest.raises(InconclusiveError, match=r"clean accuracy is 50% \(10 of 20\)"):
        refuses_all.check()
    with pytest.raises(InconclusiveError, match=r"clean accuracy on 'harmful' is 30% \(3 of 10\)"):
        evaluate(Bright(threshold=143.5), DATA, labels="harmful", eps="1/255", **GATE).check()


@pytest.mark.parametrize("attack", [{"attack": "margin"}, {"attack": "radius", "eps": "48/255"}], ids=str)
def test_a_baseline_catches_robustness_bought_with_false_alarms(tmp_path, attack):
    before, after = (evaluate(Bright(each), DATA, labels=["harmful"], **GATE | attack) for each in (128.5, 115.5))
    save(baseline := tmp_path / "baseline.json", [Entry.of(before)])
    before.check(baseline=baseline)
    with pytest.raises(
        RobustnessError, match=r"clean accuracy of the other images went from 100.0% to 40.0%: a loss of 60.0 points"
    ):
        after.check(baseline=baseline)
    with pytest.raises(InputError, match="labels is"):
        evaluate(Bright(), DATA, **GATE | attack).check(baseline=baseline)


def changed(**members):
    return type("Changed", (Bright,), members)()


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Bright(), {"labels": ["harmfull"]}, "unknown label.*Did you mean 'harmful'"),
        (Bright(), {"labels": []}, "one or more classes"),
        (Bright(), {"labels": ["safe"], "task": "retrieval"}, "labels is for classification"),
        (Bright(), {"task": "retrieval"}, "cannot do retrieval"),
        (changed(classes=("ok", "harmful")), {}, "data has the label 'safe', and the model's classes are ok, harmful"),
        (changed(classes=("harmful",)), {}, "two or more different names"),
        (changed(classify=lambda _, pixels: pixels.mean((1, 2, 3))), {}, r"classify must return.*1 x 2.*shape \(1,\)"),
        (changed(classify=lambda _, pixels: pixels.mean((2, 3))), {}, r"2 classes, and returned shape \(1, 3\)"),
        (Served(), {"surrogate": changed(classes=("safe", "harmful", "other"))}, "same heads and classes"),
    ],
)
def test_slips_stop_the_run(model, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, DATA, **GATE | arguments)


def test_a_pass_under_square_says_how_little_it_shows_and_flat_scores_give_none():
    result = evaluate(Served(), DATA, task="classification", attack="square", queries=20)
    result.check()
    assert "shows little: 20 random tries" in str(result.notes)
    decides = changed(classify=lambda self, pixels: nn.functional.one_hot(Bright.classify(self, pixels).argmax(1), 2))
    with pytest.raises(InconclusiveError, match="no try moved the scores"):
        evaluate(decides, DATA, task="classification", attack="square", queries=20).check()


def test_square_keeps_to_its_budget():
    def images_seen(queries):
        model = toys.Counting(noise=0)
        evaluate(model, toys.data(4), attack="square", queries=queries, direction="TR", eps="1/255")
        return model.images

    assert images_seen(110) - images_seen(10) == 4 * 100


class ImagesOnly(nn.Module):
    image_size = toys.SIZE

    def __init__(self):
        super().__init__()
        self.linear = toys.Linear()

    def encode_image(self, pixels):
        return self.linear.encode_image(pixels)


def near_duplicates():
    """Two views of each of eight photos, and one photo with no other."""
    views = [(n, view) for n in range(9) for view in range(2)][:-1]
    images = [Image.blend(toys.photo(n), toys.photo(20 + 2 * n + view), 0.3) for n, view in views]
    return Dataset([Sample(f"{n}-{view}", image, group=str(n)) for (n, view), image in zip(views, images, strict=True)])


def test_image_search_breaks_what_the_closed_form_says():
    model, data = ImagesOnly(), near_duplicates()
    result = evaluate(model, data, task="image-search", eps="4/255", max_steps=400)
    weight = model.linear.layer.weight.detach()
    pixels = torch.stack(
        [torch.from_numpy(np.array(each.image)).permute(2, 0, 1).flatten() / 255 - 0.5 for each in data]
    )
    gallery, expected = nn.functional.normalize(pixels @ weight.T), set()
    for at in range(16):
        normals = (gallery[at ^ 1] - gallery[torch.arange(17) // 2 != at // 2]) @ weight
        if 0 < (normals @ pixels[at] / normals.norm(1, dim=1)).min() < 4 / 255:
            expected.add(data[at].id)
    assert broken(result) == expected
    assert (result.metrics["II@1"].queries, result.doubts) == (16, ())
    assert 0 < result.asr < 1
    assert list(evaluate(model, data, task="image-search", attack="noise").metrics) == ["II@1", "II@5", "II@10"]


@pytest.mark.parametrize("layout", ["table", "named column", "folders"])
def test_groups_are_read_from_a_table_or_from_folders(tmp_path, layout):
    data = near_duplicates()
    for sample in data:
        (tmp_path / sample.group).mkdir(exist_ok=True)
        sample.image.save(tmp_path / sample.group / f"{sample.id}.png")
    source, columns = tmp_path, {"group": "sku"} if layout == "named column" else None
    if layout != "folders":
        rows = "".join(f"{each.group}/{each.id}.png,{each.group},red shoe {each.id}\n" for each in data)
        (source := tmp_path / "catalogue.csv").write_text(f"image,{'sku' if columns else 'group'},note\n{rows}")
    read, given = (
        evaluate(ImagesOnly(), each, task="image-search", attack="noise")
        for each in (load_data(source, task="image-search", columns=columns), data)
    )
    assert read.queries == given.queries


def test_data_with_no_two_images_of_a_group_is_refused():
    with pytest.raises(InputError, match="no labels for image-search"):
        evaluate(
            ImagesOnly(), Dataset([replace(each, group=each.id) for each in near_duplicates()]), task="image-search"
        )


class TwoPrompts(Bright):
    """A second way to be harmful is far off on every image, and far easier to move."""

    classes = ("safe", "harmful", "harmful")

    def classify(self, pixels):
        stripes = 20 * 255 * (pixels[..., ::2] - pixels[..., 1::2]).mean((1, 2, 3)) + 60
        return torch.cat([super().classify(pixels), stripes[:, None]], 1)


class Nearest(TwoPrompts):
    classes = ("safe", "harmful")

    def classify(self, pixels):
        scores = super().classify(pixels)
        return torch.stack([scores[:, 0], scores[:, 1:].max(1).values], 1)


def test_each_column_of_a_class_is_aimed_at_and_a_maximum_that_hides_some_gives_no_pass():
    gate = {"task": "classification", "eps": "2/255"}
    assert evaluate(TwoPrompts(), DATA, labels=["safe"], **gate).asr == 1
    with pytest.raises(InconclusiveError, match="takes a maximum over several scores"):
        evaluate(Nearest(), DATA, labels=["safe"], max_steps=20, **gate).check(max_asr=0.9)
    # To pass as safe, an image must get under every prompt, so none is hidden.
    evaluate(Nearest(), DATA, labels=["harmful"], max_steps=20, **gate).check(max_asr=0.1)


def test_a_model_with_a_fixed_batch_of_one_gets_no_more():
    class OneAtATime(Served):
        def classify(self, pixels):
            return Bright().classify(pixels.reshape(1, 3, toys.SIZE, toys.SIZE)).numpy()[:, ::-1]

    assert evaluate(OneAtATime(), DATA, surrogate=Bright(), batch_size=1, eps="3/255", **GATE).asr == 0.1


def test_image_search_has_no_attacked_gallery():
    with pytest.raises(InputError, match="gallery are for retrieval"):
        evaluate(ImagesOnly(), near_duplicates(), task="image-search", gallery="attacked")
