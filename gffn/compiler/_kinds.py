"""What the compiler knows of a neuron: enough to tell which nodes can run together."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..graph import Indices, Ragged, check_limit
from ..intake import as_floats
from ..neurons import (
    REDUCTIONS,
    AbstractEdgewiseNeuron,
    AbstractGeneralNeuron,
    AbstractNeuron,
    AbstractRoutingNeuron,
    AutodiffNeuron,
    PerEdge,
    PerUnit,
    Shape,
    dropout_in,
    evolve,
    is_size,
    transfer_of,
)
from ._layout import Field, Layout, fields_of
from ._skeleton import Skeleton


@dataclass(frozen=True)
class Family:
    """Edge-wise neurons that differ at most in size, fan-in, transfer and constants."""

    skeleton: Skeleton
    fields: tuple[Field, ...]
    """Those of the edges, and then those of the units."""
    constants: tuple[Field, ...] = ()
    """What `term` reads besides. Each kind has its own values, and `neuron` has none."""

    @cached_property
    def edge_fields(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields if field.scope == "edge")

    @cached_property
    def unit_fields(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields if field.scope == "unit")

    @cached_property
    def shapes(self) -> Mapping[str, Shape]:
        """For each field, the shape of the numbers that one edge or unit has in it."""
        return {field.name: field.shape for field in self.fields}

    @cached_property
    def neuron(self) -> AbstractEdgewiseNeuron:
        return self.skeleton.build()

    @cached_property
    def linear_field(self) -> str | None:
        """The weights' field, if the reduced terms are a matrix product."""
        is_sum = REDUCTIONS[self.neuron.reduction].partials is None
        return self.neuron.linear_field() if is_sum else None

    @property
    def is_linear_in_parameters(self) -> bool:
        """Whether the terms are summed, and each is a sum of parameters times f(x)."""
        return self.linear_field is not None or _is_linear_in_parameters(self)


@lru_cache(maxsize=256)
def _is_linear_in_parameters(family: Family) -> bool:
    if REDUCTIONS[family.neuron.reduction].partials is not None:
        return False
    x = (np.array([[-1], [1]]) * np.geomspace(1e-6, 1e9, 64)).astype(np.float32)
    zeros = {
        name: np.zeros((1, 1, *family.shapes[name]), np.float32)
        for name in family.edge_fields
    }
    constants = {
        own.name: np.arange(1, own.n_numbers + 1, dtype=np.float32).reshape(own.shape)
        for own in family.constants
    }

    def partials(params: dict[str, Any], x: Any) -> object:
        return evolve(family.neuron, **params, **constants).term_partials(x)[1]

    # `vmap` refuses to leave a result unmapped that depends on a mapped parameter.
    mapped = jax.vmap(partials, (0, None), None, axis_size=1)
    try:
        jax.eval_shape(mapped, jax.tree.map(lambda a: a[None], zeros), x)
    except ValueError:
        return False
    term = jax.jit(lambda x: evolve(family.neuron, **zeros, **constants).term(x))
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        # Ahead of time, so that it runs at once even while JAX traces.
        return not np.asarray(term.lower(x).compile()(x)).any()


@dataclass(frozen=True)
class General:
    """General neurons of one kind and shape."""

    skeleton: Skeleton
    fan_in: int
    shape: Shape

    @property
    def fields(self) -> tuple[Field, ...]:
        return fields_of(self.skeleton, "body")


@dataclass(frozen=True)
class Routing:
    skeleton: Skeleton
    input_shapes: tuple[Shape, ...]
    routes: Ragged = field(compare=False)
    fields: ClassVar[tuple[Field, ...]] = ()

    @property
    def fan_in(self) -> int:
        return sum(map(math.prod, self.input_shapes))


Body = Family | General | Routing


