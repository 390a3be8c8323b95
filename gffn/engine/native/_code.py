"""Writes the body of an LLVM function: its variables, loops, branches and memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from llvmlite import ir

from ._values import Number, Value, constant, type_of


@dataclass(frozen=True)
class Buffer:
    """An address, from which indices count in entries of one type."""

    code: "Code"
    pointer: Any
    dtype: np.dtype

    def __add__(self, index: Number) -> "Buffer":
        offset = self.code.value(index, np.int64).astype(np.int64).ir
        entry = type_of(self.dtype)
        pointer = self.code.gep(self.pointer, [offset], True, source_etype=entry)
        return Buffer(self.code, pointer, self.dtype)

    def load(self, lanes: int = 1) -> Value:
        kind = type_of(self.dtype, lanes)
        loaded = self.code.load(self.pointer, align=self.dtype.itemsize, typ=kind)
        return Value(self.code, loaded, self.dtype)

    def store(self, value: Value) -> None:
        self.code.store(value.ir, self.pointer, self.dtype.itemsize)

    @property
    def address(self) -> Value:
        bits = self.code.ptrtoint(self.pointer, type_of(np.int64))
        return Value(self.code, bits, np.dtype(np.int64))

    def __getitem__(self, index: Number) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Number, value: Number) -> None:
        (self + index).store(self.code.value(value, self.dtype))


class Variable:
    """A value that loops and branches may change. LLVM keeps it in registers."""

    def __init__(self, initial: Value):
        self._model, code = initial, initial.builder
        with code.goto_entry_block():
            self._slot = code.alloca(initial.ir.type)
        self.value = initial

    @property
    def value(self) -> Value:
        model = self._model
        return model.holding(model.builder.load(self._slot, typ=model.ir.type))

    @value.setter
    def value(self, value: Value) -> None:
        self._model.builder.store(value.spread(self._model.lanes).ir, self._slot)


class Code(ir.IRBuilder):
    float_flags: tuple[str, ...] = ("contract",)
    """A product and a sum may be fused, except within `exact`."""

    def __init__(self, function: ir.Function):
        entry, body = map(function.append_basic_block, ["entry", "body"])
        super().__init__(entry)
        self.branch(body)
        self.position_at_end(body)

    def value(self, number: Number, dtype: DTypeLike = np.int32) -> Value:
        return number if isinstance(number, Value) else constant(self, number, dtype)

    def at(self, address: Value, dtype: DTypeLike) -> Buffer:
        return Buffer(
            self, self.inttoptr(address.ir, ir.PointerType()), np.dtype(dtype)
        )

    def spilled(self, value: Value) -> Buffer:
        """A copy on the stack, where a loop can index its lanes."""
        with self.goto_entry_block():
            slot = self.bitcast(self.alloca(value.ir.type), ir.PointerType())
        buffer = Buffer(self, slot, value.dtype)
        buffer.store(value)
        return buffer

    def table(self, entries: np.ndarray) -> Buffer:
        kind = ir.ArrayType(type_of(entries.dtype), len(entries))
        table = ir.GlobalVariable(
            self.module, kind, self.module.get_unique_name("table")
        )
        table.initializer = ir.Constant(kind, entries.tolist())  # pyright: ignore
        table.global_constant, table.linkage = True, "private"
        return Buffer(self, self.bitcast(table, ir.PointerType()), entries.dtype)

    @contextmanager
    def exact(self) -> Iterator[None]:
        """Rounds each operation by itself, so that equal code gives equal bits."""
        before, self.float_flags = self.float_flags, ()
        yield
        self.float_flags = before

    def when(self, condition: Value) -> Any:
        return self.if_then(condition.ir)

    def either(self, condition: Value) -> Any:
        """Gives two contexts: for when the condition holds, and for when it does not."""
        return self.if_else(condition.ir)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A `while` loop."""
        test, body, after = map(self.append_basic_block, ["test", "turn", "after"])
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition().ir, body, after)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(after)

    @contextmanager
    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        """A `for` loop over `range(start, stop, step)`, with a positive step."""
        index = Variable(self.value(start, getattr(stop, "dtype", np.int32)))
        with self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def choose[Option](
        self,
        which: Value,
        options: Sequence[Option],
        emit: Callable[[Option], Sequence[Value]],
        lanes: int,
    ) -> list[Value]:
        """The results of `emit(options[which])`, each with so many lanes."""
        if len(options) == 1:
            return [result.spread(lanes) for result in emit(options[0])]
        blocks = [self.append_basic_block("option") for _ in options]
        switch, after = self.switch(which.ir, blocks[0]), self.append_basic_block()
        incoming = []
        for number, (block, option) in enumerate(zip(blocks, options, strict=True)):
            switch.add_case(number, block)
            self.position_at_end(block)
            results = [result.spread(lanes) for result in emit(option)]
            incoming.append([(result, self.block) for result in results])
            self.branch(after)
        self.position_at_end(after)
        joined = []
        for pairs in zip(*incoming, strict=True):
            phi = self.phi(pairs[0][0].ir.type)
            for result, block in pairs:
                phi.add_incoming(result.ir, block)
            joined.append(pairs[0][0].holding(phi))
        return joined
