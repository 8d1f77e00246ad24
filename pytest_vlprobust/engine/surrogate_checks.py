"""Whether a surrogate is so like the model under test that its gradients show where that model is weak."""

from collections.abc import Sequence
from math import inf, isfinite, sqrt
from statistics import fmean, median

import torch
from torch import Tensor, nn

from pytest_vlprobust.capabilities import has_gradient
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.runtime.fingerprints import digest, name_of
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import Contest
from pytest_vlprobust.units import LEVELS

REMEDY = "If it is an export or a quantised copy, give its float original as surrogate=SPEC or --vlp-surrogate=SPEC"
IMAGES_COMPARED = 8
# The error in how far the attack moved the margins, as a share of them.
MOST_LOST_IN_TRANSFER = 0.1
NOISE_LEVELS = 32
# How much further an attack that knew the unexplained part might move a margin.
MOST_GAIN_MISSED = 1.1
DEVIATIONS_PAST_THE_TIE = 2


def check_gives_gradients(model: nn.Module) -> None:
    if reason := getattr(model, "why_no_gradient", None):
        raise InputError(f"{name_of(model)} has no gradient, and this attack needs one: {reason}.")
    if not has_gradient(model):
        raise InputError(
            f"{name_of(model)} has no gradient, and this attack needs one. {REMEDY}. "
            'With no such model, attack="square" needs only scores.'
        )


def check_fits(surrogate: nn.Module, model: nn.Module, task: type[Task]) -> None:
    if task.generates():
        raise InputError(f"{task.name} takes no surrogate: the model is searched as it is served. Or use source=.")
    classes = [sorted(map(str, getattr(each, "classes", ()))) for each in (surrogate, model)]
    form = task.for_model(model)
    if task.for_model(surrogate) is not form or (form.has_classes and classes[0] != classes[1]):
        raise InputError(
            f"the surrogate {name_of(surrogate)} does not do {task.name} as {name_of(model)} does, with the same heads "
            "and classes. Give the model that it was made from. To craft on any other, use source=."
        )


def judges_noise(under_test: Task, surrogate: Task) -> float:
    """A bound on what rounding does to a margin, from the first few images. A witness goes this far past the tie."""
    samples = [position for position in under_test.with_queries(under_test.data) if position < IMAGES_COMPARED]
    ours, theirs = (
        [
            outcome.margin
            for sample in samples
            for outcome in task.outcomes([task.whole(sample)], task.gallery.seen([sample]))[0].values()
        ]
        for task in (under_test, surrogate)
    )
    errors = [(one - other) ** 2 for one, other in zip(ours, theirs, strict=True) if isfinite(one - other)]
    return min(DEVIATIONS_PAST_THE_TIE * sqrt(fmean(errors)), median(map(abs, ours))) if errors else 0.0


def unlikeness(under_test: Task, surrogate: Task, queries: Sequence[Query]) -> str | None:
    """A doubt about the queries that a stronger search might yet make worse, from the few that held out longest."""
    hardest = list({query.sample: query for query in sorted(queries, key=lambda query: query.radius)}.values())
    margins, lost, moved, unexplained, gradients = 0.0, 0.0, 0.0, 0.0, []
    for query in hardest[-IMAGES_COMPARED:]:
        images = _clean_attacked_and_noisy(under_test, query)
        gradients.append(_gradient(surrogate, query, images[:1]))
        ours, theirs = (_contests(task, query, images) for task in (under_test, surrogate))
        (our_clean, our_attacked), (clean, attacked) = (
            [float(under_test.margins(each)) for each in contests[:2]] for contests in (ours, theirs)
        )
        if isfinite(difference := (clean - attacked) - (our_clean - our_attacked)):
            margins, lost = margins + our_clean, lost + difference
        for noisy in range(2, len(images)):
            our_change, change = _changes_of_leads(ours[0], ours[noisy], theirs[0], theirs[noisy])
            moved, unexplained = moved + float(change @ change), unexplained + float((our_change - change).norm() ** 2)
    if abs(lost) > MOST_LOST_IN_TRANSFER * margins:
        how = f"the attack moved their margins by amounts that differ by {abs(lost) / margins:.0%} of the margins"
    elif not moved or _gain_missed(gradients, sqrt(unexplained / moved)) > MOST_GAIN_MISSED:
        how = "their scores do not move together when noise is added to an image"
    else:
        return None
    return (
        f"the surrogate is unlike the model under test ({how}), so its gradients may miss that model's weak spots. "
        "Give the model that it was made from, and check that both have the same preprocessing and give the same kind "
        "of scores, such as logits"
    )


def _gain_missed(gradients: Sequence[Tensor], unexplained: float) -> float:
    """Were the model's gradient these plus an even spread of this relative size. It counts most beside a sparse one."""
    spread = torch.randn(gradients[0].shape, generator=torch.Generator().manual_seed(0)).to(gradients[0])
    added = [unexplained * each.square().mean().sqrt() * spread for each in gradients]
    fuller = sum(
        float((each + more).abs().sum() + (each - more).abs().sum()) / 2
        for each, more in zip(gradients, added, strict=True)
    )
    return fuller / (sum(float(each.abs().sum()) for each in gradients) or inf)


def _gradient(task: Task, query: Query, image: Tensor) -> Tensor:
    with torch.enable_grad():
        point = image.clone().requires_grad_()
        margin = task.margins(_contests(task, query, point)[0]).sum()
        return torch.autograd.grad(margin, point, materialize_grads=True)[0].nan_to_num()


def _clean_attacked_and_noisy(task: Task, query: Query) -> Tensor:
    """The attack shows what transfers. Noise shows any part of the model that the surrogate lacks."""
    pixels = task.gallery.pixels
    clean = pixels([task.data.position_of[query.sample]])
    generator = torch.Generator().manual_seed(int(digest(query.sample)[:15], 16))
    noise = torch.randn(clean.shape, generator=generator).sign().to(clean) * NOISE_LEVELS / LEVELS
    return torch.cat([clean, pixels.served(query.witness.image), clean + noise, clean - noise]).clamp(0, 1)


def _contests(task: Task, query: Query, images: Tensor) -> list[Contest]:
    case = task.whole(task.data.position_of[query.sample])
    row = [(each.kind, each.slot or 0) for each in task.queries(case)].index((query.kind, query.index))
    scorer, seen = task.scorer(task.judge, [case]), task.judge.see(images)
    return [scorer(seen[[at]])[task.judge.tensor([row])] for at in range(len(images))]


def _changes_of_leads(*contests: Contest) -> tuple[Tensor, Tensor]:
    """Given two contests of each model: how the right answer's lead changed, over the rivals that all four have."""
    first = contests[0]
    leads = [each.right.amax(1, keepdim=True) - each.wrong for each in contests]
    shared = torch.stack(
        [first.of_our_rivals(each, lead.isfinite()) > 0 for each, lead in zip(contests, leads, strict=True)]
    )
    before, after, their_before, their_after = (
        first.of_our_rivals(each, lead.nan_to_num(0, 0, 0))[shared.all(0)]
        for each, lead in zip(contests, leads, strict=True)
    )
    return after - before, their_after - their_before
