"""The tests hold gffn's functions to their annotated shapes."""

import jax
import numpy as np
import pytest
from jaxtyping import Array, Float, Int

import gffn

from .shapes import WrongShapeError, watch

type Vector = Float[Array, " n"]


def test_gffn_is_watched_under_jit():
    """The shape is annotated in the interface, not in the neuron."""
    neuron = gffn.AutodiffNeuron(lambda x: x).connect(((3,),))
    x = np.ones((5, 3))
    assert jax.eval_shape(neuron.value, x).shape == (5, 3)
    with pytest.raises(WrongShapeError, match=r"`x` of AutodiffNeuron\.value"):
        jax.eval_shape(neuron.value, x[..., None])


@pytest.mark.parametrize(
    ("x", "y", "fault"),
    [
        (np.ones((2, 1)), None, "x"),
        (np.ones(2, int), None, "x"),
        (np.ones(2), np.ones(3), "y"),
        (np.ones(4), np.ones(4), "return"),
    ],
    ids=["rank", "dtype", "an axis of one name", "result"],
)
def test_a_wrong_shape_fails(x, y, fault):
    def first_three(x: Vector, y: Vector | None) -> tuple[Vector, Int[Array, ""]]:
        x = x[:3]
        return x, x.argmax()

    watch(first_three)
    first_three(np.ones(3), np.ones(3))
    with pytest.raises(WrongShapeError, match=f"`{fault}` of"):
        first_three(x, y)
