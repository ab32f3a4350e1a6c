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


@pytest.mark.parametrize(
    ("ranks", "group", "max_tokens", "warns"),
    [
        (2, None, None, True),
        (2, None, 10**6, True),
        (2, None, 64, False),
        (2, "ours", None, False),
        (1, None, None, False),
    ],
)
def test_ranks_that_each_size_by_their_own_memory_are_warned(ranks, group, max_tokens, warns, monkeypatch, caplog):
    monkeypatch.setattr(sizing, "_free_bytes", lambda *_: 100_000)
    config = attnmux.KvCacheConfig(free_gpu_memory_fraction=0.5, max_tokens=max_tokens)
    grouping = sizing.group_layers(config, 1, 2, {"head_dim": 8}, has_state=False)
    page = PageFormat(4, torch.float16, torch.device("cuda"), torch.float16, has_summaries=False)
    sizing.pool_sizes(config, grouping, page, None, group, 0, attnmux.Mapping(world_size=ranks, tp_size=ranks))
    assert ("sizing_group" in caplog.text) == warns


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


def test_the_summaries_of_an_engines_own_pages_can_be_refreshed():
    k = (torch.randn(4, 8, 2, 16) * 9).to(torch.float8_e4m3fn)
    cache = KVCacheManager.from_buffers([k], [k.clone()], page_summaries=True)
    cache.refresh_summaries()
    assert torch.equal(cache.core.layout(0).summaries, k.float().mean(1).bfloat16())


def test_only_a_sizing_group_makes_a_cache_run_a_collective(monkeypatch):
    groups = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 2000))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.distributed, "all_reduce", lambda least, op, group: groups.append(group) or least.fill_(7)
    )
    cpu = torch.device("cpu")
    assert [sizing._free_bytes(cpu, group) for group in (None, "ours")] == [1000, 7] and groups == ["ours"]
    with pytest.raises(InvalidInputError, match="sizing_group"):
        allocated(sizing_group="ours")


@pytest.mark.parametrize("rank", [0, 1])
def test_under_exact_context_parallelism_a_rank_has_pages_for_its_own_blocks(rank):
    mapping = attnmux.Mapping(world_size=2, cp_size=2, rank=rank, cp_config={"cp_type": "exact", "block_size": 4})
    cache = make_cache(16, page=2, mapping=mapping, max_attention_window=3, enable_block_reuse=True)
    assert cache.can_step([0], [32]) and not cache.can_step([0], [37])
    cache.extend(0, 22)
    cache.keep_path(0, 5, [0, 1])
    assert len(cache.get_batch_cache_indices([0])[0]) == [6, 4][rank]
    with pytest.raises(UnsupportedError, match="between ranks"):
        cache.keep_path(0, 3, [0, 2])
    other = make_cache(16, page=4, mapping=mapping, max_attention_window=3)
    other.load(0, cache.export(0))
    assert other.num_tokens(0) == 19 and len(other.get_batch_cache_indices([0])[0]) == [3, 2][rank]


def test_a_windowed_pool_holds_its_whole_workload_across_ranks_where_it_releases_nothing():
    mapping = attnmux.Mapping(world_size=2, cp_size=2, cp_config={"cp_type": "exact", "block_size": 4})
    cache = make_cache(None, mapping=mapping, max_attention_window=8, max_seq_len=256, max_batch_size=8)
    assert cache.can_step(list(range(8)), [256] * 8)
