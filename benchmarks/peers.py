"""The peers, each written as its own users would write it.

By default a step is the gradient of mean(y^2). Imports are local, so that a process holds
one library only.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from . import plain, reference
from .timing import Step, waiting
from .workloads import Workload, by_level, depths


def jax_step(model: object, x: np.ndarray, apply: Callable) -> Step:
    import equinox as eqx
    import jax

    jax.config.update("jax_default_matmul_precision", "highest")
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m, x: (apply(m, x) ** 2).mean()))
    batch = jax.numpy.asarray(x)
    return lambda: jax.block_until_ready(gradient(model, batch))


def connex_model(workload: Workload, affine: str):
    import connex
    import jax

    successors: dict[int, list[int]] = {}
    for source, target in workload.edges.tolist():
        successors.setdefault(source, []).append(target)
    spec = connex.GraphSpec(successors, workload.inputs, workload.outputs)
    ops = connex.ops.default_ops(affine=affine, activation=jax.numpy.tanh)
    return connex.NeuralDAG(spec, ops=ops, key=jax.random.key(0))


def _jax_peer(
    model, apply: Callable, x: np.ndarray, cell: tuple[str, str] | None
) -> Step:
    """`cell` names a feature and a wrapper from `calls`."""
    import equinox as eqx
    import jax

    from . import calls

    if cell is None:
        return jax_step(model, x, apply)
    jax.config.update("jax_default_matmul_precision", "highest")
    (feature, wrapper), (params, rest) = (
        cell,
        eqx.partition(model, eqx.is_inexact_array),
    )
    function = calls.FEATURES[feature](lambda p, xs: apply(eqx.combine(p, rest), xs))
    arguments = calls.arguments(feature, params, jax.numpy.asarray(x))
    return waiting(calls.WRAPPERS[wrapper](function), *arguments)


def connex(workload: Workload, x: np.ndarray, cell=None, *, affine: str) -> Step:
    return _jax_peer(connex_model(workload, affine), lambda m, x: m.batched(x), x, cell)


def equinox(workload: Workload, x: np.ndarray, cell=None) -> Step:
    """Only for a stack of full layers whose hidden ones are equally wide."""
    import equinox as eqx
    import jax

    first, *hidden, last = np.bincount(
        depths(workload.edges, workload.n_nodes)
    ).tolist()
    model = eqx.nn.MLP(
        first, last, hidden[0], len(hidden), jax.numpy.tanh, key=jax.random.key(0)
    )
    assert sum(layer.weight.size for layer in model.layers) == len(workload.edges)
    return _jax_peer(model, lambda m, x: jax.vmap(m)(x), x, cell)


def masked_dense_model(workload: Workload) -> tuple[object, Callable]:
    """In plain JAX, a masked matrix for each level over the span of nodes that it reads."""
    import jax.numpy as jnp

    source, target, weight, levels = by_level(workload)
    layers, spans, masks = [], [], []
    for start, stop in levels:
        own = (start <= target) & (target < stop)
        low, high = source[own].min(), source[own].max() + 1
        matrix = np.zeros((high - low, stop - start), np.float32)
        matrix[source[own] - low, target[own] - start] = weight[own]
        layers.append((jnp.asarray(matrix), jnp.zeros(stop - start)))
        masks.append(None if matrix.all() else jnp.asarray(matrix != 0))
        spans.append((low, high, source[target >= start].min()))

    def apply(model, values):
        first = 0  # `values` starts at the first node that is still to be read
        for (matrix, bias), mask, (low, high, live) in zip(*model, spans, strict=True):
            values, first = values[:, live - first :], live
            matrix = matrix if mask is None else matrix * mask
            z = values[:, low - first : high - first] @ matrix + bias
            values = jnp.concatenate([values, jnp.tanh(z)], 1)
        return z

    return (layers, masks), apply


def masked_dense(workload: Workload, x: np.ndarray) -> Step:
    model, apply = masked_dense_model(workload)
    step = jax_step(model, x, apply)
    source, target, weight, levels = by_level(workload)
    biases = np.zeros(workload.n_nodes)
    expected = reference.gradient(workload, weight, biases, x)[0]
    own = target < levels[0][1]
    actual = np.asarray(step()[0][0][0])
    actual = actual[source[own] - source[own].min(), target[own] - levels[0][0]]
    reference.assert_close(actual, expected[own])
    return step


def torch_platform() -> str:
    """Where PyTorch's steps run, in JAX's words."""
    import torch

    return "gpu" if torch.cuda.is_available() else "cpu"


def _torch():
    import torch

    cuda = torch.cuda.is_available()
    torch.set_float32_matmul_precision("highest")
    if cuda:  # a default device adds a Python hook to every operation
        torch.set_default_device("cuda")
    return torch, torch.cuda.synchronize if cuda else lambda: None


def kpnn2(workload: Workload, x: np.ndarray, cell=None, *, layer: str) -> Step:
    """PyTorch has one way of calling, so the cell's wrapper is ignored."""
    import kpnn2
    import pandas as pd

    torch, wait = _torch()
    names = np.char.zfill(workload.edges.astype(str), 8)
    spec = kpnn2.parse_layered(pd.DataFrame(names, columns=["source", "target"]))

    class Model(torch.nn.ModuleList):
        def forward(self, batch):
            saved = {0: batch}
            for hop, linear in zip(spec.hops, self, strict=True):
                z = linear(kpnn2.gather_hop_inputs(saved, hop))
                # In every workload the outputs are exactly the last layer.
                saved[hop.target_layer] = z if hop is spec.hops[-1] else torch.tanh(z)
            return saved[len(self)]

    model = Model(
        kpnn2.PackedLinear.from_hop(hop)
        if layer == "packed"
        else kpnn2.MaskedLinear(hop.to_mask())
        for hop in spec.hops
    )
    batch, adam = (
        torch.tensor(x),
        torch.optim.Adam(model.parameters(), 1e-4, fused=True),
    )
    params = {name: value.detach() for name, value in model.named_parameters()}

    def apply(params):
        return torch.func.functional_call(model, params, (batch,))

    def gradient():
        model.zero_grad()
        model(batch).square().mean().backward()

    def of_one(params, example):
        return torch.func.functional_call(model, params, (example[None],))[0]

    def input_jacobian():
        """A backward pass for each output, since the packed layer cannot be mapped."""
        leaf = batch.detach().requires_grad_()
        sums = model(leaf).sum(0)
        return [torch.autograd.grad(y, leaf, retain_graph=True) for y in sums]

    jacobian = torch.func.vmap(torch.func.jacrev(of_one), (None, 0))
    work = {
        "Jacobian": lambda: jacobian(params, batch),
        "input Jacobian": input_jacobian,
        "forward": torch.no_grad()(lambda: model(batch)),
        "gradient": gradient,
        "JVP": lambda: torch.func.jvp(apply, (params,), (params,)),
        "Adam step": lambda: (gradient(), adam.step()),
    }[cell[0] if cell else "gradient"]
    return lambda: (work(), wait())


