"""A node-by-node evaluator, written from the documented formulas and flat layout.

It shares no code with the engine or with the neurons' rules, and JAX differentiates it.
"""

import graphlib
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gffn

FUNCTIONS = {
    "identity": lambda z: z,
    "tanh": jnp.tanh,
    "logistic": lambda z: 1 / (1 + jnp.exp(-z)),
    "softsign": lambda z: z / (1 + jnp.abs(z)),
    "relu": lambda z: jnp.where(z > 0, z, 0),
    "gelu": jax.nn.gelu,
    "silu": lambda z: z / (1 + jnp.exp(-z)),
    "softplus": lambda z: jnp.logaddexp(z, 0),
    "sine": jnp.sin,
    "gaussian": lambda z: jnp.exp(-(z**2) / 2),
    "radial gaussian": lambda q: jnp.exp(-q / 2),
    "radial multiquadric": lambda q: jnp.sqrt(1 + q),
    "radial inverse_multiquadric": lambda q: 1 / jnp.sqrt(1 + q),
    "radial thin_plate": lambda q: q * jnp.log(jnp.sqrt(jnp.where(q > 0, q, 1))),
}
REDUCTIONS = {
    "sum": lambda t: t.sum(1),
    "mean": lambda t: t.mean(1),
    "product": lambda t: t.prod(1),
    "max": lambda t: t.max(1),
    "min": lambda t: t.min(1),
    "median": lambda t: jnp.median(t, 1),
    "maxabs": lambda t: t[jnp.arange(len(t)), jnp.abs(t).argmax(1)],
}


class Cursor:
    def __init__(self, w):
        self.w, self.at = w, 0

    def take(self, *shape):
        start, self.at = self.at, self.at + math.prod(shape)
        return self.w[start : self.at].reshape(shape)

    def units(self, size, *widths):
        """Fields that are laid out unit by unit."""
        return jnp.split(self.take(size, sum(widths)), np.cumsum(widths)[:-1], 1)

    def refill(self, module):
        params, static = eqx.partition(module, eqx.is_inexact_array)
        return eqx.combine(jax.tree.map(lambda a: self.take(*a.shape), params), static)


def transfer(function, z, cursor):
    if isinstance(function, gffn.Transfer):
        return FUNCTIONS[function.name](z)
    if hasattr(function, "transfers"):
        parts = enumerate(function.transfers)
        return jnp.stack([transfer(part, z[unit], cursor) for unit, part in parts])
    return cursor.refill(function)(z)


def psi(mother, u):
    if mother == "product":
        return (-u * jnp.exp(-(u**2) / 2)).prod(1)
    square = (u**2).sum(1)
    return (u.shape[1] - square) * jnp.exp(-square / 2)


def triangle(values, n, offset):
    return jnp.zeros((len(values), n, n)).at[:, *np.triu_indices(n, offset)].set(values)


def b_splines(neuron, x):
    """By the recurrence of Cox and de Boor over all knots, as `[inputs, splines]`."""
    (low, high), degree = neuron.span, neuron.degree
    step = (high - low) / neuron.intervals
    t, x = low + step * np.arange(-degree, neuron.intervals + degree + 1), x[:, None]
    b = ((t[:-1] <= x) & (x < t[1:])).astype(x.dtype)
    for k in range(1, degree + 1):
        b = ((x - t[: -k - 1]) * b[:, :-1] + (t[k + 1 :] - x) * b[:, 1:]) / (k * step)
    return b


