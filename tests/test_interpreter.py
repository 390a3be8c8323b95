"""The expected values that NumPy computes are those that XLA would."""

import jax
import jax.numpy as jnp

from .graphs import normal
from .interpreter import RULES, by_numpy
from .oracle import assert_close


def awkward(a, b):
    c = jnp.einsum("ibj,bkj->bki", a, b).reshape(-1, order="F")
    c = jnp.concatenate(jnp.split(c, [5, 7])[::-1])
    d = jax.lax.slice(c, [1], [19], [2]) - c[3:12] / jnp.sqrt(1 + jnp.square(c[0]))
    e = jnp.where(d > 0, jnp.tanh(d), jnp.exp(d) ** 3) * jnp.log(2 + jnp.sin(d))
    return (jnp.sort(-abs(e)) * ((d == 0) + (d < 1) + (d <= 2))).sum()


def test_every_rule_agrees_with_xla():
    function = jax.value_and_grad(awkward, (0, 1))
    arrays = normal(0, 3, 2, 5), normal(1, 2, 4, 5)
    program = str(jax.make_jaxpr(function)(*arrays))
    assert [name for name in RULES if f"= {name}" not in program] == []
    assert_close(by_numpy(function)(*arrays), jax.jit(function)(*arrays), 1e-13)
