"""Swapping a word for one that a masked language model proposes, and that an NLI model says means the same."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch

from pytest_vlprobust.perturbations.base import Context
from pytest_vlprobust.perturbations.language_models import MASKED_LM, NLI_MODELS, masked_language_model, meaning_filter
from pytest_vlprobust.perturbations.swappable_words import content_words
from pytest_vlprobust.perturbations.typos import TextEdit, starting_from
from pytest_vlprobust.runtime.runner import batched
from pytest_vlprobust.validation import check_count

CHECKED_AT_ONCE = 8
TEXTS_KEPT = 4096


@lru_cache(TEXTS_KEPT)
def _proposals(text: str, masked_lm: str, device: str) -> list[tuple[str, ...]]:
    """In fixed groups, so that the verdict on one does not depend on which was asked for."""
    words = content_words(text)
    found = masked_language_model(masked_lm, torch.device(device)).substitutes(words) if words else []
    versions = [word.replaced(each) for word, substitutes in zip(words, found, strict=True) for each in substitutes]
    return list(map(tuple, batched(versions, CHECKED_AT_ONCE)))


@lru_cache(TEXTS_KEPT)
def _faithful(text: str, versions: tuple[str, ...], nli_models: tuple[str, ...], device: str) -> list[str]:
    pairs = [(text, version) for version in versions]
    kept = meaning_filter(nli_models, torch.device(device)).entails(pairs, both_ways=True)
    return [version for version, same in zip(versions, kept, strict=True) if same]


@dataclass(frozen=True, repr=False)
class WordSwap(TextEdit):
    choice: int
    """Where among the proposals to start looking for one that keeps the meaning."""
    masked_lm: str = MASKED_LM
    nli_models: tuple[str, ...] = NLI_MODELS

    def __post_init__(self) -> None:
        check_count("choice", self.choice, 0)

    def versions(self, text: str, context: Context) -> Iterator[str]:
        group, within = divmod(self.choice, CHECKED_AT_ONCE)
        for proposed in starting_from(group, _proposals(text, self.masked_lm, context.device)):
            yield from starting_from(within, _faithful(text, proposed, self.nli_models, context.device))
