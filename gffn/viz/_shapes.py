"""The shapes of which a picture is made. Lengths are in points, from the top left."""

import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

INK, GREY, LINE, PAPER = "#1f2933", "#5f6b7a", "#9aa5b1", "#ffffff"
FONT, SMALL_FONT = 9.0, 7.5
OPACITY = 0.4
"""Of a ribbon."""


class Box(NamedTuple):
    x: float
    y: float
    """With `x`, the centre."""
    width: float
    height: float
    rounding: float
    fill: str
    stroke: str
    stroke_width: float
    tooltip: str = ""


class Curve(NamedTuple):
    points: Float[np.ndarray, "6 2"]
    """A line, a cubic Bezier curve and a line."""
    colour: str
    width: float


class Ribbon(NamedTuple):
    """A translucent band that is level at both ends."""

    left: float
    right: float
    start: Float[np.ndarray, " 2"]
    """Its top and bottom on the left."""
    stop: Float[np.ndarray, " 2"]
    colour: str


class Label(NamedTuple):
    x: float
    y: float
    """The middle of the line."""
    text: str
    size: float = SMALL_FONT
    colour: str = GREY
    anchor: Literal["start", "middle", "end"] = "middle"

    @property
    def baseline(self) -> float:
        return self.y + 0.35 * self.size


class Scene(NamedTuple):
    """Ribbons and curves lie under boxes, and boxes under labels."""

    width: float
    height: float
    curves: list[Curve]
    boxes: list[Box]
    labels: list[Label]
    ribbons: Sequence[Ribbon] = ()


def printable(name: object, most: int) -> str:
    """At most `most` characters on one line; XML cannot hold control characters."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))
    if len(text) <= most:
        return text
    # Generated names tend to differ at their end.
    tail = most // 3
    return f"{text[: most - tail - 1]}…{text[-tail:]}"


def text_width(text: str, size: float) -> float:
    """A generous estimate, since the reader's font is unknown."""

    def ems(character: str) -> float:
        if character in "MWmw@%…" or unicodedata.east_asian_width(character) in "WF":
            return 1.0
        if character in " .,:;'|()[]fijlrtI":
            return 0.39
        return 0.72 if character.isupper() else 0.64

    return size * sum(map(ems, text))
