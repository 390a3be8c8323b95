"""gffn's features as calls to time, each with a check of its result."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gffn

from . import calls
from .ours import build, check
from .reference import assert_close
from .timing import steady, waiting
from .workloads import Workload

# A case that would produce or touch more numbers than this is left out.
MOST_ENTRIES = 2**27
MOST_PARAMETERS_IN_CURVATURE = 2000


class Case(NamedTuple):
    feature: str
    call: str
    function: Callable
    arguments: tuple
    verify: Callable
    peer: tuple[str, str] | None = None
    """The feature and wrapper, from `calls`, that the peers are timed with."""
    n_steps: Callable = lambda result: 1
    has_memory: bool = False
    """Whether to ask XLA how much the function needs."""


def same_as(expected):
    def verify(actual):
        jax.tree.map(assert_close, actual, expected)

    return verify


def batched(net, xs):
    return net(xs)


def mapped(net, xs):
    return jax.vmap(net)(xs)


def sweeps(workload: Workload, net, xs) -> Iterator[Case]:
    y, bars = jax.jit(lambda *a: (batched(*a), calls.gradient(batched)(*a)))(net, xs)
    check(workload, net, np.asarray(xs), bars)

    def slope_is_squared_norm(y_dot):
        assert_close(2 * jnp.mean(y * y_dot), jnp.sum(bars.flat_params() ** 2))

    def pull(net, xs, y_bar):
        return gffn.vjp(net, xs)[1](y_bar)[0]

    for feature, arguments, verify in [
        ("forward", (net, xs), same_as(y)),
        ("gradient", (net, xs), same_as(bars)),
        ("JVP", (net, xs, bars), slope_is_squared_norm),
    ]:
        for call, wrapper, apply in [
            ("eager", "eager", batched),
            ("eager vmap", "eager", mapped),
            ("jax.jit", "jax.jit", batched),
            ("jax.jit of vmap", "jax.jit", mapped),
            ("filter_jit of vmap", "filter_jit", mapped),
        ]:
            function = calls.WRAPPERS[wrapper](calls.FEATURES[feature](apply))
            case = Case(feature, call, function, arguments, verify, (feature, wrapper))
            yield case._replace(has_memory=call == "jax.jit")
        named = Case(feature, "", pull, arguments, verify, (feature, "jax.jit"))
        if feature == "gradient":
            yield named._replace(call="gffn.vjp", arguments=(net, xs, 2 * y / y.size))
        elif feature == "JVP":
            yield named._replace(call="gffn.jvp", function=lambda *a: gffn.jvp(*a)[1])


def curvature(net, xs) -> Iterator[Case]:
    """Each result is checked on one vector, against a JVP or a VJP."""
    v, n_rows = net.flat_params(), len(xs) * net.out_size
    jv = gffn.jvp(net, xs, net.with_flat_params(v))[1]
    jtjv = gffn.vjp(net, xs)[1](jv)[0].flat_params()
    jjtjv = gffn.jvp(net, xs, net.with_flat_params(jtjv))[1]

    def case(feature, function, verify, peer=None):
        return Case(feature, "call", function, (net, xs), verify, peer, has_memory=True)

    if n_rows * len(v) <= MOST_ENTRIES:
        is_small = len(xs) * len(net.nodes) * len(v) <= 16 * MOST_ENTRIES
        for method in ["auto", "backprop", "mixed", *["direct"] * is_small]:
            yield case(
                f"Jacobian, {method}",
                partial(gffn.jacobian, method=method),
                lambda j: assert_close(j @ v, jv),
                None if method == "direct" else ("Jacobian", "jax.jit"),
            )
    if len(v) <= MOST_PARAMETERS_IN_CURVATURE:
        yield case(
            "Gauss-Newton", gffn.gauss_newton, lambda h: assert_close(h @ v, jtjv)
        )
    if n_rows**2 * len(v) <= 256 * MOST_ENTRIES and n_rows**2 <= MOST_ENTRIES:
        yield case(
            "NTK", gffn.ntk, lambda k: assert_close(jnp.tensordot(k, jv, 2), jjtjv)
        )


def training(net, xs) -> Iterator[Case]:
    def loss_falls(trained):
        assert jnp.mean(trained(xs) ** 2) < jnp.mean(net(xs) ** 2)

    def fit(feature, peer, **options):
        return Case(
            feature,
            "fit",
            partial(gffn.fit, key=jax.random.key(0), progress=False, **options),
            (net, xs, jnp.zeros((len(xs), net.out_size))),
            lambda result: loss_falls(result.net),
            peer,
            lambda result: len(result.history.loss),
        )

    bare, peer = jax.jit(calls.adam_step(batched)), ("Adam step", "jax.jit")
    arguments = calls.arguments("Adam step", net, xs)
    yield Case(
        "Adam step", "jax.jit", bare, arguments, lambda r: loss_falls(r[0]), peer
    )
    epochs = int(np.clip(0.1 / steady(waiting(bare, *arguments), 0.02), 10, 2000))
    yield fit(
        "Adam step", peer, optimizer=calls.ADAM, epochs=epochs, batch_size=len(xs)
    )
    if len(net.flat_params()) <= MOST_PARAMETERS_IN_CURVATURE:
        optimizer = gffn.LevenbergMarquardt()
        yield fit("Levenberg-Marquardt step", None, optimizer=optimizer, epochs=5)


def structure(workload: Workload, net) -> Iterator[Case]:
    def one_fewer(edited):
        assert len(edited.flat_params()) == len(net.flat_params()) - 1

    yield Case("build", "call", build, (workload,), same_as(net))
    yield Case("edit", "call", net.remove_edges, (workload.edges[:1],), one_fewer)
    with tempfile.TemporaryDirectory() as folder:
        gffn.save(path := Path(folder, "net.gffn"), net)
        yield Case("load", "call", gffn.load, (path,), same_as(net))
