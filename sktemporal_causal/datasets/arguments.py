"""Checks of the simulators' arguments."""

from numbers import Integral, Real
from typing import Any

from sklearn.utils import check_scalar


def check_counts(**counts: Any) -> None:
    """Raise unless each value is an integer from 1 on."""
    for name, value in counts.items():
        check_scalar(value, name, Integral, min_val=1)


def check_shares(**shares: Any) -> None:
    """Raise unless each value lies between 0 and 1."""
    for name, value in shares.items():
        check_scalar(value, name, Real, min_val=0, max_val=1)


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, got {value!r}.")
