"""A file as people save it gives the clean result, or a message with the file, the row and the cause."""

import re
from itertools import permutations

import pytest

from pytest_vlprobust.data import load_data
from pytest_vlprobust.data import size_limits as limits
from pytest_vlprobust.errors import InputError
from tests.data.writers import write_json, write_text

CLEAN = 'image,caption\na.jpg,"Red, round"\na.jpg,A ball\nb.jpg,A box\n'
SAME_AS_CLEAN = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": "image;caption\na.jpg;Red, round\na.jpg;A ball\nb.jpg;A box",
    "header case and spacing": CLEAN.replace("image,caption", " File Name , CAPTION "),
    "spaces after commas": CLEAN.replace("jpg,", "jpg, "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "title": "Our image captions, 2024\n\n" + CLEAN,
    "line break": CLEAN.replace("Red, round", "Red,\r\nround"),
    "backslashes": CLEAN.replace("a.jpg", "..\\set\\a.jpg"),
    "two spellings of a path": CLEAN.replace("a.jpg", "./a.jpg", 1),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "repeated header": CLEAN.replace("b.jpg", "image,caption\nb.jpg"),
    "numbered columns": 'image,caption 1,caption 2\na.jpg,"Red, round",A ball\nb.jpg,A box,\n',
    "results.csv saved again": 'image_name| comment_number| comment\na.jpg| 0|" Red,\nround"\na.jpg| 1| A ball\n'
    "b.jpg| 0| A box",
    "JSON Lines with a mark": '\ufeff{"Image": "a.jpg", "Text": ["Red, round", "A ball"]}\r\n\r\n'
    '{"Image": "b.jpg", "Text": "A box"}',
}


@pytest.mark.parametrize("name", SAME_AS_CLEAN)
def test_same_as_a_clean_file(folder, name):
    data = load_data(write_text(folder / "data.txt", SAME_AS_CLEAN[name]))
    assert {sample.id: sample.captions for sample in data} == {"a": ("Red, round", "A ball"), "b": ("A box",)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption\na.jpg,Red, round\n", "line 2: the row has 3 cells and the header names 2"),
        ('image,caption\na.jpg,"two\nlines"\nb.jpg\n', "line 4: the row has 1 cells"),
        ('image,caption\na.jpg,"Stop\nb.jpg,A box\n', "line 2: unexpected end of data"),
        ('image,caption\na.jpg,"Stop\nb.jpg,A nail of 3"\n', "line 2: a quoted cell runs into the next row"),
        ("image,caption\n,A ball\n", "line 2: the row names no image"),
        ("image,caption,Caption\na.jpg,x,y\n", "line 1: 2 columns are called 'caption'"),
        ("image,caption\nhttps://example.com/a.jpg,x\n", "line 2: image 'https://example.com/a.jpg' is an address"),
        ("image,label\na.jpg,cat\na.jpg,dog\n", "line 3: this image has the label 'dog' here, and 'cat'"),
        ("a.jpg,A ball\nb.jpg,A box\n", "captions or classes. Say which column holds what with --vlp-columns"),
        ("", "in no format"),
        ("image,caption\n", "holds no captions"),
        ("a.jpg#0\tA ball\nand more\n", "line 2: expected IMAGE#NUMBER"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ('{"image": "a.jpg", "text": "x"}\n{"image": "b.jpg", "te', "line 2, column 20: this is not valid JSON"),
        ('[{"image": "a.jpg", "caption": "x", "caption": "y"}]', "the key 'caption' twice"),
        ('[{"image": "a.jpg", "caption": 7}]', "row 1: expected text, but found 7"),
        ('[{"image": "a.jpg", "caption": "\\ud83d"}]', "half of a Unicode character"),
        ('[{"image": "a.jpg", "caption": "x"}, null]', "row 2: expected a row"),
        ('[{"image": "a", "sentence": "x", "label": 0}]', "row 1: unknown entailment label '0'"),
        ('[{"image": "a.jpg", "text": "x", "bbox": [1, 2, 3]}]', "row 1: a box must be four numbers"),
        ('[{"image": "a.jpg", "text": "x", "bbox": null}]', "row 1: a box must be four numbers"),
        ('[{"image": "a.jpg", "text": "x", "bbox": [20, 10, 38, 28]}]', "does not fit its 40 x 30 image"),
        ('[{"image": "a.jpg", "text": "x", "bbox": [0.1, 0.1, 0.5, 0.5]}]', "not fractions"),
        ('{"images": [], "annotations": [{"image_id": 4, "caption": "x"}]}', "annotation 1: no image has the id 4"),
        ('{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1}]}', "and a 'caption'"),
        ('{"samples": [], "template": []}', "Did you mean 'templates'?"),
        ('{"samples": [{"image": "a.jpg", "label": "x"}], "templates": ["a photo"]}', "must hold one {}"),
        ('{"a": ' * 1_000_000, "in the JSON from line 1"),
    ],
    ids=lambda value: value[:40],
)
def test_refused_with_the_file_and_the_cause(folder, text, message):
    with pytest.raises(InputError, match=f"data.txt.*{re.escape(message)}"):
        load_data(write_text(folder / "data.txt", text))


