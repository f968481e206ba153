"""Uncorrelated, standardised axes of a set of columns."""

import numpy as np

from .matrices import Matrix, Scatter, by_rows


def whiten(columns: Matrix, most: int | None = None) -> np.ndarray:
    """Return uncorrelated, standardised columns that span the same, the main axes first."""
    if not len(columns):
        return columns[:]
    scatter = Scatter.of(columns)
    to_axes = whitening(scatter)[:, :most]
    return by_rows(columns, lambda rows: (to_axes.T @ (columns[rows] - scatter.centre).T).T)


def whitening(scatter: Scatter) -> np.ndarray:
    """Return the map (p, rank) from centred columns to those of `whiten`."""
    covariance = scatter.gram / scatter.total
    spread = np.sqrt(covariance.diagonal())
    varying = np.flatnonzero(spread > 1e-9 * np.abs(scatter.centre))
    scale = 1 / spread[varying]
    spectrum, axes = np.linalg.eigh(covariance[np.ix_(varying, varying)] * scale * scale[:, None])
    kept = np.flatnonzero(spectrum > 1e-6)[::-1]
    to_axes = np.zeros((len(spread), len(kept)))
    to_axes[varying] = scale[:, None] * axes[:, kept] / np.sqrt(spectrum[kept])
    return to_axes
