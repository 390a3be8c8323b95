"""DrugCell's tree of terms, in gffn and term by term in PyTorch.

A term is BatchNorm(tanh(Wx + b)) with six units, and has a linear head. A step gives the
gradient of the heads' weighted squared error, and moves the running statistics.
"""

from typing import NamedTuple

import numpy as np

from .timing import Step, waiting
from .workloads import Workload

UNITS = 6


class Model(NamedTuple):
    """The same numbers for both libraries. The lists have an entry for each term."""

    workload: Workload
    sources: list[np.ndarray]
    weights: list[np.ndarray]
    heads: np.ndarray
    x: np.ndarray
    y: np.ndarray

    @property
    def terms(self) -> range:
        return range(self.workload.n_inputs, self.workload.n_nodes)

    @property
    def head_weights(self) -> np.ndarray:
        return np.where(np.isin(self.terms, self.workload.outputs), 1, np.float32(0.2))


def model_of(workload: Workload, batch: int) -> Model:
    rng, (source, target) = np.random.default_rng(0), workload.edges.T
    order = np.lexsort((source, target))  # so each term reads its genes first
    sources = np.split(source[order], np.flatnonzero(np.diff(target[order])) + 1)

    def draw(*shape: int) -> np.ndarray:
        return (rng.normal(size=shape) / shape[-1] ** 0.5).astype(np.float32)

    widths = [np.where(own < workload.n_inputs, 1, UNITS).sum() for own in sources]
    weights, heads = [draw(UNITS, n) for n in widths], draw(len(sources), 1, UNITS)
    return Model(
        workload, sources, weights, heads, workload.examples(batch), draw(batch, 1)
    )


def in_gffn(model: Model) -> Step:
    import equinox as eqx
    import jax

    import gffn

    nodes = {}
    for term, sources, weight, head in zip(model.terms, *model[1:4], strict=True):
        neuron = gffn.Perceptron(UNITS, "tanh", weight=weight, bias=np.zeros(UNITS))
        nodes[term] = neuron, sources.tolist()
        linear = gffn.Perceptron(1, "identity", weight=head, bias=np.zeros(1))
        nodes[f"{term} head"] = linear, [term]
    net = gffn.Network(dict.fromkeys(model.workload.inputs, 1), nodes).with_batch_norm()

    def loss(net, x, y):
        outputs, net = net.on_batch(x)
        return ((outputs - y) ** 2).mean(0) @ model.head_weights, net

    gradient = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))
    return waiting(gradient, net, *jax.device_put((model.x, model.y)))


def numbers_of_gffn(results) -> tuple[np.ndarray, np.ndarray]:
    """The flat gradient, and the sorted running means and variances."""
    gradient, net = results
    running = [
        np.sort(net.frozen[f"BatchNorm.{name}"]) for name in ("mean", "variance")
    ]
    return np.asarray(gradient.flat_params()), np.concatenate(running)


def in_torch(model: Model) -> Step:
    import torch
    from torch import nn

    def linear(weight: np.ndarray) -> nn.Linear:
        layer = nn.Linear(*weight.shape[::-1])
        layer.weight.data, layer.bias.data = (
            torch.tensor(weight),
            torch.zeros(len(weight)),
        )
        return layer

    first, terms = model.workload.n_inputs, nn.ModuleList()
    for weight, head in zip(model.weights, model.heads, strict=True):
        terms.append(
            nn.ModuleList([linear(weight), nn.BatchNorm1d(UNITS), linear(head)])
        )
    reads = [
        (torch.tensor(own[own < first]), (own[own >= first] - first).tolist())
        for own in model.sources
    ]
    x, y, shares = map(torch.tensor, (model.x, model.y, model.head_weights))

    def step() -> nn.ModuleList:
        terms.zero_grad()
        values, outputs = [], []
        for (layer, norm, head), (genes, children) in zip(terms, reads, strict=True):
            parts = [x.index_select(1, genes), *(values[child] for child in children)]
            values.append(
                norm(layer(torch.cat(parts, 1) if children else parts[0]).tanh())
            )
            outputs.append(head(values[-1]))
        (((torch.cat(outputs, 1) - y) ** 2).mean(0) @ shares).backward()
        return terms

    return step


def numbers_of_torch(terms) -> tuple[np.ndarray, np.ndarray]:
    layers = [layer for term in terms for layer in term]
    rows = [np.column_stack([own.weight.grad, own.bias.grad]).ravel() for own in layers]
    running = [
        np.sort(np.concatenate([getattr(norm, name) for _, norm, _ in terms]))
        for name in ("running_mean", "running_var")
    ]
    return np.concatenate(rows), np.concatenate(running)
