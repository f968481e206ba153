"""Estimates with their uncertainty, under the names that econml uses."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special
from sklearn.utils import check_scalar

from .influence import cluster_sums


def as_loadings(replicates: np.ndarray) -> np.ndarray:
    """Turn r replicates (n, r) into L, such that ``L @ L.T`` is their sample covariance."""
    centred = replicates - replicates.mean(axis=1, keepdims=True)
    return centred / np.sqrt(replicates.shape[1] - 1)


@dataclass(frozen=True)
class _Estimate:
    point_estimate: Any
    stderr: Any
    dof: float
    bounds: tuple[float, float]

    def conf_int(self, alpha: float = 0.05) -> tuple[Any, Any]:
        """Return the (lower, upper) ends of the interval at level 1 - alpha."""
        check_scalar(alpha, "alpha", Real, min_val=0, max_val=1, include_boundaries="neither")
        half = special.stdtrit(self.dof, 1 - alpha / 2) * self.stderr
        point = self.point_estimate
        return np.clip(point - half, *self.bounds), np.clip(point + half, *self.bounds)

    def zstat(self, value: float = 0) -> Any:
        """Return the distance from `value` in standard errors."""
        return (self.point_estimate - value) / np.maximum(self.stderr, 1e-150)

    def pvalue(self, value: float = 0) -> Any:
        """Return the two-sided p-value of the hypothesis that the truth is `value`."""
        return 2 * special.stdtr(self.dof, -np.abs(self.zstat(value)))

    def _columns(self, alpha: float, value: float) -> dict[str, Any]:
        lower, upper = self.conf_int(alpha)
        return {
            "point_estimate": self.point_estimate,
            "stderr": self.stderr,
            "zstat": self.zstat(value),
            "pvalue": self.pvalue(value),
            "ci_lower": lower,
            "ci_upper": upper,
        }


@dataclass(frozen=True)
class AverageInference(_Estimate):
    """The average in the population that the patients asked about are a sample of.

    Its standard error counts the error of the estimates, and the sampling of those patients.

    Attributes
    ----------
    std_point : float
        How much the estimates differ between patients. This is not a standard error.
    n_patients : int
    """

    std_point: float
    n_patients: int
    _points: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    _stderrs: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    _defaults: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def mean_point(self) -> float:
        """The average."""
        return self.point_estimate

    @property
    def stderr_mean(self) -> float:
        """The standard error of the average."""
        return self.stderr

    def _setting(self, name: str, given: Any, default: Any) -> Any:
        return self._defaults.get(name, default) if given is None else given

    def conf_int_mean(self, *, alpha: float | None = None) -> tuple[float, float]:
        """Return the (lower, upper) ends of the interval at level 1 - alpha, by default 0.05."""
        return self.conf_int(self._setting("alpha", alpha, 0.05))

    def conf_int_point(self, *, alpha: float | None = None) -> tuple[float, float]:
        """Return the range that holds 1 - alpha of the patients' effects, counting their errors."""
        tail, points = self._setting("alpha", alpha, 0.05) / 2, self._points
        spread = np.maximum(self._stderrs, 1e-12 * (np.abs(points).max() + 1e-100))
        span = (points - 40 * spread).min(), (points + 40 * spread).max()

        def quantile(share: float) -> float:
            found = optimize.brentq(
                lambda x: special.ndtr((x - points) / spread).mean() - share, *span
            )
            return float(np.clip(found, *self.bounds))

        return quantile(tail), quantile(1 - tail)

    def summary(
        self, alpha: float | None = None, value: float | None = None, decimals: int | None = None
    ) -> pd.DataFrame:
        """Return one row: the average, its standard error, test and interval."""
        columns = self._columns(
            self._setting("alpha", alpha, 0.05), self._setting("value", value, 0)
        )
        table = _rounded(
            pd.DataFrame(columns, index=["average"]), self._setting("decimals", decimals, None)
        )
        return table.rename(columns={"point_estimate": "mean_point", "stderr": "stderr_mean"})


@dataclass(frozen=True)
class EffectInference(_Estimate):
    """Each patient's estimate, with its standard error.

    Attributes
    ----------
    point_estimate, stderr : ndarray of shape (n,)
    loadings : ndarray of shape (n, r)
        The estimates have the covariance ``loadings @ loadings.T``.
    ids : ndarray of shape (n,)
    weights, clusters : ndarray of shape (n,), or None
        The patients' sampling weights and clusters, which averages honour.
    """

    loadings: np.ndarray
    ids: np.ndarray
    weights: np.ndarray | None = None
    clusters: np.ndarray | None = None

    @property
    def var(self) -> np.ndarray:
        """The sampling variance of each estimate, shape (n,)."""
        return self.stderr**2

    @property
    def pred_stderr(self) -> np.ndarray:
        """`stderr`, under econml's other name."""
        return self.stderr

    def summary_frame(
        self, alpha: float = 0.05, value: float = 0, decimals: int | None = None
    ) -> pd.DataFrame:
        """Return a row a patient, indexed by id: estimate, standard error, test and interval."""
        return _rounded(pd.DataFrame(self._columns(alpha, value), index=self.ids), decimals)

    def shares(self, patients: Any = slice(None)) -> np.ndarray:
        """Return each patient's share (n,) in the average over the selected, answered ones."""
        shares = np.zeros(len(self.ids))
        shares[patients] = 1 if self.weights is None else self.weights[patients]
        shares[np.isnan(self.point_estimate)] = 0
        if not shares.any():
            raise ValueError("There is no patient with an estimate to average over.")
        return shares / shares.sum()

    def average_error(self, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an average's loadings on the estimates' errors, and on the sampled clusters."""
        point, inside = np.nan_to_num(self.point_estimate), shares > 0
        clusters = None if self.clusters is None else pd.factorize(self.clusters)[0]
        sampling = cluster_sums(shares * (point - shares @ point), clusters)
        some = slice(None) if inside.all() else inside
        return shares[some] @ self.loadings[some], sampling

    def population_summary(
        self,
        patients: Any = slice(None),
        *,
        alpha: float = 0.05,
        value: float = 0,
        decimals: int | None = None,
    ) -> AverageInference:
        """Return the average over all patients, or over those that a mask or indices select.

        `alpha`, `value` and `decimals` become the defaults of its summary, as in econml.
        """
        shares = self.shares(patients)
        inside = shares > 0
        point, shares_inside = self.point_estimate[inside], shares[inside]
        mean = float(shares_inside @ point)
        return AverageInference(
            mean,
            float(np.linalg.norm(np.concatenate(self.average_error(shares)))),
            self.dof,
            self.bounds,
            float(np.sqrt(shares_inside @ (point - mean) ** 2)),
            len(point),
            point,
            self.stderr[inside],
            {"alpha": alpha, "value": value, "decimals": decimals},
        )


def _rounded(table: pd.DataFrame, decimals: int | None) -> pd.DataFrame:
    return table if decimals is None else table.round(decimals)
