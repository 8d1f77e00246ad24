"""The analyses of the Co-Attack paper's figures, for any model and data.

Each function takes what `evaluate` does, but for `attack`. It returns plain data with a `plot()`, which gives a
matplotlib figure and needs the `plots` extra.
"""

from pytest_vlprobust.analysis.alpha_sweep import AlphaSweep, sweep_alpha
from pytest_vlprobust.analysis.embedding_angles import Angles, perturbation_angles
from pytest_vlprobust.analysis.grad_cam_panels import Panel, Panels, grad_cam_panels
from pytest_vlprobust.analysis.modality_conflicts import Conflicts, count_conflicts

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
