"""Balancing weights, for regimes that few patients follow to the end.

Inverse probability weights multiply at every step, and drop to 0 at a patient's first deviation.
Balancing weights add instead: they change as little as they can, such that the weighted patients
had what the regime gives on average, along each of a few features. An error in a step's estimated
effect then cancels as long as it is linear in those features. These are the Riesz representers of a
structural nested mean model.
"""

from functools import cached_property

import numpy as np

from ..data import ragged
from ..estimand.regimes import Options
from ..features.matrices import LazyMatrix, Scatter, side_by_side
from ..features.whitening import whiten
from .assignment import Assignment, mean_regressors
from .propensity import Propensity

# A direction that about this many patients inform is left to the outcome regressions.
_LEAST_PATIENTS = 2.0
# Balance along features is traded against variance, as if they changed an effect by about a fifth
# of the outcome's noise in all. The trade fades as the cohort grows.
_PATIENTS_PER_SLOPE, _PATIENTS_PER_SUSPECT = 20.0, 30.0
_PATIENTS_PER_FEATURE, _PATIENTS_PER_CONFOUNDER = 40, 20
_MOST_FEATURES, _MOST_COLUMNS = 40, 200


class Balance:
    """The moments of one step's treatments that weights must match, and how they can do so."""

    def __init__(self, assignment: Assignment, step: int) -> None:
        self._assignment, self._step = assignment, step
        self._stage, self._features = assignment.stage(step), assignment.features

    @cached_property
    def _covariates(self) -> np.ndarray:
        most = min(len(self._stage) // _PATIENTS_PER_FEATURE, _MOST_FEATURES)
        return whiten(self._assignment.covariates(self._step)[:, :_MOST_COLUMNS], most)

    @cached_property
    def _summary(self) -> np.ndarray:
        # A confounder's own effect costs little to balance, so more of the history counts for that.
        most = min(len(self._stage) // _PATIENTS_PER_CONFOUNDER, _MOST_FEATURES)
        design = self._assignment.last_use_of_design(self._step)
        return whiten(design.values[:, :_MOST_COLUMNS], most)

    def change(self, weight: np.ndarray, options: Options, suspects: np.ndarray) -> np.ndarray:
        """Return the least change (m,) to weights that makes them give what the options do.

        `suspects` (m, c) most likely modify the effect, beside the propensity and last treatment.
        """
        stage, features, m = self._stage, self._features, len(self._stage)
        scenarios, summary = self._assignment.practice(self._step), self._summary
        expected, previous = (
            mean_regressors(features, scenarios),
            features.regressors(stage.previous),
        )
        first, rest = whiten(np.hstack([expected, previous, suspects])), self._covariates
        slopes = first.T @ rest / m
        rest = whiten(LazyMatrix(rest.shape, lambda r: self._covariates[r] - first[r] @ slopes + 1))
        axes = side_by_side(np.ones((m, 1)), first, rest)
        had, wanted, usual = (
            self._moments(each, axes)
            for each in ([(stage.treatments, np.ones(m))], options, scenarios)
        )
        gap, (squares, fourths) = np.zeros(had.shape[1]), np.zeros((2, had.shape[1]))
        for rows in ragged.row_chunks(had):
            gap += (stage.weights[rows] * weight[rows]) @ (wanted[rows] - (own := had[rows]))
            own *= own
            squares += own.sum(axis=0)
            fourths += np.vecdot(own.T, own.T)
        penalty = _LEAST_PATIENTS / 4 * fourths / (squares + 1e-9)
        widths = [1, first.shape[1], rest.shape[1]]
        patients = np.repeat([0, _PATIENTS_PER_SUSPECT, _PATIENTS_PER_SLOPE * sum(widths)], widths)
        by_axis = np.outer(4 * features.regressors(stage.treatments).var(axis=0), patients)
        penalty[: by_axis.size] += by_axis.ravel()
        # What the history does not explain of the treatments is all that the weights may follow.
        both, c = side_by_side(had, axes, summary, usual), had.shape[1]
        gram = Scatter.of(both, stage.weights).about(0)
        explained = np.linalg.solve(gram[c:, c:] + 1e-6 * np.eye(len(gram) - c), gram[c:, :c])
        to_surprise = np.vstack([np.eye(c), -explained])
        surprise = to_surprise.T @ gram @ to_surprise + np.diag(penalty + 1e-9)
        return both @ (to_surprise @ np.linalg.solve(surprise, gap))

    def _moments(self, options: Options, axes: LazyMatrix) -> LazyMatrix:
        """Return the mean treatments times each axis, and then the curves of doses, (m, c)."""
        mean, curves = mean_regressors(self._features, options), []
        for j, (atoms, knots) in _knots(self._assignment, self._step).items():
            family = self._features.families[j]
            for curve in (
                lambda dose, atoms=atoms: dose == atoms,
                lambda dose, k=knots, f=family: np.maximum(dose - k, 0) / (f.high - f.low),
            ):
                curves.append(np.sum([curve(t[:, [j]]) * p[:, None] for t, p in options], axis=0))
        width = mean.shape[1] * axes.shape[1]
        products = LazyMatrix(
            (len(mean), width),
            lambda rows: (mean[rows].T[:, None] * axes[rows].T).reshape(width, -1).T,
        )
        return side_by_side(products, *curves) if curves else products


def _knots(assignment: Assignment, step: int) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """Return for each dose the values with an effect of their own, and the knots of its curve."""
    found, propensity = {}, assignment.propensity(step)
    for j, (family, values) in enumerate(
        zip(assignment.features.families, assignment.values, strict=True)
    ):
        if family.support is None and values is not None:
            found[j] = values[1:-1], np.empty(0)
        elif family.support is None and isinstance(propensity, Propensity):
            quartiles = np.quantile(assignment.stage(step).treatments[:, j], [0.25, 0.5, 0.75])
            found[j] = propensity.conditionals[j].atoms, np.unique(quartiles)
    return found
