import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit

from sktemporal_causal import VTD, Panel, SequentialDR
from sktemporal_causal.datasets import make_hidden_state
from sktemporal_causal.exceptions import CohortNeededError
from sktemporal_causal.regimes import Natural, Shift
from sktemporal_causal.statespace.revelation import Revelation

pytestmark = pytest.mark.filterwarnings("ignore::sktemporal_causal.exceptions.ThinSupportWarning")


def fit(X, A, y, **settings):
    return VTD(**{"max_epochs": 3, "n_bootstrap": 8, "random_state": 0} | settings).fit(X, A, y)


def placebo(n=2000, steps=3, read=None, decide=None, seed=0):
    """Six proxies of a state that sways a useless treatment, and the outcome."""
    rng = np.random.default_rng(seed)
    X, A, state = np.empty((n, steps, 6)), np.zeros((n, steps)), rng.normal(size=n)
    for t in range(steps):
        noise = rng.normal(size=(n, 6))
        X[:, t] = read(state[:, None], noise) if read else state[:, None] + 1.4 * noise
        habit = 1.5 * (A[:, t - 1] - 0.5) * (t > 0)
        A[:, t] = rng.random(n) < expit((decide(X[:, : t + 1]) if decide else 1.4 * state) + habit)
        state = 0.9 * state + 0.436 * rng.normal(size=n)
    return X, A, 1.5 * state + 0.4 * rng.normal(size=n)


def assert_corrected(model, X, truth, share=0.4):
    """The answer is near the truth, which adjusting for the covariates alone is not."""
    error, bias = model.ate(X) - truth, model.hidden_bias(X).mean()
    assert model.hidden_confounding_
    assert abs(error) < share * abs(error + bias)


@pytest.fixture(scope="module")
def data():
    return make_hidden_state(3000, 4, random_state=2)


@pytest.fixture(scope="module")
def model(data):
    return fit(data.X, data.A, data.y)


def test_the_interval_holds_the_truth_and_not_the_adjusted_effect(data, model):
    assert_corrected(model, data.X, data.effect.mean(), 0.25)
    lower, upper = model.ate_interval(data.X)
    adjusted = fit(data.X, data.A, data.y, hidden_confounding=False, max_epochs=0).ate(data.X)
    assert lower < data.effect.mean() < upper < adjusted
    biases = [model.hidden_bias(data.X, T1=T, T0=None).mean() for T in (1, 0)]
    assert model.ate(data.X) + biases[0] - biases[1] == pytest.approx(adjusted, abs=0.08)
    assert f"{adjusted:.1f}"[:-1] in str(model.summary())


def test_the_beliefs_are_calibrated_and_causal(data, model):
    beliefs, true = model.beliefs(data.X, data.A), data.hidden.reshape(-1, 2)
    state = np.column_stack([beliefs.state.reshape(-1, 2), np.ones(len(true))])
    coef = np.linalg.lstsq(state, true)[0]
    claimed = coef[:2].T @ beliefs.covariance.mean(axis=(0, 1)) @ coef[:2]
    assert_allclose(claimed, np.cov((true - state @ coef).T), atol=0.05)
    assert_allclose(model.transform(data.X[:, :2], data.A[:, :2]), beliefs.state[:, :2], atol=1e-6)

    # A decision moves the belief by as much as it truly tells about the state.
    rows, positions = model.corrector_.rows, model.cohort_.positions
    revelation = Revelation([model.accounts_[0][0]], model.cohort_, rows)
    move = (revelation(np.arange(len(true)), rows.given)[0] - rows.beliefs.mean) @ coef[:2]
    error = (true - state @ coef).reshape(data.hidden.shape)[positions].reshape(-1, 2)
    assert np.sum(move * error) / np.sum(move**2) == pytest.approx(1, abs=0.15)


def test_rules_and_usual_care(data, model):
    always = model.effect(data.X, T1=lambda history: np.ones(len(history)))
    assert_allclose(always, model.effect(data.X))
    assert always.mean() < model.ate(data.X, T1=lambda history: history["x0"] > 0) < 0
    assert_allclose(model.hidden_bias(data.X, T1=Natural(), T0=None), 0, atol=1e-8)


