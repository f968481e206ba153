"""The doubly robust arithmetic, against slow versions that follow the textbook."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from sktemporal_causal.datasets import make_hidden_state, make_observed_confounding
from sktemporal_causal.nuisance.adherence import Adherence
from sktemporal_causal.nuisance.learners import Learner
from sktemporal_causal.nuisance.pseudo_outcomes import Weighting, pseudo_outcomes
from sktemporal_causal.nuisance.second_order import Kernel
from sktemporal_causal.nuisance.sequential import SequentialRegression
from sktemporal_causal.nuisance.study import Study
from sktemporal_causal.nuisance.weights import Weights, forwards, reachable_options


def scores(study, smoothing):
    regression = SequentialRegression(study.assignment, Learner())
    weighting = Weighting(np.inf, smoothing)
    return pseudo_outcomes(regression, [study.adherence(0)], weighting, keep_values=True)[0]


@pytest.mark.parametrize(
    "T", [1, [0, 1, 0], lambda h: h["x0"] > 0], ids=["always", "mixed", "rule"]
)
@pytest.mark.parametrize("dropout", [0, 0.15])
def test_exact_pseudo_outcomes_match_the_recursion(T, dropout):
    data = make_hidden_state(400, 3, 2, dropout=dropout, random_state=0)
    study = Study(data.X, data.A, data.y, T1=T)
    found, cohort, assignment = scores(study, 0.0), study.cohort, study.assignment
    values = np.column_stack([study.by_step(found.values), cohort.final])
    weight, slow = np.ones(len(cohort)), values[:, 0].copy()
    for step in range(3):
        stage = assignment.stage(step)
        here, planned = stage.patients, study.regimes[0].at(step, len(stage), stage.history)
        chance = assignment.propensity(step).chances(stage, planned)[:, 0]
        counts = (planned == stage.treatments)[:, 0] & ~np.isnan(values[here, step + 1])
        weight[here] *= counts / chance / assignment.seen(step, step == 2)
        weight[here] /= weight[here].sum() / len(cohort)
        slow[here] += np.nan_to_num(weight[here] * (values[here, step + 1] - values[here, step]))
    assert np.count_nonzero(weight[here]) > 5
    assert_allclose(found.pseudo[:, 0], slow, atol=1e-8)


@pytest.fixture(scope="module")
def data():
    return make_observed_confounding(4000, 3, 3, random_state=0)


def test_regimes_a_patient_agree_with_the_shared_ones():
    data, own = make_observed_confounding(300, 3, 3, random_state=0), np.arange(300) % 2
    mixed, shared = (Study(data.X, data.A, data.y, T1=T) for T in (own, 1))
    wanted = np.where(own[mixed.cohort.positions], *(arm.pseudo for arm in shared.arms))
    assert_allclose(mixed.arms[0].pseudo, wanted)


@pytest.fixture(scope="module")
def study(data):
    return Study(data.X, data.A, data.y)


@given(st.lists(st.integers(0, 1), min_size=3, max_size=3))
def test_balancing_weights_give_the_regimes_treatment_on_average(study, values):
    regime = replace(study.regimes[0], values=np.reshape(values, (1, 3, 1)).astype(float))
    weights = Weights(
        Adherence.of(study.assignment, regime),
        np.ones(4000, bool),
        np.inf,
        0,
        dict.fromkeys(range(3), np.zeros(4000)),
    )
    for (step, (found,)), value in zip(forwards([weights]), values, strict=True):
        stage, weight = study.assignment.stage(step), found.seen
        deviation, covariates = stage.treatments[:, 0] - value, study.assignment.covariates(step)
        assert abs(deviation.mean()) > 0.3
        assert np.mean(weight * deviation) == pytest.approx(0, abs=0.01)
        assert_allclose(found.change @ covariates / 4000, 0, atol=0.01)


def test_balancing_cuts_the_noise_of_a_long_regime():
    data = make_observed_confounding(1000, 8, 3, random_state=0)
    study = Study(data.X, data.A, data.y)
    assert scores(study, None).smoothing > 0.9
    assert scores(study, 1.0).pseudo.std() < 0.7 * scores(study, 0.0).pseudo.std()


def test_no_regression_is_asked_about_a_switch_of_arm_in_a_trial():
    rng = np.random.default_rng(0)
    A = np.repeat(rng.integers(2, size=(100, 1)), 3, axis=1)
    study = Study(rng.normal(size=(100, 3, 2)), A, rng.normal(size=100))
    options = reachable_options(study.adherence(0))
    assert options[0][0][0].all()
    for step in (1, 2):
        assert_allclose(options[step][0][0], study.assignment.stage(step).treatments)


def test_the_second_order_term_finds_a_product_that_no_single_column_shows():
    rng, found = np.random.default_rng(0), []
    for _ in range(20):
        X = rng.normal(size=(300, 600))
        shared = X.sum(axis=1) / 600**0.5
        change, left = shared + rng.normal(size=(2, 300))
        found.append(Kernel(X).terms(change, left[:, None], np.ones(300)))
    means, stderr = np.mean(found, axis=1)[:, 0], np.std(found) / 300**0.5
    assert means.mean() == pytest.approx(1, abs=0.2)
    assert 0.5 < means.std() / stderr < 1.5
