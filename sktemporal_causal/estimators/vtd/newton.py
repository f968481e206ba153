"""Second-order maximisation of the likelihood, from each patient's own gradient.

The covariance of those gradients estimates the information matrix (Berndt, Hall, Hall and
Hausman, 1974). Steps in its metric converge in about ten passes where gradient descent needs
hundreds, and L-BFGS updates make up for what it misses when the model is not exactly right.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg

from ...nn.batching import Batch
from .filtering import Weights, run_filter

_REFRESH_AT = (0, 2, 6, 14)
_MOST_STEPS = 30
_PATIENTS_FOR_INFORMATION = 1000
_LONGEST_STEP = 1.5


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

    def learn_variances(self, weights: Weights, information: np.ndarray, slope: np.ndarray) -> None:
        """Give each shrunk block the prior variance with the best evidence, the rest held."""
        if not self.shrunk:
            return
        position, precision = self.flatten(weights)[0], self.precision
        covariance = linalg.inv(information + np.diag(precision))
        best = position + covariance @ (slope - precision * position)
        for name, flags in self.shrunk.items():
            marks = {
                key: flags if key == name else value < 0 for key, value in self.variances.items()
            }
            if not len(block := np.flatnonzero(self.flatten(marks)[0])):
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
        parts = torch.arange(n).split(max(8_000_000 // size, 16))
        return np.concatenate(
            [
                self._differentiate(weights, {k: v[part] for k, v in batch.items()}, len(part))[1]
                for part in parts
            ]
        )

    def information(self, weights: Weights) -> np.ndarray:
        """Estimate the information matrix (P, P) from a share of each batch."""
        share = max(_PATIENTS_FOR_INFORMATION, 3 * len(self.freedom.precision)) / self.n
        heads = [
            {name: values[: int(share * len(values)) + 1] for name, values in batch.items()}
            for batch in self.batches
        ]
        slopes = np.concatenate([self.patient_slopes(weights, head) for head in heads])
        slopes = (slopes - slopes.mean(axis=0)).astype(np.float32)
        information = (slopes.T @ slopes).astype(float) * self.n / len(slopes)
        # With few patients for each weight, the small eigenvalues come out too small.
        crowding = (slopes.shape[1] / len(slopes)) ** 2
        return information + np.diag(information.diagonal() * (1e-5 + 0.05 * crowding))


def maximise(likelihood: Likelihood, weights: Weights, tolerance: float) -> Weights:
    """Climb the posterior until the next step promises less than `tolerance` in log density."""
    freedom = likelihood.freedom
    value, slope = likelihood.value_and_slope(weights)
    if not np.isfinite(value + slope.sum()):
        raise FloatingPointError("The likelihood of the charts is not finite at its start.")
    for iteration in range(_MOST_STEPS):
        if iteration in _REFRESH_AT:
            information = likelihood.information(weights)
            freedom.learn_variances(weights, information, slope)
            precision, memory = freedom.precision, []
            factor = linalg.cho_factor(information + np.diag(precision))
        position = freedom.flatten(weights)[0]
        uphill = slope - precision * position
        step = _direction(uphill, factor, memory)
        if step @ uphill / 2 < tolerance:
            return freedom.moved(weights, step)
        step *= min(_LONGEST_STEP / np.abs(step).max(), 1)
        for _ in range(8):
            moved = freedom.moved(weights, step)
            new_value, new_slope = likelihood.value_and_slope(moved)
            gain = new_value - value - precision @ (step * (position + step / 2))
            if gain > 0 and np.isfinite(new_slope).all():
                break
            step *= 0.3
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
