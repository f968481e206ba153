"""A per-step outcome in which each patient has their own level and response to treatment."""

from collections.abc import Iterator

import numpy as np

from ...data import ragged
from .equations import Equation, Fitter
from .memory import Memory

# Where the error of a ratio stops being proportional, in standard deviations of the outcome.
_FLOORS = (0.01, 0.001, 0.1, 1.0)
# The gains in log-likelihood a row that personal effects, and then the ratio scale, must bring.
_PERSONAL_GAIN, _RATIO_GAIN, _LEAST_GAIN = 0.01, 0.05, 15.0
_FEWEST_ROWS = 200
_ROUNDS, _EM_STEPS = 4, 10


class PersonalEquation:
    """A linear mixed model of the outcome, or of its ratio to the one before.

    Each patient has normal deviations in the intercept and in each treatment's coefficient, and
    on the ratio scale in that of the log outcome. Their past outcomes say what those are. A
    ratio's error has a proportional part and a constant one, `floor`.

    Parameters
    ----------
    memory : Memory
    common : Equation
        A fit on the same scale without personal effects, whose terms and prior are taken over.
    floor : float or None
        None for the outcome's own scale.
    state : ndarray of shape (slots, m)
    y : ndarray of shape (m,)
    lengths : ndarray of shape (n,)
        The number of those rows that each patient has; all above 0.
    """

    def __init__(
        self,
        memory: Memory,
        common: Equation,
        floor: float | None,
        state: np.ndarray,
        y: np.ndarray,
        lengths: np.ndarray,
    ) -> None:
        self.memory, self.common, self.floor = memory, common, floor
        shift, gain, spread = self._units(state)
        U = self._personal(state).T * (gain / spread)[:, None]
        Z = np.column_stack([U, self._shared(state) * (gain / spread)[:, None]])
        target, q, first = (y - shift) / spread, U.shape[1], ragged.first_rows(lengths)
        UZ = np.stack([np.add.reduceat(u[:, None] * Z, first) for u in U.T], axis=1)
        Uy, UU = np.add.reduceat(U * target[:, None], first), UZ[:, :, :q]
        ZZ, Zy, yy = Z.T @ Z, Z.T @ target, target @ target
        precision = np.append(np.full(q, 1 / (100 * yy / len(y))), 1 / common.fit.variance)

        # Maximum likelihood: generalised least squares in turn with steps of EM.
        noise = np.var(target) / 2
        covariance = np.diag(noise / 4 / np.maximum(np.mean(U**2, axis=0), 1e-6))
        for _ in range(_ROUNDS):
            linked = np.linalg.solve(UU + noise * np.linalg.inv(covariance), UZ)
            gram = ZZ - np.tensordot(UZ, linked, ((0, 1), (0, 1))) + np.diag(noise * precision)
            self.coef = np.linalg.solve(gram, Zy - np.tensordot(Uy, linked, 2))
            left, squares = Uy - UZ @ self.coef, np.sum((target - Z @ self.coef) ** 2)
            for _ in range(_EM_STEPS):
                unsure = np.linalg.inv(UU / noise + np.linalg.inv(covariance))
                own = (unsure @ left[:, :, None])[:, :, 0] / noise
                second = unsure + own[:, :, None] * own[:, None]
                noise = (squares - 2 * np.sum(own * left) + np.sum(UU * second)) / len(y)
                noise = max(noise, 1e-8 * yy / len(y))
                covariance = second.mean(axis=0) + 1e-8 * noise * np.eye(q)
        self.noise, self.covariance = float(np.sqrt(noise)), covariance

    def _units(self, state: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a, b and c of ``outcome = a + b * index + c * error``, each of shape (m,)."""
        if self.floor is None:
            ones = np.ones(state.shape[1])
            return ones * self.common.fit.level, ones, ones
        last = _last_outcome(self.memory, state)
        return last, last, np.hypot(last, self.floor)

    def _personal(self, state: np.ndarray) -> np.ndarray:
        """Return the terms whose coefficients differ between patients, shape (q, m)."""
        terms = [self.memory.view(state, name) for name in ("one", "treatment")]
        if self.floor is not None:
            size = _last_outcome(self.memory, state) + self.floor
            terms.append(np.log(size / self.memory.features.outcome.scale)[None])
        return np.concatenate(terms)

    def _shared(self, state: np.ndarray) -> np.ndarray:
        return self.common.terms.columns(state) - self.common.fit.centre

    def applies(self, state: np.ndarray) -> np.ndarray:
        """Flag the states that the model covers: a ratio needs an earlier outcome."""
        return (self.memory.view(state, "has outcome")[0] > 0) | (self.floor is None)

    def predict(self, state: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation (m,) under personal effects (q, m)."""
        shift, gain, spread = self._units(state)
        q = len(own)
        index = self._shared(state) @ self.coef[q:]
        index += np.sum(self._personal(state) * (own + self.coef[:q, None]), axis=0)
        return shift + gain * index, self.noise * spread

    def beliefs(
        self, state: np.ndarray, y: np.ndarray, lengths: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean (q, r) and covariance (r, q, q) of the personal effects at `rows`.

        `state` and `y`, with NaN where unknown, cover all rows. Only earlier ones count.
        """
        U = self._personal(state)
        mean, spread = self.predict(state, np.zeros_like(U))
        known = ~np.isnan(y) & self.applies(state)
        U = (U * known * self._units(state)[1] / spread).T
        surprise = np.where(known, y - mean, 0) / spread
        news = U[:, :, None] * np.column_stack([U, surprise])[:, None]
        earlier = ragged.previous(ragged.running_sum(news, lengths), lengths, 0.0)[rows]
        covariance = np.linalg.inv(earlier[:, :, :-1] + np.linalg.inv(self.covariance))
        return (covariance @ earlier[:, :, -1:])[:, :, 0].T, covariance

    def forecast(
        self, state: np.ndarray, y: np.ndarray, lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance (m,) of each outcome given the patient's earlier ones."""
        own, covariance = self.beliefs(state, y, lengths, np.arange(len(y)))
        mean, spread = self.predict(state, own)
        U = self._personal(state) * self._units(state)[1]
        return mean, spread**2 + np.einsum("im,mij,jm->m", U, covariance, U)


def _last_outcome(memory: Memory, state: np.ndarray) -> np.ndarray:
    return np.maximum(memory.view(state, "last outcome")[0], 0)


def choose_personal(
    memory: Memory,
    plain: Equation,
    candidates: Fitter,
    kept: np.ndarray,
    state: np.ndarray,
    y: np.ndarray,
    patients: np.ndarray,
) -> PersonalEquation | None:
    """Return the mixed model that forecasts y (m,) best, unless none clearly beats `plain`."""
    later = memory.view(state, "has outcome")[0] > 0
    if later.sum() < _FEWEST_ROWS or plain.noise < 1e-6 * y.std():
        return None
    lengths = np.unique(patients, return_counts=True)[1]

    def judge(mean: np.ndarray, variance: np.ndarray | float) -> tuple[float, float]:
        squares = (y - mean) ** 2
        return -np.sum((squares / variance + np.log(variance))[later]) / 2, squares[later].sum()

    def ratios() -> Iterator[PersonalEquation]:
        rows, outcomes = state[:, later], y[later]
        last, floors = _last_outcome(memory, rows), memory.features.outcome.scale * _FLOORS
        if y.min() < 0 or np.mean(last > 0) < 0.9:
            return
        change = (outcomes - last) / np.where(last > 0, last, np.inf)
        weight = (last / np.hypot(last, floors[0])) ** 2
        common = Fitter(candidates.terms, rows, weight).fit(change, False, kept)
        counts = np.unique(patients[later], return_counts=True)[1]
        for floor in floors:
            yield PersonalEquation(memory, common, floor, rows, outcomes, counts)

    best, (fit, error) = None, judge(plain.mean(state), plain.noise**2)
    level = PersonalEquation(memory, plain, None, state, y, lengths)
    for models, gain in (([level], _PERSONAL_GAIN), (ratios(), _RATIO_GAIN)):
        fit_to_beat, error_to_beat = fit + gain * later.sum() + _LEAST_GAIN, error
        for model in models:
            its_fit, its_error = judge(*model.forecast(state, y, lengths))
            if its_fit > fit_to_beat and its_error < error_to_beat:
                best, fit, error, fit_to_beat = model, its_fit, its_error, its_fit
    return best
