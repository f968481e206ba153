import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.svm import LinearSVC

from sktemporal_causal import GFormula, SequentialDR
from sktemporal_causal.datasets import make_observed_confounding
from sktemporal_causal.exceptions import ClippedWeightsWarning
from sktemporal_causal.metrics import pehe

pytestmark = pytest.mark.filterwarnings("ignore::sktemporal_causal.exceptions.ThinSupportWarning")


def fit(data, **parameters):
    return SequentialDR(random_state=0, **parameters).fit(data.X, data.A, data.y)


def naive(data):
    return np.nanmean(data.y[(data.A == 1).all(axis=1)]) - np.nanmean(
        data.y[(data.A == 0).all(axis=1)]
    )


def table(n, seed=0, confounding=1.0):
    """One decision, confounded by the first column, with an effect that the second changes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    chance = expit(confounding * X[:, 0])
    A, effect = (rng.random(n) < chance).astype(int), 1 + X[:, 1]
    return X, A, 2 * X[:, 0] + A * effect + rng.normal(size=n), effect, chance


@pytest.fixture(scope="module")
def data():
    return make_observed_confounding(4000, 3, 4, random_state=3)


@pytest.fixture(scope="module")
def model(data):
    return fit(data)


def test_plans_and_later_starts_are_recovered(data, model):
    X, truth = data.X, data.true_outcome
    assert abs(naive(data) - data.effect.mean()) > 1
    assert pehe(data.effect, model.effect(X)) ** 0.5 < 0.2
    assert pehe(truth([1, 0, 1]), model.potential_outcome(X, [1, 0, 1])) ** 0.5 < 0.25
    assert pehe(truth(1, 2) - truth(0, 2), model.effect(X, start=2, A=data.A)) ** 0.5 < 0.2


def test_a_rule_is_recovered():
    def simulate(rule):
        rng = np.random.default_rng(0)
        X, A, x, y = np.empty((3000, 3, 1)), np.empty((3000, 3)), rng.normal(size=3000), 0.0
        for t in range(3):
            X[:, t, 0], draw = x, rng.random(3000)
            A[:, t] = draw < expit(x) if rule is None else rule(x)
            y = y + x - A[:, t] * x
            x = 0.7 * x - 0.5 * A[:, t] + 0.7 * rng.normal(size=3000)
        return X, A, y + 0.5 * rng.normal(size=3000)

    X, A, y = simulate(None)
    truth = (simulate(lambda x: x > 0)[2] - simulate(lambda x: 0)[2]).mean()
    followed = ((X[:, :, 0] > 0) == A).all(axis=1)
    assert abs(y[followed].mean() - y[~A.any(axis=1)].mean() - truth) > 0.8
    found = SequentialDR(random_state=0).fit(X, A, y).ate(X, T1=lambda h: h["x0"] > 0)
    assert found == pytest.approx(truth, abs=0.15)


@pytest.mark.parametrize("smoothing", [0, 1])
def test_either_model_may_be_wrong_but_not_both(data, smoothing):
    def error(regressor, classifier):
        found = fit(data, regressor=regressor, classifier=classifier, smoothing=smoothing)
        return abs(found.ate(data.X) - data.effect.mean())

    assert error(DummyRegressor(), LogisticRegression()) < 0.35
    assert error(Ridge(), DummyClassifier()) < 0.2
    assert error(DummyRegressor(), DummyClassifier()) > 0.6


@pytest.mark.parametrize("weighting", ["variance", "overlap", None])
def test_the_final_regression_finds_who_benefits_without_an_outcome_model(weighting):
    X, A, y, effect, _ = table(4000)
    model = SequentialDR(DummyRegressor(), weighting=weighting, random_state=0).fit(X, A, y)
    assert pehe(effect, model.effect(X)) ** 0.5 < 0.4


def test_a_final_model_sets_the_shape_and_gets_bootstrap_intervals():
    X, A, y, effect, _ = table(1000)
    flat = SequentialDR(final_model=DummyRegressor(), random_state=0).fit(X, A, y)
    assert np.ptp(flat.effect(X)) < 1e-9
    linear = SequentialDR(final_model=LinearRegression(), n_bootstrap=8, random_state=0).fit(
        X, A, y
    )
    assert pehe(effect, linear.effect(X)) ** 0.5 < 0.25
    assert flat.ate(X) == pytest.approx(linear.ate(X), abs=0.01)
    assert linear.effect_inference(X).dof == 7


def test_the_average_and_its_error_are_those_of_normalised_weighting():
    X, A, y, _, chance = table(2000)
    charted = np.column_stack([X, chance])
    model = SequentialDR(DummyRegressor(), propensity="x3", max_weight=np.inf, random_state=0)
    found = model.fit(charted, A, y).ate_inference(charted)
    arms = [w / w.mean() for w in (A / chance, (1 - A) / (1 - chance))]
    assert found.mean_point == pytest.approx(np.mean(y * np.subtract(*arms)), abs=0.01)
    terms = np.subtract(*(w * (y - np.mean(w * y)) for w in arms))
    assert found.stderr == pytest.approx(terms.std() / 2000**0.5, rel=0.3)


def test_known_propensities_stay_with_their_patients():
    X, A, y, effect, chance = table(3000)
    frame = pd.DataFrame({"age": X[:, 1], "chance": chance})
    parts = {"regressor": DummyRegressor(), "classifier": DummyClassifier(), "random_state": 0}
    assert SequentialDR(**parts).fit(frame, A, y).ate(frame) > effect.mean() + 1
    by_name = SequentialDR(**parts, propensity="chance").fit(frame, A, y)
    assert by_name.ate(frame) == pytest.approx(effect.mean(), abs=0.3)
    by_function = SequentialDR(**parts, propensity=lambda h: h["chance"])
    by_function.fit(frame[::-1], A[::-1], y[::-1])
    np.testing.assert_allclose(by_function.effect(frame), by_name.effect(frame))


def test_a_trials_constant_is_used_at_every_step():
    rng = np.random.default_rng(0)
    X, A = rng.normal(size=(500, 2, 1)), rng.random((500, 2)) < 0.4
    y = A.sum(axis=1) + rng.normal(size=500)
    model = SequentialDR(DummyRegressor(), propensity=0.4, smoothing=0, random_state=0).fit(X, A, y)
    assert model.potential_outcome(X, 0).mean() == pytest.approx(y[~A.any(axis=1)].mean(), abs=0.01)


def test_clipped_weights_are_counted_and_warned_about():
    X, A, y, _, chance = table(1000, confounding=2)
    charted = np.column_stack([X, chance])
    with pytest.warns(ClippedWeightsWarning, match="clipped at max_weight=5"):
        model = SequentialDR(propensity="x3", max_weight=5).fit(charted, A, y)
    assert model.n_clipped_ == np.sum(np.where(A, chance, 1 - chance) < 0.2) > 0
    assert f"{model.n_clipped_} clipped" in repr(model.summary())
    with warnings.catch_warnings(action="error", category=ClippedWeightsWarning):
        assert model.set_params(max_weight=np.inf).fit(charted, A, y).n_clipped_ == 0
        barely = (1 / np.where(A, chance, 1 - chance)).max() - 1
        assert model.set_params(max_weight=barely).fit(charted, A, y).n_clipped_ == 1


def test_intervals_cover_without_being_wide():
    errors, stderrs, covered = [], [], []
    for seed in range(40):
        X, A, y, effect, _ = table(400, seed)
        found = SequentialDR(random_state=0).fit(X, A, y).effect_inference(X)
        (lower, upper), average = found.conf_int(), found.population_summary()
        errors.append(average.mean_point - effect.mean())
        stderrs.append(average.stderr)
        covered.append(np.mean((lower < effect) & (effect < upper)))
    assert 0.75 < np.sqrt(np.mean(np.square(errors))) / np.mean(stderrs) < 1.3
    assert np.mean(covered) > 0.9


def test_plans_a_patient_get_their_shared_plans_answers_and_errors(data, model):
    X, own = data.X[:50], np.arange(50) % 2
    mixed = model.effect_inference(X, T1=own, T0=[0, 0, 1])
    shared = [model.effect_inference(X, T1=T, T0=[0, 0, 1]) for T in (0, 1)]
    for name in ("point_estimate", "stderr"):
        wanted = np.choose(own, [getattr(part, name) for part in shared])
        np.testing.assert_allclose(getattr(mixed, name), wanted)
    assert model.effect_inference(X, T1=1, T0=1).stderr.max() < 1e-9


def events(n, plan=None):
    """Three steps in which the sick are treated more, have more events, and drop out more."""
    rng, X, A, y = np.random.default_rng(0), np.empty((n, 3, 1)), *np.empty((2, n, 3))
    x, event, gone = rng.normal(size=n), np.zeros(n, dtype=bool), np.zeros(n, dtype=bool)
    for t in range(3):
        a = rng.random(n) < expit(0.5 * x) if plan is None else plan
        event |= ~gone & (rng.random(n) < expit(1.5 * x - a - 1.5))
        X[:, t, 0], A[:, t] = np.where(gone, np.nan, x), np.where(gone, np.nan, a)
        y[:, t] = np.where(gone, np.nan, event)
        gone |= ~event & (plan is None) & (rng.random(n) < expit(x - a - 0.5))
        x = 0.8 * x - 0.3 * a + 0.6 * rng.normal(size=n)
    return X, A, y


def test_time_to_event_under_informative_drop_out():
    (X, A, y), (never, always) = events(8000), (events(200_000, T)[2].mean(axis=0) for T in (0, 1))
    model, known = SequentialDR(random_state=0).fit(X, A, y), ~np.isnan(y[:, -1])
    for horizon in (1, 2, 3):
        risks = [model.potential_outcome(X, T, horizon=horizon).mean() for T in (0, 1)]
        np.testing.assert_allclose(risks, [never[horizon - 1], always[horizon - 1]], atol=0.03)
    lower, upper = model.ate_interval(X)
    assert lower < always[-1] - never[-1] < upper
    complete = SequentialDR(random_state=0).fit(X[known], A[known], y[known])
    assert complete.potential_outcome(X, 0).mean() > never[-1] + 0.1
    assert complete.ate_interval(X)[1] < always[-1] - never[-1]


def test_risks_stay_in_range_even_if_the_weights_would_leave_it():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    A, y = rng.random(300) < expit(2 * X[:, 0]), rng.random(300) < expit(3 * X[:, 0] + 3)
    for model in (SequentialDR(), SequentialDR(LinearRegression(), final_model=Ridge())):
        model.set_params(n_bootstrap=3, random_state=0).fit(X, A, y)
        for T in (0, 1):
            found = model.potential_outcome_inference(3 * X, T)
            assert np.min([found.point_estimate, *found.conf_int()]) >= 0
            assert np.max([found.point_estimate, *found.conf_int()]) <= 1


def test_treatment_that_once_begun_never_stops():
    rng = np.random.default_rng(0)
    X, A, x, on = np.empty((3000, 4, 1)), np.empty((3000, 4)), rng.normal(size=3000), False
    for t in range(4):
        on = on | (rng.random(3000) < expit(x - 1))
        X[:, t, 0], A[:, t] = x, on
        x = 0.8 * x - 0.5 * on + 0.6 * rng.normal(size=3000)
    y = x + 0.5 * rng.normal(size=3000)
    assert y[A[:, 0] == 1].mean() - y[A[:, -1] == 0].mean() > -1
    waiting = A[:, 1] == 0
    for smoothing in (0, 1):
        model = SequentialDR(smoothing=smoothing, random_state=0).fit(X, A, y)
        assert model.ate(X) == pytest.approx(-0.5 * (1 - 0.8**4) / 0.2, abs=0.15)
        late = model.ate_inference(X[waiting], start=2, A=A[waiting])
        assert late.mean_point == pytest.approx(-0.9, abs=0.18)
        # Over repeated cohorts the error is 0.06: those already treated add no precision.
        assert 0.052 < late.stderr < 0.09


def test_two_treatments_at_once():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 2, 2))
    A = (rng.random((3000, 2, 2)) < expit(X)).astype(float)
    y = X.sum(axis=(1, 2)) + (A @ [1, -0.5]).sum(axis=1) + rng.normal(size=3000)
    both_wrong = GFormula(DummyRegressor()).fit(X, A, y).ate(X, T1=[1, 0])
    assert abs(both_wrong - 2) > 1
    assert SequentialDR(random_state=0).fit(X, A, y).ate(X, T1=[1, 0]) == pytest.approx(2, abs=0.4)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"regressor": LogisticRegression()}, "regressor must be"),
        ({"final_model": "linear"}, "final_model must be"),
        ({"classifier": LinearSVC()}, "predict_proba"),
        ({"weighting": "ivw"}, "weighting must be"),
        ({"max_weight": 0.01}, "max_weight"),
        ({"max_weight": None}, "max_weight must be 'auto' or a number"),
        ({"smoothing": 2}, "smoothing"),
        ({"n_folds": 1}, "n_folds"),
        ({"propensity": "dose"}, "propensity must name a column"),
        ({"propensity": "x0"}, r"probability of treatment, but is .* for patient \d+ at step 0"),
        ({"propensity": 1.0}, "who had 0"),
        ({"propensity": np.full(100, 0.5)}, "in a column of X"),
    ],
)
def test_bad_parameters_are_named(parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SequentialDR(**parameters).fit(*table(100)[:3])
