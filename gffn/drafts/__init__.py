"""From a declaration or an edit to a structure and its first values."""

from ._batch_norm import with_batch_norm as with_batch_norm
from ._correspondence import correspondence as correspondence
from ._declare import Declaration as Declaration
from ._declare import Draft as Draft
from ._declare import Neuron as Neuron
from ._declare import blaming as blaming
from ._declare import classified as classified
from ._declare import declare as declare
from ._declare import refill as refill
from ._dropout import with_dropout as with_dropout
from ._edits import add as add
from ._edits import give_weights as give_weights
from ._edits import prune as prune
from ._edits import remove as remove
from ._edits import with_outputs as with_outputs
from ._initialise import initial_columns as initial_columns
from ._probes import RUN_ONCE as RUN_ONCE
from ._probes import is_elementwise as is_elementwise
from ._rewire import rewire as rewire
