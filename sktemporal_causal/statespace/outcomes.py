"""The outcome under a regime, by sequential regression on the filtered state.

Each step's regression takes the state as the decision revealed it. Predicting at the state that the
history alone implies then gives the outcome if the treatment is *set*. Predicting at the state that
the regime's treatment would have revealed gives what adjusting for the covariates finds. The two
share every term, so misfit cancels in their difference, which is the hidden bias.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from ..data import ragged
from ..data.cohort import Cohort
from ..estimand.regimes import Options
from ..families import Family
from . import thresholds
from .record import Rows, products, squares
from .regression import LEAST_PENALTY, Selector, regress
from .revelation import Revelation

_MOST_TERMS = 20
# The means (m, k) of the state, and of the sum of the earlier states.
State = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Plan:
    """A regime along the training patients.

    Attributes
    ----------
    options : dict of Options
        By step, what it gives those who reach it, whose own treatment is the natural one.
    opening : Options
        What it gives at its start where the natural treatment is unknown, as for a new patient.
    reads_natural : bool
        Whether it depends on the natural treatment, and so on what the clinician saw.
    family : Family
        The outcome's, with the range that it may reach.
    """

    options: dict[int, Options]
    opening: Options
    reads_natural: bool
    family: Family

    def head(self, cohort: Cohort) -> "Plan":
        """Return the plan of a cohort that holds the first of its patients."""

        def cut(options: Options, step: int) -> Options:
            count = len(cohort.at(step)[0])
            return [(treatments[:count], share[:count]) for treatments, share in options]

        options = {step: cut(each, step) for step, each in self.options.items()}
        return replace(self, options=options, opening=cut(self.opening, min(options)))


@dataclass(frozen=True)
class Regressors:
    """The columns of one step's regression.

    The state and the treatment are always in, without shrinkage, and so are their means so far.

    Attributes
    ----------
    n_static : int
        How many static columns are always in: all or none.
    chosen : tuple of (int, ndarray)
        The further blocks, and the columns of each, that are in.
    penalty : float
        The ridge on the first block, in which the state and static columns modify the effect. It
        is chosen by marginal likelihood, so that effects differ between patients only if they do.
    priors : tuple of float
        The ridges on the earlier states' mean and the earlier treatments' share, if any.
    """

    n_static: int
    chosen: tuple[tuple[int, np.ndarray], ...] = ()
    penalty: float = 1.0
    priors: tuple[float, ...] = ()

    def parts(
        self, rows: Rows, at: np.ndarray, given: np.ndarray, state: State
    ) -> tuple[np.ndarray, list[Callable[[], np.ndarray]]]:
        """Return the columns that are always in, and the blocks of further ones."""
        (mean, total), steps, past = state, rows.panel.steps[at, None], rows.past[at]
        context, earlier = rows.context[rows.panel.patients[at]], np.maximum(steps, 1)
        treatment = np.hstack([past[:, 1] / earlier, given])
        centred = treatment - np.tile(rows.reader.usual, 2)
        modifiers = np.hstack([mean, context[:, : self.n_static]])
        main = np.hstack([np.ones((len(at), 1)), total / earlier, treatment, modifiers])

        def record(lag: int = 0) -> np.ndarray:
            values = rows.record[at - np.minimum(steps[:, 0], lag)]
            return np.hstack([values[:, : rows.reader.direct_paths * values.shape[1]], context])

        blocks = [
            lambda: products(centred, modifiers),
            lambda: np.hstack([past[:, 0], past[:, 2], squares(treatment), np.log1p(steps)]),
            lambda: np.hstack([squares(mean), np.tanh(mean)]),
            lambda: products(centred, np.hstack([squares(mean), np.tanh(mean)])),
            record,
            lambda: record(1),
            lambda: np.abs(record()),
            lambda: products(centred, record()),
        ]
        return main, blocks

    def __call__(
        self, rows: Rows, at: np.ndarray, given: np.ndarray, state: State
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the columns (m, p) at the rows `at`, and their penalties (p,)."""
        main, blocks = self.parts(rows, at, given, state)
        free = [main, *(blocks[block]()[:, columns] for block, columns in self.chosen)]
        X = np.hstack([*free, blocks[0]()])
        n_free = sum(part.shape[1] for part in free)
        penalty = np.where(np.arange(X.shape[1]) < n_free, LEAST_PENALTY, self.penalty)
        penalty[1 : 1 + len(self.priors)] = self.priors
        return X, penalty


