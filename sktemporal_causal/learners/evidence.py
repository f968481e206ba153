"""Choose which coefficients of a regression exist, and how large they may be, by evidence.

Each coefficient has a zero-mean normal prior whose variance is the sum of two parts: one of its
own, and one shared with its block. Both start at zero and are raised only where the marginal
likelihood gains more than a price. So a few strong effects are found one by one, many weak ones
are shrunk together as by ridge regression, and everything else is exactly zero. The single
moves follow Tipping and Faul (2003), "Fast marginal likelihood maximisation".
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

BLOCK_PRICE = 3.0
_MAX_SWEEPS = 4
_NEGLIGIBLE_GAIN = 0.05
_LEAST_INFORMATION = 1e-10
_TINY = 1e-12
# What a move may multiply a block's variance by.
_BLOCK_FACTORS = np.append(np.geomspace(1e-2, 1e4, 37), 0.0)


@dataclass
class Posterior:
    """The normal posterior of the coefficients that exist, and the log evidence less prices."""

    active: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    evidence: float


class Prior:
    """The prior variances of p coefficients.

    Parameters
    ----------
    blocks : ndarray of shape (p,)
        The block of each coefficient.
    fixed : ndarray of shape (p,)
        Variance that a coefficient has in any case, which keeps it in the model.
    largest : float
        The most that the evidence may add. Without a bound, two nearly equal columns could take
        huge and opposite coefficients, and the posterior would lose its precision.
    """

    def __init__(self, blocks: np.ndarray, fixed: np.ndarray, largest: float = np.inf) -> None:
        self.fixed, self.largest = fixed, largest
        _, member, sizes = np.unique(blocks, return_inverse=True, return_counts=True)
        # Picking one of many costs the log of their number, so that false finds stay rare.
        self.price = np.log(sizes[member]) + 0.5 * np.log(len(sizes) or 1) + 1.0
        groups = [np.flatnonzero((member == b) & (fixed == 0)) for b in range(len(sizes))]
        self.groups = [group for group in groups if len(group) > 1]
        self.own = np.zeros(len(blocks))
        self.shared = np.zeros(len(self.groups))

    @property
    def variance(self) -> np.ndarray:
        """The total prior variance of each coefficient, shape (p,)."""
        variance = self.fixed + self.own
        for group, shared in zip(self.groups, self.shared, strict=True):
            variance[group] += shared
        return variance

    @property
    def paid(self) -> float:
        """The price of the choices made so far, in units of log evidence."""
        return self.price[self.own > 0].sum() + BLOCK_PRICE * np.count_nonzero(self.shared)

    def posterior(self, gram: np.ndarray, moment: np.ndarray) -> Posterior:
        """Return the posterior under the log-likelihood ``moment @ b - b @ gram @ b / 2``."""
        variance = self.variance
        active = np.flatnonzero(variance > 0)
        root = np.sqrt(variance[active])
        scaled = gram[np.ix_(active, active)] * root * root[:, None] + np.eye(len(active))
        factor = linalg.cho_factor(scaled, check_finite=False)
        covariance = linalg.cho_solve(factor, np.diag(root), check_finite=False) * root[:, None]
        mean = covariance @ moment[active]
        evidence = moment[active] @ mean / 2 - np.log(np.diag(factor[0])).sum() - self.paid
        return Posterior(active, mean, covariance, float(evidence))

    def improve(self, gram: np.ndarray, moment: np.ndarray, sweeps: int = _MAX_SWEEPS) -> None:
        """Climb the evidence of that log-likelihood from the present variances."""
        now = self.posterior(gram, moment)
        linked = gram[:, now.active]
        # Curvature and slope of the evidence in each coefficient, the others integrated out.
        curvature = np.asfortranarray(gram - linked @ now.covariance @ linked.T)
        slope = moment - linked @ now.mean
        # Relative, so that the outcome's unit changes nothing.
        least = _LEAST_INFORMATION * max(gram.diagonal().mean(), 1e-200)
        for _ in range(sweeps):
            gain = self._move_blocks(curvature, slope, least) if self.own.any() else 0.0
            gain += self._move_singles(curvature, slope, least)
            if gain + self._move_blocks(curvature, slope, least) < 1.0:
                break

    def _move_singles(self, curvature: np.ndarray, slope: np.ndarray, least: float) -> float:
        total = 0.0
        for _ in range(40):
            diagonal = np.maximum(curvature.diagonal(), least)
            without = 1 / np.maximum(1 - self.own * diagonal, _TINY)
            precision, score = diagonal * without, slope * without
            wanted = ((score**2 / precision - 1) / precision).clip(0, self.largest)
            variances = np.stack([wanted, self.own])
            held = variances * precision
            best, present = (score**2 * variances / (1 + held) - np.log1p(held)) / 2
            best -= self.price
            gain = np.maximum(best, 0) - (present - self.price * (self.own > 0))
            gain[(self.fixed > 0) | (diagonal <= least)] = 0
            j = int(gain.argmax())
            if gain[j] < _NEGLIGIBLE_GAIN:
                break
            change = wanted[j] * (best[j] > 0) - self.own[j]
            weight = change / max(1 + change * diagonal[j], _TINY)
            column = curvature[:, j].copy()
            slope -= weight * slope[j] * column
            linalg.blas.dger(-weight, column, column, a=curvature, overwrite_a=True)
            self.own[j] += change
            total += gain[j]
        return total

    def _move_blocks(self, curvature: np.ndarray, slope: np.ndarray, least: float) -> float:
        total = 0.0
        for g, group in enumerate(self.groups):
            block, now = curvature[np.ix_(group, group)], self.shared[g]
            trace = np.trace(block)
            if trace <= least or (now == 0 and slope[group] @ slope[group] <= trace):
                continue
            spectrum, axes = linalg.eigh(block, check_finite=False, driver="evd")
            score = slope[group] @ axes
            centre = now if now > 0 else len(group) / trace
            options = (centre * _BLOCK_FACTORS).clip(max=self.largest)
            change = options[:, None] - now
            spread = np.maximum(1 + change * spectrum, _TINY)
            gain = (score**2 * change / spread - np.log(spread)).sum(axis=1) / 2
            gain -= BLOCK_PRICE * ((options > 0) - float(now > 0))
            best = int(gain.argmax())
            if gain[best] < _NEGLIGIBLE_GAIN:
                continue
            linked, weight = curvature[:, group] @ axes, change[best] / spread[best]
            slope -= linked @ (weight * score)
            curvature -= (linked * weight) @ linked.T
            self.shared[g] = options[best]
            total += gain[best]
        return total
