"""Compiles and calls `plain.c`, with the compiler that `CC` names or else `cc`."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from . import reference
from .processes import Missing
from .timing import Step, n_cores
from .workloads import Workload, by_level

FLAGS = "-O3 -march=native -ffp-contract=fast -fopenmp -shared -fPIC"


class Problem(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_int * 7), ("arrays", ctypes.c_void_p * 13))


@cache
def _library(tile: int) -> ctypes.CDLL:
    compiler = shlex.split(f"{os.environ.get('CC', 'cc')} {FLAGS} -DTILE={tile}")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "plain.so")
        try:
            source = Path(__file__).with_suffix(".c")
            subprocess.run([*compiler, source, "-o", built], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Missing("plain C needs GCC 12 or Clang, with OpenMP") from error
        return ctypes.CDLL(built)


def _scratch(size: int) -> np.ndarray:
    """Starts on a cache line."""
    array = np.zeros(size + 16, np.float32)
    return array[-array.ctypes.data % 64 // 4 :][:size]


def step(workload: Workload, x: np.ndarray, *, tile: int) -> Step:
    function, n_inputs, n_nodes = (
        _library(tile).gradient,
        *x.shape[1:],
        workload.n_nodes,
    )
    source, target, weight, levels = by_level(workload)
    order, n_edges = np.lexsort((target, source)), len(source)
    in_edge, nodes = np.argsort(target[order], kind="stable"), np.arange(n_nodes + 1)
    renumbered = np.stack([source, target], 1)[order[in_edge]]
    tables = [
        np.searchsorted(renumbered[:, 1], nodes),
        renumbered[:, 0],
        np.searchsorted(source[order], nodes),
        target[order],
        in_edge,
    ]
    bias = np.random.default_rng(0).normal(size=n_nodes - n_inputs) / 10
    bars = _scratch(n_edges), _scratch(len(bias))
    n_threads = min(n_cores(), -(-len(x) // tile))
    stride = sum(-(-len(bar) // 16) * 16 for bar in bars)
    arrays = [
        *(np.ascontiguousarray(table, np.int32) for table in tables),
        *(np.ascontiguousarray(own, np.float32) for own in (weight[order], bias, x)),
        *bars,
        *map(_scratch, [n_edges, n_threads * n_nodes * tile, n_threads * stride]),
    ]
    sizes = n_inputs, levels[-1][0], n_nodes, n_edges, len(x), n_threads, stride
    problem = ctypes.pointer(Problem(sizes, tuple(a.ctypes.data for a in arrays)))
    problem.arrays = arrays  # keeps them alive

    def run():
        function(problem)
        return bars

    same = Workload(renumbered, n_inputs, [*range(*levels[-1])])
    expected = reference.gradient(same, weight[order[in_edge]], bias, x)
    run()  # a second step must not see what the first left behind
    reference.assert_close(run()[0][in_edge], expected[0], reference.TOLERANCE)
    reference.assert_close(bars[1], expected[1], reference.TOLERANCE)
    return run
