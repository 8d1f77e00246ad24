"""Checks on single values, the same for a file's rows and for samples built in Python."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite, isnan
from numbers import Integral
from typing import Any

from pytest_vlprobust.data import size_limits
from pytest_vlprobust.errors import InputError, unknown

Box = tuple[float, float, float, float]
"""x, y, width and height, in pixels of the upright original image."""

ENTAILMENT_LABELS = ("contradiction", "neutral", "entailment")
_WORDS_FOR_NONE = ("-", "#n/a", "n/a", "na", "nan", "none", "null")


def as_text(value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"expected text, but found {reprlib.repr(value)}.")
    if len(value) > size_limits.MAX_TEXT_CHARACTERS:
        raise InputError(
            f"a text of {len(value):,} characters is over the limit of {size_limits.MAX_TEXT_CHARACTERS:,}. Shorten it."
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"{reprlib.repr(value)} holds half of a Unicode character. Remove it.") from None
    return value


def on_one_line(value: object) -> str:
    """Formats differ in the white space that they can hold, and must give the same text."""
    return " ".join(as_text(value).split())


def as_tuple(value: Any, what: str) -> tuple[Any, ...]:
    if isinstance(value, (tuple, list)):
        return tuple(value)
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InputError(f"{what} must be a list, not {reprlib.repr(value)}. Put a single one in brackets.")
    return tuple(value)


def as_name(value: object) -> str | None:
    """A class or a group, which a table may hold as a number. pandas makes whole numbers floats, and blanks NaN."""
    if isinstance(value, float):
        value = None if isnan(value) else str(value).removesuffix(".0")
    return None if value is None else as_text(str(value) if isinstance(value, Integral) else value).strip() or None


def as_group(value: object) -> str | None:
    # Taken as a group, a word for "none" would make unrelated images right answers for each other.
    name = as_name(value)
    return None if name and name.casefold() in _WORDS_FOR_NONE else name


def as_entailment_label(value: object) -> str:
    if not isinstance(value, str) or value not in ENTAILMENT_LABELS:
        raise unknown("entailment label", value, ENTAILMENT_LABELS)
    return value


def as_box(value: Any) -> Box:
    try:
        x, y, width, height = map(float, as_tuple(value, "a box"))
    except TypeError, ValueError, OverflowError:
        raise InputError(f"a box must be four numbers, [x, y, width, height], not {reprlib.repr(value)}.") from None
    if not isfinite(x + y + width + height) or width <= 0 or height <= 0:
        raise InputError(f"box {[x, y, width, height]} must be finite, with a width and a height above 0.")
    return x, y, width, height


def as_template(value: object) -> str:
    template = as_text(value)
    if "{}" not in template or {"{", "}"} & set(template.replace("{}", "", 1)):
        raise InputError(f"template {template!r} must hold one {{}} for the class name, and no other braces.")
    return template


def first_few(items: Sequence[object], count: int = 5, separator: str = ", ") -> str:
    """The start of a list, for a message."""
    return separator.join(shortened(items, count))


def shortened(items: Sequence[object], count: int) -> list[str]:
    rest = [f"and {len(items) - count:,} more"] if len(items) > count else []
    return [*map(str, items[:count]), *rest]
