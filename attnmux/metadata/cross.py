"""Keeps a self-attention step and the cross-attention step that it carries on the same requests."""

import numpy as np

from attnmux.arrays import Ints, IntsLike, as_ints
from attnmux.errors import InvalidInputError
from attnmux.kvcache.core import CacheCore
from attnmux.kvcache.ids import Requests
from attnmux.kvcache.views import RequestTables
from attnmux.metadata.batch import Batch
from attnmux.metadata.step import Step


def cross_batch(batch: Batch) -> Batch:
    """The cross-attention step for the same queries."""
    seq_lens_kv = no_new_keys(batch.seq_lens) if batch.seq_lens_kv is None else batch.seq_lens_kv
    return Batch(batch.seq_lens, seq_lens_kv, batch.num_contexts, request_ids=batch.request_ids)


def no_new_keys(seq_lens: IntsLike | None) -> Ints:
    """The `seq_lens_kv` of a step that finds the encoder's keys in the cache."""
    return np.zeros_like(as_ints(seq_lens, "seq_lens"))


def check_encoders(cache: CacheCore, cross_cache: CacheCore, requests: Requests, seq_lens_kv: IntsLike | None) -> None:
    """Checks the encoders of a step's requests, and tells the prefix cache which requests' keys depend on one.

    Raises:
        InvalidInputError: A request would attend over another request's encoder, or has lost its own.
    """
    cache.check_paired(cross_cache, requests)
    twins = cross_cache.find(requests.ids, known=False)
    _check_none_lost(cache, requests, twins, seq_lens_kv)
    if cache.reuses_prefixes:
        encoder_lens = cross_cache.lengths(twins)
        if seq_lens_kv is not None:
            encoder_lens = encoder_lens + as_ints(seq_lens_kv, "seq_lens_kv", len(requests.ids))
        cache.note_encoders(requests, encoder_lens)


def _check_none_lost(cache: CacheCore, requests: Requests, twins: Requests, seq_lens_kv: IntsLike | None) -> None:
    """`twins` are the requests with the same ids in the cross cache."""
    if np.count_nonzero(twins.records) == len(requests.ids):
        return
    # A request that was forked in the self-attention cache alone would attend over no encoder at all.
    lost = (twins.records == 0) & (cache.lengths(requests) > 0)
    if seq_lens_kv is not None:
        lost &= as_ints(seq_lens_kv, "seq_lens_kv", len(requests.ids)) == 0
    if lost.any():
        raise InvalidInputError(
            f"request {requests.ids[lost.argmax()]!r} has cached tokens but is not in the cross cache: fork it there "
            "too, or `extend` it there by 0 if it has no encoder"
        )


def check_same_batch(cross: Step, parent: Step) -> None:
    """Raises InvalidInputError unless a cross step is for the queries of the self-attention step that carries it."""
    _check_same("seq_lens", _real_lens(cross), _real_lens(parent))
    if isinstance(cross.tables, RequestTables) and isinstance(parent.tables, RequestTables):
        _check_same("request_ids", cross.tables.ids, parent.tables.ids)


def _real_lens(step: Step) -> list[int]:
    lens: list[int] = step.rows.q_lens[: step.rows.num_real].tolist()
    return lens


def _check_same(name: str, got: object, expected: object) -> None:
    if got != expected:
        raise InvalidInputError(f"metadata.cross has {name} {got!r:.200}, expected {expected!r:.200} like its parent")
