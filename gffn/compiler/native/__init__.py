"""Walks for native code, and their tables for each kind of processor."""

from . import _warps as warps
from . import tables
from ._cpu import Cpu as Cpu
from ._walk import Walk as Walk
from ._walk import unit_transfers as unit_transfers
from ._warps import Gpu as Gpu

__all__ = ["tables", "warps"]
