"""Averages with intervals, as the rows of a table."""

import numpy as np

from ..inference import AverageInference


def mean_of(terms: np.ndarray) -> AverageInference:
    """Return the mean of independent terms (m,), with its standard error."""
    m = len(terms)
    stderr = terms.std(ddof=1) / np.sqrt(m) if m > 1 else np.nan
    return AverageInference(terms.mean(), stderr, m - 1, (-np.inf, np.inf), terms.std(), m)


def as_row(average: AverageInference, name: str, alpha: float) -> dict[str, float]:
    """Return an average under `name`, then its standard error and the ends of its interval."""
    lower, upper = average.conf_int(alpha)
    return {
        name: average.mean_point,
        "stderr": average.stderr,
        "ci_lower": lower,
        "ci_upper": upper,
    }


def effective_size(weights: np.ndarray) -> float:
    """Return how many equally weighted patients would be as informative (Kish's formula)."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
