"""Sequences of unequal length, stored end to end as one array of rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

CHUNK_CELLS = 4_000_000
# Temporary copies of this size stay in the processor's cache.
CACHED_CELLS = 1_000_000


def first_rows(lengths: np.ndarray) -> np.ndarray:
    """Return the row at which each sequence begins, shape (n,)."""
    return np.cumsum(lengths) - lengths


def step_of_rows(lengths: np.ndarray) -> np.ndarray:
    """Return each row's position within its sequence, shape (rows,)."""
    return np.arange(lengths.sum()) - np.repeat(first_rows(lengths), lengths)


def leading_rows(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the indices of `lengths[i]` rows from each `starts[i]`, shape (sum(lengths),)."""
    return np.repeat(starts, lengths) + step_of_rows(lengths)


def pad(rows: np.ndarray, lengths: np.ndarray, fill: float = np.nan) -> np.ndarray:
    """Turn (rows, ...) into (n, max(lengths), ...), with `fill` after each sequence's end."""
    inside = np.arange(lengths.max(initial=0)) < lengths[:, None]
    padded = np.full(inside.shape + rows.shape[1:], fill, dtype=np.result_type(rows, fill))
    padded[inside] = rows
    return padded


def unflatten(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Turn (rows, ...) into (n, T, ...) for equal lengths, else an object array of n arrays."""
    if (lengths == lengths[0]).all():
        return rows.reshape(len(lengths), lengths[0], *rows.shape[1:])
    ends = np.cumsum(lengths).tolist()
    pieces = (rows[begin:end] for begin, end in zip([0, *ends], ends, strict=False))
    return np.fromiter(pieces, dtype=object, count=len(lengths))


def resize(rows: np.ndarray, lengths: np.ndarray, new_lengths: np.ndarray) -> np.ndarray:
    """Cut each sequence to its new length, or extend it with NaN."""
    if np.array_equal(lengths, new_lengths):
        return rows
    shared = np.minimum(lengths, new_lengths)
    resized = np.full((new_lengths.sum(), *rows.shape[1:]), np.nan, dtype=rows.dtype)
    source = leading_rows(first_rows(lengths), shared)
    resized[leading_rows(first_rows(new_lengths), shared)] = rows[source]
    return resized


def length_through_last(flag: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return how many rows each sequence has up to its last flagged one (0 if none), (n,)."""
    return np.maximum.reduceat(flag * (step_of_rows(lengths) + 1), first_rows(lengths))


def later_steps(lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of step 1, then those of step 2, and so on."""
    rows, left = first_rows(lengths), lengths
    for _ in range(1, lengths.max(initial=0)):
        rows, left = rows[left > 1] + 1, left[left > 1] - 1
        yield rows


def previous(rows: np.ndarray, lengths: np.ndarray, fill: float = np.nan) -> np.ndarray:
    """Return each row's predecessor in its sequence, and `fill` for first rows."""
    shifted = np.roll(rows, 1, axis=0)
    shifted[first_rows(lengths)] = fill
    return shifted


def carry_forward(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Replace each NaN by the latest earlier value of its sequence, where there is one."""
    filled = np.array(rows)
    if np.isnan(filled).any():
        for now in later_steps(lengths):
            current = filled[now]
            filled[now] = np.where(np.isnan(current), filled[now - 1], current)
    return filled


def running_sum(rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the sum of each sequence up to and including each row."""
    total = np.array(rows)
    for now in later_steps(lengths):
        total[now] += total[now - 1]
    return total


def chunks(sizes: np.ndarray, budget: int = CHUNK_CELLS) -> Iterator[slice]:
    """Yield consecutive slices of the items whose `sizes` add up to about `budget` each."""
    edges = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // budget)) + 1
    for begin, end in zip([0, *edges], [*edges, len(sizes)], strict=True):
        yield slice(int(begin), int(end))


def row_chunks(rows: Any) -> Iterator[slice]:
    """Yield slices of a (rows, d) array that are small enough for temporary copies."""
    size = max(CACHED_CELLS // max(rows.shape[1], 1), 1)
    return (slice(begin, begin + size) for begin in range(0, len(rows), size))
