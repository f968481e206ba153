"""The validated, numeric form of training data that every estimator and scorer works on."""

from dataclasses import dataclass, replace

import numpy as np

from . import ragged
from .panel import Panel
from .schema import LAST, Schema


@dataclass(frozen=True)
class Cohort:
    """Patients with their treatments and outcomes.

    Attributes
    ----------
    panel : Panel
        Encoded by `schema`, without padding. A time-to-event sequence stops at its event.
    step_outcomes : ndarray of shape (rows,)
        The outcome after each step; all NaN unless ``schema.per_step``.
    final : ndarray of shape (n,)
        The outcome that holds once the sequence has ended; NaN for a censored patient.
    positions : ndarray of shape (n,)
        Where each patient stood in the user's X.
    """

    schema: Schema
    panel: Panel
    step_outcomes: np.ndarray
    final: np.ndarray
    positions: np.ndarray

    def __len__(self) -> int:
        return len(self.panel)

    @property
    def treatments(self) -> np.ndarray:
        """What was given at each row, shape (rows, k)."""
        assert self.panel.treatments is not None
        return self.panel.treatments

    def at(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the patients who reach `step` (which may be `LAST`), and their rows there."""
        if step == LAST:
            return np.arange(len(self)), self.panel.last_rows
        patients = np.flatnonzero(self.panel.lengths > step)
        return patients, self.panel.first_rows[patients] + step

    def history(self, step: int) -> Panel:
        """Return the charts through `step` of the patients who reach it."""
        if step == LAST:
            return self.panel
        patients, _ = self.at(step)
        return self.panel.take(patients, np.full(len(patients), step + 1))

    def outcome(self, end: int) -> np.ndarray:
        """Return each patient's outcome after step `end`, or NaN where unknown, shape (n,)."""
        outcome = self.final.copy()
        if self.schema.per_step:
            patients, rows = self.at(end)
            outcome[patients] = self.step_outcomes[rows]
        return outcome

    def factual(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that an observed outcome follows, and those outcomes."""
        if self.schema.per_step:
            rows, outcomes = np.arange(len(self.step_outcomes)), self.step_outcomes
        else:
            rows, outcomes = self.panel.last_rows, self.final
        observed = ~np.isnan(outcomes)
        return rows[observed], outcomes[observed]

    def take(self, patients: np.ndarray) -> "Cohort":
        """Select patients by position."""
        rows = ragged.leading_rows(self.panel.first_rows[patients], self.panel.lengths[patients])
        return replace(
            self,
            panel=self.panel.take(patients),
            step_outcomes=self.step_outcomes[rows],
            final=self.final[patients],
            positions=self.positions[patients],
        )

    def shuffled(self, rng: np.random.Generator, limit: int | None = None) -> "Cohort":
        """Return a copy in a random order that depends on neither input order nor units.

        Any run of consecutive patients is then a random sample, which makes folds simple, and
        keeps a bootstrap's repeats of one patient on the same side of a split.
        """
        order = np.argsort(self._fingerprints(), kind="stable")
        return self.take(order[rng.permutation(len(self))[:limit]])

    def resampled(self, rng: np.random.Generator) -> "Cohort":
        """Return a bootstrap sample of a shuffled cohort, with each patient's repeats together."""
        return self.take(np.sort(rng.integers(len(self), size=len(self))))

    def folds(self, n_folds: int) -> np.ndarray:
        """Return each patient's fold, shape (n,). The cohort must be `shuffled`."""
        return np.arange(len(self)) * n_folds // len(self)

    def _fingerprints(self) -> np.ndarray:
        panel = self.panel
        outcomes = np.column_stack([self.step_outcomes, self.treatments])
        by_row = (_project(panel.values) + np.e * _project(outcomes)) * np.cos(panel.steps)
        by_patient = _project(np.column_stack([panel.static, self.final, panel.lengths]))
        return np.add.reduceat(by_row, panel.first_rows) + np.pi * by_patient


def _project(rows: np.ndarray) -> np.ndarray:
    """Map each row to one number, in a way that shifting or scaling a column does not change."""
    low = np.fmin.reduce(rows, axis=0).astype(float)
    width = np.fmax.reduce(rows, axis=0) - low
    scale = 1 / np.where(width > 0, width, 1)
    weights = np.sqrt(np.arange(rows.shape[1]) + 1.5)
    return np.concatenate(
        [
            np.nan_to_num((rows[part] - low) * scale, nan=-1.0) @ weights
            for part in ragged.row_chunks(rows)
        ]
    )
