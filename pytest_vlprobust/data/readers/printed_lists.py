"""Lists that were saved in one cell, as Python, NumPy or JSON print them."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from pytest_vlprobust.errors import InputError

_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_ITEM = rf"(?:[bu]?{_STRING}|np\.str_\({_STRING}\)|None|null|nan|NaN|<NA>|\.\.\.)"
_ITEMS = rf"\s*+(?:{_ITEM}(?:\s*+,\s*+|\s++|(?=[\])])))*+"
_LIST = re.compile(rf"\[({_ITEMS})]|array\(\[({_ITEMS})],\s*dtype=[^()]+\)|\(((?=\s*{_STRING}\s*,){_ITEMS})\)", re.S)
_INNER_BRACKETS = re.compile(rf"({_STRING})|(?<=.)[\[\]](?=.)", re.S)
_STRING_OR_GAP = re.compile(rf"{_STRING}|\.\.\.", re.S)
_SPACE_BETWEEN_NUMBERS = re.compile(r"(?<=[\d.\]])\s+(?=[-\d\[])")
_NUMPY_NUMBER = re.compile(r"np\.\w+\(([^()]*)\)")
_PARSING_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def printed_texts(cell: str) -> str | list[Any]:
    """The texts of a list, or else the cell itself. NumPy prints no commas, so Python would read its texts as one."""
    if not cell.endswith(("]", ")", " ", "\n")):
        return cell
    if cell.startswith("[{") and isinstance(rows := _literal(cell.strip()), list):
        return rows
    if not (
        found := _LIST.fullmatch(
            _INNER_BRACKETS.sub(_without_brackets, cell.strip()) if cell[:3] in ("[['", '[["') else cell.strip()
        )
    ):
        return cell
    items = _STRING_OR_GAP.findall(found[found.lastindex or 0])
    if "..." in items:
        raise InputError("this list was printed with '...' in place of some of its texts. Save it as JSON.")
    texts = [_literal(item) for item in items]
    return [text for text in texts if isinstance(text, str)] if None not in texts else cell


def _without_brackets(found: re.Match[str]) -> str:
    return found[1] or ""


def printed_numbers(cell: str) -> object:
    """A box or a list of boxes, or else the cell itself."""
    found = _literal(_SPACE_BETWEEN_NUMBERS.sub(",", _NUMPY_NUMBER.sub(r"\1", cell.strip())))
    return cell if found is None else found


def printed_values(cell: str) -> object:
    """A list or a mapping of texts, numbers and booleans, or else the cell itself."""
    texts = printed_texts(cell)
    if not cell.lstrip().startswith(("[", "{")):
        return texts
    values = _literal(cell.strip())
    if isinstance(texts, list):
        # A gap must stay, or the options after it would get other letters.
        return values if isinstance(values, list) and None in values else texts
    return values or printed_numbers(cell)


def _literal(text: str) -> object:
    with suppress(*_PARSING_ERRORS):
        return json.loads(text)
    with suppress(*_PARSING_ERRORS), warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
    return None
