"""The sampling error of doubly robust answers, from their influence functions.

An answer's error has two parts. The level is shared by all patients, and is that of the targeted
mean. The rest averages to zero over the training patients, and says how well the differences
between patients are known.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ..data import ragged
from ..families import Family
from ..features.design import Design
from ..features.matrices import LazyMatrix, Scatter, by_rows, side_by_side
from ..features.whitening import whitening

_PATIENTS_PER_AXIS, _MOST_AXES, _MOST_COLUMNS = 20, 100, 300
_SIGNAL_SHARES = np.linspace(0.005, 0.995, 100)


def cluster_sums(terms: np.ndarray, clusters: np.ndarray | None) -> np.ndarray:
    """Add up the terms (m, ...) of each cluster; `clusters` (m,) holds codes from 0 on."""
    if clusters is None:
        return terms
    return sparse.csr_array((np.ones(len(terms)), (clusters, np.arange(len(terms))))) @ terms


@dataclass(frozen=True)
class Level:
    """The error of one targeted mean.

    Attributes
    ----------
    coordinates : ndarray of shape (r,)
        Those of its influence function on an orthonormal basis that all levels share.
    dof : float
        Satterthwaite's degrees of freedom, which fall when a few clusters dominate.
    slope : float
        How fast the training patients' mean outcome moves with the arm's shift.
    """

    coordinates: np.ndarray
    dof: float
    slope: float


class Basis:
    """Orthonormal vectors with an entry a cluster, which grow by Gram and Schmidt's method.

    Any two levels then have their covariance, with no need of the patients.
    """

    def __init__(self, n_clusters: int) -> None:
        self._vectors = np.empty((0, n_clusters))

    def level(self, influence: np.ndarray, slope: float) -> Level:
        """Return the level whose error is the sum of `influence` (clusters,)."""
        units = int(np.count_nonzero(influence))
        influence = influence * np.sqrt(units / max(units - 2, 1))
        coordinates = self._vectors @ influence
        rest = influence - coordinates @ self._vectors
        if (size := np.linalg.norm(rest)) > 1e-7 * np.linalg.norm(influence):
            self._vectors = np.vstack([self._vectors, rest / size])
            coordinates = np.append(coordinates, size)
        squares = (influence / max(np.abs(influence).max(), 1e-300)) ** 2
        dof = 3 * (squares.sum() ** 2 + 1) / ((squares**2).sum() + 1)
        return Level(coordinates, float(np.clip(dof, 1, max(units - 1, 1))), slope)


def shift_slope(family: Family, outcomes: np.ndarray) -> np.ndarray:
    """Return how fast outcomes (n,) move with their arm's shift."""
    return outcomes * (1 - outcomes) + 1e-12 if family.logistic else np.ones(len(outcomes))


def combined_dof(levels: list[Level]) -> float:
    """Return Welch's degrees of freedom for a sum of levels."""
    variances = np.array([level.coordinates @ level.coordinates for level in levels])
    shares, dofs = variances / max(variances.sum(), 1e-300), np.array([lv.dof for lv in levels])
    return float(1 / (shares**2 @ (1 / dofs))) if shares.any() else float(dofs.min())


@dataclass(frozen=True)
class Differences:
    """The error of what tells patients apart, in one arm or in the difference of two.

    The pseudo-outcomes measure each slope in the history with a known standard error. A slope
    that the fit uses is as uncertain as that. One that it leaves out is as uncertain as the
    left-out slopes seem to be large, which all of them together show.

    Attributes
    ----------
    centre, to_axes : ndarray of shape (p + 1,) and (p + 1, q)
        The map to uncorrelated axes, from the history's modifiers and the answer itself.
    stderr : ndarray of shape (q,)
    """

    centre: np.ndarray
    to_axes: np.ndarray
    stderr: np.ndarray

    @classmethod
    def fit(
        cls,
        design: Design,
        fitted: np.ndarray,
        error: np.ndarray,
        weights: tuple[np.ndarray, np.ndarray],
        clusters: np.ndarray | None,
    ) -> "Differences":
        """Learn from m training patients: their answers, pseudo-outcomes less those, and clusters.

        `weights` holds their shares in the targeted mean, and their precisions.
        """
        columns, m = _columns(design, fitted), len(design)
        plain = Scatter.of(columns, target=weights[0] / weights[0].sum())
        centre, to_axes = plain.centre + plain.cross, whitening(plain.first(columns.shape[1] - 1))
        to_axes = np.pad(to_axes[:, : most_axes(m) - 1], ((0, 1), (0, 0)))
        # The last axis is what is not linear in the answers.
        curve = np.append(np.zeros(len(centre) - 1), 1) - to_axes @ (plain.gram[-1] @ to_axes / m)
        # Anything smaller is rounding, as in an effect that is the same for everyone.
        least = 1e-4 * max(fitted.std(), error.std(), 1e-5 * np.abs(fitted).max())
        if (spread := (columns @ curve).std()) > least:
            to_axes = np.column_stack([to_axes, curve / spread])
        weight = weights[0] * weights[1]
        sums = Scatter.of(columns, weight, weight[:, None] * np.column_stack([error, fitted]))
        to_slopes = to_axes @ np.linalg.pinv(to_axes.T @ sums.gram @ to_axes, hermitian=True)
        left_out, used = (sums.cross.T @ to_slopes) ** 2
        weighted = (weight * error)[:, None]
        terms = LazyMatrix(
            (m, to_axes.shape[1]), lambda r: (columns[r] - sums.centre) @ to_slopes * weighted[r]
        )
        noise = _squared_sums(terms, clusters) + 1e-300
        share = _signal_share((left_out / noise).sum(), len(noise))
        size = used + noise * share / (1 - share)
        return cls(centre, to_axes, np.sqrt(noise * (size / (size + noise)) + share**2 * left_out))

    def loadings(self, design: Design, answers: np.ndarray) -> np.ndarray:
        """Return L of shape (n, q), with ``L @ L.T`` the covariance of this part of the error."""
        columns = _columns(design, answers)
        return by_rows(columns, lambda r: (columns[r] - self.centre) @ self.to_axes * self.stderr)


def most_axes(n_patients: int) -> int:
    """Return a bound on the columns of `Differences.loadings`, for a cohort of this size."""
    return min(n_patients // _PATIENTS_PER_AXIS + 1, _MOST_AXES) + 1


def _columns(design: Design, answers: np.ndarray) -> LazyMatrix:
    modifiers = np.flatnonzero(design.modifiers)[:_MOST_COLUMNS]
    shape = len(design), len(modifiers)
    return side_by_side(LazyMatrix(shape, lambda r: design.values[r, modifiers]), answers[:, None])


def _squared_sums(terms: LazyMatrix, clusters: np.ndarray | None) -> np.ndarray:
    """Return the sum over clusters of the squared sums of their terms (m, q), shape (q,)."""
    if clusters is None:
        return np.sum([(terms[rows] ** 2).sum(axis=0) for rows in ragged.row_chunks(terms)], axis=0)
    sums = np.zeros((clusters.max() + 1, terms.shape[1]))
    for rows in ragged.row_chunks(terms):
        found = cluster_sums(terms[rows], clusters[rows])
        sums[: len(found)] += found
    return (sums**2).sum(axis=0)


def _signal_share(chi_squared: float, dof: int) -> float:
    """Return the posterior mean, under a flat prior, of the share that is not noise."""
    noise = 1 - _SIGNAL_SHARES
    log_likelihood = (dof * np.log(noise) - chi_squared * noise) / 2
    return float(np.average(_SIGNAL_SHARES, weights=np.exp(log_likelihood - log_likelihood.max())))
