"""Tokenising the many near-copies of a caption that a word-swap attack tries."""

import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

Tokenize = Callable[[list[str]], Tensor]
"""T texts to T x L ids, padded and truncated to one fixed L."""

# Printable ASCII, less what can start a special token or an HTML entity. Text repair looks beyond the word otherwise.
# Word swaps mask a word with [UNK], which is plain text to a tokenizer that has no such token.
_PLAIN = re.compile(r"(?:\[UNK\]|(?![&<>\[\]])[!-~]){0,24}")
# "zzz" is "z" + "zz" or "zz" + "z": a unigram model breaks the tie by rounding, which depends on the earlier words.
_REPEATS = re.compile(r"(.+)\1\1")
_WORD_START = "▁Ġ "
_ID_BYTES = 4
_PROBES = ["A dog's ball , 2 men .", ". a  (red-hot) 3.5 Cat!", " a dog ", "a ! b", "a big dog, " * 200]


class WordMemo:
    """Gives the ids that `library` gives, and asks it only once about each plain word. Other texts go to it whole."""

    def __init__(self, library: Tokenize) -> None:
        self.library = library
        empty, marker = library(["", "a"]).numpy().astype(np.int32)
        start = int((empty != marker).argmax())
        self._length = len(empty)
        self._start, self._filler = start, (empty[start], empty[-1])
        self._marker = self._body(marker)
        self._head, self._tail = empty[:start].tobytes(), empty[start:].tobytes()
        self._pieces: dict[str, bytes | None] = {}

    def __call__(self, texts: list[str]) -> Tensor:
        split = [text.split(" ") for text in texts]
        self._learn(set(chain.from_iterable(split)).difference(self._pieces))
        room, size = len(self._tail) - _ID_BYTES, self._length * _ID_BYTES
        rows, others = [], []
        for index, words in enumerate(split):
            pieces: list[Any] = list(map(self._pieces.__getitem__, words))
            body = b"" if None in pieces else b"".join(pieces)
            if not body:
                others.append(index)
            rows.append((self._head + body[:room] + self._tail)[:size])
        ids = torch.from_numpy(np.frombuffer(b"".join(rows), np.int32).astype(np.int64)).view(-1, self._length)
        if others:
            ids[others] = self.library([texts[index] for index in others])
        return ids

    def _learn(self, words: set[str]) -> None:
        plain = [word for word in words if _is_plain(word)]
        learnt: dict[str, bytes | None] = dict.fromkeys(words)
        if plain:
            # Between two others, since a word that is all punctuation may be read differently on its own.
            rows = self.library([f"a {word} a" for word in plain]).numpy().astype(np.int32)
            for word, body in zip(plain, map(self._body, rows), strict=True):
                if len(body) < len(self._tail) - _ID_BYTES:  # Not truncated.
                    learnt[word] = body.removeprefix(self._marker).removesuffix(self._marker)
        self._pieces.update(learnt)

    def _body(self, row: np.ndarray[Any, Any]) -> bytes:
        """The ids between the start token and the end token."""
        ids = row[self._start :].tolist()
        while ids and ids[-1] in self._filler:
            ids.pop()
        return row[self._start : self._start + len(ids)].tobytes()


def memoised(library: Tokenize) -> Tokenize:
    """A `WordMemo`, unless the tokenizer reads a word by its place, or frames a text in another way."""
    memo = WordMemo(library)
    return memo if torch.equal(memo(_PROBES), library(_PROBES)) else library


def decoded(tokenizer: Any, ids: list[int]) -> str:
    """What a transformers tokenizer's ids say, with unknown words shown and the other special tokens left out."""
    framing = set(tokenizer.all_special_ids) - ({tokenizer.unk_token_id} - {tokenizer.eos_token_id})
    return str(tokenizer.decode([each for each in ids if each not in framing])).strip()


def keeps_words_apart(tokenizer: Any) -> bool:
    """Whether a transformers tokenizer has no token that spans two plain words, or that it matches before splitting."""
    spanning = re.compile(f"[^{_WORD_START}][{_WORD_START}]")
    suspects = chain(tokenizer.get_added_vocab(), filter(spanning.search, tokenizer.get_vocab()))
    return not any(
        token.strip(_WORD_START) and _PLAIN.fullmatch(re.sub(f"[{_WORD_START}]", "", token)) for token in suspects
    )


def _is_plain(word: str) -> bool:
    return bool(_PLAIN.fullmatch(word)) and not _REPEATS.search(re.sub(r"[\W_]", "", word.lower()))
