"""Shares a call's work out among XLA's threads.

A job is a part of one member's tiles. The caller and the pool's tasks claim jobs from a
counter, so a busy pool delays nothing. A task may start after the call has returned: it
then finds no job, and touches only the shared state, which its last user gives up.

Each part adds up its own cotangents, and whoever ends a member's last part adds these
in order. So the bits do not depend on timing.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from .._code import Buffer, Code, Variable
from .._values import Value, at_least, at_most, call, type_of, where
from . import _ffi
from ._ffi import Struct, buffer_of, call_api, call_at

LINE = 64
"""The bytes of a cache line."""


_MOST_SPARE = 2**28
"""The bytes of scratch memory that may stay allocated between calls."""


def lines(entries: int, dtype: np.dtype) -> int:
    return -(-entries * dtype.itemsize // LINE)


class Needs(NamedTuple):
    """A kernel's first operand. It describes one member."""

    tiles: int
    work: int
    """In thousandths of what repays waking a thread."""
    scratch: int
    """The lines that each thread needs."""
    sums: int
    """The lines that each part needs, for cotangents."""
    members: int = 1
    """Those of a population, which share each operand and result."""
    awaits: Any = ()
    """A count for each "tile", which is then a part that starts once so many have ended.
    The parts share one member's `sums`.
    """

    def table(self) -> np.ndarray:
        return np.array([*self[:-1], len(self.awaits), *self.awaits], np.int32)


_FIELDS = """size references next_worker next_job done jobs parts frame run collect counters
scratch scratch_size sums sums_size awaits"""
_State = type(
    "State",
    (ctypes.Structure,),
    {"_fields_": [(name, ctypes.c_int64) for name in _FIELDS.split()]},
)


def define(module: ir.Module, name: str, count: int) -> tuple[Code, list[Value]]:
    """Starts a function from 64-bit integers to one, as which addresses also pass."""
    word = type_of(np.int64)
    function = ir.Function(module, ir.FunctionType(word, [word] * count), name)
    code = Code(function)
    return code, [Value(code, a, np.dtype(np.int64)) for a in function.args]


def finish(code: Code, result: Value | int = 0) -> None:
    code.ret(code.value(result, np.int64).ir)


def address_of(code: Code, name: str) -> Value:
    return Buffer(code, code.module.globals[name], np.dtype(np.int64)).address


def call_named(code: Code, name: str, *arguments: Value) -> Value:
    word = type_of(np.int64)
    result = call(code, name, word, *(argument.ir for argument in arguments))
    return Value(code, result, np.dtype(np.int64))


def _count(counter: Buffer, step: int = 1) -> Value:
    """Adds atomically, and gives the number before."""
    amount = counter.code.value(step, np.int64)
    before = counter.code.atomic_rmw("add", counter.pointer, amount.ir, "acq_rel")
    return amount.holding(before)


def _wait_for(counter: Buffer, count: Value) -> None:
    """Until so many parts have ended. Running threads have claimed all earlier ones."""
    code = counter.code
    with code.repeat(lambda: _count(counter, 0) < count):
        call_named(code, "sched_yield")


def _swap_spare(address: Value) -> Value:
    """The last call's memory serves the next, which would else page it in afresh."""
    code = address.builder
    return address.holding(
        code.atomic_rmw("xchg", code.module.globals["spare"], address.ir, "acq_rel")
    )


def _release(state: Struct) -> None:
    with state.code.when(_count(state.field("references"), -1).equals(1)):
        kept = where(state["size"] <= _MOST_SPARE, state.address, 0)
        call_named(state.code, "free", _swap_spare(kept))
        call_named(state.code, "free", state.address - kept)


def _work(module: ir.Module) -> None:
    code, (address, worker) = define(module, "work", 2)
    state = Struct(_State, address)
    job, parts = Variable(_count(state.field("next_job"))), state["parts"]
    scratch = state["scratch"] + worker * state["scratch_size"]
    with code.repeat(lambda: job.value < state["jobs"]):
        member, part, size = job.value // parts, job.value % parts, state["sums_size"]
        sums = state["sums"] + size * where(parts > 1, member * parts, worker)
        own = state["frame"], member, parts
        ended = code.at(state["counters"], np.int64) + member
        own_sums = Variable(sums + size * part)
        with code.when(state["awaits"].differs(0)):
            _wait_for(ended, code.at(state["awaits"], np.int32)[part].astype(np.int64))
            own_sums.value = state["sums"] + size * member
        call_at(state["run"], *own, part, scratch, own_sums.value)
        with code.when(_count(ended).equals(parts - 1)):
            call_at(state["collect"], *own, sums, size)
        _count(state.field("done"))
        job.value = _count(state.field("next_job"))
    finish(code)


def _task(module: ir.Module) -> None:
    code, (address,) = define(module, "task", 1)
    state = Struct(_State, address)
    call_named(code, "work", address, _count(state.field("next_worker")))
    _release(state)
    finish(code)


