"""A network for a notebook: an SVG picture and the summary."""

from html import escape

from ..network import Network
from ._scene import scene_of
from ._shapes import PAPER, Box, Curve, Label, Scene


def html(net: Network) -> str:
    """A picture of the network with its summary, as a notebook shows it.

    It needs no other package or program, and reads no parameter, so the network may be
    traced, stacked or partitioned.
    """
    picture = _svg(scene_of(net), repr(net))
    summary = f'<pre style="font-size:85%">{escape(net.summary())}</pre>'
    # Without these classes, MathJax 2 and 3 would typeset a name such as `$x$`.
    return f'<div class="tex2jax_ignore mathjax_ignore">{picture}{summary}</div>'


def _svg(scene: Scene, description: str) -> str:
    shapes = [*map(_path, scene.curves), *map(_rect, scene.boxes)]
    # The background keeps the picture legible in a dark theme.
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{scene.width:.0f}pt" '
        f'viewBox="0 0 {scene.width:.1f} {scene.height:.1f}" role="img" '
        f'aria-label="{escape(description)}" font-family="sans-serif" '
        'style="max-width:100%;height:auto">'
        f'<rect width="100%" height="100%" rx="4" fill="{PAPER}"/>'
        f'<g fill="none">{"".join(shapes)}</g>'
        f'<g pointer-events="none">{"".join(map(_text, scene.labels))}</g></svg>'
    )


def _path(curve: Curve) -> str:
    steps = "M{} L{} C{} {} {} L{}".format(
        *(f"{x:.1f},{y:.1f}" for x, y in curve.points)
    )
    return (
        f'<path d="{steps}" stroke="{curve.colour}" stroke-width="{curve.width:.1f}"/>'
    )


def _rect(box: Box) -> str:
    return (
        f'<rect x="{box.x - box.width / 2:.1f}" y="{box.y - box.height / 2:.1f}" '
        f'width="{box.width:.1f}" height="{box.height:.1f}" rx="{box.rounding:g}" '
        f'fill="{box.fill}" stroke="{box.stroke}" stroke-width="{box.stroke_width:g}">'
        f"<title>{escape(box.tooltip)}</title></rect>"
    )


def _text(label: Label) -> str:
    return (
        f'<text x="{label.x:.1f}" y="{label.baseline:.1f}" font-size="{label.size:g}" '
        f'fill="{label.colour}" text-anchor="{label.anchor}">'
        f"{escape(label.text)}</text>"
    )
