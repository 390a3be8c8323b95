"""Chooses, level by level, between matrix products, gathers in line, and loops."""

from itertools import takewhile

import numpy as np

from ...graph import Indices, Ragged
from .._blocks import Blocks, find_blocks
from .._circuit import Circuit
from .._kinds import General
from ._loops import LEAST_SHARED_WORK, finishes, groups, ragged_stages
from ._padding import Turns
from ._stage import Stage
from ._steps import Step
from ._tuning import Tuning
from ._units import UnitSteps

# What is written in line is more code, so there is little of it.
_MOST_PRODUCTS_OF_A_FAMILY, _MOST_LEVELS_AT_EACH_END = 3, 3
_MOST_MASKED_ENTRIES = 2**24


def stages_of(circuit: Circuit, atoms: Indices, tuning: Tuning) -> list[Stage]:
    """A shallow graph gets a stage for each level. Any other has a few loops, between
    a few dense levels at its ends, so that its program does not grow with its depth.
    """
    atoms = atoms[np.argsort(circuit.row[atoms])]
    by_level = Ragged.grouped(circuit.level[atoms], atoms, 0)
    levels = [by_level[level] for level in np.flatnonzero(by_level.lengths)]

    if len(levels) <= tuning.unrolled_levels:
        dense = [is_product(circuit, own, tuning) for own in levels]
        is_general = np.array([isinstance(body, General) for body in circuit.bodies])
        mapped = [is_general[circuit.body_of[own]].all() for own in levels]
        if len(levels) - sum(dense) - sum(mapped) <= tuning.gathered_levels:
            return [
                _product_stage(circuit, own, tuning)
                if is_dense
                else ragged_stages(circuit, own, tuning)[0]
                for own, is_dense in zip(levels, dense, strict=True)
            ]

    def is_large_product(own: Indices) -> bool:
        is_large = circuit.size[own] @ circuit.fan_in[own] >= LEAST_SHARED_WORK
        return is_large and is_product(circuit, own, tuning)

    def products(levels: list[Indices]) -> list[Stage]:
        run = takewhile(is_large_product, levels[:_MOST_LEVELS_AT_EACH_END])
        return [_product_stage(circuit, own, tuning) for own in run]

    head = products(levels)
    tail = products(levels[len(head) :][::-1])[::-1]
    if middle := levels[len(head) : len(levels) - len(tail)]:
        return head + ragged_stages(circuit, np.concatenate(middle), tuning) + tail
    return head + tail


def is_product(circuit: Circuit, atoms: Indices, tuning: Tuning) -> bool:
    """Whether the atoms of a level are a few matrix products."""
    for number, own in groups(circuit.body_of[atoms], atoms):
        family = circuit.family(number)
        if family is None or not family.is_linear_in_parameters:
            return False
        if family.linear_field is None and not tuning.multiplies_features:
            return False
        if not _are_layers(find_blocks(circuit, own, smallest=0)) and not (
            family.linear_field is not None and _is_dense(circuit, own, tuning)
        ):
            return False
    return True


def _are_layers(blocks: Blocks) -> bool:
    """Whether each deserves a product. One gather serves several lone units better."""
    count = len(blocks.size)
    return count == 1 or (count <= _MOST_PRODUCTS_OF_A_FAMILY and blocks.size.max() > 1)


def _is_dense(circuit: Circuit, atoms: Indices, tuning: Tuning) -> bool:
    reads = circuit.sources.take(atoms)
    entries = int(circuit.size[atoms].sum()) * len(np.unique(reads.values))
    edges = int(circuit.size[atoms] @ reads.lengths)
    if edges < max(tuning.least_product, entries * tuning.dense_above, 1):
        return False
    # Through a nested network a unit can read one row twice; a matrix has one entry.
    distinct = len(np.unique(reads.owners * circuit.n_rows + reads.values))
    return distinct == len(reads.values) and entries <= max(
        _MOST_MASKED_ENTRIES, 4 * edges
    )


def _product_stage(circuit: Circuit, atoms: Indices, tuning: Tuning) -> Stage:
    turns = Turns(1, tuning.overhead)
    make = UnitSteps(circuit, turns, np.zeros(circuit.n_rows, np.int64))
    steps: list[Step] = []
    for number, own in groups(circuit.body_of[atoms], atoms):
        if _are_layers(blocks := find_blocks(circuit, own, smallest=0)):
            for block in range(len(blocks.size)):
                steps += make.blocks(number, blocks.take(np.array([block])))
        else:
            steps.append(make.masked_block(number, own))
    level = int(circuit.level[atoms[0]])
    steps += finishes(make, atoms)
    return Stage(range(level, level + 1), steps, turns, circuit.n_input_rows)
