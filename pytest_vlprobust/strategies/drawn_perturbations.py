"""The strategies. They draw a few numbers, never pixels, and smaller numbers are milder."""

from collections.abc import Collection, Sequence
from typing import Any

from hypothesis import strategies as st

from pytest_vlprobust.attacks import build_attack
from pytest_vlprobust.attacks.base import traits_of
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.perturbations.base import Perturbation, check_severity, in_turn
from pytest_vlprobust.perturbations.images import IMAGE_CORRUPTIONS, ImageCorruption, LinfNoise
from pytest_vlprobust.perturbations.language_models import MASKED_LM, NLI_MODELS
from pytest_vlprobust.perturbations.synonyms import WordSwap
from pytest_vlprobust.perturbations.typos import SLIPS, TYPING_SLIPS, Typo
from pytest_vlprobust.strategies.real_attacks import Attack
from pytest_vlprobust.threats.linf import Linf
from pytest_vlprobust.units import LEVELS
from pytest_vlprobust.validation import check_choice, check_count

_SEEDS = st.integers(0, 255)
# More than the slips of any one kind that a text has.
_CHOICES = st.integers(0, 2047)


def picks() -> st.SearchStrategy[int]:
    """One of the samples that the model gets right. 0 is the one with the smallest margin."""
    return st.integers(0, 2**20 - 1)


def _chosen(kinds: str | Sequence[str], known: Collection[str]) -> list[str]:
    names = [kinds] if isinstance(kinds, str) else list(kinds)
    if not names:
        raise InputError("kinds is empty, so there is nothing to draw.")
    for name in names:
        check_choice("kind", name, known)
    return names


def _corruptions(kind: type[ImageCorruption], amounts: range) -> st.SearchStrategy[Perturbation]:
    # The amount comes last, which is where Hypothesis starts to climb towards a target.
    return st.builds(
        lambda seed, negative, step: kind.of(amounts[step], seed, negative),
        _SEEDS if kind.is_seeded() else st.just(0),
        st.booleans() if kind.signed else st.just(False),
        st.integers(0, len(amounts) - 1),
    )


def image_corruptions(
    max_severity: int = 3, *, kinds: str | Sequence[str] = tuple(IMAGE_CORRUPTIONS)
) -> st.SearchStrategy[Perturbation]:
    """One corruption, by any amount up to that of `max_severity`."""
    check_severity("max_severity", max_severity)
    classes = [IMAGE_CORRUPTIONS[name] for name in _chosen(kinds, IMAGE_CORRUPTIONS)]
    # One strategy, so that `image_corruptions() | typos()` draws as many typos as corruptions.
    return st.sampled_from(classes).flatmap(lambda kind: _corruptions(kind, kind.amounts(max_severity)))


def _levels(eps: float | str) -> range:
    levels = round(Linf.parse(eps, quantize=True).eps * LEVELS)
    if not levels:
        raise InputError(f"a budget of {eps} would change no image. Give 1/255 or more.")
    return range(1, levels + 1)


def linf_noise(eps: float | str = "2/255") -> st.SearchStrategy[Perturbation]:
    """Random noise that moves no value by more than `eps`."""
    return _corruptions(LinfNoise, _levels(eps))


def typos(max_edits: int = 1, *, kinds: str | Sequence[str] = TYPING_SLIPS) -> st.SearchStrategy[Perturbation]:
    """Up to `max_edits` slips in each of the sample's texts."""
    check_count("max_edits", max_edits, 1)
    slips = st.builds(Typo, st.sampled_from(_chosen(kinds, SLIPS)), _CHOICES)
    return st.lists(slips, min_size=1, max_size=max_edits).map(in_turn)


def word_swaps(
    max_words: int = 1, *, masked_lm: str = MASKED_LM, nli_models: tuple[str, ...] = NLI_MODELS
) -> st.SearchStrategy[Perturbation]:
    """Up to `max_words` swaps that keep the meaning, in each of the sample's texts."""
    check_count("max_words", max_words, 1)
    swaps = st.builds(WordSwap, _CHOICES, st.just(masked_lm), st.just(nli_models))
    return st.lists(swaps, min_size=1, max_size=max_words).map(in_turn)


def compositions(
    first: st.SearchStrategy[Perturbation], *others: st.SearchStrategy[Perturbation]
) -> st.SearchStrategy[Perturbation]:
    """One perturbation from each strategy, in turn. A part is sometimes left out, so a failure can shed it."""
    keep = st.sampled_from((False, *[True] * 7))

    def kept(drawn: Sequence[tuple[bool, Perturbation]]) -> Perturbation:
        return in_turn([part for wanted, part in drawn if wanted] or [drawn[0][1]])

    return st.tuples(*(st.tuples(keep, each) for each in (first, *others))).map(kept)


def budgets(max_eps: float | str = "2/255") -> st.SearchStrategy[str]:
    """Values of eps, from "1/255" up."""
    return st.sampled_from([f"{level}/{LEVELS}" for level in _levels(max_eps)])


def attacks(
    name: str = "coattack", *, max_eps: float | str = "2/255", max_words: int = 1, **options: Any
) -> st.SearchStrategy[Attack]:
    """A real attack, with a budget and a seed. Each of its `options` is a value or a strategy."""
    check_count("max_words", max_words, 0)
    traits = traits_of(build_attack(name, {}))
    drawn: dict[str, Any] = {"seed": _SEEDS}
    if traits.changes_text and traits.family.has_budget:
        drawn["words"] = st.integers(0 if traits.changes_image else min(max_words, 1), max_words)
    if traits.changes_image and traits.family.has_budget:
        drawn["eps"] = budgets(max_eps)
    drawn |= {key: value if isinstance(value, st.SearchStrategy) else st.just(value) for key, value in options.items()}
    return st.builds(Attack, st.just(name), **drawn)
