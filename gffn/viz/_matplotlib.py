"""Figures of a network and of a training history. matplotlib is imported on use."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import PatchCollection, PathCollection
lazy from matplotlib.patches import FancyBboxPatch
lazy from matplotlib.path import Path

from ..graph import Name
from ..network import Network
from ._colours import Limits
from ._diagram import View
from ._scene import scene_of
from ._shapes import OPACITY, Ribbon, Scene

_POINTS_PER_INCH, _LARGEST_INCHES = 72, 40
_ALIGNMENTS = {"start": "left", "middle": "center", "end": "right"}


def pyplot() -> Any:
    try:
        return plt
    except ImportError as error:
        raise ImportError(
            "Drawing needs matplotlib, which is gffn's extra `plot`. Install it with "
            "`pip install matplotlib`."
        ) from error


def draw(
    net: Network,
    *,
    weights: bool = False,
    values: Mapping[Any, Any] | None = None,
    view: View = "auto",
    around: Name | Iterable[Name] | None = None,
    radius: int = 1,
    top: int = 6,
    labels: Mapping[Any, Any] | None = None,
    value_limits: Limits | None = None,
    weight_limits: Limits | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws a network with matplotlib, layer by layer from left to right.

    The edges that leave a node and skip a layer share a line until they part.

    **Arguments:**

    - `weights`: whether to colour the edges by weight.
    - `values`: numbers by name that colour the nodes, such as `net.node_outputs(x)`
      or `gffn.sensitivities(net, x)`. Several for one node give their root mean square.
    - `view`: `"nodes"` for a box for each node, `"layers"` for one for each kind in
      each layer, or `"auto"` for nodes as long as they stay legible. `"flow"` shows the
      strongest nodes of each layer, as wide as their `values` from `gffn.attribute`.
    - `around`: names of nodes, to draw only their neighbourhood.
    - `radius`: how many edges that reaches, towards the inputs and the outputs.
    - `top`: how many nodes of each layer a flow shows.
    - `labels`: text by name, to show in place of the names.
    - `value_limits`, `weight_limits`: the numbers at the two ends of a colour scale.
    - `ax`: where to draw; by default in a new figure of the picture's size.

    **Returns:** the axes. `ax.figure.savefig(path)` writes the picture to a file.
    """
    scene = scene_of(
        net,
        weights=weights,
        values=values,
        view=view,
        around=around,
        radius=radius,
        top=top,
        labels=labels,
        value_limits=value_limits,
        weight_limits=weight_limits,
    )
    if ax is None:
        inches = np.array([scene.width, scene.height]) / _POINTS_PER_INCH
        figure = pyplot().figure(
            figsize=inches * min(1, _LARGEST_INCHES / inches.max())
        )
        return _paint(scene, figure.add_axes((0, 0, 1, 1)))
    return _paint(scene, ax)


def _paint(scene: Scene, ax: Axes) -> Axes:
    ax.set(xlim=(0, scene.width), ylim=(scene.height, 0), aspect="equal")
    ax.set_axis_off()
    # Fonts and line widths do not follow the axes' scale by themselves.
    ax.apply_aspect()
    zoom = ax.bbox.width / ax.figure.dpi * _POINTS_PER_INCH / scene.width

    codes = [Path.MOVETO, Path.LINETO, *[Path.CURVE4] * 3, Path.LINETO]
    curves = PathCollection(
        [Path(curve.points, codes) for curve in scene.curves],
        facecolors="none",
        edgecolors=[curve.colour for curve in scene.curves],
        linewidths=[zoom * curve.width for curve in scene.curves],
    )
    boxes = [
        FancyBboxPatch(
            (box.x - box.width / 2, box.y - box.height / 2),
            box.width,
            box.height,
            f"round,pad=0,rounding_size={box.rounding}",
            facecolor=box.fill,
            edgecolor=box.stroke,
            linewidth=zoom * box.stroke_width,
        )
        for box in scene.boxes
    ]
    ribbons = PathCollection(
        [*map(_outline, scene.ribbons)],
        facecolors=[ribbon.colour for ribbon in scene.ribbons],
        linewidths=0,
        alpha=OPACITY,
        snap=False,
    )
    ax.add_collection(ribbons, autolim=False)
    ax.add_collection(curves, autolim=False)
    ax.add_collection(PatchCollection(boxes, match_original=True), autolim=False)
    for label in scene.labels:
        ax.text(
            label.x,
            label.baseline,
            label.text,
            fontsize=zoom * label.size,
            color=label.colour,
            horizontalalignment=_ALIGNMENTS[label.anchor],
            parse_math=False,
            usetex=False,
        )
    return ax


def _outline(ribbon: Ribbon) -> Path:
    middle, curve = (ribbon.left + ribbon.right) / 2, [Path.CURVE4] * 3
    xs = [ribbon.left, middle, middle, ribbon.right]
    ys = np.repeat([ribbon.start[0], *ribbon.stop, ribbon.start[1]], 2)
    points = np.stack([xs + xs[::-1], ys], 1)
    return Path(points, [Path.MOVETO, *curve, Path.LINETO, *curve])


def plot_history(
    history: Any, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plots the losses of `gffn.fit(...).history`, and marks the best validation loss.

    The scale is logarithmic unless a loss is negative or all are zero.

    **Arguments:**

    - `label`: names the run, so that several can share one plot.
    - `ax`: where to plot; by default in a new figure.

    **Returns:** the axes.
    """
    if not (hasattr(history, "loss") and hasattr(history, "validation_loss")):
        raise TypeError(
            "Expected a history with `loss` and `validation_loss`, such as "
            f"`gffn.fit(...).history`, but got {type(history).__name__}."
        )
    axes = ax or pyplot().subplots(figsize=(5, 3), layout="constrained")[1]
    for part, losses in (
        ("training", history.loss),
        ("validation", history.validation_loss),
    ):
        if losses is None:
            continue
        losses, is_validation = np.asarray(losses, float), part == "validation"
        finite = np.flatnonzero(np.isfinite(losses))
        best = [int(finite[losses[finite].argmin()])] if len(finite) else []
        axes.plot(
            np.arange(1, len(losses) + 1),
            losses,
            "--" if is_validation else "-",
            color=axes.lines[-1].get_color() if is_validation and label else None,
            marker="o" if is_validation or len(losses) == 1 else "",
            markevery=best,
            label=f"{label}, {part}" if label and is_validation else label or part,
        )
    shown = np.concatenate([np.asarray(line.get_ydata(), float) for line in axes.lines])
    is_logarithmic = (shown > 0).any() and not (shown < 0).any()
    axes.set(
        xlabel="epoch", ylabel="loss", yscale="log" if is_logarithmic else "linear"
    )
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    return axes
