"""Lags and running totals of named series, in observed and in simulated histories.

A feature is named by a series and an operation on it:

============  ==============================================================================
0, 1, 2, ...  the value that many steps ago
"first"       the value at the first step
"sum"         the sum over the earlier steps
"recent"      the same, with each step counting less than the one after it
"mean"        the mean over the earlier steps
============  ==============================================================================

Before the first step the "covariates" are taken to be as at that step, and all else to be 0. Three
series need no values of their own: "exposure" is the covariates times "treated", and "clock" and
"step" follow from the step's number. "static" has a row a patient.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ..data import ragged

Feature = tuple[str, int | str]

# The columns of the series "clock". Column j of "step" flags step j.
CLOCK = ("step", "log step", "step squared", "step 0", "step 1")
_DECAY = {"sum": 1.0, "recent": 0.75}
_ALL = slice(None)


class Summary:
    """The features of m histories, each at one step.

    Attributes
    ----------
    steps : ndarray of shape (m,)
    """

    steps: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)

    def read(self, feature: Feature, columns: Any = _ALL) -> np.ndarray:
        """Return some or all columns of a feature, shape (m, columns)."""
        (series, operation), steps = feature, self.steps
        if series == "clock":
            return self._clock[columns].T
        if series == "step":
            return steps[:, None] == np.r_[columns]
        if operation != "mean":
            return self._stored(series, operation, columns)
        mean = self._stored(series, "sum", columns) / np.maximum(steps, 1)[:, None]
        if steps.all():
            return mean
        return np.where(steps[:, None] > 0, mean, self._stored(series, 1, columns))

    @cached_property
    def _clock(self) -> np.ndarray:
        steps = self.steps
        return np.array([steps, np.log1p(steps), steps**2, steps == 0, steps == 1])

    def _stored(self, series: str, operation: int | str, columns: Any) -> np.ndarray:
        raise NotImplementedError


class Records:
    """Series on the rows of a panel, with their running totals, which are built on request.

    Attributes
    ----------
    series : dict of str to ndarray of shape (rows, columns)
    steps, patients : ndarray of shape (rows,)
    """

    def __init__(self, lengths: np.ndarray, series: dict[str, np.ndarray]) -> None:
        self.lengths, self.series = lengths, series
        self.steps = ragged.step_of_rows(lengths)
        self.patients = np.repeat(np.arange(len(lengths)), lengths)
        self._totals: dict[Feature, np.ndarray] = {}

    def summary(self, rows: np.ndarray, keep_totals: bool = True) -> "ObservedSummary":
        """Return the summary at `rows`.

        A kept total is as large as its series. Without, each read goes through all earlier steps.
        """
        return ObservedSummary(self, rows, self.steps[rows], keep_totals)

    def total(self, series: str, operation: str) -> np.ndarray:
        """Return "sum" or "recent" at every row, shape (rows, columns)."""
        if (series, operation) not in self._totals:
            values = _values(self.series, series)
            total = np.zeros_like(values)
            for now in ragged.later_steps(self.lengths):
                total[now] = _add(total[now - 1], values[now - 1], operation)
            self._totals[series, operation] = total
        return self._totals[series, operation]

    def sum_before(self, series: str, rows: np.ndarray) -> np.ndarray:
        """Return "sum" at `rows` alone, shape (m, columns)."""
        steps, exposure = self.steps[rows], series == "exposure"
        values = self.series["covariates" if exposure else series]
        earlier = ragged.leading_rows(rows - steps, steps)
        counts = self.series["treated"][earlier, 0] if exposure else np.ones(len(earlier))
        layout = counts.astype(values.dtype), earlier, np.append(0, np.cumsum(steps))
        return sparse.csr_array(layout, (len(rows), len(values))) @ values


@dataclass(frozen=True)
class ObservedSummary(Summary):
    """The summary at some rows of `Records`."""

    records: Records
    rows: np.ndarray
    steps: np.ndarray
    keep_totals: bool

    def _stored(self, series: str, operation: int | str, columns: Any) -> np.ndarray:
        records, rows = self.records, self.rows
        if operation == "sum" and not self.keep_totals:
            return records.sum_before(series, rows)[:, columns]
        if operation in _DECAY:
            values = records.total(series, str(operation))
        elif series == "static":
            values, rows = records.series[series], records.patients[rows]
        else:
            back = self.steps if operation == "first" else np.minimum(int(operation), self.steps)
            values, rows = records.series[series], rows - back
        if columns is _ALL and values.flags.c_contiguous:
            values = values.take(rows, axis=0)
        else:
            values = values[rows if isinstance(columns, slice) else rows[:, None], columns]
        if isinstance(operation, int) and operation and series != "covariates":
            return values * (self.steps >= operation)[:, None]
        return values


class RunningSummary(Summary):
    """The summary of simulated histories, which moves on at the same cost at every step.

    Parameters
    ----------
    start : ObservedSummary
    features : iterable of Feature
        Those that will be read. No others are kept up.
    n_paths : int
        The paths of each history, which are adjacent.

    Attributes
    ----------
    now : dict of str to ndarray of shape (m, columns)
        Each series at the current step, for the simulator to write into.
    """

    def __init__(self, start: ObservedSummary, features: Iterable[Feature], n_paths: int) -> None:
        def repeated(feature: Feature) -> np.ndarray:
            # Models read and write by column, so columns are contiguous.
            return start.read(feature).T.repeat(n_paths, axis=1).T

        wanted = set(features)
        wanted |= {(s, part) for s, kind in wanted if kind == "mean" for part in ("sum", 1)}
        self.steps = start.steps.repeat(n_paths)
        self.now = {series: repeated((series, 0)) for series in start.records.series}
        self._kept = {f: repeated(f) for f in wanted if f[1] in (*_DECAY, "first")}
        self._lags: dict[str, deque[np.ndarray]] = {}
        for series in self.now:
            lags = [lag for name, lag in wanted if name == series and isinstance(lag, int)]
            if longest := max(lags, default=0):
                past = (repeated((series, lag + 1)) for lag in range(longest))
                self._lags[series] = deque(past, longest)

    def advance(self) -> None:
        """Move on a step. `now` keeps its values until the simulator changes them."""
        for (series, operation), total in self._kept.items():
            if operation != "first":
                self._kept[series, operation] = _add(total, _values(self.now, series), operation)
            elif not self.steps.any():
                total[:] = self.now[series]
        self.steps = self.steps + 1
        vars(self).pop("_clock", None)
        for series, lags in self._lags.items():
            lags.appendleft(self.now[series].copy(order="F"))

    def _stored(self, series: str, operation: int | str, columns: Any) -> np.ndarray:
        if operation == "first" and not self.steps.any():
            operation = 0
        if isinstance(operation, str):
            return self._kept[series, operation].T[columns].T
        values = self._lags[series][operation - 1] if operation else self.now[series]
        return values.T[columns].T


def _values(series: dict[str, np.ndarray], name: str) -> np.ndarray:
    return series["covariates"] * series["treated"] if name == "exposure" else series[name]


def _add(total: np.ndarray, latest: np.ndarray, operation: int | str) -> np.ndarray:
    """Carry a running total past one step."""
    return (total if operation == "sum" else _DECAY[str(operation)] * total) + latest