@dataclass(frozen=True)
class Kind:
    """A neuron without its parameters: a transfer function after a body."""

    body: Body
    transfer: Skeleton
    shape: Shape
    constants: frozendict[str, Any] = frozendict()
    """The values of those of its family."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def own_family(self) -> Family | None:
        """Its family with its constants built in, for code that has no table of them."""
        if not isinstance(self.body, Family):
            return None
        skeleton, _ = Skeleton.of(evolve(self.body.neuron, **self.constants))
        return Family(skeleton, self.body.fields) if self.constants else self.body

    @cached_property
    def name(self) -> str:
        return type(self.body.skeleton.build()).__name__

    @cached_property
    def dropout(self) -> np.ndarray:
        """The rates of the networks in its module; see `dropout_in`."""
        neuron = self.body.skeleton.build()
        return dropout_in(neuron if isinstance(neuron, AutodiffNeuron) else None)

    def for_inference(self) -> Kind:
        if not len(self.dropout):
            return self
        slots = self.body.skeleton.slots
        abstract = [jax.ShapeDtypeStruct(slot.shape, np.float32) for slot in slots]
        neuron = eqx.nn.inference_mode(self.body.skeleton.build(abstract))
        return replace(self, body=replace(self.body, skeleton=Skeleton.of(neuron)[0]))

    def layouts(self, fan_in: int | Indices) -> tuple[Layout, Layout]:
        """Those of its body and of its transfer function."""
        parts = self.body.fields, fields_of(self.transfer, "transfer")
        body, transfer = (Layout(fields, self.size, fan_in) for fields in parts)
        return body, transfer

    def n_params[Count: (int, np.ndarray)](self, fan_in: Count) -> Count:
        body, transfer = self.layouts(fan_in)
        return body.n_params + transfer.n_params

    def split(self, values: Any, fan_in: int) -> tuple[dict[str, Any], list[Any]]:
        """Cuts a node's part of the flat vector into its body's and transfer's arrays."""
        body, transfer = self.layouts(fan_in)
        own, rest = values[: body.n_params], values[body.n_params :]
        return body.cut(own), [*transfer.cut(rest).values()]

    def neuron(
        self, values: Any, fan_in: int, convert: Callable = lambda array: array
    ) -> AbstractNeuron:
        """The neuron that carries a node's part of the flat vector."""
        body, transfer = jax.tree.map(convert, self.split(values, fan_in))
        if isinstance(self.body, Family):
            neuron = _set(self.body.neuron, size=self.size, **self.constants, **body)
        else:
            skeleton = self.body.skeleton
            neuron = skeleton.build(body[slot.name] for slot in skeleton.slots)
        return _set(neuron, transfer=self.transfer.build(transfer))


class Classified(NamedTuple):
    kind: Kind
    body: dict[str, Any]
    """The arrays that the declaration carries, by field or path."""
    transfer: list[Any]


def _set[Neuron: AbstractNeuron](neuron: Neuron, /, **fields: object) -> Neuron:
    """Replaces those of the fields that the neuron has."""
    return evolve(neuron, **{k: v for k, v in fields.items() if k in vars(neuron)})


def _given(name: str, value: Any) -> Any:
    """A parameter that a declaration carries. Floats stay as and where they are."""
    is_plain = eqx.is_inexact_array(value) and not np.ma.isMaskedArray(value)
    return value if is_plain else as_floats(value, f"Its `{name}`")


def classify(neuron: AbstractNeuron, input_shapes: tuple[Shape, ...]) -> Classified:
    """Separates a neuron's kind from its parameters.

    The kind of an edge-wise neuron does not depend on `input_shapes`.
    """
    constants = frozendict()
    if isinstance(neuron, AbstractEdgewiseNeuron):
        constants = frozendict({n: getattr(neuron, n) for n in neuron.constants()})
        body, shape, carried = _edgewise(neuron, constants)
    elif isinstance(neuron, AbstractGeneralNeuron):
        body, shape, carried = _general(neuron, input_shapes)
    elif isinstance(neuron, AbstractRoutingNeuron):
        body, shape, carried = _routing(neuron, input_shapes)
    else:
        raise TypeError(
            f"{type(neuron).__name__} must subclass `AbstractEdgewiseNeuron`, "
            "`AbstractGeneralNeuron` or `AbstractRoutingNeuron`."
        )
    check_limit("units", math.prod(shape))
    if not math.prod(shape):
        raise ValueError(f"Its output is empty, of shape {shape}.")
    transfer, transfer_arrays = Skeleton.of(transfer_of(neuron))
    return Classified(Kind(body, transfer, shape, constants), carried, transfer_arrays)


