"""Stages for XLA: few, large operations, each with its index tables."""

from ._describe import describe as describe
from ._schedule import is_product as is_product
from ._schedule import stages_of as stages_of
from ._stage import Stage as Stage
from ._steps import PAD as PAD
from ._steps import Block as Block
from ._steps import Finish as Finish
from ._steps import Index as Index
from ._steps import Mapped as Mapped
from ._steps import Sparse as Sparse
from ._steps import Step as Step
from ._steps import Tables as Tables
from ._steps import Window as Window
from ._tuning import TUNINGS as TUNINGS
from ._tuning import Tuning as Tuning
