"""SequentialDR against DynamicDML, with the same nuisance models and folds.

python -m benchmarks.sequential_dr_speed [--repeats N]
"""

import argparse
import time
import warnings

import numpy as np
from econml.panel.dml import DynamicDML
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, Ridge

from sktemporal_causal import SequentialDR
from sktemporal_causal.datasets import make_observed_confounding

from .peers import history
from .tables import print_header, print_row

N_FOLDS = 3
TREES = {"max_iter": 20, "max_leaf_nodes": 8, "max_bins": 63, "random_state": 0}
MODELS = {
    "ridge and logistic": (Ridge(), LogisticRegression()),
    "boosting": (HistGradientBoostingRegressor(**TREES), HistGradientBoostingClassifier(**TREES)),
}


def fit_ours(X, A, y, regressor, classifier):
    SequentialDR(regressor, classifier, n_folds=N_FOLDS, random_state=0).fit(X, A, y)


def fit_theirs(X, A, y, regressor, classifier):
    n, steps, d = X.shape
    controls = np.stack([history(X, A, t) for t in range(steps)], axis=1).reshape(n * steps, -1)
    DynamicDML(model_y=regressor, model_t=classifier, discrete_treatment=True, cv=N_FOLDS).fit(
        np.repeat(y, steps),
        A.ravel(),
        X=X.reshape(-1, d)[:, :2],
        W=controls,
        groups=np.repeat(np.arange(n), steps),
    )


def cpu_seconds(fit, *arguments):
    began = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        fit(*arguments)
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print_header("Models", "Steps", "SequentialDR, CPU s", "DynamicDML, CPU s", "Ratio (range)")
    for name, models in MODELS.items():
        small = make_observed_confounding(200, 2, random_state=0)
        for fit in (fit_ours, fit_theirs):  # So that no timing pays for imports.
            cpu_seconds(fit, small.X, small.A, small.y, *models)
        for steps in (5, 10, 20):
            times = []
            for seed in range(repeats):
                cohort = make_observed_confounding(4000, steps, random_state=seed)
                data = cohort.X, cohort.A, cohort.y
                times.append([cpu_seconds(fit, *data, *models) for fit in (fit_ours, fit_theirs)])
            (ours, theirs), ratios = np.median(times, axis=0), [b / a for a, b in times]
            ratio = f"{np.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
            print_row(name, steps, f"{ours:.2f}", f"{theirs:.2f}", ratio)


if __name__ == "__main__":
    main()
