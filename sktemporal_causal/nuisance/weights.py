"""The weights that a doubly robust estimate gives to each step's residuals."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..estimand.regimes import Options
from .adherence import Adherence
from .assignment import Assignment
from .balancing import Balance

# With fewer patients a column, the prognosis is largely the other patients' noise. Balancing it
# would cancel the second-order correction, which is made of the same sums.
_PATIENTS_PER_COLUMN = 10
# With fewer patients, a switch of treatment at a step is asked only of a regime's followers.
_FEW_SWITCHES = 10


@dataclass(frozen=True)
class StepWeights:
    """A regime's weights for the m patients who reach a step.

    Attributes
    ----------
    seen, stayed : ndarray of shape (m,)
        The weights of those who were seen after the decision, and of those who then went on. Nobody
        goes on from the last step, where `stayed` is None.
    change : ndarray of shape (m,)
        The weights before the decision, less `seen`.
    """

    seen: np.ndarray
    stayed: np.ndarray | None
    change: np.ndarray


class Weights:
    """A regime's weights along the training cohort, which `advance` a step at a time.

    Parameters
    ----------
    adherence : Adherence
    population : ndarray of shape (n,)
        Flags the patients whose mean outcome is wanted.
    max_weight : float
    balance_from : float
        How many steps have inverse probability weights, before balancing takes over. It also does
        wherever a regime has no density ratio.
    prognosis : dict of ndarray
        As in `StepFit`, by step. Effects tend to grow with it.

    Attributes
    ----------
    clipped, lost : ndarray of shape (steps,)
        How many weights were cut to `max_weight`, and the share that was then missing.
    """

    def __init__(
        self,
        adherence: Adherence,
        population: np.ndarray,
        max_weight: float,
        balance_from: float,
        prognosis: dict[int, np.ndarray],
    ) -> None:
        self.adherence, self.max_weight = adherence, max_weight
        self._balance_from, self._prognosis = balance_from, prognosis
        self.clipped, self.lost = np.zeros((2, len(adherence.regime.steps)))
        self._carried = population.astype(float)
        self._mass = adherence.assignment.cohort.weights @ self._carried

    def advance(self, step: int, balance: Balance) -> StepWeights:
        """Return the weights at `step`, which is the regime's next."""
        assignment, regime = self.adherence.assignment, self.adherence.regime
        stage, decision = assignment.stage(step), self.adherence.decisions[step]
        status, position, last = assignment.cohort.status, step - regime.start, step == regime.end
        size, rows, before = stage.weights, stage.rows, self._carried[stage.patients]
        if decision.ratio is None or position >= self._balance_from:
            suspects = self.adherence.signature(step)
            if len(stage) >= _PATIENTS_PER_COLUMN * assignment.cohort.panel.shape[2]:
                suspects = np.column_stack([suspects, self._prognosis[step]])
            options = _within_reach(assignment, step, decision.options, decision.eligible)
            weight = before + balance.change(before, options, suspects)
        else:
            weight = before * decision.ratio
        is_seen = assignment.is_seen(step, last)
        seen = self._tame(weight * is_seen / assignment.seen(step, last), size, position)
        change = before * self._mass / max(size @ before, 1e-9) - seen
        if last:
            return StepWeights(seen, None, change)
        goes_on = is_seen & ~status.ended[rows] & ~status.censored_after[rows]
        self._mass = size @ (seen * ~status.ended[rows])
        stayed = seen * goes_on
        if status.censored_after[rows].any():
            stayed = self._tame(stayed / assignment.stays(step), size, position)
        # Those who have yet to enter keep in step with those who went on.
        drift = size @ stayed / total if (total := size @ (weight * goes_on)) > 0 else 1.0
        self._carried[stage.patients] = np.where(is_seen, stayed, weight * drift)
        return StepWeights(seen, stayed, change)

    def _tame(self, weight: np.ndarray, size: np.ndarray, position: int) -> np.ndarray:
        """Clip weights, and normalise them to the total that they stand for (Hajek)."""
        mass = self._mass
        if clipped := np.count_nonzero(np.abs(weight) > self.max_weight):
            weight = weight.clip(-self.max_weight, self.max_weight)
            self.clipped[position] += clipped
            self.lost[position] = max(self.lost[position], 1 - size @ weight / max(mass, 1e-9))
        total = size @ np.abs(weight)
        return weight + np.abs(weight) * (mass - size @ weight) / total if total else weight


def forwards(weights: list[Weights]) -> Iterator[tuple[int, list[StepWeights]]]:
    """Yield each step with its weights. Regimes move together, so that they share a `Balance`."""
    adherence = weights[0].adherence
    for step in adherence.regime.steps:
        balance = Balance(adherence.assignment, step)
        found = [each.advance(step, balance) for each in weights]
        del balance  # Its axes are large.
        yield step, found


def reachable_options(adherence: Adherence) -> dict[int, Options]:
    """Return a regime's options by step, but their own treatment for those who cannot rejoin it.

    So no regression is asked about a combination that nobody had.
    """
    return {
        step: _within_reach(adherence.assignment, step, decision.options, decision.eligible)
        for step, decision in adherence.decisions.items()
    }


def _within_reach(
    assignment: Assignment, step: int, options: Options, eligible: np.ndarray
) -> Options:
    """Leave to practice those who have left a regime, where hardly anybody switched back to it."""
    if eligible.all():
        return options
    stage, found = assignment.stage(step), []
    for planned, share in options:
        out_of_reach = np.zeros(len(stage), dtype=bool)
        for j, values in enumerate(assignment.values):
            if values is not None:
                before, given, wanted = (
                    np.searchsorted(values, part[:, j]).clip(max=len(values) - 1)
                    for part in (stage.previous, stage.treatments, planned)
                )
                counts = np.bincount(before * len(values) + given, minlength=len(values) ** 2)
                rare = counts[before * len(values) + wanted] < _FEW_SWITCHES
                # Among few patients every switch is rare, but one that others make is not unseen.
                stays = counts[before * len(values) + before]
                out_of_reach |= rare & (
                    counts[before * len(values) + wanted] < stays / _FEW_SWITCHES
                )
        if (out_of_reach := out_of_reach & ~eligible).any():
            planned = np.where(out_of_reach[:, None], stage.treatments, planned)
        found.append((planned, share))
    return found
