"""Whether terms of the record are a clinician's rule, or only mend the filter's errors."""

import numpy as np

from ..data.cohort import Cohort
from . import thresholds
from .accounts import Account, Dictionary
from .record import bends, products
from .regression import regress


def misfit_score(cohort: Cohort, words: Dictionary, alone: Account, best: Account) -> float:
    """Return by how many standard errors the next covariates side with `best` against `alone`.

    If decisions follow the state and the filter misreads it, the terms that explain them better
    also foretell the filter's next surprise. The terms of a rule foretell nothing. The score is NaN
    where too few covariates follow the decisions.
    """
    rows, later = words.rows, cohort.status.goes_on[words.at]
    at, beliefs, k = words.at[later], rows.beliefs, words.state.shape[1]
    pull = words.pull(alone)
    if len(at) < thresholds.ROWS_A_COLUMN * (len(alone.coef) + k + 4):
        return np.nan
    names = ("predicted", "predicted_covariance", "transition")
    predicted, spread, transition = (
        values[at + 1] for values in rows.reader.model.inspect(rows.panel, names).values()
    )
    # The score and the information that the next covariates hold on an error along the pull.
    carried = transition @ (beliefs.covariance[at].mean(axis=0) @ pull)
    sharpened = np.linalg.solve(spread, carried[:, :, None])
    surprise = np.einsum("mi,mi->m", sharpened[:, :, 0], beliefs.mean[at + 1] - predicted)
    information = sharpened.mT @ (spread - beliefs.covariance[at + 1]) @ sharpened
    information = information.ravel().clip(1e-12)

    curved, patients = bends(beliefs.mean[at] @ pull), rows.panel.patients[at]
    state = np.column_stack([np.ones(len(at)), beliefs.mean[at], curved])
    known = [words.design(alone.terms, True)[later], curved, rows.context[patients]]
    X = np.hstack([*known, products(rows.given[at], state)])
    weight = cohort.weights[patients] * information / information.mean()
    reading = (words.design(best.terms, best.sees_state) @ best.coef)[later]
    one, other = (
        y - X @ regress(X, y, weight, False).coef for y in (reading, surprise / information)
    )
    sums = np.bincount(cohort.clusters[patients], weight * one * other)
    return float(sums.sum() / (np.linalg.norm(sums) + 1e-300))