def _answer_metadata(frame: Struct) -> None:
    """XLA first calls a handler to ask for its version."""
    code, extension = (
        frame.code,
        Struct.at("Metadata_Extension", frame["extension_start"]),
    )
    with (
        code.when(extension.address.differs(0)),
        code.when(extension["extension_base.type"].equals(_ffi.METADATA_EXTENSION)),
    ):
        metadata = Struct.at("Metadata", extension["metadata"])
        metadata.update(traits=0, state_type_id=0)
        Struct.at(
            "Api_Version", metadata.field("api_version.struct_size").address
        ).update(
            struct_size=ctypes.sizeof(_ffi.STRUCTS["Api_Version"]),
            extension_start=0,
            major_version=_ffi.VERSION[0],
            minor_version=_ffi.VERSION[1],
        )
        finish(code)


def _on_pool(
    frame: Struct, name: str, failed: Callable[[], object], **fields: Value
) -> None:
    error = call_api(frame, f"ThreadPool_{name}", ctx=frame["ctx"], **fields)
    with frame.code.when(error.differs(0)):
        call_api(frame, "Error_Destroy", error=error)
        failed()


def _allocate(frame: Struct, size: Value) -> Struct:
    code = frame.code
    address, room = Variable(_swap_spare(size.full(0))), Variable(size.full(0))
    with code.when(address.value.differs(0)):
        room.value = Struct(_State, address.value)["size"]
    with code.when(room.value < size):
        call_named(code, "free", address.value)
        address.value, room.value = call_named(code, "malloc", size), size
    with code.when(address.value.equals(0)):
        text = b"gffn ran out of memory for a sweep's rows.".ljust(LINE, b"\0")
        message = code.table(np.frombuffer(text, np.int64)).address
        cause = {"message": message, "errc": _ffi.RESOURCE_EXHAUSTED}
        finish(code, call_api(frame, "Error_Create", **cause))
    state = Struct(_State, address.value)
    state["size"] = room.value
    return state


def _dispatch(module: ir.Module) -> None:
    code, (address, run, collect) = define(module, "dispatch", 3)
    _answer_metadata(frame := Struct.at("CallFrame", address))
    given = code.at(buffer_of(frame, "args", 0)[0], np.int32)
    tiles, work, scratch, sums, inner, n_awaits = (
        given[i].astype(np.int64) for i in range(len(Needs._fields))
    )
    members, threads = (
        buffer_of(frame, "rets", 0)[1] * inner,
        Struct.new(code, _State).field("jobs"),
    )
    threads[0] = 1
    _on_pool(frame, "NumThreads", lambda: None, num_threads=threads.address)
    workers = at_most(at_most(members * work // 1000, members * tiles), threads[0])
    workers = at_least(workers, 1)
    # Small jobs even out the threads' shares, but each would need its own sums.
    parts = where(sums > 0, workers, where(workers > 1, 4 * workers, 1))
    parts = at_most((parts + members - 1) // members, tiles)
    parts = where(n_awaits > 0, tiles, parts)
    head = ctypes.sizeof(_State) + 8 * members
    copies = where(n_awaits > 0, members, where(parts > 1, members * parts, workers))
    n_lines = workers * scratch + copies * sums
    state = _allocate(frame, head + LINE * (n_lines + 1))
    aligned = (state.address + head + (LINE - 1)) & -LINE
    state.update(references=workers, next_worker=1, next_job=0, done=0, frame=address)
    state.update(jobs=members * parts, parts=parts, run=run, collect=collect)
    state.update(awaits=where(n_awaits > 0, (given + len(Needs._fields)).address, 0))
    state.update(counters=state.address + ctypes.sizeof(_State))
    state.update(scratch=aligned, scratch_size=LINE * scratch)
    state.update(sums=aligned + LINE * scratch * workers, sums_size=LINE * sums)
    with code.loop(0, members) as member:
        code.at(state["counters"], np.int64)[member] = 0
    with code.loop(1, workers):
        task = address_of(code, "task")
        _on_pool(
            frame, "Schedule", lambda: _release(state), task=task, data=state.address
        )
    call_named(code, "work", state.address, code.value(0, np.int64))
    _wait_for(state.field("done"), members * parts)
    _release(state)
    finish(code)


def source() -> ir.Module:
    """Has `dispatch(frame, run, collect)`, which does an FFI handler's work with

    - `run(frame, member, parts, part, scratch, sums)`, and
    - `collect(frame, member, parts, first_sums, bytes_between_sums)`.
    """
    module = ir.Module()
    spare = ir.GlobalVariable(module, type_of(np.int64), "spare")
    spare.linkage, spare.initializer = "internal", type_of(np.int64)(0)
    for write in _work, _task, _dispatch:
        write(module)
    return module
