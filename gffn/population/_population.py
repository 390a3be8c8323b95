"""`Population`: the Equinox module that users hold."""

import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Self, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from ..builders import HIDDEN, OUTPUT
from ..compiler import Blueprint
from ..compiler.members import words
from ..engine import MemberRoute, Point, decoded, evaluate
from ..graph import Graph, Name, Names, Ragged, check_ordered, counted
from ..intake import as_dtype, as_numbers, at_least_float32, is_pandas
from ..network import Network, as_inputs, has_columns, result_dtype
from ..neurons import AbstractCopyable, Shape, evolve
from ._from_networks import from_networks
from ._from_table import from_table
from ._roster import Leaves, Roster
from ._topologies import STAMP, Tables, Topologies


class Population(AbstractCopyable):
    """Networks of any topologies, with the same numbers of inputs and outputs.

    Their neurons are edge-wise or routing ones. The graphs are data, so a jitted
    function of a population also serves the next generation. `params` and `frozen` have
    a flat array for each field, such as `"weight"`, with zeros in the unused entries.

    **Arguments:**

    - `networks`: the members, or a dict of them by their labels.

    >>> import gffn
    >>> keys = jax.random.split(jax.random.key(0), 3)
    >>> population = Population(gffn.mlp([2, n, 1], key=keys[n - 1]) for n in (1, 2, 3))
    >>> population(jnp.ones((5, 2))).shape
    (3, 5, 1)
    """

    params: dict[str, Array]
    frozen: dict[str, Array]
    topologies: Topologies
    shared_inputs: Blueprint | None = eqx.field(static=True)
    """The inputs' names and shapes, if all members agree on them."""

    def __init__(self, networks: Iterable[Network] | Mapping[Any, Network]):
        if isinstance(networks, Network) or not isinstance(networks, Iterable):
            raise TypeError(
                f"A population needs a list of networks, but got a {type(networks).__name__}."
            )
        check_ordered("the members", networks)
        by_label = (
            networks if isinstance(networks, Mapping) else dict(enumerate(networks))
        )
        if not by_label:
            raise ValueError("A population needs at least one member.")
        vars(self).update(_fields(*from_networks([*by_label.values()], (*by_label,))))

    @classmethod
    def of(cls, roster: Roster, leaves: Leaves) -> Self:
        return evolve(object.__new__(cls), **_fields(roster, leaves))

    @classmethod
    def labelled(cls, networks: Sequence[Network], labels: Iterable[Hashable]) -> Self:
        return cls.of(*from_networks(networks, (*labels,)))

    @classmethod
    def from_edges(
        cls,
        table: Any,
        inputs: Names | Mapping[Any, int | Sequence[int]],
        outputs: Names,
        neuron: Any = HIDDEN,
        output_neuron: Any = OUTPUT,
        dtype: DTypeLike | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Self:
        """Builds all members at once, each as `gffn.from_edges` would from its rows.

        **Arguments:**

        - `table`: a DataFrame or a dict with the columns `member`, `source` and `target`,
          and perhaps `weight`. Members with numbers for labels are sorted by them, and
          others come in order of first mention.
        - `inputs`, `outputs`: the names that all members share. Others are their own.
        - `neuron`, `output_neuron`, `dtype`, `key`: as for `gffn.from_edges`. A dict of
          neurons applies to each member that has the name.
        """
        return cls.of(
            *from_table(table, inputs, outputs, (neuron, output_neuron), dtype, key)
        )

    def __call__(self, xs: Any) -> Float[Array, "members *batch outputs"]:
        """Evaluates all members. It is jitted.

        **Arguments:**

        - `xs`: an array `[batch, inputs]` that the members share, or one of shape
          `[members, batch, inputs]`; or a dict or a table, which is matched by name.
          One example, `[inputs]`, gives `[members, outputs]`.
        """
        if self.shared_inputs is not None:
            xs = as_inputs(self.shared_inputs, xs)
        elif has_columns(xs) or hasattr(xs, "_asdict") or is_pandas(xs):
            raise ValueError(
                "The members' inputs differ in their names, so pass an array."
            )
        elif not isinstance(xs, jax.Array):
            xs = as_numbers(xs, "The input")
        has_members = xs.shape[:-2] in ((), (len(self),))
        if xs.shape[-1:] != (self.in_size,) or not has_members:
            raise ValueError(
                f"The population takes an array of shape [batch, {self.in_size}] or "
                f"[{len(self)}, batch, {self.in_size}], but got {xs.shape}."
            )
        return _outputs(self, xs)

    def __len__(self) -> int:
        return self.topologies.capacity.n_members

    @overload
    def __getitem__(self, index: int | np.integer) -> Network: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Self: ...

    def __getitem__(self, index: Any) -> Network | Self:
        """A member by its position; or, for a slice or an array, a population of some."""
        if isinstance(index, slice) or np.ndim(index):
            index = index if isinstance(index, slice) else np.asarray(index)
            if not np.size(index) or not len(chosen := np.arange(len(self))[index]):
                raise ValueError("A population needs at least one member.")
            labels = map(self.labels.__getitem__, chosen)
            return self.labelled([self[own] for own in chosen], labels)
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"There is no member {number} among {len(self):,}.")
        return Network.of_expanded(
            self.roster.member(number % len(self), self.leaves(), self.dtype)
        )

    def __iter__(self) -> Iterator[Network]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        counts = {"member": len(self), "input": self.in_size, "output": self.out_size}
        if (roster := self.topologies.roster) is not None:
            counts["unit"], counts["connection"], *_ = roster.union.tables.sizes()
        sizes = (counted(number, noun) for noun, number in counts.items())
        return f"Population({', '.join(sizes)})"

    @property
    def labels(self) -> tuple[Hashable, ...]:
        """The members' keys, or their entries in the table, or else their positions."""
        return self.roster.labels

    @property
    def in_size(self) -> int:
        """The length of the last axis of `xs`."""
        return self.topologies.capacity.n_inputs

    @property
    def out_size(self) -> int:
        """The length of the last axis of the result."""
        return self.topologies.capacity.n_outputs

    @property
    def dtype(self) -> np.dtype:
        """That of the parameters."""
        leaves = jax.tree.leaves((self.params, self.frozen))
        return np.dtype(jnp.result_type(*leaves)) if leaves else as_dtype(None)

    @property
    def roster(self) -> Roster:
        if (roster := self.topologies.roster) is None:
            raise TypeError(
                "The members' graphs are not known here. Take members out of a population "
                "outside `jit`, `grad` and `vmap`. If these are the parameters or the "
                "gradient of one, put them in it: `eqx.tree_at(lambda p: p.params, "
                "population, other.params)`."
            )
        return roster

    def leaves(self) -> Leaves:
        capacity = self.topologies.capacity
        for column, name in enumerate(capacity.names):
            own = [part[name] for part in (self.params, self.frozen) if name in part]
            for array in own or [None]:
                _check(name, array, capacity.length(column))
        return Leaves(self.params, self.frozen)


