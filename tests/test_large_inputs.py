"""Inputs that are converted a chunk at a time give what an array of floats gives."""

import tracemalloc
from functools import partial

import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import gffn
from gffn.intake import _numbers
from gffn.network import _chunks

KEY = jr.key(0)
XS = np.random.default_rng(0).integers(0, 3, (23, 2), np.int8)
YS = np.sin(np.arange(23.0))
NET = gffn.from_edges([("a", "h"), ("b", "h"), ("h", "y")], key=KEY)


@pytest.fixture
def small_chunks(monkeypatch):
    """Three chunks of 8 rows."""
    monkeypatch.setattr(_numbers, "_MOST_AT_ONCE", 30)
    monkeypatch.setattr(_chunks, "_CHUNK_VALUES", 0)
    monkeypatch.setattr(_chunks, "_LEAST_ROWS", 8)


def mapped(path, array):
    np.save(path / "xs.npy", array)
    return np.load(path / "xs.npy", mmap_mode="r")


def test_every_form_gives_the_same_outputs_and_step(small_chunks, tmp_path):
    fit = partial(gffn.fit, NET, ys=YS, epochs=2)
    outputs, trained = NET(1.0 * XS), fit(1.0 * XS).net.flat_params()
    table = pd.DataFrame({"b": XS[:, 1], "a": XS[:, 0]})
    for xs in XS, table, mapped(tmp_path, XS.astype(">f4")), sparse.coo_array(1.0 * XS):
        assert_allclose(NET(xs), outputs)
        assert_allclose(fit(xs).net.flat_params(), trained)
    assert_allclose(NET(sparse.csc_matrix(XS[:3])), outputs[:3])


def spread(outputs, ys):
    return jnp.sqrt(jnp.mean((outputs - ys) ** 2))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "metrics": {"first": lambda outputs, ys: outputs[-1]}},
        {"batch_size": 4, "loss": spread},
        {"weights": np.arange(23), "penalty": gffn.group_lasso},
        {"optimizer": optax.polyak_sgd(), "loss": spread},
        {"optimizer": gffn.LevenbergMarquardt()},
    ],
)
def test_a_run_follows_that_on_floats(small_chunks, options):
    net = NET.with_dropout(0.2 * ("batch_size" in options))
    whole, chunked = (
        gffn.fit(net, xs, YS, validation=(xs, YS), epochs=3, key=KEY, **options)
        for xs in (1.0 * XS, XS)
    )
    assert_allclose(chunked.history.to_frame(), whole.history.to_frame())
    assert_allclose(chunked.net.flat_params(), whole.net.flat_params())


def test_a_line_search_gets_all_the_examples(small_chunks):
    search = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))
    fit = partial(gffn.fit, NET, ys=YS, optimizer=search, epochs=2)
    assert_allclose(fit(XS).history.loss, fit(1.0 * XS).history.loss)


def test_each_chunk_has_its_own_dropout(small_chunks):
    net = gffn.mlp([2, 8, 1], key=KEY).with_dropout(0.5)
    outputs = net(np.ones((24, 2), bool), key=KEY)
    assert (outputs[:8] != outputs[8:16]).any()


def test_errors_speak_of_the_whole_array(small_chunks):
    xs = np.where(np.arange(23)[:, None] == 19, np.nan, XS)
    with pytest.raises(ValueError, match="row 19, column 0 has nan"):
        gffn.fit(NET, sparse.csr_array(xs), YS)
    with pytest.raises(ValueError, match=r"got shape \(23, 4\)"):
        NET(np.tile(XS, 2))


def test_no_dense_copy_is_made(monkeypatch):
    monkeypatch.setattr(_chunks, "_CHUNK_VALUES", 2**18)
    net, xs = gffn.mlp([5000, 1], key=KEY), sparse.eye_array(4000, 5000, format="csr")
    tracemalloc.start()
    try:
        gffn.fit(net, xs, net(xs), batch_size=16, epochs=1, key=KEY)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4000 * 5000 * 8 / 8
