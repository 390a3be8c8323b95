"""How every figure is measured and printed."""

import statistics
import time
from collections.abc import Callable, Sequence


def waiting(function: Callable, *arguments: object) -> Callable[[], object]:
    """A call of a JAX function that waits for its result."""
    import jax

    return lambda: jax.block_until_ready(function(*arguments))


def seconds(call: Callable[[], object]) -> float:
    """The wall time of one call, which must wait for its own result."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def side_by_side(*calls: Callable[[], object], budget: float = 0.6) -> list[float]:
    """Median seconds of each warm call.

    The calls take turns in short bursts, so that a drift in the machine's speed
    reaches all of them alike. Each gets about `budget` seconds and at least 5 runs.
    """
    for call in calls:
        call()
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(5):
        for call, own in zip(calls, times, strict=True):
            stop = time.perf_counter() + budget / 5
            own.append(seconds(call))
            while time.perf_counter() < stop:
                own.append(seconds(call))
    return [statistics.median(own) for own in times]


def steady(call: Callable[[], object], budget: float = 0.6) -> float:
    """Median seconds of a warm call."""
    return side_by_side(call, budget=budget)[0]


def figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "missing" if value is None else str(value)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(figure, line)) + " |" for line in lines)
