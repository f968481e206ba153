"""Sequential regression: the g-formula by iterated expectations, backwards from the outcome."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np

from ..data.cohort import Cohort
from ..estimand.regimes import Options, Regime
from ..families import Family, possible_range
from ..features.design import Design
from ..features.history import HistoryFeatures
from ..learners.adaptive import AdaptiveRegression
from ..runtime.progress import progress
from .assignment import Assignment, mean_regressors
from .learners import CrossFitted, Learner
from .regression import StepRegression, fit_between

_MOST_CACHED_ROWS = 5_000_000
_ROUNDING = 1e-9
# The first plan's regressions with their targets, by kind.
_Base = dict[str, tuple[StepRegression, np.ndarray]]


@dataclass(frozen=True)
class Residuals:
    """What one regime's regressions leave at one step. Arrays have shape (m, horizons from it on).

    Attributes
    ----------
    now : ndarray
        What was learnt right after the decision, less what that decision led to expect.
    later : ndarray
        The next step's value, less what this step's own outcome led to expect.
    left : ndarray
        What the regression left of its target; NaN for those who were not seen.
    """

    now: np.ndarray
    later: np.ndarray
    left: np.ndarray


@dataclass(frozen=True)
class StepFit:
    """One regime's held-out regressions at one step.

    Attributes
    ----------
    regression : StepRegression
    value : ndarray of shape (m, horizons from this step on)
        The expected outcome of following the regime from this step on.
    residuals : Residuals
    prognosis : ndarray of shape (m,)
        The last horizon's mean under the step's average treatment, as a feature.
    """

    regression: StepRegression
    value: np.ndarray
    residuals: Residuals
    prognosis: np.ndarray


def outcome_range(cohort: Cohort) -> Family:
    """Return the outcome's family, whose ends no prediction passes."""
    outcomes = np.concatenate([cohort.step_outcomes, cohort.final])
    return possible_range(cohort.schema.outcome_family, outcomes[~np.isnan(outcomes)])


def outcome_design(features: HistoryFeatures, design: Design, practice: Options) -> Design:
    """Return what an outcome regression reads, from the summary of the history.

    As in an analysis of covariance, the outcome so far is always adjusted for. So is the
    mean of what `practice` gives, so that a weak confounder that is shrunk away does not bias
    the effect.
    """
    design = replace(
        design, kept=np.isin(np.arange(len(design.kept)), np.flatnonzero(features.is_outcome))
    )
    return design.with_block(mean_regressors(features, practice), kept=True)