@dataclass(frozen=True)
class Head:
    """A regression of J horizons' outcomes. Those in between are linear in the first and last."""

    family: Family
    coef: np.ndarray
    between: np.ndarray | None = None

    @classmethod
    def fit(
        cls, X: np.ndarray, penalty: np.ndarray, y: np.ndarray, weight: np.ndarray, family: Family
    ) -> "Head":
        """Regress y (m, J) on X (m, p)."""
        ends = y.T[sorted({0, y.shape[1] - 1})]
        coef = [regress(X, end, weight, family.logistic, penalty).coef for end in ends]
        head = cls(family, np.column_stack(coef))
        if y.shape[1] <= 2:
            return head
        root = np.sqrt(weight)[:, None]
        risks = np.column_stack([X[:, 0], head.predict(X)])
        return replace(head, between=np.linalg.lstsq(root * risks, root * y, rcond=1e-6)[0])

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return outcomes (m, J) within their range."""
        linear = X @ self.coef
        means = expit(linear) if self.family.logistic else linear
        if self.between is not None:
            means = self.between[0] + means @ self.between[1:]
        return self.family.clip(means)


@dataclass(frozen=True)
class Outlook:
    """A regime's outcomes as functions of the history at its start. It holds no patient.

    Attributes
    ----------
    heads : list of Head
        For the treatment being set, and then, if decisions reveal the state, for its being seen.
    regressors : dict of Regressors
        By step.
    supported : bool
        Whether every step had enough patients for its columns.
    """

    heads: list[Head]
    regressors: dict[int, Regressors]
    supported: bool

    def columns(self, rows: Rows, at: np.ndarray, options: Options) -> np.ndarray:
        """Return the columns (m, p) of histories for which the regime first gives `options`."""
        return _opening(self.regressors[min(self.regressors)], rows, at, options)

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the causal and the adjusted outcomes (2, m, J), from `columns`."""
        return np.stack([self.heads[0].predict(X), self.heads[-1].predict(X)])


def _opening(regressors: Regressors, rows: Rows, at: np.ndarray, options: Options) -> np.ndarray:
    """Return the columns at the start, averaged over what the regime may give there."""
    state, coding = (rows.beliefs.mean[at], rows.beliefs.total[at]), rows.reader.model.coding
    columns = (p[:, None] * regressors(rows, at, coding(given), state)[0] for given, p in options)
    return np.sum(list(columns), axis=0)


def follow(
    cohort: Cohort,
    revelation: Revelation,
    plan: Plan,
    weights: np.ndarray,
    known: dict[int, Regressors] | None = None,
) -> Outlook:
    """Regress backwards from the outcome to the start of a regime.

    Parameters
    ----------
    plan : Plan
    weights : ndarray of shape (rows,)
    known : dict of Regressors, optional
        Each step's columns, if they have been chosen already.
    """
    rows, family = revelation.rows, plan.family
    coding, chosen, supported = rows.reader.model.coding, dict(known or {}), True
    closed = np.full(1 + len(coding.owners), not cohort.schema.time_to_event)
    values = np.empty((1 + revelation.reveals, 0, 0))
    for step in sorted(plan.options, reverse=True):
        at = cohort.at(step)[1]
        targets, weight, _ = step_targets(cohort, step, step == max(plan.options), values, weights)
        seen = weight > 0
        if not seen.any():
            # Where nobody is left to learn from, what has happened so far stands.
            values, chosen[step], supported = targets, chosen.get(step, Regressors(0)), False
            continue
        fitted = rows, at[seen], rows.given[at[seen]], revelation(at[seen], rows.given[at[seen]])
        targets, weight = targets[:, seen], weight[seen]
        if step not in chosen:
            chosen[step] = _choose(fitted, targets[0, :, -1], weight, family.logistic)
            if step > 0 and closed.any():
                data = targets[0, :, -1], weight, family.logistic
                chosen[step] = _with_priors(chosen[step], fitted, *data, revelation, closed)
        X, penalty = chosen[step](*fitted)
        supported &= len(X) >= thresholds.ROWS_A_COLUMN * int(np.sum(penalty <= LEAST_PENALTY))
        heads = [Head.fit(X, penalty, target, weight, family) for target in targets]
        values = np.zeros((len(heads), len(at), targets.shape[2]))
        natural = revelation(at, rows.given[at]) if plan.reads_natural else None
        for treatments, share in plan.options[step]:
            given = coding(treatments)
            states = (
                natural or (rows.beliefs.mean[at], rows.beliefs.total[at]),
                revelation(at, given),
            )
            for value, head, state in zip(values, heads, states, strict=False):
                value += share[:, None] * head.predict(chosen[step](rows, at, given, state)[0])
    X = _opening(chosen[step], rows, at, plan.opening)
    ridge = np.full(X.shape[1], LEAST_PENALTY)
    heads = [
        Head.fit(X, ridge, value, cohort.weights[cohort.at(step)[0]], family) for value in values
    ]
    return Outlook(heads, chosen, supported)


