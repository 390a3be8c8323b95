"""An edge-wise unit's argument, from the sum or other reduction of its terms."""

import jax.numpy as jnp
from jaxtyping import Array

from ..neurons import REDUCTIONS, AbstractEdgewiseNeuron, Partials


def _share(neuron: AbstractEdgewiseNeuron, fan_in: Array) -> Array | float:
    return 1 / jnp.maximum(fan_in, 1) if REDUCTIONS[neuron.reduction].averages else 1.0


def combine(neuron: AbstractEdgewiseNeuron, total: Array, fan_in: Array) -> Array:
    return neuron.combine(total * _share(neuron, fan_in), fan_in)


def combine_partials(
    neuron: AbstractEdgewiseNeuron, total: Array, fan_in: Array
) -> Partials:
    share = _share(neuron, fan_in)
    by_total, by_field = neuron.combine_partials(total * share, fan_in)
    return by_total * share, by_field
