"""The container: an uncompressed npz of one JSON manifest, arrays and a checksum."""

import hashlib
import io
import json
import math
import tokenize
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from ._files import PathLike, as_path, entry, parse_json, replacing

FORMAT, VERSION = "gffn", 2
_MANIFEST, _CHECKSUM = "manifest.json", "sha256.txt"


def _checksum(members: Mapping[str, bytes]) -> bytes:
    """One line for each member, as `sha256sum` prints them."""
    lines = (
        f"{hashlib.sha256(content).hexdigest()}  {name}\n"
        for name, content in sorted(members.items())
    )
    return "".join(lines).encode()


def write_archive(
    path: PathLike, manifest: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **manifest}
    members = {_MANIFEST: json.dumps(manifest, allow_nan=False).encode()}
    for name, array in arrays.items():
        buffer = io.BytesIO()
        npy.write_array(buffer, np.array(array, order="C", copy=None), (1, 0), False)
        members[f"{name}.npy"] = buffer.getvalue()
    members[_CHECKSUM] = _checksum(members)
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            # A `ZipInfo` has a fixed date, so equal networks give equal files.
            archive.writestr(zipfile.ZipInfo(name), content)


def read_archive(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The manifest and the arrays, which together are no larger than the file."""
    with as_path(path).open("rb") as file:
        members = _members(file)
    manifest = parse_json(members[_MANIFEST])
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError("It was not written by `gffn.save`.")
    # Before the checksum, which a later format may compute in another way.
    if not 1 <= (version := entry(manifest, "version", int)) <= VERSION:
        raise ValueError(
            f"Its format version is {version}, and this gffn reads 1 to {VERSION}. "
            "A newer file needs a newer gffn: `pip install --upgrade gffn`."
        )
    if members.pop(_CHECKSUM, None) != _checksum(members):
        raise ValueError("It was altered after it was saved: its checksums differ.")
    return manifest, {
        name.removesuffix(".npy"): _array(name, content)
        for name, content in members.items()
        if name != _MANIFEST
    }


def _members(file: BinaryIO) -> dict[str, bytes]:
    size = file.seek(0, io.SEEK_END)
    try:
        with zipfile.ZipFile(file) as archive:
            items = archive.infolist()
            if _MANIFEST not in archive.namelist():
                problem = f"it has no {_MANIFEST}"
            # Either would let a small file ask for any amount of memory.
            elif any(item.compress_type != zipfile.ZIP_STORED for item in items):
                problem = "its members are compressed"
            elif sum(max(item.file_size, item.compress_size) for item in items) > size:
                problem = "its members claim more bytes than it has"
            else:
                return {item.filename: archive.read(item) for item in items}
    except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError) as error:
        problem = str(error) or "it ends too soon"
    raise ValueError(
        f"It is truncated or damaged, or was not written by `gffn.save` ({problem})."
    )


def _array(name: str, content: bytes) -> np.ndarray:
    """`numpy.load` would allocate whatever the header declares before it reads."""
    buffer = io.BytesIO(content)
    try:
        npy.read_magic(buffer)
        shape, is_fortran, dtype = npy.read_array_header_1_0(buffer)
    except ValueError, SyntaxError, TypeError, tokenize.TokenError:
        raise ValueError(f"Its member {name!r} is not a NumPy array.") from None
    fits = math.prod(shape) * dtype.itemsize == len(content) - buffer.tell()
    if dtype.kind not in "biuf" or is_fortran or not fits:
        raise ValueError(f"Its member {name!r} does not hold the numbers it declares.")
    return np.frombuffer(content, dtype, offset=buffer.tell()).reshape(shape)
