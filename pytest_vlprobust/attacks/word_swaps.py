"""The one word-swap search. Attacks differ in what they count as harm, and in where substitutes come from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from pytest_vlprobust.attacks.problem import Problem
from pytest_vlprobust.perturbations.language_models import MASKED_LM, NLI_MODELS, masked_language_model, meaning_filter
from pytest_vlprobust.perturbations.swappable_words import Word, content_words
from pytest_vlprobust.tasks.contest import Case
from pytest_vlprobust.tasks.objective import Harm

UNKNOWN = "[UNK]"

Source = Callable[[Sequence[Word]], list[list[str]]]
"""For each word, versions of its text with that word replaced."""


@dataclass(frozen=True, kw_only=True)
class Swapping:
    """The options of every attack that swaps words."""

    keep_meaning: bool = False
    masked_lm: str = MASKED_LM
    nli_models: tuple[str, ...] = NLI_MODELS

    @property
    def helpers(self) -> tuple[str, ...]:
        return (self.masked_lm, *self.nli_models) if self.keep_meaning else (self.masked_lm,)

    def source(self, problem: Problem) -> Source:
        return self.source_for(problem.images.device, problem.objective.swaps_both_ways, problem.as_published)

    def source_for(self, device: torch.device, both_ways: bool, as_published: bool) -> Source:
        known: dict[Word, list[str]] = {}

        def find(words: Sequence[Word]) -> list[list[str]]:
            proposer = masked_language_model(self.masked_lm, device)
            substitutes = proposer.substitutes_as_released(words) if as_published else proposer.substitutes(words)
            versions = [[word.replaced(each) for each in found] for word, found in zip(words, substitutes, strict=True)]
            if not self.keep_meaning:
                return versions
            pairs = [(word.text, text) for word, texts in zip(words, versions, strict=True) for text in texts]
            kept = iter(meaning_filter(self.nli_models, device).entails(pairs, both_ways=both_ways))
            return [[text for text in texts if next(kept)] for texts in versions]

        def source(words: Sequence[Word]) -> list[list[str]]:
            if new := [word for word in dict.fromkeys(words) if word not in known]:
                known.update(zip(new, find(new), strict=True))
            return [known[word] for word in words]

        return source


def can_swap(texts: Iterable[str], source: Source) -> bool:
    """Whether any word of these texts has a substitute."""
    return any(any(source(content_words(text))) for text in texts)


def swap_words(
    texts: Sequence[str], budget: int, source: Source, harm: Harm, importance: Harm | None = None, breadth: int = 1
) -> list[str]:
    """Replace up to `budget` words of each text, as BERT-Attack does, with all the texts in each batch.

    Words are visited `breadth` at a time, those whose loss does most harm first. The most harmful substitute is kept
    if it does more harm than no change.
    """
    texts, words = list(texts), [content_words(text) if budget else [] for text in texts]
    masked = [[word.replaced(UNKNOWN) for word in theirs] if len(theirs) > breadth else [] for theirs in words]
    queues = [
        sorted(range(len(theirs)), key=lambda at: -scores[at]) if scores else list(range(len(theirs)))
        for theirs, scores in zip(words, _score(importance or harm, masked), strict=True)
    ]
    changes = [0] * len(texts)
    while any(queues):
        visits = [(owner, at) for owner, queue in enumerate(queues) for at in queue[:breadth]]
        variants: list[dict[str, int]] = [{} for _ in texts]
        for (owner, at), found in zip(visits, source([words[owner][at] for owner, at in visits]), strict=True):
            variants[owner] |= dict.fromkeys(found, at)
        options = [[text, *theirs] if theirs else [] for text, theirs in zip(texts, variants, strict=True)]
        for owner, scores in enumerate(_score(harm, options)):
            choice = scores.index(max(scores)) if scores else 0
            if not choice:
                del queues[owner][:breadth]
                continue
            texts[owner], at = options[owner][choice], variants[owner][options[owner][choice]]
            words[owner] = _moved(words[owner], at, texts[owner])
            changes[owner] += 1
            queues[owner] = [other for other in queues[owner] if other != at and changes[owner] < budget]
    return texts


def _moved(words: Sequence[Word], changed: int, text: str) -> list[Word]:
    """The same words in the text that a swap made."""
    shift = len(text) - len(words[changed].text)
    return [
        Word(text, word.start + shift * (at > changed), word.end + shift * (at >= changed))
        for at, word in enumerate(words)
    ]


def _score(harm: Harm, variants: Sequence[Sequence[str]]) -> list[list[float]]:
    owners = [owner for owner, theirs in enumerate(variants) for _ in theirs]
    scores = iter(harm(owners, [text for theirs in variants for text in theirs]).tolist() if owners else ())
    return [list(islice(scores, len(theirs))) for theirs in variants]


def swap_in_cases(
    cases: Sequence[Case], budget: int, source: Source, harm: Harm, importance: Harm | None = None, breadth: int = 1
) -> list[tuple[str, ...]]:
    """`swap_words` on the texts of all the cases, which `harm` knows by their place in that sequence."""
    swapped = iter(
        swap_words([text for case in cases for text in case.texts], budget, source, harm, importance, breadth)
    )
    return [tuple(islice(swapped, len(case.texts))) for case in cases]
