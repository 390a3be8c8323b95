"""From the graphs of a population's members to flat tables of bucketed capacity."""

from . import words
from ._capacity import Capacity as Capacity
from ._capacity import Sizes as Sizes
from ._union import Union as Union

__all__ = ["words"]
