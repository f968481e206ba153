"""Decide what treatment decisions follow: the charts alone, or the hidden state as well."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...nn.batching import Batch
from ...nuisance.linear import LinearFit, fit_linear
from .filtering import Beliefs, chart_noise
from .model import StateModel
from .terms import LAST_CHART, Term, Terms, habit_terms, reading_terms

# Hidden confounding is accepted only if it beats the best account without it by this much log
# evidence. Where the two fit alike, as with a single chart, none is claimed.
HIDDEN_PRICE = 6.0
_MOST_CELLS = 5_000_000
_LEAST_ROWS = 8_000


@dataclass(frozen=True)
class Choice:
    """One treatment's model.

    Attributes
    ----------
    terms : Terms
    coef, variance : ndarray of shape (columns of terms,)
    pull : ndarray of shape (k,)
        The log odds for a unit of each coordinate of the state; 0 without hidden confounding.
    evidence : float
        The log Bayes factor for hidden confounding.
    """

    terms: Terms
    coef: np.ndarray
    variance: np.ndarray
    pull: np.ndarray
    evidence: float


def choose(
    model: StateModel,
    batches: list[Batch],
    beliefs: list[Beliefs],
    hidden: bool | str,
    direct: bool,
) -> list[Choice]:
    """Model each treatment from beliefs that took no hint from decisions, and set `directions`."""
    coder = model.coder
    state = np.concatenate([b.charted[x["decided"]] for b, x in zip(beliefs, batches, strict=True)])
    covariance = torch.cat(
        [
            torch.stack(b.covariances).permute(3, 0, 1, 2)[x["decided"]]
            for b, x in zip(beliefs, batches, strict=True)
        ]
    ).mean(dim=0)
    given = np.concatenate([x["treatment"][x["decided"]] for x in batches], dtype=float).T

    def design(terms: list[Term], most: int) -> tuple[Terms, np.ndarray]:
        spelt = Terms.over(terms, model.with_series(batches[0]))
        parts: list[Tensor] = []
        for batch in batches:
            if sum(len(part) for part in parts) < most:
                parts.append(spelt.design(model.with_series(batch), batch["decided"]))
        return spelt, np.concatenate(parts, dtype=float)[:most]

    leanings = []
    for j, a in enumerate(given):
        habits, X = design(habit_terms(j), len(a))
        leanings.append(
            _fit(habits, X, a, state).dense_coef(X.shape[1] + state.shape[1])[X.shape[1] :]
        )
    model.directions = _directions(model, covariance, torch.tensor(np.array(leanings)).float().T)

    incomplete = tuple(np.flatnonzero(coder.measured_share < 1).tolist())
    readings = reading_terms(len(coder.log_odds) - 1, incomplete) if direct else []
    most = max(_MOST_CELLS // (6 * len(coder.measured_share) + 60), _LEAST_ROWS)
    choices = []
    for j, leaning in enumerate(leanings):
        terms, X = design(habit_terms(j) + readings, most)
        a, index = given[j, :most], state[:most] @ leaning[:, None]
        without = _fit(terms, X, a, index[:, :0])
        fit, evidence = without, -math.inf
        if hidden is not False and index.any():
            rival = _fit(terms, X, a, index)
            evidence = rival.evidence - without.evidence
            fit = rival if hidden is True or evidence > HIDDEN_PRICE else without
        choices.append(_as_choice(fit, terms, leaning, covariance.numpy(), evidence))
    return choices


def _fit(terms: Terms, X: np.ndarray, a: np.ndarray, state: np.ndarray) -> LinearFit:
    extra = state.shape[1]
    blocks, kept = np.append(terms.blocks, [-1] * extra), np.append(terms.kept, [True] * extra)
    return fit_linear(np.hstack([X, state]), a, blocks, kept=kept.astype(bool), logistic=True)


def _directions(model: StateModel, covariance: Tensor, leanings: Tensor) -> Tensor:
    """Return the scores of a chart that could pass for the hidden state, shape (d, r).

    The account without hidden confounding gets them for free, so that it loses only by fit.
    """
    loadings = model.weights["loadings"][0]
    best = (loadings @ covariance @ leanings) / chart_noise(model.weights)[0, 1, :, None]
    plain = loadings @ leanings
    if not plain.numel():
        return plain
    equal = plain.sign() * (plain.abs() > 0.3 * plain.abs().amax(dim=0))
    directions = [best, plain, equal]
    # What a chart directly does to the next one's best score is not part of the state.
    rows = model.chart_terms.columns_of(LAST_CHART)
    if len(rows) == len(loadings):
        directions.append(model.weights["chart_paths"][0, rows] @ best)
    return torch.nn.functional.normalize(torch.cat(directions, dim=1), dim=0)


def _as_choice(
    fit: LinearFit, terms: Terms, leaning: np.ndarray, covariance: np.ndarray, evidence: float
) -> Choice:
    p = len(terms.blocks)
    coef, variance = fit.dense_coef(p + 1), np.zeros(p + 1)
    variance[fit.active] = fit.variance
    coef[0], variance[0] = fit.intercept, 25.0
    pull = coef[p] * leaning
    # The fit saw the state only through beliefs, which flattens all of its coefficients.
    steepen = max(1 - math.pi / 8 * pull @ covariance @ pull, 0.1) ** -0.5
    active = np.flatnonzero(variance[:p])
    return Choice(
        terms.select(active),
        steepen * coef[active],
        steepen**2 * variance[active],
        steepen * pull,
        evidence,
    )