def _edgewise(
    neuron: AbstractEdgewiseNeuron, constants: frozendict[str, Any]
) -> tuple[Body, Shape, dict[str, Any]]:
    scopes = neuron.parameters()
    given = {name: getattr(neuron, name) for name in scopes}
    bare = _set(neuron, size=1, transfer=None, **dict.fromkeys([*scopes, *constants]))
    skeleton, _ = Skeleton.of(bare)
    if skeleton.slots:
        raise TypeError(
            f"The array `{skeleton.slots[0].name}` of {type(neuron).__name__} is "
            "missing from what its `parameters` returns."
        )
    fields = [_field(name, scope) for name, scope in scopes.items()]
    fields.sort(key=lambda field: field.scope != "edge")
    fixed = [Field(name, "edge", np.shape(value)) for name, value in constants.items()]
    family = Family(skeleton, (*fields,), (*fixed,))
    if family.shapes.get(linear := neuron.linear_field() or ""):
        raise ValueError(f"Its `linear_field`, `{linear}`, cannot have a `shape`.")
    carried = {name: _given(name, a) for name, a in given.items() if a is not None}
    return family, (int(neuron.size),), carried


def _field(name: str, scope: PerEdge | PerUnit) -> Field:
    shape = scope.shape
    if not isinstance(shape, tuple | list) or not all(map(is_size, shape)):
        raise ValueError(
            f"The `shape` of `{name}` must be a tuple of positive integers, but is "
            f"{shape!r}."
        )
    shape = tuple(map(int, shape))
    check_limit("parameters", math.prod(shape))
    return Field(name, "edge" if isinstance(scope, PerEdge) else "unit", shape)


def _general(
    neuron: AbstractGeneralNeuron, input_shapes: tuple[Shape, ...]
) -> tuple[Body, Shape, dict[str, Any]]:
    fan_in = sum(map(math.prod, input_shapes))
    neuron = _set(neuron.connect(input_shapes), transfer=None)
    dtype = jax.dtypes.canonicalize_dtype(float)
    fresh = jax.eval_shape(lambda: neuron.init(fan_in, dtype, jax.random.key(0)))
    for name, expected in fresh.items():
        if (given := getattr(neuron, name)) is not None:
            fresh[name] = _given(name, given)
            check_shape(name, fresh[name], expected.shape)
    skeleton, arrays = Skeleton.of(evolve(neuron, **fresh))
    check_limit("parameters", skeleton.n_params)
    abstract = [jax.ShapeDtypeStruct(slot.shape, dtype) for slot in skeleton.slots]
    x = jax.ShapeDtypeStruct((1, fan_in), dtype)
    y = jax.eval_shape(lambda arrays, x: skeleton.build(arrays).value(x), abstract, x)
    shape = y.shape[1:] or (1,)
    named = zip(skeleton.slots, arrays, strict=True)
    carried = {slot.name: array for slot, array in named if eqx.is_array(array)}
    return General(skeleton, fan_in, shape), shape, carried


def _routing(
    neuron: AbstractRoutingNeuron, input_shapes: tuple[Shape, ...]
) -> tuple[Body, Shape, dict[str, Any]]:
    table = neuron.routes(input_shapes)
    lengths = np.full(math.prod(table.shape[:-1]), table.shape[-1])
    routes = Ragged.of_lengths(lengths, table.ravel())
    skeleton, _ = Skeleton.of(_set(neuron, transfer=None))
    return Routing(skeleton, input_shapes, routes), table.shape[:-1], {}


def check_shape(name: str, array: Any, expected: Shape) -> None:
    if tuple(array.shape) != expected:
        raise ValueError(
            f"Its `{name}` has shape {tuple(array.shape)}, but its size and "
            f"predecessors call for {expected}."
        )
