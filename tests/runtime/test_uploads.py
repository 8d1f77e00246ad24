"""With a pipeline, the attacker changes the upload, and the real steps judge it."""

import io
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

from pytest_vlprobust import Dataset, InconclusiveError, InputError, RobustnessError, Sample, evaluate, load_model
from pytest_vlprobust import strategies as vlp
from pytest_vlprobust.gate.baseline_file import Entry, save
from pytest_vlprobust.runtime import uploads
from tests import tiny, toys
from tests.tiny import scenes

pytestmark = pytest.mark.slow
MODEL = toys.Linear(noise=1.5)
GATE = {"attack": "margin", "eps": "4/255", "direction": "TR"}
COUNT = 12


def enlarged(data, change=toys.unchanged):
    """Each image at a size of its own."""
    sizes = [(sample.image.width * (3 + n % 2), sample.image.height * (3 + n % 3)) for n, sample in enumerate(data)]
    images = [change(each.image.resize(size, Image.Resampling.NEAREST)) for each, size in zip(data, sizes, strict=True)]
    return replace(data, samples=[replace(each, image=image) for each, image in zip(data, images, strict=True)])


def shrink(image):
    return image.resize((toys.SIZE, toys.SIZE), Image.Resampling.BOX)


def jpeg(image, quality=75):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def as_image(levels):
    return Image.fromarray(levels.transpose(1, 2, 0))


def is_wrong(image, number):
    seen = MODEL.encode_image(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255)
    return (seen @ torch.nn.functional.normalize(MODEL.meanings[:COUNT]).T).argmax() != number


def check_is_exact(result, data, pipeline):
    radii, by_id = toys.exact_radii(MODEL, COUNT), {sample.id: sample for sample in data}
    assert 0 < result.asr < 1
    assert not result.doubts
    for query in result.queries:
        number, upload = int(query.sample[3:]), as_image(query.witness.image)
        assert np.abs(np.array(upload, int) - np.array(by_id[query.sample].image)).max() <= 4
        assert is_wrong(pipeline(upload), number) == (not query.right_adversarial)
        assert query.right_adversarial == (radii[number] > 4 / 255) or radii[number] == pytest.approx(4 / 255, rel=0.1)


PATHS = {
    "resize": (toys.unchanged, shrink),
    "crop off the centre": (
        lambda image: ImageOps.expand(image, (70, 3, 5, 20), "grey"),
        lambda image: shrink(image.crop((70, 3, image.width - 5, image.height - 20))),
    ),
    "mirror": (ImageOps.mirror, lambda image: shrink(ImageOps.mirror(image))),
    "swapped channels": (
        lambda image: Image.merge("RGB", image.split()[::-1]),
        lambda image: shrink(Image.merge("RGB", image.split()[::-1])),
    ),
}


@pytest.mark.parametrize("name", PATHS)
def test_it_breaks_what_the_closed_form_says(name):
    before, pipeline = PATHS[name]
    data = enlarged(toys.data(COUNT), before)
    check_is_exact(evaluate(MODEL, data, pipeline=pipeline, **GATE), data, pipeline)


def test_a_surrogate_works_behind_it_too():
    data = enlarged(toys.data(COUNT))
    check_is_exact(evaluate(toys.Exported(MODEL), data, surrogate=MODEL, pipeline=shrink, **GATE), data, shrink)


def test_a_large_upload_is_searched_in_blocks_and_judged_whole(monkeypatch):
    monkeypatch.setattr(uploads, "PIXELS_SEARCHED", 3000)
    data = enlarged(enlarged(toys.data(COUNT)))
    check_is_exact(result := evaluate(MODEL, data, pipeline=shrink, **GATE), data, shrink)
    monkeypatch.setattr(uploads, "MOST_PIXELS_WITHOUT_BLOCKS", 10_000)
    assert evaluate(MODEL, data, pipeline=shrink, **GATE).asr == result.asr
    with pytest.raises(InputError, match="the limit is 10,000 for any budget but"):
        evaluate(MODEL, data, pipeline=shrink, attack="margin", norm="l2")


