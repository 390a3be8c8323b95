"""What Jacobians and curvature share: from a network and a batch to sensitivities."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from typing import Any, Literal, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..engine import Point, default_device, linearise, matmul_precision, route
from ..graph import Indices
from ..network import Network, point_of
from ..parameters import jit_per_structure
from ._chain import Sensitivities, run, take_last
from ._factors import Factoring, LayerFactors
from ._orders import Order, Planner

Method = Literal["auto", "direct", "backprop", "mixed"]


def exact_products(function: Callable) -> Callable:
    """Float32 means float32 on every device, unless the user has asked for less."""

    @wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.default_matmul_precision(matmul_precision()):
            return function(*args, **kwargs)

    return wrapped


def compiled(function: Callable) -> Callable:
    """Jits `function(net, x, ...)`, whose other arguments may be anything hashable.

    Its products are exact, and a sharded batch is left to XLA's partitioner.
    """

    @partial(jit_per_structure, static_argnums=(3, 4))
    def derivative(net: Network, x: Array, arrays: Any, rest: Any, tree: Any) -> Any:
        def call(net: Network, x: Array, arrays: Any) -> Any:
            return function(net, x, *tree.unflatten(eqx.combine(arrays, rest)))

        mesh, program = jax.typeof(x).sharding.mesh, cast(Callable, call)
        if mesh.explicit_axes:
            replicated = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
            program = jax.sharding.auto_axes(call, out_sharding=replicated)
        return exact_products(program)(net, x, arrays)

    def wrapped(net: Network, x: Array, *others: Any) -> Any:
        # `eqx.partition` would add about a fifth to a small network's Jacobian.
        leaves, tree = jax.tree.flatten(others)
        kinds = [
            (leaf, None) if eqx.is_array(leaf) else (None, leaf) for leaf in leaves
        ]
        arrays, rest = (tuple(pair[side] for pair in kinds) for side in (0, 1))
        return derivative(net, x, arrays, rest, tree)

    return wrapped


def output_size(function: Callable | None, net: Network, size: int = 0) -> int | None:
    if function is None:
        return None
    y = jax.ShapeDtypeStruct((size or net.out_size,), net.dtype)
    (length,) = jax.eval_shape(lambda y: jnp.ravel(function(y)), y).shape
    if not length:
        raise ValueError("`output_fn` returns an empty array.")
    return length


@dataclass(eq=False)
class Problem:
    """The derivative of a network's outputs, or of `output_dim` functions of them."""

    net: Network
    wrt: Literal["params", "inputs"] = "params"
    method: Method = "auto"
    output_dim: int | None = None

    def __post_init__(self) -> None:
        if self.wrt not in ("params", "inputs"):
            raise ValueError(
                f"`wrt` must be 'params' or 'inputs', but got {self.wrt!r}."
            )
        if self.method not in ("auto", "direct", "backprop", "mixed"):
            raise ValueError(
                "`method` must be 'auto', 'direct', 'backprop' or 'mixed', but got "
                f"{self.method!r}."
            )
        self.blueprint, self.circuit = (
            self.net.structure.blueprint,
            self.net.structure.circuit,
        )
        self.n_seeds = self.output_dim or self.net.out_size

    @cached_property
    def factoring(self) -> Factoring:
        return Factoring(self.net.structure)

    @property
    def rows(self) -> Indices:
        return (
            self.factoring.rows if self.wrt == "params" else np.arange(self.net.in_size)
        )

    @property
    def width(self) -> int:
        return self.factoring.n_flat if self.wrt == "params" else self.net.in_size

    @cached_property
    def orders(self) -> dict[str, Order]:
        planner = Planner(
            self.blueprint, self.circuit.exits, self.output_dim, default_device()
        )
        return planner.orders(self.rows, self.method)

    @property
    def choice(self) -> str:
        return min(self.orders, key=lambda name: self.orders[name].time)

    def _sensitivities(
        self, xs: Array, seed: Callable[[Array], Array] | None
    ) -> tuple[Point, Array, Sensitivities]:
        """Only a derivative in the parameters needs the values of all rows."""
        exits, by_inputs = self.circuit.exits, self.wrt == "inputs"
        rows = exits if by_inputs else np.arange(self.circuit.n_rows)
        values, point = linearise(
            route(self.blueprint, rows), point_of(self.net, xs)[0]
        )
        y = values if by_inputs else take_last(values, exits)
        seeds = None if seed is None else seed(y).astype(y.dtype)
        return point, values, run(self.orders[self.choice], exits, point, seeds)

    def jacobian(
        self, xs: Float[Array, "batch inputs"], seed: Callable | None = None
    ) -> Float[Array, "batch seeds width"]:
        """`seed` maps the outputs to the Jacobian of the output function."""
        if not len(self.rows):
            return jnp.zeros((len(xs), self.n_seeds, self.width), self.net.dtype)
        point, values, a = self._sensitivities(xs, seed)
        return (
            a.at(self.rows)
            if self.wrt == "inputs"
            else self.factoring.jacobian(point, values, a)
        )

    def layer_factors(
        self, xs: Float[Array, "batch inputs"], seed: Callable | None = None
    ) -> list[LayerFactors]:
        return self.factoring.layer_factors(*self._sensitivities(xs, seed))


def seed_of(function: Callable | None) -> Callable[[Array], Array] | None:
    """The Jacobian of a user's output function, for a batch."""
    return function and jax.vmap(jax.jacrev(lambda y: jnp.ravel(function(y))))
