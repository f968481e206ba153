"""VTD's generative model of charts and decisions: a linear core, and networks that correct it."""

import torch
from torch import Tensor, nn

from ...nn.attention import CausalTransformer
from ...nn.batching import Batch
from .coding import Coder
from .filtering import Beliefs, Weights, run_filter
from .terms import Terms, lagged


class Corrections(nn.Module):
    """The networks. Each starts at zero, so that training begins at the linear model's optimum.

    Attributes
    ----------
    encoder : CausalTransformer or None
        Reads the history for evidence about the state that the linear filter misses.
    transition, chart : Sequential
        What is not linear in the change of the state, and of the chart.
    """

    def __init__(
        self, d: int, k: int, n_given: int, width: int, n_heads: int, n_layers: int
    ) -> None:
        super().__init__()
        self.encoder = None
        if n_layers:
            self.encoder = CausalTransformer(2 * d + n_given + 1, width, n_heads, n_layers)
        self.evidence = _Damped(width, k)
        self.transition, self.chart = (
            nn.Sequential(nn.Linear(size + n_given, width), nn.Tanh(), _Damped(width, size))
            for size in (k, d)
        )

    def _call(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        # Predictions are made in double precision, but the networks stay in single.
        return network(torch.cat(inputs, dim=-1).float()).to(inputs[0])

    def state_change(self, state: Tensor, treatment: Tensor, context: Tensor) -> Tensor:
        """Return the nonlinear part of the change of states (..., k)."""
        return self._call(self.transition, state, treatment, context)

    def chart_shift(self, chart: Tensor, treatment: Tensor, context: Tensor) -> Tensor:
        """Return the nonlinear part of the charts that follow charts (..., d)."""
        return self._call(self.chart, chart, treatment, context)

    def extend(self, batch: Batch) -> Batch:
        """Add to a batch what the networks say about it before any filtering."""
        chart, treatment, context = batch["chart"], batch["treatment"], batch["context"]
        batch = batch | {"chart_shift": lagged(self.chart_shift(chart, treatment, context), 1)}
        if self.encoder is None:
            return batch
        parts = [chart, batch["measured"], lagged(treatment, 1), context, batch["log_gap"]]
        times = batch["log_gap"][..., 0].exp().cumsum(dim=1)
        tilt = self.evidence(self.encoder(torch.cat(parts, dim=2).float(), times.float())).to(chart)
        return batch | {"tilt": tilt * batch["present"][..., None]}


class _Damped(nn.Linear):
    """A layer that starts at zero, scaled down so that the first steps of Adam do no harm."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return 0.1 * super().forward(inputs)


class StateModel(nn.Module):
    """One hidden state that causes the charts and the decisions, beside any direct paths.

    Attributes
    ----------
    weights : dict of Tensor
        The linear core, each with a leading axis of 1. `filtering.run_filter` reads them.
    chart_terms, choice_terms : Terms
        The direct paths into the chart and into the decisions.
    directions : Tensor of shape (d, r)
        Scores of a chart that decisions may follow.
    corrections : Corrections or None
    """

    def __init__(self, coder: Coder, weights: Weights, chart_terms: Terms) -> None:
        super().__init__()
        self.coder, self.weights = coder, weights
        self.chart_terms, self.choice_terms = chart_terms, Terms(())
        self.directions = weights["loadings"][0, :, :0]
        self.corrections: Corrections | None = None

    @property
    def hidden_confounding(self) -> bool:
        """Whether any decision depends on the hidden state."""
        return bool(self.weights["pull"].any())

    def weights_like(self, tensor: Tensor) -> Weights:
        """Return the linear core in the precision and on the device of `tensor`."""
        return {name: weight.to(tensor) for name, weight in self.weights.items()}

    def with_series(self, batch: Batch) -> Batch:
        """Add to a coded batch every series that a term can name, other than the state."""
        chart, measured = batch["chart"], batch["measured"].to(batch["chart"])
        fresh, directions = chart * measured, self.directions.to(chart)
        scores = [chart, fresh] if (self.coder.measured_share < 1).any() else [chart]
        return self.coder.with_clock(batch) | {
            "fresh": fresh,
            "missing": 1 - measured,
            "scores": torch.cat([values @ directions for values in scores], dim=2),
            "dose": batch["treatment"].cumsum(dim=1),
        }

    def with_inputs(self, batch: Batch) -> Batch:
        """Add to a coded batch the inputs of the filter's linear maps."""
        series = self.with_series(batch)
        return batch | {
            "chart_inputs": self.chart_terms.design(series),
            "choice_inputs": self.choice_terms.design(series),
            "drift_inputs": drift_inputs(batch["treatment"], batch["context"]),
        }

    def filter(self, batch: Batch) -> Beliefs:
        """Return the beliefs about a coded batch."""
        batch, networks = self.with_inputs(batch), self.corrections
        weights = self.weights_like(batch["chart"])
        if networks is None:
            return run_filter(weights, batch, self.coder.irregular)

        def bend(state: Tensor, t: int) -> Tensor:
            return networks.state_change(state, batch["treatment"][:, t], batch["context"][:, t])

        return run_filter(weights, networks.extend(batch), self.coder.irregular, bend)

    def forward(self, batch: Batch) -> Tensor:
        """Return each patient's negative log-likelihood, shape (n,)."""
        return -self.filter(batch).log_likelihood


def drift_inputs(treatment: Tensor, context: Tensor) -> Tensor:
    """Return what moves the state besides itself: 1, treatments, context, and their products."""
    products = (treatment[..., None] * context[..., None, :]).flatten(-2)
    return torch.cat([torch.ones_like(treatment[..., :1]), treatment, context, products], dim=-1)
