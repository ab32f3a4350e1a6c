"""The cache's contracts, one at a time. `test_cache_model.py` mixes them."""

import pickle
import sys
import weakref

import numpy as np
import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError, KvCacheConfig, KVCacheManager, OutOfPagesError
from attnmux.limits import MAX_ROWS, MAX_STEP_TOKENS
from tests.helpers import BACKENDS, Bench, assert_close, make_cache, make_metadata


def pages(cache, request, layer=None):
    return cache.get_batch_cache_indices([request], layer)[0]


def grow(cache, ids, lens):
    with make_metadata(cache).step(ids, lens):
        pass


def test_a_fresh_pool_is_zeroed_whole_and_handed_out_in_rising_order():
    cache = make_cache(43)
    assert cache.get_num_free_blocks() == 10 and not cache.get_buffers(0).any()
    cache.add_dummy_requests([7, "b"], [9, 4])
    cache.extend("b", 21)
    assert cache.get_batch_cache_indices([7, "b"]) == [[0, 1, 2], [3, 4, 5, 6, 7, 8, 9]]
    assert (cache.num_tokens(7), cache.num_tokens("b"), cache.get_num_free_blocks()) == (9, 25, 0)


def test_pages_are_never_cleared():
    cache = make_cache(8)
    cache.extend(0, 8)
    cache.get_buffers(0).fill_(3)
    cache.free(0)
    cache.extend(1, 8)
    assert (cache.get_buffers(0) == 3).all()


@pytest.mark.parametrize(("kind", "parts"), [(CacheType.SELF, 2), (CacheType.CROSS, 2), (CacheType.SELFKONLY, 1)])
def test_buffers_follow_each_layers_heads(kind, parts):
    cache = make_cache(32, layers=4, kv_heads=[2, None, 3, 2], cache_type=kind)
    assert cache.num_layers == 4 and cache.get_buffers(1) is None
    assert [cache.get_buffers(i).shape for i in (0, 2)] == [(8, parts, 4, 2, 8), (8, parts, 4, 3, 8)]
    cache.get_buffers(0).fill_(1)
    assert cache.get_buffers(0).all() and not cache.get_buffers(3).any()


