"""Takes the units and the origins of the data out of a least-squares problem.

A perceptron that reads an input can absorb its shift and scale, and a linear one that
gives an output can absorb those of the targets. The same function is then a network of
other weights on standardised data, where damping and rounding treat all data alike.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ..derivatives import chunk_size, map_chunks
from ..graph import Indices, ranges
from ..network import Network
from ..neurons import Perceptron, as_transfer
from ..parameters import Structure
from ._examples import Examples
from ._least_squares import Vector

_ORDINARY = 8
"""Data whose largest value is within this factor of 1 are left as they are."""
_NARROW = 32
"""That is, unless their mean is this many times their deviation."""


class Edges(NamedTuple):
    """Weights, by their places in the flat vector."""

    weight: Indices
    bias: Indices
    """The place of the bias of each one's unit."""
    column: Indices
    """The input that each reads, or the output that each feeds."""


def _absorbing_edges(structure: Structure) -> tuple[Edges, Edges]:
    """All edges of those inputs, and outputs, that have only free perceptrons there."""
    circuit, owners = structure.circuit, structure.owners()
    place = np.full(len(owners), -1)
    place[structure.flat_positions] = np.arange(len(structure.flat_positions))
    place[np.bincount(owners, minlength=len(owners))[owners] > 1] = -1
    identity = as_transfer("identity")
    is_linear = np.array(
        [own.skeleton.build() == identity for own in circuit.transfers]
    )

    tables = [np.zeros((5, 0), int)]
    for number, columns in enumerate(circuit.body_columns):
        neuron = (family := circuit.family(number)) and family.neuron
        if type(neuron) is Perceptron and neuron.reduction == "sum":
            units = circuit.units_of(circuit.by_body[number])
            fan_in = circuit.fan_in[units.atom]
            weights = circuit.positions[columns["weight"]][
                ranges(units.edge_start, fan_in)
            ]
            bias = place[circuit.positions[columns["bias"]][units.place]]
            by_unit = bias, units.row, is_linear[circuit.transfer_of[units.atom]]
            sources = circuit.sources.take(units.atom).values
            tables.append(
                np.vstack([place[weights], sources, np.repeat(by_unit, fan_in, 1)])
            )
    table = np.hstack(tables)
    weight, source, bias, target, linear = table[:, (table[0] >= 0) & (table[2] >= 0)]

    def count(rows: Indices, each: Any = None) -> Indices:
        return np.bincount(rows, each, circuit.n_rows)

    reads = count(circuit.sources.values, np.repeat(circuit.size, circuit.fan_in))
    exits = count(circuit.exits)
    first = (source < circuit.n_input_rows) & (count(source) == reads + exits)[source]
    is_whole = count(target)[target] == circuit.fan_in[circuit.atom_of_row[target]]
    last = (linear == 1) & is_whole & (exits[target] == 1) & (reads[target] == 0)
    output = np.zeros(circuit.n_rows, int)
    output[circuit.exits] = np.arange(len(circuit.exits))
    return (
        Edges(weight[first], bias[first], source[first]),
        Edges(weight[last], bias[last], output[target[last]]),
    )


class Scale(NamedTuple):
    """A column is `shift + unit * standardised`. Ordinary ones have 0 and 1."""

    shift: Float[Array, " columns"]
    unit: Float[Array, " columns"]

    @property
    def is_odd(self) -> Bool[Array, " columns"]:
        return (self.shift != 0) | (self.unit != 1)


def _scale_of(data: Any, counts: Any, edges: Edges, is_wide: bool) -> Scale:
    """`counts` marks the entries that have weight."""
    counts = jnp.broadcast_to(counts, data.shape)
    largest = abs(data).max(0, where=counts, initial=0)
    size = jnp.where(largest > 0, largest, 1)
    relative = data / size[None]  # whose squares stay in range
    mean, deviation = relative.mean(0, where=counts), relative.std(0, where=counts)
    varies = data.max(0, where=counts, initial=-jnp.inf) > data.min(
        0, where=counts, initial=jnp.inf
    )
    is_narrow = abs(mean) > _NARROW * deviation
    is_small = largest < 1 / _ORDINARY
    if is_wide:  # among many columns of few examples, some look so by chance
        is_narrow, is_small = (is_narrow | ~varies).all(), is_small.all()
    is_odd = (largest > _ORDINARY) | (varies & (is_narrow | is_small))
    is_odd &= np.isin(np.arange(data.shape[1]), edges.column)
    # A power of two changes no digit.
    exponent = jnp.frexp(size * jnp.where(varies, deviation, 1) / 2**0.5)[1]
    return Scale(
        jnp.where(is_odd & varies, size * mean, 0),
        jnp.ldexp(jnp.ones_like(size), jnp.where(is_odd, exponent, 0)),
    )


