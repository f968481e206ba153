"""A Gaussian filter for the hidden state, which gives the likelihood of charts and decisions.

Weights have a leading axis of 1, or of one copy a patient. With copies, one backward pass gives
each patient's own gradient, which second-order steps and intervals are built from.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...nn.batching import Batch
from ...nn.small_matrices import invert, times_matrix, times_vector

Weights = dict[str, Tensor]
LEAST_CHART_NOISE = 1e-3
LEAST_STATE_NOISE = 1e-3


@dataclass(frozen=True)
class Beliefs:
    """What the filter concludes about n patients at each of T steps.

    Attributes
    ----------
    log_likelihood : Tensor of shape (n,)
    predicted, charted, decided : Tensor of shape (n, T, k)
        The mean state before the step's chart, after it, and after the step's decision too.
    covariances : list of T Tensors of shape (k, k, n)
        Of the state after the chart and before the decision.
    links : list of T - 1 pairs of Tensors of shape (k, k, n)
        Cov(next state, state), and the next state's precision, for smoothing.
    logits : Tensor of shape (n, T, treatments)
    surprise : Tensor of shape (n, T, d)
        The chart less what its direct paths explain.
    """

    log_likelihood: Tensor
    predicted: Tensor
    charted: Tensor
    decided: Tensor
    covariances: list[Tensor]
    links: list[tuple[Tensor, Tensor]]
    logits: Tensor
    surprise: Tensor

    def smoothed(self) -> Tensor:
        """Return the mean of each state given the whole sequence, shape (n, T, k)."""
        means = list(self.decided.unbind(dim=1))
        for t in reversed(range(len(self.links))):
            cross, precision = self.links[t]
            pull = times_vector(precision, (means[t + 1] - self.predicted[:, t + 1]).T)
            means[t] = means[t] + times_vector(cross.transpose(0, 1), pull).T
        return torch.stack(means, dim=1)


def apply(inputs: Tensor, weight: Tensor) -> Tensor:
    """Multiply (n, T, p) by a weight of shape (1 or n, p, q)."""
    return inputs @ (weight[0] if len(weight) == 1 else weight)


def chart_noise(weights: Weights) -> Tensor:
    """Return each column's error variance at the first and at later steps, (1 or n, 2, d)."""
    return weights["log_noise"].exp() + LEAST_CHART_NOISE


def state_noise(weights: Weights) -> Tensor:
    """Return the covariance of the state's own change over one typical gap, (1 or n, k, k)."""
    root = weights["shock"]
    return root @ root.mT + LEAST_STATE_NOISE * torch.eye(root.shape[1]).to(root)


def gap_factors(weights: Weights, log_gap: Tensor) -> tuple[Tensor, Tensor]:
    """Return how a gap (..., 1) scales each coordinate's change, and its noise variance.

    These are the exact factors of a state that relaxes at its own rate in continuous time.
    """
    rate, gap = weights["log_rate"].clamp(-6, 4).exp(), log_gap.exp()
    pace, spread = (torch.expm1(-r * gap) / torch.expm1(-r) for r in (rate, 2 * rate))
    return pace, spread


