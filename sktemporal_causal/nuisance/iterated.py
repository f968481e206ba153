"""The g-formula by iterated regression, backwards from the outcome."""

from dataclasses import dataclass
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any

import numpy as np

from ..data import Panel
from ..data.cohort import Cohort
from ..data.plans import Plan
from .features import HistoryFeatures, HistoryTable
from .learners import Learner, Regression
from .stages import decisions, stage_at

_MOST_CACHED_VALUES = 30_000_000


@dataclass(frozen=True)
class StageModels:
    """The expected outcome at one step, if the plan is followed from the next step on.

    Attributes
    ----------
    before : Regression
        Given the history and this step's treatment.
    after : Regression or None
        Given also this step's outcome. Needed only where patients drop out after it.
    residual : ndarray of shape (m,)
        What `before` left of the target of each training patient at this step; 0 if censored.
    """

    before: Regression
    after: Regression | None
    residual: np.ndarray


class IteratedRegression:
    """Expected outcomes under any plan, from regressions that are fitted when first needed.

    Plans that agree on their last steps share the regressions of those steps.

    Parameters
    ----------
    cohort : Cohort
    features : HistoryFeatures
    learner : Learner
    """

    def __init__(self, cohort: Cohort, features: HistoryFeatures, learner: Learner) -> None:
        self.cohort, self.features, self.learner = cohort, features, learner
        self._fitted: dict[bytes, StageModels] = {}

    @cached_property
    def table(self) -> HistoryTable:
        """The summaries of the training histories."""
        return self.features.summarize(self.cohort.panel)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "table"}

    def models(self, plan: Plan) -> dict[int, StageModels]:
        """Return the regressions of each step of a plan that all patients share."""
        if len(self._fitted) * len(self.cohort) > _MOST_CACHED_VALUES:
            self._fitted.clear()
        models: dict[int, StageModels] = {}
        # A rule is known by what it decides, as the same function may later decide otherwise.
        key, following = blake2b(str(plan.end).encode()), None
        for step in reversed(plan.steps):
            if key.digest() not in self._fitted:
                later = (
                    None if following is None else self._swap(models[step + 1], step + 1, following)
                )
                self._fitted[key.digest()] = self._fit(step, plan.end, later)
            models[step] = self._fitted[key.digest()]
            if step > plan.start:
                following = decisions(self.cohort, plan, step)
                key.update(np.packbits(following == 1).tobytes() + b"|")
        return models

    def _swap(self, models: StageModels, step: int, planned: np.ndarray) -> np.ndarray:
        """Return a step's targets as they would have been under the planned treatments."""
        # Keeping the residual means that what this regression shrank away is still there for
        # the earlier ones to find, so that shrinkage does not pile up into bias.
        design = self.table.at(self.cohort.at(step)[1])
        return models.before.predict(design, planned) + models.residual

    def _fit(self, step: int, end: int, later: np.ndarray | None) -> StageModels:
        stage = stage_at(self.cohort, self.table, step, end)
        fit = partial(self.learner.fit, probability=self.cohort.schema.binary)
        target, treatments, after = stage.outcome.copy(), stage.treatments, None
        if later is not None:
            target[stage.goes_on] = later
        if stage.lost_later.any():
            design, stay, lost = stage.design_after, stage.goes_on, stage.lost_later
            after = fit(design[stay], treatments[stay], target[stay])
            target[lost] = after.predict(design[lost], treatments[lost])
        seen = slice(None) if stage.seen.all() else stage.seen
        before = fit(stage.design[seen], treatments[seen], target[seen])
        residual = np.nan_to_num(target - before.predict(stage.design, treatments))
        return StageModels(before, after, residual)

    def predict(self, history: Panel, plans: tuple[Plan, ...]) -> np.ndarray:
        """Return the expected outcomes of histories that end at the plans' start, (plans, n)."""
        design, n = self.features.latest(history), len(history)
        outcomes = np.empty((len(plans), n))
        for outcome, plan in zip(outcomes, plans, strict=True):
            first = plan.at(plan.start, n, lambda: history)
            for patients, shared in plan.shared(n):
                model = self.models(shared)[plan.start].before
                outcome[patients] = model.predict(design[patients], first[patients])
        return outcomes


class FactualRegression:
    """The outcome that follows a chart and its recorded treatments, pooled over steps."""

    def __init__(self, cohort: Cohort, features: HistoryFeatures, learner: Learner) -> None:
        self.cohort, self.features, self.learner = cohort, features, learner

    @cached_property
    def model(self) -> Regression:
        """The regression, fitted when first needed."""
        cohort = self.cohort
        rows, outcomes = cohort.factual()
        design = self.features.summarize(cohort.panel).at(rows)
        binary = cohort.schema.binary
        return self.learner.fit(design, cohort.treatments[rows], outcomes, probability=binary)

    def predict(self, panel: Panel, rows: np.ndarray) -> np.ndarray:
        """Return the expected outcome after each of `rows`."""
        table = self.features.summarize(panel)
        return self.model.predict(table.at(rows), table.treatments[rows])
