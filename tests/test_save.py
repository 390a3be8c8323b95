import enum
import functools
import hashlib
import io
import json
import operator
import os
import tracemalloc
import zipfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gffn
from gffn.io._vocabulary import built_ins
from gffn.neurons import NEAT_TRANSFERS, WANN_TRANSFERS

from .graphs import Gate, Leaky, normal, pick, random_network

FORMAT_1 = Path(__file__).parent / "files/format_1.npz"


def assert_same(loaded, net):
    assert (loaded.inputs, loaded.nodes) == (net.inputs, net.nodes)
    assert jax.tree.structure(loaded) == jax.tree.structure(net)
    assert_same_bits(loaded, net)


def assert_same_bits(loaded, net):
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves(net), strict=True):
        assert new.dtype == old.dtype
        assert np.asarray(new).tobytes() == np.asarray(old).tobytes()


def with_sharing(net, seed):
    """Adds a tied twin, frozen and separate nodes, and dropout."""
    rng, nodes = np.random.default_rng(seed), net.nodes
    first = pick(rng, nodes)
    net = net.add_node("twin", net.neuron(first), net.graph.predecessors(first))
    net = (
        net.tie([first, "twin"]).separate([pick(rng, nodes)]).freeze([pick(rng, nodes)])
    )
    return net.with_dropout({pick(rng, nodes): rng.random(), net.inputs[0]: 0.1})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.fixture
def net(key):
    return gffn.mlp([2, 3, 1], key=key).freeze(["h1"], fields="bias")


@settings(max_examples=10)
@given(
    st.integers(0, 10**6),
    st.sampled_from(["float64", "float32", "bfloat16", "float16"]),
)
def test_any_network_survives_bit_for_bit(tmp_path_factory, seed, dtype):
    path = tmp_path_factory.getbasetemp() / "any.npz"
    net = with_sharing(random_network(seed, 6, "all"), seed)
    # Random bits include NaNs with payloads, infinities and subnormal numbers.
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    net = jax.tree.map(
        lambda a: jax.device_put(
            np.frombuffer(rng.bytes(a.size * dtype.itemsize), dtype)
        ),
        net,
    )
    gffn.save(path, net)
    assert_same(gffn.load(path, [Gate, Leaky]), net)


def test_every_exported_neuron_and_evolved_transfer_has_a_name(path, key):
    classes = {c for c in vars(gffn).values() if isinstance(c, type)}
    neurons = {c for c in classes if issubclass(c, gffn.neurons.AbstractNeuron)}
    unnamed = neurons - {c for c in built_ins().values() if isinstance(c, type)}
    assert all(c.__name__.startswith("Abstract") for c in unnamed)
    units = [*map(gffn.NeatNeuron, NEAT_TRANSFERS)]
    units += [gffn.Perceptron(1, transfer) for transfer in WANN_TRANSFERS.values()]
    nodes = {number: (unit, ["x"]) for number, unit in enumerate(units)}
    gffn.save(path, net := gffn.Network({"x": 1}, nodes, key=key))
    assert_same(gffn.load(path), net)


def test_names_keep_their_type_and_every_character(path, key):
    names = [1, "1", "", " é\n\0", "\ud800", 10**30, "NA"]
    gffn.save(path, net := gffn.from_edges([(name, -1) for name in names], key=key))
    assert_same(gffn.load(path), net)
    assert gffn.load(path).inputs == tuple(names)


def test_equinox_layers_and_jax_functions_need_no_custom(path, key, float32):
    layers = [
        eqx.nn.Conv1d(2, 2, 2, key=key),
        eqx.nn.MaxPool1d(2),
        eqx.nn.Lambda(jnp.ravel),
        eqx.nn.LayerNorm(4),
        eqx.nn.MLP(4, 2, 3, 1, jax.nn.elu, key=key),
        eqx.nn.Lambda(eqx.nn.PReLU()),
    ]
    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=0.3)
    held = eqx.nn.Lambda(gffn.mlp([2, 2, 1], key=key).freeze(["y"]))
    nodes = {
        "layers": (eqx.nn.Sequential(layers), ["x"]),
        "leaky": (gffn.Perceptron(2, leaky), ["layers"]),
        "held": (held, ["leaky"]),
    }
    gffn.save(path, net := gffn.Network({"x": (2, 4)}, nodes, key=key))
    assert_same_bits(loaded := gffn.load(path), net)
    np.testing.assert_array_equal(loaded(x := normal(0, 3, 8)), net(x))


