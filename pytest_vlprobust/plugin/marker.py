"""The marker, with its arguments typed."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

import pytest

from pytest_vlprobust import registry


def vlp_robust(
    *,
    attack: object = "auto",
    eps: float | str | Sequence[float | str] | None = None,
    norm: str | None = None,
    patch: float | Sequence[float] | None = None,
    words: int = 1,
    task: str = "retrieval",
    max_asr: float | Mapping[str, float | None] | None = None,
    min_clean: float | None = None,
    min_radius: float | str | None = None,
    max_regression: float | None = None,
    baseline: str | PathLike[str] | None = None,
    confidence: float | None = None,
    samples: int | None = None,
    k: int = 1,
    direction: Literal["both", "TR", "IR"] = "both",
    gallery: Literal["clean", "attacked"] | None = None,
    model: str | None = None,
    data: str | None = None,
    protocol: Literal["paper"] | None = None,
    source: str | None = None,
    surrogate: object = None,
    pipeline: Callable[[Any], Any] | None = None,
    labels: Sequence[str] | None = None,
    say: str | None = None,
    quantize: bool | None = None,
    skip_unsupported: bool = False,
    **options: Any,
) -> pytest.MarkDecorator:
    """Attack the model under test, and fail the test if too much breaks. docs/configuration.md has each argument.

    `eps` is 2/255 unless given. A list of attacks, or of eps, makes one test of each.
    """
    if pytest.mark._config and not registry.pytest_managers:
        raise pytest.UsageError(
            "the vlprobust plugin is not loaded, so this gate would pass with no attack. Add -p vlprobust."
        )
    arguments = {name: value for name, value in locals().items() if name != "options" and value is not None}
    return pytest.mark.vlp_robust.with_args(**arguments, **options)
