"""Libraries in processes of their own, which take turns at being timed.

A library that this interpreter lacks runs from the one that `GFFN_PEERS_PYTHON` names.
"""

import os
import pickle
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from .timing import Burst, Step, burst, in_turns, seconds

ENVIRONMENT = {
    # Otherwise the first JAX process takes most of a GPU's memory.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Float32 on all sides, and no program kept from an earlier run.
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "NVIDIA_TF32_OVERRIDE": "0",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}

_steps: list[Step] = []


class Missing(Exception):
    """A contender cannot run on this machine."""


class Ready(NamedTuple):
    making: float
    """Seconds to make the step, with its model."""
    first: float
    """Seconds to run it for the first time."""
    checked: Any
    """What `verify` returned."""
    burst: Burst

    @property
    def start(self) -> float:
        return self.making + self.first


def serve() -> None:
    """Answers pickled calls until the standard input closes."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not pass for an answer
    warnings.simplefilter("ignore")
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = pickle.loads(request)(), None
        except Missing as error:
            answer = None, error
        except Exception as error:
            # The other interpreter may not know the exception's class.
            failure = RuntimeError(f"{type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            answer = None, failure
        pickle.dump(answer, answers)
        answers.flush()


def _load(module: str, checkout: str | None) -> None:
    if checkout:
        sys.path.insert(0, checkout)
    if not find_spec(module):
        raise Missing(f"{module} is not installed")
    loaded = import_module(module)
    if checkout and not Path(loaded.__file__).is_relative_to(checkout):
        raise FileNotFoundError(f"{checkout} has no {module}")
    if jax := sys.modules.get("jax"):
        jax.random.key(0)  # starts the back end


def _prepare(make: Callable, verify: Callable | None) -> tuple:
    results = []
    making = seconds(lambda: _steps.append(make()))
    first = seconds(lambda: results.append(_steps[-1]()))
    return len(_steps) - 1, making, first, verify and verify(*results)


def _burst(number: int, duration: float) -> list[float]:
    return burst(_steps[number], duration)


def _forget() -> None:
    _steps.clear()
    if jax := sys.modules.get("jax"):
        jax.clear_caches()


class Process:
    """Runs functions of importable modules, so none that `__main__` defines.

    `library` is imported before any clock starts, from `checkout` if that is given.
    """

    def __init__(self, library: str, checkout: str | None = None):
        module = "numpy" if library == "c" else library
        python = find_spec(module) and sys.executable
        python = python or os.environ.get("GFFN_PEERS_PYTHON")
        if not python:
            raise Missing(f"{library} is not installed")
        self.library = library
        self.loading = partial(_load, module, checkout and os.path.abspath(checkout))
        self.child = subprocess.Popen(
            [python, "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[1],
            env=os.environ | ENVIRONMENT,
            process_group=0,  # so that a signal reaches the compilers that it starts
        )

    def __enter__(self):
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.child.kill()
        with suppress(BrokenPipeError):
            self.child.__exit__(None, None, None)

    def _ask(self, call: Callable) -> Any:
        try:
            pickle.dump(pickle.dumps(call), self.child.stdin)
            self.child.stdin.flush()
            result, error = pickle.load(self.child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError) as cause:
            status = self.child.wait()
            raise RuntimeError(f"The process ended with status {status}.") from cause
        if error:
            raise error
        return result

    def load(self) -> None:
        if self.loading:
            self._ask(self.loading)
            self.loading = None

    def run(self, function: Callable, *arguments: object) -> Any:
        self.load()
        return self._ask(partial(function, *arguments))

    def prepare(self, make: Callable, verify: Callable | None = None) -> Ready:
        """`make()` gives a step, whose first result goes to `verify`."""
        number, *found = self.run(_prepare, make, verify)
        return Ready(*found, partial(self.run, _burst, number))

    def fastest(self, makers: Iterable[Callable]) -> Ready:
        """The best step of a library's variants, with the quickest start of any."""
        found = [self.prepare(make) for make in makers]
        times = in_turns(*(ready.burst for ready in found), budget=0.1, turns=3)
        best = found[times.index(min(times))]
        return min(found, key=lambda ready: ready.start)._replace(burst=best.burst)

    def forget(self) -> None:
        self.run(_forget)


@contextmanager
def installed(libraries: Iterable[str]) -> Iterator[dict[str, Process]]:
    """A process for each of the libraries that an interpreter has."""
    with ExitStack() as stack:
        found = {}
        for library in libraries:
            with suppress(Missing):
                process = stack.enter_context(Process(library))
                process.load()
                found[library] = process
        yield found
