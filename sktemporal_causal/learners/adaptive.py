"""The default regression: a mean or a line where that is enough, then splines, products, trees."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from ..features.design import Design, distinct_columns
from ..features.matrices import Matrix
from .boosting import Boosting, boost
from .linear import LinearFit, fit_linear
from .search import Block, Search, spline
from .terms import FIRST_HINT, INDEX, Factor, Scaling, Term, Variables

# Blocks are fitted whole, in order, while they fit this many columns. The rest are searched, which
# keeps the cost in proportion to the width.
_MOST_WHOLE_COLUMNS, _MOST_WHOLE_PRODUCTS = 200, 100
_MOST_CURVED, _MOST_PAIRED, _MOST_BOOSTED = 300, 48, 30
_LEAST_ROWS_TO_CURVE, _LEAST_ROWS_TO_BOOST = 100, 600
# Share of the variance below which what a fit leaves is not worth modelling.
_NEGLIGIBLE_SHARE = 2e-3
_MOST_SEARCHES = 3
# A hint was not picked from among others, so it pays nothing for having been chosen.
_HINT_PRICE = -np.inf


@dataclass(frozen=True)
class AdaptiveRegression:
    """A regression on a history and its treatments, as flexible as the evidence allowed.

    The treatments and the design's kept columns are always in it, unshrunk. Every other term has a
    ridge penalty, of its own or of its block, that the marginal likelihood chooses. So a mean and a
    small linear model are among the candidates, and win where the data say no more.

    Attributes
    ----------
    terms : list of Term
        Those in use. With `boosting`, its prediction is one more column.
    linear : LinearFit
    """

    scaling: Scaling
    terms: list[Term]
    linear: LinearFit
    boosting: Boosting | None = None

    def columns(
        self, design: Design, treatments: np.ndarray, boosted: np.ndarray | None = None
    ) -> Matrix:
        """Evaluate the terms, shape (m, coefficients). `boosted` (m,) stands for the trees."""
        if self.boosting is not None and boosted is None:
            boosted = self.boosting.predict(design.values)
        return Variables(design, treatments, self.scaling).matrix(self.terms, boosted)

    def index(self, columns: Matrix) -> np.ndarray:
        """Return the linear predictor (m,) of `columns`."""
        return columns @ self.linear.coef + self.linear.intercept

    def slopes(self, p: int, treatment: int | None = None) -> np.ndarray:
        """Return the slopes (p,) on the design's columns, or those of a treatment's effect."""
        slopes, by = np.zeros(p), () if treatment is None else (Factor(p + treatment),)
        for (first, *rest), coef in zip(self.terms, self.linear.coef, strict=False):
            if tuple(rest) == by and first.shape == "linear" and first.variable < p:
                columns, parts = self.scaling.combinations.get(first.variable, (first.variable, 1))
                slopes[columns] += coef * parts / self.scaling.spread[columns]
        return slopes

    def predict(self, design: Design, treatments: np.ndarray) -> np.ndarray:
        """Return the mean outcome for histories (m, p) and treatments (m, q), shape (m,)."""
        return self.linear.mean(self.index(self.columns(design, treatments)))


def fit_adaptive(
    design: Design,
    treatments: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    logistic: bool,
    groups: np.ndarray | None = None,
) -> tuple[AdaptiveRegression, np.ndarray | None]:
    """Fit y (m,), and return the regression with its trees' held-out predictions, if it has any.

    Rows that share one of the `groups` (m,) stay on one side of the trees' split.
    """
    fit = _Fit(design, treatments, y, weight, logistic)
    plain, linear_residual = fit.linear.evidence, fit.residual
    for _ in range(_MOST_SEARCHES):
        before = fit.residual.var()
        if before <= _NEGLIGIBLE_SHARE * y.var() or not np.ptp(y) or not fit.search():
            break
        if fit.residual.var() > 0.98 * before:
            break
    model = fit.model()
    # Splines cover what is additive, so trees are tried only once variables are seen to interact.
    interacts = any(sum(0 <= f.variable < fit.p for f in term) > 1 for term in fit.terms)
    if not interacts or fit.linear.evidence < plain + 10 or len(y) < _LEAST_ROWS_TO_BOOST:
        return model, None
    ranks = np.arange(len(y)) if groups is None else np.unique(groups, return_inverse=True)[1]
    columns = fit.used()[:_MOST_BOOSTED]
    if not (ranks.any() and len(columns)) or not (
        found := boost(
            design.values, columns, linear_residual, fit.residual, weight, ranks % 2 == 0
        )
    ):
        return model, None
    fit.solve(found[1])
    return replace(fit.model(), boosting=found[0]), found[1]


class _Fit:
    """A regression under construction: the blocks on offer, and the fit that they gave."""

    def __init__(
        self,
        design: Design,
        treatments: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        logistic: bool,
    ) -> None:
        self.design, self.y, self.weight, self.logistic = design, y, weight, logistic
        self.p = design.values.shape[1]
        self.variables = Variables(design, treatments, Scaling.fit(design, treatments))
        given = [Factor(self.p + int(j)) for j in distinct_columns(treatments)]
        varying = design.distinct
        self.modifiers = varying[design.modifiers[varying]]
        self.kept: list[Term] = [(a,) for a in given]
        self.kept += [(Factor(int(j)),) for j in varying[design.kept[varying]]]
        self.multipliers: list[Term] = [(a,) for a in given]
        self.blocks = [Block(((a, b),)) for a, b in combinations(given, 2)]
        for a in given:
            if len(basis := spline(a.variable, self.variables[a], ("hinge",))) > 1:
                self.blocks.append(Block(tuple((factor,) for factor in basis)))
                self.multipliers += [(f,) for f in basis if f.shape in ("step", "valley")]
        for a in given if design.hints is not None else ():
            hint = Factor(FIRST_HINT - (j := a.variable - self.p))
            if self.variables.combine(hint.variable, design.hints[j]):  # type: ignore[index]
                self.blocks += [Block((term,), _HINT_PRICE) for term in ((hint, a), (hint,))]
        whole = self._offer(varying[~design.kept[varying]], [()], _MOST_WHOLE_COLUMNS)
        whole &= self._offer(self.modifiers, [(a,) for a in given], _MOST_WHOLE_PRODUCTS)
        self.searched = varying[:0] if whole and len(self.multipliers) == len(given) else varying
        self.solve()

    def _offer(self, columns: np.ndarray, multipliers: list[Term], room: int) -> bool:
        """Offer the blocks of `columns` times each multiplier, and tell whether all had room."""
        blocks, whole = self.design.blocks[columns], True
        for block in np.unique(blocks):
            factors = [Factor(j) for j in columns[blocks == block].tolist()]
            if (size := len(factors) * len(multipliers)) > room:
                whole = False
                continue
            room -= size
            self.blocks += [Block(tuple((f, *by) for f in factors)) for by in multipliers]
        return whole

    def solve(self, boosted: np.ndarray | None = None) -> None:
        """Choose among the terms on offer by their evidence."""
        offers = dict.fromkeys(self.kept, (-1, 0.0))
        for number, block in enumerate(self.blocks):
            offers |= {term: (number, block.price) for term in block.terms if term not in offers}
        self.terms, X = list(offers), self.variables.matrix(list(offers), boosted)
        described = [*offers.values(), *[(-1, 0.0)] * (boosted is not None)]
        numbers, prices = np.reshape(described, (-1, 2)).T
        self.linear = fit_linear(
            X,
            self.y,
            numbers,
            kept=numbers == -1,
            weight=self.weight,
            logistic=self.logistic,
            surcharge=prices,
        )
        self.residual = self.y - self.linear.predict(X)

    def model(self) -> AdaptiveRegression:
        """Return the fit, with only the terms that it uses."""
        terms = [self.terms[j] for j in self.linear.active if j < len(self.terms)]
        linear = replace(self.linear, active=np.arange(len(self.linear.active)))
        return AdaptiveRegression(self.variables.scaling, terms, linear)

    def used(self) -> np.ndarray:
        """Return the design's columns that the fit uses, those of the largest terms first."""
        terms = self.model().terms
        order = np.argsort(-np.abs(self.linear.coef[: len(terms)]), kind="stable")
        found = (f.variable for j in order for f in terms[j] if 0 <= f.variable < self.p)
        return np.array(list(dict.fromkeys(found)), dtype=int)

    def search(self) -> bool:
        """Offer what the residuals ask for and fit again, or tell that they ask for nothing."""
        search, found = Search(self.variables, self.multipliers, self.residual * self.weight), []
        if len(self.searched):
            found += search.columns(self.searched, self.design.modifiers[self.searched])
        if len(self.y) >= _LEAST_ROWS_TO_CURVE:
            columns = np.array([*dict.fromkeys([*self.used(), *self.modifiers])], dtype=int)
            curved = columns[:_MOST_CURVED]
            if self._has_index():
                curved = np.append(INDEX, curved)
                found += [Block(((Factor(INDEX), *by),)) for by in self._modified_by_index(search)]
            if len(columns):
                found += search.curves(curved) + search.products(columns[:_MOST_PAIRED])
        offered = set(self.terms)
        found = [block for block in found if not offered.issuperset(block.terms)]
        if found:
            self.blocks += found
            self.solve()
        return bool(found)

    def _modified_by_index(self, search: Search) -> list[Term]:
        found = search.columns(np.array([INDEX]), np.array([True]))
        return [block.terms[0][1:] for block in found if block.terms[0][1:]]

    def _has_index(self) -> bool:
        """Make the present linear predictor a variable, unless it has one or is a single column."""
        if INDEX in self.variables.scaling.combinations:
            return True
        slopes = self.model().slopes(self.p)
        return int(np.count_nonzero(slopes)) > 1 and self.variables.combine(INDEX, slopes)
