"""A fixed-width summary of each patient's history at a step."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..data import Panel, ragged
from ..data.cohort import Cohort
from .curves import NO_CURVES, Curves
from .design import Design
from .summary import ObservedSummary, Records

CHART_LAGS = 2
TREATMENT_LAGS = 12
# Curves are settled long before this many rows, or values.
_MOST_ROWS, _MOST_VALUES = 30_000, 1_000_000


@dataclass(frozen=True)
class Standardizer:
    """Centre and scale columns, after cutting only gross errors far outside the training range."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, rows: np.ndarray) -> "Standardizer":
        """Learn from rows of shape (rows, d), in which NaN is ignored."""
        # Every row counts: a sample may miss a column that is measured at one step only.
        fitted = np.empty((4, rows.shape[1]))
        for part in ragged.row_chunks(rows.T):
            columns = np.sort(np.ascontiguousarray(rows.T[part], dtype=float))
            last = np.maximum((~np.isnan(columns)).sum(axis=1) - 1, 0)
            columns[:, 0] = np.nan_to_num(columns[:, 0])
            ranks = np.rint(np.outer(last, [0, 0.002, 0.998, 1])).astype(int)
            least, low, high, most = np.take_along_axis(columns, ranks, axis=1).T
            reach = np.where(high > low, 2 * (high - low), most - least)
            low, high = low - reach, high + reach
            columns = columns.clip(low[:, None], high[:, None])
            scale = np.where(most > least, np.nanstd(columns, axis=1), np.inf)
            fitted[:, part] = low, high, np.nanmean(columns, axis=1), scale
        return cls(*fitted)

    def transform(self, rows: np.ndarray) -> np.ndarray:
        """Return standardised rows. NaN stays NaN, and a constant column becomes 0."""
        return (np.clip(rows, self.low, self.high) - self.mean) / self.scale

    def inverse_transform(self, rows: np.ndarray) -> np.ndarray:
        """Return standardised rows in their own units."""
        return rows * np.where(np.isinf(self.scale), 0, self.scale) + self.mean


