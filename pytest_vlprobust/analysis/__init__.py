"""The analyses of the Co-Attack paper's figures, for any model and data.

Each function takes what `evaluate` does, but for `attack`. It returns plain data with a `plot()`, which gives a
matplotlib figure and needs the `plots` extra.
"""

from pytest_vlprobust.analysis.angles import Angles, perturbation_angles
from pytest_vlprobust.analysis.conflicts import Conflicts, count_conflicts
from pytest_vlprobust.analysis.panels import Panel, Panels, grad_cam_panels
from pytest_vlprobust.analysis.sweep import AlphaSweep, sweep_alpha

__all__ = [
    "AlphaSweep",
    "Angles",
    "Conflicts",
    "Panel",
    "Panels",
    "count_conflicts",
    "grad_cam_panels",
    "perturbation_angles",
    "sweep_alpha",
]
