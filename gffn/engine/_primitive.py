"""Registers the sweeps with JAX, as one primitive.

`custom_vjp` forbids `jax.jvp`, and `custom_jvp` leaves the reverse rule to JAX. A
primitive has both: the JVP of the forward sweep is the direct sweep, whose transpose is
back-propagation, and the other way round. It also postpones the plan until the device
is known, and lets `vmap` widen the batch in place of mapping the sweeps.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from ..compiler import DEVICES, Device
from ._call import Bundle, Call, Operands, per_example, results_per_example
from ._invalid import check_results
from ._planning import needs_residuals
from ._point import Point, residual_rows
from ._route import Route
from ._varying import varying_like
from .members import MemberRoute

planning_for = jax.make_user_context(None)
"""Within `with planning_for(device)`, networks follow that `Device`'s plan anywhere."""

sweep_p = Primitive("gffn_sweep")
sweep_p.multiple_results = True


def evaluate(route: Route | MemberRoute, point: Point) -> Float[Array, "batch exits"]:
    """Here and below, the arrays of a point have the examples on their first axis."""
    return _bind(_call(route, "forward"), Operands(point)).rows


def evaluate_on_batch(
    route: Route, point: Point
) -> tuple[Float[Array, "batch exits"], dict[int, Array]]:
    """Also gives the batch's means and biased variances, by column, without derivatives."""
    call = _call(replace(route, on_batch=True), "forward")
    found, y, _ = _bind(call, Operands(point))
    return y, dict(zip(call.result_columns, found, strict=True))


def linearise(route: Route, point: Point) -> tuple[Float[Array, "batch exits"], Point]:
    """Also gives the point with the residuals that the derivative sweeps need."""
    results, point = _linearise(_call(route, "linearise"), point)
    return results.rows, point


def direct(
    route: Route,
    point: Point,
    dots: Sequence[Array],
    entry_dots: Float[Array, "batch entries"],
) -> Float[Array, "batch exits"]:
    return _bind(_call(route, "direct"), Operands(point, Bundle(dots, entry_dots))).rows


def backprop(
    route: Route, point: Point, exit_bars: Float[Array, "batch exits"]
) -> tuple[Sequence[Array], Float[Array, "batch entries"]]:
    return _bind(_call(route, "backprop"), Operands(point, Bundle([], exit_bars)))[:2]


def knock_out(route: Route, point: Point) -> Float[Array, "batch vertices exits"]:
    """The route and point come from `with_baseline`."""
    rows = _bind(_call(route, "knockout"), Operands(point)).rows
    return rows.reshape(len(rows), len(route.circuit.ports), len(route.exits))


def matmul_precision() -> str:
    """Accelerators multiply float32 at a lower precision unless told otherwise."""
    return jax.config.jax_default_matmul_precision or "highest"  # pyright: ignore


def default_device() -> Device:
    """A guess at the device, for choices that affect only speed."""
    return planning_for.value or DEVICES.get(jax.default_backend(), DEVICES["gpu"])


def _call(route: Any, sweep: Any) -> Call:
    return Call(route, sweep, matmul_precision(), planning_for.value)


def _linearise(call: Call, point: Point) -> tuple[Bundle, Point]:
    results = _bind(replace(call, sweep="linearise"), Operands(point))
    values, arguments = results.residuals
    return results, point._replace(values=values, arguments=arguments)


def _bind(call: Call, operands: Operands) -> Bundle:
    leaves, structure = jax.tree.flatten(operands)
    # The transpose of this cast is the one sum of the gradient across devices.
    leaves = varying_like(leaves, leaves)
    columns, rows, residuals = _results(
        call, sweep_p.bind(*leaves, call=replace(call, structure=structure))
    )
    # `checkify` looks for NaN only after JAX's own arithmetic. XLA removes the products.
    return Bundle([column * 1 for column in columns], rows * 1, residuals)


def _results(call: Call, leaves: Sequence[Any]) -> Bundle:
    count = len(call.result_columns)
    return Bundle(list(leaves[:count]), leaves[count], tuple(leaves[count + 1 :]))


def _flat(results: Bundle) -> list[Any]:
    return [*results.columns, results.rows, *results.residuals]


@sweep_p.def_impl
def _eager(*leaves: Array, call: Call) -> list[Array]:
    def run(call: Call) -> list[Array]:
        # On a NaN, JAX would run the jitted function again without `jit`, and be back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return _jitted(call)(*leaves)

    check_results(call, results := run(call), run)
    return results