def test_a_loaded_model_answers_what_was_asked(data, model):
    interval, loaded = model.ate_interval(data.X), pickle.loads(pickle.dumps(model))
    assert_allclose(loaded.ate_interval(data.X), interval)
    assert_allclose(loaded.transform(data.X, data.A), model.transform(data.X, data.A))
    with pytest.raises(CohortNeededError, match="attach"):
        loaded.effect(data.X, T1=[1, 0, 0, 1])


def test_a_time_to_event_is_corrected_at_every_horizon():
    data = make_hidden_state(2500, 3, outcome="event", dropout=0.05, confounding=2, random_state=4)
    model = fit(data.X, data.A, data.y, hidden_confounding=True)
    assert_corrected(model, data.X, data.effect.mean(), 0.5)
    table = model.ate_table(data.X).set_index("quantity")
    truth, found = data.effect_by_horizon.mean(axis=0), table.loc["difference"]
    assert ((found.lower < truth) & (truth < found.upper)).all()
    assert table.estimate["T1"].is_monotonic_increasing


def test_a_dose_that_follows_the_state():
    rng, n = np.random.default_rng(0), 1500
    X, A, state = np.empty((n, 3, 6)), np.empty((n, 3)), rng.normal(size=n)
    for t in range(3):
        X[:, t] = state[:, None] + 1.4 * rng.normal(size=(n, 6))
        A[:, t] = rng.normal(5 + state + 0.4 * (A[:, t - 1] - 5 if t else 0))
        state = 0.9 * state + 0.436 * rng.normal(size=n)
    model = fit(X, A, rng.normal(1.5 * state - 0.2 * A[:, -1], 0.4))
    question = {"T1": Shift(lambda dose, history: dose + 0.5), "T0": Natural()}
    # Each shift also raises the natural doses after it.
    error = model.ate(X, **question) + 0.2 * 0.5 * (1 + 0.4 + 0.4**2)
    assert abs(error) < 0.3 * abs(error + model.hidden_bias(X, **question).mean())


@pytest.mark.parametrize(
    "decide",
    [
        lambda X: 2.5 * (X[:, -1, 0] > 0.5) - 1,
        lambda X: 0.6 * (X[:, -1] > 1).sum(axis=1) - 1,
        lambda X: X.mean(axis=2) @ (0.7 * 0.8 ** np.arange(X.shape[1])[::-1]),
    ],
    ids=["threshold", "points", "running score"],
)
def test_it_invents_no_correction(decide):
    X, A, y = placebo(1500, decide=decide)
    model = fit(X, A, y)
    lower, upper = model.ate_interval(X)
    assert not model.hidden_confounding_ and not model.hidden_bias(X).any()
    assert lower < 0 < upper < np.polyfit(A.mean(axis=1), y, 1)[0]


def test_a_score_of_the_chart_that_comes_near_the_state_leaves_no_doubt():
    def points(X):
        return 0.3 * (np.digitize(X[:, -1], [-1, 0, 1]).sum(axis=1) - 9)

    X, A, y = placebo(4000, 4, read=lambda z, noise: z + 0.8 * noise, decide=points)
    models = fit(X, A, y), SequentialDR(random_state=0).fit(X, A, y)
    (lower, upper), plain = (model.ate_interval(X) for model in models)
    assert "none found" in str(models[0].summary())
    assert lower < 0 < upper < lower + 1.5 * np.ptp(plain)


def test_a_clinician_who_follows_a_threshold_and_also_sees_the_state():
    rng = np.random.default_rng(0)
    X, A, state = np.empty((4000, 4, 6)), np.zeros((4000, 4)), rng.normal(size=4000)
    for t in range(4):
        X[:, t] = state[:, None] + 1.4 * rng.normal(size=(4000, 6))
        habit = 2 * (A[:, t - 1] - 0.5) * (t > 0)
        A[:, t] = rng.random(4000) < expit(state + 0.9 * (X[:, t, 0] > 0.5) - 0.4 + habit)
        state = 0.9 * state + 0.436 * rng.normal(size=4000)
    y = 1.5 * state + 0.4 * rng.normal(size=4000)
    found, told = fit(X, A, y), fit(X, A, y, hidden_confounding=True)
    assert_corrected(found, X, 0)
    assert found.ate(X) == pytest.approx(told.ate(X))


