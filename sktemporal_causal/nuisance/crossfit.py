"""Cross-fitted outcome regressions and weights of plans: the parts of a doubly robust estimate."""

from dataclasses import dataclass, fields

import numpy as np
from sklearn.utils.parallel import Parallel, delayed

from ..data.cohort import Cohort
from ..data.plans import Plan
from .features import HistoryFeatures
from .iterated import IteratedRegression
from .learners import Learner
from .propensity import Propensity, Retention
from .stages import decisions, stage_at


@dataclass(frozen=True)
class PlanFit:
    """Held-out predictions along one plan. Each array has shape (n, steps of the plan).

    Attributes
    ----------
    value : ndarray
        The expected outcome of following the plan from that step on; NaN for absent patients.
    propensity : ndarray
        The probability of being given what the plan gives; NaN for absent patients.
    weight : ndarray
        The inverse probability of having followed the plan, uncensored, through that step's
        decision; 0 for those who did not.
    residual : ndarray
        What was learnt about the outcome after that decision, less `value`; 0 where `weight` is.
    """

    value: np.ndarray
    propensity: np.ndarray
    weight: np.ndarray
    residual: np.ndarray

    def pseudo_outcome(self, max_weight: float) -> np.ndarray:
        """Return the doubly robust outcome of the plan, with weights cut at `max_weight`, (n,)."""
        return self.value[:, 0] + (np.minimum(self.weight, max_weight) * self.residual).sum(axis=1)


def default_max_weight(n: int) -> float:
    """Return a cap on weights that grows with the cohort, so that its bias vanishes."""
    return max(float(np.sqrt(n) * np.log(n) / 5), 10.0)


def cross_fit(
    cohort: Cohort,
    plans: tuple[Plan, ...],
    outcome_learner: Learner,
    treatment_learner: Learner,
    n_folds: int,
    n_jobs: int | None = None,
) -> list[PlanFit]:
    """Predict every patient from models that were fitted on the other folds.

    Parameters
    ----------
    cohort : Cohort
        Shuffled, and holding only patients who reach the plans' start.
    plans : tuple of Plan
        Over the same steps. Plans a patient are in the cohort's order.
    outcome_learner, treatment_learner : Learner
        The second also models censoring.
    n_folds, n_jobs : int
    """
    if len(cohort) < 2 * n_folds:
        raise ValueError(f"{n_folds} folds need {2 * n_folds} patients or more, got {len(cohort)}.")
    features, folds = HistoryFeatures(cohort), cohort.folds(n_folds)
    by_fold = Parallel(n_jobs=n_jobs)(
        delayed(_fit_fold)(
            cohort, folds == fold, plans, features, outcome_learner, treatment_learner
        )
        for fold in range(n_folds)
    )
    return [PlanFit(*np.concatenate(parts, axis=1)) for parts in zip(*by_fold, strict=True)]


def _fit_fold(
    cohort: Cohort,
    held_out: np.ndarray,
    plans: tuple[Plan, ...],
    features: HistoryFeatures,
    outcome_learner: Learner,
    treatment_learner: Learner,
) -> list[np.ndarray]:
    train, steps = cohort.take(np.flatnonzero(~held_out)), plans[0].steps
    regression = IteratedRegression(train, features, outcome_learner)
    assignment = {}
    for step in steps:
        stage = stage_at(train, regression.table, step, steps[-1])
        if not stage.seen.any() or not (stage.goes_on.any() or step == steps[-1]):
            raise ValueError(f"Too few patients are followed past step {step} to cross-fit.")
        assignment[step] = Propensity(stage, treatment_learner), Retention(stage, treatment_learner)
    test = np.flatnonzero(held_out)
    results = []
    for plan in plans:
        result = np.empty((len(fields(PlanFit)), len(test), len(steps)))
        for patients, shared in plan.take(test).shared(len(test)):
            result[:, patients] = _follow(
                cohort.take(test[patients]), shared, regression, assignment
            )
        results.append(result)
    return results


def _follow(
    cohort: Cohort,
    plan: Plan,
    regression: IteratedRegression,
    assignment: dict[int, tuple[Propensity, Retention]],
) -> np.ndarray:
    """Walk held-out patients through a shared plan, and return the arrays of a PlanFit."""
    table, models = regression.features.summarize(cohort.panel), regression.models(plan)
    value, propensity = np.full((2, len(cohort), len(plan.steps)), np.nan)
    weight, residual = np.zeros((2, len(cohort), len(plan.steps)))
    carried, share_of_next = np.ones(len(cohort)), np.zeros(len(cohort))
    for position, step in enumerate(plan.steps):
        stage = stage_at(cohort, table, step, plan.end)
        if not len(here := stage.patients):
            break
        planned = decisions(cohort, plan, step)
        value[here, position] = models[step].before.predict(stage.design, planned)
        residual[here, position - 1] += share_of_next[here] * value[here, position]
        treatment, retention = assignment[step]
        propensity[here, position] = treatment.probability(stage.design, planned)
        seen, stays = retention.probabilities(stage)
        followed = (stage.treatments == planned).all(axis=1) & stage.seen
        weight[here, position] = carried[here] * followed / (propensity[here, position] * seen)
        carried[here] = np.minimum(weight[here, position] / stays, 1e100)

        # Those who go on stand in, by weight, for those who were lost after this step's outcome.
        share_of_next[here] = stage.goes_on / stays
        expected = value[here, position]
        if (after := models[step].after) is not None:
            expected = after.predict(stage.design_after, stage.treatments)
        known = np.where(
            np.isnan(stage.outcome), expected * (1 - share_of_next[here]), stage.outcome
        )
        residual[here, position] = known - value[here, position]
    return np.stack([value, propensity, weight, np.where(weight > 0, residual, 0.0)])
