"""J' J summed over examples, without ever holding the whole Jacobian.

Where the trainable parameters are dense perceptron layers, an entry of the Jacobian is
delta[o, i] x[a] and the sums factor. Other networks go through it in chunks.
"""

from itertools import combinations_with_replacement
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..intake import as_numbers, at_least_float32
from ..network import Network, require_network, result_dtype
from ..parameters import jit_per_structure
from ._chain import take_last
from ._examples import factor_chunk, jacobian_chunk, weighted_examples
from ._factors import Layer, LayerFactors
from ._memory import check_fits, chunk_size, sum_chunks
from ._problem import Problem, compiled

Weights = Float[Array, "examples outputs"]


def _weights(net: Network, xs: Array, weights: Any) -> Weights:
    shape = len(xs), net.out_size
    dtype = at_least_float32(result_dtype(net, xs))
    if weights is None:
        return jnp.ones(shape, dtype)
    if weights.shape not in (shape, shape[:1]):
        raise ValueError(
            f"`weights` must have shape {shape[:1]} or {shape}, but has {weights.shape}."
        )
    return jnp.broadcast_to(
        weights if weights.ndim == 2 else weights[:, None], shape
    ).astype(dtype)


def _in_flat_order(layers: list[Layer], parts: list[Array]) -> Array:
    places = np.argsort(np.concatenate([layer.flat.ravel() for layer in layers]))
    return take_last(jnp.concatenate([part.ravel() for part in parts]), places)


def gauss_newton(net: Network, xs: Any, weights: Any = None) -> Float[Array, "w w"]:
    """The sum over examples of J' J, in the order of `net.flat_params()`.

    `weights`, of shape `[examples]` or `[examples, outputs]`, scales each term.
    """
    require_network(net)
    return _gauss_newton(net, *weighted_examples(net, xs, weights))


