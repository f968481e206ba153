"""The propensity model: the distribution of a step's treatments, given the history."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data import History
from ..data.arrays import as_floats
from ..estimand.regimes import Options
from ..features.history import HistoryFeatures
from .learners import Learner
from .stages import Situation, Stage

LEAST_PROBABILITY = 1e-6
# A continuous dose stands for this many quantiles, and a step for at most this many combinations.
_QUANTILES, MOST_SCENARIOS = (np.arange(7) + 0.5) / 7, 64
# A dose is unusual for a patient if its residual lies beyond this share of either tail.
_TAIL = 0.002
# The share of patients at the lowest dose from which that is a mass of its own.
_LEAST_MASS = 0.05


@dataclass(frozen=True)
class Conditional:
    """One treatment's distribution, given the history and the step's earlier treatments.

    Attributes
    ----------
    atoms : ndarray of shape (L,)
        The values with a probability of their own. A continuous dose may have one: its lowest.
    choices : list of regressions
        The probability of passing over each atom in turn: a continuation-ratio model.
    dose : regression or None
        The mean of a continuous dose that is no atom.
    residuals : ndarray
        Quantiles of its errors: the lowest usual one, the `_QUANTILES`, and the highest.
    settled : dict
        For each previous value after which this treatment never varied, the value that followed.
    """

    atoms: np.ndarray
    choices: list[Any]
    dose: Any
    residuals: np.ndarray
    settled: dict[float, float]

    def probabilities(self, situation: Situation, given: np.ndarray, j: int) -> np.ndarray:
        """Return the probability of each atom, and last that of any other value, (m, L + 1)."""
        found, left = np.zeros((len(situation), len(self.atoms) + 1)), 1.0
        for column, model in zip(found.T, self.choices, strict=False):
            passed = _mean(model, situation, given)
            passed = passed.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
            column[:], left = left * (1 - passed), left * passed
        found[:, len(self.choices)] = left
        for before, after in self.settled.items():
            found[situation.previous[:, j] == before] = np.append(self.atoms == after, 0)
        return found


@dataclass(frozen=True)
class Propensity:
    """The joint distribution of k treatments at one step, as a product of conditionals.

    As fitted, it gives held-out answers for its own stage. `for_new_patients` holds no patient.
    """

    features: HistoryFeatures
    conditionals: list[Conditional]

    @classmethod
    def fit(
        cls, stage: Stage, features: HistoryFeatures, learner: Learner, discrete: list[bool]
    ) -> "Propensity":
        """Fit each treatment in turn; `discrete` flags those that take only a few values."""
        model = cls(features, [])
        for j, few in enumerate(discrete):
            given = model._given(stage, stage.treatments, j)
            model.conditionals.append(_fit_conditional(stage, given, j, few, learner))
        return model

    def for_new_patients(self) -> "Propensity":
        """Return the model without its held-out predictions."""
        return self._with(lambda fitted: fitted.model)

    def as_feature(self) -> "Propensity":
        """Return the model whose answers for its own stage other models may read."""
        return self._with(lambda fitted: fitted.as_feature)

    def _with(self, form: Callable[[Any], Any]) -> "Propensity":
        changed = [
            replace(c, choices=[*map(form, c.choices)], dose=c.dose and form(c.dose))
            for c in self.conditionals
        ]
        return replace(self, conditionals=changed)

    def _given(self, situation: Situation, treatments: np.ndarray, j: int) -> np.ndarray:
        return np.hstack([*map(self.features.regressors, (situation.previous, treatments[:, :j]))])

    def chances(self, situation: Situation, treatments: np.ndarray) -> np.ndarray:
        """Return the probability of each of these treatments given those before it, (m, k).

        A continuous dose counts as 1 if it is usual for such a patient, and otherwise as 0.
        """
        chances = np.empty(treatments.shape)
        for j, (model, value) in enumerate(zip(self.conditionals, treatments.T, strict=True)):
            given = self._given(situation, treatments, j)
            each = model.probabilities(situation, given, j)
            is_atom = value[:, None] == model.atoms
            chances[:, j] = (each[:, :-1] * is_atom).sum(axis=1)
            if model.dose is not None:
                error = value - _mean(model.dose, situation, given)
                usual = (error >= model.residuals[0]) & (error <= model.residuals[-1])
                chances[:, j] += each[:, -1] * (usual & ~is_atom.any(axis=1))
        return chances

    def scenarios(self, situation: Situation) -> Options:
        """Return the treatments (m, k) that practice may give, with their probabilities (m,)."""
        m = len(situation)
        found = [(np.empty((m, 0)), np.ones(m))]
        for j, model in enumerate(self.conditionals):
            grown, family = [], self.features.families[j]
            for earlier, share in found:
                given = self._given(situation, earlier, j)
                *each, rest = model.probabilities(situation, given, j).T
                values = [np.full(m, atom) for atom in model.atoms]
                if model.dose is not None:
                    mean = _mean(model.dose, situation, given)
                    values += [family.clip(mean + error) for error in model.residuals[1:-1]]
                    each += [rest / len(_QUANTILES)] * len(_QUANTILES)
                grown += [
                    (np.column_stack([earlier, value]), share * chance)
                    for value, chance in zip(values, each, strict=True)
                ]
            found = _likeliest(grown)
        return found

    def strata(self, situation: Situation) -> np.ndarray:
        """Number the patients by which of their treatments the step before has settled, (m,)."""
        codes = np.zeros(len(situation), dtype=int)
        for model, previous in zip(self.conditionals, situation.previous.T, strict=True):
            codes *= len(model.settled) + 1
            for number, before in enumerate(model.settled, 1):
                codes += number * (previous == before)
        return codes


def _mean(model: Any, situation: Situation, given: np.ndarray) -> np.ndarray:
    """Predict (m,). What was held out for the same treatments is known without the design."""
    if hasattr(model, "given") and np.array_equal(model.given, given):
        return model.factual
    return model.predict(situation.design, given)


def _likeliest(scenarios: Options) -> Options:
    """Keep each patient's likeliest scenarios, if there are too many."""
    if len(scenarios) <= MOST_SCENARIOS:
        return scenarios
    treatments, shares = (np.stack(part) for part in zip(*scenarios, strict=True))
    order, patients = np.argsort(-shares, axis=0)[:MOST_SCENARIOS], np.arange(shares.shape[1])
    shares = shares[order, patients]
    return list(zip(treatments[order, patients], shares / shares.sum(axis=0), strict=True))


