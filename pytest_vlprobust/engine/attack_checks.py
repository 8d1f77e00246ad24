"""Signs that an attack failed for a reason other than the model's robustness."""

from collections.abc import Mapping, Sequence

import torch

from pytest_vlprobust.attacks import Attacker, Traits, squares
from pytest_vlprobust.attacks.word_swaps import Swapping, can_swap
from pytest_vlprobust.gate.fixed_limits import least_clean
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.perturbations.swappable_words import content_words
from pytest_vlprobust.spec import Spec
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import Outcome, QueryId

MOST_BROKEN_WITHOUT_GRADIENTS = 0.02
MOST_WITHOUT_WORDS = 0.1
TEXTS_TRIED = 32
UNSWAPPABLE = "no word could be swapped in the texts"


def is_unsettled(query: Query, spec: Spec, traits: Traits) -> bool:
    """Whether a stronger search could make the result worse. A broken query's radius may still be too large."""
    return query.kind in spec.gated_kinds and query.right_clean and (traits.family.measures_radius or not query.broken)


def find_doubts(
    queries: Sequence[Query], spec: Spec, traits: Traits, masking: str | None, by_sample: Mapping[str, str]
) -> tuple[str, ...]:
    right = [query for query in queries if query.kind in spec.gated_kinds and query.right_clean]
    doubts = [masking] if masking else []
    unsettled = [query for query in right if is_unsettled(query, spec, traits)]
    doubts += [by_sample[query.sample] for query in unsettled if query.sample in by_sample]
    lucky = sum(query.broken and query.stage == squares.STAGE for query in right)
    if traits.family.follows_gradients and lucky > max(1, MOST_BROKEN_WITHOUT_GRADIENTS * len(right)):
        doubts.append(
            f"a search with no gradient broke {lucky} queries that gradients could not, "
            "so those are masked, or had too few steps"
        )
    may_change_image = traits.changes_image and (spec.eps or not traits.family.has_budget)
    may_change_text = traits.changes_text and (spec.words or not traits.family.has_budget)
    # With no budget at all there is nothing to doubt: the gate refuses that by itself.
    if right and (spec.eps or may_change_text or may_change_image) and all(q.changed == "nothing" for q in right):
        doubts.append("the attack changed no image" if may_change_image else "the attack could not change any text")
    return tuple(dict.fromkeys(doubts))


def words_unsearched(queries: Sequence[Query], spec: Spec, attack: Attacker, device: torch.device) -> str | None:
    """Why the queries that held say nothing about a budget of words, if so."""
    right = [query for query in queries if query.kind in spec.gated_kinds and query.right_clean]
    held = [query for query in right if not query.broken]
    if not isinstance(attack, Swapping) or not held:
        return None
    foreign = [query for query in held if not any(map(content_words, query.clean_texts))]
    if len(foreign) <= MOST_WITHOUT_WORDS * len(right):
        texts = list(dict.fromkeys(text for query in held for text in query.clean_texts))[:TEXTS_TRIED]
        source = attack.source_for(device, spec.task.swaps_both_ways, spec.paper)
        if any(query.texts != query.clean_texts for query in held) or can_swap(texts, source):
            return None
    return (
        f"{UNSWAPPABLE} of {len(foreign) or len(held)} of the {len(held)} queries that held, "
        f"so words={spec.words} was not searched. Swaps need English content words. "
        "To gate on images alone, write words=0"
    )


def too_poor_to_craft_on(task: Task, clean: Mapping[QueryId, Outcome], spec: Spec, samples: int) -> str | None:
    """A source that does not know the answers has no gradient worth following."""
    commonest = task.commonest_answer(samples)
    for kind in spec.gated_kinds:
        right = [outcome.margin > 0 for query, outcome in clean.items() if query.kind == kind]
        if sum(right) < least_clean(commonest[kind], spec.k) * len(right) - 1e-9:
            return (
                f"the source model gets only {sum(right)} of {len(right)} {kind} queries right when clean, so inputs "
                "crafted on it show nothing. Check that its checkpoint, its preprocessing and the data fit"
            )
    return None
