"""Fit the linear core of VTD: choose its size and its paths, and maximise its likelihood."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import block_diag

from ...nn.batching import Batch, Sequences
from .choices import CLOSE_CALL, HIDDEN_PRICE, Choice, choose
from .coding import Coder
from .filtering import Beliefs, run_filter
from .foresight import evidence_of_foresight
from .lasting import lasting_directions, with_lasting_parts
from .model import StateModel
from .newton import Freedom, Likelihood, maximise
from .paths import find_paths
from .start import Sample, starting_weights
from .terms import Terms

_BATCH_ROWS = 40_000
_STRUCTURE_ROWS = 80_000
_MOST_FREE_PATHS = 200
# How much log-likelihood a climb may leave, and the most steps that it may take.
_ROUGH, _FINE = (20.0, 8), (0.5, 20)
_REFUTING_EVIDENCE = 3.0
_WORTH_A_CLIMB = 200.0


@dataclass(frozen=True)
class Core:
    """The fitted linear model, what was free in it, and each treatment's `Choice.evidence`."""

    model: StateModel
    freedom: Freedom
    evidence: np.ndarray


def batches_of(data: Sequences) -> list[Batch]:
    """Cut the data into batches that are large enough to be quick and small enough to fit."""
    size = max(int(_BATCH_ROWS / data.lengths.double().mean()), 512)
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
    builder = _Builder(Sample(coder, sample, direct), n_latent)
    builder.climb(sample, _ROUGH)
    beliefs = builder.beliefs()
    if builder.add_slow_coordinates(beliefs, n_latent):
        builder.climb(sample, _ROUGH)
        beliefs = builder.beliefs()
    if builder.add_chart_paths(beliefs) > _WORTH_A_CLIMB:
        builder.climb(sample, _ROUGH)
        beliefs = builder.beliefs()
    choices = choose(builder.model, sample, beliefs, hidden, direct)
    close = hidden == "auto" and any(abs(c.evidence - HIDDEN_PRICE) < CLOSE_CALL for c in choices)
    if close:
        builder.climb(sample, _FINE)
        choices = choose(builder.model, sample, builder.beliefs(), hidden, direct)
    builder.add_choices(choices)
    if builder.model.hidden_confounding or not close:
        builder.climb(sample, _FINE)
    if hidden == "auto" and builder.model.hidden_confounding:
        likelihood = likelihood_of(builder.model, sample, builder.freedom)
        foresight = evidence_of_foresight(likelihood, builder.model.weights)
        for j in (refuted := np.flatnonzero(foresight < -_REFUTING_EVIDENCE)):
            choices[j] = choices[j].refuted(foresight[j])
        if len(refuted):
            builder.add_choices(choices)
            builder.climb(sample, _FINE)
    if enough < len(data):
        builder.climb(batches_of(data), _FINE)
    return Core(builder.model, builder.freedom, np.array([choice.evidence for choice in choices]))


class _Builder:
    """A model under construction, which holds every candidate path while using only a few."""

    def __init__(self, sample: Sample, n_latent: int) -> None:
        self.sample, self.active = sample, sample.basic
        weights, self.proxies = starting_weights(sample, n_latent)
        self.model = StateModel(sample.coder, weights, sample.candidates.select(self.active))
        self._free_basic_weights()

    def _free_basic_weights(self) -> None:
        """Give each weight its prior variance, before any path is added."""
        coder, own, d = self.sample.coder, self.sample.own, len(self.proxies)
        variances = {name: torch.full_like(w, 4.0) for name, w in self.model.weights.items()}
        variances["loadings"][:, ~self.proxies] = 0
        variances["shock"] = variances["shock"].tril()
        variances["log_noise"] *= 10
        variances["log_rate"] *= coder.irregular
        variances["pull"] *= 0
        free = np.zeros((self.sample.inputs.shape[1], d), dtype=np.float32)
        free[self.sample.candidates.kept], free[own, np.arange(len(own))] = 25.0, 1.0
        variances["chart_paths"] = torch.from_numpy(free[None, self.active])
        if coder.schema.single_decision and coder.schema.first_treated >= len(coder.log_odds):
            variances["response"] *= 0
        self.freedom = Freedom(variances, {})
        self._mark_shrunk()

    def _mark_shrunk(self) -> None:
        variances, shrunk, own = self.freedom.variances, self.freedom.shrunk, self.sample.own
        for name in ("response", "origin", "drift"):
            shrunk[name] = variances[name] > 0
        # The constant and each treatment's own push on the state are never shrunk.
        shrunk["drift"][:, : 1 + self.sample.coder.schema.n_treatments] = False
        memories = torch.zeros_like(variances["chart_paths"], dtype=torch.bool)
        memories[0, np.searchsorted(self.active, own), np.arange(len(own))] = True
        shrunk["chart_paths"] = memories & (variances["chart_paths"] > 0)

    def climb(self, batches: list[Batch], effort: tuple[float, int]) -> None:
        likelihood = likelihood_of(self.model, batches, self.freedom)
        self.model.weights = maximise(likelihood, self.model.weights, *effort)

    def beliefs(self) -> list[Beliefs]:
        model = self.model
        return [
            run_filter(model.weights, model.with_inputs(b), model.coder.irregular)
            for b in self.sample.batches
        ]

    def add_slow_coordinates(self, beliefs: list[Beliefs], n_latent: int) -> bool:
        """Give the state lasting parts, where patients keep returning to levels of their own."""
        weights = self.model.weights
        k = weights["loadings"].shape[2]
        directions = lasting_directions(beliefs, self.sample.batches)[:, : n_latent - k]
        if not directions.numel():
            return False
        self.model.weights = with_lasting_parts(weights, directions)
        self._free_basic_weights()
        return True

    def add_chart_paths(self, beliefs: list[Beliefs]) -> float:
        """Add the direct paths that predict the filter's errors, and return their gain."""
        model, p = self.model, self.sample.inputs.shape[1]
        errors = self.sample.measured(
            [b.surprise - b.predicted @ model.weights["loadings"][0].T for b in beliefs]
        )
        state = self.sample.rows([b.predicted for b in beliefs])
        k = state.shape[1]
        coef, found, gain = find_paths(
            np.hstack([self.sample.inputs, state], dtype=float),
            errors.astype(float),
            np.append(self.sample.candidates.blocks, np.full(k, -1)),
            np.append(self.sample.candidates.kept, np.ones(k, dtype=bool)),
            self.sample.own,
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
        model.chart_terms = self.sample.candidates.select(self.active)
        self._set("chart_paths", paths[self.active], variances[self.active])
        self._mark_shrunk()
        return gain

    def add_choices(self, choices: list[Choice]) -> None:
        """Add the model of each treatment's decisions."""
        self.model.choice_terms = Terms(sum((choice.terms.terms for choice in choices), ()))
        pull = np.array([choice.pull for choice in choices])
        is_hidden = np.abs(pull).sum(axis=1) > 0
        self._set("pull", pull, 9.0 * np.broadcast_to(is_hidden[:, None], pull.shape))
        coef = block_diag(*(choice.coef[:, None] for choice in choices))
        variance = block_diag(*(choice.variance[:, None] for choice in choices))
        self._set("choice_paths", coef, variance * is_hidden)

    def _set(self, name: str, values: np.ndarray, variances: np.ndarray) -> None:
        self.model.weights[name] = torch.tensor(values[None], dtype=torch.float32)
        self.freedom.variances[name] = torch.tensor(variances[None], dtype=torch.float32)
