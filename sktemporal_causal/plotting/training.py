"""The learning curves of a neural estimator."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .base import GUIDE, Display, add_legend, whole_numbers


@dataclass(eq=False)
class TrainingCurveDisplay(Display):
    """The loss on training and on held-out patients, by epoch.

    Parameters
    ----------
    train_loss, valid_loss : ndarray of shape (epochs,)
    best_epoch : int
        The epoch whose weights were kept; 0 if none improved on the start.
    """

    train_loss: np.ndarray
    valid_loss: np.ndarray
    best_epoch: int

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw the history of a neural estimator, or of a pipeline or search that ends in one."""
        check_is_fitted(estimator)
        model = getattr(estimator, "best_estimator_", estimator)
        if isinstance(model, Pipeline):
            return cls.from_estimator(model[-1], ax=ax)
        net = getattr(model, "net_", None)
        if net is None or not len(net.history):
            raise ValueError(f"This {type(model).__name__} trained no network, so it has no curve.")
        train, valid = (np.array(net.history[:, name]) for name in ("train_loss", "valid_loss"))
        return cls(train, valid, net.best_epoch_).plot(ax)

    def _draw(self, ax: Any) -> None:
        epochs = np.arange(1, len(self.train_loss) + 1)
        kept = f"kept: epoch {self.best_epoch}" if self.best_epoch else "kept: the start"
        entries = [
            (ax.plot(epochs, self.train_loss, ".-")[0], "training"),
            (ax.plot(epochs, self.valid_loss, ".-")[0], "held out"),
            (ax.axvline(self.best_epoch, linestyle="--", **GUIDE), kept),
        ]
        ax.set(xlabel="Epoch", ylabel="Loss a patient")
        whole_numbers(ax.xaxis)
        add_legend(ax, entries)
