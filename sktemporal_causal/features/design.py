"""A design matrix, with what a learner may want to know about its columns."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..data import ragged


@dataclass(frozen=True)
class Design:
    """Regressors, stored column by column in single precision.

    Attributes
    ----------
    values : ndarray of shape (m, p)
    blocks : ndarray of shape (p,)
        Columns with the same number are of one kind, such as the covariates two steps ago.
    modifiers : ndarray of shape (p,)
        Flags the columns that may curve, interact, and modify a treatment's effect.
    kept : ndarray of shape (p,)
        Flags the columns that every model adjusts for, whatever the evidence.
    hints : ndarray of shape (q, p), or None
        How each treatment's effect is expected to vary with the columns, up to a factor.
    """

    values: np.ndarray
    blocks: np.ndarray
    modifiers: np.ndarray
    kept: np.ndarray
    hints: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> "Design":
        if isinstance(rows, slice):
            return replace(self, values=self.values[rows])
        if rows.dtype != bool:
            return replace(self, values=self.values.T.take(rows, axis=1).T)
        return self if rows.all() else replace(self, values=self.values.T.compress(rows, axis=1).T)

    @cached_property
    def distinct(self) -> np.ndarray:
        """The `distinct_columns`."""
        return distinct_columns(self.values)

    @cached_property
    def scales(self) -> np.ndarray:
        """The `column_scales`."""
        return column_scales(self.values)

    @classmethod
    def stack(cls, parts: list[tuple[np.ndarray, bool]]) -> "Design":
        """Join (block of shape (m, width), whether it holds modifiers) pairs."""
        widths = [block.shape[1] for block, _ in parts]
        values = np.empty((len(parts[0][0]), sum(widths)), np.float32, order="F")
        np.concatenate([block for block, _ in parts], axis=1, out=values, casting="unsafe")
        return cls(
            values,
            np.repeat(np.arange(len(parts)), widths),
            np.repeat([modifies for _, modifies in parts], widths),
            np.zeros(sum(widths), dtype=bool),
        )

    def with_block(self, block: np.ndarray, modifies: bool = False, kept: bool = False) -> "Design":
        """Return the design with further columns (m, width)."""
        width = block.shape[1]
        return Design(
            Design.stack([(self.values, False), (block, False)]).values,
            np.append(self.blocks, np.full(width, self.blocks.max(initial=0) + 1)),
            np.append(self.modifiers, np.full(width, modifies)),
            np.append(self.kept, np.full(width, kept)),
        )


def column_scales(X: np.ndarray) -> np.ndarray:
    """Return the mean and the standard deviation of each column of X (m, p), shape (2, p)."""
    scales = np.empty((2, X.shape[1]), np.float32)
    for part in ragged.row_chunks(X.T):
        scales[:, part] = X[:, part].mean(axis=0), X[:, part].std(axis=0)
    return scales


def distinct_columns(X: np.ndarray) -> np.ndarray:
    """Return the positions of the columns of X (m, p) that vary, without later copies."""
    # Early steps repeat the same covariates as their first values, their means and their lags.
    probe = np.einsum("ij,i->j", X, np.cos(np.arange(len(X))), dtype=float)
    distinct = np.sort(np.unique(probe, return_index=True)[1])
    return distinct[np.ptp(X, axis=0)[distinct] > 1e-6 * np.abs(X[0, distinct])]
