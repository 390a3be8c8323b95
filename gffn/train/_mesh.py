"""Spreads examples over the devices of a mesh. Without a mesh, nothing is done."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ..intake import is_traced


def as_mesh(mesh: Mesh | None, net: Any) -> Mesh | None:
    """The given mesh, or else the one that the network's arrays are on."""
    if mesh is None:
        leaves = jax.tree.leaves(net)
        meshes = (getattr(getattr(a, "sharding", None), "mesh", None) for a in leaves)
        return next((own for own in meshes if isinstance(own, Mesh)), None)
    if not isinstance(mesh, Mesh):
        raise TypeError(
            "`mesh` must be a `jax.sharding.Mesh`, such as "
            f"`jax.make_mesh((jax.device_count(),), ('data',))`, but got {mesh!r}."
        )
    return mesh


def automatic(mesh: Mesh | None) -> Mesh | None:
    """The same devices with Auto axes, so that no loss or optimiser sees mesh types."""
    if mesh is None:
        return None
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


def place(tree: Any, mesh: Mesh | None, *, split: bool = False) -> Any:
    """Copies each array to every device, or splits it along its first axis."""
    arrays, others = eqx.partition(tree, eqx.is_array)
    if mesh is None:
        return eqx.combine(jax.device_put(arrays), others)

    def one(array: Any) -> jax.Array:
        sharding = _sharding(mesh, split)
        if is_traced(array) or getattr(array, "sharding", None) == sharding:
            return jax.device_put(array, sharding)
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return jr.wrap_key_data(one(jr.key_data(array)), impl=jr.key_impl(array))
        array = on_host(array)
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return eqx.combine(jax.tree.map(one, arrays), others)


def constrain[Tree](tree: Tree, mesh: Mesh | None, *, split: bool = False) -> Tree:
    """What `place` does, for traced arrays."""
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, _sharding(mesh, split))


def on_each_device(function: Callable, mesh: Mesh | None) -> Callable:
    """Runs `function(shared, examples, axes)` on each device's own examples.

    It must add up over the mesh's `axes` itself, so that all get the same result.
    """
    if mesh is None:
        return partial(function, axes=())
    return jax.shard_map(
        partial(function, axes=mesh.axis_names),
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec(mesh.axis_names)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
