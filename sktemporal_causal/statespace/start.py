"""Starting values from moments: each column's curve, the factors and their dynamics."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from ..data import ragged
from ..features.curves import KNOTS, hinges, optimal_scaling
from ..features.matrices import pairwise
from . import thresholds
from .columns import Proxy, look_up

_FACTOR_ITERATIONS, _TOLERANCE = 60, 1e-3


@dataclass(frozen=True)
class Start:
    """A linear Gaussian model of d proxies' curves, with k factors of variance 1.

    Attributes
    ----------
    shares, scores, curves : ndarray of shape (d, N_BINS)
    shifts : ndarray of shape (d, c)
        What context adds to each curve.
    memory : ndarray of shape (d, 2)
        The weights of a column's own last value, and of its mean so far.
    loadings : ndarray of shape (d, k)
    noise : ndarray of shape (d, 2)
        The error variance of a first reading, and of later ones.
    transition : ndarray of shape (k, k)
    response : ndarray of shape (k, q)
        What the treatment adds to the next state.
    """

    shares: np.ndarray
    scores: np.ndarray
    curves: np.ndarray
    shifts: np.ndarray
    memory: np.ndarray
    loadings: np.ndarray
    noise: np.ndarray
    transition: np.ndarray
    response: np.ndarray


def find_start(
    proxies: list[Proxy],
    rows: dict[str, np.ndarray],
    lengths: np.ndarray,
    most_factors: int,
    curved: bool,
    direct_paths: bool,
) -> Start:
    """Return starting values for the ``"bins"``, ``"context"`` and ``"given"`` of some rows."""
    bins, context = rows["bins"], rows["context"]
    shares = np.array([proxy.shares for proxy in proxies])
    scores = np.array([proxy.scores for proxy in proxies])
    curves = _curves(scores, bins) if curved else scores
    values = look_up(curves, bins)
    shifts = pairwise(values, context)[0] @ np.linalg.inv(
        (context.T @ context + 10 * np.eye(context.shape[1])) / len(context)
    )
    steps, d = ragged.step_of_rows(lengths), len(proxies)
    later, memory = np.flatnonzero(steps > 0), np.zeros((d, 2))
    shifted = values - context @ shifts.T
    # Steps are taken in pairs: what persists is then told from an error that columns share.
    paired = np.sum(~np.isnan(values[later])) > 10 * d
    views = [later, later - 1] if paired else [np.arange(len(steps))]
    moments = _Moments(np.hstack([shifted[view] for view in views]), len(views))
    factors = moments.choose(most_factors)
    if direct_paths and paired and factors.loadings.size:
        memory = _memory(shifted, factors.loadings, factors.errors[:, 0, 0], lengths)
    if memory.any():
        shifts = shifts * (1 - memory.sum(axis=1, keepdims=True))
        remembered = np.einsum("rdj,dj->rd", _own_past(values, lengths), memory)
        shifted = values - context @ shifts.T - remembered
        moments = _Moments(np.hstack([shifted[view] for view in views]), 2)
        factors = moments.improve(factors)
    loadings, noise = factors.loadings, factors.errors[:, 0, 0]
    k, given = loadings.shape[1], rows["given"][later]
    noise = np.column_stack([np.maximum(1 - np.sum(loadings**2, axis=1), noise), noise])
    transition, response = 0.5 * np.eye(k), np.zeros((k, given.shape[1]))
    if paired and k:
        given = given - given.mean(axis=0)
        weighted = loadings.T / noise[:, 1]
        read = np.linalg.solve(weighted @ loadings + 0.05 * np.eye(k), weighted)
        now, before = (read @ pairwise(shifted[view], given)[0] for view in views)
        spread = np.block([[np.eye(k), before], [before.T, given.T @ given / len(given)]])
        weights = np.hstack([factors.latent[:k, k:], now]) @ np.linalg.inv(_definite(spread))
        # Each coordinate then fades at a rate of its own.
        axes = np.linalg.eigh(weights[:, :k] + weights[:, :k].T)[1][:, ::-1]
        transition, response = axes.T @ weights[:, :k] @ axes, axes.T @ weights[:, k:]
        left, sizes, right = np.linalg.svd(transition)
        transition, loadings = left * sizes.clip(max=0.98) @ right, loadings @ axes
    sign = np.where(np.sum(loadings**3, axis=0) < 0, -1.0, 1.0)
    dynamics = sign[:, None] * transition * sign, sign[:, None] * response
    return Start(shares, scores, curves, shifts, memory, loadings * sign, noise, *dynamics)


def _own_past(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return each column's latest earlier value and the mean of all earlier ones, (rows, d, 2)."""
    latest, total, count = (
        ragged.previous(part, lengths, 0.0)
        for part in (
            np.nan_to_num(ragged.carry_forward(values, lengths)),
            ragged.running_sum(np.nan_to_num(values), lengths),
            ragged.running_sum(1.0 - np.isnan(values), lengths),
        )
    )
    return np.stack([latest, total / (count + 1)], axis=2)


