from dataclasses import replace

import pytest
import torch
import transformers

from pytest_vlprobust import Dataset, InputError, Sample, evaluate, load_data, load_model
from pytest_vlprobust.data import Phrase
from pytest_vlprobust.data.images import open_image
from tests.models.dual_builders import LAYERS, clip_tokenizer, randomised
from tests.toy_speakers import Detector, left_halves, stripes

GROUNDING = {"task": "grounding", "words": 0}


@pytest.mark.parametrize(
    ("detector", "levels"),
    # A box that has slid by a third of its width, 8, overlaps by a half. It starts 0.5 off.
    [(Detector(raises=1), 2.5), (Detector(slides=1), 13 / 6), (Detector(slides=2, boxes=1), 13 / 12)],
    ids=["another box wins", "the best box slips", "the only box slips"],
)
def test_a_detector_breaks_exactly_where_its_best_box_leaves_the_object(detector, levels):
    radius = evaluate(detector, left_halves(), attack="radius", **GROUNDING)
    assert 255 * radius.radius == pytest.approx(levels, rel=0.04)
    under, over = (evaluate(detector, left_halves(), eps=(int(levels) + more) / 255, **GROUNDING) for more in (0, 1))
    assert (under.asr, over.asr, under.doubts) == (0, 1, ())


def test_a_second_right_box_that_rises_and_slips_is_found():
    class Doubled(Detector):
        def locate(self, pixels, texts):
            rise, slide = stripes(pixels, 1)[:, None], stripes(pixels, 2)[:, None, None]
            boxes = (
                pixels.new_tensor([[0, 0, 8, 16], [2, 0, 8, 16]])
                + slide * pixels.new_tensor([[0], [2]]) * torch.eye(4)[0]
            )
            return boxes, pixels.new_tensor([1, 0.5]) + rise * pixels.new_tensor([0, 2])

    assert evaluate(Doubled(), left_halves(), eps="2/255", **GROUNDING).stages == {"quick": 1}


def test_a_detector_with_no_boxes_is_refused():
    with pytest.raises(InputError, match="N is at least 1"):
        evaluate(Detector(boxes=0), left_halves(), **GROUNDING)


def test_the_answer_is_the_best_box_on_the_original_image():
    result = evaluate(Detector(raises=1), left_halves(), eps="4/255", attack="coattack", **GROUNDING)
    assert (result.queries[0].expected, result.queries[0].answer) == ("box 0, 0, 32, 32", "box 32, 0, 32, 32")
    assert result.evidence(result.queries[0]).window == (0, 0, 64, 32)


def test_scores_before_boxes_are_refused():
    class Reversed(Detector):
        def locate(self, pixels, texts):
            return super().locate(pixels, texts)[::-1]

    with pytest.raises(InputError, match="B x N x 4 boxes, and then their B x N scores"):
        evaluate(Reversed(), left_halves(), **GROUNDING)


def picked_by_transformers(model, processor, sample):
    """x, y, width and height for each phrase."""
    image, picks = open_image(sample.image), []
    for phrase in sample.phrases:
        with torch.no_grad():
            outputs = model(
                **processor(text=[[phrase.text]], images=image, truncation=True, max_length=16, return_tensors="pt")
            )
        (found,) = processor.post_process_grounded_object_detection(outputs, 0, [image.size[::-1]])
        left, top, right, bottom = found["boxes"][found["scores"].argmax()].tolist()
        picks.append([left, top, right - left, bottom - top])
    return picks


def our_picks(model, data):
    queries = evaluate(model, data, eps=0, attack="margin", **GROUNDING).queries
    return {(q.sample, q.index): [float(each) for each in q.answer[4:].split(",")] for q in queries}


@pytest.mark.parametrize("kind", ["OwlViT", "Owlv2"])
def test_hf_picks_what_transformers_own_post_processing_does(kind, tmp_path):
    config = getattr(transformers, f"{kind}Config")(
        text_config=LAYERS, vision_config=LAYERS | {"image_size": 64, "patch_size": 16}, projection_dim=32
    )
    model = randomised(getattr(transformers, f"{kind}ForObjectDetection")(config)).eval()
    images = getattr(transformers, f"{kind}ImageProcessor")(size={"height": 64, "width": 64})
    processor = getattr(transformers, f"{kind}Processor")(images, clip_tokenizer())
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path, model_max_length=16)
    phrases = [Phrase(text, (0, 0, 9, 9)) for text in ("a cat", "the small red chair")]
    photos = [
        open_image(each.image).resize(size) for each, size in zip(load_data(), [(90, 60), (50, 80)], strict=False)
    ]
    data = Dataset([Sample(str(n), photo, phrases=phrases) for n, photo in enumerate(photos)])
    ours = our_picks(f"hf:{tmp_path}", data)
    for sample in data:
        for index, theirs in enumerate(picked_by_transformers(model, processor, sample)):
            assert ours[sample.id, index] == pytest.approx(theirs, abs=1.5)


@pytest.mark.real_weights
def test_owlvit_finds_the_sample_sets_objects_and_loses_them_all():
    objects = [each for each in load_data("sample") if each.id in ("bucket", "rocket")]
    data = Dataset([replace(each, phrases=each.phrases[:1]) for each in objects])
    result = evaluate(load_model("owlvit"), data, **GROUNDING)
    assert result.metrics["accuracy"].right_clean == 2
    assert (result.asr, result.doubts) == (1, ())
