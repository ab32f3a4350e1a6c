"""The ops that choose pages and keys, in torch and in Triton, against loops that follow their definitions."""

import json
import math
import os
import subprocess
import sys
from importlib import import_module
from typing import NamedTuple

import pytest
import torch

from attnmux.ops import indexer, selection
from attnmux.ops.selection import Candidates
from tests.pages import ROOT

POOL = 700
SCALE = 0.3


class Way(NamedTuple):
    device: str
    dtype: torch.dtype

    def floats(self, *shape):
        return torch.randn(shape).to(self.dtype)

    def run(self, op, *arguments):
        """Calls the op on the device. Tensors that it changes are changed here too."""
        moved = [self._moved(each) for each in arguments]
        result = op(*moved)
        for given, used in zip(arguments, moved, strict=True):
            if isinstance(given, torch.Tensor) and used is not given:
                given.copy_(used)
        return None if result is None else result.cpu()

    def _moved(self, each):
        if isinstance(each, Candidates):
            return Candidates(*map(self._moved, each))
        return each.to(self.device) if isinstance(each, torch.Tensor) else each


@pytest.fixture(params=["torch", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def way(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "gpu":
        return Way("cuda", torch.bfloat16)
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("with a GPU the kernels are compiled")
        for module in (selection, indexer):
            twin = import_module(module.__name__.replace(".ops.", ".ops.kernels."))
            monkeypatch.setattr(module, "triton_twin", lambda *args, twin=twin: twin)
            # Small sizes make short rows take several blocks and several launches.
            monkeypatch.setattr(twin, "TOP_K_BLOCK", 128)
            monkeypatch.setattr(twin, "SCRATCH_VALUES", 1)
            monkeypatch.setattr(twin, "num_splits", lambda *args: 2)
    else:
        for module in (selection, indexer):
            monkeypatch.setattr(module, "_REFERENCE_VALUES", 50_000)
    return Way("cpu", torch.float32)


class Item(NamedTuple):
    q_start: int
    q_len: int
    list_start: int
    anchor_end: int
    own_start: int
    recent: int
    end: int

    @property
    def candidates(self):
        return [*range(self.anchor_end), *range(self.own_start, self.end)] if self.q_len else []

    @property
    def scored(self):
        return [page for page in self.candidates if page != self.anchor_end - 1 and page < self.recent]

    @property
    def always_kept(self):
        return set(self.candidates).difference(self.scored).union(self.candidates[:1])


def as_candidates(items):
    return Candidates(*(field.contiguous() for field in torch.tensor(items, dtype=torch.int32).T))


def summaries_for(way, items, pages, size):
    """Those that no item may use are NaN."""
    summaries = torch.full((POOL, 2, size), math.nan, dtype=way.dtype)
    used = pages[[item.list_start + page for item in items for page in item.scored]].long().unique()
    summaries[used] = way.floats(len(used), 2, size)
    return summaries


def logits_of(item, q, summaries, pages, kv_head):
    """`[group, scored pages]`."""
    mean = q[item.q_start : item.q_start + item.q_len].float().mean(0).to(q.dtype).double()
    keys = summaries[pages[[item.list_start + page for page in item.scored]].long(), kv_head].double()
    return SCALE * mean.unflatten(0, (2, -1))[kv_head] @ keys.T


@pytest.mark.parametrize(("page_size", "fp8"), [(16, False), (5, True)])
def test_only_the_pages_that_a_write_fills_are_summarised(way, page_size, fp8):
    pool = way.floats(6, 2, page_size, 3, 200)[:, 0]
    if fp8:
        pool = pool.to(torch.float8_e4m3fn)
    summaries = torch.zeros(6, 3, 200, dtype=way.dtype)
    slots = torch.tensor([page_size - 1, -1, 2 * page_size, 5 * page_size - 1, 4 * page_size - 2])
    way.run(selection.update_summaries, pool, summaries, slots)
    expected = torch.zeros_like(summaries)
    expected[[0, 4]] = pool.float()[[0, 4]].mean(1).to(way.dtype)
    torch.testing.assert_close(summaries, expected)


DECODE_ROWS = [
    Item(q_start=5, q_len=1, list_start=0, anchor_end=0, own_start=0, recent=296, end=300),
    Item(q_start=0, q_len=1, list_start=300, anchor_end=0, own_start=0, recent=6, end=10),  # The budget covers it.
    Item(q_start=5, q_len=0, list_start=0, anchor_end=0, own_start=0, recent=9, end=20),  # This is padding.
    Item(q_start=2, q_len=1, list_start=310, anchor_end=0, own_start=140, recent=200, end=203),
    Item(q_start=3, q_len=1, list_start=520, anchor_end=0, own_start=0, recent=0, end=2),
    Item(q_start=1, q_len=1, list_start=530, anchor_end=0, own_start=0, recent=0, end=0),
]


@pytest.mark.parametrize(("group", "size"), [(4, 128), (3, 40)])
def test_decode_takes_the_pages_with_the_most_weight(way, group, size):
    pages = torch.randperm(POOL).int()
    summaries = summaries_for(way, DECODE_ROWS, pages, size)
    q = way.floats(6, 3 * group, size)[:, : 2 * group]
    tally = torch.tensor([1, 2])
    chosen = way.run(selection.top_pages, q, summaries, pages, as_candidates(DECODE_ROWS), SCALE, 12, 320, tally)

    for item in DECODE_ROWS:
        for kv_head in range(2 * item.q_len):
            weights = logits_of(item, q, summaries, pages, kv_head).softmax(1).sum(0)
            scores = dict(zip(item.scored, weights.tolist(), strict=True)) | dict.fromkeys(item.always_kept, math.inf)
            best = sorted(sorted(item.candidates, key=scores.get, reverse=True)[:12])
            assert chosen[item.q_start, kv_head].tolist() == best + [-1] * (12 - len(best))
    assert tally.tolist() == [1 + 2 * (12 + 10 + 12 + 2), 2 + 2 * (300 + 10 + 63 + 2)]


def test_of_equal_pages_decode_takes_the_earlier(way):
    row = DECODE_ROWS[0]
    summaries = torch.zeros(POOL, 2, 128, dtype=way.dtype)
    summaries[200] = 1
    q = torch.ones(6, 8, 128, dtype=way.dtype) / 128
    arguments = (torch.arange(POOL).int(), as_candidates([row]), SCALE, 12, 320, torch.tensor([0, 0]))
    chosen = way.run(selection.top_pages, q, summaries, *arguments)
    assert chosen[row.q_start].tolist() == [[*range(7), 200, *range(296, 300)]] * 2


TILES = [
    *(Item(8 * tile, 8, 0, 0, 0, 4 * tile, 4 * tile + 5) for tile in range(35)),  # They span two programs.
    Item(q_start=280, q_len=3, list_start=0, anchor_end=0, own_start=0, recent=0, end=150),  # This one is dense.
    Item(q_start=0, q_len=0, list_start=0, anchor_end=0, own_start=0, recent=9, end=20),  # This is padding.
    Item(q_start=283, q_len=8, list_start=150, anchor_end=20, own_start=200, recent=270, end=275),  # Star's.
    Item(q_start=291, q_len=1, list_start=150, anchor_end=20, own_start=275, recent=275, end=277),
    Item(q_start=292, q_len=5, list_start=430, anchor_end=0, own_start=70, recent=100, end=104),
    Item(q_start=297, q_len=3, list_start=540, anchor_end=1, own_start=5, recent=40, end=42),
]


@pytest.mark.parametrize(("group", "size", "threshold"), [(4, 128, 0.2), (4, 128, 0), (3, 40, 1)])
def test_a_tile_keeps_the_pages_near_a_heads_best(way, group, size, threshold):
    pages = torch.randperm(POOL).int()
    summaries = summaries_for(way, TILES, pages, size)
    q = way.floats(300, 3 * group, size)[:, : 2 * group]
    tally = torch.tensor([0, 0])
    mask = way.run(selection.pages_above, q, summaries, pages, as_candidates(TILES), SCALE, threshold, 8, 280, tally)

    assert mask.shape == (len(TILES), 2, 9)
    num_kept = 0
    for item, words_by_head in zip(TILES, mask.tolist(), strict=True):
        for kv_head, words in enumerate(words_by_head):
            expected = item.always_kept
            if item.scored:
                weights = logits_of(item, q, summaries, pages, kv_head).softmax(1)
                passes = (weights >= threshold * weights.amax(1, keepdim=True)).any(0)
                expected |= {page for page, passed in zip(item.scored, passes, strict=True) if passed}
            assert {page for page in range(9 * 32) if words[page // 32] >> page % 32 & 1} == expected
            num_kept += item.q_len * len(expected)
    num_candidates = 2 * sum(item.q_len * len(item.candidates) for item in TILES)
    assert tally.tolist() == [num_kept, num_candidates]
    assert (num_kept == num_candidates) == (threshold == 0)


def test_a_page_of_nan_is_read_as_it_would_be_densely(way):
    row = DECODE_ROWS[0]
    summaries = way.floats(POOL, 2, 128)
    summaries[77] = math.nan
    arguments = (way.floats(6, 8, 128), summaries, torch.arange(POOL).int(), as_candidates([row]), SCALE)
    mask = way.run(selection.pages_above, *arguments, 0.5, 8, 320, torch.tensor([0, 0]))
    assert (mask[0, :, 77 // 32] >> 77 % 32 & 1).all()
    chosen = way.run(selection.top_pages, *arguments, 12, 320, torch.tensor([0, 0]))
    assert {0, 296, 299} <= set(chosen[row.q_start, 0].tolist())


@pytest.mark.parametrize(("heads", "size", "page_size"), [(64, 128, 16), (3, 24, 5)])
def test_the_indexer_picks_the_highest_keys(way, heads, size, page_size):
    # Small integers make the scores exact, and many of them equal.
    def integers(*shape):
        return torch.randint(-1, 2, shape).to(way.dtype)

    lengths = torch.tensor([300, 0, 7, 20, 21, 299], dtype=torch.int32)
    list_starts = torch.tensor([0, 0, 70, 80, 80, 100], dtype=torch.int32)
    pages = torch.randperm(170).int()
    q, weights, pool = integers(6, heads, size), integers(6, heads), integers(170, page_size, size)
    chosen = way.run(indexer.top_keys, q, weights, pool, pages, list_starts, lengths, 20, 310)

    for token, length in enumerate(lengths.tolist()):
        keys = pool[pages[list_starts[token] :].long()].flatten(0, 1)[:length].double()
        scores = (weights[token].double() @ (q[token].double() @ keys.T).relu()).tolist()
        best = sorted(sorted(range(length), key=scores.__getitem__, reverse=True)[:20])
        assert chosen[token].tolist() == best + [-1] * (20 - len(best))


@pytest.mark.slow
def test_the_kernels_compile_for_an_h100():
    env = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.ops.compile_selection"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    shared_bytes = json.loads(done.stdout)
    assert len(shared_bytes) == 7
    assert max(shared_bytes.values()) <= 227 * 1024
