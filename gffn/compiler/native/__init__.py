"""Walks for native code, and their tables."""

from . import tables
from ._cpu import Cpu as Cpu
from ._walk import Walk as Walk
from ._walk import unit_transfers as unit_transfers

__all__ = ["tables"]
