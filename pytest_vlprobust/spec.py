"""What to evaluate: the marker's arguments, checked, with their task and threat looked up."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pytest_vlprobust.attacks import build_attack
from pytest_vlprobust.attacks.base import Attacker, Traits, traits_of
from pytest_vlprobust.errors import InputError
from pytest_vlprobust.families import Family
from pytest_vlprobust.settings import Limits
from pytest_vlprobust.tasks import task_named
from pytest_vlprobust.tasks.base import RECALL_DEPTHS, Task
from pytest_vlprobust.threats import threat_named
from pytest_vlprobust.threats.base import Threat
from pytest_vlprobust.threats.patch import Patch
from pytest_vlprobust.units import LINF, Unit
from pytest_vlprobust.validation import check_choice, check_count, names_of


@dataclass(frozen=True, kw_only=True)
class Spec:
    task: type[Task]
    threat: Threat
    attack: Any = "auto"
    """A name, or an object."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The attack's own."""
    words: int = 1
    samples: int | None = None
    k: int = 1
    direction: str = "both"
    gallery: str = "clean"
    protocol: str | None = None
    source: Any = None
    surrogate: Any = None
    pipeline: Any = None
    labels: tuple[str, ...] | None = None
    say: str | None = None

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """Arguments that are not ours are the attack's options."""
        options = dict(arguments)
        given = {name: value for name in _ARGUMENTS if (value := options.pop(name, None)) is not None}
        task = task_named(given.pop("task", "retrieval"))
        task = task.saying() if "say" in given else task
        family = traits_of(build_attack(given.get("attack", cls.attack), options, _ALL_ARGUMENTS)).family
        if given.get("protocol") == "paper":
            given.setdefault("quantize", False)
            given.setdefault("gallery", "attacked" if task.has_attacked_gallery else "clean")
        if "labels" in given:
            given["labels"] = _labels(given["labels"])
        if "pipeline" in given and (family.measures_radius or given.get("quantize") is False):
            raise InputError(
                'an upload is an 8-bit file, so pipeline does not go with attack="radius", quantize=False or '
                'protocol="paper". Use attack="auto" with a whole number of levels.'
            )
        threat = _threat(given, family)
        return cls(task=task, threat=threat, options=options, **given)

    def __post_init__(self) -> None:
        check_choice("gallery", self.gallery, ("clean", "attacked"))
        if self.protocol is not None:
            check_choice("protocol", self.protocol, ("paper",))
        check_count("words", self.words, 0)
        check_count("k", self.k, 1)
        if self.samples is not None:
            check_count("samples", self.samples, 1)
        is_ranked = (self.k, self.direction) != (1, "both")
        if (is_ranked and not self.task.ranks) or (self.gallery != "clean" and not self.task.has_attacked_gallery):
            raise InputError(f"k, direction and gallery are for retrieval, and this test's task is {self.task.name}.")
        if self.source is not None and self.surrogate is not None:
            raise InputError("source crafts without asking the model under test, and surrogate asks it. Give one.")
        if self.pipeline is not None and not callable(self.pipeline):
            raise InputError(f"pipeline={self.pipeline!r} must be a function from a PIL image to a PIL image.")
        if self.pipeline is not None and self.task.has_boxes:
            raise InputError(f"a pipeline may move objects out of their boxes, so {self.task.name} cannot take one.")
        if self.pipeline is not None and self.task.generates():
            raise InputError(f"{self.task.name} takes no pipeline: its budget is on the upload already.")
        if self.say is not None and not (isinstance(self.say, str) and self.say.strip()):
            raise InputError(f"say={self.say!r} must be the text to look for.")
        if self.labels is not None and not self.task.has_classes:
            raise InputError(f"labels is for classification, and this test's task is {self.task.name}.")
        check_choice("direction", self.direction, ("both", *self.task.query_kinds))

    def build_attack(self) -> Attacker:
        return build_attack(self.attack, self.options)

    @property
    def attack_name(self) -> str:
        attack = self.attack
        return attack if isinstance(attack, str) else str(getattr(attack, "name", type(attack).__name__))

    @property
    def eps(self) -> float:
        return self.threat.eps

    @property
    def unit(self) -> Unit:
        return self.threat.unit

    @property
    def paper(self) -> bool:
        return self.protocol == "paper"

    @property
    def gated_kinds(self) -> tuple[str, ...]:
        """The kinds of query that the verdict rests on."""
        return self.task.query_kinds if self.direction == "both" else (self.direction,)

    @property
    def depths(self) -> list[int]:
        """At which recall is reported."""
        return sorted({*RECALL_DEPTHS, self.k}) if self.task.ranks else [1]

    def needs_gradient(self, traits: Traits) -> bool:
        return traits.changes_image and traits.family.follows_gradients and self.eps > 0

    def budget(self, traits: Traits) -> dict[str, Any]:
        """The parts of the budget that an attack can use, as settings hold them."""
        pixels, words = (traits.family.has_budget and each for each in (traits.changes_image, traits.changes_text))
        return {
            **self.unit.settings,
            "eps": self.unit.write(self.eps, digits=6) if pixels else None,
            "words": self.words if words and self.task.text_noun else 0,
        }


_ARGUMENTS = [name for name in names_of(Spec) if name not in ("threat", "options")] + [
    "eps",
    "norm",
    "patch",
    "quantize",
]
_ALL_ARGUMENTS = [*_ARGUMENTS, *names_of(Limits)]


def _labels(given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str | int) else given
    if not isinstance(names, Collection) or not len(names):
        raise InputError(f'labels={given!r} must name one or more classes, as in labels=["harmful"].')
    return tuple(sorted(set(map(str, names))))


def _threat(given: dict[str, Any], family: Family) -> Threat:
    """Takes its arguments out of `given`."""
    if "patch" in given:
        if "eps" in given or "norm" in given:
            raise InputError("patch takes the place of eps and norm. Give one or the other.")
        given |= {"norm": Patch.name, "eps": given.pop("patch")}
    kind, quantize = threat_named(given.pop("norm", LINF)), given.pop("quantize", True)
    if kind.name != LINF and not family.takes_any_threat:
        raise InputError(f'{given["attack"]} is made for L-infinity. For {kind.name}, use attack="auto" or "margin".')
    if not family.measures_radius:
        return kind.parse(given.pop("eps", kind.default_eps), quantize)
    if not kind.is_norm:
        raise InputError(f'a {kind.name} has no radius. Use attack="auto" or "margin".')
    return kind.parse(given.pop("eps", kind.default_ceiling), quantize=False)
