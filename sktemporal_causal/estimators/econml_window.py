"""Lay a cohort out as econml expects it, for the steps of one regime."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ..data import Panel
from ..data.cohort import Cohort
from ..estimand.regimes import Regime
from ..families import Binary
from ..features.design import distinct_columns
from ..features.history import HistoryTable
from ..features.matrices import Scatter
from ..features.whitening import whitening
from ..nuisance.assignment import Assignment
from ..nuisance.learners import Learner
from ..nuisance.sequential import SequentialRegression, outcome_design, outcome_range
from ..nuisance.stages import Situation
from ..nuisance.targeting import first_options

# DynamicDML gives every modifier an unshrunk slope at every step, so it can bear only a few.
_DYNAMIC_MODIFIERS = 3
# A learner that takes no weights gets this many rows a patient, shared out by weight.
_COPIES = 4
_GENERAL = "SequentialDR, GFormula or VTD"
# Returns the training cohort's models, or raises if the estimator was loaded without them.
Training = Callable[[], Assignment]


class Window:
    """An econml estimator that is fitted to the treatments of some steps, and the outcome after.

    Effects are measured from a reference in which every treatment has the code 0.
    """

    def __init__(self, model: Any, training: Assignment, steps: range, modifiers: Any) -> None:
        from econml.panel.dml import DynamicDML

        self.model, self._dynamic = model, isinstance(model, DynamicDML)
        self._discrete = getattr(model, "discrete_treatment", True)
        cohort, table, self._schema = training.cohort, training.table, training.cohort.schema
        patients, starts = cohort.at(steps[0])
        y = cohort.outcome(steps[-1])[patients]
        self._check(steps, cohort.panel.ids[patients][np.isnan(y)])
        rows, last = starts[:, None] + np.arange(len(steps)), cohort.panel.last_rows[patients, None]
        ended, rows = rows > last, np.minimum(rows, last)
        self._missed = np.flatnonzero(ended.any(axis=0))
        self._ending: dict[Hashable, _Ending] = {}
        self._propensity: Any = None
        self._range = outcome_range(cohort)

        design, given = table.at(starts), cohort.treatments[rows] * ~ended[:, :, None]
        has_controls = "W" in inspect.signature(model.fit).parameters
        self._whole = None if has_controls else distinct_columns(design.values)
        self._projection = _projection(cohort, _covariates(table, starts), modifiers, len(steps))
        X = self._modifiers(table, starts)
        columns = {"Y": y[:, None], "T": self._coded(given), "X": None if X is None else X[:, None]}
        if self._dynamic:
            W = table.at(rows.ravel()).values.reshape(*rows.shape, -1).astype(float)
            if ended.any():
                # After a patient's end these explain everything, so that nothing is learnt there.
                known = np.column_stack(
                    [np.ones(len(y)), y - y.mean(), *([] if X is None else [X])]
                )
                W = np.concatenate([W * ~ended[..., None], known[:, None] * ended[..., None]], 2)
            columns["W"] = W
        elif has_controls:
            known = np.empty((len(y), 0)) if X is None else X
            others = distinct_columns(np.hstack([known, design.values])) - known.shape[1]
            W = design.values[:, others[others >= 0]].astype(float)
            columns["W"] = W[:, None] if W.size else None
        self._fit(columns, len(steps), cohort.take(patients))
        reference, weight = y - self._effect(X, given), cohort.weights[patients]
        self._reference = Learner().fit(design, np.empty((len(y), 0)), reference, weight=weight)

    def _check(self, steps: range, lost: np.ndarray) -> None:
        name, families = type(self.model).__name__, self._schema.treatment_families
        if len(steps) > 1 and not self._dynamic:
            raise ValueError(
                f"{name} estimates the effect of one decision, but this plan covers {len(steps)} "
                f"steps, {steps[0]} to {steps[-1]}. Use DynamicDML, {_GENERAL}, or "
                "ask about one step with start='last' or horizon=1."
            )
        if self._discrete and (len(families) > 1 or families[0].support is None):
            what = f"{len(families)} treatments at once" if len(families) > 1 else "a dose"
            raise ValueError(
                f"{name} compares arms, and cannot take {what}. Use one of econml's DML estimators "
                f"with discrete_treatment=False, or {_GENERAL}."
            )
        if len(lost):
            raise ValueError(
                f"{name} needs every patient followed to an observed outcome, but {len(lost)} "
                f"are censored, such as patient {lost[0]}. Leaving them out would bias the "
                f"effect; {_GENERAL} adjust for them."
            )

    def _fit(self, columns: dict[str, Any], n_steps: int, cohort: Cohort) -> None:
        """Fit econml's Y, T, X and W, each (n, 1 or steps, ...), under clusters and weights."""
        model, takes = self.model, inspect.signature(self.model.fit).parameters
        chosen, options = np.arange(len(cohort)), {}
        # DynamicDML has the argument, and ignores it.
        if cohort.schema.weighted and "sample_weight" in takes and not self._dynamic:
            options["sample_weight"] = cohort.weights
        elif cohort.schema.weighted:
            places = (np.arange(_COPIES * len(cohort)) + 0.5) / _COPIES
            chosen = np.searchsorted(cohort.weights.cumsum(), places)
        if self._dynamic:
            options["groups"] = np.repeat(np.arange(len(chosen)), n_steps)
        for name, values in columns.items():
            if values is not None:
                # The modifiers are repeated, so that every period's models adjust for them.
                values = np.broadcast_to(values, (len(cohort), n_steps, *values.shape[2:]))
                values = values[chosen].reshape(len(chosen) * n_steps, -1)
            flat = name in "YT" and values.shape[1] == 1
            options[name] = values[:, 0] if flat else values
        cv = getattr(model, "cv", None)
        if isinstance(cv, int) and len(chosen) > cohort.n_clusters:
            folds = np.repeat(cohort.folds(cv)[chosen], n_steps)
            model.cv = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(cv)]
        model.fit(options.pop("Y"), options.pop("T"), **options)
        if cv is not None:
            model.cv = cv

    def _coded(self, given: np.ndarray) -> np.ndarray:
        """Return treatments (n, steps, k) as econml's T: codes, or else a column a level."""
        if self._discrete:
            return given
        each = zip(
            self._schema.treatment_families, given.reshape(-1, given.shape[2]).T, strict=True
        )
        return np.hstack([family.regressors(a) for family, a in each]).reshape(*given.shape[:2], -1)

    def _modifiers(self, table: HistoryTable, rows: np.ndarray) -> np.ndarray | None:
        if self._whole is not None:
            return table.at(rows).values[:, self._whole].astype(float)
        return _covariates(table, rows) @ self._projection if self._projection.size else None

    def _effect(self, X: np.ndarray | None, given: np.ndarray) -> np.ndarray:
        """Return the effect of treatments (n, steps, k) against the reference, shape (n,)."""
        if not given.any():
            return np.zeros(len(given))
        T = self._coded(given).reshape(len(given), -1)
        T = T[:, 0] if T.shape[1] == 1 and not self._dynamic else T
        return np.ravel(self.model.effect(X, T0=np.zeros_like(T), T1=T))

    def _regime_effect(
        self, history: Panel, table: HistoryTable, regime: Regime, training: Training
    ) -> np.ndarray:
        """Return the effect of a regime against the reference, shape (n,)."""
        n, X = len(history), self._modifiers(table, history.last_rows)
        if regime.values is None:
            if regime.needs_natural and self._propensity is None:
                self._propensity = training().propensity(regime.start).for_new_patients()
            situation = Situation.latest(table.features, history)
            options = first_options(regime, situation, self._propensity)
            return np.sum([share * self._effect(X, a[:, None]) for a, share in options], axis=0)
        given = np.broadcast_to(regime.values, (n, *regime.values.shape[1:]))
        effect, lags = self._effect(X, given), np.arange(len(regime.steps))[:, None]
        if len(self._missed) and given.any():
            gone = np.empty((n, len(lags) - 1))
            for some, shared in regime.shared(n):
                gone[some] = self.ending(shared, training).predict(history.take(some))
            for lag in self._missed:
                effect = effect - gone[:, lag - 1] * self._effect(X, given * (lags == lag))
        return effect

    def ending(self, regime: Regime, training: Training) -> Any:
        """Return the model of early ends under a shared static regime; None if there are none."""
        if len(self._missed) and regime.key not in self._ending:
            self._ending[regime.key] = _Ending(training().cohort, regime.until(regime.end - 1))
        return self._ending.get(regime.key)

    def outcomes(
        self, history: Panel, table: HistoryTable, regimes: tuple[Regime, ...], training: Training
    ) -> np.ndarray:
        """Return the outcomes (regimes, n) of histories that end at the start, and their table."""
        family, first = self._range, regimes[0]
        level = self._reference.predict(table.at(history.last_rows), np.empty((len(history), 0)))
        effects = np.array([self._regime_effect(history, table, r, training) for r in regimes])
        if all(treatment.logistic for treatment in self._schema.treatment_families):
            # Making room for the effect of always treating keeps it as econml gave it.
            ones = np.ones((1, len(first.steps), first.n_treatments))
            regime = Regime("always", first.start, first.end, self._schema, ones)
            width = family.high - family.low
            always = self._regime_effect(history, table, regime, training).clip(-width, width)
            level = level.clip(family.low - always.clip(max=0), family.high - always.clip(min=0))
        return family.clip(level + effects)


