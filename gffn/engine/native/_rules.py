"""The neurons' hand-written rules, traced on single numbers."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import equinox as eqx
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
from ...compiler.native import Cpu, Walk, unit_transfers
from ...neurons import (
    REDUCTIONS,
    AbstractEdgewiseNeuron,
    Band,
    Partials,
    Shape,
    Transfer,
    evolve,
    is_band,
    obeying_slopes,
)
from .._combine import combine, combine_partials
from .._secant import secant
from ._arrays import MOST_ENTRIES
from ._jets import Jets, Lifted
from ._translate import Formula, Untranslatable


class BodyRules(NamedTuple):
    """Each formula takes the values of its fields last. Partial derivatives come in the
    order of the arguments, without one for `fan_in` or a constant. One by a shaped field
    is a `Band`.
    """

    edge_fields: tuple[str, ...]
    unit_fields: tuple[str, ...]
    constants: tuple[str, ...]
    shapes: frozendict[str, Shape]
    reduction: str
    term: Formula | Lifted
    term_partials: Formula | Lifted
    combine: Formula | Lifted
    combine_partials: Formula | Lifted
    is_linear: bool = True
    """Whether each term is a multiple of its input."""

    @property
    def is_sum(self) -> bool:
        return REDUCTIONS[self.reduction].partials is None


class TransferRules(NamedTuple):
    function: Formula | Lifted
    slope: Formula | Lifted


class Rules(NamedTuple):
    """All that the machine code for a walk depends on."""

    bodies: tuple[BodyRules, ...]
    transfers: tuple[TransferRules, ...]
    jets: Jets | None = None


def _formula(
    rule: Callable,
    shapes: list[Shape],
    dtype: np.dtype,
    jets: Jets | None,
    width: int = 1,
    are_partials: bool = False,
) -> Formula | Lifted:
    if jets is None:
        return Formula.of(rule, shapes, dtype, width)
    return Lifted(Formula.of(rule, shapes, dtype, width, order=2), jets, are_partials)


def _is_built_in(part: object) -> bool:
    """Whether all code in a neuron or a transfer function is gffn's or JAX's."""
    if isinstance(part, tuple):
        return all(map(_is_built_in, part))
    if not callable(part):
        return True
    is_ours = str(getattr(part, "__module__", "")).split(".")[0] in ("gffn", "jax")
    parts = vars(part).values() if isinstance(part, eqx.Module) else ()
    return is_ours and all(map(_is_built_in, parts))


def _kept[Found](trace: Callable[..., Found]) -> Callable[..., Found]:
    """Adds a first argument, the scope within which a trace of users' code is reused.

    That code may read a global, which may have changed by the time of another network.
    """
    cached = lru_cache(maxsize=256)(lambda _, *arguments: trace(*arguments))
    is_built_in = lru_cache(maxsize=256)(
        lambda owner: owner is None or _is_built_in(owner.skeleton.build())
    )
    return lambda scope, owner, *others: cached(
        None if is_built_in(owner) else scope, owner, *others
    )


@_kept
def _body_rules(family: Family | None, dtype: np.dtype, jets: Jets | None) -> BodyRules:
    if family is None:  # a routing neuron adds up its inputs as they are
        same, one = (lambda x, *_: [x]), (lambda *_: [1])
        counts = [(same, 1), (one, 1), (same, 2), (one, 2)]
        formulas: Any = (Formula.of(f, [()] * n, dtype) for f, n in counts)
        return BodyRules((), (), (), frozendict(), "sum", *formulas)

    def formula(rule: Callable, is_term: bool) -> Formula | Lifted:
        # A linear term treats a jet's channels alike.
        own = None if is_term and family.linear_field is not None else jets
        are_partials = rule in (_term_partials, combine_partials)
        return _formula(*_listed(family, rule, is_term), dtype, own, 1, are_partials)

    constants = {field.name: field.shape for field in family.constants}
    return BodyRules(
        family.edge_fields,
        family.unit_fields,
        (*constants,),
        frozendict({**family.shapes, **constants}),
        family.neuron.reduction,
        formula(_term, is_term=True),
        formula(_term_partials, is_term=True),
        formula(combine, is_term=False),
        formula(combine_partials, is_term=False),
        family.linear_field is not None,
    )


def _listed(
    family: Family, rule: Callable, is_term: bool
) -> tuple[Callable[..., list[Any]], list[Shape]]:
    """The rule with all arguments and results in lists, and the arguments' shapes."""
    scope, count = ("edge", 1) if is_term else ("unit", 2)
    fields = [field for field in family.fields if field.scope == scope]
    read = [*fields, *family.constants] if is_term else fields

    def listed(*arguments: Array) -> list[Any]:
        pairs = zip(read, arguments[count:], strict=True)
        neuron = evolve(family.neuron, **{field.name: own for field, own in pairs})
        if not isinstance(result := rule(neuron, *arguments[:count]), tuple):
            return [result]
        return [result[0], *(_banded(result[1][f.name], f.shape) for f in fields)]

    return listed, [()] * count + [field.shape for field in read]


