"""The product of sensitivities with dN_w (Theorem 2), which never forms dN_w.

Most parameters affect one unit, so their Jacobian column is a product of two numbers:

- for a perceptron's, delta[unit] * x[source], where delta = A * slope;
- for any other edge-wise neuron's, A[unit] * (the unit's derivative by the parameter).

The rest go through their neuron's own VJP, once for each example and output.
"""

import math
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from ..compiler import Circuit, Family, find_blocks
from ..engine import Point, backprop, direct, route
from ..graph import Indices
from ..neurons import evolve, has_slope
from ..parameters import FROZEN, Structure
from ._chain import Sensitivities, take_last

_MOST_LAYERS = 12


class Layer(NamedTuple):
    """Perceptron units that all read the same rows."""

    rows: Indices
    sources: Indices
    flat: Int[np.ndarray, "units sources+1"]
    """The places in the flat vector."""


class LayerFactors(NamedTuple):
    """The layer's block of the Jacobian is `delta[b, o, unit] * x[b, source]`."""

    delta: Float[Array, "batch seeds units"]
    x: Float[Array, "batch sources+1"]


def _is_affine(family: Family) -> bool:
    """Whether the argument is w . x + b, as the constant partial derivatives tell."""
    if family.linear_field is None or len(family.unit_fields) != 1:
        return False
    if family.neuron.reduction != "sum" or any(family.shapes.values()):
        return False
    probe = np.ones((1, 1, 1))
    neuron = evolve(family.neuron, **dict.fromkeys(family.unit_fields, probe))
    by_total, by_field = neuron.combine_partials(probe, probe)  # pyright: ignore
    return all(
        isinstance(by, float | int) and by == 1 for by in (by_total, *by_field.values())
    )


def _spread_product(
    first: Float[Array, "batch seeds _"],
    places: Indices,
    second: Float[Array, "batch _"],
    others: Indices,
) -> Float[Array, "batch seeds places"]:
    def product(first: Array, second: Array) -> Array:
        return take_last(first, places) * take_last(second, others)[:, None]

    def unreachable(first: Array, second: Array) -> Array:
        return jnp.zeros_like(first, shape=(*first.shape[:2], len(places)))

    # XLA's CPU back end would fuse all that leads to the factors into this product, and
    # redo it for each entry, four times slower. Only a branch stops it.
    return lax.cond(lax.optimization_barrier(True), product, unreachable, first, second)


