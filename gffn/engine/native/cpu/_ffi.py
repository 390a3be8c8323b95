"""What the machine code knows of XLA's foreign function interface, `c_api.h`."""

import ctypes
import re
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from .._code import Buffer, Code
from .._values import Number, Value, type_of

VERSION = 0, 6
METADATA_EXTENSION, RESOURCE_EXHAUSTED = 1, 8

STRUCTS: dict[str, Any] = {}
"""By their names after `XLA_FFI_`, each as far as its last field that is used."""


def _struct(name: str, /, **fields: Any) -> Any:
    STRUCTS[name] = type(name, (ctypes.Structure,), {"_fields_": [*fields.items()]})
    return STRUCTS[name]


def _declare(name: str, /, **fields: Any) -> Any:
    """With the head that most of them have."""
    return _struct(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


_version = _declare("Api_Version", major_version=c_int32, minor_version=c_int32)
_struct(
    "Metadata",
    struct_size=c_size_t,
    api_version=_version,
    traits=c_int32,
    state_type_id=c_int64,
)
_extension = _struct(
    "InternalExtension",
    struct_size=c_size_t,
    type=c_int32,
    next=c_void_p,
)
_struct("Metadata_Extension", extension_base=_extension, metadata=c_void_p)
_declare("Buffer", dtype=c_int32, data=c_void_p, rank=c_int64, dims=c_void_p)
_declare(
    "CallFrame",
    api=c_void_p,
    ctx=c_void_p,
    stage=c_int32,
    args=_declare("Args", size=c_int64, types=c_void_p, args=c_void_p),
    rets=_declare("Rets", size=c_int64, types=c_void_p, rets=c_void_p),
)
_declare("Error_Create_Args", message=c_void_p, errc=c_int32)
_declare("Error_Destroy_Args", error=c_void_p)
_declare("ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p)
_declare("ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p)
_FUNCTIONS = """Error_Create Error_GetDetails Error_Destroy Handler_Register Stream_Get
Type_Register InvokeContext_Get State_Set State_Get DeviceMemory_Allocate
DeviceMemory_Free ThreadPool_Schedule ThreadPool_NumThreads"""
_declare(
    "Api",
    api_version=_version,
    internal_api=c_void_p,
    **{f"XLA_FFI_{name}": c_void_p for name in _FUNCTIONS.split()},
)


def header() -> str:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()


def installed_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M..OR (\d+)", header())))


class Struct:
    """One at an address. Fields are integers, and those of inner structs have a dot."""

    def __init__(self, layout: Any, address: Value):
        self.layout, self.address, self.code = layout, address, address.builder

    @staticmethod
    def at(name: str, address: Value) -> Struct:
        return Struct(STRUCTS[name], address)

    @staticmethod
    def new(code: Code, layout: Any) -> Struct:
        """On the stack."""
        words = ir.Constant(type_of(np.int32), ctypes.sizeof(layout) // 8)
        with code.goto_entry_block():
            memory = code.alloca(type_of(np.int64), words)
        return Struct(layout, Buffer(code, memory, np.dtype(np.int64)).address)

    def field(self, path: str) -> Buffer:
        layout, offset = self.layout, 0
        for name in path.split("."):
            offset += getattr(layout, name).offset
            layout = dict(layout._fields_)[name]
        return self.code.at(self.address + offset, f"i{ctypes.sizeof(layout)}")

    def __getitem__(self, path: str) -> Value:
        return self.field(path).load()

    def __setitem__(self, path: str, value: Number) -> None:
        self.field(path)[0] = value

    def update(self, **fields: Number) -> None:
        for name, value in fields.items():
            self[name] = value


def call_at(address: Value, *arguments: Value) -> Value:
    """Calls a function of addresses and 64-bit integers."""
    code, word = address.builder, type_of(np.int64)
    kind = ir.FunctionType(word, [word] * len(arguments))
    function = code.inttoptr(address.ir, kind.as_pointer())
    return address.holding(code.call(function, [a.ir for a in arguments]))


def call_api(frame: Struct, name: str, **fields: Number) -> Value:
    """Gives the address of an error, or 0."""
    arguments = Struct.new(frame.code, STRUCTS[f"{name}_Args"])
    size = ctypes.sizeof(arguments.layout)
    arguments.update(struct_size=size, extension_start=0, **fields)
    return call_at(Struct.at("Api", frame["api"])[f"XLA_FFI_{name}"], arguments.address)


def buffer_of(frame: Struct, side: str, index: int) -> tuple[Value, Value, Value]:
    """The address and the two dimensions of one of the `"args"` or `"rets"`."""
    code = frame.code
    own = Struct.at("Buffer", code.at(frame[f"{side}.{side}"], np.int64)[index])
    dims = code.at(own["dims"], np.int64)
    return own["data"], dims[0], dims[1]
