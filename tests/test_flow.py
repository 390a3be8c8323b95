"""Flow diagrams, display labels and fixed colour limits."""

import io

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import gffn
from gffn.viz._colours import VALUE_RAMP, WEIGHT_RAMP
from gffn.viz._flow import flow_of
from gffn.viz._measures import node_shares
from gffn.viz._scene import scene_of

EDGES = [
    *[("a", "p", 1), ("b", "p", 3), ("b", "q", 1), ("c", "q", -1), ("d", "r", 1)],
    *[("p", "t", 1), ("q", "t", 1), ("r", "y", 1), ("t", "y", 1)],
]
SHARES = {"a": 1, "b": 7, "c": 2, "d": 3, "p": 4, "q": -1, "r": 3, "t": 3, "y": 6}


@pytest.fixture(scope="module")
def net():
    return gffn.from_edges(EDGES, key=jax.random.key(0))


def texts(scene):
    return [label.text for label in scene.labels]


def test_the_strongest_nodes_are_linked_through_the_others(net):
    strength = np.abs([SHARES[name] for name in net.graph.names])
    flow = flow_of(net.graph, strength, net.edges()["weight"].abs().to_numpy(), 2)
    names = np.array(net.graph.named(flow.vertices))
    links = zip(names[flow.source], names[flow.target], *flow[-2:], strict=True)
    # `b` splits as 4 * 3/4 to 1 * 1/2, and `q` is left out.
    assert {a + b: (round(x, 9), own) for a, b, x, own in links} == {
        "bp": (6, True),
        "bt": (1, False),
        "dr": (3, True),
        "pt": (4, True),
        "ry": (3, True),
        "ty": (3, True),
    }


def test_bars_and_ribbons_share_one_scale(net):
    scene = scene_of(net, view="flow", values=SHARES, top=2)
    bars = dict(zip(texts(scene), scene.boxes[:6], strict=False))
    unit = bars["y"].height / 6
    assert {name: round(bar.height / unit, 9) for name, bar in bars.items()} == {
        name: SHARES[name] for name in "bdprty"
    }
    for name, width in ("p", 4), ("t", 3), ("y", 6):  # more than that flows into `t`
        bar = bars[name]
        ends = [r.stop for r in scene.ribbons if r.right == bar.x - bar.width / 2]
        ends = [e for e in ends if abs(e.mean() - bar.y) < bar.height / 2]
        assert np.diff(ends).sum() == pytest.approx(width * unit)
        assert np.ptp(ends) == pytest.approx(bar.height)
    assert {"2 of 4", "2 of 3"} <= {*texts(scene)}


def test_a_nodes_units_are_summed_before_the_examples_are_averaged():
    net = gffn.Network({"x": 2}, {"y": (gffn.Add(), ["x"])})
    array = np.array([[[3.0, -1, 0, 0]], [[-4, 0, 0, 0]]])
    values = gffn.NodeValues(array, net.structure.blueprint)
    assert node_shares(net.graph, values).values.tolist() == [3, 0]


def test_a_deep_graph_keeps_its_ends_and_its_strongest_layers():
    chain = gffn.from_edges([(i, i + 1) for i in range(40)], key=jax.random.key(0))
    values = {i: 1 + i % 3 * (i < 39) for i in range(41)}
    shown = [
        t for t in texts(scene_of(chain, view="flow", values=values)) if t.isdigit()
    ]
    assert {"0", "40", *map(str, range(2, 39, 3))} <= {*shown} and len(shown) < 20


@pytest.mark.parametrize("values", [SHARES, {"p": 1}, {"a": 1, "d": np.nan, "r": 2}])
def test_a_flow_is_painted_with_its_labels_as_plain_text(net, values):
    plt.switch_backend("agg")
    labels = dict.fromkeys("pa", r"$\bad$ <b>")
    ax = gffn.draw(net, view="flow", values=values, labels=labels)
    ax.figure.savefig(io.BytesIO(), format="svg")
    plt.close(ax.figure)
    assert labels["p"] in [text.get_text() for text in ax.texts]


def test_labels_replace_names_and_are_wrapped(net):
    long = "5-Phosphoribose 1-diphosphate biosynthesis"
    labels = pd.Series({"p": long, "q": None, "elsewhere": "unused"})
    shown = texts(scene_of(net, labels=labels))
    assert long in " ".join(shown) and long not in shown
    assert "q" in shown and "p" not in shown and "unused" not in shown


def test_fixed_limits_give_a_number_the_same_colour_in_every_picture(net):
    def fills(values, limits):
        scene = scene_of(net, values=values, value_limits=limits)
        return {box.tooltip[-2]: box.fill for box in scene.boxes if box.tooltip}

    own = fills({"a": 1, "b": 50, "c": -1, "d": 0}, (-2, 2))
    assert [own[name] for name in "cdab"] == [*VALUE_RAMP[1:]]
    assert fills({"a": 1}, (-2, 2))["a"] == fills({"a": 1}, (0, 2))["a"] == own["a"]
    assert fills({"d": 0}, (-1, 2))["d"] == own["d"]
    curves = scene_of(net, weights=True, weight_limits=(-2, 2)).curves
    assert {curve.colour for curve in curves} == {*WEIGHT_RAMP[1::2], WEIGHT_RAMP[4]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "flow"}, "needs `values`"),
        ({"view": "flow", "values": SHARES, "around": "p"}, "nor `around`"),
        ({"view": "flow", "values": SHARES, "top": 0}, "`top` must be"),
        ({"view": "flow", "values": {"a": 0}}, "no flow to draw"),
        ({"labels": ["a"]}, "must map names to text"),
        ({"labels": {"A": "gene"}}, "none of the network's names"),
        ({"values": SHARES, "value_limits": (1, 0)}, "the lower first"),
        ({"weights": True, "weight_limits": 1}, "two finite numbers"),
    ],
)
def test_bad_options_are_named(net, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scene_of(net, **options)
