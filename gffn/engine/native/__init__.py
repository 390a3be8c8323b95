"""The native back end: machine code that LLVM makes of the neurons' own rules."""

from . import cpu
from ._jets import CHANNELS as CHANNELS
from ._rules import has_native_band as has_native_band
from ._rules import walkable as walkable

__all__ = ["cpu"]
