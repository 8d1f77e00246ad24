"""LLaVA's conversations, of which the first question can be scored if its answer is short."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from pytest_vlprobust.data.question_checks import OPTION_LETTERS, letter_position
from pytest_vlprobust.data.readers.column_names import recognise
from pytest_vlprobust.data.readers.dataset_builder import DatasetBuilder
from pytest_vlprobust.data.readers.labels_from_rows import PlacedRow
from pytest_vlprobust.data.readers.questions_from_rows import Note
from pytest_vlprobust.data.readers.text_decoding import expecting
from pytest_vlprobust.errors import InputError

MOST_WORDS_IN_AN_ANSWER = 3
# For languages that put no spaces between words.
MOST_BYTES_IN_AN_ANSWER = 40
_TURNS = "conversations"
# The task adds an instruction of its own.
_NOT_THE_QUESTION = re.compile(
    r"<image>|Answer the question using a single word or phrase\.?"
    r"|Answer with the option's letter from the given choices directly\.?"
)
_OPTION_LINE = re.compile(r"\s*\(?([A-Z])[.)]\s+(.+)")


def with_questions(rows: Iterable[PlacedRow], path: Path, builder: DatasetBuilder) -> Iterator[PlacedRow]:
    """Rows with no conversation pass as they are."""
    for place, row in rows:
        if not isinstance(row, dict) or _TURNS not in row:
            yield place, row
            continue
        note = partial(builder.note, where=place)
        rest = {key: value for key, value in row.items() if key != _TURNS}
        columns = recognise(tuple(rest))
        image = rest.get(columns.image)
        images = image if isinstance(image, list) else [image] * bool(image)
        if len(images) != 1:
            note(f"Left out conversations with {'several images' if images else 'no image'}")
            continue
        with expecting(f"{path}, {place}", "conversations to be a list of turns, each with a 'from' and a 'value'"):
            turns = [(turn["from"], turn["value"].strip()) for turn in row[_TURNS]]
        question = _first_question(turns, f"{path}, {place}", note)
        if question or columns.texts or columns.label:
            yield place, rest | {columns.image: images[0], "questions": [question] if question else []}


def _first_question(turns: list[tuple[str, str]], place: str, note: Note) -> dict[str, Any] | None:
    if turns and turns[0][0] == "system":
        note("Left out system prompts")
        turns = turns[1:]
    if [speaker for speaker, _ in turns[:2]] not in (["human", "gpt"], ["user", "assistant"]):
        raise InputError(f"{place}: a conversation starts with a turn from 'human' and an answer from 'gpt'.")
    if len(turns) > 2:
        note("Left out the turns after the first answer, which may depend on earlier ones")
    (_, prompt), (_, answer) = turns[:2]
    lines = _NOT_THE_QUESTION.sub("", prompt).strip().split("\n")
    listed = [match for match in takewhile(bool, map(_OPTION_LINE.fullmatch, reversed(lines[1:]))) if match]
    options = {match[1]: match[2].strip() for match in reversed(listed)}
    is_a_choice = letter_position(answer) is not None or answer in options.values()
    if is_a_choice and len(options) > 1 and OPTION_LETTERS.startswith("".join(options)):
        return {"text": " ".join(lines[: -len(listed)]), "answers": [answer], "options": options}
    if len(answer.split()) > MOST_WORDS_IN_AN_ANSWER or len(answer.encode(errors="replace")) > MOST_BYTES_IN_AN_ANSWER:
        note(f"Left out answers too long to be scored as short ones (over {MOST_WORDS_IN_AN_ANSWER} words)")
        return None
    return {"text": " ".join(lines), "answers": [answer]}
