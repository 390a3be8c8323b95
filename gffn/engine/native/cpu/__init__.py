"""Walks on CPUs."""

from ._banded import Banded as Banded
from ._batch_sweeps import BatchWalker as BatchWalker
from ._compile import is_available as is_available
from ._launch import Launch as Launch
from ._launch import Shapes as Shapes
from ._stage import backprop as backprop
from ._stage import direct as direct
from ._sweeps import Port as Port
from ._sweeps import Walker as Walker
