"""The dictionary of the default regression: columns, splines of them, and their products."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..data import ragged
from ..features.design import Design, column_scales
from ..features.matrices import LazyMatrix, Matrix

# Functions of a standardised variable less a knot. They are written out, and not taken from
# scikit-learn's SplineTransformer, because a fit evaluates only the few that it has chosen.
SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda u: u,
    "hinge": lambda u: np.maximum(u, 0),
    "valley": lambda u: np.sqrt(1 + 4 * u * u),
    "sigmoid": lambda u: np.tanh(2 * u),
    "square": lambda u: np.minimum(u * u, 25),
    "step": lambda u: (u > 0).astype(u.dtype),
}
# Variables with negative numbers are combinations of columns. The index is the linear predictor
# of a first fit, as in projection pursuit. Those below it are hints: for each treatment, how a
# similar regression found its effect to vary.
INDEX, FIRST_HINT = -1, -2


class Factor(NamedTuple):
    """A shape of one variable. The design's columns are numbered first, then the treatments."""

    variable: int
    shape: str = "linear"
    knot: float = 0.0


Term = tuple[Factor, ...]


@dataclass(frozen=True)
class Scaling:
    """How variables are standardised, and each combination's columns with their coefficients."""

    centre: np.ndarray
    spread: np.ndarray
    combinations: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    @classmethod
    def fit(cls, design: Design, treatments: np.ndarray) -> "Scaling":
        """Learn from histories (m, p) and treatments (m, q)."""
        centre, spread = np.hstack([design.scales, column_scales(treatments)])
        return cls(centre, np.where(spread > 0, spread, np.inf))


class Variables:
    """The standardised variables of some rows, on which terms are evaluated."""

    def __init__(self, design: Design, treatments: np.ndarray, scaling: Scaling) -> None:
        self._history, self._treatments = design.values.T, treatments.T.astype(np.float32)
        self.scaling = scaling
        self._factors: dict[Factor, np.ndarray] = {}

    def __len__(self) -> int:
        return self._history.shape[1]

    def of_rows(self, rows: slice | np.ndarray) -> "Variables":
        """Return the variables of some rows. What they work out is not kept here."""
        part = copy.copy(self)
        part._history, part._treatments = self._history[:, rows], self._treatments[:, rows]
        part._factors = {factor: values[rows] for factor, values in self._factors.items()}
        return part

    def standardised(self, variables: np.ndarray) -> np.ndarray:
        """Return columns of the design, or the index, as rows of shape (len(variables), m)."""
        values = self._history[variables]
        values -= self.scaling.centre[variables, None]
        values /= self.scaling.spread[variables, None]
        if INDEX in variables:
            values[variables == INDEX] = self[Factor(INDEX)]
        return values

    def lazily(self, variables: np.ndarray) -> LazyMatrix:
        """Return `standardised` as columns, shape (m, len(variables))."""
        shape = len(self), len(variables)
        return LazyMatrix(shape, lambda rows: self.of_rows(rows).standardised(variables).T)

    def __getitem__(self, factor: Factor) -> np.ndarray:
        if factor not in self._factors:
            self._factors[factor] = self._evaluate(*factor)
        return self._factors[factor]

    def _evaluate(self, variable: int, shape: str, knot: float) -> np.ndarray:
        if shape != "linear":
            return SHAPES[shape](self[Factor(variable)] - np.float32(knot))
        if variable < 0:
            columns, coef = self.scaling.combinations[variable]
            return (self.lazily(columns) @ coef).astype(np.float32)
        p = len(self._history)
        values = self._history[variable] if variable < p else self._treatments[variable - p]
        return (values - self.scaling.centre[variable]) / self.scaling.spread[variable]

    def combine(self, variable: int, slopes: np.ndarray) -> bool:
        """Define a variable by `slopes` (p,) on the design's columns, unless it would not vary."""
        columns = np.flatnonzero((slopes != 0) & np.isfinite(self.scaling.spread[: len(slopes)]))
        coef = slopes[columns] * self.scaling.spread[columns]
        values = self.lazily(columns) @ coef
        if not (spread := values.std()) > 1e-6 * np.abs(coef).sum():
            return False
        self.scaling.combinations[variable] = columns, coef / spread
        self._factors[Factor(variable)] = (values / spread).astype(np.float32)
        return True

    def matrix(self, terms: Sequence[Term], last: np.ndarray | None = None) -> Matrix:
        """Return the terms, and any `last` column (m,), as (m, columns). Many rows stay lazy."""
        for term in terms:
            for variable in (factor.variable for factor in term if factor.variable < 0):
                self[Factor(variable)]  # It reads many columns, so all chunks are to share it.
        matrix = _Terms(self, [*terms, *([] if last is None else [last])])
        return matrix if len(self) * matrix.shape[1] > ragged.CHUNK_CELLS else matrix[:]


class _Terms(LazyMatrix):
    """Columns that are terms, or given as arrays (m,). ``X[:, columns]`` selects some."""

    def __init__(self, variables: Variables, terms: list[Term | np.ndarray]) -> None:
        self.shape, self._variables, self._terms = (len(variables), len(terms)), variables, terms

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple):
            return _Terms(self._variables, [self._terms[j] for j in rows[1]])
        variables = self._variables.of_rows(rows)
        columns = np.empty((len(self._terms), len(variables)))
        for column, term in zip(columns, self._terms, strict=True):
            if isinstance(term, np.ndarray):
                column[:] = term[rows]
                continue
            column[:] = variables[term[0]]
            for factor in term[1:]:
                column *= variables[factor]
        return columns.T
