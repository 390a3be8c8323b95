"""From what a file holds to a network, in bulk."""

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from ..drafts import Declaration, declare
from ..graph import Indices
from ..network import Network


def assemble(
    declaration: Declaration,
    values: Float[np.ndarray, " full"],
    dtype: DTypeLike | None,
    sharing: tuple[Indices, Indices] | None = None,
) -> Network:
    """`sharing` has, for each value, a label that tied ones share, and its group."""
    draft = declare(declaration)
    positions = np.arange(draft.blueprint.n_params())
    if values.shape != positions.shape:
        raise ValueError(
            f"It has {values.size:,} parameters, but its neurons call for "
            f"{len(positions):,}."
        )
    draft.give(positions, values)
    if sharing is not None and len(positions):
        draft.sharing.append((positions, *sharing))
    return Network.of_draft(draft, dtype, None)
