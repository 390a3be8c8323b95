"""Libraries in processes of their own, which take turns at being timed."""

import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from typing import NamedTuple

from .timing import Burst, burst, seconds

# Otherwise the first JAX process takes most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_steps: list[Callable[[], object]] = []


class Ready(NamedTuple):
    making: float
    """Seconds to make the step, with its model."""
    first: float
    """Seconds to run it for the first time."""
    burst: Burst

    @property
    def start(self) -> float:
        return self.making + self.first


def _load(library: str) -> None:
    warnings.simplefilter("ignore")
    import_module(library)
    if library not in ("torch", "kpnn2"):
        import_module("jax").random.key(0)  # starts the back end


def _prepare(make: Callable, verify: Callable | None) -> tuple[int, float, float]:
    results = []
    making = seconds(lambda: _steps.append(make()))
    first = seconds(lambda: results.append(_steps[-1]()))
    if verify:
        verify(*results)
    return len(_steps) - 1, making, first


def _burst(number: int, duration: float) -> list[float]:
    return burst(_steps[number], duration)


def _forget() -> None:
    _steps.clear()
    if jax := sys.modules.get("jax"):
        jax.clear_caches()


class Process(ProcessPoolExecutor):
    """It has imported `library` before any clock starts."""

    def __init__(self, library: str):
        super().__init__(1, get_context("spawn"), _load, (library,))

    def _run(self, function: Callable, *arguments: object):
        return self.submit(function, *arguments).result()

    def prepare(self, make: Callable, verify: Callable | None = None) -> Ready:
        """`make()` gives a step, whose first result goes to `verify`."""
        number, making, first = self._run(_prepare, make, verify)
        return Ready(making, first, partial(self._run, _burst, number))

    def forget(self) -> None:
        self._run(_forget)
