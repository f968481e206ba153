"""A regime over given steps: static values, a dynamic rule, or a policy for each treatment."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from hashlib import blake2b
from itertools import product
from math import prod
from typing import Any

import numpy as np

from ..data import History, Panel
from ..data.arrays import as_cells
from ..data.schema import Schema
from ..families import Binary, Family
from .decision import Moment, Policy, name_of
from .fingerprint import fingerprint

# Treatments (n, k) that a regime may give, each with its probability (n,).
Options = list[tuple[np.ndarray, np.ndarray]]
Past = Callable[[], Panel | History]


@dataclass(frozen=True, eq=False)
class Regime:
    """Treatments for the steps `start` to `end`, both included.

    Exactly one of `values`, `rule` and `policies` is set.

    Attributes
    ----------
    values : ndarray of shape (1 or n, steps, k)
    rule : callable
        From a `History` to all treatments.
    policies : tuple of k Policy
    memo : dict
        What one call has worked out about a rule. It is not kept for the next call, by which time
        the same function may decide otherwise.
    """

    name: str
    start: int
    end: int
    schema: Schema
    values: np.ndarray | None = None
    rule: Callable[[History], Any] | None = None
    policies: tuple[Policy, ...] = ()
    memo: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "key"} | {"memo": {}}

    @property
    def n_treatments(self) -> int:
        """The number of treatments that are given at once."""
        return self.schema.n_treatments

    @property
    def steps(self) -> range:
        """The steps that the regime covers."""
        return range(self.start, self.end + 1)

    @property
    def is_static(self) -> bool:
        """Whether it is fixed in advance."""
        return self.values is not None

    @property
    def is_shared(self) -> bool:
        """Whether it is one regime for all patients."""
        return self.values is None or len(self.values) == 1

    @property
    def needs_natural(self) -> bool:
        """Whether it depends on what practice would give."""
        return any(policy.needs_natural for policy in self.policies)

    @property
    def is_random(self) -> bool:
        """Whether it draws lots."""
        return any(policy.is_random for policy in self.policies)

    @cached_property
    def key(self) -> Hashable:
        """Equal for regimes with the same steps, and the same values or code."""
        if self.values is not None:
            return self.start, self.end, blake2b((self.values + 0.0).tobytes()).digest()
        return self.start, self.end, fingerprint((self.rule, self.policies))

    @property
    def argument(self) -> Any:
        """The regime in a form that `T0` and `T1` take."""
        if self.policies:
            return dict(zip(self.schema.treatment_names, self.policies, strict=True))
        return self.rule if self.values is None else as_shown(self.values, self.schema)

    def take(self, patients: np.ndarray | slice) -> "Regime":
        """Return the regime of some of the patients."""
        if self.values is None or self.is_shared:
            return self
        return replace(self, values=self.values[patients])

    def until(self, end: int) -> "Regime":
        """Return the regime cut at `end`, or continued to it with its last values."""
        if self.values is None:
            return replace(self, end=end)
        positions = np.arange(end - self.start + 1).clip(max=len(self.steps) - 1)
        return replace(self, end=end, values=self.values[:, positions])

    def settled(self, history: Panel) -> "Regime":
        """Return a rule for one binary or labelled decision as the values that it gives.

        Each patient then has exactly the outcome of the treatment that it chose for them.
        """
        families = self.schema.treatment_families
        if self.rule is None or len(self.steps) > 1 or any(f.support is None for f in families):
            return self
        values = self.at(self.start, len(history), lambda: history)[:, None]
        return replace(self, rule=None, values=values)

    def shared(self, n: int) -> list[tuple[np.ndarray, "Regime"]]:
        """Group n patients by regime: (their positions, the one regime that they share)."""
        if self.values is None or self.is_shared:
            return [(np.arange(n), self)]
        _, first, group = np.unique(self.values, axis=0, return_index=True, return_inverse=True)
        return [(np.flatnonzero(group == g), self.take(first[[g]])) for g in range(len(first))]

    def describe(self) -> str:
        """Say in words what the regime gives."""
        if self.rule is not None:
            return name_of(self.rule, "rule")
        families = self.schema.treatment_families
        if self.values is None:
            parts = [policy.describe() for policy in self.policies]
        elif not self.is_shared:
            return "each patient's own plan"
        else:
            parts = [describe_values(f, v) for f, v in zip(families, self.values[0].T, strict=True)]
        if len(set(parts)) == 1:
            return parts[0]
        names = self.schema.treatment_names
        return " and ".join(f"{name}: {part}" for name, part in zip(names, parts, strict=True))

    def decide(
        self, step: int, n: int, history: Past, clock: np.ndarray | None = None
    ) -> Callable[[np.ndarray | None, np.ndarray | None], Options]:
        """Read n histories at `step`, and return the options for any natural values.

        Parameters
        ----------
        history : callable
            Returns the histories through that step. A static regime does not call it.
        clock : ndarray of shape (n, k), optional
            The policies' memory: zeros at the start, changed in place at each step.

        Returns
        -------
        options : callable
            Of the natural treatments (n, k) and their propensities (n, k).
        """
        k, past = self.n_treatments, cache(lambda: _as_history(history()))
        clock = np.zeros((n, k)) if clock is None else clock
        moments = [
            Moment(self.name, self.schema, j, step, step - self.start, n, past, clock[:, j])
            for j in range(k)
        ]
        if not self.policies:
            if self.values is None:
                given = self._ask_rule(moments)
            else:
                given = np.broadcast_to(self.values[:, step - self.start], (n, k))
            return lambda natural, chance: [(given, np.broadcast_to(1.0, n))]
        choices = [policy.decide(m) for policy, m in zip(self.policies, moments, strict=True)]

        def options(natural: np.ndarray | None, chance: np.ndarray | None) -> Options:
            columns = [[None] * k if part is None else part.T for part in (natural, chance)]
            each = [choose(*seen) for choose, *seen in zip(choices, *columns, strict=True)]
            return [
                (
                    np.column_stack([v for v, _ in lot]).astype(float),
                    np.ones(n) * prod(p for _, p in lot),
                )
                for lot in product(*each)
            ]

        return options

    def _ask_rule(self, moments: list[Moment]) -> np.ndarray:
        assert self.rule is not None
        chosen = self.rule(moments[0].history())
        if isinstance(chosen, Mapping):
            columns = by_treatment(chosen, self.schema, f"The result of {self.name}")
        else:
            chosen = as_cells(chosen, f"The result of {self.name}")
            several = chosen.ndim == 2 and chosen.shape[1] == len(moments)
            columns = list(chosen.T) if several else [chosen] * len(moments)
        return np.column_stack([m.read(v) for m, v in zip(moments, columns, strict=True)])

    def at(self, step: int, n: int, history: Past) -> np.ndarray:
        """Return what n patients are given at `step` by a regime that the history fixes, (n, k)."""
        if self.needs_natural or self.is_random or (self.policies and len(self.steps) > 1):
            raise ValueError(
                f"{self.name} ({self.describe()}) is not a fixed plan or a plain rule. VTD, "
                "GFormula and SequentialDR answer for it."
            )
        return self.decide(step, n, history)(None, None)[0][0]


def draw_from(options: Options, uniform: np.ndarray) -> np.ndarray:
    """Return one of each patient's options (n, k), as `uniform` (n,) decides."""
    if len(options) == 1:
        return options[0][0]
    treatments, shares = (np.stack(part) for part in zip(*options, strict=True))
    return treatments[(uniform > shares.cumsum(axis=0)[:-1]).sum(axis=0), np.arange(len(uniform))]