def _check(name: str, array: Any, length: int) -> Any:
    if getattr(array, "shape", None) != (length,):
        raise ValueError(
            f"The leaf {name!r} must have shape {(length,)}, but is "
            f"{eqx.tree_pformat(array)}. Rejoin a partitioned population with "
            "`eqx.combine`, and use stacked ones under `jax.vmap`."
        )
    return array


def _fields(roster: Roster, leaves: Leaves) -> dict[str, Any]:
    inputs = roster.structures.shared_inputs()
    return leaves._asdict() | {
        "topologies": Topologies(roster.capacity, Tables.of(roster), roster),
        "shared_inputs": inputs and _only_inputs(*inputs),
    }


@lru_cache(maxsize=16)
def _only_inputs(names: tuple[Name, ...], shapes: tuple[Shape, ...]) -> Blueprint:
    none = np.zeros(len(names), int)
    graph = Graph(names, len(names), Ragged.of_lengths(none, []), np.zeros(1, int))
    return Blueprint(graph, shapes, (), none[:0], none.astype(float))


def _columns(population: Population, dtype: np.dtype) -> Iterator[Array]:
    params, frozen = population.leaves()
    frozen, origins = jax.lax.stop_gradient(
        (frozen, population.topologies.tables.origins)
    )
    for name in population.topologies.capacity.names:
        own = [part[name].astype(dtype) for part in (params, frozen) if name in part]
        if name not in origins:
            yield own[0]
            continue
        origin = decoded(
            _check("origins", origins[name], 2 * len(own[0])).astype(words.DTYPE)
        )
        trained, fixed = (own[i].take(origin >> 1, mode="clip") for i in (0, -1))
        yield jnp.where(origin & 1, fixed, trained)


@jax.jit
@jax.named_scope("gffn.Population")
def _outputs(population: Population, xs: Array) -> Array:
    capacity, (tables, _, stamp) = (
        population.topologies.capacity,
        population.topologies.tables,
    )
    dtype = result_dtype(population, xs)  # pyright: ignore
    working, (members, n_inputs, n_outputs) = at_least_float32(dtype), capacity.shape
    tables = _check("words", tables, 2 * sum(words.lengths(capacity)))
    tables = jax.lax.stop_gradient(tables).astype(words.DTYPE)
    columns = [
        *_columns(population, working),
        tables,
        _check("stamp", stamp, STAMP).astype(working),
    ]
    x = jnp.atleast_2d(xs).astype(working)
    batch, is_shared = x.shape[-2], x.ndim == 2
    x = x if is_shared else x.swapaxes(0, 1).reshape(batch, members * n_inputs)
    y = evaluate(MemberRoute(capacity, is_shared), Point(columns, x, None))
    y = y.reshape(batch, members, n_outputs).swapaxes(0, 1).astype(dtype)
    return y[:, 0] if xs.ndim == 1 else y
