"""The parametric models of one step, pooled over steps."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ...data import Panel
from ...data.cohort import Cohort
from ..fates import FEWEST_OUTCOMES, Fates
from ..selection import leading
from .covariates import fit_covariates, read_covariate_terms
from .equations import Equation, Fitter
from .memory import PAST_SCORES, Memory
from .personal import PersonalEquation, choose_personal
from .terms import Vocabulary, check_term_lists, outcome_candidates, treatment_candidates

_SIMULATED = ("chart", "chart lags", "mean", "exposure", "recent exposure", "score", *PAST_SCORES)


class ParametricModel:
    """Models of the treatment, the outcome, the end of follow-up and the next chart.

    Attributes
    ----------
    treatments : list of Equation
    outcome : Equation
    personal : PersonalEquation or None
        Takes the place of `outcome` where it applies.
    measured : Equation or None
        Whether a per-step outcome reaches the next chart; None if it always does.
    ends, final : Equation or None
        As in `Fates`, but not counting a time to event's own. None if there is no such end.
    covariates : list of Covariate
    """

    def __init__(
        self,
        cohort: Cohort,
        covariate_terms: Mapping[str, Sequence[str]] | None,
        treatment_terms: Sequence[str] | None,
        outcome_terms: Sequence[str] | None,
    ) -> None:
        self.schema = cohort.schema
        asked_lag = check_term_lists(covariate_terms, treatment_terms, outcome_terms)
        memory = self.memory = Memory(cohort, asked_lag)
        vocabulary, given = Vocabulary(cohort, memory), memory.slots["treatment"]
        wanted = read_covariate_terms(memory, vocabulary, covariate_terms or {})
        self._chosen = outcome_terms is not None
        self._terms = outcome_candidates(memory)
        if outcome_terms is not None:
            self._terms = vocabulary.read(outcome_terms, "outcome_terms", given[:0])
        terms = treatment_candidates(memory)
        if treatment_terms is not None:
            terms = vocabulary.read(treatment_terms, "treatment_terms", given)

        fates, panel = Fates.of(cohort), cohort.panel
        self.treatments: list[Equation] = []
        free = panel.steps >= self.schema.first_treated
        _, state = self._observe(cohort, fates.decides if self.schema.single_decision else free)
        fitter = Fitter(terms, state)
        kept = None if treatment_terms is not None else terms.single(given)
        self.treatments = [
            fitter.fit(state[slot], True, kept, terms.count(given[j:]) == 0)
            for j, slot in enumerate(given)
        ]
        self._fit_outcome(cohort, fates)
        self._fit_ending(cohort, fates)
        self.covariates = []
        if not self.schema.single_decision and panel.shape[1] > 1:
            _, state = self._observe(cohort, panel.steps > 0)
            self.covariates = fit_covariates(memory, vocabulary, wanted, panel, state)

    def score(self, state: np.ndarray) -> None:
        """Fill in each treatment's linear propensity score, given those before it."""
        for slot, equation in zip(self.memory.slots["score"], self.treatments, strict=False):
            state[slot] = equation.index(state)

    def _observe(self, cohort: Cohort, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return as many of the flagged rows as a fit can take, and their states."""
        rows, panel = leading(flags, self.memory.size), cohort.panel
        needed = np.arange(panel.patients[rows].max(initial=0) + 1)
        return rows, self.memory.observe(panel.take(needed), rows, self.score)

    def _kept(self) -> np.ndarray:
        """Flag the terms that stay in the models of what follows a decision.

        Each measure of treatment comes with the same measure of the propensity score. Without
        it, a weak confounder that the evidence drops would be taken for the treatment's effect.
        Where the last outcome is charted, it stands for the earlier treatments.
        """
        slots, column = self.memory.slots, self.memory.outcome_column
        kept = [slots["treatment"], slots["score"]]
        if column is None:
            kept += [slots[n] for n in ("dose", "total score", "recent dose", "recent score")]
        else:
            kept.append(slots["chart"][column])
        return self._terms.single(*kept) | self._chosen

    def _fit(self, cohort: Cohort, y: np.ndarray, binary: bool) -> Equation:
        """Fit what follows a decision and its outcome; y (rows,) is NaN where unknown."""
        rows, state = self._observe(cohort, ~np.isnan(y))
        if self.memory.outcome_column is not None:
            self.note_outcome(state, cohort.step_outcomes[rows])
        return Fitter(self._terms, state).fit(y[rows], binary, self._kept())

    def note_outcome(self, state: np.ndarray, outcome: np.ndarray) -> None:
        """Put a step's own outcomes (paths,) into states, for the models of what comes after."""
        standard = self.memory.features.outcome.transform(outcome)
        self.memory.view(state, "own outcome")[:] = np.nan_to_num(standard)

    def _fit_outcome(self, cohort: Cohort, fates: Fates) -> None:
        y = fates.outcome
        if np.count_nonzero(~np.isnan(y)) < FEWEST_OUTCOMES:
            y = fates.outcome_or_final
        rows, state = self._observe(cohort, ~np.isnan(y))
        fitter, binary = Fitter(self._terms, state), self.schema.binary
        self.outcome = fitter.fit(y[rows], binary, self._kept())
        self.personal: PersonalEquation | None = None
        if self.memory.outcome_column is not None and not binary and not self._chosen:
            patients = cohort.panel.patients[rows]
            self.personal = choose_personal(
                self.memory, self.outcome, fitter, self._kept(), state, y[rows], patients
            )

    def _fit_ending(self, cohort: Cohort, fates: Fates) -> None:
        self.ends = self.final = self.measured = None
        # An event and what competes with it have different causes, so each has its own model.
        event = (fates.outcome == 1) & self.schema.time_to_event
        ends, final = np.where(event, np.nan, [fates.ends, fates.final])
        if (ends == 1).any():
            self.ends = self._fit(cohort, ends, True)
            self.final = self._fit(cohort, final, self.schema.binary)
        charted = ~np.isnan(self.outcomes_after(cohort.panel))
        if self.memory.outcome_column is not None and not charted[fates.goes_on].all():
            rows, state = self._observe(cohort, fates.goes_on)
            fitter = Fitter(self._terms, state)
            self.measured = fitter.fit(charted[rows].astype(float), True, self._kept())

    def outcomes_after(self, panel: Panel) -> np.ndarray:
        """Return the outcome after each row as the next row's chart shows it, or NaN, (rows,)."""
        outcomes = np.roll(self.memory.charted_outcomes(panel), -1)
        outcomes[panel.last_rows] = np.nan
        return outcomes

    @cached_property
    def is_linear(self) -> bool:
        """Whether the expected outcome of a fixed plan follows from the expected charts alone."""
        if self.schema.binary or self.ends or self.measured:
            return False
        if self.personal is not None and self.personal.floor is not None:
            return False
        equations = [equation for c in self.covariates for equation in c.equations]
        simulated = np.concatenate([self.memory.slots[name].ravel() for name in _SIMULATED])
        return all(c.levels is None for c in self.covariates) and all(
            equation.terms.count(simulated).max(initial=0) <= 1
            for equation in [*equations, *self.treatments, self.outcome]
        )

    def start(self, panel: Panel, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the states at `rows`, and the mean and covariance of the personal effects."""
        if self.personal is None:
            state = self.memory.observe(panel, rows, self.score)
            return state, np.empty((0, len(rows))), np.empty((len(rows), 0, 0))
        state = self.memory.observe(panel, np.arange(len(panel.values)), self.score)
        beliefs = self.personal.beliefs(state, self.outcomes_after(panel), panel.lengths, rows)
        return state[:, rows], *beliefs

    def expect(self, state: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the outcome's mean and standard deviation under personal effects (q, paths)."""
        if self.personal is None:
            return self.outcome.mean(state), self.outcome.noise
        mean, spread = self.personal.predict(state, own)
        if (applies := self.personal.applies(state)).all():
            return mean, spread
        plain = self.outcome.mean(state)
        return np.where(applies, mean, plain), np.where(applies, spread, self.outcome.noise)

    def ending(self, state: np.ndarray, outcome: np.ndarray) -> np.ndarray:
        """Return ends and final, as in `Fates`, beside a step's expected outcomes: (2, paths)."""
        ends = final = np.zeros_like(outcome)
        if self.ends is not None and self.final is not None:
            ends, final = self.ends.mean(state), self.final.mean(state)
        if self.schema.time_to_event:
            other = (1 - outcome) * ends
            ends = outcome + other
            final = (outcome + other * final) / np.where(ends > 0, ends, 1)
        return np.stack([ends, final])

    def bounded(self, outcome: np.ndarray) -> np.ndarray:
        """Keep outcomes that are modelled as ratios from falling below 0."""
        is_ratio = self.personal is not None and self.personal.floor is not None
        return np.maximum(outcome, 0) if is_ratio else outcome

    def predict_factual(self, panel: Panel, rows: np.ndarray) -> np.ndarray:
        """Return the expected outcome after each of `rows`, from the whole chart so far."""
        state, own, _ = self.start(panel, rows)
        outcome = self.bounded(self.expect(state, own)[0])
        if self.final is None or self.schema.per_step:
            return outcome
        early = panel.steps[rows] < self.schema.n_steps - 1
        return np.where(early, self.final.mean(state), outcome)
