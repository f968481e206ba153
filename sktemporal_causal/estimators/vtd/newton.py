"""Second-order maximisation of the likelihood, by Fisher scoring.

The information matrix is the covariance of patients' gradients for probes: charts and decisions
drawn from the model, each given the real history before it. (The gradients of the real charts
would do only if those were Gaussian.) Steps in its metric converge in about ten passes where
gradient descent needs hundreds, and L-BFGS updates make up for what it misses.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg

from ...nn.batching import Batch
from ...nn.small_matrices import draw_from_precision
from .filtering import Weights, chart_noise, run_filter

_REFRESH_AT = (0, 3, 10)
_PROBED_ROWS, _PROBES = 30_000, (600, 3000)
_LONGEST_STEP = 1.0
_DAMPING = 0.02


@dataclass
class Freedom:
    """Which entries of each weight are estimated, and their priors.

    Attributes
    ----------
    variances : dict of Tensor
        The prior variance of each entry, in its weight's shape. 0 holds the entry as it is.
    shrunk : dict of Tensor
        Flags, by weight, the entries whose common prior variance is learnt from the data.
    """

    variances: Weights
    shrunk: Weights

    def flatten(self, tensors: Weights) -> np.ndarray:
        """Gather the free entries of tensors with any leading axis m, shape (m, P)."""
        parts = [tensors[name][:, variance[0] > 0] for name, variance in self.variances.items()]
        return torch.cat(parts, dim=1).double().numpy()

    def moved(self, weights: Weights, step: np.ndarray) -> Weights:
        """Return the weights with a step (P,) added to their free entries."""
        weights, rest = dict(weights), torch.from_numpy(step).float()
        for name, variance in self.variances.items():
            free = variance > 0
            part, rest = rest.tensor_split([int(free.sum())])
            weights[name] = weights[name] + torch.zeros_like(variance).masked_scatter(free, part)
        return weights

    @property
    def precision(self) -> np.ndarray:
        """The prior precision of the free entries, shape (P,)."""
        return 1 / self.flatten(self.variances)[0]

    def entries(self, name: str, flags: torch.Tensor) -> np.ndarray:
        """Return the positions, among the P free entries, of the flagged ones of a weight."""
        marks = {key: value < 0 for key, value in self.variances.items()}
        return np.flatnonzero(self.flatten(marks | {name: flags})[0])

    def learn_variances(self, weights: Weights, information: np.ndarray, slope: np.ndarray) -> None:
        """Give each shrunk block the prior variance with the best evidence, the rest held."""
        if not self.shrunk:
            return
        position, precision = self.flatten(weights)[0], self.precision
        covariance = linalg.inv(information + np.diag(precision))
        best = position + covariance @ (slope - precision * position)
        for name, flags in self.shrunk.items():
            if not len(block := self.entries(name, flags)):
                continue
            posterior = linalg.inv(covariance[np.ix_(block, block)])
            spectrum, axes = linalg.eigh(posterior - np.diag(precision[block]))
            score = (posterior @ best[block]) @ axes
            options = np.geomspace(1e-6, 1, 25)[:, None]
            spread = 1 + options * np.maximum(spectrum, 0)
            evidence = (score**2 * options / spread - np.log(spread)).sum(axis=1)
            self.variances[name][flags] = float(options[evidence.argmax(), 0])


class Likelihood:
    """The log-likelihood of batches that hold the filter's inputs, as a function of the weights."""

    def __init__(self, batches: list[Batch], freedom: Freedom, irregular: bool) -> None:
        self.batches, self.freedom, self.irregular = batches, freedom, irregular
        self.n = sum(len(batch["chart"]) for batch in batches)

    def _differentiate(
        self, weights: Weights, batch: Batch, copies: int
    ) -> tuple[float, np.ndarray]:
        free = {
            name: weights[name].expand(copies, *weights[name].shape[1:]).requires_grad_()
            for name in self.freedom.variances
        }
        with torch.enable_grad():
            total = run_filter(weights | free, batch, self.irregular).log_likelihood.double().sum()
            gradients = torch.autograd.grad(total, list(free.values()), materialize_grads=True)
        return total.item(), self.freedom.flatten(dict(zip(free, gradients, strict=True)))

    def value_and_slope(self, weights: Weights) -> tuple[float, np.ndarray]:
        """Return the log-likelihood and its gradient (P,)."""
        values, slopes = zip(
            *(self._differentiate(weights, b, 1) for b in self.batches), strict=True
        )
        return sum(values), np.sum(slopes, axis=(0, 1))

    def patient_slopes(self, weights: Weights, batch: Batch) -> np.ndarray:
        """Return each patient's gradient, shape (patients of the batch, P)."""
        n, size = len(batch["chart"]), weights["chart_paths"].numel() + batch["chart"][0].numel()
        parts = torch.arange(n).split(max(8_000_000 // (size + 1), 16))
        return np.concatenate(
            [
                self._differentiate(weights, {k: v[part] for k, v in batch.items()}, len(part))[1]
                for part in parts
            ]
        )

    def information(self, weights: Weights, probes_a_weight: int = 3) -> np.ndarray:
        """Estimate the Fisher information (P, P) from the gradients of probes."""
        steps = max(batch["chart"].shape[1] for batch in self.batches)
        least = np.clip(_PROBED_ROWS // steps, *_PROBES)
        share = max(least, probes_a_weight * len(self.freedom.precision)) / self.n
        generator, parts = torch.Generator().manual_seed(0), []
        for batch in self.batches:
            size = len(batch["chart"])
            patients = torch.arange(int(share * size) + 1) % size
            some = {name: values[patients] for name, values in batch.items()}
            parts.append(self.patient_slopes(weights, self._with_probes(weights, some, generator)))
        slopes = np.concatenate(parts, dtype=np.float32)
        information = (slopes.T @ slopes).astype(float) * self.n / len(slopes)
        # With few probes a weight the small eigenvalues come out too small, and steps too long.
        crowding = slopes.shape[1] / len(slopes)
        return information + 2 * crowding**2 * np.diag(information.diagonal())

    def _with_probes(self, weights: Weights, batch: Batch, generator: torch.Generator) -> Batch:
        """Add a chart and a decision for each step, drawn from what the real history predicts."""
        beliefs, loadings = run_filter(weights, batch, self.irregular), weights["loadings"][0]
        chart, step = batch["chart"], torch.arange(batch["chart"].shape[1])
        state = torch.randn(beliefs.predicted.shape, generator=generator, dtype=chart.dtype)
        for t, (_, precision) in enumerate(beliefs.links, 1):
            state[:, t] = draw_from_precision(precision, state[:, t].T).T
        noise = (
            torch.randn(chart.shape, generator=generator, dtype=chart.dtype)
            * chart_noise(weights)[:, step.clamp(max=1)].sqrt()
        )
        return batch | {
            "probe_chart": chart
            - beliefs.surprise
            + (beliefs.predicted + state) @ loadings.T
            + noise,
            "probe_treatment": (
                torch.rand(beliefs.logits.shape, generator=generator, dtype=chart.dtype)
                < beliefs.logits.sigmoid()
            ).float(),
        }


def maximise(
    likelihood: Likelihood, weights: Weights, tolerance: float, most_steps: int
) -> Weights:
    """Climb the posterior until the next step promises less than `tolerance` in log density."""
    freedom = likelihood.freedom
    value, slope = likelihood.value_and_slope(weights)
    if not np.isfinite(value + slope.sum()):
        raise FloatingPointError("The likelihood of the charts is not finite at its start.")
    # Rotating the state changes no likelihood, and undamped steps would run far along it.
    damping = _DAMPING * likelihood.n + 10
    for iteration in range(most_steps):
        if iteration in _REFRESH_AT:
            information = likelihood.information(weights)
            freedom.learn_variances(weights, information, slope)
            precision = freedom.precision
            memory: list[tuple[np.ndarray, np.ndarray]] = []
            factor = linalg.cho_factor(information + np.diag(precision + damping))
        position = freedom.flatten(weights)[0]
        uphill = slope - precision * position
        step = _direction(uphill, factor, memory)
        if step @ uphill / 2 < tolerance:
            return freedom.moved(weights, step)
        step *= min(_LONGEST_STEP / np.abs(step).max(), 1)
        for _ in range(6):
            moved = freedom.moved(weights, step)
            new_value, new_slope = likelihood.value_and_slope(moved)
            gain = new_value - value - precision @ (step * (position + step / 2))
            if gain > 0 and np.isfinite(new_slope).all():
                break
            # Go to the top of the parabola through what is known of this line.
            promised = step @ uphill
            step *= np.clip(np.nan_to_num(promised / (2 * (promised - gain))), 0.1, 0.5)
        else:
            break
        if step @ (bend := slope - new_slope + precision * step) > 0:
            memory.append((step, bend))
        weights, value, slope = moved, new_value, new_slope
    return weights


def _direction(
    uphill: np.ndarray, factor: tuple, memory: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    """Return the L-BFGS step that starts from the factored information matrix."""
    if not memory:
        return linalg.cho_solve(factor, uphill)
    *earlier, (step, bend) = memory
    along = step @ uphill / (step @ bend)
    inner = _direction(uphill - along * bend, factor, earlier)
    return inner + (along - bend @ inner / (step @ bend)) * step
