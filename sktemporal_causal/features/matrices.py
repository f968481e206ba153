"""Matrices with a row a patient, worked on a chunk of rows at a time so that none is copied."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data import ragged


class LazyMatrix:
    """A matrix of `shape` (m, p) that is never held whole: `read` works out a slice of its rows."""

    def __init__(self, shape: tuple[int, int], read: Callable[[slice], np.ndarray]) -> None:
        self.shape, self._read = shape, read

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        return self._read(rows)

    def __matmul__(self, coef: np.ndarray) -> np.ndarray:
        return by_rows(self, lambda rows: self[rows] @ coef)


Matrix = np.ndarray | LazyMatrix


def side_by_side(*parts: Matrix) -> LazyMatrix:
    """Join matrices (m, width) in double precision."""
    shape = len(parts[0]), sum(part.shape[1] for part in parts)

    def read(rows: slice) -> np.ndarray:
        blocks = [part[rows] for part in parts]
        return np.concatenate(blocks, 1, np.empty((len(blocks[0]), shape[1]), order="F"))

    return LazyMatrix(shape, read)


def by_rows(X: Matrix, compute: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Gather what `compute` gives for each chunk of the rows of X, shape (m, ...)."""
    first, *others = [*ragged.row_chunks(X)] or [slice(0)]
    found = compute(first)
    if not others:
        return found
    whole = np.empty_like(found, shape=(len(X), *found.shape[1:]))
    whole[first] = found
    for rows in others:
        whole[rows] = compute(rows)
    return whole


def pairwise(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean products of columns over the rows where both are known, and those counts."""
    gaps = np.isnan(left), np.isnan(right)
    if not (gaps[0].any() or gaps[1].any()):
        means = left.T @ right / max(len(left), 1)
        return means, np.full(means.shape, len(left))
    counts = (~gaps[0]).T.astype(left.dtype) @ ~gaps[1]
    sums = np.where(gaps[0], 0, left).T @ np.where(gaps[1], 0, right)
    return sums / np.maximum(counts, 1), counts


@dataclass(frozen=True)
class Scatter:
    """The weighted means of columns, and their sums of products about those means.

    Attributes
    ----------
    centre : ndarray of shape (p,)
    gram : ndarray of shape (p, p)
    cross : ndarray of shape (p, ...)
        The sums of each centred column times a target, which comes with its weights in it.
    total : float
        The sum of the weights.
    """

    centre: np.ndarray
    gram: np.ndarray
    cross: np.ndarray
    total: float

    @classmethod
    def of(
        cls, X: Matrix, weight: np.ndarray | None = None, target: np.ndarray | None = None
    ) -> "Scatter":
        """Read X (m, p) once, with weights (m,) and a target (m, ...), in double precision."""
        (m, p), origin = X.shape, np.zeros(X.shape[1])
        weight = np.ones(m) if weight is None else weight
        target = np.empty((m, 0)) if target is None else target
        gram, sums, cross = np.zeros((p, p)), np.zeros(p), np.zeros((p, *target.shape[1:]))
        for rows in ragged.row_chunks(X):
            block = X[rows]
            # Sums about a point among the rows lose no digits to a large offset.
            origin = origin if rows.start else block.mean(axis=0, dtype=float)
            block = block - origin
            sums += weight[rows] @ block
            cross += block.T @ target[rows]
            if (weight[rows] != 1).any():
                block *= np.sqrt(weight[rows, None])
            gram += block.T @ block
        total = float(weight.sum())
        offset = sums / max(total, 1e-300)
        gram -= np.outer(offset, offset) * total
        np.fill_diagonal(gram, gram.diagonal().clip(0))
        cross -= np.multiply.outer(offset, target.sum(axis=0))
        return cls(origin + offset, gram, cross, total)

    def first(self, count: int) -> "Scatter":
        """Return the sums of the first `count` columns."""
        return Scatter(
            self.centre[:count], self.gram[:count, :count], self.cross[:count], self.total
        )

    def about(self, point: np.ndarray | float) -> np.ndarray:
        """Return the sums of products about another point (p,), shape (p, p)."""
        return self.gram + self.total * np.outer(self.centre - point, self.centre - point)