class SequentialRegression:
    """Regressions of the outcome on each step's history, under any regime.

    Each step's target is the outcome with the later treatments' effects exchanged for the regime's.
    Keeping its residual means that what one regression shrinks away is still there for the earlier
    ones to find, so that shrinkage does not pile up into bias.

    Parameters
    ----------
    assignment : Assignment
    learner : Learner
    """

    def __init__(self, assignment: Assignment, learner: Learner) -> None:
        self.assignment, self.learner = assignment, learner
        self.family = outcome_range(assignment.cohort)
        self._fitted: dict[bytes, CrossFitted] = {}

    def design(self, step: int) -> Design:
        """Return the training patients' `outcome_design` at `step`."""
        assignment = self.assignment
        practice, design = assignment.practice(step), assignment.last_use_of_design(step)
        return outcome_design(assignment.features, design, practice)

    def backwards(
        self, regime: Regime, plans: list[dict[int, Options]]
    ) -> Iterator[tuple[int, list[StepFit]]]:
        """Yield each of a regime's steps from the last, with a fit for each of several `plans`.

        A continuous outcome is regressed only for the first. The others add a regression of how
        their targets differ from its targets: the outcome's noise cancels there, and so stays out
        of effects. For a time to event there is a horizon for every step.
        """
        assignment, cohort = self.assignment, self.assignment.cohort
        status, regressors = cohort.status, assignment.features.regressors
        ahead: list[tuple[np.ndarray, np.ndarray]] = []
        hints = None
        for step in progress(regime.steps[::-1], "Outcome regressions"):
            stage, design, last = assignment.stage(step), self.design(step), step == regime.end
            design = replace(design, hints=hints)
            rows, given = stage.rows, regressors(stage.treatments)
            seen, own = assignment.is_seen(step, last), cohort.schema.time_to_event or last
            goes_on = (cohort.panel.lengths[stage.patients] > step + 1) & (not last)
            lost = status.censored_after[rows] & (not last)
            width = ahead[0][0].shape[1] if ahead else 0
            known = np.tile(status.final[rows, None], own + width)
            if own:
                outcome = status.outcome_or_final if cohort.schema.time_to_event else status.outcome
                known[:, 0] = np.where(seen & goes_on, 0, outcome[rows])
            fits, behind = [], []
            base: _Base = {}
            for position, plan in enumerate(plans):
                target, learnt, later = (
                    known.copy(),
                    known.copy(),
                    np.broadcast_to(0.0, known.shape),
                )
                if ahead:
                    target[goes_on, own:], learnt[goes_on, own:] = ahead[position]
                target[~seen] = np.nan
                if lost.any() and (goes_on & seen).any():
                    stayers = np.where(goes_on[:, None], target[:, own:], np.nan)
                    after = self._after(step, design, given, stayers, base)
                    later = np.zeros(known.shape)
                    later[goes_on, own:] = (learnt[:, own:] - after)[goes_on]
                    target[lost, own:], learnt[goes_on | lost, own:] = (
                        after[lost],
                        after[goes_on | lost],
                    )
                # Where nobody is left to learn from, what has happened so far stands.
                target[seen] = np.nan_to_num(target[seen], nan=0.0)
                regression = self._fit("before", step, design, given, target, base)
                factual = regression.predict(design, given)
                value = sum(
                    share[:, None] * regression.predict(design, regressors(treatments))
                    for treatments, share in plan[step]
                )
                assert isinstance(value, np.ndarray)
                residual = np.nan_to_num(learnt - factual) * seen[:, None]
                prognosis = regression.as_feature().predict(design, given * 0 + given.mean(axis=0))
                residuals = Residuals(residual, later, target - factual)
                fits.append(StepFit(regression, value, residuals, prognosis[:, -1].copy()))
                behind.append((self._exchanged(target, factual, value), value))
            # One step seldom has the patients to show who responds, but the next tends to be alike.
            if isinstance(found := fits[0].regression.models[-1].model, AdaptiveRegression):
                slopes = np.array(
                    [found.slopes(len(design.kept), j) for j in range(given.shape[1])]
                )
                hints = slopes if hints is None else slopes + hints / 2
            ahead = behind
            del design  # Or it would stay while the next is built.
            yield step, fits

    def _after(
        self, step: int, design: Design, given: np.ndarray, target: np.ndarray, base: _Base
    ) -> np.ndarray:
        """Return the mean of targets (m, J), given the step's own outcome as well."""
        wider = self.assignment.design_after(step, design)
        return self._fit("after", step, wider, given, target, base).predict(wider, given)

    def _exchanged(self, target: np.ndarray, factual: np.ndarray, value: np.ndarray) -> np.ndarray:
        """Return targets whose mean has moved from `factual` to `value`; a risk stays a risk."""
        if not self.family.logistic:
            return np.where(np.isnan(target), value, target + (value - factual))
        value, tiny = value.clip(0, 1), np.finfo(float).tiny
        lowered = target * (np.minimum(value, factual) / np.maximum(factual, tiny))
        raised = 1 - (1 - target) * (
            (1 - np.maximum(value, factual)) / np.maximum(1 - factual, tiny)
        )
        moved = np.select([value < factual, value > factual], [lowered, raised], target)
        return np.where(np.isnan(target), value, moved)

    def _fit(
        self,
        kind: str,
        step: int,
        design: Design,
        given: np.ndarray,
        target: np.ndarray,
        base: _Base,
    ) -> StepRegression:
        """Regress targets (m, J), which are NaN where unknown. `base` keeps the first plan's."""
        stage, family = self.assignment.stage(step), self.family
        bounds, known = (family.low, family.high), ~np.isnan(target[:, 0])
        if not known.any():
            target, known = np.full(target.shape, family.low), ~known

        hints = b"" if design.hints is None else design.hints.tobytes()

        def learn(y: np.ndarray, probability: bool) -> CrossFitted:
            key = blake2b(f"{kind} {step} {probability}".encode() + y.tobytes() + hints).digest()
            if key not in self._fitted:
                if len(self._fitted) * len(y) > _MOST_CACHED_ROWS:
                    self._fitted.clear()
                data = design, given, y, stage.weights, stage.groups
                self._fitted[key] = self.learner.cross_fit(*data, probability=probability)
            return self._fitted[key]

        if family.logistic:
            models = [learn(target[:, j], True) for j in sorted({0, target.shape[1] - 1})]
            if target.shape[1] <= 2:
                return StepRegression(models, bounds)
            risks = np.column_stack([model.factual for model in models])
            coef = fit_between(risks[known], given[known], target[known], stage.weights[known])
            return StepRegression(models, bounds, coef)
        if kind not in base:
            base[kind] = StepRegression([learn(target[:, 0], False)], bounds), target
            return base[kind][0]
        reference, gap = base[kind][0], (target - base[kind][1])[:, 0]
        if np.abs(gap[known]).max() <= _ROUNDING * (family.high - family.low):
            return reference
        return StepRegression([learn(gap, False)], bounds, base=reference)
