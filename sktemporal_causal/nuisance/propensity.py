"""The probabilities of being treated, and of staying under observation, at one step."""

import numpy as np

from .features import Design
from .learners import Learner
from .stages import Stage

LEAST_PROBABILITY = 1e-6


class Propensity:
    """The joint probability of k treatments, each modelled given the history and those before."""

    def __init__(self, stage: Stage, learner: Learner) -> None:
        given = stage.treatments
        self._models = [
            learner.fit(stage.design, given[:, :j], given[:, j], probability=True)
            for j in range(given.shape[1])
        ]

    def probability(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        """Return the probability of exactly these treatments (m, k), shape (m,)."""
        joint = np.ones(len(design))
        for j, model in enumerate(self._models):
            treated = model.predict(design, treatments[:, :j])
            joint *= np.where(treatments[:, j] == 1, treated, 1 - treated)
        return np.maximum(joint, LEAST_PROBABILITY)


class Retention:
    """The probabilities of not being censored, before and after a step's own outcome."""

    def __init__(self, stage: Stage, learner: Learner) -> None:
        self._before = self._after = None
        if not stage.seen.all():
            seen = stage.seen.astype(float)
            self._before = learner.fit(stage.design, stage.treatments, seen, probability=True)
        if stage.lost_later.any():
            at_risk = stage.goes_on | stage.lost_later
            stays = stage.goes_on[at_risk].astype(float)
            design, treatments = stage.design_after[at_risk], stage.treatments[at_risk]
            self._after = learner.fit(design, treatments, stays, probability=True)

    def probabilities(self, stage: Stage) -> np.ndarray:
        """Return P(seen) and P(goes on, if seen and not settled) for a stage, shape (2, m)."""
        stay = np.ones((2, len(stage.patients)))
        if self._before is not None:
            stay[0] = self._before.predict(stage.design, stage.treatments)
        if self._after is not None:
            stay[1] = self._after.predict(stage.design_after, stage.treatments)
        return np.maximum(stay, LEAST_PROBABILITY)
