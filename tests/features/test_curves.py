import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

from sktemporal_causal.data.training import read_cohort
from sktemporal_causal.features.curves import NO_CURVES, Curves
from sktemporal_causal.nuisance.assignment import Assignment


def signs(seed, n=2000, missing=0.0):
    """Three columns that rise with illness, three that stray either way, and a flag."""
    rng = np.random.default_rng(seed)
    illness = rng.uniform(0, 3, (n, 1))
    X = illness * np.where(np.arange(7) < 3, 1, rng.choice([-1, 1], (n, 7)))
    X += rng.normal(0, 0.5, X.shape)
    X[:, 6] = illness[:, 0] > 1
    X = X * 10.0 ** rng.integers(-3, 4, 7) + rng.uniform(0, 1000, 7)
    return np.where(rng.random(X.shape) < missing, np.nan, X), illness[:, 0]


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.3]))
def test_only_columns_that_stray_either_way_get_a_curve(seed, missing):
    X, illness = signs(seed, missing=missing)
    curves = Curves.fit(X)
    assert curves.columns.tolist() == [3, 4, 5]
    assert np.array_equal(np.isnan(curves(X)), np.isnan(X[:, 3:6]))
    assert_allclose([np.nanmean(curves(X)), np.nanstd(curves(X))], [0, 1], atol=0.02)
    for curve, column in zip(curves(X).T, X.T[3:], strict=False):
        known = ~np.isnan(curve)
        links = np.abs(np.corrcoef([illness[known], curve[known], column[known]])[0])
        assert links[1] > 0.75 and links[2] < 0.15


@given(st.integers(0, 1000))
def test_columns_that_go_with_no_other_get_none(seed):
    assert not len(Curves.fit(np.random.default_rng(seed).normal(size=(500, 8))).columns)


@given(st.integers(0, 1000))
def test_recording_errors_leave_the_curves(seed):
    (X, _), rng = signs(seed), np.random.default_rng(seed)
    wrong = rng.random(X.shape) < [0.01] * 6 + [0]
    typed = X + wrong * X.std(axis=0) * rng.uniform(100, 5000, X.shape)
    curves = Curves.fit(typed)
    assert np.array_equal(np.isnan(curves(typed)), wrong[:, :6])
    clean = np.hstack([X[:, :3], Curves.fit(X)(X)])
    for found, expected in zip(curves(X).T, clean.T, strict=True):
        assert abs(np.corrcoef(found, expected)[0, 1]) > 0.95


def test_a_score_of_many_two_sided_signs_is_learnt_through_their_curves(monkeypatch):
    rng = np.random.default_rng(0)
    illness = rng.gamma(2, 0.5, (600, 1, 1))
    X = illness * rng.choice([-1, 1], (600, 1, 12)) + rng.normal(size=(600, 4, 12))
    chance = expit(0.2 * np.abs(X).sum(axis=2) - 3)
    cohort = read_cohort(X, rng.random(chance.shape) < chance, illness.ravel())

    def error():
        assignment = Assignment(cohort)
        found = np.hstack([assignment.expected(step) for step in range(4)])
        return np.sqrt(np.mean((found - chance) ** 2))

    with_curves = error()
    monkeypatch.setattr(Curves, "fit", lambda values: NO_CURVES)
    assert with_curves < 0.85 * error()
