"""`prepare()`: loads the batch that the caller has assigned. It never allocates pages, and commits nothing."""

from collections.abc import Sized

import numpy as np

from attnmux.arrays import as_ints, check_type
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.manager import KVCacheManager
from attnmux.limits import MAX_POSITION
from attnmux.metadata.batch import Batch, KVCacheParams
from attnmux.metadata.core import MetadataCore
from attnmux.metadata.cross import check_same_batch
from attnmux.metadata.placing import find_requests, load_padding, place_in_cache, place_without_cache, unload
from attnmux.metadata.rows import Rows
from attnmux.metadata.tables import GivenTables, Tables


def prepare(core: MetadataCore, cross: MetadataCore | None) -> None:
    """Prepares a metadata object and the cross-attention metadata that it carries: both, or neither."""
    cores = [core] if cross is None else [core, cross]
    try:
        for each in cores:
            if each.is_stepping():
                each.reload()
            else:
                _load_assigned(each)
        if cross is not None:
            check_same_batch(cross.latest_step(), core.latest_step())
    except BaseException:
        outside_steps = [each for each in cores if each.transaction is None]
        for each in outside_steps:
            each.invalidate("the last prepare() failed")
        for each in outside_steps:
            unload(each)
        raise


def _load_assigned(core: MetadataCore) -> None:
    batch = core.assigned
    manager = core.manager
    params = batch.kv_cache_params
    check_type(params, "kv_cache_params", KVCacheParams)
    if params is not None and params.use_cache is not True and isinstance(params.use_cache, Sized):
        raise InvalidInputError(
            f"the first field of KVCacheParams is use_cache, which must be True or False, got {params.use_cache!r:.80}"
        )
    core.start_step()
    if batch.seq_lens is None:
        if manager is None or core.shape is None:
            raise InvalidInputError("prepare() needs seq_lens")
        load_padding(core, manager)
        return

    rows = Rows(batch.seq_lens, batch.seq_lens_kv, batch.num_contexts, batch.num_queries)
    if manager is not None and (params is None or params.use_cache):
        core.load(rows, _place_with_tables(core, manager, rows, batch), batch.position_ids)
        return
    if core.shape is not None or _has_cached_tokens(params):
        raise InvalidInputError("cached tokens and graph metadata need a kv_cache_manager and use_cache=True")
    place_without_cache(core, rows, batch)
    core.load(rows, None, batch.position_ids)


def _place_with_tables(core: MetadataCore, manager: KVCacheManager, rows: Rows, batch: Batch) -> Tables:
    """Completes the rows, and returns the caller's block tables if it gives any, or else the manager's."""
    params = batch.kv_cache_params
    if params is None or params.num_cached_tokens_per_seq is None:
        raise InvalidInputError("prepare() needs kv_cache_params=KVCacheParams(True, num_cached_tokens_per_seq)")
    if manager.core.has_state and core.shape is not None and rows.count:
        raise UnsupportedError("a graph over a cache with recurrent state needs step(), which takes the state's slots")
    cached = as_ints(params.num_cached_tokens_per_seq, "num_cached_tokens_per_seq", rows.count)

    if params.block_ids_per_seq is not None:
        manager.core.check_open()
        place_in_cache(core, manager, rows, cached, batch, None)
        _allow_long_rows(core, rows)
        given = GivenTables(manager, params, rows)
        core.had_given_tables = True
        if core.shape is None and rows.slots.any():  # A graph is often captured on made-up tables, which prove nothing.
            manager.core.note_given_tables()
        if manager.core.reuses_prefixes and given.writes.pool_slots is not None:
            manager.core.note_given_writes(given.writes.pool_slots)
        return given

    if params.table_rows is not None or params.dummy_page is not None:
        raise InvalidInputError("table_rows and dummy_page describe block_ids_per_seq, which is missing")
    if batch.request_ids is None:
        raise InvalidInputError("prepare() needs block_ids_per_seq, or request_ids to use the manager's tables")
    requests = find_requests(manager, batch.request_ids, rows, known=True)
    place_in_cache(core, manager, rows, cached, batch, None)
    tables = manager.core.tables(requests, rows.count)
    new_keys = rows.writes(rows.positions())
    tables.check_explicit(rows.cached, rows.slots, new_keys.rows, new_keys.slots)
    return tables


def _allow_long_rows(core: MetadataCore, rows: Rows) -> None:
    """The cache's `max_seq_len` doesn't limit the caller's tables, so layers that relied on it must look again."""
    if not np.count_nonzero(rows.totals > core.max_seq_len):
        return
    if core.shape is not None and core.relies_on_max_seq_len:
        row = rows.totals.argmax()
        raise InvalidInputError(
            f"row {row} would have {rows.totals[row]} tokens, past max_seq_len={core.max_seq_len}, and this graph has "
            "left out a window or a chunk of at least that size; give the cache a larger max_seq_len"
        )
    core.bindings.clear()
    core.max_seq_len = MAX_POSITION


def _has_cached_tokens(params: KVCacheParams | None) -> bool:
    if params is None or params.num_cached_tokens_per_seq is None:
        return False
    return bool(as_ints(params.num_cached_tokens_per_seq, "num_cached_tokens_per_seq").any())
