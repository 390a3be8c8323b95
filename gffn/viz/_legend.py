"""The key under a picture."""

from collections.abc import Sequence

import numpy as np

from ._colours import Scale, blend
from ._shapes import SMALL_FONT, Box, Label, Scene, printable, text_width

_LEAST_WIDTH, _ROW, _SPACING = 330.0, 16.0, 14.0
_BAR_CELLS, _BAR_CELL = 24, 2.5

Entry = list[Box | str]
"""Shapes and words, side by side. A box's centre is ignored."""


def swatch(title: str, fill: str, stroke: str, stroke_width: float) -> Entry:
    return [Box(0, 0, 9, 9, 3, fill, stroke, stroke_width), printable(title, 40)]


def colour_bar(scale: Scale) -> Entry:
    colours = [blend(scale.ramp, at) for at in np.linspace(0, 1, _BAR_CELLS)]
    cells = [Box(0, 0, _BAR_CELL, 7, 0, colour, colour, 0.4) for colour in colours]
    return [f"{scale.title}:  {scale.low:.2g}", *cells, f"{scale.high:.2g}"]


def _width(part: Box | str) -> float:
    return part.width if isinstance(part, Box) else text_width(part, SMALL_FONT) + 6


def with_legend(scene: Scene, entries: Sequence[Entry], margin: float) -> Scene:
    """Adds the entries below the scene, wrapped like words."""
    boxes, labels, width = [*scene.boxes], [*scene.labels], scene.width
    x, y = margin, scene.height + _ROW / 2
    for entry in entries:
        end = x + sum(map(_width, entry)) + margin
        if x > margin and end > max(scene.width, _LEAST_WIDTH):
            x, y = margin, y + _ROW
        for part in entry:
            if isinstance(part, Box):
                boxes.append(part._replace(x=x + part.width / 2, y=y))
            else:
                labels.append(Label(x + 4, y, part, anchor="start"))
            x += _width(part)
        x, width = x + _SPACING, max(width, x + margin)
    height = y + _ROW / 2 + margin / 2
    return scene._replace(width=width, height=height, boxes=boxes, labels=labels)
