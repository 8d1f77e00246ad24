"""Distances between images, as users write them and as reports show them."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

from pytest_vlprobust.errors import InputError

LEVELS = 255
LINF = "linf"


def parse_number(name: str, value: object) -> float:
    """From a number, or from text such as "2/255"."""
    try:
        numerator, _, denominator = str(value).partition("/")
        number = float(Fraction(numerator) / Fraction(denominator or 1))
    except ValueError, ZeroDivisionError:
        raise InputError(f'{name}={value!r} is not a number. Write it as 2/255 or "2/255".') from None
    if number < 0:
        raise InputError(f"{name}={value} is out of range: a distance is 0 or more.")
    return number


def parse_distance(name: str, value: object) -> float:
    """A distance between pixel values in [0, 1]."""
    if (distance := parse_number(name, value)) >= 1:
        hint = f" Did you mean {distance:g}/255?" if distance < LEVELS else ""
        raise InputError(f"{name}={value} is out of range: pixels run from 0 to 1.{hint}")
    return distance


@dataclass(frozen=True)
class Unit:
    """L-infinity distances are written in 8-bit levels, and those of any other norm as plain numbers."""

    norm: str = LINF

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(settings.get("norm", LINF))

    @property
    def settings(self) -> dict[str, str]:
        return {} if self.in_levels else {"norm": self.norm}

    @property
    def in_levels(self) -> bool:
        return self.norm == LINF

    @property
    def scale(self) -> int:
        return LEVELS if self.in_levels else 1

    def parse(self, name: str, value: object) -> float:
        return parse_distance(name, value) if self.in_levels else parse_number(name, value)

    def write(self, distance: float, digits: int = 3) -> str:
        """In a form that `parse` reads."""
        return f"{distance * self.scale:.{digits}g}" + f"/{LEVELS}" * self.in_levels

    def show(self, distance: float) -> str:
        """For a reader, who may not know the norm."""
        return self.write(distance) if self.in_levels else f"{self.write(distance)} ({self.norm})"
