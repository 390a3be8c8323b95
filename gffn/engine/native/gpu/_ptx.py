"""Compiles a kernel for NVIDIA's GPUs, and has XLA launch it."""

import json
import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from llvmlite import ir

from ....compiler.native import warps
from .._code import Buffer, Code
from .._llvm import optimised, target_machine
from .._members import over_members
from .._values import Number, Value, call, stack

_TRIPLE = "nvptx64-nvidia-cuda"
# The oldest that CUDA 13 supports. The driver compiles for the GPU that it has.
_ARCHITECTURE = "sm_75"


class Thread:
    """What a kernel's code knows of the thread that runs it."""

    def __init__(self, code: Code, buffers: dict[str, Buffer], block: Value):
        self.code, self.buffers, self.block = code, buffers, block
        self.index, self.block_size = (
            _register(code, "tid.x"),
            _register(code, "ntid.x"),
        )

    def barrier(self) -> None:
        name = "llvm.nvvm.barrier.cta.sync.aligned.all"
        call(self.code, name, ir.VoidType(), self.code.value(0).ir)

    def exchange(self, value: Value, distance: Number) -> Value:
        """The value of the warp's thread whose index differs in the bit `distance`."""
        if value.lanes > 1:
            return stack([self.exchange(lane, distance) for lane in value])
        if value.dtype.itemsize == 8:
            bits = value.view("i")
            low, high = (
                self.exchange(half.astype(np.int32).view("f"), distance).view("i")
                for half in (bits, bits >> 32)
            )
            low, high = low.astype(np.int64), high.astype(np.int64)
            return (high << 32 | low & 0xFFFFFFFF).view("f")
        everyone, distance, last = map(self.code.value, (-1, distance, warps.WARP - 1))
        arguments = everyone.ir, value.ir, distance.ir, last.ir
        name = "llvm.nvvm.shfl.sync.bfly.f32"
        return value.holding(call(self.code, name, value.ir.type, *arguments))


def _register(code: Code, name: str) -> Value:
    model = code.value(0)
    return model.holding(call(code, f"llvm.nvvm.read.ptx.sreg.{name}", model.ir.type))


class Kernel(NamedTuple):
    """`write(thread, *settings)` writes the body."""

    write: Callable[..., None]
    settings: tuple


class _Argument(NamedTuple):
    name: str
    dtype: np.dtype
    is_written: bool
    is_mapped: bool


def source(kernel: Kernel, arguments: tuple[_Argument, ...]) -> ir.Module:
    """The first argument has the blocks of a member, and then each array's size for one
    as two factors. An array that is updated comes twice, and its second name counts.
    """
    module = ir.Module()
    kind = ir.FunctionType(ir.VoidType(), [ir.PointerType()] * (1 + len(arguments)))
    function = ir.Function(module, kind, kernel.write.__name__)
    code, written = Code(function), {a.name for a in arguments if a.is_written}
    sizes, block = (
        Buffer(code, function.args[0], np.dtype(np.int32)),
        _register(code, "ctaid.x"),
    )
    member, buffers = block // sizes[0], {}
    for i, (argument, pointer) in enumerate(
        zip(arguments, function.args[1:], strict=True)
    ):
        if argument.name not in written:  # lets the loads pass stores and barriers
            pointer.add_attribute("noalias")
        buffers[argument.name] = Buffer(code, pointer, argument.dtype, 16)
        if argument.is_mapped:
            factors = member, sizes[2 * i + 1], sizes[2 * i + 2]
            buffers[argument.name] += math.prod(f.astype(np.int64) for f in factors)
    if any(argument.is_mapped for argument in arguments):
        block %= sizes[0]
    kernel.write(Thread(code, buffers, block), *kernel.settings)
    code.ret_void()
    return module


@lru_cache(maxsize=256)
def _ptx(kernel: Kernel, arguments: tuple[_Argument, ...]) -> str:
    module = source(kernel, arguments)
    module.globals[kernel.write.__name__].calling_convention = "ptx_kernel"
    machine = target_machine(_TRIPLE, _ARCHITECTURE, "")
    text = machine.emit_assembly(optimised(str(module), machine))
    # This allows 64 registers. With fewer, a thread would wait for each load in turn.
    bounds = f".maxntid {warps.MOST_THREADS}\n.minnctapersm 2"
    return text.replace(")\n{", f")\n{bounds}\n{{", 1)


def _run(
    kernel: Kernel,
    arguments: tuple[_Argument, ...],
    blocks: int,
    threads: int,
    operands: list[Array],
    results: list[jax.ShapeDtypeStruct],
    aliases: dict[int, int],
) -> list[Array]:
    settings = {
        "name": kernel.write.__name__,
        "kernel_type": "ptx",
        "kernel_data": _ptx(kernel, arguments),
        **{"grid_x": blocks, "grid_y": 1, "grid_z": 1},
        **{"block_x": threads, "block_y": 1, "block_z": 1},
        "shared_mem_bytes": 0,
    }
    attributes = ", ".join(f"{k} = {json.dumps(v)}" for k, v in settings.items())
    return jax.ffi.ffi_call(  # pyright: ignore
        "__gpu$xla.gpu.ptx",
        results,
        input_output_aliases=aliases,
        custom_call_api_version=2,
        legacy_backend_config=f"{{{attributes}}}",
    )(*operands)


def launch(
    kernel: Kernel,
    blocks: int,
    threads: int,
    read: Mapping[str, Array | np.ndarray],
    written: Mapping[str, Array | jax.ShapeDtypeStruct],
) -> dict[str, Array]:
    """Gives the written arrays. One that is passed as a shape starts undefined.

    Under `vmap` it is still one launch, with further blocks for each member.
    """
    updated = {
        k: a for k, a in written.items() if not isinstance(a, jax.ShapeDtypeStruct)
    }
    given = {**read, **updated}

    def on_members(arrays: list[Array]) -> list[Array]:
        members = max(map(len, arrays))
        for i in range(len(read), len(arrays)):
            arrays[i] = jnp.broadcast_to(arrays[i], (members, *arrays[i].shape[1:]))
        results = [
            jax.ShapeDtypeStruct((members, *a.shape), a.dtype) for a in written.values()
        ]
        named = [*zip([*given, *written], [*arrays, *results], strict=True)]
        arguments = tuple(
            _Argument(name, np.dtype(a.dtype), i >= len(arrays), a.shape[0] > 1)
            for i, (name, a) in enumerate(named)
        )
        sizes = [n for _, a in named for n in (a.shape[1], math.prod(a.shape[2:]))]
        operands = [jnp.asarray([blocks, *sizes], np.int32), *arrays]
        aliases = {1 + [*given].index(name): [*written].index(name) for name in updated}
        return _run(
            kernel, arguments, members * blocks, threads, operands, results, aliases
        )

    return dict(zip(written, over_members(on_members, [*given.values()]), strict=True))
