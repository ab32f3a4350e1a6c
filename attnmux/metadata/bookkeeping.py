"""What a step tells the cache's manager, and asks it, beyond lengths: how tokens were computed, and on which rank."""

from collections.abc import Iterable

import numpy as np

from attnmux.arrays import Bools, Ints, ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.reservation import Reservation
from attnmux.mapping import Mapping
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows


def context_lens(manager: KVCacheManager, held: Ints | None, rows: Rows, given: Ints | None) -> Ints:
    """The whole length of each row's context. `held` has their rows in the manager, which remembers it."""
    if held is None:
        if given is None:
            raise InvalidInputError("across ranks, prepare() needs each row's whole context length in prompt_lens")
        return given
    known: Ints = manager._ledger.context_len[held]
    if ((known == 0) & (rows.cached > 0)).any():
        raise InvalidInputError("a request that was filled on one rank cannot continue across ranks")
    if given is not None and (differs := (known > 0) & (given != known)).any():
        i = differs.argmax()
        raise InvalidInputError(f"prompt_lens[{i}] is {given[i]}, but that request's context has {known[i]} tokens")
    return known if given is None else given


def commit(
    manager: KVCacheManager, reservation: Reservation, rows: Rows, layers: Iterable[PlanParams], mapping: Mapping
) -> None:
    reusable = manager.config.enable_block_reuse and not rows.shard and _reusable(manager, rows, layers, mapping)
    ledger, held, count = manager._ledger, reservation.rows, rows.num_real
    if shard := rows.shard:  # first, or windows would release pages by positions that aren't this rank's
        ledger.context_len[held], ledger.remote_tail[held] = shard.context_lens[:count], not shard.stores_tail
    manager._commit(reservation, rows.totals[:count], reusable)
    if shard:
        anchor_pages = ceil_div(shard.share.anchor[:count], ledger.page_size)
        anchor_pages[: rows.num_contexts] = 0  # the anchor's copy goes at the first query
        for group in ledger.groups:
            for i in (anchor_pages > group.released[held]).nonzero()[0]:
                ledger.release(group, held[i], 0, anchor_pages[i])


def _reusable(manager: KVCacheManager, rows: Rows, layers: Iterable[PlanParams], mapping: Mapping) -> Bools | bool:
    """Which rows were written under the rule that the cache's prefixes assume: its mapping's Star, or dense."""
    rules = {(params.mask, params.star) for params in layers} or {("causal", mapping.cp_config)}
    assumed = manager.mapping.cp_config if manager.mapping else None
    if rules != {("causal", assumed)}:
        return False
    return np.arange(rows.num_real) < (rows.num_contexts or 0) if assumed else True
