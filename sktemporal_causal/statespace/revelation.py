"""What a decision that follows the hidden state reveals about it."""

import numpy as np

from ..data.cohort import Cohort
from .decisions import Policy, decided
from .record import Rows
from .regression import regress


class Revelation:
    """What the training patients' decisions reveal about the state, if they follow it.

    For a normal belief with mean m and covariance P, seeing the treatment a moves the mean by
    ``P @ gradient of log p(a | m)``. That is Tweedie's formula, for any kind of treatment.
    """

    def __init__(self, policies: list[Policy], cohort: Cohort, rows: Rows) -> None:
        self.rows, self.reveals, self._designs = rows, bool(policies), []
        for policy in policies:
            at = decided(cohort, rows.given[:, policy.frame.column])
            self._designs.append((policy, at, policy.design(rows, at, policy.state)))
        self.weigh(cohort.weights)

    def weigh(self, weights: np.ndarray) -> None:
        """Fit the accounts' coefficients to patients with these weights (n,)."""
        rows, self._parts = self.rows, []
        state, given = rows.beliefs.mean, rows.given
        for policy, at, X in self._designs:
            column, weight = policy.frame.column, weights[rows.panel.patients[at]]
            y, start = given[at, column], policy.state.coef
            fit = regress(X, y, weight, policy.frame.logistic, start=start)
            linear, pull, earlier = (
                np.zeros(len(state)),
                np.zeros(state.shape),
                fit.coef[1:][:column],
            )
            linear[at] = X @ fit.coef - given[at, :column] @ earlier
            pull[at] = policy.pull(fit.coef, state[at]) / fit.dispersion
            self._parts.append((policy, linear, earlier, pull))

    def __call__(self, at: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the means (m, k) of the state and of the earlier ones' sum, after `given`."""
        beliefs = self.rows.beliefs
        gradient = np.zeros((len(at), beliefs.mean.shape[1]))
        for policy, linear, earlier, pull in self._parts:
            column = policy.frame.column
            expected = policy.mean(linear[at] + given[:, :column] @ earlier)
            gradient += pull[at] * (given[:, column] - expected)[:, None]
        return (
            beliefs.mean[at] + np.einsum("mij,mj->mi", beliefs.covariance[at], gradient),
            beliefs.total[at] + np.einsum("mij,mj->mi", beliefs.link[at], gradient),
        )
