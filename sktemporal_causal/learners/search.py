"""Score tests that find, in a dictionary too large to fit, the terms that residuals ask for."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..data import ragged
from .terms import SHAPES, Factor, Term, Variables

_KNOTS = np.array([0.05, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95])
_PROBES = ("valley", "sigmoid")
# The most that one search offers of each kind, for each multiplier.
_MOST_COLUMNS, _MOST_CURVES, _MOST_PRODUCTS, _MOST_ADDITIVE = 50, 6, 16, 40
# A variable with no more values than this gets a step between each two, and no spline.
FEW_VALUES = 8
# The effective number of patients that a term's coefficient must rest on, by Kish's formula.
_LEAST_SUPPORT = 10
# A test makes many quick passes over its candidates, so they should stay in the nearest cache.
_CELLS_AT_ONCE = 100_000


@dataclass(frozen=True)
class Block:
    """Terms that may be shrunk together, and the log of the number they were picked from."""

    terms: tuple[Term, ...]
    price: float = 0.0


def spline(variable: int, values: np.ndarray, shapes: tuple[str, ...]) -> list[Factor]:
    """Return a basis for curves of a variable, from its standardised values (m,)."""
    distinct = np.unique(values)
    between = ((distinct[1:] + distinct[:-1]) / 2).tolist()
    if len(distinct) <= FEW_VALUES:
        return [Factor(variable, "step", knot) for knot in between]
    knots = np.unique(np.quantile(values, _KNOTS)).tolist()
    basis = [Factor(variable, shape, knot) for shape in shapes for knot in knots]
    basis += [Factor(variable, "square"), Factor(variable, "valley")]
    # A mass at the lowest value, as of a dose of 0 or a detection limit, may be a kind of its own.
    has_mass = np.mean(values == distinct[0]) > _KNOTS[0]
    return basis + [Factor(variable, "step", between[0])] * bool(has_mass)


class Search:
    """Robust score tests of terms times each multiplier, which is 1 or a function of treatment.

    Parameters
    ----------
    variables : Variables
    multipliers : list of Term
    residual : ndarray of shape (m,)
    """

    def __init__(self, variables: Variables, multipliers: list[Term], residual: np.ndarray) -> None:
        self.variables, self.multipliers = variables, [(), *multipliers]
        factors = variables.matrix(multipliers)[:].T
        signals = np.vstack([residual, residual * (factors - factors.mean(axis=1, keepdims=True))])
        signals -= signals.mean(axis=1, keepdims=True)
        self.signals = (signals / residual.std()).astype(np.float32)
        self._squares = self.signals**2

    def _in_parts(self, columns: np.ndarray) -> Iterator[np.ndarray]:
        """Yield a few standardised columns at a time, as rows of shape (c, m)."""
        parts = ragged.chunks(np.full(len(columns), len(self.variables)), _CELLS_AT_ONCE)
        return (self.variables.standardised(columns[part]) for part in parts)

    def _chi_squared(self, centred: np.ndarray) -> np.ndarray:
        """Test candidates (c, m) with every multiplier, shape (multipliers, c)."""
        return (self.signals @ centred.T) ** 2 / (self._squares @ (centred**2).T + 1e-3)

    def columns(self, columns: np.ndarray, modifiers: np.ndarray) -> list[Block]:
        """Find single columns, and those among them that `modifiers` flags times a treatment."""
        scores = np.hstack([*map(self._chi_squared, self._in_parts(columns))])
        scores[1:] *= modifiers
        # A column that others partly explain scores too low, so the bar is left to the evidence.
        return [
            Block(((Factor(int(columns[j])), *multiplier),), np.log(len(columns)))
            for multiplier, score in zip(self.multipliers, scores, strict=True)
            for j in _clear(score, len(columns) / 100, _MOST_COLUMNS)
        ]

    def curves(self, columns: np.ndarray) -> list[Block]:
        """Find columns with a clear curve, and weak curves of many that are clear together."""
        scores = np.concatenate([*map(self._probe, self._in_parts(columns))], axis=2)
        found = []
        for multiplier, signal, score in zip(
            self.multipliers, self.signals, scores.max(axis=0), strict=True
        ):
            for j in _clear(score, len(_PROBES) * len(columns), _MOST_CURVES):
                basis = self._curve(int(columns[j]), signal)
                basis = [factor for factor in basis if self._is_supported(factor, multiplier)]
                found.append(Block(tuple((factor, *multiplier) for factor in basis)))
        for shape, score in zip(_PROBES, scores[:, 0, :_MOST_ADDITIVE], strict=True):
            if score.sum() > len(score) + 2 * np.sqrt(2 * len(score)):
                weak = columns[:_MOST_ADDITIVE].tolist()
                found.append(Block(tuple((Factor(column, shape),) for column in weak)))
        return found

    def _is_supported(self, factor: Factor, multiplier: Term) -> bool:
        """Tell whether enough patients show how a factor modifies an effect.

        In a tail where nearly all are treated, the few others would set the effect for all of it.
        """
        if not multiplier:
            return True
        X = self.variables.matrix([(factor,), multiplier, (factor, *multiplier)])[:]
        X -= X.mean(axis=0)
        gram = X.T @ X
        leverage = (X[:, 2] - X[:, :2] @ np.linalg.lstsq(gram[:2, :2], gram[:2, 2])[0]) ** 2
        return bool(leverage.sum() ** 2 > _LEAST_SUPPORT * leverage @ leverage)

    def _probe(self, u: np.ndarray) -> np.ndarray:
        """Test each probe of variables (c, m) beyond their lines, shape (probes, signals, c)."""
        u = u.clip(-4, 4)
        u -= u.mean(axis=1, keepdims=True)
        scores, size = np.empty((len(_PROBES), len(self.signals), len(u))), np.vecdot(u, u) + 1e-6
        for score, shape in zip(scores, _PROBES, strict=True):
            curve = SHAPES[shape](u)
            curve -= curve.mean(axis=1, keepdims=True)
            curve -= u * (np.vecdot(curve, u) / size)[:, None]
            score[:] = self._chi_squared(curve)
        return scores

    def _curve(self, column: int, signal: np.ndarray) -> list[Factor]:
        """Return a spline, and a jump at the threshold that best explains the signal."""
        values = self.variables[Factor(column)]
        basis = spline(column, values, ("hinge", "sigmoid"))
        order, m = np.argsort(values), len(values)
        ranked, below = values[order].astype(float), np.arange(1, m)
        # The straight line is in the model already, so only the rest of a jump counts.
        linear = np.cumsum(ranked - ranked.mean())[:-1] ** 2 / (m * ranked.var())
        information = np.maximum(below * (m - below) / m - linear, 0) + 1
        gain = np.cumsum(signal[order])[:-1] ** 2 / information * (np.diff(ranked) > 1e-4)
        return [*basis, Factor(column, "step", float(ranked[gain.argmax() :][:2].mean()))]

    def products(self, columns: np.ndarray) -> list[Block]:
        """Find pairs of columns that interact."""
        values, found, p = self.variables.lazily(columns), [], len(columns)
        sums, spreads = np.zeros((2, len(self.signals), p, p))
        for rows in ragged.row_chunks(values):
            u = values[rows].T.clip(-4, 4)
            squared = u * u
            for j, signal in enumerate(self.signals[:, rows]):
                sums[j] += (u * signal) @ u.T
                weighted = squared * signal
                spreads[j] += weighted @ weighted.T
        scores = np.triu(sums**2 / (spreads + 1e-3), 1)
        for multiplier, score in zip(self.multipliers, scores, strict=True):
            for pair in _clear(score.ravel(), p * p / 2, _MOST_PRODUCTS):
                factors = (Factor(int(columns[j])) for j in divmod(pair, p))
                found.append(Block(((*factors, *multiplier),)))
        return found


def _clear(chi_squared: np.ndarray, n_tests: float, most: int) -> list[int]:
    """Return the best tests that pass a Bonferroni bar, which chance passes once in 50 times."""
    found = np.flatnonzero(chi_squared > 2 * np.log(max(n_tests, 1)) + 5)
    return found[np.argsort(-chi_squared[found], kind="stable")[:most]].tolist()