@lru_cache(maxsize=16)
def _jitted(call: Call) -> Callable[..., list[Array]]:
    return jax.jit(lambda *leaves: sweep_p.bind(*leaves, call=call))


@sweep_p.def_abstract_eval
def _abstract(*avals: Any, call: Call) -> list[Any]:
    point, route = call.structure.unflatten(avals).point, call.route
    x, maps = point.x, len(call.maps)

    def typed(axes: int, length: int) -> Any:
        """An array that shares the leading axes of `x`, and their sharding."""
        spec = jax.sharding.PartitionSpec(*tuple(x.sharding.spec)[:axes], None)
        sharding = x.sharding.update(spec=spec)
        return x.update(
            shape=(*x.shape[:axes], length), sharding=sharding, weak_type=False
        )

    columns = [typed(maps, point.columns[c].shape[-1]) for c in call.result_columns]
    if call.sweep == "backprop":
        return [*columns, typed(maps + 1, route.channels * len(route.entries))]
    if call.sweep == "knockout":
        return [typed(maps + 1, len(route.circuit.ports) * len(route.exits))]
    residuals = residual_rows(route, point) if call.sweep == "linearise" else ()
    lengths = len(route.exits), *residuals
    return columns + [typed(maps + 1, route.channels * n) for n in lengths]


def _lower(platform: str, context: Any, *arguments: Any, call: Call) -> Any:
    axis_context = context.module_context.axis_context
    n_shards = getattr(axis_context, "num_devices", 1)  # absent under `shard_map`
    device = call.device or DEVICES[platform]
    if context.module_context.lowering_parameters.for_export:
        device = replace(device, native=None)  # it runs where no kernel is registered

    def program(*leaves: Array) -> list[Array]:
        return _flat(call(device, call.structure.unflatten(leaves), n_shards))

    # The sweeps are traced without mesh types: XLA's partitioner follows the operands.
    def plain(avals: Sequence[Any]) -> list[Any]:
        return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

    context = context.replace(
        avals_in=plain(context.avals_in), avals_out=plain(context.avals_out)
    )
    mesh = jax.sharding.get_abstract_mesh()
    automatic = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
    with jax.sharding.use_abstract_mesh(mesh.update_axis_types(automatic)):
        return mlir.lower_fun(program, multiple_results=True)(context, *arguments)


mlir.register_lowering(sweep_p, partial(_lower, "gpu"))
for _platform in "cpu", "tpu":
    mlir.register_lowering(sweep_p, partial(_lower, _platform), platform=_platform)


