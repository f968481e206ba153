"""econml's estimators as ours."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.linear_model import RidgeCV

from ..base import BaseTemporalEstimator
from ..data import Panel
from ..data.cohort import Cohort
from ..data.plans import Plan
from ..nuisance.features import HistoryFeatures, HistoryTable
from ..nuisance.iterated import FactualRegression, IteratedRegression
from ..nuisance.learners import Learner, distinct_columns
from ..nuisance.smoothing import whitening
from ..randomness import seeded_clone

_PREFIX = "estimator__"
# DynamicDML gives every modifier an unshrunk slope at every step, so it can bear only a few.
_DYNAMIC_MODIFIERS = 3


def is_econml(estimator: Any) -> bool:
    """Tell whether an object is an instance of an econml class, without importing econml."""
    return any(kind.__module__.startswith("econml.") for kind in type(estimator).__mro__)


class EconMLAdapter(BaseTemporalEstimator):
    """An econml estimator that can be cloned, searched and compared, with its lags built for it.

    ``DynamicDML`` answers for fixed plans of any length. The other learners answer for one
    decision, and refuse a longer plan. None of them adjusts for censoring, so that is refused too.
    Potential outcomes add econml's effect to a regression of the outcome without treatment. Where
    follow-up can end early with a known outcome, as at an event, each step's effect counts by the
    chance of reaching that step under the plan, which the g-formula supplies.

    Parameters
    ----------
    estimator : econml estimator, optional
        It is copied, never fitted itself. Its parameters can be set as ``estimator__<name>``. The
        default is ``DynamicDML`` with ridge regressions.
    modifiers : sequence of str, optional
        The columns, at the start, that may change the effect (``"x0"``, ``"x1"``... for arrays):
        econml's X. By default all of them for one decision, and their three principal components
        for a longer plan. The rest of the history is econml's W; a meta-learner has no W, and
        gets the whole history as X.
    start : "auto", "last" or int
        The step of the first decision. "auto" is the first at which anyone is treated.
    horizon : int, optional
        The number of steps from `start` to the outcome; None is the end of follow-up.
    n_bootstrap : int
        The refits behind an interval.
    n_jobs : int, optional
        The refits that run at once.
    random_state : int, generator or None
        Given to the estimator and its models where they have none.

    Attributes
    ----------
    estimator_ : econml estimator or None
        The fitted copy, on standardised columns; None if always against never treating from
        `start_` is no one question.
    start_ : int or "last"
    n_features_in_ : int
    """

    _ranges = {"n_bootstrap": (Integral, 2)}

    def __init__(
        self,
        estimator: Any = None,
        *,
        modifiers: Sequence[str] | None = None,
        start: int | str = "auto",
        horizon: int | None = None,
        n_bootstrap: int = 40,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.modifiers = modifiers
        self.start = start
        self.horizon = horizon
        self.n_bootstrap = n_bootstrap
        self.n_jobs = n_jobs
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters, with `deep` also those of the econml estimator and its models."""
        params = super().get_params(deep=False)
        for name, value in _settings(self.estimator).items() if deep else ():
            params[_PREFIX + name] = value
            if hasattr(value, "get_params"):
                params |= {f"{_PREFIX}{name}__{k}": v for k, v in value.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Those of the econml estimator are set on a copy of it."""
        nested = {k.removeprefix(_PREFIX): v for k, v in params.items() if k.startswith(_PREFIX)}
        super().set_params(**{k: v for k, v in params.items() if not k.startswith(_PREFIX)})
        estimator = copy.deepcopy(self.estimator) if nested else self.estimator
        for key in sorted(nested, key=len):
            name, _, rest = key.partition("__")
            if name not in _settings(estimator):
                raise ValueError(
                    f"Invalid parameter {_PREFIX + key!r}: the estimator's parameters are "
                    f"{list(_settings(estimator))}."
                )
            if rest:
                getattr(estimator, name).set_params(**{rest: nested[key]})
            else:
                setattr(estimator, name, copy.deepcopy(nested[key]))
        self.estimator = estimator
        return self

    def _fit(self, cohort: Cohort, rng: np.random.Generator) -> None:
        self.template_ = _seeded(self._template(), self.seed_)
        self.features_ = HistoryFeatures(cohort)
        self.factual_ = FactualRegression(cohort, self.features_, Learner())
        self.windows_: dict[range, _Window] = {}
        self.estimator_ = None

    def _template(self) -> Any:
        try:
            from econml.panel.dml import DynamicDML
        except ImportError as error:
            raise ImportError(
                "EconMLAdapter needs econml: pip install 'sktemporal_causal[econml]'."
            ) from error
        if self.estimator is None:
            ridge = RidgeCV(np.geomspace(1, 1e4, 9))
            return DynamicDML(model_y=ridge, model_t=ridge)
        if not (is_econml(self.estimator) and hasattr(self.estimator, "effect")):
            raise TypeError(
                f"estimator must be an econml effect estimator; got {self.estimator!r}."
            )
        if "Z" in inspect.signature(self.estimator.fit).parameters:
            raise TypeError(f"{type(self.estimator).__name__} needs an instrument, which X lacks.")
        return copy.deepcopy(self.estimator)

    def _prepare(self, plans: tuple[Plan, Plan]) -> None:
        self.estimator_ = self._window(plans[0].steps).model

    def _window(self, steps: range) -> "_Window":
        if steps not in self.windows_:
            model = copy.deepcopy(self.template_)
            self.windows_[steps] = _Window(
                model, self.cohort_, self.features_, steps, self.modifiers
            )
        return self.windows_[steps]

    def _potential_outcomes(self, history: Panel, plans: tuple[Plan, ...]) -> np.ndarray:
        for plan in plans:
            if plan.rule is not None and len(plan.steps) > 1:
                raise ValueError(
                    f"{plan.name} is a rule over {len(plan.steps)} steps, but DynamicDML answers "
                    "only for fixed plans. SequentialDR and GFormula answer for rules."
                )
        table = self.features_.summarize(history)
        return self._window(plans[0].steps).outcomes(history, table, plans)

    def _predict_outcome(self, panel: Panel, rows: np.ndarray) -> np.ndarray:
        return self.factual_.predict(panel, rows)


class _Window:
    """An econml estimator that is fitted to the treatments of some steps, and the outcome after."""

    def __init__(
        self, model: Any, cohort: Cohort, features: HistoryFeatures, steps: range, modifiers: Any
    ) -> None:
        from econml.panel.dml import DynamicDML

        self.model, self._dynamic = model, isinstance(model, DynamicDML)
        self._binary = cohort.schema.binary
        cohort = cohort.take(cohort.at(steps[0])[0])
        self._check(cohort, steps)
        table, y = features.summarize(cohort.panel), cohort.outcome(steps[-1])
        rows = cohort.at(steps[0])[1][:, None] + np.arange(len(steps))
        last = cohort.panel.last_rows[:, None]
        ended, rows = rows > last, np.minimum(rows, last)
        design, given = table.at(rows[:, 0]), cohort.treatments[rows] * ~ended[:, :, None]
        self._reaching = {
            step: _reaching(cohort, features, step)
            for step, gone in zip(steps, ended.T, strict=True)
            if gone.any()
        }
        has_controls = "W" in inspect.signature(model.fit).parameters
        self._whole = None if has_controls else distinct_columns(design.values)
        self._projection = _projection(cohort, _chart(table, rows[:, 0]), modifiers, len(steps))
        X, A = self._modifiers(table, rows[:, 0]), given.reshape(rows.size, -1).squeeze()
        if self._dynamic:
            groups = np.repeat(np.arange(len(y)), len(steps))
            # The modifiers are repeated, so that every period's models adjust for them.
            X, W = None if X is None else X[groups], table.at(rows.ravel()).values
            if ended.any():
                # After a patient's end these explain everything, so that nothing is learnt there.
                known = np.column_stack(
                    [np.ones(len(W)), y[groups] - y.mean(), *([] if X is None else [X])]
                )
                W = np.hstack([W * ~ended.reshape(-1, 1), known * ended.reshape(-1, 1)])
            model.fit(y[groups], A, X=X, W=W, groups=groups)
        elif has_controls:
            known = np.empty((len(y), 0)) if X is None else X
            others = distinct_columns(np.hstack([known, design.values])) - known.shape[1]
            W = design.values[:, others[others >= 0]]
            model.fit(y, A, X=X, W=W if W.size else None)
        else:
            model.fit(y, A, X=X)
        untreated = y - self._effect(self._modifiers(table, rows[:, 0]), given)
        self._untreated = Learner().fit(design, np.empty((len(y), 0)), untreated)

    def _check(self, cohort: Cohort, steps: range) -> None:
        name = type(self.model).__name__
        if len(steps) > 1 and not self._dynamic:
            raise ValueError(
                f"{name} estimates the effect of one decision, but this plan covers {len(steps)} "
                f"steps, {steps[0]} to {steps[-1]}. Use DynamicDML, SequentialDR or GFormula, or "
                "ask about one step with start='last' or horizon=1."
            )
        if cohort.schema.n_treatments > 1 and (not self._dynamic or self.model.discrete_treatment):
            raise ValueError(
                f"{name} cannot take {cohort.schema.n_treatments} treatments at once. Use "
                "DynamicDML(discrete_treatment=False), SequentialDR or GFormula."
            )
        lost = np.isnan(cohort.outcome(steps[-1]))
        if lost.any():
            raise ValueError(
                f"{name} needs every patient followed to an observed outcome, but {lost.sum()} "
                f"are censored, such as patient {cohort.panel.ids[lost][0]}. Leaving "
                "them out would bias the effect; SequentialDR and GFormula adjust for them."
            )

    def _modifiers(self, table: HistoryTable, rows: np.ndarray) -> np.ndarray | None:
        if self._whole is not None:
            return table.at(rows).values[:, self._whole]
        return _chart(table, rows) @ self._projection if self._projection.size else None

    def _effect(self, X: np.ndarray | None, given: np.ndarray) -> np.ndarray:
        """Return the effect of treatments (n, steps, k) against none, shape (n,)."""
        given = given.reshape(len(given), -1)
        if self._dynamic:
            return np.ravel(self.model.effect(X, T0=np.zeros_like(given), T1=given))
        return np.ravel(self.model.effect(X, T0=0, T1=1)) * given[:, 0]

    def _planned_effect(self, X: np.ndarray | None, history: Panel, plan: Plan) -> np.ndarray:
        """Return the effect of a plan against never treating, shape (n,)."""
        given = np.stack([plan.at(s, len(history), lambda: history) for s in plan.steps], 1)
        if not given.any():
            return np.zeros(len(given))
        effect, steps = self._effect(X, given), np.array(plan.steps)[:, None]
        for step, regression in self._reaching.items():
            before = replace(plan, end=step - 1, values=given[:, : step - plan.start])
            missed = 1 - regression.predict(history, (before,))[0]
            effect = effect - missed * self._effect(X, given * (steps == step))
        return effect

    def outcomes(self, history: Panel, table: HistoryTable, plans: tuple[Plan, ...]) -> np.ndarray:
        """Return the outcomes (plans, n) of histories that end at the start, and their table."""
        rows = history.last_rows
        X = self._modifiers(table, rows)
        untreated = self._untreated.predict(table.at(rows), np.empty((len(rows), 0)))
        effects = np.array([self._planned_effect(X, history, plan) for plan in plans])
        if not self._binary:
            return untreated + effects
        # Making room for the effect of always treating keeps it as econml gave it.
        ones = np.ones((1, len(plans[0].steps), plans[0].n_treatments))
        always = self._planned_effect(X, history, replace(plans[0], values=ones, rule=None))
        always = always.clip(-1, 1)
        untreated = untreated.clip(np.maximum(-always, 0), np.minimum(1 - always, 1))
        return (untreated + effects).clip(0, 1)


def _reaching(cohort: Cohort, features: HistoryFeatures, step: int) -> IteratedRegression:
    """Return the regressions of still being followed at `step`."""
    schema = replace(cohort.schema, binary=True, per_step=False)
    reached = replace(cohort, schema=schema, final=(cohort.panel.lengths > step).astype(float))
    return IteratedRegression(reached, features, Learner())


def _chart(table: HistoryTable, rows: np.ndarray) -> np.ndarray:
    return np.hstack([table.filled[rows], table.static[table.patients[rows]]])


def _projection(cohort: Cohort, chart: np.ndarray, modifiers: Any, n_steps: int) -> np.ndarray:
    """Return the map from the chart at the start to econml's X."""
    if modifiers is None:
        varying = np.eye(chart.shape[1])[:, distinct_columns(chart)]
        few = n_steps == 1 or varying.shape[1] <= _DYNAMIC_MODIFIERS
        return varying if few else whitening(chart)[:, :_DYNAMIC_MODIFIERS]
    names, chosen = cohort.panel.feature_names + cohort.panel.static_names, []
    for wanted in [modifiers] if isinstance(modifiers, str) else modifiers:
        found = [j for j, name in enumerate(names) if wanted in (name, name.partition("=")[0])]
        if not found:
            raise ValueError(f"modifiers names {wanted!r}, but the columns are {list(names)}.")
        chosen += found
    return np.eye(chart.shape[1])[:, chosen]


def _settings(estimator: Any) -> dict[str, Any]:
    """Return an econml estimator's constructor arguments, which it reads only in its fit."""
    names = inspect.signature(type(estimator)).parameters if is_econml(estimator) else ()
    return {name: vars(estimator)[name] for name in names if name in vars(estimator)}


def _seeded(estimator: Any, seed: int) -> Any:
    def seed_models(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(seed_models, value))
        return seeded_clone(value, seed) if hasattr(value, "get_params") else value

    for name, value in _settings(estimator).items():
        unseeded = name == "random_state" and value is None
        setattr(estimator, name, seed if unseeded else seed_models(value))
    return estimator
