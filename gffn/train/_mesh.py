"""Spreads examples over the devices of a mesh. Without a mesh, nothing is done."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.random as jr
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def automatic(mesh: Mesh | None) -> Mesh | None:
    """The same devices with Auto axes, so that no loss or optimiser sees mesh types."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(
            "`mesh` must be a `jax.sharding.Mesh`, such as "
            f"`jax.make_mesh((jax.device_count(),), ('data',))`, but got {mesh!r}."
        )
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * mesh.devices.ndim)


def using(mesh: Mesh | None) -> AbstractContextManager:
    return nullcontext() if mesh is None else jax.set_mesh(mesh)


def divisible(count: int, mesh: Mesh | None) -> int:
    """The least number of examples, from `count` up, that the devices share equally."""
    return count if mesh is None else count + -count % mesh.size


def on_host(array: Any) -> np.ndarray:
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def _sharding(mesh: Mesh, split: bool) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[mesh.axis_names] * split))


def place(tree: Tree, mesh: Mesh | None, *, split: bool = False) -> Tree:
    """Copies each array to every device, or splits it along its first axis."""
    arrays, others = eqx.partition(tree, eqx.is_array)
    if mesh is None:
        return eqx.combine(jax.device_put(arrays), others)

    def one(array: Any) -> jax.Array:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return jr.wrap_key_data(one(jr.key_data(array)), impl=jr.key_impl(array))
        array = on_host(array)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        sharding = _sharding(mesh, split)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return eqx.combine(jax.tree.map(one, arrays), others)


def constrain(tree: Tree, mesh: Mesh | None, *, split: bool = False) -> Tree:
    """What `place` does, for traced arrays."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, _sharding(mesh, split))


def summed(function: Callable, mesh: Mesh | None) -> Callable:
    """Runs `function(shared, examples)` on each device's examples, and adds up once."""
    if mesh is None:
        return function
    return jax.shard_map(
        lambda *arguments: jax.lax.psum(function(*arguments), mesh.axis_names),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec(mesh.axis_names)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
