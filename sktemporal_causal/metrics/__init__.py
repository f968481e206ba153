"""Errors of estimated effects and outcomes, as functions and as scikit-learn scorers."""

from .errors import outcome_rmse, pehe
from .influence import if_pehe, if_pehe_losses
from .scorers import if_pehe_scorer, log_likelihood_scorer, make_if_pehe_scorer, outcome_rmse_scorer

__all__ = [
    "if_pehe",
    "if_pehe_losses",
    "if_pehe_scorer",
    "log_likelihood_scorer",
    "make_if_pehe_scorer",
    "outcome_rmse",
    "outcome_rmse_scorer",
    "pehe",
]
