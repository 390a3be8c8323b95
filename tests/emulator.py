"""Runs the GPU kernels' own LLVM code on the CPU, with a thread for each of a block's."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import numpy as np
from llvmlite import binding

from gffn.compiler.native import warps
from gffn.engine.native._llvm import optimised, target_machine
from gffn.engine.native.gpu import _ptx

# Each intrinsic becomes a function with the thread's state as its first argument. That
# holds its index, the block's size and index, the block's barrier, the warp's, and the
# floats that the warp exchanges.
_RUNTIME = """
declare i32 @pthread_barrier_wait(ptr)
define i64 @state(ptr %thread, i32 %field) {
  %at = getelementptr i64, ptr %thread, i32 %field
  %value = load i64, ptr %at
  ret i64 %value
}
define i32 @number(ptr %thread, i32 %field) {
  %value = call i64 @state(ptr %thread, i32 %field)
  %short = trunc i64 %value to i32
  ret i32 %short
}
define ptr @address(ptr %thread, i32 %field) {
  %value = call i64 @state(ptr %thread, i32 %field)
  %address = inttoptr i64 %value to ptr
  ret ptr %address
}
define void @wait(ptr %thread, i32 %field, i32 %unused) {
  %barrier = call ptr @address(ptr %thread, i32 %field)
  call i32 @pthread_barrier_wait(ptr %barrier)
  ret void
}
define float @exchange(ptr %thread, i32 %mask, float %own, i32 %distance, i32 %last) {
  %floats = call ptr @address(ptr %thread, i32 5)
  %index = call i32 @number(ptr %thread, i32 0)
  %mine = getelementptr float, ptr %floats, i32 %index
  store float %own, ptr %mine
  call void @wait(ptr %thread, i32 4, i32 0)
  %partner = xor i32 %index, %distance
  %theirs = getelementptr float, ptr %floats, i32 %partner
  %other = load float, ptr %theirs
  call void @wait(ptr %thread, i32 4, i32 0)
  ret float %other
}
"""
_CALLS = {
    "read.ptx.sreg.tid.x": "number(ptr %thread, i32 0",
    "read.ptx.sreg.ntid.x": "number(ptr %thread, i32 1",
    "read.ptx.sreg.ctaid.x": "number(ptr %thread, i32 2",
    "barrier.cta.sync.aligned.all": "wait(ptr %thread, i32 3, ",
    "shfl.sync.bfly.f32": "exchange(ptr %thread, ",
}


@cache
def _compiled(kernel, arguments):
    name, lines = kernel.write.__name__, str(_ptx.source(kernel, arguments)).split("\n")
    text = "\n".join(s for s in lines if not (s.startswith("declare") and "nvvm" in s))
    for intrinsic, ours in _CALLS.items():
        text = text.replace(f'"llvm.nvvm.{intrinsic}"(', ours)
    text = text.replace(f'@"{name}"(', f"@{name}(ptr %thread, ") + _RUNTIME
    features = binding.get_host_cpu_features().flatten()
    machine = target_machine.__wrapped__(binding.get_process_triple(), "", features)
    engine = binding.create_mcjit_compiler(optimised(text, machine), machine)
    engine.finalize_object()
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (2 + len(arguments)))
    return engine, kind(engine.get_function_address(name))


def _aligned(array):
    """A copy, between NaNs or wild indices that a stray read would show."""
    array = np.asarray(array)
    raw = np.full(array.nbytes + 256, 255, np.uint8)
    start = 64 + -raw.ctypes.data % 64
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _barrier(count):
    barrier = np.zeros(16, np.int64)
    ctypes.CDLL(None).pthread_barrier_init(barrier.ctypes, None, count)
    return barrier


def run(kernel, arguments, blocks, threads, operands, results, aliases):
    """Stands in for the custom call."""
    _ptx._ptx(kernel, arguments)  # it must also compile for its real target
    _, function = _compiled(kernel, arguments)

    def on_host(*operands):
        operands = [*map(_aligned, operands)]
        outputs = [_aligned(np.full(r.shape, np.nan, r.dtype)) for r in results]
        for operand, output in aliases.items():
            outputs[output] = operands[operand]
        addresses = [array.ctypes.data for array in operands + outputs]
        floats, whole = np.zeros(threads, np.float32), _barrier(threads)
        by_warp = [_barrier(warps.WARP) for _ in range(threads // warps.WARP)]

        def thread(index):
            shared = whole, by_warp[index // warps.WARP], floats
            for block in range(blocks):
                state = np.array(
                    [index, threads, block, *(a.ctypes.data for a in shared)]
                )
                function(state.ctypes.data, *addresses)

        with ThreadPoolExecutor(threads) as pool:
            [*pool.map(thread, range(threads))]
        return outputs

    # As bytes, which the callback's thread cannot narrow to 32 bits.
    raw = [
        jax.ShapeDtypeStruct((r.size * r.dtype.itemsize,), np.uint8) for r in results
    ]

    def on_bytes(*given):
        pairs = zip(given, operands, strict=True)
        outputs = on_host(
            *(np.asarray(g).view(o.dtype).reshape(o.shape) for g, o in pairs)
        )
        return [output.ravel().view(np.uint8) for output in outputs]

    found = jax.pure_callback(
        on_bytes, raw, *(o.ravel().view(np.uint8) for o in operands)
    )
    return [
        f.view(r.dtype).reshape(r.shape) for f, r in zip(found, results, strict=True)
    ]