def observe_decision(
    covariance: Tensor, mean: Tensor, pull: Tensor, direct: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a decision's log odds (n,), and their gradient times the covariance (k, n).

    The log odds average ``pull @ state + direct`` over the belief by MacKay's approximation.
    """
    towards = times_vector(covariance, pull)
    damping = torch.rsqrt(1 + math.pi / 8 * (towards * pull).sum(dim=0))
    return damping * ((pull * mean).sum(dim=0) + direct), damping * towards


def run_filter(
    weights: Weights,
    batch: Batch,
    irregular: bool,
    bend: Callable[[Tensor, int], Tensor] | None = None,
) -> Beliefs:
    """Filter a batch that holds the inputs of each direct path.

    The networks' parts are optional: ``batch["chart_shift"]`` (n, T, d) moves the expected chart,
    ``batch["tilt"]`` (n, T, k) is further evidence about the state, and ``bend(state, t)`` (n, k)
    is added to the state's change. With ``batch["probe_chart"]`` and ``batch["probe_treatment"]``,
    beliefs still follow the real history, but the likelihood is that of the probes.
    ``weights["foresight"]`` is there only for `foresight.evidence_of_foresight`.
    """
    n, steps, _ = batch["chart"].shape
    loadings = weights["loadings"]
    k = loadings.shape[2]
    surprise = batch["chart"] - apply(batch["chart_inputs"], weights["chart_paths"])
    if "chart_shift" in batch:
        surprise = surprise - batch["chart_shift"]
    noise, measured = chart_noise(weights), batch["measured"].to(surprise)
    precision = measured * (1 / noise)[:, torch.arange(steps, device=noise.device).clamp(max=1)]
    outer = (loadings[..., None] * loadings[:, :, None]).flatten(2)
    information = _by_step(apply(precision, outer).unflatten(2, (k, k)))
    evidence = _by_step(apply(precision * surprise, loadings))
    scored, probed = surprise, "probe_chart" in batch
    if probed:
        scored = surprise + (batch["probe_chart"] - batch["chart"])
        probes = _by_step(apply(precision * scored, loadings))
    drifts = _by_step(apply(batch["drift_inputs"], weights["drift"]))
    direct = _by_step(apply(batch["choice_inputs"], weights["choice_paths"]))
    given, decided = _by_step(batch["treatment"]), _by_step(batch["decided"].to(surprise))
    tilts = _by_step(batch["tilt"]) if "tilt" in batch else None
    change, response, pulls, shock = (
        tensor.movedim(0, -1).contiguous()
        for tensor in (
            weights["change"],
            weights["response"],
            weights["pull"],
            state_noise(weights),
        )
    )
    if irregular:
        paces, spreads = map(_by_step, gap_factors(weights, batch["log_gap"]))

    identity = torch.eye(k).to(surprise)[..., None]
    mean = apply(batch["context"][:, :1], weights["origin"])[:, 0].T
    inverse, volume = identity.expand(k, k, n), surprise.new_zeros(n)
    means, fitted, costs, covariances, links, logits = [], [], [], [], [], []
    for t in range(steps):
        covariance, shrinkage = invert(inverse + information[t])
        predicted, expected = mean, times_vector(information[t], mean)
        move = times_vector(covariance, evidence[t] - expected)
        mean = predicted + move
        if probed:
            move = times_vector(covariance, probes[t] - expected)
        costs.append(volume + shrinkage + (move * times_vector(inverse, move)).sum(dim=0))
        fitted.append(predicted + move)
        if tilts is not None:
            mean = mean + times_vector(covariance, tilts[t])
        charted = mean
        covariances.append(covariance)
        for j, pull in enumerate(pulls):
            logit, towards = observe_decision(covariance, mean, pull, direct[t][j])
            logits.append(logit)
            chance = torch.sigmoid(logit)
            if "foresight" in weights:
                share, *bends = weights["foresight"][:, j].T
                lean = (pull * mean).sum(dim=0)
                shapes = torch.tanh(lean / 2), torch.tanh(lean), lean.abs()
                mean = mean + towards * sum(b * s for b, s in zip(bends, shapes, strict=True))
                towards = towards * share
            mean = mean + towards * ((given[t][j] - chance) * decided[t])
            covariance = (
                covariance - (towards * (chance * (1 - chance) * decided[t]))[:, None] * towards
            )
        means.append(torch.stack([predicted, charted, mean]))
        if t + 1 == steps:
            break

        slope, drift, fresh = change, drifts[t], shock
        for j, modified in enumerate(response):
            slope = slope + modified * given[t][j]
        if bend is not None:
            drift = drift + bend(mean.T, t).T
        if irregular:
            spread = spreads[t + 1].sqrt()
            slope, drift = slope * paces[t + 1][:, None], drift * paces[t + 1]
            fresh = shock * (spread[:, None] * spread)
        slope = slope + identity
        mean = times_vector(slope, mean) + drift
        cross = times_matrix(slope, covariance)
        inverse, volume = invert(times_matrix(cross, slope.transpose(0, 1)) + fresh)
        links.append((cross, inverse))

    # Measuring the misfit at the updated mean avoids a difference of two large numbers.
    misfit = scored - apply(torch.stack(fitted).permute(2, 0, 1), loadings.mT)
    counts = torch.stack([measured[:, 0], measured[:, 1:].sum(dim=1)], dim=1)
    cost = (precision * misfit**2).sum(dim=(1, 2)) + (counts * (2 * math.pi * noise).log()).sum(
        dim=(1, 2)
    )
    log_odds = torch.stack(logits).view(steps, -1, n).permute(2, 0, 1)
    choices = functional.binary_cross_entropy_with_logits(
        log_odds, batch["probe_treatment" if probed else "treatment"], reduction="none"
    )
    log_likelihood = -(cost + torch.stack(costs).sum(dim=0)) / 2
    log_likelihood = log_likelihood - (choices.sum(dim=2) * batch["decided"]).sum(dim=1)
    before, after, final = torch.stack(means).permute(1, 3, 0, 2)
    return Beliefs(log_likelihood, before, after, final, covariances, links, log_odds, surprise)


def _by_step(series: Tensor) -> tuple[Tensor, ...]:
    """Turn (n, T, ...) into T contiguous tensors of shape (..., n)."""
    return series.movedim(0, -1).contiguous().unbind()
