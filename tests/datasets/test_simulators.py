import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from sktemporal_causal.datasets import (
    make_autoregressive,
    make_hidden_state,
    make_observed_confounding,
)

SIMULATORS = [make_autoregressive, make_hidden_state, make_observed_confounding]


@pytest.mark.parametrize("make", SIMULATORS)
def test_a_seed_decides_everything(make):
    first, again, other = (make(50, 4, 3, random_state=seed) for seed in (0, 0, 1))
    assert first.X.shape == (50, 4, 3)
    for name in ("X", "A", "y", "effect"):
        assert_array_equal(first[name], again[name])
        assert not np.array_equal(first[name], other[name])


@pytest.mark.parametrize("make", SIMULATORS)
def test_an_empty_cohort_is_refused(make):
    with pytest.raises(ValueError, match="n_patients"):
        make(0)


@pytest.mark.parametrize("make", [make_hidden_state, make_observed_confounding])
def test_the_truth_is_what_a_trial_finds_and_confounding_hides(make):
    def miss(cohort):
        always, never = (cohort.y[(a == cohort.A).all(axis=1)].mean() for a in (1, 0))
        return abs(always - never - cohort.effect.mean())

    assert miss(make(30_000, 2, 4, confounding=0, random_state=0)) < 0.07
    assert miss(make(3_000, 2, 4, random_state=0)) > 0.15


def test_the_effect_given_the_chart_agrees_with_weighted_particles():
    cohort = make_hidden_state(5000, 3, missing=0.3, random_state=0)
    noise = np.nanstd(cohort.X - cohort.hidden @ cohort.loadings.T, axis=(0, 1))
    particles = np.random.default_rng(0).normal(size=(20_000, 2))
    misfit = (cohort.X[:20, :1] - particles @ cohort.loadings.T) / noise
    weights = softmax(-np.nansum(misfit**2, axis=2) / 2, axis=1)
    assert cohort.effect[:20].std() > 0.1
    assert_allclose(weights @ cohort.effect_given_state(particles), cohort.effect[:20], atol=0.02)


def test_a_placebo_has_no_effect():
    assert not make_hidden_state(20, effect_size=0, random_state=0).effect.any()


def test_gamma_is_the_share_of_the_outcome_that_the_chart_cannot_see():
    def seen(gamma):
        cohort = make_autoregressive(4000, 3, 2, gamma=gamma, random_state=1)
        return abs(np.corrcoef(cohort.X.static.sum(axis=1), cohort.y)[0, 1])

    assert seen(0) > 0.2 > 0.05 > seen(1)
