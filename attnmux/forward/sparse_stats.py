"""Counting the pages that sparse layers read, on the device, so that a step never waits for the count."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from attnmux.device import allocate
from attnmux.errors import InvalidInputError
from attnmux.kvcache.manager import KVCacheManager


class KeysRead(NamedTuple):
    """The share of the keys that sparse layers have read, out of those that they would have read without `sparse`.

    It is counted in whole pages, over all queries and KV heads. A phase that has not run sparsely has None.

    Attributes:
        prefill: The share for the tokens of prompts, their dense ends included.
        decode: The share for decode tokens.
    """

    prefill: float | None
    decode: float | None


class Tallies(NamedTuple):
    """For each phase, two int64 counts on the device: the pages that were read, and those that could have been."""

    prefill: torch.Tensor
    decode: torch.Tensor


_tallies: WeakKeyDictionary[KVCacheManager, Tallies] = WeakKeyDictionary()


def tallies_of(cache: KVCacheManager) -> Tallies:
    """Returns the counts that all the layers and metadata objects of a cache add to."""
    if cache not in _tallies:
        _tallies[cache] = Tallies(allocate(2, torch.int64, cache.device), allocate(2, torch.int64, cache.device))
    return _tallies[cache]


def keys_read(cache: KVCacheManager, *, reset: bool = False) -> KeysRead:
    """Says how much of a cache its sparse layers have read so far. It waits for the work that is queued on the device.

    Args:
        cache: The cache.
        reset: Whether to count from zero afterwards.

    Returns:
        The share for each phase.

    Raises:
        InvalidInputError: `cache` is not a `KVCacheManager`.
    """
    if not isinstance(cache, KVCacheManager):
        raise InvalidInputError(f"cache must be a KVCacheManager, got {cache!r:.80}")
    cache.core.streams.enter()
    tallies = tallies_of(cache)
    shares = KeysRead(prefill=_share(tallies.prefill), decode=_share(tallies.decode))
    if reset:
        for tally in tallies:
            tally.zero_()
    return shares


def _share(tally: torch.Tensor) -> float | None:
    read, candidates = tally.tolist()
    if not candidates:
        return None
    return float(read / candidates)
