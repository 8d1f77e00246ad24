"""Questions and their answers, from Python, from tables and from the files of published benchmarks."""

import json
import pickle
import tracemalloc
from base64 import b64encode
from collections import Counter
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pytest_vlprobust import InputError, Question, Sample, load_data
from pytest_vlprobust.data.images import open_image
from tests.data.writers import write_csv, write_json, write_photos, write_text

COLOURS = ("red", "green", "blue")
ASKED = {
    "a": (Question("Is it a dog?", ("yes",)), Question('What colour, if "any"?', ("green",), COLOURS)),
    "b": (Question("How many?", ("2", "two", "2")),),
}
ROWS = [
    {"image": f"{name}.jpg", "question": text, "answers": list(answers), "options": list(options)}
    for name, questions in ASKED.items()
    for text, answers, options in questions
]


def asked(data):
    return {sample.id: sample.questions for sample in data}


def json_lines(path, rows):
    return write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def from_python(folder, question):
    return load_data([Sample("a", folder / "a.jpg", questions=[question])])[0].questions[0]


@pytest.mark.parametrize(
    ("given", "answers", "options"),
    [
        (("Q?", "yes"), ("yes",), ()),
        (["Q?", ["2", "two", "2"]], ("2", "two", "2"), ()),
        ({"question": "Q?", "answer": 2.0}, ("2",), ()),
        (("Q?", np.array([0, 2.5])), ("0", "2.5"), ()),
        (("Q?", [np.False_, True, "true", "None", "2.0"]), ("no", "yes", "true", "None", "2.0"), ()),
        ({"text": "Q?", "answers": ["B", "(c)", "Green"], "options": COLOURS}, ("green", "blue", "green"), COLOURS),
        (Question("Q?", "B", ("B", "A")), ("B",), ("B", "A")),
        (("Q?", False, ["Yes", "No"]), ("No",), ("Yes", "No")),
        (("Q?", 2, [3, 2, 1]), ("2",), ("3", "2", "1")),
    ],
)
def test_a_question_in_python(folder, given, answers, options):
    assert from_python(folder, given) == Question("Q?", answers, options)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("Q?", "must be a list of"),
        ((" ", "yes"), "question is blank"),
        (("Q?", []), "answer is blank"),
        (("Q?", ["yes", " "]), "answer is blank"),
        (("Q?", float("nan")), "answer is blank"),
        (("Q?", "pink", COLOURS), "'pink' is none of the options 'red', 'green', 'blue'"),
        (("Q?", "D", COLOURS), "'D' is none of the options"),
        (("Q?", 1, COLOURS), "not its number"),
        (("Q?", "A", range(27)), "2 to 26 options, and this has 27"),
        (("Q?", "A", ["red"]), "this has 1"),
        (("Q?", "A", "red"), "options must be a list"),
        (("Q?", "A", ["red", ""]), "option B is blank"),
        (("Q?", "A", ["red", "red"]), "twice"),
        (("Q?", COLOURS, COLOURS), "no choice could be wrong"),
        ({"text": "Q?", "answers": "B", "option": COLOURS}, "Did you mean 'options'"),
        ({"text": "Q?", "answers": "a", "answer": "b"}, "two mean the same"),
    ],
)
def test_a_bad_question_in_python(folder, given, message):
    with pytest.raises(InputError, match=f"sample 'a': .*{message}"):
        from_python(folder, given)


def by_pandas(method, name, **options):
    def write(folder):
        getattr(pd.DataFrame(ROWS), method)(folder / name, **options)
        return folder / name

    return write


def labels_json(folder):
    samples = [{"image": f"{name}.jpg", "questions": [q._asdict() for q in each]} for name, each in ASKED.items()]
    return write_json(folder / "labels.json", {"samples": samples})


def numpy_lists(folder):
    pd.read_parquet(by_pandas("to_parquet", "q.parquet")(folder)).to_csv(folder / "q.csv")
    return folder / "q.csv"


def on_the_hub(folder):
    json_lines(folder / "metadata.jsonl", [{"file_name": row["image"]} | dict([*row.items()][1:]) for row in ROWS])
    return f"hf:{folder}"


@pytest.mark.parametrize(
    "write",
    [
        by_pandas("to_csv", "q.csv"),
        by_pandas("to_csv", "q.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n", index=False),
        by_pandas("to_csv", "q.tsv", sep="\t"),
        by_pandas("to_json", "q.json", orient="records"),
        by_pandas("to_json", "q.jsonl", orient="records", lines=True),
        by_pandas("to_parquet", "q.parquet"),
        numpy_lists,
        on_the_hub,
        labels_json,
        lambda folder: ROWS,
    ],
)
def test_every_table_gives_the_same_questions_for_any_task(folder, write):
    spec = write(folder)
    for task in ("vqa", "retrieval", "classification", None):
        data = load_data(spec, task=task, images=folder)
        assert (asked(data), data.notes, data[0].captions, data.classes) == (ASKED, (), (), ())


