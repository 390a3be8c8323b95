"""The flag that `eqx.nn.inference_mode` sets, kept out of a network's leaves.

That function finds `inference` among a tree's nodes and puts a bool in its place. As a
leaf, the bool would make `jax.grad` and Optax fail. So it is wrapped as it is stored.
"""

from dataclasses import dataclass, field
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inference:
    """A truth value that is a pytree without leaves."""

    is_on: bool = field(default=False, metadata={"static": True})

    def __bool__(self) -> bool:
        return self.is_on


class InferenceField:
    def __get__(self, net: object, owner: type) -> Any:
        return False if net is None else vars(net)["inference"]  # the field's default

    def __set__(self, net: object, value: object) -> None:
        vars(net)["inference"] = Inference(value) if isinstance(value, bool) else value
