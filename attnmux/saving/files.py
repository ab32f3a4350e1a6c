"""States in a safetensors file. docs/saving.md describes the format, which every later release must be able to open."""

import json
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from attnmux.kvcache.request_state import RequestState, TensorSpec
from attnmux.saving.container import TensorReader, header_for, read_metadata
from attnmux.saving.manifest import (
    FORMAT_VERSION,
    SavedStates,
    StateFileError,
    raw_bytes,
    read_manifest,
    tensor_name,
    write_manifest,
)

_FORMAT = "attnmux.state"
_MANIFEST = "manifest"  # the metadata's key for the manifest, and the checksums' key for its checksum


class _StoredTensor(NamedTuple):
    """One of a state's tensors, and how to get its bytes a bounded piece at a time."""

    state: RequestState
    name: str

    @property
    def spec(self) -> TensorSpec:
        return self.state.specs[self.name]

    def pieces(self) -> Iterator[memoryview]:
        for piece in self.state.pieces():
            if piece.name == self.name:
                yield raw_bytes(self.state.read(*piece)).numpy().data


def save_states(
    path: str | os.PathLike[str], states: Mapping[str, RequestState], notes: Mapping[str, Any] | None = None
) -> None:
    """Writes states to one safetensors file. Whatever happens meanwhile, `path` is the old file or the whole new one.

    It holds one piece of a tensor at a time, so with `export(..., lazy=True)` memory stays bounded.

    Args:
        path: The file. Its folder must exist.
        states: The states, under names of your own.
        notes: Anything else to keep with them that JSON can hold.

    Raises:
        InvalidInputError: An argument is wrong, or a lazily exported request has changed since.
        OSError: The file cannot be written.
    """
    manifest = write_manifest(states, notes)
    # Wide dtypes come first, as in the library's own files, so that every tensor is aligned.
    tensors = dict(sorted(_tensors_of(states).items(), key=lambda item: -item[1].spec.dtype.itemsize))
    checksums = dict.fromkeys(tensors, _checksum([]))
    checksums[_MANIFEST] = _checksum([manifest.encode()])
    with _replacing(Path(path)) as file:
        file.write(_header(manifest, tensors, checksums))
        for name, tensor in tensors.items():
            checksums[name] = _checksum(_written(tensor.pieces(), file))
        file.seek(0)
        file.write(_header(manifest, tensors, checksums))  # Checksums have a fixed width, so it is as long as before.


@contextmanager
def open_states(path: str | os.PathLike[str]) -> Iterator[SavedStates]:
    """Opens a file of `save_states` for a `with` block, and checks all of it first. Nothing in it is unpickled.

    Args:
        path: The file.

    Yields:
        Its states and notes. The states read from the file a piece at a time, so load them inside the block.

    Raises:
        StateFileError: The file is truncated or damaged, has a newer format, or holds something else.
        OSError: It cannot be read.
    """
    source = os.fspath(path)
    with Path(path).open("rb") as file:
        metadata = read_metadata(source)
        checksums = _check_metadata(metadata, source)
        reader = TensorReader(file, source)
        saved = read_manifest(metadata[_MANIFEST], reader.read, source)
        tensors = _tensors_of(saved.states)
        _check_specs(reader.specs, tensors, source)
        for name, tensor in tensors.items():
            if _checksum(tensor.pieces()) != checksums.get(name):
                raise StateFileError(f"{source} is damaged: the checksum of {name} does not match")
        yield saved


def _tensors_of(states: Mapping[str, RequestState]) -> dict[str, _StoredTensor]:
    return {
        tensor_name(state_name, name): _StoredTensor(state, name)
        for state_name, state in states.items()
        for name in state.specs
    }


def _checksum(pieces: Iterable[bytes | memoryview]) -> str:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return f"{crc:08x}"


def _written(pieces: Iterable[memoryview], file: BinaryIO) -> Iterator[memoryview]:
    for piece in pieces:
        file.write(piece)
        yield piece


def _header(manifest: str, tensors: dict[str, _StoredTensor], checksums: dict[str, str]) -> bytes:
    metadata = {
        "format": _FORMAT,
        "version": str(FORMAT_VERSION),
        _MANIFEST: manifest,
        "checksums": json.dumps(checksums),
    }
    return header_for({name: tensor.spec for name, tensor in tensors.items()}, metadata)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Gives a new file beside `path`, which takes its place once it is whole and on the disk."""
    path = path.resolve()  # A link keeps pointing at the file.
    if not path.parent.is_dir():  # Otherwise the error would name the temporary file.
        raise FileNotFoundError(f"cannot write {path}, since its folder does not exist")
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("xb") as file:
            if path.is_file():
                temporary.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _check_metadata(metadata: dict[str, str], source: str) -> dict[str, str]:
    """Gives the checksums. The version comes first, since a newer format may differ in all the rest."""
    if metadata.get("format") != _FORMAT:
        raise StateFileError(f"{source} is a safetensors file, but holds no attnmux states")
    version = metadata.get("version", "none")
    if not re.fullmatch("[1-9][0-9]*", version):
        raise StateFileError(f"{source} is damaged: its format version is {version!r:.20}")
    if version != str(FORMAT_VERSION):
        raise StateFileError(
            f"{source} has format version {version:.20}, and this attnmux reads up to {FORMAT_VERSION}: upgrade attnmux"
        )
    try:
        checksums: dict[str, str] = json.loads(metadata["checksums"])
        is_whole = checksums[_MANIFEST] == _checksum([metadata[_MANIFEST].encode()])
    except (ValueError, TypeError, KeyError, RecursionError):
        is_whole = False
    if not is_whole:
        raise StateFileError(f"{source} is damaged: the checksum of its manifest does not match")
    return checksums


def _check_specs(stored: dict[str, TensorSpec], tensors: dict[str, _StoredTensor], source: str) -> None:
    """After this, no size that the manifest claims exceeds the file's own."""
    claimed = {name: tensor.spec for name, tensor in tensors.items()}
    for name in claimed | stored:
        if stored.get(name) != claimed.get(name):
            raise StateFileError(
                f"{source} is damaged: it has {stored.get(name)} for {name:.80}, but claims {claimed.get(name)}"
            )
