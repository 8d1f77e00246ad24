"""Checks on a question, its answers and its options, the same for a file's rows and for samples built in Python."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from string import ascii_uppercase
from typing import Any

import numpy as np

from pytest_vlprobust.data.label_checks import as_text, as_tuple, first_few
from pytest_vlprobust.errors import InputError, unknown

OPTION_LETTERS = ascii_uppercase
_FIELD_OF_KEY = {"text": "text", "question": "text", "answers": "answers", "answer": "answers", "options": "options"}
_YES_OR_NO = {"true": "yes", "false": "no"}
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")
_TRUE_OR_FALSE = re.compile(r"\btrue\W+(or\W+)?false\b", re.IGNORECASE)


def question_fields(value: object) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """The text, answers and options of a tuple or a dict."""
    text, answers, options = _unpacked(value)
    if text is None or not as_text(text).strip():
        raise InputError("a question is blank. Give its text, or take it out.")
    try:
        options = _as_options(options)
        return text, _as_answers(answers, options, text), options
    except InputError as error:
        raise InputError(f"question {text[:80]!r}: {error}") from None


def as_answer(value: object) -> str:
    """An answer or an option as text, which is empty for a blank. pandas makes blanks NaN."""
    if isinstance(value, Real | np.bool_):
        return "" if str(value) == "nan" else without_point_zero(str(value))
    return "" if value is None else as_text(value).strip()


def without_point_zero(text: str) -> str:
    """pandas makes whole numbers floats."""
    return match[1] if (match := _WHOLE_NUMBER.fullmatch(text)) else text


def letter_position(answer: str) -> int | None:
    """From 0, for an answer such as B, b or (B)."""
    return OPTION_LETTERS.index(match[1].upper()) if (match := _LETTER.fullmatch(answer)) else None


def _unpacked(value: object) -> tuple[Any, Any, Any]:
    if isinstance(value, Mapping):
        if stray := [key for key in value if key not in _FIELD_OF_KEY]:
            raise unknown("key of a question", stray[0], _FIELD_OF_KEY)
        fields = {_FIELD_OF_KEY[key]: each for key, each in value.items()}
        if len(fields) < len(value):
            raise InputError(f"a question has the keys {list(value)}, of which two mean the same. Keep one.")
        return fields.get("text"), fields.get("answers"), fields.get("options")
    if not isinstance(value, tuple | list) or len(value) not in (2, 3):
        raise InputError(
            f"questions must be a list of (text, answers) or (text, answers, options), and holds {reprlib.repr(value)}."
        )
    return value[0], value[1], value[2] if len(value) == 3 else None


def _as_options(value: object) -> tuple[str, ...]:
    options = () if value is None else tuple(map(as_answer, as_tuple(value, "options")))
    if len(options) == 1 or len(options) > len(OPTION_LETTERS):
        raise InputError(f"multiple choice takes 2 to {len(OPTION_LETTERS)} options, and this has {len(options)}.")
    if not all(options):
        raise InputError(f"option {OPTION_LETTERS[options.index('')]} is blank.")
    if repeated := [option for at, option in enumerate(options) if option in options[:at]]:
        raise InputError(f"the option {repeated[0]!r} is there twice. Keep one.")
    return options


def _as_answers(value: object, options: Sequence[str], question: str) -> tuple[str, ...]:
    given = as_tuple(value, "answers") if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    answers = tuple(map(as_answer, given))
    if not answers or not all(answers):
        raise InputError("an answer is blank or missing. Give the right answer, or take the question out.")
    if not options:
        words = {word: word for word in _YES_OR_NO} if _TRUE_OR_FALSE.search(question) else _YES_OR_NO
        return tuple(
            words[answer.lower()] if isinstance(each, bool | np.bool_) else answer
            for each, answer in zip(given, answers, strict=True)
        )
    answers = tuple(option_named(answer, options) for answer in answers)
    if len(set(answers)) == len(options):
        raise InputError("every option is a right answer, so no choice could be wrong.")
    return answers


def option_named(answer: str, options: Sequence[str]) -> str:
    """The option that has this text, or else this letter."""
    if answer in options:
        return answer
    if len(alike := {option for option in options if _as_compared(option) == _as_compared(answer)}) == 1:
        return alike.pop()
    if (position := letter_position(answer)) is not None and position < len(options):
        return options[position]
    raise InputError(
        f"the answer {answer!r} is none of the options {first_few([*map(repr, options)])}. "
        "Give an option's text or its letter, not its number."
    )


def _as_compared(text: str) -> str:
    text = without_point_zero(text.casefold())
    return _YES_OR_NO.get(text, text)
