"""Pictures of networks and of their training."""

from ._edges import plot_edges as plot_edges
from ._html import html as html
from ._matplotlib import draw as draw
from ._matplotlib import plot_history as plot_history
