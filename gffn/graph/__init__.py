"""The ordered acyclic graph: names, layers, closures and operation counts."""

from ._cost import count_operations as count_operations
from ._graph import Graph as Graph
from ._graph import Name as Name
from ._graph import Names as Names
from ._graph import as_name as as_name
from ._graph import check_ordered as check_ordered
from ._graph import counted as counted
from ._graph import listing as listing
from ._graph import several as several
from ._limits import LIMITS as LIMITS
from ._limits import check_limit as check_limit
from ._ragged import Indices as Indices
from ._ragged import Ragged as Ragged
from ._ragged import digest as digest
from ._ragged import distinct as distinct
from ._ragged import offsets as offsets
from ._ragged import ranges as ranges
from ._ragged import stable_order as stable_order
from ._walks import components as components
from ._walks import depths as depths
from ._walks import reachable as reachable