class Factoring:
    """Sorts a network's trainable parameters into those three groups."""

    def __init__(self, structure: Structure):
        self.structure, self.blueprint = structure, structure.blueprint
        circuit: Circuit = structure.circuit
        self.circuit, self.n_flat = circuit, len(structure.flat_positions)
        place = np.full(self.blueprint.n_params(), -1)
        place[structure.flat_positions] = np.arange(self.n_flat)
        place = np.where(
            structure.leaf_groups() == FROZEN, -1, place[structure.owners()]
        )
        # The columns of a node that reaches no output are zero, even if its value is NaN.
        is_live = np.repeat(route(self.blueprint).needed, circuit.n_params)
        self.flat = [np.where(is_live, place, -1)[own] for own in circuit.positions]
        """For each entry of each column, its place in the flat vector, or -1."""

        trained = {c for c, flat in enumerate(self.flat) if (flat >= 0).any()}
        elementwise = np.array(
            [has_slope(t.skeleton.build()) for t in circuit.transfers]
        )
        self.affine: list[int] = []
        self.separable: list[int] = []
        for number, body in enumerate(circuit.bodies):
            own = trained & set(circuit.body_columns[number].values())
            atoms = circuit.by_body[number]
            if (
                own
                and isinstance(body, Family)
                and elementwise[circuit.transfer_of[atoms]].all()
            ):
                (self.affine if _is_affine(body) else self.separable).append(number)
        self.affine_columns, self.separable_columns = (
            tuple(
                c
                for b in bodies
                for c in circuit.body_columns[b].values()
                if c in trained
            )
            for bodies in (self.affine, self.separable)
        )
        self.other_columns = tuple(
            sorted(trained - {*self.affine_columns, *self.separable_columns})
        )

        trains = np.zeros(len(circuit.size), bool)
        for number in trained:
            column = circuit.columns[number]
            trains[np.repeat(column.atoms, column.lengths)[self.flat[number] >= 0]] = (
                True
            )
        self.atoms = np.flatnonzero(trains)
        self.rows = np.sort(circuit.rows_of(self.atoms))
        """The rows whose sensitivities are needed."""

    @cached_property
    def layers(self) -> list[Layer] | None:
        """The trainable parameters as a few dense layers, if they are just that."""
        circuit = self.circuit
        if self.separable or self.other_columns or self.structure.owner is not None:
            return None
        layers = []
        for number in self.affine:
            atoms = self.atoms[circuit.body_of[self.atoms] == number]
            blocks = find_blocks(circuit, atoms, smallest=0)
            if len(blocks.size) > _MOST_LAYERS:
                return None
            weights, biases = (
                self.flat[c] for c in circuit.body_columns[number].values()
            )
            for block, leader in enumerate(blocks.leaders):
                units, sources = (
                    circuit.units_of(blocks.atoms[block]),
                    circuit.sources[leader],
                )
                edges = units.edge_start[:, None] + np.arange(len(sources))
                flat = np.concatenate([weights[edges], biases[units.place, None]], 1)
                layers.append(Layer(units.row, sources, flat))
        whole = layers and all((layer.flat >= 0).all() for layer in layers)
        whole = whole and sum(layer.flat.size for layer in layers) == self.n_flat
        return sorted(layers, key=lambda layer: layer.flat[0, 0]) if whole else None

    def _slopes(self, point: Point, rows: Indices) -> Float[Array, "batch rows"]:
        """A perceptron's slope is its derivative by its own bias."""
        biases = tuple(max(self.circuit.body_columns[b].values()) for b in self.affine)
        ones = [jnp.ones_like(point.columns[c]) for c in biases]
        own = route(self.blueprint, rows, None, biases, local=True)
        return direct(own, point, ones, point.x[:, :0])

    def layer_factors(
        self, point: Point, values: Array, a: Sensitivities
    ) -> list[LayerFactors]:
        """`values` has every row for each example."""
        slopes = Sensitivities(self._slopes(point, self.rows)[:, None], self.rows)
        ones = jnp.ones_like(values[:, :1])
        return [
            LayerFactors(
                a.at(layer.rows) * slopes.at(layer.rows),
                jnp.concatenate([take_last(values, layer.sources), ones], 1),
            )
            for layer in self.layers or []
        ]

    @cached_property
    def _tables(self) -> tuple[Indices, Indices, Indices]:
        """For each entry with two factors: its flat place, its row, and its second
        factor's place among the rows' values, a 1, and the separable columns.
        """
        circuit, parts, start = self.circuit, [], self.circuit.n_rows + 1
        for number in self.affine_columns + self.separable_columns:
            column = circuit.columns[number]
            units, on_edges = circuit.units_of(column.atoms), column.scope == "edge"
            rows = (
                np.repeat(units.row, circuit.fan_in[units.atom])
                if on_edges
                else units.row
            )
            rows = np.repeat(rows, math.prod(column.shape))
            if number in self.separable_columns:
                second, start = start + np.arange(len(rows)), start + len(rows)
            elif on_edges:
                second = circuit.sources.take(units.atom).values
            else:
                second = np.full(len(rows), circuit.n_rows)
            parts.append(np.stack([self.flat[number], rows, second]))
        table = np.concatenate([np.zeros((3, 0), int), *parts], 1)
        flat, rows, second = table[:, table[0] >= 0]
        return flat, rows, second

    def _local(self, point: Point, columns: tuple[int, ...], bars: Array) -> Array:
        """The columns' cotangents for each example and seed of `bars`, joined."""
        own = route(self.blueprint, self.rows, None, columns, local=True)

        def one(example: Point, bar: Array) -> Array:
            example = jax.tree.map(lambda array: array[None], example)
            return jnp.concatenate(
                backprop(own, example._replace(columns=point.columns), bar[None])[0]
            )

        return jax.vmap(jax.vmap(one, (None, 0)))(point._replace(columns=()), bars)

    def _rest(self, point: Point, a: Sensitivities) -> tuple[Array, Indices]:
        """The entries that have no two factors, with zeros for dead ends, and their places."""
        dead = np.setdiff1d(np.arange(self.n_flat), np.concatenate(self.flat))
        entries = jnp.zeros_like(a.array, shape=(*a.array.shape[:2], len(dead)))
        if self.other_columns:
            own = self._local(point, self.other_columns, a.at(self.rows))
            entries = jnp.concatenate([entries, own], 2)
        return entries, np.concatenate(
            [dead, *(self.flat[c] for c in self.other_columns)]
        )

    def jacobian(
        self, point: Point, values: Array, a: Sensitivities
    ) -> Float[Array, "batch seeds w"]:
        circuit, (flat, rows, second) = self.circuit, self._tables
        factors = [values, jnp.ones_like(values[:, :1])]
        if self.separable_columns:
            ones = jnp.ones_like(point.x, shape=(len(values), 1, len(self.rows)))
            factors.append(self._local(point, self.separable_columns, ones)[:, 0])
        first = a.array
        if self.affine:
            is_affine = np.isin(
                circuit.body_of[circuit.atom_of_row[a.rows]], self.affine
            )
            first = (
                first * jnp.where(is_affine, self._slopes(point, a.rows), 1)[:, None]
            )
        places, factors = a.places(rows), jnp.concatenate(factors, 1)
        rest, rest_flat = self._rest(point, a)

        def entries(chosen: Indices) -> Array:
            """Numbers count the two-factor entries first, and then the rest."""
            is_rest = chosen >= len(flat)
            own = chosen[~is_rest]
            product = _spread_product(first, places[own], factors, second[own])
            if not is_rest.any():
                return product
            joined = jnp.concatenate(
                [product, take_last(rest, chosen[is_rest] - len(flat))], 2
            )
            return take_last(joined, np.argsort(np.argsort(is_rest, kind="stable")))

        # Each place takes its first entry, and tied parameters add their other uses.
        flat_of = np.append(flat, rest_flat)
        trained = np.flatnonzero(flat_of >= 0)
        firsts = trained[np.unique(flat_of[trained], return_index=True)[1]]
        copies, jacobian = np.setdiff1d(trained, firsts), entries(firsts)
        return (
            jacobian.at[..., flat_of[copies]].add(entries(copies))
            if len(copies)
            else jacobian
        )
