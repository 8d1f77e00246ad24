"""What each column, or each key of a JSON row, is called in the formats that we read."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, takewhile
from string import ascii_lowercase

from pytest_vlprobust.errors import InputError

# Where a row has several names from one list, the earliest is read.
IMAGE = (
    *("image", "img", "filename", "filepath", "imagepath", "imagename", "imagefile", "file", "path"),
    *("jpg", "png", "webp", "flickr30kid", "captionid", "imgid", "imageid"),
)
HYPOTHESIS = ("hypothesis", "sentence2")
TEXT = ("captions", "caption", "sentences", "sentence", "sents", "phrase", "text", "txt", "raw", "comment", "title")
LABEL = ("goldlabel", "label", "class", "classname", "cls")
SPLIT_NAMES = {"train", "test", "val", "valid", "validation", "dev"}
BOX = ("bbox", "box")
_NUMBERED_CAPTION = re.compile(r"caption\d+")


@lru_cache(maxsize=1024)
def plain(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", str(name).casefold())


@dataclass(frozen=True)
class Columns:
    """The row's own key for each thing that a sample can hold."""

    image: str | None
    folder: str | None
    texts: tuple[str, ...]
    is_entailment: bool
    label: str | None
    box: str | None
    hypotheses: str | None
    phrases: str | None
    proposals: str | None
    group: str | None
    split: str | None
    question: str | None
    answer: str | None
    options: str | None
    option_columns: tuple[str, ...]
    """One for each option: A, B, ... or option_1, option_2, ..."""
    hint: str | None
    questions: str | None
    """A list of objects, as in labels.json."""
    passed_over: tuple[str, ...]
    """Columns that could also be taken for the text."""

    @property
    def asks(self) -> bool:
        """Whether the row is a question. Only then are its options and its hint read."""
        return bool(self.question and self.answer)

    @property
    def has_questions(self) -> bool:
        return self.asks or bool(self.questions)

    @property
    def read(self) -> list[str]:
        labels = [self.label, self.box, self.hypotheses, self.phrases, self.proposals, self.group, self.questions]
        if self.asks:
            labels += [self.question, self.answer, self.options, *self.option_columns, self.hint]
        return [key for key in [self.image, self.folder, *self.texts, *labels, self.split] if key]


@lru_cache(maxsize=256)
def recognise(keys: tuple[str, ...]) -> Columns:
    def find(*names: str) -> str | None:
        for name in names:
            matches = [key for key in keys if plain(key) == name]
            if len(matches) > 1:
                raise InputError(f"{len(matches)} columns are called {matches[0]!r}. Number them, or keep one.")
            if matches:
                return matches[0]
        return None

    image, label, hypothesis = find(*IMAGE), find(*LABEL), find(*HYPOTHESIS)
    text = hypothesis or find(*TEXT)
    numbered = [key for key in keys if not hypothesis and _NUMBERED_CAPTION.fullmatch(plain(key))]
    if numbered and plain(text) != "caption":
        text = None
    texts = tuple(key for key in [text, *(find(plain(key)) for key in numbered)] if key)
    answer = find("answers", "answer")
    question = find("question", "questions") if answer else find("question")
    return Columns(
        image=image,
        folder=find("filepath") if plain(image) == "filename" else None,
        texts=texts,
        # ALBEF and LAVIS call a hypothesis "sentence".
        is_entailment=bool(hypothesis or (label and plain(text) == "sentence")),
        label=label,
        box=find(*BOX),
        hypotheses=find("hypotheses"),
        phrases=find("phrases"),
        proposals=find("proposals"),
        group=find("group", "groupid"),
        split=find("split"),
        question=question,
        answer=answer,
        options=find("options", "choices"),
        option_columns=_option_columns(find) if question and answer else (),
        hint=find("hint"),
        questions=None if plain(question) == "questions" else find("questions"),
        passed_over=tuple(key for key in keys if plain(key) in TEXT and key not in texts),
    )


def _option_columns(find: Callable[[str], str | None]) -> tuple[str, ...]:
    for prefix in ("", "option", "choice"):
        for endings in (ascii_lowercase, count(0), count(1)) if prefix else (ascii_lowercase,):
            if len(keys := [*takewhile(bool, (find(f"{prefix}{ending}") for ending in endings))]) > 1:
                return tuple(map(str, keys))
    return ()
