"""Root PEHE against the true effect given the chart, beside the best of today's tools.

python -m benchmarks.accuracy [peers | ablations | search] [--seeds N] [--cache FOLDER] [--n-jobs J]
"""

import argparse
import warnings
from collections import Counter
from functools import partial

import numpy as np
from joblib import Parallel, delayed
from scipy.stats import gmean
from sklearn.model_selection import GridSearchCV, ParameterGrid

from sktemporal_causal import VTD, GFormula, SequentialDR, make_target
from sktemporal_causal.metrics import (
    if_pehe,
    if_pehe_scorer,
    log_likelihood_scorer,
    make_if_pehe_scorer,
    pehe,
)

from .cohorts import FAMILIES, load
from .peers import peer_errors
from .tables import print_header, print_row, spread

# Not used while the defaults were developed.
FIRST_SEED = 7000
MOST_SEEDS_UNEXPECTED = 3
OURS = {"VTD": VTD, "GFormula": GFormula, "SequentialDR": SequentialDR}
ABLATIONS = {
    "Defaults": VTD,
    "No Transformer": partial(VTD, n_layers=0),
    "No time-awareness": partial(VTD, time_aware=False),
    "No direct paths": partial(VTD, direct_paths=False),
    "Weighted outcome loss": partial(VTD, propensity_weighting=True),
}
ABLATED = (
    "noisy proxies",
    "irregular gaps",
    "informative missingness",
    "noisy chart",
    "a dozen direct confounders",
)
GRID = {"n_latent": [0, 1, 8], "hidden_confounding": ["auto", False]}


def own_errors(name, seed, makers):
    """Return each estimator's root PEHE, and whether the first one found hidden confounding."""
    train, (X, effect) = load(name, seed)
    with warnings.catch_warnings(action="ignore"):
        models = [make(random_state=0).fit(*train) for make in makers.values()]
        return [pehe(effect, m.effect(X)) ** 0.5 for m in models], models[0].hidden_confounding_


def against_peers(seeds, run, cache):
    for family, cohorts in FAMILIES.items():
        some = seeds[:MOST_SEEDS_UNEXPECTED] if family == "unexpected" else seeds
        print(f"\n### {family}\n")
        print_header("Cohort", "Best peer", "Its error", *OURS, "VTD / peer", "Corrected")
        ratios = []
        for name in cohorts:
            peers = run(delayed(peer_errors)(name, seed, False, cache) for seed in some)
            errors, found = zip(*run(delayed(own_errors)(name, s, OURS) for s in some), strict=True)
            best = [min(peer.values()) for peer in peers]
            winners = Counter(min(peer, key=peer.get).split(",")[0] for peer in peers)
            ratios.append(np.mean(errors, axis=0) / np.mean(best))
            print_row(
                name,
                winners.most_common(1)[0][0],
                *(spread(column, 2) for column in (best, *np.transpose(errors))),
                f"{ratios[-1][0]:.2f}",
                f"{sum(found)} of {len(some)}",
            )
        means = [f"{ratio:.2f}" for ratio in gmean(ratios)]
        print_row("Geometric mean over the peer's", "", "1", *means, means[0], "")


def ablations(seeds, run, _):
    print_header("Cohort", *ABLATIONS)
    for name in ABLATED:
        runs = run(delayed(own_errors)(name, seed, ABLATIONS) for seed in seeds)
        print_row(name, *(spread(column, 2) for column in np.transpose([r[0] for r in runs])))


def uncorrected_scorer(model, X, target):
    return -if_pehe(model.effect(X), X, target["treatment"], target["outcome"], random_state=0)


def searched(seed, scorers):
    """Return the true error of each scorer's choice from the grid, and of the grid's best."""
    (X, A, y), (X_test, effect) = load("noisy proxies", seed)
    with warnings.catch_warnings(action="ignore"):
        search = GridSearchCV(VTD(random_state=0), GRID, scoring=scorers, cv=3, refit=False)
        results = search.fit(X, make_target(A, y)).cv_results_
        errors = [
            pehe(effect, VTD(random_state=0, **settings).fit(X, A, y).effect(X_test)) ** 0.5
            for settings in ParameterGrid(GRID)
        ]
    return min(errors), *(errors[results[f"rank_test_{name}"].argmin()] for name in scorers)


def search(seeds, run, _):
    scorers = {
        "`if_pehe_scorer`": if_pehe_scorer,
        "`deconfounder=VTD()`": make_if_pehe_scorer(deconfounder=VTD()),
        "`log_likelihood_scorer`": log_likelihood_scorer,
        "IF-PEHE with no remedy": uncorrected_scorer,
    }
    print_header("Seed", "Best of the grid", *scorers)
    for seed in seeds:
        (errors,) = run([delayed(searched)(seed, scorers)])
        print_row(seed, *(f"{error:.2f}" for error in errors))


def main():
    parts = {"peers": against_peers, "ablations": ablations, "search": search}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="peers")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", help="a folder in which to keep the peers' errors")
    parser.add_argument("--n-jobs", type=int)
    options = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    parts[options.part](seeds, Parallel(options.n_jobs), options.cache)


if __name__ == "__main__":
    main()
