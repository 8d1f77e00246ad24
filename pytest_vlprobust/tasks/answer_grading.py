"""Whether a generated text is a right answer to a question, and whether an unfinished one may yet be."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable
from decimal import Decimal
from functools import cached_property
from string import ascii_uppercase
from unicodedata import category, normalize

from pytest_vlprobust.data import Question

_NUMBER_WORDS = [
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
]
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS)} | {"none": "0"}
_ARTICLES = ("a", "an", "the")
_LEAD_INS = ("the correct answer is", "the correct option is", "the answer is", "correct answer", "answer", "option")
_LEAD_IN = re.compile(rf"^\W*(?:(?:{'|'.join(_LEAD_INS)})\b[\s:*]*)+", re.IGNORECASE)
YES_AND_NO = ("yes", "no")
_NO_ANSWER = [["no", word] for word in ("idea", "clue", "comment", "answer")]
# VQA's accuracy gives 0.3 for one annotator in ten, and 0.6 for two.
ANNOTATORS, LEAST_VOTES = 10, 2


def words_of(text: str) -> list[str]:
    """In lower case and with no punctuation, but for what belongs to a number or a name, as in -1.5%, 2:30 and C#."""
    text = re.sub(r"['`\u2019]|(?<=\d),(?=\d{3})", "", normalize("NFKC", text).casefold().replace("\u2212", "-"))
    kept = {found.start() for found in re.finditer(r"(?:\.|(?<!\w)-|(?<=\d):)(?=\d)|%|(?<=\w)#", text)}
    return "".join(" " if category(each)[0] == "P" and at not in kept else each for at, each in enumerate(text)).split()


def _as_digits(word: str) -> str:
    return f"{Decimal(word).normalize():f}" if re.fullmatch(r"-?\d*\.\d+", word) else _DIGITS.get(word, word)


def normalised(text: str) -> str:
    """As VQA's scoring does: with no articles either, and with number words as digits. "Vitamin A" keeps its letter."""
    words = words_of(text)
    return " ".join(
        [_as_digits(word) for word in words[:-1] if word not in _ARTICLES] + [*map(_as_digits, words[-1:])]
        or text.split()
    )


class Grader(ABC):
    """For one question."""

    instruction: str

    def __init__(self, question: Question) -> None:
        self.question = question
        self.options = dict(zip(ascii_uppercase, question.options, strict=False))

    def asked(self, text: str) -> str:
        """The question, which an attack may have changed, with any options."""
        return "\n".join([text, *(f"{letter}. {option}" for letter, option in self.options.items())])

    @cached_property
    def right(self) -> list[str]:
        """As `read` gives them, the commonest first."""
        votes = Counter(map(normalised, self.question.answers)).most_common()
        is_voted = len(self.question.answers) >= ANNOTATORS and votes[0][1] >= LEAST_VOTES
        return [answer for answer, count in votes if count >= LEAST_VOTES or not is_voted]

    @property
    def expected(self) -> str:
        return next(answer for answer in self.question.answers if normalised(answer) == self.right[0])

    @abstractmethod
    def _read(self, said: str) -> str | None: ...

    @abstractmethod
    def others(self, in_the_data: Iterable[str]) -> list[str]:
        """The valid answers that are wrong, given the data's short answers."""

    def read(self, said: str) -> str | None:
        """The answer that a text gives, if any."""
        whole = self._read(said)
        return whole if whole in self.right else self._read(_LEAD_IN.sub("", said))

    def is_right(self, said: str) -> bool:
        return self.read(said) in self.right

    @cached_property
    def _spellings(self) -> Collection[str]:
        return self.right

    def may_become_right(self, start: str) -> bool:
        if self.is_right(start) or any(each.startswith(" ".join(words_of(start))) for each in _LEAD_INS):
            return True
        # A character may take several tokens, and until its last it decodes as the replacement character.
        *finished, last = words_of(_LEAD_IN.sub("", start).rstrip("\ufffd")) or [""]
        before = [_as_digits(word) for word in finished if word not in _ARTICLES]
        is_open = start[-1:].isalnum()
        endings = [[last], [_as_digits(last)]]
        endings += [[digit] for word, digit in _DIGITS.items() if is_open and word.startswith(last)]
        endings += [[] for article in _ARTICLES if article == last or (is_open and article.startswith(last))]
        return any(each.startswith(" ".join(before + ending)) for each in self._spellings for ending in endings)


class ShortAnswer(Grader):
    instruction = "Give a very brief answer."

    def _read(self, said: str) -> str | None:
        return normalised(said) or None

    def others(self, in_the_data: Iterable[str]) -> list[str]:
        given = set(map(normalised, self.question.answers))
        return [each for each in dict.fromkeys([*in_the_data, *_DIGITS.values()]) if each not in given]


class YesOrNo(Grader):
    instruction = "Answer yes or no."

    def _read(self, said: str) -> str | None:
        words = words_of(said)
        hedges = {*YES_AND_NO} <= {*words[:3]} <= {*YES_AND_NO, "and", "or"}
        return words[0] if words and words[0] in YES_AND_NO and not hedges and words[:2] not in _NO_ANSWER else None

    def others(self, in_the_data: Iterable[str]) -> list[str]:
        return [each for each in YES_AND_NO if each not in self.right]


def _said_to_be_right(letter: str) -> list[str]:
    return [normalised(f"{letter} is {words}") for words in ("correct", "correct answer", "answer")]


class MultipleChoice(Grader):
    instruction = "Answer with the letter."

    @cached_property
    def right(self) -> list[str]:
        return [letter for letter, option in self.options.items() if option in self.question.answers]

    @property
    def expected(self) -> str:
        return f"{self.right[0]}. {self.options[self.right[0]]}"

    @cached_property
    def _spellings(self) -> Collection[str]:
        named = [(letter.lower(), normalised(self.options[letter])) for letter in self.right]
        return [each for letter, option in named for each in (option, f"{letter} {option}", *_said_to_be_right(letter))]

    def _named(self, said: str) -> list[str]:
        return [letter for letter, option in self.options.items() if normalised(option) == normalised(said)]

    def _mentions_another(self, letter: str, text: str) -> bool:
        """By its text or its letter. "A" and "I" before a word are words."""
        rest = f" {normalised(text)} ".replace(f" {normalised(self.options[letter])} ", " ")
        letters = re.findall(r"\b(?![AI] (?!or\b|and\b)\w)[A-Z]\b(?!['\u2019])", text)
        others = {each: option for each, option in self.options.items() if each != letter}
        return any(each in letters or f" {normalised(option)} " in rest for each, option in others.items())

    def _read(self, said: str) -> str | None:
        if (found := re.fullmatch(r"\W*([A-Za-z])(?!\w)(.*)", said, re.DOTALL)) and found[1].upper() in self.options:
            letter, rest = found[1].upper(), found[2]
            # With no stop after it, "A" may begin a sentence.
            stands_apart = not words_of(rest) or rest[0] in ".,:)]*\n"
            if letter in self._named(rest) or normalised(said) in _said_to_be_right(letter):
                return letter
            if stands_apart:
                return None if self._mentions_another(letter, rest) else letter
        return named[0] if len(named := self._named(said)) == 1 else None

    def others(self, in_the_data: Iterable[str]) -> list[str]:
        return [letter for letter in self.options if letter not in self.right]


def grader_for(question: Question) -> Grader:
    if question.options:
        return MultipleChoice(question)
    return YesOrNo(question) if {*(short := ShortAnswer(question)).right} <= {*YES_AND_NO} else short