def _curves(scores: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return the curve of each column's normal scores, by optimal scaling, shape (d, N_BINS)."""
    basis = hinges(scores.T, stats.norm.ppf(KNOTS)).swapaxes(0, 1)
    coef = optimal_scaling(look_up(basis.astype(np.float32), bins))
    return coef[:, :1] + np.einsum("dbj,dj->db", basis, coef[:, 1:])


def _definite(covariance: np.ndarray) -> np.ndarray:
    """Mend a matrix of pairwise moments, which gaps in the data can leave indefinite."""
    sizes, axes = np.linalg.eigh(covariance)
    mended = axes * np.maximum(sizes, thresholds.LEAST_NOISE / 2) @ axes.T
    return (mended + mended.T) / 2


@dataclass(frozen=True)
class _Factors:
    """Loadings (d, k), the factors' covariance over s steps (s k, s k), and errors (d, s, s)."""

    loadings: np.ndarray
    latent: np.ndarray
    errors: np.ndarray


class _Moments:
    """Factor analysis, by EM, of values (m, s d) at s consecutive steps that share loadings."""

    def __init__(self, values: np.ndarray, s: int) -> None:
        covariance, counts = pairwise(values, values)
        # A pair that is seldom measured together says little.
        covariance *= np.where(np.eye(len(counts)), 1, counts / (counts + 10))
        self.covariance, self.s, self.d = _definite(covariance), s, len(counts) // s
        self.own = np.einsum("ajbj->jab", self.covariance.reshape(s, self.d, s, self.d))
        self.n = max(counts.mean(), 2)

    def choose(self, most: int) -> _Factors:
        """Add factors for as long as BIC improves."""
        s, d = self.s, self.d
        best = _Factors(np.zeros((d, 0)), np.zeros((0, 0)), self._floored(self.own))
        for k in range(1, min(most, 3 * d // 4 if s > 1 else (d - 1) // 2) + 1):
            root = np.sqrt(best.errors[:, 0, 0])
            rest = (self.covariance - self._implied(best)).reshape(s, d, s, d).mean(axis=(0, 2))
            sizes, axes = np.linalg.eigh(rest / np.outer(root, root))
            new = root * axes[:, -1] * np.sqrt(np.clip(sizes[-1], 0.01, None))
            latent = np.kron((np.eye(s) + 1) / 2, np.eye(k)).reshape(s, k, s, k)
            latent[:, :-1, :, :-1] = best.latent.reshape(s, k - 1, s, k - 1)
            loadings = np.column_stack([best.loadings, new])
            trial = self.improve(_Factors(loadings, latent.reshape(s * k, -1), best.errors))
            price = (d + (s - 1) * k) * np.log(self.n) / (2 * self.n)
            if self._loss(trial) > self._loss(best) - max(price, thresholds.LEAST_FACTOR_GAIN):
                break
            best = trial
        return best

    def improve(self, factors: _Factors) -> _Factors:
        """Return the factors after further rounds of EM, each with a variance of 1."""
        s, d, k = self.s, self.d, factors.loadings.shape[1]
        loadings, latent, errors = factors.loadings, factors.latent, factors.errors
        for _ in range(_FACTOR_ITERATIONS):
            precision, before = np.linalg.inv(errors), errors
            weighted = np.einsum("jab,jk->akbj", precision, loadings).reshape(s * k, s * d)
            doubt = np.linalg.inv(np.linalg.inv(latent) + weighted @ np.kron(np.eye(s), loadings))
            cross = doubt @ weighted @ self.covariance
            second = doubt + cross @ weighted.T @ doubt
            # EM amplifies any asymmetry from rounding.
            second = ((second + second.T) / 2).reshape(s, k, s, k)
            cross = cross.reshape(s, k, s, d)
            loadings = np.linalg.solve(
                np.tensordot(precision, second, ((1, 2), (0, 2))),
                np.einsum("jab,akbj->jk", precision, cross)[:, :, None],
            )[:, :, 0]
            shared = np.einsum("jk,akbj->jab", loadings, cross)
            explained = np.einsum("jabl,jl->jab", np.tensordot(loadings, second, (1, 1)), loadings)
            errors = self._floored(self.own - shared - shared.mT + explained)
            root = np.linalg.cholesky(np.einsum("akal->kl", second) / s)
            unit = np.kron(np.eye(s), np.linalg.inv(root))
            loadings, latent = loadings @ root, unit @ second.reshape(s * k, -1) @ unit.T
            if np.abs(errors - before).max() < _TOLERANCE:
                break
        return _Factors(loadings, latent, errors)

    def _floored(self, errors: np.ndarray) -> np.ndarray:
        errors = (errors + errors.mT) / 2
        variances = np.einsum("jaa->ja", errors)
        return errors + np.eye(self.s) * (thresholds.LEAST_NOISE - variances).clip(0)[:, None]

    def _implied(self, factors: _Factors) -> np.ndarray:
        loadings = np.kron(np.eye(self.s), factors.loadings)
        errors = np.einsum("jab,jl->ajbl", factors.errors, np.eye(self.d))
        return loadings @ factors.latent @ loadings.T + errors.reshape(self.covariance.shape)

    def _loss(self, factors: _Factors) -> float:
        """Return minus the log-likelihood of a step."""
        implied = self._implied(factors)
        misfit = np.trace(np.linalg.solve(implied, self.covariance))
        return (np.linalg.slogdet(implied)[1] + misfit) / (2 * self.s)


def _memory(
    values: np.ndarray, loadings: np.ndarray, noise: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """Return the weights (d, 2) of each column's own past, where its errors clearly persist."""
    d = len(loadings)
    standard, axes = values / np.sqrt(noise), np.linalg.qr(loadings / np.sqrt(noise)[:, None]).Q
    # What is left of a column once the factors are projected out, by moments, for the gaps' sake.
    rest = np.eye(d) - axes @ axes.T
    own = _own_past(standard, lengths)
    later = ragged.step_of_rows(lengths) > 0
    series = [standard[later], own[later, :, 0], own[later, :, 1]]
    moments = np.empty((d, 3, 3))
    for i in range(3):
        for j in range(i + 1):
            products = pairwise(series[i], series[j])[0]
            moments[:, i, j] = moments[:, j, i] = np.einsum("ab,bc,ca->a", rest, products, rest)
    weights = np.linalg.solve(moments[:, 1:, 1:] + 0.02 * np.eye(2), moments[:, 1:, :1])[:, :, 0]
    share = np.sum(weights * moments[:, 0, 1:], axis=1) / (moments[:, 0, 0] + 0.02)
    count = np.sum(~np.isnan(series[0]), axis=0)
    clear = share > np.maximum(thresholds.CLEAR_Z**2 / np.maximum(count, 1), 0.02)
    return np.where(clear[:, None], weights.clip(-1, 1), 0.0)
