"""The options that the commands share, and tables that are printed as they grow."""

import argparse
from collections.abc import Callable, Iterator, Sequence

from .timing import line, table
from .workloads import WORKLOADS

Section = Callable[[argparse.Namespace], Iterator[Sequence]]
"""Yields a table's header, and then its rows."""


def add_peers(parser: argparse.ArgumentParser, peers: list[str]) -> None:
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument(
        "--alone", dest="peers", action="store_const", const=[], help="no peers"
    )


def parser(
    description: str | None,
    batch: int | None = None,
    peers: list[str] | None = None,
    checkout: bool = False,
) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if batch:
        made.add_argument("--batch", type=int, default=batch)
        made.add_argument("--seed", type=int, default=0, help="draws the graphs")
    if peers:
        add_peers(made, peers)
    if checkout:
        made.add_argument("--checkout", help="a folder with another version of gffn")
    return made


def show(rows: Iterator[Sequence]) -> None:
    print(table(next(rows), []), flush=True)
    for row in rows:
        print(line(row), flush=True)
    print()


def run(
    description: str | None,
    sections: list[Section],
    workloads: Sequence[str] = (),
    **shared,
) -> None:
    """Shows the sections that the command line names, or all."""
    by_name = {section.__name__: section for section in sections}
    own = parser(description, **shared)
    own.add_argument("sections", nargs="*", choices=by_name)
    if workloads:
        own.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=workloads)
    options = own.parse_args()
    for name in options.sections or by_name:
        show(by_name[name](options))
