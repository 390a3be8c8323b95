"""Keeps a kernel one call under `vmap`, with further work for each member."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.typing import ArrayLike
from jaxtyping import Array


def over_members(
    run: Callable[[list[Array]], list[Array]], arrays: Sequence[ArrayLike]
) -> list[Array]:
    """`run` gets each array with a first axis over the members, or of length 1 if they
    share it. All that it returns has the first.
    """
    mapped = custom_vmap(run)

    @mapped.def_vmap
    def _(size: int, is_mapped: list[list[bool]], arrays: list[Array]) -> tuple:
        pairs = zip(arrays, is_mapped[0], strict=True)
        arrays = [array if own else array[None] for array, own in pairs]
        shape = size, max(array.shape[1] for array in arrays)

        def joined(array: Array) -> Array:
            if array.shape[:2] != (1, 1):
                array = jnp.broadcast_to(array, (*shape, *array.shape[2:]))
            return jax.lax.collapse(array, 0, 2)

        results = mapped([*map(joined, arrays)])
        return [a.reshape(*shape, *a.shape[1:]) for a in results], [True] * len(results)

    return [array[0] for array in mapped([jnp.asarray(a)[None] for a in arrays])]
