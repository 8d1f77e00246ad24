"""ALBEF and TCL, which differ only in how they were trained."""

from pytest_vlprobust.models.albef.config import AlbefConfig
from pytest_vlprobust.models.albef.loading import load_albef, random_albef
from pytest_vlprobust.models.albef.model import Albef

__all__ = ["Albef", "AlbefConfig", "load_albef", "random_albef"]