@compiled
def _gauss_newton(net: Network, xs: Array, weights: Any) -> Array:
    problem, weights = Problem(net), _weights(net, xs, weights)
    check_fits(
        f"The Gauss-Newton matrix of {problem.width:,} parameters",
        2 * problem.width**2,
        weights.dtype,
        "Use `gffn.gauss_newton_product` or `gffn.gauss_newton_diagonal`, or with few "
        "examples `gffn.ntk`.",
    )
    if (layers := problem.factoring.layers) is not None:
        return _layered_gauss_newton(problem, layers, xs, weights)

    # The matrix is symmetric, so only the blocks on and above its diagonal are summed.
    bounds = np.linspace(0, problem.width, min(problem.width // 256, 4) + 2).astype(int)
    spans = [*zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)]

    def strips(xs: Array, weights: Weights) -> list[Array]:
        j = problem.jacobian(xs).reshape(weights.size, problem.width)
        return [(j[:, a:b] * weights.reshape(-1, 1)).T @ j[:, a:] for a, b in spans]

    parts = sum_chunks(strips, jacobian_chunk(problem, len(xs), 256), xs, weights)
    upper = jnp.concatenate(
        [jnp.pad(p, ((0, 0), (a, 0))) for p, (a, _) in zip(parts, spans, strict=True)]
    )
    return jnp.where(jnp.tri(len(upper), dtype=bool), upper.T, upper)


def _pairs(left: Array, right: Array, symmetric: bool) -> Array:
    """`sum over o of left[b, o, i] * right[b, o, j]`, as `[b, pairs]`."""
    if not symmetric:
        return lax.collapse(left.mT @ right, 1)
    # Pairing i with i + s, round the circle, for s up to half of it meets every pair.
    count = left.shape[2]
    if left.shape[1] > 1:
        i, s = np.arange(count), np.arange(count // 2 + 1)[:, None]
        return take_last(
            lax.collapse(left.mT @ right, 1),
            (i * count + (i + s) % count).ravel(),
        )
    twice = jnp.concatenate([right[:, 0], right[:, 0]], 1)
    return jnp.concatenate(
        [left[:, 0] * twice[:, s : s + count] for s in range(count // 2 + 1)], 1
    )


def _pair_places(count: int) -> np.ndarray:
    """Where `_pairs` keeps the symmetric pair (i, j)."""
    i, j = np.arange(count)[:, None], np.arange(count)
    shift = (j - i) % count
    return np.where(shift <= count // 2, shift * count + i, (count - shift) * count + j)


def _layered_gauss_newton(
    problem: Problem, layers: list[Layer], xs: Array, weights: Weights
) -> Array:
    """The entry for weights (i, a) and (j, c) is the sum of G[i, j] x[a] x'[c].

    G = delta' delta has the sum over outputs in it, so these cost nothing more. Within
    one layer, both G and x x' are symmetric.
    """
    couples = [*combinations_with_replacement(range(len(layers)), 2)]

    def blocks(xs: Array, weights: Weights) -> list[Array]:
        factors = problem.layer_factors(xs)

        def block(p: LayerFactors, q: LayerFactors) -> Array:
            g = _pairs(p.delta * weights[..., None], q.delta, p is q)
            return g.T @ _pairs(p.x[:, None], q.x[:, None], p is q)

        return [block(factors[p], factors[q]) for p, q in couples]

    widest = max(max(layer.flat.shape) for layer in layers)
    size = chunk_size(
        len(xs), 4 * widest**2 + problem.n_seeds * problem.circuit.n_rows, 256
    )
    grid: list[list[Any]] = [[None] * len(layers) for _ in layers]
    for (p, q), block in zip(
        couples, sum_chunks(blocks, size, xs, weights), strict=True
    ):
        (m, n), (m2, n2) = layers[p].flat.shape, layers[q].flat.shape
        if p == q:
            block = block[_pair_places(m).ravel()][:, _pair_places(n).ravel()]
        block = block.reshape(m, m2, n, n2).swapaxes(1, 2).reshape(m * n, m2 * n2)
        grid[q][p], grid[p][q] = block.T, block
    places = np.argsort(np.concatenate([layer.flat.ravel() for layer in layers]))
    matrix = jnp.block(grid)
    return matrix if (np.diff(places) == 1).all() else matrix[places][:, places]


def gauss_newton_diagonal(
    net: Network, xs: Any, weights: Any = None
) -> Float[Array, " w"]:
    """The diagonal of `gauss_newton`."""
    require_network(net)
    return _diagonal(net, *weighted_examples(net, xs, weights))


@compiled
def _diagonal(net: Network, xs: Array, weights: Any) -> Array:
    problem, weights = Problem(net), _weights(net, xs, weights)
    layers = problem.factoring.layers

    def general(xs: Array, weights: Weights) -> Array:
        return jnp.einsum("bo,bow->w", weights, problem.jacobian(xs) ** 2)

    def layered(xs: Array, weights: Weights) -> list[Array]:
        factors = problem.layer_factors(xs)
        return [(weights[..., None] * delta**2).sum(1).T @ x**2 for delta, x in factors]

    if layers is None:
        return sum_chunks(general, jacobian_chunk(problem, len(xs)), xs, weights)
    return _in_flat_order(
        layers, sum_chunks(layered, factor_chunk(problem, len(xs)), xs, weights)
    )


def gauss_newton_product(
    net: Network, xs: Any, v: Any, weights: Any = None
) -> Float[Array, " w"]:
    """`gauss_newton(net, xs, weights) @ v`, from one sweep in each direction."""
    require_network(net)
    xs, weights = weighted_examples(net, xs, weights)
    return _product(net, xs, as_numbers(v, "`v`"), weights)


@jit_per_structure
def _product(net: Network, xs: Array, v: Array, weights: Any) -> Array:
    v, w = net.with_flat_params(v).flat_params(), net.flat_params()
    y, linear = jax.linearize(lambda w: net.with_flat_params(w)(xs), w)
    weighted = (linear(v) * _weights(net, xs, weights)).astype(y.dtype)
    return jax.linear_transpose(linear, w)(weighted)[0]
