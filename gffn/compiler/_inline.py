"""Flattens a blueprint, nested networks included, into atoms that read rows."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ..graph import Indices, Ragged, offsets, ranges
from ..neurons import AutodiffNeuron, Concatenate
from ._atoms import Atoms
from ._blueprint import Blueprint
from ._kinds import General, Kind, classify
from ._normalise import normalised


def inline(blueprint: Blueprint) -> Atoms:
    graph, sizes = blueprint.graph, blueprint.sizes
    nested = {
        id(kind): _sealed(kind) if isinstance(kind, Blueprint) else _noisy(kind)
        for kind in blueprint.kinds
        if isinstance(kind, Blueprint) or len(kind.dropout)
    }
    instances = [
        (vertex, nested[id(kind)])
        for kind, vertices in blueprint.by_kind()
        if id(kind) in nested
        for vertex in vertices
    ]

    n_rows = sizes.copy()
    for vertex, inner in instances:
        n_rows[vertex] = len(inner.dropout) - inner.n_input_rows
    first_row = offsets(n_rows)
    ports = Ragged.of_lengths(sizes, ranges(first_row[:-1], sizes))
    keep = np.ones(first_row[-1])
    for vertex, inner in instances:
        ports[vertex][:] = first_row[vertex] + inner.exits - inner.n_input_rows
        own = slice(first_row[vertex], first_row[vertex + 1])
        keep[own] = 1 - inner.dropout[inner.n_input_rows :]
    reads = graph.sources.expand(ports)

    numbers: dict[Kind, int] = {}

    def number(kinds: list) -> Indices:
        """Each kind's place among all the atoms' kinds, and -1 if it has several atoms."""
        places = [
            -1 if id(kind) in nested else numbers.setdefault(kind, len(numbers))
            for kind in kinds
        ]
        return np.array(places, np.int64)

    kind_of = number([*blueprint.kinds])[blueprint.kind_of]
    plain = graph.n_inputs + np.flatnonzero(kind_of >= 0)
    parts = [(plain, kind_of[kind_of >= 0], reads.take(plain))]
    for vertex, inner in instances:
        own = np.arange(*first_row[vertex : vertex + 2])
        sources = inner.sources.map(np.concatenate([reads[vertex], own]))
        kinds = number(inner.kinds)[inner.kind_of]
        parts.append((np.full(len(kinds), vertex), kinds, sources))
    vertices, kinds, sources = zip(*parts, strict=True)
    order = np.argsort(np.concatenate(vertices), kind="stable")
    atoms = Atoms(
        n_input_rows=blueprint.input_size,
        kinds=[*numbers],
        kind_of=np.concatenate(kinds)[order],
        sources=Ragged.concatenate(sources).take(order) if instances else sources[0],
        vertex_of=np.concatenate(vertices)[order],
        ports=ports,
        exits=ports.take(graph.output_indices).values,
        dropout=1 - keep,
    )
    atoms = normalised(atoms, blueprint) if blueprint.norms else atoms
    keep = 1 - atoms.dropout
    keep[atoms.ports.values] *= 1 - np.repeat(blueprint.dropout, sizes)
    return replace(atoms, dropout=1 - keep)


def _noisy(kind: Kind) -> Atoms:
    """A module whose networks have dropout, after an atom that draws it for them.

    That atom's rows are ones, so dropout leaves its factors there for the module to read.
    """
    assert isinstance(kind.body, General)
    fan_in, rates = kind.body.fan_in, kind.dropout
    count = fan_in + len(rates)
    return Atoms(
        n_input_rows=fan_in,
        kinds=[
            classify(AutodiffNeuron(eqx.Partial(jnp.ones, len(rates))), ()).kind,
            replace(kind, body=replace(kind.body, fan_in=count)),
        ],
        kind_of=np.arange(2),
        sources=Ragged.of_lengths([0, count], np.arange(count)),
        vertex_of=np.zeros(2, int),
        ports=Ragged.of_lengths([kind.size], count + np.arange(kind.size)),
        exits=count + np.arange(kind.size),
        dropout=np.concatenate([np.zeros(fan_in), rates, np.zeros(kind.size)]),
    )


def _sealed(blueprint: Blueprint) -> Atoms:
    """Gives a nested network copies of the rows that it must not share.

    Its inputs need them if it drops some out. Its outputs need them if it reads them
    itself, because to the graph outside, the node's output feeds only its successors.
    So do normalised outputs, as no normalising unit may read another.
    """
    atoms = inline(blueprint)
    n_inputs, n_rows = atoms.n_input_rows, len(atoms.dropout)
    if atoms.dropout[:n_inputs].any():
        moved = np.arange(n_rows)
        moved[:n_inputs] += n_rows
        inside = replace(
            atoms, sources=atoms.sources.map(moved), exits=moved[atoms.exits]
        )
        atoms = _with_copy(inside, np.arange(n_inputs), atoms.dropout[:n_inputs])
    shared = np.append(atoms.sources.values, np.arange(n_inputs))
    is_normalised = np.isin(blueprint.graph.output_indices, blueprint.normalised)
    if np.isin(atoms.exits, shared).any() or is_normalised.any():
        exits = len(atoms.dropout) + np.arange(len(atoms.exits))
        atoms = replace(
            _with_copy(atoms, atoms.exits, np.zeros(len(exits))), exits=exits
        )
    return atoms


def _with_copy(atoms: Atoms, rows: Indices, dropout: np.ndarray) -> Atoms:
    return replace(
        atoms,
        kinds=[*atoms.kinds, classify(Concatenate(), ((len(rows),),)).kind],
        kind_of=np.append(atoms.kind_of, len(atoms.kinds)),
        sources=Ragged.concatenate(
            [atoms.sources, Ragged.of_lengths([len(rows)], rows)]
        ),
        dropout=np.append(atoms.dropout, dropout),
    )
