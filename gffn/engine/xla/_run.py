"""Takes a stage's steps: in line, or in a loop whose size ignores the graph's."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import Array

from ...compiler import Family
from ...compiler.xla import Block, Finish, Mapped, Sparse, Stage, Step, Tables
from .._frame import Frame
from .._segmented import SegmentedArray
from .._varying import varying_like
from . import _block, _finish, _jets, _mapped, _sparse

_RULES = {Sparse: _sparse, Block: _block, Mapped: _mapped, Finish: _finish}


def _rules(op: Sparse | Block | Mapped | Finish, tables: Tables, frame: Frame) -> Any:
    rules = _RULES[type(op)]
    return (
        rules
        if _jets.is_plain(op, tables, frame)
        else _jets.Rules(rules.forward, frame)
    )


def _take_turns(
    stage: Stage,
    frame: Frame,
    turn: Callable[[Any], None],
    tables: Any,
    written: list[SegmentedArray],
    reverse: bool = False,
) -> None:
    """Calls `turn` with each turn's part of the tables. It may change `written`."""
    if stage.turns.count == 1:
        turn(jax.tree.map(lambda table: table[0], tables))
        return

    def load(arrays: list[Array]) -> None:
        for target, array in zip(written, arrays, strict=True):
            target.reset(array)

    def body(arrays: list[Array], own: Any) -> tuple[list[Array], None]:
        load(arrays)
        turn(own)
        arrays = [target.array() for target in written]
        load(initial)  # the frame keeps no tracer of the loop's body
        return arrays, None

    # Joining the segments of what is only read would otherwise repeat in every turn.
    for read in filter(None, (frame.values, frame.d_entries)):
        read.array()
    initial = varying_like([target.array() for target in written], frame.x)
    load(lax.scan(body, initial, tables, reverse=reverse)[0])


def _tables(steps: list[Step] | list[Step | None]) -> list[Tables | None]:
    return [step and step.tables for step in steps]


def forward(stage: Stage, frame: Frame) -> None:
    def turn(tables: list[Tables]) -> None:
        for (op, _), own in zip(stage.steps, tables, strict=True):
            _rules(op, own, frame).forward(op, own, frame)

    written = [frame.values, frame.arguments]
    _take_turns(stage, frame, turn, _tables(stage.steps), written)


def direct(stage: Stage, frame: Frame) -> None:
    def turn(tables: list[Tables]) -> None:
        for (op, _), own in zip(stage.steps, tables, strict=True):
            _rules(op, own, frame).direct(op, own, frame)

    _take_turns(stage, frame, turn, _tables(stage.steps), [frame.d_values])


def backprop(stage: Stage, frame: Frame, to_inputs: bool) -> None:
    steps = stage.steps
    pulls: list[Any] = [None] * len(steps) if frame.local else stage.pulls(to_inputs)

    def turn(tables: tuple[list[Tables], list[Tables]]) -> None:
        for i, (op, _) in reversed([*enumerate(steps)]):
            bars = _rules(op, tables[0][i], frame).backprop(op, tables[0][i], frame)
            if pulls[i]:
                _sparse.pull(pulls[i].operation, tables[1][i], frame, bars)

    columns = {column for step in steps for column in step.tables.params}
    written = [frame.d_values, *filter(None, [frame.d_entries])]
    written += [bars for column, bars in frame.d_params.items() if column in columns]
    _take_turns(stage, frame, turn, (_tables(steps), _tables(pulls)), written, True)


def needs_tiles(stage: Stage) -> bool:
    """Matrix products tile themselves. Anything else needs it for a large batch."""

    def has_few_features(family: Family) -> bool:
        return family.is_linear_in_parameters and not any(family.shapes.values())

    return stage.turns.count > 1 or any(
        isinstance(op, Sparse)
        or (isinstance(op, Block) and not has_few_features(op.family))
        for op, _ in stage.steps
    )
