"""The one skorch network through which every neural estimator is trained."""

import copy
import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import Callback, LRScheduler
from skorch.helper import predefined_split
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR

from ..runtime.progress import progress
from .batching import Batch, BatchIterator, Sequences
from .noise import build_module, seeded

# The numeric parameters that `train` reads from an estimator, for its `_ranges`.
TRAINING_RANGES: dict[str, tuple[type, float]] = {
    "max_epochs": (Integral, 0),
    "patience": (Integral, 1),
    "batch_size": (Integral, 1),
    "lr": (Real, 0),
}
VALIDATION_SHARE = 0.15
_MAX_GRADIENT_NORM, _WARM_UP = 20.0, 0.15


class DivergenceError(FloatingPointError):
    """Training gave a loss that is not finite."""


class _Finished(Exception):
    """Ends training early. skorch's own signal for that is the one that Ctrl-C sends."""


class KeepBest(Callback):
    """Stop when the held-out loss no longer falls, and restore the best weights.

    The untrained weights count as epoch 0, with `handicap` added to their loss. An epoch is better
    only by more than `min_gain`.
    """

    def __init__(self, patience: int, min_gain: float, verbose: bool, handicap: float = 0) -> None:
        self.patience, self.min_gain, self.verbose = patience, min_gain, verbose
        self.handicap = handicap

    def on_train_begin(self, net: "SequenceNet", **_: Any) -> None:
        self.best_loss_, self.weights_ = math.inf, None
        self.bar_ = progress(None, "Training, by epoch", net.max_epochs, verbose=self.verbose)

    def on_epoch_begin(self, net: "SequenceNet", dataset_valid: Any = None, **_: Any) -> None:
        if self.weights_ is None:
            batches = net.get_iterator(dataset_valid)
            total = sum(float(net.validation_step(b)["loss"]) * len(b[1]) for b in batches)
            self._remember(net, total / len(dataset_valid) + self.handicap, 0)

    def on_epoch_end(self, net: "SequenceNet", **_: Any) -> None:
        epoch, loss = len(net.history), net.history[-1, "valid_loss"]
        if not math.isfinite(loss + net.history[-1, "train_loss"]):
            raise DivergenceError(
                f"Training diverged in epoch {epoch}: the loss is not finite. "
                f"Lower lr, now {net.lr:g}."
            )
        self.bar_.set_postfix(held_out_loss=f"{loss:.4g}", refresh=False)
        self.bar_.update()
        if loss < self.best_loss_ - self.min_gain:
            self._remember(net, loss, epoch)
        elif epoch - net.best_epoch_ >= self.patience:
            raise _Finished

    def on_train_end(self, net: "SequenceNet", **_: Any) -> None:
        self.bar_.close()
        if self.weights_ is not None:
            net.module_.load_state_dict(self.weights_)
        del self.bar_, self.weights_

    def _remember(self, net: "SequenceNet", loss: float, epoch: int) -> None:
        self.best_loss_, net.best_epoch_ = loss, epoch
        self.weights_ = copy.deepcopy(net.module_.state_dict())


class SequenceNet(NeuralNet):
    """Trains a module whose ``forward(batch)`` returns each patient's loss, shape (batch,).

    Attributes
    ----------
    best_epoch_ : int
        The epoch whose weights the module holds; 0 if none improved on the start.
    """

    best_epoch_: int

    def infer(self, x: Batch, **_: Any) -> Tensor:
        batch = {name: values.to(self.device) for name, values in x.items()}
        return self.module_(batch) * batch.get("sample_weight", 1.0)

    def get_loss(self, y_pred: Tensor, *_: Any, **__: Any) -> Tensor:
        return y_pred.mean()

    def train_step_single(self, batch: Any, **fit_params: Any) -> dict[str, Tensor]:
        self.module_.train()
        losses = self.infer(batch[0])
        # Patients of a rare length make a small batch, and must not count for more because of it.
        (losses.sum() / self.batch_size).backward()
        nn.utils.clip_grad_norm_(self.module_.parameters(), _MAX_GRADIENT_NORM)
        return {"loss": losses.mean(), "y_pred": losses}

    def partial_fit(self, X: Sequences, y: None = None, *_: Any, **__: Any) -> "SequenceNet":
        # The base class swallows Ctrl-C here, and would return a half-trained network.
        self.notify("on_train_begin", X=X, y=y)
        try:
            self.fit_loop(X, y)
        except _Finished:
            pass
        finally:
            self.notify("on_train_end", X=X, y=y)
        return self


