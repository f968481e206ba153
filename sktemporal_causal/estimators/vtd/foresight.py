"""Test whether decisions knew more than the chart, by whether they foretell the next one.

A clinician who sees the hidden state, and one who reads the chart perfectly, decide alike. But only
the first one's surprising decisions say what the next charts will show. An effect of treatment
goes with the decision itself, surprising or not, so the two can be told apart.
"""

import numpy as np
import torch
from scipy import linalg

from .filtering import Weights
from .newton import Freedom, Likelihood

_PROBES_A_WEIGHT = 10
_CLEAR_Z = 3.0


def evidence_of_foresight(likelihood: Likelihood, weights: Weights) -> np.ndarray:
    """Return each treatment's log Bayes factor for full foresight against none, by a score test.

    It is 0 where the data cannot tell, as for a single decision with no chart after it. Three
    free curves of the state keep a misfit of the linear model from passing for an answer.
    """
    null = weights["pull"].new_tensor([1, 0, 0, 0]).repeat(1, weights["pull"].shape[1], 1)
    weights = weights | {"foresight": null}
    freedom = Freedom(likelihood.freedom.variances | {"foresight": torch.full_like(null, 100)}, {})
    likelihood = Likelihood(likelihood.batches, freedom, likelihood.irregular)
    precision, tested = freedom.precision, freedom.entries("foresight", null > 0)
    position = freedom.flatten(weights)[0]
    position[tested] -= 0.5
    uphill = likelihood.value_and_slope(weights)[1] - precision * position
    covariance = linalg.inv(likelihood.information(weights, _PROBES_A_WEIGHT) + np.diag(precision))
    share, variance = 0.5 + (position + covariance @ uphill)[tested], covariance.diagonal()[tested]
    evidence = (share - 0.5) / variance
    # Foresight that is clearly there, if less than the model expects, refutes nothing.
    return np.where(share > _CLEAR_Z * np.sqrt(variance), evidence.clip(min=0), evidence)
