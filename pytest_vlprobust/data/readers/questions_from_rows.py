"""The question in one row, from cells as spreadsheets, pandas and benchmarks fill them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pytest_vlprobust.data.label_checks import on_one_line
from pytest_vlprobust.data.question_checks import (
    as_answer,
    letter_position,
    option_named,
    question_fields,
    without_point_zero,
)
from pytest_vlprobust.data.readers.column_names import Columns, plain
from pytest_vlprobust.data.readers.printed_lists import printed_texts, printed_values
from pytest_vlprobust.data.samples import Question
from pytest_vlprobust.errors import InputError

Note = Callable[[str], None]

_BOOLEANS = {"true": True, "false": False}
_LIKE_A_LIST = re.compile(r"^\[|[|;]|, ")
# What is left of an empty cell in a table that pandas has turned into text, such as MMBench on the Hub.
_PRINTED_BLANK = "nan"


def question_in(row: Mapping[str, Any], columns: Columns, note: Note) -> Question | None:
    """None for a row in which all the question's cells are blank."""
    assert columns.question and columns.answer
    text = _text(row[columns.question])
    answers = _answers(row[columns.answer], is_plural=plain(columns.answer) == "answers")
    options, has_letters = _options(row, columns)
    if not (text or any(map(as_answer, answers)) or any(options)):
        note("Rows with no question and no answer")
        return None
    if text and columns.hint and (hint := _optional(row[columns.hint])):
        text = f"{hint} {text}"
    if any(options):
        answers = [_chosen(answer, options, has_letters) for answer in map(as_answer, answers)]
    elif any(isinstance(answer, bool) for answer in answers):
        note("Read true and false as yes and no, unless the question asks for true or false")
    distinct = [*dict.fromkeys(filter(None, options))]
    if len(distinct) < sum(map(bool, options)):
        note("Left out options that repeat an earlier one")
    return Question(*question_fields((text, answers, distinct)))


def _text(value: object) -> str:
    return on_one_line(as_answer(value))


def _optional(value: object) -> str:
    return "" if value == _PRINTED_BLANK else _text(value)


def _lone_value(text: str) -> str | bool:
    """A cell does not say whether it holds a text, a number or a boolean. A list does."""
    return _BOOLEANS.get(text.casefold(), without_point_zero(text))


def _answers(value: Any, *, is_plural: bool) -> list[Any]:
    if isinstance(value, str):
        # One answer may be an interval, such as [0, 1].
        value = printed_values(value) if is_plural else printed_texts(value)
    if isinstance(value, str):
        if is_plural and _LIKE_A_LIST.search(value):
            raise InputError(
                f'{value[:80]!r} may be one answer or several. Write a list such as ["2", "two"], '
                "or call the column 'answer' if each cell holds one."
            )
        return [_lone_value(_text(value))]
    value = value.tolist() if hasattr(value, "tolist") else value
    # VQA's annotators each give an object.
    votes = (each.get("answer", each) if isinstance(each, dict) else each for each in _as_list(value))
    return [on_one_line(each) if isinstance(each, str) else each for each in votes]


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _options(row: Mapping[str, Any], columns: Columns) -> tuple[list[str], bool]:
    """With blanks kept in their places, and whether the row itself gives them letters."""
    if not columns.options:
        cells = [_lone_value(_optional(row[key])) for key in columns.option_columns]
        return list(map(as_answer, cells)), bool(cells) and plain(columns.option_columns[0]).endswith("a")
    value = row[columns.options]
    value = printed_values(value) if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict) and [letter_position(str(key)) for key in value] == list(range(len(value))):
        return list(map(_text, value.values())), True
    if isinstance(value, dict) or (not isinstance(value, list | tuple) and _text(value)):
        raise InputError(f'options must be a list such as ["red", "green"], not {value!r:.80}.')
    return list(map(_text, _as_list(value))), False


def _chosen(answer: str, options: list[str], has_letters: bool) -> str:
    """Where options have letters, a letter names one, though its text may be another letter, as in AI2D's diagrams."""
    position = letter_position(answer) if has_letters else None
    if position is not None and position < len(options) and options[position]:
        return options[position]
    return answer and option_named(answer, options)
