"""Moves all splines of a network to another grid."""

from typing import Any, cast

import jax
import numpy as np

from ..compiler import Circuit, classify
from ..graph import Indices, offsets
from ..intake import is_traced
from ..network import Network, require_network, values_at
from ..neurons import Spline, covering
from ..parameters import Expanded, Structure
from ._from_data import finite_examples


def refine(net: Network, intervals: int, xs: Any = None) -> Network:
    """Gives every `Spline` so many intervals, and fits it to the function that it had.

    A multiple of the old number keeps each function exactly, within its span. Ties,
    frozen parameters and dropout stay, and nested networks are refined too.

    **Arguments:**

    - `xs`: examples. A span first grows to cover what its node receives for them, since
      training moves that, and outside its span a refined function differs.

    >>> import gffn
    >>> net = gffn.Network({"x": 2}, {"y": (Spline(1), ["x"])}, key=jax.random.key(0))
    >>> refine(net, 10).neuron("y").coefficients.shape
    (1, 2, 13)
    """
    require_network(net)
    if is_traced(xs, *jax.tree.leaves(net)):
        raise TypeError(
            "`refine` works in NumPy, and cannot run under `jit` or `vmap`."
        )
    structure, circuit = net.structure, net.structure.circuit
    values, owners = np.asarray(net.expanded().values), structure.owners()
    kinds = [circuit.atoms.kinds[number] for number in circuit.atoms.kind_of]
    parts = np.split(np.arange(len(values)), offsets(circuit.n_params)[1:-1])
    splines = [
        atom
        for atom, kind in enumerate(kinds)
        if isinstance(kind.body.skeleton.build(), Spline)
    ]
    if not splines:
        raise ValueError("The network has no `Spline` to refine.")
    places = [kinds[a].split(parts[a], circuit.fan_in[a])[0] for a in splines]
    spans = np.array([kinds[atom].constants["span"] for atom in splines])
    if xs is not None:
        rows = np.asarray(values_at(net, finite_examples(net, xs), None, "rows"))
        spans = _covering(circuit, splines, spans, rows)
        spans = _shared(spans, [owners[p["coefficients"][..., 0]] for p in places])

    # Each new entry has an old one, whose ties and group it takes, and a rank to tell it
    # from the others of that origin.
    numbers, ranks = [values[part] for part in parts], [0 * part for part in parts]
    for atom, place, span in zip(splines, places, spans, strict=True):
        old = kinds[atom].neuron(numbers[atom].astype(float), circuit.fan_in[atom])
        new = cast(Spline, old).refined(intervals, span)
        kinds[atom], first = classify(new, ()).kind, place["coefficients"][..., :1]
        origin, rank = np.broadcast_arrays(first, np.arange(new.coefficients.shape[-1]))
        numbers[atom] = _by_unit(new.weight, new.coefficients)
        parts[atom] = _by_unit(place["weight"], origin)
        ranks[atom] = _by_unit(0 * place["weight"], rank)
    origin, rank = np.concatenate(parts), np.concatenate(ranks)
    refined = Structure.of(
        structure.blueprint.with_constants(k for k in kinds if k.constants),
        np.unique(owners[origin] + len(values) * rank, return_inverse=True)[1]
        if structure.owner is not None
        else np.arange(len(origin)),
        structure.leaf_groups()[origin],
    )
    full = np.concatenate(numbers, dtype=values.dtype, casting="unsafe")
    return net.successor(Expanded(refined, full))


def _by_unit(*fields: np.ndarray) -> np.ndarray:
    return np.hstack([field.reshape(len(field), -1) for field in fields]).ravel()


def _covering(
    circuit: Circuit, atoms: list[int], spans: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """The spans, each moved out at the ends where its atom's inputs leave it."""
    lowest, highest, spans = rows.min(0), rows.max(0), spans.copy()
    for atom, span in zip(atoms, spans, strict=True):
        reads = circuit.sources[atom]
        reach = lowest[reads].min(initial=span[0]), highest[reads].max(initial=span[1])
        span[:] = np.where(reach == span, span, covering(*reach))
    return spans


def _shared(spans: np.ndarray, labels: list[Indices]) -> np.ndarray:
    """Widens the spans of nodes with edges of equal label, until they are equal too."""
    node = np.repeat(np.arange(len(spans)), [own.size for own in labels])
    _, label = np.unique(np.concatenate(labels, None), return_inverse=True)
    reach, before = spans * [-1, 1], None
    while not np.array_equal(reach, before):  # pyright: ignore
        before, by_label = reach.copy(), np.full((len(label), 2), -np.inf)
        np.maximum.at(by_label, label, reach[node])
        np.maximum.at(reach, node, by_label[label])
    return reach * [-1, 1]
