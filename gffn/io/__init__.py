"""Files: edge lists, NetworkX, evolved networks, saved models."""

from ._from_networkx import from_networkx as from_networkx
from ._genomes import from_genomes as from_genomes
from ._genomes import write_genomes as write_genomes
from ._read_edges import FORMATS as FORMATS
from ._read_edges import read_edges as read_edges
from ._read_neat import read_neat as read_neat
from ._save import load as load
from ._save import save as save
from ._to_networkx import to_networkx as to_networkx
from ._wann import read_wann as read_wann
from ._write_neat import write_neat as write_neat
