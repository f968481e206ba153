"""Standardisation of patient histories."""

from typing import Any

import numpy as np

from ..data import Panel, ragged
from .base import SequenceTransformer, like, numeric_columns


class SequenceScaler(SequenceTransformer):
    """Scale each numeric column to mean 0 and variance 1 over all training patients and steps.

    Missing values stay missing. Text columns, times, treatments and outcomes are left alone.

    Parameters
    ----------
    with_mean, with_std : bool
        Whether to subtract the mean, and whether to divide by the standard deviation.

    Attributes
    ----------
    mean_, scale_ : ndarray of shape (d + s,)
        What is subtracted from, and then divides, the time-varying and the static columns.

    Examples
    --------
    >>> SequenceScaler().fit_transform(np.array([[[1.0], [3.0], [np.nan]]])).ravel()
    array([-1.,  1., nan])
    """

    def __init__(self, *, with_mean: bool = True, with_std: bool = True) -> None:
        self.with_mean = with_mean
        self.with_std = with_std

    def _fit(self, panel: Panel, target: Any) -> None:
        mean, spread = np.hstack([_moments(panel.values), _moments(panel.static)])
        numeric = numeric_columns(panel, panel.feature_names + panel.static_names)
        # A constant column's spread is only rounding error.
        varies = spread > 1e-12 * np.abs(mean)
        self.mean_ = np.where(numeric & self.with_mean, mean, 0.0)
        self.scale_ = np.where(numeric & varies & self.with_std, spread, 1.0)

    def _transform(self, panel: Panel) -> Panel:
        return self._apply(panel, self.mean_, self.scale_)

    def inverse_transform(self, X: Any) -> Any:
        """Return scaled histories in their original units, in the same kind of container."""
        panel, stored = self._read(X)
        return like(X, self.unscale(panel), stored)

    def unscale(self, panel: Panel) -> Panel:
        """Restore the units of those columns of `panel` that were scaled, whatever else it has."""
        return self._apply(panel, -self.mean_ / self.scale_, 1 / self.scale_)

    def _apply(self, panel: Panel, shift: np.ndarray, scale: np.ndarray) -> Panel:
        fitted = self.layout_.feature_names + self.layout_.static_names
        position = {name: j for j, name in enumerate(fitted)}
        shift, scale = np.append(shift, 0.0), np.append(scale, 1.0)
        fields = {}
        for field, names in (("values", panel.feature_names), ("static", panel.static_names)):
            rows, columns = getattr(panel, field), [position.get(name, -1) for name in names]
            fields[field] = np.empty_like(rows, subok=False)
            for part in ragged.row_chunks(rows):
                fields[field][part] = (rows[part] - shift[columns]) / scale[columns]
        return panel.replace(**fields)


def _moments(rows: np.ndarray) -> np.ndarray:
    """Return each column's mean and standard deviation (0 if it is empty), shape (2, d)."""
    parts = [rows[part] for part in ragged.row_chunks(rows)]
    count = np.maximum(np.sum([(~np.isnan(part)).sum(axis=0) for part in parts], axis=0), 1)
    mean = sum(np.nansum(part, axis=0, dtype=float) for part in parts) / count
    variance = sum(np.nansum((part - mean) ** 2, axis=0) for part in parts) / count
    return np.stack([mean, np.sqrt(variance)])
