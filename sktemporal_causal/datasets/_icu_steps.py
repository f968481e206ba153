"""Puts an ICU chart on steps, so that covariates precede a treatment and outcomes follow it.

Times are minutes since each stay's first decision. Step t covers ``[t * step, (t + 1) * step)``:
its covariates are read in the window before, its treatment is any exposure inside it, and its
outcome is the last reading inside it, provided that the treatment had begun by then.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data import ragged

HOUR = 60
DAY = 24 * HOUR
# Ventilator checks are charted every few hours. Entries this close belong to one episode.
VENTILATION_GAP = 8 * HOUR


class Steps(NamedTuple):
    """Rows end to end, as a Panel stores them."""

    values: np.ndarray
    treatments: np.ndarray
    outcomes: np.ndarray | None
    hours: np.ndarray


def as_minutes(argument: str, duration: str | timedelta, longest: str) -> int:
    """Read a duration such as "6h" as whole minutes, from an hour up to `longest`."""
    try:
        minutes = pd.Timedelta(duration) / pd.Timedelta(minutes=1)
    except ValueError:
        minutes = np.nan
    if not HOUR <= minutes <= pd.Timedelta(longest) / pd.Timedelta(minutes=1) or minutes % 1:
        raise ValueError(
            f"{argument} must be a duration with its unit, such as '6h', in whole minutes from "
            f"1h to {longest}; got {duration!r}."
        )
    return int(minutes)


def episodes(entries: pd.DataFrame, gap: float) -> pd.DataFrame:
    """Join entries (stay, minute, on) into episodes (stay, start, end).

    An episode runs from an entry that is on, through those that follow within `gap` minutes of
    each other, to the first that is off or else to the minute after the last.
    """
    entries = entries.sort_values(["stay", "minute", "on"], ascending=[True, True, False])
    continues = (
        (entries["stay"].diff() == 0)
        & (entries["minute"].diff() <= gap)
        & entries["on"].shift(fill_value=False)
    )
    entries = entries.assign(end=entries["minute"] + entries["on"])
    runs = entries.groupby((~continues).cumsum().to_numpy()).agg(
        stay=("stay", "first"), start=("minute", "first"), end=("end", "last"), on=("on", "max")
    )
    return runs.loc[runs["on"], ["stay", "start", "end"]]


def on_steps(
    readings: pd.DataFrame,
    exposures: pd.DataFrame,
    lengths: np.ndarray,
    step: int,
    names: Sequence[str],
    outcome: str | None,
) -> tuple[Steps, np.ndarray]:
    """Lay readings and exposures on each stay's steps.

    Parameters
    ----------
    readings : DataFrame
        Columns stay (a position), minute, variable (a position in `names`) and value.
    exposures : DataFrame
        Columns stay, start and end, which is the first minute without the treatment.
    lengths : ndarray of shape (n,)
        The number of steps of each stay.
    step : int
        Minutes.
    names : sequence of str
        The variables. "urine" is summed over a window, and the others keep their last reading.
    outcome : str or None

    Returns
    -------
    steps : Steps
    treated_before : ndarray of shape (n,)
        Whether each stay was exposed in the window before its first step.
    """
    n, windows = len(lengths), int(lengths.max()) + 1
    values, read_at = _window_values(readings, n, windows, step, names)
    began = _first_exposure(exposures, n, windows, step)
    treated = np.isfinite(began)
    inside = np.arange(windows - 1) < lengths[:, None]
    outcomes = None
    if outcome is not None:
        column = names.index(outcome)
        # A reading taken before the treatment began may be its reason, and is not its result.
        follows = ~treated | (read_at[..., column] > began)
        outcomes = np.where(follows, values[..., column], np.nan)[:, 1:][inside]
    hours = ragged.step_of_rows(lengths) * step / HOUR
    steps = Steps(values[:, :-1][inside], treated[:, 1:][inside].astype(float), outcomes, hours)
    return steps, treated[:, 0].astype(float)


def _window_values(
    readings: pd.DataFrame, n: int, windows: int, step: int, names: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's value and the minute of its last reading, both (n, windows, d)."""
    shape = (n, windows, len(names))
    size = int(np.prod(shape))
    readings = readings[readings["minute"].between(-step, (windows - 1) * step, inclusive="left")]
    stay, variable = (readings[name].to_numpy(np.int64) for name in ("stay", "variable"))
    minute, value = (readings[name].to_numpy(float) for name in ("minute", "value"))
    cell = np.ravel_multi_index((stay, (minute // step).astype(np.int64) + 1, variable), shape)
    read_at = np.full(size, -np.inf)
    np.maximum.at(read_at, cell, minute)
    summed = np.array([name == "urine" for name in names])
    used = summed[variable] | (minute == read_at[cell])
    total = np.bincount(cell[used], value[used], size).reshape(shape)
    count = np.bincount(cell[used], minlength=size).reshape(shape)
    values = total / np.where(count == 0, np.nan, np.where(summed, 1, count))
    # Irrigant is subtracted from urine, and may come back only in a later window.
    values[summed & (values < 0)] = np.nan
    return values, read_at.reshape(shape)


def _first_exposure(exposures: pd.DataFrame, n: int, windows: int, step: int) -> np.ndarray:
    """Return when each window's earliest exposure began (infinite for none), (n, windows)."""
    stay = exposures["stay"].to_numpy(np.int64)
    start, end = (exposures[name].to_numpy(float) for name in ("start", "end"))
    first = np.maximum(start // step + 1, 0).astype(np.int64)
    last = np.minimum(np.ceil(end / step), windows - 1).astype(np.int64)
    spans = np.maximum(last - first + 1, 0) * (end > start)
    began = np.full((n, windows), np.inf)
    cells = (np.repeat(stay, spans), ragged.leading_rows(first, spans))
    np.minimum.at(began, cells, np.repeat(start, spans))
    return began
