"""What can go wrong in a kernel: neighbours' NaNs, far ends of pools, FlashInfer's traps, batch invariance."""

import numpy as np
import pytest
import torch

import attnmux
from attnmux.ops.merge import MergeSpec
from attnmux.testing import reference_attention
from tests.helpers import BACKENDS, GPU_BACKENDS, HOPPER, Bench, assert_close, make_cache, make_metadata


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "cacheless"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_row_of_nan_spoils_only_itself(backend, cached):
    lens = [70, 50, 9] if backend == "VANILLA" else [3000, 2100, 1500]
    bench = Bench(backend, 8192, heads=32, kv_heads=8)
    metadata = bench.metadata if cached else make_metadata()
    q, k, v = bench.draw(sum(lens))
    expected = bench.expect([0, 1, 2], lens, q, k, v).split(lens)
    v[lens[0] : -lens[2]] = torch.nan
    with metadata.step([0, 1, 2], lens):
        outputs = bench.layer(q, k, v, metadata).split(lens)
    assert_close(outputs[0], expected[0])
    assert outputs[1].isnan().all()
    assert_close(outputs[2], expected[2])


@pytest.mark.parametrize("cached", [20, 3000], ids=["whole", "split"])
@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_layers_that_share_a_plan_keep_their_own_strides_scales_and_results(backend, cached):
    bench = Bench(backend, layers=4, dtype=torch.float8_e4m3fn)
    configs = [attnmux.QuantConfig("FP8", scale, 2 * scale) for scale in (1.0, 1.0, 0.25, 1.0)]
    layers = [attnmux.create_attention(backend, i, 8, 128, 2, quant_config=c) for i, c in enumerate(configs)]
    data = [[(x * 2).round() / 2 for x in bench.draw(cached + 1)] for _ in layers]  # exact in FP8
    with bench.metadata.step([0], [cached]):
        for layer, tensors in zip(layers, data, strict=True):
            layer(*(x[:-1] for x in tensors), bench.metadata)
    results = []
    with bench.metadata.step([0], [1]):
        for spacing, return_lse in (1, True), (1, False), (2, False), (2, True), (1, True):
            for layer, (q, k, v) in zip(layers, data, strict=True):
                spaced = q[-1:].repeat(1, 1, spacing)[..., :128]
                result = layer(spaced, k[-1:], v[-1:], bench.metadata, return_lse=return_lse)
                results.append((result if return_lse else (result, None), reference_attention(q[-1:], k, v)))
    assert len(bench.metadata.plan_counts) == 1
    for (out, lse), (expected, expected_lse) in results:
        assert_close(out, expected)
        assert lse is None or (lse - expected_lse).abs().max() < 0.01


