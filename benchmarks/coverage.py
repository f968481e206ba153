"""How often nominal 95% intervals hold the truth, and how wide they are.

python -m benchmarks.coverage [--simulations N] [--n-jobs J] [WORD ...]

Words keep only the cases and methods whose names, joined, contain all of them, so that
"hidden VTD" runs one row.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
from joblib import Parallel, delayed

from sktemporal_causal import VTD, GFormula, SequentialDR
from sktemporal_causal.datasets import make_hidden_state, make_observed_confounding

from .peers import dense_charts, fit_dynamic_dml
from .tables import print_header, print_row

N_TEST = 300


def ours(make, X, A, y, X_test):
    """Return the average's interval, the patients' intervals, and the time of the fit alone."""
    began = time.process_time()
    model = make(random_state=0).fit(X, A, y)
    seconds = time.process_time() - began
    found = model.effect_inference(X_test)
    return found.population_summary().conf_int(), found.conf_int(), seconds


def complete_cases(X, A, y, X_test):
    known = ~np.isnan(y[:, -1])
    return ours(SequentialDR, X[known], A[known], y[known], X_test)


def dynamic_dml(X, A, y, X_test):
    """Every column may modify the effect, as it must for a patient's own interval to hold."""
    began, (X, X_test) = time.process_time(), dense_charts(X, X_test)
    model = fit_dynamic_dml(X, A, y, lambda chart: chart)
    seconds, first = time.process_time() - began, X_test[:, 0]
    # econml's own interval for the average is a bound; this one is exact for a linear effect.
    average = np.ravel(model.effect_interval(first.mean(axis=0, keepdims=True)))
    return average, model.effect_interval(first), seconds


DOUBLY_ROBUST = {"SequentialDR": partial(ours, SequentialDR)}
CHART = partial(make_hidden_state, n_steps=3, n_proxies=5, decisions="chart")
# Case name to (training patients, simulator, methods).
CASES = {
    "direct confounders, 5 steps": (
        1000,
        partial(make_observed_confounding, n_steps=5, n_features=6),
        DOUBLY_ROBUST | {"DynamicDML": dynamic_dml},
    ),
    "noisy chart, 3 steps": (
        1000,
        CHART,
        DOUBLY_ROBUST | {"GFormula": partial(ours, GFormula), "DynamicDML": dynamic_dml},
    ),
    "time to event with drop-out, 3 steps": (
        3000,
        partial(CHART, outcome="event", dropout=0.3, proxy_noise=0.5, effect_size=2),
        DOUBLY_ROBUST | {"complete cases only": complete_cases},
    ),
    "hidden state, 5 steps": (
        1000,
        partial(make_hidden_state, n_steps=5),
        {"VTD": partial(ours, VTD), "DynamicDML": dynamic_dml},
    ),
}


def simulate(n, simulator, method, seed):
    cohort = simulator(n + N_TEST, random_state=seed)
    truth, began = cohort.effect[n:], time.process_time()
    with warnings.catch_warnings(action="ignore"):
        average, own, fit_seconds = method(cohort.X[:n], cohort.A[:n], cohort.y[:n], cohort.X[n:])
    return (
        np.mean(average) - truth.mean(),
        average[0] <= truth.mean() <= average[1],
        average[1] - average[0],
        np.mean((own[0] <= truth) & (truth <= own[1])),
        np.mean(own[1] - own[0]),
        (time.process_time() - began) / fit_seconds - 1,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--simulations", type=int, default=200)
    parser.add_argument("--n-jobs", type=int)
    options = parser.parse_args()
    average, own = ("Average's bias", "Covered", "Width"), ("Patients covered", "Width")
    print_header("Cohort", "Method", *average, *own, "Intervals' time, in fits")
    for case, (n, simulator, methods) in CASES.items():
        for name, method in methods.items():
            if not all(word in f"{case} {name}" for word in options.words):
                continue
            runs = Parallel(options.n_jobs)(
                delayed(simulate)(n, simulator, method, 1000 + seed)
                for seed in range(options.simulations)
            )
            mean, stderr = np.mean(runs, axis=0), np.std(runs, axis=0) / np.sqrt(len(runs))
            print_row(
                case,
                name,
                f"{mean[0]:+.3f} ± {stderr[0]:.3f}",
                f"{mean[1]:.1%} ± {stderr[1]:.1%}",
                f"{mean[2]:.2f}",
                f"{mean[3]:.1%} ± {stderr[3]:.1%}",
                f"{mean[4]:.2f}",
                f"{mean[5]:.2f}",
            )


if __name__ == "__main__":
    main()
