"""One way to fit, and to cross-fit, the default regression or any scikit-learn model."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import has_fit_parameter

from ..features.design import Design
from ..learners.adaptive import fit_adaptive
from ..learners.leave_out import LeaveOut
from ..learners.terms import Scaling, Variables
from ..runtime.randomness import seeded_clone
from ..runtime.threads import serial_scipy

# Trees find interactions by themselves, and would only be slowed by the products.
_TREE_MODULES = ("sklearn.tree", "sklearn.ensemble", "lightgbm", "xgboost", "catboost")
# Splits are repeated until about this many rows were held out, so that the seed hardly matters.
_HELD_OUT_ROWS, _MOST_REPEATS = 1000, 8


class Regression(Protocol):
    """A fitted conditional mean, which holds no patient."""

    def predict(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        """Return the mean for histories (m, p) and treatments (m, q); q may be 0."""


class CrossFitted(Protocol):
    """A `model` for new patients, and held-out predictions for the m rows that it was given.

    `factual` (m,) holds those under the treatments that were `given`. `as_feature` predicts the
    same rows such that other models may read the result: see `LeaveOut.as_feature`.
    """

    @property
    def model(self) -> Regression: ...

    @property
    def given(self) -> np.ndarray: ...

    @property
    def factual(self) -> np.ndarray: ...

    @property
    def as_feature(self) -> "CrossFitted": ...

    def predict(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        """Return the held-out mean of the same rows under other treatments, shape (m,)."""


@dataclass(frozen=True)
class Learner:
    """A recipe for conditional means.

    Attributes
    ----------
    model : scikit-learn estimator or None
        None stands for the default regression. A classifier gives its probability of 1.
    seed : int
        Decides the folds, and is given to every ``random_state`` of the model that is None.
    n_folds, n_jobs : int
        For cross-fitting a `model`. The default regression leaves rows out in closed form.
    """

    model: Any = None
    seed: int = 0
    n_folds: int = 3
    n_jobs: int | None = None

    @cached_property
    def _seeded(self) -> Any:
        return seeded_clone(self.model, self.seed)

    @serial_scipy
    def fit(
        self,
        design: Design,
        treatments: np.ndarray,
        y: np.ndarray,
        *,
        probability: bool = False,
        weight: np.ndarray | None = None,
    ) -> Regression:
        """Fit y (m,) on histories (m, p) and treatments (m, q), as a `probability` or not."""
        weight = np.ones(len(y)) if weight is None else weight
        if self.model is None:
            return fit_adaptive(design, treatments, y, weight, probability)[0]
        model = clone(self._seeded) if np.ptp(y) > 0 else DummyRegressor()
        return StockRegression(model, design, treatments, y, weight)

    @serial_scipy
    def cross_fit(
        self,
        design: Design,
        treatments: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        groups: np.ndarray | None = None,
        *,
        probability: bool = False,
    ) -> CrossFitted:
        """Fit the rows where y is not NaN, and hold out together those that share a group."""
        known = ~np.isnan(y) & (weight > 0)
        if self.model is not None:
            return _Folded(self, design, treatments, y, weight * known, groups, probability)
        data = design[known], treatments[known], y[known], weight[known]
        model, held_out = fit_adaptive(
            *data, probability, None if groups is None else groups[known]
        )
        boosted = None
        if model.boosting is not None:
            boosted = model.boosting.predict(design.values)
            boosted[known] = held_out
        return LeaveOut(model, design, treatments, y, weight * known, groups, boosted)


class StockRegression:
    """A scikit-learn model on the history, the treatments, and their products with modifiers.

    Its predictions stay within the range of its targets.
    """

    def __init__(
        self, model: Any, design: Design, treatments: np.ndarray, y: np.ndarray, weight: np.ndarray
    ) -> None:
        varying = design.distinct
        self._columns = varying if len(varying) else np.arange(1)
        last = model[-1] if isinstance(model, Pipeline) else model
        is_tree = type(last).__module__.startswith(_TREE_MODULES)
        self._modifiers = varying[design.modifiers[varying] & (not is_tree)]
        self._scaling = Scaling.fit(design, treatments)
        self._rates, self._range = treatments.mean(axis=0), (y.min(), y.max())
        weights = {}
        if np.ptp(weight) > 0:
            if not isinstance(model, DummyRegressor) and not has_fit_parameter(
                last, "sample_weight"
            ):
                raise TypeError(f"The patients are weighted, but {last!r} takes no sample_weight.")
            prefix = f"{model.steps[-1][0]}__" if isinstance(model, Pipeline) else ""
            weights = {f"{prefix}sample_weight": weight}
        self.model = model.fit(self._expand(design, treatments), y, **weights)

    def _expand(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        history = Variables(design, treatments, self._scaling).standardised(self._columns)
        modifiers = history[np.searchsorted(self._columns, self._modifiers)]
        products = [modifiers * a for a in (treatments - self._rates).T.astype(np.float32)]
        X = np.vstack([history, treatments.T, *products], dtype=np.float32)
        return np.ascontiguousarray(X.T, dtype=float)

    def predict(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        """Return the mean outcome of each row, shape (m,)."""
        X = self._expand(design, treatments)
        if is_classifier(self.model):
            return self.model.predict_proba(X)[:, 1]
        return np.ravel(self.model.predict(X)).clip(*self._range)


@dataclass(frozen=True)
class Stack:
    """The mean of the folds' models with the weight `share`, and a small model with the rest."""

    folds: list[Regression]
    small: Regression
    share: float

    def predict(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        """Return the mean outcome of each row, shape (m,)."""
        flexible = np.mean([model.predict(design, treatments) for model in self.folds], axis=0)
        return self.share * flexible + (1 - self.share) * self.small.predict(design, treatments)


@dataclass(frozen=True)
class _Small:
    """A regression on only the treatments and the kept columns."""

    model: Regression

    def predict(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        return self.model.predict(_kept_columns(design), treatments)


def _kept_columns(design: Design) -> Design:
    kept = design.kept
    return Design(design.values[:, kept], design.blocks[kept], ~kept[kept], kept[kept])


class _Folded:
    """A user's model, cross-fitted, and stacked with a small linear one by held-out error.

    So a model that overfits or extrapolates can do little worse than the small one. For an outcome,
    that adjusts for the propensity, so leaning on it brings no confounding back.
    """

    def __init__(
        self,
        learner: Learner,
        design: Design,
        treatments: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        groups: np.ndarray | None,
        probability: bool,
    ) -> None:
        self.given, known = treatments, weight > 0
        self._small = Learner().cross_fit(
            _kept_columns(design), treatments, y, weight, groups, probability=probability
        )
        units = np.arange(len(y)) if groups is None else np.unique(groups, return_inverse=True)[1]
        self._repeats = int(np.clip(_HELD_OUT_ROWS // len(y), 1, _MOST_REPEATS))
        rng = np.random.default_rng(learner.seed)
        splits = [rng.permutation(units.max() + 1)[units] for _ in range(self._repeats)]
        self._tests = [
            split % learner.n_folds == k for split in splits for k in range(learner.n_folds)
        ]
        trains = [known & ~test for test in self._tests]
        if not all(train.any() for train in trains):
            self._tests, trains = [], []
        folds = Parallel(n_jobs=learner.n_jobs)(
            delayed(learner.fit)(design[train], treatments[train], y[train], weight=weight[train])
            for train in trains
        )
        small, self._folds = self._small.factual, folds
        flexible = self._flexible(design, treatments, np.ones(len(y), dtype=bool))
        gap, error = (flexible - small)[known], (y - small)[known]
        size = weight[known] @ gap**2 * bool(folds)
        self._share = float(np.clip(weight[known] @ (gap * error) / size, 0, 1)) if size else 0.0
        if isinstance(learner.model, DummyRegressor | DummyClassifier) and folds:
            self._share = 1.0  # That asks for no model at all, as to test the other one.
        self.factual = small + self._share * (flexible - small)
        self.model: Regression = _Small(self._small.model)
        if self._share:
            self.model = Stack(folds, self.model, self._share)

    @property
    def as_feature(self) -> "_Folded":
        """A copy in which only the user's model is held out."""
        other = copy.copy(self)
        other._small = self._small.as_feature
        other.factual = self.factual + (1 - self._share) * (
            other._small.factual - self._small.factual
        )
        return other

    def _flexible(self, design: Design, treatments: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        total = np.zeros(len(design))
        for model, test in zip(self._folds, self._tests, strict=True):
            if (rows := test & wanted).any():
                total[rows] += model.predict(design[rows], treatments[rows])
        return total / self._repeats

    def predict(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        other = (treatments != self.given).any(axis=1)
        if not other.any():
            return self.factual
        mean = (1 - self._share) * self._small.predict(_kept_columns(design), treatments)
        mean += self._share * self._flexible(design, treatments, other)
        return np.where(other, mean, self.factual)
