"""The headline: one gradient on each workload, beside the peers.

python -m benchmarks.gradient [WORKLOAD ...] [--batch 256] [--seed 0]

Each library runs in a process of its own, and one that is not installed is shown as
missing. The processes take turns at being timed.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from functools import partial

import numpy as np

from . import ours, peers
from .processes import Process, Ready
from .timing import in_turns, table
from .workloads import WORKLOADS, Workload

LIBRARIES = "gffn", "connex", "kpnn2", "torch", "equinox"


def prepare(process: Process, library: str, workload: Workload, x: np.ndarray) -> Ready:
    """A peer gets the best step of its variants, and the quickest start of any."""
    if library == "gffn":
        own = (partial(f, workload, x) for f in (ours.step, ours.verify))
        return process.prepare(*own)
    found = [
        process.prepare(partial(v, workload, x))
        for v in peers.VARIANTS[library].values()
    ]
    times = in_turns(*(ready.burst for ready in found), budget=0.5)
    return min(found, key=lambda r: r.start)._replace(
        burst=found[np.argmin(times)].burst
    )


def measure(name: str, options: argparse.Namespace) -> tuple[dict, dict]:
    """By library: the milliseconds of a step, and the seconds to the first one."""
    try:
        workload = WORKLOADS[name](seed=options.seed)
    except FileNotFoundError:
        return {}, {}
    x, found = workload.examples(options.batch), {}
    others = [] if options.alone else peers.installed("connex", "kpnn2", "torch")
    with ExitStack() as stack:
        for library in ["gffn", *others, *["equinox"] * (name == "mlp")]:
            process = stack.enter_context(Process(library))
            found[library] = prepare(process, library, workload, x)
        times = in_turns(*(r.burst for r in found.values()), budget=3.0, turns=10)
    steps = {library: t * 1e3 for library, t in zip(found, times, strict=True)}
    return steps, {library: ready.start for library, ready in found.items()}


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def main(options: argparse.Namespace) -> None:
    rows, notes = [], []
    for name in options.workloads or WORKLOADS:
        steps, starts = measure(name, options)
        own, connex, kpnn2, sparse, equinox = map(steps.get, LIBRARIES)
        best = min(filter(None, [connex, kpnn2]), default=None)
        versus = ratio(best, own), sparse, ratio(sparse, own)
        rows.append(
            [name, own, connex, kpnn2, *versus, *map(starts.get, LIBRARIES[:2])]
        )
        if equinox:
            notes.append(
                f"`mlp` takes {own / equinox:.2f} of `eqx.nn.MLP`'s {equinox:.3g} ms."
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
    main(parser.parse_args())