def test_a_correction_on_modest_evidence_keeps_the_adjusted_answer_in_its_interval():
    X, A, y = placebo(500, read=lambda z, noise: z + 2 * noise, seed=2)
    found, told = fit(X, A, y), fit(X, A, y, hidden_confounding=True)
    assert found.hidden_confounding_ and found.hidden_evidence_ < 3
    adjusted = found.ate(X) + found.hidden_bias(X).mean()
    assert found.ate(X) == pytest.approx(told.ate(X))
    assert found.ate_interval(X)[1] > max(adjusted, told.ate_interval(X)[1] + 0.1)


def test_without_a_state_it_is_the_doubly_robust_estimator():
    X, A, y = placebo(400, 4, decide=lambda X: X[:, -1, 0].clip(-1, 1))
    bare, plain = fit(X, A, y, n_latent=0), SequentialDR(random_state=0).fit(X, A, y)
    assert_allclose(bare.ate_interval(X), plain.ate_interval(X))


def test_with_one_decision_the_model_leaves_the_mean_alone():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1)) + rng.normal(size=(600, 8))
    risk = X @ rng.normal(0, 0.25, 8)
    A = rng.random(600) < expit(risk)
    y = risk + A + 3 * rng.normal(size=600)
    means = [fit(X, A, y, random_state=seed).ate(X) for seed in range(3)]
    plain = SequentialDR(random_state=0).fit(X, A, y)
    assert_allclose(means, plain.ate(X), atol=0.05 * np.ptp(plain.ate_interval(X)))


def test_one_decision_gives_the_adjusted_answer_and_an_interval_that_spans_both():
    data = make_hidden_state(2000, 4, one_decision=True, proxy_noise=2.0, random_state=2)
    unsure, told = (fit(data.X, data.A, data.y, hidden_confounding=h) for h in ("auto", True))
    assert_corrected(told, data.X, data.effect.mean())
    assert not unsure.hidden_confounding_
    assert unsure.ate_interval(data.X)[0] < told.ate(data.X) < unsure.ate(data.X) - 0.3
    text = " ".join(str(unsure.summary()).split())
    assert "cannot tell" in text and f"effect is {unsure.ate(data.X):.3g}" in text


def test_a_trial_leaves_nothing_to_doubt_and_its_effect_is_not_shrunk():
    X, _, y = placebo(150)
    arm = np.random.default_rng(1).integers(2, size=150)
    none, some = (fit(X, np.tile(arm[:, None], 3), y + size * arm) for size in (0, 0.3))
    assert "none found" in str(some.summary())
    assert some.ate(X) - none.ate(X) == pytest.approx(0.3, abs=0.02)


def test_the_networks_read_columns_that_stray_either_way():
    sides = np.random.default_rng(1).choice([-1, 1], (2000, 6))
    X, A, y = placebo(read=lambda state, noise: sides * 1.5 * np.logaddexp(0, state) + 0.7 * noise)
    trained, untrained = (fit(X, A, y, max_epochs=e, hidden_confounding=True) for e in (10, 0))
    assert_corrected(trained, X, 0)
    assert abs(untrained.ate(X)) > 2 * abs(trained.ate(X))
    # Gradient descent does better than the starting values that it is given.
    losses = trained.net_.history[:, "valid_loss"]
    assert losses[trained.net_.best_epoch_ - 1] < losses[0] - 0.05


def test_totals_copies_and_recording_errors_leave_the_answer():
    X, A, y = placebo()
    messy = np.dstack([X, X.sum(axis=2), X[:, :, 0]])
    messy[np.random.default_rng(1).random(messy.shape) < 0.003] = 999
    clean = fit(X, A, y)
    assert_corrected(clean, X, 0)
    messy = Panel(messy, as_is=[f"x{j}" for j in range(8)])
    assert fit(messy, A, y).ate(messy) == pytest.approx(clean.ate(X), abs=0.08)


def test_a_search_is_judged_by_a_model_that_could_see_the_confounder():
    X, A, y = placebo(1000, seed=1)
    blind = fit(X, A, y, n_latent=0)
    seeing = blind.reference_model()
    assert seeing.reference_model() is seeing
    assert seeing.hidden_bias(X).mean() > 0.3 > np.abs(blind.hidden_bias(X)).max()
    assert seeing.log_likelihood(X, A, y).mean() > blind.log_likelihood(X, A, y).mean() + 1


