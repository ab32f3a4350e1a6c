"""Graph metadata that is sized by tokens, and `StepGraphs`."""

import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError, KVCacheParams, StepGraphs, UnsupportedError
from tests.helpers import HOPPER, Bench, assert_close, make_cache, make_metadata

BACKENDS = ["VANILLA", HOPPER, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("TRITON", "AUTO"))]
STEPS = [
    ([0, 1], [20, 3]),
    ([0, 1], [1, 1]),
    ([0, 1], [1, 1]),
    ([2, 1, 0], [28, 3, 1]),
    ([1, 3, 2, 0], [1, 0, 1, 5]),
    ([], []),
    ([3, 2, 1, 0], [1, 1, 1, 1]),
]


def make_graphs(bench, sizes=(4, 32), **options):
    def run(metadata, *qkv):
        out = bench.layer(*qkv, metadata)
        return out[metadata.last_token_indices] if options.get("per_row") else out

    return StepGraphs(bench.metadata, run, bench.draw(1), sizes, max_batch_size=4, **options)


def test_any_batch_is_padded_with_tokens_that_write_nothing_and_give_zeros():
    bench = Bench("VANILLA")
    graph, pool = bench.metadata.create_cuda_graph_metadata(4, max_num_tokens=32), bench.cache.get_buffers(0)
    for ids, lens in STEPS:
        inputs, before, real = bench.draw(32), pool.clone(), sum(lens)
        with graph.step(ids, lens):
            out = bench.layer(*inputs, graph)
        if ids:
            assert_close(out[:real], bench.expect(ids, lens, *(x[:real] for x in inputs)))
        assert not out[real:].any() and (pool != before).any((1, 3, 4)).sum() == real


