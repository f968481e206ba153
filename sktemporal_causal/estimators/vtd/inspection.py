"""What a fitted VTD makes of whole charts, row by row."""

import math

import numpy as np
import torch
from sklearn.utils import Bunch

from ...data import Panel
from ...data.queries import Charts
from ...nn.batching import Batch
from .core import batches_of
from .filtering import Beliefs, chart_noise
from .heads import Head
from .model import StateModel
from .outcomes import with_state


@torch.no_grad()
def inspect_rows(model: StateModel, head: Head, panel: Panel) -> dict[str, np.ndarray]:
    """Return arrays of shape (rows, ...) for an encoded panel.

    They are the ``"state"`` and its ``"covariance"`` before each decision, the ``"propensity"``
    of each treatment, the chart's standardised prediction ``"errors"``, the factual ``"outcome"``,
    and the patient's ``"log_likelihood"`` of charts and decisions, repeated on each of their rows.
    """
    data = model.coder.sequences(panel, torch.float64)
    results: dict[str, np.ndarray] = {}
    for batch in batches_of(data):
        beliefs, present = model.filter(batch), batch["present"]
        series = {
            "state": beliefs.charted,
            "covariance": torch.stack(beliefs.covariances).permute(3, 0, 1, 2),
            "propensity": beliefs.logits.sigmoid().masked_fill(
                ~batch["decided"][..., None], math.nan
            ),
            "errors": _standard_errors(model, batch, beliefs),
            "outcome": head.mean(with_state(model, batch, beliefs)),
            "log_likelihood": beliefs.log_likelihood[:, None].expand(present.shape),
        }
        rows = (data.starts[batch["patient"], None] + torch.arange(present.shape[1]))[present]
        for name, values in series.items():
            results.setdefault(name, np.empty((len(panel.values), *values.shape[2:])))
            results[name][rows] = values[present]
    return results


def _standard_errors(model: StateModel, batch: Batch, beliefs: Beliefs) -> torch.Tensor:
    weights = model.weights_like(batch["chart"])
    loadings, (first, later) = weights["loadings"][0], chart_noise(weights)[0]
    variances = [((loadings**2).sum(dim=1) + first).expand(len(batch["chart"]), -1)]
    for _, precision in beliefs.links:
        variances.append(
            ((loadings @ precision.permute(2, 0, 1).inverse()) * loadings).sum(dim=2) + later
        )
    errors = (beliefs.surprise - beliefs.predicted @ loadings.T) / torch.stack(
        variances, dim=1
    ).sqrt()
    return errors.masked_fill(~batch["measured"], math.nan)


def beliefs_of(charts: Charts, model: StateModel, head: Head) -> Bunch:
    """Return what `VTD.beliefs` describes."""
    result = Bunch()
    everyone = np.arange(len(charts))
    for patients, panel in charts.batches(everyone, charts.lengths, with_last_treatment=False):
        rows = inspect_rows(model, head, panel)
        for name in ("state", "covariance", "propensity", "errors"):
            if name not in result:
                result[name] = np.full(charts.panel.shape[:2] + rows[name].shape[1:], np.nan)
            result[name][patients[panel.patients], panel.steps] = rows[name]
    names = np.array(panel.feature_names)[model.coder.changing]
    result.columns = names.tolist() + [f"{name} measured" for name in names[model.coder.telling]]
    for name in ("loadings", "pull"):
        result[name] = model.weights[name][0].numpy().copy()
    return result