def check_device(device: Any) -> torch.device:
    """Return the device that `device` names, if this machine has it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"device={device!r} cannot be used here: {error}") from error


def validation_cut(clusters: np.ndarray) -> int:
    """Return where the held-out patients begin, given clusters (n,) that stand together."""
    borders = np.flatnonzero(np.diff(clusters)) + 1
    if not len(borders):
        raise ValueError("A network needs at least two patients or clusters: one is held out.")
    return int(borders[np.abs(borders - (1 - VALIDATION_SHARE) * len(clusters)).argmin()])


def train(
    build: Callable[[], nn.Module],
    data: Sequences,
    settings: Any,
    seed: int,
    min_gain: float = 0.0,
    clusters: np.ndarray | None = None,
    warm: bool = False,
) -> SequenceNet:
    """Train a module with early stopping, and return the net with the module on the CPU.

    Parameters
    ----------
    build : callable
        Returns the untrained module. While training it may draw only through `nn.noise`.
    data : Sequences
        In random order: its last patients are held out. Sampling weights, with mean 1, go in
        ``by_patient["sample_weight"]``.
    settings : estimator
        With ``max_epochs``, ``patience``, ``batch_size``, ``lr``, ``device`` and ``verbose``.
    seed : int
    min_gain : float
        The fall in held-out loss a patient that counts as an improvement.
    clusters : ndarray of shape (n,), optional
        A cluster's patients stand together, and are held out together.
    warm : bool
        Whether the module starts from values fitted to all of `data`. The learning rate then rises
        gently, and falls to 0 so that the weights settle.
    """
    device = check_device(settings.device)
    cut = validation_cut(np.arange(len(data)) if clusters is None else clusters)
    training, schedules = data.subset(slice(cut)), []
    if warm:
        updates = settings.max_epochs * len(training.split(settings.batch_size))
        cycle = {"total_steps": updates + 1, "pct_start": _WARM_UP, "cycle_momentum": False}
        schedules.append(LRScheduler(OneCycleLR, step_every="batch", max_lr=settings.lr, **cycle))
    with seeded(seed), torch.enable_grad():
        module = build_module(build).float()
        # A warm start has seen the held-out patients, which flatters it by at most this, as in AIC.
        optimism = warm * sum(weights.numel() for weights in module.parameters()) / len(data)
        net = SequenceNet(
            module,
            criterion=nn.Identity,
            optimizer=torch.optim.Adam,
            optimizer__fused=True,
            lr=settings.lr,
            max_epochs=settings.max_epochs,
            batch_size=settings.batch_size,
            iterator_train=BatchIterator,
            iterator_train__seed=seed,
            iterator_valid=BatchIterator,
            iterator_valid__batch_size=4 * settings.batch_size,
            train_split=predefined_split(data.subset(slice(cut, None))),
            callbacks=[
                KeepBest(settings.patience, min_gain, settings.verbose, optimism),
                *schedules,
            ],
            device=device,
            verbose=0,
        )
        net.best_epoch_ = 0
        net.fit(training)
    # Nothing that stays may hold patient data or tensors on a GPU. A batch can be one patient.
    net.train_split, net.device = None, "cpu"
    for epoch in net.history:
        epoch["batches"].clear()
    net.optimizer_.state.clear()
    net.module_.zero_grad()
    net.module_.to("cpu").eval()
    return net
