"""The decoder: a learned likelihood for each column, given the state."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ..nn.batching import Batch
from . import thresholds
from .columns import normal_scores
from .start import Start

_GRID, _LINK_UNITS = 65, 9
# Links are tabulated to this many standard deviations of the state, and are straight beyond.
_LINK_REACH = 4.0


def parameter(values: np.ndarray) -> nn.Parameter:
    """Return a copy of starting values, to be learnt."""
    return nn.Parameter(torch.tensor(np.ascontiguousarray(values)))


class Decoder(nn.Module):
    """Two small networks for each column: a link from the state, and a curve from its own value.

    The link turns the state, read along the column's axis, into a signal v. Bin b then has a
    probability in proportion to ``exp(base(b) - (curve(b) - v)**2 / (2 noise))``, an exponential
    family that holds the normal, log-normal, Bernoulli and Poisson laws. A U-shaped link is a
    column that is high at both ends of the state, and a U-shaped curve one that strays either way.

    Parameters
    ----------
    start : Start
    width : int
    direct_paths : bool
        Whether a column may follow its own past and the last treatment, apart from the state.
    """

    shares: Tensor
    scores: Tensor
    first_curves: Tensor
    reach: Tensor
    least_noise: Tensor

    def __init__(self, start: Start, width: int, direct_paths: bool) -> None:
        super().__init__()
        d, q = len(start.shares), start.response.shape[1]
        kept = np.sum(start.shares * normal_scores(start.shares) ** 2, axis=1, keepdims=True)
        least_noise = np.maximum(thresholds.COARSENESS * (1 - kept), thresholds.LEAST_NOISE)
        for name, values in {
            "shares": start.shares,
            "scores": start.scores,
            "first_curves": start.curves,
            "reach": (6 * np.sqrt(np.maximum(1 - start.noise[:, 1:], 0))).clip(2, 5),
            "least_noise": least_noise,
        }.items():
            self.register_buffer(name, torch.tensor(values))
        self.direct_paths = direct_paths
        self.log_noise = parameter(np.log(np.maximum(start.noise - least_noise, 0.01)))
        self.slopes = nn.Parameter(torch.randn(d, 1, width))
        self.knots = nn.Parameter(torch.linspace(-2, 2, width).repeat(d, 1, 1))
        self.output = nn.Parameter(torch.zeros(d, width, 2))
        self.directions = parameter(start.loadings)
        self.bends = nn.Parameter(torch.zeros(d, _LINK_UNITS))
        # A later reading inherits part of its signal from the one before, but a first one cannot.
        inherited = start.memory.sum(axis=1, keepdims=True).clip(0, 0.6)
        self.log_first_gain = parameter(-np.log(1 - inherited))
        self.shifts = parameter(np.hstack([np.zeros((d, 2)), start.shifts]))
        self.paths = parameter(np.hstack([start.memory, np.zeros((d, q))]))

    def noise(self) -> Tensor:
        """Return each column's noise at its first reading and at later ones, shape (d, 2)."""
        return self.log_noise.exp() + self.least_noise

    def axes(self) -> Tensor:
        """Return the unit vector along which each column reads the state, shape (d, k)."""
        return nn.functional.normalize(self.directions, dim=1, eps=1e-6)

    def links(self) -> tuple[Tensor, Tensor]:
        """Return the links (d, grid) of later readings, and their average slopes (d, 1)."""
        grid = torch.linspace(-_LINK_REACH, _LINK_REACH, _GRID).to(self.bends)
        knots = torch.linspace(-2.4, 2.4, _LINK_UNITS).to(grid)
        bend = self.bends @ (1.5 * (grid - knots[:, None])).tanh()
        density = (-(grid[:, None] ** 2) / 2).softmax(dim=0)
        links = self.directions.norm(dim=1, keepdim=True) * grid + bend - bend @ density
        return links, links @ (density * grid[:, None])

    def loadings(self) -> Tensor:
        """Return how the state moves each column's signal on average, shape (d, k)."""
        return self.axes() * self.links()[1]

    def curves(self) -> tuple[Tensor, Tensor]:
        """Return each column's standardised curve and its log base, both of shape (d, bins)."""
        hidden = (self.slopes * (self.scores.clamp(-3, 3)[:, :, None] - self.knots)).tanh()
        bend, lift = (hidden @ self.output / math.sqrt(hidden.shape[2])).unbind(2)
        curves = self.first_curves + bend
        curves = curves - (self.shares * curves).sum(dim=1, keepdim=True)
        curves = curves * ((self.shares * curves**2).sum(dim=1, keepdim=True) + 1e-6).rsqrt()
        # For a normal column the base is flat, so the networks start near the answer.
        base = (self.shares + 1e-30).log() + curves**2 / 2 + lift
        return curves, base.masked_fill(self.shares == 0, -1e4)

    def penalty(self, n_rows: int) -> Tensor:
        """Return a row's share of minus the log prior: few direct paths, and straight links."""
        sparse = thresholds.PATH_SHRINKAGE * self.paths.abs().sum() / n_rows**0.5
        return sparse + self.bends.square().sum() / (2 * thresholds.BEND_SPREAD**2 * n_rows)

    def forward(self, batch: Batch, setting: Tensor, given: Tensor) -> "Readings":
        """Read a batch, with its static `setting` (2 + c, T, batch) and last treatments."""
        bins = batch["bins"].permute(2, 1, 0).contiguous()
        measured, bins = (bins >= 0).to(given), bins.clamp(min=0).long().flatten(1)
        (curves, base), noise, (links, slopes) = self.curves(), self.noise(), self.links()
        values = curves.gather(1, bins)
        own = _own_past(values.detach().view_as(measured), measured)
        latest, average, later, measured = (part.flatten(1) for part in (*own, measured))
        offset = self.shifts @ setting.flatten(1)
        if self.direct_paths:
            offset = offset + self.paths[:, 2:] @ given.flatten(1)
            offset = offset.addcmul(self.paths[:, :1], latest).addcmul(self.paths[:, 1:2], average)
        grid = self.reach * torch.linspace(-1, 1, _GRID).to(curves)
        distance = (curves[:, None] - grid[:, :, None]).square()[:, None] / noise[:, :, None, None]
        logits = base[:, None, None] - distance / 2
        return Readings(
            values=values,
            base=base.gather(1, bins),
            measured=measured,
            offset=offset,
            weight=measured * noise.reciprocal().gather(1, later),
            half=_GRID * later,
            slopes=slopes,
            reach=self.reach,
            links=torch.hstack([links * self.log_first_gain.exp(), links]),
            normaliser=logits.logsumexp(dim=3).flatten(1),
            means=(logits.softmax(dim=3) * curves[:, None, None]).sum(dim=3).flatten(1),
        )


