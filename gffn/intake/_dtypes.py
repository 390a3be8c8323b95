"""The floating-point types in which networks compute."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def as_dtype(dtype: DTypeLike | None) -> np.dtype:
    wanted = np.dtype(jax.dtypes.canonicalize_dtype(float) if dtype is None else dtype)
    if not jnp.issubdtype(wanted, jnp.floating):
        raise TypeError(f"`dtype` must be a floating-point type, but got {wanted}.")
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise ValueError(
            f"{wanted} needs JAX's 64-bit mode. Start the program with "
            '`jax.config.update("jax_enable_x64", True)`.'
        )
    return wanted


def at_least_float32(dtype: DTypeLike) -> np.dtype:
    """Unlike `jnp.promote_types`, this works under strict promotion too."""
    return np.dtype(dtype if np.dtype(dtype).itemsize >= 4 else np.float32)
