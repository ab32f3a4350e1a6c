"""Evicted pages move to host memory, and come back on a hit."""

import itertools
from contextlib import suppress
from unittest.mock import Mock

import pytest
import torch

import attnmux
from attnmux.kvcache import host_memory
from attnmux.kvcache.pool import PagePool
from tests.helpers import BACKENDS, Bench, make_cache
from tests.kvcache import test_state
from tests.kvcache.interrupts import Interrupt, interrupt_after
from tests.kvcache.test_core import OTHER, PROMPT, FakeProof, step

PAGE_BYTES = 2 * 4 * 2 * 8 * 4  # of `make_cache`


def tiered(device_pages=4, host_pages=8):
    return make_cache(device_pages * 4, enable_block_reuse=True, host_cache_size=host_pages * PAGE_BYTES)


def serve(cache, prompt, proof=None):
    cached = cache.admit("served", prompt)
    step(cache, ["served"], len(prompt) - cached, proof)
    cache.free("served")
    cache.check_integrity()
    return cached


def evict_all(cache):
    cache.extend("filler", cache.get_num_free_blocks() * cache.tokens_per_block)
    cache.get_buffers(0)[cache.get_batch_cache_indices(["filler"])[0]] = 7
    cache.free("filler")


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("backend", [BACKENDS[0], BACKENDS[-1]])
def test_prompts_that_take_turns_in_a_small_pool_are_served_from_the_host(backend, window, monkeypatch):
    """Small batches and blocks make each copy come in several parts, while other pages leave."""
    page_bytes = 2 * 16 * 2 * (64 if backend == "VANILLA" else 256)
    monkeypatch.setattr(host_memory, "_BATCH_BYTES", 2 * page_bytes)
    monkeypatch.setattr(host_memory, "_BLOCK_BYTES", 5 * page_bytes)
    bench = Bench(backend, 256, enable_block_reuse=True, host_cache_size=60 * page_bytes, max_attention_window=window)
    for turn in range(9):
        name = turn % 3
        cached = bench.cache.admit(name, [name] * 230)
        assert cached == (224 if turn >= 3 else 0)
        if cached:
            bench.history[name] = [each[:cached] for each in bench.history[name]]
        bench.step([name], [230 - cached], window)
        bench.cache.free(name)
    stats = bench.cache.stats()
    assert (stats.total_host_pages, stats.restored_pages > 0) == (60, True)
    bench.cache.check_integrity()


def test_the_host_keeps_heads_longest_and_a_reset_empties_it():
    cache = tiered(host_pages=4)
    for prompt in PROMPT, OTHER:
        serve(cache, prompt)
    evict_all(cache)
    assert [cache.match_prefix(prompt) for prompt in (PROMPT, OTHER)] == [4, 12]
    assert (cache.stats().host_pages, cache.stats().restored_pages) == (4, 0)
    assert serve(cache, OTHER) == 12 and cache.stats().restored_pages == 3
    cache.reset_prefix_cache()
    assert cache.stats().host_pages == 0 and cache.match_prefix(OTHER) == 0


def test_a_hit_is_only_as_long_as_the_device_has_room_for():
    cache = tiered()
    serve(cache, PROMPT)
    cache.extend("other", 8)  # The prompt's last page leaves.
    assert cache.match_prefix(PROMPT) == 8
    cache.extend("other", 4)
    assert cache.match_prefix(PROMPT) == cache.admit(0, PROMPT) == 4
    cache.free("other")
    assert cache.catch_up([0]) == {0: 12}
    cache.check_integrity()


def test_a_failed_proof_withdraws_the_hosts_pages_too():
    cache = tiered()
    serve(cache, PROMPT, FakeProof(False))
    evict_all(cache)
    assert cache.stats().host_pages == 3 and cache.match_prefix(PROMPT) == 0 == cache.stats().host_pages


def test_snapshots_of_recurrent_state_come_back_too():
    cache = test_state.make_cache(max_tokens=32, max_state_slots=3, host_cache_size=1000)
    prompts = [[first, *test_state.PROMPT] for first in range(5)]
    for expected in 0, 12:
        for prompt in prompts:
            assert test_state.prefill(cache, 0, prompt) == expected
            cache.free(0)
    cache.check_integrity()


