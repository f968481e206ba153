"""Whether decisions follow the hidden state or only the record, and what they reveal if they do."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from ..data import ragged
from ..data.cohort import Cohort
from . import thresholds
from .accounts import CURVATURE, SETTING, Account, Dictionary, Frame, Search, frame_of
from .columns import sample_of
from .misfit import misfit_score
from .record import NOW, RECENT, Rows, products, squares
from .regression import regress


@dataclass(frozen=True, eq=False)
class Policy:
    """How one coded treatment is decided in practice, by each of two accounts.

    Attributes
    ----------
    record, state : Account
        The best that reads only the record, and the best that also follows the state.
    lead : float
        The log odds of the second over the first, from the decisions alone.
    suspect : Account or None
        The account of the state alone, if it comes so near the best that misfit could be the gap.
    """

    frame: Frame
    record: Account
    state: Account
    lead: float
    suspect: Account | None = None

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


def fit_policy(cohort: Cohort, rows: Rows, column: int, known_hidden: bool) -> Policy | None:
    """Return both accounts of a coded treatment, or None if it is hardly ever decided.

    If it is `known_hidden`, no score of the proxies may take the state's place.
    """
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
        # A second start helps only where the accounts are close.
        close = known_hidden or record.evidence - alone.evidence < thresholds.FAR_BEHIND
        # Beside the state, a running score that imitates it would only serve to cancel it.
        imitation = () if known_hidden else RECENT
        starts = [record.terms, alone.terms][: 1 + close]
        mixed = _best([search.extend(t, state=True, imitation=imitation) for t in starts])
        if mixed.terms != record.terms:
            record = _best([record, search.extend(mixed.terms, state=False)])
    # A score whose weights and fading both match the filter's is nearly the perfect reader, so it
    # pays for the coincidence when set against the state alone.
    rival = record.evidence
    imitated = any(term.imitates and term.source != NOW for term in record.terms)
    if imitated and record.evidence - alone.evidence < thresholds.FAR_BEHIND:
        surcharge = search.direction_price + np.log(len(search.windows))
        surcharge -= thresholds.PERFECT_READER_LOG_ODDS
        plain = search.extend(setting, state=False, imitation=(NOW,))
        rival = max(plain.evidence, rival - surcharge)
    # A rule that the terms only approximate leaves a little for the state to explain.
    added, missed = mixed.evidence - record.evidence, max(record.evidence - alone.evidence, 0)
    added = min(added, max(added - thresholds.MISFIT_SHARE * missed, 0))
    lead = max(alone.evidence - rival, added)
    # Decisions that do not even go with the state, as in a trial, leave nothing to doubt.
    if (link := alone.evidence - search.extend(setting, state=False, record=False).evidence) < 0:
        lead = min(lead, link + thresholds.DOUBT_FROM)
    # The filter is an estimate, and some term of the record can always mend a little of its error.
    pure = mixed.evidence - alone.evidence < thresholds.LEAST_MIXTURE_GAIN * len(at)
    best = _best([record, mixed])
    near = link > 0 and best.evidence - alone.evidence < thresholds.MISFIT_SHARE * link
    score = misfit_score(cohort, search.words, alone, best) if near and not pure else 0.0
    pure |= score > thresholds.MISFIT_Z
    # Without later covariates to show otherwise, the gap may be misfit.
    suspect = pure or np.isnan(score) or alone.evidence - rival > thresholds.DOUBT_FROM
    return Policy(
        frame, record, alone if pure else mixed, lead, alone if near and suspect else None
    )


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


class Revelation:
    """What the training patients' decisions reveal about the state, if they follow it.

    For a normal belief with mean m and covariance P, seeing the treatment a moves the mean by
    ``P @ gradient of log p(a | m)``. That is Tweedie's formula, for any kind of treatment.
    """

    def __init__(self, policies: list[Policy], cohort: Cohort, rows: Rows) -> None:
        self.rows, self.reveals, self._designs = rows, bool(policies), []
        for policy in policies:
            at = decided(cohort, rows.given[:, policy.frame.column])
            self._designs.append((policy, at, policy.design(rows, at, policy.state)))
        self.weigh(cohort.weights)

    def weigh(self, weights: np.ndarray) -> None:
        """Fit the accounts' coefficients to patients with these weights (n,)."""
        rows, self._parts = self.rows, []
        state, given = rows.beliefs.mean, rows.given
        for policy, at, X in self._designs:
            column, weight = policy.frame.column, weights[rows.panel.patients[at]]
            y, start = given[at, column], policy.state.coef
            fit = regress(X, y, weight, policy.frame.logistic, start=start)
            linear, pull, earlier = (
                np.zeros(len(state)),
                np.zeros(state.shape),
                fit.coef[1:][:column],
            )
            linear[at] = X @ fit.coef - given[at, :column] @ earlier
            pull[at] = policy.pull(fit.coef, state[at]) / fit.dispersion
            self._parts.append((policy, linear, earlier, pull))

    def __call__(self, at: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the means (m, k) of the state and of the earlier ones' sum, after `given`."""
        beliefs = self.rows.beliefs
        gradient = np.zeros((len(at), beliefs.mean.shape[1]))
        for policy, linear, earlier, pull in self._parts:
            column = policy.frame.column
            expected = policy.mean(linear[at] + given[:, :column] @ earlier)
            gradient += pull[at] * (given[:, column] - expected)[:, None]
        return (
            beliefs.mean[at] + np.einsum("mij,mj->mi", beliefs.covariance[at], gradient),
            beliefs.total[at] + np.einsum("mij,mj->mi", beliefs.link[at], gradient),
        )


def hidden_evidence(policies: list[Policy], cohort: Cohort, rows: Rows) -> float:
    """Return the log odds that one treatment, coded by `policies`, follows the hidden state.

    Its rivals are a clinician who reads the record in some fixed way, whose decisions differ, and
    one who reads it as well as the filter does, whose decisions do not.
    """
    lead = sum(policy.lead for policy in policies)
    if not policies or lead == -np.inf:
        return -np.inf
    size = len(sample_of(cohort.panel))
    if size < len(cohort):
        cohort, rows = cohort.take(np.arange(size)), rows.take(size)
    at = np.unique(
        np.concatenate([decided(cohort, rows.given[:, p.frame.column]) for p in policies])
    )
    # A single decision by a fixed score can match the filter's without any coincidence.
    repeated = np.bincount(cohort.panel.patients[at]).max() > 1
    rivals = np.logaddexp(-lead, thresholds.PERFECT_READER_LOG_ODDS * repeated)
    return _foresight(policies, cohort, rows, at[cohort.status.goes_on[at]]) - float(rivals)


def _foresight(policies: list[Policy], cohort: Cohort, rows: Rows, at: np.ndarray) -> float:
    """Return the log likelihood ratio of seeing the state, to reading the record perfectly.

    Only a clinician who sees the state makes decisions that foretell the next covariates. So those
    are regressed on the state with and without what the decision revealed, and with a free, curved
    effect of the treatment in both.
    """
    panel, model, mean = rows.panel, rows.reader.model, rows.beliefs.mean
    k, given, patients = mean.shape[1], rows.given[at], panel.patients[at]
    if len(at) < thresholds.ROWS_A_COLUMN * (k + 2) * (given.shape[1] + 1):
        return 0.0
    found = model.inspect(panel, ("predicted", "predicted_covariance"))
    prior = np.linalg.inv(found["predicted_covariance"][at + 1].mean(axis=0))
    # The next covariates' own reading of the state, without what the filter carries forward.
    carried = rows.beliefs.covariance[at + 1].mean(axis=0) @ prior
    reading = mean[at + 1] - found["predicted"][at + 1] @ carried.T
    last, weight = rows.past[at, 0], cohort.weights[patients] / cohort.weights[patients].mean()
    shift = last @ model.passing_effect()
    pulls = sum(policy.pull(policy.state.coef, np.zeros((1, k)))[0] for policy in policies)
    index = (mean[at] + shift) @ pulls
    index = ((index - index.mean()) / (index.std() + 1e-12)).clip(-3, 3)
    errors = []
    for state in (mean[at], Revelation(policies, cohort, rows)(at, given)[0]):
        X = np.column_stack([np.ones(len(at)), state + shift, index**2, np.tanh(index)])
        others = [squares(mean[at]), rows.context[patients], np.log1p(panel.steps[at]), last]
        X = np.column_stack([X, products(given, X), *others])
        # A treatment whose effect passes or lags could pass for either account, so both allow it.
        for part in (X[:, : -last.shape[1]], X):
            gram = (part.T * weight) @ part + 1e-3 * np.eye(part.shape[1])
            errors.append(reading - part @ np.linalg.solve(gram, (part.T * weight) @ reading))
    precision = np.linalg.pinv((errors[1].T * weight) @ errors[1] / len(at), hermitian=True)

    def misfit(error: np.ndarray) -> np.ndarray:
        return weight * np.sum(error @ precision * error, axis=1) / 2

    lagging = thresholds.LAGGING_EFFECT_LOG_ODDS - last.shape[1] * k / 2
    fits = np.reshape([-misfit(error).sum() for error in errors], (2, 2)) + [0, lagging]
    ratio = np.diff(np.logaddexp(*fits.T))[0]
    # Clusters and weights make the ratio vary more than the model says, and the model is not exact.
    information, terms = (
        2 * misfit(errors[1] - errors[3]).sum(),
        misfit(errors[1]) - misfit(errors[3]),
    )
    variance = np.sum(np.bincount(cohort.clusters[patients], terms - terms.mean()) ** 2)
    spread = max(variance / (information + 1e-12), 1) + thresholds.FORESIGHT_ERROR**2 * information
    return float(ratio / spread)
