"""The one model of treatment and censoring, which estimates, checks and scores all share."""

from functools import cached_property
from typing import Any

import numpy as np

from ..data.cohort import Cohort
from ..estimand.regimes import Options
from ..features.design import Design
from ..features.history import HistoryFeatures, HistoryTable
from ..features.state import with_state
from ..learners.search import FEW_VALUES
from ..runtime.cache import Recent
from .learners import Learner
from .propensity import LEAST_PROBABILITY, MOST_SCENARIOS, KnownPropensity, Propensity
from .stages import Stage

# What is kept for reuse: cells of designs, and rows of stages and of regimes' decisions.
_MOST_DESIGN_CELLS, _MOST_STAGE_ROWS, _MOST_DECISION_ROWS = 30_000_000, 1_000_000, 5_000_000


class Assignment:
    """How practice assigned treatment and lost patients. Each step is fitted when first needed.

    Every probability for a training patient is held out.

    Parameters
    ----------
    cohort : Cohort
    learner : Learner
    known : float, str, sequence or callable, optional
        As in `KnownPropensity`.
    """

    def __init__(self, cohort: Cohort, learner: Learner | None = None, known: Any = None) -> None:
        self.cohort, self.learner, self._known = cohort, learner or Learner(), known
        # Kept here for `Adherence.of`, so that they go when the cohort does.
        # There is room for at least two regimes and their reference.
        self.adherences: Recent[Any] = Recent(max(_MOST_DECISION_ROWS // len(cohort.treatments), 3))
        self._practice: Recent[Options] = Recent(_MOST_STAGE_ROWS // len(cohort))
        self._stages: Recent[Stage] = Recent(_MOST_STAGE_ROWS // len(cohort))
        self._propensities: dict[int, Propensity | KnownPropensity] = {}
        self._retentions: dict[tuple[int, bytes], np.ndarray] = {}

    @cached_property
    def features(self) -> HistoryFeatures:
        """The scales of the summary of a history."""
        return with_state(HistoryFeatures(self.cohort, curved=True), self.cohort)

    @cached_property
    def table(self) -> HistoryTable:
        """The summaries of all training histories."""
        return self.features.summarize(self.cohort.panel)

    @cached_property
    def values(self) -> list[np.ndarray | None]:
        """The values that each treatment took, or None for a continuous dose."""
        cohort = self.cohort
        rows = cohort.panel.last_rows if cohort.schema.single_decision else slice(None)
        found = zip(map(np.unique, cohort.treatments[rows].T), self.features.families, strict=True)
        return [v if f.support is not None or len(v) <= FEW_VALUES else None for v, f in found]

    @property
    def is_known(self) -> bool:
        """Whether the study's design fixed the propensity."""
        return self._known is not None

    @property
    def enumerable(self) -> bool:
        """Whether the scenarios of a step are all that practice may give."""
        sizes = [np.inf if values is None else float(len(values)) for values in self.values]
        return bool(np.prod(sizes) <= MOST_SCENARIOS)

    def stage(self, step: int) -> Stage:
        """Return the patients who reach `step`."""
        return self._stages.get(
            step, lambda: Stage.at(self.cohort, self.table, step, self._designs)
        )

    def last_use_of_design(self, step: int) -> Design:
        """Return a stage's design. A large one is freed as soon as the caller lets go of it."""
        design = self.stage(step).design
        self._designs.shed()
        return design

    @cached_property
    def _designs(self) -> Recent[Design]:
        width = len(self.table.layout.blocks)
        return Recent(_MOST_DESIGN_CELLS // (width * len(self.cohort)))

    def covariates(self, step: int) -> np.ndarray:
        """Return a stage's latest covariates, their curves and static columns, (m, d + c + s)."""
        stage, table = self.stage(step), self.table
        latest = (values.take(stage.rows, axis=0) for values in (table.filled, table.curves))
        return np.hstack([*latest, table.static[stage.patients]], dtype=np.float32)

    def propensity(self, step: int) -> Propensity | KnownPropensity:
        """Return the distribution of the treatments at `step`, held out for its stage."""
        if step not in self._propensities:
            self._propensities[step] = self._fit_propensity(step)
        return self._propensities[step]

    def _fit_propensity(self, step: int) -> Propensity | KnownPropensity:
        stage, schema = self.stage(step), self.cohort.schema
        # A design's probability applies to its decisions; other steps repeat or withhold them.
        once = step > 0 and (schema.assigned_once or schema.given_once)
        if self._known is None or once or 0 <= step < schema.first_treated:
            discrete = [values is not None for values in self.values]
            return Propensity.fit(stage, self.features, self.learner, discrete)
        known = KnownPropensity(self._known)
        treated = known.treated(stage)
        possible = (treated >= 0) & (treated <= 1) & (treated != 1 - stage.treatments)
        for patient, j in np.argwhere(~possible)[:1]:
            raise ValueError(
                f"propensity must be the probability of treatment, but is {treated[patient, j]:g} "
                f"for {self.cohort.panel.describe_row(stage.rows[patient])}, who had "
                f"{stage.treatments[patient, j]:g}."
            )
        return known

    def density_ratio(self, step: int, options: Options) -> np.ndarray:
        """Return the density of a step's `options` over that of practice, at what was given, (m,).

        It is the odds of a classifier that tells the two apart, so no density is estimated.
        """
        stage = self.stage(step)
        scenarios = self.practice(step)
        m, expected = len(stage), mean_regressors(self.features, scenarios)
        given = np.vstack(
            [self.features.regressors(t) for t, _ in [(stage.treatments, 0), *options]]
        )
        copies = np.tile(np.arange(m), len(options) + 1)
        # Both sides have the same histories, which matter mostly through the expected dose.
        design = stage.design.with_block(expected, modifies=True)[copies]
        shares = np.concatenate([np.ones(m), *(share.clip(0) for _, share in options)])
        odds = self.learner.cross_fit(
            design,
            np.hstack([given - expected[copies], given]),
            (np.arange(len(copies)) >= m).astype(float),
            shares * stage.weights[copies],
            copies if stage.groups is None else stage.groups[copies],
            probability=True,
        ).factual[:m]
        return odds / np.maximum(1 - odds, LEAST_PROBABILITY)

    def practice(self, step: int) -> Options:
        """Return what practice may give a stage, in a form that other models may read."""
        propensity = self.propensity(step)
        return self._practice.get(step, lambda: propensity.as_feature().scenarios(self.stage(step)))

    def expected(self, step: int) -> np.ndarray:
        """Return the held-out mean of the treatments' regressors at `step`, shape (m, q)."""
        return mean_regressors(self.features, self.propensity(step).scenarios(self.stage(step)))

    def is_seen(self, step: int, last: bool) -> np.ndarray:
        """Flag those of a stage of whom anything is known after its decision, shape (m,).

        At the `last` step of a regime, that is its own outcome.
        """
        status, rows = self.cohort.status, self.stage(step).rows
        known = ~status.censored_before[rows]
        if last and not self.cohort.schema.time_to_event:
            known = ~np.isnan(status.outcome[rows])
        return known & self._at_risk(step)

    def _at_risk(self, step: int) -> np.ndarray:
        at_risk = self.cohort.status.at_risk[self.stage(step).rows]
        # Before anyone has entered, nothing can have happened.
        return at_risk | (not at_risk.any())

    def seen(self, step: int, last: bool) -> np.ndarray:
        """Return the probability of `is_seen` for those at risk, shape (m,)."""
        return self._retention(step, self._at_risk(step), self.is_seen(step, last), False)

    def stays(self, step: int) -> np.ndarray:
        """Return the probability of not being lost after the step's own outcome, shape (m,)."""
        status, rows = self.cohort.status, self.stage(step).rows
        goes_on = status.goes_on[rows]
        return self._retention(step, goes_on | status.censored_after[rows], goes_on, True)

    def design_after(self, step: int, design: Design) -> Design:
        """Add to a stage's design its step's own outcome, on which dropping out may depend."""
        outcome = self.cohort.step_outcomes[self.stage(step).rows, None]
        if self.cohort.schema.time_to_event:
            return design
        standard = self.features.outcome.transform(outcome)
        return design.with_block(np.hstack([np.nan_to_num(standard), np.isnan(standard)]), True)

    def _retention(self, step: int, among: np.ndarray, kept: np.ndarray, after: bool) -> np.ndarray:
        if kept[among].all() or not kept.any():
            return np.ones(len(kept))
        if (key := (step, np.packbits([among, kept]).tobytes())) not in self._retentions:
            stage = self.stage(step)
            self._retentions[key] = self.learner.cross_fit(
                self.design_after(step, stage.design) if after else stage.design,
                self.features.regressors(stage.treatments),
                np.where(among, kept, np.nan),
                stage.weights,
                stage.groups,
                probability=True,
            ).factual.clip(LEAST_PROBABILITY, 1)
        return self._retentions[key]

    def censoring_by_row(self) -> np.ndarray:
        """Return `seen`, `stays`, and `seen` at a last step, for every row, shape (3, rows)."""
        cohort, found = self.cohort, np.ones((3, len(self.cohort.panel.values)))
        status, schema = cohort.status, cohort.schema
        lost = status.censored | (np.isnan(status.outcome) & schema.per_step)
        for step in (
            [-1] if schema.single_decision else np.unique(cohort.panel.steps[lost]).tolist()
        ):
            by_row = self.seen(step, False), self.stays(step), self.seen(step, schema.per_step)
            found[:, self.stage(step).rows] = by_row
        return found


def mean_regressors(features: HistoryFeatures, options: Options) -> np.ndarray:
    """Return the mean of the treatments' regressors over options or scenarios, shape (m, q)."""
    return np.sum([features.regressors(t) * share[:, None] for t, share in options], axis=0)