def _fit_conditional(
    stage: Stage, given: np.ndarray, j: int, few: bool, learner: Learner
) -> Conditional:
    value, previous = stage.treatments[:, j], stage.previous[:, j]
    atoms, settled = np.unique(value), {}
    if few := few or len(atoms) == 1:
        for before in np.unique(previous).tolist():
            if np.ptp(after := value[previous == before]) == 0:
                settled[before] = float(after[0])
    else:
        atoms = atoms[: int(np.mean(value == atoms[0]) > _LEAST_MASS)]
    undecided, choices = ~np.isin(previous, list(settled)), []

    def fit(y: np.ndarray, learner: Learner, probability: bool) -> Any:
        target = np.where(undecided, y, np.nan)
        data = stage.design, given, target, stage.weights, stage.groups
        return learner.cross_fit(*data, probability=probability)

    for atom in atoms[: len(atoms) - few]:
        if not undecided.any():
            break
        choices.append(fit(value != atom, learner, True))
        undecided &= value != atom
    if few:
        return Conditional(atoms, choices, None, np.empty(0), settled)
    dose = fit(value, replace(learner, model=None), False)
    errors = np.quantile((value - dose.factual)[undecided], [_TAIL, *_QUANTILES, 1 - _TAIL])
    return Conditional(atoms, choices, dose, errors, settled)


@dataclass(frozen=True)
class KnownPropensity:
    """Probabilities of binary treatments that the study's design fixed, in place of a model.

    They are read from the histories whenever needed, so no split or resampling can misalign them.

    Attributes
    ----------
    source : float, str, a sequence of k of those, or callable
        A constant, the name of a column, or a function of a `History`.
    decides : bool
        False at a step at which no treatment is decided: before the first, or after an only one.
    """

    source: Any
    decides: bool = True

    def for_new_patients(self) -> "KnownPropensity":
        """Return itself, as it holds no patient."""
        return self

    as_feature = for_new_patients

    def treated(self, situation: Situation) -> np.ndarray:
        """Return the probability of being given each treatment, shape (m, k)."""
        if not self.decides:
            return situation.previous
        return self._read(History(situation.history()), situation.previous.shape[1])

    def chances(self, situation: Situation, treatments: np.ndarray) -> np.ndarray:
        """As in `Propensity`."""
        treated = self.treated(situation)
        return np.where(treatments == 1, treated, 1 - treated)

    def scenarios(self, situation: Situation) -> Options:
        """As in `Propensity`."""
        found = [(np.empty((len(situation), 0)), np.ones(len(situation)))]
        for chance in self.treated(situation).T:
            found = _likeliest(
                [
                    (np.pad(earlier, ((0, 0), (0, 1)), constant_values=value), share * p)
                    for earlier, share in found
                    for value, p in enumerate((1 - chance, chance))
                ]
            )
        return found

    def strata(self, situation: Situation) -> np.ndarray:
        """As in `Propensity`."""
        return np.zeros(len(situation), dtype=int)

    def _read(self, history: History, k: int) -> np.ndarray:
        if callable(self.source):
            chances = as_floats(self.source(history), "The result of propensity")
            chances = chances[:, None] if chances.ndim == 1 else chances
        else:
            parts = self.source if np.ndim(self.source) else [self.source] * k
            if len(parts) != k:
                raise ValueError(
                    f"propensity has {len(parts)} entries for {k} treatment(s). Put values that "
                    "differ between patients in a column of X, and pass that column's name."
                )
            try:
                read = [history[p] if isinstance(p, str) else float(p) for p in parts]
            except KeyError as error:
                raise ValueError(f"propensity must name a column of X. {error.args[0]}") from None
            chances = np.column_stack([np.broadcast_to(column, len(history)) for column in read])
        if chances.shape not in ((), (len(history), 1), (len(history), k)):
            raise ValueError(
                f"propensity must return one probability a patient; got shape {chances.shape} for "
                f"{len(history)} patients."
            )
        return np.broadcast_to(chances, (len(history), k))
