"""How much of an output's change from a baseline is owed to each unit."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..compiler import Family, Routing
from ..drafts import is_elementwise
from ..engine import (
    Point,
    Route,
    direct,
    knock_out,
    route,
    with_baseline,
)
from ..graph import Name, Names
from ..intake import as_numbers
from ..network import Network, NodeValues, point_of, require_network, result_dtype
from ..neurons import REDUCTIONS
from ._chain import run, take_last
from ._examples import flat_batch
from ._jacobian import output_labels
from ._memory import check_fits, chunk_size, map_chunks, sum_chunks
from ._orders import Backprop
from ._problem import compiled
from ._rules import float_inputs

Method = Literal["deeplift", "integrated_gradients", "knockout"]
Baselines = Float[Array, "baselines inputs"]
Shares = Float[Array, "batch outputs units"]

_MOST_STEPS = 2048
# Each chunk evaluates the baselines again, and native code wants a tile for each core.
_LEAST_CHUNK = 256


def attribute(
    net: Network,
    xs: Any,
    method: Method = "deeplift",
    baseline: Any = None,
    *,
    of: Names | None = None,
    steps: int = 50,
) -> NodeValues:
    """Each input's and node's share of `net(x) - net(baseline)`, for each example.

    **Arguments:**

    - `xs`: one example or a batch, as for calling the network.
    - `method`: `"deeplift"` (the Rescale rule), `"integrated_gradients"` (for nodes,
      their conductance), or `"knockout"` (what is lost if the node stays at its
      baseline value). Under the first two, the inputs' shares add up to the whole.
    - `baseline`: one example, one number for all inputs, or several examples, whose
      results are averaged. By default it is zero.
    - `of`: the node or nodes to explain; by default the outputs.
    - `steps`: the number of Gauss-Legendre points for integrated gradients.

    **Returns:** a mapping from names to arrays of shape `[..., outputs, *shape]`.

    >>> import gffn
    >>> unit = gffn.Perceptron(1, "relu", weight=[[1.0, 3.0]], bias=[-2.0])
    >>> net = gffn.Network({"x": 2}, {"y": (unit, ["x"])})
    >>> attribute(net, [1.0, 1.0])["x"].tolist()
    [[0.5, 1.5]]
    """
    require_network(net)
    if method not in get_args(Method):
        raise ValueError(
            "`method` must be 'deeplift', 'integrated_gradients' or 'knockout', but got "
            f"{method!r}."
        )
    if not isinstance(steps, Integral) or not 1 <= int(steps) <= _MOST_STEPS:
        raise ValueError(
            f"`steps` must be an integer from 1 to {_MOST_STEPS:,}, but got {steps!r}."
        )
    names = net.outputs if of is None else net.graph.named(net.graph.indices(of))
    if not names:
        raise ValueError("`of` must name at least one node.")
    xs, rows = float_inputs(net, xs)
    if isinstance(baseline, Real) or getattr(baseline, "shape", None) == ():
        baseline = as_numbers(baseline, "`baseline`").repeat(net.in_size)
    if baseline is not None:
        baseline = float_inputs(net, baseline, "`baseline`").array
        if 0 in baseline.shape[:-1]:
            raise ValueError("`baseline` must have at least one example.")
    array = _attribute(net, xs, baseline, names, method, int(steps))
    labels = output_labels(net, names, None, array)
    return NodeValues(array, net.structure.blueprint, labels, examples=rows)


@compiled
def _attribute(
    net: Network,
    x: Array,
    baseline: Array | None,
    names: tuple[Name, ...],
    method: Method,
    steps: int,
) -> Array:
    circuit = net.structure.circuit
    exits = circuit.ports.take(net.graph.indices(names)).values
    own = route(net.structure.blueprint, exits, circuit.ports.values)
    shape = (*x.shape[:-1], len(exits), len(own.entries))
    alternative = "Pass fewer examples, or name one output in `of`."
    check_fits(
        f"Attributions of shape {shape}", math.prod(shape), net.dtype, alternative
    )
    if method == "deeplift":
        _check_rescalable(own)
    shares = {
        "deeplift": _deeplift,
        "integrated_gradients": partial(_integrated_gradients, steps),
        "knockout": _knockouts,
    }[method]

    point = point_of(net, flat_batch(x))[0]
    baselines = (
        jnp.zeros((1, net.in_size)) if baseline is None else flat_batch(baseline)
    )
    baselines = baselines.astype(point.x.dtype)

    def chunk(xs: Array) -> Shares:
        return shares(own, point._replace(x=xs), baselines)

    least = -(-_LEAST_CHUNK // len(exits))
    size = chunk_size(len(point.x), len(exits) * circuit.n_rows, least)
    return map_chunks(chunk, size, point.x).reshape(shape).astype(result_dtype(net, x))


def _check_rescalable(own: Route) -> None:
    atoms = own.circuit.atoms
    needed = np.flatnonzero(own.needed)
    for number, first in zip(
        *np.unique(atoms.kind_of[needed], return_index=True), strict=True
    ):
        kind = atoms.kinds[number]
        if isinstance(kind.body, Family):
            reduction = kind.body.neuron.reduction
            is_sum = REDUCTIONS[reduction].partials is None
            fault = "" if is_sum else f"takes the {reduction} of its terms"
        else:
            fault = "" if isinstance(kind.body, Routing) else f"has a {kind.name}"
        if not fault and not is_elementwise(kind):
            fault = "has a transfer function that mixes its units"
        if fault:
            name = own.blueprint.graph.names[atoms.vertex_of[needed[first]]]
            raise ValueError(
                "DeepLIFT is defined for sums of terms under elementwise functions, but "
                f"node {name!r} {fault}. Use integrated gradients: "
                '`method="integrated_gradients"`.'
            )


def _mean(function: Callable[[Array], Shares], baselines: Baselines) -> Shares:
    def weighted(own: Baselines, _: Array) -> Shares:
        return function(own[0]) / len(baselines)

    return sum_chunks(weighted, 1, baselines, jnp.ones((len(baselines), 1)))


def _backprop(own: Route, point: Point) -> Shares:
    return run(Backprop([own], 0.0), own.exits, point, None).array


def _deeplift(own: Route, point: Point, baselines: Baselines) -> Shares:
    def against(xs: Array, baseline: Array) -> Shares:
        return _backprop(*with_baseline(own, point._replace(x=xs), baseline))

    if 0 < len(point.x) < len(baselines):
        # A secant is the same from either end, so the longer list can be the batch.
        return jax.lax.map(lambda x: -against(baselines, x).mean(0), point.x)
    return _mean(partial(against, point.x), baselines)


def _integrated_gradients(
    steps: int, own: Route, point: Point, baselines: Baselines
) -> Shares:
    """The integral of (dy / dh)(dh / dt): back-propagation times the direct method."""
    xs, n_inputs = point.x, point.x.shape[1]
    along = route(own.blueprint, own.entries[n_inputs:], np.arange(n_inputs))
    roots, weights = np.polynomial.legendre.leggauss(steps)
    times = np.tile((1 + roots) / 2, len(baselines)).astype(xs.dtype)
    weights = np.tile(weights / 2, len(baselines)) / len(baselines)

    def integrand(time: Array, path: Array) -> Shares:
        x_dot = xs - baselines[path]
        here = point._replace(x=baselines[path] + time * x_dot)
        dots = jnp.concatenate([x_dot, direct(along, here, [], x_dot)], 1)
        return _backprop(own, here) * dots[:, None]

    def weighted(stops: tuple[Array, Array], weights: Array) -> Shares:
        return (weights[..., None, None] * jax.vmap(integrand)(*stops)).sum(0)

    paths = np.repeat(np.arange(len(baselines), dtype=np.int32), steps)
    at_once = max(_LEAST_CHUNK // max(len(xs) * len(own.exits), 1), 1)
    size = -(-len(times) // -(-len(times) // at_once))
    return sum_chunks(weighted, size, (times, paths), weights[:, None].astype(xs.dtype))


def _knockouts(own: Route, point: Point, baselines: Baselines) -> Shares:
    sizes = own.blueprint.sizes
    effects = _mean(lambda x: knock_out(*with_baseline(own, point, x)), baselines)
    shares = effects.mT / sizes.astype(effects.dtype)[None, None]
    return take_last(shares, np.repeat(np.arange(len(sizes)), sizes))
