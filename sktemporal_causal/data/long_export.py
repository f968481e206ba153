"""The way back from arrays to a table with a row a step."""

from typing import Any

import numpy as np
import pandas as pd

from . import ragged
from .arrays import as_floats, flatten, is_sequence_list
from .columns import write_columns
from .dates import in_zone
from .panel import Panel
from .target import unpack_target


def to_long(X: Any, A: Any = None, y: Any = None) -> pd.DataFrame:
    """Return a table with a row a patient and step, which `from_long` reads back.

    Parameters
    ----------
    X : Panel, array-like of shape (n, T, d) or (n, d), or a list of (T_i, d) arrays
    A, y : array-like, optional
        In any form that ``fit`` accepts, apart or packed. By default, what a Panel holds as
        history. Values of shape (n,) go on each patient's last row.

    Returns
    -------
    table : pandas.DataFrame
        Id, time, covariates, static columns, treatments and outcome. An outcome that was read
        with ``outcome_timing="before"`` stays in the row where it was read.

    Examples
    --------
    >>> to_long([[[1.5], [2.5]]], A=[[0, 1]], y=[7])
       id  time   x0  treatment  outcome
    0   0     0  1.5        0.0      NaN
    1   0     1  2.5        1.0      7.0
    """
    A, y = unpack_target(A, y, required=False)
    panel = X if isinstance(X, Panel) else Panel(X)
    patients = panel.patients
    columns = [(panel.id_name, panel.ids[patients]), (panel.time_name, _time_column(panel))]
    for names, values in (
        (panel.feature_names, panel.values),
        (panel.static_names, panel.static[patients]),
    ):
        columns += write_columns(values, names, panel.categories).items()
    treatments = panel.treatments if A is None else _by_row(A, panel, "A")
    if treatments is not None:
        treatments = treatments.reshape(len(patients), -1)
        k = treatments.shape[1]
        unnamed = ["treatment"] if k == 1 else [f"treatment{j}" for j in range(k)]
        named = len(panel.treatment_names) == k
        columns += zip(panel.treatment_names if named else unnamed, treatments.T, strict=True)
    outcomes = panel.outcomes if y is None else _by_row(y, panel, "y")
    if outcomes is not None and not _is_mirrored(outcomes, panel):
        columns.append((panel.outcome_name, outcomes))
    headers = pd.Index([name for name, _ in columns])
    if headers.has_duplicates:
        raise ValueError(f"The table would have two columns {headers[headers.duplicated()][0]!r}.")
    return pd.DataFrame(dict(columns))


def _time_column(panel: Panel) -> Any:
    if panel.stamps is not None:
        return in_zone(panel.stamps, panel.time_zone)
    return panel.steps if panel.times is None else panel.times


def _by_row(data: Any, panel: Panel, name: str) -> np.ndarray:
    if len(data) != len(panel):
        raise ValueError(f"{name} has {len(data)} patients but X has {len(panel)}.")
    if not is_sequence_list(data) and np.ndim(data) == 1:
        rows = np.full(len(panel.values), np.nan)
        rows[panel.last_rows] = as_floats(data, name)
        return rows
    rows, lengths = flatten(data, name)
    if name == "y" and (lengths > panel.lengths).any():
        observed = ragged.length_through_last(~np.isnan(rows), lengths)
        for patient in np.flatnonzero(observed > panel.lengths)[:1]:
            raise ValueError(
                f"y runs on past the last step of X for patient {panel.ids[patient]}, and the "
                "table has no row for that. Pass X.to_array(), or the final outcomes."
            )
    return ragged.resize(rows, lengths, panel.lengths)


def _is_mirrored(outcomes: np.ndarray, panel: Panel) -> bool:
    """Tell whether each outcome is the next step's reading of the covariate of the same name."""
    if panel.outcome_name not in panel.feature_names:
        return False
    readings = panel.values[:, panel.feature_names.index(panel.outcome_name)]
    later = np.flatnonzero(panel.steps > 0)
    return np.array_equal(outcomes[later - 1], readings[later], equal_nan=True)
