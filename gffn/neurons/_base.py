"""What a neuron must say about itself, in each of its three forms."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ._band import Band
from ._module import AbstractCopyable, evolve
from ._partials import partials_of
from ._reductions import REDUCTIONS
from ._reindex import OldPlaces
from ._transfers import TRANSFERS, as_transfer

Shape = tuple[int, ...]
Partials = tuple[ArrayLike, dict[str, ArrayLike | Band]]

# A parameter is `None` in a declaration and an array wherever a rule runs.
Parameter = Any


def transfer_of(neuron: AbstractNeuron) -> Callable:
    return as_transfer(getattr(neuron, "transfer", TRANSFERS["identity"]))


def concatenate(inputs: Sequence[ArrayLike]) -> Float[Array, " fan_in"]:
    flat = [jnp.ravel(jnp.asarray(x)) for x in inputs]
    if not flat:
        return jnp.zeros(0)
    return jnp.concatenate(flat, dtype=jnp.result_type(*flat, float))


def _filled[Neuron: AbstractNeuron](neuron: Neuron, fields: Iterable[str]) -> Neuron:
    """The neuron with arrays in these fields, none of which may be empty."""
    values = {name: getattr(neuron, name) for name in fields}
    if empty := [name for name, value in values.items() if value is None]:
        raise ValueError(
            f"This {type(neuron).__name__} has no `{empty[0]}` yet. A network "
            "initialises its neurons, and `net.neuron(name)` gives one to call."
        )
    return evolve(neuron, **{name: jnp.asarray(a) for name, a in values.items()})


class AbstractNeuron(AbstractCopyable):
    """A map from its predecessors' outputs and its own parameters to its output.

    Subclass `AbstractEdgewiseNeuron` if you can, and else `AbstractGeneralNeuron`.
    The rules see the predecessors' outputs flattened and joined in order, as one
    vector of `fan_in` numbers. If the neuron has a field named `transfer`, the network
    applies that function to the result.
    """

    @abc.abstractmethod
    def __call__(self, *inputs: ArrayLike) -> Array:
        """The output for one example, given one array for each predecessor."""

    def adapt(
        self, x: Float[np.ndarray, "examples fan_in"], rng: np.random.Generator
    ) -> dict[str, Any]:
        """New values, by field, that suit the inputs `x`; see `gffn.init_from_data`.

        The neuron's parameters are NumPy arrays here. By default nothing changes.
        """
        return {}


class Draw(NamedTuple):
    """What an initial value may depend on. Each array has a row per edge or unit.

    If the field has a `shape`, `noise` ends in it and the others broadcast against it.
    """

    noise: Float[Array, " values *shape"]
    """Random draws of mean 0 and variance 1; for a deep network's weights, uneven."""
    fan_in: Float[Array, " values ..."]
    """The number of inputs of the unit, and 1 if it has none."""
    rest: Float[Array, " values ..."]
    """For an edge its source's resting output; for a unit the sum of its terms there."""
    deep: bool
    """Whether the network is so deep or narrow that signals would fade or blow up."""


class PerEdge(NamedTuple):
    """A parameter of shape `[size, fan_in, *shape]`, and how to initialise it."""

    init: Callable[[Draw], ArrayLike]
    shape: Shape = ()


class PerUnit(NamedTuple):
    """A parameter of shape `[size, *shape]`, and how to initialise it."""

    init: Callable[[Draw], ArrayLike]
    shape: Shape = ()


class AbstractEdgewiseNeuron(AbstractNeuron):
    """`size` units, each `transfer(combine(reduction of term(x) over its inputs))`.

    The rules are elementwise. The engine calls them for many units, edges and
    examples at once, with the parameter fields holding arrays that broadcast against
    the argument, so they must not depend on shapes or on `size`. `term` may use the
    `PerEdge` fields and `combine` the `PerUnit` ones. Both the JVP and the VJP follow
    from their partial derivatives, which JAX finds unless you give them. A field with a
    `shape` has those axes last, after the ones that broadcast, and so does the partial
    derivative by it, unless that is a `Band`.

    In the flat vector the units follow each other, each with its `PerEdge` fields and
    then its `PerUnit` fields, in the order of `parameters`.
    """

    size: eqx.AbstractVar[int]
    reduction: eqx.AbstractVar[str]
    """`"sum"`, `"mean"`, `"product"`, `"max"`, `"min"`, `"maxabs"` or `"median"`."""

    def __check_init__(self) -> None:
        check_size(self.size)
        if self.reduction not in REDUCTIONS:
            raise ValueError(
                f"Unknown reduction {self.reduction!r}. Choose from "
                f"{', '.join(REDUCTIONS)}."
            )

    @abc.abstractmethod
    def parameters(self) -> dict[str, PerEdge | PerUnit]:
        """The fields that are parameters."""

    @abc.abstractmethod
    def term(self, x: Array) -> Array:
        """What an edge that carries `x` contributes."""

    def term_partials(self, x: Array) -> Partials:
        """The derivative of `term` by `x`, and by each `PerEdge` field."""
        return self._partials_by_jax(type(self).term, PerEdge, x)

    def combine(self, total: Array, fan_in: Array) -> Array:
        """The transfer function's argument, given the reduced terms."""
        return total

    def combine_partials(self, total: Array, fan_in: Array) -> Partials:
        """The derivative of `combine` by `total`, and by each `PerUnit` field."""
        if type(self).combine is AbstractEdgewiseNeuron.combine:
            return 1.0, {}
        return self._partials_by_jax(type(self).combine, PerUnit, total, fan_in)

    def _partials_by_jax(
        self, rule: Callable, scope: type, x: Array, *others: Array
    ) -> Partials:
        def apply(x: Array, **fields: Array) -> Array:
            return jnp.asarray(
                rule(evolve(self, **fields), x, *others), jnp.result_type(x, float)
            )

        scopes = self.parameters().items()
        shapes = {name: (*own.shape,) for name, own in scopes if isinstance(own, scope)}
        fields = {name: getattr(self, name) for name in shapes}
        by_x, by_field = partials_of(apply, x, fields, shapes)
        return by_x, {**by_field}

    def constants(self) -> dict[str, str]:
        """Static fields, of floats, in which nodes may differ and still run together.

        `term` may get each as an array, like a `PerEdge` field. Each names the parameter
        to which it gives its meaning, and is frozen and tied with that in `adapt`.
        """
        return {}

    def grid(self) -> Float[np.ndarray, " points ..."] | None:
        """Inputs that show the whole of `term`, for pruning and plots, if it has a range.

        Its last axes broadcast against the fields.
        """
        return None

    def linear_field(self) -> str | None:
        """The field `w` if `term` is just `w * x`. Its sums run as matrix products."""
        return None

    def resting_output(self, deep: bool) -> float:
        """The output of a new unit whose predecessors rest; it becomes `Draw.rest`."""
        return 0.0

    def __call__(self, *inputs: ArrayLike) -> Float[Array, " size"]:
        x, neuron = concatenate(inputs), _filled(self, self.parameters())
        reduction = REDUCTIONS[self.reduction]
        terms = jnp.broadcast_to(neuron.term(x[None]), (self.size, len(x)))[..., None]
        total = reduction.reduce(terms, None)[:, 0] if len(x) else reduction.empty
        if reduction.averages:
            total = total / max(len(x), 1)
        total = jnp.broadcast_to(jnp.asarray(total, terms.dtype), (self.size,))
        return transfer_of(self)(neuron.combine(total, jnp.full_like(total, len(x))))