def _is_zero(tangent: object) -> bool:
    return isinstance(tangent, ad.Zero)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
    operands, dots = map(call.structure.unflatten, (primals, tangents))
    if call.sweep not in ("forward", "linearise"):
        return _jvp_of_derivative(call, operands, dots)
    point, device = operands.point, call.device or default_device()
    can_keep = isinstance(call.route, Route) and not jax.export.is_symbolic_dim(
        point.x.size
    )
    if call.sweep == "forward" and not (
        can_keep and needs_residuals(call.route, device, point.x)
    ):
        results = _bind(call, operands)
    else:
        results, point = _linearise(call, point)
    columns = tuple(c for c, dot in enumerate(dots.point.columns) if not _is_zero(dot))
    x_dot = jnp.zeros_like(point.x[..., :0]) if _is_zero(dots.point.x) else dots.point.x
    entries = np.arange(x_dot.shape[-1] // call.route.channels)
    route = replace(call.route, entries=entries, columns=columns)
    column_dots = [_map_fully(call, point, dots.point.columns[c]) for c in columns]
    linear = Operands(point, Bundle(column_dots, x_dot))
    y_dot = _bind(replace(call, route=route, sweep="direct"), linear).rows
    # The residuals are a cache: their users differentiate through `x` and the columns.
    results = results if call.sweep == "linearise" else results._replace(residuals=())
    zeros = [ad.Zero(jax.typeof(array).to_tangent_aval()) for array in _flat(results)]
    return _flat(results), _flat(_results(call, zeros)._replace(rows=y_dot))


def _map_fully(call: Call, point: Point, column: Array) -> Array:
    """Gives a column's tangent the `vmap` axes that the columns themselves lack."""
    if all(call.maps):
        return column
    lacking = [axis for axis, mapped in enumerate(call.maps) if not mapped]
    shape = (*point.x.shape[: len(call.maps)], column.shape[-1])
    return jnp.broadcast_to(jnp.expand_dims(column, lacking), shape)


def _jvp_of_derivative(call: Call, operands: Operands, dots: Operands) -> Any:
    """The sweep on the new tangents, plus JAX's derivative of it in the point."""
    point, linear = operands
    results, terms = _flat(_bind(call, operands)), []
    if not all(map(_is_zero, jax.tree.leaves(dots.linear, _is_zero))):
        linear_dot = jax.tree.map(ad.instantiate_zeros, dots.linear, is_leaf=_is_zero)
        terms.append(_flat(_bind(call, Operands(point, linear_dot))))
    primals, tangents = [*point.columns, point.x], [*dots.point.columns, dots.point.x]
    if moving := [i for i, dot in enumerate(tangents) if not _is_zero(dot)]:

        def sweep(*moved: Array) -> list[Array]:
            changes = dict(zip(moving, moved, strict=True))
            *columns, x = (changes.get(i, primal) for i, primal in enumerate(primals))
            fresh = Operands(Point(columns, x, point.scale), linear)
            return _traced(call, fresh, [jax.typeof(r).sharding for r in results])

        pairs = [primals[i] for i in moving], [tangents[i] for i in moving]
        terms.append(jax.jvp(sweep, *pairs)[1])
    if not terms:
        return results, [ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results]
    return results, [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]


def _traced(call: Call, operands: Operands, shardings: list[Any]) -> list[Array]:
    """The sweep in plain JAX operations, which JAX can differentiate."""

    def program(operands: Operands) -> list[Array]:
        return _flat(call(DEVICES["portable"], operands))

    if shardings[0].mesh.explicit_axes:  # the sweeps are written without mesh types
        automatic: Any = jax.sharding.auto_axes(program, out_sharding=shardings)
        return automatic(operands)
    return program(operands)


def _transpose(bars: Sequence[Any], *leaves: Any, call: Call) -> list[Any]:
    point = call.structure.unflatten(leaves).point
    seed = _results(call, [*map(ad.instantiate_zeros, bars)])
    other = "backprop" if call.sweep == "direct" else "direct"
    results = _flat(_bind(replace(call, sweep=other), Operands(point, seed)))
    padded = [None] * (len(leaves) - len(results)) + results
    pairs = zip(leaves, padded, strict=True)
    return [bar if ad.is_undefined_primal(leaf) else None for leaf, bar in pairs]


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> Any:
    pairs = [*zip(leaves, axes, strict=True)]
    moved = [
        leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs
    ]
    model = next(
        leaf for leaf, axis in zip(moved, axes, strict=True) if axis is not None
    )
    size, mesh_axis = model.shape[0], jax.typeof(model).sharding.spec[0]
    is_mapped = call.structure.unflatten([axis is not None for axis in axes])
    original = call.structure.unflatten(leaves)
    operands = call.structure.unflatten(
        leaf if axis is not None else batching.broadcast(leaf, size, 0, mesh_axis)
        for leaf, axis in zip(moved, axes, strict=True)
    )
    maps_columns = any(is_mapped.point.columns)
    if not maps_columns:
        point = operands.point._replace(columns=original.point.columns)
        operands = operands._replace(point=point)
    maps_dots = is_mapped.linear is not None and any(is_mapped.linear.columns)
    sums_batch = call.sweep == "backprop" and call.route.columns
    if maps_columns or maps_dots or sums_batch or call.route.on_batch:
        results = _flat(_bind(replace(call, maps=(maps_columns, *call.maps)), operands))
        return results, [0] * len(results)

    # Only examples are mapped, so the new axis joins the batch.
    if operands.linear is not None:
        linear = operands.linear._replace(columns=original.linear.columns)
        operands = operands._replace(linear=linear)
    axis, batch = len(call.maps), operands.point.x.shape[-2]

    def fold(array: Array) -> Array:
        return lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)

    def unfold(array: Array) -> Array:
        return array.reshape(*array.shape[:axis], size, batch, array.shape[-1])

    results = _flat(
        results_per_example(unfold, _bind(call, per_example(fold, operands)))
    )
    return results, [axis] * len(results)


def _refuse_jet(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "A network has no rule for `jax.experimental.jet`. `gffn.laplacian` gives its "
        "gradients and Laplacians in one sweep, and nested `jax.jvp` any other order."
    )


jet.jet_rules[sweep_p] = _refuse_jet
ad.primitive_jvps[sweep_p] = _jvp
ad.primitive_transposes[sweep_p] = _transpose
batching.primitive_batchers[sweep_p] = _batch
