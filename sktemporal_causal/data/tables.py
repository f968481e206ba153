"""Reach the columns of a pandas or Polars table, always as pandas Series."""

import difflib
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd


def split_columns(table: Any) -> list[tuple[str, pd.Series]]:
    """Return each column's name, without stray spaces, and its values."""
    polars = sys.modules.get("polars")
    if isinstance(table, pd.DataFrame):
        columns = list(table.items())
    elif polars and isinstance(table, polars.DataFrame):
        columns = [(column.name, _from_polars(column)) for column in table.get_columns()]
    else:
        raise TypeError(
            f"A table must be a pandas or Polars DataFrame, got {type(table).__name__}. Read a "
            "file with pandas.read_csv, and collect() a lazy frame."
        )
    return [(tidy_name(name), column) for name, column in columns]


def concat_tables(tables: Sequence[Any]) -> pd.DataFrame:
    """Lay tables with the same columns, in any order, end to end."""
    frames = [
        table if isinstance(table, pd.DataFrame) else pd.DataFrame(dict(split_columns(table)))
        for table in tables
    ]
    for patient, frame in enumerate(frames):
        if odd := set(frame.columns) ^ set(frames[0].columns):
            raise ValueError(
                f"X[{patient}] and X[0] differ in the columns {sorted(map(str, odd))}."
            )
    joined = pd.concat(frames, ignore_index=True)
    # Categorical columns whose levels differ between the tables would become plain ones.
    return joined.astype(dict.fromkeys(frames[0].select_dtypes("category"), "category"))


def _from_polars(column: Any) -> pd.Series:
    """Convert through NumPy, because Polars' own to_pandas needs pyarrow."""
    import polars as pl

    if column.dtype.is_nested():
        return pd.Series(column.to_list())  # refused by name, but only if it is used
    if column.dtype.is_integer() and column.has_nulls():
        # Floats would round long identifiers.
        whole, empty = column.fill_null(0).to_numpy(), column.is_null().to_numpy()
        return pd.Series(pd.arrays.IntegerArray(whole, empty))
    if column.dtype in (pl.Categorical, pl.Enum):
        return pd.Series(column.cast(pl.String).to_numpy(), dtype="category")
    if column.dtype in (pl.Boolean, pl.Decimal, pl.Null):
        column = column.cast(pl.Float64)
    values = column.to_numpy()
    series = pd.Series(values, dtype=object if values.dtype == object else None, copy=False)
    if zone := getattr(column.dtype, "time_zone", None):
        return series.dt.tz_localize("UTC").dt.tz_convert(zone)
    return series


def tidy_name(name: Hashable) -> str:
    """Return a column's name as text, without surrounding spaces or a byte-order mark."""
    return str(name).strip().strip("\ufeff")


class Table:
    """A table's columns by name. A name may differ from the header in case and stray spaces."""

    def __init__(self, table: Any) -> None:
        columns = split_columns(table)
        self.names = [name for name, _ in columns]
        self._columns = dict(columns)
        self._index = table.index if isinstance(table, pd.DataFrame) else pd.Index([])
        self._levels = {tidy_name(name): name for name in self._index.names if name is not None}
        if len(table) == 0:
            raise ValueError("The table has no rows.")

    def find(self, name: Hashable, argument: str) -> str:
        """Return the table's own spelling of the column, or index level, given as `argument`."""
        wanted, known = tidy_name(name), list(dict.fromkeys([*self.names, *self._levels]))
        if wanted in known:
            return wanted
        alike = [found for found in known if found.casefold() == wanted.casefold()]
        if len(alike) == 1:
            return alike[0]
        raise ValueError(
            f"{argument}={name!r} is not a column of the table. {self._hint(wanted, known)}"
        )

    def _hint(self, wanted: str, known: Sequence[str]) -> str:
        folded = wanted.casefold()
        tops = (cell for column in self._columns.values() for cell in column.iloc[:10])
        if any(tidy_name(cell).casefold() == folded for cell in tops):
            return "It stands below the header: skip the title rows when you read the file."
        if len(known) <= 2 and any(mark in known[0] for mark in ",;\t|"):
            return f"Its header is {known[0]!r}: read the file with the right separator."
        close = difflib.get_close_matches(wanted, known, n=1)
        guess = f"Did you mean {close[0]!r}? " if close else ""
        return f"{guess}The columns are {list(known[:30])}{' and more' * (len(known) > 30)}."

    def __getitem__(self, name: str) -> pd.Series:
        if self.names.count(name) > 1:
            raise ValueError(f"The table has two columns named {name!r}.")
        if name in self._columns:
            return self._columns[name]
        return pd.Series(self._index.get_level_values(self._levels[name]))
