"""The pytest run as a verdict sees it: the policy that its options make, and which options have been applied."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import pytest

from pytest_vlprobust.gate.verdict import Policy, Verdict
from pytest_vlprobust.plugin import options
from pytest_vlprobust.settings import Limits

if TYPE_CHECKING:
    from torch import nn


class AppliedOptions:
    def __init__(self, config: pytest.Config, policy: Policy) -> None:
        self.config, self.policy = config, policy
        self.model_checks: list[Callable[[nn.Module], None]] = []
        """Each may refuse a model that is about to be judged."""
        self.verdicts: list[Verdict] = []
        """Of the test that is running."""
        self.judged: set[str] = set()
        """The specs of the models that it has evaluated."""
        self.handed: str | None = None
        """The spec of the model that it took as an argument."""
        self.notes: dict[Verdict, list[str]] = {}

    def will_judge(self, model: nn.Module) -> None:
        from pytest_vlprobust.runtime.fingerprints import name_of, specs_behind

        for check in self.model_checks:
            check(model)
        self.judged.update(specs_behind(model) or [name_of(model)])

    def witness(self, verdict: Verdict, given: Limits) -> None:
        """`given` has the gate's own limits."""
        self.verdicts.append(verdict)
        own = {name: getattr(given, name) for name in ("max_asr", "max_regression")}
        self.notes[verdict] = list(overrides(self.config, own))

    def clear(self) -> None:
        self.verdicts, self.judged, self.handed, self.notes = [], set(), None, {}

    @property
    def applied(self) -> list[str]:
        """The options that bore on this test's verdicts, or that a gate's own value replaced."""
        rules = [verdict.rules for verdict in self.verdicts]
        found = {
            "max_asr": any(not each.family.measures_radius for each in rules),
            "max_regression": any(each.baseline or each.recording for each in rules),
            "compare": any(each.baseline for each in rules),
            "default limit": any(each.max_asr is not None and each.limits.max_asr is None for each in rules),
        }
        return [name for name, applies in found.items() if applies]


def overrides(config: pytest.Config, own: Mapping[str, object]) -> Iterator[str]:
    """A note for each of a test's own values that takes the place of one that the user typed."""
    for name, value in own.items():
        typed = options.given(config, name)
        values = typed if isinstance(typed, list) else [typed]
        if value is not None and options.is_typed(config, name) and values != [value]:
            shown = " and ".join(f"{options.flag(name)}={each}" for each in values)
            yield f"the test's own {name}={value!r} overrides {shown}"
