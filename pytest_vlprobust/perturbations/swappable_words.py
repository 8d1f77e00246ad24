"""The words of a caption that may be swapped, and swapping one with the rest untouched."""

import re
from itertools import islice
from typing import NamedTuple

# Text encoders read less than this, so later words cannot matter.
MOST_WORDS = 64

_FUNCTION_WORDS = {
    "determiners": "a an the this that these those each every either neither some any no all both another other such",
    "pronouns": "i me my mine we us our ours you your yours he him his she her hers it its they them their theirs "
    "myself yourself himself herself itself ourselves themselves who whom whose which what someone something",
    "auxiliaries": "am is are was were be been being has have had having do does did can could may might must shall "
    "should will would",
    "prepositions": "about above across after against along among around as at before behind below beneath beside "
    "between beyond by down during for from in inside into near of off on onto out outside over through throughout "
    "to toward towards under underneath until up upon via with within without",
    "conjunctions": "and or but nor so yet if because although though while whilst when where whether than then",
    "adverbs": "not also just only very too there here now how why again still even",
}
STOP_WORDS = frozenset(word for words in _FUNCTION_WORDS.values() for word in words.split())

# The language models that propose and check swaps know English only.
_WORD = re.compile(r"(?<![\w'\u2019])[A-Za-z]{2,}(?![\w'\u2019])")


class Word(NamedTuple):
    """A word where it stands in a text."""

    text: str
    start: int
    end: int

    @property
    def spelling(self) -> str:
        return self.text[self.start : self.end]

    def replaced(self, substitute: str) -> str:
        """The text with another word here, in the same case."""
        if self.spelling.isupper():
            substitute = substitute.upper()
        elif self.spelling[0].isupper():
            substitute = substitute[:1].upper() + substitute[1:]
        return self.text[: self.start] + substitute + self.text[self.end :]


def content_words(text: str) -> list[Word]:
    matches = islice(_WORD.finditer(text), MOST_WORDS)
    return [Word(text, *match.span()) for match in matches if match[0].lower() not in STOP_WORDS]


def words_changed(before: str, after: str) -> float:
    """How many words were replaced. Infinite if any was added or removed."""
    old, new = before.split(), after.split()
    return sum(map(str.__ne__, old, new, strict=False)) if len(old) == len(new) else float("inf")
