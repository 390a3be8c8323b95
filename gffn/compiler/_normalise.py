"""Gives each normalised unit an atom of its own, which its successors read in its place."""

from dataclasses import replace

import numpy as np

from ..graph import Indices, Ragged, distinct, offsets, ranges
from ..neurons import TRANSFERS, BatchNorm, Concatenate, Norm, Transfer
from ._atoms import Atoms
from ._blueprint import Blueprint
from ._kinds import Kind, classify
from ._skeleton import Skeleton

_IDENTITY, _ = Skeleton.of(TRANSFERS["identity"])


def _kinds(kind: Kind | Blueprint, norm: Norm) -> tuple[Kind | None, Kind | None, Kind]:
    """What replaces the node's neuron, what follows the normalisation, and one unit's.

    An elementwise function moves into the normalising atoms. Any other needs them all.
    """
    identity = TRANSFERS["identity"]
    neuron = BatchNorm(momentum=norm.momentum, eps=norm.eps, transfer=identity)
    unit = classify(neuron, ()).kind
    if norm.position == "after" or isinstance(kind, Blueprint):
        return None, None, unit
    bare = replace(kind, transfer=_IDENTITY)
    if isinstance(kind.transfer.build(), Transfer):
        return bare, None, replace(unit, transfer=kind.transfer)
    copy = classify(Concatenate(), ((kind.size,),)).kind
    return bare, replace(copy, transfer=kind.transfer), unit


def normalised(atoms: Atoms, blueprint: Blueprint) -> Atoms:
    vertices, n_rows = blueprint.normalised, len(atoms.dropout)
    kind_of = blueprint.kind_of[vertices - blueprint.graph.n_inputs].tolist()
    cases, case_of = distinct(zip(kind_of, blueprint.norms.values(), strict=True))
    numbers = {kind: number for number, kind in enumerate(atoms.kinds)}

    def number(kind: Kind | None) -> int:
        return -1 if kind is None else numbers.setdefault(kind, len(numbers))

    table = [[*map(number, _kinds(blueprint.kinds[k], norm))] for k, norm in cases]
    bare, last, unit = np.array(table)[case_of].T

    # The new rows come last for now: the closing atoms', and then the normalising ones'.
    sizes, raw = blueprint.sizes[vertices], atoms.ports.take(vertices).values
    closes, is_closed = last >= 0, np.repeat(last >= 0, sizes)
    normal = n_rows + is_closed.sum() + np.arange(len(raw))
    final = np.arange(n_rows)
    final[raw] = np.where(is_closed, n_rows + np.cumsum(is_closed) - 1, normal)
    own = atoms.kind_of.copy()
    neuron = np.searchsorted(atoms.vertex_of, vertices, "right") - 1
    own[neuron] = np.where(bare >= 0, bare, own[neuron])
    sources = [
        atoms.sources.map(final),
        Ragged.of_lengths(sizes[closes], normal[is_closed]),
        Ragged.of_lengths(np.ones_like(raw), raw),
    ]
    unsorted = Atoms(
        n_input_rows=atoms.n_input_rows,
        kinds=[*numbers],
        kind_of=np.concatenate([own, last[closes], np.repeat(unit, sizes)]),
        sources=Ragged.concatenate(sources),
        vertex_of=np.concatenate(
            [atoms.vertex_of, vertices[closes], np.repeat(vertices, sizes)]
        ),
        ports=atoms.ports.map(final),
        exits=final[atoms.exits],
        dropout=np.pad(atoms.dropout, (0, is_closed.sum() + len(raw))),
    )
    return _in_order(unsorted, np.argsort(unsorted.vertex_of, kind="stable"))


def _in_order(atoms: Atoms, order: Indices) -> Atoms:
    """Rearranges the atoms with their rows, and drops the kinds that none has."""
    sizes = np.array([kind.size for kind in atoms.kinds])[atoms.kind_of]
    starts = atoms.n_input_rows + offsets(sizes)[order]
    old = np.append(np.arange(atoms.n_input_rows), ranges(starts, sizes[order]))
    new = np.argsort(old)
    used, kind_of = np.unique(atoms.kind_of[order], return_inverse=True)
    return Atoms(
        n_input_rows=atoms.n_input_rows,
        kinds=[atoms.kinds[number] for number in used],
        kind_of=kind_of,
        sources=atoms.sources.take(order).map(new),
        vertex_of=atoms.vertex_of[order],
        ports=atoms.ports.map(new),
        exits=new[atoms.exits],
        dropout=atoms.dropout[old],
    )
