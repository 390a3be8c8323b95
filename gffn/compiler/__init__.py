"""From a declared graph to a plan: inline, lay out, group and schedule, in NumPy."""

from ._atoms import Atoms as Atoms
from ._blocks import find_blocks as find_blocks
from ._blueprint import Blueprint as Blueprint
from ._circuit import Circuit as Circuit
from ._circuit import Column as Column
from ._circuit import TransferGroup as TransferGroup
from ._devices import DEVICES as DEVICES
from ._devices import Device as Device
from ._kinds import Classified as Classified
from ._kinds import Family as Family
from ._kinds import General as General
from ._kinds import Kind as Kind
from ._kinds import Routing as Routing
from ._kinds import check_shape as check_shape
from ._kinds import classify as classify
from ._layout import Field as Field
from ._layout import Layout as Layout
from ._layout import in_each_row as in_each_row
from ._pipeline import circuit_of as circuit_of
from ._pipeline import plan_of as plan_of
from ._schedule import Plan as Plan
from ._skeleton import Skeleton as Skeleton
