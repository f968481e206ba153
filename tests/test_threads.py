"""SciPy's BLAS is held to one thread only while a fit runs."""

import pytest
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_info, threadpool_limits

from sktemporal_causal import GFormula
from sktemporal_causal.datasets import make_observed_confounding
from sktemporal_causal.threads import serial_scipy


def counts():
    return sorted(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


@pytest.fixture(autouse=True)
def two_threads():
    if len(counts()) != 2:
        pytest.skip("NumPy and SciPy do not each have their own BLAS")
    with threadpool_limits(2, "blas"):
        yield


def test_a_failed_fit_held_only_scipy_and_lets_go():
    class Failing(Ridge):
        def fit(self, X, y):
            raise RuntimeError(f"threads {counts()}")

    data = make_observed_confounding(100, 2, 2, random_state=0)
    with pytest.raises(RuntimeError, match=r"threads \[1, 2\]"):
        GFormula(Failing()).fit(data.X, data.A, data.y)
    assert counts() == [2, 2]


def test_overlapping_holders_may_leave_in_any_order():
    first, second = serial_scipy(), serial_scipy()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert counts() == [1, 2]
    second.__exit__(None, None, None)
    assert counts() == [2, 2]
