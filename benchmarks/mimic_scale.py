"""Time and memory of load_mimic on the MIMIC-III demo, replicated to many chart rows.

    python -m benchmarks.mimic_scale DEMO_FOLDER [--rows 100000000] [--plain]

The bare scan has DuckDB count the rows of the same files, converting and keeping nothing. The
copies go to a temporary folder and are deleted: under 2 GB of gzip, and far more with --plain.
"""

import argparse
import gzip
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import duckdb
import pandas as pd

from sktemporal_causal.datasets._cohort import code_table
from sktemporal_causal.datasets.mimic import load_mimic

IDS = ["subject_id", "hadm_id", "icustay_id"]
COPY_MARK = "\x01"


def replicate(demo: Path, target: Path, copies: int, plain: bool = False) -> None:
    """Write each table `copies` times over, with each copy's number in front of its ids."""
    for stem in code_table("mimic_files")["mimic3"].str.upper():
        table = pd.read_csv(demo / f"{stem}.csv.gz", dtype=str)
        for name in table.columns.intersection(IDS):
            table[name] = COPY_MARK + table[name].str.zfill(6)
        header, body = table.to_csv(index=False).encode().split(b"\n", 1)
        name = target / f"{stem}.csv"
        with open(name, "wb") if plain else gzip.open(f"{name}.gz", "wb", compresslevel=1) as file:
            file.write(header + b"\n")
            for copy in range(1, copies + 1):
                file.write(body.replace(COPY_MARK.encode(), b"%d" % copy))


def bare_scan(folder: Path, threads: int) -> str:
    connection, rows = duckdb.connect(config={"threads": threads}), 0
    connection.execute("SET enable_progress_bar = false")
    for file in folder.iterdir():
        columns = dict.fromkeys(pd.read_csv(file, nrows=0).columns, "VARCHAR")
        rows += connection.execute(
            "SELECT count(*) FROM read_csv(?, columns = ?, header = true, auto_detect = false)",
            [str(file), columns],
        ).fetchone()[0]
    return f"{rows:,} rows"


def load(folder: Path, threads: int, task: str) -> str:
    return f"{len(load_mimic(folder, task, n_jobs=threads, progress=False).X):,} patients"


def in_new_process(job, *arguments):
    """Run a job where the peak memory is its own."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def measure(job, *arguments) -> tuple[str, float, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = job(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return result, time.perf_counter() - wall, time.process_time() - cpu, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--plain", action="store_true", help="CSV files instead of gzip")
    options = parser.parse_args()
    demo_rows = len(pd.read_csv(options.demo / "CHARTEVENTS.csv.gz", usecols=[0]))
    copies = -(-options.rows // demo_rows)
    jobs = {
        "bare scan": (bare_scan,),
        "vasopressor": (load, "vasopressor"),
        "ventilation": (load, "ventilation"),
    }
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(replicate, options.demo, Path(folder), copies, options.plain)
        size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e9
        print(f"{copies * demo_rows:,} chart rows, {size:.1f} GB, threads: {options.threads}\n")
        print(
            "| Job | Result | Wall (s) | CPU (s) | CPU / scan | Peak (GiB) |\n" + "|---" * 6 + "|"
        )
        scan = None
        for name, (job, *task) in jobs.items():
            result, wall, cpu, peak = in_new_process(
                measure, job, Path(folder), options.threads, *task
            )
            scan = scan or cpu
            print(f"| {name} | {result} | {wall:.1f} | {cpu:.1f} | {cpu / scan:.2f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
