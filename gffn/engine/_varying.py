"""Under `shard_map`, a type says over which mesh axes its array varies."""

from typing import Any

import jax
from jax import lax


def varying_like[Tree](tree: Tree, model: Any) -> Tree:
    """Casts each array to vary over all axes that any array of the model does."""

    def axes_of(array: Any) -> frozenset:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(model)))

    def cast(array: Any) -> Any:
        missing = tuple(axes - axes_of(array))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree) if axes else tree
