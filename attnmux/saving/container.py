"""Safetensors files whose tensors go in and out a piece at a time.

The library writes only tensors that are all in memory at once, and what it reads stays mapped. So it checks and parses
a file here, while the tensors' bytes are streamed.
"""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import Any

import torch

from attnmux.errors import UnsupportedError
from attnmux.kvcache.request_state import TensorSpec
from attnmux.saving.manifest import StateFileError, raw_bytes

_LENGTH_BYTES = 8  # A file begins with its header's length.
_DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in _DTYPE_CODES.items()}


def header_for(specs: dict[str, TensorSpec], metadata: dict[str, str]) -> bytes:
    """The start of a file in which these tensors follow, in this order."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, spec in specs.items():
        if spec.dtype not in _DTYPE_CODES:
            raise UnsupportedError(f"{name} is {spec.dtype}, which a state file cannot hold")
        end = start + _num_bytes(spec)
        entries[name] = {"dtype": _DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def read_metadata(path: str) -> dict[str, str]:
    """The header's strings. Raises StateFileError if it is no whole safetensors file."""
    with _parsed(path) as file:
        return file.metadata() or {}


class TensorReader:
    """Reads rows of the tensors in an open file. It keeps to that file even if another takes its name.

    Attributes:
        specs: Each tensor's shape and dtype. Together they fill the file exactly.

    Raises:
        StateFileError: It is no whole safetensors file.
    """

    def __init__(self, file: BufferedReader, path: str) -> None:
        self._file = file
        self._path = path
        self._modified_at = self._modification_time()
        self.specs = _read_specs(path)
        if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
            raise StateFileError(f"{path} was replaced while it was being opened; open it again")
        self._starts = {}
        start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
        for name, spec in self.specs.items():
            self._starts[name] = start
            start += _num_bytes(spec)

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """A new tensor with the rows from `start` up to `stop`."""
        if self._file.closed:
            raise StateFileError(f"{self._path} is closed: load its states inside the with block of open_states")
        spec = self.specs[name]
        rows = torch.empty(stop - start, *spec.shape[1:], dtype=spec.dtype, device="cpu")
        self._file.seek(self._starts[name] + start * spec.row_bytes)
        if self._file.readinto(raw_bytes(rows).numpy().data) != rows.nbytes:
            raise StateFileError(f"{self._path} was truncated while it was open")
        if self._modification_time() != self._modified_at:  # These may not be the bytes whose checksum was compared.
            raise StateFileError(f"{self._path} was overwritten while it was open")
        return rows

    def _modification_time(self) -> int:
        return os.fstat(self._file.fileno()).st_mtime_ns


def _read_specs(path: str) -> dict[str, TensorSpec]:
    """Gives the tensors in the order of their bytes."""
    specs = {}
    with _parsed(path) as file:
        for name in file.offset_keys():
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in _DTYPES:
                raise StateFileError(f"{path} has a tensor of {tensor.get_dtype()}, which no state has")
            specs[name] = TensorSpec(tuple(tensor.get_shape()), _DTYPES[tensor.get_dtype()])
    return specs


@contextmanager
def _parsed(path: str) -> Iterator[Any]:
    """The library's view of a file. It refuses sizes that are not the file's."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise StateFileError(f"{path} is truncated, has a damaged header, or is no safetensors file: {error}") from None


def _num_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize
