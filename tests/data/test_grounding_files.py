"""RefCOCO's files, and our own layout."""

import pickle
from fractions import Fraction

import pytest

from pytest_vlprobust.data import Sample, load_data
from pytest_vlprobust.errors import InputError
from tests.data.writers import write_json, write_photos


@pytest.fixture
def refs(tmp_path):
    """ALBEF's layout of RefCOCO+."""
    folder = tmp_path / "refcoco+"
    write_photos(folder / "train2014", ["coco_1.jpg", "coco_2.jpg"])
    images = [{"id": number, "file_name": f"coco_{number}.jpg"} for number in (1, 2)]
    annotations = [{"id": 11, "bbox": [1, 2, 3, 4]}, {"id": 22, "bbox": [5, 6, 7, 8]}]
    write_json(folder / "instances.json", {"images": images, "annotations": annotations})
    write_json(folder / "dets.json", {"1": [[0, 0, 9, 9]], "2": [[1, 1, 8, 8], [2, 2, 7, 7]]})
    rows = [
        {"ref_id": 0, "image_id": 2, "ann_id": 22, "split": "testA", "sentences": [{"sent": "man"}, {"sent": "guy"}]},
        {"ref_id": 1, "image_id": 1, "ann_id": 11, "split": "testB", "sentences": [{"sent": "cup"}]},
    ]
    (folder / "refs(unc).p").write_bytes(pickle.dumps(rows, protocol=0))
    return folder / "refs(unc).p"


def test_refs_are_joined_to_their_boxes_and_proposals(refs):
    phrases, proposals = [("man", (5, 6, 7, 8)), ("guy", (5, 6, 7, 8))], [(1, 1, 8, 8), (2, 2, 7, 7)]
    expected = Sample("coco_2", refs.parent / "train2014/coco_2.jpg", phrases=phrases, proposals=proposals)
    assert list(load_data(f"{refs}:testA")) == list(load_data(refs.parent, split="testA")) == [expected]
    with pytest.raises(InputError, match="Its splits are: testA, testB"):
        load_data(refs)


def test_missing_proposals_are_noted(refs):
    refs.with_name("dets.json").unlink()
    data = load_data(refs, split="testB")
    assert data[0].proposals == ()
    assert "chooses from a grid" in data.notes[0]


def test_albefs_rows_take_their_boxes_from_the_refs(refs, tmp_path):
    rows = [
        {"image": "train2014/coco_1.jpg", "text": "mug", "ref_id": 1},
        {"image": "train2014/coco_2.jpg", "text": "man", "ref_id": 0},
    ]
    path = write_json(tmp_path / "refcoco+_test.json", rows)
    assert [sample.phrases for sample in load_data(path)] == [(("mug", (1, 2, 3, 4)),), (("man", (5, 6, 7, 8)),)]
    assert [sample.id for sample in load_data(path, split="testA")] == ["coco_2"]
    with pytest.raises(InputError, match=r"row 1: ref_id 0 is on coco_2.jpg"):
        load_data(write_json(path, [{**rows[0], "ref_id": 0}]))
    with pytest.raises(InputError, match="holds no boxes"):
        load_data(write_json(tmp_path / "refcocog_test.json", rows))


def test_a_pickle_may_hold_plain_data_only(refs):
    refs.write_bytes(pickle.dumps([Fraction(1, 2)]))
    with pytest.raises(InputError, match=r"fractions.Fraction, and only plain data"):
        load_data(refs)


def test_our_own_layout(folder):
    sample = {
        "image": "a.jpg",
        "captions": ["A cat."],
        "label": "cat",
        "hypotheses": [{"text": "It barks.", "label": "contradiction"}],
        "phrases": [{"text": "the tail", "box": [1, 2, 3, 4]}],
        "proposals": [[1, 2, 3, 4], [0, 0, 9, 9]],
        "group": 7,
    }
    samples = [sample, {"image": "b.jpg", "grup": 7}]
    write_json(folder / "labels.json", {"samples": samples, "class_names": ["dog"], "templates": ["a {}"]})
    data = load_data(folder)
    labels = ["A cat."], "cat", [("It barks.", "contradiction")], [("the tail", (1, 2, 3, 4))], sample["proposals"], "7"
    assert list(data) == [Sample("a", folder / "a.jpg", *labels), Sample("b", folder / "b.jpg")]
    assert (data.classes, data.templates) == (("cat", "dog"), ("a {}",))
    assert "Left out the unknown key 'grup': sample 2." in data.notes
