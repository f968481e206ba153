"""Time and peak memory of everything that users call.

python -m benchmarks.surface_speed [imports] [loaders] [estimators]

The loaders read the open data sets in the folder that SKTEMPORAL_CAUSAL_DATA names.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from sklearn.model_selection import GridSearchCV

import sktemporal_causal
from sktemporal_causal import datasets, make_target

from .measuring import isolated, timed
from .nacc_export import make_export
from .tables import print_header, print_row

SIZES = ((500, 5, 5), (8000, 10, 20))
# These refit for an interval, so the time of one refit says it all.
REFITS = {"n_bootstrap": 2}
ESTIMATORS = {
    "VTD": ("VTD", {}),
    "SequentialDR": ("SequentialDR", {}),
    "GFormula": ("GFormula", REFITS),
    "GFormula, parametric": ("GFormula", REFITS | {"method": "parametric"}),
    "DSW": ("DSW", REFITS),
    "TSD": ("TSD", REFITS),
    "econml's DynamicDML": ("EconMLAdapter", REFITS),
}


def imports():
    print_header("Statement", "Seconds, best of 5")
    for statement in (
        "import sklearn, pandas",
        "import sktemporal_causal",
        "from sktemporal_causal import from_long",
        "from sktemporal_causal import GFormula",
        "from sktemporal_causal import VTD",
    ):
        runs = [timed(subprocess.check_call, [sys.executable, "-c", statement]) for _ in range(5)]
        print_row(f"`{statement}`", f"{min(runs):.2f}")


def write_export(path):
    make_export(50_000).to_csv(path, index=False)


def loaders():
    data = Path(os.environ["SKTEMPORAL_CAUSAL_DATA"])
    print_header("Loader", "Seconds", "Peak GiB")
    with tempfile.TemporaryDirectory() as folder:
        isolated(write_export, export := Path(folder) / "nacc.csv")
        for label, load, path in (
            ("PhysioNet, 12,000 stays", datasets.load_physionet2012, data / "physionet2012"),
            ("MIMIC-III demo", datasets.load_mimic, data / "mimic3_demo"),
            ("MIMIC-IV demo", datasets.load_mimic, data / "mimic4_demo"),
            ("NACC, 50,000 generated people", datasets.load_nacc, export),
        ):
            seconds, peak = isolated(timed, load, path)
            print_row(label, f"{seconds:.1f}", f"{peak:.2f}")


def time_estimator(name, settings, size):
    make = partial(getattr(sktemporal_causal, name), random_state=0, **settings)
    tiny = datasets.make_observed_confounding(100, 2, 2, random_state=0)
    make().fit(tiny.X, tiny.A, tiny.y)  # pays for lazy imports
    cohort, model = datasets.make_hidden_state(*size, decisions="chart", random_state=200), make()
    X, target = cohort.X, make_target(cohort.A, cohort.y)
    search = GridSearchCV(make(), {"random_state": [0, 1]}, cv=2, refit=False, error_score="raise")
    return (
        timed(model.fit, X, target),
        timed(model.effect, X),
        timed(model.score, X, target),
        timed(model.effect_interval, X) / settings.get("n_bootstrap", 1),
        timed(search.fit, X, target),
    )


def estimators():
    for size in SIZES:
        print("\n{:,} patients, {} steps, {} covariates\n".format(*size))
        print_header("Estimator", "`fit`", "`effect`", "`score`", "Intervals", "Search", "Peak GiB")
        for label, (name, settings) in ESTIMATORS.items():
            seconds, peak = isolated(time_estimator, name, settings, size)
            cells = [f"{s:.2f}" for s in seconds]
            cells[3] += " a refit" * ("n_bootstrap" in settings)
            print_row(label, *cells, f"{peak:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (imports, loaders, estimators)}
    for name in sys.argv[1:] or parts:
        parts[name]()
