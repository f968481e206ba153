"""A regime held against the training cohort: who followed it, and their weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b

import numpy as np

from ..estimand.regimes import Options, Regime
from ..runtime.progress import progress
from .assignment import Assignment, mean_regressors
from .propensity import LEAST_PROBABILITY, KnownPropensity, Propensity
from .stages import Situation

# A step that fewer reach says little of how variable the weights are.
_FEW_PATIENTS = 10


@dataclass(frozen=True)
class Decision:
    """A regime at one step, for the m patients who reach it.

    Attributes
    ----------
    options : Options
        What it gives them, where their own treatment is the natural one.
    ratio : ndarray of shape (m,), or None
        The density of their treatment under the regime over that in practice. A continuous dose
        that is set to a value has none.
    chance : ndarray of shape (m,)
        One over the ratio at what the regime gives, up to 1. For a plan or a rule, that is the
        probability that practice gives the same.
    eligible, follows : ndarray of shape (m,)
        Flags for having followed the regime before this step, and through it.
    """

    options: Options
    ratio: np.ndarray | None
    chance: np.ndarray
    eligible: np.ndarray
    follows: np.ndarray


def treated_chance(
    propensity: Propensity | KnownPropensity, situation: Situation, natural: np.ndarray
) -> np.ndarray:
    """Return each binary treatment's propensity, given the `natural` ones before it, (m, k)."""
    chances = propensity.chances(situation, natural)
    return np.where(natural == 1, chances, 1 - chances)


