"""Walks on NVIDIA's GPUs."""

from ._sweeps import backprop as backprop
from ._sweeps import direct as direct
from ._sweeps import forward as forward