@pytest.mark.parametrize("layout", ["interleaved", "heads first"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_engines_strided_pools_are_read_from_mid_page(backend, layout):
    bench = Bench(backend)
    pool = torch.zeros(64, 2, 16, 2, bench.size, dtype=bench.dtype, device=bench.device)
    if layout == "heads first":
        pool = pool.view(64, 2, 2, 16, bench.size).transpose(2, 3)
    bench.cache = attnmux.KVCacheManager.from_buffers([pool[:, 0]], [pool[:, 1]])
    bench.metadata = make_metadata(bench.cache)
    for lens in [100, 37], [30, 1], [1, 1]:
        bench.step([0, 1], lens, window=21)
    assert bench.cache.get_buffers(0).data_ptr() == pool.data_ptr()
    assert torch.equal(bench.cache.get_buffers(0), pool)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [HOPPER, "FLASHINFER", "TRITON"])
def test_the_far_end_of_a_pool_of_more_than_2_to_the_31_elements(backend):
    pages = 2**31 // (16 * 8 * 128) + 1024
    bench = Bench(backend, pages * 16, heads=32, kv_heads=8)
    table, cached = [list(range(pages - 1, pages - 601, -1))], 0
    for new, window in (6000, None), (1500, None), (7, None), (1, None), (1, 777):
        q, k, v = bench.draw(new)
        metadata = make_metadata(
            bench.cache, seq_lens=[new], kv_cache_params=attnmux.KVCacheParams(True, [cached], table)
        )
        metadata.prepare()
        out = bench.layer(q, k, v, metadata, attention_window_size=window)
        assert_close(out, bench.expect([0], [new], q, k, v, window=window))
        cached += new
    pool = bench.cache.get_buffers(0)
    assert torch.equal(pool[table[0], 1].flatten(0, 1)[:cached], bench.history[0][1])
    assert not pool[:2048].any()
    del bench, pool, metadata
    torch.cuda.empty_cache()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_two_sided_window_over_a_long_cache_keeps_all_its_keys(backend):
    bench = Bench(backend, 4096)
    bench.step([0], [3796])
    q, k, v = bench.draw(300)
    with bench.metadata.step([0], [300]):
        out = bench.layer(q, k, v, bench.metadata, attention_mask="full", attention_window_size=334)
    assert_close(out, bench.expect([0], [300], q, k, v, causal=False, window=334))


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_a_graph_captured_on_padding_balances_skewed_lengths(backend):
    bench, ids = Bench(backend, 2**15, heads=32, kv_heads=8), list(range(12))
    graphs = attnmux.DecodeGraphs(bench.metadata, lambda m, *qkv: bench.layer(*qkv, m), bench.draw(1), [4, 16])
    graphs.capture()
    bench.step(ids, [9000] + [40] * 11)
    for rows in ids, ids[1:4], ids[::-1], ids[:1]:
        tensors = bench.draw(len(rows))
        assert_close(graphs.step(rows, *tensors), bench.expect(rows, [1] * len(rows), *tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASHINFER", "TRITON"])
def test_changing_steps_never_wait_for_the_gpu(backend):
    bench = Bench(backend, 2**16, heads=64, kv_heads=8)
    bench.step([0, 1, 2], [5000, 45, 700])
    # The longest chunk's schedule is too large for FlashInfer's planner to copy at once.
    batches = [([0, 1, 2], [1, 1, 1]), ([2, 0], [1, 1]), ([1, 0], [4000, 1]), ([1], [1]), ([0, 2], [3, 3])]
    for is_warm in False, True:
        inputs, outputs = [bench.draw(sum(lens)) for _, lens in batches], []
        torch.cuda._sleep(2 * 10**9 * is_warm)
        for (ids, lens), tensors in zip(batches, inputs, strict=True):
            with bench.metadata.step(ids, lens):
                outputs.append(bench.layer(*tensors, bench.metadata))
        assert not (is_warm and torch.cuda.current_stream().query())
        for (ids, lens), tensors, out in zip(batches, inputs, outputs, strict=True):
            assert_close(out, bench.expect(ids, lens, *tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("new", [1, 5, 200])
def test_batch_invariance_gives_the_same_bits_in_20_random_batches(new):
    bench = Bench("AUTO", 2**17, heads=32, kv_heads=8, layer={"batch_invariant": True})
    rng, others = np.random.default_rng(0), list(range(1, 25))
    bench.step([0], [3000])
    bench.cache.add_dummy_requests(others, rng.integers(0, 4000, len(others)))
    own, results = bench.draw(new), []
    for batch in range(21):
        ids = rng.permutation([0, *rng.choice(others, rng.integers(1, 24) * bool(batch), replace=False)]).tolist()
        lens = [new if i == 0 else int(rng.choice([1, 1, 1, 4, 11, 150])) for i in ids]
        tensors, start = bench.draw(sum(lens)), sum(lens[: ids.index(0)])
        for tensor, mine in zip(tensors, own, strict=True):
            tensor[start : start + new] = mine
        with bench.metadata.step(ids, lens):
            results.append([x[start : start + new] for x in bench.layer(*tensors, bench.metadata, return_lse=True)])
        bench.cache.rewind(0, new)
    assert_close(results[0][0], bench.expect([0], [new], *own))
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, results[0], strict=True))
    if new < 200:
        graphs = attnmux.DecodeGraphs(bench.metadata, lambda m, *qkv: bench.layer(*qkv, m), own, [4], new - 1)
        assert torch.equal(graphs.step([0], *own), results[0][0])


def triton_layer_with_sinks(lens, sinks, mask=None, **options):
    """Returns TRITON's result and VANILLA's. Without a GPU, Triton's interpreter runs the kernel."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    qkv = torch.randn(sum(lens), 8 * 16, generator=torch.Generator().manual_seed(0)).to(device)
    call = {"attention_sinks": sinks.to(device), "return_lse": True}
    if mask is not None:
        call |= {"attention_mask": "custom", "attention_mask_data": [mask.to(device)]}
    results = []
    for backend, layer_options in ("TRITON", options), ("VANILLA", {}):
        metadata = make_metadata(make_cache(page=16, size=16, device=device))
        layer = attnmux.create_attention(backend, 0, 4, 16, 2, **layer_options)
        with metadata.step(list(range(len(lens))), lens):
            results.append(layer(qkv, None, None, metadata, **call))
    return results


@pytest.fixture
def sinks_given_to_triton(monkeypatch):
    from attnmux.backends.triton.group_kernel import TritonKernel

    run, given = TritonKernel.run, []

    def recording_run(kernel, q, inputs, out, lse):
        given.append(inputs.attention_sinks is not None)
        run(kernel, q, inputs, out, lse)

    monkeypatch.setattr(TritonKernel, "run", recording_run)
    return given


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tritons_kernel_applies_sinks_itself(sinks_given_to_triton, dtype):
    results = triton_layer_with_sinks([40, 1], torch.tensor([0.5, -3.0, 200.0, -torch.inf], dtype=dtype))
    assert sinks_given_to_triton == [True, True]
    torch.testing.assert_close(*results)


def test_a_query_that_sees_no_key_gets_its_sink_as_lse(sinks_given_to_triton):
    sinks, mask = torch.tensor([0.5, -3.0, torch.inf, -torch.inf]), torch.tensor([[True, False], [False, False]])
    (out, lse), expected = triton_layer_with_sinks([2], sinks, mask)
    assert sinks_given_to_triton == [True]
    torch.testing.assert_close((out, lse), expected)
    torch.testing.assert_close(lse[1].cpu(), sinks)


def test_batch_invariance_applies_sinks_in_one_way_whatever_is_merged(sinks_given_to_triton):
    results = triton_layer_with_sinks([3], torch.tensor([0.5, -3.0, 1.0, 2.0]), batch_invariant=True)
    assert sinks_given_to_triton == [False]
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_a_long_fp8_history_is_dequantised_in_bounded_scratch():
    quant = {"quant_config": attnmux.QuantConfig("FP8", 0.25, 0.5)}
    bench = Bench("FLASHINFER", 2**18, heads=32, kv_heads=8, dtype=torch.float8_e4m3fn, layer=quant)
    pool, cached = bench.cache.get_buffers(0), 200_000
    for part in pool.split(1024):
        part.copy_(torch.randn(part.shape, device="cuda") * 3)
    bench.cache.extend(0, cached)
    q, k, v = bench.draw(1024)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with bench.metadata.step([0], [1024]):
        out = bench.layer(q, k, v, bench.metadata)
    assert "fa3 on gathered" in bench.metadata.explain()
    assert torch.cuda.max_memory_allocated() - before < 2**28 + 2**26
    keys, values = (pool[:, i].flatten(0, 1)[: cached + 1024].bfloat16() * s for i, s in ((0, 0.25), (1, 0.5)))
    picks = torch.tensor([0, 500, 1023], device="cuda")
    assert_close(out[picks], reference_attention(q[picks], keys, values, positions=picks + cached)[0])


@pytest.mark.gpu
def test_triton_compiles_nothing_for_a_new_length():
    from attnmux.backends.triton.kernels.attend import attend

    bench = Bench("TRITON", 2**14, layer={"batch_invariant": True})
    bench.step([0, 1], [100, 900])
    for lens in [1, 1], [3, 20], [1, 100]:
        bench.step([0, 1], lens)
    compiled = attend.device_caches[torch.cuda.current_device()][0]
    count = len(compiled)
    for lens in [1, 1], [16, 1], [17, 33], [256, 2], [1, 1000]:
        bench.step([0, 1], lens)
    assert len(compiled) <= count + 3  # one more kernel for the short rows; each with and without a log-sum-exp


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_merge_kernel_takes_any_number_of_parts(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    from attnmux.ops.kernels.merge import merger

    torch.manual_seed(0)
    bounds, order, targets, has_state = [0, 1, 3, 38], torch.randperm(38), [2, 0, 1], [0, 1, 1]
    parts, part_lse, old, old_lse = (torch.randn(n, 3, *size) * 3 for n in (38, 3) for size in ([20], []))
    parts[order[5:20]], part_lse[order[5:20]] = torch.nan, -torch.inf
    spec = [torch.as_tensor(x, dtype=torch.int32, device=device) for x in (targets, has_state, bounds, order)]
    results = []
    for most in (2, 35):  # which sets how many it fetches at once
        results.append([x.to(device, copy=True) for x in (old, old_lse)])
        merger(MergeSpec(*spec, most), 3, 20, False)(*results[-1], parts.to(device), part_lse.to(device))
    for i, target in enumerate(targets):
        rows, state = order[bounds[i] : bounds[i + 1]], [target] * has_state[i]
        expected = attnmux.merge_states(
            *(torch.cat([a[rows], b[state]])[:, None] for a, b in ((parts, old), (part_lse, old_lse)))
        )
        torch.testing.assert_close([x[target, None].cpu() for x in results[0]], list(expected))
    assert all(map(torch.equal, *results))
