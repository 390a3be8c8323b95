"""The weights of examples, of classes and of outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from ..graph import listing
from ..intake import as_dict, as_floats, is_traced
from ..network import unit_labels
from ._examples import finite, require
from ._losses import Loss, binary_cross_entropy, repeated
from ._targets import Heads, as_labels

type Weights = Float[np.ndarray, "examples _"]


def example_weights(
    weights: Any, count: int, widths: set[int], dtype: DTypeLike
) -> Weights:
    """One column, or as many as one of the `widths`."""
    if weights is None:
        return np.ones((count, 1), dtype)
    weights = finite(weights, "`weights`", dtype)
    wide = [(count, width) for width in sorted(widths - {1})]
    if weights.shape not in [(count,), (count, 1), *wide]:
        raise ValueError(
            f"`weights` must have shape {' or '.join(map(str, [(count,), *wide]))}, but "
            f"has {weights.shape}."
        )
    require(weights >= 0, weights, "`weights` must not be negative")
    return weights.reshape(count, -1)


def with_class_weights(
    weights: Weights, class_weights: Any, loss: Loss, ys: np.ndarray, heads: Heads
) -> Weights:
    """A target's class is its label, or the place of its largest entry."""
    rows, n_classes = ys.reshape(len(ys), -1), max(heads.n_classes, 2)
    if loss is binary_cross_entropy:
        labels, n_classes = as_labels(rows, 2), 2
    elif rows.shape[1] == 1:
        labels = as_labels(rows, n_classes)
    else:
        by_head = heads.n_terms(loss) < heads.width
        labels = rows.reshape(len(ys), -1, n_classes if by_head else rows.shape[1])
        labels = labels.argmax(2)
    width = max(labels.shape[1], weights.shape[1])
    labels, weights = np.broadcast_arrays(
        repeated(labels, width), repeated(weights, width)
    )

    class_weights = as_dict(class_weights, "`class_weights`")
    if isinstance(class_weights, str) and class_weights == "balanced":
        # Each column keeps its total, which the classes that it has share equally.
        cells = labels + n_classes * np.arange(width)[None]
        counts = np.bincount(cells[weights > 0], minlength=width * n_classes)
        by_column = counts.reshape(width, n_classes)
        mean = by_column.sum(1) / np.maximum(np.count_nonzero(by_column, 1), 1)
        return weights * mean[None] / np.maximum(counts, 1)[cells]
    if isinstance(class_weights, Mapping) and {*class_weights} <= {*range(n_classes)}:
        class_weights = [class_weights.get(label, 1) for label in range(n_classes)]
    if not isinstance(class_weights, str | Mapping):
        table = as_floats(class_weights, "`class_weights`")
        if table.shape == (n_classes,) and (np.isfinite(table) & (table >= 0)).all():
            return weights * table[labels]
    raise ValueError(
        f'`class_weights` must be "balanced", or a list or dict of weights from 0 up for '
        f"the classes 0 to {n_classes - 1}, but got {class_weights!r}."
    )


def weights_by_output(
    given: Any, heads: Heads, n_terms: int
) -> Float[np.ndarray, " _"]:
    """One for each of an example's losses, with mean 1."""
    what, given = "`output_weights`", as_dict(given, "`output_weights`")
    if n_terms == 1 < heads.width:
        raise ValueError(
            f"One softmax spans all the outputs, so {what} does not apply. Pass "
            '`class_weights`, or `loss="binary_cross_entropy"` if each output is a head.'
        )
    sizes = heads.sizes * n_terms // heads.width
    if isinstance(given, Mapping):
        given = _by_name(given, Heads(heads.names, sizes))
    weights = as_floats(given, what)
    if weights.shape == sizes.shape:
        weights = np.repeat(weights, sizes)
    if weights.shape != (n_terms,):
        units = f", or for each of their {n_terms:,} units" * (n_terms > len(sizes))
        raise ValueError(
            f"{what} must have an entry for each of the {len(sizes):,} outputs{units}, "
            f"but has shape {weights.shape}."
        )
    if not ((weights >= 0) & (weights < np.inf)).all() or not weights.any():
        raise ValueError(f"{what} must be finite, not negative and not all 0.")
    weights = weights / weights.max()
    return weights / weights.mean()


def _by_name(given: Mapping, heads: Heads) -> list[Any]:
    """An entry names an output or one of its units. What none names has weight 1."""
    weights, unused = [], dict.fromkeys(given)
    for name, size in zip(heads.names, heads.sizes.tolist(), strict=False):
        for label in unit_labels(name, size):
            weights.append(given.get(label, given.get(name, 1)))
            unused.pop(label, None)
        unused.pop(name, None)
    if unused:
        raise ValueError(
            f"`output_weights` names {listing([*unused])}, but the outputs are "
            f"{listing(heads.names)}."
        )
    return weights


def normalised(weights: Weights, by_output: np.ndarray | None) -> Weights:
    """Together with the outputs' own, they have mean 1."""

    def mean(weights: Weights) -> Any:
        if by_output is None:
            return weights.mean()
        return (
            repeated(weights.mean(0)[None], len(by_output)) * by_output[None]
        ).mean()

    if not is_traced(weights) and not mean(weights > 0):
        raise ValueError("Every example has weight 0, so there is nothing to fit.")
    weights = weights / weights.max()  # or their sum might overflow
    return weights / mean(weights)
