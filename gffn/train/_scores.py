"""The validation loss and the user's metrics of one set of parameters."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from ..graph import listing
from ._examples import Examples
from ._losses import Outputs
from ._mesh import constrain, on_host, place
from ._objective import Objective
from ._programs import Calls
from ._result import LOSSES, FitResult
from ._trainer import AbstractTrainer, Scalar, Snapshot

type Metric = Callable[[np.ndarray, np.ndarray], Any]


@dataclass(frozen=True)
class Watch:
    """What the user wants of each epoch."""

    metrics: Mapping[str, Metric]
    monitor: tuple[str, Literal["min", "max"]] | None
    callback: Callable[[FitResult], Any] | None

    def __post_init__(self) -> None:
        metrics, monitor = self.metrics, self.monitor
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise TypeError(
                "`metrics` must be a dict of functions of the outputs and the targets, "
                f"by name, but got {metrics!r}."
            )
        if taken := [name for name in metrics if name in LOSSES]:
            raise ValueError(
                f"The history already has {taken[0]!r}; rename the metric."
            )
        choices = [(name, way) for name in metrics for way in ("min", "max")]
        is_pair = isinstance(monitor, tuple | list) and tuple(monitor) in choices
        if monitor is not None and not is_pair:
            raise ValueError(
                '`monitor` must be a pair such as `("accuracy", "max")`: the name of one '
                f'of the `metrics` ({listing([*metrics]) or "there are none"}), and "min" '
                f'or "max". It is {monitor!r}.'
            )
        if self.callback is not None and not callable(self.callback):
            raise TypeError("`callback` must be a function of the result so far.")


class Scores(NamedTuple):
    held_out: float | None
    score: float | None
    """The lowest marks the best epoch."""
    columns: list[float]
    """The history's, after the training loss."""


def _evaluate(
    trainer: AbstractTrainer, snapshot: Snapshot, part: Examples, has_loss: bool
) -> tuple[Outputs, Scalar | None]:
    objective = trainer.objective.at(snapshot.statistics)
    outputs = objective.outputs(trainer.params_of(snapshot), part.xs)
    loss = objective.loss(outputs, part) if has_loss else None
    return constrain((outputs, loss), objective.mesh)


def _loss(objective: Objective, outputs: Array, examples: Examples) -> Scalar:
    return objective.loss(outputs, examples)


class Scorer:
    """Scores on the validation data, or else on the training data for metrics alone."""

    def __init__(
        self,
        training: Examples,
        validation: Examples | None,
        watch: Watch,
        mesh: Mesh | None,
    ):
        self.examples, self.is_held_out = validation or training, validation is not None
        self.watch, self.mesh, self.call = watch, mesh, Calls()
        self.is_needed = self.is_held_out or bool(watch.metrics)
        if self.is_needed and not self.examples.is_stored:
            self.whole = self.examples.spread(mesh)

    def _parts(self) -> Iterable[tuple[int, Examples]]:
        own = self.examples
        return own.chunks(self.mesh) if own.is_stored else [(own.count, self.whole)]

    def __call__(self, trainer: AbstractTrainer, snapshot: Snapshot) -> Scores:
        if not self.is_needed:
            return Scores(None, None, [])
        examples, objective = self.examples, trainer.objective
        # A user's loss may relate the examples, so it must wait for all their outputs.
        waits = self.is_held_out and examples.is_stored and not objective.is_sum
        has_loss, kept, total = self.is_held_out and not waits, [], 0.0
        for count, part in self._parts():
            outputs, loss = self.call(_evaluate, trainer, snapshot, part, has_loss)
            total += float(loss) * count / examples.count if loss is not None else 0
            if waits or self.watch.metrics:
                kept.append(on_host(outputs)[:count])
        outputs = np.concatenate(kept) if kept else None
        if waits:
            whole = place((outputs, examples.without_inputs()), self.mesh)
            total = float(self.call(_loss, objective, *whole))
        found = {} if outputs is None else self._metrics(outputs)
        held_out = score = total if self.is_held_out else None
        if self.watch.monitor is not None:
            name, way = self.watch.monitor
            score = -found[name] if way == "max" else found[name]
        return Scores(held_out, score, [total] * self.is_held_out + [*found.values()])

    def _metrics(self, outputs: np.ndarray) -> dict[str, float]:
        """Examples of weight 0 are left out, and other targets of weight 0 are NaN."""
        ys, is_seen = np.asarray(self.examples.ys), self.examples.weights > 0
        rows = is_seen.any(1)
        outputs, ys, is_seen = outputs[rows], ys[rows], is_seen[rows]
        if not is_seen.all() and ys.shape == is_seen.shape:
            ys = np.where(is_seen, ys, np.nan)
        found = {}
        for name, metric in self.watch.metrics.items():
            value = np.asarray(metric(outputs.copy(), ys.copy()))
            if value.size != 1 or value.dtype.kind in "OUSc":
                raise ValueError(
                    f"The metric {name!r} must return one number, but gave {value!r}."
                )
            found[name] = float(value.item())
        return found
