"""Models of one decision, each built from the terms that pay for themselves by BIC."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..data import ragged
from . import thresholds
from .record import CHANGE, NOW, RECENT, WINDOWS, Rows, Window, over_time, squares
from .regression import Fit, Selector, regress

SETTING, CURVATURE = "setting", "curvature"
_ROUNDS, _MOST_TERMS, _CUTS, _PAIRED = 6, 30, 100, 6


@dataclass(frozen=True, eq=False)
class Term:
    """A regressor: a column or a weighted sum of a source, perhaps cut, perhaps times another.

    Attributes
    ----------
    source : Window or str
        A window over the record, `SETTING` (static columns, time and past treatments) or
        `CURVATURE` (products of the state's coordinates).
    price : float
        What its fitted numbers cost in log marginal likelihood.
    imitates : bool
        Whether it is a fixed score of the proxies that may stand in for the state: the best such
        score, or a recorded total.
    """

    source: Window | str
    price: float
    column: int = -1
    cut: float | None = None
    weights: np.ndarray | None = None
    times: "Term | None" = None
    imitates: bool = False


@dataclass(frozen=True)
class Frame:
    """What all accounts of one coded treatment share.

    Attributes
    ----------
    column : int
        The coded treatment. Those before it count as already decided.
    first : int
        The step of the first decision.
    series : ndarray of int
        The columns of the record that are read.
    score : ndarray of shape (d,)
        The proxies' weights in the score that imitates the state.
    """

    column: int
    logistic: bool
    first: int
    series: np.ndarray
    score: np.ndarray


class Dictionary:
    """The values of terms at the rows `at` (m,)."""

    def __init__(self, frame: Frame, rows: Rows, at: np.ndarray) -> None:
        panel, self.frame, self.rows, self.at = rows.panel, frame, rows, at
        self.lengths, self.state = panel.lengths, rows.beliefs.mean[at]
        steps, past = panel.steps[at], rows.past[at]
        earlier = rows.given[at, : frame.column]
        self.base = np.column_stack([np.ones(len(at)), earlier, steps == frame.first, past[:, 0]])
        exposure = past[:, 1] / np.maximum(steps - frame.first, 1)[:, None]
        setting = [rows.context[panel.patients[at]], np.log1p(steps), past[:, 2], exposure]
        self._blocks: dict[Window | str, np.ndarray] = {SETTING: np.column_stack(setting)}

    @cached_property
    def record(self) -> np.ndarray:
        """The frame's series, and then the score that imitates the state, shape (rows, p + 1)."""
        rows, frame = self.rows, self.frame
        curves = ragged.carry_forward(rows.reader.model.curves(rows.panel), self.lengths)
        score = np.nan_to_num(curves, copy=False) @ frame.score[:, None].astype(np.float32)
        return np.hstack([rows.record[:, frame.series], score])

    def block(self, source: Window | str) -> np.ndarray:
        """Return all columns of a source, shape (m, c). In a window the last imitates the state."""
        if source not in self._blocks:
            self._blocks[source] = (
                squares(self.state)
                if isinstance(source, str)
                else over_time(self.record, self.lengths, source)[self.at]
            )
        return self._blocks[source]

    def values(self, term: Term) -> np.ndarray:
        """Return one term, shape (m,)."""

        def read(block: np.ndarray) -> np.ndarray:
            return block[:, term.column] if term.weights is None else block[:, :-1] @ term.weights

        if isinstance(term.source, str) or term.source in self._blocks:
            values = read(self.block(term.source))
        else:
            values = over_time(read(self.record)[:, None], self.lengths, term.source)[self.at, 0]
        values = values if term.cut is None else 1.0 * (values > term.cut)
        return values if term.times is None else values * self.values(term.times)

    def design(self, terms: list[Term], sees_state: bool) -> np.ndarray:
        """Return the base, the state if it is seen, and the terms, shape (m, p)."""
        state = self.state if sees_state else self.state[:, :0]
        return np.column_stack([self.base, state, *map(self.values, terms)])

    def pull(self, account: "Account") -> np.ndarray:
        """Return the state's own coefficients (k,) in an account that sees it."""
        return account.coef[self.base.shape[1] :][: self.state.shape[1]]


@dataclass(frozen=True)
class Account:
    """A fitted model of one coded treatment, with its log marginal likelihood as `evidence`."""

    terms: list[Term]
    sees_state: bool
    coef: np.ndarray
    dispersion: float
    evidence: float


class Search:
    """Forward selection, which takes the best offer of one source at a time."""

    def __init__(self, words: Dictionary, y: np.ndarray, weight: np.ndarray) -> None:
        self.words, self.y, self.weight = words, y, weight
        self.price = np.log(len(y)) / 2
        self.direction_price = (words.state.shape[1] - 1) * thresholds.COORDINATE_PRICE
        self.windows = WINDOWS if words.lengths.max() > 1 else (NOW,)
        self._ladders: dict[Window, list[tuple[np.ndarray, np.ndarray]]] = {}

    def extend(
        self,
        terms: list[Term],
        *,
        state: bool,
        record: bool = True,
        imitation: tuple[Window, ...] = WINDOWS,
    ) -> Account:
        """Return the best account that starts from `terms`, and may use what the flags name.

        `imitation` holds the windows in which a score may imitate the state.
        """
        terms = [
            term
            for term in terms
            if (state or term.source != CURVATURE)
            and (term.source in imitation or not term.imitates)
        ]
        X, fit = self._fit(terms, state)
        for _ in range(_ROUNDS):
            offers = self._offers(Selector(X, fit), terms, fit, state, record, imitation)
            gain, more = max(offers, key=lambda offer: offer[0])
            if gain <= 0:
                break
            terms = terms + more
            X, fit = self._fit(terms, state, fit.coef)
        kept = _worth_keeping(X, fit, [term.price for term in terms])
        if len(kept) < len(terms):
            terms = [terms[j] for j in kept]
            fit = self._fit(terms, state)[1]
        cost = sum(term.price for term in terms) + state * (self.price + self.direction_price)
        return Account(terms, state, fit.coef, fit.dispersion, fit.log_likelihood - cost)

    def _fit(
        self, terms: list[Term], state: bool, start: np.ndarray | None = None
    ) -> tuple[np.ndarray, Fit]:
        X = self.words.design(terms, state)
        return X, regress(X, self.y, self.weight, self.words.frame.logistic, start=start)

    def _offers(
        self,
        selector: Selector,
        terms: list[Term],
        fit: Fit,
        state: bool,
        record: bool,
        imitation: tuple[Window, ...],
    ) -> Iterator[tuple[float, list[Term]]]:
        """Yield (the gain in evidence, the terms to add)."""
        words, price = self.words, self.price

        def best_of(names: list[Term], block: np.ndarray | None = None) -> tuple[float, list[Term]]:
            if not names:
                return 0.0, []
            if block is None:
                block = np.column_stack([words.values(name) for name in names])
            chosen, gain = selector.choose(block, names[0].price, _MOST_TERMS)
            return gain, [names[j] for j in chosen]

        for source in (SETTING, CURVATURE)[: 1 + state]:
            block = words.block(source)
            yield best_of([Term(source, price, j) for j in range(block.shape[1])], block)
        if not record:
            return
        width = words.record.shape[1] - 1
        reader = words.rows.reader
        totals = np.flatnonzero(np.isin(reader.changing, reader.model.columns.totals))
        imitates = [*np.isin(words.frame.series, totals).tolist(), True]

        def allowed(window: Window) -> list[int]:
            # A recorded total's running score is a blend, as it would be without that column.
            usable = [window in RECENT] * width + [True]
            return [
                j
                for j, score in enumerate(imitates)
                if not score or (usable[j] and window in imitation)
            ]

        for window in self.windows:
            names = [Term(window, price, j, imitates=imitates[j]) for j in allowed(window)]
            block = words.block(window)
            yield best_of(names, block if len(names) > width else block[:, allowed(window)])
            if width > 1:
                blend = selector.blend(block[:, :-1])
                yield blend.gain, [Term(window, max(blend.price, price), weights=blend.weights)]
        for window in (NOW, CHANGE)[: len(self.windows)]:
            if window not in self._ladders:
                self._ladders[window] = [_ladder(series) for series in words.block(window).T]
            cuts = [(j, _best_cut(*self._ladders[window][j], fit)) for j in allowed(window)]
            # A cut-off is one more fitted number, but not a very precise one.
            steps = [Term(window, 1.5 * price, j, c, imitates=imitates[j]) for j, c in cuts if c]
            yield best_of(steps)
        leading = [t for t in terms if not isinstance(t.source, str) and not t.times][:_PAIRED]
        yield best_of(
            [
                replace(one, price=price, times=other, imitates=one.imitates or other.imitates)
                for i, one in enumerate(leading)
                for other in leading[i:]
            ]
        )


def _worth_keeping(X: np.ndarray, fit: Fit, prices: list[float]) -> list[int]:
    """Return which of the last columns of X still pay their `prices`, by backward elimination."""
    coef, fixed = fit.coef, X.shape[1] - len(prices)
    covariance = np.linalg.inv((X.T * fit.curvature) @ X + 1e-3 * np.eye(len(coef)))
    kept = list(range(fixed, len(coef)))
    while kept:
        worth = [coef[j] ** 2 / (2 * covariance[j, j]) - prices[j - fixed] for j in kept]
        if min(worth) > 0:
            break
        j = kept.pop(int(np.argmin(worth)))
        coef = coef - covariance[j] * coef[j] / covariance[j, j]
        covariance = covariance - np.outer(covariance[j], covariance[j] / covariance[j, j])
    return [j - fixed for j in kept]


def _ladder(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the possible cut-offs of a series, and how many of them each value exceeds."""
    levels = np.unique(np.sort(series)[np.linspace(0, len(series) - 1, _CUTS).astype(int)])
    cuts = (levels[1:] + levels[:-1]) / 2
    return cuts, np.searchsorted(cuts, series)


def _best_cut(cuts: np.ndarray, ranks: np.ndarray, fit: Fit) -> float | None:
    """Return the cut-off at which the residuals differ most, if by two standard errors."""
    if len(cuts) < 2:
        return None
    slope, below = (
        np.bincount(ranks, part, len(cuts) + 1).cumsum() for part in (fit.residual, fit.curvature)
    )
    share = below[:-1] / (below[-1] + 1e-12)
    gain = (slope[:-1] - share * slope[-1]) ** 2 / (below[-1] * share * (1 - share) + 1)
    return float(cuts[gain.argmax()]) if gain.max() > 4 else None


def frame_of(rows: Rows, at: np.ndarray, column: int, weight: np.ndarray) -> Frame:
    """Return the frame of a coded treatment that is decided at the rows `at`."""
    model, y, p = rows.reader.model, rows.given[at, column], rows.record.shape[1]
    first, logistic = int(rows.panel.steps[at].min()), not model.coding.dose[column]
    frame = Frame(column, logistic, first, np.arange(p), np.zeros(len(model.loadings)))
    words = Dictionary(frame, rows, at)
    pull = regress(words.design([], True), y, weight, logistic).coef[words.base.shape[1] :]
    if p > thresholds.MOST_SERIES:
        residual, record = regress(words.base, y, weight, logistic).residual, rows.record[at]
        links = [
            np.abs(residual @ part) / (part.std(axis=0) + 1e-9) for part in (record, abs(record))
        ]
        series = np.argsort(-np.maximum(*links), kind="stable")[: thresholds.MOST_SERIES]
        frame = replace(frame, series=np.sort(series))
    return replace(frame, score=model.score_weights(pull))
