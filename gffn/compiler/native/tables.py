"""The tables that a CPU's machine code follows. It checks nothing, so they are checked here.

Rows keep their numbers in the circuit. An *outer* row is one that the walk reads and
does not compute.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from ...graph import Indices, Ragged, offsets, ranges
from ...neurons import REDUCTIONS
from ._walk import Walk

STAGED = 128
"""How many cotangents of parameters are staged before they are added up."""
_MOST_LANES = 16


class Sweep(NamedTuple):
    has_arguments: bool
    recomputes: bool = False
    """Whether each tile repeats the forward sweep, for lack of residuals."""
    passes: bool = True
    """Whether derivatives pass along edges; see `Route.local`."""
    dropped_only: bool = False
    """Whether `arguments` has only the rows with dropout, and one for all others."""
    gives_own: bool = False
    """Whether some of the walk's own rows' cotangents are wanted."""
    gives_outer: bool = False
    knocks_out: bool = False
    pulls: bool = True
    """If not, all units push their cotangents, which takes no tables of successors."""


class Header(NamedTuple):
    """Counts and bounds, as integers here and as values in a kernel."""

    batch: Any
    first_row: Any
    stop_row: Any
    first_unit: Any
    stop_unit: Any
    n_cleared: Any = 0
    first_pull: Any = 0
    first_visit: Any = 0
    first_outer_visit: Any = 0
    stop_visit: Any = 0
    n_sums: Any = 0


class Room(NamedTuple):
    """The arrays in a thread's scratch memory, by their first rows or their lengths."""

    values: Any
    arguments: Any
    scale: Any
    terms: Any
    partials: Any
    stage: Any
    derivatives: Any
    total_bars: Any
    """The cotangent of each unit's sum. It replaces the row's, unless that is wanted."""
    marks: Any
    """Integers: the atoms that a knock-out has yet to evaluate, and those that it has."""


def checked(name: str, table: Any, stop: Any, start: Any = 0) -> np.ndarray:
    table = np.asarray(table)
    if not ((start <= table) & (table < np.minimum(stop, 2**31))).all():
        raise ValueError(
            f"The network's table of {name} is damaged: an entry is out of range."
        )
    return table.astype(np.int32)


def room(
    walk: Walk, sweep: Sweep, has_derivatives: bool, stage: int
) -> tuple[np.ndarray, int]:
    """Where each array of the `Room` starts, and the number of its rows in all."""
    n_rows, fan_in = walk.circuit.n_rows, walk.units.sources.lengths
    n_terms = fan_in[~_is_sum(walk)[walk.units.body]].max(initial=0)
    lengths = Room(
        values=n_rows,
        arguments=n_rows * (sweep.has_arguments and sweep.recomputes),
        scale=np.count_nonzero(walk.circuit.dropout) + 1,
        terms=n_terms,
        partials=n_terms,
        stage=stage,
        derivatives=(n_rows + 1) * has_derivatives,
        total_bars=n_rows * sweep.gives_own,
        marks=(2 * len(walk.atoms) + 1) * sweep.knocks_out,
    )
    *starts, total = offsets(lengths)
    own = Room(*starts)
    own = own if sweep.gives_own else own._replace(total_bars=own.derivatives)
    return checked("rows", own, np.inf), int(total)


def _is_sum(walk: Walk) -> np.ndarray:
    names = [family.neuron.reduction if family else "sum" for family in walk.families]
    return np.array([REDUCTIONS[name].partials is None for name in names])


def forward_tables(walk: Walk) -> dict[str, np.ndarray]:
    """`units` has each unit's `Unit`, its first place in `sources`, and its first edge's
    in its family's columns.
    """
    circuit, units, fan_in = walk.circuit, walk.units, walk.units.sources.lengths
    for body, field, number in walk.columns:
        column, own = circuit.columns[number], units.body == body
        ends = (
            units.edge_start + fan_in if column.scope == "edge" else units.place + 1
        )[own]
        checked(f"places in `{field}`", ends, column.by_place[0] + 1)
    columns = [
        checked("rows", units.row, circuit.n_rows, circuit.n_input_rows),
        checked("kinds", units.body, len(walk.bodies)),
        checked("transfer functions", units.transfer, len(walk.transfers)),
        *(
            checked("places", own, np.inf)
            for own in (
                units.place,
                fan_in,
                units.sources.starts[:-1],
                units.edge_start,
            )
        ),
    ]
    sources = checked("sources", units.sources.values, np.repeat(units.row, fan_in))
    return {"units": np.stack(columns, 1), "sources": sources}


def port_table(walk: Walk, rows: Indices, by_example: bool) -> np.ndarray:
    """The number of rows, whether their array lies transposed, and the rows."""
    own = checked("ports", rows, walk.circuit.n_rows)
    return np.append(np.array([len(own), by_example], np.int32), own)


def seed_tables(walk: Walk, seeded: Indices, cleared: Indices) -> dict[str, np.ndarray]:
    """A row that is not seeded reads its seed from an added row of zeros."""
    n_rows = walk.circuit.n_rows
    seed_of = np.full(n_rows, n_rows, np.int32)
    seed_of[checked("seeds", seeded, n_rows)] = seeded
    is_cleared = np.append(seed_of < n_rows, True)
    is_cleared[checked("rows", cleared, n_rows)] = True
    return {"seed_of": seed_of, "cleared": np.flatnonzero(is_cleared).astype(np.int32)}