def test_another_encoding_is_refused_at_its_line(folder):
    (folder / "data.csv").write_bytes("image,caption\na.jpg,café\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"data\.csv, line 2: this is not UTF-8"):
        load_data(folder / "data.csv")


def test_what_is_left_out_is_noted(folder):
    text = "Spring catalogue\nimage,caption,title,group\na.jpg,Shoe,x,7\nb.jpg,Shoe,y,7\nc.jpg, ,z,\n"
    data = load_data(write_text(folder / "data.csv", text))
    assert [(sample.captions, sample.group) for sample in data] == [(("Shoe",), "7"), (("Shoe",), "7"), ((), None)]
    assert data.notes == (
        "Left out lines above the table: line 1.",
        "Took the text from 'caption' and left out other columns: 'title'.",
        "Left out blank texts: line 5.",
        "Images with no text or label, which are only distractors: c.",
    )


@pytest.mark.parametrize(
    ("written", "group"), [(7.0, "7"), (" 7", "7"), (float("nan"), None), ("N/A", None), ("", None)]
)
def test_a_blank_group_joins_nothing(folder, written, group):
    path = write_json(folder / "data.json", [{"image": "a.jpg", "caption": "x", "group": written}])
    assert load_data(path)[0].group == group


@pytest.mark.parametrize(("on_disk", "written"), [*permutations(["caf\u00e9.jpg", "cafe\u0301.jpg"])])
def test_accents_may_be_spelt_either_way(folder, on_disk, written):
    (folder / "a.jpg").rename(folder / on_disk)
    assert load_data(write_json(folder / "data.json", [{"image": written, "caption": "x"}]))[0].id == "caf\u00e9"


def test_a_misspelt_key_is_noted(folder):
    rows = [{"image": "a.jpg", "caption": "x"}, {"image": "a.jpg", "captoin": "y"}]
    assert load_data(write_json(folder / "data.json", rows)).notes == (
        "Rows in which no key names a text or a label: row 2.",
    )


def test_a_text_may_reach_the_limit_but_not_pass_it(folder):
    text = "x" * limits.MAX_TEXT_CHARACTERS
    assert load_data(write_text(folder / "data.csv", f"image,text\na.jpg,{text}"))[0].captions == (text,)
    with pytest.raises(InputError, match="row 1: a text of 100,001 characters is over the limit"):
        load_data(write_json(folder / "data.json", [{"image": "a.jpg", "caption": text + "x"}]))


def test_a_file_over_the_limit_is_refused_unread(folder):
    with (folder / "data.json").open("wb") as file:
        file.truncate(limits.MAX_ANNOTATION_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 1,073,741,824"):
        load_data(folder / "data.json")
