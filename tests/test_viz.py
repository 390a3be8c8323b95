"""Pictures: what they show, where they put it, and how they fail."""

import io
import itertools
from types import SimpleNamespace
from xml.etree import ElementTree

import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest

import gffn
from gffn.viz import html
from gffn.viz._colours import VALUE_RAMP, WEIGHT_RAMP
from gffn.viz._layout import _crossings
from gffn.viz._measures import node_values
from gffn.viz._scene import scene_of

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(autouse=True)
def _headless():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def build(edges, **options):
    return gffn.from_edges(edges, **options, key=jax.random.key(0))


def random_edges(seed, count=30):
    rng = np.random.default_rng(seed)
    return [
        (int(s), t) for t in range(4, count) for s in rng.choice(t, 2, replace=False)
    ]


def texts(scene):
    return [label.text for label in scene.labels]


def boxes(scene):
    """The boxes of nodes, by the text at their top."""
    own = [box for box in scene.boxes if box.tooltip]
    inside = [
        next(
            t.text for t in scene.labels if t.x == b.x and abs(t.y - b.y) < b.height / 2
        )
        for b in own
    ]
    return dict(zip(inside, own, strict=True))


def drawn_edges(scene):
    """The pairs of boxes that a reader finds by following the lines rightwards."""
    name_at = {(box.x, box.y): name for name, box in boxes(scene).items()}
    hops = [(tuple(c.points[0]), tuple(c.points[-1])) for c in scene.curves]

    def reached(point):
        for end in (end for start, end in hops if start == point):
            assert end[0] > point[0]
            yield from [name_at[end]] if end in name_at else reached(end)

    return sorted(
        (name, end) for point, name in name_at.items() for end in reached(point)
    )


def sampled(curve):
    t = np.linspace(0, 1, 30)[:, None]
    p = curve.points
    bend = (
        (1 - t) ** 3 * p[1]
        + 3 * t * (1 - t) * ((1 - t) * p[2] + t * p[3])
        + t**3 * p[4]
    )
    return np.concatenate([p[0] + t * (p[1] - p[0]), bend, p[4] + t * (p[5] - p[4])])


@pytest.mark.parametrize("seed", range(3))
def test_lines_join_exactly_the_edges_and_pass_between_boxes(seed):
    edges = random_edges(seed)
    scene = scene_of(build(edges))
    assert drawn_edges(scene) == sorted((str(s), str(t)) for s, t in edges)
    own = boxes(scene).values()
    for a, b in itertools.combinations(own, 2):
        apart = np.abs([a.x - b.x, a.y - b.y]) * 2
        assert (apart > [a.width + b.width, a.height + b.height]).any()
    for curve in scene.curves:
        points, ends = sampled(curve), curve.points[[0, -1]].tolist()
        assert (points > 0).all() and (points < [scene.width, scene.height]).all()
        for box in (box for box in own if [box.x, box.y] not in ends):
            inside = np.abs(points - [box.x, box.y]) * 2 < [box.width, box.height]
            assert not inside.all(1).any()


