"""Any Equinox module or JAX function as a neuron."""

import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ._base import AbstractGeneralNeuron, Shape
from ._inner import with_drawn
from ._module import evolve


def _check_is_pure(module: Callable) -> None:
    def is_impure(part: object) -> bool:
        return isinstance(part, eqx.nn.Dropout | eqx.nn.StateIndex)

    for part in jax.tree.leaves(module, is_impure):
        if isinstance(part, eqx.nn.StateIndex):
            raise ValueError(
                "A neuron has no state, but the module has a stateful layer, such as "
                "`BatchNorm`. Use `net.with_batch_norm`, or one without, such as `LayerNorm`."
            )
        if isinstance(part, eqx.nn.Dropout) and part.p and not part.inference:
            raise ValueError(
                "A neuron gets no key, but the module has a `Dropout` layer. Pass "
                "`eqx.nn.inference_mode(module)`, and use `net.with_dropout`."
            )


class AutodiffNeuron(AbstractGeneralNeuron):
    """`module(*inputs)`, differentiated by JAX.

    The module gets one example: one array for each predecessor, in that predecessor's
    shape. It returns one array of any shape; a scalar becomes a vector of size 1. Its
    floating-point arrays are the neuron's parameters, in the order of its leaves.
    It gets neither a key nor a state. A `Network` in it keeps its frozen parameters and
    its dropout all the same.

    >>> import gffn
    >>> gate = AutodiffNeuron(lambda a, b: a * jax.nn.sigmoid(b))
    >>> net = gffn.Network({"a": 2, "b": 2}, {"gate": (gate, ["a", "b"])})
    >>> net(jnp.array([2.0, 4.0, 0.0, 0.0])).tolist()
    [1.0, 2.0]
    """

    module: Callable
    input_shapes: tuple[Shape, ...] = eqx.field(static=True, default=(), repr=False)

    def __check_init__(self) -> None:
        if not callable(self.module) or isinstance(self.module, type):
            raise TypeError(
                "`AutodiffNeuron` takes a module or a function, but got "
                f"{self.module!r}."
            )
        _check_is_pure(self.module)

    def connect(self, input_shapes: tuple[Shape, ...]) -> Self:
        return evolve(self, input_shapes=input_shapes)

    def _apply(self, params: Any, x: Array) -> Array:
        module = eqx.combine(params, self.module)
        starts = np.cumsum([0, *map(math.prod, self.input_shapes)])

        def one(x: Array) -> Array:
            spans = zip(starts, starts[1:], self.input_shapes, strict=False)
            # After the inputs the compiler sends the dropout of the module's networks.
            factors = jax.lax.stop_gradient(x[starts[-1] :])
            own = with_drawn(module, factors) if len(factors) else module
            y = own(*(x[start:stop].reshape(shape) for start, stop, shape in spans))
            if not eqx.is_array_like(y) or jnp.iscomplexobj(y):
                raise TypeError(
                    "Its module must return one real array, but returns "
                    f"{eqx.tree_pformat(y)}."
                )
            return jnp.atleast_1d(y).astype(x.dtype)

        return jax.vmap(one)(x)

    def _params(self) -> Any:
        return eqx.filter(self.module, eqx.is_inexact_array)

    def value(self, x: Array) -> Array:
        return self._apply(self._params(), x)

    def jvp(self, x: Array, self_dot: Any, x_dot: Array) -> Array:
        params, dots = self._params(), self_dot._params()
        _, by_params = jax.jvp(
            lambda params: self._apply(params, x), (params,), (dots,)
        )
        _, by_x = jax.jvp(lambda x: self._apply(params, x), (x,), (x_dot,))
        # Inputs that stand still add nothing, even where the slope in them is infinite.
        moves = (x_dot != 0).any(1).reshape(len(x), *[1] * (by_x.ndim - 1))
        return by_params + jnp.where(moves | jnp.isfinite(by_x), by_x, 0)

    def vjp(self, x: Array, y_bar: Array) -> tuple[dict[str, Any], Array]:
        module_bar, x_bar = jax.vjp(self._apply, self._params(), x)[1](y_bar)
        return {"module": module_bar}, x_bar
