"""Errors against a truth that is known."""

from typing import Any

import numpy as np

from ..data import ragged
from ..data.arrays import as_floats, flatten, is_sequence_list


def pehe(true: Any, estimate: Any) -> float:
    """Return the mean squared error of estimated effects. Take its root for the outcome's units.

    Parameters
    ----------
    true, estimate : array-like of shape (n,)

    Examples
    --------
    >>> pehe([1.0, 2.0], [1.0, 4.0])
    2.0
    """
    true, estimate = as_floats(true, "true"), as_floats(estimate, "estimate")
    if true.ndim != 1 or true.shape != estimate.shape or not len(true):
        raise ValueError(
            f"true and estimate need one shape (n,), got {true.shape} and {estimate.shape}."
        )
    for name, values in (("true", true), ("estimate", estimate)):
        for patient in np.flatnonzero(~np.isfinite(values))[:1]:
            raise ValueError(f"{name} is {values[patient]} for the patient at position {patient}.")
    return float(np.mean((true - estimate) ** 2))


def outcome_rmse(y: Any, predicted: Any, *, sample_weight: Any = None) -> float:
    """Return the root mean squared error of factual outcomes, over those that were observed.

    Parameters
    ----------
    y : array-like of shape (n,) or (n, T), or a list of n arrays
    predicted : array-like of shape (n,) or (n, T)
        From ``predict_outcome``. One prediction a patient is held against their last outcome.
    sample_weight : array-like of shape (n,), optional
    """
    predicted = as_floats(predicted, "predicted")
    if len(y) != len(predicted):
        raise ValueError(f"y has {len(y)} patients but predicted has {len(predicted)}.")
    if is_sequence_list(y) or np.ndim(y) > 1:
        rows, lengths = flatten(y, "y")
        if predicted.ndim == 1:
            y = ragged.carry_forward(rows, lengths)[np.cumsum(lengths) - 1]
        else:
            widths = np.full(len(lengths), predicted.shape[1])
            y = ragged.resize(rows, lengths, widths).reshape(predicted.shape)
    y = as_floats(y, "y")
    if y.shape != predicted.shape:
        raise ValueError(f"y has shape {y.shape} but predicted has shape {predicted.shape}.")
    squared = (y - predicted).reshape(len(y), -1) ** 2
    weight = ~np.isnan(squared) * read_sample_weight(sample_weight, len(y))[:, None]
    if not weight.any():
        raise ValueError("No patient has both an observed and a predicted outcome.")
    return float(np.sqrt(np.average(np.nan_to_num(squared), weights=weight)))


def read_sample_weight(sample_weight: Any, n: int) -> np.ndarray:
    """Return a weight a patient, shape (n,)."""
    weight = np.ones(n) if sample_weight is None else as_floats(sample_weight, "sample_weight")
    if weight.shape != (n,) or not (np.isfinite(weight) & (weight >= 0)).all():
        raise ValueError(f"sample_weight must hold {n} finite numbers, none below 0.")
    return weight