class _Ending:
    """The g-formula's risk that follow-up has ended early, after each step of a static regime."""

    def __init__(self, cohort: Cohort, regime: Regime) -> None:
        assert regime.values is not None
        kind: dict[str, Any] = {"binary": True, "per_step": True, "time_to_event": True}
        schema, ended = replace(cohort.schema, outcome_family=Binary(), **kind), cohort.status.ended
        final = np.where(ended[cohort.panel.last_rows], 1.0, np.nan)
        assignment = Assignment(
            replace(cohort, schema=schema, step_outcomes=1.0 * ended, final=final)
        )
        sizes = {step: len(assignment.stage(step)) for step in regime.steps}
        plan = {
            step: [(np.tile(given, (sizes[step], 1)), np.ones(sizes[step]))]
            for step, given in zip(regime.steps, regime.values[0], strict=True)
        }
        regressions = SequentialRegression(assignment, Learner())
        *_, (_, (first,)) = regressions.backwards(regime, [plan])
        self._features = assignment.features
        self._propensity = assignment.propensity(regime.start).for_new_patients()
        self._regression, self._given = first.regression.for_new_patients(), regime.values[:, 0]

    def predict(self, history: Panel) -> np.ndarray:
        """Return the risks of histories that end at the start, shape (n, steps)."""
        situation = Situation.latest(self._features, history)
        practice = self._propensity.scenarios(situation)
        design = outcome_design(self._features, situation.design, practice)
        given = self._features.regressors(self._given.repeat(len(history), axis=0))
        return self._regression.predict(design, given)


def _covariates(table: HistoryTable, rows: np.ndarray) -> np.ndarray:
    return np.hstack([table.filled[rows], table.static[table.patients[rows]]], dtype=float)


def _projection(cohort: Cohort, covariates: np.ndarray, modifiers: Any, n_steps: int) -> np.ndarray:
    """Return the map from the covariates at the start to econml's X."""
    if modifiers is None:
        varying = np.eye(covariates.shape[1])[:, distinct_columns(covariates)]
        few = n_steps == 1 or varying.shape[1] <= _DYNAMIC_MODIFIERS
        return varying if few else whitening(Scatter.of(covariates))[:, :_DYNAMIC_MODIFIERS]
    names, chosen = cohort.panel.feature_names + cohort.panel.static_names, []
    for wanted in [modifiers] if isinstance(modifiers, str) else modifiers:
        found = [j for j, name in enumerate(names) if wanted in (name, name.partition("=")[0])]
        if not found:
            raise ValueError(f"modifiers names {wanted!r}, but the columns are {list(names)}.")
        chosen += found
    return np.eye(covariates.shape[1])[:, chosen]
