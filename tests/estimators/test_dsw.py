import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit

from sktemporal_causal import DSW
from sktemporal_causal.datasets import make_hidden_state, make_observed_confounding
from sktemporal_causal.diagnostics import crude_difference
from sktemporal_causal.estimators.weighted.weights import Weights
from sktemporal_causal.estimators.weighted.windows import Windows
from sktemporal_causal.metrics import outcome_rmse, pehe


def fit(X, A, y, **parameters):
    return DSW(16, max_epochs=10, batch_size=256, lr=0.01, random_state=0, **parameters).fit(
        X, A, y
    )


@pytest.fixture(scope="module")
def data():
    return make_observed_confounding(4000, 3, 4, random_state=2)


@pytest.fixture(scope="module")
def model(data):
    return fit(data.X, data.A, data.y)


def test_recovers_effects_that_the_crude_comparison_misses(data, model):
    assert abs(crude_difference(data.X, data.A, data.y) - data.effect.mean()) > 0.75
    assert model.ate(data.X) == pytest.approx(data.effect.mean(), abs=0.25)
    assert pehe(data.effect, model.effect(data.X)) < data.effect.var() / 3


def test_answers_other_plans_and_starts(data, model):
    found = model.potential_outcome(data.X, [0, 1], start=1, A=data.A)
    assert pehe(data.true_outcome([0, 1], 1), found) ** 0.5 < 0.35


def test_predicts_the_factual_outcome_from_the_whole_chart(data, model):
    best = np.where(data.A[:, 2], data.true_outcome(1, 2), data.true_outcome(0, 2))
    found = model.predict_outcome(data.X, data.A)
    assert outcome_rmse(data.y, found) < 1.03 * outcome_rmse(data.y, best)


@pytest.mark.parametrize("weights, surprises", [(True, False), (False, True), (False, False)])
def test_weights_and_surprises_each_remove_later_confounding(monkeypatch, weights, surprises):
    rng, n = np.random.default_rng(0), 4000
    X, A, marker = np.empty((n, 3, 1)), np.empty((n, 3)), rng.normal(size=n)
    for t in range(3):
        X[:, t, 0], A[:, t] = marker, rng.random(n) < expit(marker)
        marker = 0.7 * marker - A[:, t] + rng.normal(size=n)
    if not weights:
        monkeypatch.setattr(Weights, "of", lambda _, runs, cap: np.ones((len(runs.lag), 3)))
    if not surprises:
        monkeypatch.setattr(Weights, "surprises", lambda _, reading, rows: np.zeros((len(rows), 1)))
    error = abs(fit(X, A, marker).ate(X) + 1 + 0.7 + 0.7**2)
    assert error < 0.25 if weights or surprises else error > 0.6


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(0, 3))
def test_a_run_counts_each_later_value_once(lengths, start):
    lengths = np.array(lengths)
    values = np.random.default_rng(0).normal(size=(lengths.sum() + start, 1))
    starts = start + lengths.cumsum() - lengths
    found = Windows.recorded(starts, lengths, values).since_start(values, lengths.cumsum() - 1)
    expected = [
        values[first + 1 : first + n].sum() for first, n in zip(starts, lengths, strict=True)
    ]
    assert_allclose(found.sum(axis=1), expected, atol=1e-12)


def test_weights_are_stabilised_and_capped(model):
    cohort = model.cohort_
    runs = Windows.recorded(cohort.panel.first_rows, cohort.panel.lengths, cohort.treatments)
    weights = model.outcomes_.weights.of(runs, 8.0)[:, 0].reshape(-1, 3)
    assert_allclose(weights.mean(axis=0), 1, atol=0.01)
    assert_allclose(weights[:, 0], 1)
    assert 0 < weights[:, 1].std() < weights[:, 2].std() and weights.max() <= 8


def test_recovers_a_risk_difference_under_drop_out():
    options = {"outcome": "event", "dropout": 0.1, "confounding": 1.0, "effect_size": 2.0}
    data = make_hidden_state(6000, 3, 3, decisions="chart", random_state=0, **options)
    model, truth = fit(data.X, data.A, data.y), data.effect.mean()
    assert model.ate(data.X) == pytest.approx(truth, abs=0.035)
    assert abs(crude_difference(data.X, data.A, data.y) - truth) > 0.07
    risks = model.potential_outcome(data.X, 0)
    assert 0 < risks.min() < risks.max() < 1


def test_a_rule_decides_one_step_only(data, model):
    X, A = data.X[:50], data.A[:50]

    def rule(history):
        return history[:, -1, 0] > 0

    by_rule = model.effect(X, T1=rule, start=2, A=A)
    assert_allclose(by_rule, (X[:, 2, 0] > 0) * model.effect(X, start=2, A=A), atol=1e-12)
    with pytest.raises(ValueError, match="DSW cannot follow the rule T1 over several steps"):
        model.effect(X, T1=rule)


@given(st.integers(0, 1000))
def test_later_charts_and_other_patients_change_nothing(data, model, seed):
    X = data.X[seed : seed + 4].copy()
    expected = model.effect(X)[:2]
    X[:, 1:] = np.random.default_rng(seed).normal(size=X[:, 1:].shape)
    assert_allclose(model.effect(X[:2]), expected)


@pytest.mark.parametrize("name, value", [("dropout", 1.0), ("hidden_size", 0), ("lr", -1)])
def test_bad_parameters_are_named(data, name, value):
    with pytest.raises(ValueError, match=name):
        DSW(**{name: value}).fit(data.X[:50], data.A[:50], data.y[:50])
