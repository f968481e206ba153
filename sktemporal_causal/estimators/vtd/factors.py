"""Closed-form starting values: how many hidden coordinates there are, and how they move."""

import numpy as np
import torch
from scipy import linalg

from .filtering import LEAST_CHART_NOISE, Weights

_LEAST_UNIQUENESS = 0.01
# A column that starts without any error of its own pins the state, and stalls the climb.
_LARGEST_START = 0.96


def pairwise_moments(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariances (p, q) of columns with NaN, and how many rows each rests on."""
    parts = []
    for values in (left, right):
        seen = ~np.isnan(values)
        values = np.where(seen, values, 0)
        parts.append((seen, (values - values.sum(axis=0) / seen.sum(axis=0).clip(min=1)) * seen))
    counts = (parts[0][0].T.astype(np.float32) @ parts[1][0].astype(np.float32)).astype(float)
    return parts[0][1].T @ parts[1][1] / counts.clip(min=1), counts


def factor_analysis(
    residuals: np.ndarray, most: int, proxies: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return loadings (d, k) and error variances (d,), with the best k from 0 to `most`.

    `residuals` (rows, d) are the charts less what the chart before predicts. A hidden state
    leaves them correlated, as it can neither be read exactly nor stands still. Only the columns
    flagged as `proxies` get loadings.
    """
    covariance, counts = pairwise_moments(residuals, residuals)
    d, scale = len(covariance), np.sqrt(covariance.diagonal() + LEAST_CHART_NOISE)
    np.fill_diagonal(counts, 0)
    counts *= proxies * proxies[:, None]
    size = max(counts.max(initial=0), 2.0)
    # Scaling by the rows behind each correlation gives all of them the same noise.
    correlation = covariance / scale / scale[:, None] * np.sqrt(counts / size) + np.eye(d)
    best, uniqueness, best_cost = np.zeros((d, 0)), np.ones(d), size * d / 2
    for k in range(1, min(most, proxies.sum() - 1) + 1):
        loadings, trial, misfit = _fit_factors(correlation, k, uniqueness)
        # Half the price of BIC, as a missed coordinate does far more harm than a spare one.
        cost = size * misfit / 2 + np.log(size) / 4 * (proxies.sum() * k - k * (k - 1) / 2)
        if cost >= best_cost:
            break
        best, uniqueness, best_cost = loadings, trial, cost
    boost = (size / counts.max(axis=1, initial=1)) ** 0.5 * proxies
    best = best * np.minimum(boost, _LARGEST_START / (np.linalg.norm(best, axis=1) + 1e-9))[:, None]
    return best * scale[:, None], (1 - (best**2).sum(axis=1)) * scale**2


def _fit_factors(
    correlation: np.ndarray, k: int, uniqueness: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the likeliest k factors, uniquenesses, and ``log|S| + tr(inv(S) correlation)``."""
    d, before = len(correlation), np.inf
    for _ in range(60):
        root = np.sqrt(uniqueness)
        whitened = correlation / root / root[:, None]
        spectrum, axes = linalg.eigh(whitened, subset_by_index=[d - k, d - 1])
        spectrum = np.maximum(spectrum, 1 + 1e-6)
        misfit = (
            np.log(uniqueness).sum() + np.trace(whitened) + (np.log(spectrum) + 1 - spectrum).sum()
        )
        axes = axes * np.sign((axes**3).sum(axis=0) + 1e-12)
        loadings = (root[:, None] * axes * np.sqrt(spectrum - 1))[:, ::-1]
        uniqueness = np.maximum(1 - (loadings**2).sum(axis=1), _LEAST_UNIQUENESS)
        if before - misfit < 2e-5:
            break
        before = misfit
    return loadings, uniqueness, float(misfit)


def own_memory(
    chart: np.ndarray, before: np.ndarray, loadings: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    """Return how much of its last value each column keeps apart from the state, shape (d,).

    It is read from the directions of the chart in which the state does not show.
    """
    reader = _reader(loadings, noise)
    unexplained = (np.eye(len(noise)) - loadings @ reader) / noise[:, None]
    past, cross = pairwise_moments(before, before)[0], pairwise_moments(chart, before)[0]
    gram = unexplained * past
    ridge = np.diag(0.01 * past.diagonal() / noise + 1e-6)
    return np.linalg.solve(gram + ridge, (unexplained * cross.T).sum(axis=1)).clip(-0.9, 1)


def state_weights(
    now: np.ndarray, before: np.ndarray, loadings: np.ndarray, noise: np.ndarray
) -> Weights:
    """Return loadings, change and shock for a state of unit variance, by the method of moments.

    `now` and `before` (rows, d) are consecutive charts, less their direct paths.
    """
    k, reader = loadings.shape[1], _reader(loadings, noise)
    variance = reader @ (pairwise_moments(now, now)[0] - np.diag(noise)) @ reader.T
    spectrum, axes = linalg.eigh(variance)
    root = (axes * np.sqrt(spectrum.clip(min=0.5))) @ axes.T
    reader = linalg.solve(root, reader)
    left, kept, right = linalg.svd(reader @ pairwise_moments(now, before)[0] @ reader.T)
    kept = kept.clip(max=0.97)
    weights = {
        "loadings": loadings @ root,
        "change": (left * kept) @ right - np.eye(k),
        "shock": linalg.cholesky((left * (1 - kept**2)) @ left.T, lower=True),
    }
    return {name: torch.tensor(value[None], dtype=torch.float32) for name, value in weights.items()}


def _reader(loadings: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return the unbiased linear reading (k, d) of the state from one chart."""
    weighted = loadings.T / noise
    return np.linalg.solve(weighted @ loadings + 1e-6 * np.eye(len(weighted)), weighted)
