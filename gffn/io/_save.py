"""A network or a population in one file. docs/saving.md specifies the format."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..graph import offsets
from ..network import Network
from ..parameters import Expanded
from ..population import Population
from ._archive import read_archive, write_archive
from ._decode import Decoder, rebuilding
from ._encode import Encoder
from ._files import PathLike, entry, reading
from ._vocabulary import Custom, as_custom, require


def save(path: PathLike, net: Network | Population) -> None:
    """Writes names, graph, neurons, ties and parameters to one npz file.

    The file depends on neither plan nor device. If saving fails, a file that was at
    `path` stays whole. Your own classes and functions are stored by name alone.
    """
    if not isinstance(net, Network | Population):
        raise TypeError(
            "`save` takes the path first, and then a `Network` or a `Population`."
        )
    if isinstance(net, Network):
        values = net.expanded().values
    else:
        values = net.roster.full(net.leaves(), net.dtype)
    if not isinstance(values, np.ndarray):
        raise TypeError("A network cannot be saved inside `jax.jit` or `jax.grad`.")
    # NumPy's format has no name for bfloat16 and its like, so it gets their bits.
    is_native = issubclass(values.dtype.type, np.floating)
    arrays = {"values": values if is_native else values.view(f"u{values.itemsize}")}

    def store(array: np.ndarray) -> str:
        arrays[name := f"array{len(arrays)}"] = array
        return name

    encoder = Encoder(store)
    if isinstance(net, Network):
        described = {"network": encoder.structure(net.structure)}
    else:
        structures = [*map(net.roster.structures.__getitem__, range(len(net)))]
        described = {"population": encoder.population(structures, net.labels)}
    manifest = {"dtype": net.dtype.name, "custom": encoder.custom, **described}
    write_archive(path, manifest, arrays)


def load(
    path: PathLike, custom: Custom = None, *, dtype: DTypeLike | None = None
) -> Network | Population:
    """Reads what `save` wrote, bit for bit. It imports nothing that the file names.

    **Arguments:**

    - `custom`: your own neuron classes, modules, `Transfer`s and functions, as a list
      or as a dict by name. The error for missing ones gives their names.
    - `dtype`: converts the parameters; by default they keep their type.
    """
    custom = as_custom(custom)
    with reading(path):
        manifest, arrays = read_archive(path)
        require(custom, entry(manifest, "custom", dict))
        decoder = Decoder(
            lambda name: entry(arrays, name, np.ndarray, "its arrays"), custom
        )
        with rebuilding():
            saved, labels = jnp.dtype(entry(manifest, "dtype", str)), None
            if "population" in manifest:
                members, labels = decoder.population(
                    entry(manifest, "population", dict)
                )
            else:
                members = [decoder.member(entry(manifest, "network", dict))]
            starts = offsets([blueprint.n_params() for blueprint, _ in members])
            values = _as_values(decoder.fetch("values"), saved, starts[-1])
            structures = [structure() for _, structure in members]
        dtype = saved if dtype is None else jnp.dtype(dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"Parameters are floating-point numbers, not {dtype}.")
        if len(values) and jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError(
                f"Parameters in {dtype} need JAX's 64-bit mode. Turn it on with `jax."
                'config.update("jax_enable_x64", True)`, or pass `dtype="float32"`.'
            )
        parts = np.split(values.astype(dtype, copy=False), starts[1:-1])
        nets = [
            *map(Network.of_expanded, map(Expanded, structures, parts, strict=True))
        ]
        return nets[0] if labels is None else Population.labelled(nets, labels)


def _as_values(stored: np.ndarray, dtype: np.dtype, count: int) -> np.ndarray:
    if stored.shape != (count,) or stored.itemsize != dtype.itemsize:
        raise ValueError(
            f"Its neurons call for {count:,} parameters in {dtype}, but it has "
            f"{stored.size:,} in {stored.dtype}."
        )
    return stored.astype(stored.dtype.newbyteorder("="), copy=False).view(dtype)
