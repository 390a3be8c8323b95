"""Checks gffn on whichever device JAX finds, and times it beside its peers.

python -m benchmarks.device [WORKLOAD ...] [--minutes 8] [--batches 256 4096] [--alone]

The report is printed at the end, and its file is kept up to date on the way. The exit
status is 1 if a plan of gffn's fails or gives a wrong result, or if none was checked in time.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from . import command, ours, peers
from .pool import LATE, Job, Pool, Result
from .processes import Process
from .reference import TOLERANCE
from .timing import figure, n_cores, ratio, summary, table
from .workloads import NAMED, WORKLOADS, Workload, load

DEFAULT, LIBRARIES = "default", ("connex", "kpnn2")
LEGEND = """\
Times are median milliseconds for the jitted gradient of mean(y^2), in float32 with TF32
off. A ratio above 1 favours gffn. A library counts with its best variant, and * says that
another of its variants gave no time. A late contender was not ready within the limit."""


class Cell(NamedTuple):
    library: str
    variant: str
    workload: str
    batch: int


def jobs_of(
    workloads: dict[str, Workload], batches: list[int], contenders: list[tuple]
) -> dict[Cell, Job]:
    jobs = {}
    for batch, name in product(batches, workloads):
        workload = workloads[name]
        x, is_large = workload.examples(batch), len(workload.edges) * batch > 2**27
        for library, variant in contenders:
            if library == "gffn":
                plan = None if variant == DEFAULT else variant
                calls = (
                    partial(f, workload, x, plan) for f in (ours.step, ours.errors)
                )
            else:
                calls = partial(peers.VARIANTS[library][variant], workload, x), None
            if library != "equinox" or name == "mlp":
                jobs[Cell(library, variant, name, batch)] = Job(
                    library, *calls, is_large
                )
    return jobs


def urgency(cell: Cell) -> tuple:
    """What is most needed, and then what is quickest to compile, runs first."""
    if cell.library == "gffn" and cell.variant == DEFAULT:
        return (0,)
    if cell.library in ("equinox", "torch", "kpnn2"):
        return 1, cell.library
    # The rest compile slowly, so a slow machine completes some rows and not others.
    return 2, cell.batch, [*WORKLOADS].index(cell.workload)


class Report:
    def __init__(self, title: str, cells: list[Cell]):
        self.title, self.results = title, dict.fromkeys(cells, LATE)
        self.rows = [*dict.fromkeys((cell.workload, cell.batch) for cell in cells)]

    def of(self, row: tuple, *libraries: str) -> dict[str, Result]:
        return {
            cell.variant: result
            for cell, result in self.results.items()
            if cell[2:] == row and cell.library in libraries
        }

    def best(self, row: tuple, *libraries: str) -> float | str:
        times = [result.time for result in self.of(row, *libraries).values()]
        numbers = [time for time in times if isinstance(time, float)]
        return min(numbers, default=times[0] if times else "")

    def lead(self, row: tuple, *libraries: str) -> float | str:
        return ratio(self.best(row, *libraries), self.of(row, "gffn")[DEFAULT].time)

    def marked(self, value: float | str, row: tuple, *libraries: str) -> str:
        found = self.of(row, *libraries).values()
        has_gap = any(isinstance(result.time, str) for result in found)
        return figure(value) + "*" * (has_gap and isinstance(value, float))

    def comparison(self) -> str:
        header = ["Workload", "Batch", "gffn", "connex", "kpnn2", "best / gffn"]
        header += ["`torch.sparse`", "/ gffn", "masked dense", "/ gffn"]
        lines = [
            [
                *row,
                self.of(row, "gffn")[DEFAULT].time,
                *(self.marked(self.best(row, name), row, name) for name in LIBRARIES),
                self.marked(self.lead(row, *LIBRARIES), row, *LIBRARIES),
                *(f(row, n) for n in ("torch", "jax") for f in (self.best, self.lead)),
            ]
            for row in self.rows
        ]
        return table(header, lines)

    def means(self) -> Iterator[str]:
        for batch in dict.fromkeys(batch for _, batch in self.rows):
            rows = [row for row in self.rows if row[1] == batch and row[0] != "mlp"]
            for rival, libraries in [
                ("the best library", LIBRARIES),
                ("`torch.sparse`", ["torch"]),
                ("masked dense", ["jax"]),
            ]:
                leads = {row[0]: self.lead(row, *libraries) for row in rows}
                if line := summary(leads):
                    yield f"- Batch {batch}, against {rival}: {line}."
            row = "mlp", batch
            if row in self.rows and (lead := self.lead(row, "equinox")):
                yield (
                    f"- Batch {batch}: `mlp` takes {1 / lead:.2f} of `eqx.nn.MLP`'s "
                    f"{self.best(row, 'equinox'):.3g} ms."
                )

    def plans(self) -> str:
        """Each plan's time, and the worst error of any in each sweep."""
        lines = []
        for row in self.rows:
            found = self.of(row, "gffn").values()
            errors = zip(*(r.checked for r in found if r.checked), strict=True)
            worst = [f"{max(own):.0e}" for own in errors] or [""] * 3
            lines.append([*row, *(result.time for result in found), *worst])
        names = self.of(self.rows[0], "gffn")
        errors = "error of values", "of the direct method", "of back-propagation"
        return table(["Workload", "Batch", *names, *errors], lines)

    def reasons(self) -> Iterator[str]:
        for cell, result in self.results.items():
            reason = " ".join(result.reason.split())[:300]
            if result.time == "missing":
                yield f"- {reason}."
            elif reason:
                yield "- {} ({}) on `{}` at batch {}: {}".format(*cell, reason)

    def faults(self) -> int:
        own = (r for cell, r in self.results.items() if cell.library == "gffn")
        return sum(result.time in ("wrong", "failed") for result in own)

    def n_right(self) -> int:
        found = self.results.values()
        return sum(bool(r.checked) and r.time != "wrong" for r in found)

    def __str__(self) -> str:
        verdict = (
            f"Of gffn's runs, {self.n_right()} agree with float64 within {TOLERANCE:.0e} of "
            f"the largest entry, and {self.faults()} are wrong or failed."
        )
        means, reasons = "\n".join(self.means()), dict.fromkeys(self.reasons())
        parts = [self.title, LEGEND, self.comparison(), means, verdict, self.plans()]
        return "\n\n".join(filter(None, [*parts, "\n".join(reasons)])) + "\n"


