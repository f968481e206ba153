"""Borrow from later steps what modifies a treatment's effect."""

from dataclasses import dataclass

import numpy as np

from .evidence import Prior

# How much of a step's effect modification is also there one step earlier; 0 pools nothing.
_CARRY_OVERS = np.array([0.0, 0.5, 0.7, 0.8, 0.9, 1.0])
_PRIOR_SIZES = np.geomspace(0.01, 1e3, 16)[:, None]
_N_AXES = 3


@dataclass(frozen=True)
class ModifierPool:
    """What the last steps say about the q slopes of one treatment's effect.

    One step seldom has the patients to show who responds. But a variable that modifies the effect
    of one dose tends to modify that of the dose before, a little less as the outcome is further
    away. So the slopes are taken to fade by a constant factor a step, which the data choose.

    Attributes
    ----------
    grams, moments : tuple of ndarray of shape (q, q) and (q,)
        Each step's log-likelihood of the slopes, ``moment @ b - b @ gram @ b / 2``, from the last
        step backwards.
    """

    grams: tuple[np.ndarray, ...] = ()
    moments: tuple[np.ndarray, ...] = ()

    def add(self, gram: np.ndarray, moment: np.ndarray) -> "ModifierPool":
        """Return the pool with one earlier step."""
        return ModifierPool((*self.grams, gram), (*self.moments, moment))

    def expected_slopes(self, blocks: np.ndarray) -> np.ndarray:
        """Return the slopes to expect one step before the earliest in the pool, shape (q,)."""
        n_steps = len(self.grams)
        if n_steps < 2:
            return np.zeros(len(blocks))
        fading = _CARRY_OVERS[:, None] ** np.arange(n_steps)
        grams, moments = np.tensordot(fading**2, self.grams, 1), fading @ np.array(self.moments)
        best = int(np.argmax([_rough_evidence(*pair) for pair in zip(grams, moments, strict=True)]))
        if _CARRY_OVERS[best] == 0:
            return np.zeros(len(blocks))
        # Noisy readings of one cause each say too little, so their main axes are offered too.
        chart, axes = blocks == blocks[0], np.zeros((len(blocks), _N_AXES))
        found_axes = np.linalg.eigh(grams[best][np.ix_(chart, chart)])[1][:, -_N_AXES:]
        axes[chart, : found_axes.shape[1]] = found_axes
        offered = np.hstack([np.eye(len(blocks)), axes])
        gram, moment = offered.T @ grams[best] @ offered, moments[best] @ offered
        prior = Prior(np.append(blocks, [-1] * _N_AXES), np.zeros(len(moment)))
        prior.improve(gram, moment)
        found = prior.posterior(gram, moment)
        return offered[:, found.active] @ found.mean * _CARRY_OVERS[best] ** n_steps


def _rough_evidence(gram: np.ndarray, moment: np.ndarray) -> float:
    """Return the log evidence for the best single slope, or for all under one ridge prior."""
    spectrum, axes = np.linalg.eigh(gram)
    variance = _PRIOR_SIZES / max(spectrum.mean(), 1e-300)
    spread = 1 + variance * spectrum.clip(0)
    dense = ((moment @ axes) ** 2 * variance / spread - np.log(spread)).sum(axis=1).max()
    single = (moment**2 / np.maximum(gram.diagonal(), 1e-300)).max()
    return max(dense, single - np.log1p(single) - 2 * np.log(len(moment))) / 2