def test_the_device_ignores_torchs_default():
    with torch.device("meta"):
        cache = make_cache(device=None)
    assert cache.get_buffers(0).device.type == ("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.gpu
def test_a_pool_is_sized_from_free_memory():
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    cache = make_cache(None, page=16, size=128, device="cuda", free_gpu_memory_fraction=0.01)
    assert 0.5 < cache.get_buffers(0).nbytes / (0.01 * free) < 2  # other processes may allocate meanwhile


def test_an_engines_own_tensors_are_written_copied_and_swapped_in_place():
    bench, (k, v) = Bench("VANILLA"), [torch.zeros(8, 4, 2, 16) for _ in range(2)]
    bench.cache = cache = KVCacheManager.from_buffers([k], [v])
    bench.metadata = make_metadata(cache)
    bench.step([0], [6])
    assert torch.equal(k.flatten(0, 1)[:6], bench.history[0][0])
    cache.fork(0, 1)
    bench.history[1] = bench.history[0]
    cache.swap_out(0)
    bench.step([1], [3])
    cache.swap_in(0)
    bench.step([0, 1], [1, 1])


def test_equal_calls_give_equal_pages_on_every_rank():
    def run(rank):
        cache = make_cache(64, mapping=attnmux.Mapping(world_size=2, rank=rank, tp_size=2))
        grow(cache, ["a", "b", "c"], [9, 5, 3])
        cache.fork("a", "d")
        cache.free("b")
        grow(cache, ["d", "c", "a"], [5, 9, 1])
        return cache.get_batch_cache_indices(["a", "c", "d"])

    assert run(0) == run(1)


def test_a_fork_shares_pages_until_it_writes():
    cache = make_cache(16)
    cache.extend(0, 6)
    cache.get_buffers(0).normal_()
    cache.fork(0, 1)
    assert pages(cache, 1) == [0, 1] and cache.get_num_free_blocks() == 2
    cache.extend(1, 1)
    assert (pages(cache, 0), pages(cache, 1)) == ([0, 1], [0, 2])
    assert torch.equal(cache.get_buffers(0)[2, :, :2], cache.get_buffers(0)[1, :, :2])


def test_when_all_holders_of_a_page_write_one_keeps_it():
    cache = make_cache(8)
    cache.extend(0, 2)
    cache.fork(0, 1)
    grow(cache, [0, 1], [1, 1])
    assert cache.get_num_free_blocks() == 0


def test_reordering_beams_copies_only_pages_of_mixed_origin():
    cache = make_cache(64)
    cache.add_dummy_requests([0, 1], [8, 8])
    cache.reorder([0, 1], [1, 0])
    assert cache.get_batch_cache_indices([0, 1]) == [[2, 3], [0, 1]]
    cache.reorder([[0, 1]], cache_indirection=[[[1] * 8, [1] * 6 + [0] * 2]])
    assert cache.get_batch_cache_indices([0, 1]) == [[0, 1], [0, 4]]
    assert cache.get_num_free_blocks() == 13


def test_a_step_that_does_not_fit_says_so_and_changes_nothing():
    cache = make_cache(16, max_seq_len=12, max_batch_size=2)
    cache.extend(0, 5)
    assert cache.can_step([0, 1], [3, 8]) and not cache.can_step([0, 1], [4, 8])
    assert not cache.can_step([0], [8]) and not cache.can_step([0, 1, 2], [1, 1, 1])
    with pytest.raises(OutOfPagesError) as caught:
        cache.add_dummy_requests([0, 1], [4, 8])
    assert (caught.value.needed, caught.value.free) == (3, 2)
    assert cache.num_tokens(0) == 5 and 1 not in cache


def test_can_step_keeps_within_the_limits_of_any_step():
    cache = make_cache(2 * MAX_STEP_TOKENS, page=2**20, kv_heads=1, size=1, dtype=torch.int8, max_batch_size=2**30)
    assert cache.can_step([0, 1], [MAX_STEP_TOKENS - 1, 1])
    assert not cache.can_step([0, 1], [MAX_STEP_TOKENS, 1])
    assert not cache.can_step(list(range(MAX_ROWS + 1)), np.zeros(MAX_ROWS + 1, int))


@pytest.mark.parametrize(("sizes", "setting"), [((16, 64), "max_tokens"), ((64, 16), "max_window_tokens")])
def test_a_full_pool_names_the_setting_that_sizes_it(sizes, setting):
    cache = make_cache(sizes[0], layers=2, max_attention_window=[8, None], max_window_tokens=sizes[1])
    with pytest.raises(OutOfPagesError, match=f"5 needed, 4 free.*raise {setting}$") as caught:
        cache.extend(0, 20)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.needed, copy.free) == (str(caught.value), 5, 4)


@pytest.mark.parametrize("ids", [[0.0, 1.0], [0, np.float32(1)], [False, True], [0, True], torch.tensor([0.0, 1.0])])
def test_ids_that_merely_equal_the_last_batchs_are_refused(ids):
    cache = make_cache()
    for _ in range(2):
        grow(cache, [0, 1], [1, 1])
    with pytest.raises(InvalidInputError, match="a request id must be an integer or a string"):
        grow(cache, ids, [1, 1])
    grow(cache, [np.int64(0), 1], [1, 1])
    assert cache.num_tokens(1) == 3


@pytest.mark.parametrize("field", ["max_attention_window", "sink_token_length", "max_rewind_tokens"])
def test_a_length_in_the_config_may_exceed_every_request_but_not_64_bits(field):
    with pytest.raises(InvalidInputError, match=field):
        KvCacheConfig(**{field: 2**70})
    cache = make_cache(enable_block_reuse=True, **{"max_attention_window": 4, field: sys.maxsize})
    cache.admit(0, range(20))
    grow(cache, [0], [20])
    cache.rewind(0, 11)
    assert pages(cache, 0) == [0, 1, 2]


