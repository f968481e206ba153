"""Fit the arms of regimes and their errors. This is the part that needs the training patients."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ..estimand.estimand import contrast
from ..estimand.regimes import Regime
from ..features.history import HistoryFeatures
from ..nuisance.adherence import Adherence
from ..nuisance.learners import Learner
from ..nuisance.propensity import KnownPropensity, Propensity
from ..nuisance.pseudo_outcomes import PseudoOutcomes, Weighting, pseudo_outcomes, reference_regime
from ..nuisance.sequential import SequentialRegression
from ..nuisance.stages import Situation
from ..nuisance.targeting import Arm, first_options, precision
from .influence import Basis, Differences, Level, cluster_sums, shift_slope

_LEAST_STRATUM = 10
# A regime's digest, and the stratum of patients that it is answered for.
ArmName = tuple[Hashable, int]


@dataclass(frozen=True)
class Recipe:
    """How an estimator fits its arms.

    Attributes
    ----------
    outcome : Learner
    weighting : Weighting
    precision : str or None
        `SequentialDR`'s ``weighting``.
    final : Learner or None
        Fitted to the pseudo-outcomes, in place of the regressions at the start.
    targeted : bool
        False for the plain regressions, with no use of weights.
    """

    outcome: Learner = field(default_factory=Learner)
    weighting: Weighting = field(default_factory=Weighting)
    precision: str | None = "variance"
    final: Learner | None = None
    targeted: bool = True


@dataclass(frozen=True)
class Start:
    """What is needed to read new patients at one start. It holds no patient.

    Attributes
    ----------
    strata : list of int
        The largest first. Patients whose treatment the step before has settled could never stand
        in for the others, so each such stratum is targeted by itself.
    """

    features: HistoryFeatures
    propensity: Propensity | KnownPropensity
    strata: list[int]

    def stratum(self, situation: Situation) -> np.ndarray:
        """Return each patient's stratum, shape (n,)."""
        codes = self.propensity.strata(situation)
        return np.where(np.isin(codes, self.strata), codes, self.strata[0])


@dataclass(frozen=True)
class Training:
    """An arm on the m training patients at its start: their `share` of its mean, and outcomes."""

    start: int
    scores: PseudoOutcomes
    share: np.ndarray
    fitted: np.ndarray

    def error(self, horizon: int) -> np.ndarray:
        """Return terms (m,) whose mean is zero if the fitted outcomes are right."""
        plug_in, pseudo = self.scores.plug_in[:, horizon], self.scores.pseudo[:, horizon]
        return pseudo - plug_in + (self.share > 0) * (plug_in - self.fitted[:, horizon])


