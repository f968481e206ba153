"""The g-formula."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import is_regressor

from ..base import BaseTemporalEstimator
from ..data import Panel
from ..data.cohort import Cohort
from ..data.plans import Plan
from ..nuisance.features import HistoryFeatures
from ..nuisance.iterated import FactualRegression, IteratedRegression
from ..nuisance.learners import Learner


class GFormula(BaseTemporalEstimator):
    """The g-formula, by regressing the outcome on the history backwards, one step at a time.

    It assumes that every confounder is in the chart. Regressions for a new plan or horizon are
    fitted when it is first asked about, so a fitted estimator holds its training data.

    Parameters
    ----------
    regressor : scikit-learn regressor, optional
        Fitted at each step to a summary of the history, the treatment, and their products. The
        default is a sparse linear model that adds splines and boosting where the data ask.
    start : "auto", "last" or int
        The step of the first decision. "auto" is the first at which anyone is treated.
    horizon : int, optional
        The number of steps from `start` to the outcome; None is the end of follow-up.
    n_bootstrap : int
        The refits behind an interval.
    n_jobs : int, optional
        The refits that run at once.
    random_state : int, generator or None

    Attributes
    ----------
    start_ : int or "last"
    n_features_in_ : int
    """

    _ranges = {"n_bootstrap": (Integral, 2)}

    def __init__(
        self,
        regressor: Any = None,
        *,
        start: int | str = "auto",
        horizon: int | None = None,
        n_bootstrap: int = 40,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.regressor = regressor
        self.start = start
        self.horizon = horizon
        self.n_bootstrap = n_bootstrap
        self.n_jobs = n_jobs
        self.random_state = random_state

    def _fit(self, cohort: Cohort, rng: np.random.Generator) -> None:
        if self.regressor is not None and not is_regressor(self.regressor):
            raise TypeError(
                f"regressor must be a scikit-learn regressor, also for a binary outcome; got "
                f"{self.regressor!r}."
            )
        parts = cohort, HistoryFeatures(cohort), Learner(self.regressor, self.seed_)
        self.regression_, self.factual_ = IteratedRegression(*parts), FactualRegression(*parts)

    def _prepare(self, plans: tuple[Plan, Plan]) -> None:
        for plan in plans:
            self.regression_.models(plan)

    def _potential_outcomes(self, history: Panel, plans: tuple[Plan, ...]) -> np.ndarray:
        return self.regression_.predict(history, plans)

    def _predict_outcome(self, panel: Panel, rows: np.ndarray) -> np.ndarray:
        return self.factual_.predict(panel, rows)