def test_custom_things_are_named_when_missing(path, key):
    cube = gffn.Transfer("tanh", lambda z: z**3, lambda z, y: 3 * z * z)
    double, halve = (lambda x: 2 * x), (lambda x: x / 2)
    nodes = {
        "a": (gffn.Perceptron(1, cube), ["x"]),
        "b": (gffn.AutodiffNeuron(double), ["a"]),
        "c": (gffn.AutodiffNeuron(halve), ["a"]),
        "d": (gffn.Perceptron(2, Leaky(jnp.array(0.2))), ["b", "c"]),
    }
    gffn.save(path, net := gffn.Network({"x": 1}, nodes, key=key))
    with pytest.raises(ValueError, match=r"'tanh' \(node 'a'\).*'Leaky' \(node 'd'\)"):
        gffn.load(path)
    with pytest.raises(ValueError, match=r"own: '<lambda> \(2\)' \(node 'c'\)\."):
        gffn.load(path, [cube, double, Leaky])
    with pytest.raises(TypeError, match="Pass a dict"):
        gffn.load(path, [cube, double, halve, Leaky])
    custom = {"tanh": cube, "<lambda>": double, "<lambda> (2)": halve, "Leaky": Leaky}
    assert_same(gffn.load(path, custom), net)
    for wrong, cause in [(Gate, "fields"), (double, "needs a class"), (int, "rebuilt")]:
        with pytest.raises(ValueError, match=cause):
            gffn.load(path, custom | {"Leaky": wrong})


def test_enums_methods_and_plain_objects(path):
    class Side(enum.Enum):
        LEFT, RIGHT = -1, 1

    class Triple:
        def __call__(self, x):
            return 3 * x

    class Shift(eqx.Module):
        by: dict
        side: Side
        after: Triple

        def apply(self, x):
            return self.after(x + self.side.value * self.by["size"])

    shift = Shift({"size": jnp.ones(1)}, Side.LEFT, Triple())
    gffn.save(path, gffn.Network({"x": 1}, {"y": (shift.apply, ["x"])}))
    loaded = gffn.load(path, [shift, Shift.apply, Side, shift.after])
    assert loaded(np.array([5.0])).tolist() == [12.0]
    with pytest.raises(ValueError, match=r"'Triple\(\)'"):
        gffn.load(path, [Shift, Shift.apply, Side, Triple])


def test_a_class_whose_fields_moved_does_not_get_the_wrong_values(path):
    class Before(eqx.Module):
        scale: jax.Array
        shift: jax.Array
        order: np.ndarray

        def __call__(self, x):
            return (self.scale * x + self.shift)[self.order]

    class After(eqx.Module):
        shift: jax.Array
        scale: jax.Array
        order: np.ndarray
        __call__ = Before.__call__

    module = Before(jnp.ones(2), jnp.zeros(2), np.array([1, 0]))
    gffn.save(path, net := gffn.Network({"x": 2}, {"y": (module, ["x"])}))
    assert_same(gffn.load(path, Before), net)
    with pytest.raises(ValueError, match="saved with the parameters"):
        gffn.load(path, {"Before": After})


def test_float64_is_never_rounded_silently(path, net):
    gffn.save(path, net)
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="64-bit mode"):
            gffn.load(path)
        rounded = np.asarray(gffn.load(path, dtype="float32").flat_params())
    np.testing.assert_array_equal(rounded, np.asarray(net.flat_params(), np.float32))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, net, monkeypatch):
    gffn.save(path, net)
    path.chmod(0o640)
    before, other = path.read_bytes(), net.unfreeze()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full_disk)
        gffn.save(path, other)
    assert path.read_bytes() == before and [*path.parent.iterdir()] == [path]
    gffn.save(path, other)
    assert_same(gffn.load(path), other)
    assert path.stat().st_mode & 0o777 == 0o640


