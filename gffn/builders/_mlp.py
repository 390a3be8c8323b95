"""A network from the widths of its layers."""

from collections.abc import Sequence
from itertools import pairwise

from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from ..network import Network
from ..neurons import Perceptron, TransferLike


def mlp(
    sizes: Sequence[int],
    transfer: TransferLike = "tanh",
    output_transfer: TransferLike = "identity",
    dtype: DTypeLike | None = None,
    *,
    shortcuts: bool = False,
    key: PRNGKeyArray,
) -> Network:
    """A multi-layer perceptron with input `"x"`, layers `"h1"`, `"h2"`, ... and output `"y"`.

    **Arguments:**

    - `sizes`: the size of the input, and then of each layer.
    - `transfer`, `output_transfer`: for the hidden layers, and for the last.
    - `shortcuts`: whether each layer reads the input and all layers before it.
    """
    if len(sizes) < 2:
        raise ValueError(
            f"`sizes` needs an input and an output size, but got {sizes!r}."
        )
    names = ["x", *(f"h{layer}" for layer in range(1, len(sizes) - 1)), "y"]
    nodes = {
        name: (
            Perceptron(size, output_transfer if name == "y" else transfer),
            names[:layer] if shortcuts else [before],
        )
        for layer, ((before, name), size) in enumerate(
            zip(pairwise(names), sizes[1:], strict=True), 1
        )
    }
    return Network({"x": sizes[0]}, nodes, dtype=dtype, key=key)
