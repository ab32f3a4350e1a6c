"""A request outside any cache: its description, and its tensors, which can be read a piece at a time."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple, NoReturn

import torch

from attnmux.arrays import as_int
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.description import StateDescription, named_dtype

TOKEN_IDS = "token_ids"
_PIECE_BYTES = 2**26


class TensorSpec(NamedTuple):
    """The shape and the dtype of one of a state's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def row_bytes(self) -> int:
        """The size of one entry along the first axis."""
        return prod(self.shape[1:]) * self.dtype.itemsize


class Piece(NamedTuple):
    """The rows `[start, stop)` of one of a state's tensors."""

    name: str
    start: int
    stop: int


class RequestState:
    """All that a cache knows of one request. `KVCacheManager.export` makes one, and `load` takes it.

    Its tensors are `keys.N`, `values.N` and `index_keys.N`, with a row for each token that layer `N` holds;
    `state.N.NAME`, with a row for each recurrent state that is kept; and `token_ids`.

    Args:
        description: All but the tensors' data.
        read: Takes a tensor's name, a start and a stop, and gives those rows on the CPU. They must not change later.

    Attributes:
        specs: The shape and the dtype of each tensor, by name.
    """

    def __init__(self, description: StateDescription, read: Callable[[str, int, int], torch.Tensor]) -> None:
        self.description = description
        self.specs = specs_of(description)
        self._read = read

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a RequestState cannot be copied or pickled; save it to a file, or send it to a rank")

    @property
    def num_tokens(self) -> int:
        """The request's length, across all ranks."""
        return self.description.num_tokens

    @property
    def num_bytes(self) -> int:
        """The size of all its tensors."""
        return sum(spec.shape[0] * spec.row_bytes for spec in self.specs.values())

    def pieces(self) -> Iterator[Piece]:
        """Yields every row of every tensor, in pieces of at most 64 MiB or one row. `load` reads these, in order."""
        for name, spec in self.specs.items():
            rows_per_piece = max(_PIECE_BYTES // spec.row_bytes, 1)
            for start in range(0, spec.shape[0], rows_per_piece):
                yield Piece(name, start, min(start + rows_per_piece, spec.shape[0]))

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Reads some rows of a tensor.

        Args:
            name: A key of `specs`.
            start: The first row.
            stop: The row after the last.

        Returns:
            A contiguous tensor on the CPU. Do not write to it.

        Raises:
            InvalidInputError: There are no such rows, or their source cannot give them.
        """
        spec = self.specs.get(name)
        if spec is None:
            raise InvalidInputError(f"this state has no tensor {name!r}")
        stop = as_int(stop, "stop", 0, spec.shape[0])
        start = as_int(start, "start", 0, stop)
        rows = self._read(name, start, stop)
        expected = TensorSpec((stop - start, *spec.shape[1:]), spec.dtype)
        if TensorSpec(tuple(rows.shape), rows.dtype) != expected or not rows.is_cpu:
            raise InvalidInputError(
                f"rows {start} to {stop} of {name} are {list(rows.shape)} {rows.dtype} on {rows.device}, "
                f"expected {list(expected.shape)} {expected.dtype} on the CPU"
            )
        return rows.contiguous()

    def with_fingerprint(self, fingerprint: str) -> "RequestState":
        """Returns the same state, marked with the model that computed it.

        Args:
            fingerprint: Any text. It becomes `description.fingerprint`, which is the caller's to compare.
        """
        return RequestState(StateDescription(**{**dict(self.description), "fingerprint": fingerprint}), self._read)


def check_readable(state: RequestState) -> None:
    """Raises InvalidInputError if a state's source is gone: its file is closed, or its lazy request has changed."""
    piece = next(state.pieces(), None)
    if piece is not None:
        state.read(piece.name, 0, 1)


def specs_of(description: StateDescription) -> dict[str, TensorSpec]:
    """The tensors that a description calls for."""
    specs = {}
    for layer_idx, layer in enumerate(description.format.layers):
        if layer is None:
            continue
        hole = description.holes[layer.group]
        rows = description.num_stored - (hole.end - hole.start)
        dtype = named_dtype(layer.dtype)
        specs[f"keys.{layer_idx}"] = TensorSpec((rows, layer.num_kv_heads, layer.head_dim), dtype)
        if layer.v_head_dim is not None:
            specs[f"values.{layer_idx}"] = TensorSpec((rows, layer.num_kv_heads, layer.v_head_dim), dtype)
        if layer.index_head_dim is not None and layer.index_dtype is not None:
            specs[f"index_keys.{layer_idx}"] = TensorSpec(
                (rows, 1, layer.index_head_dim), named_dtype(layer.index_dtype)
            )
    for state in description.format.states:
        shape = (len(description.state_ages), *state.shape)
        specs[f"state.{state.layer_idx}.{state.name}"] = TensorSpec(shape, named_dtype(state.dtype))
    if description.prompt is not None:
        specs[TOKEN_IDS] = TensorSpec((description.prompt.num_token_ids,), torch.int64)
    return specs
