"""How each treatment is decided: by the record alone, or by the hidden state too."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ..data import ragged
from ..data.cohort import Cohort
from . import thresholds
from .accounts import CURVATURE, SETTING, Account, Dictionary, Frame, Search, Term, frame_of
from .misfit import misfit_score
from .record import NOW, RECENT, Rows


@dataclass(frozen=True, eq=False)
class Policy:
    """How one coded treatment is decided in practice, by each of two accounts.

    Attributes
    ----------
    record, state : Account
        The best that reads only the record, and the best that also follows the state. No score of
        the proxies stands in for the state in the second.
    lead : float
        The log odds of the second over the first, from the decisions alone.
    suspect : bool
        Whether the state alone comes so near the best account that misfit could be the gap.
    """

    frame: Frame
    record: Account
    state: Account
    lead: float
    suspect: bool = False

    def design(self, rows: Rows, at: np.ndarray, account: Account) -> np.ndarray:
        """Return an account's regressors at the rows `at`."""
        X = np.empty((len(at), len(account.coef)))
        for some, part in rows.chunks():
            inside = slice(*np.searchsorted(at, [some.start, some.stop]))
            words = Dictionary(self.frame, part, at[inside] - some.start)
            X[inside] = words.design(account.terms, account.sees_state)
        return X

    def mean(self, linear: np.ndarray) -> np.ndarray:
        """Return the propensity or the expected dose, from the linear predictor."""
        return expit(linear) if self.frame.logistic else linear

    def pull(self, coef: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return the slope (m, k) of the state's account with these `coef`, at states (m, k)."""
        k, terms = state.shape[1], self.state.terms
        linear, rest = np.split(coef[len(coef) - len(terms) - k :], [k])
        curvature, pairs = np.zeros((k, k)), np.column_stack(np.triu_indices(k))
        for term, value in zip(terms, rest, strict=True):
            if term.source == CURVATURE:
                curvature[tuple(pairs[term.column])] += value
        return linear + state @ (curvature + curvature.T)


def decided(cohort: Cohort, given: np.ndarray) -> np.ndarray:
    """Return the rows of the steps at which a coded treatment (rows,) is open to choice."""
    decides, steps = cohort.status.decides, cohort.panel.steps
    if cohort.schema.single_decision:
        return np.flatnonzero(decides)
    count, total, square = (np.bincount(steps, decides * given**power) for power in range(3))
    varies = count * square - total**2 > 1e-9 * count**2
    changes = np.bincount(steps, decides & (given != ragged.previous(given, cohort.panel.lengths)))
    return np.flatnonzero(decides & (varies & (changes > 0))[steps])


def fit_policy(cohort: Cohort, rows: Rows, column: int) -> Policy | None:
    """Return both accounts of a coded treatment, or None if it is hardly ever decided."""
    panel, k = rows.panel, rows.beliefs.mean.shape[1]
    at = decided(cohort, rows.given[:, column])[: thresholds.MOST_DECISIONS]
    if len(at) < 2 * k + 4:
        return None
    rows, weight = rows.take(panel.patients[at[-1]] + 1), cohort.weights[panel.patients[at]]
    # Unequal weights carry less information than their number says.
    weight = weight * weight.sum() / (weight @ weight)
    frame = frame_of(rows, at, column, weight)
    search = Search(Dictionary(frame, rows, at), rows.given[at, column], weight)
    alone = search.extend([], state=True, record=False)
    setting = [term for term in alone.terms if term.source == SETTING]
    record = search.extend(setting, state=False)
    if not k:
        return Policy(frame, record, record, -np.inf)
    mixed = alone
    if rows.reader.direct_paths:
        # Beside the state, a score that imitates it would take part of its place, or cancel it.
        starts = record.terms, alone.terms
        mixed = _best([search.extend(t, state=True, imitation=()) for t in starts])
        if mixed.terms != record.terms:
            record = _best([record, search.extend(mixed.terms, state=False)])
    rival = _rival(search, setting, record)
    lead = max(alone.evidence - rival, _added_by_state(search, record, rival, alone, mixed))
    # Decisions that do not even go with the state, as in a trial, leave nothing to doubt.
    if (link := alone.evidence - search.extend(setting, state=False, record=False).evidence) < 0:
        lead = min(lead, link + thresholds.DOUBT_FROM)
    # The filter is an estimate, and some term of the record can always mend a little of its error.
    pure = mixed.evidence - alone.evidence < thresholds.LEAST_MIXTURE_GAIN * len(at)
    best = _best([record, mixed])
    suspect = best.evidence - alone.evidence < thresholds.MISFIT_SHARE * link
    if suspect and not pure and alone.evidence - rival < thresholds.DOUBT_FROM:
        score = misfit_score(cohort, search.words, alone, best)
        pure = score > thresholds.MISFIT_Z
        # Without later covariates to show otherwise, the gap may be misfit.
        suspect = pure or bool(np.isnan(score))
    return Policy(frame, record, alone if pure else mixed, lead, suspect)


def _rival(search: Search, setting: list[Term], record: Account) -> float:
    """Return the evidence that the record's account sets against the state's.

    A score whose weights and fading both match the filter's is nearly the perfect reader, so it
    pays for the coincidence.
    """
    if not any(term.imitates and term.source != NOW for term in record.terms):
        return record.evidence
    surcharge = search.direction_price + np.log(len(search.windows))
    surcharge -= thresholds.PERFECT_READER_LOG_ODDS
    plain = search.extend(setting, state=False, imitation=(NOW,))
    return max(plain.evidence, record.evidence - surcharge)


def _added_by_state(
    search: Search, record: Account, rival: float, alone: Account, mixed: Account
) -> float:
    """Return the log odds that decisions follow the state beside a rule, against the rule alone."""
    added = mixed.evidence - rival
    if search.words.rows.reader.direct_paths and any(term.imitates for term in record.terms):
        # The rule may itself be such a score of the latest charts.
        beside = search.extend(record.terms, state=True, imitation=RECENT)
        added = max(added, beside.evidence - record.evidence)
    # A rule that the terms only approximate leaves a little for the state to explain. That is no
    # excuse where the state keeps most of the sway that it has alone.
    whole, beside_rule = (search.words.state @ search.words.pull(a) for a in (alone, mixed))
    kept = np.cov(whole, beside_rule)[0, 1] / (np.var(whole, ddof=1) + 1e-12)
    missed = max(record.evidence - alone.evidence, 0) * np.clip(1 - kept, 0, 1) ** 2
    # It is the best of up to three searches, which share the state's prior odds.
    return min(added, max(added - thresholds.MISFIT_SHARE * missed - np.log(3), 0))


def _best(accounts: list[Account]) -> Account:
    return max(accounts, key=lambda account: account.evidence)


def inverse_propensities(policies: list[Policy], cohort: Cohort, rows: Rows) -> np.ndarray:
    """Return each row's stabilised weight (rows,) for the treatments that are not doses."""
    weights = np.ones(len(rows.given))
    for policy in (policy for policy in policies if policy.frame.logistic):
        at = decided(cohort, rows.given[:, policy.frame.column])
        given = rows.given[at, policy.frame.column]
        chance = expit(
            (2 * given - 1) * (policy.design(rows, at, policy.record) @ policy.record.coef)
        )
        weights[at] *= np.where(given, given.mean(), 1 - given.mean()) / (chance + 1e-12)
    return weights.clip(max=thresholds.MOST_WEIGHT)
