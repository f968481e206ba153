"""Run the validation suite.

With no selection, it runs the manual's plan on the report seeds and rewrites the tables of
docs/benchmarks/validation.md. With --families, it prints that slice.
"""

import argparse
import re
from pathlib import Path

from . import FIRST_REPORT_SEED, GROUPS, placebos, report
from .runs import GROUP_OF, OURS, PEERS, run

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks" / "validation.md"
# The number of seeds for (SequentialDR, GFormula, VTD, the peers), by family or else by group.
SEEDS = {
    "trials": (30, 20, 30, 30),
    "measured": (15, 10, 10, 10),
    "hidden": (0, 0, 10, 10),
    "placebos": (10, 6, 6, 6),
    "published": (8, 8, 8, 8),
    "proximal": (0, 0, 8, 8),
    "regimes": (20, 10, 10, 20),
    "clusters": (150, 50, 50, 8),
    "diaz": (100, 20, 20, 20),
    "grace": (50, 10, 10, 0),
    "grace_against_usual_care": (50, 10, 10, 0),
    "dose": (8, 8, 8, 8),
    "dose+hidden": (0, 0, 8, 8),
    "sepsis+hidden": (0, 0, 8, 8),
} | {f"deep_ltmle_{steps}": (30, 15, 0, 30) for steps in (10, 20, 30)}
REPEATED_STUDIES, RANDOM_STATES = ("depression", "liver", "melanoma", "labs", "scales"), range(1, 5)


def plan(methods):
    """Return the manual's jobs, seed by seed, so that a run which is cut short stays balanced."""
    jobs = []
    for family, group in GROUP_OF.items():
        if family.startswith("icu") and placebos.physionet_folder() is None:
            continue
        *own, peers = SEEDS.get(family, SEEDS[group])
        counts = dict(zip(OURS, own, strict=True)) | dict.fromkeys(PEERS, peers)
        for method in methods:
            for k in range(counts[method]):
                jobs.append((k / counts[method], (method, family, FIRST_REPORT_SEED + k)))
            if method in OURS and family in REPEATED_STUDIES:
                jobs += [(0.5, (method, family, FIRST_REPORT_SEED, r)) for r in RANDOM_STATES]
    return [job for _, job in sorted(jobs, key=lambda entry: entry[0])]


def rewrite(page, tables):
    """Replace what stands between ``<!-- NAME -->`` and ``<!-- end -->`` by the table NAME."""
    slot = re.compile(r"<!-- (?!end)([\w ]+) -->\n.*?<!-- end -->", re.DOTALL)
    filled = slot.sub(
        lambda found: f"<!-- {found[1]} -->\n\n{tables.get(found[1], 'Not run.')}\n\n<!-- end -->",
        page.read_text(encoding="utf-8"),
    )
    page.write_text(filled, encoding="utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.validation", description=__doc__)
    add = parser.add_argument
    add("--families", nargs="+", choices=[*GROUPS, *GROUP_OF], metavar="FAMILY_OR_GROUP")
    add("--methods", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS], metavar="METHOD")
    add("--seeds", nargs=2, type=int, default=(0, 3), metavar=("FIRST", "STOP"), help="of a slice")
    add("--cache", help="a folder that keeps the peers' runs")
    add("--results", help="a folder that keeps our runs; empty it when the estimators change")
    add("--kept-only", action="store_true", help="report the kept runs, and compute none")
    add("--csv", help="a file for the table of runs")
    options = parser.parse_args(arguments)
    if options.families:
        families = [family for name in options.families for family in GROUPS.get(name, [name])]
        jobs = [(m, f, s) for s in range(*options.seeds) for f in families for m in options.methods]
    else:
        jobs = plan(options.methods)
    runs = run(jobs, cache=options.cache, results=options.results, compute=not options.kept_only)
    if options.csv:
        runs.to_csv(options.csv, index=False)
    tables = report.tables(runs)
    if options.families:
        print(
            *(f"{name}\n{table}" for name, table in tables.items() if "\n| " in table), sep="\n\n"
        )
    else:
        rewrite(PAGE, tables)


if __name__ == "__main__":
    main()
