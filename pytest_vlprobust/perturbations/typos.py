"""Slips of one character. Each kind lists all that it could do to a text, and a number chooses among them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pytest_vlprobust.perturbations.base import NO_CONTEXT, Context, Perturbation
from pytest_vlprobust.validation import check_choice, check_count

# Text encoders read little more than this, and a slip that they never see would flatter them.
MOST_CHARACTERS = 256
MARKS = ",.!?-'"
_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
# Each row sits about half a key to the right of the one above.
_KEYS = {key: (row, column + row / 2) for row, keys in enumerate(_ROWS) for column, key in enumerate(keys)}
_NEIGHBOURS = {
    key: [other for other, (y, x) in _KEYS.items() if other != key and abs(y - row) <= 1 and abs(x - column) <= 1]
    for key, (row, column) in _KEYS.items()
}
_CYRILLIC = (
    "\u0430\u0441\u0435\u04bb\u0456\u0458\u043e\u0440\u0455\u0445\u0443"
    "\u0410\u0412\u0421\u0415\u041d\u0406\u041a\u041c\u041e\u0420\u0405\u0422\u0425"
)
_LOOKALIKES = dict(zip("acehijopsxyABCEHIKMOPSTX", _CYRILLIC, strict=True))


def _keyboard(here: str, following: str) -> list[str]:
    return [(key.upper() if here.isupper() else key) + following for key in _NEIGHBOURS.get(here.lower(), ())]


def _drop(here: str, following: str) -> list[str]:
    # Either letter of a pair, so that no word is lost whole.
    return [following, here] if here.isalpha() and following.isalpha() else []


def _swap(here: str, following: str) -> list[str]:
    return [following + here] if here.isalpha() and following.isalpha() else []


def _case(here: str, following: str) -> list[str]:
    return [here.swapcase() + following] if len(here.swapcase()) == 1 else []


def _spacing(here: str, following: str) -> list[str]:
    if here == " " and following:
        return [following, "  " + following]
    return [f"{here} {following}"] if here.isalpha() and following.isalpha() else []


def _punctuation(here: str, following: str) -> list[str]:
    if here in MARKS:
        return [following]
    return [here + mark + following for mark in MARKS] if here.isalnum() and not following.strip() else []


def _lookalike(here: str, following: str) -> list[str]:
    return [_LOOKALIKES.get(here, here) + following]


# Given a character and the next one, if any: what may stand in place of the two.
SLIPS: dict[str, Callable[[str, str], list[str]]] = {
    "keyboard": _keyboard,
    "dropped-letters": _drop,
    "swapped-letters": _swap,
    "case": _case,
    "spacing": _spacing,
    "punctuation": _punctuation,
    "lookalikes": _lookalike,
}
TYPING_SLIPS = ("keyboard", "dropped-letters", "swapped-letters")


def starting_from[T](choice: int, options: Sequence[T]) -> list[T]:
    start = choice % max(len(options), 1)
    return [*options[start:], *options[:start]]


class TextEdit(Perturbation):
    def versions(self, text: str, context: Context) -> Iterator[str]:
        """Each text that one edit could give, the chosen one first."""
        raise NotImplementedError

    def change_text(self, text: str, context: Context = NO_CONTEXT) -> str:
        return next(self.versions(text, context), text)


@dataclass(frozen=True, repr=False)
class Typo(TextEdit):
    kind: str
    choice: int
    """Which of the possible slips, counted from the start of the text and round again."""

    def __post_init__(self) -> None:
        check_choice("kind of typo", self.kind, SLIPS)
        check_count("choice", self.choice, 0)

    def versions(self, text: str, context: Context) -> Iterator[str]:
        found = dict.fromkeys(
            text[:at] + slip + text[at + 2 :]
            for at, here in enumerate(text[:MOST_CHARACTERS])
            for slip in SLIPS[self.kind](here, text[at + 1 : at + 2])
        )
        return iter(starting_from(self.choice, [version for version in found if version != text and version.strip()]))
