"""Time `from_long` on 10 million rows against a pandas sort of the same table.

Run with ``python -m benchmarks.from_long_speed``. Times are CPU seconds.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from sktemporal_causal import from_long

VISITS = 10


def make_table(rows: int, seed: int) -> pd.DataFrame:
    """Return visits in order: about 10 a patient, 90 days apart give or take 10."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(VISITS - 4, VISITS + 5, size=rows // VISITS)
    patient = np.repeat(np.arange(len(lengths)), lengths)
    size = len(patient)
    visit = np.arange(size) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    day = rng.integers(3000, size=len(lengths))[patient] + 90 * visit + rng.integers(-10, 11, size)
    labs = {
        f"lab{j}": np.where(rng.random(size) < 0.2, np.nan, rng.normal(size=size)) for j in range(5)
    }
    return pd.DataFrame(
        {
            "patient": patient,
            "date": (np.datetime64("2010-01-01") + day).astype("M8[us]"),
            **labs,
            "age": rng.normal(60, 10, len(lengths))[patient],
            "drug": rng.integers(2, size=size),
            "ldl": rng.normal(size=size),
        }
    )


def cases(rows: int, seed: int) -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    """Yield each case's name, table and further arguments."""
    table = make_table(rows, seed)
    yield "already sorted", table, {}
    yield 'already sorted, `step="90D"`', table, {"step": "90D"}
    table = table.sample(frac=1, random_state=seed, ignore_index=True)
    yield "shuffled", table, {}
    yield 'shuffled, `step="90D"`', table, {"step": "90D"}
    names = pd.Index([f"P{number:07}" for number in range(table["patient"].max() + 1)])
    table = table.assign(
        patient=names.take(table["patient"]),
        drug=pd.Index(["none", "statin"]).take(table["drug"]),
        ward=pd.Index(["icu", "surgery", "medicine"]).take(table.index % 3),
    )
    yield "shuffled, text ids and labels", table, {"treated": "statin"}


def seconds(job: Callable[[], Any]) -> float:
    """Return the CPU time of one call."""
    began = time.process_time()
    job()
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    roles = {
        "id": "patient",
        "time": "date",
        "treatment": "drug",
        "outcome": "ldl",
        "static": "age",
    }
    results: dict[str, list[tuple[float, float]]] = {}
    for seed in range(options.seeds):
        for name, table, extra in cases(options.rows, seed):
            sort = seconds(partial(table.sort_values, ["patient", "date"]))
            read = seconds(partial(from_long, table, **roles, outcome_timing="before", **extra))
            results.setdefault(name, []).append((sort, read))
    print("| Table | pandas sort (s) | `from_long` (s) | Ratio (range over seeds) |")
    print("|---|---|---|---|")
    for name, pairs in results.items():
        sorts, reads = np.transpose(pairs)
        ratios = reads / sorts
        print(
            f"| {name} | {np.median(sorts):.1f} | {np.median(reads):.1f} | "
            f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) |"
        )


if __name__ == "__main__":
    main()
