"""Deep Sequential Weighting."""

import copy
from typing import Any

import numpy as np

from ..data.cohort import Cohort
from ..nn.recurrent import PropensityModel
from .weighted.base import WeightedEstimator


class DSW(WeightedEstimator):
    """Deep Sequential Weighting (Liu, Yin and Zhang, 2020).

    A recurrent state with attention summarises the history. One head learns the probability of
    treatment. Another forecasts the outcome from the state at the start and the plan, under
    stabilised weights that are multiplied over steps. It assumes that every confounder is in the
    chart, and answers for fixed plans; a rule can decide one step only.

    Parameters
    ----------
    hidden_size : int
        The width of the state and of the heads.
    dropout : float
    start : "auto", "last" or int
        The step of the first decision. "auto" is the first at which anyone is treated.
    horizon : int, optional
        The number of steps from `start` to the outcome; None is the end of follow-up.
    max_epochs, patience : int
        Each network stops after `patience` epochs without gain on held-out patients.
    batch_size : int
    lr : float
        Adam's learning rate.
    device : str
        Where to train, such as "cuda". Predictions are made on the CPU.
    verbose : bool
        Whether to show progress bars.
    n_bootstrap : int
        The refits behind an interval.
    n_jobs : int, optional
        The refits that run at once.
    random_state : int, generator or None

    Attributes
    ----------
    net_ : skorch NeuralNet
        The state with its propensity head.
    outcome_net_ : skorch NeuralNet
        The state, trained further, with its outcome heads.
    start_ : int or "last"
    n_features_in_ : int
    """

    def __init__(
        self,
        hidden_size: int = 32,
        *,
        dropout: float = 0.1,
        start: int | str = "auto",
        horizon: int | None = None,
        max_epochs: int = 100,
        patience: int = 5,
        batch_size: int = 128,
        lr: float = 0.005,
        device: str = "cpu",
        verbose: bool = False,
        n_bootstrap: int = 20,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden_size = hidden_size
        self.dropout = dropout
        self.start = start
        self.horizon = horizon
        self.max_epochs = max_epochs
        self.patience = patience
        self.batch_size = batch_size
        self.lr = lr
        self.device = device
        self.verbose = verbose
        self.n_bootstrap = n_bootstrap
        self.n_jobs = n_jobs
        self.random_state = random_state

    def _fit(self, cohort: Cohort, rng: np.random.Generator) -> None:
        sizes = cohort.schema.n_treatments, self.hidden_size, self.dropout
        self._fit_treatments(cohort, lambda n: PropensityModel(n, *sizes), feeds_network=False)
        state = self.net_.module_.encoder
        self.outcome_net_ = self._fit_outcome_network(lambda _: copy.deepcopy(state), rng)
