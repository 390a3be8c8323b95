"""The flag that `eqx.nn.inference_mode` sets, kept out of a network's leaves.

That function finds `inference` among a tree's nodes and puts a bool in its place. As a
leaf, the bool would make `jax.grad` and Optax fail. So it is wrapped as it is stored.
"""

from dataclasses import dataclass
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inference:
    """A truth value that is a pytree without leaves."""

    mark: tuple[()] | None = None
    """With `None` for false, `eqx.combine` takes the flag from a part that has it set."""

    def __bool__(self) -> bool:
        return isinstance(self.mark, tuple)

    def __repr__(self) -> str:
        return repr(bool(self))


class InferenceField:
    def __get__(self, net: object, owner: type) -> Any:
        return False if net is None else vars(net)["inference"]  # the field's default

    def __set__(self, net: object, value: object) -> None:
        if isinstance(value, bool):
            value = Inference(() if value else None)
        vars(net)["inference"] = value
