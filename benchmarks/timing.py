"""How every figure is measured and printed."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

Step = Callable[[], Any]
"""A call that does the work once and waits for it."""
Burst = Callable[[float], list[float]]


def n_cores() -> int:
    return getattr(os, "process_cpu_count", os.cpu_count)()


def waiting(function: Callable, *arguments: object) -> Step:
    """A call of a JAX function that waits for its result."""
    import jax

    return lambda: jax.block_until_ready(function(*arguments))


def seconds(call: Step) -> float:
    """The wall time of one call, which must wait for its own result."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def burst(call: Step, duration: float) -> list[float]:
    """The seconds of each call, repeated for about `duration`."""
    stop, times = time.perf_counter() + duration, [seconds(call)]
    while time.perf_counter() < stop:
        times.append(seconds(call))
    return times


def in_turns(*bursts: Burst, budget: float = 0.6, turns: int = 5) -> list[float]:
    """Median seconds of each contender, which gets about `budget` seconds in all.

    Taking turns lets a drift in the machine's speed reach all of them alike.
    """
    times: list[list[float]] = [[] for _ in bursts]
    for _ in range(turns):
        for run, own in zip(bursts, times, strict=True):
            own += run(budget / turns)
    return [statistics.median(own) for own in times]


def side_by_side(*calls: Step, budget: float = 0.6) -> list[float]:
    """Median seconds of each warm call."""
    for call in calls:
        call()
    return in_turns(*(partial(burst, call) for call in calls), budget=budget)


def steady(call: Step, budget: float = 0.6) -> float:
    """Median seconds of a warm call."""
    return side_by_side(call, budget=budget)[0]


def ratio(numerator: object, denominator: object) -> float | str:
    """Empty unless both are times."""
    both = isinstance(numerator, float) and isinstance(denominator, float)
    return numerator / denominator if both else ""


def summary(ratios: dict[str, float | str]) -> str:
    """The geometric mean and the least of those that were measured."""
    found = {name: value for name, value in ratios.items() if value}
    if not found:
        return ""
    mean, least = statistics.geometric_mean(found.values()), min(found, key=found.get)
    return (
        f"{figure(mean)}x in the geometric mean of {len(found)} out of {len(ratios)}, "
        f"and least on `{least}`, {figure(found[least])}x"
    )


def figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "missing" if value is None else str(value)


def line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(figure, cells)) + " |"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A Markdown table."""
    return "\n".join(map(line, [header, ["---"] * len(header), *rows]))
