"""What all loaders of real cohorts share: code tables, the attrition count and the result."""

from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import Bunch

from ..data import Panel, ragged


def code_table(name: str, **options: Any) -> pd.DataFrame:
    """Read one of the package's tables of item ids, units, ranges and codes."""
    with (files(__package__) / "tables" / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file, **options)


class Attrition:
    """Counts how many stays or people each rule of a cohort removes."""

    def __init__(self, source: object, first: str, count: int) -> None:
        if not count:
            raise ValueError(f"The cohort from {source} is empty: there are no {first}.")
        self._source = source
        self._rows = [(first, 0, count)]

    def record(self, rule: str, remaining: int) -> None:
        """Note how many meet a rule and all before it. An empty cohort is an error."""
        self._rows.append((rule, self._rows[-1][2] - int(remaining), int(remaining)))
        if not remaining:
            raise ValueError(
                f"The cohort from {self._source} is empty: nobody meets the rule {rule!r}.\n"
                + self.table().to_string(index=False)
            )

    def keep(self, rule: str, table: pd.DataFrame, meets: Any) -> pd.DataFrame:
        """Return the rows of a table, one a stay or person, that meet a rule."""
        self.record(rule, np.sum(meets))
        return table[meets]

    def table(self) -> pd.DataFrame:
        """Return the columns rule, removed and remaining, with a row a rule."""
        return pd.DataFrame(self._rows, columns=["rule", "removed", "remaining"])


def as_bunch(X: Panel, y: np.ndarray | None, question: str, attrition: Attrition) -> Bunch:
    """Pack a cohort. Treatments come from the panel's history, as do outcomes if `y` is None."""
    assert X.treatments is not None
    if y is None:
        assert X.outcomes is not None
        y = ragged.unflatten(X.outcomes.copy(), X.lengths)
    A = ragged.unflatten(X.treatments[:, 0].copy(), X.lengths)
    return Bunch(X=X, A=A, y=y, DESCR=question, attrition=attrition.table())
