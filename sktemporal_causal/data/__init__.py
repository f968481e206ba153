"""Containers for longitudinal data, and the one place where input is validated."""

from .panel import Panel
from .plans import History
from .target import make_target

__all__ = ["History", "Panel", "make_target"]
