"""Reading a caller's dict of requests into a batch, and cutting long contexts into chunks."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux.arrays import Ints, IntsLike, as_ints, indptr
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.probe import feature_shape
from attnmux.kvcache.ids import RequestId, as_request_id


class TokenBatch(NamedTuple):
    """Checked token ids for some requests, packed in the caller's order."""

    ids: list[RequestId]
    tokens: Ints
    lens: Ints

    def by_request(self) -> dict[RequestId, Ints]:
        """Each request's own tokens."""
        bounds = pairwise(indptr(self.lens).tolist())
        return {request_id: self.tokens[start:end] for request_id, (start, end) in zip(self.ids, bounds, strict=True)}


def read_ids(requests: object, name: str) -> list[RequestId]:
    """Checks the keys of the dict that the caller passed as the argument `name`."""
    if not isinstance(requests, Mapping) or not requests:
        raise InvalidInputError(f"{name} must be a dict with at least one request id, got {requests!r:.80}")
    return [key if type(key) is int else as_request_id(key) for key in requests]


def read_tokens(requests: Mapping[Any, IntsLike], name: str, vocab_size: int) -> TokenBatch:
    """Checks a dict of token ids by request, which the caller passed as the argument `name`."""
    ids = read_ids(requests, name)
    tokens: list[int] = []
    lens = []
    for request_id, row in requests.items():
        if type(row) is not list or not row:  # A plain list needs no closer look, and decode steps bring hundreds.
            row = _as_list(row, f"{name}[{request_id!r}]")
        tokens += row
        lens.append(len(row))
    return TokenBatch(ids, as_ints(tokens, f"the token ids in {name}", high=vocab_size - 1), np.array(lens))


def read_features(sources: Mapping[Any, object], model: Any) -> Tensor:
    """Checks Whisper's audio features, and stacks them on the model's device and in its dtype."""
    shape = feature_shape(model.config)
    for request_id, features in sources.items():
        if not isinstance(features, Tensor | np.ndarray) or tuple(features.shape) != shape:
            got = getattr(features, "shape", type(features).__name__)
            raise InvalidInputError(f"sources[{request_id!r}] must be features of shape {shape}, got {got}")
    return torch.stack([torch.as_tensor(features).to(model.device, model.dtype) for features in sources.values()])


def chunked(contexts: dict[RequestId, Ints], chunk_size: int) -> Iterator[TokenBatch]:
    """Packs contexts into steps of at most `chunk_size` tokens.

    An empty context still gets a row. Under Star, that is how a rank without a share learns the context's length.
    """
    rows: dict[RequestId, Ints] = {}
    room = chunk_size
    for request_id, remaining in contexts.items():
        while True:
            rows[request_id] = remaining[:room]
            remaining = remaining[room:]
            room -= len(rows[request_id])
            if not room:
                yield _pack(rows)
                rows = {}
                room = chunk_size
            if not len(remaining):
                break
    if rows:
        yield _pack(rows)


def _as_list(row: object, name: str) -> list[int]:
    if isinstance(row, Tensor | np.ndarray):
        row = row.tolist()
    if not isinstance(row, list | tuple | range) or not row:
        raise InvalidInputError(f"{name} must be a list of one or more ids, got {row!r:.80}")
    return list(row)


def _pack(rows: dict[RequestId, Ints]) -> TokenBatch:
    tokens = list(rows.values())
    return TokenBatch(list(rows), np.concatenate(tokens), np.array([len(row) for row in tokens]))
