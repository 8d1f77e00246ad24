"""The way to matplotlib, which is optional."""

from typing import TYPE_CHECKING

from pytest_vlprobust.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> Figure:
    """In inches. It is made without pyplot, so it needs no display and no closing."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("plots need matplotlib: pip install 'pytest-vlprobust[plots]'.") from None
    return Figure((width, height), layout="constrained")