def torch_sparse(workload: Workload, x: np.ndarray) -> Step:
    """Per level one CSR product each way, and one `sampled_addmm` for all weights."""
    torch, wait = _torch()
    n = workload.n_nodes
    source, target, weight, levels = by_level(workload)

    def csr(rows, columns, start, stop):
        own = (start <= rows) & (rows < stop)
        index = torch.tensor(np.stack([rows[own] - start, columns[own]]))
        values = torch.tensor(weight[own], dtype=torch.float32)
        matrix = torch.sparse_coo_tensor(index, values, (stop - start, n))
        return matrix.coalesce().to_sparse_csr()

    forward = [csr(target, source, *level) for level in levels]
    backward = [csr(source, target, *level) for level in levels[:-1]]
    pattern = csr(target, source, 0, n)
    value, bar, bias = torch.zeros(n, len(x)), torch.zeros(n, len(x)), torch.zeros(n, 1)
    batch, last = torch.tensor(x), levels[-1][0]

    def step():
        value[: workload.n_inputs] = batch.T
        for (start, stop), matrix in zip(levels, forward, strict=True):
            own = value[start:stop]
            torch.addmm(bias[start:stop], matrix, value, out=own)
            if start != last:
                own.tanh_()
        torch.mul(value[last:], 2 / value[last:].numel(), out=bar[last:])
        for (start, stop), matrix in zip(levels[-2::-1], backward[::-1], strict=True):
            torch.ops.aten.tanh_backward(
                matrix @ bar, value[start:stop], grad_input=bar[start:stop]
            )
        bars = torch.sparse.sampled_addmm(pattern, bar, value.T, beta=0), bar.sum(1)
        wait()
        return bars

    expected = reference.gradient(workload, weight, np.zeros(n), x)[0]
    actual = step()[0].values().cpu()
    reference.assert_close(actual, expected[np.lexsort((source, target))])
    return step


VARIANTS = {
    "connex": {a: partial(connex, affine=a) for a in ("hybrid", "sparse", "matmul")},
    "kpnn2": {layer: partial(kpnn2, layer=layer) for layer in ("packed", "masked")},
    "torch": {"CSR": torch_sparse},
    "equinox": {"MLP": equinox},
    "jax": {"masked dense": masked_dense},
    "c": {f"tiles of {n}": partial(plain.step, tile=n) for n in (16, 32, 64, 128)},
}


def is_too_large(variant: str, workload: Workload, batch: int) -> bool:
    """For a host's memory: these hold several numbers for each edge and example."""
    gathers = variant in ("hybrid", "sparse", "packed")
    return gathers and len(workload.edges) * batch > 2**28


def makers(library: str, workload: Workload, x: np.ndarray) -> list[Callable]:
    """The library's variants that fit in memory."""
    return [
        partial(make, workload, x)
        for variant, make in VARIANTS[library].items()
        if not is_too_large(variant, workload, len(x))
    ]