def overlapping_buffers():
    pool, wide = torch.zeros(9, 4, 2, 8), torch.zeros(8, 4, 3, 8)
    k, v, other = torch.zeros(3, 8, 4, 2, 8)
    return {
        "keys are the values": ([k], [k]),
        "shifted by a page": ([pool[:8]], [pool[1:]]),
        "one head in common": ([wide[:, :, :2]], [wide[:, :, 1:]]),
        "keys are another layer's values": ([k, v], [v, other]),
        "layers shifted by a page": ([pool[:8], pool[1:]], [k, v]),
        "pages that overlap": ([pool.as_strided((8, 4, 2, 8), (32, 16, 8, 1))], None),
    }


@pytest.mark.parametrize("case", overlapping_buffers())
def test_buffers_that_overlap_are_refused(case):
    with pytest.raises(InvalidInputError, match="overlap"):
        KVCacheManager.from_buffers(*overlapping_buffers()[case])


@pytest.mark.parametrize("layer_axis", range(4))
@pytest.mark.parametrize("kv_axis", range(5))
def test_keys_values_and_layers_may_interleave_in_one_tensor(kv_axis, layer_axis):
    shape = [8, 4, 2, 8]
    shape.insert(layer_axis, 3)
    shape.insert(kv_axis, 2)
    k, v = (part.unbind(layer_axis) for part in torch.zeros(shape).unbind(kv_axis))
    assert KVCacheManager.from_buffers(k, v).num_layers == 3


def test_layers_may_view_a_shared_tensor_as_different_heads():
    k, v = torch.zeros(2, 8, 4, 2, 8)
    cache = KVCacheManager.from_buffers([k, k.view(8, 4, 1, 16)], [v, v.view(8, 4, 1, 16)])
    assert cache.get_buffers(1).shape == (8, 2, 4, 1, 16)


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("operation", ["copy", "swap_in"])
def test_a_device_out_of_memory_leaks_no_page(operation, failing, monkeypatch):
    cache = make_cache(64, layers=2, max_attention_window=[8, None])
    grow(cache, [0, 2], [6, 6])
    cache.fork(0, 1)
    cache.swap_out(2)
    before = cache.stats()

    def fail(group, *_):
        if group == failing:
            raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(cache._storage, "copy_slots", lambda moves: fail(*moves[0]))
        patch.setattr(cache._storage, "restore", fail)
        grow(cache, [1, 3], [4, 4]) if operation == "copy" else cache.swap_in(2)
    cache.check_integrity()
    assert cache.stats() == before
    cache.swap_in(2)


def test_layers_that_share_a_tensor_move_its_tokens_once():
    k, v = torch.zeros(2, 8, 4, 1, 4)
    cache = KVCacheManager.from_buffers([k, k], [v, v])
    cache.extend(0, 4)
    k[0, :, 0, 0] = torch.arange(4)
    cache.keep_path(0, 4, [0, 2, 3])
    assert k[0, :3, 0, 0].tolist() == [0, 2, 3]


@pytest.mark.parametrize("backend", BACKENDS)
def test_shutdown_lets_go_of_the_memory_while_the_metadata_lives(backend):
    bench = Bench(backend)
    for lens in [300], [1]:
        bench.step([0], lens)
    memory = weakref.ref(bench.cache.get_buffers(0).untyped_storage())
    assert memory() is not None
    bench.cache.shutdown()
    assert memory() is None


def test_a_window_releases_nothing_of_a_context_that_is_split_across_ranks():
    mapping = attnmux.Mapping(world_size=2, rank=0, cp_size=2, cp_config={"block_size": 16})
    cache = make_cache(256, mapping=mapping, max_attention_window=48)
    with make_metadata(cache).step([0, 1], [64, 16], num_contexts=2, prompt_lens=[128, 32]):
        pass
    assert cache.get_batch_cache_indices([0, 1]) == [list(range(16)), list(range(16, 20))]
    cache.check_integrity()


