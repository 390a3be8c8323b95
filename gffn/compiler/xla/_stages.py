"""Gives linear edges their place among the other tasks of a stage, in both directions."""

import numpy as np
from jaxtyping import Bool

from ...graph import Indices
from ._blocks import Rounds
from ._order import arrange
from ._plan import Pass, Pull, Sparse, Stage, Task
from ._sparse import Edges, sparse_task


def edge_stages(
    rounds: Rounds, edges: list[Edges], whole: list[Task], finishes: list[Task]
) -> list[Stage]:
    """Edges from earlier stages wait for no level. Where they are the bulk, as an
    ontology's genes are, they go first, in steps that no level cuts short.
    """
    is_earlier, first, rest = _round_of_row(rounds) < 0, [], []
    for group in edges:
        early = is_earlier[group.source]
        least = max(len(early) / 2, 4 * rounds.device.step_work)
        if len(rounds.levels) > 1 and early.sum() > least:
            first.append(_early_stage(rounds, group.where(early)))
            group = group.where(~early)
        rest.append(group)
    return [*first, stage(rounds, rest, whole, finishes)]


def _early_stage(rounds: Rounds, edges: Edges) -> Stage:
    (forward,) = _at_once(rounds, Sparse, [edges])

    def make_backward(to_inputs: bool) -> list[Pass]:
        # Back-propagation through a `Sparse` task gives the weights' cotangents.
        return [*_pulls_to_earlier(rounds, [edges], to_inputs), forward]

    return Stage(rounds.levels, forward, make_backward)


def stage(
    rounds: Rounds, edges: list[Edges], whole: list[Task], finishes: list[Task]
) -> Stage:
    device = rounds.device

    def make_backward(to_inputs: bool) -> list[Pass]:
        pulls = _by_level(rounds, Pull, _from(_round_of_row(rounds) >= 0, edges))
        return [
            arrange([pulls, finishes, whole], device, True),
            *_pulls_to_earlier(rounds, edges, to_inputs),
            # The weights' cotangents need no order.
            *_at_once(rounds, Sparse, [g for g in edges if g.column is not None]),
        ]

    sums = _by_level(rounds, Sparse, edges)
    return Stage(
        rounds.levels, arrange([sums + whole, finishes], device), make_backward
    )


def _round_of_row(rounds: Rounds) -> Indices:
    """Negative for the inputs and for the rows of earlier stages."""
    circuit = rounds.circuit
    return np.append(circuit.level - rounds.levels.start, -1)[circuit.atom_of_row]


def _from(is_source: Bool[np.ndarray, " rows"], edges: list[Edges]) -> list[Edges]:
    return [group.where(is_source[group.source]).reversed() for group in edges]


def _by_level(
    rounds: Rounds, operation: type[Sparse | Pull], edges: list[Edges]
) -> list[Task]:
    return [
        sparse_task(
            operation, g, _round_of_row(rounds), len(rounds.levels), rounds.device
        )
        for g in edges
        if len(g.target)
    ]


def _at_once(
    rounds: Rounds, operation: type[Sparse | Pull], edges: list[Edges]
) -> list[Pass]:
    device, n_rows = rounds.device, rounds.circuit.n_rows
    return [
        arrange([[sparse_task(operation, g, np.zeros(n_rows, int), 1, device)]], device)
        for g in edges
        if len(g.target)
    ]


def _pulls_to_earlier(
    rounds: Rounds, edges: list[Edges], to_inputs: bool
) -> list[Pass]:
    is_wanted = to_inputs | (rounds.circuit.atom_of_row >= 0)
    return _at_once(rounds, Pull, _from(is_wanted & (_round_of_row(rounds) < 0), edges))
