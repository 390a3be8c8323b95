"""Targets in the form that a loss takes, also where one serves all heads or is missing."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..graph import Indices, Name
from ..intake import as_floats, is_traced
from ..network import Network
from ._examples import require
from ._losses import CrossEntropy, Loss, binary_cross_entropy, is_built_in


class Heads(NamedTuple):
    """A model's output nodes. Any model but a network has one, without a name."""

    names: tuple[Name, ...]
    sizes: Indices

    @classmethod
    def of(cls, net: Network) -> Self:
        return cls(net.outputs, net.structure.blueprint.sizes[net.graph.output_indices])

    @property
    def width(self) -> int:
        return int(self.sizes.sum())

    @property
    def size(self) -> int:
        """That of the target which all could share: their common size, or else the width."""
        return int(self.sizes[0]) if len({*self.sizes}) == 1 else self.width

    @property
    def n_classes(self) -> int:
        """Vectors of one size each get a softmax. Scalars are the classes of a single one."""
        return self.size if self.size > 1 else self.width

    def n_terms(self, loss: Loss) -> int:
        """How many values the loss has for one example."""
        return self.width // (self.n_classes if type(loss) is CrossEntropy else 1)


def filled(ys: Any, weights: Any, dtype: DTypeLike) -> Any:
    """Gives each NaN of weight 0 a value from its column, which any loss can then take."""
    if not eqx.is_inexact_array(ys):
        return ys
    ys = as_floats(ys, "`ys`", dtype)
    rows, is_ignored = ys.reshape(len(ys), -1), (weights == 0).reshape(len(ys), -1)
    numpy = jnp if is_traced(rows, is_ignored) else np
    if is_traced(rows) or np.isnan(rows).any():
        columns = 1 if is_ignored.shape[1] % rows.shape[1] else rows.shape[1]
        is_ignored = is_ignored.reshape(len(ys), -1, columns).all(1)
        is_nan = numpy.isnan(rows)
        first = rows[is_nan.argmin(0), np.arange(rows.shape[1])][None]
        rows = numpy.where(is_nan & is_ignored, numpy.nan_to_num(first), rows)
    ys = rows.reshape(ys.shape)
    advice = "for targets that were not observed, pass `weights=~np.isnan(ys)`"
    require(abs(ys) < np.inf, ys, f"`ys` must be finite ({advice})")
    return ys


def shaped_for(loss: Loss, ys: Any, heads: Heads, dtype: DTypeLike) -> Any:
    """Labels as `[examples]`, and values as `[examples, outputs]` or those of one head."""
    width = heads.width
    if not is_built_in(loss):
        are_labels = width > 1 and ys.dtype.kind in "iu"
        return ys[:, None].astype(dtype) if ys.ndim == 1 and not are_labels else ys
    rows, is_softmax = ys.reshape(len(ys), -1), type(loss) is CrossEntropy
    if is_softmax and rows.shape[1] == 1:
        return as_labels(rows[:, 0], heads.n_classes)
    hint = ' For class labels, pass `loss="cross_entropy"`.' * (ys.ndim == 1)
    if rows.shape[1] not in (width, heads.size):
        shared = f" or, for all heads, {(len(ys), heads.size)}" * (heads.size < width)
        raise ValueError(
            f"The network has {width:,} outputs, so the targets must have shape "
            f"{(len(ys), width)}{shared}, but they have {ys.shape}.{hint}"
        )
    rows = rows.astype(dtype)
    if is_softmax or loss is binary_cross_entropy:
        rule = "Cross-entropy needs labels, or probabilities"
        require((rows >= 0) & (rows <= 1), rows, f"{rule} from 0 to 1")
        if is_softmax:
            totals = rows.reshape(len(rows), -1, heads.n_classes).sum(2)
            require(abs(totals - 1) < 1e-2, totals, f"{rule} of sum 1")
    return rows


def as_labels(ys: np.ndarray, n_classes: int) -> np.ndarray:
    rule = f"With {n_classes:,} classes, labels must be whole numbers from 0 to "
    require(np.isin(ys, np.arange(n_classes)), ys, f"{rule}{n_classes - 1}")
    return ys.astype(np.int32)


def check_one_reading(loss: str | Loss, ys: np.ndarray, heads: Heads) -> None:
    """Scalar outputs may be heads on one target, or the logits of one set of classes."""
    if ys.ndim != 1 or heads.size > 1 or (count := heads.width) == 1:
        return
    values = np.unique(ys[~np.isnan(ys)])
    if loss == "squared_error" and np.isin(values, np.arange(count)).all():
        raise ValueError(
            f"`ys` could be class labels or one target for all {count:,} outputs. Pass "
            '`loss="cross_entropy"` for the first, or a column `[examples, 1]` for the second.'
        )
    if loss == "cross_entropy" and count > 2 and values.tolist() == [0, 1]:
        raise ValueError(
            f"The labels are only 0 and 1, but the network has {count:,} outputs. If each "
            'is a head for these two classes, pass `loss="binary_cross_entropy"`. If they '
            f"stand for {count:,} classes, pass the labels as a column `[examples, 1]`."
        )
