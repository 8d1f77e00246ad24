"""The named attacks."""

from collections.abc import Callable
from functools import partial

from pytest_vlprobust.attacks.auto import Auto
from pytest_vlprobust.attacks.base import Attacker
from pytest_vlprobust.attacks.corruptions import CORRUPTIONS
from pytest_vlprobust.attacks.margin import Margin
from pytest_vlprobust.attacks.published.coattack import BertAttack, CoAttack, Fgsm, FoolingVqa, Pgd, Vanilla
from pytest_vlprobust.attacks.published.sga import Sga
from pytest_vlprobust.attacks.radius import Radius
from pytest_vlprobust.attacks.squares import Square


def pytest_vlp_attacks() -> dict[str, Callable[..., Attacker]]:
    return {
        "auto": Auto,
        "margin": Margin,
        "radius": Radius,
        "square": Square,
        "fgsm": Fgsm,
        "pgd": Pgd,
        "bert-attack": BertAttack,
        "vanilla": Vanilla,
        "coattack": CoAttack,
        "coattack-si": partial(CoAttack, scale_copies=5),
        "ssap": Pgd,
        "ssap-mim": partial(Pgd, momentum=0.9),
        "ssap-si": partial(Pgd, scale_copies=5),
        "fooling-vqa": FoolingVqa,
        "sga": Sga,
        **CORRUPTIONS,
    }
