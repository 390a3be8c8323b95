"""Runs a plan: each operation with its three sweeps, registered with JAX."""

from ._jaxprs import contents as contents
from ._jaxprs import fingerprint as fingerprint
from ._planning import jet_channels as jet_channels
from ._planning import plan_for as plan_for
from ._point import Point as Point
from ._point import with_baseline as with_baseline
from ._primitive import backprop as backprop
from ._primitive import default_device as default_device
from ._primitive import direct as direct
from ._primitive import evaluate as evaluate
from ._primitive import evaluate_on_batch as evaluate_on_batch
from ._primitive import knock_out as knock_out
from ._primitive import linearise as linearise
from ._primitive import matmul_precision as matmul_precision
from ._primitive import planning_for as planning_for
from ._replay import Replay as Replay
from ._replay import is_replayable as is_replayable
from ._replay import padded as padded
from ._replay import roomy as roomy
from ._replay import values_and_totals as values_and_totals
from ._route import Route as Route
from ._route import route as route
from ._varying import varying_like as varying_like
from .members import MemberRoute as MemberRoute
from .members import decoded as decoded
