"""Simulated cohorts with known effects, and loaders of real ones."""

from .autoregressive import make_autoregressive
from .hidden_state import make_hidden_state
from .observed_confounding import make_observed_confounding
from .physionet import load_physionet2012

__all__ = [
    "load_physionet2012",
    "make_autoregressive",
    "make_hidden_state",
    "make_observed_confounding",
]
