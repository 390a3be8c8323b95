"""The three sweeps node by node in NumPy and float64, to check results before timing.

`weight` follows `workload.edges` and `bias` the neurons.
"""

from collections.abc import Iterator

import numpy as np

from .workloads import Workload

# As a share of the largest entry. Float32 stays under it, and TF32 does not.
TOLERANCE = 1e-4


def _neurons(workload: Workload) -> Iterator[tuple[int, slice, np.ndarray, bool]]:
    """Each neuron, with its edges, its sources and whether it is linear."""
    source, target = workload.edges.T
    start = np.searchsorted(target, np.arange(workload.n_nodes + 1))
    for node in range(workload.n_inputs, workload.n_nodes):
        own = slice(start[node], start[node + 1])
        yield node, own, source[own], node in workload.outputs


def forward(workload: Workload, weight, bias, x) -> np.ndarray:
    """A row of values for each node."""
    value = np.zeros((workload.n_nodes, len(x)))
    value[: workload.n_inputs] = x.T
    for node, own, sources, is_linear in _neurons(workload):
        z = weight[own] @ value[sources] + bias[node - workload.n_inputs]
        value[node] = z if is_linear else np.tanh(z)
    return value


def direct(workload: Workload, weight, value, weight_dot, bias_dot, x_dot):
    """The outputs' tangents."""
    dot = np.zeros_like(value)
    dot[: workload.n_inputs] = x_dot.T
    for node, own, sources, is_linear in _neurons(workload):
        z_dot = weight[own] @ dot[sources] + weight_dot[own] @ value[sources]
        z_dot += bias_dot[node - workload.n_inputs]
        dot[node] = z_dot if is_linear else z_dot * (1 - value[node] ** 2)
    return dot[workload.outputs].T


def backprop(workload: Workload, weight, value) -> tuple[np.ndarray, ...]:
    """The gradient of mean(y^2) in the weights, the biases and the inputs."""
    bar, weight_bar = np.zeros_like(value), np.zeros(len(weight))
    y = value[workload.outputs]
    bar[workload.outputs] = 2 * y / y.size
    for node, own, sources, is_linear in reversed([*_neurons(workload)]):
        if not is_linear:
            bar[node] *= 1 - value[node] ** 2
        weight_bar[own] = value[sources] @ bar[node]
        bar[sources] += weight[own, None] * bar[node]
    return weight_bar, bar[workload.n_inputs :].sum(1), bar[: workload.n_inputs].T


def gradient(workload: Workload, weight, bias, x) -> tuple[np.ndarray, ...]:
    return backprop(workload, weight, forward(workload, weight, bias, x))


def error(actual: object, expected: object) -> float:
    """The largest difference as a share of the largest entry, as float32 sums require."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return np.inf
    if not np.isfinite(expected).all():
        raise ValueError("The expected result is not finite.")
    largest = max(float(np.abs(expected).max()), np.finfo(float).tiny)
    return float(np.abs(actual - expected).max()) / largest


def assert_close(actual: object, expected: object, tolerance: float = 1e-3) -> None:
    found = error(actual, expected)
    assert found <= tolerance, f"The result is off by {found:.1e} of its largest entry."
