"""What users have today, written on econml and scikit-learn alone, at their best settings."""

import warnings

import numpy as np
from econml.dml import CausalForestDML
from econml.panel.dml import DynamicDML
from joblib import Memory
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV

from sktemporal_causal.data import Panel, ragged
from sktemporal_causal.metrics import pehe

from .cohorts import load

LAGS = 3
# DynamicDML fits a treatment model for every pair of steps.
MOST_DYNAMIC_STEPS = 30


def ridge():
    return RidgeCV(np.geomspace(1, 1e4, 9))


def boosted(kind=HistGradientBoostingRegressor):
    return kind(max_iter=300, max_leaf_nodes=8, max_bins=63, early_stopping=True, random_state=0)


def dense_charts(X_train, X_test):
    """Return both sets standardised, clipped, carried forward, and with missingness flags."""
    arrays = []
    for X in (X_train, X_test):
        gaps = [np.log(X.gaps).reshape(len(X), -1, 1)] if isinstance(X, Panel) else []
        arrays.append(np.concatenate([np.asarray(X), *gaps], axis=2))
    X = np.concatenate(arrays)
    n, steps, d = X.shape
    X = X.clip(*np.nanquantile(arrays[0], [0.005, 0.995], axis=(0, 1)))
    X = (X - np.nanmean(X, axis=(0, 1))) / (np.nanstd(X, axis=(0, 1)) + 1e-9)
    filled = np.nan_to_num(ragged.carry_forward(X.reshape(-1, d), np.full(n, steps)))
    flags = np.isnan(X)[:, :, np.isnan(X).any(axis=(0, 1))]
    return np.split(np.concatenate([filled.reshape(X.shape), flags], axis=2), [len(X_train)])


def history(X, A, t):
    """The chart at step t, those before it, and the earlier treatments (at most 12)."""
    charts = [X[:, t - lag] * (t >= lag) for lag in range(min(LAGS, X.shape[1] - 1) + 1)]
    given = [A[:, t - lag, None] * (t >= lag) for lag in range(1, min(A.shape[1], 13))]
    return np.hstack(charts + given)


def modifier_choices(first):
    """Few informative effect modifiers: none, the first columns, or principal components."""
    components = PCA(3, random_state=0).fit(first)
    return {
        "no modifiers": lambda x: x[:, :0],
        "two columns": lambda x: x[:, :2],
        "three components": components.transform,
    }


def fit_dynamic_dml(X, A, y, modifiers, **options):
    n, steps, d = X.shape
    controls = np.stack([history(X, A, t) for t in range(steps)], axis=1).reshape(n * steps, -1)
    features = modifiers(X.reshape(-1, d))
    return DynamicDML(model_y=ridge(), model_t=ridge(), cv=3, random_state=0).fit(
        np.repeat(y, steps),
        A.ravel(),
        X=features if features.shape[1] else None,
        W=controls,
        groups=np.repeat(np.arange(n), steps),
        **options,
    )


def dynamic_dml(X, A, y, X_test, modifiers):
    model, features = fit_dynamic_dml(X, A, y, modifiers, inference=None), modifiers(X_test[:, 0])
    return np.broadcast_to(model.effect(features if features.shape[1] else None), len(X_test))


def iterated(X, A, y, X_test, make_model, modifiers):
    def design(X, A, t, a):
        return np.column_stack([history(X, A, t), a, a[:, None] * modifiers(X[:, t])])

    arms = []
    for value in (1.0, 0.0):
        target = y
        for t in reversed(range(X.shape[1])):
            model = make_model().fit(design(X, A, t, A[:, t]), target)
            target = model.predict(design(X, A, t, np.full(len(X), value)))
        untreated = np.zeros((len(X_test), X.shape[1]))
        arms.append(model.predict(design(X_test, untreated, 0, np.full(len(X_test), value))))
    return arms[0] - arms[1]


def causal_forest(X, A, y, X_test):
    """The latest chart modifies the effect, and the whole history is adjusted for."""
    model = CausalForestDML(
        model_y=boosted(),
        model_t=boosted(HistGradientBoostingClassifier),
        discrete_treatment=True,
        n_estimators=200,
        min_samples_leaf=20,
        cv=3,
        n_jobs=1,
        random_state=0,
    )
    earlier = X[:, :-1].reshape(len(X), -1) if X.shape[1] > 1 else None
    return model.fit(y, A, X=X[:, -1], W=earlier).effect(X_test[:, -1])


def peer_effects(X, A, y, X_test, quick=False):
    """Return each peer's effects by name. `quick` leaves out the trees."""
    X, X_test = dense_charts(X, X_test)
    effects, shown, d = {}, X.shape[2], X.shape[2]
    if A.ndim == 1:
        if not quick:
            effects["CausalForestDML"] = causal_forest(X, A, y, X_test)
        # One decision is one period, whose chart is the whole history, latest step first.
        X, X_test = (part[:, ::-1].reshape(len(part), 1, -1) for part in (X, X_test))
        A, shown = A[:, None], None
    choices = modifier_choices(X[:, 0, :shown]) | {"whole chart": lambda x: x[:, :d]}
    for label, modifiers in choices.items():
        effects[f"iterated ridge, {label}"] = iterated(X, A, y, X_test, ridge, modifiers)
        if label != "whole chart" and X.shape[1] <= MOST_DYNAMIC_STEPS:
            effects[f"DynamicDML, {label}"] = dynamic_dml(X, A, y, X_test, modifiers)
    if not quick:
        effects["iterated boosting"] = iterated(X, A, y, X_test, boosted, choices["no modifiers"])
    return effects


def _peer_errors(name, seed, quick):
    train, (X_test, effect) = load(name, seed)
    with warnings.catch_warnings(action="ignore"):
        effects = peer_effects(*train, X_test, quick)
    return {peer: pehe(effect, estimate) ** 0.5 for peer, estimate in effects.items()}


def peer_errors(name, seed, quick=False, cache=None):
    """Return each peer's root PEHE on a benchmark cohort, kept in the folder `cache` if given."""
    return Memory(cache, verbose=0).cache(_peer_errors)(name, seed, quick)
