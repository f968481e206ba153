"""VTD's sampling distribution, by a linearised multiplier bootstrap that needs no refit."""

import copy
from dataclasses import replace

import numpy as np
import torch
from scipy import linalg

from ...data.cohort import Cohort
from .core import batches_of, likelihood_of
from .newton import Freedom
from .outcomes import OutcomeData
from .rollout import Simulator

# Patients are reweighted by only this share of a bootstrap's spread, which keeps one Newton step
# exact. The answers' deviations are scaled back up.
NUDGE = 0.1
_PROBES_A_WEIGHT = 30


def nudged_simulators(
    simulator: Simulator, freedom: Freedom, cohort: Cohort, weighted: bool, count: int
) -> list[Simulator]:
    """Return the models that slightly reweighted cohorts would have given.

    Every free weight moves, those that say how much decisions follow the hidden state among
    them, and the outcome block is fitted again on the beliefs that result.
    """
    model, rng = simulator.model, np.random.default_rng(simulator.seed)
    data = model.coder.sequences(cohort.panel, torch.float32)
    multipliers = NUDGE * rng.choice([-1.0, 1.0], (len(cohort), count))
    likelihood, precision = likelihood_of(model, batches_of(data), freedom), freedom.precision
    information = likelihood.information(model.weights, _PROBES_A_WEIGHT)
    # That patients were not seen to respond differently does not make it certain that they do not.
    response = freedom.entries("response", freedom.shrunk["response"])
    precision[response] = np.minimum(precision[response], information.diagonal()[response] / 2 + 1)
    information += np.diag(precision)
    pushes = NUDGE * np.sqrt(precision)[:, None] * rng.normal(size=(len(precision), count))
    for batch in likelihood.batches:
        slopes = likelihood.patient_slopes(model.weights, batch)
        pushes += slopes.T @ multipliers[batch["patient"].numpy()]
    simulators = []
    for step, multiplier in zip(linalg.solve(information, pushes).T, multipliers.T, strict=True):
        nudged = copy.copy(model)
        nudged.weights = freedom.moved(model.weights, step)
        outcomes = OutcomeData(nudged, data, cohort, weighted)
        heads = {
            name: outcomes.refit(name, head, 1 + multiplier)
            for name, head in simulator.heads.items()
        }
        simulators.append(replace(simulator, model=nudged, heads=heads, rough=True))
    return simulators