@pytest.mark.parametrize(
    "pipeline", [jpeg, lambda image: image.filter(ImageFilter.GaussianBlur(2))], ids=["jpeg", "blur"]
)
def test_the_search_goes_through_steps_that_would_undo_an_attack_that_ignored_them(pipeline):
    model, data = load_model(tiny.PLAIN), enlarged(scenes.dataset(16, seed=3))
    gate = {"task": "classification", "attack": "margin", "eps": "2/255"}
    through = evaluate(model, data, pipeline=pipeline, **gate)
    ignoring = evaluate(model, data, pipeline=toys.unchanged, **gate)
    assert through.asr > 0.8
    assert not through.doubts

    def uploaded(result):
        images = {query.sample: pipeline(as_image(query.witness.image)) for query in result.queries}
        served = replace(data, samples=[replace(each, image=images[each.id]) for each in data])
        return evaluate(model, served, task="classification", attack="noise").metrics["accuracy"].clean

    assert uploaded(through) == through.metrics["accuracy"].adversarial < uploaded(ignoring)


def crop_to_content(image):
    return shrink(image.crop(image.point(lambda level: level > 20).getbbox()))


@pytest.mark.parametrize(
    ("before", "pipeline", "reason"),
    [
        (lambda image: ImageOps.expand(image, (30, 0, 0, 9)), crop_to_content, "cannot follow the pipeline"),
        (
            lambda image: image.rotate(-90, expand=True),
            lambda image: shrink(image.rotate(90, expand=True)),
            "cannot follow",
        ),
        (toys.unchanged, lambda image: shrink(jpeg(image, random.randint(60, 99))), "another image each time"),
    ],
    ids=["a crop that the content decides", "a quarter turn", "random"],
)
def test_a_pipeline_that_the_search_cannot_follow_gives_no_verdict(before, pipeline, reason):
    with pytest.raises(InconclusiveError, match=reason):
        evaluate(MODEL, enlarged(toys.data(COUNT), before), pipeline=pipeline, **GATE).check(max_asr=0.9)


