"""The XLA back end: each operation of a stage with its three sweeps."""

from ._batch_norm import moments as moments
from ._knockouts import knock_out as knock_out
from ._run import backprop as backprop
from ._run import direct as direct
from ._run import forward as forward
from ._run import needs_tiles as needs_tiles
