"""Jacobians and sensitivities."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from jaxtyping import Array

from ..engine import linearise, route
from ..graph import Indices, Name
from ..network import (
    Network,
    NodeValues,
    point_of,
    require_network,
    result_dtype,
    unit_labels,
)
from ._chain import run
from ._examples import factor_chunk, flat_batch
from ._memory import check_fits, chunk_size, map_chunks
from ._orders import Backprop
from ._problem import Method, Problem, compiled, output_size, seed_of
from ._rules import float_inputs


def jacobian(
    net: Network,
    x: Any,
    wrt: Literal["params", "inputs"] = "params",
    method: Method = "auto",
    output_fn: Callable[[Array], Array] | None = None,
    *,
    by_node: bool = False,
) -> Any:
    """The derivative of each output by each parameter or input, for each example.

    **Arguments:**

    - `x`: one example or a batch, as for calling the network.
    - `wrt`: `"params"`, whose columns follow `net.flat_params()`, or `"inputs"`.
    - `method`: `"direct"` (Theorem 1), `"backprop"` (Theorems 2 to 4), `"mixed"` (both,
      meeting at a narrow place), or `"auto"`; see `jacobian_method`.
    - `output_fn`: a function of one example's outputs, to differentiate in their place
      (Theorem 5). A scalar counts as one output.
    - `by_node`: gives a mapping from each name to its columns.

    **Returns:** an array of shape `[..., outputs, len(w)]` or `[..., outputs, inputs]`.
    """
    require_network(net)
    if by_node and wrt == "inputs":
        if method not in ("auto", "backprop"):
            raise ValueError(
                f"By node, inputs need back-propagation, but got {method=}."
            )
        return sensitivities(net, x, output_fn=output_fn)
    x, rows = float_inputs(net, x)
    array = _jacobian(net, x, wrt, method, output_fn)
    if not by_node:
        return array
    labels = output_labels(net, net.outputs, output_fn, array)
    return NodeValues(array, net.structure.blueprint, labels, net.structure, rows)


@compiled
def _jacobian(
    net: Network, x: Array, wrt: Any, method: Method, output_fn: Any
) -> Array:
    problem = Problem(net, wrt, method, output_size(output_fn, net))
    shape = (*x.shape[:-1], problem.n_seeds, problem.width)
    check_fits(
        f"A Jacobian of shape {shape}",
        math.prod(shape),
        net.dtype,
        "Pass fewer examples, or use `gffn.vjp`, `gffn.gauss_newton` or `gffn.ntk`, "
        "which do not hold it.",
    )
    xs = flat_batch(x)
    size = factor_chunk(problem, len(xs))
    array = map_chunks(lambda xs: problem.jacobian(xs, seed_of(output_fn)), size, xs)
    return array.reshape(shape).astype(result_dtype(net, x))


@dataclass(frozen=True, repr=False)
class Choice:
    """What `method="auto"` picks, and the times that it predicts for one example."""

    method: str
    microseconds: dict[str, float]

    def __repr__(self) -> str:
        times = ", ".join(
            f"{name} {time:.3g}" for name, time in self.microseconds.items()
        )
        return (
            f"{self.method!r}, by predicted microseconds per example in sweeps: {times}"
        )


def jacobian_method(
    net: Network,
    wrt: Literal["params", "inputs"] = "params",
    output_dim: int | None = None,
) -> Choice:
    """The method that `jacobian` picks, and why. `output_dim` is `output_fn`'s size.

    The prediction weighs each method's seeds by the part of the plan that they visit,
    where a dense edge costs less than a gathered one. Writing the result takes the same
    time in all methods and is left out.
    """
    require_network(net)
    problem = Problem(net, wrt, "auto", output_dim)
    times = {name: float(order.time) / 1000 for name, order in problem.orders.items()}
    return Choice(problem.choice, times)


def sensitivities(
    net: Network,
    x: Any,
    of: Name | Iterable[Name] | Callable[[Array], Array] | None = None,
    output_fn: Callable[[Array], Array] | None = None,
) -> NodeValues:
    """The derivative by every input and every node's output, from one sweep.

    This is A(l, k) of Theorem 4: how l changes if node k's output is moved freely.

    **Arguments:**

    - `of`: the node or nodes l; by default the outputs. It may also be `output_fn`.
    - `output_fn`: a function of one example's values of these, to differentiate.

    **Returns:** a mapping from names to arrays of shape `[..., outputs, *shape]`.
    """
    require_network(net)
    if callable(of):
        of, output_fn = None, of
    names = net.outputs if of is None else net.graph.named(net.graph.indices(of))
    x, rows = float_inputs(net, x)
    array = _sensitivities(net, x, names, output_fn)
    labels = output_labels(net, names, output_fn, array)
    return NodeValues(array, net.structure.blueprint, labels, examples=rows)


@compiled
def _sensitivities(
    net: Network, x: Array, names: tuple[Name, ...], output_fn: Any
) -> Array:
    blueprint, circuit = net.structure.blueprint, net.structure.circuit
    exits: Indices = circuit.ports.take(net.graph.indices(names)).values
    own = route(blueprint, exits, circuit.ports.values)
    n_seeds = output_size(output_fn, net, len(exits)) or len(exits)
    shape = (*x.shape[:-1], n_seeds, len(own.entries))
    alternative = "Pass fewer examples, or name one output in `of`."
    check_fits(
        f"Sensitivities of shape {shape}", math.prod(shape), net.dtype, alternative
    )

    def chunk(xs: Array) -> Array:
        y, point = linearise(own, point_of(net, xs)[0])
        seed = seed_of(output_fn)
        return run(
            Backprop([own], 0.0), exits, point, seed and seed(y).astype(y.dtype)
        ).array

    xs = flat_batch(x)
    array = map_chunks(chunk, chunk_size(len(xs), n_seeds * circuit.n_rows), xs)
    return array.reshape(shape).astype(result_dtype(net, x))


def output_labels(
    net: Network, names: Iterable[Name], output_fn: Any, array: Array
) -> tuple[Name, ...]:
    if output_fn is not None:
        return tuple(range(array.shape[-2]))
    return tuple(
        label
        for name in names
        for label in unit_labels(name, math.prod(net.shape(name)))
    )
