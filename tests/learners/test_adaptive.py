from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LinearRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

from sktemporal_causal.features.design import Design
from sktemporal_causal.learners import AdaptiveClassifier, AdaptiveRegressor
from sktemporal_causal.nuisance.learners import Learner


def fit_table(mean, n=2000, d=8, probability=False, noise=0.5):
    """Return the default regression of a table, and its root mean squared error on new rows."""
    rng = np.random.default_rng(0)
    X, A = rng.normal(size=(2 * n, d)), rng.integers(2, size=(2 * n, 1)).astype(float)
    truth, design = mean(X, A[:, 0]), Design.stack([(X, True)])
    y = (rng.random(2 * n) < truth) * 1.0 if probability else truth + noise * rng.normal(size=2 * n)
    model = Learner().fit(design[:n], A[:n], y[:n], probability=probability)
    return model, np.sqrt(np.mean((model.predict(design[n:], A[n:]) - truth[n:]) ** 2))


def test_a_linear_outcome_stays_linear():
    model, error = fit_table(lambda X, a: X[:, 0] + a * (1 + X[:, 1]))
    assert error < 0.05 and model.boosting is None
    assert {factor.shape for term in model.terms for factor in term} == {"linear"}


def test_curves_thresholds_and_products_are_found():
    assert (
        fit_table(lambda X, a: np.abs(X[:, 0]) + X[:, 1] * X[:, 2] + a * (X[:, 3] > 0.3))[1] < 0.15
    )


def test_many_weak_curves_are_found_together():
    def mean(X, a):
        return 0.15 * np.abs(X).sum(axis=1)

    # A straight line would leave all of their spread, which is 0.5.
    assert fit_table(mean, n=1000, d=30, noise=1.0)[1] < 0.3


def test_one_untreated_patient_does_not_set_the_effect_among_the_sickest():
    rng = np.random.default_rng(0)
    x = np.sort(rng.lognormal(0, 0.6, 3000))
    A, effect = 1.0 * ((rng.random(3000) < 0.5) | (x > 2.5))[:, None], np.tanh(2 * (x - 1))
    y = x + A[:, 0] * effect + 0.3 * rng.normal(size=3000)
    A[-140], y[-140] = 0, y[-140] + 3
    design = Design.stack([(x[:, None], True)])
    model = Learner().fit(design, A, y, probability=False)
    found = model.predict(design, np.ones_like(A)) - model.predict(design, np.zeros_like(A))
    assert np.sqrt(np.mean((found - effect) ** 2)) < 0.25


def test_boosting_takes_what_products_cannot():
    model, error = fit_table(lambda X, a: 4.0 * (X[:, :3] > 0).all(axis=1))
    assert model.boosting is not None and error < 0.55


def test_a_few_columns_are_found_among_thousands():
    assert fit_table(lambda X, a: X[:, 1500] + a * X[:, 1900], n=400, d=2000)[1] < 0.15


def test_probabilities_are_recovered():
    assert fit_table(lambda X, a: expit(2 * X[:, 0] - a), probability=True)[1] < 0.03


@pytest.mark.parametrize("groups", [None, np.arange(40) // 4])
def test_closed_form_held_out_predictions_equal_refits_under_the_same_penalties(groups):
    rng = np.random.default_rng(0)
    X, A = rng.normal(size=(40, 3)), (np.arange(40)[:, None] % 2).astype(float)
    y, design = (
        X @ [2, -1, 1] + A[:, 0] * (1 + 3 * X[:, 0]) + rng.normal(size=40),
        Design.stack([(X, True)]),
    )
    fitted = Learner().cross_fit(design, A, y, np.ones(40), groups)
    fit, means = fitted.model.linear, np.column_stack([np.ones(40), A])
    given, other = (fitted.model.columns(design, a)[:, 1:] for a in (A, 1 - A))
    assert given.shape[1] >= 3
    projection, level = (np.linalg.lstsq(means, part)[0] for part in (given, y))
    given, other = (
        given - means @ projection,
        other - np.column_stack([np.ones(40), 1 - A]) @ projection,
    )
    found = fitted.predict(design, 1 - A)
    for patient in range(0, 40, 7):
        rest = np.arange(40) != patient if groups is None else groups != groups[patient]
        gram = given[rest].T @ given[rest] + np.diag(fit.noise / fit.variance[1:])
        slopes = np.linalg.solve(gram, given[rest].T @ (y - means @ level)[rest])
        expected = other[patient] @ slopes + [1, 1 - A[patient, 0]] @ level
        assert found[patient] == pytest.approx(expected, abs=0.01)


def test_a_users_model_that_interpolates_is_stacked_away():
    rng = np.random.default_rng(0)
    X, A = rng.normal(size=(120, 19)), rng.integers(2, size=(120, 1)).astype(float)
    y, design = A[:, 0] + rng.normal(size=120), Design.stack([(X, True)])
    plain = Learner(LinearRegression()).fit(design[:45], A[:45], y[:45])
    stacked = Learner(LinearRegression()).cross_fit(design[:60], A[:60], y[:60], np.ones(60)).model
    errors = [np.std(model.predict(design[60:], A[60:]) - A[60:, 0]) for model in (stacked, plain)]
    assert errors[0] < 0.4 < 1 < errors[1]


@given(st.integers(0, 10_000), st.integers(3, 150), st.booleans())
def test_near_copies_and_separation_give_finite_fits(seed, n, probability):
    rng = np.random.default_rng(seed)
    x = rng.standard_t(2, size=(n, 1))
    X = np.hstack([x + 10.0 ** -rng.integers(0, 9, 5) * rng.normal(size=(n, 5)), x > 0, x > 1])
    design = replace(Design.stack([(X, True)]), kept=np.arange(7) < 2)
    y = (x[:, 0] > 0) * 1.0 if probability else x[:, 0] + rng.integers(2) * rng.normal(size=n)
    fitted = Learner().cross_fit(design, X[:, 5:6], y, np.ones(n), probability=probability)
    found = fitted.predict(design, 1 - X[:, 5:6])
    assert np.abs(found - y.mean()).max() <= 20 * np.ptp(y) + 1e-9


def test_the_public_regressor_keeps_to_the_range_and_ignores_offsets():
    X = np.random.default_rng(0).normal(size=(200, 2))
    model = AdaptiveRegressor().fit(X + 1e9, X[:, 0])
    assert_allclose(model.predict(X + 1e9), X[:, 0], atol=0.01)
    assert model.predict([[2e9, 1e9]]) == X[:, 0].max()


@parametrize_with_checks([AdaptiveRegressor(), AdaptiveClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)
