"""The patients at one step, as the models of that step see them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..data import Panel
from ..data.cohort import Cohort
from ..features.design import Design
from ..features.history import HistoryFeatures, HistoryTable
from ..runtime.cache import Recent


@dataclass(frozen=True)
class Situation:
    """What is known of m patients before a decision.

    Attributes
    ----------
    summarize : callable
        Returns their `design`, which is large and often not needed.
    previous : ndarray of shape (m, k)
        The treatments of the step before; 0 at a first step.
    history : callable
        Returns their encoded histories through this step.
    """

    summarize: Callable[[], Design]
    previous: np.ndarray
    history: Callable[[], Panel]

    def __len__(self) -> int:
        return len(self.previous)

    @property
    def design(self) -> Design:
        """The summaries of their histories."""
        return self.summarize()

    @classmethod
    def latest(cls, features: HistoryFeatures, history: Panel) -> "Situation":
        """Return the situation at the last step of each history."""
        previous = treatments_before(history, history.last_rows, history.lengths > 1)
        design = features.latest(history)
        return cls(lambda: design, previous, lambda: history)


@dataclass(frozen=True)
class Stage(Situation):
    """The m training patients who reach a step, and what they were given.

    Attributes
    ----------
    patients, rows, weights : ndarray of shape (m,)
    treatments : ndarray of shape (m, k)
    groups : ndarray of shape (m,), or None
        Their clusters, where patients are not independent.
    """

    patients: np.ndarray
    rows: np.ndarray
    treatments: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None

    @classmethod
    def at(
        cls, cohort: Cohort, table: HistoryTable, step: int, designs: Recent[Design] | None = None
    ) -> "Stage":
        """Return the stage of `cohort` at `step`.

        `table` summarises the cohort's panel. Stages that share `designs` share its memory.
        """
        patients, rows = cohort.at(step)
        return cls(
            partial((designs or Recent(1)).get, step, partial(table.at, rows)),
            treatments_before(cohort.panel, rows, table.steps[rows] > 0),
            lambda: cohort.history(step),
            patients,
            rows,
            cohort.treatments[rows],
            cohort.weights[patients],
            cohort.clusters[patients] if cohort.n_clusters < len(cohort) else None,
        )


def treatments_before(panel: Panel, rows: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Return the treatments (m, k) of the step before `rows`, and 0 where they are not `later`."""
    assert panel.treatments is not None
    return np.where(later[:, None], panel.treatments[rows - 1], 0.0)