def test_misuse_is_explained(path, net):
    with pytest.raises(TypeError, match="path first"):
        gffn.save(net, path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        gffn.save(path / "deeper", net)
    with pytest.raises(TypeError, match="inside"):
        jax.eval_shape(lambda net: gffn.save(path, net), net)
    np.savez(path, values=np.ones(3))
    with pytest.raises(ValueError, match="not written by"):
        gffn.load(path)


def test_no_cut_or_flipped_byte_gives_another_network(path, net):
    gffn.save(path, net)
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            gffn.load(path)
    for place in range(0, len(whole), 3):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        try:
            assert_same(gffn.load(path), net)  # a date, say, means nothing
        except ValueError as error:
            assert str(error).startswith(f"Cannot read {path}. It")


def format_1_network():
    """What tests/files/format_1.npz holds. That file must never be written again."""
    key = jax.random.key(0)
    kinds = [
        gffn.Perceptron(2, ["relu", "logistic"], reduction="max"),
        gffn.VectorThreshold(),
        gffn.RBF(2, "thin_plate", width="input"),
        gffn.HyperBF(1),
        gffn.GaussianBars(),
        gffn.Quadratic(1),
        gffn.DiagonalQuadratic(1),
        gffn.Wavelet(1, "mexican_hat"),
        gffn.RotatedWavelet(1),
        gffn.NeatNeuron("hat", "median"),
        *(gffn.Add(), gffn.Multiply(), gffn.Concatenate(), gffn.Softmax()),
        gffn.Select([2, 0]),
    ]
    nodes = {
        "a": (gffn.Perceptron(1, "tanh"), ["x", 7]),
        "b": (gffn.Perceptron(1, "tanh"), [7, "x"]),
        "nested": (gffn.mlp([2, 1], key=key), ["a", "b"]),
        "y": (eqx.nn.Linear(1, 1, key=key), ["nested"]),
        **{f"kind {number}": (kind, ["x", 7]) for number, kind in enumerate(kinds)},
    }
    net = gffn.Network({"x": 2, 7: 1}, nodes, ["y"], np.float32, key=key)
    net = net.tie(["a", "b"])
    net = net.with_flat_params((np.arange(len(net.flat_params())) % 11 - 4) / 8)
    return net.freeze(["y"]).separate(["nested"]).with_dropout({"a": 0.25})


def test_a_file_of_format_1_keeps_its_values():
    net = gffn.load(FORMAT_1)
    assert_same(net, format_1_network())
    assert net.neuron("b").weight.tolist() == [[-4 / 8, -3 / 8, -2 / 8]]
    a, b = np.tanh([(-4 - 6 - 6 - 1) / 8, (-12 - 3 - 4 - 1) / 8])
    y = 3 / 8 * (0 * a + b / 8 + 2 / 8) + 4 / 8
    np.testing.assert_allclose(net(np.array([1, 2, 3], np.float32)), y, rtol=1e-6)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def rewrite(path, change, *, sign=True, compression=zipfile.ZIP_STORED):
    """Changes the manifest and members, and then signs them as the format says."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest, checksums = (
        json.loads(members["manifest.json"]),
        members.pop("sha256.txt"),
    )
    change(manifest, members)
    members["manifest.json"] = json.dumps(manifest).encode()
    lines = [
        f"{hashlib.sha256(members[n]).hexdigest()}  {n}\n" for n in sorted(members)
    ]
    members["sha256.txt"] = "".join(lines) if sign else checksums
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def first_neuron(manifest):
    return manifest["network"]["neurons"][0]["neuron"]["object"]


def member(key, array):
    return lambda m, files: files.update({f"{m['network'][key]}.npy": npy(array)})


HUGE = npy(np.zeros(1000)).replace(b"(1000,), }       ", b"(10000000000,), }")


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda m, f: m.update(version=3), {"sign": False}, "version is 3.*newer gffn"),
        (lambda m, f: m["network"]["nodes"].reverse(), {"sign": False}, "altered"),
        (
            lambda m, f: f.update({"values.npy": npy(np.ones(13))}),
            {"sign": False},
            "alt",
        ),
        (lambda m, f: None, {"compression": zipfile.ZIP_DEFLATED}, "compressed"),
        (lambda m, f: f.update({"values.npy": HUGE}), {}, "numbers it declares"),
        (lambda m, f: f.update({"values.npy": npy([{}])}), {}, "numbers it declares"),
        (lambda m, f: f.update({"values.npy": npy(np.ones(12))}), {}, "call for 13"),
        (lambda m, f: f.pop("values.npy"), {}, "no 'values'"),
        (lambda m, f: first_neuron(m)[1].update(size=10**12), {}, "limit"),
        (lambda m, f: first_neuron(m)[1].update(size=10**7), {}, "call for 40,000,001"),
        (lambda m, f: m["network"].update(input_shapes=[[10**6] * 2]), {}, "limit"),
        (lambda m, f: first_neuron(m)[0].update(builtin="os.getcwd"), {}, "not know"),
        (lambda m, f: m.update(dtype="int64"), {}, "floating-point"),
        (member("predecessors", [0, 3]), {}, "outside"),
        (member("predecessors", [2, 1]), {}, "cycle"),
        (member("shelf", [0]), {}, "'shelf' has the wrong"),
    ],
)
def test_a_rewritten_file_is_refused_before_memory_is_taken(
    path, net, change, options, cause
):
    gffn.save(path, net)
    rewrite(path, change, **options)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            gffn.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_nesting_has_a_limit(path):
    gffn.save(path, gffn.Network({"x": 1}, {"y": (gffn.Add(), ["x"])}))

    def nest(manifest, members):
        for _ in range(40):
            inner = manifest["network"]
            manifest["network"] = inner | {"neurons": [{"network": inner}]}

    rewrite(path, nest)
    with pytest.raises(ValueError, match="levels of nesting"):
        gffn.load(path)


def test_any_entry_of_the_wrong_type_is_refused(path, net):
    gffn.save(path, net)
    whole = path.read_bytes()
    for keys, _ in jax.tree.leaves_with_path(
        json.loads(np.load(io.BytesIO(whole))["manifest.json"])
    ):
        steps = [getattr(step, "key", getattr(step, "idx", None)) for step in keys]
        for depth in range(len(steps)):

            def spoil(manifest, members, steps=steps[: depth + 1]):
                holder = functools.reduce(operator.getitem, steps[:-1], manifest)
                holder[steps[-1]] = {"?": [None]}

            path.write_bytes(whole)
            rewrite(path, spoil)
            with pytest.raises(ValueError, match=r"^Cannot read"):
                gffn.load(path)
