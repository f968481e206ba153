"""Fit the state-space model to a cohort, and filter histories with it."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..data import Panel, ragged
from ..data.cohort import Cohort
from ..families import Family
from ..features.matrices import pairwise
from ..nn.batching import Sequences
from ..nn.net import SequenceNet, train
from . import thresholds
from .columns import Columns, look_up, sample_of
from .networks import StateSpaceVAE
from .start import Start, find_start

_FILTERED_AT_ONCE = 1024


@dataclass(frozen=True)
class Beliefs:
    """What the history through each row says, before that row's decision.

    Attributes
    ----------
    mean, covariance : ndarray of shape (rows, k) and (rows, k, k)
        The filtered distribution of the state.
    total, link : ndarray of shape (rows, k) and (rows, k, k)
        The mean of the sum of the earlier states, and its covariance with the state.
    """

    mean: np.ndarray
    covariance: np.ndarray
    total: np.ndarray
    link: np.ndarray


class TreatmentCoding:
    """Treatments of any family as regressors: flags for levels, and doses in standard units.

    `owners` (q,) names each regressor's treatment, and `dose` (q,) flags those of doses.
    """

    def __init__(self, families: tuple[Family, ...], treatments: np.ndarray) -> None:
        self.families = families
        dose = np.array([family.support is None for family in families])
        self.centre = np.where(dose, treatments.mean(axis=0), 0)
        self.scale = np.where(dose, treatments.std(axis=0) + 1e-12, 1)
        widths = [family.regressors(np.zeros(1)).shape[1] for family in families]
        self.owners = np.repeat(np.arange(len(families)), widths)
        self.dose = dose[self.owners]

    def __call__(self, treatments: np.ndarray) -> np.ndarray:
        """Map (m, treatments) to (m, q)."""
        columns = ((treatments - self.centre) / self.scale).T
        return np.hstack([f.regressors(c) for f, c in zip(self.families, columns, strict=True)])


class StateSpaceModel:
    """The hidden state that a cohort's covariates have in common. Treatments are inputs to it.

    Parameters
    ----------
    cohort : Cohort
        Shuffled.
    settings : VTD
    seed : int

    Attributes
    ----------
    columns : Columns
    coding : TreatmentCoding
    net : SequenceNet or None
        None if the covariates share no state.
    """

    def __init__(self, cohort: Cohort, settings: Any, seed: int) -> None:
        sample = sample_of(cohort.panel)
        self.columns, self.time_aware = Columns(sample), settings.time_aware
        self.coding = TreatmentCoding(cohort.schema.treatment_families, cohort.treatments)
        self.net: SequenceNet | None = None
        if not self.columns.proxies or not settings.n_latent:
            return

        def start_with(most_factors: int) -> Start:
            data = self.columns.proxies, self._rows(sample), sample.lengths
            return find_start(*data, most_factors, settings.max_epochs > 0, settings.direct_paths)

        start = start_with(settings.n_latent + 1)
        if start.loadings.shape[1] > settings.n_latent:
            self.columns.narrow(self._links(cohort, sample, start.curves))
            start = start_with(settings.n_latent)
        if not start.loadings.shape[1]:
            return
        panel = cohort.panel
        first = np.flatnonzero(panel.steps % thresholds.WINDOW == 0)
        lengths, patients = np.diff(first, append=len(panel.steps)), panel.patients[first]
        data = Sequences(lengths, self._rows(panel), {"sample_weight": cohort.weights[patients]})
        size = min(settings.batch_size, -(-len(data) // thresholds.LEAST_BATCHES))
        share = min(thresholds.ROWS_AN_EPOCH / len(panel.steps), 1)
        epochs = min(settings.max_epochs, max(round(share * settings.max_epochs), 1))
        schedule = settings.get_params(deep=False) | {"batch_size": size, "max_epochs": epochs}
        sizes = settings.width, settings.n_heads, settings.n_layers
        self.net = train(
            lambda: StateSpaceVAE(start, len(panel.steps), settings.direct_paths, *sizes),
            data,
            SimpleNamespace(**schedule),
            seed,
            clusters=cohort.clusters[patients],
            warm=True,
        )

    def _links(self, cohort: Cohort, sample: Panel, curves: np.ndarray) -> np.ndarray:
        """Return by how many standard errors each proxy goes with the decisions, shape (d,)."""
        decides = cohort.status.decides[: len(sample.values)]
        decides = decides & (
            cohort.schema.single_decision | (sample.steps >= cohort.schema.first_treated)
        )
        given = self.coding(cohort.treatments[: len(decides)])
        last = ragged.previous(given, sample.lengths, 0.0)
        known = np.column_stack([np.ones(len(last)), sample.steps > 0, last])[decides]
        fresh = given[decides] - known @ np.linalg.lstsq(known, given[decides])[0]
        values = look_up(curves, self.columns.bins(sample))[decides]
        links, counts = pairwise(values, fresh / (fresh.std(axis=0) + 1e-6))
        return np.abs(links * np.sqrt(counts)).max(axis=1)

    @property
    def loadings(self) -> np.ndarray:
        """How the state moves each proxy's standardised curve, shape (d, k)."""
        if self.net is None:
            return np.empty((0, 0))
        return self.net.module_.decoder.loadings().detach().numpy().astype(float)

    @torch.no_grad()
    def curves(self, panel: Panel) -> np.ndarray:
        """Return each proxy through its learned curve, or NaN if not measured, shape (rows, d)."""
        if self.net is None:
            return np.empty((len(panel.values), 0), dtype=np.float32)
        return look_up(self.net.module_.decoder.curves()[0].numpy(), self.columns.bins(panel))

    def score_weights(self, direction: np.ndarray) -> np.ndarray:
        """Return the weights (d,) of the curves in one step's best guess of a direction (k,)."""
        if self.net is None:
            return np.empty(0)
        weighted = self.loadings / self.net.module_.decoder.noise()[:, 1:].detach().numpy()
        precision = weighted.T @ self.loadings + np.eye(len(direction))
        return weighted @ np.linalg.solve(precision, direction)

    def passing_effect(self) -> np.ndarray:
        """Return the part (q, k) of the treatments' direct paths that is really in the state.

        A shift of all proxies in proportion to their loadings fits as well in either place. The
        state takes what leaves the fewest direct paths: the least absolute deviations.
        """
        assert self.net is not None
        paths, shifts = self.net.module_.decoder.paths[:, 2:].detach().numpy().T, []
        for path in paths:
            weight = np.ones(len(path))
            for _ in range(30):
                shift = np.linalg.lstsq(self.loadings * weight[:, None], path * weight)[0]
                weight = (np.abs(path - self.loadings @ shift) + 1e-3) ** -0.5
            shifts.append(shift)
        return np.array(shifts)

    def filter(self, panel: Panel) -> Beliefs:
        """Return the beliefs at every row of an encoded panel."""
        return Beliefs(**self.inspect(panel, ("mean", "covariance", "total", "link")))

    @torch.no_grad()
    def inspect(self, panel: Panel, names: tuple[str, ...]) -> dict[str, np.ndarray]:
        """Return arrays (rows, ...) for an encoded panel: fields of `Beliefs`, or any of these.

        ``"predicted"`` and ``"predicted_covariance"`` describe the state before the row's own
        covariates, and ``"transition"`` is the matrix that led there. ``"errors"`` are each proxy's
        standardised innovation, and ``"bound"`` is the variational bound on the log-likelihood of
        the row's proxies, given the rows before.
        """
        k, d = self.loadings.shape[1], len(self.columns.proxies)
        shapes = dict.fromkeys(("mean", "total", "predicted"), (k,)) | {"errors": (d,), "bound": ()}
        results = {
            name: np.zeros((len(panel.values), *shapes.get(name, (k, k))), dtype=np.float32)
            for name in names
        }
        if "bound" in names:
            apart = self.columns.spare + self.columns.proxies * (self.net is None)
            shares = np.log(np.reshape([p.shares for p in apart], (-1, thresholds.N_BINS)) + 1e-30)
            results["bound"] += np.nansum(look_up(shares, self.columns.bins(panel, apart)), axis=1)
        if self.net is None:
            if d and "errors" in names:
                scores = np.array([proxy.scores for proxy in self.columns.proxies])
                results["errors"] = look_up(scores, self.columns.bins(panel))
            return results
        # In double precision, so that an answer does not depend on who else is in the batch.
        module = copy.deepcopy(self.net.module_).double()
        for part in ragged.chunks(panel.lengths * (d + 8)):
            some = panel.take(np.arange(part.start, part.stop))
            data = Sequences(some.lengths, self._rows(some), dtype=torch.float64)
            starts = data.starts + int(panel.first_rows[part.start])
            for patients in data.split(_FILTERED_AT_ONCE):
                batch = data.batch(patients)
                batch_results, present = module.infer(batch, names), batch["present"].T
                places = (starts[patients] + torch.arange(len(present))[:, None])[present].numpy()
                for name, result in results.items():
                    result[places] += batch_results[name][..., present].movedim(-1, 0).numpy()
        return results

    def _rows(self, panel: Panel) -> dict[str, np.ndarray]:
        assert panel.treatments is not None
        given = ragged.previous(self.coding(panel.treatments), panel.lengths, 0.0)
        gaps = np.ones(len(given))
        if self.time_aware and panel.times is not None:
            gaps = np.where(panel.steps > 0, panel.gaps, 1.0).clip(*thresholds.GAPS)
        return {
            "bins": self.columns.bins(panel),
            "context": self.columns.context(panel)[panel.patients],
            "given": given,
            "given_before": ragged.previous(given, panel.lengths, 0.0),
            "opening": 1.0 * (panel.steps == 0),
            "gap": gaps,
        }