@dataclass(frozen=True)
class Readings:
    """A batch's proxies, and their likelihood as a function of each one's index of the state.

    Attributes
    ----------
    values, base, measured : Tensor of shape (d, rows)
    offset : Tensor of shape (d, rows)
        The part of the signal that is not the state's.
    weight : Tensor of shape (d, rows)
        One over the noise, or 0 where nothing was measured.
    half : Tensor of shape (d, rows)
        Where a reading's half of the tables begins: first readings and later ones stand apart.
    slopes, reach : Tensor of shape (d, 1)
        The links' average slopes, and the largest signals.
    links, normaliser, means : Tensor of shape (d, 2 grid)
        The signal by index, and the log normaliser and mean curve by signal.
    """

    values: Tensor
    base: Tensor
    measured: Tensor
    offset: Tensor
    weight: Tensor
    half: Tensor
    slopes: Tensor
    reach: Tensor
    links: Tensor
    normaliser: Tensor
    means: Tensor

    def log_likelihood(self, centre: Tensor, spread: Tensor) -> Tensor:
        """Return each row's log-likelihood, averaged over the indices ``centre ± spread``."""
        fit = self.base * self.measured
        for signal in self._signals(centre, spread):
            fit = fit - self.weight * (self.values - signal).square() / 4
            fit = fit - self.measured * self._interpolate(self.normaliser, signal, self.reach) / 2
        return fit.sum(dim=0)

    def linearised(self, centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the curves' means between the indices ``centre ± spread``, and two slopes.

        The first is that of the signal in the index, and the second that of the mean in the signal.
        """
        ends = self._signals(centre, spread)
        low, high = (self._interpolate(self.means, signal, self.reach) for signal in ends)
        step = ends[1] - ends[0]
        slope = ((high - low) * step + 1e-6) / (step.square() + 1e-6)
        return (low + high) / 2, step / (2 * spread), slope.clamp(min=thresholds.LEAST_SLOPE)

    def _signals(self, centre: Tensor, spread: Tensor) -> list[Tensor]:
        links = (
            self._interpolate(self.links, index, _LINK_REACH)
            for index in (centre - spread, centre + spread)
        )
        return [(link + self.offset).clamp(-self.reach, self.reach) for link in links]

    def _interpolate(self, table: Tensor, at: Tensor, reach: Tensor | float) -> Tensor:
        middle = (_GRID - 1) / 2
        place = at * (middle / reach) + middle
        cell = place.detach().nan_to_num().floor_().clamp_(0, _GRID - 2)
        index = cell.long().add_(self.half)
        return table.gather(1, index).addcmul(table.diff(dim=1).gather(1, index), place - cell)


def _own_past(values: Tensor, measured: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each column's latest earlier value, their mean, and if there is any, (d, T, batch)."""
    values = values * measured
    count, total = measured.cumsum(dim=1) - measured, values.cumsum(dim=1) - values
    latest = [torch.zeros_like(values[:, 0])]
    for value, known in zip(values.unbind(1)[:-1], measured.unbind(1), strict=False):
        latest.append(torch.lerp(latest[-1], value, known))
    return torch.stack(latest, dim=1), total / (count + 1), (count > 0).long()
