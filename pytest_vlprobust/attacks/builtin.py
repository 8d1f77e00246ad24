"""The named attacks."""

from collections.abc import Callable
from functools import partial

from pytest_vlprobust.attacks.base import Attack
from pytest_vlprobust.attacks.cascade import Auto, Margin
from pytest_vlprobust.attacks.corruptions import CORRUPTIONS
from pytest_vlprobust.attacks.paper import BertAttack, CoAttack, Fgsm, FoolingVqa, Pgd, Vanilla
from pytest_vlprobust.attacks.radius import Radius
from pytest_vlprobust.attacks.sga import Sga


def pytest_vlp_attacks() -> dict[str, Callable[..., Attack]]:
    return {
        "auto": Auto,
        "margin": Margin,
        "radius": Radius,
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
