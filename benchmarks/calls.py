"""What is timed in a JAX library, and the ways in which its users call it.

`apply(params, xs)` takes a batch. gffn, connex and Equinox all go through these.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

ADAM = optax.adam(1e-4)
WRAPPERS = {"eager": lambda f: f, "jax.jit": jax.jit, "filter_jit": eqx.filter_jit}


def forward(apply: Callable) -> Callable:
    return lambda params, xs: apply(params, xs)


def gradient(apply: Callable) -> Callable:
    return jax.grad(lambda params, xs: jnp.mean(apply(params, xs) ** 2))


def jvp(apply: Callable) -> Callable:
    def function(params, xs, dots):
        return jax.jvp(lambda params: apply(params, xs), (params,), (dots,))[1]

    return function


def _of_one(apply: Callable) -> Callable:
    return lambda params, x: apply(params, x[None])[0]


def jacobian(apply: Callable) -> Callable:
    """An array for each leaf, which is quicker than the one matrix that gffn gives."""
    return jax.vmap(jax.jacrev(_of_one(apply)), (None, 0))


def input_jacobian(apply: Callable) -> Callable:
    return jax.vmap(jax.jacrev(_of_one(apply), 1), (None, 0))


def adam_step(apply: Callable) -> Callable:
    def function(params, xs, state):
        updates, state = ADAM.update(gradient(apply)(params, xs), state)
        return optax.apply_updates(params, updates), state

    return function


FEATURES = {
    "forward": forward,
    "gradient": gradient,
    "JVP": jvp,
    "Jacobian": jacobian,
    "input Jacobian": input_jacobian,
    "Adam step": adam_step,
}


def arguments(feature: str, params: object, xs: jax.Array) -> tuple:
    """Any direction serves for timing a JVP."""
    if feature == "Adam step":
        return params, xs, ADAM.init(params)
    return (params, xs, params) if feature == "JVP" else (params, xs)
