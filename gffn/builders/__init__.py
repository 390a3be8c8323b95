"""Functions that make a network from other things."""

from ._free_and_shared import free as free
from ._free_and_shared import share as share
from ._from_data import init_from_data as init_from_data
from ._from_edges import HIDDEN as HIDDEN
from ._from_edges import OUTPUT as OUTPUT
from ._from_edges import from_edges as from_edges
from ._heads import add_heads as add_heads
from ._mlp import mlp as mlp
from ._refine import refine as refine
from ._unroll import unroll as unroll
