"""Reading a caller's arguments into a batch, and sending that to the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux.arrays import Ints, IntsLike, as_array, as_ints, check_range, indptr, ranges
from attnmux.device import upload
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.probe import feature_shape
from attnmux.kvcache.ids import RequestId, as_request_id


@dataclass(frozen=True, slots=True)
class Sampled:
    """Stands for a request's one new token in `PagedModel.step`, when that token is still on the device.

    Attributes:
        index: Where the token is in the step's `sampled` tensor.
    """

    index: int


class Wanted(NamedTuple):
    """Which results a step returns: the logits of all tokens or of each row's last, and these hidden states."""

    all_logits: bool = False
    hidden_layers: tuple[int, ...] = ()


class TokenBatch(NamedTuple):
    """Checked token ids for some requests, packed in the caller's order.

    Attributes:
        ids: Each row's request.
        tokens: The rows' tokens. A negative entry `t` stands for `sampled[~t]`.
        lens: The number of tokens in each row.
        sampled: Tokens on the device, or None if no entry stands for one.
    """

    ids: list[RequestId]
    tokens: Ints
    lens: Ints
    sampled: Tensor | None = None

    def by_request(self) -> dict[RequestId, Ints]:
        """Each request's own tokens."""
        bounds = pairwise(indptr(self.lens).tolist())
        return {request_id: self.tokens[start:end] for request_id, (start, end) in zip(self.ids, bounds, strict=True)}

    def take(self, rows: Ints) -> "TokenBatch":
        """The batch of these rows, in this order."""
        lens = self.lens[rows]
        tokens = self.tokens[ranges(indptr(self.lens)[rows], lens)]
        return TokenBatch([self.ids[row] for row in rows.tolist()], tokens, lens, self.sampled)

    def with_sampled(self, on_host: Tensor) -> "TokenBatch":
        """The batch with the values of its sampled tokens, given a copy of `sampled` on the host."""
        tokens = self.tokens.copy()
        places = tokens < 0
        tokens[places] = on_host.numpy()[~tokens[places]]
        return TokenBatch(self.ids, tokens, self.lens)

    def upload(self, device: torch.device, *others: Ints) -> list[Tensor]:
        """Gives the tokens and then the other arrays on the device, from one upload and without waiting for it."""
        arrays = [self.tokens, *others]
        if self.sampled is None:
            return _upload_together(arrays, device)
        places = np.flatnonzero(self.tokens < 0)
        *results, targets, sources = _upload_together([*arrays, places, ~self.tokens[places]], device)
        results[0].index_copy_(0, targets, self.sampled.index_select(0, sources).long())
        return results


def read_ids(requests: object, name: str) -> list[RequestId]:
    """Checks the keys of the dict that the caller passed as the argument `name`."""
    if not isinstance(requests, Mapping) or not requests:
        raise InvalidInputError(f"{name} must be a dict with at least one request id, got {requests!r:.80}")
    return [key if type(key) is int else as_request_id(key) for key in requests]


def read_tokens(
    requests: Mapping[Any, IntsLike | Sampled], name: str, vocab_size: int, sampled: Tensor | None = None
) -> TokenBatch:
    """Checks a dict of token ids by request, which the caller passed as the argument `name`.

    A row may be a `Sampled` only if `sampled` is given.
    """
    ids = read_ids(requests, name)
    tokens: list[int] = []
    lens = []
    sampled_places = []
    sampled_indices = []
    for request_id, row in requests.items():
        if isinstance(row, Sampled):
            sampled_places.append(len(tokens))
            sampled_indices.append(row.index)
            row = [0]
        elif type(row) is not list or not row:  # A plain list needs no closer look, and decode steps bring hundreds.
            row = _as_list(row, f"{name}[{request_id!r}]")
        tokens += row
        lens.append(len(row))
    checked = as_ints(tokens, f"the token ids in {name}", high=vocab_size - 1)
    if not sampled_places:
        return TokenBatch(ids, checked, np.array(lens))

    if sampled is None:
        raise InvalidInputError(f"{name} has a Sampled token, which only step() takes, and only with sampled=")
    indices = as_ints(sampled_indices, "the index of a Sampled token", high=len(sampled) - 1)
    if sampled.is_cpu:
        check_range(sampled.numpy()[indices], "the token ids in sampled", vocab_size - 1)
    checked[sampled_places] = ~indices
    return TokenBatch(ids, checked, np.array(lens), sampled)


def check_sampled(sampled: object, device: torch.device) -> None:
    """Checks the argument `sampled` of a step, as far as that needs no look at its values."""
    if not isinstance(sampled, Tensor):
        raise InvalidInputError(f"sampled must be a tensor, got a {type(sampled).__name__}")
    if (
        sampled.ndim != 1
        or not len(sampled)
        or sampled.dtype not in (torch.int32, torch.int64)
        or sampled.device != device
    ):
        raise InvalidInputError(
            f"sampled must be a flat tensor of one or more integers on {device}, "
            f"got {list(sampled.shape)} of {sampled.dtype} on {sampled.device}"
        )


def read_hidden_layers(hidden_layers: object) -> tuple[int, ...]:
    """Checks the argument of that name. Only the model's pass can tell whether an index is in range."""
    layers = as_array(hidden_layers, "hidden_layers")
    if layers.ndim != 1:
        raise InvalidInputError(f"hidden_layers must be a list of indices, got {hidden_layers!r:.80}")
    return tuple(layers.tolist())


def read_features(sources: Mapping[Any, object], model: Any) -> Tensor:
    """Checks Whisper's audio features, and stacks them on the model's device and in its dtype."""
    shape = feature_shape(model.config)
    for request_id, features in sources.items():
        if not isinstance(features, Tensor | np.ndarray) or tuple(features.shape) != shape:
            got = getattr(features, "shape", type(features).__name__)
            raise InvalidInputError(f"sources[{request_id!r}] must be features of shape {shape}, got {got}")
    return torch.stack([torch.as_tensor(features).to(model.device, model.dtype) for features in sources.values()])


def _as_list(row: object, name: str) -> list[int]:
    if isinstance(row, Tensor | np.ndarray):
        row = row.tolist()
    if not isinstance(row, list | tuple | range) or not row:
        raise InvalidInputError(f"{name} must be a list of one or more ids, got {row!r:.80}")
    return list(row)


def _upload_together(arrays: list[Ints], device: torch.device) -> list[Tensor]:
    return list(upload(np.concatenate(arrays), device).split_with_sizes([len(array) for array in arrays]))
