"""Reads off a jaxpr's results as formulas in its inputs, with the shapes left out.

Two programs with the same formulas treat each entry alike, however the entries are
grouped into arrays. Adam has the same ones for a packed leaf and for its pieces. So does
clipping by the global norm, whose sums over the pieces add up to the sum over the leaf.
A norm of one array does not.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from ..engine import contents

_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}
_REARRANGEMENTS = {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "slice",
    "split",
    "unstack",
}
_JOINS = {"concatenate", "stack"}
_INDEXING = {"dynamic_slice": 2, "dynamic_update_slice": 3}
"""How many operands count: the arrays, and the index into a stack of them."""


class _Total(NamedTuple):
    """A sum, or the like, of so many entries of each of some formulas."""

    operation: str
    terms: frozenset[tuple[Hashable, int]]


def formulas(jaxpr: Jaxpr, inputs: Sequence[Hashable]) -> list[Hashable]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, map(contents, jaxpr.consts), strict=True))

    def read(atom: Any) -> Hashable:
        return contents(atom.val) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = _results(equation, [*map(read, equation.invars)])
        known.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _total(operation: str, parts: Sequence[Hashable], count: int = 1) -> _Total:
    terms: Counter[Hashable] = Counter()
    for part in parts:
        if isinstance(part, _Total) and part.operation == operation:
            terms.update(dict(part.terms))
        else:
            terms[part] += count
    return _Total(operation, frozenset(terms.items()))


def _results(equation: JaxprEqn, inputs: list[Hashable]) -> list[Hashable]:
    name, settings = equation.primitive.name, equation.params
    shapes: list[Any] = [getattr(atom.aval, "shape", ()) for atom in equation.invars]
    operations = {own.operation for own in inputs if isinstance(own, _Total)}

    def count(axes: Sequence[int]) -> int:
        return math.prod(shapes[0][axis] for axis in axes)

    if name in _REARRANGEMENTS or name == "convert_element_type":
        return inputs[:1] * len(equation.outvars)
    if name in _REDUCTIONS:
        return [_total(_REDUCTIONS[name], inputs, count(settings["axes"]))]
    if name == "dot_general":
        (axes, _), _ = settings["dimension_numbers"]
        return [_total("add", [hash(tuple(inputs))], count(axes))]
    if name in operations or (name in _JOINS and len(operations) == 1):
        return [_total(name if name in operations else operations.pop(), inputs)]
    if name in _JOINS:
        return [hash(frozenset(inputs))]
    if name in _INDEXING:
        return [hash((name, *inputs[: _INDEXING[name]]))]
    if name == "cond":
        branches = [formulas(branch, inputs[1:]) for branch in settings["branches"]]
        return [hash((inputs[0], *own)) for own in zip(*branches, strict=True)]
    if name == "while":
        tested = settings["cond_nconsts"]
        carried = inputs[tested + settings["body_nconsts"] :]
        (test,) = formulas(settings["cond_jaxpr"], inputs[:tested] + carried)
        body = formulas(settings["body_jaxpr"], inputs[tested:])
        return [hash((test, own)) for own in body]
    for inner in jaxprs_in_params(settings):  # a call, or the body of a scan
        if (len(inner.invars), len(inner.outvars)) == (
            len(inputs),
            len(equation.outvars),
        ):
            return formulas(inner, inputs)
    # What works along an axis, as sorting does, depends on where the array ends.
    extent = shapes[0] if shapes and {"axis", "axes", "dimension"} & {*settings} else ()
    return [hash((name, extent, i, *inputs)) for i in range(len(equation.outvars))]
