"""Containers for longitudinal data, and the one place where input is validated."""

from .long import from_long
from .long_export import to_long
from .panel import Panel
from .plans import History
from .target import make_target

__all__ = ["History", "Panel", "from_long", "make_target", "to_long"]
