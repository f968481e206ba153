"""The odds that decisions follow the hidden state, from them and from what they foretell."""

import numpy as np

from ..data.cohort import Cohort
from . import thresholds
from .columns import sample_of
from .decisions import Policy, decided
from .record import Rows, bends, products, squares
from .revelation import Revelation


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
    curved, errors = bends((mean[at] + shift) @ pulls), []
    revealed = Revelation(policies, cohort, rows)(at, given)[0] - mean[at]
    for state in (mean[at], mean[at] + thresholds.FORESIGHT_SHARE * revealed):
        X = np.column_stack([np.ones(len(at)), state + shift, curved])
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
