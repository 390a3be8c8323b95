"""The neurons' hand-written rules, traced on single numbers."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from ...compiler import (
    Circuit,
    Family,
    General,
    TransferGroup,
)
from ...compiler.members import Capacity
from ...compiler.native import Cpu, Gpu, Walk, unit_transfers
from ...neurons import REDUCTIONS, Transfer, evolve
from .._combine import combine, combine_partials
from .._secant import secant
from ._translate import Formula, Untranslatable


class BodyRules(NamedTuple):
    """Each formula takes the values of its fields last. Partial derivatives come in the
    order of the arguments, without one for `fan_in`.
    """

    edge_fields: tuple[str, ...]
    unit_fields: tuple[str, ...]
    reduction: str
    term: Formula
    term_partials: Formula
    combine: Formula
    combine_partials: Formula
    is_linear: bool = True
    """Whether each term is a multiple of its input."""

    @property
    def is_sum(self) -> bool:
        return REDUCTIONS[self.reduction].partials is None


class TransferRules(NamedTuple):
    function: Formula
    slope: Formula


class Rules(NamedTuple):
    """All that the machine code for a walk depends on."""

    bodies: tuple[BodyRules, ...]
    transfers: tuple[TransferRules, ...]


@lru_cache(maxsize=256)
def _body_rules(family: Family | None, dtype: np.dtype) -> BodyRules:
    if family is None:  # a routing neuron adds up its inputs as they are
        same, one = (lambda x, *_: [x]), (lambda *_: [1])
        counts = [(same, 1), (one, 1), (same, 2), (one, 2)]
        return BodyRules((), (), "sum", *(Formula.of(f, n, dtype) for f, n in counts))

    def formula(rule: Callable, count: int, fields: tuple[str, ...]) -> Formula:
        def listed(*arguments: Array) -> list[Any]:
            params = dict(zip(fields, arguments[count:], strict=True))
            result = rule(evolve(family.neuron, **params), *arguments[:count])
            if not isinstance(result, tuple):
                return [result]
            return [result[0], *(result[1][name] for name in fields)]

        return Formula.of(listed, count + len(fields), dtype)

    edge, unit = family.edge_fields, family.unit_fields
    return BodyRules(
        edge,
        unit,
        family.neuron.reduction,
        formula(lambda neuron, x: neuron.term(x), 1, edge),
        formula(lambda neuron, x: neuron.term_partials(x), 1, edge),
        formula(combine, 2, unit),
        formula(combine_partials, 2, unit),
        family.linear_field is not None,
    )


@lru_cache(maxsize=256)
def _transfer_rules(group: TransferGroup, dtype: np.dtype) -> TransferRules:
    if group.skeleton.slots:
        raise Untranslatable("a transfer function with parameters")
    transfer = group.skeleton.build()

    def function(z: Array) -> Array:
        # The width 0 marks one unit's own function, which takes a scalar.
        return jnp.asarray(transfer(z if group.width else z.squeeze()), z.dtype)

    def slope(z: Array, y: Array) -> Array:
        if isinstance(transfer, Transfer):
            return transfer.slope(z, y)
        return jax.jvp(function, (z,), (jnp.ones_like(z),))[1]

    width = max(group.width, 1)
    return TransferRules(
        Formula.of(lambda z: [function(z)], 1, dtype, width),
        Formula.of(lambda z, y: [slope(z, y)], 2, dtype, width),
    )


@lru_cache
def secant_rule(dtype: np.dtype) -> Formula:
    return Formula.of(lambda *arguments: [secant(*arguments)], 5, dtype)


def rules_of(walk: Walk | Capacity, dtype: np.dtype) -> Rules:
    return Rules(
        tuple(_body_rules(family, dtype) for family in walk.families),
        tuple(_transfer_rules(group, dtype) for group in walk.transfers),
    )


def walkable(circuit: Circuit, processor: Cpu | Gpu) -> Bool[np.ndarray, " atoms"]:
    """The atoms for which there is native code."""

    def translates(rules: Callable, owner: object) -> bool:
        try:
            rules(owner, np.dtype(np.float32))
        except Untranslatable:
            return False
        return True

    def most_fan_in(number: int) -> float:
        family = circuit.family(number)
        if isinstance(circuit.bodies[number], General) or not translates(
            _body_rules, family
        ):
            return -1
        return processor.most_fan_in(family.neuron.reduction if family else "sum")

    bodies = np.array([*map(most_fan_in, range(len(circuit.bodies)))])
    transfers = np.array(
        [
            all(translates(_transfer_rules, own) for own in unit_transfers(group))
            for group in circuit.transfers
        ]
    )
    return (circuit.fan_in <= bodies[circuit.body_of]) & transfers[circuit.transfer_of]
