"""Text and JSON from a file, and a write that happens wholly or not at all."""

import importlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

PathLike = str | os.PathLike[str]

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd"}


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"Expected the path of a file, but got a {type(path).__name__}."
        )
    return Path(path).expanduser()


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Puts the file's name before the cause of a refusal."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from None


def suffix_of(path: PathLike) -> str:
    """`"sif"` for both `net.sif` and `NET.SIF.gz`."""
    name = Path(as_path(path).name.lower())
    return Path(name.stem if name.suffix in _COMPRESSIONS else name).suffix[1:]


def read_text(path: PathLike, encoding: str) -> str:
    """Decompresses the file if its suffix says so."""
    path = as_path(path)
    method, content = _COMPRESSIONS.get(path.suffix.lower()), path.read_bytes()
    if method is not None:
        decompress = importlib.import_module(f"compression.{method}").decompress
        try:
            content = decompress(content)
        except MemoryError:
            raise
        except Exception as error:  # each method has exceptions of its own
            raise ValueError(
                f"It is damaged, cut short or not compressed with {method} ({error})."
            ) from None
    advice = (
        'Save it as UTF-8 text, or pass its `encoding`, such as "cp1252" or "utf-16". '
        f"A compressed file's name must end in one of {', '.join(_COMPRESSIONS)}."
    )
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"It is not text in the encoding {encoding!r} ({error}). {advice}"
        ) from None
    if "\0" in text:
        raise ValueError(f"It is not text in the encoding {encoding!r}. {advice}")
    return text


def parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"It is not valid JSON: {error}.") from None


def entry(record: object, key: str, kind: Any, where: str = "the top level") -> Any:
    """`record[key]` of parsed JSON, which must be of the given type."""
    if not isinstance(record, Mapping) or key not in record:
        raise ValueError(f"There is no {key!r} in {where}.")
    value = record[key]
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(f"The {key!r} of {where} has the wrong type: {value!r:.60}.")
    return value


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once it is complete."""
    final = as_path(path).resolve()
    if not final.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: its folder does not exist.")
    if final.exists() and not final.is_file():
        raise FileExistsError(f"Cannot write {path}: it is a folder or a device.")
    # A rename is atomic only within one file system, hence the same folder.
    partial = final.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if final.exists():
            shutil.copymode(final, partial)
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)
