"""`fit`: checks its arguments, and hands a trainer to the loop."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Literal

import jax
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from ..graph import listing
from ..intake import is_traced
from ..population import Population
from ._examples import Examples, check_same_columns
from ._job import Job
from ._levenberg_marquardt import LevenbergMarquardt
from ._loop import Limits
from ._losses import Loss
from ._members import PopulationJob, is_by_member, of_member
from ._mesh import as_mesh, automatic, place, using
from ._objective import Penalty, require_parameters
from ._result import FitResult, Stop
from ._scores import Metric, Watch
from ._task import Task, task_of


def fit[Model](
    net: Model,
    xs: Any,
    ys: Any,
    *,
    optimizer: Any = None,
    epochs: int = 100,
    batch_size: int | None = None,
    loss: str | Loss = "squared_error",
    weights: Any = None,
    class_weights: Any = None,
    output_weights: Any = None,
    penalty: Penalty | None = None,
    validation: tuple[Any, ...] | None = None,
    metrics: Mapping[str, Metric] | None = None,
    monitor: tuple[str, Literal["min", "max"]] | None = None,
    patience: int | None = None,
    callback: Callable[[FitResult[Model]], Any] | None = None,
    state: Any = None,
    mesh: Mesh | None = None,
    progress: bool = True,
    key: PRNGKeyArray | None = None,
) -> FitResult[Model]:
    """Trains a network, or any Equinox model that maps one example to an array.

    If the loss turns NaN or infinite, it warns and returns the last good network.
    On Ctrl-C, it warns and returns the result so far. Each member of a `Population` is
    trained as it would be alone, and `history` and `stop` then have an entry for each.

    **Arguments:**

    - `xs`, `ys`: arrays with a row for each example, or dicts or DataFrames, which are
      matched to the inputs and outputs by name. `xs` may be memory-mapped or sparse, and
      output nodes of one size may share a target.
    - `optimizer`: any from Optax, or `LevenbergMarquardt()`; by default `adam(1e-2)`.
    - `epochs`: the most passes over the data.
    - `batch_size`: that of shuffled mini-batches. By default a step sees all examples.
    - `loss`: `"squared_error"`; `"cross_entropy"`, which reads the outputs as logits and
      `ys` as labels or probabilities; `"binary_cross_entropy"`, which does so for each
      output alone; or a function of a batch's outputs and targets.
    - `weights`: one for each example, or for each of its targets. Only their ratios
      matter. A target of weight 0 may be NaN.
    - `class_weights`: a list or dict by label, or `"balanced"`.
    - `output_weights`: a list, or a dict by name in which a missing output has 1.
    - `penalty`: a function of the network, which is added to the training loss.
    - `validation`: `(xs, ys)` or `(xs, ys, weights)`. The network that does best on it
      is returned, even if that is `net` itself.
    - `metrics`: functions of all outputs and targets as NumPy arrays, by name. They are
      taken after each epoch on the validation data, or else on the training data.
    - `monitor`: `(name, "min")` or `(name, "max")`, for a metric that is to choose the
      best epoch in place of the validation loss.
    - `patience`: stops after this many epochs without a new best.
    - `callback`: gets a `FitResult` after each epoch, and stops the run by returning `True`.
    - `state`: that of an earlier result, to resume from, with new shuffles and masks.
    - `mesh`: shares each batch among its devices. Every process passes all the data.
      By default it is the mesh that `net` is on, if any.
    - `progress`: whether a run that takes more than two seconds shows a bar.
    - `key`: needed for mini-batches and for dropout.

    **Returns:** a `FitResult`, with `net`, `history`, `state` and `stop`.

    >>> import gffn, numpy as np
    >>> xs = np.linspace(-1, 1, 20)
    >>> result = fit(gffn.mlp([1, 4, 1], key=jax.random.key(0)), xs, xs**2, epochs=300)
    >>> bool(result.history.loss[-1] < 0.01), result.stop.name
    (True, 'EPOCHS')
    """
    optimizer = optax.adam(1e-2) if optimizer is None else optimizer
    watch = Watch({} if metrics is None else metrics, monitor, callback)
    _check(net, optimizer, epochs, batch_size, patience)
    if patience is not None and validation is None and monitor is None:
        raise ValueError(
            "`patience` watches the validation loss or a metric: pass `validation` or "
            "`monitor` too."
        )
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) in (2, 3)
    ):
        raise TypeError("`validation` must be `(xs, ys)` or `(xs, ys, weights)`.")
    if penalty is not None and not callable(penalty):
        raise TypeError(
            "`penalty` must be a function of the network, such as "
            f"`lambda net: 1e-3 * gffn.group_lasso(net)`, but got {penalty!r}."
        )
    if isinstance(optimizer, LevenbergMarquardt) and (
        loss != "squared_error" or batch_size is not None or penalty is not None
    ):
        raise ValueError(
            "Levenberg-Marquardt minimises the squared error over all examples, which it "
            "reads in chunks. Leave out `loss`, `penalty` and `batch_size`, or use Optax."
        )
    if not isinstance(net, Population):
        check_same_columns(net, (xs, ys, weights), validation or ())
    options = {"class_weights": class_weights, "output_weights": output_weights}
    population = net if isinstance(net, Population) else None

    def read(model: Any, member: int | None = None) -> tuple[Task, Examples | None]:
        def one(data: tuple[Any, ...], is_held_out: bool) -> Task:
            own = data if population is None else of_member(population, member, data)
            return task_of(model, *own, loss=loss, is_held_out=is_held_out, **options)

        task = one((xs, ys, weights), False)
        try:
            return task, None if validation is None else one(validation, True).examples
        except ValueError as error:
            raise ValueError(f"In `validation`: {error}") from error

    mesh, limits = as_mesh(mesh, net), Limits(epochs, patience, progress)
    job = Job(net, read, state, automatic(mesh), limits, watch)
    batch_size = batch_size and int(batch_size)

    def alone(job: Job) -> FitResult:
        with using(job.mesh):
            if isinstance(optimizer, LevenbergMarquardt):
                return job.by_levenberg_marquardt(optimizer)
            return job.by_optax(optimizer, batch_size, penalty, key)

    if isinstance(net, Population):
        is_own = any(
            is_by_member(net, own[0]) for own in ((xs,), validation or (None,))
        )
        settings = optimizer, batch_size, key, penalty is not None, is_own
        result = PopulationJob(job, read, alone, *settings).run()
    else:
        result = alone(job)
    _warn(result, optimizer)
    with using(mesh):
        net, state = place((result.net, result.state), mesh)
    return replace(result, net=net, state=state)


def _warn(result: Any, optimizer: Any) -> None:
    is_marquardt = isinstance(optimizer, LevenbergMarquardt)
    cure = (
        "another start" if is_marquardt else "a lower learning rate, clipped gradients"
    )
    advice = {
        Stop.INTERRUPTED: "returns the result so far.",
        Stop.NOT_FINITE: f"returns the last good network. Try {cure} or scaled data.",
    }
    for stop in advice:
        if isinstance(result.net, Population):
            pairs = zip(result.net.labels, result.stop, strict=True)
            labels = [label for label, own in pairs if own is stop]
            what = labels and f"the members {listing(labels)}, and for each"
        else:
            what = result.stop is stop and f"after {len(result.history):,} epochs, and"
        if what:
            message = f"{stop} `fit` stopped {what} {advice[stop]}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _check(
    net: Any,
    optimizer: Any,
    epochs: int,
    batch_size: int | None,
    patience: int | None,
) -> None:
    if is_traced(*jax.tree.leaves(net)):
        raise TypeError(
            "`fit` jits its own loop, and cannot run under `jit` or `vmap`. There, call "
            "the optimiser's own functions."
        )
    require_parameters(net)
    if isinstance(optimizer, type) or not hasattr(optimizer, "init"):
        raise TypeError(
            "`optimizer` must be like `optax.adam(1e-2)` or `gffn.LevenbergMarquardt()`, "
            f"but got {optimizer!r}."
        )
    counts = {"epochs": epochs, "batch_size": batch_size, "patience": patience}
    for name, count in counts.items():
        least = int(name != "epochs")
        is_count = isinstance(count, Integral) and int(count) >= least
        if not is_count and not (count is None and least):
            raise ValueError(
                f"`{name}` must be a whole number from {least} up, but got {count!r}."
            )
