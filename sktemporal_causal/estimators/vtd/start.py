"""The patients on whom VTD's structure is chosen, and the weights that it starts from."""

import numpy as np
import torch
from torch import Tensor

from ...nn.batching import Batch
from . import factors
from .coding import Coder
from .filtering import Weights
from .model import drift_inputs
from .paths import ridge_residuals
from .terms import LAST_CHART, Terms, chart_terms, lagged

_RARELY_MEASURED = 0.08
# A column is near the decisions at this z score, or if it is among this many nearest.
_NEAR, _LEAST_NEAR = 4.0, 10


class Sample:
    """Coded batches, with every direct path into the chart that might be used.

    Attributes
    ----------
    candidates : Terms
    inputs : ndarray of shape (rows, p)
        Their values. The first is 1, and the second flags first steps.
    own : ndarray of shape (d,) or (0,)
        The input that is each column's own last value.
    basic : ndarray of int
        The inputs that every model has.
    """

    def __init__(self, coder: Coder, batches: list[Batch], direct: bool) -> None:
        self.coder, self.batches = coder, batches
        terms = chart_terms(coder.schema.n_treatments, coder.irregular, direct)
        self.candidates = Terms.over(terms, coder.with_clock(batches[0]))
        self.inputs = np.concatenate(
            [self.candidates.design(coder.with_clock(b), b["present"]) for b in batches]
        )
        self.own = self.candidates.columns_of(LAST_CHART)
        self.basic = np.union1d(np.flatnonzero(self.candidates.kept), self.own)

    def rows(self, series: list[Tensor]) -> np.ndarray:
        """Lay the real steps of each batch's series (n, T, ...) end to end."""
        return np.concatenate([x[b["present"]] for x, b in zip(series, self.batches, strict=True)])

    def measured(self, series: list[Tensor]) -> np.ndarray:
        """Return the `rows` of series (n, T, d), with NaN where the chart was not measured."""
        return np.where(self.rows([b["measured"] for b in self.batches]), self.rows(series), np.nan)


def starting_weights(sample: Sample, n_latent: int) -> tuple[Weights, np.ndarray]:
    """Return weights by the method of moments, and flags (d,) of the columns that are proxies."""
    inputs, own = sample.inputs, sample.own
    chart = sample.measured([batch["chart"] for batch in sample.batches])
    d, first = chart.shape[1], inputs[:, 1] == 1
    later = np.flatnonzero(first if first.all() else ~first)
    residuals, share = ridge_residuals(inputs[later], chart[later]), sample.coder.measured_share
    proxies = share >= _RARELY_MEASURED * share.max(initial=0)
    loadings, noise = factors.factor_analysis(residuals, n_latent, proxies)
    if loadings.shape[1] == n_latent:
        # Where not everything fits in the state, it should hold what decisions follow.
        proxies &= _near_decisions(sample, chart)
        loadings, noise = factors.factor_analysis(residuals, n_latent, proxies)

    paths = np.zeros((inputs.shape[1], d), dtype=np.float32)
    if len(own) and not first.all():
        before = inputs[later][:, own]
        paths[own, np.arange(d)] = factors.own_memory(chart[later], before, loadings, noise)
    chart = chart - inputs[:, own] @ paths[own]
    level, first_level = (np.ma.masked_invalid(chart[at]).mean(axis=0) for at in (later, first))
    paths[0], paths[1] = np.ma.filled(level, 0), np.ma.filled(first_level - level, 0)
    second = later if first.all() else later[~first[later - 1] | first[later - 1].all()]
    weights = factors.state_weights(chart[second], chart[second - 1], loadings, noise)
    first_spread = factors.pairwise_moments(chart[first], chart[first])[0].diagonal()
    first_noise = np.maximum(first_spread - (weights["loadings"][0] ** 2).sum(dim=1).numpy(), noise)

    given, context = (sample.batches[0][name][:1] for name in ("treatment", "context"))
    k, k_given = loadings.shape[1], given.shape[2]
    weights |= {
        "log_noise": torch.tensor(np.log([[first_noise, noise]])),
        "chart_paths": torch.from_numpy(paths[None, sample.basic]),
        "origin": torch.zeros(1, context.shape[2], k),
        "drift": torch.zeros(1, drift_inputs(given, context).shape[2], k),
        "response": torch.zeros(1, k_given, k, k),
        "log_rate": torch.full((1, 1, k), -1.5),
        "pull": torch.zeros(1, k_given, k),
        "choice_paths": torch.zeros(1, 0, k_given),
    }
    return {name: weight.float() for name, weight in weights.items()}, proxies


def _near_decisions(sample: Sample, chart: np.ndarray) -> np.ndarray:
    """Flag the columns of `chart` (rows, d) that go most with a change of treatment."""
    decided = sample.rows([batch["decided"] for batch in sample.batches])
    before, given = (
        sample.rows([lagged(batch["treatment"], lag) for batch in sample.batches])[decided]
        for lag in (1, 0)
    )
    changes = np.nan_to_num(ridge_residuals(before, given))
    links, counts = factors.pairwise_moments(chart[decided], changes)
    strength = (np.abs(links) * np.sqrt(counts) / (changes.std(axis=0) + 1e-9)).max(axis=1)
    return (strength > _NEAR) | (np.argsort(np.argsort(-strength)) < _LEAST_NEAR)
