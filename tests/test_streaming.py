"""A large cohort is worked on in chunks. Here the budgets are cut, so that a small one is."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sktemporal_causal import SequentialDR
from sktemporal_causal.data import ragged
from sktemporal_causal.datasets import make_hidden_state
from sktemporal_causal.features.matrices import Scatter, side_by_side
from sktemporal_causal.nuisance import assignment, pseudo_outcomes, sequential
from sktemporal_causal.runtime.cache import Recent


def cut_budgets(monkeypatch, cells):
    monkeypatch.setattr(ragged, "CHUNK_CELLS", cells)
    monkeypatch.setattr(ragged, "CACHED_CELLS", cells)
    monkeypatch.setattr(ragged.chunks, "__defaults__", (cells,))
    monkeypatch.setattr(pseudo_outcomes, "_MOST_KEPT_CELLS", 0)
    monkeypatch.setattr(sequential, "_MOST_CACHED_ROWS", 0)
    for name in ("_MOST_DESIGN_CELLS", "_MOST_STAGE_ROWS", "_MOST_DECISION_ROWS"):
        monkeypatch.setattr(assignment, name, 0)


@pytest.mark.parametrize("study", ["plain", "clusters", "gaps", "event"])
def test_chunks_change_no_answer(study, monkeypatch):
    data, rng = make_hidden_state(600, 3, 4, random_state=0), np.random.default_rng(0)
    X, y, design = data.X.copy(), data.y + data.X[:, 0, 0] * data.A[:, 0], {}
    if study == "clusters":
        design = {"groups": np.arange(600) // 20, "sample_weight": rng.uniform(1, 2, 600)}
    elif study == "gaps":
        X[:, :, 1:][rng.random((600, 3, 3)) < 0.3] = np.nan
    elif study == "event":
        y = 1.0 * np.logical_or.accumulate(X[:, :, 0] - data.A + rng.logistic(size=(600, 3)) > 2, 1)

    def answers():
        found = SequentialDR(random_state=0).fit(X, data.A, y, **design).effect_inference(X)
        return found.point_estimate, found.stderr

    whole = answers()
    cut_budgets(monkeypatch, 2000)
    assert_allclose(answers(), whole, rtol=1e-3, atol=1e-5)


def test_memory_is_a_small_multiple_of_the_data_on_disk(monkeypatch, tmp_path):
    data = make_hidden_state(3000, 6, 20, random_state=0)
    np.save(tmp_path / "X.npy", data.X)
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    cut_budgets(monkeypatch, 30_000)
    SequentialDR().fit(X[:200, :2], data.A[:200, :2], data.y[:200])  # Pays for lazy imports.
    tracemalloc.start()
    try:
        SequentialDR(random_state=0).fit(X, data.A, data.y).ate_interval(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * X.nbytes


def test_sums_by_chunks_keep_their_digits_beside_a_large_offset(monkeypatch):
    monkeypatch.setattr(ragged, "CACHED_CELLS", 30)
    rng = np.random.default_rng(0)
    X, weight, y = rng.normal(size=(95, 3)), rng.random(95), rng.normal(size=95)
    sums = Scatter.of(side_by_side(X[:, :1] + 1e8, X[:, 1:]), weight, weight * y)
    centred = X - np.average(X, axis=0, weights=weight)
    assert_allclose(sums.gram, centred.T * weight @ centred, atol=1e-6)
    assert_allclose(sums.cross, weight * y @ centred, atol=1e-6)


def test_the_cache_drops_what_was_used_longest_ago():
    cache, built = Recent(2), []
    for key in "abacab":
        cache.get(key, lambda key=key: built.append(key) or key)
    assert built == list("abcb")
