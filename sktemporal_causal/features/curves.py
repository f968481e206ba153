"""Optimal scaling: the curve of each column that goes best with curves of the others.

A sign that strays either way with illness, or a skewed reading, confounds through a curve. An
outcome is too noisy to show many weak curves, but every step of every patient shows how the
columns go together.
"""

from dataclasses import dataclass

import numpy as np

from ..data import ragged
from .matrices import pairwise

# The quantiles at which a curve may bend.
KNOTS = (0.2, 0.5, 0.8)
# A curve that has this correlation with its column adds nothing to it.
STRAIGHT = 0.95
# A value this many times the 5 to 95% range beyond that range is a recording error. A log-normal
# column whose logarithm has a standard deviation of 1 loses 2 real values in 10,000.
_FENCE = 6.0
# Standard errors by which a curve must beat the line.
_CLEAR_Z = 3.5
# Of a standardised column's hinges, parts with less variance than this are rounding.
_LEAST_VARIANCE = 4e-4
# The search costs the square of the columns.
_MOST_COLUMNS = 200


@dataclass(frozen=True)
class Curves:
    """Piecewise linear functions of c columns, each with a mean of 0 and a variance near 1.

    Attributes
    ----------
    columns : ndarray of shape (c,)
    limits : ndarray of shape (c, 2)
        Their `fences`, beyond which a value counts as not measured.
    knots : ndarray of shape (c, 3)
    coef : ndarray of shape (c, 5)
        The weights of a constant, of the column, and of its distance from each knot.
    """

    columns: np.ndarray
    limits: np.ndarray
    knots: np.ndarray
    coef: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> "Curves":
        """Find the columns (rows, d), with NaN in gaps, that bend or that stray values swamp."""
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        columns = np.flatnonzero(((values > low) & (values < high)).any(axis=0))[:_MOST_COLUMNS]
        if not len(columns):
            return NO_CURVES
        values = values[:, columns].astype(float)
        limits = np.array([fences(column[~np.isnan(column)]) for column in values.T])
        usable = _within(values, limits)
        centre, scale = np.nanmean(usable, axis=0), np.nanstd(usable, axis=0)
        standard = ((usable - centre) / scale).clip(-5, 5).astype(np.float32)
        knots = np.nanquantile(standard, KNOTS, axis=0).T.astype(np.float32)
        coef = optimal_scaling(hinges(standard, knots))
        # Back to the columns' own units.
        knots, coef[:, 1:] = centre[:, None] + scale[:, None] * knots, coef[:, 1:] / scale[:, None]
        coef[:, 0] -= coef[:, 1] * centre
        curves = np.nan_to_num(cls(np.arange(len(columns)), limits, knots, coef)(values))
        lines = np.nan_to_num(values - np.nanmean(values, axis=0))
        sizes = np.linalg.norm(curves, axis=0) * np.linalg.norm(lines, axis=0)
        bent = np.abs(np.vecdot(curves.T, lines.T)) < STRAIGHT * sizes
        return cls(columns[bent], limits[bent], knots[bent], coef[bent])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Map values (rows, d) to curves (rows, c), with NaN where they were not measured."""
        curves = np.empty((len(values), len(self.columns)))
        for part in ragged.row_chunks(curves):
            basis = hinges(_within(values[part, self.columns], self.limits), self.knots)
            curves[part] = self.coef[:, 0] + np.einsum("rcj,cj->rc", basis, self.coef[:, 1:])
        return curves


NO_CURVES = Curves(np.empty(0, dtype=int), np.empty((0, 2)), np.empty((0, 3)), np.empty((0, 5)))


def fences(seen: np.ndarray) -> tuple[float, float]:
    """Return the limits beyond which one of a column's values (m,) is a recording error."""
    low, high = np.quantile(seen, [0.05, 0.95], method="nearest")
    reach = _FENCE * (high - low) or np.inf
    return low - reach, high + reach


def _within(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return np.where((values >= limits[:, 0]) & (values <= limits[:, 1]), values, np.nan)


def hinges(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return values (m, d), and then their distances from knots (d, k), shape (m, d, 1 + k)."""
    return np.concatenate([values[:, :, None], np.abs(values[:, :, None] - knots)], axis=2)


def optimal_scaling(basis: np.ndarray) -> np.ndarray:
    """Combine each column's `hinges` (m, d, w), as in multiple correspondence analysis.

    A line is kept unless a curve clearly beats it.

    Returns
    -------
    coef : ndarray of shape (d, 1 + w)
        The weights of a constant and of the hinges, which give standardised curves.
    """
    (m, d, width), each = basis.shape, np.arange(basis.shape[1])
    mean = pairwise(basis.reshape(m, -1), np.ones((m, 1), basis.dtype))[0].reshape(d, width)
    centred = (basis - mean.astype(basis.dtype)).reshape(m, -1)
    products, counts = pairwise(centred, centred)
    own = products.reshape(d, width, d, width)[each, :, each]
    to_axes = np.linalg.inv(np.linalg.cholesky(own + _LEAST_VARIANCE * np.eye(width)))
    links = (products * np.sqrt(counts)).reshape(d, width, d, width)
    z = np.einsum("aij,ajbk,blk->aibl", to_axes, links, to_axes, optimize=True)
    z[each, :, each] = 0
    agreement = np.einsum("aibl,ajbl->aij", z, z)
    sizes, directions = np.linalg.eigh(agreement)
    best = directions[:, :, -1] * np.where(directions[:, :1, -1] < 0, -1, 1)
    clear = sizes[:, -1] - agreement[:, 0, 0] > 2 * _CLEAR_Z * np.sqrt(2 * d * width)
    best = np.where(clear[:, None], best, np.eye(width)[0])
    coef = np.einsum("di,dij->dj", best, to_axes)
    return np.column_stack([-np.vecdot(coef, mean), coef])
