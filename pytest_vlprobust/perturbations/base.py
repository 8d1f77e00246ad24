"""What a perturbation is: a few parameters, which say exactly how to change an image and its texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import reduce
from typing import Any, Self

from PIL import Image
from torch import Tensor

from pytest_vlprobust.errors import InputError
from pytest_vlprobust.runtime.model_input_images import levels_of
from pytest_vlprobust.tasks.base import Task
from pytest_vlprobust.tasks.contest import NOBODY, Outcome, QueryId
from pytest_vlprobust.validation import check_count

MOST_SEVERE = 5


def check_severity(name: str, severity: int) -> None:
    check_count(name, severity, 1)
    if severity > MOST_SEVERE:
        raise InputError(f"{name}={severity} is out of range: severity runs from 1 to {MOST_SEVERE}.")


@dataclass(frozen=True)
class Context:
    """What a perturbation may know besides the input itself."""

    decoy: str = ""
    """A wrong answer for this sample, in words."""
    device: str = "cpu"
    """Where language models run."""

    @classmethod
    def of(cls, task: Task, sample: int, clean: Mapping[QueryId, Outcome]) -> Self:
        """The decoy is the model's best wrong answer where that is a text, and else the task's."""
        of_image = QueryId(sample, task.query_kinds[0], None)
        if of_image in clean and (rival := clean[of_image].rivals[0]) != NOBODY:
            return cls(task.describe(of_image, rival), str(task.judge.device))
        return cls(task.decoy(sample), str(task.judge.device))


NO_CONTEXT = Context()


class Printable:
    """Prints as the code that makes it, given `from pytest_vlprobust import strategies as vlp`."""

    _made_with: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *positional: Any, **named: Any) -> Self:
        # A plain class may keep its values under any name, or not at all.
        made = super().__new__(cls)
        object.__setattr__(made, "_made_with", (positional, named))
        return made

    def _arguments(self) -> list[str]:
        instance: Any = self
        if not is_dataclass(instance):
            positional, named = self._made_with
            return [*map(repr, positional), *(f"{name}={value!r}" for name, value in named.items())]
        values = [(each, getattr(self, each.name)) for each in fields(instance) if each.init]
        return [f"{each.name}={value!r}" for each, value in values if value != each.default]

    def __repr__(self) -> str:
        prefix = "vlp." if type(self).__module__.startswith("pytest_vlprobust.") else ""
        return f"{prefix}{type(self).__name__}({', '.join(self._arguments())})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        # Hypothesis would otherwise print the calls that drew it.
        printer.text(repr(self))


class Perturbation(Printable):
    """Override either method or both. The same input must always give the same output."""

    @property
    def moves_objects(self) -> bool:
        """Whether boxes on the clean image no longer fit."""
        return False

    def change_image(self, image: Image.Image, context: Context = NO_CONTEXT) -> Image.Image:
        return image

    def change_text(self, text: str, context: Context = NO_CONTEXT) -> str:
        return text

    def change_levels(self, levels: Tensor, context: Context) -> Tensor:
        """`change_image` for 3 x H x W levels on the CPU."""
        clean = Image.fromarray(levels.permute(1, 2, 0).numpy())
        changed = self.change_image(clean, context)
        if not isinstance(changed, Image.Image) or (changed.mode, changed.size) != ("RGB", clean.size):
            raise InputError(f"{self!r} must return an RGB PIL image of the size that it was given.")
        return levels_of(changed)


@dataclass(frozen=True, repr=False, init=False)
class Compose(Perturbation):
    """One perturbation after another."""

    parts: tuple[Perturbation, ...]

    def __init__(self, *parts: Perturbation) -> None:
        for part in parts:
            if not isinstance(part, Perturbation):
                raise InputError(f"{part!r} cannot be composed: only corruptions, typos and word swaps can.")
        flat = (each for part in parts for each in (part.parts if isinstance(part, Compose) else (part,)))
        object.__setattr__(self, "parts", tuple(flat))

    def _arguments(self) -> list[str]:
        return list(map(repr, self.parts))

    @property
    def moves_objects(self) -> bool:
        return any(part.moves_objects for part in self.parts)

    def change_image(self, image: Image.Image, context: Context = NO_CONTEXT) -> Image.Image:
        return reduce(lambda changed, part: part.change_image(changed, context), self.parts, image)

    def change_text(self, text: str, context: Context = NO_CONTEXT) -> str:
        return reduce(lambda changed, part: part.change_text(changed, context), self.parts, text)


def in_turn(parts: Sequence[Perturbation]) -> Perturbation:
    composed = Compose(*parts)
    return composed.parts[0] if len(composed.parts) == 1 else composed
