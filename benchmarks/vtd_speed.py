"""VTD's speed beside a causal forest and a bare torch loop, and how it scales.

python -m benchmarks.vtd_speed [forest] [skorch] [growth] [memory]
"""

import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from sktemporal_causal import VTD
from sktemporal_causal.datasets import make_hidden_state
from sktemporal_causal.nn.batching import BatchIterator
from sktemporal_causal.nn.net import VALIDATION_SHARE, train

from .measuring import isolated, timed
from .tables import print_header, print_row

SEED = 200


def warm_up():
    """Pay for lazy imports outside the timings."""
    cohort = make_hidden_state(100, 2, 3, random_state=0)
    VTD().fit(cohort.X, cohort.A, cohort.y)


def time_vtd(n, steps, d):
    warm_up()
    cohort, model = make_hidden_state(n, steps, d, random_state=SEED), VTD(random_state=0)
    fit, everyone = timed(model.fit, cohort.X, cohort.A, cohort.y), timed(model.effect, cohort.X)
    one = np.median([timed(model.effect, cohort.X[[i]]) for i in range(9)])
    return fit, n / everyone, one, abs(model.ate(cohort.X) - cohort.effect.mean())


def time_forest(d):
    from econml.dml import CausalForestDML

    cohort = make_hidden_state(4000, 10, d, random_state=SEED)
    model = CausalForestDML(discrete_treatment=True, random_state=0)
    return timed(model.fit, cohort.y, cohort.A[:, 5], X=cohort.X[:, :6].reshape(4000, -1))


def forest():
    print_header(
        "Covariates",
        "Forest's fit",
        "VTD's fit",
        "Ratio",
        "Patients a second",
        "One patient",
        "Peak",
    )
    for d in (20, 100):
        (fit, rate, one, _), peak = isolated(time_vtd, 4000, 10, d)
        peer = isolated(time_forest, d)[0]
        times = f"{peer:.0f} s", f"{fit:.1f} s", f"{peer / fit:.0f}"
        print_row(d, *times, f"{rate:,.0f}", f"{1000 * one:.0f} ms", f"{peak:.2f} GiB")


def bare_loop(module, data, settings):
    """The same batches, clipping and held-out passes as `train`, without skorch."""
    cut = len(data) - round(VALIDATION_SHARE * len(data))
    optimizer = torch.optim.Adam(module.parameters(), lr=settings.lr, fused=True)
    batches = BatchIterator(data.subset(slice(cut)), settings.batch_size, seed=0)
    held_out = BatchIterator(data.subset(slice(cut, None)), 2 * settings.batch_size)
    for epoch in range(settings.max_epochs + 1):
        for batch, _ in batches if epoch else ():
            optimizer.zero_grad()
            module(batch).mean().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 20.0, foreach=True)
            optimizer.step()
        with torch.no_grad():
            sum(module(batch).sum().item() for batch, _ in held_out)


def skorch():
    cohort = make_hidden_state(4000, 10, 20, random_state=SEED)
    model = VTD(max_epochs=5, patience=5, random_state=0).fit(cohort.X, cohort.A, cohort.y)
    module = model.net_.module_
    data = module.coder.sequences(model.cohort_.panel, torch.float32)
    ratios = [
        timed(train, lambda: copy.deepcopy(module), data, model, 0)
        / timed(bare_loop, copy.deepcopy(module), data, model)
        for _ in range(7)
    ]
    print(
        f"skorch over a bare loop: {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def growth():
    print_header("Patients × steps × covariates", "Fit", "Ratio", "Peak", "Error of the average")
    for sizes in (
        [(4000, 10, 10), (40_000, 10, 10)],
        [(4000, 10, 10), (4000, 10, 100)],
        [(500, 10, 10), (500, 100, 10), (500, 1000, 10)],
    ):
        before = None
        for size in sizes:
            (fit, *_, error), peak = isolated(time_vtd, *size)
            label, ratio = (
                " × ".join(f"{s:,}" for s in size),
                f"{fit / before:.1f}" if before else "",
            )
            print_row(label, f"{fit:.1f} s", ratio, f"{peak:.2f} GiB", f"{error:.2f}")
            before = fit


def write_cohort(folder, n):
    cohort = make_hidden_state(n, 10, 20, random_state=SEED)
    np.save(folder / "X.npy", cohort.X if n <= 200_000 else cohort.X.astype(np.float32))
    np.savez(folder / "rest.npz", A=cohort.A, y=cohort.y, effect=cohort.effect)


def time_from_files(folder, mmap_mode):
    X, rest = np.load(folder / "X.npy", mmap_mode=mmap_mode), np.load(folder / "rest.npz")
    model, effects = VTD(random_state=0), []
    fit = timed(model.fit, X, rest["A"], rest["y"])
    predict = timed(lambda: effects.append(model.effect(X)))
    return fit, predict, np.sqrt(np.mean((effects[0] - rest["effect"]) ** 2))


def memory():
    print_header("Patients, 10 steps, 20 covariates", "Fit", "Effects", "Peak", "Root PEHE")
    for n, mmap_mode, label in ((200_000, None, "in memory"), (1_000_000, "r", "memory-mapped")):
        with tempfile.TemporaryDirectory() as folder:
            isolated(write_cohort, Path(folder), n)
            (fit, predict, error), peak = isolated(time_from_files, Path(folder), mmap_mode)
        figures = f"{fit:.0f} s", f"{predict:.0f} s", f"{peak:.2f} GiB", f"{error:.2f}"
        print_row(f"{n:,}, {label}", *figures)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (forest, skorch, growth, memory)}
    for name in sys.argv[1:] or parts:
        parts[name]()