def test_a_window_releases_pages_at_commit_and_keeps_the_sinks():
    cache = make_cache(64, max_attention_window=6, sink_token_length=2)
    with make_metadata(cache).step([0], [20]):
        assert pages(cache, 0) == [0, 1, 2, 3, 4]
    assert pages(cache, 0) == [0, -1, -1, 3, 4]
    cache.rewind(0, 3)
    with pytest.raises(InvalidInputError, match="num_tokens=1 reaches pages that the window has released"):
        cache.rewind(0, 1)
    cache.rewind(0, 14)  # what is left lies in the sinks' page
    assert pages(cache, 0) == [0]
    cache.check_integrity()


@pytest.mark.parametrize(("sinks", "num_draft"), [(0, 20), (4, 17)])
def test_a_path_cannot_be_kept_from_released_pages(sinks, num_draft):
    cache = make_cache(64, max_attention_window=6, sink_token_length=sinks)
    grow(cache, [0], [20])
    for accepted in ([0, 1, 2], [0, 5, 6]):
        with pytest.raises(InvalidInputError, match="released"):
            cache.keep_path(0, num_draft, accepted)
    assert cache.num_tokens(0) == 20
    cache.check_integrity()


def test_a_window_leaves_a_forks_pages_alone():
    bench = Bench("VANILLA", page=4, max_attention_window=8)
    bench.step([0], [7], window=8)
    bench.cache.fork(0, 1)
    bench.history[1] = bench.history[0]
    for ids in ([0], [0], [2], [1]):
        bench.step(ids, [20], window=8)
    with pytest.raises(InvalidInputError, match="attention_window_size=9"):
        bench.step([0], [1], window=9)


def test_a_stream_of_100_000_tokens_holds_a_constant_number_of_pages():
    cache = make_cache(1200, page=16, max_attention_window=1024, sink_token_length=4)
    metadata, used = make_metadata(cache), []
    for count in [1, 7, 72] * 1250:
        with metadata.step([0], [count]):
            used.append(cache.stats().used_pages)
    assert cache.num_tokens(0) == 100_000
    assert used[60:] == used[60:63] * 1230 and cache.stats().used_pages == 1 + 1024 // 16
    cache.check_integrity()


def test_a_model_with_windowed_layers_fits_more_requests_in_the_same_memory():
    def fill(cache):
        count = 0
        while cache.can_step([count], [256]):
            grow(cache, [count], [256])
            count += 1
        return count, sum(cache.get_buffers(i).nbytes for i in range(4))

    full = fill(make_cache(1024, layers=4))
    mixed = fill(make_cache(2560, layers=4, max_attention_window=[16, 16, 16, None], max_window_tokens=512))
    assert (full[0], mixed[0]) == (4, 10) and full[1] == mixed[1]


def test_stats():
    cache = make_cache(40)
    cache.add_dummy_requests([0, 1], [9, 4])
    cache.swap_out(1)
    assert cache.stats() == attnmux.CacheStats(2, 1, 10, 3, 7, 0, 0, 0, 0)
    assert (cache.stats().usage, cache.stats().hit_rate, cache.num_tokens(1)) == (0.3, 0, 4)


@pytest.mark.parametrize("damage", [lambda pool: pool.take(1), lambda pool: pool.release(np.array([0]))])
def test_check_integrity_finds_a_leak_and_a_lost_page(damage):
    cache = make_cache()
    cache.extend(0, 4)
    damage(cache._ledger.groups[0].pool)
    with pytest.raises(attnmux.AttnmuxError, match="corrupt"):
        cache.check_integrity()


def test_a_cpu_cache_must_be_given_a_size():
    shape = {"num_layers": 1, "num_kv_heads": 1, "head_dim": 8, "tokens_per_block": 4, "dtype": torch.float32}
    with pytest.raises(InvalidInputError, match="max_tokens"):
        KVCacheManager(KvCacheConfig(), **shape, device="cpu")
    assert (
        KVCacheManager(KvCacheConfig(), **shape, max_seq_len=9, max_batch_size=2, device="cpu").stats().free_pages == 6
    )


