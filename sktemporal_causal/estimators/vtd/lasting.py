"""Coordinates of the state that barely move, such as a patient's usual blood pressure.

They load on the chart as the moving ones do, so factor analysis of single charts cannot see them.
"""

import numpy as np
import torch
from scipy import linalg
from torch import Tensor

from ...nn.batching import Batch
from .filtering import Beliefs, Weights
from .terms import lagged

_LEAST_GAIN = 12.0
_LASTING_SHARE = 0.4
_LASTING_SHOCK = 0.15
# The axes of each weight that run over the state's coordinates.
_STATE_AXES = {
    "loadings": (2,),
    "change": (1, 2),
    "shock": (1, 2),
    "origin": (2,),
    "drift": (2,),
    "response": (2, 3),
    "log_rate": (2,),
    "pull": (2,),
}


def lasting_directions(beliefs: list[Beliefs], batches: list[Batch]) -> Tensor:
    """Return the directions (k, r) in which the state's old values still predict its news."""
    parts = []
    for belief, batch in zip(beliefs, batches, strict=True):
        step = torch.arange(batch["present"].shape[1])
        old = lagged(belief.charted.cumsum(dim=1), 2) / (step - 1).clamp(min=1)[:, None]
        series = belief.charted - belief.predicted, old, lagged(belief.charted, 1)
        parts.append(torch.stack(series)[:, batch["present"] & (step >= 2)])
    news, old, last = torch.cat(parts, dim=1).double().numpy()
    rows, k = news.shape
    if rows < 20 * k or not k:
        return torch.zeros(k, 0)
    given = np.column_stack([last, np.ones(rows)])
    news, old = (x - given @ np.linalg.lstsq(given, x)[0] for x in (news, old))
    spread = np.sqrt((news**2).mean(axis=0) * (old**2).mean(axis=0) + 1e-12) ** 0.5
    link = news.T @ old / rows / spread / spread[:, None]
    correlation, axes = linalg.eigh((link + link.T) / 2)
    found = (correlation > 0) & (rows * correlation**2 / 2 > _LEAST_GAIN + k)
    return torch.tensor(axes[:, found][:, ::-1].copy(), dtype=torch.float32)


def with_lasting_parts(weights: Weights, directions: Tensor) -> Weights:
    """Move a share of the state's variance along orthonormal `directions` to new coordinates."""
    k, r = directions.shape
    wider = dict(weights)
    for name, axes in _STATE_AXES.items():
        for axis in axes:
            zeros = wider[name].narrow(axis, 0, r) * 0
            wider[name] = torch.cat([wider[name], zeros], dim=axis)
    identity = torch.eye(k).to(directions)
    along, loadings = directions @ directions.T, weights["loadings"][0]
    wider["loadings"][0, :, k:] = _LASTING_SHARE**0.5 * loadings @ directions
    wider["loadings"][0, :, :k] -= (1 - (1 - _LASTING_SHARE) ** 0.5) * loadings @ along
    # What is left changes as much as the whole did, with less variance of its own.
    faster = identity + (1 / (1 - _LASTING_SHARE) - 1) * along
    wider["change"][0, :k, :k] = faster @ weights["change"][0]
    root = (identity + ((1 - _LASTING_SHARE) ** -0.5 - 1) * along) @ weights["shock"][0]
    wider["shock"][0, :k, :k] = torch.linalg.cholesky(root @ root.T + 1e-4 * identity)
    wider["shock"][0, k:, k:] = _LASTING_SHOCK * torch.eye(r)
    wider["log_rate"][..., k:] = -3.0
    return wider
