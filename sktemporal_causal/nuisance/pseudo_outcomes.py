"""Cross-fitted doubly robust pseudo-outcomes, for estimators, scorers and diagnostics alike."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..data.cohort import Cohort
from ..estimand.regimes import Regime
from ..regimes import Natural
from .adherence import Adherence, default_max_weight
from .regression import StepRegression
from .second_order import MANY_COLUMNS, Kernel
from .sequential import Residuals, SequentialRegression, StepFit
from .weights import Weights, forwards, reachable_options

# Effective followers of a regime from which its exact weights get a say, and all of it.
_FEW_FOLLOWERS, _ENOUGH_FOLLOWERS = 100, 1000
# The Hausman statistic from which the two kinds of weights are taken to disagree.
_DISAGREEMENT = 4.0
_MOST_KEPT_CELLS = 10_000_000


@dataclass(frozen=True)
class Weighting:
    """How weights are made. None stands for the default.

    Attributes
    ----------
    max_weight : float or None
    smoothing : float or None
        The share of balancing weights. The rest are exact inverse probability weights.
    model_based : bool
        Whether balancing weights give way to exact ones only where those clearly disagree, and not
        also where the regime has many followers.
    """

    max_weight: float | None = None
    smoothing: float | None = None
    model_based: bool = False


@dataclass(frozen=True)
class PseudoOutcomes:
    """What the m training patients who reach a regime's start say about it, at J horizons.

    Attributes
    ----------
    regression : StepRegression
        At the start.
    plug_in, pseudo : ndarray of shape (m, J)
        The held-out regression estimate, and that plus the weighted residuals of all steps.
    chance : ndarray of shape (m,)
        That of the first `Decision`.
    values : dict of ndarray
        Each step's held-out expected outcome at the last horizon, if asked for.
    """

    regression: StepRegression
    plug_in: np.ndarray
    pseudo: np.ndarray
    chance: np.ndarray
    max_weight: float
    smoothing: float
    clipped: np.ndarray
    lost: np.ndarray
    values: dict[int, np.ndarray]


def reference_regime(regime: Regime) -> Regime:
    """Return what other regimes are regressed against: no treatment, or usual care for doses."""
    blank = replace(regime, name="the reference", values=None, rule=None, policies=(), memo={})
    if all(family.support is not None for family in regime.schema.treatment_families):
        return replace(blank, values=np.zeros((1, len(regime.steps), regime.n_treatments)))
    return replace(blank, policies=(Natural(),) * regime.n_treatments)


def pseudo_outcomes(
    regression: SequentialRegression,
    adherences: list[Adherence],
    weighting: Weighting,
    population: np.ndarray | None = None,
    keep_values: bool = False,
) -> list[PseudoOutcomes]:
    """Return the pseudo-outcomes of shared regimes over the same steps.

    `population` (m,) flags those at the start whose mean is wanted; by default all.
    """
    assignment, regime = regression.assignment, adherences[0].regime
    cohort, starters = assignment.cohort, assignment.stage(regime.start).patients
    flags = np.zeros(len(cohort), dtype=bool)
    flags[starters] = True if population is None else population
    cap = weighting.max_weight or default_max_weight(flags.sum())
    # A share that the user chose, or a trial's known propensity, leaves the first decision exact.
    first = int(
        not weighting.model_based and (weighting.smoothing is not None or assignment.is_known)
    )
    # Only the kinds that may get a share: exact weights, then balancing ones.
    kinds = [np.inf] * (weighting.smoothing != 1) + [first] * (weighting.smoothing != 0)
    kinds = kinds if len(regime.steps) > first else [np.inf]
    width = len(regime.steps) if cohort.schema.time_to_event else 1
    # The weights need every step's prognosis. Many horizons' residuals are worked out again then.
    keep = width == 1 or len(cohort.treatments) * width * len(adherences) < _MOST_KEPT_CELLS
    residuals: dict[int, list[Residuals]] = {}
    values: list[dict[int, np.ndarray]] = [{} for _ in adherences]
    prognoses: list[dict[int, np.ndarray]] = [{} for _ in adherences]
    for step, fits in _backwards(regression, adherences):
        residuals[step] = [fit.residuals for fit in fits if keep]
        for value, prognosis, fit in zip(values, prognoses, fits, strict=True):
            prognosis[step] = fit.prognosis
            if keep_values:
                value[step] = fit.value[:, -1].copy()
    weights = [
        [Weights(each, flags, cap, kind, prognosis) for kind in kinds]
        for each, prognosis in zip(adherences, prognoses, strict=True)
    ]
    by_step = forwards([each for both in weights for each in both])
    if keep:
        steps = ((step, residuals.pop(step), each) for step, each in by_step)
    else:
        held, again = dict(by_step), _backwards(regression, adherences)
        steps = ((step, [fit.residuals for fit in each], held.pop(step)) for step, each in again)
    sums = np.zeros((len(weights) * len(kinds), len(cohort), width))
    for step, left, step_weights in steps:
        stage, covariates = assignment.stage(step), assignment.covariates(step)
        kernel = Kernel(covariates) if min(covariates.shape) >= MANY_COLUMNS else None
        for position, (total, weight) in enumerate(zip(sums, step_weights, strict=True)):
            residual = left[position // len(kinds)]
            terms = weight.seen[:, None] * residual.now
            if weight.stayed is not None:
                terms += weight.stayed[:, None] * residual.later
            if kernel is not None:
                terms += kernel.terms(weight.change, residual.left, stage.weights)
            total[stage.patients, width - terms.shape[1] :] += terms
    found = []
    for fit, totals, adherence, both, kept in zip(
        fits, np.split(sums, len(weights)), adherences, weights, values, strict=True
    ):
        share = np.full(width, weighting.smoothing or 0.0) * (kinds[-1] < np.inf)
        if weighting.smoothing is None and len(kinds) == 2:
            share = _agreement(totals[0] - totals[1], cohort)
            share *= 1 if weighting.model_based else _scarcity(adherence)
        # Balancing may lean on patients outside the population, whose terms then count for it.
        correction = (totals[0] + share * (totals[-1] - totals[0]))[starters]
        exact, balancing, smoothing = both[0], both[-1], float(share[-1])
        found.append(
            PseudoOutcomes(
                fit.regression.for_new_patients(),
                fit.value,
                fit.value + correction,
                adherence.decisions[regime.start].chance,
                cap,
                smoothing,
                (exact if smoothing < 1 else balancing).clipped.astype(int),
                exact.lost + smoothing * (balancing.lost - exact.lost),
                kept,
            )
        )
    return found


def _backwards(
    regression: SequentialRegression, adherences: list[Adherence]
) -> Iterator[tuple[int, list[StepFit]]]:
    """Yield each step from the last, with each regime's fit. Equal regimes are fitted once."""
    assignment, regime, fitted = regression.assignment, adherences[0].regime, adherences
    if not assignment.cohort.schema.outcome_family.logistic:
        fitted = [Adherence.of(assignment, reference_regime(regime)), *adherences]
    plans = {each.key: each for each in fitted}
    for step, fits in regression.backwards(regime, [*map(reachable_options, plans.values())]):
        by_key = dict(zip(plans, fits, strict=True))
        yield step, [by_key[each.key] for each in adherences]


def _scarcity(adherence: Adherence) -> float:
    """Return 0 if the regime has many effective followers at every step, and 1 if few."""
    followers = adherence.effective_shares(_FEW_FOLLOWERS)[1] * len(adherence.assignment.cohort)
    return float(np.interp(followers, [_FEW_FOLLOWERS, _ENOUGH_FOLLOWERS], [1, 0]))


def _agreement(gap: np.ndarray, cohort: Cohort) -> np.ndarray:
    """Return 1 where two corrections agree, and less as their `gap` (n, J) grows beyond chance.

    This is positive-part James-Stein shrinkage on Hausman's statistic. A wrong working model makes
    that grow with the cohort, so the estimate stays doubly robust.
    """
    mean = cohort.weights @ gap / len(gap)
    terms = np.zeros((cohort.n_clusters, gap.shape[1]))
    np.add.at(terms, cohort.clusters, cohort.weights[:, None] * (gap - mean) / len(gap))
    statistic = mean**2 / np.maximum((terms**2).sum(axis=0), 1e-300)
    return _DISAGREEMENT / np.maximum(statistic, _DISAGREEMENT)
