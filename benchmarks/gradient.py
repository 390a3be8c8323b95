"""The headline: one gradient on each workload, beside the peers and plain C.

python -m benchmarks.gradient [WORKLOAD ...] [--alone | --peers c torch] [--checkout PATH]

Each contender gets a new process for each workload, and they take turns at being timed.
The start is the time from the edge list to the first gradient, after the imports.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

lazy from matplotlib.figure import Figure

from . import command, ours, peers
from .processes import Missing, Process
from .timing import in_turns, ratio, summary
from .workloads import HEADLINE, NAMED, WORKLOADS, Workload, load

LIBRARIES = "connex", "kpnn2"
RIVALS = {
    "best": "the best library",
    "torch": "`torch.sparse`",
    "c": "plain C",
    "checkout": "the other checkout",
}
# Below this many milliseconds, JAX's dispatch outweighs the work that C does.
LEAST_IN_C = 0.1


def measure(workload: Workload, names: list[str], options) -> tuple[dict, dict]:
    """By contender: the milliseconds of a step, and the seconds to the first one."""
    x, found = workload.examples(options.batch), {}
    with ExitStack() as stack:
        for name, checkout in ("gffn", None), ("checkout", options.checkout):
            if name in names:
                process = stack.enter_context(Process("gffn", checkout))
                calls = (partial(f, workload, x) for f in (ours.step, ours.verify))
                found[name] = process.prepare(*calls)
        for name in filter(peers.VARIANTS.get, names):
            try:
                process = stack.enter_context(Process(name))
                found[name] = process.fastest(peers.makers(name, workload, x))
            except Missing as error:
                print(error, file=sys.stderr)
        bursts = (ready.burst for ready in found.values())
        times = in_turns(*bursts, budget=options.seconds, turns=10)
    steps = {name: time * 1e3 for name, time in zip(found, times, strict=True)}
    steps["best"] = min(filter(None, map(steps.get, LIBRARIES)), default=None)
    return steps, {name: ready.start for name, ready in found.items()}


def rows(options: argparse.Namespace, steps: dict[str, dict]) -> Iterator[list]:
    """Also fills `steps`, by workload and contender."""
    names = ["gffn", *options.peers, *["checkout"] * bool(options.checkout)]
    libraries = [name for name in LIBRARIES if name in names]
    rivals = [
        name for name in RIVALS if name in names or (name == "best" and libraries)
    ]
    starters = [name for name in ("gffn", "connex", "checkout") if name in names]
    yield [
        *("Workload", "gffn (ms)", *libraries),
        *(title for name in rivals for title in (RIVALS[name], "/ gffn")),
        *(f"{name}'s start (s)" for name in starters),
    ]
    for title, workload in load(options.workloads or NAMED, options.seed).items():
        able = [name for name in names if name != "equinox" or title == "mlp"]
        steps[title], starts = measure(workload, able, options)
        own = steps[title]
        yield [
            *(title, own["gffn"], *map(own.get, libraries)),
            *(v for t in map(own.get, rivals) for v in (t, ratio(t, own["gffn"]))),
            *map(starts.get, starters),
        ]


def means(steps: dict[str, dict]) -> Iterator[str]:
    irregular = [name for name in steps if name != "mlp"]
    six = [name for name in HEADLINE if name in steps]
    long = [name for name in irregular if steps[name].get("c", 0) > LEAST_IN_C]
    for rival, group, names in [
        ("best", "Of the first six", six),
        ("torch", "Of the first six", six),
        ("torch", "Of all irregular graphs", irregular),
        ("c", f"Of those that take C over {LEAST_IN_C} ms", long),
        ("checkout", "Of all irregular graphs", irregular),
    ]:
        leads = {n: ratio(steps[n].get(rival), steps[n]["gffn"]) for n in names}
        if found := summary(leads):
            yield f"- {group}, against {RIVALS[rival]}: {found}."
    if layers := steps.get("mlp", {}).get("equinox"):
        share = steps["mlp"]["gffn"] / layers
        yield f"- `mlp` takes {share:.2f} of `eqx.nn.MLP`'s {layers:.3g} ms."


def chart(steps: dict[str, dict], path: str) -> None:
    figure = Figure(figsize=(7, 0.9 + 0.35 * len(steps)), layout="constrained")
    axes = figure.subplots()
    for (name, label), marker in zip(
        ({"gffn": "gffn"} | RIVALS).items(), "os^|x", strict=True
    ):
        if times := {title: own[name] for title, own in steps.items() if own.get(name)}:
            axes.plot([*times.values()], [*times], marker, ms=9, label=label.strip("`"))
    axes.set(
        xscale="log", xlabel="Milliseconds per gradient", ylim=(len(steps) - 0.5, -0.5)
    )
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    others = [*LIBRARIES, "torch", "c", "equinox"]
    parser = command.parser(__doc__, batch=256, peers=others, checkout=True)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=1, help="to time a contender")
    parser.add_argument("--chart", help="a file for a picture of the times")
    measured: dict[str, dict] = {}
    command.show(rows(options := parser.parse_args(), measured))
    print(*means(measured), sep="\n")
    if options.chart:
        chart(measured, options.chart)
