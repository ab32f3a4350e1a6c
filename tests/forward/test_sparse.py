"""Layers with `SparseParams`: which tokens are sparse, what they read, and what the cache makes of their pages."""

import pytest
import torch

import attnmux
from attnmux import InvalidInputError, SparseParams, UnsupportedError, keys_read
from attnmux.testing import reference_attention, relative_error
from tests.helpers import assert_close, make_cache, make_metadata
from tests.parallel.processes import run_in_processes

PAGE = 16
SIZE = 128
SPARSE = SparseParams(decode_tokens=3 * PAGE, prefill_threshold=0.01, recent_tokens=1, dense_prompt_tokens=40)
ON_A_GPU = [pytest.param("AUTO", marks=pytest.mark.gpu), pytest.param("TRITON", marks=pytest.mark.gpu)]
STAR = attnmux.Mapping(cp_config={"block_size": 200, "cp_anchor_size": 40})


class Needles:
    """Requests in which each KV head's queries point at one page, other than the first: its needle.

    The needle's weight is some e^7 times another page's. It passes any threshold alone, while leaving out the others
    still changes the result by far more than the tolerances.
    """

    def __init__(self, backend="VANILLA", sparse=SPARSE, needles=(1, 2), mapping=None, **cache):
        on_gpu = backend not in ("VANILLA", "STAR")
        self.like = {"dtype": torch.bfloat16 if on_gpu else torch.float32, "device": "cuda" if on_gpu else "cpu"}
        self.cache = make_cache(4096, page=PAGE, size=SIZE, page_summaries=True, mapping=mapping, **self.like, **cache)
        self.metadata = make_metadata(self.cache)
        self.layer = attnmux.create_attention(backend, 0, 8, SIZE, 2, sparse=sparse)
        self.needles = needles
        generator = torch.Generator().manual_seed(0)
        q, k, v = torch.randn(600, 12, SIZE, generator=generator).split([8, 2, 2], 1)
        q = q * 0.3
        k = k * 0.3
        q[..., 0] = SIZE**0.5
        k[..., 0] = 0
        for head, page in enumerate(needles):
            k[page * PAGE : (page + 1) * PAGE, head, 0] = 7
            v[page * PAGE : (page + 1) * PAGE, head] *= 0.001
        self.q, self.k, self.v = (x.to(**self.like) for x in (q, k, v))

    def inputs(self, ranges):
        return [torch.cat([x[start:end] for start, end in ranges]) for x in (self.q, self.k, self.v)]

    def feed(self, rows, layer=None, metadata=None, **fields):
        """`rows` gives each request's range of tokens."""
        metadata = metadata or self.metadata
        lens = [end - start for start, end in rows.values()]
        with metadata.step(list(rows), lens, **fields):
            padding = (0, 0, 0, 0, 0, len(metadata.positions) - sum(lens))
            qkv = [torch.nn.functional.pad(x, padding) for x in self.inputs(rows.values())]
            return (layer or self.layer)(*qkv, metadata)[: sum(lens)].split(lens)

    def expect(self, start, end, first_page_read, **rules):
        """Each query reads the first page, its head's needle, and all from `first_page_read(position)` on."""
        pages = torch.arange(end, device=self.q.device) // PAGE
        t = torch.arange(start, end, device=self.q.device)[:, None]
        firsts = torch.tensor([first_page_read(position) for position in range(start, end)], device=t.device)
        always = (pages == 0) | (pages >= firsts[:, None])
        if "star" in rules:
            always |= (pages == 2) & (t >= 200)  # the anchor's last
        heads = []
        for head, needle in enumerate(self.needles):
            mask = (always | (pages == needle)) & (torch.arange(end, device=t.device) <= t)
            kv = [x[:end, head : head + 1] for x in (self.k, self.v)]
            heads.append(reference_attention(self.q[start:end, 4 * head : 4 * head + 4], *kv, mask=mask, **rules)[0])
        return torch.cat([each.view(end - start, -1) for each in heads], 1)

    def dense(self, start, end):
        return self.expect(start, end, lambda position: 0)

    def prefill(self, start, end, prompt_len, **rules):
        def first_page_read(position):
            run_start = max(start, position // 200 * 200) if rules else start
            run_end = min(end, run_start // 200 * 200 + 200) if rules else end
            tile_start = position - (position - run_start) % 32
            is_dense = min(tile_start + 32, run_end) > prompt_len - SPARSE.dense_prompt_tokens
            return 0 if is_dense else tile_start // PAGE

        return self.expect(start, end, first_page_read, **rules)

    def decode(self, position):
        return self.expect(position, position + 1, lambda position: position // PAGE)


def check_a_request_s_life(needles, metadata):
    """The first chunk ends after both needles, and is dense since it is not said to be a chunk."""
    dense = attnmux.create_attention(needles.layer.name, 0, 8, SIZE, 2)
    needles.feed({0: (0, 70), 1: (0, 70)}, dense)
    first, _ = needles.feed({0: (70, 270), 1: (70, 171)}, metadata=metadata, prompt_lens=[400, 171])
    assert_close(first, needles.prefill(70, 270, 400))
    assert relative_error(first, needles.dense(70, 270)) > 0.1
    decoded, last = needles.feed({1: (171, 172), 0: (270, 399)}, metadata=metadata, prompt_lens=[171, 400])
    assert_close(decoded, needles.decode(171))
    assert_close(last, needles.prefill(270, 399, 400))
    last_token, decoded = needles.feed({0: (399, 400), 1: (172, 173)}, metadata=metadata, prompt_lens=[400, 171])
    assert_close(last_token, needles.dense(399, 400))
    assert_close(decoded, needles.decode(172))


@pytest.mark.parametrize("backend", ["VANILLA", *ON_A_GPU])
def test_chunks_and_decode_rows_in_mixed_steps(backend):
    needles = Needles(backend)
    check_a_request_s_life(needles, needles.metadata)


def test_the_same_in_a_graph_that_is_sized_by_tokens():
    needles = Needles()
    check_a_request_s_life(needles, needles.metadata.create_cuda_graph_metadata(3, max_num_tokens=320))


@pytest.mark.gpu
@pytest.mark.parametrize("max_num_tokens", [None, 128])
def test_a_replay_chooses_anew(max_num_tokens):
    needles = Needles("AUTO")
    needles.feed({0: (0, 300), 1: (0, 100)})
    metadata = needles.metadata.create_cuda_graph_metadata(2, max_num_tokens=max_num_tokens)
    buffers = [x[: max_num_tokens or 2].clone() for x in (needles.q, needles.k, needles.v)]
    graph = torch.cuda.CUDAGraph()
    with metadata.step([], []):
        needles.layer(*buffers, metadata)
        with torch.cuda.graph(graph):
            out = needles.layer(*buffers, metadata)
    end = 200 if max_num_tokens else 101
    for buffer, given in zip(buffers, needles.inputs([(300, 301), (100, end)]), strict=True):
        buffer[: len(given)] = given
    with metadata.step([0, 1], [1, end - 100]):
        graph.replay()
    assert_close(out[:1], needles.decode(300))
    assert_close(out[1 : end - 99], needles.prefill(100, end, end) if max_num_tokens else needles.decode(100))


def test_a_decode_graph_is_sparse_and_a_graph_of_drafts_is_dense():
    needles = Needles()
    needles.feed({0: (0, 200)})
    (out,) = needles.feed({0: (200, 201)}, metadata=needles.metadata.create_cuda_graph_metadata(3))
    assert_close(out, needles.decode(200))
    (out,) = needles.feed({0: (201, 204)}, metadata=needles.metadata.create_cuda_graph_metadata(3, 2))
    assert_close(out, needles.dense(201, 204))


@pytest.mark.parametrize("num_contexts", [None, 0])
def test_a_decode_graph_refuses_a_prompt_s_last_token(num_contexts):
    needles = Needles()
    graph = needles.metadata.create_cuda_graph_metadata(3)
    needles.feed({0: (0, 200), 1: (0, 200)})
    (out,) = needles.feed({0: (200, 201)}, metadata=graph, prompt_lens=[200], num_contexts=num_contexts)
    assert_close(out, needles.decode(200))
    with pytest.raises(InvalidInputError, match="row 1 is within its prompt"):
        needles.feed({0: (201, 202), 1: (200, 201)}, metadata=graph, prompt_lens=[200, 201], num_contexts=num_contexts)
    assert_close(*needles.feed({1: (200, 201)}, prompt_lens=[201]), needles.dense(200, 201))
    assert_close(*needles.feed({0: (201, 202)}, metadata=graph, prompt_lens=[200]), needles.decode(201))


@pytest.mark.parametrize(
    "sparse",
    [SparseParams(decode_tokens=301), SparseParams(prefill_threshold=0), SparseParams(10**9, 1e-30, 1, 0)],
)
def test_a_budget_that_covers_the_row_and_a_threshold_of_0_are_dense(sparse):
    needles = Needles(sparse=sparse)
    assert_close(*needles.feed({0: (0, 300)}), needles.dense(0, 300))
    assert_close(*needles.feed({0: (300, 301)}), needles.dense(300, 301))


def test_the_first_token_of_a_large_page_reads_the_tokens_before_it():
    """All pages weigh the same, so the choice takes the earliest. Only the token before the query has a value."""
    metadata = make_metadata(make_cache(1024, page=64, kv_heads=1, size=4, page_summaries=True))
    layer = attnmux.VanillaAttention(0, 1, 4, sparse=SparseParams(decode_tokens=256))
    zeros = torch.zeros(512, 4)
    values = zeros.clone()
    values[-1] = 1
    with metadata.step([0], [512]):
        layer(zeros, zeros, values, metadata)
    with metadata.step([0], [1]):
        out = layer(zeros[:1], zeros[:1], zeros[:1], metadata)
    assert_close(out, torch.full((1, 4), 1 / (3 * 64 + 1)))


def test_summaries_follow_a_fork_a_rewind_and_a_swap():
    needles = Needles(needles=(4, 5))
    needles.feed({0: (0, 67)})
    needles.cache.fork(0, 1)
    with needles.metadata.step([1], [60]):  # Other keys fill the needles' pages, and are taken back.
        q, k, v = needles.inputs([(67, 127)])
        needles.layer(q, -k, v, needles.metadata)
    needles.cache.rewind(1, 60)
    needles.feed({1: (67, 150)})
    needles.cache.swap_out(1)
    needles.feed({2: (200, 500)})
    needles.cache.swap_in(1)
    assert_close(*needles.feed({1: (150, 151)}), needles.decode(150))


def test_star_s_tiles_choose_among_the_anchor_and_their_block():
    needles = Needles("STAR", needles=(1, 1), mapping=STAR)
    needles.feed({0: (0, 64)}, num_contexts=1)
    (out,) = needles.feed({0: (64, 560)}, num_contexts=1)
    assert_close(out, needles.prefill(64, 560, 560, star=(200, 40)))
    assert_close(*needles.feed({0: (560, 561)}), needles.decode(560))


def on_one_of_star_s_ranks(rank, size):
    """The second needle lies on rank 1. A query that finds it has nearly the log-sum-exp of a dense one."""
    mapping = attnmux.Mapping(size, rank, 1, size, {"block_size": 192, "cp_anchor_size": 40})
    for sparse, tolerance in [(SparseParams(600, 1e-30), 1e-4), (SPARSE, 0.05)]:
        needles = Needles("STAR", sparse, needles=(1, 14), mapping=mapping)
        needles.cache.core.layout(0).summaries.fill_(torch.nan)  # Only those of full pages may be used.
        share = attnmux.star_partition(560, mapping)
        steps = [(chunk, 1) for chunk in share.split(90)] + [(torch.arange(560, 570), 0), (torch.tensor([570]), 0)]
        for positions, num_contexts in steps:
            qkv = [x[positions] for x in (needles.q, needles.k, needles.v)]
            with needles.metadata.step([0], [len(positions)], num_contexts=num_contexts, prompt_lens=[560]):
                _, lse = needles.layer(*qkv, needles.metadata, return_lse=True)
            star = (192, 40) if num_contexts else None
            _, expected = reference_attention(qkv[0], needles.k, needles.v, positions=positions, star=star)
            has_needle = expected > 9
            assert lse.isfinite().all()
            assert ((lse - expected).abs()[has_needle | (sparse is not SPARSE)] < tolerance).all()
        assert (keys_read(needles.cache).decode < 0.3) == (sparse is SPARSE)


@pytest.mark.slow
def test_star_across_ranks(tmp_path, monkeypatch):
    run_in_processes(on_one_of_star_s_ranks, 3, "gloo", tmp_path, monkeypatch)


def test_a_layer_that_reads_another_s_keys_chooses_by_that_layer_s_summaries():
    needles = Needles(layers=2, kv_heads=[2, None])
    reader = attnmux.VanillaAttention(1, 8, SIZE, 2, kv_source_layer=0, sparse=SPARSE)
    q, k, v = needles.inputs([(0, 300)])
    with needles.metadata.step([0], [300]):
        out = needles.layer(q, k, v, needles.metadata)
        assert_close(reader(q, None, None, needles.metadata), out)


def test_the_share_of_keys_read():
    needles = Needles(sparse=SparseParams(decode_tokens=3 * PAGE, recent_tokens=1))
    needles.feed({0: (0, 191)})
    assert keys_read(needles.cache) == (None, None)
    needles.feed({0: (191, 192)})
    assert keys_read(needles.cache, reset=True) == (None, 3 / 12)
    assert keys_read(needles.cache).decode is None


def test_pages_of_a_sparse_prefill_are_not_served_to_a_dense_layer():
    needles = Needles(enable_block_reuse=True)
    for request in (0, 1, 2):
        cached = needles.cache.admit(request, list(range(200)))
        assert cached == (192 if request else 0)
        if request < 2:
            needles.feed({request: (cached, 200)})
    with pytest.raises(InvalidInputError, match="computed with the causal mask, a sparse prefill, but"):
        needles.feed({2: (192, 200)}, attnmux.VanillaAttention(0, 8, SIZE, 2))
    assert needles.cache.admit(3, list(range(200)), namespace="dense") == 0


def test_sparse_decode_shares_its_prompts_with_dense_layers_and_nothing_after_them():
    needles = Needles(sparse=SparseParams(decode_tokens=PAGE), enable_block_reuse=True)
    needles.cache.admit(0, list(range(94)))
    needles.feed({0: (0, 94)})
    for position in range(94, 98):
        needles.cache.record_tokens(0, [position])
        needles.feed({0: (position, position + 1)})
    assert needles.cache.admit(1, list(range(100))) == 80
    assert_close(*needles.feed({1: (80, 100)}, attnmux.VanillaAttention(0, 8, SIZE, 2)), needles.dense(80, 100))


def test_a_call_with_a_window_or_without_a_cache_is_dense():
    needles = Needles()
    qkv = needles.inputs([(0, 300)])
    with needles.metadata.step([0], [300]):
        out = needles.layer(*qkv, needles.metadata, attention_window_size=200)
    assert_close(out, reference_attention(*qkv, window=200)[0])
    uncached = make_metadata()
    with uncached.step(None, [300]):
        assert_close(needles.layer(*qkv, uncached), needles.dense(0, 300))


def test_what_cannot_be_sparse_is_refused():
    with pytest.raises(InvalidInputError, match="decode_tokens, prefill_threshold or both"):
        SparseParams()
    with pytest.raises(UnsupportedError, match="mla_params"):
        attnmux.VanillaAttention(0, 2, 24, mla_params=attnmux.MLAParams(None, 16, 8, 8, 8), sparse=SPARSE)
    with pytest.raises(UnsupportedError, match="position bias"):
        attnmux.VanillaAttention(0, 2, 8, pos_embd_params=attnmux.PositionalEmbeddingParams("alibi"), sparse=SPARSE)
    layer = attnmux.VanillaAttention(0, 2, 8, sparse=SPARSE)
    metadata = make_metadata(make_cache())
    qkv = torch.randn(3, 5, 2, 8)
    with metadata.step([0], [5]):
        with pytest.raises(InvalidInputError, match="page_summaries=True"):
            layer(*qkv, metadata)
        with pytest.raises(InvalidInputError, match="takes no key_indices"):
            layer(*qkv, metadata, key_indices=torch.zeros(5, 1, dtype=torch.int32))
