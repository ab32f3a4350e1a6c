"""The host runs ahead of the GPU, on any stream, and never waits for it."""

import gc
from contextlib import contextmanager

import pytest
import torch

import attnmux
from attnmux.ops.bias import alibi_slopes, relative_buckets
from tests.helpers import GPU_BACKENDS, Bench, assert_close, make_cache, make_metadata

pytestmark = pytest.mark.gpu


def keep_busy(milliseconds=150):
    torch.cuda._sleep(milliseconds * 1_700_000)


@contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_steps_queued_behind_a_busy_stream_keep_their_own_tables(backend):
    bench = Bench(backend, 2**15)
    bench.step([0, 1, 2, 3], [3000, 5, 700, 31])
    batches = [([0, 1, 2, 3], [1] * 4), ([3, 0], [1, 1]), ([1], [1]), ([4, 2, 0], [90, 1, 1]), ([2, 1, 0], [1] * 3)]
    for _ in range(2):  # the first round compiles, which would let the GPU catch up
        inputs, outputs = [bench.draw(sum(lens)) for _, lens in batches], []
        keep_busy()
        for (ids, lens), tensors in zip(batches, inputs, strict=True):
            with bench.metadata.step(ids, lens):
                outputs.append(bench.layer(*tensors, bench.metadata))
        for (ids, lens), tensors, out in zip(batches, inputs, outputs, strict=True):
            assert_close(out, bench.expect(ids, lens, *tensors))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_steady_decode_never_waits_for_the_gpu(backend):
    bench = Bench(backend, 2**15)
    bench.step([0, 1, 2], [100, 45, 7])
    bench.step([0, 1, 2], [1, 1, 1])
    inputs, outputs = [bench.draw(3) for _ in range(10)], []
    keep_busy(1500)
    for tensors in inputs:
        with bench.metadata.step([0, 1, 2], [1, 1, 1]):
            outputs.append(bench.layer(*tensors, bench.metadata))
    assert not torch.cuda.current_stream().query()
    for tensors, out in zip(inputs, outputs, strict=True):
        assert_close(out, bench.expect([0, 1, 2], [1, 1, 1], *tensors))


@pytest.mark.parametrize("backend", [*GPU_BACKENDS, "STAR"])
def test_nothing_reads_from_the_device(backend):
    rope = attnmux.PositionalEmbeddingParams("rope_gpt_neox", attnmux.RopeParams(128))
    bench = Bench(backend, 2**16, layer={"pos_embd_params": rope})
    metadata = make_metadata(bench.cache, mapping=attnmux.Mapping(cp_config={"block_size": 1000}))
    table = torch.arange(4000, 4096, dtype=torch.int32, device="cuda").view(2, 48)

    def work(a, b, c):
        for ids, lens, contexts in ([a], [4096], 1), ([b, a], [900, 1], 1), ([a, b], [5, 1], 0), ([a, b], [1, 1], 0):
            with metadata.step(ids, lens, num_contexts=contexts):
                bench.layer(*bench.draw(sum(lens)), metadata, return_lse=True)
        bench.cache.fork(a, c)
        bench.cache.swap_out(b)
        bench.cache.swap_in(b)
        with metadata.step([a, b, c], [1, 1, 1]):
            masks = [torch.ones(1, bench.cache.num_tokens(i) + 1, dtype=torch.bool, device="cuda") for i in (a, b, c)]
            bench.layer(*bench.draw(3), metadata, attention_mask="custom", attention_mask_data=masks)
        metadata.seq_lens, metadata.num_contexts = [40, 1], 1
        metadata.kv_cache_params = attnmux.KVCacheParams(True, [0, 0], table)
        metadata.prepare()
        return bench.layer(*bench.draw(41), metadata)

    work(0, 1, 2)  # FlashInfer uploads a constant or two on first use
    with no_sync():
        out = work(3, 4, 5)
    assert out.isfinite().all()


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_forward_on_another_stream_is_ordered_after_its_step(backend):
    bench, side = Bench(backend), torch.cuda.Stream()
    bench.step([0, 1], [40, 9])
    bench.step([0, 1], [1, 1])
    for _ in range(3):
        tensors = bench.draw(2)
        torch.cuda.synchronize()
        keep_busy()
        with bench.metadata.step([1, 0], [1, 1]), torch.cuda.stream(side):
            out = bench.layer(*tensors, bench.metadata)
        side.synchronize()
        assert_close(out, bench.expect([1, 0], [1, 1], *tensors))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_buffers_that_a_step_drops_are_not_reused_under_another_stream(backend):
    bench, side = Bench(backend, 2**14), torch.cuda.Stream()
    bench.step([0, 1], [3000, 9])
    for _ in range(3):  # the first round compiles
        bench.step([0, 1], [1, 1])  # the plan's buffers now belong to the default stream
        batches, outputs = [([0, 1], bench.draw(2)), ([0], bench.draw(1))], []
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            keep_busy(500)
            for ids, tensors in batches:
                with bench.metadata.step(ids, [1] * len(ids)):
                    outputs.append(bench.layer(*tensors, bench.metadata))
        bystanders = [torch.zeros(128, device="cuda") for _ in range(8192)]  # enough to take every small free block
        torch.cuda.synchronize()
        assert not torch.stack(bystanders).view(torch.int32).any()
        for (ids, tensors), out in zip(batches, outputs, strict=True):
            assert_close(out, bench.expect(ids, [1] * len(ids), *tensors))


