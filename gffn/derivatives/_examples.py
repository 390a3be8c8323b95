"""How curvature takes its examples, and how many at a time."""

import math
from typing import Any

from jaxtyping import Array, Float

from ..intake import Labelled, paired
from ..network import Network, read_weights
from ._memory import chunk_size
from ._problem import Problem
from ._rules import float_inputs


def flat_batch(x: Float[Array, "*batch inputs"]) -> Float[Array, "examples inputs"]:
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def as_examples(net: Network, xs: Any) -> Labelled:
    x, rows = float_inputs(net, xs)
    return Labelled(flat_batch(x), rows)


def weighted_examples(net: Network, xs: Any, weights: Any) -> list[Any]:
    """The examples and their weights, if any, in the same order."""
    xs, rows = as_examples(net, xs)
    if weights is None:
        return [xs, None]
    weights = read_weights(net.structure.blueprint, weights)
    return [xs, *paired(rows, "xs", weights=weights)]


def jacobian_chunk(problem: Problem, count: int, least_rows: int = 1) -> int:
    each = problem.n_seeds * (problem.width + problem.circuit.n_rows)
    return chunk_size(count, each, -(-least_rows // problem.n_seeds))


def factor_chunk(problem: Problem, count: int) -> int:
    return chunk_size(count, problem.n_seeds * problem.circuit.n_rows)
