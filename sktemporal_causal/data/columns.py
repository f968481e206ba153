"""Turn a table's columns into floats, with text as category codes."""

from typing import Any

import numpy as np
import pandas as pd


def read_columns(table: Any) -> tuple[np.ndarray, tuple[str, ...], dict[str, tuple[str, ...]]]:
    """Read every column of a pandas or Polars table.

    Returns
    -------
    values : ndarray of shape (rows, columns)
        Numbers as they are, text as the position of its level, and NaN where empty.
    names : tuple of str
    categories : dict
        The levels of each text column.
    """
    values, categories = np.empty(table.shape), {}
    for position, name in enumerate(table.columns):
        column = pd.Series(table[name])
        if pd.api.types.is_numeric_dtype(column):
            values[:, position] = column.to_numpy(dtype=float, na_value=np.nan)
        else:
            codes, levels = pd.factorize(column, sort=True)
            values[:, position] = np.where(codes < 0, np.nan, codes)
            categories[str(name)] = tuple(map(str, levels))
    return values, tuple(map(str, table.columns)), categories
