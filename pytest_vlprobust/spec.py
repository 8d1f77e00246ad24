"""What to evaluate, how to run it and what to allow: validated settings, with no torch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from fractions import Fraction
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from pytest_vlprobust.errors import InputError, unknown

LEVELS = 255
DEFAULT_EPS = 2 / LEVELS
DEFAULT_RADIUS_CEILING = 8 / LEVELS
TASKS = ("retrieval", "classification", "entailment", "grounding")
PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")


def parse_distance(name: str, value: object) -> float:
    """A distance between pixel values in [0, 1], from a number or from text such as "2/255"."""
    try:
        numerator, _, denominator = str(value).partition("/")
        distance = float(Fraction(numerator) / Fraction(denominator or 1))
    except (ValueError, ZeroDivisionError):
        raise InputError(f'{name}={value!r} is not a number. Write it as 2/255 or "2/255".') from None
    if not 0 <= distance < 1:
        hint = f" Did you mean {distance:g}/255?" if 1 <= distance < LEVELS else ""
        raise InputError(f"{name}={value} is out of range: pixels run from 0 to 1.{hint}")
    return distance


def format_distance(distance: float, digits: int = 3) -> str:
    return f"{distance * LEVELS:.{digits}g}/{LEVELS}"


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise unknown(name, value, choices)


def check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name}={value!r} must be a whole number, {least} or more.")


def check_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{name}={value!r} must be a number from 0 to 1.")
    if not 0 <= float(value) <= 1:
        hint = f" Did you mean {float(value) / 100:g}?" if 1 < float(value) <= 100 else ""
        raise InputError(f"{name}={value} must be a fraction from 0 to 1.{hint}")


def names_of(settings: Any) -> list[str]:
    return [each.name for each in fields(settings)]


def take(settings: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove from `arguments` those that are fields of the dataclass `settings`, and return the ones that are set."""
    taken = {name: arguments.pop(name) for name in names_of(settings) if name in arguments}
    return {name: value for name, value in taken.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What to evaluate."""

    attack: Any = "auto"
    eps: float = DEFAULT_EPS
    words: int = 1
    task: str = "retrieval"
    samples: int | None = None
    k: int = 1
    direction: str = "both"
    gallery: str = "clean"
    protocol: str | None = None
    source: Any = None
    quantize: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        """From the marker's arguments. Those that are not fields are the attack's options."""
        options = dict(arguments)
        given = take(cls, options)
        if given.get("protocol") == "paper":
            given.setdefault("quantize", False)
            if given.get("task", cls.task) == "retrieval":
                given.setdefault("gallery", "attacked")
        if given.get("attack") == "radius":
            given.setdefault("eps", DEFAULT_RADIUS_CEILING)
            given["quantize"] = False
        eps = _snap(given.pop("eps", DEFAULT_EPS), given.get("quantize", True))
        given.update(eps=eps, options=options)
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("task", self.task, TASKS)
        check_choice("direction", self.direction, ("both", "TR", "IR"))
        check_choice("gallery", self.gallery, ("clean", "attacked"))
        if self.protocol is not None:
            check_choice("protocol", self.protocol, ("paper",))
        check_count("words", self.words, 0)
        check_count("k", self.k, 1)
        if self.samples is not None:
            check_count("samples", self.samples, 1)
        if self.task != "retrieval" and (self.k, self.direction, self.gallery) != (1, "both", "clean"):
            raise InputError(f"k, direction and gallery are for retrieval, and this test's task is {self.task}.")

    @property
    def attack_name(self) -> str:
        attack = self.attack
        return attack if isinstance(attack, str) else str(getattr(attack, "name", type(attack).__name__))

    @property
    def paper(self) -> bool:
        return self.protocol == "paper"

    @property
    def gated_kinds(self) -> tuple[str, ...]:
        """The kinds of query that the verdict rests on."""
        if self.task != "retrieval":
            return ("accuracy",)
        return ("TR", "IR") if self.direction == "both" else (self.direction,)


def _snap(value: object, quantize: bool) -> float:
    eps = parse_distance("eps", value)
    level = round(eps * LEVELS)
    if level and abs(eps * LEVELS - level) <= 0.1 + 1e-9:
        return level / LEVELS
    if eps and quantize:
        raise InputError(
            f"eps={value} is {format_distance(eps)}, which an 8-bit image cannot hold. "
            f"Use a whole number of levels, such as {max(level, 1)}/255, or pass quantize=False."
        )
    return eps


@dataclass(frozen=True, kw_only=True)
class Run:
    """How to run an evaluation."""

    seed: int = 0
    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    cache_dir: Path | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0)
        check_choice("precision", self.precision, PRECISIONS)
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size, 1)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a result must meet. None leaves a limit to its default."""

    max_asr: float | None = None
    min_clean: float | None = None
    max_regression: float | None = None
    min_radius: float | str | None = None
    confidence: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_asr", "min_clean", "max_regression", "confidence"):
            if getattr(self, name) is not None:
                check_fraction(name, getattr(self, name))
        if self.confidence is not None and not 0.5 <= self.confidence < 1:
            raise InputError(f"confidence={self.confidence} must be at least 0.5 and below 1.")
        for name, toothless in (("max_asr", 1), ("max_regression", 1), ("least_radius", 0)):
            if getattr(self, name) == toothless:
                shown = name.replace("least", "min")
                raise InputError(f"no result could fail {shown}={toothless}, so it is not a gate. Set a real limit.")

    @property
    def least_radius(self) -> float | None:
        return None if self.min_radius is None else parse_distance("min_radius", self.min_radius)
