"""Initial values for the parameters that a declaration leaves empty."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool, PRNGKeyArray

from ..compiler import Circuit, Family, General
from ..graph import Indices, Ragged
from ..neurons import AbstractEdgewiseNeuron, Draw, evolve
from ._arrays import host, is_traced, join, put, segment_sum

# From this many levels on, neurons start so as to preserve a signal; see `Draw.deep`.
_DEEP = 12


def draw_columns(
    circuit: Circuit,
    given: list[Any],
    known: list[Bool[np.ndarray, " entries"]],
    dtype: DTypeLike,
    key: PRNGKeyArray,
) -> list[Any]:
    """The given columns, with new values wherever they are not known."""
    working = jnp.promote_types(dtype, jnp.float32)
    count = sum(c.size for c in circuit.columns if c.scope in ("edge", "unit"))
    # A rounded length lets networks of similar size share the compiled generator.
    noise, keys = _randomness(
        key, 1 << count.bit_length(), len(circuit.bodies), working
    )
    drawer, columns = _Drawer(circuit, host(noise), working), list(given)
    for number, body in enumerate(circuit.bodies):
        own = circuit.body_columns[number]
        if all(known[column].all() for column in own.values()):
            continue
        if isinstance(body, Family):
            drawn = drawer.family(number, body, given, known)
        else:
            assert isinstance(body, General)
            count = len(circuit.by_body[number])
            drawn = _general(body, count, working, keys, jnp.asarray(number))
        for name, values in drawn.items():
            column, values = own[name], join([values], dtype)
            kept = np.flatnonzero(known[column])
            columns[column] = (
                put(values, kept, given[column][kept]) if len(kept) else values
            )
    return columns


@eqx.filter_jit
def _randomness(key: PRNGKeyArray, count: int, n_keys: int, dtype: DTypeLike) -> tuple:
    keys = jr.split(key, n_keys + 1)
    return jr.normal(keys[-1], (count,), dtype), keys


@eqx.filter_jit
def _general(
    body: General, count: int, dtype: DTypeLike, keys: Any, number: Any
) -> dict:
    neuron = body.skeleton.build()
    draw = jax.vmap(lambda key: neuron.init(body.fan_in, dtype, key))
    return draw(jr.split(keys[number], count))


class _Drawer:
    """Initialises whole families at once, as flat arrays over their edges and units."""

    def __init__(self, circuit: Circuit, noise: Any, dtype: DTypeLike):
        self.circuit, self.noise, self.dtype = circuit, noise, dtype
        self.deep = bool(circuit.level.max() >= _DEEP)
        rest = np.zeros(len(circuit.atoms.kinds) + 1, dtype)
        for number, kind in enumerate(circuit.atoms.kinds):
            if isinstance(kind.body, Family):
                neuron = _with_transfer(kind.body, kind.transfer.build())
                rest[number] = neuron.resting_output(self.deep)
        self.rest = rest[np.append(circuit.atoms.kind_of, -1)[circuit.atom_of_row]]

    def _take_noise(self, count: int) -> Any:
        taken, self.noise = self.noise[:count], self.noise[count:]
        return taken

    def family(
        self, number: int, family: Family, given: list[Any], known: list[np.ndarray]
    ) -> dict[str, Any]:
        circuit, atoms = self.circuit, self.circuit.by_body[number]
        groups = Ragged.grouped(circuit.transfer_of[atoms], atoms, 0)
        parts = [
            self._group(
                _with_transfer(family, circuit.transfers[group].skeleton.build()),
                family,
                groups[group],
                {
                    name: (given[c], known[c])
                    for name, c in circuit.body_columns[number].items()
                },
            )
            for group in np.flatnonzero(groups.lengths)
        ]
        return {
            name: join([part[name] for part in parts], self.dtype) for name in parts[0]
        }

    def _group(
        self,
        neuron: AbstractEdgewiseNeuron,
        family: Family,
        atoms: Indices,
        given: dict[str, tuple[Any, np.ndarray]],
    ) -> dict[str, Any]:
        circuit, scopes = self.circuit, neuron.parameters()
        units = circuit.units_of(atoms)
        reads = circuit.sources.take(units.atom)
        unit, n_units, rest = reads.owners, len(reads), host(self.rest)[reads.values]
        fan_in = np.maximum(reads.lengths, 1).astype(self.dtype)
        is_first = circuit.level[units.atom] == 0

        def draw(name: str, noise: Any, fan_in: Any, rest: Any) -> Any:
            values = host(scopes[name].init(Draw(noise, fan_in, rest, self.deep)))
            return (jnp if is_traced(values) else np).broadcast_to(values, noise.shape)

        drawn = {}
        for name in family.edge_fields:
            # A product of many random norms tends to zero, so each is made exact. The
            # first level keeps its spread, or units with one input would be all alike.
            noise = self._take_noise(len(unit))
            power = segment_sum(noise * noise, unit, n_units) / fan_in
            noise = noise / ((power * ~is_first + is_first) ** 0.5)[unit]
            values = draw(name, noise, fan_in[unit], rest)
            column, known = given[name]
            kept = np.flatnonzero(known[units.edge_start[0] :][: len(unit)])
            drawn[name] = put(
                values, kept, column[units.edge_start[0] + kept].astype(values.dtype)
            )
        total = np.zeros(n_units, self.dtype)
        if family.unit_fields and (family.linear_field is None or rest.any()):
            total = segment_sum(host(evolve(neuron, **drawn).term(rest)), unit, n_units)
        for name in family.unit_fields:
            drawn[name] = draw(name, self._take_noise(n_units), fan_in, total)
        return drawn


def _with_transfer(family: Family, transfer: object) -> AbstractEdgewiseNeuron:
    has_field = "transfer" in vars(family.neuron)
    return evolve(family.neuron, transfer=transfer) if has_field else family.neuron
