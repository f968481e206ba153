"""The models that draw the next chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr

from ...data import Panel
from .equations import Equation, Fitter
from .memory import Memory
from .terms import Terms, Vocabulary, covariate_candidates


@dataclass(frozen=True)
class Covariate:
    """One covariate: normal, binary, or categorical as a choice for each level but the last.

    Attributes
    ----------
    columns : list of int
        Its chart columns.
    equations : list of Equation
    levels : ndarray of shape (2, columns), or None if normal
        The standardised values for "no" and "yes".
    """

    columns: list[int]
    equations: list[Equation]
    levels: np.ndarray | None

    def draw(self, memory: Memory, state: np.ndarray, shocks: np.ndarray) -> None:
        """Chart new values, from standard normal shocks of shape (chart columns, paths)."""
        chart = memory.view(state, "chart")
        if self.levels is None:
            (j,), (equation,) = self.columns, self.equations
            chart[j] = equation.mean(state) + equation.noise * shocks[j]
            return
        undecided = np.ones(state.shape[1], dtype=bool)
        for position, j in enumerate(self.columns):
            yes = undecided
            if position < len(self.equations):
                yes = undecided & (ndtr(shocks[j]) < self.equations[position].mean(state))
            chart[j], undecided = self.levels[yes.astype(int), position], undecided & ~yes


def read_covariate_terms(
    memory: Memory, vocabulary: Vocabulary, asked: Mapping[str, Sequence[str]]
) -> dict[str, tuple[Terms | None, np.ndarray]]:
    """Return, in the order of drawing, each covariate's own terms and the slots not yet known."""
    drawn = {n: c for n, c in vocabulary.columns.items() if c != [memory.outcome_column]}
    for name in [name for name in asked if name not in drawn][:1]:
        raise ValueError(
            f"covariate_terms has {name!r}, but the time-varying covariates are {list(drawn)}. "
            "Static columns need no model, and a per-step outcome follows outcome_terms."
        )
    # The gap comes first where it can, as the time that passed shapes the new chart.
    rest = sorted((name for name in drawn if name not in asked), key=lambda n: n != "log gap")
    order, found = [*asked, *rest], {}
    for position, name in enumerate(order):
        pending = memory.slots["chart"][[j for later in order[position:] for j in drawn[later]]]
        pending = np.append(pending, memory.slots["treatment"])
        argument, texts = f"covariate_terms[{name!r}]", asked.get(name)
        found[name] = None if texts is None else vocabulary.read(texts, argument, pending), pending
    return found


def fit_covariates(
    memory: Memory,
    vocabulary: Vocabulary,
    wanted: dict[str, tuple[Terms | None, np.ndarray]],
    panel: Panel,
    state: np.ndarray,
) -> list[Covariate]:
    """Fit the covariates that ever change, on states (slots, m) from step 1 on."""
    slots, scaling, covariates = memory.slots, memory.features.chart, []
    default = cache(lambda: Fitter(covariate_candidates(memory), state))
    for name, (terms, pending) in wanted.items():
        columns = vocabulary.columns[name]
        now, own_lag = state[slots["chart"][columns]], slots["chart lags"][0, columns]
        if np.array_equal(now, state[own_lag]):
            continue
        fitter, kept = default() if terms is None else Fitter(terms, state), None
        if terms is None:
            past = (slots[kind] for kind in ("last score", "recent dose", "recent score"))
            kept = fitter.terms.single(own_lag, slots["treatment lags"][0], *past)
        allowed = fitter.terms.count(pending) == 0
        raw = _two_values(panel, columns) if columns[0] < memory.n_columns else None
        if raw is None:
            covariates.append(Covariate(columns, [fitter.fit(now[0], False, kept, allowed)], None))
            continue
        scale, mean = scaling.scale[columns], scaling.mean[columns]
        values = now.T * np.where(np.isinf(scale), 0, scale) + mean
        yes = ((values - raw[0]) / (raw[1] - raw[0])).round(9).clip(0, 1).T
        equations = [
            fitter.fit(yes[level], True, kept, allowed, yes[:level].sum(axis=0) < 0.999)
            for level in range(max(len(columns) - 1, 1))
        ]
        covariates.append(Covariate(columns, equations, (raw[:, None] - mean) / scale))
    return covariates


def _two_values(panel: Panel, columns: list[int]) -> np.ndarray | None:
    """Return the two values that the columns take, or None if there are more."""
    if len(columns) > 1:
        return np.array([0.0, 1.0])
    column = panel.values[:, columns[0]]
    ends = np.array([np.nanmin(column), np.nanmax(column)], dtype=float)
    return ends if (np.isin(column, ends) | np.isnan(column)).all() else None
