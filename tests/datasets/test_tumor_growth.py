import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from sktemporal_causal.datasets import make_tumor_growth


def diameter(volume):
    return np.cbrt(6 / np.pi * volume)


@pytest.mark.parametrize(
    "gamma, steps, treated, recovered",
    [(0, 51, 0.49, 0.37), (2, 56, 0.30, 0.07), (4, 57, 0.18, 0.03)],
)
def test_cohorts_match_an_independent_implementation(gamma, steps, treated, recovered):
    data = make_tumor_growth(3000, gamma=gamma, random_state=0)
    assert data.rates.mean(axis=0) == pytest.approx([0.0062, 0.029, 0.176], rel=0.06)
    assert np.median(diameter(data.X.to_array()[:, 0, 0])) == pytest.approx(2.0, abs=0.15)
    assert data.X.lengths.mean() == pytest.approx(steps, abs=1.2)
    assert np.nanmean(data.A[:, :, 0]) == pytest.approx(treated, abs=0.015)
    assert (data.y == 0).any(axis=1).mean() == pytest.approx(recovered, abs=0.025)


def test_treatment_follows_the_patients_own_tumour_unless_gamma_is_0():
    def gap(gamma):
        data = make_tumor_growth(4000, 2, gamma=gamma, random_state=0)
        large = diameter(data.X.to_array()[:, 0, 0]) > 6.5
        return np.nanmean(data.A[large, 1]) - np.nanmean(data.A[~large, 1])

    assert abs(gap(0)) < 0.04
    assert gap(4) > 0.4


def test_a_plan_moves_the_volume_by_the_stated_equation():
    data = make_tumor_growth(200, 3, random_state=0)
    volume, (growth, chemo, radio) = data.X.to_array()[:, 0, 0], data.rates.T
    assert_allclose(data.effect, -volume * (5 * chemo + 2.4 * radio))
    noise = data.true_outcomes([[0, 0]], 0)[:, 0] / volume - 1 - growth * np.log(14137.17 / volume)
    assert noise.std() == pytest.approx(0.01, rel=0.15)
    # Half of the drug is left on the next day.
    with_drug, without = (data.true_outcomes([[a, 0], [0, 0]], 0) for a in (1, 0))
    change = with_drug[:, 1] / with_drug[:, 0] - without[:, 1] / without[:, 0]
    assert_allclose(change, -2.5 * chemo + growth * np.log(without[:, 0] / with_drug[:, 0]))


@given(st.integers(0, 10**6), st.integers(0, 15), st.floats(0, 8))
def test_the_recorded_plan_gives_the_recorded_volumes(seed, start, gamma):
    data = make_tumor_growth(30, 20, gamma=gamma, random_state=seed)
    y = data.y[:, start:]
    replayed = data.true_outcomes(np.nan_to_num(data.A[:, start:]), start)
    going_on = (y > 0) & (y < data.fatal_volume)
    assert going_on.any()
    assert_allclose(replayed[going_on], y[going_on])


def test_death_and_recovery_end_a_sequence():
    data = make_tumor_growth(3000, gamma=1, random_state=0)
    last = data.y[np.arange(3000), data.X.lengths - 1]
    assert set(last[data.X.lengths < 59]) == {0, data.fatal_volume}
    assert_array_equal(np.isfinite(data.y).sum(axis=1), data.X.lengths)
    assert_array_equal(np.isnan(data.true_outcomes([[0, 0]], 40)[:, 0]), data.X.lengths <= 40)


def test_a_seed_decides_the_cohort():
    first, again, other = (make_tumor_growth(20, 5, random_state=seed).y for seed in (0, 0, 1))
    assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="gamma"):
        make_tumor_growth(10, gamma=-1)
    with pytest.raises(ValueError, match="n_patients"):
        make_tumor_growth(0)
    data = make_tumor_growth(10, 5, random_state=0)
    with pytest.raises(ValueError, match="plan must have shape"):
        data.true_outcomes([1, 1], 0)
    with pytest.raises(ValueError, match="start"):
        data.true_outcomes([[1, 1]] * 3, 3)
