"""The outcome under one regime as a function of the history, targeted at its doubly robust mean."""

from dataclasses import dataclass, field

import numpy as np
from scipy import optimize
from scipy.special import expit, logit

from ..data import ragged
from ..estimand.regimes import Options, Regime
from ..families import Family
from ..features.design import Design
from ..features.history import HistoryFeatures
from .adherence import treated_chance
from .learners import Learner, Regression
from .propensity import KnownPropensity, Propensity
from .pseudo_outcomes import PseudoOutcomes
from .regression import StepRegression
from .stages import Situation

_LEAST_RISK = 1e-7
# With the log of the number of columns, this is a bar that chance passes about once in 500 times.
_CLEAR_CHI_SQUARED = 10.0


def first_options(
    regime: Regime, situation: Situation, propensity: Propensity | KnownPropensity
) -> Options:
    """Return what a regime gives at its start, to patients whose natural treatment is unknown."""
    choose = regime.decide(regime.start, len(situation), situation.history)
    if not regime.needs_natural:
        return choose(None, None)
    return [
        (treatments, share * weight)
        for natural, weight in propensity.scenarios(situation)
        for treatments, share in choose(
            natural, treated_chance(propensity, situation, natural) if regime.is_random else None
        )
    ]


@dataclass
class Arm:
    """A regime's expected outcomes at J horizons. It holds no patient.

    Attributes
    ----------
    regression : StepRegression or None
        At the start. None if the `corrections` stand for the whole outcome.
    corrections : dict of list of Regression
        By horizon, regressions of the pseudo-outcomes on the history, which are added.
    shift : ndarray of shape (J,)
        What makes the training patients' mean the doubly robust one; for a risk, in log odds.
    max_weight, smoothing, clipped, lost
        As in `Weights`.
    """

    features: HistoryFeatures
    family: Family
    regression: StepRegression | None
    shift: np.ndarray
    max_weight: float
    smoothing: float
    clipped: np.ndarray
    lost: np.ndarray
    corrections: dict[int, list[Regression]] = field(default_factory=dict)

    def predict(self, design: Design, options: Options) -> np.ndarray:
        """Return outcomes (n, J) within their range. A risk never falls with the horizon."""
        return np.maximum.accumulate(
            self._shifted(self._untargeted(design, options), self.shift), 1
        )

    def _untargeted(self, design: Design, options: Options) -> np.ndarray:
        outcomes = np.zeros((len(design), len(self.shift)))
        for treatments, share in options if self.regression else ():
            assert self.regression is not None
            outcomes += share[:, None] * self.regression.predict(
                design, self.features.regressors(treatments)
            )
        for horizon, models in self.corrections.items():
            inputs = _inputs(design, outcomes[:, horizon])
            outcomes[:, horizon] += sum(model.predict(*inputs) for model in models)
        return (
            logit(outcomes.clip(_LEAST_RISK, 1 - _LEAST_RISK)) if self.family.logistic else outcomes
        )

    def _shifted(self, index: np.ndarray, shift: np.ndarray | float) -> np.ndarray:
        return expit(index + shift) if self.family.logistic else self.family.clip(index + shift)

    def target(
        self, design: Design, options: Options, share: np.ndarray, means: np.ndarray
    ) -> None:
        """Shift outcomes so that their mean by `share` (m,) is nearest to `means` (J,)."""
        reach = 40.0 if self.family.logistic else 3 * (self.family.high - self.family.low) + 1e-300
        floor = np.full(len(share), -np.inf)
        for horizon, index in enumerate(self._untargeted(design, options).T):

            def excess(
                shift: float, j: int = horizon, index: np.ndarray = index, floor: np.ndarray = floor
            ) -> float:
                return share @ np.maximum(self._shifted(index, shift), floor) - means[j]

            if excess(-reach) >= 0 or excess(reach) <= 0:
                self.shift[horizon] = -reach if excess(-reach) >= 0 else reach
            else:
                self.shift[horizon] = optimize.brentq(excess, -reach, reach, xtol=1e-13 * reach)
            floor = np.maximum(self._shifted(index, self.shift[horizon]), floor)

    def correct(
        self, design: Design, plug_in: np.ndarray, pseudo: np.ndarray, weight: np.ndarray
    ) -> None:
        """Add a regression of what a score test of the pseudo-outcomes finds to be missing."""
        missed = pseudo - plug_in
        terms = weight[:, None] * (missed - np.average(missed, axis=0, weights=weight))
        terms = (terms / (np.abs(terms).max(axis=0) + 1e-300)).astype(np.float32)
        chi_squared = np.empty((terms.shape[1], design.values.shape[1]))
        for part in ragged.row_chunks(design.values.T):
            centred = design.values[:, part] - design.scales[0, part]
            chi_squared[:, part] = (terms.T @ centred) ** 2 / (terms.T**2 @ centred**2 + 1e-6)
        bar = _CLEAR_CHI_SQUARED + 2 * np.log(chi_squared.size)
        for horizon in np.flatnonzero(chi_squared.max(axis=1) > bar).tolist():
            inputs = _inputs(design, plug_in[:, horizon])
            self.corrections[horizon] = [Learner().fit(*inputs, missed[:, horizon], weight=weight)]

    def replace_regression(
        self, design: Design, targets: list[tuple[np.ndarray, np.ndarray]], final: Learner
    ) -> None:
        """Answer with regressions of (pseudo-outcomes (m, J), weights), as the DR-learner does."""
        self.regression, inputs = None, _inputs(design, np.zeros(len(design)))
        for horizon in range(len(self.shift)):
            self.corrections[horizon] = [
                final.fit(*inputs, pseudo[:, horizon], weight=weight) for pseudo, weight in targets
            ]


def _inputs(design: Design, estimate: np.ndarray) -> tuple[Design, np.ndarray]:
    """Offer a correction the estimate itself, so that it can rescale it, and no treatments."""
    return design.with_block(estimate[:, None]), np.empty((len(design), 0))


def precision(scores: list[PseudoOutcomes], weighting: str | None) -> np.ndarray:
    """Return the weights (m,) for a regression of one pseudo-outcome, or of a difference."""
    if weighting is None:
        return np.ones(len(scores[0].chance))
    # Where the cap on weights binds, a pseudo-outcome corrects only this share of an error.
    trust = [np.minimum(min(arm.max_weight, 1e6) * arm.chance, 1) for arm in scores]
    variance = rarity = np.sum(
        [1 / np.maximum(a.chance, max(1 / a.max_weight, 1e-6)) for a in scores], axis=0
    )
    if weighting == "variance":
        noise = sum((-1) ** i * (arm.pseudo - arm.plug_in)[:, -1] for i, arm in enumerate(scores))
        squares, parts = np.square(noise), np.column_stack([np.ones(len(rarity)), rarity])
        if squares.any():
            # Squares scatter in proportion to their mean, so the fit divides by a first guess.
            coef = optimize.nnls(parts / rarity[:, None], squares / squares.mean() / rarity)[0]
            variance = parts @ coef
    weight = np.maximum(np.prod(trust, axis=0), 1e-6) / variance
    return weight / weight.mean()