def test_decoding_does_not_push_the_snapshots_of_prompts_off_the_host():
    cache = test_state.make_cache(max_tokens=256, max_state_slots=3, host_cache_size=250)
    prompts = [[first, *test_state.PROMPT] for first in range(4)]
    for prompt in prompts:
        test_state.prefill(cache, 0, prompt)
        cache.free(0)
    test_state.prefill(cache, 0, [9])
    for _ in range(80):
        test_state.feed(cache, {0: [1]})
        cache.record_tokens(0, [1])
    cache.free(0)
    assert [test_state.prefill(cache, 0, prompts[0]), cache.match_prefix([9] + [1] * 80)] == [12, 80]
    assert [cache.match_prefix(prompt) for prompt in prompts] == [12] * 4
    cache.check_integrity()


def test_a_repair_after_an_interrupt_still_keeps_outdated_pages_off_the_host():
    pool = PagePool(2)
    pool.host = Mock()
    pages = pool.take(2)
    for key, page in zip([b"outdated", b"useful"], pages.tolist(), strict=True):
        pool.publish(key, Mock(page=page))
    pool.release(pages)
    pool.evict_first(b"outdated")
    pool.rebuild(held=pages[:0])
    pool.take(2)
    (kept,) = pool.host.keep.call_args.args
    assert list(kept) == [b"useful"]


def test_summaries_and_an_indexers_keys_come_back_with_their_page():
    config = attnmux.KvCacheConfig(max_tokens=16, enable_block_reuse=True, page_summaries=True, host_cache_size=10**4)
    shape = {"num_layers": 1, "num_kv_heads": 1, "head_dim": 3, "tokens_per_block": 4, "index_head_dim": 5}
    cache = attnmux.KVCacheManager(config, **shape, dtype=torch.float16, device="cpu")
    layout = cache.core.layout(0)
    pools = [pool.normal_() for pool in (layout.k, layout.v, layout.index_keys, layout.summaries)]
    expected = [pool[:3].clone() for pool in pools]
    serve(cache, PROMPT)
    evict_all(cache)
    for pool in pools:
        pool.zero_()
    cache.admit(0, PROMPT)
    (pages,) = cache.get_batch_cache_indices([0])
    assert all(torch.equal(pool[pages], before) for pool, before in zip(pools, expected, strict=True))


def test_a_tier_that_cannot_work_is_refused():
    with pytest.raises(attnmux.InvalidInputError, match="needs enable_block_reuse"):
        make_cache(host_cache_size=10**6)
    with pytest.raises(attnmux.InvalidInputError, match=f"no room for a page of each pool; {PAGE_BYTES} would"):
        make_cache(enable_block_reuse=True, host_cache_size=PAGE_BYTES - 1)


def test_a_cache_that_was_built_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        cache = tiered()
        serve(cache, PROMPT)
        evict_all(cache)
    assert serve(cache, OTHER) == 0 and serve(cache, PROMPT) == 12


def with_two_prompts():
    """One is on the host and the other fills the device. Each page's keys name its prompt and its index."""
    cache = tiered()
    for prompt in PROMPT, OTHER:
        cache.admit(0, prompt)
        step(cache, [0], 13)
        for index, page in enumerate(cache.get_batch_cache_indices([0])[0]):
            cache.get_buffers(0)[page] = prompt[0] + index
        state = cache.export(0)
        cache.free(0)
    return cache, state


CALLS = {
    "admit": lambda cache, state: cache.admit("new", PROMPT),
    "load": lambda cache, state: cache.load("new", state),
}


@pytest.mark.slow
@pytest.mark.usefixtures("torch_modes_restored")
@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_leaves_no_page_under_a_wrong_key(call):
    for num_lines in itertools.count():
        cache, state = with_two_prompts()
        with suppress(Interrupt), interrupt_after(num_lines):
            CALLS[call](cache, state)
            break
        cache.check_integrity()
        if "new" in cache:
            assert cache.num_tokens("new") == {"admit": 12, "load": 13}[call]
            cache.free("new")
        for prompt in PROMPT, OTHER:
            assert cache.admit(0, prompt) == 12, num_lines
            pages = cache.get_buffers(0)[cache.get_batch_cache_indices([0])[0]].flatten(1)
            assert (pages == prompt[0] + torch.arange(3)[:, None]).all()
            cache.free(0)
