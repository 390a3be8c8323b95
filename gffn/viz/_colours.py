"""Colours for kinds of neuron and for numbers."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ..graph import Ragged
from ..intake import as_floats
from ._shapes import GREY, INK, PAPER

# Grey is for inputs. The next six are Okabe and Ito's, for colour-blind readers.
KIND_COLOURS = (
    *(GREY, "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9"),
    *("#6a3d9a", "#999933", "#882255", "#8c613c", INK),
)
# From the most negative value through 0 to the most positive.
WEIGHT_RAMP = ("#1c5a9e", "#6aaed6", "#dcdcdc", "#f08a62", "#b2182b")
VALUE_RAMP = ("#6a2c82", "#b99fcb", "#f7f7f7", "#7cc68d", "#0b5d32")


def _channels(colour: str) -> Float[np.ndarray, " 3"]:
    return np.array([*bytes.fromhex(colour[1:])], float)


def blend(ramp: tuple[str, ...], position: float) -> str:
    """The colour at a position between 0 and 1."""
    stops = np.linspace(0, 1, len(ramp))
    channels = np.transpose([*map(_channels, ramp)])
    return "#" + bytes(round(np.interp(position, stops, c)) for c in channels).hex()


def tint(colour: str) -> str:
    return blend((PAPER, colour), 0.16)


def ink_on(colour: str) -> str:
    return INK if _channels(colour) @ [0.299, 0.587, 0.114] > 135 else PAPER


type Limits = tuple[float, float]


class Quantity(NamedTuple):
    """A number for each vertex or edge, and NaN where there is none."""

    name: str
    values: Float[np.ndarray, " _"]
    has_sign: Bool[np.ndarray, " _"]
    """False where the number is the magnitude of several."""


class Scale(NamedTuple):
    """How the numbers of some marks turn into colours."""

    title: str
    ramp: tuple[str, ...]
    low: float
    high: float
    positions: Float[np.ndarray, " marks"]
    """From 0 at `low` to 1 at `high`."""
    strengths: Float[np.ndarray, " marks"]
    """From 0 for the least magnitude to 1 for the greatest."""

    def colour(self, mark: int, missing: str) -> str:
        position = self.positions[mark]
        return missing if np.isnan(position) else blend(self.ramp, position)


def scale_of(
    quantity: Quantity,
    marks: Ragged,
    ramp: tuple[str, ...],
    limits: Limits | None,
    may_be_log: bool = True,
) -> Scale:
    """Shows signs only if every mark is one number, lest a magnitude pass for one."""
    own = quantity.values[marks.values]
    known = np.isfinite(own)
    if (marks.lengths == 1).all() and quantity.has_sign[marks.values][known].all():
        title, values = quantity.name, np.where(known, own, np.nan)
    else:
        counts = np.bincount(marks.owners, known, len(marks))
        squares = np.bincount(marks.owners, np.where(known, own, 0) ** 2, len(marks))
        title = f"{quantity.name}, magnitude"
        values = np.sqrt(squares / np.where(counts > 0, counts, np.nan))

    if limits is not None:
        return _fixed(title, ramp, values, *_checked(limits))
    nonzero = np.abs(values[np.abs(values) > 0])
    high = float(nonzero.max()) if len(nonzero) else 1.0
    if (values < 0).any():
        share = values / high
        return Scale(title, ramp, -high, high, (1 + share) / 2, np.abs(share))
    low, share = 0.0, values / high
    # Sensitivities span decades; on a linear scale all but the largest would be blank.
    if may_be_log and len(nonzero) and high > 10 * np.median(nonzero):
        title, low = f"{title} (log)", max(float(nonzero.min()), high * 1e-4)
        share = np.log(np.maximum(values, low) / low) / np.log(high / low)
    return Scale(title, ramp[len(ramp) // 2 :], low, high, share, share)


def _checked(limits: Limits) -> list[float]:
    own = as_floats(limits, "A pair of colour limits")
    if own.shape != (2,) or not (np.isfinite(own).all() and own[0] < own[1]):
        raise ValueError(
            f"Colour limits are two finite numbers, the lower first, but got {limits!r}."
        )
    return own.tolist()


def _fixed(
    title: str, ramp: tuple[str, ...], values: np.ndarray, low: float, high: float
) -> Scale:
    """A linear scale, on which 0 and each sign keep their colours."""
    most, values = max(-low, high), np.clip(values, low, high)
    reach = np.linspace(min(low, 0), max(high, 0), 25) / most
    own = tuple(blend(ramp, (1 + at) / 2) for at in reach)
    return Scale(
        title, own, low, high, (values - low) / (high - low), abs(values) / most
    )
