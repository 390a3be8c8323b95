"""Evaluates what JAX traces with NumPy.

XLA takes ten times as long to compile the oracle's derivatives as JAX takes to find them,
and each is run once.
"""

import jax
import numpy as np
from jax.extend.core import Literal


def broadcast_in_dim(x, *, shape, broadcast_dimensions, **_):
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def slice_(x, *, start_indices, limit_indices, strides):
    strides = strides or [1] * x.ndim
    return x[*map(slice, start_indices, limit_indices, strides, strict=True)]


def dot_general(a, b, *, dimension_numbers, **_):
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    shared = dict(zip(summed_b + batch_b, summed_a + batch_a, strict=True))
    of_a = range(a.ndim)
    of_b = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [axis for axis in [*of_a, *of_b] if axis not in shared.values()]
    return np.einsum(a, of_a, b, of_b, [*batch_a, *free])


def pad(x, value, *, padding_config):
    if any(min(low, high) < 0 or between for low, high, between in padding_config):
        return jax.lax.pad(x, value, padding_config)
    return np.pad(x, [sides[:2] for sides in padding_config], constant_values=value)


def elementwise(function):
    return lambda *arrays, **_: function(*arrays)


ALIKE = ["add", "abs", "exp", "log", "sqrt", "square", "tanh", "sin", "cos"]
RULES = {
    **{name: elementwise(getattr(np, name)) for name in ALIKE},
    "add_any": elementwise(np.add),
    "sub": elementwise(np.subtract),
    "mul": elementwise(np.multiply),
    "div": elementwise(np.divide),
    "neg": elementwise(np.negative),
    "eq": elementwise(np.equal),
    "lt": elementwise(np.less),
    "le": elementwise(np.less_equal),
    "gt": elementwise(np.greater),
    "ge": elementwise(np.greater_equal),
    "one_minus_square": elementwise(lambda x: (1 + x) * (1 - x)),
    "integer_pow": lambda x, y: x**y,
    "convert_element_type": lambda x, **_: x,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "reduce_sum": lambda x, axes, **_: x.sum(axes),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "broadcast_in_dim": broadcast_in_dim,
    "slice": slice_,
    "dot_general": dot_general,
    "pad": pad,
}


def evaluate(jaxpr, arrays):
    values = dict(zip(jaxpr.invars, arrays, strict=True))
    values.update(zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def read(var):
        value = var.val if isinstance(var, Literal) else values[var]
        return np.asarray(value, var.aval.dtype)

    for equation in jaxpr.eqns:
        primitive, params = equation.primitive, equation.params
        operands = [*map(read, equation.invars)]
        if primitive.name in ("jit", "custom_jvp_call", "remat2"):
            results = evaluate(params.get("jaxpr") or params["call_jaxpr"], operands)
        else:  # XLA gets what is rare, one operation at a time
            results = RULES.get(primitive.name, primitive.bind)(*operands, **params)
            results = results if primitive.multiple_results else [results]
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def by_numpy(function):
    """Stands in for `jax.jit`, for expected values."""

    def interpreted(*arguments):
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        with np.errstate(all="ignore"):
            results = evaluate(jaxpr, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return interpreted
