"""What a clinician or an outcome may follow in the record: values, scores, trends and cut-offs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import signal

from ..data import Panel, ragged
from ..features.curves import STRAIGHT
from ..features.history import Standardizer
from . import thresholds
from .columns import sample_of
from .model import Beliefs, StateSpaceModel

# How a series is read over time: its name, and a lag, a number of steps or a rate of fading.
Window = tuple[str, float]
NOW: Window = ("lag", 0)
CHANGE: Window = ("change", 1)
MEAN: Window = ("average", 1.0)
RECENT: tuple[Window, ...] = (NOW, CHANGE, ("lag", 1), ("lag", 2))
WINDOWS: tuple[Window, ...] = (
    *RECENT,
    MEAN,
    ("sum", 3),
    *((name, rate) for name in ("fading", "average") for rate in thresholds.FADING),
)


def over_time(values: np.ndarray, lengths: np.ndarray, window: Window) -> np.ndarray:
    """Return series (rows, p) as read through a window that ends at each row."""
    name, size = window
    if name == "lag":
        for _ in range(int(size)):
            values = ragged.previous(values, lengths, 0.0)
        return values
    if name == "change":
        before = ragged.previous(values, lengths)
        return np.nan_to_num(values - before)
    if name == "sum":
        return np.sum([over_time(values, lengths, ("lag", j)) for j in range(int(size))], axis=0)
    # One recursion runs through all patients, and then what each inherits is taken away.
    total = signal.lfilter([1.0], [1.0, -size], np.vstack([values.T, np.ones(len(values))])).T
    inherited = np.repeat(np.roll(total[lengths.cumsum() - 1], 1, axis=0), lengths, axis=0)
    inherited[: lengths[0]] = 0
    total -= inherited * size ** (ragged.step_of_rows(lengths)[:, None] + 1.0)
    return (total[:, :-1] / (total[:, -1:] if name == "average" else 1)).astype(values.dtype, "C")


class Reader:
    """Turns encoded panels into `Rows`, on the scales of the training cohort."""

    def __init__(self, model: StateSpaceModel, panel: Panel, direct_paths: bool) -> None:
        assert panel.treatments is not None
        self.direct_paths, self.usual = direct_paths, model.coding(panel.treatments).mean(axis=0)
        self.model, self.scaler = model, Standardizer.fit(panel.values)
        self.changing = np.setdiff1d(np.arange(panel.values.shape[1]), model.columns.fixed)
        sample, proxies = sample_of(panel), model.columns.proxies if model.net else []
        values = self.scaler.transform(sample.values).clip(-5, 5)
        self.curved = [
            j
            for j, (proxy, curve) in enumerate(zip(proxies, model.curves(sample).T, strict=True))
            if not (proxy.flag or model.columns.static_only)
            and np.nanmean(curve * values[:, proxy.column]) < STRAIGHT
        ]
        self.gaps = np.flatnonzero(np.isnan(panel.values).any(axis=0))

    def __call__(self, panel: Panel) -> "Rows":
        return Rows(self, panel, self.model.filter(panel))


@dataclass(frozen=True)
class Rows:
    """Histories, row by row: the beliefs about the state, and the record itself."""

    reader: Reader
    panel: Panel
    beliefs: Beliefs

    @cached_property
    def given(self) -> np.ndarray:
        """The coded treatments, shape (rows, q)."""
        assert self.panel.treatments is not None
        return self.reader.model.coding(self.panel.treatments)

    @cached_property
    def past(self) -> np.ndarray:
        """The last treatments, their sum so far, and those of two steps ago, (rows, 3, q)."""
        last = ragged.previous(self.given, self.panel.lengths, 0.0)
        total = ragged.running_sum(last, self.panel.lengths)
        return np.stack([last, total, ragged.previous(last, self.panel.lengths, 0.0)], axis=1)

    @cached_property
    def context(self) -> np.ndarray:
        """The static columns, shape (n, c)."""
        return self.reader.model.columns.context(self.panel)

    @cached_property
    def record(self) -> np.ndarray:
        """Each column's latest value, that of each proxy's curve, and flags of gaps, (rows, p)."""
        reader = self.reader
        width = len(reader.changing) + len(reader.curved) + len(reader.gaps)
        record = np.empty((len(self.panel.values), width), dtype=np.float32)
        for some, rows in self.chunks():
            values = rows.panel.values
            parts = [reader.scaler.transform(values)[:, reader.changing].clip(-5, 5)]
            if reader.curved:
                parts.append(reader.model.curves(rows.panel)[:, reader.curved])
            part = np.hstack([*parts, np.isnan(values[:, reader.gaps])], dtype=np.float32)
            record[some] = np.nan_to_num(ragged.carry_forward(part, rows.panel.lengths), copy=False)
        return record

    def chunks(self) -> Iterator[tuple[slice, "Rows"]]:
        """Yield (which rows, those rows) for consecutive patients, few enough for copies."""
        panel = self.panel
        for part in ragged.chunks(panel.lengths, thresholds.MOST_ROWS):
            begin = panel.first_rows[part.start]
            some = slice(begin, begin + panel.lengths[part].sum())
            yield some, self._part(np.arange(part.start, part.stop), some)

    def take(self, n: int) -> "Rows":
        """Return the rows of the first n patients."""
        return self._part(np.arange(n), slice(self.panel.lengths[:n].sum()))

    def _part(self, patients: np.ndarray, rows: slice) -> "Rows":
        if len(patients) == len(self.panel):
            return self
        beliefs = Beliefs(*(values[rows] for values in vars(self.beliefs).values()))
        return Rows(self.reader, self.panel.take(patients), beliefs)


def products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return each column of `left` (m, i) times each of `right` (m, j), shape (m, i j)."""
    return (left[:, :, None] * right[:, None]).reshape(len(left), left.shape[1] * right.shape[1])


def squares(values: np.ndarray) -> np.ndarray:
    """Return the products of all pairs of columns of (m, k), each once."""
    first, second = np.triu_indices(values.shape[1])
    return values[:, first] * values[:, second]


def bends(index: np.ndarray) -> np.ndarray:
    """Return the square and a sigmoid of a standardised index (m,), shape (m, 2)."""
    index = ((index - index.mean()) / (index.std() + 1e-12)).clip(-3, 3)
    return np.column_stack([index**2, np.tanh(index)])
