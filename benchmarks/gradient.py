"""The headline: one gradient on each workload, beside the peers.

python -m benchmarks.gradient [WORKLOAD ...] [--batch 256] [--seed 0]

Each library runs in a process of its own, and one that is not installed is shown as
missing. `--torch-python` and `--connex-python` name other environments for the peers.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial

import numpy as np

from . import peers, reference
from .timing import seconds, side_by_side, steady, table
from .workloads import WORKLOADS, Workload

PEERS = {
    "connex": [partial(peers.connex, affine=a) for a in ("hybrid", "sparse", "matmul")],
    "kpnn2": [partial(peers.kpnn2, layer=layer) for layer in ("packed", "masked")],
    "torch.sparse": [peers.torch_sparse],
}


def check(workload: Workload, net, x: np.ndarray, gradient) -> None:
    """Compares with NumPy on the flat vector: each node's weights, then its bias."""
    fan_in = np.bincount(workload.edges[:, 1])
    ends = np.cumsum(fan_in[[*net.nodes]] + 1)
    start = np.zeros_like(fan_in)
    start[[*net.nodes]] = ends - fan_in[[*net.nodes]] - 1
    target = workload.edges[:, 1]
    weights = start[target] + np.arange(len(target)) - np.searchsorted(target, target)
    w = np.asarray(net.flat_params(), float)
    y, expected = reference.gradient(
        workload, w[weights], w[(start + fan_in)[workload.n_inputs :]], x
    )
    reference.assert_close(net(x), y)
    reference.assert_close(np.asarray(gradient.flat_params())[weights], expected)


def measure_gffn(name: str, workload: Workload, x: np.ndarray) -> dict:
    import equinox as eqx
    import jax

    import gffn

    key, apply = jax.random.key(0), lambda model, x: jax.vmap(model)(x)
    start = time.perf_counter()
    net = gffn.from_edges(workload.edges, workload.inputs, workload.outputs, key=key)
    step = peers.jax_step(net, x, apply)
    gradient, first = step(), time.perf_counter() - start
    check(workload, net, x, gradient)
    if name != "mlp":
        return {"step": steady(step, 2.0), "start": first}
    plain = peers.jax_step(
        eqx.nn.MLP(64, 10, 256, 2, jax.numpy.tanh, key=key), x, apply
    )
    ours, theirs = side_by_side(step, plain, budget=3.0)
    return {"step": ours, "start": first, "equinox": theirs}


def measure_peer(peer: str, workload: Workload, x: np.ndarray) -> dict:
    """The best time of the peer's variants, and the quickest start of any of them."""
    warnings.simplefilter("ignore")
    steps, starts = [], []
    for make in PEERS[peer]:
        made = []
        starts.append(
            seconds(
                lambda make=make, made=made: (made.append(make(workload, x)), made[0]())
            )
        )
        steps.append(steady(made[0], 1.0))
    return {"step": min(steps), "start": min(starts)}


def work(library: str, name: str, batch: int, seed: int) -> dict:
    try:
        workload = WORKLOADS[name](seed=seed)
        x = workload.examples(batch)
        return (
            measure_gffn(name, workload, x)
            if library == "gffn"
            else measure_peer(library, workload, x)
        )
    except (ModuleNotFoundError, FileNotFoundError):
        return {}


def in_process(
    python: str, library: str, name: str, options: argparse.Namespace
) -> dict:
    command = [python, "-m", "benchmarks.gradient", name, "--worker", library]
    command += ["--batch", str(options.batch), "--seed", str(options.seed)]
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    )


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def main(options: argparse.Namespace) -> None:
    pythons = {"gffn": sys.executable, "connex": options.connex_python}
    rows, notes = [], []
    for name in options.workloads or WORKLOADS:
        found = {
            library: in_process(
                pythons.get(library, options.torch_python), library, name, options
            )
            for library in ["gffn", *([] if options.alone else PEERS)]
        }
        ours, connex, kpnn2, sparse = (
            ratio(found.get(library, {}).get("step"), 1e-3)
            for library in ("gffn", *PEERS)
        )
        best = min(filter(None, [connex, kpnn2]), default=None)
        starts = [found.get(library, {}).get("start") for library in ("gffn", "connex")]
        rows.append(
            [
                name,
                ours,
                connex,
                kpnn2,
                ratio(best, ours),
                sparse,
                ratio(sparse, ours),
                *starts,
            ]
        )
        if equinox := found["gffn"].get("equinox"):
            share = found["gffn"]["step"] / equinox
            notes.append(
                f"`mlp` takes {share:.2f} of `eqx.nn.MLP`'s {equinox * 1e3:.3g} ms."
            )
        print(f"{name} done", file=sys.stderr)

    irregular = [
        row for row in rows if row[0] != "mlp" and not row[0].startswith("fresh")
    ]
    for column, versus in [(4, "the best library"), (6, "`torch.sparse`")]:
        if ratios := [row[column] for row in irregular if row[column]]:
            mean = statistics.geometric_mean(ratios)
            notes.append(
                f"Geometric mean, {len(ratios)} irregular, against {versus}: {mean:.1f}x."
            )
    header = [
        "Workload",
        "gffn (ms)",
        "connex",
        "kpnn2",
        "best / gffn",
        "`torch.sparse`",
        "/ gffn",
        "gffn's start (s)",
        "connex's",
    ]
    print(table(header, rows), "", *notes, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--connex-python", default=sys.executable)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(
            json.dumps(
                work(options.worker, options.workloads[0], options.batch, options.seed)
            )
        )
    else:
        main(options)
