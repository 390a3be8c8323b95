"""Changes to the dropout rates."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..graph import Name
from ..intake import as_dict, as_floats
from ..parameters import Structure


def with_dropout(
    structure: Structure, rates: float | Mapping[Name, float]
) -> Structure:
    graph, dropout = structure.blueprint.graph, structure.blueprint.dropout.copy()
    rates = as_dict(rates, "`rates`")
    if isinstance(rates, Mapping):
        given = as_floats([*rates.values()], "`rates`")
        dropout[graph.indices([*rates])] = given
    else:
        hidden = np.setdiff1d(
            np.arange(graph.n_inputs, len(dropout)), graph.output_indices
        )
        if (given := as_floats(rates, "`rates`")).ndim:
            raise ValueError("`rates` must be one rate, or a dict of rates by name.")
        dropout[hidden] = given
    if len(wrong := given[~((given >= 0) & (given < 1))]):
        raise ValueError(
            f"A dropout rate must be at least 0 and below 1, but got {wrong[0]}."
        )
    return structure.with_blueprint(replace(structure.blueprint, dropout=dropout))
