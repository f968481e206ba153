"""What the training data looked like, and the encoding that gives new data the same look."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from . import ragged
from .limits import MAX_COLUMNS
from .panel import Panel

# The one decision of A with shape (n,) falls on each patient's last step, whatever its number.
LAST = -1
# Calendar months differ in length by this much, and still are one regular step.
GAP_TOLERANCE = 0.11


@dataclass(frozen=True)
class Schema:
    """The columns, timing and outcome type of a training cohort.

    Attributes
    ----------
    n_steps : int
        The length of follow-up.
    single_decision : bool
        Whether there is one decision, after each patient's last step.
    per_step : bool
        Whether the outcome to explain follows every step.
    time_to_event : bool
        Whether that outcome is binary and stays 1.
    first_treated : int
        The first step with a treatment that later steps have in their history.
    first_outcome : int or None
        The first step with an outcome, where the encoding adds past outcomes as a column.
    outcome_mirror : str or None
        The user's own column that already holds the outcome of the step before.
    gap_unit : float or None
        The median time between steps. Encoded times are in this unit.
    blank_steps : bool
        Whether real steps with nothing measured occur.
    """

    feature_names: tuple[str, ...]
    static_names: tuple[str, ...]
    named: bool
    categories: dict[str, tuple[str, ...]]
    treatment_names: tuple[str, ...]
    outcome_name: str
    n_steps: int
    single_decision: bool
    per_step: bool
    binary: bool
    time_to_event: bool
    first_treated: int
    first_outcome: int | None
    outcome_mirror: str | None
    gap_unit: float | None
    irregular: bool
    blank_steps: bool

    @property
    def n_treatments(self) -> int:
        """The number of treatments that are given at once."""
        return len(self.treatment_names)

    @property
    def outcome_column(self) -> str | None:
        """The encoded column that holds the outcome of the step before, if there is one."""
        if self.first_outcome is None:
            return self.outcome_mirror
        return f"previous {self.outcome_name}"

    def check_columns(self, panel: Panel) -> None:
        """Raise unless `panel` has the training columns."""
        if not (self.named and panel.named):
            for kind, wanted, found in (
                ("features", self.feature_names, panel.feature_names),
                ("static columns", self.static_names, panel.static_names),
            ):
                if len(found) != len(wanted):
                    raise ValueError(
                        f"X has {len(found)} {kind}, but the estimator is expecting "
                        f"{len(wanted)} {kind} as input."
                    )
            return
        wanted, found = (p.feature_names + p.static_names for p in (self, panel))
        ignored = (self.outcome_name, *self.treatment_names)
        missing = [name for name in wanted if name not in found]
        extra = [name for name in found if name not in wanted + ignored]
        if missing or extra:
            raise ValueError(
                "X has other columns than at fit. "
                + (f"Missing: {missing}. " if missing else "")
                + (f"Not seen at fit: {extra}." if extra else "")
            )
        for name in set(self.feature_names) & set(panel.static_names):
            raise ValueError(f"Column {name!r} varied over time at fit, but is static in X.")

    def encode(self, panel: Panel) -> Panel:
        """Return `panel` with the training columns in their order, all numeric.

        Each level of a text column becomes a 0/1 column ``"name=level"`` (the first of only two
        levels is left out). Past outcomes become a last column, and times count median gaps.
        """
        self.check_columns(panel)
        if not (self.named and panel.named):
            renamed = dict(
                zip(
                    panel.feature_names + panel.static_names,
                    self.feature_names + self.static_names,
                    strict=True,
                )
            )
            panel = panel.replace(
                feature_names=self.feature_names,
                static_names=self.static_names,
                categories={renamed[name]: found for name, found in panel.categories.items()},
            )
        values, names = panel.values, self.feature_names
        if panel.feature_names != names or {*self.categories, *panel.categories} & {*names}:
            values, names = self._stack(panel, names, static=False)
        if self.first_outcome is not None:
            past = np.full(len(values), np.nan)
            if panel.outcomes is not None:
                past = ragged.previous(panel.outcomes, panel.lengths)
            values = np.column_stack([values, past.astype(values.dtype)])
            names = (*names, str(self.outcome_column))
        static, static_names = self._stack(panel, self.static_names, static=True)
        if not 1 <= len(names) + len(static_names) <= MAX_COLUMNS:
            raise ValueError(
                f"X has {len(names) + len(static_names):,} feature(s) (shape={panel.shape}), "
                f"counting each category, while a minimum of 1 is required and at most "
                f"{MAX_COLUMNS:,} are supported."
            )
        return panel.replace(
            values=values,
            feature_names=names,
            static=static,
            static_names=static_names,
            categories={},
            outcomes=None,
            stamps=None,
            times=self._encode_times(panel),
        )

    def _stack(
        self, panel: Panel, names: tuple[str, ...], static: bool
    ) -> tuple[np.ndarray, tuple[str, ...]]:
        columns = dict(part for name in names for part in self._columns(panel, name, static))
        size = len(panel) if static else len(panel.values)
        return np.column_stack([np.empty((size, 0)), *columns.values()]), tuple(columns)

    def _columns(self, panel: Panel, name: str, static: bool) -> Iterator[tuple[str, np.ndarray]]:
        if name in panel.static_names:
            column = panel.static[:, panel.static_names.index(name)]
        else:
            column = panel.values[:, panel.feature_names.index(name)]
            column = column[panel.first_rows] if static else column
        empty = np.isnan(column)
        if (name in self.categories) != (name in panel.categories) and not empty.all():
            then, now = ("text", "numbers") if name in self.categories else ("numbers", "text")
            raise ValueError(f"Column {name!r} held {then} at fit, but holds {now} in X.")
        if name not in self.categories:
            yield name, column
            return
        code = {level.casefold(): c for c, level in enumerate(panel.categories.get(name, ()))}
        levels = self.categories[name]
        for level in levels[1:] if len(levels) == 2 else levels:
            yield f"{name}={level}", np.where(empty, np.nan, column == code.get(level.casefold()))

    def _encode_times(self, panel: Panel) -> np.ndarray | None:
        if panel.shape[1] == 1:
            return np.zeros(len(panel)) if self.irregular else None
        if panel.times is None and self.irregular:
            raise ValueError(
                "The steps were irregularly spaced at fit, so X must be a Panel with times."
            )
        if panel.times is None or self.gap_unit is None:
            return None
        if self.irregular:
            return (panel.times - panel.times[panel.first_rows][panel.patients]) / self.gap_unit
        gaps = panel.gaps
        off = ~np.isclose(gaps, self.gap_unit, rtol=GAP_TOLERANCE) & (panel.steps > 0)
        for row in np.flatnonzero(off)[:1]:
            raise ValueError(
                f"Steps were {self.gap_unit:g} time units apart at fit, but the gap is "
                f"{gaps[row]:g} for {panel.describe_row(row)}. Build X with the same step."
            )
        return None
