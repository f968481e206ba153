import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.model_selection import train_test_split

from sktemporal_causal import Panel
from sktemporal_causal.data.training import read_cohort

LENGTHS = np.array([3, 1, 2, 4])
ROWS = np.arange(10.0)


@pytest.fixture(scope="module")
def panel():
    return Panel(
        np.column_stack([ROWS, -ROWS]),
        lengths=LENGTHS,
        static=[[0], [10], [20], [30]],
        times=2 * ROWS,
        treatments=ROWS % 2,
        outcomes=ROWS + 0.5,
        stamps=ROWS,
        ids=list("abcd"),
    )


def test_all_forms_of_x_agree():
    X = np.random.default_rng(0).normal(size=(3, 4, 2))
    tables = [pd.DataFrame(x, columns=["a", "b"]) for x in X]
    tables[1] = tables[1][["b", "a"]]
    polars = [pl.DataFrame({"a": x[:, 0], "b": x[:, 1]}) for x in X]
    for form in (X, list(X), X.tolist(), tables, polars, np.ma.masked_array(X)):
        assert_array_equal(Panel(form).to_array(), X)
    assert_array_equal(Panel(X[:, 0]).to_array(), X[:, :1])


@given(st.lists(st.integers(0, 3), min_size=1, max_size=8), st.integers(1, 5))
def test_selection_keeps_every_field_with_its_patient(panel, patients, steps):
    part = panel[np.array(patients), :steps]
    rows = np.hstack([np.flatnonzero(panel.patients == i)[:steps] for i in patients])
    for field in ("values", "times", "treatments", "outcomes", "stamps"):
        assert_array_equal(getattr(part, field), getattr(panel, field)[rows])
    assert_array_equal(part.ids, panel.ids[patients])
    assert_array_equal(part.static, panel.static[patients])


def test_scikit_learn_splits_by_patient(panel):
    train, test = train_test_split(panel, test_size=1, random_state=0)
    assert sorted([*train.ids, *test.ids]) == list("abcd")
    assert panel.shape == (4, 4, 2) and len(train) == 3
    assert panel[LENGTHS > 2].ids.tolist() == ["a", "d"]


def test_it_stays_read_only_through_a_pickle(panel):
    for copy in (panel, pickle.loads(pickle.dumps(panel))):
        assert_array_equal(copy.to_array(), panel.to_array())
        with pytest.raises(ValueError, match="read-only"):
            copy.values[0] = 1
        with pytest.raises(AttributeError, match="read-only"):
            copy.ids = None


def test_the_callers_array_stays_writable_and_is_not_copied():
    X = np.zeros((2, 3, 1), dtype=np.float32)
    assert np.shares_memory(Panel(X).values, X) and X.flags.writeable


def test_arithmetic_cannot_silently_drop_the_history(panel):
    with pytest.raises(TypeError):
        np.log1p(panel)
    with pytest.raises(IndexError, match="to_array"):
        panel[:, 1:]


def test_a_tables_text_is_read_as_from_long_reads_it():
    panel = Panel(
        pd.DataFrame({"ward": ["ICU ", "icu", "Day", None], "ldl": ["1.5", "2", "", "4"]})
    )
    assert panel.categories == {"ward": ("day", "icu")}
    assert_array_equal(panel.values, [[1, 1.5], [1, 2], [0, np.nan], [np.nan, 4]])


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.zeros(3), {}, "must have shape"),
        (np.zeros((0, 2, 1)), {}, "no patients"),
        ([np.zeros((2, 1)), np.zeros((0, 1))], {}, "no steps"),
        ([np.zeros((2, 1)), np.zeros((2, 2))], {}, r"X\[1\] has shape"),
        (np.zeros((1, 10_001, 1)), {}, "limit is 10,000"),
        ([[[0.0], [np.inf]]], {"ids": ["p7"]}, "'x0' for patient p7 at step 1"),
        (np.zeros((2, 2, 1)), {"static": np.zeros((3, 1))}, "static has 3 patients"),
        (np.zeros((1, 2, 1)), {"times": [[1, 1]]}, "must be finite and rise"),
        (np.zeros((1, 2, 2)), {"feature_names": ["a", "a"]}, "two columns named 'a'"),
        ([pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})], {}, "differ in the columns"),
        (
            pd.DataFrame({"name": [f"Patient {i}" for i in range(40)]}),
            {},
            "'name' looks like an id",
        ),
    ],
)
def test_bad_input_is_named(X, options, message):
    with pytest.raises(ValueError, match=message):
        Panel(X, **options)


def test_sparse_input_is_refused():
    with pytest.raises(TypeError, match="sparse"):
        Panel(sparse.eye(3).tocsr())


def test_sparse_counts_that_end_in_zeros_by_chance_are_not_taken_for_padding():
    rng = np.random.default_rng(0)
    X, A = rng.poisson(2, (200, 3, 6)).astype(float), rng.integers(2, size=(200, 3))
    X[0, -1] = 0
    assert read_cohort(X, A, X[:, 0, 0]).panel.lengths.min() == 3
    X[:20, -1] = 0
    with pytest.raises(ValueError, match="looks like padding"):
        read_cohort(X, A, X[:, 0, 0])