def test_a_pipeline_that_turns_random_later_gives_no_verdict():
    def pipeline(image):
        calls.append(1)
        return shrink(image).point(lambda level: level + len(calls) // 40 % 2)

    calls = []
    assert "another image each time" in str(
        evaluate(MODEL, enlarged(toys.data(COUNT)), pipeline=pipeline, **GATE).doubts
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pipeline": lambda image: 1 / 0}, "pipeline raised ZeroDivisionError on an RGB image of 16 x 16"),
        ({"pipeline": lambda image: image.thumbnail((8, 8))}, "must return a PIL image, and returned NoneType"),
        ({"pipeline": np.array}, "returned ndarray"),
        ({"pipeline": "jpeg"}, "must be a function"),
        ({"pipeline": jpeg, "attack": "radius"}, "8-bit file"),
        ({"pipeline": jpeg, "quantize": False}, "8-bit file"),
        ({"pipeline": jpeg, "task": "grounding"}, "out of their boxes"),
    ],
)
def test_a_pipeline_that_cannot_serve_stops_the_run(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(MODEL, toys.data(4), **arguments)


@pytest.mark.parametrize(
    "attack",
    [
        {"attack": "noise"},
        {"attack": "pgd", "steps": 2, "gallery": "attacked"},
        {"attack": "square", "queries": 9},
        {"attack": "margin", "patch": 0.1},
        {"attack": "margin", "source": MODEL},
    ],
    ids=lambda each: " ".join(each),
)
def test_other_attacks_change_the_upload_too(attack):
    data = enlarged(toys.data(COUNT))
    result = evaluate(MODEL, data, pipeline=shrink, direction="TR", samples=3, **attack)
    for query in result.gated_queries:
        assert as_image(query.witness.image).size == data[data.position_of[query.sample]].image.size
    assert any(query.margin != query.clean_margin for query in result.queries)


def test_a_property_changes_the_upload():
    data = Dataset(enlarged(toys.data(COUNT)))
    vlp.assert_stable(MODEL, data, vlp.Jpeg(quality=90), pipeline=shrink, direction="TR", min_margin=0.05)
    with pytest.raises(RobustnessError, match="breaks"):
        vlp.assert_stable(MODEL, data, vlp.Attack("margin", eps="4/255"), pipeline=shrink, direction="TR")


def test_a_baseline_and_the_cache_tell_pipelines_apart(tmp_path):
    def compressed(quality):
        return lambda image: shrink(jpeg(image, quality))

    data, gate = enlarged(toys.data(COUNT)), GATE | {"eps": "1/255", "steps": 2, "cache_dir": tmp_path}
    first, again, other = (evaluate(MODEL, data, pipeline=compressed(each), **gate) for each in (95, 95, 90))
    assert [each.provenance["cases_from_cache"] for each in (first, again, other)] == [0, COUNT, 0]
    assert [query.margin for query in again.queries] == pytest.approx(
        [query.margin for query in first.queries], abs=1e-5
    )
    save(tmp_path / "baseline.json", [Entry.of(first)])
    again.check(baseline=tmp_path / "baseline.json")
    with pytest.raises(InputError, match=r"pipeline is .*90.* here and .*95"):
        other.check(baseline=tmp_path / "baseline.json")


def test_a_baseline_tells_lambdas_apart_by_any_number_in_them(tmp_path):
    data, gate = enlarged(toys.data(COUNT)), GATE | {"eps": "1/255", "steps": 2}
    first = evaluate(MODEL, data, pipeline=lambda image: shrink(jpeg(image.rotate(0), 95)), **gate)
    other = evaluate(MODEL, data, pipeline=lambda image: shrink(jpeg(image.rotate(0), 90)), **gate)
    save(tmp_path / "baseline.json", [Entry.of(first)])
    with pytest.raises(InputError, match=r"pipeline is .*lambda.* here and .*lambda"):
        other.check(baseline=tmp_path / "baseline.json")


def test_the_export_holds_files_that_can_be_uploaded(pytester):
    pytester.makepyfile(f"""
        import pytest
        from pytest_vlprobust import vlp_robust
        from {__name__} import COUNT, GATE, MODEL, enlarged, shrink, toys

        vlp_model = pytest.fixture(lambda: toys.Exported(MODEL), name="vlp_model")
        vlp_data = pytest.fixture(lambda: enlarged(toys.data(COUNT)), name="vlp_data")

        @vlp_robust(pipeline=shrink, surrogate=MODEL, max_asr=0.01, **GATE)
        def test_gate(): ...
    """)
    run = pytester.runpytest("--vlp-export=out", "--vlp-html=page.html", "--vlp-no-cache")
    run.assert_outcomes(failed=1)
    run.stdout.fnmatch_lines(["*pipeline='shrink', gradients from 'Linear'*"])
    (result,) = json.loads((pytester.path / "out" / "manifest.json").read_text())["results"]
    sizes = {each["id"]: Image.open(pytester.path / "out" / each["image"]).size for each in result["samples"]}
    assert sizes == {sample.id: sample.image.size for sample in enlarged(toys.data(COUNT))}
    for query in result["queries"]:
        upload = Image.open(pytester.path / "out" / result["witnesses"][query["witness"]]["image"])
        assert upload.size == sizes[query["sample"]]
        assert is_wrong(shrink(upload), int(query["sample"][3:])) != query["right_adversarial"]


def test_square_needs_no_stand_in(monkeypatch):
    monkeypatch.setattr(uploads, "PIXELS_SEARCHED", 3000)
    data = enlarged(toys.data(COUNT), lambda image: image.rotate(-90, expand=True))
    turned = evaluate(
        MODEL,
        data,
        pipeline=lambda image: shrink(image.rotate(90, expand=True)),
        **GATE | {"attack": "square", "queries": 50, "eps": "16/255"},
    )
    assert turned.asr > 0.15
    assert not turned.doubts


def test_what_a_jpeg_drops_when_faint_and_passes_when_strong_is_found():
    signs = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0)).sign()
    pattern = (signs - signs.mean()).repeat_interleave(4, 1).repeat_interleave(4, 2)

    class Patterned(torch.nn.Module):
        image_size, classes = toys.SIZE, ("no", "yes")

        def classify(self, pixels):
            level = 255 * (pixels * pattern).mean((1, 2, 3))
            return torch.stack([torch.full_like(level, 100.0), level], 1)

    def served(levels):
        image = jpeg(as_image(levels.byte().numpy()), 40).resize((toys.SIZE,) * 2, Image.Resampling.BICUBIC)
        return float(Patterned().classify(torch.from_numpy(np.array(image)).permute(2, 0, 1)[None] / 255)[0, 1])

    # On a flat image, a JPEG rounds any faint colour away.
    flat = [torch.full((3, 32, 32), 100 + 5 * number) for number in range(8)]
    step = 4 * pattern.sign().repeat_interleave(2, 1).repeat_interleave(2, 2)
    data = Dataset([Sample(str(n), as_image(each.byte().numpy()), label="no") for n, each in enumerate(flat)])
    result = evaluate(
        Patterned(), data, task="classification", attack="margin", eps="4/255", pipeline=lambda image: jpeg(image, 40)
    )
    for query in result.queries:
        assert query.margin <= 100 - served(flat[int(query.sample)] + step) + 1e-3