class ArmFitter:
    """Fits arms on request, and keeps what their errors are worked out from."""

    def __init__(self, regression: SequentialRegression, recipe: Recipe) -> None:
        self.regression, self.recipe, self.assignment = regression, recipe, regression.assignment
        self._adherences: dict[Hashable, Adherence] = {}
        self._training: dict[ArmName, Training] = {}
        self._levels: dict[tuple[ArmName, int], Level] = {}
        self._basis = Basis(self.assignment.cohort.n_clusters)

    def start(self, step: int) -> Start:
        """Return what reads new patients at `step`."""
        propensity = self.assignment.propensity(step).for_new_patients()
        codes, sizes = np.unique(propensity.strata(self.assignment.stage(step)), return_counts=True)
        order = np.argsort(-sizes, kind="stable")[: max(np.sum(sizes >= _LEAST_STRATUM), 1)]
        return Start(self.assignment.features, propensity, codes[order].tolist())

    def name(self, regime: Regime) -> Hashable:
        """Return a digest of what a shared regime decides, by which its arms can be asked for."""
        cohort = self.assignment.cohort
        adherence = None
        if cohort.schema.time_to_event:
            # One fit serves all horizons, so that a risk cannot fall from one to the next.
            try:
                adherence = Adherence.of(self.assignment, regime.until(cohort.panel.shape[1] - 1))
            except LookupError:
                adherence = None  # The rule reads from a list that ends at its own horizon.
        adherence = adherence or Adherence.of(self.assignment, regime)
        self._adherences[adherence.key] = adherence
        return adherence.key

    def fit(self, names: list[ArmName]) -> list[Arm]:
        """Fit arms that share their steps and their stratum."""
        recipe, adherences = self.recipe, [self._adherences[name] for name, _ in names]
        regime = adherences[0].regime
        stage, start = self.assignment.stage(regime.start), self.start(regime.start)
        inside = start.stratum(stage) == names[0][1]
        share = stage.weights * inside / (stage.weights @ inside)
        if recipe.final is not None:
            adherences.append(Adherence.of(self.assignment, reference_regime(regime)))
        found = pseudo_outcomes(self.regression, adherences, recipe.weighting, inside)
        design, family, arms = (
            self.regression.design(regime.start),
            self.regression.family,
            [],
        )

        def weight(*involved: PseudoOutcomes) -> np.ndarray:
            return (precision(list(involved), recipe.precision) * stage.weights)[inside]

        for name, adherence, scores in zip(names, adherences, found, strict=False):
            counts = (
                scores.max_weight,
                scores.smoothing,
                scores.clipped,
                scores.lost * recipe.targeted,
            )
            arm = Arm(
                start.features, family, scores.regression, np.zeros(scores.pseudo.shape[1]), *counts
            )
            options = first_options(adherence.regime, stage, start.propensity)
            if recipe.final is not None:
                base, gap = found[-1].pseudo[inside], (scores.pseudo - found[-1].pseudo)[inside]
                targets = [(base, weight(found[-1])), (gap, weight(scores, found[-1]))]
                arm.replace_regression(design[inside], targets, recipe.final)
            elif recipe.targeted:
                arm.correct(
                    design[inside], scores.plug_in[inside], scores.pseudo[inside], weight(scores)
                )
            if recipe.targeted:
                correction = (
                    stage.weights @ (scores.pseudo - scores.plug_in) / (stage.weights @ inside)
                )
                arm.target(design, options, share, share @ scores.plug_in + correction)
            self._training[name] = Training(
                regime.start, scores, share, arm.predict(design, options)
            )
            arms.append(arm)
        return arms

    def trained(self, name: ArmName) -> tuple[Adherence, Training]:
        """Return a fitted arm's regime along the training patients, and its answers for them."""
        return self._adherences[name[0]], self._training[name]

    def steps(self, name: ArmName) -> range:
        """Return the steps that an arm is fitted over."""
        return self._adherences[name[0]].regime.steps

    def errors(self, names: tuple[ArmName, ...], horizon: int) -> tuple[list[Level], Differences]:
        """Return the errors of one arm's answers, or of the difference of two, at a horizon."""
        arms = [self._training[name] for name in names]
        stage, share = self.assignment.stage(arms[0].start), arms[0].share
        cohort = self.assignment.cohort
        for name, arm in zip(names, arms, strict=True):
            if (name, horizon) not in self._levels:
                terms = np.zeros(len(cohort))
                terms[stage.patients] = (
                    stage.weights * arm.error(horizon) / stage.weights[share > 0].sum()
                )
                slope = share @ shift_slope(cohort.schema.outcome_family, arm.fitted[:, horizon])
                self._levels[name, horizon] = self._basis.level(
                    cluster_sums(terms, cohort.clusters), slope
                )
        inside = share > 0
        differences = Differences.fit(
            self.regression.design(arms[0].start)[inside],
            contrast(np.array([arm.fitted[inside, horizon] for arm in arms])),
            contrast(np.array([arm.error(horizon)[inside] for arm in arms])),
            (share[inside], precision([arm.scores for arm in arms], self.recipe.precision)[inside]),
            None if stage.groups is None else stage.groups[inside],
        )
        return [self._levels[name, horizon] for name in names], differences
