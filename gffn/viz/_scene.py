"""Turns a network into shapes, for matplotlib and SVG alike."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

import numpy as np

from ..compiler import Blueprint
from ..graph import Name, Ragged, listing
from ..network import Network, require_network
from ._colours import (
    KIND_COLOURS,
    VALUE_RAMP,
    WEIGHT_RAMP,
    Limits,
    Scale,
    ink_on,
    scale_of,
    tint,
)
from ._diagram import Diagram, View, diagram_of
from ._flow import flow_of
from ._flow_scene import flow_scene
from ._layout import Placement, lay_out
from ._legend import colour_bar, swatch, with_legend
from ._measures import Titles, edge_weights, kinds_of, node_shares, node_values
from ._shapes import (
    FONT,
    INK,
    LINE,
    PAPER,
    SMALL_FONT,
    Box,
    Curve,
    Label,
    Scene,
    text_width,
)

_MARGIN, _LINE_HEIGHT, _WIDEST_LINK = 10.0, 11.0, 9.0
_OUTLINE, _OUTPUT_OUTLINE = 1.0, 2.4
_HALO = "#ffe58a"


def scene_of(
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
) -> Scene:
    """Takes the arguments of `draw`. Only `weights` and flows read the parameters."""
    require_network(net)
    if view not in get_args(View):
        raise ValueError(
            f"`view` must be 'auto', 'nodes', 'layers' or 'flow', but got {view!r}."
        )
    blueprint, names = net.structure.blueprint, Titles(net.graph, labels)
    if view == "flow":
        if values is None or weights or around is not None:
            raise TypeError(
                'The view "flow" needs `values`, such as `gffn.attribute(net, xs)`, and '
                "takes neither `weights` nor `around`."
            )
        shares = node_shares(net.graph, values)
        flow = flow_of(
            net.graph, abs(shares.values), abs(edge_weights(net).values), top
        )
        items = Ragged(np.arange(len(flow.vertices) + 1), flow.vertices)
        fills = scale_of(shares, items, VALUE_RAMP, value_limits, may_be_log=False)
        return flow_scene(net.graph, flow, shares, fills, names)
    titles, kind = kinds_of(blueprint)
    numbers = None if values is None else node_values(net.graph, values)
    importance = None if numbers is None else np.abs(numbers.values)
    diagram = diagram_of(net.graph, kind, view, around, radius, importance)
    members, (source, target, edges) = diagram.members, diagram.edges
    fills = (
        None
        if numbers is None
        else scale_of(numbers, members, VALUE_RAMP, value_limits)
    )
    strokes = (
        scale_of(edge_weights(net), edges, WEIGHT_RAMP, weight_limits)
        if weights
        else None
    )

    texts = [_lines(blueprint, diagram, names, item) for item in range(len(members))]
    sizes = np.array([*map(_size, texts)])
    is_merged = bool((members.lengths > 1).any())
    if diagram.headings:
        sizes[:, 0] = np.maximum(sizes[:, 0], 60)
        sizes[:, 1] += 70 * np.sqrt((members.lengths - 1) / members.lengths.max())
    layout = lay_out(diagram.column, sizes, source, target, is_merged * _WIDEST_LINK)
    corner = _MARGIN + np.array([0, 2 * _LINE_HEIGHT * bool(diagram.headings)])
    centres, curves = layout.centres + corner, _curves(layout, corner, edges, strokes)

    boxes, words, first = [], [], members.values[members.starts[:-1]]
    is_output = np.isin(first, net.graph.output_indices)
    for item, ((x, y), (width, height)) in enumerate(zip(centres, sizes, strict=True)):
        own, colour = members[item], KIND_COLOURS[kind[first[item]]]
        fill = tint(colour) if fills is None else fills.colour(item, PAPER)
        rounding = 2.0 if first[item] < net.graph.n_inputs else 10.0
        if np.isin(own, diagram.centres).any():
            halo = width + 8, height + 8, rounding + 4
            boxes.append(Box(x, y, *halo, _HALO, _HALO, 0))
        outline = _OUTPUT_OUTLINE if is_output[item] else _OUTLINE
        tooltip = f"{titles[kind[first[item]]]}: {listing(net.graph.named(own), 5)}"
        boxes.append(Box(x, y, width, height, rounding, fill, colour, outline, tooltip))
        top = y - _LINE_HEIGHT * (len(texts[item]) - 1) / 2
        for row, (text, size) in enumerate(texts[item]):
            words.append(Label(x, top + row * _LINE_HEIGHT, text, size, ink_on(fill)))
    for column, heading in enumerate(diagram.headings):
        x = centres[np.argmax(diagram.column == column), 0]
        words.append(Label(x, _MARGIN + _LINE_HEIGHT / 2, heading))

    ends = np.concatenate([centres + sizes / 2, *(curve.points for curve in curves)])
    width, height = ends.max(0) + _MARGIN
    entries = [
        swatch(titles[k], PAPER if fills else tint(KIND_COLOURS[k]), KIND_COLOURS[k], 1)
        for k in np.unique(kind[first])
    ]
    entries += [swatch("output", PAPER, INK, _OUTPUT_OUTLINE)] * bool(is_output.any())
    entries += [colour_bar(scale) for scale in (strokes, fills) if scale is not None]
    if (most := edges.lengths.max(initial=0)) > 1:
        entries.append([f"wider lines hold more edges, up to {most:,} for one pair"])
    return with_legend(Scene(width, height, curves, boxes, words), entries, _MARGIN)


def _lines(
    blueprint: Blueprint, diagram: Diagram, names: Titles, item: int
) -> list[tuple[str, float]]:
    """The text of an item's box, with each line's font size."""
    graph, own = diagram.graph, diagram.members[item]
    if len(own) == 1:
        lines, shape = names.lines(own[0], 26), blueprint.shape_at(own[0])
        details = [] if shape == (1,) else ["size " + "\u00d7".join(map(str, shape))]
    else:
        noun = "inputs" if own[0] < graph.n_inputs else "nodes"
        lines = [f"{len(own):,} {noun if diagram.headings else 'more'}"]
        units, edges = blueprint.sizes[own].sum(), graph.sources.lengths[own].sum()
        details = [f"{units:,} units"] * bool(units > len(own))
        details += [f"{edges:,} edges in"] * bool(edges and diagram.headings)
    return [(line, FONT) for line in lines] + [(line, SMALL_FONT) for line in details]


def _size(lines: list[tuple[str, float]]) -> tuple[float, float]:
    height = 9 + _LINE_HEIGHT * len(lines)
    return max(height, 12 + max(text_width(*line) for line in lines)), height


def _curves(
    layout: Placement, corner: np.ndarray, edges: Ragged, scale: Scale | None
) -> list[Curve]:
    """A hop takes a weight's colour only where it belongs to one link alone."""
    links, counts = layout.links, edges.lengths
    if (counts > 1).any():
        load = links.sum(counts[links.values])
        widths = 0.7 + (_WIDEST_LINK - 0.7) * np.sqrt((load - 1) / load.max())
    else:
        widths = np.full(len(links), np.clip(12 / np.sqrt(len(links) + 1), 0.4, 1.1))
    colours, strengths = [LINE] * len(links), np.zeros(len(links))
    if scale is not None:
        for hop in np.flatnonzero(links.lengths == 1):
            colours[hop] = scale.colour(links[hop][0], LINE)
            strengths[hop] = np.nan_to_num(scale.strengths[links[hop][0]])
        widths = widths + 1.6 * strengths * (counts.max(initial=0) == 1)
    return [
        Curve(layout.paths[hop] + corner, colours[hop], widths.item(hop))
        for hop in np.argsort(strengths, kind="stable")
    ]
