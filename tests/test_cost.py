"""Operation counts against an executor's, and against the paper's closed forms."""

import json
from itertools import accumulate, pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gffn

KEY = jax.random.key(0)


class Sized(eqx.Module):
    weight: np.ndarray
    size: int = eqx.field(static=True)

    def __call__(self, *inputs):
        return jnp.zeros(self.size)


def sized(size, n_params):
    return gffn.AutodiffNeuron(Sized(np.zeros(n_params), size))


def by_neuron(widths):
    layers = [[f"{k}.{i}" for i in range(width)] for k, width in enumerate(widths)]
    edges = [(a, b) for low, high in pairwise(layers) for b in high for a in low]
    return gffn.from_edges(edges, key=KEY)


def counts(net, *args, **kwargs):
    cost = gffn.cost(net, *args, **kwargs)
    assert type(cost.direct) is type(cost.backprop) is int
    return cost.direct, cost.backprop


def test_counts_of_an_executor(data):
    for case in json.loads((data / "costs.json").read_text()):
        nodes = dict(enumerate(case["nodes"]))
        inputs = {
            f"x{k}": node["input"] for k, node in nodes.items() if not node["preds"]
        }
        net = gffn.Network(
            inputs,
            {
                k: (sized(n["out"], n["params"]), n["preds"] or [f"x{k}"])
                for k, n in nodes.items()
            },
        )
        assert counts(net) == (case["direct"], case["backprop"]), case["name"]
        assert counts(net, case["output_function_dim"]) == (
            case["direct_with_output_function"],
            case["backprop_with_output_function"],
        ), case["name"]


@pytest.mark.parametrize("seed", range(12))
def test_closed_forms_37_to_45(seed):
    rng = np.random.default_rng(seed)
    w = rng.integers(1, 7, rng.integers(2, 7)).tolist()
    n = len(w) - 1
    v = [0] + [w[k] * (w[k - 1] + 1) for k in range(1, n + 1)]
    c = [*accumulate(v)]

    def e(k):
        return sum(w[p] * (2 * w[p + 1] - 1) for p in range(1, k + 1))

    d37 = sum(
        w[k] * ((2 * w[k - 1] - 1) * c[k - 2] + v[k - 1]) for k in range(2, n + 1)
    )
    b38 = w[n] * (c[n - 1] + e(n - 2))
    d39, b40 = d37 + (2 * w[n] - 1) * c[n], c[n] + e(n - 1)
    assert counts(by_neuron(w)) == (d37, b38)
    assert counts(by_neuron(w), 1) == (d39, b40)
    assert b40 < 3 * c[n]

    layers, dense = gffn.mlp(w, key=KEY), [v[k] * (2 * w[k] - 1) for k in range(n + 1)]
    d42 = sum(w[j] * (2 * w[j - 1] - 1) * c[j - 1] for j in range(2, n + 1))
    assert counts(layers) == (d42, w[n] * (sum(dense[:n]) + e(n - 2)))
    assert counts(layers, 1) == (d42 + (2 * w[n] - 1) * c[n], sum(dense) + e(n - 1))
    assert counts(layers, structured=True) == (d37, b38)
    assert counts(layers, 1, structured=True) == (d39 - (2 * w[n] - 2) * v[n], b40)


@pytest.mark.parametrize(
    ("widths", "expected"),
    [
        ([1, 1, 1, 3], (14, 15)),
        ([1, 1, 12, 2, 24], (2660, 2664)),
        ([1, 16, 16, 1, 200], (65976, 166600)),
        ([1, 1, 1, 1, 3], (24, 24)),
        ([8, 16, 16, 1, 16, 16], (229248, 16128)),
    ],
)
def test_examples_with_scalar_neurons(widths, expected):
    assert counts(by_neuron(widths)) == expected


def test_examples_with_vector_nodes():
    assert counts(gffn.mlp([1, 16, 1, 64], key=KEY)) == (4128, 65600)
    assert counts(gffn.mlp([8, 16, 16, 1, 16, 16], key=KEY)) == (321888, 231168)
    chain = gffn.Network(
        {"x": 1}, {"a": (sized(2, 1), ["x"]), "b": (sized(1, 1), ["a"])}
    )
    assert counts(chain, 1) == (5, 6)


def test_beyond_the_paper():
    """A chain a -> b -> c of scalar perceptrons, each with two parameters."""
    chain = gffn.from_edges([("x", "a"), ("a", "b"), ("b", "c")], key=KEY)
    assert counts(chain) == (2 + 4, 2 + 1 + 2)
    # c is a dead end: one product carries a's two columns to b.
    assert counts(chain.with_outputs("b")) == (2, 2)
    # b feeds on: its own sweep costs 2 more, and with F it adds dF to c's share.
    assert counts(chain.with_outputs(["b", "c"])) == (6, 5 + 2)
    assert counts(chain.with_outputs(["b", "c"]), 1)[1] == counts(chain, 1)[1] + 1
    assert counts(chain.freeze("a")) == (2, 2 + 1)
    assert counts(chain.tie(["a", "b"])) == (6 + 2, 5 + 2)
