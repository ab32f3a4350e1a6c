"""Layers of different head sizes, and the device's copy of the page tables."""

import pytest
import torch

import attnmux
from attnmux import InvalidInputError, KVCacheManager, UnsupportedError
from attnmux.kvcache import sizing
from attnmux.kvcache.storage import PageFormat
from tests.helpers import make_cache

SIZES = {"num_kv_heads": [2, None, 2, 1], "head_dim": [8, None, 8, 16], "v_head_dim": [8, None, 4, 8]}


def allocated(cache_type=attnmux.CacheType.SELF, **changes):
    shape = {"num_layers": 4, "tokens_per_block": 4, **SIZES, **changes}
    return KVCacheManager(attnmux.KvCacheConfig(max_tokens=32), cache_type, **shape, dtype=torch.float32, device="cpu")


def wrapped():
    pools = [allocated().get_kv_buffers(layer) or (None, None) for layer in range(4)]
    return KVCacheManager.from_buffers(*zip(*pools, strict=True))


@pytest.mark.parametrize("build", [allocated, wrapped])
def test_keys_and_values_of_any_size_follow_a_fork_and_a_swap(build):
    cache = build()
    pools = [pool for layer in (0, 2, 3) for pool in cache.get_kv_buffers(layer)]
    assert [tuple(pool.shape[2:]) for pool in pools] == [(2, 8), (2, 8), (2, 8), (2, 4), (1, 16), (1, 8)]
    for pool in pools:
        pool.normal_()
    cache.extend(0, 3)
    cache.fork(0, 1)
    cache.extend(1, 1)
    cache.swap_out(1)
    cache.extend(2, 4)
    cache.swap_in(1)
    assert cache.get_batch_cache_indices([0, 1]) == [[0], [2]]
    assert all(torch.equal(pool[2, :3], pool[0, :3]) for pool in pools)
    assert cache.get_kv_buffers(1) is None and cache.get_buffers(0).shape == (8, 2, 4, 2, 8)
    with pytest.raises(UnsupportedError, match="get_kv_buffers"):
        cache.get_buffers(2)


def test_sizes_that_do_not_fit_are_refused():
    for changes in {"head_dim": [8, 8]}, {"head_dim": [8, 8, None, 8]}, {"v_head_dim": 0}:
        with pytest.raises(InvalidInputError, match=f"^{next(iter(changes))}"):
            allocated(**changes)
    with pytest.raises(InvalidInputError, match="stores no values"):
        allocated(attnmux.CacheType.SELFKONLY)
    with pytest.raises(InvalidInputError, match="same proportion"):
        KVCacheManager.from_buffers([torch.zeros(8, 4, 2, 8)], [torch.zeros(4, 8, 2, 4).transpose(0, 1)])


def test_the_memory_fraction_covers_each_layers_own_size_and_the_state(monkeypatch):
    monkeypatch.setattr(sizing, "_free_bytes", lambda *_: 2_000_000)
    config = attnmux.KvCacheConfig(free_gpu_memory_fraction=0.5)
    heads, *dims = SIZES.values()
    grouping = sizing.group_layers(config, 4, heads, dict(zip("kv", dims, strict=True)), has_state=True)
    state = sizing.state_shape(config, attnmux.CacheType.SELF, [{"a": ((1000,), torch.float32)}], 24, None)
    page = PageFormat(4, torch.float16, torch.device("cuda"), torch.float16, has_summaries=False)
    assert state.num_bytes == 200_000
    assert sizing.pool_sizes(config, grouping, page, None, None, state.num_bytes) == [800_000 // (4 * 80 * 2)]


def test_a_planned_steps_entries_stay_on_the_device_when_its_table_moves():
    cache = make_cache(1024, page=1)
    cache.extend(0, 16)
    planned = cache.core.tables(cache.core.find([0]), 1)
    (start,), entries = planned.table(0).starts, planned.on_device(0)
    cache.extend(0, 1)
    cache._ledger._rebuild()  # as after an interrupt
    cache.add_dummy_requests([1, 2], [16, 16])
    assert cache.core.tables(cache.core.find([1, 2]), 2).on_device(0) is entries
    planned.check_fresh()
    assert planned.table(0).starts != start and entries[start : start + 16].tolist() == list(range(16))
