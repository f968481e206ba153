"""The direct paths that VTD may use: summaries of a trajectory that never look ahead."""

from dataclasses import dataclass, replace
from itertools import chain, product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...nn.batching import Batch

TREATMENT_LAGS = 12
_MOST_CURVED = 2


@dataclass(frozen=True)
class Term:
    """Some columns of one series, summarised over the past, and perhaps multiplied by another.

    Attributes
    ----------
    source : str
        The series, of shape (n, T, width) in a batch.
    kernel : {"lag", "total", "mean", "change", "first", "sum"}
        The value `span` steps ago (0 before the first step); the total or the mean of the last
        `span` values, or of all if `span` is 0; the change over `span` steps; the first value; or
        the sum of the earlier values, each faded by the factor `span` for every step of age.
    span : float
    by : (str, int) or None
        A column of another series that multiplies the summary, or, if `inside`, the source.
    columns : tuple of int, or None for all
    curve : (float, float) or None
        The steepness and the middle of a tanh that the source first goes through.
    kept : bool
        Whether the term stays in a model whatever the evidence.
    """

    source: str
    kernel: str = "lag"
    span: float = 0
    by: tuple[str, int] | None = None
    inside: bool = False
    columns: tuple[int, ...] | None = None
    curve: tuple[float, float] | None = None
    kept: bool = False

    def evaluate(self, batch: Batch, coef: Tensor | None = None) -> Tensor:
        """Return the columns (n, T, width), or their combinations by `coef` (width, outputs)."""
        values = batch[self.source]
        values = values if self.columns is None else values[..., self.columns]
        if self.curve is not None:
            values = torch.tanh(self.curve[0] * (values - self.curve[1]))
        values = values if coef is None else values @ coef
        if self.by is None:
            return self._summarise(values)
        factor = batch[self.by[0]][..., self.by[1], None]
        return self._summarise(values * factor) if self.inside else self._summarise(values) * factor

    def _summarise(self, values: Tensor) -> Tensor:
        steps, span = values.shape[1], int(self.span)
        step = torch.arange(steps, device=values.device)
        match self.kernel:
            case "lag":
                return lagged(values, span)
            case "change":
                return values - values[:, (step - span).clamp(min=0)]
            case "first":
                return values[:, :1].expand(-1, steps, -1)
            case "total" | "mean":
                total, span = values.cumsum(dim=1), span or steps
                count = (step[:, None] + 1).clamp(max=span if self.kernel == "mean" else 1)
                return (total - lagged(total, span)) / count
        total, reach = lagged(values, 1), 1
        while reach < steps:
            total, reach = total + self.span**reach * lagged(total, reach), 2 * reach
        return total


LAST_CHART = Term("chart", span=1)


def lagged(values: Tensor, lag: int) -> Tensor:
    """Delay series (n, T, width) by `lag` steps, with zeros before them."""
    lag = min(lag, values.shape[1])
    return functional.pad(values[:, : values.shape[1] - lag], (0, 0, lag, 0)) if lag else values


