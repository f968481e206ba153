"""The terms of the parametric models: the user's, by name, and the default candidates."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import combinations, product
from typing import Any

import numpy as np

from ...data.cohort import Cohort
from .memory import PAST_SCORES, Memory

_LONGEST_LAG = 50
_PAST = ("static", "mean", "first", "exposure", "recent exposure", "dose", "share", "recent dose")
_CLOCK = ("step", "step squared", "step 0", "step 1")

Term = tuple[int, ...]


@dataclass(frozen=True)
class Terms:
    """Products of slots of a state.

    Attributes
    ----------
    factors : list of tuple of int
    blocks : ndarray of shape (p,)
        Terms with the same number may be shrunk together.
    """

    factors: list[Term]
    blocks: np.ndarray

    @classmethod
    def of(cls, groups: Iterable[Iterable[Term]]) -> "Terms":
        """Join groups of terms, each of which becomes a block."""
        found = {term: block for block, group in enumerate(groups) for term in group}
        return cls(list(found), np.array(list(found.values()), dtype=int))

    def __getitem__(self, chosen: np.ndarray) -> "Terms":
        return Terms([self.factors[i] for i in chosen], self.blocks[chosen])

    def columns(self, state: np.ndarray) -> np.ndarray:
        """Evaluate the terms on states (slots, m), and return shape (m, p)."""
        values = state[np.array([term[0] for term in self.factors], dtype=int)]
        for row, term in zip(values, self.factors, strict=True):
            for slot in term[1:]:
                row *= state[slot]
        return values.T

    def single(self, *slots: np.ndarray) -> np.ndarray:
        """Flag the terms that are one of `slots` alone, shape (p,)."""
        wanted = set(np.concatenate([np.ravel(some) for some in slots]).tolist())
        return np.array([len(t) == 1 and t[0] in wanted for t in self.factors], dtype=bool)

    def count(self, slots: np.ndarray) -> np.ndarray:
        """Return how many of each term's factors are among `slots`, shape (p,)."""
        wanted = set(slots.tolist())
        return np.array([sum(slot in wanted for slot in t) for t in self.factors], dtype=int)


def _alone(slots: np.ndarray) -> list[Term]:
    return [(slot,) for slot in slots.ravel().tolist()]


def _crossed(left: np.ndarray, right: np.ndarray) -> list[Term]:
    return list(product(left.tolist(), right.tolist()))


def _history(memory: Memory) -> list[list[Term]]:
    slots = memory.slots
    groups = [_alone(slots["chart"])]
    if memory.features.depth == 0:
        return [*groups, _alone(slots["static"])]
    groups += [_alone(slots[name]) for name in (*_PAST, "treatment lags", *PAST_SCORES)]
    groups += [_alone(lag) for lag in slots["chart lags"]]
    return [*groups, _alone(np.concatenate([slots[name] for name in _CLOCK]))]


def _modified(memory: Memory, given: np.ndarray, chart: np.ndarray) -> list[list[Term]]:
    """Return the products by which the history may change the effect of treatments `given`."""
    slots = memory.slots
    groups = [_crossed(given, by) for by in (chart, slots["static"], slots["step"])]
    return [*groups, list(combinations(given.tolist(), 2))]


def treatment_candidates(memory: Memory) -> Terms:
    """Return the default candidates of the treatment model."""
    slots = memory.slots
    habit = _crossed(slots["treatment lags"][0], np.append(slots["chart"], slots["step"]))
    return Terms.of([*_history(memory), _alone(slots["treatment"]), habit])


def outcome_candidates(memory: Memory) -> Terms:
    """Return the default candidates of the models of what follows a decision."""
    slots = memory.slots
    groups = [*_history(memory), *(_alone(slots[name]) for name in ("treatment", "score"))]
    groups += [_alone(slots["own outcome"]), *_modified(memory, slots["treatment"], slots["chart"])]
    if memory.features.depth:
        groups += [_crossed(slots["dose"], slots[name]) for name in ("static", "first")]
        groups += [_crossed(slots["step 0"], slots["chart"])]
    return Terms.of(groups)


def covariate_candidates(memory: Memory) -> Terms:
    """Return the default candidates of the models of the next chart."""
    slots = memory.slots
    given, chart = slots["treatment lags"][0], slots["chart lags"][0]
    opening = _crossed(slots["step 1"], chart)
    return Terms.of([*_history(memory), *_modified(memory, given, chart), opening])


