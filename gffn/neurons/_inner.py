"""Networks among the fields of a neuron, which the compiler cannot inline."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from ._module import AbstractCopyable, evolve


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Drawn:
    """Stands in a network's `inference` when its dropout has been drawn for it."""

    factors: Float[Array, " rows"]


class AbstractNetwork(AbstractCopyable):
    """What a neuron must respect of a network that it holds."""

    frozen: eqx.AbstractVar[dict[str, Array]]
    inference: eqx.AbstractVar[Any]

    @abc.abstractmethod
    def dropout_rates(self) -> Float[np.ndarray, " rows"]:
        """The rate at which a call with a key drops each unit, nested ones included."""


def _is_network(part: object) -> bool:
    return isinstance(part, AbstractNetwork)


def networks_in(tree: object) -> list[AbstractNetwork]:
    return [*filter(_is_network, jax.tree.leaves(tree, _is_network))]


def dropout_in(tree: object) -> Float[np.ndarray, " rows"]:
    """The rates of all the networks in it that drop anything, joined."""
    rates = [network.dropout_rates() for network in networks_in(tree)]
    return np.concatenate([np.zeros(0), *(own for own in rates if own.any())])


def with_drawn(module: Callable, factors: Float[Array, " rows"]) -> Callable:
    """The module whose networks use these factors, one for each rate of `dropout_in`."""
    parts, treedef = jax.tree.flatten(module, _is_network)
    for place, part in enumerate(parts):
        if _is_network(part) and (rates := part.dropout_rates()).any():
            parts[place] = evolve(part, inference=Drawn(factors[: len(rates)]))
            factors = factors[len(rates) :]
    return treedef.unflatten(parts)
