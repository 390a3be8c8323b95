"""From a network and a user's `state` to the start of a run, and back from its end."""

from typing import Any

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
from jaxtyping import PRNGKeyArray

from ..engine import contents
from ..graph import digest
from ..network import is_by_node, is_network
from ._mesh import on_host
from ._optax import laid_out, params_to_use
from ._optimiser_state import Offsets, carried, with_offsets, without_offsets
from ._precision import cast, cast_like, dtypes_of, widened
from ._programs import call
from ._protocol import Protocol, shapes_of
from ._trainer import Snapshot
from ._wrappers import has_own_point


def next_key(key: PRNGKeyArray | None, params: Any, state: Any) -> PRNGKeyArray | None:
    """Gives a resumed run draws of its own, from where it starts: no count is at hand."""
    if key is None or state is None:
        return key
    start = digest(*map(contents, jax.tree.leaves((params, state))))
    data = on_host(jr.key_data(key))
    data = data ^ np.frombuffer(start, data.dtype)[: len(data)]
    return jr.wrap_key_data(jax.device_put(data), impl=jr.key_impl(key))


def checked(given: Any, fresh: Any) -> Any:
    """The user's state, in the dtypes of a fresh one."""
    if given is None:
        return fresh
    if (
        is_by_node(fresh)
        and not is_by_node(given)
        and _outline(given) == _outline(fresh)
    ):
        given = carried(given, fresh)
    if shapes_of(given) != shapes_of(fresh):
        raise ValueError(
            "`state` does not come from this optimiser and this network. After an edit, "
            "pass `gffn.carry_state(state, net, optimizer)`."
        )
    return cast_like(fresh, given)


def _outline(state: Any) -> Any:
    parts, structure = jax.tree.flatten(state, is_network)
    return structure, [part.structure for part in parts if is_network(part)]


def _init(protocol: Protocol, params: Any) -> Any:
    # Weak types would vanish in the first step, and the loop would compile twice.
    state = protocol.optimizer.init(protocol.point(laid_out(protocol, params)))
    return cast_like(state, state)


def optax_start(protocol: Protocol, params: Any, given: Any) -> Snapshot:
    given, offsets = without_offsets(given)
    params = widened(params)
    state, point = checked(given, call(_init, protocol, params)), protocol.point(params)
    if offsets is not None:
        offsets = checked(offsets.params, point)
        point = call(_moved, point, offsets)
    return Snapshot(point, state)


def _moved(point: Any, offsets: Any) -> Any:
    return jax.tree.map(jnp.add, point, offsets)


def optax_end(protocol: Protocol, end: Snapshot, dtypes: tuple[Any, ...]) -> Snapshot:
    """The parameters to use, in the user's dtypes, and a state that loses nothing."""
    if has_own_point(protocol) or dtypes != dtypes_of(end.params):
        return call(_with_offsets, protocol, end, dtypes)
    return end


def _with_offsets(
    protocol: Protocol, end: Snapshot, dtypes: tuple[Any, ...]
) -> Snapshot:
    params = cast(dtypes, params_to_use(protocol, end))
    # XLA would otherwise drop a cast that is undone at once.
    given = protocol.point(widened(jax.lax.optimization_barrier(params)))
    offsets = Offsets(jax.tree.map(jnp.subtract, end.params, given))
    return Snapshot(params, with_offsets(end.state, offsets))
