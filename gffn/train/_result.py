"""What a run of training gives back."""

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    import pandas as pd

Model = TypeVar("Model")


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

    def __str__(self) -> str:
        return _REASONS[self]

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


_REASONS = {
    Stop.RUNNING: "Training has not stopped.",
    Stop.EPOCHS: "All epochs were run.",
    Stop.PATIENCE: "The validation loss stopped falling.",
    Stop.NOT_FINITE: "The loss or its derivative became NaN or infinite.",
    Stop.CONVERGED: "The loss is at a minimum, to within the tolerance.",
    Stop.STALLED: "No step, however short, lowers the loss.",
    Stop.TARGET: "The loss has reached its target.",
    Stop.INTERRUPTED: "Training was interrupted.",
}


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """The losses of each epoch that was completed."""

    loss: Float[np.ndarray, " epochs"]
    """With Optax, the mean over the epoch's batches, each taken before its step. With
    Levenberg-Marquardt, the mean squared error after the step."""
    validation_loss: Float[np.ndarray, " epochs"] | None = None
    """Taken after the epoch, without dropout."""

    def __len__(self) -> int:
        return len(self.loss)

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: own for name, own in vars(self).items() if own is not None}

    def to_frame(self) -> "pd.DataFrame":
        """A table with a row for each epoch, counted from 1."""
        import pandas as pd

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
class FitResult(Generic[Model]):
    """The result of `fit`."""

    net: Model
    """The trained network; with validation data, the best on it, which may be the start."""
    history: History
    state: Any
    """The optimiser's state at `net`, for `fit(..., state=...)`."""
    stop: Stop

    def __repr__(self) -> str:
        return f"FitResult({self.net!r}, {self.history!r}, stop={self.stop.name})"
