"""What became of a patient after each step, for models that are pooled over steps."""

from dataclasses import dataclass

import numpy as np

from ..data.cohort import Cohort

# With fewer outcomes than this at a plan's last step, its regression borrows from other steps.
FEWEST_OUTCOMES = 10


@dataclass(frozen=True)
class Fates:
    """A value for each row of a cohort's panel; NaN where there is nothing to learn.

    Attributes
    ----------
    decides : ndarray of shape (rows,)
        Flags the rows at which a plan can start.
    outcome : ndarray of shape (rows,)
        The outcome of a plan that ends at this row's step.
    goes_on : ndarray of shape (rows,)
        Flags the rows that another one follows.
    ends : ndarray of shape (rows,)
        Whether follow-up ended early here with a final outcome, as by death or discharge.
    final : ndarray of shape (rows,)
        That final outcome.
    """

    decides: np.ndarray
    outcome: np.ndarray
    goes_on: np.ndarray
    ends: np.ndarray
    final: np.ndarray

    @classmethod
    def of(cls, cohort: Cohort) -> "Fates":
        """Read the fates of a cohort."""
        panel, schema = cohort.panel, cohort.schema
        is_last = np.zeros(len(panel.values), dtype=bool)
        is_last[panel.last_rows] = True
        decides = is_last | (not schema.single_decision)
        early = (panel.steps < schema.n_steps - 1) & (not schema.single_decision)
        final = np.where(is_last, cohort.final[panel.patients], np.nan)
        outcome = cohort.step_outcomes if schema.per_step else np.where(early, np.nan, final)
        final = np.where(early, final, np.nan)
        seen = ~is_last | ~np.isnan(outcome) | ~np.isnan(final)
        ends = np.where(early & seen, ~np.isnan(final), np.nan)
        return cls(decides, outcome, ~is_last, ends, final)

    @property
    def outcome_or_final(self) -> np.ndarray:
        """Whichever outcome follows each row, shape (rows,)."""
        return np.where(np.isnan(self.outcome), self.final, self.outcome)


def outcome_path(outcome: np.ndarray, ends: np.ndarray, final: np.ndarray) -> np.ndarray:
    """Return the expected outcome after each step, counting those whose follow-up ended before.

    Each argument has shape (..., steps), and holds expectations among those who reach the step.
    """
    reach = np.cumprod(np.concatenate([np.ones_like(ends[..., :1]), 1 - ends[..., :-1]], -1), -1)
    settled = reach * ends * final
    return np.cumsum(settled, axis=-1) - settled + reach * outcome