@pytest.mark.parametrize("size", [{"max_num_tokens": 8}, {"max_num_tokens": 8192}, {"max_draft_tokens": 1}])
def test_positions_and_last_tokens_keep_their_addresses(size):
    graph = make_metadata(make_cache()).create_cuda_graph_metadata(4, **size)
    positions, last_tokens = graph.positions, graph.last_token_indices

    def check(expected):
        assert graph.positions.data_ptr() == positions.data_ptr() and graph.positions.shape == positions.shape
        assert graph.last_token_indices.data_ptr() == last_tokens.data_ptr() and graph.last_token_indices.shape == (4,)
        assert positions[: len(expected)].tolist() == expected and not positions[len(expected) :].any()
        assert last_tokens[: len(expected) // 2].tolist() == list(range(1, len(expected), 2))
        assert last_tokens.min() >= 0 and last_tokens.max() < len(positions)

    for ids, given, expected in ([0], None, [0, 1]), ([1, 0], None, [0, 1, 2, 3]), ([1], [[9, 7]] * 3, [9, 7]):
        with graph.step(ids, [2] * len(ids), position_ids=given):
            check(expected)
    graph.prepare([2], kv_cache_params=KVCacheParams(True, [5], [[7, 8]]))
    check([5, 6])


@pytest.mark.parametrize(("ids", "lens"), [([0, 1], [8, 1]), ([0, 1, 2], [1, 1, 1])])
def test_a_step_that_does_not_fit_raises_and_changes_nothing(ids, lens):
    bench = Bench("VANILLA")
    bench.step([0], [16])
    graph = bench.metadata.create_cuda_graph_metadata(2, max_num_tokens=8)
    graphs = StepGraphs(bench.metadata, lambda m, *qkv: bench.layer(*qkv, m), bench.draw(1), [8], max_batch_size=2)
    before = bench.cache.stats()
    with pytest.raises(InvalidInputError, match="takes 2 rows and 8 tokens"), graph.step(ids, lens):
        pass
    with pytest.raises(InvalidInputError, match="exceeds"):
        graphs.step(ids, lens, *bench.draw(sum(lens)))
    assert not graphs.fits(len(ids), sum(lens)) and graphs.fits(2, 8)
    assert bench.cache.stats() == before and bench.cache.num_tokens(0) == 16 and 1 not in bench.cache
    assert (graph.core.latest_step().slots[0] == -1).all()  # A replay would write nothing.
    inputs = bench.draw(8)
    assert_close(graphs.step([0, 1], [7, 1], *inputs), bench.expect([0, 1], [7, 1], *inputs))


def test_a_padded_decode_step_is_still_steady():
    graph = make_metadata(make_cache()).create_cuda_graph_metadata(4, max_num_tokens=16)
    steady = []
    for lens in [5, 2], [1, 1], [1, 1]:
        with graph.step([0, 1], lens):
            steady.append(graph.core.latest_step().continues is not None)
    assert steady == [False, False, True]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("per_row", [False, True])
def test_step_graphs_replay_any_batch(backend, per_row):
    bench = Bench(backend)
    graphs = make_graphs(bench, per_row=per_row)
    inputs = [bench.draw(sum(lens)) for _, lens in STEPS]
    outputs = [graphs.step(ids, lens, *qkv) for (ids, lens), qkv in zip(STEPS, inputs, strict=True)]
    for (ids, lens), qkv, out in zip(STEPS, inputs, outputs, strict=True):
        assert len(out) == (len(ids) if per_row else sum(lens))
        if ids:
            expected = bench.expect(ids, lens, *qkv)
            assert_close(out, expected[torch.tensor(lens).cumsum(0) - 1] if per_row else expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_step_graphs_take_the_engines_own_pages(backend):
    bench, tables, cached = Bench(backend), {0: [9, 2], 1: [4], 2: [7, 0], 3: [1]}, dict.fromkeys(range(4), 0)
    graphs = make_graphs(bench)
    for ids, lens in STEPS[:5]:
        inputs, params = bench.draw(sum(lens)), KVCacheParams(True, [cached[i] for i in ids], [tables[i] for i in ids])
        assert_close(graphs.step(None, lens, *inputs, kv_cache_params=params), bench.expect(ids, lens, *inputs))
        cached.update({i: cached[i] + count for i, count in zip(ids, lens, strict=True)})
    assert bench.cache.stats().used_pages == 0
    with pytest.raises(InvalidInputError, match="pass kv_cache_params"):
        graphs.step([0], [1], *bench.draw(1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_row_of_a_replay_enters_the_prefix_cache(backend):
    bench, prompts = Bench(backend, enable_block_reuse=True), [[i] * 17 for i in range(3)]
    for request, prompt in enumerate(prompts):
        bench.cache.admit(request, prompt)
    make_graphs(bench, [64]).step([0, 1, 2], [17] * 3, *bench.draw(51))
    assert [bench.cache.match_prefix(prompt) for prompt in prompts] == [16] * 3


def test_step_graphs_pad_to_the_next_size_and_may_return_nothing():
    sizes = []
    graphs = StepGraphs(make_metadata(make_cache()), lambda m, x: sizes.append(len(x)), [torch.zeros(1)])
    assert [graphs.step([0], [count], torch.zeros(count)) for count in (1, 3, 33)] == [None] * 3
    assert sizes == [1, 4, 48] and graphs.token_sizes[-1] == 2048


def test_step_graphs_refuse_an_output_of_the_other_kind():
    cache = make_cache()
    graphs = StepGraphs(make_metadata(cache), lambda m, x: x[m.last_token_indices], [torch.zeros(1)], [512])
    with pytest.raises(InvalidInputError, match="per_row"):
        graphs.step([0], [3], torch.zeros(3))
    assert 0 not in cache


def test_what_a_graph_of_any_batch_refuses():
    metadata = make_metadata(make_cache(), cross=make_metadata(make_cache(cache_type=CacheType.CROSS)))
    graph = metadata.create_cuda_graph_metadata(2, max_num_tokens=8)
    with pytest.raises(InvalidInputError, match="cross-attention keys"), graph.step([0], [3], seq_lens_kv=[2]):
        pass
    with pytest.raises(InvalidInputError, match="max_draft_tokens"):
        metadata.create_cuda_graph_metadata(2, 1, max_num_tokens=8)
    with pytest.raises(InvalidInputError, match="max_num_tokens"):
        metadata.create_cuda_graph_metadata(2, max_num_tokens=8193)
    ranks = make_metadata(make_cache(), mapping=attnmux.Mapping(2, 1, 1, 2, {"block_size": 8}))
    with pytest.raises(UnsupportedError, match="across ranks"):
        ranks.create_cuda_graph_metadata(2, max_num_tokens=8)
