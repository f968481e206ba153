"""The cross-fitted doubly robust learner."""

from .estimator import ClippedWeightsWarning, SequentialDR

__all__ = ["ClippedWeightsWarning", "SequentialDR"]
