"""The g-formula, by iterated regression or by simulation from parametric models."""

from .estimator import GFormula

__all__ = ["GFormula"]
