"""Read a table's time column, and the width of a grid step."""

import re
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .text import PLACEHOLDERS, distinct_text, drop_cells, parse_numbers, spread

DAY = np.timedelta64(1, "D")

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_SHORT = r"^([0-9]{1,2})[./-] ?([0-9]{1,2})[./-] ?([0-9]{4}|[0-9]{2})\b"
_DATE = "|".join(
    [
        _SHORT.replace("(", "(?:"),
        r"^(?:1[89]|2[0-9])[0-9]{2}(?:[./-][0-9]{1,2}[./-][0-9]{1,2}|-[01][0-9]$|[0-9]{4}t)",
        rf"^(?:[a-z]+,? )?[0-9]{{1,4}}(?:st|nd|rd|th|\.)?[ /-]?{_MONTH}[ ,./-]*[0-9]{{2}}",
        rf"^(?:[a-z]+,? )?{_MONTH}[ ./-].*[0-9]{{4}}",
    ]
)
_DAYS_IN = {
    "s sec second": 1 / 86_400,
    "min minute": 1 / 1440,
    "h hr hour": 1 / 24,
    "d day": 1.0,
    "w wk week": 7.0,
    "mo month": 365.25 / 12,
    "y yr year": 365.25,
}


@dataclass(frozen=True)
class Clock:
    """A time column.

    Attributes
    ----------
    stamps : ndarray of shape (rows,)
        Numbers, durations or dates (in UTC, if the column has a zone); NaN or NaT where empty.
    zone : tzinfo or None
    """

    stamps: np.ndarray
    zone: Any = None

    def show(self, stamp: Any) -> str:
        """Write one stamp for a message."""
        if self.stamps.dtype.kind != "M":
            return str(pd.Timedelta(stamp) if self.stamps.dtype.kind == "m" else stamp)
        return str(in_zone(np.array([stamp]), self.zone)[0]).removesuffix(" 00:00:00")


def in_zone(stamps: np.ndarray, zone: Any) -> pd.Series:
    """Return stamps as a Series in the time zone that they came from."""
    series = pd.Series(stamps)
    return series if zone is None else series.dt.tz_localize("UTC").dt.tz_convert(zone)


def looks_like_date(text: pd.Series) -> np.ndarray:
    """Tell for each cell whether it is written like a calendar date."""
    return text.str.lower().str.contains(_DATE).to_numpy(dtype=bool)


