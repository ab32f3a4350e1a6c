"""What a step tells the cache's manager, and asks it, beyond lengths: how tokens were computed, and on which rank."""

from collections.abc import Iterable

import numpy as np

from attnmux.arrays import Bools, Ints, IntsLike, as_ints, ceil_div
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import RequestId
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.reservation import Reservation
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.parallel.mapping import Mapping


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


def check_cross_requests(cross: KVCacheManager, ids: list[RequestId], cached: Ints, new_keys: IntsLike | None) -> None:
    """A request that was forked in the self-attention cache alone would attend over no encoder at all."""
    held = cross._ledger.find(ids, known=False)[1]
    if np.count_nonzero(held) < len(ids):
        keys = 0 if new_keys is None else as_ints(new_keys, "seq_lens_kv", len(ids))
        if (lost := (held == 0) & (cached[: len(ids)] > 0) & (keys == 0)).any():
            raise InvalidInputError(
                f"request {ids[lost.argmax()]!r} has cached tokens but is not in the cross cache: fork it there too, "
                "or `extend` it there by 0 if it has no encoder"
            )


def commit(
    manager: KVCacheManager, reservation: Reservation, rows: Rows, layers: Iterable[PlanParams], mapping: Mapping
) -> None:
    reusable: Bools | bool = False
    paths_reusable = False
    if manager.config.enable_block_reuse and not rows.shard:
        layers = list(layers)
        reusable, paths_reusable = _reusable(manager, rows, layers, mapping), _paths_reusable(manager, layers)
    ledger, held, count = manager._ledger, reservation.rows, rows.num_real
    if shard := rows.shard:  # first, or windows would release pages by positions that aren't this rank's
        ledger.context_len[held], ledger.remote_tail[held] = shard.context_lens[:count], not shard.stores_tail
    manager._commit(reservation, rows.totals[:count], reusable, paths_reusable)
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


def _paths_reusable(manager: KVCacheManager, layers: list[PlanParams]) -> bool:
    """Whether a path of a tree got what causal steps would give it. Windows, chunks and biases count other nodes."""
    return not (manager.mapping and manager.mapping.cp_config) and not any(
        each.mask == "full" or each.star or each.window or each.chunk or each.bias for each in layers
    )
