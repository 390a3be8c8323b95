"""An FFI call whose members XLA may share out among devices.

`jax.ffi.ffi_call` cannot say so, and the partitioner would give each device all of them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir
from jaxtyping import Array

kernel_p = Primitive("gffn_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *_, name, results: [*results])


def custom_call(
    name: str, operands: Sequence[Array], results: Sequence[jax.ShapeDtypeStruct]
) -> list[Array]:
    """All have the shape `[members, entries]`, or if they are shared `[1, entries]`."""
    avals = tuple(ShapedArray(result.shape, result.dtype) for result in results)
    return kernel_p.bind(*operands, name=name, results=avals)


def _by_member(context: Any) -> dict[str, Any]:
    """The first axes are one factor. Each second axis is another, which must stay whole."""
    avals, count = [*context.avals_in, *context.avals_out], len(context.avals_in)
    factors = range(1, len(avals) + 1)
    mappings = [
        sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([n]) for n in (0, own)])
        for own in factors
    ]
    rule = sdy.OpShardingRuleAttr.get(
        [avals[0].shape[0], *(aval.shape[1] for aval in avals)],
        mappings[:count],
        mappings[count:],
        need_replication_factors=[*factors],
        is_custom=True,
    )
    batch = mlir.ir_attribute({"num_batch_dims": "1"})
    return {"sdy.sharding_rule": rule, "mhlo.frontend_attributes": batch}


def _lower(context: Any, *operands: Any, name: str, results: tuple) -> Any:
    members = results[0].shape[0]
    if (
        members == 1
        or getattr(context.module_context.axis_context, "num_devices", 1) == 1
    ):
        return jax.ffi.ffi_lowering(name)(context, *operands)
    if all(aval.shape[0] == members for aval in context.avals_in):
        rule = jax.ffi.ffi_lowering(name, extra_attributes=_by_member(context))
        return rule(context, *operands)

    def with_copies(*arrays: Array) -> list[Array]:
        copies = [jnp.broadcast_to(a, (members, a.shape[1])) for a in arrays]
        return custom_call(name, copies, results)

    return mlir.lower_fun(with_copies, multiple_results=True)(context, *operands)


mlir.register_lowering(kernel_p, _lower)