def prepare_on(side, metadata, table, row, new_tokens, cached):
    with torch.cuda.stream(side):
        params = attnmux.KVCacheParams(True, [cached], table, table_rows=[row])
        metadata.prepare([new_tokens], kv_cache_params=params)
        return side.record_event()


@pytest.mark.parametrize("backend", GPU_BACKENDS)
@pytest.mark.parametrize("num_metadata", [1, 2])
def test_the_next_step_is_prepared_on_a_second_stream(backend, num_metadata):
    """With two metadata objects it overlaps the running step. With one it waits, as the buffers are in use."""
    bench, side = Bench(backend), torch.cuda.Stream()
    turns = [make_metadata(bench.cache) for _ in range(num_metadata)]
    table = torch.arange(64, dtype=torch.int32, device="cuda").view(2, 32)
    cached = [0, 0]
    for is_warm in False, True:
        steps = [(0, 40), (1, 3), (0, 1), (1, 50)]
        inputs, outputs = [bench.draw(count) for _, count in steps], []
        torch.cuda.synchronize()
        for number, (row, count) in enumerate(steps):
            metadata = turns[number % num_metadata]
            prepared = prepare_on(side, metadata, table, row, count, cached[row])
            cached[row] += count
            if is_warm and number == 1 and num_metadata == 2:
                prepared.synchronize()
                assert not torch.cuda.current_stream().query()
            keep_busy()
            outputs.append(bench.layer(*inputs[number], metadata))
        for (row, count), tensors, out in zip(steps, inputs, outputs, strict=True):
            assert_close(out, bench.expect([row], [count], *tensors))


def test_bias_tables_are_ready_for_every_stream():
    device, side = torch.device("cuda", torch.cuda.current_device()), torch.cuda.Stream()
    for table, arguments in (alibi_slopes, (23, 1, 0)), (relative_buckets, (12, 77, True)):
        with torch.cuda.stream(side):
            keep_busy()
            uploaded = table(*arguments, device)
        assert torch.equal(uploaded.cpu(), table(*arguments, torch.device("cpu")))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_swapping_waits_for_queued_work_and_precedes_later_work(backend):
    bench = Bench(backend, 64)
    bench.step([9], [64])
    bench.cache.free(9)
    first, second = bench.draw(60), bench.draw(64)
    keep_busy()
    with bench.metadata.step([0], [60]):
        bench.layer(*first, bench.metadata)
    bench.cache.swap_out(0)
    with bench.metadata.step([1], [64]):  # overwrites every page
        bench.layer(*second, bench.metadata)
    bench.cache.free(1)
    bench.cache.swap_in(0)
    bench.expect([0], [60], *first)
    bench.step([0], [1])


def test_a_pool_is_sized_from_free_memory():
    free = torch.cuda.mem_get_info()[0]
    cache = make_cache(None, page=16, size=128, device="cuda", free_gpu_memory_fraction=0.01)
    assert 0.002 * free < cache.get_buffers(0).nbytes <= 0.01 * torch.cuda.mem_get_info()[1]


def test_cacheless_metadata_follows_its_tensors():
    metadata, layer = make_metadata(seq_lens=[5, 3]), attnmux.create_attention("AUTO", 0, 2, 64)
    metadata.prepare()
    qkv = torch.randn(8, 384)
    assert_close(layer(qkv.cuda(), None, None, metadata).cpu(), layer(qkv, None, None, metadata))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_old_metadata_may_be_collected_during_a_capture(backend):
    bench, graph, x = Bench(backend), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    for lens in [300], [20], [1]:
        bench.step([0], lens)
    gc.collect()
    with torch.cuda.graph(graph):
        bench.metadata = None
        gc.collect()
        x += 1
    graph.replay()
    assert x.item() == 1
