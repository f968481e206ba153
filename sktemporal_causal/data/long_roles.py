"""Read a long table's treatment and outcome columns, and tell what kind of outcome it holds."""

from typing import Any

import numpy as np
import pandas as pd

from .columns import FEW, Column, read_column, recode
from .long_visits import Visits

_ANSWERS = {"no": 0.0, "n": 0.0, "yes": 1.0, "y": 1.0}
_EXPLAIN_TIMING = (
    'Pass outcome_timing="before" if a row\'s value was known when its treatment was chosen, like '
    'a lab result at the visit: the next row then shows the effect. Pass outcome_timing="after" '
    "if it followed that row's treatment."
)


def read_treatment(series: pd.Series, name: str, treated: Any) -> Column:
    """Read a treatment column as 0, 1 and NaN. `treated` is the label that means 1, or None."""
    column = read_column(series, name)
    values = column.values
    marker = None if treated is None else read_column(pd.Series([treated], dtype=object), "treated")
    if column.levels:
        if marker is None or not marker.levels:
            raise ValueError(
                f"The treatment column {name!r} holds the labels {list(column.levels[:10])}. Say "
                "which one means treated, with treated=..."
            )
        given = column.levels.index(marker.levels[0]) if marker.levels[0] in column.levels else -1
    elif marker is None or marker.levels:
        if np.count_nonzero(wrong := (values != 0) & (values != 1) & ~np.isnan(values)):
            raise ValueError(
                f"The treatment column {name!r} must hold 0 and 1, but holds "
                f"{column.show(values[wrong][0])}. For two other codes, say which one means "
                "treated, with treated=...; doses are not supported."
            )
        return column
    else:
        given = marker.values[0]
    empty = np.isnan(values)
    others = values[(values != given) & ~empty]
    if others.size and others.min() != others.max():
        found = ", ".join(column.show(value) for value in np.unique(values[~empty])[:10])
        raise ValueError(
            f"The treatment column {name!r} must hold treated={treated!r} and one other value, but "
            f"holds {found}. Give each of several treatments a column of its own."
        )
    return Column(name, np.where(empty, np.nan, values == given))


def read_outcome(series: pd.Series, name: str) -> Column:
    """Read an outcome column of numbers, or of yes and no."""
    column = read_column(series, name)
    if not column.levels:
        return column
    if not _ANSWERS.keys() >= set(column.levels):
        raise ValueError(
            f"The outcome column {name!r} must hold numbers, but holds the labels "
            f"{list(column.levels[:10])}. Code an event as 1, and its absence as 0."
        )
    return Column(name, recode(column.values, [_ANSWERS[level] for level in column.levels]))


def final_outcome(
    readings: np.ndarray, visits: Visits, name: str, timing: str | None
) -> np.ndarray | None:
    """Return the end-of-follow-up outcome, shape (n,), or None if it is one a step.

    A few patients' readings can be constant by chance, so `timing` decides, unless a whole
    cohort shows otherwise: a final outcome copied to each row must never become history.
    """
    low, high = np.fmin.reduceat(readings, visits.first), np.fmax.reduceat(readings, visits.first)
    for patient in np.flatnonzero(low < high)[:1]:
        if timing is not None:
            return None
        raise ValueError(
            f"The outcome {name!r} changes from row to row (for patient {visits.ids[patient]}, "
            f"among others), so say when it was read. {_EXPLAIN_TIMING}"
        )
    counts = np.add.reduceat(~np.isnan(readings), visits.first)
    at_end = ~np.isnan(readings[visits.last])
    if timing is None:
        midway = (counts == 1) & ~at_end & np.isnan(readings[visits.first])
        if counts.max() == 1 and midway.sum() >= FEW:
            raise ValueError(
                f"The outcome {name!r} was read before the last visit (for patient "
                f"{visits.ids[midway.argmax()]}, among others). If it is the end-of-follow-up "
                f"outcome, put it on each patient's last row. {_EXPLAIN_TIMING}"
            )
        return low
    _, sharing = np.unique(low[counts > 1], return_counts=True)
    copied = sharing.sum() - sharing.max(initial=0) >= FEW / 2
    only_last = (counts == at_end).all() and (at_end & (visits.lengths > 1)).sum() >= FEW
    return low if copied or (only_last and timing == "after") else None