def main(options: argparse.Namespace) -> int:
    seconds = 60 * options.minutes
    deadline = time.monotonic() + 0.98 * seconds
    # This process never starts JAX, since only one at a time can hold a TPU.
    with Process("gffn") as process:
        platform, machine, plans = process.run(ours.describe)
    if platform == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # keeps PyTorch on the CPU too
    contenders = [("gffn", plan) for plan in [DEFAULT, *plans][: options.plans]]
    contenders += [(name, v) for name in options.peers for v in peers.VARIANTS[name]]
    if not (workloads := load(options.workloads or NAMED)):
        sys.exit("There is no workload to run.")
    jobs = jobs_of(workloads, options.batches, contenders)

    cores = n_cores()
    report = Report(f"## gffn on {machine}, {cores} cores", [*jobs])
    for cell in [*jobs] * (platform == "cpu"):
        if peers.is_too_large(cell.variant, workloads[cell.workload], cell.batch):
            report.results[cell] = Result("too large")
            del jobs[cell]
    lanes = 1 if platform == "tpu" else options.processes or min(cores, 16)
    # No single contender may take the whole time from those that wait behind it.
    pool = Pool(platform, lanes, max(seconds * min(lanes, 4) / 10, 30), deadline)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for cell, result in pool.results({c: jobs[c] for c in sorted(jobs, key=urgency)}):
        if result.checked and max(result.checked) > TOLERANCE:
            reason = f"off by {max(result.checked):.0e}, in {figure(result.time)} ms"
            result = result._replace(time="wrong", reason=reason)
        report.results[cell] = result
        options.output.write_text(str(report))
        if result.start:
            took = f"{figure(result.time)} (ready in {result.start:.1f} s)"
            print(*cell, took, sep=", ", file=sys.stderr)
    print(report)
    return int(report.faults() > 0 or report.n_right() == 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS)
    parser.add_argument("--minutes", type=float, default=8, help="the time limit")
    parser.add_argument("--batches", nargs="+", type=int, default=[256, 4096])
    command.add_peers(parser, [*LIBRARIES, "torch", "equinox", "jax"])
    parser.add_argument("--plans", type=int, help="how many of gffn's to try")
    parser.add_argument("--processes", type=int, help="how many compile at once")
    results = Path(__file__).parent / "results"
    parser.add_argument("--output", type=Path, default=results / "device.md")
    sys.exit(main(parser.parse_args()))
