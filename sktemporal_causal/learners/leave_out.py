"""Held-out predictions of a penalised regression in closed form, with no refit and no seed."""

import copy

import numpy as np

from ..features.design import Design
from ..features.matrices import LazyMatrix, Matrix, Scatter, by_rows
from .adaptive import AdaptiveRegression
from .terms import Variables

# Clusters are left out in at most this many groups, each of which costs a small linear system.
_MOST_FOLDS = 50


class LeaveOut:
    """What a regression would predict for each row, had its slopes been learnt without that row.

    It is exact for least squares under the chosen penalties, and one Newton step for a logistic
    model. The mean of each treatment stays as fitted: those few numbers cannot overfit, and with no
    covariates an estimate is then exactly the plain one.

    Parameters
    ----------
    model : AdaptiveRegression
    design, treatments, y, weight
        The m rows. Those with a weight of 0 were not fitted.
    groups : ndarray of shape (m,) or None
        Rows that share a group are left out together.
    boosted : ndarray of shape (m,) or None
        Held-out predictions of the model's trees.
    """

    def __init__(
        self,
        model: AdaptiveRegression,
        design: Design,
        treatments: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        groups: np.ndarray | None,
        boosted: np.ndarray | None,
    ) -> None:
        self.model, self.given, self._boosted = model, treatments, boosted
        fit, X = model.linear, model.columns(design, treatments, boosted)
        self._fitted, p = model.index(X), design.values.shape[1]
        mean, weight = fit.mean(self._fitted), weight / weight[weight > 0].mean() / fit.noise
        curvature = weight * (mean * (1 - mean) if fit.logistic else 1)
        score, sums = weight * np.nan_to_num(y - mean), Scatter.of(X, curvature)
        is_mean = np.zeros(X.shape[1], dtype=bool)
        is_mean[: len(model.terms)] = [
            len(term) == 1 and term[0].variable >= p and term[0].shape == "linear"
            for term in model.terms
        ]
        self._treated = np.flatnonzero([max(term).variable >= p for term in model.terms])
        # To the penalised columns, less their treatment means, in units of their priors.
        to_slopes, linked = np.eye(len(is_mean))[:, ~is_mean], sums.gram[is_mean]
        to_slopes[is_mean] = -np.linalg.lstsq(linked[:, is_mean], linked[:, ~is_mean])[0]
        to_slopes *= np.sqrt(fit.variance[~is_mean])
        precision = to_slopes.T @ sums.gram @ to_slopes + np.eye(to_slopes.shape[1])
        self._centre, self._folds, self._leaves_out = sums.centre, None, True
        if groups is None:
            covariance = to_slopes @ np.linalg.solve(precision, to_slopes.T)
            centred = self._centred(X)
            reach = by_rows(X, lambda rows: _row_products(Z := centred[rows], covariance, Z))
            self._pull = score / np.maximum(1 - curvature * reach, 1e-3)
            self._moves, shift = covariance[:, self._treated], -reach * self._pull
        else:
            self._folds = np.unique(groups, return_inverse=True)[1] % _MOST_FOLDS
            shift, moves = np.empty(len(X)), []
            for fold in range(self._folds.max() + 1):
                own = np.flatnonzero(self._folds == fold)
                columns = self._centred(X, own)
                theirs = Scatter.of(columns, curvature[own], score[own])
                rest = precision - to_slopes.T @ theirs.about(0) @ to_slopes
                slope = (theirs.cross + theirs.centre * score[own].sum()) @ to_slopes
                moves.append(to_slopes @ np.linalg.solve(rest, slope))
                shift[own] = -(columns @ moves[-1])
            self._moves = np.array(moves)[:, self._treated]
        self._index = self._fitted + shift

    @property
    def factual(self) -> np.ndarray:
        """The held-out mean under the treatments that were given, shape (m,)."""
        return self.model.linear.mean(self._index.copy())

    @property
    def as_feature(self) -> "LeaveOut":
        """A copy that holds out only the trees.

        A left-out prediction is the fitted one less a multiple of the row's own residual. A model
        that reads it beside the covariates could work that residual out, and so see the outcome.
        """
        other = copy.copy(self)
        other._index, other._leaves_out = self._fitted, False
        return other

    def _centred(self, X: Matrix, own: np.ndarray | None = None) -> LazyMatrix:
        """Return the model's columns X less their means, at all rows or at the positions `own`."""
        shape = len(X if own is None else own), X.shape[1]
        return LazyMatrix(shape, lambda rows: X[rows if own is None else own[rows]] - self._centre)

    def predict(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        """Return the held-out mean of the same m rows under other treatments, shape (m,)."""
        if np.array_equal(treatments, self.given) or not len(self._treated):
            return self.factual
        # Only the terms with a treatment in them change.
        model, terms = self.model, [self.model.terms[j] for j in self._treated]
        given, other = (Variables(design, a, model.scaling) for a in (self.given, treatments))
        before, after = given.matrix(terms), other.matrix(terms)
        by_row = self._leaves_out and self._folds is None
        own = self._centred(given.matrix(model.terms, self._boosted)) if by_row else before

        def change(rows: slice) -> np.ndarray:
            gap = after[rows] - before[rows]
            found = gap @ model.linear.coef[self._treated]
            if by_row:
                found -= _row_products(own[rows], self._moves, gap) * self._pull[rows]
            elif self._leaves_out and self._folds is not None:
                found -= np.einsum("ij,ij->i", gap, self._moves[self._folds[rows]])
            return found

        return model.linear.mean(self._index + by_rows(own, change))


def _row_products(left: np.ndarray, middle: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the diagonal (m,) of ``left @ middle @ right.T``, for matrices stored by column."""
    return np.einsum("ji,ji->i", middle.T @ left.T, right.T)
