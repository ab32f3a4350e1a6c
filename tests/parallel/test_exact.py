"""Exact context parallelism: each rank's segments in one process, and the whole of it across real processes."""

import itertools
import os
import sys
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import attnmux
from attnmux import CacheType, InvalidInputError, KVCacheParams, UnsupportedError
from attnmux.forward.ranks import RankMerge
from attnmux.forward.rules import visible_groups
from attnmux.metadata.rows import Rows
from attnmux.ops.merge import merge_stacked
from attnmux.parallel import exchange
from attnmux.parallel.stripes import Stripes
from tests.backends.hopper.work import HopperInTorch
from tests.backends.test_routes import RoutedLikeFlashInfer, RoutedLikeTriton, whimsical_costs  # noqa: F401
from tests.helpers import assert_close, make_cache, make_metadata
from tests.parallel.processes import run_in_processes

RULES = [
    {},
    {"mask": "full"},
    {"mask": "custom"},
    {"bias": "alibi"},
    {"batch_invariant": True, "window": 9},
    {"window": 3},
    {"window": 25},
    {"window": 25, "sink_tokens": 5},
    {"window": 25, "bias": "alibi"},
    {"chunk": 10},
    {"chunk": 32, "window": 14},
]


def mapping_of(rank, size, block=6, tp_size=1, group=None):
    return attnmux.Mapping(size, rank, tp_size, size // tp_size, {"cp_type": "exact", "block_size": block}, group)


def visible_pairs(groups, position_of):
    """Each visible (token, key position, for sinks), with the distance that the kernel takes them to have."""
    pairs = []
    for group in groups:
        tokens = group.token_list().tolist()
        assert len(set(tokens)) == len(tokens)
        for _, q_start, q_len, k_start, k_len, offset in zip(*group.segments, strict=True):
            for i, j in itertools.product(range(q_len), range(k_len)):
                distance = i + offset - j
                if (distance >= 0 or not group.causal) and abs(distance) < (group.window or 999):
                    pairs.append(((q_start + i, position_of(k_start + j), group.sink_queries), distance))
    return pairs


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize(("block", "ranks"), [(1, 2), (4, 3), (7, 4)])
def test_the_ranks_segments_cover_dense_attention_once(rule, block, ranks):
    needs_distances = "bias" in rule or rule.get("mask") == "custom"
    batches = [([45, 1, 0, 2, 13], [0, 50, 9, 0, 31], False), ([1, 1], [0, 38], False)]
    if not needs_distances:
        batches += [([3, 3], [1, 37], True), ([1, 1], [0, 38], True)]
    for lens, cached, graph in batches:
        sizes = {"num_heads": 1, "num_kv_heads": 1, "head_dim": 8, "v_head_dim": 8, "scale": 1.0}
        params = attnmux.PlanParams(backend=attnmux.VanillaAttention, graph=graph, **sizes, **rule)
        rows = Rows(lens, None, None, None)
        rows.place(np.array(cached))
        dense, split = visible_pairs(visible_groups(rows, 0, rows.count, params), int), []
        for stripes in (Stripes(block, ranks, rank) for rank in range(ranks)):
            rows.stripe_across_ranks(stripes)
            groups = visible_groups(rows, 0, rows.count, params)
            split += visible_pairs(groups, stripes.position_of)
            for segments in (group.segments for group in groups if group.causal):
                is_aligned = segments.offset + segments.q_len == segments.k_len
                assert (is_aligned | ~segments.needs_causal_mask() | (segments.k_len == 0)).all()
            for segments in (group.segments for group in groups):
                assert (segments.k_start + segments.k_len <= rows.slots[segments.row]).all()
                assert not graph or segments.size in (len(lens), sum(lens))
        if not needs_distances:
            dense, split = [pair for pair, _ in dense], [pair for pair, _ in split]
        assert sorted(split) == sorted(dense)


@pytest.mark.parametrize("ranks", [2, 4, 64])
def test_each_rank_has_its_share_of_the_keys_and_of_a_causal_prefill(ranks):
    length, sizes = 2**20, {"num_heads": 1, "num_kv_heads": 1, "head_dim": 8, "v_head_dim": 8, "scale": 1.0}
    params, rows = attnmux.PlanParams(backend=attnmux.VanillaAttention, **sizes), Rows([length], None, None, None)
    rows.place(np.array([0]))
    for rank in 0, ranks - 1:
        rows.stripe_across_ranks(Stripes(256, ranks, rank))
        (group,) = visible_groups(rows, 0, 1, params)
        assert rows.slots[0] == length // ranks
        assert group.segments.q_len @ group.segments.k_len == pytest.approx(length**2 / 2 / ranks, rel=0.02)


def test_what_cannot_be_split_is_refused_before_anything_changes():
    mapping = mapping_of(0, 2)
    for cache, given in (make_cache(), mapping), (make_cache(mapping=mapping), attnmux.Mapping()):
        with pytest.raises(InvalidInputError, match="same mapping"), make_metadata(cache, mapping=given).step([0], [3]):
            pass
    metadata = make_metadata(cache)
    with (
        pytest.raises(UnsupportedError, match="bidirectional"),
        metadata.step([0], [3], bidirectional_spans=[[(0, 2)]]),
    ):
        pass
    with pytest.raises(UnsupportedError, match="causal mask"), metadata.step([0], [9]):
        layer = attnmux.VanillaAttention(0, 2, 8)
        layer(torch.zeros(9, 48), None, None, metadata, attention_mask="full", attention_window_size=4)
    with pytest.raises(InvalidInputError, match="needs a kv_cache_manager"):
        make_metadata(mapping=mapping).prepare([3])
    with pytest.raises(InvalidInputError, match='"exact" or "star_attention"'):
        attnmux.Mapping(cp_config={"cp_type": "ring"})
    assert 0 not in cache


def test_forks_can_run_out_of_pages_on_a_later_rank_alone():
    answers = []
    for rank in range(2):
        cache = make_cache(32, mapping=mapping_of(rank, 2, block=16))
        cache.extend(0, 16)
        for child in range(1, 4):
            cache.fork(0, child)
        answers.append(cache.can_step([0, 1, 2, 3], [12] * 4))
    assert answers == [True, False]


def test_a_time_out_names_the_rank_that_is_missing():
    group = mock.Mock()
    group.get_group_store.return_value = store = dist.HashStore()
    store.set_timeout(timedelta(milliseconds=10))
    ranks = exchange.Exchange(mapping_of(0, 2, group=group), torch.device("cpu"), graph=False)
    with pytest.raises(RuntimeError, match=r"waited for cp_rank 1.*the ranks disagree"):
        ranks.gather(torch.zeros(1, 2, 8), torch.zeros(1, 2), tag=0)


class Rank:
    """One rank beside a dense layer of its own, which runs the same calls on a cache that holds everything."""

    def __init__(self, mapping, backend="VANILLA", device="cpu", seed=0, pool=512, layer=None, wide=False, **options):
        self.mapping, self.options, self.device = mapping, options, device
        self.dtype, self.size = (torch.bfloat16, 128) if wide or device == "cuda" else (torch.float32, 16)
        shape = {"page": 4 if device == "cpu" else 16, "size": self.size, "dtype": self.dtype, "device": device}
        self.caches = make_cache(pool, mapping=mapping, **shape), make_cache(2048, **shape)
        self.metadata, self.dense = (make_metadata(cache) for cache in self.caches)
        self.layer = attnmux.create_attention(backend, 0, 4, self.size, 2, **layer or {})
        self.reference = attnmux.VanillaAttention(0, 4, self.size, 2, **layer or {})
        self.generator = torch.Generator().manual_seed(seed)

    def draw(self, tokens):
        return torch.randn(tokens, 8 * self.size, generator=self.generator).to(self.device, self.dtype)

    def run(self, metadata, qkv):
        return self.layer(qkv, None, None, metadata, **self.options)

    def expect(self, ids, lens, qkv):
        with self.dense.step(ids, lens):
            return self.reference(qkv, None, None, self.dense, **self.options)

    def step(self, ids, lens):
        qkv = self.draw(sum(lens))
        with self.metadata.step(ids, lens):
            out = self.run(self.metadata, qkv)
        assert_close(out, self.expect(ids, lens, qkv))

    def converse(self):
        self.step([0, 1, 2], [1, 2, 43])  # Some prompts are shorter than the number of ranks.
        self.step([2, 3, 0], [270, 17, 1])  # So many tokens are summed, and not gathered.
        for cache in self.caches:
            cache.fork(3, 4)
            cache.rewind(2, 9)
            cache.swap_out(2)
            cache.swap_in(2)
        with mock.patch.object(exchange, "_all_gather", wraps=exchange._all_gather) as collective:
            for _ in range(8):
                self.step([0, 1, 2, 3, 4], [1] * 5)
        assert collective.call_count == 8
        self.caches[0].check_integrity()

    def replay(self):
        steps = attnmux.StepGraphs(self.metadata, self.run, [self.draw(1)], [16])
        drafts = attnmux.DecodeGraphs(self.metadata, self.run, [self.draw(1)], [4], max_draft_tokens=1)
        for _ in range(4):
            qkv = self.draw(14)
            assert_close(steps.step([4, 5, 2], [1, 8, 1], qkv[:10]), self.expect([4, 5, 2], [1, 8, 1], qkv[:10]))
            assert_close(drafts.step([0, 2], qkv[10:]), self.expect([0, 2], [2, 2], qkv[10:]))

    def use_own_tables(self):
        table = torch.arange(15, -1, -1, dtype=torch.int32, device=self.device).view(2, 8)
        for lens, cached in ([20, 7], [0, 0]), ([1, 1], [20, 7]):
            qkv = self.draw(sum(lens))
            self.metadata.prepare(lens, kv_cache_params=KVCacheParams(True, cached, table))
            assert_close(self.run(self.metadata, qkv), self.expect(["a", "b"], lens, qkv))


@pytest.mark.parametrize("backend", [RoutedLikeFlashInfer, RoutedLikeTriton, HopperInTorch])
@pytest.mark.parametrize("window", [None, 10, 40])
@pytest.mark.usefixtures("whimsical_costs")
def test_the_gpu_backends_routes_take_a_ranks_segments(backend, window, monkeypatch):
    """The ranks take turns in one process, and the test merges their results."""
    monkeypatch.setattr(RankMerge, "update", lambda *_: None)
    options = {"attention_window_size": window, "return_lse": True}
    ranks = [Rank(mapping_of(rank, 3, block=8), wide=True, **options) for rank in range(3)]
    dense, layer = ranks[0], backend(0, 4, 128, 2)
    for ids, lens in ([0, 1], [130, 3]), ([2, 0, 1], [30, 55, 1]), ([0, 1, 2], [1, 1, 1]), ([0, 2], [3, 2]):
        qkv, parts = dense.draw(sum(lens)), []
        for rank in ranks:
            with rank.metadata.step(ids, lens):
                out, lse = layer(qkv, None, None, rank.metadata, **rank.options)
            parts.append((out.view(-1, 4, 128).float(), lse))
        merged, _ = merge_stacked(*map(torch.stack, zip(*parts, strict=True)))
        assert_close(merged.flatten(1).bfloat16(), dense.expect(ids, lens, qkv)[0])
        if 2 not in dense.caches[1]:  # The later steps then share a prefix.
            for cache in [*(rank.caches[0] for rank in ranks), dense.caches[1]]:
                cache.fork(0, 2)


def check_other_kinds_of_layer(mapping):
    """MLA's generation layer, an FP8 cache under a custom mask, and cross attention, which every rank holds whole."""
    generator = torch.Generator().manual_seed(0)
    mla = attnmux.MLAParams(q_lora_rank=8, kv_lora_rank=12, qk_rope_head_dim=4, qk_nope_head_dim=8, v_head_dim=8)
    q, k, latent = (torch.randn(30, width, generator=generator) for width in (32, 32, 16))
    mask = [torch.rand(30, 30, generator=generator) < 0.5]
    cases = [
        ({"mla_params": mla}, {"kv_heads": 1, "cache_type": CacheType.SELFKONLY}, None, {"latent_cache": latent}),
        (
            {"quant_config": attnmux.QuantConfig("FP8")},
            {"dtype": torch.float8_e4m3fn},
            k,
            {"attention_mask": "custom", "attention_mask_data": mask},
        ),
        ({}, {"cache_type": CacheType.CROSS}, k, {}),
    ]
    for layer_options, cache_options, keys, options in cases:
        layer, outputs = attnmux.VanillaAttention(0, 2, 16, **layer_options), []
        seq_lens_kv = [30] if cache_options.get("cache_type") == CacheType.CROSS else None
        for each in mapping, None:
            metadata = make_metadata(make_cache(size=16, mapping=each, **cache_options))
            with metadata.step([0], [30], seq_lens_kv=seq_lens_kv):
                outputs.append(layer(q, keys, keys, metadata, **options))
        assert_close(*outputs)


def check_batch_invariance(mapping):
    """Beside a long prompt, a decode row must not be merged in another order than alone."""
    outputs = []
    for ids, lens in ([0], [1]), ([0, 1], [1, 300]):
        engine = Rank(mapping, layer={"batch_invariant": True})
        engine.step([0], [40])
        qkv = engine.draw(301)[: sum(lens)]
        with engine.metadata.step(ids, lens):
            outputs.append(engine.run(engine.metadata, qkv)[0])
    assert torch.equal(*outputs)


def on_the_cpu(rank, size):
    rope = attnmux.PositionalEmbeddingParams("rope_gpt_neox", attnmux.RopeParams(16))
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3], [0, 1, 2], [0])]
    for options in {}, {"attention_window_size": 30, "attention_sinks": torch.arange(4.0)}:
        engine = Rank(mapping_of(rank, size), layer={"pos_embd_params": rope}, **options)
        engine.converse()
        engine.replay()
    Rank(mapping_of(rank, size), layer={"pos_embd_params": attnmux.PositionalEmbeddingParams("alibi")}).converse()
    Rank(mapping_of(rank, size)).use_own_tables()
    check_other_kinds_of_layer(mapping_of(rank, size))
    check_batch_invariance(mapping_of(rank, size))
    Rank(mapping_of(rank, size, tp_size=2, group=groups[rank % 2]), seed=rank % 2).converse()
    if rank < 3:
        Rank(mapping_of(rank, 3, block=1, group=groups[2]), "AUTO").converse()
    if rank == 0:
        Rank(mapping_of(0, 1, group=groups[3])).converse()

    engine = Rank(mapping_of(rank, size), pool=64)  # No rank's pool could hold this request.
    for count in [50] * 4 + [1] * 40:
        engine.step([0], [count])
    assert engine.caches[0].num_tokens(0) == 240 and engine.caches[0].stats().used_pages == 15

    for block, count in (6 + rank, 3), (6, 4 + rank), (6, 255 + rank):
        engine = Rank(mapping_of(rank, size, block))
        with pytest.raises(InvalidInputError, match="the ranks disagree"):
            engine.step([0], [count])
        assert 0 not in engine.caches[0]


def sharing_a_gpu(rank, size):
    for backend in "AUTO", "FLASHINFER", "TRITON":
        Rank(mapping_of(rank, size, block=24), backend, "cuda", pool=1024).converse()
    Rank(mapping_of(rank, size, block=24), "AUTO", "cuda", pool=1024, attention_window_size=100).converse()
    Rank(mapping_of(rank, size), "AUTO", "cuda").use_own_tables()


def alone_on_nccl(rank, size):
    Rank(mapping_of(0, 1, group=dist.group.WORLD), "AUTO", "cuda").replay()
    sys.stdout.flush()
    os._exit(0)  # NCCL's shutdown waits for the graphs that captured it.


@pytest.mark.parametrize(
    ("work", "size", "backend"),
    [
        pytest.param(on_the_cpu, 4, "gloo", marks=pytest.mark.slow),
        pytest.param(sharing_a_gpu, 2, "gloo", marks=pytest.mark.gpu),
        pytest.param(alone_on_nccl, 1, "nccl", marks=pytest.mark.gpu),
    ],
)
def test_in_processes(work, size, backend, tmp_path, monkeypatch):
    run_in_processes(work, size, backend, tmp_path, monkeypatch)