@_kept
def _feature_rule(family: Family, dtype: np.dtype) -> Formula:
    listed, shapes = _listed(family, _term_partials, is_term=True)
    return Formula.of(lambda *own: listed(*own)[1:], shapes, dtype, order=1)


def feature_rule(family: Family, dtype: np.dtype) -> Formula:
    """The partial derivatives of `term` by its fields, and then their slopes."""
    return _feature_rule(object(), family, dtype)


def has_native_band(family: Family) -> bool:
    """Whether some partial derivative is a narrow `Band`, and there is code for all."""
    if not any(family.shapes[name] for name in family.edge_fields):
        return False
    try:
        features = feature_rule(family, np.dtype(np.float32)).structure.children()
    except Untranslatable:
        return False
    # A band's leaves are its start and its values.
    pairs = zip(features, family.edge_fields, strict=False)
    return any(1 < own.num_leaves <= math.prod(family.shapes[n]) for own, n in pairs)


def _term(neuron: AbstractEdgewiseNeuron, x: Array) -> Array:
    return neuron.term(x)


def _term_partials(neuron: AbstractEdgewiseNeuron, x: Array) -> Partials:
    return neuron.term_partials(x)


def _banded(partial: Any, shape: Shape) -> Any:
    """The whole of a shaped field is a band too."""
    if is_band(partial, shape) or not shape:
        return partial
    if math.prod(shape) > MOST_ENTRIES:
        raise Untranslatable("a long field whose derivative is no `Band`")
    entries = jnp.broadcast_to(partial, (1, *shape)).ravel()
    return Band(jnp.zeros((), np.int32), jnp.unstack(entries))


@_kept
def _transfer_rules(
    group: TransferGroup, dtype: np.dtype, jets: Jets | None
) -> TransferRules:
    if group.skeleton.slots:
        raise Untranslatable("a transfer function with parameters")
    transfer = group.skeleton.build()
    transfer = transfer if jets is None else obeying_slopes(transfer)

    def function(z: Array) -> Array:
        # The width 0 marks one unit's own function, which takes a scalar.
        return jnp.asarray(transfer(z if group.width else z.squeeze()), z.dtype)

    def slope(z: Array, y: Array) -> Array:
        if isinstance(transfer, Transfer):
            return transfer.slope(z, y if jets is None else function(z))
        return jax.jvp(function, (z,), (jnp.ones_like(z),))[1]

    width = max(group.width, 1)
    return TransferRules(
        _formula(lambda z: [function(z)], [()], dtype, jets, width),
        _formula(lambda z, y: [slope(z, y)], [(), ()], dtype, jets, width),
    )


@lru_cache
def secant_rule(dtype: np.dtype) -> Formula:
    return Formula.of(lambda *arguments: [secant(*arguments)], [()] * 5, dtype)


def rules_of(walk: Walk | Capacity, dtype: np.dtype, channels: int = 1) -> Rules:
    jets = Jets(channels) if channels > 1 else None
    scope = walk.circuit.identity if isinstance(walk, Walk) else walk
    return Rules(
        tuple(_body_rules(scope, family, dtype, jets) for family in walk.families),
        tuple(_transfer_rules(scope, group, dtype, jets) for group in walk.transfers),
        jets,
    )


def walkable(
    circuit: Circuit, cpu: Cpu, channels: int = 1
) -> Bool[np.ndarray, " atoms"]:
    """The atoms for which there is native code."""
    jets = Jets(channels) if channels > 1 else None

    def translates(rules: Callable, owner: object) -> bool:
        try:
            rules(circuit.identity, owner, np.dtype(np.float32), jets)
        except Untranslatable:
            return False
        return True

    def most_fan_in(number: int) -> float:
        family = circuit.family(number)
        if isinstance(circuit.bodies[number], General) or not translates(
            _body_rules, family
        ):
            return -1
        return cpu.most_fan_in(family.neuron.reduction if family else "sum")

    bodies = np.array([*map(most_fan_in, range(len(circuit.bodies)))])
    transfers = np.array(
        [
            all(translates(_transfer_rules, own) for own in unit_transfers(group))
            for group in circuit.transfers
        ]
    )
    return (circuit.fan_in <= bodies[circuit.body_of]) & transfers[circuit.transfer_of]
