"""Linear and logistic regression whose terms and shrinkage are chosen by evidence."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg
from scipy.special import expit, log_expit, logit

from ..features.matrices import Matrix, Scatter
from .evidence import Posterior, Prior

# Iterated regressions meet targets without noise; this floor keeps their algebra well posed.
_LEAST_NOISE = 1e-4
_KEPT_VARIANCE = 25.0


@dataclass(frozen=True)
class LinearFit:
    """A fitted linear or logistic model.

    Attributes
    ----------
    active : ndarray of shape (q,)
        The columns in the model.
    coef, variance, centre : ndarray of shape (q,)
        Their coefficients, prior variances and training means.
    level : float
        The linear predictor at `centre`.
    noise : float
        The residual variance; 1 for a logistic model.
    evidence : float
        The log marginal likelihood, less the price of each choice.
    """

    active: np.ndarray
    coef: np.ndarray
    variance: np.ndarray
    centre: np.ndarray
    level: float
    noise: float
    evidence: float
    logistic: bool

    @property
    def intercept(self) -> float:
        """The linear predictor where all columns are 0."""
        return float(self.level - self.centre @ self.coef)

    def index(self, X: Matrix) -> np.ndarray:
        """Return the linear predictor for X of shape (m, p)."""
        return X[:, self.active] @ self.coef + self.intercept

    def mean(self, index: np.ndarray) -> np.ndarray:
        """Return the mean outcome for a linear predictor (m,)."""
        return expit(index) if self.logistic else index

    def predict(self, X: Matrix) -> np.ndarray:
        """Return the mean outcome for X of shape (m, p)."""
        return self.mean(self.index(X))

    def refit(
        self, columns: Matrix, y: np.ndarray, weight: np.ndarray, steps: int = 1
    ) -> "LinearFit":
        """Take Newton steps on new values (m, q) of the active columns, under the same prior."""
        coef, precision = np.append(self.coef, self.level), np.append(1 / self.variance, 1e-9)
        index = columns @ self.coef + self.intercept

        def loss(coef: np.ndarray, index: np.ndarray) -> float:
            misfit = weight @ _deviance(index, y, self.logistic)
            return misfit / self.noise + precision @ coef**2 / 2

        now = loss(coef, index)
        for _ in range(steps):
            mean = self.mean(index)
            curvature = weight * (mean * (1 - mean) if self.logistic else 1 / self.noise)
            score = weight * (y - mean) / self.noise
            sums = Scatter.of(columns, curvature, score)
            # The last coefficient is the level at `centre`, and not where these sums are centred.
            offset = np.append(sums.centre - self.centre, 1)
            slope = np.append(sums.cross, 0) + score.sum() * offset - precision * coef
            gram = np.diag(precision) + sums.total * np.outer(offset, offset)
            gram[:-1, :-1] += sums.gram
            step = np.linalg.solve(gram, slope)
            change, before = columns @ step[:-1] + (step[-1] - self.centre @ step[:-1]), now
            while (now := loss(coef + step, index + change)) > before + 1e-6:
                step, change = step / 2, change / 2
            coef, index = coef + step, index + change
            if step @ slope < 0.1:
                break
        return replace(self, coef=coef[:-1], level=float(coef[-1]))


def fit_linear(
    X: Matrix,
    y: np.ndarray,
    blocks: np.ndarray,
    *,
    kept: np.ndarray | None = None,
    weight: np.ndarray | None = None,
    logistic: bool = False,
    surcharge: np.ndarray | None = None,
) -> LinearFit:
    """Fit y on X, keeping the columns and blocks of columns that the evidence asks for.

    Parameters
    ----------
    X : ndarray or LazyMatrix of shape (m, p)
    y : ndarray of shape (m,)
        With a mean between 0 and 1 if `logistic`.
    blocks : ndarray of shape (p,)
        Columns with the same number may be shrunk together.
    kept : ndarray of shape (p,), optional
        Flags columns that stay in the model, nearly unshrunk, whatever the evidence.
    weight : ndarray of shape (m,), optional
    logistic : bool
    surcharge : ndarray of shape (p,), optional
        The further log evidence that a column must bring to enter on its own.
    """
    weight = np.ones(len(y)) if weight is None else weight / weight.mean()
    level = float(weight @ y / len(y))
    spread = float(weight @ (y - level) ** 2 / len(y))
    if spread <= (1e-12 * level) ** 2:
        none = np.empty(0)
        return LinearFit(none.astype(int), none, none, none, level, 1.0, 0.0, False)
    moments = Moments(X, weight, y - level)
    kept = np.zeros(X.shape[1], dtype=bool) if kept is None else kept
    widest = _KEPT_VARIANCE * (1.0 if logistic else spread)
    prior = Prior(blocks[moments.varying], widest * kept[moments.varying], widest)
    if surcharge is not None:
        prior.price = np.maximum(prior.price + surcharge[moments.varying], 0)
    if logistic and 0 < level < 1:
        return _fit_logistic(X, y, weight, moments, prior, level)
    return fit_from_moments(moments, level, spread, prior)


class Moments:
    """The weighted correlation sums of the columns of X that vary, and their sums times y."""

    def __init__(
        self, X: Matrix, weight: np.ndarray, y: np.ndarray, scale: np.ndarray | None = None
    ) -> None:
        sums = Scatter.of(X, weight, weight * y)
        self.size, self.centre, gram = len(X), sums.centre, sums.gram
        if scale is None:
            scale = np.sqrt(gram.diagonal() / len(X))
            scale = np.where(scale > 1e-9 * (np.abs(self.centre) + 1e-3), scale, 0.0)
        self.scale, self.varying = scale, np.flatnonzero(scale > 0)
        used = scale[self.varying]
        self.gram = gram[np.ix_(self.varying, self.varying)] / used / used[:, None]
        self.cross = sums.cross[self.varying] / used

    def to_fit(
        self, prior: Prior, found: Posterior, level: float, noise: float, logistic: bool
    ) -> LinearFit:
        """Express a posterior over standardised columns in the units of X."""
        active = self.varying[found.active]
        scale = self.scale[active]
        variance = prior.variance[found.active] / scale**2
        coef, centre = found.mean / scale, self.centre[active]
        return LinearFit(active, coef, variance, centre, level, noise, found.evidence, logistic)


def fit_from_moments(moments: Moments, level: float, spread: float, prior: Prior) -> LinearFit:
    """Fit a linear model to a target with the given mean and variance."""
    gram, cross, m = moments.gram, moments.cross, moments.size
    noise = spread
    for _ in range(6):
        # Each term lowers the noise, which lets in the next: few rows would end up interpolated.
        if len(cross) and np.count_nonzero(prior.own) < m / 10:
            prior.improve(gram / noise, cross / noise, sweeps=2)
        found = prior.posterior(gram / noise, cross / noise)
        block = gram[np.ix_(found.active, found.active)]
        squares = (
            m * spread - 2 * found.mean @ cross[found.active] + found.mean @ block @ found.mean
        )
        used = (found.covariance * block).sum() / noise
        before, noise = noise, max(squares / max(m - 1 - used, 1), _LEAST_NOISE * spread)
        if noise > 0.85 * before:
            break
    found = prior.posterior(gram / noise, cross / noise)
    found.evidence -= m * (spread / noise + np.log(noise)) / 2
    return moments.to_fit(prior, found, level, noise, logistic=False)


def _fit_logistic(
    X: Matrix, y: np.ndarray, weight: np.ndarray, moments: Moments, prior: Prior, rate: float
) -> LinearFit:
    """Alternate between choosing terms under the Laplace approximation and fitting them."""
    scale = moments.scale
    index, mean = np.full(len(y), logit(rate)), np.full(len(y), rate)
    # Targets other than 0 and 1 do not vary as coin flips do, so their dispersion is estimated.
    fractional = bool(((y != 0) & (y != 1)).any())
    for sweep in range(3):
        slope = np.maximum(mean * (1 - mean), 1e-6)
        noise = 1.0
        if fractional:
            noise = max(float(weight @ (y - mean) ** 2 / (weight @ slope)), 10 * _LEAST_NOISE)
        if sweep:
            moments = Moments(X, weight * slope, index + (y - mean) / slope, scale)
        gram, cross = moments.gram * (1 if sweep else slope[0]), moments.cross
        before = prior.variance > 0
        if len(cross):
            prior.improve(gram / noise, cross / noise)
        found = prior.posterior(gram / noise, cross / noise)
        fit = moments.to_fit(
            prior, found, float(np.average(index, weights=weight * slope)), noise, True
        )
        fit = fit.refit(X[:, fit.active], y, weight, steps=25)
        index = fit.index(X)
        mean = expit(index)
        if np.array_equal(before, prior.variance > 0):
            break
    sums = Scatter.of(X[:, fit.active], weight * mean * (1 - mean))
    root = np.sqrt(fit.variance / noise)
    scaled = sums.about(fit.centre) * root * root[:, None]
    volume = np.log(np.diag(linalg.cholesky(scaled + np.eye(len(root))))).sum()
    misfit = weight @ _deviance(index, y, True) / noise + (fit.coef**2 / fit.variance).sum() / 2
    return replace(fit, evidence=float(-misfit - volume - prior.paid))


def _deviance(index: np.ndarray, y: np.ndarray, logistic: bool) -> np.ndarray:
    """Return each row's negative log-likelihood, up to a constant and the noise variance."""
    return (1 - y) * index - log_expit(index) if logistic else (y - index) ** 2 / 2
