"""The Variational Temporal Deconfounder."""

from .estimator import VTD

__all__ = ["VTD"]
