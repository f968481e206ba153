"""The structured variational autoencoder: encoder, dynamics and the bound."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from ..nn.attention import CausalTransformer
from ..nn.batching import Batch
from ..nn.noise import normal_like
from . import thresholds
from .decoder import Decoder, Readings, parameter
from .kalman import kalman_filter, smooth_sum
from .start import Start

# The positive half of the four-point Gauss-Hermite rule.
_QUADRATURE = [(0.741964, 0.908248), (2.334414, 0.091752)]
# Adam moves every weight alike, and the guess sums many. This keeps its steps as short as the rest.
_GUESS_SCALE = 0.25


class Dynamics(nn.Module):
    """A linear state that relaxes in continuous time, and that treatment shifts and bends."""

    def __init__(self, start: Start, n_inputs: int) -> None:
        super().__init__()
        k, q = start.response.shape
        kept = start.transition.diagonal().clip(0.05, 0.98)
        self.persistence = parameter(np.log(kept / (1 - kept)))
        coupling = np.zeros((k, k, 1 + q))
        coupling[:, :, 0] = start.transition - np.diag(kept)
        self.coupling = parameter(coupling)
        drift = np.zeros((2, k, n_inputs))
        drift[1, :, 1 : 1 + q] = start.response
        self.drift = parameter(drift)
        process = np.linalg.cholesky(1.01 * np.eye(k) - start.transition @ start.transition.T)
        self.roots = parameter(np.stack([np.eye(k), process]))

    def forward(self, inputs: Tensor, gaps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the filter's transition, drift and noise for inputs (u, T, batch)."""
        k, _, width = self.coupling.shape
        identity = torch.eye(k).to(inputs)[:, :, None, None]
        rate = nn.functional.logsigmoid(self.persistence)[:, None, None].clamp(max=-1e-3)
        pace = (rate * gaps).expm1() / rate.expm1()
        spread = ((2 * rate * gaps).expm1() / (2 * rate).expm1()).sqrt()
        transition = pace[:, None] * torch.tensordot(self.coupling, inputs[:width], 1)
        transition = transition + identity * (rate * gaps).exp()
        first, drift = torch.tensordot(self.drift, inputs, 1)
        prior, process = (self.roots @ self.roots.mT)[..., None, None] + 1e-3 * identity
        opening = (torch.arange(len(gaps), device=gaps.device) == 0)[:, None]
        noise = torch.where(opening, prior, process * spread * spread[:, None])
        return transition, torch.where(opening, first, pace * drift), noise


