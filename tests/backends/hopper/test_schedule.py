"""HOPPER's schedule as data: what it covers, how even it is, and the results that following it gives."""

from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import attnmux
from attnmux.backends.hopper.variant import Scheduler
from attnmux.testing import random_scenario, run_scenario
from benchmarks.workloads import WORKLOADS, random_workload
from tests.backends.hopper.work import HopperInTorch, PlanOnly, plan, visible


def random_rows(rng):
    count = rng.choice([1, 2, 5, 30])
    new = np.where(rng.random(count) < 0.5, 1, rng.lognormal(3.5, 1.3, count).clip(1, 400)).astype(int)
    cached = np.where(rng.random(count) < 0.3, 0, rng.lognormal(6.5, 1.2, count).clip(0, 5000)).astype(int)
    return np.stack([new, new + cached], 1)


RULES = {
    "causal": ({}, {}, lambda t, s: s <= t),
    "full": ({}, {"attention_mask": "full"}, lambda t, s: (s <= t) | (s > t)),
    "window": ({}, {"attention_window_size": 300}, lambda t, s: (s <= t) & (t - s < 300)),
    "two-sided": ({}, {"attention_mask": "full", "attention_window_size": 70}, lambda t, s: abs(t - s) < 70),
    "chunks": ({"attention_chunk_size": 200}, {}, lambda t, s: (s <= t) & (s // 200 == t // 200)),
    "invariant": ({"batch_invariant": True}, {}, lambda t, s: s <= t),
    "streaming": (
        {"sink_token_length": 5},
        {"attention_window_size": 600},
        lambda t, s: (s <= t) & ((s < 5) | (t - s < 595)),
    ),
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("rule", RULES)
def test_every_visible_pair_is_covered_exactly_once(rule, seed):
    layer, options, sees = RULES[rule]
    rng = np.random.default_rng([seed, list(RULES).index(rule)])
    heads, kv_heads = [(8, 2), (7, 1), (3, 3), (32, 8), (260, 2), (12, 6), (16, 1), (8, 8)][seed]
    shared = 1024 * (seed % 2)
    rows = random_rows(rng) + np.array([0, shared])
    schedule = plan(rows, heads, kv_heads, shared, layer, **options)

    new, totals = rows.T
    counts = np.zeros((schedule.geometry.num_slices, new.sum(), totals.max()), np.int8)
    parts = [[[] for _ in range(new.sum())] for _ in counts]
    for chain in schedule.chains():
        for item, head_slice in chain:
            queries, (keys, seen) = schedule.queries_of(item), visible(item)
            counts[head_slice][np.ix_(queries["token"], keys)] += seen
            for query in queries.tolist():
                parts[head_slice][query[0]].append(query)
    positions = np.concatenate([np.arange(total - count, total) for count, total in rows])[:, None]
    keys = np.arange(totals.max())
    assert (counts == (sees(positions, keys) & (keys < totals.repeat(new)[:, None]))).all()

    used_rows = []
    for head_slice, of_slice in enumerate(parts):
        for queries in of_slice:
            ((first, count),) = {(first, count) for _, _, first, count in queries}
            assert count == len(queries)
            if count > 1:
                assert sorted(part for _, part, _, _ in queries) == list(range(first, first + count))
                used_rows += [row for _, part, _, _ in queries for row in schedule.part_rows(part, head_slice)]
    assert len(set(used_rows)) == len(used_rows)
    assert max(used_rows, default=-1) < schedule.planner.bounds.part_rows


BATCHES = [*WORKLOADS.values(), *map(random_workload, range(40, 100))]


@pytest.mark.parametrize("workload", BATCHES, ids=lambda workload: workload.name)
def test_the_load_is_balanced(workload):
    busy = plan(workload.rows, workload.heads, workload.kv_heads, workload.shared).loads()
    assert busy.max() <= 1.15 * busy.mean() + 8  # blocks


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("workload", BATCHES[:24], ids=lambda workload: workload.name)
def test_many_threads_make_the_schedule_that_one_does(workload, invariant):
    alone = plan(workload.rows, workload.heads, workload.kv_heads, workload.shared, {"batch_invariant": invariant})
    together = PlanOnly.kernel.make_schedule(Scheduler(threads=4, warp_threads=2))
    assert together.as_lists() == alone.as_lists()


@pytest.mark.parametrize("heads", [40, 48, 72, 96, 131, 200])
def test_decode_uses_nearly_every_processor_whatever_the_heads(heads):
    assert np.count_nonzero(plan([(1, 4096)] * 16, heads, heads).loads()) >= 0.9 * 132


def test_streaming_and_multiplying_begin_together():
    schedule = plan([(1500, 1500)] + [(1, 3000)] * 50)
    first_wave = [chain[0][0]["readers"] == 1 for chain in schedule.chains()][:132]
    assert 66 < sum(first_wave) < 120


def test_an_even_batch_that_fills_the_card_is_not_split():
    assert plan([(1, 3000)] * 48).items_of_first_slice()["num_parts"].tolist() == [1] * 48


def test_a_shared_prefix_is_read_once_for_each_tile_and_a_short_one_is_left_alone():
    schedule = plan([(1, 4096 + 50)] * 40, shared=4096)
    items = schedule.items_of_first_slice()
    assert sum(item["key_end"] - item["key_begin"] for item in items) == 2 * 4096 + 40 * 50
    assert plan([(1, 100)] * 40, shared=32).planner.num_shared_prefixes == 0


def test_a_row_is_cut_alike_in_any_batch_when_it_is_to_be_invariant():
    def cuts(rows):
        schedule = plan(rows, layer={"batch_invariant": True})
        items = schedule.items_of_first_slice()
        return set(items[items["segment"] == 0][["key_begin", "key_end", "num_queries"]].tolist())

    for row in (1, 9000), (100, 20000), (700, 700):
        alone = cuts([row])
        assert all(cuts([row, *random_rows(np.random.default_rng(seed))]) == alone for seed in range(5))


def test_the_kernel_stores_keys_only_if_no_other_row_reads_them_in_this_step():
    rows = [(32, 32), (4, 36)]
    assert plan(rows).planner.stores_keys
    assert not plan(rows, tables=[[0, 1], [0, 1, 2]]).planner.stores_keys


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_following_the_work_list_gives_the_oracles_result(first):
    passed = 0
    for seed in range(first, first + 100):
        if passed == 15:  # HOPPER refuses about half of what is drawn.
            break
        factory = partial(attnmux.StarAttention, inner_backend=HopperInTorch) if seed % 3 == 0 else HopperInTorch
        with suppress(attnmux.UnsupportedError):
            run_scenario(factory, random_scenario(seed, "few"), "cpu")
            passed += 1
    assert passed == 15
