"""Compiles a kernel for this processor, and has XLA call it."""

import ctypes
import math
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from llvmlite import ir
lazy from llvmlite import binding

from ....graph import digest
from .._code import Buffer, Code
from .._llvm import optimised, target_machine
from .._members import over_members
from .._values import Value, where
from . import _ffi, _threads
from ._custom_call import custom_call
from ._threads import Needs, address_of, call_named, define, finish


class Job(NamedTuple):
    """What a kernel's code knows of its share of a call. Addresses are in bytes."""

    code: Code
    buffers: dict[str, Buffer]
    """The member's operands and results."""
    parts: Value
    member: Value
    """Its number in a population."""


class Kernel(NamedTuple):
    """`run(job, part, scratch, sums, settings)` writes the code for some tiles, and
    `collect(job, sums, stride, settings)` that which follows a member's last.
    """

    run: Callable[..., None]
    collect: Callable[..., None] | None
    settings: Any
    library: str
    """The source of functions that it shares with other kernels."""


type Signature = tuple[tuple[str, np.dtype], ...]


class Target(NamedTuple):
    triple: str
    processor: str
    features: str

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx2" in features else 16


@cache
def host() -> Target:
    features = binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)


@cache
def is_available() -> bool:
    """Whether this process can run native code. If not, XLA does all the work."""
    try:
        if os.name != "posix":
            raise OSError("it needs Linux or macOS")
        if (version := _ffi.installed_version()) != _ffi.VERSION:
            raise OSError(f"it does not know version {version} of XLA's FFI")
        binding.check_jit_execution()
    except OSError as error:
        warnings.warn(
            f"gffn's native code is off, so irregular graphs run slower: {error}.",
            stacklevel=1,
        )
        return False
    return True


def source(kernel: Kernel, operands: Signature, results: Signature) -> ir.Module:
    module = ir.Module()
    for name, count, write in ("run", 6, kernel.run), ("collect", 5, kernel.collect):
        code, (address, member, parts, *others) = define(module, name, count)
        frame, buffers = _ffi.Struct.at("CallFrame", address), {}
        needs = code.at(_ffi.buffer_of(frame, "args", 0)[0], np.int32)
        inner = needs[Needs._fields.index("members")].astype(np.int64)
        for side, signature in ("args", operands), ("rets", results):
            for index, (own, dtype) in enumerate(signature):
                data, members, size = _ffi.buffer_of(frame, side, index)
                offset = where(members > 1, member // inner * size, 0)
                buffers[own] = code.at(data + offset * dtype.itemsize, dtype)
        if write is not None:
            write(Job(code, buffers, parts, member % inner), *others, kernel.settings)
        finish(code)
        code.function.linkage = "internal"
    code, (address,) = define(module, "handler", 1)
    own = (address_of(code, name) for name in ("run", "collect"))
    finish(code, call_named(code, "dispatch", address, *own))
    return module


_lock = threading.Lock()


@cache
def _engine(target: Target) -> binding.ExecutionEngine:
    """Holds all machine code until the process ends, as XLA's table of handlers does."""
    machine = target_machine(*target)
    runtime = optimised(str(_threads.source()), machine)
    return binding.create_mcjit_compiler(runtime, machine)


@cache
def _load(text: str, target: Target) -> None:
    _engine(target).add_module(optimised(text, target_machine(*target)))
    _engine(target).finalize_object()


@cache
def _register(name: str, target: Target) -> None:
    handler = ctypes.CFUNCTYPE(None)(_engine(target).get_function_address(name))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), "cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(name)


@lru_cache(maxsize=1024)
def _handler(
    kernel: Kernel, operands: Signature, results: Signature, target: Target
) -> str:
    """The name under which XLA finds it. As a digest of the code, it means the same in
    any process that loads a program from JAX's persistent cache.
    """
    text = str(source(kernel, operands, results))
    name = f"gffn_{digest(text, target).hex()[:32]}"
    with _lock:
        _load(kernel.library, target)
        _load(text.replace('@"handler"', f"@{name}"), target)
        _register(name, target)
    return name


def launch(
    kernel: Kernel,
    target: Target,
    needs: Needs | Array,
    operands: Mapping[str, Array | np.ndarray],
    results: Mapping[str, jax.ShapeDtypeStruct],
) -> dict[str, Array]:
    counts = needs.table() if isinstance(needs, Needs) else needs
    operands = {"needs": counts, **operands}
    signatures = (
        tuple((name, np.dtype(a.dtype)) for name, a in own.items())
        for own in (operands, results)
    )
    name = _handler(kernel, *signatures, target)

    def on_members(arrays: list[Array]) -> list[Array]:
        lengths = {len(array) for array in arrays}
        members = 0 if 0 in lengths else max(lengths)
        shapes = [
            jax.ShapeDtypeStruct((members, r.size), r.dtype) for r in results.values()
        ]
        if not members:
            return [jax.numpy.zeros_like(shape) for shape in shapes]
        flat = (
            array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays
        )
        return custom_call(name, [*flat], shapes)

    found = over_members(on_members, [*operands.values()])
    return {
        k: a.reshape(r.shape) for (k, r), a in zip(results.items(), found, strict=True)
    }
