"""Fit the linear core of VTD: choose its size and its paths, and maximise its likelihood."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from ...nn.batching import Batch, Sequences
from . import factors
from .choices import HIDDEN_PRICE, Choice, choose
from .coding import Coder
from .filtering import Beliefs, Weights, run_filter
from .lasting import lasting_directions, with_lasting_parts
from .model import StateModel, drift_inputs
from .newton import Freedom, Likelihood, maximise
from .paths import find_paths, ridge_residuals
from .terms import LAST_CHART, Terms, chart_terms, lagged

_BATCH_ROWS = 40_000
_STRUCTURE_ROWS = 80_000
_MOST_FREE_PATHS = 200
# How much log-likelihood a climb may leave, and the most steps that it may take.
_ROUGH, _FINE = (20.0, 8), (0.5, 20)
_WORTH_A_CLIMB = 200.0
_RARELY_MEASURED = 0.08
_NEAR, _LEAST_NEAR = 4.0, 10
_CLOSE_CALL = 12.0


@dataclass(frozen=True)
class Core:
    """The fitted linear model, what was free in it, and each treatment's `Choice.evidence`."""

    model: StateModel
    freedom: Freedom
    evidence: np.ndarray


def batches_of(data: Sequences) -> list[Batch]:
    """Cut the data into batches that are large enough to be quick and small enough to fit."""
    size = max(int(_BATCH_ROWS / data.lengths.double().mean()), 256)
    return [data.batch(patients) | {"patient": patients} for patients in data.split(size)]


def likelihood_of(model: StateModel, batches: list[Batch], freedom: Freedom) -> Likelihood:
    """Return the likelihood of the linear core on coded batches."""
    return Likelihood(
        [model.with_inputs(batch) for batch in batches], freedom, model.coder.irregular
    )


def fit_core(
    coder: Coder, data: Sequences, n_latent: int, hidden: bool | str, direct: bool
) -> Core:
    """Choose the structure on the first patients of shuffled data, then fit it to all."""
    enough = max(int((data.starts < _STRUCTURE_ROWS).sum()), 2000)
    sample = batches_of(data.subset(slice(enough)))
    builder = _Builder(coder, sample, n_latent, direct)
    builder.climb(sample, _ROUGH)
    beliefs = builder.beliefs()
    if builder.add_slow_coordinates(beliefs, n_latent):
        builder.climb(sample, _ROUGH)
        beliefs = builder.beliefs()
    if builder.add_chart_paths(beliefs) > _WORTH_A_CLIMB:
        builder.climb(sample, _ROUGH)
        beliefs = builder.beliefs()
    choices = choose(builder.model, sample, beliefs, hidden, direct)
    if any(abs(choice.evidence - HIDDEN_PRICE) < _CLOSE_CALL for choice in choices):
        builder.climb(sample, _FINE)
        choices = choose(builder.model, sample, builder.beliefs(), hidden, direct)
    builder.add_choices(choices)
    builder.climb(sample, _FINE)
    if enough < len(data):
        builder.climb(batches_of(data), _FINE)
    return Core(builder.model, builder.freedom, np.array([choice.evidence for choice in choices]))