class Graphed(Bench):
    """Decodes through `DecodeGraphs`, in a pool that starts as NaN."""

    def __init__(self, backend, window=None, **cache):
        super().__init__(backend, 1024, max_attention_window=window, **cache)
        self.window = window
        self.cache.get_buffers(0).fill_(torch.nan)
        self.graphs = attnmux.DecodeGraphs(self.metadata, self.attend, self.draw(1), [4])

    def attend(self, metadata, q, k, v):
        return self.layer(q, k, v, metadata, attention_window_size=self.window)

    def decode(self, ids, times=2):
        for _ in range(times):
            inputs = self.draw(len(ids))
            assert_close(self.graphs.step(ids, *inputs), self.expect(ids, [1] * len(ids), *inputs, window=self.window))
        self.cache.check_integrity()

    def fork(self, parent, child):
        self.cache.fork(parent, child)
        self.history[child] = self.history[parent]

    def keep(self, request, index):
        return tuple(x[index] for x in self.history[request])


@pytest.mark.parametrize("backend", BACKENDS)
class TestUnderGraphs:
    def test_beams(self, backend):
        bench, beams = Graphed(backend), [0, 1, 2]
        bench.step([0], [45])
        bench.fork(0, 1)
        bench.fork(0, 2)
        for parents in ([1, 1, 0], [2, 0, 1], [0, 0, 0]):
            bench.decode(beams)
            bench.cache.reorder(beams, parents)
            bench.history = {beam: bench.history[parent] for beam, parent in enumerate(parents)}
        bench.decode(beams, 12)
        holders = torch.randint(3, (3, 63), generator=torch.Generator().manual_seed(0))
        bench.cache.reorder([beams], cache_indirection=holders[None])
        stacks = [torch.stack([bench.history[beam][part] for beam in beams]) for part in (0, 1)]
        bench.history = {beam: tuple(x[holders[beam], torch.arange(63)] for x in stacks) for beam in beams}
        bench.decode(beams)

    def test_speculation_in_shared_pages(self, backend):
        bench = Graphed(backend)
        bench.step([0], [30])
        bench.step([0], [6])
        bench.fork(0, 1)
        bench.fork(0, 2)
        bench.cache.rewind(1, 7)
        bench.cache.keep_path(2, 6, [0, 3, 5])
        bench.history[1], bench.history[2] = bench.keep(0, slice(29)), bench.keep(0, [*range(31), 33, 35])
        bench.decode([0, 1, 2], 5)

    def test_swapping_while_the_pages_are_reused(self, backend):
        bench = Graphed(backend)
        bench.step([0, 1], [500, 20])
        bench.decode([0, 1])
        inputs = bench.draw(900)
        if bench.device == "cuda":
            torch.cuda._sleep(10**8)  # so that all three are queued before the first runs
        bench.cache.swap_out(0)
        with bench.metadata.step([2], [900]):
            bench.attend(bench.metadata, *inputs)
        bench.cache.free(2)
        bench.cache.swap_in(0)
        bench.decode([1, 0])

    def test_reuse_and_eviction(self, backend):
        bench, prompt = Graphed(backend, enable_block_reuse=True), list(range(100))
        bench.cache.admit(0, prompt)
        bench.step([0], [100])
        bench.cache.free(0)
        bench.step([1], [1024 - 3 * 16])
        bench.cache.free(1)
        for request in (2, 3):
            cached = bench.cache.admit(request, prompt[:60] + [request] * 9)
            assert cached == 48
            bench.history[request] = bench.keep(0, slice(cached))
            bench.step([request], [69 - cached])
        bench.decode([2, 3])

    def test_a_window_that_releases_pages(self, backend):
        bench = Graphed(backend, window=24)
        bench.step([0, 1], [70, 9], window=24)
        bench.fork(0, 2)
        bench.decode([0, 1, 2], 36)
        assert bench.cache.stats().used_pages <= 9
