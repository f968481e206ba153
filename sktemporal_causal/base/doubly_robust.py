"""Estimators whose answers are sequential regressions, targeted at a doubly robust mean."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

import numpy as np

from ..data import Panel
from ..data.cohort import Cohort
from ..estimand.estimand import Estimand, contrast
from ..estimand.regimes import Options, Regime
from ..exceptions import ClippedWeightsWarning, warn_caller
from ..features.design import Design
from ..inference.arms import ArmFitter, ArmName, Recipe, Start
from ..inference.influence import Differences, Level, combined_dof, most_axes, shift_slope
from ..nuisance.factual import FactualRegression
from ..nuisance.sequential import SequentialRegression, outcome_design
from ..nuisance.stages import Situation
from ..nuisance.targeting import Arm, first_options
from .estimator import BaseTemporalEstimator

# Ordinary cohorts have a few large weights; a warning about each would hide those that matter.
_NOTABLE_LOSS = 0.1


@dataclass(frozen=True)
class _Answered:
    """Some of a batch's patients, who share their arms: their design, and outcomes (arms, m).

    `curves` holds each arm's outcomes (m, J) at all horizons, and `options` its first decision.
    """

    patients: np.ndarray
    design: Design
    names: tuple[ArmName, ...]
    horizon: int
    outcomes: np.ndarray
    curves: list[np.ndarray]
    options: list[Options]


class DoublyRobustEstimator(BaseTemporalEstimator):
    """Answers for any regime from sequential regressions, with influence-function intervals.

    A subclass chooses the learners and weights in `_recipe`.
    """

    _late_entry: ClassVar[bool] = True
    _patient_data: ClassVar[tuple[str, ...]] = ("fitter_",)

    def _recipe(self) -> Recipe:
        """Return the learners and weights."""
        return Recipe()

    def _fit(self, cohort: Cohort, rng: np.random.Generator) -> None:
        self.recipe_ = self._recipe()
        regression = SequentialRegression(self.assignment_, self.recipe_.outcome)
        self.fitter_ = ArmFitter(regression, self.recipe_)
        # What has been asked so far. None of it holds a patient.
        self.starts_: dict[int, Start] = {}
        self.digests_: dict[Hashable, Hashable] = {}
        self.arms_: dict[ArmName, Arm] = {}
        self.errors_: dict[tuple[tuple[ArmName, ...], int], tuple[list[Level], Differences]] = {}
        self.factual_: FactualRegression | None = None

    def _prepare(self, regimes: tuple[Regime, Regime]) -> None:
        horizon, digests = self._horizon(regimes[0]), [self._digest(regime) for regime in regimes]
        for stratum in self._start(regimes[0].start).strata:
            names = tuple((digest, stratum) for digest in digests)
            self._arms(names)
            for some in () if self._bootstraps else (names, names[:1], names[1:]):
                self._errors(some, horizon)

    def _horizon(self, regime: Regime) -> int:
        """Return which of an arm's horizons a regime ends at."""
        return regime.end - regime.start if self.schema_.time_to_event else 0

    def _start(self, step: int) -> Start:
        if step not in self.starts_:
            self.starts_[step] = self.fitter_.start(step)
        return self.starts_[step]

    def _digest(self, regime: Regime) -> Hashable:
        """Know a regime by what it decides for the training patients, or else as it was saved."""
        if regime.key not in self.digests_ or (not regime.is_static and "fitter_" in vars(self)):
            self.digests_[regime.key] = self.fitter_.name(regime)
        return self.digests_[regime.key]

    def _arms(self, names: tuple[ArmName, ...]) -> list[Arm]:
        new = [name for name in dict.fromkeys(names) if name not in self.arms_]
        for _, alike in groupby(new, lambda name: self.fitter_.steps(name)):
            together = list(alike)
            self.arms_.update(zip(together, self.fitter_.fit(together), strict=True))
        return [self.arms_[name] for name in names]

    def _errors(self, names: tuple[ArmName, ...], horizon: int) -> tuple[list[Level], Differences]:
        if (names, horizon) not in self.errors_:
            self.errors_[names, horizon] = self.fitter_.errors(names, horizon)
        return self.errors_[names, horizon]

    def _answers(self, history: Panel, regimes: tuple[Regime, ...]) -> Iterator[_Answered]:
        n, horizon = len(history), self._horizon(regimes[0])
        regimes = tuple(regime.settled(history) for regime in regimes)
        shared = [regime.shared(n) for regime in regimes]
        flat = [regime for groups in shared for _, regime in groups]
        digests, start = [self._digest(regime) for regime in flat], self._start(regimes[0].start)
        situation = Situation.latest(start.features, history)
        practice = start.propensity.scenarios(situation)
        design = outcome_design(start.features, situation.design, practice)
        options = [first_options(regime, situation, start.propensity) for regime in regimes]
        which, count = np.empty((n, len(regimes)), dtype=int), 0
        for column, groups in zip(which.T, shared, strict=True):
            for patients, _ in groups:
                column[patients], count = count, count + 1
        table = np.column_stack([which, start.stratum(situation)])
        codes = np.ravel_multi_index(table.T, table.max(axis=0) + 1)
        for first in np.unique(codes, return_index=True)[1]:
            (*members, stratum), some = table[first].tolist(), codes == codes[first]
            keys, part, curves = tuple((digests[i], stratum) for i in members), design[some], []
            firsts = [[(t[some], p[some]) for t, p in lots] for lots in options]
            for arm, member, lots in zip(self._arms(keys), members, firsts, strict=True):
                warn_about_clipping(flat[member], arm)
                curves.append(arm.predict(part, lots))
            outcomes = np.array([curve[:, : horizon + 1][:, -1] for curve in curves])
            yield _Answered(np.flatnonzero(some), part, keys, horizon, outcomes, curves, firsts)

    def _potential_outcomes(self, history: Panel, regimes: tuple[Regime, ...]) -> np.ndarray:
        outcomes = np.empty((len(regimes), len(history)))
        for answered in self._answers(history, regimes):
            outcomes[:, answered.patients] = answered.outcomes
        return outcomes

    def _predict_outcome(self, panel: Panel, rows: np.ndarray) -> np.ndarray:
        if self.factual_ is None:
            self.factual_ = FactualRegression(self.assignment_, self.recipe_.outcome)
        return self.factual_.predict(panel, rows)

    @property
    def _bootstraps(self) -> bool:
        recipe = self.recipe_
        return recipe.final is not None or not recipe.targeted

    def _uncertainty(self, estimand: Estimand) -> tuple[np.ndarray, float]:
        dofs, sizes, first = [], [], most_axes(self.n_patients_)
        loadings = np.zeros((len(estimand.histories), 0))
        answered = np.zeros(len(loadings), dtype=bool)
        for patients, history, regimes in estimand:
            for found in self._answers(history, regimes):
                levels, differences = self._errors(found.names, found.horizon)
                slopes = differences.loadings(found.design, contrast(found.outcomes))
                width = first + max(len(level.coordinates) for level in levels)
                if width > loadings.shape[1]:
                    loadings = np.pad(loadings, ((0, 0), (0, width - loadings.shape[1])))
                some = patients[found.patients]
                loadings[some, : slopes.shape[1]], answered[some] = slopes, True
                for sign, level, outcome in zip((1, -1), levels, found.outcomes, strict=False):
                    moves = shift_slope(self.schema_.outcome_family, outcome) * sign / level.slope
                    shared = slice(first, first + len(level.coordinates))
                    loadings[some, shared] += np.outer(moves, level.coordinates)
                dofs.append(combined_dof(levels))
                sizes.append(len(some))
        loadings[~answered] = np.nan
        dof = float(np.average(dofs, weights=sizes))
        return loadings, min(dof, max(self.n_clusters_ - 1, 1))

    def _notes(self, estimand: Estimand) -> dict[str, str]:
        names = {
            n for _, history, r in estimand for a in self._answers(history, r) for n in a.names
        }
        arms = [self.arms_[name] for name in names]
        clipped, smoothed = sum(a.clipped.sum() for a in arms), max(a.smoothing for a in arms)
        return {"Weights": f"{clipped:,} clipped, up to {smoothed:.0%} smoothed"} | super()._notes(
            estimand
        )


def warn_about_clipping(regime: Regime, arm: Arm) -> None:
    """Warn, once a call, if the cap on weights took much of a step's weight."""
    clipped, lost = arm.clipped[: len(regime.steps)], arm.lost[: len(regime.steps)]
    # The memo is shared by a call's batches and horizons, which all use this arm.
    if lost.max() > _NOTABLE_LOSS and not regime.memo.get("clipped"):
        regime.memo["clipped"] = True
        step = regime.steps[lost.argmax()]
        warn_caller(
            f"{clipped.sum()} weight(s) of {regime.name} ({regime.describe()}) were clipped at "
            f"max_weight={arm.max_weight:.3g}, which took {lost.max():.0%} of the weight"
            f"{f' at step {step}' if step >= 0 else ''}. For patients like those, the "
            "answer rests on the outcome model.",
            ClippedWeightsWarning,
        )
