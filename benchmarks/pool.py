"""Many steps within a time limit: they compile side by side, and are timed alone."""

import os
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from .peers import torch_platform
from .processes import Missing, Process

# Seconds for which a step is run before it is timed, and for which it is timed.
WARMING, TIMING = 0.05, 0.25


class Job(NamedTuple):
    library: str
    make: Callable
    verify: Callable | None
    is_large: bool
    """A process keeps the device's memory that it once took, so it ends after this."""


class Result(NamedTuple):
    time: float | str
    """Milliseconds, or a word for why there are none."""
    start: float | None = None
    checked: Any = None
    reason: str = ""


LATE = Result("late")


class Pool:
    """Runs `lanes` jobs at once, each for at most `patience` seconds, until `deadline`."""

    def __init__(self, platform: str, lanes: int, patience: float, deadline: float):
        self.platform, self.patience, self.deadline = platform, patience, deadline
        self.lanes = lanes if os.name == "posix" else 1  # pausing takes signals
        self.processes: dict[int, Process] = {}
        self.lock = threading.Lock()

    def _signal(self, number: int, but: Process) -> None:
        for process in self.processes.values():
            if process is not but:
                with suppress(ProcessLookupError, PermissionError):  # it has ended
                    os.killpg(process.child.pid, number)

    @contextmanager
    def _alone(self, process: Process) -> Iterator[None]:
        with self.lock:
            if self.lanes == 1:
                yield
                return
            self._signal(signal.SIGSTOP, but=process)
            try:
                yield
            finally:
                self._signal(signal.SIGCONT, but=process)

    def _retire(self) -> None:
        with self.lock:
            if process := self.processes.pop(threading.get_ident(), None):
                process.close()

    def _process(self, library: str) -> Process:
        lane = threading.get_ident()
        if lane not in self.processes or self.processes[lane].library != library:
            self._retire()
            with self.lock:
                self.processes[lane] = Process(library)
        return self.processes[lane]

    def _measure(self, process: Process, job: Job) -> Result:
        is_torch = job.library in ("torch", "kpnn2")
        if is_torch and process.run(torch_platform) != self.platform:
            raise Missing("PyTorch does not run on JAX's device")
        process.forget()
        ready = process.prepare(job.make, job.verify)
        with self._alone(process):
            ready.burst(WARMING)  # meanwhile the device finishes the others' work
            median = statistics.median(ready.burst(TIMING))
        return Result(median * 1e3, ready.start, ready.checked)

    def _run(self, job: Job) -> Result:
        if time.monotonic() >= self.deadline:
            return LATE
        try:
            process = self._process(job.library)
        except Missing as error:
            return Result("missing", reason=str(error))
        limit = min(time.monotonic() + self.patience, self.deadline)
        timer = threading.Timer(limit - time.monotonic(), process.child.kill)
        timer.start()
        try:
            result = self._measure(process, job)
        except Missing as error:
            result = Result("missing", reason=str(error))
        except RuntimeError as error:
            is_late = time.monotonic() >= limit
            result = LATE if is_late else Result("failed", reason=str(error))
        timer.cancel()
        if job.is_large or result.time == "failed" or time.monotonic() >= limit:
            self._retire()
        return result

    def results(self, jobs: dict[Any, Job]) -> Iterator[tuple[Any, Result]]:
        """Starts the jobs in their order, and yields each key as its job ends."""
        threads = ThreadPoolExecutor(self.lanes)
        try:
            keys = {threads.submit(self._run, job): key for key, job in jobs.items()}
            for future in as_completed(keys):
                yield keys[future], future.result()
        finally:
            self.deadline = 0
            for process in [*self.processes.values()]:
                process.child.kill()
            threads.shutdown()
            for process in self.processes.values():
                process.close()
