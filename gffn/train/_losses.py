"""The losses, and the form in which each takes its targets."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from ..intake import as_dict, as_floats
from ._examples import Examples, require

Outputs = Float[Array, "examples outputs"]
Loss = Callable[[Any, Any], Any]


def squared_error(outputs: Outputs, ys: Outputs) -> Outputs:
    return (outputs - ys) ** 2


def cross_entropy(
    logits: Outputs, ys: Shaped[Array, "examples ..."]
) -> Float[Array, "examples ..."]:
    if logits.shape[1] == 1:
        return optax.sigmoid_binary_cross_entropy(logits, ys)
    if ys.ndim == 1:
        return optax.softmax_cross_entropy_with_integer_labels(logits, ys)
    return optax.softmax_cross_entropy(logits, ys)


def as_loss(loss: str | Loss) -> Loss:
    named = {"squared_error": squared_error, "cross_entropy": cross_entropy}
    if callable(loss):
        return loss
    if loss not in named:
        raise ValueError(
            f"`loss` must be {', '.join(map(repr, named))} or a function of the outputs "
            f"and the targets, but got {loss!r}."
        )
    return named[loss]


def mean_loss(loss: Loss, outputs: Outputs, batch: Examples) -> Float[Array, ""]:
    """The weighted sum over the examples, divided by their number."""
    losses = jnp.asarray(loss(outputs, batch.ys))
    if losses.ndim == 0:  # one value for the batch: padding cannot be weighted away
        return loss(outputs[: batch.count], batch.ys[: batch.count])
    losses = losses.reshape(len(outputs), -1) * batch.weights
    return losses.sum() / (batch.count * losses.shape[1])


def shaped_for(loss: Loss, ys: Any, width: int, dtype: DTypeLike) -> Any:
    """The targets as the loss takes them, for a network of `width` outputs."""
    if loss not in (squared_error, cross_entropy):
        are_labels = width > 1 and ys.dtype.kind in "iu"
        return ys[:, None].astype(dtype) if ys.ndim == 1 and not are_labels else ys
    rows = ys.reshape(len(ys), -1)
    if loss is cross_entropy and width > 1 and rows.shape[1] == 1:
        return _labels(rows[:, 0], width)
    if rows.shape[1] != width:
        hint = ' For class labels, pass `loss="cross_entropy"`.' * (ys.ndim == 1)
        raise ValueError(
            f"The network has {width:,} outputs, so the targets must have shape "
            f"{(len(ys), width)}, but they have {ys.shape}.{hint}"
        )
    rows = rows.astype(dtype)
    if loss is cross_entropy:
        rule = "Cross-entropy with as many targets as outputs needs probabilities"
        require((rows >= 0) & (rows <= 1), rows, f"{rule}, from 0 to 1")
        totals = rows.sum(1)
        require((abs(totals - 1) < 1e-2) | (width == 1), totals, f"{rule} of sum 1")
    return rows


def _labels(ys: np.ndarray, n_classes: int) -> np.ndarray:
    require(
        np.isin(ys, np.arange(n_classes)),
        ys,
        f"With {n_classes:,} classes, labels must be whole numbers from 0 to {n_classes - 1}",
    )
    return ys.astype(np.int32)


def weights_by_class(class_weights: Any, ys: np.ndarray, width: int) -> np.ndarray:
    """Each example's weight. Its class is its label, or its largest target."""
    class_weights = as_dict(class_weights, "`class_weights`")
    rows, n_classes = ys.reshape(len(ys), -1), max(width, 2)
    labels = _labels(rows[:, 0], n_classes) if rows.shape[1] == 1 else rows.argmax(1)
    if isinstance(class_weights, str) and class_weights == "balanced":
        return 1 / np.bincount(labels)[labels]
    if isinstance(class_weights, Mapping) and {*class_weights} <= {*range(n_classes)}:
        class_weights = [class_weights.get(label, 1) for label in range(n_classes)]
    if not isinstance(class_weights, str | Mapping):
        table = as_floats(class_weights, "`class_weights`")
        if table.shape == (n_classes,) and (np.isfinite(table) & (table >= 0)).all():
            return table[labels]
    raise ValueError(
        f'`class_weights` must be "balanced", or a list or dict of weights from 0 up for '
        f"the classes 0 to {n_classes - 1}, but got {class_weights!r}."
    )


def check_own_loss(
    loss: Loss, examples: Examples, width: int, was_column: bool, is_weighted: bool
) -> None:
    """Refuses a user's loss whose result would be silently wrong."""
    ys, count = examples.ys, examples.count
    outputs = jax.ShapeDtypeStruct((count, width), examples.weights.dtype)
    # [examples] against [examples, 1] would compare every example with every other.
    with jax.numpy_rank_promotion("raise" if was_column else "allow"):
        try:
            shape = jax.eval_shape(lambda *pair: loss(*pair), outputs, ys).shape
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"`loss` fails on outputs of shape [batch, {width}] and targets of shape "
                f"[{', '.join(['batch', *map(str, ys.shape[1:])])}]: {error}"
            ) from error
    if shape[:1] != (count,) and (shape or is_weighted):
        raise ValueError(
            f"`loss` must return a value for each example, or without weights a scalar, "
            f"but for {count:,} examples it returns shape {shape}."
        )
