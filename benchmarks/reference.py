"""A node-by-node NumPy gradient, against which results are checked before timing."""

import numpy as np

from .workloads import Workload


def gradient(
    workload: Workload, weight: np.ndarray, bias: np.ndarray, x: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The outputs, and the gradient of mean(y^2) for each edge's weight, in float64.

    `weight` follows `workload.edges` and `bias` the neurons.
    """
    source, target = workload.edges.T
    start = np.searchsorted(target, np.arange(workload.n_nodes + 1))
    neurons = range(workload.n_inputs, workload.n_nodes)
    value = np.zeros((workload.n_nodes, len(x)))
    value[: workload.n_inputs] = x.T
    for node in neurons:
        own = slice(start[node], start[node + 1])
        z = weight[own] @ value[source[own]] + bias[node - workload.n_inputs]
        value[node] = z if node in workload.outputs else np.tanh(z)
    y = value[workload.outputs]
    bar = np.zeros_like(value)
    bar[workload.outputs] = 2 * y / y.size
    weight_bar = np.zeros(len(weight))
    for node in reversed(neurons):
        own = slice(start[node], start[node + 1])
        z_bar = bar[node] * (1 if node in workload.outputs else 1 - value[node] ** 2)
        weight_bar[own] = value[source[own]] @ z_bar
        bar[source[own]] += weight[own, None] * z_bar
    return y.T, weight_bar


def assert_close(actual: object, expected: object, tolerance: float = 1e-3) -> None:
    """Compares at the scale of the largest entry, as float32 sums require."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    scale = np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
