"""Finds out whether the neurons' derivatives read the transfer functions' arguments."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..compiler import Circuit, Family, Skeleton
from ..neurons import Transfer, UnitTransfers, evolve, has_slope
from ._jaxprs import needed_equations


def reads_arguments(circuit: Circuit) -> bool:
    return any(
        reads_argument(circuit.transfers[transfer].skeleton, circuit.family(body))
        for transfer, body in circuit.pairings
    )


def reads_argument(skeleton: Skeleton, family: Family | None) -> bool:
    transfer = skeleton.build()
    if not has_slope(transfer):
        return True
    parts = transfer.transfers if isinstance(transfer, UnitTransfers) else (transfer,)
    return any(_slope_reads_argument(part, family) for part in parts)


@lru_cache(maxsize=256)
def _slope_reads_argument(transfer: Transfer, family: Family | None) -> bool:
    def rules(argument: Array, other: Array) -> object:
        if family is None:
            return transfer.slope(argument, other)
        neuron = evolve(
            family.neuron,
            **{
                name: jnp.broadcast_to(
                    other.reshape(1, 1, 1, *[1] * len(shape)), (1, 1, 1, *shape)
                )
                for name, scope, shape in family.fields
                if scope == "unit"
            },
        )
        z = neuron.combine(argument, other)
        return transfer.slope(z, other), neuron.combine_partials(argument, other)

    jaxpr = jax.make_jaxpr(rules)(*[np.ones((1, 1, 1), np.float32)] * 2).jaxpr
    read = [var for equation in needed_equations(jaxpr) for var in equation.invars]
    return any(var is jaxpr.invars[0] for var in (*read, *jaxpr.outvars))