def step_targets(
    cohort: Cohort, step: int, last: bool, later: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return what to regress for the m patients at a step, their weights, and who goes on.

    `later` (c, m', J') holds the next step's values, and `weights` is by row. The targets have the
    shape (c, m, J), where a time to event adds the step's own horizon. Unknown ones get no weight.
    """
    (patients, at), status, event = cohort.at(step), cohort.status, cohort.schema.time_to_event
    goes_on, own = (cohort.panel.lengths[patients] > step + 1) & (not last), int(event or last)
    outcome = (status.outcome_or_final if event else status.outcome)[at]
    targets = np.tile(status.final[at, None], (len(later), 1, own + later.shape[2]))
    targets[:, :, :own] = np.where(goes_on, 0, outcome)[:, None]
    targets[:, goes_on, own:] = later
    weight = weights[at] * (~np.isnan(targets[0]).any(axis=1) & status.at_risk[at])
    # Those who stay stand in for those who were lost after this step.
    lost = weights[at] @ status.censored_after[at] / max(weight @ goes_on, 1e-300)
    return np.nan_to_num(targets), np.where(goes_on, weight + weight * lost, weight), goes_on


def _choose(
    fitted: tuple[Rows, np.ndarray, np.ndarray, State],
    y: np.ndarray,
    weight: np.ndarray,
    logistic: bool,
) -> Regressors:
    """Return the columns that pay for themselves, by the extended BIC, in a regression of y."""
    rows, at, given, state = fitted
    n_static, some = rows.context.shape[1], slice(thresholds.MOST_DECISIONS)
    regressors = Regressors(n_static * (2 * thresholds.ROWS_A_COLUMN * n_static <= len(at)))
    part = rows, at[some], given[some], (state[0][some], state[1][some])
    X, blocks = regressors.parts(*part)
    y, weight, offered = y[some], weight[some], [block() for block in blocks]
    sizes = np.array([block.shape[1] for block in offered])
    price = np.log(len(X) * sizes.sum()) / 2
    most = min(_MOST_TERMS, len(X) // (2 * thresholds.ROWS_A_COLUMN))
    candidates, fit = np.hstack(offered, dtype=np.float32), regress(X, y, weight, logistic)
    found = Selector(X, fit).choose(candidates, price, most)[0]
    block, column = np.repeat(np.arange(len(sizes)), sizes), ragged.step_of_rows(sizes)
    chosen = tuple((b, column[found][block[found] == b]) for b in np.unique(block[found]))
    X = np.hstack([X, candidates[:, found]])
    fit = regress(X, y, weight, logistic, start=fit.coef)
    variance = Selector(X, fit).blend(offered[0]).variance
    return Regressors(regressors.n_static, chosen, max(fit.dispersion / variance, 1.0))


def _with_priors(
    regressors: Regressors,
    fitted: tuple[Rows, np.ndarray, np.ndarray, State],
    y: np.ndarray,
    weight: np.ndarray,
    logistic: bool,
    revelation: Revelation,
    closed: np.ndarray,
) -> Regressors:
    """Let the outcome depend on the past through the present state, unless the data say otherwise.

    The direct path from earlier states is shrunk. That from earlier treatments is shrunk only if
    the treatment clearly moves the state, and so towards its effect through the state. `closed`
    (1 + q,) flags the paths that no later step has found, and is updated: shrinking one that is
    known to exist would add up over the steps.
    """
    rows, at, given, (mean, _) = fitted
    (q, k), (X, penalty) = (given.shape[1], mean.shape[1]), regressors(*fitted)
    before = rows.given[at - 1]
    causes = np.hstack([before, revelation(at - 1, before)[0], X[:, :1]])
    inverse = np.linalg.inv(causes.T @ causes + LEAST_PENALTY * np.eye(causes.shape[1]))
    coef = inverse @ causes.T @ rows.beliefs.mean[at]
    noise = np.outer(inverse.diagonal(), np.var(rows.beliefs.mean[at] - causes @ coef, axis=0))
    moves = (coef**2 > thresholds.CLEAR_Z**2 * noise)[:q].any(axis=1)
    priors = np.full(k + q, LEAST_PENALTY)
    closed[1:] &= moves
    for j in np.flatnonzero(closed):
        group = np.array([k + j - 1]) if j else np.arange(k)
        fit = regress(X, y, weight, logistic, penalty)
        covariance = np.linalg.inv((X.T * fit.curvature) @ X + np.diag(penalty) / fit.dispersion)
        coef, covariance = fit.coef[1 + group], covariance[np.ix_(1 + group, 1 + group)]
        signal = (
            coef @ np.linalg.solve(covariance, coef) / len(group) - thresholds.DIRECT_CHI_SQUARED
        )
        priors[group] = fit.dispersion / (
            covariance.diagonal() * max(signal, thresholds.CLOSED_SHARE)
        )
        penalty[1 + group], closed[j] = priors[group], signal < thresholds.CLOSED_SHARE
    return replace(regressors, priors=tuple(priors))
