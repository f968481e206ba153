"""How the state-space model amends the doubly robust answer, one regime at a time."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from ...data.cohort import Cohort
from ...features.matrices import pairwise
from ...inference.arms import ArmFitter, ArmName
from ...inference.influence import cluster_sums
from ...nuisance.targeting import first_options, precision
from ...runtime.progress import progress
from ...statespace import thresholds
from ...statespace.columns import sample_of
from ...statespace.decisions import Policy, inverse_propensities
from ...statespace.outcomes import Outlook, Plan, follow
from ...statespace.record import Rows
from ...statespace.revelation import Revelation


@dataclass(frozen=True)
class Amendment:
    """The model's answers for one arm, and how far the doubly robust mean lies from them.

    Attributes
    ----------
    gap : ndarray of shape (J,)
        The doubly robust mean less the model's adjusted one, by horizon.
    heed : ndarray of shape (J,)
        The share of the gap that is taken up. It nears 1 where the gap is beyond chance, so a wrong
        model costs precision and not validity.
    """

    outlook: Outlook
    gap: np.ndarray
    heed: np.ndarray

    def adjusted(self, anchor: np.ndarray, modelled: np.ndarray, shape_share: float) -> np.ndarray:
        """Combine the two estimates (m, J) of what adjusting for the covariates finds."""
        if not self.outlook.supported:
            return anchor
        return modelled + self.heed * self.gap + shape_share * (anchor - modelled - self.gap)


class Corrector:
    """Fits amendments on request. This is the part that needs the training patients.

    Parameters
    ----------
    fitter : ArmFitter
    rows : Rows
    policies : list of Policy
        Those that follow the hidden state, or may.
    weighted_by : list of Policy
        Those by whose inverse propensities the regressions are weighted.
    """

    def __init__(
        self, fitter: ArmFitter, rows: Rows, policies: list[Policy], weighted_by: list[Policy]
    ) -> None:
        self.fitter, self.rows, self.policies = fitter, rows, policies
        self.cohort: Cohort = fitter.assignment.cohort
        self.revelation = Revelation(policies, self.cohort, rows)
        self.row_weights = inverse_propensities(weighted_by, self.cohort, rows)
        memory = _own_memory(rows)
        self.even_gap = np.interp(memory, thresholds.OWN_MEMORY, thresholds.EVEN_GAP)
        self.shape_prior = np.interp(memory, thresholds.OWN_MEMORY, thresholds.SHAPE_SHARE)
        ruled = any(not isinstance(t.source, str) for p in policies for t in p.state.terms)
        self.model_error = np.interp(
            max(memory, ruled), thresholds.OWN_MEMORY, thresholds.MODEL_ERROR
        )
        self._outlooks: dict[Hashable, Outlook] = {}

    def amendment(self, name: ArmName) -> Amendment:
        """Return the amendment of an arm that the fitter has fitted."""
        (adherence, arm), modelled = self.fitter.trained(name), self._modelled(name)
        stage = self.fitter.assignment.stage(arm.start)
        gap = arm.share @ (arm.fitted - modelled)
        errors = np.column_stack([arm.error(horizon) for horizon in range(len(gap))])
        errors *= stage.weights[:, None] / stage.weights[arm.share > 0].sum()
        noise = self.even_gap**2 * np.sum(cluster_sums(errors, stage.groups) ** 2, axis=0)
        # The gap varies by what the model saves, as in Hausman's test. It pools the steps that
        # weights multiply, so with one decision it saves nothing and its only offer is bias.
        noise *= adherence.compounding()
        return Amendment(
            self._outlooks[name[0]], gap, (gap**2 + 1e-300) / (gap**2 + noise + 1e-300)
        )

    def shape_share(self, names: tuple[ArmName, ArmName]) -> float:
        """Return the doubly robust regressions' share in how an effect differs between patients.

        It is the slope of the pseudo-outcomes in the difference of the two estimates: stacking.
        """
        first, second = (self.fitter.trained(name)[1] for name in names)
        modelled = (self._modelled(names[0]) - self._modelled(names[1]))[:, -1]
        weight = precision([first.scores, second.scores], "variance") * first.share
        x, y = (
            (one - other)[:, -1] - modelled
            for one, other in [
                (first.fitted, second.fitted),
                (first.scores.pseudo, second.scores.pseudo),
            ]
        )
        x, y = (values - np.average(values, weights=weight) for values in (x, y))
        prior, spread = self.shape_prior, thresholds.SHAPE_SPREAD
        size, terms = weight @ x**2, weight * x * (y - prior * x)
        step = terms.sum() * size / (size**2 + terms @ terms / spread**2 + 1e-300)
        return float(np.clip(prior + step, 0, 1))

    def resampled(self, name: ArmName, count: int, seed: int) -> tuple[list[Outlook], float]:
        """Return outlooks of reweighted clusters, and the factor that scales their spread.

        The same seed gives the same weights for every regime. Terms and filter are held fixed.
        """
        whole = self.cohort
        size = len(whole) if whole.clustered else min(len(whole), thresholds.MOST_RESAMPLED)
        cohort, rows = whole.take(np.arange(size)), self.rows.take(size)
        plan, revelation = self._plan(name).head(cohort), Revelation(self.policies, cohort, rows)
        rng, known, outlooks = np.random.default_rng(seed), self._outlooks[name[0]].regressors, []
        for _ in progress(range(count), "Resampling the correction"):
            weights = cohort.weights * rng.exponential(size=cohort.n_clusters)[cohort.clusters]
            revelation.weigh(weights)
            by_row = weights[cohort.panel.patients] * self.row_weights[: len(cohort.treatments)]
            outlooks.append(follow(cohort, revelation, plan, by_row, known))
        return outlooks, (size / len(whole)) ** 0.5

    def _plan(self, name: ArmName) -> Plan:
        adherence = self.fitter.trained(name)[0]
        regime, assignment = adherence.regime, self.fitter.assignment
        propensity = assignment.propensity(regime.start).for_new_patients()
        return Plan(
            {step: decision.options for step, decision in adherence.decisions.items()},
            first_options(regime, assignment.stage(regime.start), propensity),
            regime.needs_natural,
            self.fitter.regression.family,
        )

    def _modelled(self, name: ArmName) -> np.ndarray:
        """Return the model's adjusted outcomes (m, J) for the training patients at the start."""
        cohort, plan = self.cohort, self._plan(name)
        if name[0] not in self._outlooks:
            weights = cohort.weights[cohort.panel.patients] * self.row_weights
            self._outlooks[name[0]] = follow(cohort, self.revelation, plan, weights)
        at = cohort.at(min(plan.options))[1]
        outlook = self._outlooks[name[0]]
        return outlook.predict(outlook.columns(self.rows, at, plan.opening))[1]


def _own_memory(rows: Rows) -> float:
    """Return the mean correlation, from step to step, of what the state leaves of the columns."""
    rows = rows.take(len(sample_of(rows.panel)))
    reader, later, mean = rows.reader, np.flatnonzero(rows.panel.steps > 0), rows.beliefs.mean
    if not len(later) or not len(reader.changing):
        return 1.0
    values = reader.scaler.transform(rows.panel.values)[:, reader.changing].clip(-5, 5)
    state = np.column_stack([np.ones(len(later)), mean[later], mean[later - 1]])
    inverse, rests = np.linalg.pinv(state.T @ state / len(state), hermitian=True), []
    for part in (values[later], values[later - 1]):
        rests.append(part - state @ inverse @ pairwise(state, part)[0])
    known = np.sum(~np.isnan(rests[0] * rests[1]), axis=0)
    product = np.nansum(rests[0] * rests[1], axis=0)
    size = np.nansum(rests[0] ** 2 + rests[1] ** 2, axis=0) / 2
    return float(np.average(product / (size + 1e-9), weights=known + 1e-9))
