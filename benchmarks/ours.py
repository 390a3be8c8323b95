"""gffn's side of a comparison: its steps, its candidate plans and their checks."""

import platform
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from . import reference
from .peers import jax_step
from .timing import Step
from .workloads import Workload


def build(workload: Workload, *neuron: object):
    import jax

    import gffn

    return gffn.from_edges(
        workload.edges,
        workload.inputs,
        workload.outputs,
        *neuron,
        key=jax.random.key(0),
    )


def plans() -> dict:
    """The alternatives to the default plan that JAX's device has, by name."""
    import jax

    from gffn.compiler import DEVICES
    from gffn.engine import default_device

    bases = {"": (default := default_device())}
    if default.native:
        plain = DEVICES[jax.default_backend()]
        bases["XLA alone, "] = replace(plain, native=None)
    found = {}
    for factor in 1, 4, 1 / 4:
        for prefix, base in bases.items():
            density = min(base.xla.dense_above * factor, 1)
            device = replace(base, xla=replace(base.xla, dense_above=density))
            if device != default:
                found[f"{prefix}dense above {density:.2%}"] = device
    return found


def describe() -> tuple[str, str, list[str]]:
    """JAX's platform, a line about the machine, and the names of the plans."""
    import jax

    kind, python = jax.devices()[0].device_kind, platform.python_version()
    line = f"{kind}, {platform.machine()}, JAX {jax.__version__}, Python {python}"
    return jax.default_backend(), line, [*plans()]


def _apply(plan: str | None) -> Callable:
    import jax

    if plan is None:
        return lambda net, x: jax.vmap(net)(x)

    from gffn.engine import planning_for

    device = plans()[plan]

    def apply(net, x):
        with planning_for(device):
            return jax.vmap(net)(x)

    return apply


def step_of(net, x: np.ndarray, plan: str | None = None) -> Step:
    return jax_step(net, x, _apply(plan))


def step(workload: Workload, x: np.ndarray, plan: str | None = None) -> Step:
    return step_of(build(workload), x, plan)


def flat_params(net) -> np.ndarray:
    return np.asarray(net.flat_params())


def params_without_zeros(net) -> np.ndarray:
    """Biases start at zero, where a sweep could lose them and products vanish."""
    flat = flat_params(net)
    noise = np.random.default_rng(2).standard_normal(flat.shape, np.float32)
    return flat + (flat == 0) * noise / 10


def split(workload: Workload, net) -> tuple[np.ndarray, np.ndarray]:
    """Weights and biases, from the flat vector: each node's weights, then its bias."""
    nodes, target = [*net.nodes], workload.edges[:, 1]
    fan_in = np.bincount(target)
    start = np.zeros_like(fan_in)
    start[nodes] = np.cumsum(fan_in[nodes] + 1) - fan_in[nodes] - 1
    place = np.arange(len(target)) - np.searchsorted(target, target)
    flat = np.asarray(net.flat_params(), float)
    return flat[start[target] + place], flat[(start + fan_in)[workload.n_inputs :]]


def check(workload: Workload, net, x: np.ndarray, gradient) -> None:
    """Compares the gradient of mean(y^2) with the reference."""
    expected = reference.gradient(workload, *split(workload, net), x)[:2]
    actual = split(workload, gradient)
    reference.assert_close(np.concatenate(actual), np.concatenate(expected))


def verify(workload: Workload, x: np.ndarray, gradient) -> None:
    check(workload, build(workload), x, gradient)


def errors(workload: Workload, x: np.ndarray, plan: str | None, gradient) -> list:
    """How far the values, the direct method and back-propagation are from float64.

    The last covers `gradient`, which is the timed step's result.
    """
    import jax

    rng, built, apply = np.random.default_rng(1), build(workload), _apply(plan)
    flat = params_without_zeros(built)
    noise = partial(rng.standard_normal, dtype=np.float32)
    net = built.with_flat_params(flat)
    dots = built.with_flat_params(noise(flat.shape) / 10), noise(x.shape)

    @jax.jit
    def sweeps(net, x, dots):
        bars = jax.grad(lambda *point: (apply(*point) ** 2).mean(), (0, 1))(net, x)
        return apply(net, x), jax.jvp(apply, (net, x), dots)[1], *bars

    def distance(bars, expected) -> float:
        actual = split(workload, bars)
        return reference.error(np.concatenate(actual), np.concatenate(expected[:2]))

    y, y_dot, net_bar, x_bar = sweeps(net, x, dots)
    weight, bias = split(workload, net)
    value = reference.forward(workload, weight, bias, x)
    dot = reference.direct(workload, weight, value, *split(workload, dots[0]), dots[1])
    bars = reference.backprop(workload, weight, value)
    timed = reference.gradient(workload, *split(workload, built), x)
    return [
        reference.error(y, value[workload.outputs].T),
        reference.error(y_dot, dot),
        max(
            distance(net_bar, bars),
            reference.error(x_bar, bars[2]),
            distance(gradient, timed),
        ),
    ]
