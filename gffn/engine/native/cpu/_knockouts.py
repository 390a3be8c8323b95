"""Knock-outs on a CPU: each evaluates only what it changes, and then puts that back.

The atoms that wait are bits in a set. An atom comes after all that it reads, so taking
the lowest bit and marking that atom's readers visits the descendants in order.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from .._code import Buffer, Variable
from .._values import Value, call
from ._compile import Job
from ._kernels import Settings, walks


@contextmanager
def _each(job: Job, name: str, item: Value) -> Iterator[Value]:
    """A loop over one list of a ragged table."""
    starts = job.buffers[f"{name} starts"]
    with job.code.loop(starts[item], starts[item + 1]) as i:
        yield job.buffers[name][i]


def _mark_readers(job: Job, item: Value, waiting: Buffer) -> None:
    with _each(job, "readers", item) as atom:
        waiting[atom >> 5] |= job.code.value(1) << (atom & 31)


@contextmanager
def _taken(job: Job, waiting: Buffer, n_words: Value) -> Iterator[Value]:
    """A loop that takes the lowest atom out of the set, until none is left."""
    code = job.code
    with code.loop(0, n_words) as word, code.repeat(lambda: waiting[word].differs(0)):
        bits, is_nonzero = waiting[word], code.value(True, bool)
        waiting[word] = bits & (bits - 1)
        lowest = call(code, "llvm.cttz.i32", bits.ir.type, bits.ir, is_nonzero.ir)
        yield (word << 5) + bits.holding(lowest)


def knock_out(
    job: Job, part: Value, scratch: Value, sums: Value, settings: Settings
) -> None:
    """Follows `tables.knockouts`. Its first case is the plain forward sweep."""
    code, buffers = job.code, job.buffers
    n_atoms, n_items = buffers["counts"][0], buffers["counts"][1]
    n_words = (n_atoms + 31) >> 5
    with walks(job, part, scratch, settings) as walk:
        values, saved, local = walk.room.values, walk.room.derivatives, walk.local()
        waiting = code.at(walk.room.marks.buffer.address, np.int32)
        changed = waiting + n_words
        with code.loop(0, n_words) as word:
            waiting[word] = 0
        with code.loop(n_atoms, n_items) as case:
            is_plain = case.equals(n_atoms)
            matters, n_changed = Variable(is_plain), Variable(code.value(1))
            changed[0] = case
            with _each(job, "rows", case) as row:
                saved[row], values[row] = values[row], buffers["baseline values"][row]
                matters.value |= saved[row].differs(values[row]).any()
            with code.when(matters.value):
                _mark_readers(job, case, waiting)
            with _taken(job, waiting, n_words) as atom:
                starts = buffers["rows starts"]  # an atom's rows are its units
                with code.loop(starts[atom], starts[atom + 1]) as number:
                    unit, edges = walk.unit(number)
                    saved[unit.row] = values[unit.row]
                    walk.evaluate_unit(local, unit, edges)
                _mark_readers(job, atom, waiting)
                changed[n_changed.value] = atom
                n_changed.value += 1
            with code.when(~is_plain):
                size = buffers["results rows"][0].astype(np.int64)
                size *= walk.header.batch.astype(np.int64)
                skipped = size * (case - n_atoms - 1).astype(np.int64)
                walk.move("give", "results", values, array=buffers["knocked"] + skipped)
                with (
                    code.loop(0, n_changed.value) as i,
                    _each(job, "rows", changed[i]) as row,
                ):
                    values[row] = saved[row]
        walk.move("give", "results", values)