def as_shown(treatments: np.ndarray, schema: Schema) -> np.ndarray:
    """Return a copy of treatments (..., k) as the user passes them: levels as their labels."""
    shown = treatments.astype(object if any(schema.treatment_levels) else float)
    for j, labels in enumerate(schema.treatment_levels):
        if labels:
            codes = np.nan_to_num(treatments[..., j], nan=-1).astype(int)
            shown[..., j] = np.array([*labels, None], dtype=object)[codes]
    return shown


def _as_history(past: Panel | History) -> History:
    return past if isinstance(past, History) else History(past)


def describe_values(family: Family, values: np.ndarray) -> str:
    """Say in words what one treatment's static values (steps,) are."""
    if np.ptp(values) > 0:
        return f"the plan [{', '.join(map(family.show, values))}]"
    if not isinstance(family, Binary):
        given = family.show(values[0])
        given = f"a dose of {given}" if family.support is None else given
        return given + " throughout" * (len(values) > 1)
    if len(values) == 1:
        return "treating" if values[0] else "not treating"
    return "always treating" if values[0] else "never treating"


def by_treatment(given: Mapping[Any, Any], schema: Schema, name: str) -> list[Any]:
    """Return the entries of a mapping in the order of the treatments."""
    names, found = schema.treatment_names, {str(key).casefold(): v for key, v in given.items()}
    if found.keys() != {treatment.casefold() for treatment in names}:
        raise ValueError(
            f"{name} names {list(given)}, but must name each of the treatments {list(names)}. "
            "For one that is left to practice, pass Natural()."
        )
    return [found[treatment.casefold()] for treatment in names]
