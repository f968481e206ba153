"""Which columns are proxies of the state, and their values as the bins that the model reads."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy import stats

from ..data import Panel, ragged
from ..features.curves import fences
from ..features.history import Standardizer
from ..features.matrices import pairwise
from . import thresholds

MISSING = -1


@dataclass(frozen=True)
class Proxy:
    """One column, or the flag that it was measured, cut into ordered bins.

    Binning makes the model blind to a column's units and skew, and gives a detection limit, a
    zero or a category a bin of its own.

    Attributes
    ----------
    edges : ndarray of shape (bins - 1,)
    shares : ndarray of shape (N_BINS,)
        How common each bin is; 0 after the last.
    fences : (float, float)
        Values outside count as not measured.
    carried : bool
        Whether a repeat of the last value counts as not measured.
    """

    name: str
    column: int
    flag: bool
    edges: np.ndarray
    shares: np.ndarray
    fences: tuple[float, float] = (-np.inf, np.inf)
    carried: bool = False

    @classmethod
    def of_values(cls, name: str, column: int, values: np.ndarray, later: np.ndarray) -> "Proxy":
        """Learn from values (rows,), of which those flagged `later` follow one of the patient's."""
        seen = values[~np.isnan(values)]
        low, high = fences(seen)
        seen = seen[(seen >= low) & (seen <= high)]
        levels, counts = np.unique(seen, return_counts=True)
        last = np.arange(len(levels) - 1)
        carried = False
        if len(levels) > thresholds.N_BINS:
            scores = thresholds.OUTERMOST_SCORE * np.linspace(-1, 1, thresholds.N_BINS - 1)
            below = np.cumsum(counts) / len(seen)
            last = np.unique(np.searchsorted(below, stats.norm.cdf(scores)).clip(max=last[-1]))
            rare = np.isin(values[1:], levels[counts < 0.05 * len(seen)]) & later[1:]
            repeats = np.sum(rare & (values[1:] == values[:-1]))
            carried = repeats > thresholds.CARRIED_SHARE * rare.sum()
        # Rounding in a change of units must not move a value across an edge.
        edges = (levels[last] + levels[last + 1]) / 2
        shares = np.bincount(np.searchsorted(edges, seen), minlength=thresholds.N_BINS) / len(seen)
        return cls(name, column, False, edges, shares, (low, high), bool(carried))

    @classmethod
    def of_flags(cls, name: str, column: int, values: np.ndarray) -> "Proxy":
        """Learn from values (rows,) how often the column is measured."""
        shares = np.bincount(~np.isnan(values), minlength=thresholds.N_BINS) / len(values)
        return cls(f"{name} measured", column, True, np.array([0.5]), shares)

    @property
    def scores(self) -> np.ndarray:
        """Each bin's mean normal score, standardised, shape (N_BINS,)."""
        scores = normal_scores(self.shares)
        return scores / np.sqrt(self.shares @ scores**2 + 1e-12)

    def bins(self, table: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Return the bins (rows,) of this column of `table`, or `MISSING`."""
        values = table[:, self.column]
        if self.flag:
            return ~np.isnan(values)
        usable = (values >= self.fences[0]) & (values <= self.fences[1])
        if self.carried:
            usable[1:] &= ~later[1:] | (values[1:] != values[:-1])
        return np.where(usable, np.searchsorted(self.edges, values), MISSING)


class Columns:
    """Sort the columns of an encoded panel into proxies and context.

    A column that never changes within a patient is context: it may shift the proxies and the state,
    but is no new reading at each step. Columns that repeat or add up others, or that go with no
    other, are left out. The doubly robust estimate still adjusts for every column.

    Attributes
    ----------
    proxies, spare : list of Proxy
        Those that the state's model reads, and those that it had no room for.
    totals : list of int
        The columns that are linear functions of others.
    """

    def __init__(self, panel: Panel) -> None:
        values, later = panel.values, panel.steps > 0
        low, high = (pick.reduceat(values, panel.first_rows) for pick in (np.fmin, np.fmax))
        varies = np.fmax.reduce(high) > np.fmin.reduce(low)
        changing = (high > low).any(axis=0)
        # With one step, or only static columns, those are all the readings that there are.
        self.static_only = not changing.any()
        self.fixed = np.flatnonzero(varies & ~changing & (not self.static_only))
        self.scaler = Standardizer.fit(self._raw_context(panel))
        table, names = self._table(panel), panel.feature_names + panel.static_names
        if self.static_only:
            changing = np.fmax.reduce(table) > np.fmin.reduce(table)
        self.proxies = [
            Proxy.of_values(names[j], j, table[:, j], later)
            for j in np.flatnonzero(changing).tolist()
        ]
        gaps = changing & np.isnan(table).any(axis=0) & (not self.static_only)
        self.proxies += [
            Proxy.of_flags(names[j], j, table[:, j]) for j in np.flatnonzero(gaps).tolist()
        ]
        self.proxies = [proxy for proxy in self.proxies if len(proxy.edges)]
        self.spare: list[Proxy] = []
        self.totals: list[int] = []
        if self.proxies:
            self.proxies, self.totals = _informative(self.proxies, table, self.bins(panel))

    def narrow(self, links: np.ndarray) -> None:
        """Keep the proxies that go with the decisions, by `links` (d,) in standard errors."""
        kept = links > max(thresholds.LEAST_LINK * links.max(), thresholds.CLEAR_Z)
        kept[np.argsort(-links, kind="stable")[: thresholds.FEWEST_KEPT]] = True
        self.spare = list(compress(self.proxies, ~kept))
        self.proxies = list(compress(self.proxies, kept))

    def bins(self, panel: Panel, proxies: list[Proxy] | None = None) -> np.ndarray:
        """Return each proxy's bin, or `MISSING`, shape (rows, d)."""
        table, later = self._table(panel), panel.steps > 0
        proxies = self.proxies if proxies is None else proxies
        bins = np.empty((len(table), len(proxies)), dtype=np.int8)
        for j, proxy in enumerate(proxies):
            bins[:, j] = proxy.bins(table, later)
        return bins

    def context(self, panel: Panel) -> np.ndarray:
        """Return the standardised static columns, with 0 where unknown, shape (n, c)."""
        return np.nan_to_num(self.scaler.transform(self._raw_context(panel))).clip(-5, 5)

    def _table(self, panel: Panel) -> np.ndarray:
        if not self.static_only:
            return panel.values
        table = np.hstack([panel.values, panel.static[panel.patients]])
        return np.where(panel.steps[:, None] > 0, np.nan, table)

    def _raw_context(self, panel: Panel) -> np.ndarray:
        if self.static_only:
            return np.empty((len(panel), 0))
        return np.hstack([panel.values[panel.first_rows][:, self.fixed], panel.static])


def normal_scores(shares: np.ndarray) -> np.ndarray:
    """Return the mean of a standard normal within each of the ordered bins (..., N_BINS)."""
    density = stats.norm.pdf(stats.norm.ppf(shares.cumsum(axis=-1).clip(0, 1)))
    return -np.diff(density, prepend=0) / np.where(shares > 0, shares, np.inf)


def look_up(table: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Return the entries of `table` (d, N_BINS, ...) at `bins` (rows, d), with NaN if missing."""
    found = table[np.arange(len(table)), bins]
    found[bins == MISSING] = np.nan
    return found


def _informative(
    proxies: list[Proxy], table: np.ndarray, bins: np.ndarray
) -> tuple[list[Proxy], list[int]]:
    """Return the proxies that have an error of their own and go with some other, and the totals."""
    scores = look_up(np.array([proxy.scores for proxy in proxies], dtype=np.float32), bins)
    flag = np.array([proxy.flag for proxy in proxies])
    correlation, counts = _correlations(scores)
    twins = (correlation**2 > thresholds.REDUNDANT_SHARE) & (counts > 10)
    kept = ~np.triu(twins, 1).any(axis=0)
    kept &= ~flag | (np.abs(correlation[:, ~flag]) > thresholds.TELLING_CORRELATION).any(axis=1)
    values = np.flatnonzero(kept & ~flag)
    raw = np.where(
        bins[:, values] == MISSING, np.nan, table[:, [proxies[j].column for j in values]]
    )
    totals = values[_totals(raw)]
    kept[totals] = False
    # A column that strays either way with the state shows it in its size, not in its sign.
    strength = np.maximum(np.abs(correlation), np.abs(_correlations(np.abs(scores))[0]))
    strength = (strength * np.sqrt(counts))[:, kept].max(axis=1, initial=0) * kept
    kept &= strength > thresholds.CLEAR_Z
    kept[np.argsort(-strength, kind="stable")[thresholds.MOST_PROXIES :]] = False
    return list(compress(proxies, kept)), [proxies[j].column for j in totals]


def _correlations(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlations (d, d) where both columns are known, 0 for a column with itself."""
    known = 0 * values + 1
    (products, counts), means = pairwise(values, values), pairwise(values, known)[0]
    spread = np.sqrt(np.maximum(pairwise(values**2, known)[0] - means**2, 1e-4))
    return (products - means * means.T) / (spread * spread.T) * (1 - np.eye(len(counts))), counts


def _totals(raw: np.ndarray) -> list[int]:
    """Return the columns of `raw` (rows, d) that are linear functions of the others."""
    known, complete = ~np.isnan(raw), np.ones(len(raw), dtype=bool)
    columns: list[int] = []
    for j in np.argsort(-known.sum(axis=0), kind="stable"):
        if np.sum(complete & known[:, j]) >= 3 * len(columns) + 10:
            complete &= known[:, j]
            columns.append(int(j))
    if len(columns) < 3:
        return []
    block = raw[complete][:, columns].astype(float)
    block -= block.mean(axis=0)
    block /= np.linalg.norm(block, axis=0) + 1e-300
    precision, totals = np.linalg.inv(block.T @ block + 1e-9 * np.eye(len(columns))), []
    # A total varies more than its items, so it is the column that the others explain best.
    while precision.diagonal().max() * (1 - thresholds.REDUNDANT_SHARE) > 1:
        j = precision.diagonal().argmax()
        precision -= np.outer(precision[j], precision[j] / precision[j, j])
        totals.append(columns[j])
    return totals


def sample_of(panel: Panel) -> Panel:
    """Return the first patients of a shuffled panel, up to `MOST_ROWS` rows."""
    return panel.take(np.flatnonzero(ragged.first_rows(panel.lengths) < thresholds.MOST_ROWS))