class HistoryFeatures:
    """Learn the scales of a training cohort, and summarise histories on them.

    A row's summary holds the latest value of each column, static columns, past treatments, the
    charts of the last steps, of the first step and on average, the sum of the charts at which
    treatment was given, which values were measured, and the time. It never looks ahead.

    Parameters
    ----------
    cohort : Cohort
    curved : bool
        Whether the summary also holds `Curves` of the columns. The cohort must then be shuffled.

    Attributes
    ----------
    state : ndarray of shape (p, r), or None
        Combinations of those p columns that the summary ends with; see `with_state`.
    """

    def __init__(self, cohort: Cohort, curved: bool = False) -> None:
        panel = cohort.panel
        self.outcome = Standardizer.fit(cohort.factual()[1][:, None])
        self.chart = Standardizer.fit(panel.values)
        sample = panel.values[: min(_MOST_ROWS, _MOST_VALUES // max(panel.shape[2], 1))]
        self.curves = Curves.fit(sample) if curved else NO_CURVES
        self.static = Standardizer.fit(panel.static)
        self.sometimes_missing = np.isnan(panel.values).any(axis=0)
        self.static_missing = np.isnan(panel.static).any(axis=0)
        self.depth = panel.shape[1] - 1
        self.state: np.ndarray | None = None
        self.families = cohort.schema.treatment_families
        self.is_outcome = np.array(
            [n == cohort.schema.outcome_column for n in panel.feature_names], bool
        )

    def regressors(self, treatments: np.ndarray) -> np.ndarray:
        """Return treatments (m, k) as columns from 0 to 1, with one for each further level."""
        columns = [
            family.regressors(given)
            if family.support is not None
            else (given[:, None] - family.low) / (family.high - family.low)
            for family, given in zip(self.families, treatments.T, strict=False)
        ]
        return np.hstack([treatments[:, :0], *columns])

    def treatment_series(
        self, treatments: np.ndarray, dtype: type = float
    ) -> dict[str, np.ndarray]:
        """Return the series "treatments", and "treated" (m, 1): the largest of those columns."""
        columns = self.regressors(treatments)
        return {"treatments": columns, "treated": columns.max(axis=1, keepdims=True).astype(dtype)}

    def summarize(self, panel: Panel) -> "HistoryTable":
        """Prepare the summaries of all rows of an encoded panel."""
        return HistoryTable(self, panel)

    def latest(self, panel: Panel) -> Design:
        """Return the summary at each patient's last step."""
        return self.summarize(panel).at(panel.last_rows)

    def static_values(self, panel: Panel) -> np.ndarray:
        """Return standardised static columns, then flags for missing ones, shape (n, s')."""
        values = self.static.transform(panel.static)
        return np.hstack([np.nan_to_num(values), np.isnan(values[:, self.static_missing])])


class HistoryTable(Records):
    """The summaries of one panel's rows, built on request.

    Attributes
    ----------
    filled : ndarray of shape (rows, d)
        The standardised covariates with each column's latest value, or 0 before its first.
    curves : ndarray of shape (rows, c)
        The same for the features' curves.
    missing : ndarray of shape (rows, d)
    treatments : ndarray of shape (rows, q)
        As `HistoryFeatures.regressors`.
    static : ndarray of shape (n, s')
    """

    def __init__(self, features: HistoryFeatures, panel: Panel, dtype: type = np.float32) -> None:
        assert panel.treatments is not None
        self.features = features
        self.filled: np.ndarray = np.empty(panel.values.shape, dtype)
        self.curves: np.ndarray = np.empty((len(self.filled), len(features.curves.columns)), dtype)
        for part in ragged.row_chunks(self.filled):
            self.filled[part] = features.chart.transform(panel.values[part])
            self.curves[part] = features.curves(panel.values[part])
        self.missing = np.isnan(self.filled)
        self.curves = np.nan_to_num(ragged.carry_forward(self.curves, panel.lengths), copy=False)
        if self.missing.any():
            self.filled = ragged.carry_forward(self.filled, panel.lengths)
            self.filled[np.isnan(self.filled)] = 0
        else:
            self.missing = np.broadcast_to(False, self.filled.shape)
        self.static = features.static_values(panel)
        series = {"covariates": self.filled, "curves": self.curves}
        series |= {"missing": self.missing, "static": self.static}
        super().__init__(panel.lengths, series | features.treatment_series(panel.treatments, dtype))
        self.treatments = self.series["treatments"]
        self._clock = self.steps[:, None]
        if panel.times is not None:
            self._clock = np.column_stack([self.steps, np.log(panel.gaps), panel.times])

    @cached_property
    def layout(self) -> Design:
        """The columns of a summary, with no rows."""
        return self._design(self.summary(np.zeros(1, dtype=int), keep_totals=False))[:0]

    def at(self, rows: np.ndarray) -> Design:
        """Return the summaries at `rows`, made before their own treatments were given."""
        # One step's sums are cheap to add up anew, which spares a large cohort two more tables.
        keep_totals = len(rows) > len(self.lengths) or self.filled.size <= ragged.CHUNK_CELLS
        values = np.empty((len(rows), len(self.layout.blocks)), np.float32, order="F")
        for part in ragged.row_chunks(values):
            values[part] = self._design(self.summary(rows[part], keep_totals)).values
        return replace(self.layout, values=values)

    def _design(self, summary: ObservedSummary) -> Design:
        features, rows = self.features, summary.rows
        read, depth = summary.read, features.depth
        now, curves, static = (read((series, 0)) for series in ("covariates", "curves", "static"))
        # Curves modify an effect only through the state. Beside their columns they would add noise.
        parts = [(now, True), (static, True), (self._clock[rows], True), (curves, False)]
        parts.append((read(("missing", 0), np.flatnonzero(features.sometimes_missing)), False))
        if depth > 0:
            total, seen = read(("treatments", "sum")), np.float32(summary.steps[:, None] + 1)
            lags = [read(("treatments", lag + 1)) for lag in range(min(depth, TREATMENT_LAGS))]
            parts += [
                (np.hstack([lags[0], total]), True),
                (np.hstack([total[:, :0], *lags[1:]]), False),
                ((read(("covariates", "sum")) + now) / seen, True),
                ((read(("curves", "sum")) + curves) / seen, False),
                (read(("curves", 1)), False),
                (read(("covariates", "first")), True),
                (read(("exposure", "sum")), False),
                ((total[:, :, None] * static[:, None]).reshape(len(rows), -1), False),
            ]
            parts += [(read(("covariates", j + 1)), False) for j in range(min(depth, CHART_LAGS))]
        design = Design.stack(parts)
        if features.state is None:
            return design
        return design.with_block(design.values @ features.state.astype(np.float32), modifies=True)