def test_time_awareness_explains_irregular_visits_better():
    data = make_hidden_state(600, 4, proxy_noise=0.5, irregular=True, random_state=0)
    fits = [fit(data.X, data.A, data.y, time_aware=aware) for aware in (True, False)]
    aware, unaware = (model.log_likelihood(data.X, data.A, data.y).mean() for model in fits)
    assert aware > unaware + 0.2


@pytest.mark.parametrize("setting", [{"direct_paths": False}, {"propensity_weighting": True}])
def test_the_other_settings_change_the_answer_but_still_correct(data, model, setting):
    other = fit(data.X, data.A, data.y, **setting)
    assert other.ate(data.X) != model.ate(data.X)
    assert_corrected(other, data.X, data.effect.mean())


def awkward(kind):
    (X, A, y), rng = placebo(150), np.random.default_rng(0)
    match kind:
        case "huge values":
            X = np.where(rng.random(X.shape) < 0.02, 1e12, X)
            X = Panel(X, as_is=[f"x{j}" for j in range(6)])
        case "binary":
            X = (X > 1).astype(float)
        case "one column":
            X = X[..., :1]
        case "static columns and events":
            X, y = Panel(X[:, :, :0], static=X[:, 0]), (rng.random(A.shape) < 0.2).cumsum(1) > 0
        case "twelve patients":
            X, A, y = X[:12], A[:12], y[:12]
        case "wild gaps":
            X = Panel(X, times=np.cumsum(10 ** rng.uniform(-6, 6, A.shape), axis=1))
        case "two treatments":
            A = np.stack([A, rng.integers(2, size=A.shape)], axis=2)
        case "more columns than patients":
            X, A, y = np.tile(X[:20], 5) + rng.normal(size=(20, 3, 30)), A[:20], y[:20]
    return X, A, y


@pytest.mark.parametrize(
    "kind",
    [
        "huge values",
        "binary",
        "one column",
        "static columns and events",
        "twelve patients",
        "wild gaps",
        "two treatments",
        "more columns than patients",
    ],
)
def test_awkward_covariates_give_sane_numbers(kind):
    X, A, y = awkward(kind)
    model = fit(X, A, y, max_epochs=1, n_bootstrap=2, hidden_confounding=True)
    assert np.abs(model.effect(X)).max() < 5 * y.std()  # fails for NaN too
    assert np.isfinite(model.effect_interval(X)).all()
    assert np.isfinite(model.log_likelihood(X, A, y)).all()
    assert model.transform(X, A).shape[2] == model.n_latent_


def test_units_do_not_matter():
    X, A, y = placebo(300)
    plain = fit(X, A, y, hidden_confounding=True).effect(X)
    for unit in (1e-7, 1e7):
        scaled = fit(X * unit, A, y * unit, hidden_confounding=True).effect(X * unit)
        assert_allclose(scaled / unit, plain, atol=0.01)


def test_double_precision_as_torchs_default_changes_little():
    X, A, y = placebo(300)
    single = fit(X, A, y).ate(X)
    torch.set_default_dtype(torch.float64)
    try:
        assert fit(X, A, y).ate(X) == pytest.approx(single, abs=0.02)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_latent": -1}, "n_latent"),
        ({"hidden_confounding": "yes"}, "'auto', True or False"),
        ({"width": 15}, "multiple of n_heads"),
        ({"device": "abacus"}, "device='abacus' cannot be used"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(*placebo(50), **settings)


def test_a_running_total_does_not_pass_for_what_the_clinician_read():
    rng = np.random.default_rng(1)
    states = [rng.normal(size=3000)]
    for _ in range(3):
        states.append(0.8 * states[-1] + 0.6 * rng.normal(size=3000))
    state = np.column_stack(states)
    X = state[:, :, None] + 1.5 * rng.normal(size=(3000, 4, 6))
    A = rng.random((3000, 4)) < expit(1.5 * state)
    y, summed = state.mean(axis=1) + 0.3 * rng.normal(size=3000), np.dstack([X, X.sum(axis=2)])
    model = fit(summed, A, y)
    assert_corrected(model, summed, 0)
    assert model.hidden_evidence_ == pytest.approx(fit(X, A, y).hidden_evidence_, abs=0.5)