def check_term_lists(covariates: Any, treatment: Any, outcome: Any) -> int:
    """Check the form of the user's terms, and return the longest lag that they ask for."""
    if covariates is not None and not isinstance(covariates, Mapping):
        raise TypeError(
            f"covariate_terms must be a dict from columns to lists of terms, got {covariates!r}."
        )
    lists = {f"covariate_terms[{name!r}]": terms for name, terms in (covariates or {}).items()}
    lags = [0]
    for argument, terms in {
        **lists,
        "treatment_terms": treatment,
        "outcome_terms": outcome,
    }.items():
        if terms is None:
            continue
        if not isinstance(terms, list | tuple) or not all(isinstance(t, str) for t in terms):
            raise TypeError(
                f"{argument} must be a list of terms, such as ['x0', 'lag(x0)'], got {terms!r}."
            )
        lags += [int(lag) for term in terms for lag in re.findall(r"\blag(\d+)\(", term)]
    if max(lags) > _LONGEST_LAG:
        raise ValueError(f"A term asks for lag {max(lags)}, but the longest is {_LONGEST_LAG}.")
    return max(lags)


class Vocabulary:
    """The names that the user's terms are made of.

    Attributes
    ----------
    columns : dict of str to list of int
        The chart columns of each time-varying covariate: several for a text column's levels.
    """

    def __init__(self, cohort: Cohort, memory: Memory) -> None:
        schema, panel, slots = cohort.schema, cohort.panel, memory.slots
        self._slots: dict[str, np.ndarray] = {}

        def grouped(names: tuple[str, ...]) -> dict[str, list[int]]:
            home = {f"{c}={level}": c for c, found in schema.categories.items() for level in found}
            groups: dict[str, list[int]] = {}
            for position, name in enumerate(names):
                groups.setdefault(home.get(name, name), []).append(position)
            return groups

        def add(pattern: str, names: Mapping[str, list[int]], kind: np.ndarray) -> None:
            for name, positions in names.items():
                self._slots.setdefault(pattern.replace("_", name), kind[positions])

        chart_names = panel.feature_names + ("log gap",) * memory.irregular
        self.columns = grouped(chart_names)
        chart = {**{name: [j] for j, name in enumerate(chart_names)}, **self.columns}
        static = {name: [j] for j, name in enumerate(panel.static_names)}
        given = {name: [j] for j, name in enumerate(schema.treatment_names)}
        add("_", given, slots["treatment"])
        add("_", {**static, **grouped(panel.static_names)}, slots["static"])
        for pattern, kind in {"_": "chart", "mean(_)": "mean", "first(_)": "first"}.items():
            add(pattern, chart, slots[kind])
        for pattern, kind in {"sum(_)": "dose", "mean(_)": "share"}.items():
            add(pattern, given, slots[kind])
        for names, lags in ((chart, slots["chart lags"]), (given, slots["treatment lags"])):
            add("lag(_)", names, lags[0])
            for lag, kind in enumerate(lags, 1):
                add(f"lag{lag}(_)", names, kind)
        add("_", {"step": [0]}, slots["step"])

    def read(self, texts: Iterable[str], argument: str, unknown_yet: np.ndarray) -> Terms:
        """Return the terms that `texts` name. They may not use the slots `unknown_yet`."""
        factors: list[Term] = []
        for text in texts:
            names = [text] if text in self._slots else [part.strip() for part in text.split("*")]
            for name in names:
                if name not in self._slots:
                    close = get_close_matches(name, self._slots, n=3)
                    raise ValueError(
                        f"{argument} has the unknown term {name!r}. A term is a column, a "
                        "treatment, step, lag(name), lag2(name), mean(name), first(column), "
                        "sum(treatment), or a product such as 'a * b'."
                        + (f" Similar: {close}." if close else "")
                    )
                if np.isin(self._slots[name], unknown_yet).any():
                    raise ValueError(
                        f"{argument} uses {name!r}, which is not yet known at that point of a "
                        "step: covariates come in the order of covariate_terms, and then the "
                        f"treatment. Use 'lag({name})', or change the order."
                    )
            factors += product(*(self._slots[name].tolist() for name in names))
        return Terms.of([factors])
