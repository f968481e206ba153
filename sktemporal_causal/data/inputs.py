"""Line up X, A and y by patient and step, and tell real steps from padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from . import ragged
from .arrays import as_cells, as_floats, flatten, is_sequence_list
from .limits import MAX_TREATMENTS
from .panel import Panel
from .patients import in_one_order, in_order_of
from .treatments import Labels, read_labels

_CHANCE_ZERO_ROWS = 10


def as_panel(X: Any) -> Panel:
    """Return any accepted form of X as a Panel. An array keeps all its steps, blank or not."""
    return X if isinstance(X, Panel) else Panel(X)


def may_be_padded(X: Any, panel: Panel) -> bool:
    """Tell whether X came in a form that has no way but padding to show unequal lengths."""
    return not isinstance(X, Panel) and panel.shape[1] > 1 and np.ptp(panel.lengths) == 0


def measured_rows(panel: Panel) -> np.ndarray:
    """Flag the rows that hold at least one value, shape (rows,)."""
    parts = ragged.row_chunks(panel.values)
    return np.concatenate([~np.isnan(panel.values[part]).all(axis=1) for part in parts])


def _refuse_zero_padding(panel: Panel) -> None:
    """Raise if sequences end in rows of zeros that cannot be measurements."""
    parts = ragged.row_chunks(panel.values)
    nonzero = np.concatenate([(panel.values[part] != 0).any(axis=1) for part in parts])
    trailing = panel.steps >= ragged.length_through_last(nonzero, panel.lengths)[panel.patients]
    if not trailing.any() or (~nonzero & ~trailing).any():
        return
    first = slice(ragged.CHUNK_CELLS // max(panel.shape[2], 1))
    sample = pd.DataFrame(panel.values[first][nonzero[first]])
    # Counts and flags can all be 0 by chance, but not often, and only ever at a sequence's end.
    by_chance = (sample == 0).any().all() and trailing.sum() < _CHANCE_ZERO_ROWS
    if (sample.nunique() > 2).any() and not by_chance:
        raise ValueError(
            f"X is all zeros from {panel.describe_row(int(trailing.argmax()))} on, which looks "
            "like padding. Pad X and A with NaN, or pass a list with one array a patient. "
            "If the zeros are real, pass Panel(X)."
        )


@dataclass(frozen=True)
class Recorded:
    """Treatments or outcomes as the user gave them.

    Attributes
    ----------
    rows : ndarray of shape (n, ...) or, with `lengths`, (sum of lengths, ...)
    lengths : ndarray of shape (n,), or None for one value a patient
    listed : bool
        Whether each patient's sequence came with a length of its own.
    levels : tuple
        For each treatment, its labels or None.
    """

    rows: np.ndarray
    lengths: np.ndarray | None
    listed: bool = False
    levels: tuple[Labels | None, ...] = ()

    def on_rows(self, lengths: np.ndarray) -> np.ndarray:
        """Lay the values on sequences of `lengths`; a single value goes to the last step."""
        given = self.lengths
        if given is not None:
            return ragged.resize(self.rows, given, lengths)
        rows = np.full((lengths.sum(), *self.rows.shape[1:]), np.nan)
        rows[np.cumsum(lengths) - 1] = self.rows
        return rows

    def locate(self, row: int, panel: Panel) -> str:
        """Name the patient and step of one of `rows`."""
        if self.lengths is None:
            return f"patient {panel.ids[row]}"
        return panel.replace(lengths=self.lengths).describe_row(row)


def align_by_id(values: Any, panel: Panel, name: str) -> Any:
    """Put a pandas Series or table that is indexed by patient id into the order of `panel`.

    Anything else is returned as it is, and so is everything beside an array X, whose patients
    have no ids: there position counts, as in scikit-learn. `name` is the argument, for messages.
    """
    if not panel.identified:
        return values
    return in_order_of(panel.ids, values, name, panel.id_name)


def _read(data: Any, name: str, panel: Panel, read: Callable[[Any, str], np.ndarray]) -> Recorded:
    data = align_by_id(data, panel, name)
    listed = is_sequence_list(data)
    array = data if listed else read(data, name)
    if not listed and array.ndim == 0:
        raise ValueError(f"{name} must have a value for each patient, but is a single number.")
    if len(array) != len(panel):
        raise ValueError(f"{name} has {len(array)} patients but X has {len(panel)}.")
    if not listed and array.ndim == 1:
        return Recorded(array, None)
    if not listed and array.shape[1] == 0:
        return Recorded(np.empty((0, *array.shape[2:])), np.zeros(len(panel), dtype=int))
    return Recorded(*flatten(array, name, read), listed)


def read_treatments(A: Any, panel: Panel) -> Recorded:
    """Read A into rows of shape (..., k): 0 and 1, doses or the codes of labels, and NaN."""
    given = _read(A, "A", panel, as_cells)
    rows, lengths = given.rows, given.lengths
    if panel.shape[1] == 1 and lengths is not None and rows.ndim == 1 and (lengths == 1).all():
        lengths = None
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim > 2 or not 1 <= rows.shape[1] <= MAX_TREATMENTS:
        raise ValueError(
            f"A must have shape (n,), (n, steps) or (n, steps, k) with k at most "
            f"{MAX_TREATMENTS}, but each step has shape {rows.shape[1:]}."
        )
    levels: list[Labels | None] = [None] * rows.shape[1]
    if rows.dtype == object:
        known = panel.treatment_levels if len(panel.treatment_levels) == len(levels) else levels
        rows = rows.copy()
        for j in range(len(levels)):
            if (cells := as_cells(rows[:, j], "A")).dtype == object:
                cells, levels[j] = read_labels(cells, "A", known[j] or ())
            rows[:, j] = cells
    return Recorded(rows.astype(float, copy=False), lengths, given.listed, tuple(levels))


def read_outcomes(y: Any, panel: Panel) -> Recorded:
    """Read y into rows of shape (...,) that are finite or NaN."""
    given = _read(y, "y", panel, as_floats)
    rows, lengths = given.rows.astype(float), given.lengths
    rows = rows[:, 0] if rows.shape[1:] == (1,) else rows
    if rows.ndim > 1:
        raise ValueError("y must be one outcome, of shape (n,) or (n, steps).")
    # A single column is one value a patient.
    given = Recorded(
        rows, None if lengths is None or (lengths == 1).all() else lengths, given.listed
    )
    for row in np.flatnonzero(np.isinf(rows))[:1]:
        raise ValueError(
            f"y is infinite for {given.locate(row, panel)}. Use NaN for what was not observed."
        )
    return given


@dataclass(frozen=True)
class Inputs:
    """X, A and y, each read once.

    Attributes
    ----------
    panel : Panel
        X with all its steps, blank or not.
    treatments, outcomes : Recorded or None
    padded : bool
        Whether blank steps at the end of a sequence may be padding.
    """

    panel: Panel
    treatments: Recorded | None
    outcomes: Recorded | None
    padded: bool

    @cached_property
    def measured(self) -> np.ndarray:
        """Flag the rows that hold at least one value, shape (rows,)."""
        return measured_rows(self.panel)

    @cached_property
    def charted(self) -> np.ndarray:
        """Each patient's steps through their last reading, at least 1; shape (n,)."""
        return np.maximum(ragged.length_through_last(self.measured, self.panel.lengths), 1)

    @property
    def lengths(self) -> np.ndarray:
        """Each patient's steps without padding, going by X alone; shape (n,)."""
        return self.charted if self.padded else self.panel.lengths

    def refuse_zero_padding(self) -> None:
        """Raise if X is padded with zeros."""
        if self.padded:
            _refuse_zero_padding(self.panel)


def read_inputs(X: Any, A: Any = None, y: Any = None) -> Inputs:
    """Read every accepted form of X, and of A and y where they are given."""
    panel = as_panel(X)
    if not panel.identified:
        A, y = in_one_order(X, A, y)
    treatments = None if A is None else read_treatments(A, panel)
    outcomes = None if y is None else read_outcomes(y, panel)
    return Inputs(panel, treatments, outcomes, may_be_padded(X, panel))
