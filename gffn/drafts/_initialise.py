"""Initial values for the parameters that a declaration leaves empty."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, PRNGKeyArray

from ..compiler import Circuit, Family, General
from ..graph import Indices, Ragged, offsets
from ..intake import at_least_float32, is_traced
from ..neurons import AbstractEdgewiseNeuron, BatchNorm, Draw, evolve
from ..parameters import (
    host,
    in_bucket,
    jit_latest,
    join,
    put,
    repeat,
    segment_sums,
    summed_weights,
)

# However deep a network is, its units mix their inputs as much as this many random
# levels would.
_MIXING = 2
Given = dict[str, tuple[Any, Bool[np.ndarray, " entries"]]]


def initial_columns(
    circuit: Circuit,
    given: list[Any],
    known: list[Bool[np.ndarray, " entries"]],
    dtype: DTypeLike,
    key: PRNGKeyArray,
    network: Indices | None = None,
) -> list[Any]:
    """The given columns, with new values wherever they are not known.

    If the atoms belong to several networks, `network` says to which.
    """
    working, columns = at_least_float32(dtype), list(given)
    network = np.zeros_like(circuit.level) if network is None else network
    is_deep, noise = _are_deep(circuit, network), _noise(circuit, key, working)
    first, *others = (
        _Initialiser(circuit, noise, deep) for deep in np.unique(is_deep).tolist()
    )
    for number, body in enumerate(circuit.bodies):
        own = circuit.body_columns[number]
        if all(known[column].all() for column in own.values()):
            continue
        atoms = circuit.by_body[number]
        if isinstance(body, Family):
            fields = {name: (given[c], known[c]) for name, c in own.items()}
            drawn = first.family(body, atoms, fields)
            for deep in others:
                for name, values in deep.family(body, atoms, fields).items():
                    lengths = circuit.columns[own[name]].lengths
                    where = np.repeat(is_deep[network[atoms]], lengths)
                    drawn[name] = np.where(where, values, drawn[name])
        else:
            assert isinstance(body, General)
            drawn = _general(body, len(atoms), working, key, np.asarray(1 + number))
        for name, values in drawn.items():
            column = own[name]
            columns[column] = _keeping(values, given[column], known[column], dtype)
    return columns


def _keeping(drawn: Any, given: Any, known: np.ndarray, dtype: DTypeLike) -> Any:
    if known.all():
        return given.astype(dtype)
    drawn, kept = host(drawn).ravel().astype(dtype, copy=False), np.flatnonzero(known)
    return put(drawn, kept, given[kept].astype(dtype)) if len(kept) else drawn


@jit_latest
def _normal(key: PRNGKeyArray, count: int, dtype: DTypeLike) -> Any:
    return jr.normal(jr.fold_in(key, 0), (count,), dtype)


def _noise(circuit: Circuit, key: PRNGKeyArray, dtype: DTypeLike) -> Any:
    count = sum(c.size for c in circuit.columns if c.scope in ("edge", "unit"))
    # A rounded length lets networks of similar size share the compiled generator.
    step = 1 << min(max(count.bit_length(), 12), max(count.bit_length() - 4, 20))
    return host(_normal(key, -(-count // step) * step, dtype))


@jit_latest
def _general(
    body: General, count: int, dtype: DTypeLike, key: Any, stream: Any
) -> dict:
    neuron = body.skeleton.build()
    draw = jax.vmap(lambda key: neuron.init(body.fan_in, dtype, key))
    return draw(jr.split(jr.fold_in(key, stream), count))


def _are_deep(circuit: Circuit, network: Indices) -> Bool[np.ndarray, " networks"]:
    """Whether neurons must start so as to preserve a signal; see `Draw.deep`.

    A level whose units have n inputs each adds about 1 / n to the variance of the
    signal's logarithm, so a few narrow levels do the harm of many wide ones.
    """
    families = map(circuit.family, range(len(circuit.bodies)))
    is_norm = np.array([isinstance(f and f.neuron, BatchNorm) for f in families])
    size = np.where(is_norm[circuit.body_of], 0, circuit.size)
    last = np.zeros(network.max() + 1, int)
    np.maximum.at(last, network, circuit.level)
    firsts = offsets(last + 1)[:-1]
    level = firsts[network] + circuit.level
    units = np.bincount(level, size * (circuit.level > 0))
    edges = np.bincount(level, size * circuit.fan_in)
    depth, noise = np.add.reduceat([units > 0, units / np.maximum(edges, 1)], firsts, 1)
    return (depth >= 12) | (noise > 1)


class _Initialiser:
    """Initialises whole families at once, as flat arrays over their edges and units."""

    def __init__(self, circuit: Circuit, noise: Any, deep: bool):
        self.circuit, self.noise, self.deep = circuit, noise, deep
        self.dtype = dtype = noise.dtype
        rest = np.zeros(len(circuit.atoms.kinds) + 1, dtype)
        for number, kind in enumerate(circuit.atoms.kinds):
            if isinstance(kind.body, Family):
                neuron = _with_transfer(kind.body, kind.transfer.build())
                rest[number] = neuron.resting_output(self.deep)
        self.rest = rest[np.append(circuit.atoms.kind_of, -1)[circuit.atom_of_row]]

    def _take_noise(self, count: int) -> Any:
        taken, self.noise = self.noise[:count], self.noise[count:]
        return taken

    def _preserving(self, noise: Any, atoms: Indices, lengths: Indices) -> Any:
        """Noise for the weights of a deep network. `lengths` are the units' fan-ins.

        A product of many random matrices tends to zero even if each row has norm 1.
        So each unit mostly passes on one input, its neighbour the next one, and only
        the rest of its variance mixes them. Then each node's norm is made exact.
        """
        level = self.circuit.level[atoms]
        mixed = min(1.0, _MIXING / (self.circuit.level.max() + 1))
        units = np.flatnonzero(lengths * np.repeat(level, self.circuit.size[atoms]))
        passed = np.zeros(len(noise), self.dtype)
        passed[offsets(lengths)[units] + units % lengths[units]] = np.sqrt(
            lengths[units] * (1 / mixed - 1)
        )
        noise = noise + passed * (2 * (noise > 0).astype(self.dtype) - 1)
        # The first level counts as one node, or units with one input would be alike.
        counts = self.circuit.size[atoms] * self.circuit.fan_in[atoms]
        counts = np.append(counts[level == 0].sum(), counts[level > 0])
        power = segment_sums(noise * noise, counts) / np.maximum(counts, 1).astype(
            self.dtype
        )
        return noise / repeat(power**0.5, counts)

    def family(self, family: Family, atoms: Indices, given: Given) -> dict[str, Any]:
        circuit, parts = self.circuit, []
        groups = Ragged.grouped(circuit.transfer_of[atoms], atoms, 0)
        for group in np.flatnonzero(groups.lengths):
            neuron = _with_transfer(family, circuit.transfers[group].skeleton.build())
            parts.append(self._group(neuron, family, groups[group], given))
        return {
            name: join([part[name] for part in parts], self.dtype) for name in given
        }

    def _group(
        self,
        neuron: AbstractEdgewiseNeuron,
        family: Family,
        atoms: Indices,
        given: Given,
    ) -> dict[str, Any]:
        """The fields of atoms with one transfer function, which are neighbours in them."""
        circuit, scopes = self.circuit, neuron.parameters()
        units = circuit.units_of(atoms)
        lengths = circuit.fan_in[units.atom]
        fan_in = np.maximum(lengths, 1).astype(self.dtype)
        edges = slice(units.edge_start[0], units.edge_start[0] + lengths.sum())
        rest = np.zeros(lengths.sum(), self.dtype)
        if is_shifted := self.rest.any():
            rest = self.rest[circuit.sources.take(units.atom).values]

        def draw(name: str, fan_in: Any, rest: Any) -> Any:
            shape = len(rest), *family.shapes[name]
            noise = self._take_noise(math.prod(shape)).reshape(shape)
            if self.deep and name == summed_weights(family):
                noise = self._preserving(noise, atoms, lengths)
            lift = slice(None), *[None] * (len(shape) - 1)
            values = scopes[name].init(Draw(noise, fan_in[lift], rest[lift], self.deep))
            return (jnp if is_traced(values) else np).broadcast_to(host(values), shape)

        drawn = {}
        for name in family.edge_fields:
            column, known = (
                array.reshape(-1, math.prod(family.shapes[name]))[edges].ravel()
                for array in given[name]
            )
            if known.all():
                values = self._take_noise(len(column))
            else:
                values = draw(name, repeat(fan_in, lengths), rest)
            kept = _keeping(values, column, known, self.dtype)
            drawn[name] = kept.reshape(len(rest), *family.shapes[name])
        total = np.zeros(len(lengths), self.dtype)
        if family.unit_fields and (family.linear_field is None or is_shifted):
            constants = circuit.edge_constants(circuit.body_of.item(atoms[0]))
            own = {name: a[edges].astype(self.dtype) for name, a in constants.items()}
            terms = _terms(neuron, drawn | own, rest)
            total = segment_sums(host(terms), lengths)
        for name in family.unit_fields:
            drawn[name] = draw(name, fan_in, total)
        return drawn


def _terms(neuron: AbstractEdgewiseNeuron, fields: dict[str, Any], x: Any) -> Any:
    if (field := neuron.linear_field()) is not None:
        return fields[field] * x
    return in_bucket(lambda own: _compiled_terms(neuron, *own), (fields, x))


@jit_latest
def _compiled_terms(
    neuron: AbstractEdgewiseNeuron, fields: dict[str, Any], x: Any
) -> Any:
    """One program, where each of the term's operations would else have its own."""
    return jnp.broadcast_to(evolve(neuron, **fields).term(x), x.shape)


def _with_transfer(family: Family, transfer: object) -> AbstractEdgewiseNeuron:
    has_field = "transfer" in vars(family.neuron)
    return evolve(family.neuron, transfer=transfer) if has_field else family.neuron