class AbstractGeneralNeuron(AbstractNeuron):
    """A neuron that needs all its inputs at once.

    Its rules take a batch, so that `vjp` can sum over the examples without forming a
    parameter gradient for each. Nodes of one kind and shape are mapped together. In
    the flat vector its arrays follow each other in field order, each row by row.
    """

    def connect(self, input_shapes: tuple[Shape, ...]) -> Self:
        """Checks the predecessors' shapes, and records what the rules need of them."""
        return self

    def init(
        self, fan_in: int, dtype: DTypeLike, key: PRNGKeyArray
    ) -> dict[str, Array]:
        """Initial parameters, by field. A field that is already set keeps its value."""
        return {}

    def reindex(self, old: OldPlaces) -> dict[str, np.ndarray] | None:
        """The fields that have entries for each input, after an edit of its edges.

        `old` has each input's former place, and -1 for a new one. The fields hold
        NumPy labels here; return them moved, with -1 in new entries, which `init`
        then fills. Without this, an edit must leave every field's shape as it is, and
        may shift the inputs only if their order makes no difference to the neuron.
        """
        return None

    @abc.abstractmethod
    def value(self, x: Float[Array, "batch fan_in"]) -> Float[Array, " batch *shape"]:
        """The output, before any transfer function."""

    @abc.abstractmethod
    def jvp(
        self,
        x: Float[Array, "batch fan_in"],
        self_dot: Any,
        x_dot: Float[Array, "batch fan_in"],
    ) -> Float[Array, " batch *shape"]:
        """The tangent of `value`. `self_dot` holds the parameters' tangents."""

    @abc.abstractmethod
    def vjp(
        self, x: Float[Array, "batch fan_in"], y_bar: Float[Array, " batch *shape"]
    ) -> tuple[dict[str, Any], Float[Array, "batch fan_in"]]:
        """The parameters' cotangents by field, summed over the batch, and `x_bar`."""

    def __call__(self, *inputs: ArrayLike) -> Array:
        x, neuron = concatenate(inputs), self.connect(tuple(map(np.shape, inputs)))
        fields = jax.eval_shape(lambda: neuron.init(len(x), x.dtype, jax.random.key(0)))
        z = jnp.atleast_1d(_filled(neuron, fields).value(x[None])[0])
        return transfer_of(self)(z.ravel()).reshape(z.shape)


class AbstractRoutingNeuron(AbstractNeuron):
    """A neuron without parameters whose units are sums of some of its inputs.

    It is linear, so its JVP is itself and its VJP the same routes taken backwards.
    """

    @abc.abstractmethod
    def routes(self, input_shapes: tuple[Shape, ...]) -> Int[np.ndarray, "*shape n"]:
        """For each unit, the positions among the joined inputs that it adds up."""

    def following(self, old: OldPlaces, old_fan_in: int) -> Self:
        """The neuron that reads the same inputs after an edit, if it holds positions.

        `old` has each input's former place, and -1 for a new one. An edit after which
        the units would read other inputs is refused.
        """
        return self

    def __call__(self, *inputs: ArrayLike) -> Array:
        routes = self.routes(tuple(map(np.shape, inputs)))
        return concatenate(inputs)[routes].sum(-1)


def is_size(size: object) -> bool:
    return (
        isinstance(size, int | np.integer)
        and not isinstance(size, bool)
        and bool(size > 0)
    )


def check_size(size: object) -> None:
    if not is_size(size):
        raise ValueError(f"A size must be a positive integer, but got {size!r}.")
