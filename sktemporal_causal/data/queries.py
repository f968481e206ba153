"""Validate the arguments of `effect` and its kin into the histories to answer for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from ..exceptions import NoSupportError
from . import ragged
from .cohort import Cohort
from .inputs import read_inputs
from .panel import Panel
from .schema import LAST, Schema
from .target import unpack_target
from .treatments import align_levels

# What a patient's answer and its error take to work out, however short the history.
_ANSWER_CELLS = 200


@dataclass(frozen=True)
class Histories:
    """New patients' charts, with whatever treatments and outcomes are known.

    Attributes
    ----------
    panel : Panel
        Possibly padded.
    lengths : ndarray of shape (n,)
        The real steps of each patient.
    encoded : bool
        Whether `panel` is a cohort's, and so needs no encoding.
    """

    schema: Schema
    panel: Panel
    lengths: np.ndarray
    encoded: bool = False

    def __len__(self) -> int:
        return len(self.panel)

    def batches(
        self, patients: np.ndarray, lengths: np.ndarray, *, with_last_treatment: bool
    ) -> Iterator[tuple[np.ndarray, Panel]]:
        """Yield (positions, encoded panel) for the first `lengths` steps of `patients`.

        Unless `with_last_treatment`, the treatment of each last step is not yet decided, and
        is 0 in the panel.
        """
        for part in ragged.chunks(lengths * (self.panel.shape[2] + 8) + _ANSWER_CELLS):
            panel = self.panel.take(patients[part], lengths[part])
            panel = panel.replace(treatments=self._treatments(panel, with_last_treatment))
            if not self.encoded:
                self._require_outcomes(panel)
                panel = self.schema.encode(panel, new=True)
            yield patients[part], panel

    def decided(self) -> "Histories":
        """Return the charts without a last visit at which no treatment was decided."""
        panel = self.panel
        if panel.treatments is None or self.schema.single_decision:
            return self
        undecided = np.isnan(panel.treatments[panel.first_rows + self.lengths - 1]).all(axis=1)
        return replace(self, lengths=self.lengths - undecided)

    def had_event(self, patients: np.ndarray, step: int) -> np.ndarray:
        """Flag those of `patients` whose event came before `step`."""
        outcomes = self.panel.outcomes
        if not self.schema.time_to_event or outcomes is None:
            return np.zeros(len(patients), dtype=bool)
        before = (outcomes == 1) & (self.panel.steps < step)
        return np.logical_or.reduceat(before, self.panel.first_rows)[patients]

    def _treatments(self, panel: Panel, with_last: bool) -> np.ndarray:
        schema = self.schema
        rows = np.full((len(panel.values), schema.n_treatments), np.nan)
        if panel.treatments is not None:
            rows[:] = panel.treatments
        last = panel.last_rows
        latest = rows[last] if with_last else 0.0
        # Before the first treated step of the training data, "unknown" can only mean untreated.
        implied = panel.steps < schema.first_treated
        if schema.single_decision and panel.treatments is not None:
            implied[:] = True
        rows[implied] = np.nan_to_num(rows[implied])
        rows[last] = latest
        for row in np.flatnonzero(np.isnan(rows).any(axis=1))[:1]:
            raise ValueError(
                f"The past treatments are part of the history, but none is known for "
                f"{panel.describe_row(row)}. Pass them as A=..., or use a Panel that holds them."
            )
        return rows

    def _require_outcomes(self, panel: Panel) -> None:
        first = self.schema.first_outcome
        if first is not None and panel.outcomes is None and panel.shape[1] > first + 1:
            raise ValueError(
                f"The past per-step outcomes are part of the history at step {panel.shape[1] - 1}. "
                "Pass them as y=..., or use a Panel that holds them."
            )


def read_histories(schema: Schema, X: Any, A: Any, y: Any, start: int | str | None) -> Histories:
    """Validate X, and the treatments and outcomes that serve as its history."""
    if isinstance(X, Cohort):
        panel = X.panel.replace(
            clusters=X.clusters if X.clustered else None,
            weights=X.weights if X.schema.weighted else None,
        )
        return Histories(schema, panel, panel.lengths, encoded=True)
    inputs = read_inputs(X, *unpack_target(A, y, required=False))
    panel, lengths, given, outcomes = (
        inputs.panel,
        inputs.lengths,
        inputs.treatments,
        inputs.outcomes,
    )
    schema.check_columns(panel)
    if given is not None:
        if given.lengths is not None:
            rows = given.on_rows(panel.lengths)
        else:
            rows = ragged.resize(given.on_rows(lengths), lengths, panel.lengths)
            if panel.treatments is not None and panel.treatments.shape == rows.shape:
                rows = np.where(np.isnan(rows), panel.treatments, rows)
        panel = panel.replace(treatments=rows, treatment_levels=given.levels)
    if panel.treatments is not None and panel.treatments.shape[1] != schema.n_treatments:
        raise ValueError(
            f"A has {panel.treatments.shape[1]} treatment(s) a step, but had "
            f"{schema.n_treatments} at fit."
        )
    if given is None and any(panel.treatment_levels) and not any(schema.treatment_levels):
        panel = panel.replace(treatments=None)  # fit was given other treatments than these
    if panel.treatments is not None and any(panel.treatment_levels + schema.treatment_levels):
        rows = align_levels(
            panel.treatments,
            panel.treatment_levels,
            schema.treatment_levels,
            schema.treatment_names,
        )
        panel = panel.replace(treatments=rows, treatment_levels=schema.treatment_levels)
    if outcomes is not None and outcomes.lengths is not None:
        panel = panel.replace(outcomes=outcomes.on_rows(panel.lengths))
    if inputs.padded and schema.blank_steps and not schema.single_decision:
        lengths = np.maximum(lengths, _blank_but_real(panel, start))
    return Histories(schema, panel, lengths)


def _blank_but_real(panel: Panel, start: int | str | None) -> np.ndarray:
    """Return lengths that keep trailing steps where nothing was measured, unlike padding."""
    wanted = min(start + 1, panel.shape[1]) if isinstance(start, int) else 0
    if panel.treatments is None:
        return np.full(len(panel), wanted)
    decided = ragged.length_through_last(~np.isnan(panel.treatments[:, 0]), panel.lengths)
    return np.where(decided == wanted - 1, wanted, decided)


def resolve_start(start: Any, schema: Schema, latest: int | str) -> int | str:
    """Turn a `start` argument into a step or "last"; `latest` stands for a single decision."""
    if isinstance(start, str) and start in ("auto", "last"):
        if schema.single_decision:
            return latest if start == "auto" else "last"
        return schema.default_start if start == "auto" else "last"
    if not isinstance(start, Integral) or isinstance(start, bool) or start < 0:
        raise ValueError(f"start must be 'auto', 'last' or a step from 0 on, got {start!r}.")
    if schema.single_decision and start != latest:
        raise ValueError(
            f"start={start} asks about step {start}, but A holds one decision, after each "
            "patient's last step. Use start='auto', or fit with a treatment for every step."
        )
    return int(start)


def resolve_window(start: int, horizon: Any, schema: Schema) -> tuple[int, int]:
    """Return the first and the last step of the plan that starts at `start`."""
    if horizon is not None and (
        not isinstance(horizon, Integral) or isinstance(horizon, bool) or horizon < 1
    ):
        raise ValueError(f"horizon must be None or a number of steps from 1 on, got {horizon!r}.")
    if schema.single_decision:
        if horizon not in (None, 1):
            raise ValueError(f"horizon={horizon} needs per-step treatments and outcomes.")
        return LAST, LAST
    last = schema.n_steps - 1
    end = max(last, start) if horizon is None else start + int(horizon) - 1
    if not schema.per_step and horizon is not None and end != last:
        raise ValueError(
            f"horizon={horizon} needs per-step outcomes, y of shape (n, steps), but the outcome "
            "was only given at the end of follow-up."
        )
    if horizon is None and start < schema.followed_steps <= last:
        longest = schema.followed_steps - start
        raise NoSupportError(
            "Follow-up is too staggered for the default horizon, "
            f"{schema.describe_time(last + 1 - start)}: nearly every patient is censored before "
            f"it. The longest that works is horizon={longest} ({schema.describe_time(longest)})."
        )
    if end > last:
        raise ValueError(
            f"The plan runs to step {end}, but the training data has outcomes only through step "
            f"{last}. Choose an earlier start or a shorter horizon."
        )
    return start, end
