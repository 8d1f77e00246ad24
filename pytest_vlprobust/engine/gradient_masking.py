"""The probe looks at one image, close up. This looks where the attack searched, and as far as it went."""

from collections.abc import Iterable, Sequence

from pytest_vlprobust.engine.prepared_model import PreparedModel
from pytest_vlprobust.gate.measurement import Query
from pytest_vlprobust.units import LEVELS

IMAGES_THAT_DECIDE = 2
REASON = (
    "the gradient does not predict the outputs {where}, at the attack's own scale "
    "(a dead zone, a ripple or a step of rounding hides part of the model from it)"
)


def masking_where_searched(prepared: PreparedModel, queries: Sequence[Query]) -> str | None:
    """A doubt about the gradient behind these queries' outcomes, from the few images that held out longest."""
    hardest: dict[str, Query] = {}
    for query in sorted(queries, key=lambda query: -query.radius):
        hardest.setdefault(query.sample, query)
    chosen = list(hardest.values())[: 2 * IMAGES_THAT_DECIDE - 1]
    position_of = prepared.data.position_of
    widest = prepared.spec.threat.widest(prepared.probe.point)
    scales = [max(round(min(query.radius, prepared.spec.eps) / widest * LEVELS), 1) for query in chosen]
    places = {
        "at the clean images": [prepared.pixels([position_of[query.sample]]) for query in chosen],
        "at the attacked images": [prepared.pixels.served(query.witness.image) for query in chosen],
    }
    for where, images in places.items():
        pairs = zip(images, scales, strict=True)
        if _mostly_false(prepared.probe.is_true_at(prepared.judge, image, levels) for image, levels in pairs):
            return REASON.format(where=where)
    return None


def _mostly_false(checks: Iterable[bool]) -> bool:
    """Stops as soon as the majority is known. A tie counts against the model."""
    seen: list[bool] = []
    for check in checks:
        seen.append(check)
        if seen.count(check) == IMAGES_THAT_DECIDE:
            break
    return bool(seen) and seen.count(False) >= seen.count(True)
