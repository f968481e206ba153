"""Simulated cohorts with known effects, and loaders of real ones."""

from .autoregressive import make_autoregressive
from .hidden_state import make_hidden_state
from .mimic import load_mimic
from .nacc import load_nacc
from .observed_confounding import make_observed_confounding
from .physionet import load_physionet2012
from .tumor_growth import make_tumor_growth

__all__ = [
    "load_mimic",
    "load_nacc",
    "load_physionet2012",
    "make_autoregressive",
    "make_hidden_state",
    "make_observed_confounding",
    "make_tumor_growth",
]
