"""The scikit-learn face of the Variational Temporal Deconfounder."""

import copy
import warnings
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils import Bunch, Tags, TransformerTags, check_scalar
from sklearn.utils.validation import check_is_fitted

from ...base import DoublyRobustEstimator
from ...data import Panel
from ...data.cohort import Cohort
from ...data.inputs import read_outcomes
from ...data.queries import read_histories
from ...data.target import unpack_target
from ...estimand.estimand import Estimand, contrast
from ...estimand.regimes import Regime
from ...exceptions import WeakProxyWarning
from ...inference import as_loadings
from ...inference.arms import ArmName
from ...inference.influence import Basis, most_axes
from ...inference.summary import rounded
from ...nn.net import TRAINING_RANGES, check_device
from ...nuisance.adherence import Adherence
from ...runtime.threads import serial_numpy
from ...statespace import thresholds
from ...statespace.decisions import fit_policy
from ...statespace.evidence import hidden_evidence
from ...statespace.model import StateSpaceModel
from ...statespace.outcomes import Outlook
from ...statespace.record import Reader
from .correction import Amendment, Corrector
from .inspection import beliefs_of, log_likelihoods
from .proximal import Bridge, Roles

_SHIFT_ITERATIONS = 30


class VTD(DoublyRobustEstimator):
    """Variational Temporal Deconfounder: corrects for confounders that show in noisy proxies.

    The effect is a doubly robust estimate that adjusts for the covariates, less the hidden bias. A
    state-space model with a learned likelihood for each column supplies that bias, where decisions
    clearly follow the hidden state and not only the record. It needs several proxies, and does
    nothing about a confounder that leaves no trace in them.

    Parameters
    ----------
    n_latent : int
        The most coordinates that the hidden state may have. The data choose how many it gets.
    hidden_confounding : "auto" or bool
        Whether decisions follow the hidden state. With "auto" the data decide. Where they cannot,
        as with a single decision, the answer is the adjusted one and its interval spans both.
    treatment_proxies, outcome_proxies : list of str or int, optional
        Columns of X that may sway decisions but not the outcome, and the reverse. With both, the
        correction is that of proximal two-stage least squares, which needs no state-space model.
    direct_paths : bool
        Whether covariates may follow their own past and the last treatment, and directly sway
        decisions and the outcome. Without these paths, any that exists distorts the correction.
    time_aware : bool
        Whether the state's model uses irregular gaps between steps.
    propensity_weighting : bool
        Whether to weight the model's regressions by inverse propensities, as the paper does.
    width, n_heads, n_layers : int
        The size of the networks. With ``n_layers=0`` there is no Transformer.
    max_epochs, patience, batch_size, lr
        Their training, which stops after `patience` epochs without a held-out gain. Cohorts of over
        40,000 rows get fewer epochs. With ``max_epochs=0`` no column's likelihood is learnt.
    max_patients : int, optional
        Learn from a random sample of at most this many patients; by default from all.
    start : "auto", "last" or int
        The step of the first decision. "auto" is the first at which anyone is treated.
    horizon : int, optional
        The number of steps from `start` to the outcome; None is the end of follow-up.
    n_bootstrap : int
        The reweighted cohorts behind the correction's share of an interval. None trains a network.
    device : str or torch.device
        Where the networks are trained. The fitted estimator lives on the CPU.
    verbose : bool
        Whether to show a progress bar from the start.
    random_state : int, generator or None

    Attributes
    ----------
    start_ : int or "last"
    n_latent_ : int
        The number of hidden coordinates chosen.
    hidden_confounding_ : bool
        Whether the answers are corrected for hidden confounding.
    hidden_evidence_ : ndarray of shape (treatments,)
        The log odds that decisions follow the hidden state, against the record alone.
    net_ : SequenceNet or None
        The skorch network, with ``history`` and ``best_epoch_``; None if there is no state.
    n_features_in_ : int
    """

    _patient_data = ("corrector_", "bridge_", "basis_")
    _ranges = TRAINING_RANGES | {
        "n_latent": (Integral, 0),
        "width": (Integral, 1),
        "n_heads": (Integral, 1),
        "n_layers": (Integral, 0),
        "n_bootstrap": (Integral, 2),
    }

    def __init__(
        self,
        *,
        n_latent: int = 8,
        hidden_confounding: bool | str = "auto",
        treatment_proxies: Any = None,
        outcome_proxies: Any = None,
        direct_paths: bool = True,
        time_aware: bool = True,
        propensity_weighting: bool = False,
        width: int = 16,
        n_heads: int = 2,
        n_layers: int = 1,
        max_epochs: int = 10,
        patience: int = 10,
        batch_size: int = 256,
        lr: float = 0.04,
        max_patients: int | None = None,
        start: int | str = "auto",
        horizon: int | None = None,
        n_bootstrap: int = 20,
        device: Any = "cpu",
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.n_latent = n_latent
        self.hidden_confounding = hidden_confounding
        self.treatment_proxies = treatment_proxies
        self.outcome_proxies = outcome_proxies
        self.direct_paths = direct_paths
        self.time_aware = time_aware
        self.propensity_weighting = propensity_weighting
        self.width = width
        self.n_heads = n_heads
        self.n_layers = n_layers
        self.max_epochs = max_epochs
        self.patience = patience
        self.batch_size = batch_size
        self.lr = lr
        self.max_patients = max_patients
        self.start = start
        self.horizon = horizon
        self.n_bootstrap = n_bootstrap
        self.device = device
        self.verbose = verbose
        self.random_state = random_state

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_device(self.device)
        if self.hidden_confounding not in ("auto", True, False):
            raise ValueError(
                "hidden_confounding must be 'auto', True or False, got "
                f"{self.hidden_confounding!r}."
            )
        if (self.treatment_proxies is None) != (self.outcome_proxies is None):
            raise ValueError("treatment_proxies and outcome_proxies must be given together.")
        if self.treatment_proxies is not None and not self.hidden_confounding:
            raise ValueError(
                "treatment_proxies and outcome_proxies ask for a correction, which "
                "hidden_confounding=False rules out. Leave one of them out."
            )
        if self.width % self.n_heads:
            raise ValueError(f"width={self.width} must be a multiple of n_heads={self.n_heads}.")
        if self.max_patients is not None:
            check_scalar(self.max_patients, "max_patients", Integral, min_val=2)

    def __sklearn_tags__(self) -> Tags:
        return replace(super().__sklearn_tags__(), transformer_tags=TransformerTags())

    def _training_limit(self) -> int | None:
        return self.max_patients

    @serial_numpy
    def _fit(self, cohort: Cohort, rng: np.random.Generator) -> None:
        self.roles_ = None
        if self.treatment_proxies is not None:
            self.roles_ = Roles.read(cohort, self.treatment_proxies, self.outcome_proxies)
        model = StateSpaceModel(cohort, self, self.seed_)
        self.net_, self.n_latent_ = model.net, model.loadings.shape[1]
        self.reader_ = Reader(model, cohort.panel, self.direct_paths)
        rows = self.reader_(cohort.panel)
        auto, owners = self.hidden_confounding == "auto", model.coding.owners
        known = not auto and bool(self.hidden_confounding)
        policies = [p for j in range(len(owners)) if (p := fit_policy(cohort, rows, j))]
        self.hidden_evidence_ = np.array(
            [
                hidden_evidence([p for p in policies if owners[p.frame.column] == j], cohort, rows)
                for j in range(cohort.schema.n_treatments)
            ]
        )
        clear = known or bool(auto and self.hidden_evidence_.max() > thresholds.CORRECT_FROM)
        # A clinician who sees the state for one treatment has seen it for the others too.
        possible = auto & (self.hidden_evidence_ > thresholds.DOUBT_FROM) | known
        seeing = [
            p
            for p in policies
            if p.state.sees_state and (possible[owners[p.frame.column]] or (auto and p.suspect))
        ]
        self.hidden_confounding_ = bool(self.roles_ or (seeing and clear))
        self.in_doubt_ = bool(seeing) and not self.hidden_confounding_
        self.accounts_ = [(p, p.state if clear and p in seeing else p.record) for p in policies]
        super()._fit(cohort, rng)
        # What has been asked so far. None of it holds a patient.
        self.amendments_: dict[ArmName, Amendment] = {}
        self.resamples_: dict[ArmName, tuple[list[Outlook], float]] = {}
        self.bridged_: dict[ArmName, tuple[np.ndarray, list[np.ndarray]]] = {}
        self.shape_share_, self.outcome_noise_ = 1.0, None
        if self.roles_:
            self.bridge_, self.basis_ = Bridge(cohort, self.roles_), Basis(cohort.n_clusters)
            self.proxy_strength_ = self.bridge_.strength()
            self._warn_about_weak_proxies()
        elif self.n_latent_:
            weighted_by = policies if self.propensity_weighting else []
            self.corrector_ = Corrector(self.fitter_, rows, seeing, weighted_by)
            self.relative_error_ = self._relative_error(self.corrector_.model_error)

    def _relative_error(self, model_error: float) -> float:
        """Return the share of the correction that intervals count as a standard error."""
        # The other account's answer stays within the interval until the evidence rules it out.
        surplus = max(self.hidden_evidence_.max() + thresholds.DOUBT_FROM, 0)
        doubt = thresholds.DOUBT_SHARE * np.exp(-2 * surplus) * (self.hidden_confounding == "auto")
        sampling = thresholds.FILTER_ERROR / self.n_patients_**0.5
        return float(np.hypot(max(doubt, model_error), sampling))

    def _warn_about_weak_proxies(self) -> None:
        if (best := max(self.proxy_strength_.values())) < thresholds.LEAST_STRENGTH:
            warnings.warn(
                f"treatment_proxies hardly predict outcome_proxies: the first-stage F is "
                f"{best:.1f}, under {thresholds.LEAST_STRENGTH:g}. The correction and its interval "
                "are unreliable.",
                WeakProxyWarning,
                stacklevel=2,
            )

    def _prepare(self, regimes: tuple[Regime, Regime]) -> None:
        super()._prepare(regimes)
        first, second = (self._digest(regime) for regime in regimes)
        strata = self._start(regimes[0].start).strata
        for name in [(digest, stratum) for stratum in strata for digest in (first, second)]:
            if self.roles_:
                self._bridged(name)
            elif self.n_latent_:
                self._amendment(name)
        if self.amendments_:
            self.shape_share_ = self.corrector_.shape_share(
                ((first, strata[0]), (second, strata[0]))
            )

    def _amendment(self, name: ArmName) -> Amendment:
        if name not in self.amendments_:
            self.amendments_[name] = self.corrector_.amendment(name)
        return self.amendments_[name]

    def _bridged(self, name: ArmName) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return an arm's bias by horizon, and the coordinates of each proximal mean's error."""
        if name not in self.bridged_:
            adherence, arm = self.fitter_.trained(name)
            means, influence = self.bridge_.mean(adherence, arm.share)
            errors = [self.basis_.level(terms, 1.0).coordinates for terms in influence.T]
            bias, clip = np.zeros(len(means)), self.arms_[name].family.clip
            # Outcomes at the end of their range cannot move, so the others must move further.
            for _ in range(_SHIFT_ITERATIONS):
                bias += arm.share @ clip(arm.fitted - bias) - clip(means)
            self.bridged_[name] = bias, errors
        return self.bridged_[name]

    def _parts(self, history: Panel, regimes: tuple[Regime, ...]) -> np.ndarray:
        """Return the doubly robust, adjusted and corrected outcomes, shape (3, regimes, n)."""
        parts, rows = np.empty((3, len(regimes), len(history))), self.reader_(history)
        for found in self._answers(history, regimes):
            at = history.last_rows[found.patients]
            for j, (name, anchor) in enumerate(zip(found.names, found.curves, strict=True)):
                adjusted, bias = anchor, np.zeros(1)
                if self.roles_:
                    bias = self._bridged(name)[0]
                elif self.n_latent_:
                    amendment = self._amendment(name)
                    columns = amendment.outlook.columns(rows, at, found.options[j])
                    causal, modelled = amendment.outlook.predict(columns)
                    adjusted = amendment.adjusted(anchor, modelled, self.shape_share_)
                    bias = modelled - causal
                curves = self.arms_[name].family.clip(np.stack([anchor, adjusted, adjusted - bias]))
                # A risk never falls with the horizon.
                parts[:, j, found.patients] = curves[:, :, : found.horizon + 1].max(axis=2)
        return parts

    def _potential_outcomes(self, history: Panel, regimes: tuple[Regime, ...]) -> np.ndarray:
        return self._parts(history, regimes)[1 + self.hidden_confounding_]

    def _answered_parts(self, estimand: Estimand) -> np.ndarray:
        """Return the doubly robust, adjusted and corrected answers, shape (3, n)."""
        return estimand.answer(lambda *asked: contrast(self._parts(*asked).swapaxes(0, 1)).T).T

    def _uncertainty(self, estimand: Estimand) -> tuple[np.ndarray, float]:
        loadings, dof = super()._uncertainty(estimand)
        if self.roles_:
            differences, found = (
                loadings[:, : most_axes(self.n_patients_)],
                self._bridge_errors(estimand),
            )
            return np.hstack([differences, found]), max(self.n_clusters_ - 1, 1)
        if not self.n_latent_:
            return loadings, dof
        anchor, adjusted, corrected = self._answered_parts(estimand)
        # The model may move the answer, but gets no credit for it in the interval.
        columns = [adjusted - anchor]
        if self.hidden_confounding_ or self.in_doubt_:
            columns.append(self.relative_error_ * (adjusted - corrected))
            columns.append(estimand.answer(self._bias_errors))
        return np.column_stack([*columns, loadings]), dof

    def _bias_errors(self, history: Panel, regimes: tuple[Regime, ...]) -> np.ndarray:
        """Return the loadings (n, n_bootstrap) of the hidden bias on its sampling error."""
        rows, loadings = self.reader_(history), np.zeros((len(history), self.n_bootstrap))
        for found in self._answers(history, regimes):
            at = history.last_rows[found.patients]
            for sign, name, options in zip((1, -1), found.names, found.options, strict=False):
                if len(self.resamples_.get(name, [()])[0]) != self.n_bootstrap:
                    self.resamples_[name] = self.corrector_.resampled(
                        name, self.n_bootstrap, self.seed_
                    )
                outlooks, scale = self.resamples_[name]
                columns = outlooks[0].columns(rows, at, options)
                biases = [np.subtract(*o.predict(columns))[:, found.horizon] for o in outlooks]
                loadings[found.patients] += sign * scale * as_loadings(np.column_stack(biases))
        return loadings

    def _bridge_errors(self, estimand: Estimand) -> np.ndarray:
        """Return the loadings (n, r) of the answers on the errors of the proximal means."""
        terms = [
            (patients[found.patients], sign * self._bridged(name)[1][found.horizon])
            for patients, history, regimes in estimand
            for found in self._answers(history, regimes)
            for sign, name in zip((1, -1), found.names, strict=False)
        ]
        loadings = np.zeros((len(estimand.histories), max(len(error) for _, error in terms)))
        for patients, error in terms:
            loadings[patients, : len(error)] += error
        return loadings

    def hidden_bias(self, X: Any, *, T0: Any = 0, T1: Any = 1, **question: Any) -> np.ndarray:
        """Return what adjusting for the covariates alone would add to `effect`, shape (n,).

        Arguments are as in `effect`; with ``T0=None`` it is the bias of T1's outcome alone. It is 0
        unless `hidden_confounding_` is true.
        """
        estimand = self._estimand(X, {"T1": T1} | ({} if T0 is None else {"T0": T0}), **question)
        _, adjusted, corrected = self._answered_parts(estimand)
        return estimand.warn_about_unanswered((adjusted - corrected) * self.hidden_confounding_)

    def proxy_checks(self, *, T0: Any = 0, T1: Any = 1, **question: Any) -> pd.DataFrame:
        """Check the `treatment_proxies` and `outcome_proxies`, on the training patients.

        Arguments are as in `effect`. No check can show that the roles are right.

        Returns
        -------
        checks : DataFrame
            A row a proxy, with its ``role``. ``strength`` is the F statistic of its link to the
            other role's proxies, which should exceed 10. ``effect_without`` is the average effect
            when it is left out, ``shift`` is how far that moves, and ``pvalue`` tests whether it
            moves by more than chance. These are NaN for a role's only proxy.
        """
        check_is_fitted(self)
        if not self.roles_:
            raise ValueError("proxy_checks needs a VTD with treatment_proxies and outcome_proxies.")
        groups = self._estimand(self.cohort_, {"T1": T1, "T0": T0}, **question).groups
        if len(groups) > 1 or not all(regime.is_shared for regime in groups[0][2]):
            raise ValueError("proxy_checks needs one start, and the same regimes for everyone.")
        regimes = groups[0][2]
        adherences = [Adherence.of(self.assignment_, regime) for regime in regimes]
        return self.bridge_.checks(*adherences)

    def reference_model(self) -> "VTD":
        """Return this model, or a refit without the settings that could blind it to a confounder.

        A search must not take a model's word for a bias that it was kept from seeing.
        """
        check_is_fitted(self)
        default = VTD()
        settings: dict[str, Any] = {"direct_paths": True} if not self.direct_paths else {}
        if not self.hidden_confounding:
            settings["hidden_confounding"] = "auto"
        if self.n_latent_ == self.n_latent < default.n_latent:
            settings["n_latent"] = default.n_latent
        if not settings:
            return self
        twin = copy.copy(self).set_params(**settings)
        return twin._refitted(self.cohort_, np.random.default_rng(self.seed_))

    def transform(self, X: Any, A: Any = None, y: Any = None) -> np.ndarray:
        """Return the inferred hidden state at each step, from the history up to its decision.

        Parameters
        ----------
        X, A, y : array-like
            As in `effect`: past treatments and outcomes come from a Panel, or else from A and y.

        Returns
        -------
        state : ndarray of shape (n, T, k)
            With k = ``n_latent_``, and NaN after a sequence's end. The coordinates have no meaning
            of their own.
        """
        return self.beliefs(X, A, y).state

    def fit_transform(self, X: Any, A: Any = None, y: Any = None, **design: Any) -> np.ndarray:
        """Call `fit`, then `transform`, on the same patients."""
        return self.fit(X, A, y, **design).transform(X, A, y)

    def beliefs(self, X: Any, A: Any = None, y: Any = None) -> Bunch:
        """Return what the model expects and concludes at each step, for the input of `transform`.

        Returns
        -------
        beliefs : Bunch
            ``state`` (n, T, k) and its ``covariance`` (n, T, k, k) before each decision;
            ``propensity`` (n, T, treatments), which is the expected value for a dose, and NaN for
            levels or where there was no decision; and ``errors`` (n, T, d), the standardised
            innovations of the ``columns`` that are proxies. ``loadings`` (d, k) and ``pull``
            (treatments, k) say how the state moves those columns' curves and the log odds of
            treatment.
        """
        check_is_fitted(self)
        return beliefs_of(read_histories(self.schema_, X, A, y, None), self.reader_, self.accounts_)

    def log_likelihood(self, X: Any, A: Any = None, y: Any = None) -> np.ndarray:
        """Return the log-likelihood of each patient's proxies, decisions and last outcome, (n,).

        The proxies count through the variational bound, in bins that depend on the training data.
        So compare only models fitted on the same patients. Arguments are as in `fit`.
        """
        check_is_fitted(self)
        A, y = unpack_target(A, y)
        histories, family = (
            read_histories(self.schema_, X, A, y, None).decided(),
            self.schema_.outcome_family,
        )
        recorded = read_outcomes(y, histories.panel).on_rows(histories.lengths)
        if self.outcome_noise_ is None:
            rows, outcomes = self.cohort_.factual()
            self.outcome_noise_ = np.std(outcomes - self._predict_outcome(self.cohort_.panel, rows))
        result, followed = np.zeros(len(histories)), np.flatnonzero(histories.lengths)
        for patients, panel in histories.batches(
            followed, histories.lengths[followed], with_last_treatment=True
        ):
            outcome = recorded[np.cumsum(histories.lengths)[patients] - 1]
            mean = self._predict_outcome(panel, panel.last_rows)
            mean = mean.clip(1e-6, 1 - 1e-6) if family.logistic else mean
            density = family.log_likelihood(outcome, mean, self.outcome_noise_ + 1e-12)
            result[patients] = log_likelihoods(self.schema_, panel, self.reader_, self.accounts_)
            result[patients] += np.where(np.isnan(outcome), 0, density)
        return result

    def _notes(self, estimand: Estimand) -> dict[str, str]:
        notes, parts = super()._notes(estimand), self._answered_parts(estimand)
        followed = ~np.isnan(parts[0])
        weights = None if estimand.weights is None else estimand.weights[followed]
        _, adjusted, corrected = np.average(parts[:, followed], axis=1, weights=weights)
        found = "none found" if self.hidden_confounding else "ruled out by hidden_confounding=False"
        found += ", so nothing is corrected"
        if not self.n_latent_:
            found = "the covariates share no state that could show it, so nothing is corrected"
        if self.in_doubt_:
            found = (
                f"the data cannot tell. If decisions follow only the record the effect is "
                f"{rounded(adjusted)}, and if they follow the hidden state it is "
                f"{rounded(corrected)}. The interval spans both; hidden_confounding=True or False "
                "settles it"
            )
        if self.hidden_confounding_:
            found = f"corrected; adjusting for the covariates alone gives {rounded(adjusted)}"
            notes["Assumes"] = "each confounder is recorded, or shows in several proxies"
        if self.roles_:
            weakest, *_, strongest = sorted(self.proxy_strength_.values())
            found += f". The proxies' F statistics run from {weakest:,.0f} to {strongest:,.0f}"
            notes["Assumes"] = (
                "treatment_proxies do not sway the outcome, outcome_proxies neither sway nor "
                "follow the step's treatment, and the bridge function is linear"
            )
        return {"Hidden confounding": found} | notes
