"""A few combinations of the history that forecast the next chart: the patient's state.

One chart is a noisy reading of how a patient is. Every step of every patient shows how to blend it
with earlier charts and treatments, whereas an outcome shows that only once a patient.
"""

import copy

import numpy as np

from ..data.cohort import Cohort
from .history import HistoryFeatures
from .matrices import Matrix, Scatter, side_by_side
from .whitening import whitening

_MOST_AXES = 4
_MOST_ROWS, _MOST_VALUES = 30_000, 8_000_000
_ROWS_PER_COLUMN = 5
# What is forecast better than this has no noise to remove.
_HIGHEST_CORRELATION = 0.99


def with_state(features: HistoryFeatures, cohort: Cohort) -> HistoryFeatures:
    """Return features whose summaries end with the state. The cohort must be shuffled."""
    if features.state is not None or features.depth == 0:
        return features
    lengths = cohort.panel.lengths
    sample = cohort.panel.take(np.flatnonzero(np.cumsum(lengths) - lengths < _MOST_ROWS))
    table = features.summarize(sample)
    width = len(table.layout.blocks)
    rows = np.flatnonzero(table.steps > 0)[: _MOST_VALUES // width] - 1
    if len(rows) < _ROWS_PER_COLUMN * width or not table.filled.any():
        return features
    past = side_by_side(table.at(rows).values, table.treatments[rows])
    features = copy.copy(features)
    # The step's own treatment is adjusted for, but is no part of the state before it.
    future = np.hstack([table.filled[rows + 1], table.curves[rows + 1]])
    features.state = _canonical_axes(past, future)[:width]
    return features


def _canonical_axes(past: Matrix, future: np.ndarray) -> np.ndarray:
    """Return the combinations (p, r) of `past` (m, p) that clearly correlate with `future`."""
    scatter = Scatter.of(past, target=future)
    to_past, to_future = whitening(scatter), whitening(Scatter.of(future))
    covariance = to_past.T @ scatter.cross / len(past)
    axes, correlation, _ = np.linalg.svd(covariance @ to_future, full_matrices=False)
    chance = np.sqrt(np.array([to_past.shape[1], to_future.shape[1]]) / len(past)).sum()
    axes = axes[:, (correlation > 1.5 * chance) & (correlation < _HIGHEST_CORRELATION)]
    axes = axes[:, :_MOST_AXES]
    # Signs are otherwise left to rounding, and splines are not symmetric.
    return to_past @ axes * np.sign((axes.T @ covariance) @ np.sqrt(1.5 + np.arange(len(future.T))))