class Units:
    """Converts flat parameters and examples to standard units, and back."""

    def __init__(self, net: Network, examples: Examples):
        self.first, self.last = _absorbing_edges(net.structure)
        self.is_of_use = bool(len(self.first.weight) or len(self.last.weight))
        counts, is_wide = examples.weights > 0, examples.count <= net.in_size
        self.x = _scale_of(
            examples.xs, counts.any(1, keepdims=True), self.first, is_wide
        )
        self.y = _scale_of(examples.ys, counts, self.last, False)
        self.is_odd = self.x.is_odd.any() | self.y.is_odd.any()

    def examples(self, raw: Examples) -> Examples:
        """The weights make up for the targets' units, so the loss stays what it was."""
        x, y = self.x, self.y
        return replace(
            raw,
            xs=(raw.xs - x.shift[None]) / x.unit[None],
            ys=(raw.ys - y.shift[None]) / y.unit[None],
            weights=raw.weights * y.unit[None] * y.unit[None],
        )

    def standard(self, w: Vector) -> Vector:
        edges = self.first
        weights = w[edges.weight]
        w = w.at[edges.bias].add(weights * self.x.shift[edges.column])
        w = w.at[edges.weight].set(weights * self.x.unit[edges.column])
        return self._outputs_moved(w, 1 / self.y.unit, -self.y.shift / self.y.unit)

    def raw(self, w: Vector) -> Vector:
        w, edges = self._outputs_moved(w, self.y.unit, self.y.shift), self.first
        weights = w[edges.weight] / self.x.unit[edges.column]
        w = w.at[edges.weight].set(weights)
        return w.at[edges.bias].add(-weights * self.x.shift[edges.column])

    def _outputs_moved(self, w: Vector, factor: Array, shift: Array) -> Vector:
        """The parameters whose outputs are `factor * outputs + shift`."""
        weight, bias, column = self.last
        bias, firsts = np.unique(bias, return_index=True)
        w = w.at[weight].set(w[weight] * factor[column])
        return w.at[bias].set(w[bias] * factor[column[firsts]] + shift[column[firsts]])

    def start(self, net: Network, examples: Examples) -> Vector:
        """The raw parameters to start from: the network's own, if it has learnt anything.

        A new network's numbers are meant for standardised data. On other inputs its
        units are saturated or idle. On other targets, the first steps would cross the
        distance with all parameters at once, which saturates the units for good.
        """
        w, data = net.flat_params(), self.examples(examples)
        size = chunk_size(len(data.xs), net.structure.circuit.n_rows, 256)
        errors = (map_chunks(net, size, examples.xs) - examples.ys) / self.y.unit[None]
        mean = (data.weights * data.ys).sum(0) / data.weights.sum(0)
        spread = jnp.nansum(data.weights * (data.ys - mean[None]) ** 2)
        has_learnt = (data.weights * errors**2).sum() < 0.9 * spread

        # Each number is read as raw or as standard, whichever gives it the usual size.
        weight, bias, column = self.first
        unit = _unless_new(w, self.first, self.x.unit)
        moved = w.at[bias].add(w[weight] * self.x.shift[column])
        guess = (
            jnp.where(abs(moved) < abs(w), moved, w).at[weight].multiply(unit[column])
        )
        unit = _unless_new(guess, self.last, 1 / self.y.unit)
        moved = self._outputs_moved(guess, unit, -self.y.shift / self.y.unit)
        scaled = self._outputs_moved(guess, unit, 0 * unit)
        guess = jnp.where(abs(moved) < abs(scaled), moved, scaled)
        return jnp.where(has_learnt, w, self.raw(guess))


def _unless_new(w: Vector, edges: Edges, factor: Array) -> Array:
    """Each column's factor, or 1 where that leaves its weights nearer to 1."""
    count = np.maximum(np.bincount(edges.column, minlength=len(factor)), 1)
    total = jnp.zeros_like(factor).at[edges.column].add(abs(w[edges.weight]))
    size = jnp.log(total / count.astype(w.dtype))
    return jnp.where(abs(size) < abs(size + jnp.log(factor)), 1, factor)


def needs_double(examples: Examples, is_bayesian: bool) -> bool:
    """Whether J'J would lose what matters in the seven digits of float32.

    It holds the square of the part by which an input varies. The evidence also needs its
    eigenvalues in raw units, which spread by the squares of the data's sizes.
    """
    xs, ys = (np.asarray(array, float) for array in (examples.xs, examples.ys))
    is_narrow = (abs(xs.mean(0)) > 100 * xs.std(0)) & (np.ptp(xs, 0) > 0)
    sizes = np.array([abs(xs).max(initial=0), abs(ys).max()])
    is_odd = (sizes > _ORDINARY) | (sizes < 1 / _ORDINARY)
    return bool(is_narrow.any() or (is_bayesian and is_odd.any()))