class StateSpaceVAE(nn.Module):
    """Proxies of a linear Gaussian state, each through its own learned likelihood.

    The encoder guesses the state from the history. Expanding each log-likelihood to second order
    around that guess gives Gaussian evidence, which the Kalman filter combines over time. The
    result is the variational posterior, and the loss is minus the bound on each step's predictive
    log-likelihood (Johnson et al., 2016).

    Parameters
    ----------
    start : Start
    n_rows : int
        The size of the training data, which sets the strength of the priors.
    direct_paths : bool
        Whether a column may follow its own past and the last treatment, apart from the state.
    """

    def __init__(
        self, start: Start, n_rows: int, direct_paths: bool, width: int, n_heads: int, n_layers: int
    ) -> None:
        super().__init__()
        (d, k), q, c = start.loadings.shape, start.response.shape[1], start.shifts.shape[1]
        self.n_rows, self.decoder = n_rows, Decoder(start, width, direct_paths)
        self.dynamics = Dynamics(start, 2 + 2 * q + c)
        self.encoder = CausalTransformer(2 * k + q + 1 + d, width, n_heads, n_layers)
        self.guess = nn.Linear(width, k)
        nn.init.zeros_(self.guess.weight)
        nn.init.zeros_(self.guess.bias)

    def forward(self, batch: Batch) -> Tensor:
        """Return each patient's loss, shape (batch,)."""
        found = self.infer(batch, ("bound",))
        # The encoder is right when its guess is the posterior mean that it leads to.
        miss = (found["guess"] - found["mean"].detach()).square().sum(dim=0) / 2
        loss = miss + self.decoder.penalty(self.n_rows) - found["bound"]
        return (loss * batch["present"].T).sum(dim=0)

    def infer(self, batch: Batch, wanted: tuple[str, ...]) -> dict[str, Tensor]:
        """Return tensors (..., T, batch), among them the `wanted` of `StateSpaceModel.inspect`."""
        given, given_before, context = (
            batch[name].permute(2, 1, 0) for name in ("given", "given_before", "context")
        )
        one, opening, gaps = torch.ones_like(given[:1]), batch["opening"].T[None], batch["gap"].T
        readings = self.decoder(batch, torch.cat([one, opening, context]), given)
        axes, k = self.decoder.axes(), self.guess.out_features
        squares = (axes[:, :, None] * axes[:, None]).flatten(1)

        def indices(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
            """Return the mean and the standard deviation of each column's index, (d, rows)."""
            variance = squares @ covariance.reshape(k * k, -1)
            return axes @ mean.flatten(1), (variance.clamp(min=0) + 1e-4).sqrt()

        guess, blur = self._encode(readings, axes, torch.cat([given, opening]), gaps)
        centre, spread = indices(guess.detach(), blur)
        expected, rise, slope = readings.linearised(centre, spread.detach())
        pull = readings.weight * rise
        sharpness = pull * rise * slope
        information = axes.T @ (pull * (readings.values - expected)).addcmul(sharpness, centre)
        evidence = information.view(k, *gaps.shape), (squares.T @ sharpness).view(k, k, *gaps.shape)

        inputs = torch.cat([one, given, given_before, opening, context])
        transition, drift, noise = self.dynamics(inputs, gaps.clamp(min=thresholds.GAPS[0]))
        filtered = kalman_filter(transition, drift, noise, *evidence)
        found = vars(filtered) | {"guess": guess.view(k, *gaps.shape), "transition": transition}
        if "total" in wanted:
            found["total"], found["link"] = smooth_sum(filtered, transition)
        if "bound" in wanted:
            centre, spread = indices(filtered.mean, filtered.covariance)
            # Training would learn to exploit the error of any fixed rule of quadrature.
            nodes = [(normal_like(centre[:1]), 1.0)] if self.training else _QUADRATURE
            fit = sum(
                share * readings.log_likelihood(centre, node * spread) for node, share in nodes
            )
            found["bound"] = torch.as_tensor(fit).view(gaps.shape) - filtered.divergence
        if "errors" in wanted:
            centre, spread = indices(filtered.predicted, filtered.predicted_covariance)
            expected, rise, slope = readings.linearised(centre, spread)
            variance = slope / readings.weight + (slope * rise * spread) ** 2
            errors = (readings.values - expected) / variance.sqrt()
            errors = errors.masked_fill(readings.weight == 0, math.nan)
            found["errors"] = errors.view(-1, *gaps.shape)
        return found

    def _encode(
        self, readings: Readings, axes: Tensor, inputs: Tensor, gaps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a guess of the state (k, rows), and its covariance after one step's readings.

        The Transformer amends the guess that a linear factor model makes from that step alone.
        """
        with torch.no_grad():
            loadings, values = axes * readings.slopes, readings.values - readings.offset
            precision = loadings.T / self.decoder.noise()[:, 1] @ loadings
            blur = torch.linalg.inv(precision + torch.eye(len(precision)).to(precision))
            linear = 3 * (blur @ loadings.T @ (values * readings.weight) / 3).tanh()
            sharpness = (loadings.T.square() @ readings.weight).log1p()
            parts = [linear, sharpness, inputs.flatten(1), values * readings.measured]
            summary = torch.cat(parts).view(-1, *gaps.shape)
        encoded = self.encoder(summary.permute(2, 1, 0), gaps.T.cumsum(dim=1))
        return linear + _GUESS_SCALE * self.guess(encoded).permute(2, 1, 0).flatten(1), blur
