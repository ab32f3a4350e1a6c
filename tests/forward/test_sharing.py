"""The search for shared prefixes, on page tables made by hand."""

from dataclasses import replace

import numpy as np
import pytest

import attnmux
from attnmux.arrays import indptr
from attnmux.forward import sharing
from attnmux.forward.segments import Group, Segments
from attnmux.kvcache.views import PageTable
from tests.helpers import make_cache
from tests.kvcache.test_core import step

PAGE = 16
LAYER = attnmux.PlanParams(
    backend=attnmux.TritonAttention, num_heads=8, num_kv_heads=2, head_dim=64, v_head_dim=64, scale=1.0, page_size=PAGE
)


def search(tables, layer=LAYER, **group):
    """Searches decode rows that fill their pages."""
    rows, pages = np.arange(len(tables)), np.array([len(table) for table in tables])
    segments = Segments(rows, rows, np.ones_like(rows), np.zeros_like(rows), pages * PAGE, pages * PAGE - 1)
    table = PageTable(indptr(pages)[:-1], np.concatenate(tables), True)
    return sharing.find_shared_prefixes(Group(segments, **group), table, layer)


@pytest.mark.parametrize("seed", range(20))
def test_each_row_still_reads_exactly_its_own_pages(seed, monkeypatch):
    """Pages come from a handful of numbers, so tables also agree again after they have parted."""
    monkeypatch.setattr(sharing, "_FIRST_COMPARISON", 1)
    rng = np.random.default_rng(seed)
    tables = [rng.integers(0, 4, 100)]
    for _ in range(12):
        table = tables[rng.integers(len(tables))].copy()
        table[rng.integers(len(table))] += 1
        tables.append(table[: rng.integers(len(table) // 2 + 1, len(table) + 1)])
    found = search(tables)
    read = [[] for _ in tables]
    for group in found.shared_group(), found.own_group():
        queries = np.split(group.token_list(), indptr(group.segments.q_len)[1:-1])
        for row, first, count, tokens in zip(
            group.segments.row, group.segments.k_start // PAGE, group.segments.k_len // PAGE, queries, strict=True
        ):
            assert count > 0
            for token in tokens:
                read[token] += tables[row][first : first + count].tolist()
    assert read == [table.tolist() for table in tables]


@pytest.mark.parametrize("common", [1, 7, 8, 9, 24, 25, 300])
def test_a_prefix_is_found_in_full_among_thousands_of_rows(common):
    own = np.arange(1000, 1000 + 4096 * 40).reshape(4096, 40)
    found = search([np.concatenate([np.arange(common), pages]) for pages in own])
    assert (found.sharers.tolist(), found.q_len.tolist(), found.k_len.tolist()) == ([4096], [4096], [common * PAGE])


def test_nothing_is_shared_without_common_pages_or_where_positions_matter():
    forks = [np.array([0, 1, 2]), np.array([0, 1, 3])]
    assert search(forks).k_len.tolist() == [2 * PAGE]
    assert search([np.array([0, 1, 2]), np.array([3, 1, 4])]) is None
    assert search(forks, replace(LAYER, graph=True)).k_len.tolist() == [2 * PAGE]
    assert search(forks, window=40) is None
    for changes in {"bias": "alibi"}, {"mask": "custom"}, {"batch_invariant": True}:
        assert search(forks, replace(LAYER, **changes)) is None


def search_cache(cache, ids, tracked=True):
    requests = cache.core.find(ids)
    rows, lengths = np.arange(len(ids)), cache.core.lengths(requests)
    segments = Segments(rows, rows, np.ones_like(rows), np.zeros_like(rows), lengths, lengths - 1)
    table = cache.core.tables(requests, len(ids)).table(0)
    layer = replace(LAYER, page_size=cache.tokens_per_block)
    found = sharing.find_shared_prefixes(Group(segments), table if tracked else PageTable(*table), layer)
    return found and (found.members.tolist(), found.sharers.tolist(), found.k_len.tolist())


def test_a_hit_that_joins_the_pages_of_two_writers_shares_with_neither_across_the_joint():
    cache = make_cache(page=2, enable_block_reuse=True)
    prompt = list(range(21))
    for name, length in ("start", 3), ("short", 7), ("long", 21):
        cache.admit(name, prompt[:length])
        if name == "start":
            step(cache, [name], 3)
    step(cache, ["short"], 5)
    step(cache, ["long"], 19)
    assert cache.admit("hit", prompt) == cache.admit("twin", prompt) == 20
    step(cache, ["hit", "twin"], 1)
    hit, long = cache.get_batch_cache_indices(["hit", "long"])
    assert hit[0] == long[0] and hit[1:3] != long[1:3] and hit[3:10] == long[3:10]
    # Only a probe can tell that the middle row differs.
    assert search_cache(cache, ["hit", "long", "twin"]) == ([0, 1, 2, 0, 2], [3, 2], [2, 18])


@pytest.mark.parametrize("seed", range(10))
def test_the_managers_tables_give_what_a_comparison_does(seed):
    rng = np.random.default_rng(seed)
    cache = make_cache(4096, page=2, kv_heads=1, size=1)
    cache.extend(0, 9)
    for child in range(1, 40):
        cache.fork(int(rng.integers(child)), child)
        cache.rewind(child, int(rng.integers(3)))
        cache.extend(child, int(rng.integers(2, 9)))
    beams = list(range(40, 46))
    for beam in beams:
        cache.fork(0, beam)
        cache.extend(beam, 15)
    for _ in range(3):
        holders = rng.integers(0, 2, (1, 6, 6)).repeat(4, 2)
        cache.reorder([beams], cache_indirection=holders)
        for ids in beams, rng.permutation(46).tolist(), list(range(46)):
            assert search_cache(cache, ids) == search_cache(cache, ids, tracked=False)


def test_the_managers_rows_are_not_compared_one_by_one(monkeypatch):
    compare, compared = sharing._common_entries, []

    def counting(entries, left, right, most):
        compared.append(most.sum())
        return compare(entries, left, right, most)

    monkeypatch.setattr(sharing, "_common_entries", counting)
    cache = make_cache(8192, page=1, kv_heads=1, size=1)
    cache.extend(0, 4096)
    for child in range(1, 256):
        cache.fork(0, child)
    cache.add_dummy_requests(range(256), [3] * 256)
    assert search_cache(cache, list(range(256))) == (list(range(256)), [256], [4096])
    assert sum(compared) < 2 * 4096
