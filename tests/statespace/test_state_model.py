"""What training teaches the state's model, and how its errors are told from a clinician's rule."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from sktemporal_causal import VTD
from sktemporal_causal.statespace import thresholds
from sktemporal_causal.statespace.accounts import Dictionary, Search
from sktemporal_causal.statespace.misfit import misfit_score

pytestmark = pytest.mark.filterwarnings("ignore::sktemporal_causal.exceptions.ThinSupportWarning")
UNTRAINED = {"lr": 0.0, "max_epochs": 1}


def cohort(read, decide=lambda state, chart: 1.3 * state, n=2000, persistence=0.9):
    """Four visits and a placebo. `read` draws a chart from the state and the chart before."""
    rng = np.random.default_rng(0)
    state, chart, visits = rng.normal(size=n), None, []
    for _ in range(4):
        chart = read(state[:, None], chart, rng)
        visits.append((chart, rng.random(n) < expit(decide(state, chart)), state))
        state = persistence * state + (1 - persistence**2) ** 0.5 * rng.normal(size=n)
    X, A, states = (np.stack(series, axis=1) for series in zip(*visits, strict=True))
    return X, A, state + 0.5 * rng.normal(size=n), states


def with_a_bowl(state, _, rng):
    signal = np.hstack([state, state, state, 2 * np.abs(state - 0.3)])
    return signal + rng.normal(0, [1.5, 1.5, 1.5, 0.4], signal.shape)


def unexplained(model, X, A, states):
    found = model.transform(X, A).reshape(states.size, -1)
    design = np.column_stack([found, np.ones(states.size)])
    return np.linalg.lstsq(design, states.ravel())[1].item() / states.size


def test_training_learns_a_column_that_is_high_at_both_ends():
    X, A, y, states = cohort(with_a_bowl)
    trained, untrained = (
        unexplained(VTD(random_state=0, **settings).fit(X, A, y), X, A, states)
        for settings in ({}, UNTRAINED)
    )
    assert 1.8 * trained < untrained


def test_a_lasting_trait_is_found_behind_columns_that_follow_their_own_past():
    def read(state, before, rng):
        noise = rng.normal(size=(len(state), 8))
        return 0.7 * state + noise if before is None else 0.25 * state + 0.6 * before + 0.8 * noise

    X, A, y, _ = cohort(read, n=3000, persistence=1)
    model = VTD(random_state=0).fit(X, A, y)
    assert model.hidden_confounding_
    assert abs(model.ate(X)) < 0.4 * (model.ate(X) + model.hidden_bias(X).mean())


def test_flags_that_nearly_always_agree_do_not_derail_training():
    def read(state, _, rng):
        flag = state + 0.3 * rng.normal(size=state.shape) > 0.5
        flags = flag ^ (rng.random((len(state), 2)) < 0.003)
        return np.hstack([flags, state + rng.normal(size=(len(state), 3))])

    losses = VTD(random_state=0).fit(*cohort(read, n=1000)[:3]).net_.history[:, "valid_loss"]
    assert max(losses) - 2 < losses[-1] < min(losses) + 0.1


def score_of(model):
    rows, at = model.corrector_.rows, np.arange(len(model.corrector_.rows.given))
    words = Dictionary(model.accounts_[0][0].frame, rows, at)
    search = Search(words, rows.given[:, 0], np.ones(len(at)))
    alone, mixed = (search.extend([], state=True, record=record) for record in (False, True))
    assert mixed.evidence > alone.evidence + 10
    return misfit_score(model.cohort_, words, alone, mixed)


def test_the_next_covariates_tell_a_poor_filter_from_a_rule():
    def two_sided(state, _, rng):
        sides = rng.choice([-1, 1], (len(state), 1))
        signal = np.hstack([state, state, state, sides * 2 * np.logaddexp(0, 2 * state)])
        return signal + rng.normal(0, [2, 2, 2, 0.5], signal.shape)

    blind = VTD(max_epochs=0, random_state=0).fit(*cohort(two_sided)[:3])
    assert score_of(blind) > thresholds.MISFIT_Z
    ruled = cohort(two_sided, lambda _, chart: 2.0 * (chart[:, 0] > 1) - 1)
    assert abs(score_of(VTD(random_state=0).fit(*ruled[:3]))) < thresholds.MISFIT_Z


@pytest.mark.parametrize("most_rows", [7, 100])
def test_chunks_of_patients_change_no_record_and_no_design(monkeypatch, most_rows):
    X, A, y, _ = cohort(with_a_bowl, lambda state, chart: state + chart[:, 0], n=300)
    X[np.random.default_rng(1).random(X.shape) < 0.1] = np.nan
    model = VTD(max_epochs=1, random_state=0).fit(X, A, y)
    policy, at = model.accounts_[0][0], np.arange(1, 1200, 11)
    whole = model.corrector_.rows.record, policy.design(model.corrector_.rows, at, policy.record)
    monkeypatch.setattr(thresholds, "MOST_ROWS", most_rows)
    rows = model.reader_(model.cohort_.panel)
    assert policy.record.terms and len(list(rows.chunks())) > 10
    assert_allclose(rows.record, whole[0])
    assert_allclose(policy.design(rows, at, policy.record), whole[1], atol=1e-5)
