"""The modules that users hold, and their data and results by name."""

from ._data import as_inputs as as_inputs
from ._data import has_columns as has_columns
from ._data import read_inputs as read_inputs
from ._data import read_outputs as read_outputs
from ._data import read_rows as read_rows
from ._data import read_weights as read_weights
from ._data import unit_labels as unit_labels
from ._evaluate import point_of as point_of
from ._evaluate import result_dtype as result_dtype
from ._evaluate import values_at as values_at
from ._inference import Inference as Inference
from ._network import Network as Network
from ._node_arrays import NodeArrays as NodeArrays
from ._node_arrays import by_node as by_node
from ._node_arrays import count_node_arrays as count_node_arrays
from ._node_arrays import cut as cut
from ._node_arrays import is_by_node as is_by_node
from ._node_arrays import is_network as is_network
from ._node_arrays import map_networks as map_networks
from ._node_arrays import packed as packed
from ._node_arrays import shapes_in as shapes_in
from ._node_arrays import sketch_by_node as sketch_by_node
from ._parse import as_neuron as as_neuron
from ._parse import as_shape as as_shape
from ._values import NodeValues as NodeValues
