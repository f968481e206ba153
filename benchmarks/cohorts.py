"""The cohorts of the accuracy benchmarks. Each seed also redraws a cohort's laws."""

import os
from functools import cache, partial

import numpy as np
from scipy import stats
from scipy.special import expit, softmax
from sklearn.utils import Bunch

from sktemporal_causal.data import ragged
from sktemporal_causal.datasets import (
    load_physionet2012,
    make_hidden_state,
    make_observed_confounding,
)

N_TRAIN, N_TEST = 4000, 1000


def hidden_state(seed, n=N_TRAIN, **options):
    options.setdefault("n_hidden", 2 + seed % 2)
    return make_hidden_state(n + N_TEST, random_state=seed, **options)


def direct_confounders(seed):
    return make_observed_confounding(N_TRAIN + N_TEST, 10, random_state=seed)


def other_proxies(seed, kind):
    """Redraw the proxies by another law. The truth weighs 3,000 particles by that law."""
    cohort, rng = hidden_state(seed), np.random.default_rng([seed, 1])
    signal = cohort.hidden @ cohort.loadings.T
    d = signal.shape[2]
    particles = rng.normal(size=(3000, cohort.hidden.shape[2]))
    means = particles @ cohort.loadings.T
    if kind == "heavy":
        X = signal + 1.2 * rng.standard_t(3, signal.shape)
        wild = rng.random(X.shape) < 0.01
        X[wild] = 30 * rng.normal(size=wild.sum())

        def log_density(x):
            usual = stats.t.pdf(x - means, 3, scale=1.2)
            return np.log(0.99 * usual + 0.01 * stats.norm.pdf(x, scale=30)).sum(axis=1)

    elif kind == "discrete":
        binary = np.arange(d) % 2 == 0
        flips, counts = rng.random(signal.shape) < expit(1.5 * signal), np.exp(0.6 * signal)
        X = np.where(binary, flips, rng.poisson(counts)).astype(float)
        natural = means * np.where(binary, 1.5, 0.6)
        partition = np.where(binary, np.logaddexp(0, natural), np.exp(natural)).sum(axis=1)

        def log_density(x):
            return natural @ x - partition

    elif kind == "correlated":
        same_device = np.arange(d)[:, None] // 2 == np.arange(d) // 2
        errors = stats.multivariate_normal(cov=1.5**2 * (same_device + np.eye(d)) / 2)
        X = signal + errors.rvs(signal.shape[:2], random_state=rng)

        def log_density(x):
            return errors.logpdf(x - means)

    else:
        X = signal + 1.5 * rng.normal(size=signal.shape)
        X[rng.random(X.shape) > expit(1.5 * signal)] = np.nan

        def log_density(x):
            seen = np.log(expit(1.5 * means)) - (x - means) ** 2 / (2 * 1.5**2)
            return np.where(np.isnan(x), np.log(expit(-1.5 * means)), seen).sum(axis=1)

    by_particle = cohort.effect_given_state(particles)
    effect = np.full(len(X), np.nan)
    effect[-N_TEST:] = [softmax(log_density(x)) @ by_particle for x in X[-N_TEST:, 0]]
    return Bunch(X=X, A=cohort.A, y=cohort.y, effect=effect)


def plain_table(seed):
    """One step with 30 correlated covariates, and a nonlinear outcome, policy and effect."""
    rng, n, d = np.random.default_rng(seed), N_TRAIN + N_TEST, 30
    X = np.sqrt(0.8) * rng.normal(size=(n, d)) + np.sqrt(0.2) * rng.normal(size=(n, 1))
    u = X[:, rng.permutation(d)].T
    weak = X @ rng.normal(size=d) / np.sqrt(d)
    base = np.sin(2 * u[0]) + u[1] * u[2] + np.abs(u[3]) + np.maximum(u[4] + u[5], 0) + weak / 2
    effect = 0.5 + [np.tanh(2 * u[0]), u[6] > 0, u[1] * (u[7] > 0)][seed % 3]
    A = (rng.random(n) < expit(0.5 * (base - base.mean()) + 0.4 * u[6])).astype(float)
    return Bunch(X=X[:, None], A=A, y=base + A * effect + rng.normal(size=n), effect=effect)


