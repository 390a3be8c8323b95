"""What a run of training gives back."""

import enum
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

LOSSES = ("loss", "validation_loss")


class Stop(enum.IntEnum):
    """Why training stopped. `str` gives a sentence, and jitted code holds the integer."""

    RUNNING = 0
    EPOCHS = 1
    PATIENCE = 2
    NOT_FINITE = 3
    CONVERGED = 4
    STALLED = 5
    TARGET = 6
    INTERRUPTED = 7
    CALLBACK = 8

    def __str__(self) -> str:
        return _REASONS[self]

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


_REASONS = {
    Stop.RUNNING: "Training has not stopped.",
    Stop.EPOCHS: "All epochs were run.",
    Stop.PATIENCE: "The validation loss, or the monitored metric, stopped improving.",
    Stop.NOT_FINITE: "The loss or its derivative became NaN or infinite.",
    Stop.CONVERGED: "The loss is at a minimum, to within the tolerance.",
    Stop.STALLED: "No step, however short, lowers the loss.",
    Stop.TARGET: "The loss has reached its target.",
    Stop.INTERRUPTED: "Training was interrupted.",
    Stop.CALLBACK: "The callback asked to stop.",
}


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """The losses and metrics of each epoch that was completed."""

    loss: Float[np.ndarray, " epochs"]
    """With Optax, the mean over the epoch's batches, each taken before its step and
    with the penalty. With Levenberg-Marquardt, the mean squared error after the step."""
    validation_loss: Float[np.ndarray, " epochs"] | None = None
    """Taken after the epoch, without dropout or penalty."""
    metrics: dict[str, Float[np.ndarray, " epochs"]] = field(default_factory=dict)
    """Taken in the same way, on the validation data or else on the training data."""
    best_epoch: int | None = None
    """That of the best validation loss or monitored metric so far; 0 is the start."""

    def __len__(self) -> int:
        return len(self.loss)

    def _columns(self) -> dict[str, np.ndarray]:
        losses = {name: getattr(self, name) for name in LOSSES}
        return {k: own for k, own in losses.items() if own is not None} | self.metrics

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each epoch, counted from 1."""
        return pd.DataFrame(
            self._columns(), pd.RangeIndex(1, len(self) + 1, name="epoch")
        )

    def __repr__(self) -> str:
        changes = [
            f", {name} {own[0]:.4g} -> {own[-1]:.4g}"
            for name, own in self._columns().items()
            if len(own)
        ]
        return f"History({len(self):,} epochs{''.join(changes)})"


@dataclass(frozen=True, eq=False, repr=False)
class FitResult[Model]:
    """The result of `fit`."""

    net: Model
    """The trained network; with validation data or `monitor`, that of the best epoch."""
    history: History
    state: Any
    """The optimiser's state at `net`, for `fit(..., state=...)`."""
    stop: Stop

    def __repr__(self) -> str:
        return f"FitResult({self.net!r}, {self.history!r}, stop={self.stop.name})"
