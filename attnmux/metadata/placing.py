"""What `step()` and `prepare()` have in common: from a batch to rows that stand in their requests, ready to load."""

import numpy as np

from attnmux.arrays import Ints, as_ints
from attnmux.device import is_capturing
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.ids import Requests
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.states import check_mapping_suits_state
from attnmux.metadata.batch import Batch
from attnmux.metadata.bidirectional import read_spans, spans_of_step
from attnmux.metadata.core import MetadataCore
from attnmux.metadata.rows import Rows


def find_requests(manager: KVCacheManager, request_ids: object, rows: Rows, known: bool) -> Requests:
    """Looks up one request for each row. Unless `known`, an id may be new."""
    requests = manager.core.find(request_ids, known=known)
    if len(requests.ids) != rows.count:
        raise InvalidInputError(f"request_ids has {len(requests.ids)} entries, expected {rows.count} like seq_lens")
    if rows.count > manager.max_batch_size:
        raise InvalidInputError(f"a step of {rows.count} rows exceeds max_batch_size={manager.max_batch_size}")
    return requests


def place_without_cache(core: MetadataCore, rows: Rows, batch: Batch) -> None:
    """Completes rows that see only their own tokens."""
    if core.mapping.cp_size > 1 and not rows.cross:
        raise InvalidInputError("a context that is split across ranks needs a kv_cache_manager")
    rows.place(np.zeros(rows.count, np.int64))
    _mark_bidirectional(core, rows, batch.bidirectional_spans)
    whole_lens = _read_prompt_lens(batch.prompt_lens, rows)
    if core.mapping.star:
        rows.prompt_lens = whole_lens


def place_in_cache(
    core: MetadataCore,
    manager: KVCacheManager,
    rows: Rows,
    cached: Ints,
    batch: Batch,
    requests: Requests | None,
) -> None:
    """Completes rows that follow `cached` tokens. `requests` is given if the manager keeps their lengths."""
    if rows.cross != (manager.cache_type == CacheType.CROSS):
        raise InvalidInputError(
            f"seq_lens_kv selects cross attention and goes with a CROSS cache; got a {manager.cache_type.name} "
            f"cache {'with' if rows.cross else 'without'} it"
        )
    if manager.core.has_state:
        check_mapping_suits_state(core.mapping)
    rows.place(cached)
    _mark_bidirectional(core, rows, batch.bidirectional_spans)
    whole_lens = _read_prompt_lens(batch.prompt_lens, rows)
    if whole_lens is not None and core.mapping.star is None:
        whole_lens = None  # Only Star rotates and marks its contexts by them.

    shape = core.shape
    if shape is None:
        rows.prompt_lens = whole_lens
    elif shape.any_batch:
        shape.check_any_batch(rows)
        rows.prompt_lens = whole_lens
    else:
        tokens_per_row = shape.check_decode(rows, whole_lens)
        rows.num_contexts = 0

    if core.placement is not None and not rows.cross:
        context_lens = _context_lens(manager, requests, rows, whole_lens)
        rows.split_across_ranks(core.placement, context_lens, manager.tokens_per_block)
    elif requests is not None:
        manager.core.check_unsplit(requests)
    if not rows.cross and (core.stripes or manager.core.stripes):
        _stripe(core, manager, rows)

    if shape is None:
        return
    if shape.any_batch:
        rows.pad_tokens(shape.max_tokens, shape.num_rows)
        return
    rows.pad(shape.num_rows, tokens_per_row)
    if shape.tokens_per_row is None:
        core.shape = shape._replace(tokens_per_row=tokens_per_row)


def load_padding(core: MetadataCore, manager: KVCacheManager) -> None:
    """Loads graph metadata with padding rows alone, so that a replay writes nothing."""
    no_keys: list[int] | None = [] if manager.cache_type == CacheType.CROSS else None
    rows = Rows([], no_keys, num_contexts=0, num_queries=None)
    requests = manager.core.find([])
    place_in_cache(core, manager, rows, manager.core.lengths(requests), Batch(), requests)
    core.load(rows, manager.core.tables(requests, rows.count), None)


def unload(core: MetadataCore) -> None:
    """Forgets a step that has failed. A graph gets padding, so that a replay cannot write to pages handed back."""
    core.last = None
    manager = core.manager
    if manager is None or core.shape is None or not core.shape.is_known:
        return
    if not manager.core.closed and not is_capturing(manager.device):
        load_padding(core, manager)


def _stripe(core: MetadataCore, manager: KVCacheManager, rows: Rows) -> None:
    """The cache counts its own slots too, as for a rewind, so it must deal out the tokens in the same way."""
    if core.stripes is None or core.stripes != manager.core.stripes:
        raise InvalidInputError(
            "exact context parallelism needs the same mapping for the cache and the metadata, got "
            f"{manager.mapping!r} and {core.mapping!r}"
        )
    rows.stripe_across_ranks(core.stripes)


def _mark_bidirectional(core: MetadataCore, rows: Rows, spans: object) -> None:
    if spans is None:
        return
    if rows.cross:
        raise InvalidInputError("bidirectional_spans belong to self attention, but this step has seq_lens_kv")
    rows.given_spans = read_spans(spans, rows.count)
    rows.bidirectional = spans_of_step(rows.given_spans, rows.cached, rows.totals)
    if rows.bidirectional is not None and core.mapping.cp_size > 1:
        raise UnsupportedError("a context that is split across ranks cannot have bidirectional_spans")


def _read_prompt_lens(prompt_lens: object, rows: Rows) -> Ints | None:
    if prompt_lens is None:
        return None
    rows.given_prompt_lens = as_ints(prompt_lens, "prompt_lens", rows.count)
    return rows.given_prompt_lens


def _context_lens(manager: KVCacheManager, requests: Requests | None, rows: Rows, given: Ints | None) -> Ints:
    """The whole length of each row's context. The manager remembers it from a request's first step."""
    if requests is None:
        if given is None:
            raise InvalidInputError("across ranks, prepare() needs each row's whole context length in prompt_lens")
        return given
    known = manager.core.context_lens(requests)
    if ((known == 0) & (rows.cached > 0)).any():
        raise InvalidInputError("a request that was filled on one rank cannot continue across ranks")
    if given is None:
        return known
    differs = (known > 0) & (given != known)
    if differs.any():
        row = differs.argmax()
        raise InvalidInputError(
            f"prompt_lens[{row}] is {given[row]}, but that request's context has {known[row]} tokens"
        )
    return given
