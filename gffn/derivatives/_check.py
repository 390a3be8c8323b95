"""Tests a neuron's hand-written rules against JAX's autodiff of its value."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PRNGKeyArray

from ..drafts import RUN_ONCE
from ..graph import Name, offsets
from ..intake import as_dtype, as_floats, at_least_float32
from ..network import Network, as_inputs
from ..neurons import AbstractNeuron, Comparison, Noise, Shape, rule_comparisons

_EXAMPLES = 13
Visitor = Callable[[Name, AbstractNeuron, Array, list[Shape]], None]


def check_neuron(
    neuron: Any,
    input_sizes: int | Sequence[int | Sequence[int]],
    dtype: DTypeLike | None = None,
    *,
    xs: ArrayLike | None = None,
    key: PRNGKeyArray,
) -> None:
    """Raises an error that names the rule, if one of the neuron's rules is wrong.

    Each rule is compared with autodiff at random parameters and inputs, and so is the
    slope of a `Transfer`. Then a network runs the neuron, and its value, JVP, VJP and
    the adjoint identity between these two are checked. For a `Network`, so is each node.

    **Arguments:**

    - `neuron`: anything that can be a node.
    - `input_sizes`: the size or shape of each predecessor.
    - `dtype`: float32 or float64; `None` follows JAX's x64 setting.
    - `xs`: inputs of shape `[examples, fan_in]`, if random ones leave its domain.

    >>> import gffn
    >>> check_neuron(gffn.RBF(3), [2, 1], key=jr.key(0))
    """
    sizes = input_sizes if isinstance(input_sizes, Sequence) else [input_sizes]
    dtype = at_least_float32(as_dtype(dtype))
    rng = np.random.default_rng(np.asarray(jr.bits(key, (4,), np.uint32)))

    def noise(*shape: int) -> np.ndarray:
        return rng.normal(size=shape).astype(dtype)

    title, inputs = type(neuron).__name__, dict(enumerate(sizes))
    net = Network(inputs, {title: (neuron, [*inputs])}, dtype=dtype, key=key).unfreeze()
    # Initial values are often 0 or 1, which would hide a missing term or factor.
    w = np.asarray(net.flat_params())
    net = net.with_flat_params(w + 0.2 * noise(len(w)))
    if xs is None:
        xs = noise(_EXAMPLES, net.in_size) * np.linspace(0.3, 2, _EXAMPLES)[:, None]
    given = as_floats(as_inputs(net.structure.blueprint, xs), "`xs`", dtype)
    xs = given.reshape(math.prod(given.shape[:-1]), net.in_size)
    # The single rules come first, since a wrong one spoils all that follows.
    for compare in (_compare_rules, _compare_sweeps):
        run = jax.jit(partial(compare, noise, title), compiler_options=RUN_ONCE)
        for comparison in run(net, xs):
            comparison.check()


def _values(net: Network, xs: Array, visit: Visitor | None = None) -> Array:
    """The output by the neurons' own `__call__`. `visit` sees each with its inputs."""
    starts = offsets([math.prod(net.shape(name)) for name in net.inputs])
    values = {
        name: xs[:, starts[i] : starts[i + 1]].reshape(len(xs), *net.shape(name))
        for i, name in enumerate(net.inputs)
    }
    for name in chain.from_iterable(net.graph.layers()):
        neuron = net.neuron(name)
        inputs = [values[source] for source in net.graph.predecessors(name)]
        if isinstance(neuron, Network):
            y = _values(neuron, _joined(inputs, xs), visit)
        else:
            if visit is not None:
                visit(name, neuron, _joined(inputs, xs), [a.shape[1:] for a in inputs])
            y = _batched(neuron, inputs, xs)
        if net.graph.index(name) in net.structure.blueprint.norms:
            # The neuron comes without its normalisation, so only its rules are checked.
            y = net.unpack()[name][0](_joined(inputs, xs))
        values[name] = y.reshape(len(xs), *net.shape(name))
    return _joined([values[name] for name in net.outputs], xs)


def _batched(neuron: AbstractNeuron, inputs: list[Array], xs: Array) -> Array:
    return jax.vmap(lambda inputs, _: neuron(*inputs))(inputs, xs).astype(xs.dtype)


def _joined(arrays: list[Array], xs: Array) -> Array:
    return jnp.concatenate([xs[:, :0], *(a.reshape(len(xs), -1) for a in arrays)], 1)


def _compare_rules(
    noise: Noise, title: str, net: Network, xs: Array
) -> list[Comparison]:
    found: list[Comparison] = []

    def visit(
        name: Name, neuron: AbstractNeuron, x: Array, shapes: list[Shape]
    ) -> None:
        kind = type(neuron).__name__
        owner = kind if name == title else f"{kind} at node {name!r}"
        found.extend(rule_comparisons(neuron, x, tuple(shapes), noise, owner))

    _values(net, xs, visit)
    return found


def _compare_sweeps(
    noise: Noise, title: str, net: Network, xs: Array
) -> list[Comparison]:
    def sweeps(function: Callable[[Network, Array], Array]) -> tuple:
        def flat(w: Array, xs: Array) -> Array:
            return function(net.with_flat_params(w), xs)

        return *jax.jvp(flat, (w, xs), dots), jax.vjp(flat, w, xs)[1](y_bar)

    w = net.flat_params()
    dots, y_bar = (noise(*w.shape), noise(*xs.shape)), noise(len(xs), net.out_size)
    (y, y_dot, bars), expected = sweeps(Network.__call__), sweeps(_values)
    # The sum of the magnitudes sets the scale, since the terms may cancel.
    scale, pulled = (
        jnp.abs(y_bar * y_dot).sum(),
        sum(map(jnp.vdot, bars, dots, strict=True)),
    )
    return [
        Comparison(f"The value of {title} is another in a network", y, expected[0]),
        Comparison(f"The JVP of {title} is wrong", y_dot, expected[1]),
        Comparison(f"The VJP of {title} is wrong", bars, expected[2]),
        Comparison(
            f"The adjoint identity between the JVP and VJP of {title} fails",
            (pulled, scale),
            (jnp.vdot(y_bar, y_dot), scale),
        ),
    ]
