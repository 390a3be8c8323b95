import gc
import os
from pathlib import Path

import jax
import pytest

import gffn

from .shapes import watch_package

watch_package(gffn)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def float32():
    """JAX's default precision, which the other tests turn off."""
    with jax.enable_x64(False):
        yield


@pytest.fixture
def small_heap():
    """Collections skip what is older than the test, such as all that JAX has cached."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def data():
    if "GFFN_DATA" not in os.environ:
        pytest.skip("GFFN_DATA does not name a folder of real graphs and results")
    return Path(os.environ["GFFN_DATA"])
