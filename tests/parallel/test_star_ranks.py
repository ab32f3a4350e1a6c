"""Star across real processes, driven by the metadata alone."""

import os
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attnmux
from attnmux.parallel import exchange
from attnmux.testing import reference_attention
from tests.helpers import assert_close, make_cache, make_metadata
from tests.parallel.processes import run_in_processes

BLOCK, ANCHOR, PAGE = 20, 7, 4
CONTEXTS = [93, 5, 40, 21]  # not a multiple of a block, shorter than one, fewer blocks than ranks


def mapping_of(rank, size, block=BLOCK, anchor=ANCHOR, tp_size=1, group=None):
    config = {"cp_type": "star_attention", "block_size": block, "cp_anchor_size": anchor}
    return attnmux.Mapping(size, rank, tp_size, size // tp_size, config, group)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
@pytest.mark.parametrize("length", [0, 1, 19, 20, 21, 93, 140])
def test_the_partition_covers_the_context_once_after_each_anchor(length, ranks):
    shares = [attnmux.star_partition(length, mapping_of(rank, ranks)).tolist() for rank in range(ranks)]
    assert all(share[:ANCHOR] == list(range(ANCHOR)) for share in shares[1:] if share)
    own = [shares[0], *(share[ANCHOR:] for share in shares[1:])]
    assert [position for share in own for position in share] == list(range(length))
    blocks = [-(-len(share) // BLOCK) for share in own]
    assert blocks == sorted(blocks, reverse=True)
    assert blocks[0] - blocks[-1] <= 1


class Rank:
    def __init__(self, mapping, device="cpu", seed=0, inner="AUTO", **options):
        self.mapping, self.options, self.device = mapping, options, device
        dtype, size = (torch.float32, 16) if device == "cpu" else (torch.bfloat16, 128)
        self.cache = make_cache(4096, page=PAGE, size=size, dtype=dtype, device=device, mapping=mapping)
        self.metadata = make_metadata(self.cache)
        self.layer = attnmux.StarAttention(0, 4, size, 2, inner_backend=inner)
        generator = torch.Generator().manual_seed(seed)
        self.data = [
            [torch.randn(length + 40, n, size, generator=generator).to(device, dtype) for n in (4, 2, 2)]
            for length in CONTEXTS
        ]

    def expected(self, request, positions):
        q, k, v = self.data[request % len(CONTEXTS)]
        config, in_context = self.mapping.cp_config, positions[:1].lt(CONTEXTS[request % len(CONTEXTS)]).any()
        star = (config.block_size, config.cp_anchor_size) if in_context else None
        rules = {"window": self.options.get("attention_window_size"), "sinks": self.options.get("attention_sinks")}
        return reference_attention(q[positions], k, v, positions=positions, star=star, **rules)[0]

    def tensors(self, rows):
        parts = [[x[positions] for x in self.data[request % len(CONTEXTS)]] for request, positions in rows.items()]
        return [torch.cat(column) for column in zip(*parts, strict=True)]

    def step(self, rows, contexts=0):
        """`rows` has each request's positions."""
        lens, whole = [len(p) for p in rows.values()], [CONTEXTS[request % len(CONTEXTS)] for request in rows]
        with self.metadata.step(list(rows), lens, num_contexts=contexts, prompt_lens=whole):
            assert self.metadata.positions.tolist() == torch.cat(list(rows.values())).tolist()
            out = self.layer(*self.tensors(rows), self.metadata, **self.options)
        assert_close(out, torch.cat([self.expected(*row) for row in rows.items()]))

    def next(self, request, count):
        return torch.arange(count) + self.cache.num_tokens(request)

    def converse(self):
        shares = [attnmux.star_partition(length, self.mapping) for length in CONTEXTS]
        with mock.patch.object(exchange, "_all_gather", wraps=exchange._all_gather) as collective:
            self.step({1: shares[1], 2: shares[2]}, contexts=2)
            for chunk in shares[0].split(5) or [shares[0]]:
                self.step({0: chunk}, contexts=1)
            assert not collective.called
            assert [self.cache.num_tokens(request) for request in range(3)] == CONTEXTS[:3]
            self.cache.fork(0, 4)
            self.step({3: shares[3], 0: self.next(0, 9), 1: self.next(1, 6)}, contexts=1)
            assert collective.call_count == 1
        self.step({4: self.next(4, 3), 2: self.next(2, 2), 3: self.next(3, 4), 0: self.next(0, 1)})
        for _ in range(6):
            self.step({request: self.next(request, 1) for request in range(5)})
        self.cache.rewind(0, self.cache.num_tokens(0) - CONTEXTS[0])  # a second question
        self.step({0: self.next(0, 5)})
        own = len(shares[0]) - ANCHOR * bool(self.mapping.cp_rank and len(shares[0]))
        own += 5 * (self.mapping.cp_rank == self.mapping.cp_size - 1)
        assert sum(page >= 0 for page in self.cache.get_batch_cache_indices([0])[0]) == -(-own // PAGE)
        graphs = attnmux.DecodeGraphs(
            self.metadata, lambda m, *qkv: self.layer(*qkv, m, **self.options), self.data[0], [4], 1
        )
        if on_gloo := self.device == "cuda" and dist.get_backend() == "gloo":
            with pytest.raises(attnmux.UnsupportedError, match="cannot capture Gloo"):
                graphs.capture()
        for _ in range(0 if on_gloo else 3):
            rows = {request: self.next(request, 2) for request in (2, 0, 1)}
            assert_close(
                graphs.step(list(rows), *self.tensors(rows)), torch.cat([self.expected(*r) for r in rows.items()])
            )
        for request in range(5):
            self.cache.free(request)
        self.cache.check_integrity()
        assert self.cache.stats().used_pages == 0


def on_the_cpu(rank, size):
    Rank(mapping_of(rank, size)).converse()
    Rank(mapping_of(rank, size), attention_window_size=30, attention_sinks=torch.arange(4.0)).converse()
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3]), dist.new_group([0, 1, 2])]
    Rank(mapping_of(rank, size, tp_size=2, group=groups[rank % 2]), seed=rank % 2).converse()
    if rank < 3:
        Rank(mapping_of(rank, 3, group=groups[2])).converse()


def disagreeing(rank, size):
    def ask(engine, count):
        engine.step({0: attnmux.star_partition(CONTEXTS[0], engine.mapping)}, contexts=1)
        engine.step({0: engine.next(0, count)})

    with pytest.raises(attnmux.InvalidInputError, match="the ranks disagree"):
        ask(Rank(mapping_of(rank, size, block=BLOCK + rank)), 3)
    with pytest.raises(attnmux.InvalidInputError, match="the ranks disagree"):
        ask(engine := Rank(mapping_of(rank, size)), 4 + rank)
    assert engine.cache.num_tokens(0) == CONTEXTS[0]
    with pytest.raises(attnmux.InvalidInputError, match="in cp_group this process is rank"):
        ask(Rank(mapping_of(1 - rank, size)), 3)
    impatient = dist.new_group([0, 1], timeout=timedelta(seconds=5))
    ask(engine := Rank(mapping_of(rank, size, group=impatient)), 1)
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError):
        engine.step({0: engine.next(0, 1)})
    os._exit(0)