def body(neuron, inputs, cursor):
    x = jnp.concatenate([jnp.zeros(0, cursor.w.dtype), *(a.ravel() for a in inputs)])
    m, n = getattr(neuron, "size", None), len(x)
    match neuron:
        case gffn.Perceptron():
            w, b = cursor.units(m, n, 1)
            empty = float(neuron.reduction == "product")
            return (REDUCTIONS[neuron.reduction](w * x) if n else empty) + b[:, 0]
        case gffn.VectorThreshold():
            w, t = cursor.units(m, n, n)
            return (w * (x - t)).sum(1)
        case gffn.DiagonalQuadratic():
            q, w, b = cursor.units(m, n, n, 1)
            return q @ x**2 + w @ x + b[:, 0]
        case gffn.GaussianBars():
            w, c, s = cursor.units(m, n, n, n)
            return (w * jnp.exp(-((x - c) ** 2) / (2 * jnp.exp(s) ** 2))).sum(1)
        case gffn.Spline():
            w, c = cursor.units(m, n, n * (neuron.intervals + neuron.degree))
            return w @ FUNCTIONS["silu"](x) + c @ b_splines(neuron, x).ravel()
        case gffn.RBF():
            c, s = cursor.units(m, n, 1 if neuron.width == "unit" else n)
            return (((x - c) / jnp.exp(s)) ** 2).sum(1)
        case gffn.Wavelet():
            t, d = cursor.units(m, n, n)
            return psi(neuron.mother, jnp.exp(d) * (x - t))
        case gffn.RotatedWavelet():
            t, d = cursor.take(m, n), cursor.take(m, n)
            upper = triangle(cursor.take(m, n * (n - 1) // 2), n, 1)
            k = upper - upper.mT
            rotation = jnp.linalg.solve(jnp.eye(n) + k, jnp.eye(n) - k)
            return psi(
                neuron.mother, jnp.exp(d) * jnp.einsum("uij,uj->ui", rotation, x - t)
            )
        case gffn.HyperBF():
            c, factor = cursor.take(m, n), cursor.take(m, n, n)
            return (jnp.einsum("uij,uj->ui", factor, x - c) ** 2).sum(1)
        case gffn.Quadratic():
            upper = triangle(cursor.take(m, n * (n + 1) // 2), n, 0)
            q = upper + jnp.triu(upper, 1).mT
            return q @ x @ x + cursor.take(m, n) @ x + cursor.take(m)
        case gffn.Add():
            return sum(inputs)
        case gffn.Multiply():
            return math.prod(inputs)
        case gffn.Concatenate():
            return x
        case gffn.Select():
            return x[np.array(neuron.indices)]
        case gffn.Softmax():
            return jnp.exp(x - x.max()) / jnp.exp(x - x.max()).sum()
        case gffn.AutodiffNeuron():
            return jnp.atleast_1d(cursor.refill(neuron.module)(*inputs))
    raise NotImplementedError(neuron)


class Oracle:
    """`oracle(w, x)` for one example, where `w` has every parameter of every node."""

    def __init__(self, net):
        self.nodes, self.outputs = net.unpack(), net.outputs
        self.shapes = {name: net.shape(name) for name in net.inputs}
        self.inner, self.starts, self.size = {}, {}, 0
        for name, (neuron, _) in self.nodes.items():
            self.starts[name] = self.size
            if isinstance(neuron, gffn.Network):
                self.inner[name] = Oracle(neuron)
                self.size += self.inner[name].size
            else:
                leaves = jax.tree.leaves(eqx.filter(neuron, eqx.is_inexact_array))
                self.size += sum(leaf.size for leaf in leaves)

    def values(self, w, x, shifts=None):
        """`shifts` adds to named outputs, which frees them to first order."""
        shifts, given = shifts or {}, Cursor(x)
        values = {name: given.take(*shape) for name, shape in self.shapes.items()}
        values = {name: value + shifts.get(name, 0) for name, value in values.items()}
        graph = {name: sources for name, (_, sources) in self.nodes.items()}
        for name in graphlib.TopologicalSorter(graph).static_order():
            if name in values:
                continue
            neuron, sources = self.nodes[name]
            inputs, cursor = (
                [values[s] for s in sources],
                Cursor(w[self.starts[name] :]),
            )
            if name in self.inner:
                y = self.inner[name](
                    cursor.w, jnp.concatenate([a.ravel() for a in inputs])
                )
            else:
                y = body(neuron, inputs, cursor)
                if hasattr(neuron, "transfer"):
                    y = transfer(neuron.transfer, y, cursor)
            values[name] = y + shifts.get(name, 0)
        return values

    def __call__(self, w, x, shifts=None):
        values = self.values(w, x, shifts)
        return jnp.concatenate([values[name].ravel() for name in self.outputs])

    def batch(self, w, xs):
        return jax.vmap(self, (None, 0))(w, xs)


def assert_close(actual, expected, tolerance=1e-10):
    """Each pair of leaves agrees to the tolerance, absolutely or relatively."""
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for a, b in pairs:
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False)