class Adherence:
    """A regime along the training cohort: one for all, or one for each of its patients.

    Attributes
    ----------
    key : bytes
        Equal for regimes that decide alike for every training patient.
    decisions : dict of Decision
        By step.
    """

    decisions: dict[int, Decision]

    def __init__(self, assignment: Assignment, regime: Regime) -> None:
        self.assignment, self.regime = assignment, regime
        cohort, key = assignment.cohort, blake2b(str(regime.steps).encode())
        self._choices, self._options = {}, {}
        clock = np.zeros((len(cohort), regime.n_treatments))
        for step in regime.steps:
            patients, rows = cohort.at(step)
            before, own = clock[patients], clock[patients]
            self._choices[step] = regime.take(patients).decide(
                step, len(rows), partial(cohort.history, step), own
            )
            self._options[step] = self._given(step, cohort.treatments[rows])
            clock[patients] = own
            if not regime.is_static:
                self._refuse_lots(step, before)
            for treatments, share in self._options[step]:
                key.update((treatments + 0.0).tobytes() + share.tobytes())
        self.key = key.digest()

    @classmethod
    def of(cls, assignment: Assignment, regime: Regime) -> "Adherence":
        """Return the adherence to a regime, without working out twice what is the same."""
        if (last := regime.memo.get(regime.steps)) and last.assignment is assignment:
            return last
        new = cls(assignment, regime)
        new.decisions = assignment.adherences.get(new.key, new._decide)
        if not regime.is_static:
            regime.memo[regime.steps] = new
        return new

    def effective_shares(self, least: float) -> tuple[float, float]:
        """Return the smallest effective share of patients, at steps that `least` of them reach.

        The first is by one step's weights alone, among those who have followed so far. The second
        is by their product.
        """
        cohort = self.assignment.cohort
        product, shares = np.ones(len(cohort)), np.ones(2)
        for step, decision in self.decisions.items():
            patients = cohort.at(step)[0]
            ratio = np.ones(len(patients)) if decision.ratio is None else decision.ratio
            product[patients] = (product[patients] * ratio).clip(max=1e100)
            if len(patients) >= min(least, len(cohort) / 2):
                both = ratio[decision.eligible], product[patients]
                shares = np.minimum(shares, [effective_size(w) / max(len(w), 1) for w in both])
        return float(shares[0]), float(shares[1])

    def compounding(self) -> float:
        """Return the share of the weights' variance that comes from multiplying steps."""
        one_step, all_steps = self.effective_shares(_FEW_PATIENTS)
        return 1 - all_steps / max(one_step, all_steps, 1e-300)

    def _chance(self, step: int, natural: np.ndarray) -> np.ndarray | None:
        if not self.regime.is_random or not self.regime.needs_natural:
            return None
        return treated_chance(
            self.assignment.propensity(step), self.assignment.stage(step), natural
        )

    def _given(self, step: int, natural: np.ndarray) -> Options:
        return self._choices[step](natural, self._chance(step, natural))

    def _refuse_lots(self, step: int, clock: np.ndarray) -> None:
        """Ask again with the patients in reverse, which a function of the history cannot notice."""
        cohort, regime = self.assignment.cohort, self.regime
        natural = cohort.treatments[cohort.at(step)[1]]
        back, chance = np.arange(len(natural))[::-1], self._chance(step, natural)
        choose = regime.decide(
            step, len(back), lambda: cohort.history(step).take(back), clock[back]
        )
        again = choose(natural[back], None if chance is None else chance[back])
        for first, second in zip(self._options[step], again, strict=True):
            if not all(np.allclose(a, b[back]) for a, b in zip(first, second, strict=True)):
                raise ValueError(
                    f"{regime.name} gave the same patient two different answers at step "
                    f"{max(step, 0)}. A rule must be a function of the history alone. To treat by "
                    "lot, pass Stochastic(lambda history: probability), from "
                    "sktemporal_causal.regimes; for a value a patient, pass an array."
                )

    def _decide(self) -> dict[int, Decision]:
        following, found = np.ones(len(self.assignment.cohort), dtype=bool), {}
        for step in progress(self.regime.steps, "Propensities"):
            patients = self.assignment.stage(step).patients
            ratio, chance = self._compare(step)
            eligible = following[patients]
            following[patients] &= chance > 0 if ratio is None else ratio > 0
            found[step] = Decision(
                self._options[step], ratio, chance, eligible, following[patients]
            )
        return found

    def _compare(self, step: int) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the ratio and the chance of a `Decision`."""
        assignment, regime, options = self.assignment, self.regime, self._options[step]
        stage, propensity = assignment.stage(step), assignment.propensity(step)
        ones = np.ones(len(stage))

        def in_practice(treatments: np.ndarray) -> np.ndarray:
            return propensity.chances(stage, treatments).prod(axis=1)

        def least(chances: list[np.ndarray]) -> np.ndarray:
            pairs = zip(chances, options, strict=True)
            return np.min([np.where(share > 0, c, 1) for c, (_, share) in pairs], axis=0).clip(
                max=1
            )

        continuous = [j for j, values in enumerate(assignment.values) if values is None]
        if not assignment.enumerable and (continuous or regime.needs_natural):
            unchanged = [(t == stage.treatments).all(axis=1) for t, _ in options]
            if np.all(unchanged) and regime.needs_natural:
                return ones, ones
            chance = least(
                [
                    np.where(u, 1, in_practice(t))
                    for u, (t, _) in zip(unchanged, options, strict=True)
                ]
            )
            if regime.policies and all(regime.policies[j].needs_natural for j in continuous):
                return assignment.density_ratio(step, options), chance
            return None, chance
        lots = options
        if regime.needs_natural:
            lots = [
                (treatments, share * weight)
                for natural, weight in propensity.scenarios(stage)
                for treatments, share in self._given(step, natural)
            ]

        def ratio(at: np.ndarray) -> np.ndarray:
            wanted = np.sum([share * (t == at).all(axis=1) for t, share in lots], axis=0)
            return wanted / np.maximum(in_practice(at), LEAST_PROBABILITY**2)

        chances = [1 / np.maximum(ratio(treatments), 1) for treatments, _ in options]
        return ratio(stage.treatments).clip(0, 1 / LEAST_PROBABILITY), least(chances)

    def signature(self, step: int) -> np.ndarray:
        """Return what the regime gives at the lowest and at the highest natural value, (m, c).

        Patients who differ in this have different futures under it, and so different effects.
        """
        features, given = self.assignment.features, self.assignment.stage(step).treatments
        if self.regime.is_static or self.regime.is_random or not self.assignment.enumerable:
            return given[:, :0]
        ends = (np.broadcast_to(end, given.shape) for end in (given.min(axis=0), given.max(axis=0)))
        return np.hstack([mean_regressors(features, self._given(step, end)) for end in ends])

    def inverse_weights(self) -> Iterator[np.ndarray]:
        """Yield each step's plain inverse probability weights of treatment and censoring."""
        assignment, carried = self.assignment, np.ones(len(self.assignment.cohort))
        for step, decision in self.decisions.items():
            patients, last = assignment.stage(step).patients, step == self.regime.end
            ratio = decision.follows if decision.ratio is None else decision.ratio
            weight = np.minimum(carried[patients] * ratio / assignment.seen(step, last), 1e100)
            yield weight * assignment.is_seen(step, last)
            if not last:
                carried[patients] = weight / assignment.stays(step)


def default_max_weight(n: int) -> float:
    """Return a cap on weights that grows with the cohort, so that its bias vanishes."""
    return max(float(np.sqrt(n) * np.log(n) / 5), 10.0)


def effective_size(weights: np.ndarray) -> float:
    """Return how many equally weighted patients would be as informative (Kish's formula)."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