def sharing_a_gpu(rank, size):
    for inner in ("AUTO", "FLASHINFER", "TRITON"):
        Rank(mapping_of(rank, size), "cuda", inner=inner).converse()


def check_that_a_context_keeps_its_bits_beside_a_row_that_ranks_merge(mapping):
    rank = Rank(mapping, "cuda")
    layer = attnmux.StarAttention(0, 4, 128, 2, batch_invariant=True)
    sinks, context, outputs = torch.ones(4, device="cuda"), torch.arange(CONTEXTS[0]), []
    rank.step({1: torch.arange(CONTEXTS[1])}, contexts=1)
    for rows in {0: context}, {0: context, 1: rank.next(1, 1)}:
        lens = [len(positions) for positions in rows.values()]
        with rank.metadata.step(list(rows), lens, num_contexts=1, prompt_lens=CONTEXTS[: len(rows)]):
            outputs.append(layer(*rank.tensors(rows), rank.metadata, attention_sinks=sinks)[: len(context)])
        rank.cache.free(0)
    assert torch.equal(*outputs)


def alone_on_nccl(rank, size):
    check_that_a_context_keeps_its_bits_beside_a_row_that_ranks_merge(mapping_of(0, 1, group=dist.group.WORLD))
    for inner in ("AUTO", "FLASHINFER"):
        Rank(mapping_of(0, 1, group=dist.group.WORLD), "cuda", inner=inner).converse()
    sys.stdout.flush()
    os._exit(0)  # NCCL's shutdown waits for the graphs that captured it


@pytest.mark.parametrize(
    ("work", "size", "backend"),
    [
        (on_the_cpu, 4, "gloo"),
        (disagreeing, 2, "gloo"),
        pytest.param(sharing_a_gpu, 2, "gloo", marks=pytest.mark.gpu),
        pytest.param(alone_on_nccl, 1, "nccl", marks=pytest.mark.gpu),
    ],
)
def test_in_processes(work, size, backend, tmp_path, monkeypatch):
    run_in_processes(work, size, backend, tmp_path, monkeypatch)