def knockouts(walk: Walk) -> dict[str, np.ndarray]:
    """The rows of each item, and the places in `walk.atoms` of those that read them.

    The items are the walk's atoms, then a case without rows that all atoms read, and
    then the vertices.
    """
    circuit, n_atoms = walk.circuit, len(walk.atoms)
    own = Ragged.of_lengths(np.append(circuit.size[walk.atoms], 0), walk.units.row)
    rows = Ragged.concatenate([own, circuit.ports])
    reads = circuit.sources.take(walk.atoms)
    items = reads.expand(rows.transpose(circuit.n_rows))
    pairs = np.append(
        items.values * n_atoms + items.owners, n_atoms**2 + np.arange(n_atoms)
    )
    readers = Ragged.grouped(*np.divmod(np.unique(pairs), n_atoms), len(rows))
    found = {
        "counts": checked("counts", [n_atoms, len(rows)], np.inf),
        "cleared": np.zeros(0, np.int32),
    }
    for name, table, stop in (
        ("rows", rows, circuit.n_rows),
        ("readers", readers, n_atoms),
    ):
        found[name] = checked(name, table.values, stop)
        found[f"{name} starts"] = checked(name, table.starts, len(table.values) + 1)
    return found


class Pulls(NamedTuple):
    """Back-propagation visits the units from the last, and then the outer rows."""

    visits: Indices
    """The numbers of the units, and then the outer rows."""
    stops: Indices
    """For each visit and each family that sums, where its edges end in `pulls`."""
    pulls: Int[np.ndarray, "edges 2"]
    """For each edge out of a visited row, its target's row and its place."""
    pushed: Indices
    """The rows that other families read."""
    slots: dict[int, Indices]
    """For each wanted column its size, and then the place in the sums of each entry."""
    n_sums: int
    most_staged: int


def pulls(walk: Walk, wanted: tuple[int, ...], sweep: Sweep) -> Pulls:
    circuit, units, is_sum = walk.circuit, walk.units, _is_sum(walk)
    columns = [(body, number) for body, _, number in walk.columns if number in wanted]
    shaped = [(body, c) for body, c in columns if circuit.columns[c].shape]
    is_wanted = np.isin(
        np.arange(len(is_sum)),
        [body for body, c in columns if circuit.columns[c].scope == "edge"],
    )
    columns = [own for own in columns if own not in shaped]
    n_edge_fields, n_unit_fields = (
        np.bincount(
            [body for body, c in columns if circuit.columns[c].scope == scope],
            minlength=len(is_sum),
        )
        for scope in ("edge", "unit")
    )
    source, owner, fan_in = (
        units.sources.values,
        units.sources.owners,
        units.sources.lengths,
    )
    body, place, n_units = units.body[owner], units.edge_places, len(units.row)
    outer = walk.outer_rows
    visit_of = np.zeros(circuit.n_rows, np.int64)
    visit_of[np.append(units.row[::-1], outer)] = np.arange(n_units + len(outer))
    passes = sweep.passes & (sweep.gives_outer | (visit_of[source] < n_units))
    edges = np.flatnonzero(is_sum[body] & (passes | is_wanted[body]))
    group = (
        visit_of[source[edges]] * is_sum.sum() + (np.cumsum(is_sum) - 1)[body[edges]]
    )
    lists = Ragged.grouped(group, edges, (n_units + len(outer)) * is_sum.sum())
    edges = lists.values

    # A visit stages the fields of its pulled edges, its unit's, and its pushed edges'.
    own_body, visit = units.body[::-1], visit_of[source[edges]]
    own = n_unit_fields[own_body] + (~is_sum * n_edge_fields)[own_body] * fan_in[::-1]
    pulled = np.bincount(
        visit, n_edge_fields[body[edges]], n_units + len(outer)
    ).astype(np.int64)
    own = np.append(own, np.zeros(len(outer), np.int64))
    own_slot = (offsets(pulled)[1:] + offsets(own)[:-1])[:n_units][::-1]
    edge_slot = (own_slot + n_unit_fields[units.body])[owner] + ranges(
        0, fan_in
    ) * n_edge_fields[body]
    edge_slot[edges] = offsets(n_edge_fields[body[edges]])[:-1] + offsets(own)[visit]

    # The last square of sums spills over. A parameter that no visit reaches reads past it.
    n_sums = (
        -(-int(pulled.sum() + own.sum()) // _MOST_LANES) * _MOST_LANES + _MOST_LANES
    )
    slots = {}
    for own_body, number in columns:
        column = circuit.columns[number]
        on_edges, table = column.scope == "edge", np.full(column.size, n_sums - 1)
        first, places, bodies = (
            (edge_slot, place, body)
            if on_edges
            else (own_slot, units.place, units.body)
        )
        table[places[bodies == own_body]] = first[bodies == own_body]
        first[bodies == own_body] += 1
        slots[number] = np.append(np.int32(column.size), checked("sums", table, n_sums))
    for _, number in shaped:
        size = circuit.columns[number].size
        slots[number] = checked(
            "sums", np.append(size, n_sums + np.arange(size)), np.inf
        )
        n_sums += -(-size // _MOST_LANES) * _MOST_LANES
    return Pulls(
        np.append(np.arange(n_units)[::-1], outer).astype(np.int32),
        checked("edges", lists.starts[1:], len(edges) + 1),
        np.stack([units.row[owner[edges]], place[edges]], 1).astype(np.int32),
        source[~is_sum[body]],
        slots,
        n_sums,
        STAGED + int((pulled + own).max()) + _MOST_LANES,
    )
