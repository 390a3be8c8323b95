"""How curvature takes its examples, and how many at a time."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..network import Network
from ._memory import chunk_size
from ._problem import Problem
from ._rules import float_inputs


def as_examples(net: Network, xs: Any) -> Float[Array, "examples inputs"]:
    xs = float_inputs(net, xs)
    return xs if xs.ndim == 2 else xs.reshape(math.prod(xs.shape[:-1]), xs.shape[-1])


def as_array(values: Any) -> Array | None:
    return (
        values
        if values is None or isinstance(values, Array)
        else jnp.asarray(np.asarray(values))
    )


def jacobian_chunk(problem: Problem, count: int, least_rows: int = 1) -> int:
    each = problem.n_seeds * (problem.width + problem.circuit.n_rows)
    return chunk_size(count, each, -(-least_rows // problem.n_seeds))


def factor_chunk(problem: Problem, count: int) -> int:
    return chunk_size(count, problem.n_seeds * problem.circuit.n_rows)
