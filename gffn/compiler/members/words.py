"""A population's tables as one array of floats that training leaves as it is.

They must be a leaf, or each generation would be traced anew, and `jax.grad` refuses a
leaf of integers. But whatever is done to all floats of a model is then done to them too.
So each integer is a *word* of two bfloat16s, which hold 12 of its bits each and are at
least 2^16. Rounding then undoes any ordinary step, and any decay below a part in 512.

Coarser changes show in the *canary*. It has every mantissa, so no scaling changes a table
and spares it, and it is smaller than the tables, so noise reaches it long before them.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...graph import offsets
from ._capacity import Capacity

DTYPE = np.dtype(jnp.bfloat16)
HALF = 12
LIMIT = 1 << 2 * HALF
_MASK = (1 << HALF) - 1
_LEAST = 0x4780
"""The bits of 2^16."""
CANARY = np.append(32.0 * np.arange(128, 256), [2.0**47, 2.0**47]).astype(DTYPE)
"""Its last floats overflow in any type in which a table would."""
LOUD = 6144.0
"""The magnitude of a stamp's entries, which is as steady."""
SPILL = 16
"""The words past its end that a vector may read of a table."""


class Sections(NamedTuple):
    """The tables in their order, or their lengths, or where they start.

    A member's rows are the inputs and then its units, each after all that it reads.
    """

    canary: Any
    first_units: Any
    """Where each member's units start, and then where the last one's end."""
    live_units: Any
    """How many of them its outputs depend on. These come first."""
    exits: Any
    """For each member, the rows of its outputs."""
    first_edges: Any
    """Where each unit's edges start, and then where the last one's end."""
    kinds: Any
    """For each unit its family, and above that by `HALF` bits its transfer function."""
    levels: Any
    sources: Any
    """For each edge, its source's row."""


def lengths(capacity: Capacity) -> Sections:
    members, (units, edges, *_) = capacity.n_members, capacity.sizes
    by_member = members + 1, members, members * capacity.n_outputs
    return Sections(
        len(CANARY) // 2, *by_member, units + 1, units, units, edges + SPILL
    )


def starts(capacity: Capacity) -> Sections:
    return Sections(*offsets(lengths(capacity))[:-1].tolist())


def encoded(numbers: np.ndarray) -> np.ndarray:
    """The last axis doubles in length."""
    bits = np.right_shift(numbers, HALF, dtype=np.int32, casting="unsafe")
    bits *= (1 << 16) - (1 << HALF)  # so as to move the upper half up to bit 16
    bits += numbers
    bits += _LEAST << 16 | _LEAST
    return bits.view(DTYPE)


def with_canary(numbers: np.ndarray) -> np.ndarray:
    """All sections, encoded."""
    floats = encoded(numbers)
    floats[..., : len(CANARY)] = CANARY
    return floats


def decoded[Bits](bits: Bits) -> Bits:
    """Words from 32-bit integers, of any library. Whatever these are, they stay below
    `LIMIT`.
    """
    own: Any = bits
    return ((own - _LEAST) & _MASK) | ((((own >> 16) - _LEAST) & _MASK) << HALF)


def halves[Word](word: Word) -> tuple[Word, Word]:
    own: Any = word
    return own & _MASK, own >> HALF