class _Builder:
    """A model under construction, which holds every candidate path while using only a few."""

    def __init__(self, coder: Coder, sample: list[Batch], n_latent: int, direct: bool) -> None:
        self.sample, self.k_given = sample, coder.schema.n_treatments
        terms = chart_terms(self.k_given, coder.irregular, direct)
        self.candidates = Terms.over(terms, coder.with_clock(sample[0]))
        self.inputs = np.concatenate(
            [self.candidates.design(coder.with_clock(batch), batch["present"]) for batch in sample]
        )
        self.own = self.candidates.columns_of(LAST_CHART)
        self.active = np.union1d(np.flatnonzero(self.candidates.kept), self.own)
        weights = self._start(coder, n_latent)
        self.model = StateModel(coder, weights, self.candidates.select(self.active))
        self.freedom = Freedom(self._variances(coder, weights), {})
        self._mark_shrunk()

    def _rows(self, series: list[Tensor]) -> np.ndarray:
        """Lay the real steps of each batch's series end to end, with NaN where not measured."""
        parts = zip(series, self.sample, strict=True)
        return np.concatenate(
            [x.masked_fill(~b["measured"], torch.nan)[b["present"]] for x, b in parts]
        )

    def _near_decisions(self, chart: np.ndarray) -> np.ndarray:
        """Flag the columns of `chart` (rows, d) that go most with a change of treatment."""
        given, before, decided = (
            np.concatenate([series(b)[b["present"]] for b in self.sample])
            for series in (
                lambda b: b["treatment"],
                lambda b: lagged(b["treatment"], 1),
                lambda b: b["decided"],
            )
        )
        changes = ridge_residuals(before[decided], given[decided])
        links, counts = factors.pairwise_moments(chart[decided], changes)
        strength = (np.abs(links) * np.sqrt(counts) / (changes.std(axis=0) + 1e-9)).max(axis=1)
        return (strength > _NEAR) | (np.argsort(np.argsort(-strength)) < _LEAST_NEAR)

    def _start(self, coder: Coder, n_latent: int) -> Weights:
        chart = self._rows([batch["chart"] for batch in self.sample])
        d, first = chart.shape[1], self.inputs[:, 1] == 1
        later = np.flatnonzero(first if first.all() else ~first)
        residuals = ridge_residuals(self.inputs[later], chart[later])
        share = coder.measured_share
        proxies = share >= _RARELY_MEASURED * share.max(initial=0)
        loadings, noise = factors.factor_analysis(residuals, n_latent, proxies)
        if loadings.shape[1] == n_latent:
            # Where not everything fits in the state, it should hold what decisions follow.
            proxies &= self._near_decisions(chart)
            loadings, noise = factors.factor_analysis(residuals, n_latent, proxies)
        paths, k = np.zeros((self.inputs.shape[1], d), dtype=np.float32), loadings.shape[1]
        if len(self.own) and not first.all():
            before = self.inputs[later][:, self.own]
            paths[self.own, np.arange(d)] = factors.own_memory(
                chart[later], before, loadings, noise
            )
        chart = chart - self.inputs[:, self.own] @ paths[self.own]
        levels = (
            np.ma.masked_invalid(chart[later]).mean(axis=0),
            np.ma.masked_invalid(chart[first]).mean(axis=0),
        )
        paths[0], paths[1] = np.ma.filled(levels[0], 0), np.ma.filled(levels[1] - levels[0], 0)
        second = later if first.all() else later[~first[later - 1] | first[later - 1].all()]
        weights = factors.state_weights(chart[second], chart[second - 1], loadings, noise)
        first_noise = factors.pairwise_moments(chart[first], chart[first])[0].diagonal()
        first_noise = np.maximum(
            first_noise - (weights["loadings"][0] ** 2).sum(dim=1).numpy(), noise
        )

        batch = self.sample[0]
        n_drifts = drift_inputs(batch["treatment"], batch["context"]).shape[2]
        weights |= {
            "log_noise": torch.tensor(np.log([[first_noise, noise]]), dtype=torch.float32),
            "chart_paths": torch.from_numpy(paths[None, self.active]),
            "origin": torch.zeros(1, batch["context"].shape[2], k),
            "drift": torch.zeros(1, n_drifts, k),
            "response": torch.zeros(1, self.k_given, k, k),
            "log_rate": torch.full((1, 1, k), -1.5),
            "pull": torch.zeros(1, self.k_given, k),
            "choice_paths": torch.zeros(1, 0, self.k_given),
        }
        self.proxies = proxies
        return weights

    def _variances(self, coder: Coder, weights: Weights) -> Weights:
        """Return the prior variances of the weights before any path is added."""
        variances = {name: torch.full_like(weight, 4.0) for name, weight in weights.items()}
        variances["loadings"][:, ~self.proxies] = 0
        variances["shock"] = variances["shock"].tril()
        variances["log_noise"] *= 10
        variances["log_rate"] *= coder.irregular
        variances["pull"] *= 0
        free = np.zeros((self.inputs.shape[1], len(self.proxies)), dtype=np.float32)
        free[self.candidates.kept], free[self.own, np.arange(len(self.own))] = 25.0, 1.0
        variances["chart_paths"] = torch.from_numpy(free[None, self.active])
        if coder.schema.single_decision and coder.schema.first_treated >= len(coder.log_odds):
            variances["response"] *= 0
        return variances

    def _mark_shrunk(self) -> None:
        variances, shrunk = self.freedom.variances, self.freedom.shrunk
        for name in ("response", "origin", "drift"):
            shrunk[name] = variances[name] > 0
        # The constant and each treatment's own push on the state are never shrunk.
        shrunk["drift"][:, : 1 + self.k_given] = False
        shrunk["chart_paths"] = torch.zeros_like(variances["chart_paths"], dtype=torch.bool)
        shrunk["chart_paths"][
            0, np.searchsorted(self.active, self.own), np.arange(len(self.own))
        ] = True
        shrunk["chart_paths"] &= variances["chart_paths"] > 0

    def climb(self, batches: list[Batch], effort: tuple[float, int]) -> None:
        likelihood = likelihood_of(self.model, batches, self.freedom)
        self.model.weights = maximise(likelihood, self.model.weights, *effort)

    def beliefs(self) -> list[Beliefs]:
        model = self.model
        return [
            run_filter(model.weights, model.with_inputs(b), model.coder.irregular)
            for b in self.sample
        ]

    def add_slow_coordinates(self, beliefs: list[Beliefs], n_latent: int) -> bool:
        """Give the state lasting parts, where patients keep returning to levels of their own."""
        weights = self.model.weights
        k = weights["loadings"].shape[2]
        directions = lasting_directions(beliefs, self.sample)[:, : n_latent - k]
        if not directions.numel():
            return False
        self.model.weights = with_lasting_parts(weights, directions)
        self.freedom = Freedom(self._variances(self.model.coder, self.model.weights), {})
        self._mark_shrunk()
        return True

    def add_chart_paths(self, beliefs: list[Beliefs]) -> float:
        """Add the direct paths that predict the filter's errors, and return their gain."""
        model, p = self.model, self.inputs.shape[1]
        errors = self._rows(
            [b.surprise - b.predicted @ model.weights["loadings"][0].T for b in beliefs]
        )
        state = np.concatenate(
            [b.predicted[x["present"]] for b, x in zip(beliefs, self.sample, strict=True)]
        )
        k = state.shape[1]
        coef, found, gain = find_paths(
            np.hstack([self.inputs, state], dtype=float),
            errors.astype(float),
            np.append(self.candidates.blocks, np.full(k, -1)),
            np.append(self.candidates.kept, np.ones(k, dtype=bool)),
            self.own,
        )
        paths, variances = coef[:p], found[:p]
        paths[0] += coef[-1]
        # Too many to estimate jointly: the weakest keep the values that the regression gave them.
        weakest = np.argsort(-(np.abs(paths) * (variances > 0)), axis=None, kind="stable")[
            _MOST_FREE_PATHS:
        ]
        variances.flat[weakest] = 0
        paths[self.active] += model.weights["chart_paths"][0].numpy()
        variances[self.active] += self.freedom.variances["chart_paths"][0].numpy()
        self.active = np.flatnonzero(paths.any(axis=1) | variances.any(axis=1))
        model.chart_terms = self.candidates.select(self.active)
        self._set("chart_paths", paths[self.active], variances[self.active])
        self._mark_shrunk()
        return gain

    def add_choices(self, choices: list[Choice]) -> None:
        """Add the model of each treatment's decisions."""
        self.model.choice_terms = Terms(sum((choice.terms.terms for choice in choices), ()))
        pull = np.array([choice.pull for choice in choices])
        is_hidden = pull.any(axis=1)
        self._set("pull", pull, 9.0 * np.broadcast_to(is_hidden[:, None], pull.shape))
        coef = block_diag(*(choice.coef[:, None] for choice in choices))
        variance = block_diag(*(choice.variance[:, None] for choice in choices))
        self._set("choice_paths", coef, variance * is_hidden)

    def _set(self, name: str, values: np.ndarray, variances: np.ndarray) -> None:
        self.model.weights[name] = torch.tensor(values[None], dtype=torch.float32)
        self.freedom.variances[name] = torch.tensor(variances[None], dtype=torch.float32)
