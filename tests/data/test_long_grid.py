import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sktemporal_causal import from_long, to_long

nan = np.nan
ROLES = {"id": "id", "time": "t", "treatment": "a"}


def one_patient(**columns):
    return pd.DataFrame({"id": 1, **columns})


def on_days(days):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(days, unit="D")


@pytest.mark.parametrize(
    "step", ["90D", "90 days", "90d", "3 months", "13W", pd.Timedelta(days=90)]
)
def test_jittered_visits_join_the_nearest_step_and_a_skipped_step_keeps_the_treatment(step):
    table = one_patient(t=on_days([3, 80, 290, 355]), x=[1, 2, 3, 4], a=[0, 1, 0, 1])
    X, A, _ = from_long(table, **ROLES, step=step)
    assert_array_equal(X.values[:, 0], [1, 2, nan, 3, 4])
    assert_array_equal(A, [[0, 1, 1, 0, 1]])
    assert_allclose(np.diff(X.times), X.times[1])
    assert_array_equal(to_long(X)["t"][[0, 1, 3, 4]], table["t"])


def test_each_patient_has_a_grid_of_their_own():
    table = pd.DataFrame({"id": [1, 1, 2, 2], "t": [0, 10, 104, 116], "x": 1.0, "a": 1})
    X, _, _ = from_long(table, **ROLES, step=10)
    assert_array_equal(X.times, [0, 10, 104, 114])


def test_a_reading_after_a_steps_treatment_counts_for_the_next_step():
    table = one_patient(t=[0, 2, 10, 12], x=[1, 99, nan, 98], z=[nan, 97, 5, 96], a=[1, 1, 0, 0])
    X, _, _ = from_long(table, **ROLES, step=10)
    assert_array_equal(X.values, [[1, nan], [99, 5]])
    undecided, _, _ = from_long(table.drop(columns="a"), id="id", time="t", step=10)
    assert_array_equal(undecided.values, X.values)


def test_a_lab_visit_before_the_decision_counts_for_its_own_step():
    table = one_patient(t=[0, 8, 10], x=[1, 2, nan], z=[3, 4, 5], a=[0, nan, 1], y=[nan, 7, nan])
    X, A, y = from_long(table, **ROLES, step=10, outcome="y", outcome_timing="after")
    assert_array_equal(X.values, [[1, 3], [2, 5]])
    assert_array_equal(A, [[0, 1]])
    assert_array_equal(y, [[7, nan]])


def test_a_step_is_treated_if_any_visit_is_and_the_last_record_carries_on():
    _, A, _ = from_long(one_patient(t=[0, 2, 20, 22], x=1.0, a=[1, 0, 0, 1]), **ROLES, step=10)
    assert_array_equal(A, [[1, 0, 1]])


def test_a_visit_without_a_treatment_is_not_a_skipped_step():
    table = one_patient(t=on_days([0, 21, 30]), x=1.0, a=[1, nan, 0])
    with pytest.raises(ValueError, match="missing for patient 1 at time 2024-01-22"):
        from_long(table, **ROLES, step="10D")


def test_a_clock_change_moves_no_visit():
    days = pd.date_range("2024-03-29", periods=5, tz="Europe/Berlin")
    X, _, _ = from_long(one_patient(t=days, x=range(5), a=0), **ROLES, step="1D")
    assert_array_equal(X.values[:, 0], range(5))
    assert to_long(X)["t"].tolist() == days.tolist()


@given(st.sets(st.integers(0, 40), min_size=1), st.integers(1, 9), st.integers(0, 99))
def test_no_reading_comes_after_the_treatment_of_its_step(days, step, seed):
    rng, days = np.random.default_rng(seed), np.array(sorted(days))
    treatment = rng.integers(2, size=len(days))
    table = one_patient(t=days, x=np.where(rng.random(len(days)) < 0.3, nan, days), a=treatment)
    X, _, _ = from_long(table, **ROLES, step=step)
    steps = np.floor((days - days[0]) / step + 0.5)
    for s, read_on in enumerate(X.values[:, 0]):
        assert not read_on > days[steps >= s].min()
    kept = rng.integers(len(days)) + 1
    early, _, _ = from_long(table[:kept], **ROLES, step=step)
    assert_array_equal(early.values, X.values[: len(early.values)])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("90s", "limit is 10,000"),
        ("1h", "50 steps a visit"),
        ("9000D", "into one step"),
        ("3M", "clear unit"),
        ("90", "clear unit"),
        (90, "clear unit"),
        ("0D", "positive"),
    ],
)
def test_a_mistyped_step_is_refused(step, message):
    table = pd.DataFrame({"id": np.repeat(range(100), 2), "t": on_days([0, 90] * 100), "a": 1})
    with pytest.raises(ValueError, match=message):
        from_long(table, **ROLES, step=step)


def test_a_duration_is_no_step_for_numbers():
    with pytest.raises(ValueError, match="step must be a number"):
        from_long(one_patient(t=[0, 90], a=1), **ROLES, step="90D")
