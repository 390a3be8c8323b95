"""Files: edge lists and their cleaning, NetworkX, evolved networks, saved models."""

from ._read_edges import read_edges as read_edges
