"""The native back end: machine code that LLVM makes of the neurons' own rules."""

from ._gpu import backprop as backprop
from ._gpu import direct as direct
from ._gpu import forward as forward
from ._rules import walkable as walkable
