"""What exporting and loading have in common: a cache's format, and where it keeps each row of a request's tensors."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from attnmux.arrays import Ints
from attnmux.device import upload
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.description import CacheFormat, LayerFormat, StateDescription, StateFormat, dtype_name
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.provenance import Rule
from attnmux.kvcache.states import ZERO_SLOT
from attnmux.kvcache.storage import LayerPool, Storage, as_words
from attnmux.kvcache.tables import RELEASED
from attnmux.parallel.mapping import Mapping
from attnmux.parallel.placement import Share


@dataclass(frozen=True)
class CacheParts:
    """The cache that a request leaves or enters."""

    ledger: Ledger
    storage: Storage
    prefixes: PrefixIndex
    cache_type: CacheType
    mapping: Mapping
    rules_seen: dict[int, set[Rule]]

    @cached_property
    def format(self) -> CacheFormat:
        """What another cache must have in common with this one."""
        mapping = self.mapping
        cp_config = None
        if mapping.cp_config is not None and (mapping.star or mapping.cp_size > 1):
            cp_config = mapping.cp_config.model_dump()
        layers = [None if layer is None else self._layer_format(layer) for layer in self.storage.layers]
        states = []
        for layer_idx, tensors in enumerate(self.storage.states):
            for name, tensor in sorted(tensors.items()):
                states.append(StateFormat(layer_idx, name, tuple(tensor.shape[1:]), dtype_name(tensor.dtype)))
        return CacheFormat(
            cache_type=self.cache_type,
            layers=tuple(layers),
            states=tuple(states),
            tp_size=mapping.tp_size,
            tp_rank=mapping.tp_rank,
            cp_size=mapping.cp_size,
            cp_rank=mapping.cp_rank,
            cp_config=cp_config,
        )

    def stored_tokens(self, num_tokens: int, context_len: int) -> "StoredTokens":
        """What this rank stores of a request."""
        if self.ledger.stripes is not None:
            return StoredTokens(int(self.ledger.stripes.count_before(num_tokens)))
        if not context_len:
            return StoredTokens(num_tokens)
        share = Share.of(np.array([context_len]), self.mapping)
        count = int(share.count_before(np.array([num_tokens]))[0])
        if self.stores_tail:
            count += max(num_tokens - context_len, 0)
        anchor = int(share.anchor[0])
        return StoredTokens(count, anchor, -anchor % self.ledger.page_size)

    @property
    def stores_tail(self) -> bool:
        """Whether this rank stores what follows a context that Star attention has split."""
        return self.mapping.cp_rank == self.mapping.cp_size - 1

    def _layer_format(self, layer: LayerPool) -> LayerFormat:
        group = self.ledger.groups[layer.group]
        index_keys = layer.index_keys
        return LayerFormat(
            num_kv_heads=layer.k.shape[2],
            head_dim=layer.k.shape[3],
            v_head_dim=None if layer.v is None else layer.v.shape[3],
            dtype=dtype_name(layer.k.dtype),
            index_head_dim=None if index_keys is None else index_keys.shape[3],
            index_dtype=None if index_keys is None else dtype_name(index_keys.dtype),
            window=group.window,
            sink_tokens=group.sinks if group.window else 0,
            group=layer.group,
        )


class StoredTokens(NamedTuple):
    """The tokens of a request that one rank stores. Star's anchor has pages of its own, so a gap may follow it."""

    total: int
    anchor: int = 0
    gap: int = 0

    def slots_of(self, tokens: Ints) -> Ints:
        """The slot of each of these stored tokens."""
        return tokens + self.gap * (tokens >= self.anchor)

    def slot_of(self, token: int) -> int:
        """The same for one."""
        return token + self.gap * (token >= self.anchor)


class Rows:
    """Where some tensors of a cache hold the rows of an exported tensor.

    Args:
        index: For each leading axis of those tensors, each row's place along it.
        device: Their device.
    """

    def __init__(self, index: Ints, device: torch.device) -> None:
        self._num_axes = len(index)
        self._has_place = index[0] != RELEASED  # A cache that loads may keep fewer rows than the state has.
        self._all_have_places = bool(self._has_place.all())
        self._index = upload(index.astype(np.int64), device)

    def read(self, tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """A copy of some rows, on the device."""
        rows = as_words(tensor, self._num_axes)[tuple(self._index[:, start:stop])]
        return rows.view(tensor.dtype)

    def write(self, tensor: torch.Tensor, start: int, rows: torch.Tensor) -> None:
        """Writes some rows from the CPU, without waiting for the device."""
        target = as_words(tensor, self._num_axes)
        places = slice(start, start + len(rows))
        index = self._index[:, places]
        if rows.storage_offset() * rows.element_size() % target.element_size():
            rows = rows.clone()
        words = rows.view(target.dtype)
        if not self._all_have_places:
            kept = self._has_place[places].nonzero()[0]
            index = index[:, upload(kept, tensor.device)]
            words = words[torch.from_numpy(kept)]
        with torch.inference_mode():  # An engine's own tensors may have been made in it.
            target[tuple(index)] = words.to(tensor.device, non_blocking=True)


class Place(NamedTuple):
    """Where a cache keeps one of a request's tensors."""

    tensor: torch.Tensor
    rows: Rows


def find_places(cache: CacheParts, record: int, description: StateDescription) -> dict[str, Place]:
    """Locates each tensor of a record that this description fits, other than the token ids."""
    ledger = cache.ledger
    storage = cache.storage
    storage.streams.enter()
    stored = cache.stored_tokens(description.num_tokens, description.context_len)
    rows_by_group = []
    for group, hole in zip(ledger.groups, description.holes, strict=True):
        held_tokens = np.concatenate([np.arange(hole.start), np.arange(hole.end, stored.total)])
        slots = stored.slots_of(held_tokens)
        indices, offsets = np.divmod(slots, ledger.page_size)
        pages = group.pages_at(record, indices)
        rows_by_group.append(Rows(np.stack([pages, offsets]), storage.device))

    places = {}
    for layer_idx, layer in enumerate(storage.layers):
        if layer is not None:
            for kind, tensor in ("keys", layer.k), ("values", layer.v), ("index_keys", layer.index_keys):
                if tensor is not None:
                    places[f"{kind}.{layer_idx}"] = Place(tensor, rows_by_group[layer.group])
    if ledger.states is not None:
        kept = {age: slot for age, slot in enumerate(ledger.states.histories[record].tolist()) if slot != ZERO_SLOT}
        rows = Rows(np.array([[kept.get(age, RELEASED) for age in description.state_ages]]), storage.device)
        for layer_idx, tensors in enumerate(storage.states):
            for name, tensor in tensors.items():
                places[f"state.{layer_idx}.{name}"] = Place(tensor, rows)
    return places
