"""The sweeps of a population, whose tables are operands."""

from ._route import MemberRoute as MemberRoute
from ._sweeps import sweep as sweep
from ._xla import decoded as decoded