def test_columns_with_other_names(folder):
    rows = [
        ["photo", "prompt", "truth", "pick from", "answer"],
        ["a.jpg", "Which?", "B", '["red", "green"]', "a guess"],
    ]
    file = write_csv(folder / "q.csv", rows)
    data = load_data(file, task="vqa", columns="question=prompt,answer=truth,options=pick from")
    assert asked(data) == {"a": (Question("Which?", ("green",), ("red", "green")),)}
    with pytest.raises(InputError, match=r"no 'question' among its columns.*question=NAME"):
        load_data(file, task="vqa")


@pytest.mark.parametrize(
    ("column", "cell", "answers"),
    [
        ("answer", "2.0", ["2"]),
        ("answer", "2.50", ["2.50"]),
        ("answer", "0", ["0"]),
        ("answer", "TRUE", ["yes"]),
        ("answer", "False", ["no"]),
        ("answer", "None", ["None"]),
        ("answer", "NA", ["NA"]),
        ("answer", "[0, 1]", ["[0, 1]"]),
        ("answer", "red,  white", ["red, white"]),
        ("answer", "['2.0', 'true']", ["2.0", "true"]),
        ("answers", "1,000", ["1,000"]),
        ("answers", "[2. 3.]", ["2", "3"]),
        ("answers", "[2, 'two', False]", ["2", "two", "no"]),
        ("answers", "[{'answer': 'cat', 'answer_id': 1}]", ["cat"]),
    ],
)
def test_answers_as_spreadsheets_and_pandas_save_them(folder, column, cell, answers):
    data = load_data(write_csv(folder / "q.csv", [["Image", "Question", column], ["a.jpg", "Q?", cell]]))
    assert list(data[0].questions[0].answers) == answers


def test_true_stays_where_it_is_asked_for_or_is_an_option(folder):
    rows = [["a.jpg", "True or false: it rains.", "TRUE", "", ""], ["a.jpg", "It rains.", "false", "TRUE", "FALSE"]]
    data = load_data(write_csv(folder / "q.csv", [["image", "question", "answer", "A", "B"], *rows]))
    assert [each[1:] for each in data[0].questions] == [(("true",), ()), (("False",), ("True", "False"))]


@pytest.mark.parametrize(
    "names", [["A", "B", "C"], ["option_a", "option_b", "option_c"], ["choice1", "choice2", "choice3"]]
)
def test_a_column_for_each_option(folder, names):
    rows = [
        ["a.jpg", "Q?", "C", "1.0", "", "3.0"],
        ["a.jpg", "Q?", "C", "x", "y", "x"],
        ["a.jpg", "Q?", "y", "x", "y", "nan"],
    ]
    data = load_data(write_csv(folder / "q.csv", [["image", "question", "answer", *names], *rows]))
    assert [each[1:] for each in data[0].questions] == [
        (("3",), ("1", "3")),
        (("x",), ("x", "y")),
        (("y",), ("x", "y")),
    ]
    assert data.notes == ("Left out options that repeat an earlier one: line 3.",)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["Q?", "", ""], "answer is blank"),
        (["", "yes", ""], "question is blank"),
        (["Q?", "2|two", ""], "may be one answer or several"),
        (["Q?", "red", "red, green"], "options must be a list"),
        (["Q?", "pink", "['red', 'green']"], "none of the options"),
    ],
)
def test_a_bad_row_is_named(folder, row, message):
    file = write_csv(folder / "q.csv", [["image", "question", "answers", "options"], ["a.jpg", *row]])
    with pytest.raises(InputError, match=rf"q\.csv, line 2: .*{message}"):
        load_data(file)


@pytest.mark.parametrize("half", [{"question": "Q?"}, {"answers": ["no"]}])
def test_a_json_row_with_half_a_question(folder, half):
    with pytest.raises(InputError, match="line 1: this row needs a question and an answer"):
        load_data(json_lines(folder / "q.jsonl", [{"image": "a.jpg", **half}, *ROWS]))


def test_a_gap_in_a_printed_list_does_not_shift_the_letters(folder):
    rows = [["image", "question", "answer", "options"], ["a.jpg", "Q?", "C", ["red", None, "green", "blue"]]]
    assert load_data(write_csv(folder / "q.csv", rows))[0].questions == (Question("Q?", ("green",), COLOURS),)


