"""What `fit` refuses, and how it names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import gffn

from .test_fit import LABELS, WEIGHTS, XS, YS, linear


def holed(array, value=np.nan):
    array = array.astype(float)
    array[3] = value
    return array


CLASSES = {"outputs": 3, "ys": LABELS, "loss": "cross_entropy"}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"xs": holed(XS)}, "`xs` must be finite.*row 3, column 0 has nan"),
        ({"ys": holed(YS, np.inf)}, "`ys` must be finite.*row 3 has inf"),
        ({"ys": YS[1:]}, r"22 rows of inputs and `ys` has shape \(21,\)"),
        ({"xs": XS[:0], "ys": YS[:0]}, "one or more examples"),
        ({"xs": XS[0]}, r"shape \[examples, 2\]"),
        ({"ys": ["a"] * 22}, "real numbers only"),
        ({"ys": np.ones(22, complex)}, "real numbers only"),
        ({"ys": np.arange(22).astype("datetime64[D]")}, "numbers only"),
        ({"outputs": 22}, r"must have shape \(22, 22\)"),
        (CLASSES | {"ys": LABELS + 1}, "from 0 to 2, but row 2 has 3"),
        (CLASSES | {"ys": LABELS / 2}, "whole numbers"),
        (CLASSES | {"ys": np.ones((22, 3))}, "of sum 1"),
        (CLASSES | {"outputs": 1}, "from 0 to 1, but row 2"),
        (CLASSES | {"class_weights": [1, 2]}, "classes 0 to 2"),
        (CLASSES | {"class_weights": {3: 2}}, "classes 0 to 2"),
        ({"weights": -WEIGHTS}, "not be negative"),
        ({"weights": 0 * WEIGHTS}, "weight 0"),
        ({"weights": WEIGHTS[1:]}, r"must have shape \(22,\)"),
        ({"loss": "hinge"}, "'squared_error', 'cross_entropy'"),
        ({"loss": lambda p, y: jnp.mean((p[:, 0] - y) ** 2)}, r"shape \[batch, 1\]"),
        ({"loss": lambda p, y: (p - y).mean(), "weights": WEIGHTS}, "for each example"),
        ({"validation": (holed(XS), YS)}, "In `validation`.*row 3"),
        ({"validation": 0.2}, r"must be `\(xs, ys\)`"),
        ({"patience": 3}, "pass `validation`"),
        ({"batch_size": 0}, "`batch_size` must be a whole number from 1"),
        ({"epochs": 2.5}, "`epochs` must be a whole number"),
        ({"batch_size": 4}, "needs a `key`"),
        ({"optimizer": optax.adam}, "must be like"),
        ({"mesh": jax.devices}, "must be a `jax.sharding.Mesh`"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"xs": XS, "ys": YS} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        gffn.fit(linear(arguments.pop("outputs", 1)), **arguments)


def test_nothing_to_train():
    with pytest.raises(ValueError, match="no trainable parameters"):
        gffn.fit(linear().freeze(), XS, YS)


def test_data_that_would_mislead_is_refused(key):
    net, xs = (
        gffn.from_edges([("a", "y")], key=key),
        pd.DataFrame({"a": [1.0, 2.0, 3.0]}),
    )
    with pytest.raises(ValueError, match="different orders"):
        gffn.fit(net, xs[::-1], xs["a"])
    with pytest.raises(ValueError, match="finite"):
        gffn.fit(net, xs, np.ma.masked_equal([1.0, -999.0, 3.0], -999.0))
    with pytest.raises(ValueError, match="no trainable"):
        gffn.uncertainty(net.freeze(), xs, xs["a"])
