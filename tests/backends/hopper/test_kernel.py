"""What is particular to HOPPER's kernel, on a GPU. The scenarios and the fuzzer cover the rest."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

import attnmux
from attnmux.backends.hopper.layout import ITEM, WorkList
from attnmux.testing import Fill, Fork, Layer, Row, Scenario, Step, reference_attention, run_scenario, scenarios
from attnmux.testing.catalog import FP8, deepseek
from benchmarks.workloads import WORKLOADS, random_workload
from tests.backends.hopper.work import Schedule, plan
from tests.backends.test_sparse_kernels import compare_with_vanilla
from tests.helpers import Bench, assert_close, make_cache, make_metadata

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

DECODE = Step((Row(0), Row(1), Row(2)))
EVENTS = (Fill(1, 1500), Fill(2, 333), Step((Row(0, 450, "context"), Row(1, 70, "query"), Row(2))), DECODE, DECODE)


def widened(scenario, head_dim, quant):
    """A tiny scenario with sizes, types and positions that HOPPER takes."""
    layer = scenario.first_layer
    layer = replace(
        layer, head_dim=head_dim, v_head_dim=None, quant=quant, position=layer.position if layer.rotates else None
    )
    return replace(scenario, layers=(layer,), dtype=torch.bfloat16)


WITH_HEADS = [each for each in scenarios("tiny") if not (each.first_layer.mla or each.first_layer.key_indices)]
TINY = [widened(each, *kind) for each in WITH_HEADS for kind in [(64, None), (128, FP8)]]
TINY += [Scenario(f"blocks-{size}", (Layer(4, 1, size),), EVENTS, repeat=False) for size in (128, 256)]
# These prompts take longer to store than to attend, so the multiplying warps store a part. The decode step reads it.
SHORT_PROMPTS = (Step(tuple(Row(i, 29, "context") for i in range(24))), Step(tuple(Row(i) for i in range(24))))
TINY += [Scenario("mostly-stores", (Layer(64, 64, size),), SHORT_PROMPTS, repeat=False) for size in (64, 128)]


@pytest.mark.parametrize("scenario", TINY, ids=lambda scenario: f"{scenario.name}-{scenario.first_layer.head_dim}")
def test_tiny(scenario):
    run_scenario("HOPPER", scenario)
    run_scenario(partial(attnmux.StarAttention, inner_backend="HOPPER"), scenario)


@pytest.mark.parametrize("quant", [None, FP8], ids=["plain", "fp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_each_size_and_type_on_every_kind_of_page(head_dim, dtype, quant):
    for page_size in (1, 8, 16, 48, 100):
        layers = (Layer(6, 2, head_dim, quant=quant),)
        run_scenario("HOPPER", Scenario(f"pages of {page_size}", layers, EVENTS, dtype, page_size, graph_batch=4))


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (71, 1), (128, 1), (262, 2), (140, 140), (40, 8)])
def test_any_number_of_heads(heads, kv_heads):
    run_scenario("HOPPER", Scenario("heads", (Layer(heads, kv_heads, 64),), EVENTS, repeat=False))


def test_keys_of_192_with_values_of_128():
    """AUTO pairs HOPPER's context layer with another backend's generation layer."""
    layer, context = deepseek(8), Step((Row(0, 700, "context"), Row(1, 33, "context")))
    run_scenario("AUTO", Scenario("mla", (layer,), (context, Step((Row(0), Row(1)))), page_size=64))
    params = attnmux.PlanParams(
        backend=attnmux.AutoAttention, num_heads=8, num_kv_heads=8, head_dim=192, v_head_dim=128, scale=1.0
    )
    assert attnmux.AutoAttention.delegate(replace(params, latent="context")) is attnmux.HopperAttention


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("trend", ["rising", "falling", "spikes", "far below zero"])
@pytest.mark.parametrize("size", [64, 128])
def test_logits_far_from_those_of_the_first_block(trend, dtype, size):
    count, generator = 3000, torch.Generator("cuda").manual_seed(0)
    q, k, v = (torch.randn(count, heads, size, device="cuda", generator=generator) for heads in (4, 1, 1))
    ramp = torch.linspace(0, 600, count, device="cuda")
    spikes = torch.where(torch.arange(count, device="cuda") % 700 == 699, ramp, 0)
    q[..., 0], q[:, 1, 0] = 8, 0  # One head of each tile stays calm beside the others.
    k[:, 0, 0] = {"rising": ramp, "falling": -ramp, "spikes": spikes, "far below zero": ramp * 0 - 600}[trend]
    q, k, v = (each.to(dtype) for each in (q, k, v))
    layer, metadata = attnmux.HopperAttention(0, 4, size, 1), make_metadata()
    with metadata.step(None, [count]):
        out, lse = layer(q, k, v, metadata, return_lse=True)
    expected, expected_lse = reference_attention(q, k, v)
    assert_close(out.view(-1, size), expected.view(-1, size))
    assert (lse - expected_lse).abs().max() < 0.01


@pytest.mark.parametrize("size", [64, 128])
def test_a_key_of_nan_reaches_exactly_the_queries_that_see_it(size):
    count = 128
    q, k, v = torch.randn(3, count, count, 1, size, device="cuda", dtype=torch.bfloat16)
    k[range(count), range(count)] = torch.nan  # Row i has it in column i of a block.
    metadata = attnmux.AttentionMetadata(max_num_requests=count, max_num_tokens=count * count)
    with metadata.step(None, [count] * count):
        out = attnmux.HopperAttention(0, 1, size, 1)(*(each.flatten(0, 1) for each in (q, k, v)), metadata)
    spoilt = out.view(count, count, size).isnan().any(2)
    assert torch.equal(spoilt, torch.ones_like(spoilt).triu())


@pytest.mark.parametrize("magnitude", [1e-9, 1e7])
def test_an_fp8_cache_takes_bfloat16_queries_outside_the_range_of_float16(magnitude):
    options = {"quant_config": attnmux.QuantConfig("FP8"), "softmax_scale": 0.1 / magnitude}
    bench = Bench("HOPPER", dtype=torch.float8_e4m3fn, layer=options)
    q, k, v = ((x * 2).round() / 2 for x in bench.draw(300))  # These are exact in FP8.
    with bench.metadata.step([0], [300]):
        out = bench.layer(q * magnitude, k, v, bench.metadata)
    assert_close(out, reference_attention(q * magnitude, k, v, scale=0.1 / magnitude)[0])


def test_an_item_reads_the_list_of_pages_that_it_names(monkeypatch):
    from attnmux.backends.hopper.kernel import HopperKernel

    bench = Bench("HOPPER", 2**14)
    bench.step([0, 1], [4000, 4000])
    schedule, swapped = HopperKernel._schedule, set()

    def schedule_with_other_pages(kernel):
        schedule(kernel)
        tensors = kernel._work_list._tensors
        for tensor in tensors["items"], tensors["queue"], tensors["home"][ctypes.sizeof(WorkList) :]:
            on_host = tensor.cpu()
            items = on_host.numpy().view(ITEM)
            chosen = (items["segment"] == 0) & (items["key_begin"] > 0) & (items["key_end"] < 3000)
            items["first_page"][chosen] = kernel._planner.segments["first_page"][1]
            tensor.copy_(on_host)
        items = Schedule(kernel._planner, kernel._work_list).items_of_first_slice()
        items = items[items["first_page"] != kernel._planner.segments["first_page"][items["segment"]]]
        swapped.update(items[["key_begin", "key_end"]].tolist())

    monkeypatch.setattr(HopperKernel, "_schedule", schedule_with_other_pages)
    q, k, v = bench.draw(2)
    with bench.metadata.step([0, 1], [1, 1]):
        out = bench.layer(q, k, v, bench.metadata)
    assert swapped
    for begin, end in swapped:
        for mine, other in zip(bench.history[0], bench.history[1], strict=True):
            mine[begin:end] = other[begin:end]
    assert_close(out, bench.expect([0, 1], [1, 1], q, k, v))


@pytest.mark.parametrize("invariant", [False, True])
def test_the_device_makes_the_schedule_that_the_cpu_tests_check(invariant):
    for workload in [*WORKLOADS.values(), *map(random_workload, range(8))]:
        batch = (workload.rows, workload.heads, workload.kv_heads, workload.shared, {"batch_invariant": invariant})
        assert plan(*batch, device="cuda").as_lists() == plan(*batch).as_lists(), workload.name


def test_many_partial_results_hold_no_memory_between_layers():
    count, heads = 8192, 32
    q, k, v = (torch.randn(count, n, 128, device="cuda", dtype=torch.bfloat16) for n in (heads, 8, 8))
    layer = attnmux.HopperAttention(0, heads, 128, 8, sink_token_length=4)
    metadata = attnmux.AttentionMetadata(max_num_requests=1, max_num_tokens=count)
    before = torch.cuda.memory_allocated()
    with metadata.step(None, [count]):
        for _ in range(2):
            out = layer(q, k, v, metadata, attention_window_size=512)
        assert torch.cuda.memory_allocated() - before < 1.25 * out.nbytes
    assert_close(out[-64:], reference_attention(q[-64:], k, v, window=512, sink_tokens=4)[0])


def test_a_step_gives_the_same_bits_every_time():
    bench = Bench("HOPPER", 2**17, heads=32, kv_heads=8)
    bench.step([0], [4000])
    for child in range(1, 40):
        bench.cache.fork(0, child)
    bench.cache.add_dummy_requests([50, 51, 52], [30_000, 9000, 100])
    ids, lens = [60, 51, 50, 52, *range(40)], [1500, 100] + [1] * 42
    inputs = bench.draw(sum(lens))
    with bench.metadata.step(ids, lens):
        results = [bench.layer(*inputs, bench.metadata, return_lse=True) for _ in range(50)]
    assert "shared prefixes read once" in bench.metadata.explain()
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, results[0], strict=True))


def test_nested_shared_prefixes_and_steady_steps_past_a_block():
    forks = [*(Fork(0, child) for child in range(1, 4)), Step(tuple(Row(i, 600, "context") for i in range(4)))]
    forks += [Fork(child % 4, child) for child in range(4, 48)]
    steps = [Step(tuple(Row(request) for request in range(48)))] * 3 + [DECODE] * 135
    run_scenario("HOPPER", Scenario("nested", (Layer(8, 2, 64),), (Fill(0, 2000), *forks, *steps), repeat=False))


@pytest.mark.parametrize("on_device", [False, True])
def test_a_row_may_read_a_prefix_that_another_row_writes_in_the_same_step(on_device):
    bench, count = Bench("HOPPER"), 2048
    tables = torch.arange(129, dtype=torch.int32, device="cuda" if on_device else "cpu").repeat(2, 1)
    params = attnmux.KVCacheParams(True, [0, count], tables)
    metadata = make_metadata(bench.cache, seq_lens=[count, 5], kv_cache_params=params)
    metadata.prepare()
    q, k, v = bench.draw(count + 5)
    assert_close(bench.layer(q, k, v, metadata), reference_attention(q, k, v)[0])


@pytest.mark.parametrize("count", [3, 2048])
def test_a_graph_stores_first_in_just_the_steps_whose_rows_read_each_other(count):
    bench = Bench("HOPPER", 2**14)
    metadata = make_metadata(bench.cache).create_cuda_graph_metadata(2, max_num_tokens=count + 5)
    inputs = bench.draw(count + 5)
    bench.layer(*inputs, metadata)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = bench.layer(*inputs, metadata)
    pages = list(range(129))
    for shared in (True, False, True, True):
        for buffer, fresh in zip(inputs, bench.draw(count + 5), strict=True):
            buffer.copy_(fresh)
        metadata.seq_lens = [count, 5]
        if shared:
            metadata.kv_cache_params = attnmux.KVCacheParams(True, [0, count], torch.tensor([pages] * 2).int().cuda())
            expected = reference_attention(*inputs)[0]
        else:
            metadata.kv_cache_params = attnmux.KVCacheParams(True, [0, 0], [pages, [200]])
            rows = zip(*(each.split([count, 5]) for each in inputs), strict=True)
            expected = torch.cat([reference_attention(*row)[0] for row in rows])
        metadata.prepare()
        graph.replay()
        assert_close(out, expected)


def test_a_graph_takes_a_work_list_that_outgrows_its_first_buffers():
    bench, ids = Bench("HOPPER", 2**19, layer={"batch_invariant": True}), list(range(256))
    graphs = attnmux.DecodeGraphs(bench.metadata, lambda m, *qkv: bench.layer(*qkv, m), bench.draw(1), [256])
    graphs.capture()
    bench.step([0], [3000])
    for child in ids[1:]:
        bench.cache.fork(0, child)
        bench.history[child] = bench.history[0]
    for rows in ids[:2], ids, ids[:5]:
        inputs = bench.draw(len(rows))
        assert_close(graphs.step(rows, *inputs), bench.expect(rows, [1] * len(rows), *inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_sinks_of_any_type_and_a_scale_in_a_tensor(dtype):
    layer, metadata = attnmux.HopperAttention(0, 4, 128), make_metadata()
    q, k, v = torch.randn(3, 200, 4, 128, device="cuda").bfloat16()
    sinks = torch.tensor([-torch.inf, 0, 3, 6], dtype=dtype, device="cuda")
    with metadata.step(None, [200]):
        out = layer(q, k, v, metadata, attention_sinks=sinks)
        narrow = layer(q, k, v, metadata, attention_sinks=sinks, out_scale=torch.tensor(256, dtype=dtype).cuda())
    assert_close(out, reference_attention(q, k, v, sinks=sinks)[0])
    assert torch.equal(narrow.float(), (out.float() * 256).clamp(-448, 448).to(narrow.dtype).float())


def test_a_new_thread_can_launch():
    layer, metadata = (
        attnmux.HopperAttention(0, 2, 64),
        make_metadata(make_cache(size=64, dtype=torch.half, device="cuda")),
    )
    qkv = torch.randn(20, 384, device="cuda").half()
    with metadata.step([0], [20]), ThreadPoolExecutor(1) as thread:
        outputs = [layer(qkv, None, None, metadata).clone() for _ in range(2)]
        assert torch.equal(thread.submit(layer, qkv, None, None, metadata).result(), outputs[0])


@pytest.mark.parametrize(
    ("size", "page", "graph_tokens"),
    [(128, 16, None), (128, 16, 512), (128, 1, None), (128, 48, None), (256, 144, None)],
)
def test_a_page_mask_hides_the_same_keys_as_in_vanilla(size, page, graph_tokens):
    """The long row's tiles are split among items, which then begin and end at hidden pages."""
    torch.manual_seed(0)
    shape = {"page": page, "kv_heads": 2, "size": size, "dtype": torch.bfloat16, "device": "cuda"}
    cache = make_cache(2**15, **shape, page_summaries=True)
    tensors = [torch.randn(512, count, size, dtype=torch.bfloat16, device="cuda") for count in (14, 2, 2)]
    sparse = attnmux.SparseParams(prefill_threshold=0.99, recent_tokens=4, dense_prompt_tokens=1)
    layer = {"num_heads": 14, "head_dim": size, "num_kv_heads": 2, "sparse": sparse}
    compare_with_vanilla("HOPPER", cache, layer, [20_001, 0, 700, 30], [100, 330, 41, 1], tensors, graph_tokens)
    assert attnmux.keys_read(cache).prefill < 0.9