@cache
def icu_charts():
    """Six standardised steps of the PhysioNet stays that have them, and the columns' names."""
    stays = load_physionet2012(os.path.join(os.environ["SKTEMPORAL_CAUSAL_DATA"], "physionet2012"))
    charts = stays.X[stays.X.lengths >= 6].to_array()[:, :6]
    centred = charts - np.nanmean(charts, axis=(0, 1))
    return centred / np.nanstd(charts, axis=(0, 1)), list(stays.X.feature_names)


def icu(seed, hidden):
    """Real charts, a simulated decision, and a real later value as the untreated outcome."""
    (charts, names), rng = icu_charts(), np.random.default_rng(seed)
    vitals = [names.index(name) for name in ("heart_rate", "mean_bp", "temperature", "gcs")]
    driver, modifier = vitals[seed % 3], vitals[(seed + 1 + seed % 2) % 4]
    modifier = vitals[3] if modifier == driver else modifier
    measured = np.flatnonzero(~np.isnan(charts[:, 4:, driver]).any(axis=1))
    charts = charts[rng.choice(measured, N_TRAIN + N_TEST, replace=False)]
    X, untreated, n = charts[:, :5], charts[:, 5, driver], len(charts)
    latest = np.nan_to_num(ragged.carry_forward(X.reshape(n * 5, -1), np.full(n, 5)))[4::5]
    A = (rng.random(n) < expit(2 * latest[:, driver])).astype(float)
    shape = [lambda u: u.clip(-3, 3), np.tanh, np.sign][seed // 2 % 3]
    effect = -0.5 + 0.4 * shape(latest[:, modifier])
    if hidden:
        readings = X[:, :, [driver]] + rng.uniform(1.0, 1.5, 3) * rng.normal(size=(n, 5, 3))
        # The mean pressure could be computed from the other two, and would not be hidden at all.
        pressures = [j for j, name in enumerate(names) if name.endswith("_bp")]
        X = np.delete(X, pressures if driver in pressures else driver, axis=2)
        X = np.concatenate([X, readings], axis=2)
    return Bunch(X=X, A=A, y=untreated + A * effect, effect=effect)


FAMILIES = {
    "hidden confounding": {
        "noisy proxies": hidden_state,
        "60% missing": partial(hidden_state, missing=0.6),
        "one decision": partial(hidden_state, n_steps=6, one_decision=True, proxy_noise=2.0),
        "placebo": partial(hidden_state, effect_size=0.0),
    },
    "no hidden confounding": {
        "clean chart": partial(hidden_state, decisions="chart", proxy_noise=0.2),
        "noisy chart": partial(hidden_state, decisions="chart"),
        "average of three charts": partial(hidden_state, decisions="average"),
        "trend of three charts": partial(hidden_state, decisions="trend"),
        "a dozen direct confounders": direct_confounders,
    },
    "real ICU charts": {
        "decision follows the chart": partial(icu, hidden=False),
        "only noisy readings of its cause": partial(icu, hidden=True),
    },
    "unexpected": {
        "heavy tails and outliers": partial(other_proxies, kind="heavy"),
        "binary and count proxies": partial(other_proxies, kind="discrete"),
        "correlated proxy errors": partial(other_proxies, kind="correlated"),
        "informative missingness": partial(other_proxies, kind="informative"),
        "irregular gaps": partial(hidden_state, irregular=True),
        "12 hidden dimensions": partial(hidden_state, n_hidden=12, n_proxies=30),
        "no proxies": partial(hidden_state, proxy_noise=1e4),
        "one step, nonlinear": plain_table,
        "300 patients": partial(hidden_state, n=300),
        "100 steps": partial(hidden_state, n=1000, n_steps=100),
        "one decision, noisy chart": partial(
            hidden_state, n_steps=6, one_decision=True, decisions="chart"
        ),
        "one decision, average of charts": partial(
            hidden_state, n_steps=6, one_decision=True, decisions="average"
        ),
    },
}
COHORTS = {name: make for family in FAMILIES.values() for name, make in family.items()}


def load(name, seed):
    """Return (X, A, y) to train on, and (X, true effect) of other patients to test on."""
    cohort = COHORTS[name](seed)
    train, test = slice(-N_TEST), slice(-N_TEST, None)
    return (cohort.X[train], cohort.A[train], cohort.y[train]), (
        cohort.X[test],
        cohort.effect[test],
    )