def test_captions_and_questions_in_one_table(folder):
    rows = [["image", "caption", "question", "answer"], ["a.jpg", "A dog.", "Q?", "no"], ["b.jpg", "A cat.", "", ""]]
    data = load_data(write_csv(folder / "q.csv", rows))
    assert [(sample.captions, len(sample.questions)) for sample in data] == [(("A dog.",), 1), (("A cat.",), 0)]
    assert data.notes == ("Rows with no question and no answer: line 3.",)


def test_a_misspelt_key_of_a_question_is_reported(folder):
    def load(**question):
        return load_data(write_json(folder / "labels.json", {"samples": [{"image": "a.jpg", "questions": [question]}]}))

    assert "unknown key 'option' of a question" in load(text="Q?", answers="B", option=COLOURS).notes[0]
    with pytest.raises(InputError, match="sample 1: a question needs a 'text' and 'answers'"):
        load(text="Q?", anwsers="B")


@pytest.mark.parametrize("task", ["vqa", "retrieval", None])
def test_pope(folder, task):
    rows = [
        {"question_id": at, "image": "a.jpg", "text": f"A {at}?", "label": each}
        for at, each in enumerate(["yes", "no"])
    ]
    [sample] = load_data(json_lines(folder / "coco_pope_random.json", rows), task=task)
    assert sample.questions == (Question("A 0?", ("yes",)), Question("A 1?", ("no",)))
    assert (sample.captions, sample.label) == ((), None)


def test_a_caption_and_a_class_are_no_question(folder):
    [sample] = load_data(
        json_lines(folder / "q.jsonl", [{"image": "a.jpg", "text": "A dog.", "label": "dog"}]), task="vqa"
    )
    assert (sample.captions, sample.label, sample.questions) == (("A dog.",), "dog", ())


def test_a_catalogue_s_own_columns_are_no_question(folder):
    rows = [["image", "caption", "questions", "options", "hint"], ["a.jpg", "A boot.", "3", "red, green", "new"]]
    data = load_data(write_csv(folder / "q.csv", rows))
    assert (data[0].captions, data[0].questions, data.notes) == (("A boot.",), (), ())


VOTES = ("2",) * 7 + ("two", "3", "true")


def write_vqa(folder, questions=(1, 2), annotations=(2, 1), folders=(".", ".")):
    write_photos(folder, ["val2014/COCO_val2014_000000000042.jpg"])
    votes = [{"answer": each, "answer_confidence": "yes", "answer_id": at} for at, each in enumerate(VOTES)]
    parts = {
        "v2_OpenEnded_mscoco_val2014_questions.json": {
            "questions": [{"image_id": 42, "question": f"Q{id_}?", "question_id": id_} for id_ in questions]
        },
        "v2_mscoco_val2014_annotations.json": {
            "annotations": [{"image_id": 42, "answers": votes[id_ - 1 :], "question_id": id_} for id_ in annotations]
        },
    }
    for each in folders:
        (folder / each).mkdir(exist_ok=True)
    write_json(folder / folders[1] / "v2_mscoco_train2014_annotations.json", {"annotations": []})
    return [
        write_json(folder / each / name, {"data_subtype": "val2014"} | content)
        for each, (name, content) in zip(folders, parts.items(), strict=True)
    ]


@pytest.mark.parametrize("folders", [(".", "."), ("Questions", "Annotations")])
def test_vqa_v2_by_either_file(tmp_path, folders):
    for file in write_vqa(tmp_path, annotations=(1, 2), folders=folders):
        questions = Question("Q1?", VOTES), Question("Q2?", VOTES[1:])
        assert asked(load_data(file, images=tmp_path)) == {"COCO_val2014_000000000042": questions}


def test_vqa_v2_files_that_differ(tmp_path):
    questions, annotations = write_vqa(tmp_path, questions=[1])
    assert asked(data := load_data(questions)) == {"COCO_val2014_000000000042": (Question("Q1?", VOTES),)}
    assert data.notes == (f"Left out annotations that {questions.name} does not list: 1.",)
    with pytest.raises(InputError, match=r"lacks 1 of the questions .* question_id 2"):
        load_data(annotations)
    write_vqa(tmp_path, questions=[1, 1])
    with pytest.raises(InputError, match="question_id 1 twice"):
        load_data(questions)
    annotations.unlink()
    with pytest.raises(InputError, match="its annotations file is not beside it"):
        load_data(questions)


def conversation(*turns, **keys):
    return {
        **keys,
        "conversations": [{"from": ("human", "gpt")[at % 2], "value": each} for at, each in enumerate(turns)],
    }


