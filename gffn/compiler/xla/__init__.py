"""Stages for XLA: operations with index tables, and the order of their steps."""

from ._describe import describe as describe
from ._plan import PAD as PAD
from ._plan import Block as Block
from ._plan import Finish as Finish
from ._plan import Index as Index
from ._plan import Mapped as Mapped
from ._plan import Pass as Pass
from ._plan import Pull as Pull
from ._plan import Sparse as Sparse
from ._plan import Stage as Stage
from ._plan import Step as Step
from ._plan import Task as Task
from ._plan import Window as Window
from ._schedule import is_product as is_product
from ._schedule import stages_of as stages_of
from ._tuning import TUNINGS as TUNINGS
from ._tuning import Tuning as Tuning