@dataclass(frozen=True)
class Terms:
    """The columns of several terms, side by side."""

    terms: tuple[Term, ...]

    @classmethod
    def over(cls, terms: list[Term], batch: Batch) -> "Terms":
        """Spell out each term's columns, and leave out the terms that have none."""
        spelt = [
            replace(term, columns=tuple(range(batch[term.source].shape[2])))
            if term.columns is None
            else term
            for term in terms
        ]
        return cls(tuple(term for term in spelt if term.columns))

    @property
    def widths(self) -> list[int]:
        """The number of columns of each term."""
        return [len(term.columns or ()) for term in self.terms]

    @property
    def blocks(self) -> np.ndarray:
        """The term that each column belongs to, shape (p,)."""
        return np.repeat(np.arange(len(self.terms)), self.widths)

    @property
    def kept(self) -> np.ndarray:
        """Flags the columns that stay whatever the evidence, shape (p,)."""
        return np.repeat([term.kept for term in self.terms], self.widths).astype(bool)

    def columns_of(self, wanted: Term) -> np.ndarray:
        """Return the positions of whichever columns of the term `wanted` are here."""
        same = [replace(term, columns=None, kept=False) == wanted for term in self.terms]
        return np.flatnonzero(np.repeat(same, self.widths))

    def select(self, active: np.ndarray) -> "Terms":
        """Keep the columns at the sorted positions `active`."""
        columns = np.array([column for term in self.terms for column in term.columns or ()])
        chosen, block = columns[active], self.blocks[active]
        return Terms(
            tuple(
                replace(self.terms[b], columns=tuple(chosen[block == b].tolist()))
                for b in np.unique(block)
            )
        )

    def design(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Return the columns at all steps, (n, T, p), or at the flagged `rows`, (m, p)."""
        parts = chain([batch["chart"][..., :0]], (term.evaluate(batch) for term in self.terms))
        return torch.cat([part if rows is None else part[rows] for part in parts], dim=-1)

    def combine(self, batch: Batch, coef: Tensor) -> Tensor:
        """Return ``design(batch) @ coef`` for `coef` (p, outputs), without building the design."""
        total = coef.new_zeros(*batch["chart"].shape[:2], coef.shape[1])
        for term, part in zip(self.terms, coef.split(self.widths), strict=True):
            total = total + term.evaluate(batch, part)
        return total


def chart_terms(k: int, irregular: bool, direct: bool) -> list[Term]:
    """Return what may move a chart other than the hidden state. None reaches back two steps."""
    terms = [Term("one", kept=True), Term("early", columns=(0,), kept=True), Term("progress")]
    terms += [Term("context", by=("later", 0)), Term("context", by=("early", 0))]
    if direct:
        terms += [LAST_CHART, Term("treatment", span=1)]
        terms += [Term("chart", span=1, by=("treatment", j), inside=True) for j in range(k)]
        terms += [Term("context", span=1, by=("treatment", j), inside=True) for j in range(k)]
    if direct and irregular:
        terms += [
            Term(source, span=1, by=("log_gap", 0)) for source in ("chart", "treatment", "one")
        ]
    return terms


def habit_terms(treatment: int) -> list[Term]:
    """Return what a decision may follow other than charts and the hidden state."""
    return [
        Term("one", kept=True),
        Term("log_odds", columns=(treatment,), kept=True),
        Term("treatment", span=1, kept=True),
        Term("treatment", columns=tuple(range(treatment)), kept=True),
        *(Term("treatment", span=lag) for lag in (2, 3)),
        *(Term("treatment", "sum", fade) for fade in (1, 0.6)),
        Term("early"),
        Term("log_gap"),
        Term("context"),
    ]


def reading_terms(depth: int, sometimes_missing: tuple[int, ...]) -> list[Term]:
    """Return the ways in which a decision may follow the charts themselves."""
    terms = [Term("chart"), Term("scores")]
    terms += [Term(source, columns=sometimes_missing) for source in ("fresh", "missing")]
    terms += [Term("chart", span=lag) for lag in range(1, min(depth, 2) + 1)]
    if depth:
        terms += [Term("chart", "mean", 3), Term("chart", "mean"), Term("chart", "first")]
        terms += [Term("scores", span=lag) for lag in range(1, min(depth, 5) + 1)]
        terms += [Term("scores", "mean", span) for span in (0, 2, 3, 4, 5)]
        terms += [Term("scores", "total", span) for span in (2, 3, 4)]
        terms += [Term("scores", "change", span) for span in (1, 2, 3)]
        terms += [Term("scores", by=("early", step)) for step in (0, 1)]
    return terms


def outcome_terms(k: int, n_latent: int, depth: int, direct: bool, whole_path: bool) -> list[Term]:
    """Return what an outcome may follow. With `whole_path`, earlier hidden states count too."""
    terms = [Term("treatment", kept=True), Term("state", kept=True), Term("context")]
    terms += [Term("progress"), Term("early"), Term("log_gap"), Term("log_odds")]
    sources = ["state", "context", *(["chart"] if direct else [])]
    terms += [Term(source, by=("treatment", j)) for source in sources for j in range(k)]
    terms += [Term("treatment", by=("treatment", j), columns=tuple(range(j))) for j in range(k)]
    terms += [Term("state", by=("state", j), columns=tuple(range(j + 1))) for j in range(n_latent)]
    terms += [Term("chart")] if direct else []
    if depth:
        # Recent doses always count. Forcing in those of a long past would add mostly noise.
        recent = 1 if depth <= TREATMENT_LAGS else 0.85
        terms += [Term("treatment", "sum", fade, kept=fade == recent) for fade in (1, 0.85, 0.6)]
        terms += [Term("treatment", span=lag) for lag in range(1, min(depth, TREATMENT_LAGS) + 1)]
        terms += [Term("treatment", span=1, by=("treatment", j)) for j in range(k)]
        summed = sources if whole_path else sources[1:]
        terms += [
            Term(source, "sum", fade, by=("treatment", j), inside=True)
            for source in summed
            for fade in (1, 0.75)
            for j in range(k)
        ]
        terms += [Term("state", "mean"), Term("state", "first")] if whole_path else []
    if depth and direct:
        terms += [Term("chart", span=1), Term("chart", "mean"), Term("chart", "first")]
        terms += [Term("chart", "first", by=("dose", j)) for j in range(k)]
    return terms


def curved_modifiers(terms: Terms, coef: np.ndarray) -> list[Term]:
    """Return curves of the chart's strongest effect modifiers, alone and times the treatment."""
    curves = []
    for term, slopes in zip(terms.terms, np.split(coef, np.cumsum(terms.widths)), strict=False):
        if (term.source, term.kernel) == ("chart", "lag") and term.by:
            columns = np.array(term.columns)[np.argsort(-np.abs(slopes))[:_MOST_CURVED]]
            curves += [
                Term("chart", by=by, columns=tuple(sorted(columns.tolist())), curve=curve)
                for by in (term.by, None)
                for curve in product((1.0, 3.0, 12.0), np.linspace(-1, 1, 9).tolist())
            ]
    return curves
