"""What VTD's networks contribute, on cohorts whose columns are not linear in the hidden state.

    python -m benchmarks.vtd_ablation [--seeds 1000 1008] [--patients 2000]

Every variant must find the hidden confounding for itself, as at the defaults.
"""

import argparse
import warnings

import numpy as np

from sktemporal_causal import VTD

from .tables import print_header, print_row
from .validation import load

PLAIN = {"steps": 4, "dimensions": 1, "outcome": "continuous", "missing": 0, "dropout": 0}
EIGHT = PLAIN | {"width": 8}
COHORTS = {
    "Signs that stray either way": ("vitals+hidden", EIGHT | {"kinds": ["two_sided"]}),
    "Half are U-shaped": ("vitals+hidden", EIGHT | {"kinds": ["u_shaped", "normal"]}),
    "Four stages, any kind of column": ("stages+hidden", EIGHT),
    "Binary codes and counts": ("codes+hidden", PLAIN | {"width": 12}),
}
VARIANTS = {
    "Defaults": {},
    "No Transformer": {"n_layers": 0},
    "Starting values only": {"lr": 0.0, "max_epochs": 1},
    "Nothing learnt": {"max_epochs": 0},
}


def errors(case):
    """Return the adjusted answer's error, and then each variant's."""
    models = [
        VTD(random_state=0, **settings).fit(case.X, case.A, case.y)
        for settings in VARIANTS.values()
    ]
    found = [model.ate(case.X) - case.truth for model in models]
    return [found[0] + models[0].hidden_bias(case.X).mean(), *found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[1000, 1008])
    parser.add_argument("--patients", type=int, default=2000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print_header("Cohort", "No correction", *VARIANTS)
    for name, (family, structure) in COHORTS.items():
        cases = (load(family, s, n=options.patients, **structure) for s in range(*options.seeds))
        spread = np.sqrt(np.mean(np.square([errors(case) for case in cases]), axis=0))
        print_row(name, *(f"{value:.2f}" for value in spread))


if __name__ == "__main__":
    main()
