"""Many networks of any topologies, as one module."""

from ._graphs import Graphs as Graphs
from ._population import Population as Population
from ._roster import blaming_member as blaming_member
from ._stack import Stack as Stack
