import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from sktemporal_causal.data import ragged

cells = st.one_of(st.just(np.nan), st.integers(-9, 9).map(float))
sequences = st.lists(st.lists(cells, min_size=1, max_size=6), min_size=1, max_size=6)


def end_to_end(pieces):
    return np.concatenate(pieces), np.array([len(piece) for piece in pieces])


@given(sequences)
def test_unflatten_and_pad_keep_each_sequence(pieces):
    rows, lengths = end_to_end(pieces)
    split, padded = ragged.unflatten(rows, lengths), ragged.pad(rows, lengths)
    assert (split.dtype == object) == (len(set(lengths)) > 1)
    for piece, alone, row in zip(pieces, split, padded, strict=True):
        assert_array_equal(alone, piece)
        assert_array_equal(row, piece + [np.nan] * (lengths.max() - len(piece)))


@given(sequences)
def test_running_operations_stay_within_a_sequence(pieces):
    rows, lengths = end_to_end(pieces)
    latest = [
        next((v for v in reversed(piece[: t + 1]) if not np.isnan(v)), np.nan)
        for piece in pieces
        for t in range(len(piece))
    ]
    assert_array_equal(ragged.carry_forward(rows, lengths), latest)
    assert_array_equal(
        ragged.previous(rows, lengths), [v for p in pieces for v in [np.nan, *p[:-1]]]
    )
    assert_array_equal(ragged.running_sum(rows, lengths), np.hstack([np.cumsum(p) for p in pieces]))
    through = [max((t + 1 for t, v in enumerate(p) if v > 0), default=0) for p in pieces]
    assert_array_equal(ragged.length_through_last(rows > 0, lengths), through)


@given(sequences, st.integers(1, 7))
def test_resize_cuts_or_extends_with_nan(pieces, length):
    resized = ragged.resize(*end_to_end(pieces), np.full(len(pieces), length))
    assert_array_equal(resized, np.hstack([(p + [np.nan] * length)[:length] for p in pieces]))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(1, 50))
def test_chunks_cover_every_item_once_within_the_budget(sizes, budget):
    parts = [sizes[part] for part in ragged.chunks(np.array(sizes), budget)]
    assert sum(parts, []) == sizes
    assert all(sum(part[:-1]) < budget for part in parts)