@pytest.mark.parametrize("write", [write_json, json_lines])
def test_llava(folder, write):
    choice = "<image>\nWhich?\nA. red\nB. green\nAnswer with the option's letter from the given choices directly."
    rows = [
        conversation("What is 2 + 2?", "4", id="text only"),
        conversation(
            "<image>\nWhat?\nAnswer the question using a single word or phrase.",
            "Dog",
            "Its colour?",
            "Red",
            image="a.jpg",
        ),
        conversation(choice, "B", image="a.jpg"),
        conversation("How many?\n<image>", "2", image=["b.jpg"]),
        conversation("<image>\nDescribe it.", "A dog runs over a field.", image="absent.jpg"),
        conversation("<image><image>\nAlike?", "No", image=["a.jpg", "b.jpg"]),
    ]
    data = load_data(write(folder / "llava.json", rows), task="vqa")
    assert asked(data) == {
        "a": (Question("What?", ("Dog",)), Question("Which?", ("green",), ("red", "green"))),
        "b": (Question("How many?", ("2",)),),
    }
    reasons = {"no image": 1, "after the first answer": 2, "too long": 5, "several images": 6}
    for note, (reason, row) in zip(data.notes, reasons.items(), strict=True):
        assert reason in note
        assert note.endswith(f" {row}.")
    with pytest.raises(InputError, match=r"holds no captions.*answers too long"):
        load_data(write(folder / "llava.json", rows[4:]))
    with pytest.raises(InputError, match="1: a conversation starts with"):
        load_data(write(folder / "llava.json", [conversation("Q?", image="a.jpg")]))


def noise(seed, side=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8))


def encoded(image):
    image.save(content := BytesIO(), "PNG")
    return b64encode(content.getvalue()).decode()


@pytest.mark.parametrize("options", [{"sep": "\t"}, {"encoding": "utf-8-sig", "lineterminator": "\r\n", "quoting": 1}])
def test_vlmevalkit(tmp_path, options):
    large, small = noise(0, 600), noise(1)
    rows = [
        {
            "index": 7,
            "image": "9.0",
            "question": "Which label?",
            "answer": "A",
            "A": "B",
            "B": "A",
            "hint": 'A "café"\nmap.',
        },
        {"index": 8, "image": encoded(large), "question": "How many?", "answer": "C", "A": 1, "B": 2, "C": 3},
        {"index": 9, "image": encoded(small), "question": "What?", "answer": ["sign", "a sign"]},
        {"index": 10, "image": [encoded(small)] * 2, "question": "Alike?", "answer": "Yes"},
        {"index": 11, "question": "No picture?", "answer": "Yes"},
    ]
    pd.DataFrame(rows).assign(split="dev", image_path="x.jpg").to_csv(tmp_path / "Bench.tsv", index=False, **options)
    data = load_data(tmp_path / "Bench.tsv", task="vqa")
    assert asked(data) == {
        "8": (Question("How many?", ("3",), ("1", "2", "3")),),
        "9": (Question('A "café" map. Which label?', ("B",), ("B", "A")), Question("What?", ("sign", "a sign"))),
    }
    assert [open_image(sample.image) for sample in pickle.loads(pickle.dumps(data))] == [large, small]
    assert data.notes == ("Left out rows with several images: line 6.", "Left out rows with no image: line 7.")


@pytest.mark.parametrize(
    ("index", "image", "message"), [(1, 5, "nor the index of a row"), (0, 0, "an index of its own")]
)
def test_vlmevalkit_with_a_bad_index(tmp_path, index, image, message):
    rows = [["index", "image", "question", "answer"], [0, encoded(noise(0)), "Q?", "no"], [index, image, "Q?", "no"]]
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        load_data(write_csv(tmp_path / "Bench.tsv", rows, delimiter="\t"))


def test_vlmevalkit_s_images_stay_on_disk(tmp_path):
    rows = [["index", "image", "question", "answer"], *([at, encoded(noise(at, 150)), "Q?", "no"] for at in range(100))]
    file = write_csv(tmp_path / "Bench.tsv", rows, delimiter="\t")
    tracemalloc.start()
    data = load_data(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(data) == 100
    assert peak < file.stat().st_size / 3


def test_thumbnails_do_not_displace_the_named_images(folder):
    rows = [["image", "caption", "thumbnail"], ["a.jpg", "A dog.", encoded(noise(0))]]
    assert load_data(write_csv(folder / "q.csv", rows))[0].image == folder / "a.jpg"


def test_the_sample_set_has_each_kind_of_question_in_equal_shares():
    data = load_data()
    questions = [each for sample in data for each in sample.questions]
    kinds = Counter(
        options.index(answers[0]) if options else answers[0] if answers[0] in ("yes", "no") else "open"
        for _, answers, options in questions
    )
    assert all(sample.questions for sample in data)
    assert kinds == {"yes": 12, "no": 12, "open": 24, 0: 6, 1: 6, 2: 6, 3: 6}
    assert data.notes == ()
