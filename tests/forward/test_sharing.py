"""The search for shared prefixes, on page tables made by hand."""

from dataclasses import replace

import numpy as np
import pytest

import attnmux
from attnmux.arrays import indptr
from attnmux.forward import sharing
from attnmux.forward.segments import Group, Segments
from attnmux.kvcache.views import PageTable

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
    assert search(forks, window=40) is None
    for changes in {"bias": "alibi"}, {"mask": "custom"}, {"batch_invariant": True}, {"graph": True}:
        assert search(forks, replace(LAYER, **changes)) is None
