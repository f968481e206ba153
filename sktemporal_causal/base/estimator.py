"""The questions that every estimator answers."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.utils import check_consistent_length
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted

from ..data import Panel
from ..data.cohort import Cohort
from ..data.inputs import align_by_id
from ..data.queries import read_histories, resolve_window
from ..estimand.estimand import Estimand, contrast
from ..estimand.regimes import Regime
from ..exceptions import NoSupportError
from ..inference import AverageInference, EffectInference, as_loadings
from ..inference.summary import Summary, describe_fates, summarize
from ..inference.table import ate_table, read_horizons
from ..metrics import if_pehe_scorer
from ..metrics.errors import read_sample_weight
from ..runtime.progress import progress
from ..runtime.threads import serial_scipy
from .fitting import CohortEstimator


class BaseTemporalEstimator(CohortEstimator):
    """An estimator of the effects of treatment regimes, given each patient's history.

    A subclass implements `_fit`, `_potential_outcomes` and `_predict_outcome`. Its intervals come
    from `n_bootstrap` refits on resampled patients or clusters, unless it overrides `_uncertainty`.
    """

    n_bootstrap: int
    n_jobs: int | None
    _assumption: ClassVar[str] = "every confounder is recorded (sequential exchangeability)"

    def _potential_outcomes(self, history: Panel, regimes: tuple[Regime, ...]) -> np.ndarray:
        """Return the expected outcomes (regimes, n) of charts that end at the regimes' start."""
        raise NotImplementedError

    def _predict_outcome(self, panel: Panel, rows: np.ndarray) -> np.ndarray:
        """Return the factual outcome after each of `rows`, from the chart up to that row."""
        raise NotImplementedError

    def _answer(self, history: Panel, regimes: tuple[Regime, ...]) -> np.ndarray:
        """Return one plan's outcomes, or the effect of the first of two regimes, shape (n,)."""
        return contrast(self._potential_outcomes(history, regimes))

    @property
    def _bootstraps(self) -> bool:
        """Whether intervals come from refits, and not from `_uncertainty`."""
        return type(self)._uncertainty is BaseTemporalEstimator._uncertainty

    def _uncertainty(self, estimand: Estimand) -> tuple[np.ndarray, float]:
        """Return L of shape (n, r), with ``L @ L.T`` the answers' covariance, and its dof.

        A column stands for the same source of error from call to call.
        """
        return self._bootstrap([estimand])[0]

    def _bootstrap(self, estimands: list[Estimand]) -> list[tuple[np.ndarray, float]]:
        seeds = np.random.SeedSequence(self.seed_).spawn(self.n_bootstrap)
        # A fitted estimator would reach a worker without its cohort, so the two travel apart.
        job = self._unfitted_copy(), self.cohort_, self.start_, estimands
        refits = Parallel(n_jobs=self.n_jobs, return_as="generator")(
            delayed(_resampled_answers)(*job, seed) for seed in seeds
        )
        answers = np.stack(list(progress(refits, "Bootstrap", self.n_bootstrap)), axis=2)
        return [(as_loadings(each), self.n_bootstrap - 1) for each in answers]

    def _estimand(
        self,
        X: Any,
        regimes: dict[str, Any],
        start: int | str | None = None,
        horizon: int | None = None,
        A: Any = None,
        y: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
    ) -> Estimand:
        """Read a question, and hold its regimes against the training data."""
        check_is_fitted(self)
        estimand = Estimand.put_to(self, X, regimes, start, horizon, A, y)
        panel = estimand.histories.panel
        if groups is not None:
            estimand.clusters = np.asarray(align_by_id(groups, panel, "groups"))
            check_consistent_length(estimand.clusters, panel.lengths)
        if sample_weight is not None:
            given = align_by_id(sample_weight, panel, "sample_weight")
            estimand.weights = read_sample_weight(given, len(panel))
        with serial_scipy:
            for _, _, asked in estimand.groups:
                for regime in asked:
                    self._verdict(regime).warn(regime)
            for _, history, asked in estimand if estimand.groups[-1][2][0].start > 0 else ():
                for regime in asked:
                    self.switches_.check_start(regime, history)
        return estimand

    def _averaged(self, estimand: Estimand) -> Estimand:
        """Give the training patients the weights and clusters that came beside them at `fit`."""
        if self.covariates_digest_ and not estimand.histories.encoded:
            weights, clusters = self._training_design(estimand.histories.panel)
            estimand.weights = weights if estimand.weights is None else estimand.weights
            estimand.clusters = clusters if estimand.clusters is None else estimand.clusters
        return estimand

    def _inferences(self, estimands: list[Estimand]) -> list[EffectInference]:
        points = [estimand.answer(self._answer) for estimand in estimands]
        with serial_scipy:
            errors = (
                self._bootstrap(estimands)
                if self._bootstraps
                else map(self._uncertainty, estimands)
            )
            return list(map(self._inference, estimands, points, errors))

    def _inference(
        self, estimand: Estimand, point: np.ndarray, error: tuple[np.ndarray, float]
    ) -> EffectInference:
        (loadings, dof), binary = error, self.schema_.binary
        bounds = (-float(estimand.is_effect), 1.0) if binary else (-np.inf, np.inf)
        patients = estimand.histories.panel.ids, estimand.weights, estimand.clusters
        stderr = np.sqrt(np.vecdot(loadings, loadings))
        return EffectInference(point, stderr, dof, bounds, loadings, *patients)

    def effect(
        self,
        X: Any,
        *,
        T0: Any = 0,
        T1: Any = 1,
        start: int | str | None = None,
        horizon: int | None = None,
        A: Any = None,
        y: Any = None,
    ) -> np.ndarray:
        """Estimate what following T1 in place of T0 would change, given the chart so far.

        Nothing after the start step can change the answer.

        Parameters
        ----------
        X : array-like of shape (n, T, d) or (n, d), list of (T_i, d) arrays, or Panel
        T0, T1 : scalar, array-like, callable, mapping or policy
            A scalar is held throughout. An array gives a value a step (steps,), a patient (n,)
            or both (n, steps), with a last axis of k for several treatments. A rule maps a
            `History` to one decision a patient. Levels are named by their labels, several
            treatments by a mapping, and `sktemporal_causal.regimes` has further kinds.
        start : int or "last", optional
            The step of the first decision; by default `start_`.
        horizon : int, optional
            The number of steps from `start` to the outcome; by default the estimator's.
        A, y : array-like, optional
            Past treatments and per-step outcomes, for a later start when X is not a Panel.

        Returns
        -------
        effect : ndarray of shape (n,)
            A risk difference for a binary outcome. NaN, with a warning, for a patient who is
            no longer followed at `start`.
        """
        estimand = self._estimand(X, {"T1": T1, "T0": T0}, start, horizon, A, y)
        return estimand.warn_about_unanswered(estimand.answer(self._answer))

    def potential_outcome(
        self,
        X: Any,
        T: Any,
        *,
        start: int | str | None = None,
        horizon: int | None = None,
        A: Any = None,
        y: Any = None,
    ) -> np.ndarray:
        """Estimate the outcome under the plan T, shape (n,). Arguments are as in `effect`."""
        estimand = self._estimand(X, {"T": T}, start, horizon, A, y)
        return estimand.warn_about_unanswered(estimand.answer(self._answer))

    def predict(self, X: Any) -> np.ndarray:
        """Return ``effect(X)``, so that scikit-learn's meta-estimators give effects."""
        return self.effect(X)

    def predict_outcome(self, X: Any, A: Any, y: Any = None) -> np.ndarray:
        """Predict the factual outcome from the whole chart and the treatments given.

        Parameters
        ----------
        X, A, y : array-like
            As in `fit`. Per-step outcomes in `y` serve only as history for later steps.

        Returns
        -------
        outcome : ndarray of shape (n,), or (n, T) for per-step outcomes
            NaN after a sequence's end. For a time to event, each step's hazard.
        """
        check_is_fitted(self)
        histories = read_histories(self.schema_, X, A, y, None).decided()
        per_step = self.schema_.per_step
        outcome = np.full(histories.panel.shape[: 1 + per_step], np.nan)
        followed = np.flatnonzero(histories.lengths)
        for some, panel in histories.batches(
            followed, histories.lengths[followed], with_last_treatment=True
        ):
            rows = np.arange(len(panel.values)) if per_step else panel.last_rows
            cells = (some[panel.patients], panel.steps) if per_step else some
            outcome[cells] = self._predict_outcome(panel, rows)
        return outcome

    def ate(self, X: Any, *, T0: Any = 0, T1: Any = 1, **question: Any) -> float:
        """Return the mean of `effect` over the patients who are followed at the start.

        It is weighted by their sampling weights: those of a Panel, `sample_weight`, or for the
        training X those of `fit`. In the same way its interval honours clusters, or `groups`.
        """
        estimand = self._averaged(self._estimand(X, {"T1": T1, "T0": T0}, **question))
        effects, weights = estimand.answer(self._answer), estimand.weights
        followed = ~np.isnan(effects)
        return float(
            np.average(effects[followed], weights=None if weights is None else weights[followed])
        )

    def effect_inference(
        self, X: Any, *, T0: Any = 0, T1: Any = 1, **question: Any
    ) -> EffectInference:
        """Return each patient's `effect` with its standard error, test and interval."""
        estimand = self._averaged(self._estimand(X, {"T1": T1, "T0": T0}, **question))
        return self._inferences([estimand])[0]

    def potential_outcome_inference(self, X: Any, T: Any, **question: Any) -> EffectInference:
        """Return each patient's `potential_outcome` with its standard error and interval."""
        return self._inferences([self._averaged(self._estimand(X, {"T": T}, **question))])[0]

    def ate_inference(self, X: Any, **question: Any) -> AverageInference:
        """Return `ate` with its standard error, test and interval."""
        return self.effect_inference(X, **question).population_summary()

    def effect_interval(
        self, X: Any, *, alpha: float = 0.05, **question: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (lower, upper) ends of the interval of each `effect`, each of shape (n,)."""
        return self.effect_inference(X, **question).conf_int(alpha)

    def ate_interval(self, X: Any, *, alpha: float = 0.05, **question: Any) -> tuple[float, float]:
        """Return the (lower, upper) ends of the interval of `ate`."""
        return self.ate_inference(X, **question).conf_int(alpha)

    def ate_table(
        self,
        X: Any,
        *,
        T0: Any = 0,
        T1: Any = 1,
        horizons: Any = None,
        alpha: float = 0.05,
        **question: Any,
    ) -> pd.DataFrame:
        """Return each regime's risk or mean, their difference and their ratio, with intervals.

        Parameters
        ----------
        X, T0, T1, **question
            As in `ate`.
        horizons : int or sequence of int, optional
            In steps, like `horizon`; by default every step with an outcome.
        alpha : float

        Returns
        -------
        table : DataFrame
            With the columns ``horizon``, in the data's own unit of time (days for dates),
            ``quantity``, ``estimate``, ``lower`` and ``upper``. The quantities are ``"T1"``,
            ``"T0"``, ``"difference"`` and ``"ratio"``. A time to event adds ``"restricted mean
            time"``: how much longer patients are free of the event under T1, up to that horizon.
        """
        check_is_fitted(self)
        schema = self.schema_
        wanted = None if horizons is None else read_horizons(horizons, schema)
        if wanted:
            question["horizon"] = wanted[-1]
        elif schema.per_step and not (question.get("horizon") or self.horizon):
            start = question.get("start", self.start_)
            if isinstance(start, int) and start < schema.followed_steps:
                question["horizon"] = schema.followed_steps - start
        estimand = self._averaged(self._estimand(X, {"T1": T1, "T0": T0}, **question))
        if len({len(regimes[0].steps) for _, _, regimes in estimand.groups}) > 1:
            raise ValueError("Patients start at different steps, so ate_table needs horizons.")
        first = estimand.groups[0][2][0]
        every = [h for h, step in enumerate(first.steps, 1) if self.has_outcome_[step]]
        if not schema.per_step and wanted and len(wanted) > 1:
            raise ValueError("Several horizons need per-step outcomes, y of shape (n, steps).")
        wanted = wanted or (every if schema.per_step else [len(first.steps)])
        needed = range(1, wanted[-1] + 1) if schema.time_to_event else wanted
        for horizon in set(wanted) - set(every) if schema.per_step else ():
            raise NoSupportError(f"No training patient has an outcome at horizon {horizon}.")
        shortened = [estimand.shortened(horizon) for horizon in needed]
        found = self._inferences(
            [e for each in shortened for e in (each, each.only(0), each.only(1))]
        )
        by_horizon = {h: found[3 * i : 3 * i + 3] for i, h in enumerate(needed)}
        return ate_table(by_horizon, wanted, schema, alpha)

    def summary(
        self, X: Any = None, *, T0: Any = 0, T1: Any = 1, alpha: float = 0.05, **question: Any
    ) -> Summary:
        """State the question in words with its answer, for X or else the training patients."""
        check_is_fitted(self)
        patients = self.cohort_ if X is None else X
        estimand = self._averaged(self._estimand(patients, {"T1": T1, "T0": T0}, **question))
        inferences = self._inferences([estimand, estimand.only(0), estimand.only(1)])
        return summarize(estimand, inferences, alpha, self._notes(estimand))

    def _notes(self, estimand: Estimand) -> dict[str, str]:
        regimes = [regime for _, _, asked in estimand.groups for regime in asked]
        spots = ((regime.name, self._verdict(regime).thin) for regime in regimes)
        thin = (f"thin for {name}: {spot}" for name, spot in spots if spot)
        return {
            "Follow-up": describe_fates(self.fates_, self.n_patients_, regimes[-1].end),
            "Support": next(thin, "no thin step found"),
            "Method": f"{type(self).__name__}, fitted on {self.n_patients_:,} patients",
            "Assumes": self._assumption,
        }

    def score(self, X: Any, A: Any = None, y: Any = None, sample_weight: Any = None) -> float:
        """Return minus the IF-PEHE of the default question, so that higher is better."""
        return if_pehe_scorer(self, X, A, y, sample_weight=sample_weight)

    def const_marginal_effect(self, X: Any) -> np.ndarray:
        """Return the effect of a single decision, shape (n,), under econml's name."""
        self.require_one_decision()
        return self.effect(X)

    def const_marginal_effect_interval(
        self, X: Any, alpha: float = 0.05
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `effect_interval` of a single decision, under econml's name."""
        self.require_one_decision()
        return self.effect_interval(X, alpha=alpha)

    def const_marginal_ate_inference(self, X: Any) -> AverageInference:
        """Return `ate_inference` of a single decision, under econml's name."""
        self.require_one_decision()
        return self.ate_inference(X)

    def require_one_decision(self) -> None:
        """Raise unless the default question is one decision about one binary treatment."""
        check_is_fitted(self)
        schema, start = self.schema_, self.start_
        binary = schema.n_treatments == 1 and schema.treatment_families[0].logistic
        single = schema.single_decision or (
            not isinstance(start, str) and resolve_window(start, self.horizon, schema)[1] == start
        )
        if not (binary and single):
            raise ValueError(
                "A marginal effect is that of one decision about one treatment, but this "
                "estimator answers for a plan. Use effect, and if_pehe_scorer to score it."
            )


def _resampled_answers(
    blank: BaseTemporalEstimator,
    cohort: Cohort,
    start: int | str,
    estimands: list[Estimand],
    seed: np.random.SeedSequence,
) -> np.ndarray:
    """Return the answers (estimands, n) of a refit on a bootstrap sample of the clusters."""
    rng = np.random.default_rng(seed)
    model = blank._refitted(cohort.resampled(rng), rng, start)
    return np.array([estimand.answer(model._answer) for estimand in estimands])
