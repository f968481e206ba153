"""The tumour-growth benchmark: counterfactual volumes 1 to 6 days ahead.

    python -m benchmarks.tumor_growth [--gammas 0 1 2 3 4] [--seeds 3]

The protocol and the published figures are those of the Causal Transformer (Melnychuk, Frauen and
Feuerriegel, 2022), as corrected in its repository. A score is the RMSE in percent of 1150.35 cm³.
"""

import argparse
import time
import warnings
from collections import defaultdict

import numpy as np

from sktemporal_causal import GFormula
from sktemporal_causal.datasets.tumor_growth import make_tumor_growth
from sktemporal_causal.nuisance.support import ThinSupportWarning
from sktemporal_causal.questions import NotFollowedWarning

N_TRAIN, N_TEST, N_DAYS, AHEAD, N_PLANS = 10_000, 1000, 59, 5, 10
COLUMNS = ["one step"] + [f"{k} {tau}" for k in ("sliding", "random") for tau in range(2, 7)]
# At gamma 0, the best of MSMs, RMSNs, CRN, G-Net and the Causal Transformer in each column.
BEST_PUBLISHED = [0.755, 0.671, 0.700, 0.726, 0.756, 0.789, 0.761, 0.762, 0.726, 0.669, 0.605]


def questions(test, day, rng):
    """Yield (kind, plans of shape (n, steps, 2)) for one day of the test patients."""
    for option in np.ndindex(2, 2):
        yield "one step", np.broadcast_to(option, (N_TEST, 1, 2))
    today = np.nan_to_num(test.A[:, day, None])
    for single_dose in np.eye(N_PLANS).reshape(N_PLANS, AHEAD, 2):
        yield "sliding", np.hstack([today, np.broadcast_to(single_dose, (N_TEST, AHEAD, 2))])
        yield "random", np.hstack([today, rng.integers(2, size=(N_TEST, AHEAD, 2))])


def run(gamma, seed):
    """Return the scores of the estimator and of carrying the volume forward, and the fit's time."""
    rng = np.random.default_rng([seed, int(gamma)])
    train = make_tumor_growth(N_TRAIN, N_DAYS + AHEAD, gamma=gamma, random_state=rng)
    test = make_tumor_growth(N_TEST, N_DAYS + AHEAD, gamma=gamma, random_state=rng)
    began = time.process_time()
    model = GFormula(method="parametric", horizon=1, n_simulations=8, random_state=seed)
    model.fit(train.X[:, :N_DAYS], train.A[:, :N_DAYS], train.y[:, :N_DAYS])
    seconds, errors, volumes = time.process_time() - began, defaultdict(list), test.X.to_array()
    for day in range(N_DAYS):
        for kind, plans in questions(test, day, rng):
            # Training ends on day 58, so the few plans that run past it are left out.
            if day + plans.shape[1] > N_DAYS:
                continue
            truth = test.true_outcomes(plans, day)
            estimate = model.trajectory(test.X, plans, start=day, horizon=plans.shape[1])
            both = np.stack([estimate - truth, volumes[:, day] - truth])
            both = both[:, ~np.isnan(truth).any(axis=1)]
            if kind == "one step":
                errors[kind].append(both[:, :, 0])
            for step in range(1, plans.shape[1]):
                errors[f"{kind} {step + 1}"].append(both[:, :, step])
    scores = [np.sqrt(np.mean(np.hstack(errors[name]) ** 2, axis=1)) for name in COLUMNS]
    return 100 * np.transpose(scores) / test.fatal_volume, seconds


def cell(values, digits=3):
    spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gammas", type=int, nargs="+", default=range(5))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", NotFollowedWarning)
    warnings.simplefilter("ignore", ThinSupportWarning)
    print("| gamma | method | " + " | ".join(COLUMNS) + " | fit, CPU s |")
    print("|---" * (len(COLUMNS) + 3) + "|")
    for gamma in options.gammas:
        scores, seconds = zip(*(run(gamma, seed) for seed in range(options.seeds)), strict=True)
        ours, carried = np.transpose(scores, (1, 2, 0))
        rows = {
            "GFormula, parametric": [*map(cell, ours), cell(seconds, 0)],
            "volume carried forward": [*map(cell, carried), ""],
        }
        if gamma == 0:
            rows["best published"] = [*(f"{score:.3f}" for score in BEST_PUBLISHED), ""]
        for method, cells in rows.items():
            print(f"| {gamma} | {method} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
