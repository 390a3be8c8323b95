"""Optax loops and Levenberg-Marquardt."""

from ._edge_gradients import edge_gradients as edge_gradients
from ._fit import fit as fit
from ._group_lasso import group_lasso as group_lasso
from ._levenberg_marquardt import LevenbergMarquardt as LevenbergMarquardt
from ._optimiser_state import carry_state as carry_state
from ._result import FitResult as FitResult
from ._result import History as History
from ._result import Stop as Stop
from ._uncertainty import uncertainty as uncertainty