def test_a_shuffled_tree_has_no_crossings():
    edges = np.random.default_rng(0).permutation([(i, i // 2) for i in range(2, 32)])
    hops = [curve.points[[0, -1]] for curve in scene_of(build(edges)).curves]
    for a, b in itertools.combinations(hops, 2):
        assert a[0, 0] != b[0, 0] or np.prod(a[:, 1] - b[:, 1]) >= 0


def test_kinds_and_outputs_are_told_apart(key):
    inner = gffn.mlp([2, 2], key=key)
    neurons = {
        "t": gffn.Perceptron(3),
        "r": gffn.Perceptron(3, "relu"),
        "b": gffn.RBF(2),
    }
    nodes = {name: (neuron, ["x"]) for name, neuron in neurons.items()}
    nodes |= {"n": (inner, ["b"]), "y": (gffn.Perceptron(1), ["t", "r", "n"])}
    scene = scene_of(gffn.Network({"x": (2, 3)}, nodes, key=key))
    own = boxes(scene)
    assert len({own[name].stroke for name in "xtrbn"}) == 5
    assert own["y"].stroke == own["t"].stroke
    assert own["y"].stroke_width > own["t"].stroke_width
    legend = {"Perceptron (relu)", "RBF (gaussian)", "Network", "size 2\u00d73"}
    assert legend <= set(texts(scene))


def test_kinds_beyond_the_palette_share_a_colour():
    transfers = [lambda z: z for _ in range(14)]
    for number, transfer in enumerate(transfers):
        transfer.__name__ = f"f{number}"
    neurons = {i: gffn.Perceptron(1, transfer) for i, transfer in enumerate(transfers)}
    scene = scene_of(build([("x", i) for i in neurons], neuron=neurons))
    assert "other kinds" in texts(scene)
    assert len({box.stroke for box in boxes(scene).values()}) == 12


def test_weights_and_values_give_their_sign_and_size():
    net = build([("a", "y", -2.0), ("b", "y", 0.0), ("c", "y", 2.0)])
    scene = scene_of(net, weights=True, values=net.node_outputs(np.array([1.0, 0, -1])))
    own = boxes(scene)
    colour_from = {curve.points[0, 1]: curve.colour for curve in scene.curves}
    assert tuple(colour_from[own[name].y] for name in "abc") == WEIGHT_RAMP[::2]
    assert (own["y"].fill, own["b"].fill) == (VALUE_RAMP[0], VALUE_RAMP[2])
    assert {"weight:  -2", "value:  -4"} <= set(texts(scene))


def test_several_values_give_a_magnitude_and_missing_ones_no_colour():
    net = build([("a", "y"), ("b", "y"), ("c", "y")])
    scene = scene_of(net, values={"a": [-1.0, -7.0], "b": -2.5, "c": np.nan})
    fills = [boxes(scene)[name].fill for name in "abcy"]
    assert fills == [VALUE_RAMP[4], VALUE_RAMP[3], "#ffffff", "#ffffff"]
    assert {"value, magnitude:  0", "5"} <= set(texts(scene))
    decades = scene_of(net, values={"a": 1e-2, "b": 1e-2, "c": 1e-4, "y": 1.0})
    assert boxes(decades)["a"].fill == VALUE_RAMP[3]


def test_a_neighbourhood_reaches_as_far_as_its_radius():
    net = build([*itertools.pairwise("abcdefg"), ("a", "side"), ("side", "e")])
    assert drawn_edges(scene_of(net, around="d")) == [("c", "d"), ("d", "e")]
    assert set(boxes(scene_of(net, around="d", radius=2))) == set("bcdef")
    assert set(boxes(scene_of(net, around=["b", "g"], radius=0))) == set("bg")


def test_values_are_read_as_other_data_is():
    net = gffn.from_edges([("a", "y"), ("b", "y")], key=jax.random.key(0))
    expected = [2, np.nan, np.nan]
    for values in [
        {"a": 2, "b": np.ma.masked_equal([-999], -999), "y": None},
        pd.Series({"b": None, "a": 2}, dtype="Int64"),
        pl.DataFrame({"a": [2]}),
    ]:
        np.testing.assert_equal(node_values(net.graph, values)[1], expected)
    with pytest.raises(ValueError, match="more than one entry for 'a'"):
        node_values(net.graph, pd.Series([1, 2], ["a", "a"]))


def test_a_crowded_neighbourhood_names_the_largest_values_and_each_kind():
    net = build([(f"x{i}", "y") for i in range(100)] + [("x0", "h"), ("h", "y")])
    values = {f"x{i}": -i for i in range(100)}
    expected = {*(f"x{i}" for i in range(90, 100)), "90 more", "h", "y"}
    assert set(boxes(scene_of(net, around="y", values=values))) == expected
    net = build([(f"x{i}", "y") for i in range(100)] + [("z", "h"), ("h", "y")])
    assert "h" in boxes(scene_of(net, around="y", values=values))


def test_large_graphs_collapse_to_layers_and_deep_ones_to_bands():
    net = build([(f"x{i}", f"h{i % 40}") for i in range(600)])
    assert drawn_edges(scene_of(net)) == [("600 inputs", "40 nodes")]
    with pytest.raises(ValueError, match=r"640 nodes .* too many"):
        scene_of(net, view="nodes")
    chain = build([(i, i + 1) for i in range(601)])
    for around in (None, 0):
        shown = texts(scene_of(chain, weights=True, around=around, radius=10**9))
        assert shown.count("100 nodes") == 6
        assert {"inputs", "layers 501-600", "layer 601"} <= set(shown)


def test_drugcell_fits_a_page(data):
    net = build(gffn.read_edges(data / "drugcell" / "drugcell_ont.txt", reverse=True))
    ax = gffn.draw(net, weights=True)
    assert {"3,008 inputs", "GO:0008150"} <= {text.get_text() for text in ax.texts}
    assert min(text.get_fontsize() for text in ax.texts) > 7
    assert max(ax.figure.get_size_inches()) < 12


def test_names_stay_text():
    names = ["<b>", "$x$", r"$\oops{$", "a&b\"'", "nul\0\n"]
    net = build([(name, "y") for name in names])
    expected = {*names[:-1], r"nul\x00\n"}
    page = ElementTree.fromstring(net._repr_html_())
    assert expected <= {text.text for text in page.iter(f"{SVG}text")}
    assert page.findtext("pre") == net.summary()
    ax = gffn.draw(net)
    file = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(file, format="svg")
    picture = ElementTree.fromstring(file.getvalue())
    assert expected <= {text.text for text in picture.iter(f"{SVG}text")}


def test_labels_fit_their_boxes_on_any_axes():
    net = build([("WWWWWW" * 9, "a long name"), ("illi", "a long name")])
    own = boxes(scene_of(net))
    for ax in (None, plt.subplots(figsize=(2, 5), dpi=300)[1]):
        drawn = gffn.draw(net, ax=ax)
        assert ax in (None, drawn)
        for text in drawn.texts[:3]:
            extent = text.get_window_extent().transformed(drawn.transData.inverted())
            assert 0.3 < extent.width / own[text.get_text()].width < 1


def test_html_needs_no_parameters(key):
    net = gffn.mlp([2, 3, 1], key=key)
    pages = [html(jax.tree.map(lambda leaf: np.stack([leaf] * 2), net))]
    pages += map(html, eqx.partition(net, eqx.is_array))
    jax.eval_shape(lambda net: pages.append(html(net)), net)
    assert pages == [html(net)] * 4
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.eval_shape(lambda net: gffn.draw(net, weights=True), net)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "all"}, "`view` must be"),
        ({"around": "hiden"}, "Did you mean 'hidden'"),
        ({"around": []}, "at least one node"),
        ({"around": "y", "radius": -1}, "`radius` must be"),
        ({"values": {"z": 1.0}}, "named 'z'"),
        ({"values": np.ones(3)}, "must map names"),
    ],
)
def test_bad_options_are_named_and_leave_no_figure(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gffn.draw(build([("x", "hidden"), ("hidden", "y")]), **options)
    assert not plt.get_fignums()


def history(loss, validation_loss=None):
    return SimpleNamespace(loss=loss, validation_loss=validation_loss)


def test_a_history_shows_both_losses_and_the_best_epoch():
    ax = gffn.plot_history(history([3, 2, 1], [np.nan, 2.5, 2.6]))
    training, validation = ax.lines
    assert training.get_xydata().tolist() == [[1, 3], [2, 2], [3, 1]]
    assert validation.get_markevery() == [1]
    assert ax.get_yscale() == "log"
    assert gffn.plot_history(history([1, -1]), label="other", ax=ax) is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()][-1] == "other"
    assert ax.get_yscale() == "linear"


@pytest.mark.parametrize("loss", [[], [0.0], [np.nan], [1.0, np.inf]])
def test_a_degenerate_history_plots_without_warning(loss):
    gffn.plot_history(history(loss, loss)).figure.savefig(io.BytesIO())


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match=r"\.history"):
        gffn.plot_history([1.0, 0.5])
    with pytest.raises(TypeError, match="Network`, but got list"):
        gffn.draw([("a", "b")])


def test_crossings_are_counted():
    join = np.random.default_rng(0).random((5, 6)) < 0.4
    pairs = itertools.combinations(np.argwhere(join), 2)
    assert _crossings(join) == sum(np.prod(a - b) < 0 for a, b in pairs)