def read_clock(column: pd.Series, name: str) -> Clock:
    """Read a time column of numbers, durations or dates, any of which may be text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    column = column.infer_objects()
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype.kind == "m":
        return Clock(column.to_numpy(dtype="m8[us]", na_value=np.timedelta64("NaT")))
    if column.dtype.kind == "M":
        dates = pd.DatetimeIndex(column)
        return Clock((dates.tz_convert(None) if dates.tz else dates).to_numpy(), dates.tz)
    if column.dtype.kind in "iuf":
        whole = column.dtype.kind != "f" and not column.hasnans
        return _from_numbers(
            column.to_numpy(np.int64) if whole else column.to_numpy(float, na_value=np.nan), name
        )
    codes, text = distinct_text(column, name)
    codes, text = drop_cells(codes, text, text.isin(PLACEHOLDERS))
    if not looks_like_date(text).any() and (numbers := parse_numbers(text, name)) is not None:
        return _from_numbers(spread(numbers, codes), name)
    dates, zone = _parse_dates(text, name)
    return Clock(spread(dates, codes, "NaT"), zone)


def _from_numbers(numbers: np.ndarray, name: str) -> Clock:
    low, high = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
    if np.isinf([low, high]).any():
        raise ValueError(f"The time column {name!r} holds an infinite value.")
    if low >= 1900_01_01 and high <= 2200_12_31:
        # Taken as numbers, 20240131 and 20240201 would lie 70 days apart.
        codes, distinct = pd.factorize(numbers)
        text = pd.Series(distinct).astype(str).str.removesuffix(".0")
        dates = pd.to_datetime(text, format="%Y%m%d", errors="coerce")
        if not dates.hasnans:
            return Clock(spread(dates.to_numpy(), codes, "NaT"))
        if dates.notna().mean() >= 0.5:
            raise ValueError(
                f"The time column {name!r} holds dates as year, month and day, but "
                f"{text[dates.isna()].iloc[0]} is no date."
            )
    return Clock(numbers)


def _parse_dates(text: pd.Series, name: str) -> tuple[np.ndarray, str | None]:
    """Read dates under the one order of day and month that fits them all."""
    dated = looks_like_date(text)
    if not dated.all():
        raise ValueError(
            f"The time column {name!r} must hold numbers or dates, but holds "
            f"{text[~dated].iloc[0]!r}. Convert it, with pandas.to_datetime for example."
        )
    zoned = text.str.contains(r":[0-9.]+ ?(?:Z|UTC|GMT|[-+][0-9:]{2,5})$").to_numpy(dtype=bool)
    if zoned.any() and not zoned.all():
        raise ValueError(
            f"The time column {name!r} has a time zone in {text[zoned].iloc[0]!r} but none in "
            f"{text[~zoned].iloc[0]!r}. Give one everywhere or nowhere."
        )
    readings = [
        pd.to_datetime(spelled, format="mixed", errors="coerce", utc=True).dt.tz_convert(None)
        for spelled in _year_first_spellings(text)
    ]
    best, *others = sorted(readings, key=lambda dates: dates.isna().sum())
    if best.hasnans:
        raise ValueError(
            f"The time column {name!r} holds {text[best.isna()].iloc[0]!r}, which is no date or "
            "has day and month in another order than the rest."
        )
    for other in others:
        if not other.hasnans and (differs := other != best).any():
            raise ValueError(
                f"The time column {name!r} is ambiguous: {text[differs].iloc[0]!r} could be "
                f"{best[differs].iloc[0]:%d %B %Y} or {other[differs].iloc[0]:%d %B %Y}. Convert "
                'it first, as in pandas.to_datetime(column, format="%d/%m/%Y").'
            )
    return best.to_numpy(), "UTC" if zoned.any() else None


def _year_first_spellings(text: pd.Series) -> list[pd.Series]:
    """Rewrite 01/02/2024 as each of the dates that it could mean."""
    if not text.str.match(_SHORT).any():
        return [text]
    orders = [r"\3-\2-\1", r"\3-\1-\2"]
    if not text.str.match(_SHORT.replace("|[0-9]{2}", "")).any():
        orders.append(r"\1-\2-\3")
    return [
        text.str.replace(_SHORT, order, regex=True)
        .str.replace(r"^(69|[7-9][0-9])-([0-9])", r"19\1-\2", regex=True)
        .str.replace(r"^([0-9]{2})-([0-9])", r"20\1-\2", regex=True)
        for order in orders
        if order != r"\1-\2-\3" or not text.str.match(r"[0-9][./-]").any()
    ]


def read_step(step: Any, clock: Clock, name: str) -> float:
    """Return the width of a grid step: in days for dates and durations, else in the time's unit."""
    is_number = isinstance(step, Real) and not isinstance(step, np.timedelta64)
    if clock.stamps.dtype.kind not in "Mm":
        if not is_number:
            raise ValueError(
                f"The time column {name!r} holds numbers, so step must be a number in the same "
                f"unit; got {step!r}."
            )
        width = float(step)
    elif isinstance(step, timedelta | np.timedelta64):
        width = pd.Timedelta(step) / pd.Timedelta(days=1)
    else:
        width = _days_in(step)
    if not 0 < width < np.inf:
        raise ValueError(f"step must be positive, got {step!r}.")
    return width


def _days_in(step: Any) -> float:
    if parts := re.fullmatch(r"\s*(-?\d*\.?\d+)?\s*([A-Za-z]+)\s*", str(step)):
        unit = parts[2].lower()
        for spellings, days in _DAYS_IN.items():
            if any(unit in (word, word + "s") for word in spellings.split()):
                return float(parts[1] or 1) * days
    raise ValueError(
        f'step={step!r} needs a number and a clear unit, as in "30min", "6h", "90D", "2W", '
        '"3 months" or "1 year".'
    )
