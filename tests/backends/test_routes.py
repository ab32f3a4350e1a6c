"""The router's decisions, on the CPU; and every route against the oracle, whatever the cost model says."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import attnmux
from attnmux.backends.flashinfer import choices
from attnmux.backends.flashinfer import routes as flashinfer_routes
from attnmux.forward.rules import visible_groups
from attnmux.forward.segments import adjoin
from attnmux.kvcache.views import PageTable
from attnmux.metadata.rows import Rows
from attnmux.routing import costs, prefixes
from attnmux.routing.card import Card
from attnmux.testing import random_scenario, run_scenario
from tests.helpers import Bench, make_metadata

CARD = Card()


def params(**changes):
    shape = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128, "v_head_dim": 128, "scale": 1.0}
    return attnmux.PlanParams(backend=attnmux.FlashInferAttention, **shape | changes)


def cut(lengths, layer, contexts=None):
    new, totals = np.array(lengths).T
    rows = Rows(new, None, contexts, None)
    rows.place(totals - new)
    return rows, visible_groups(rows, 0, rows.count, layer)


def route(lengths, card=CARD, **changes):
    rows, groups = cut(lengths, layer := params(**changes))
    chooser = choices.KernelChooser(rows, 0, layer, card)
    return [each for group in groups for each in flashinfer_routes.route(group, chooser)]


def kernels(groups):
    return [(group.kernel, group.source) for group in groups]


def test_an_even_decode_batch_is_one_unsplit_launch():
    (group,) = route([(1, 4096)] * 64)
    assert (group.kernel, group.split, group.token_range()) == ("fa2", 0, slice(0, 64))


@pytest.mark.parametrize("heads", [(32, 8), (64, 8), (28, 4), (32, 32)])
@pytest.mark.parametrize("longest", [20_000, 65_536, 300_001])
def test_one_long_row_is_split(heads, longest):
    (group,) = route([(1, longest)] + [(1, 500)] * 40, num_heads=heads[0], num_kv_heads=heads[1])
    assert 0 < group.split <= longest // 8


def test_a_decode_batch_like_an_earlier_one_is_not_weighed_again(monkeypatch):
    (first,) = route([(1, 32768)] + [(1, 500)] * 10)
    monkeypatch.setattr(costs, "_weigh", None)
    (second,) = route([(1, 510)] * 10 + [(1, 34000)])
    assert first.split < second.split and -(-34000 // second.split) <= -(-32768 // first.split)


def test_each_kind_of_row_gets_its_kernel():
    assert kernels(route([(8192, 8192)])) == [("fa3", "inputs")]
    assert kernels(route([(4, 4096)] * 32)) == [("fa2", "pages")]
    assert kernels(route([(2048, 2048)] + [(32, 8192)] * 15)) == [("fa3", "inputs"), ("fa2", "pages")]
    assert kernels(route([(2048, 32768)], kv_dtype=torch.float8_e4m3fn)) == [("fa3", "gathered")]
    assert kernels(route([(8192, 8192)], CARD._replace(hopper=False))) == [("fa2", "inputs")]
    assert kernels(route([(8192, 8192)], mask="custom")) == [("fa2", "inputs")]


def test_a_short_chunk_on_a_long_cache_fills_the_card():
    groups = route([(128, 32768)])
    assert max(group.split or group.segments.k_len.max() for group in groups) <= 32768 // 4


def test_ragged_fa3_never_reads_across_the_end_of_a_row():
    assert ("fa3", "inputs") in kernels(route([(2048, 2048), (3001, 3001)]))
    assert ("fa3", "inputs") not in kernels(route([(3001, 3001), (2048, 2048)]))


def test_gathered_keys_fit_the_scratch_space_at_any_length():
    groups = route([(4096, 1_000_000), (2048, 300_000)], kv_dtype=torch.float8_e4m3fn)
    assert max(group.segments.k_len.sum() for group in groups) * 4096 <= choices.SCRATCH_BYTES
    assert sum(group.segments.k_len.sum() for group in groups) == 1_300_000


def test_a_graph_has_one_launch_that_splits_only_skewed_lengths():
    (even,), (skewed,) = route([(1, 512)] * 64, graph=True), route([(1, 65536)] + [(1, 512)] * 63, graph=True)
    assert even.segments.size == skewed.segments.size == 64
    assert even.split == 0
    assert 65536 // 33 <= skewed.split <= 4096  # It has spare blocks for 33 pieces.


def test_a_few_short_rows_run_with_the_prefills_and_many_apart():
    assert len(route([(700, 700), (1, 300), (1, 200)])) == 1
    assert [group.segments.size for group in route([(700, 700)] + [(1, 2000)] * 30)] == [1, 30]


def test_star_computes_only_the_visible_blocks():
    star = attnmux.Mapping(cp_config={"block_size": 100, "cp_anchor_size": 30}).cp_config
    _, (blocks, anchor) = cut([(1000, 1000)], params(star=star), contexts=1)
    assert blocks.segments.q_len.tolist() == blocks.segments.k_len.tolist() == [100] * 10
    assert (anchor.segments.q_len.tolist(), anchor.segments.k_len.tolist(), anchor.causal) == ([900], [30], False)


def test_a_window_reads_only_its_keys():
    _, (group,) = cut([(1, 32768)], params(window=4096))
    assert (group.segments.k_start[0], group.segments.k_len[0], group.window) == (32768 - 4096, 4096, None)


def share(tables):
    _, (group,) = cut([(1, 16 * len(table)) for table in tables], params())
    table = PageTable(np.cumsum([0, *map(len, tables[:-1])]), np.concatenate(tables), True)
    return prefixes.share_prefixes(group, SimpleNamespace(page_table=lambda layer_group: table), params(), CARD)


def test_shared_pages_are_found_in_several_groups_and_levels():
    system, first, second = np.arange(256), np.arange(1000, 1300), np.arange(2000, 2500)
    tables = [np.concatenate([system, second if i % 2 else first, [5000 + i]]) for i in range(32)]
    own, shared = share([*tables, np.arange(7000, 7010)])
    assert own.segments.k_len.tolist() == [16] * 32 + [160]
    assert list(zip(shared.segments.q_len, shared.segments.k_len, strict=True)) == [(32, 4096), (16, 4800), (16, 8000)]


def test_a_short_shared_prefix_is_not_worth_a_launch():
    assert len(share([np.array([0, 1, 10 + i]) for i in range(8)])) == 1


@pytest.fixture
def whimsical_costs(monkeypatch):
    """Makes small batches take the routes of large ones."""
    rng = random.Random(0)

    def estimate(group, profile, params, card, splits=True, spare_blocks=None):
        size = rng.choice([0, 1, 2, 5]) * int(np.lcm(16, params.page_size)) * splits
        return costs.Estimate(rng.uniform(-300, 700), size)

    monkeypatch.setattr(costs, "estimate", estimate)
    monkeypatch.setattr(prefixes, "sharing_gain", lambda *_: 100.0)
    monkeypatch.setattr(flashinfer_routes, "_APART_US", -100.0)
    monkeypatch.setattr(choices, "SCRATCH_BYTES", 2**19)
    return rng


class RoutedLikeFlashInfer(attnmux.VanillaAttention):
    """Torch runs FlashInfer's routes, which must keep to what its kernels assume. This says nothing of the kernels."""

    keeps_route = True

    @classmethod
    def limits(cls, params):
        return [reason for reason in attnmux.FlashInferAttention.limits(params) if "window" in reason]

    @classmethod
    def route(cls, group, step, params):
        groups = flashinfer_routes.route_step(group, step, params)
        for each in groups:
            segments = each.segments
            if (each.causal or each.window) and params.mask != "custom":
                assert ((segments.offset + segments.q_len == segments.k_len) | (segments.k_len == 0)).all()
            if each.source == "inputs":
                assert adjoin(segments.input_starts(step.rows, step.row_range(params.input_type)[0]), segments.k_len)
        return groups


class RoutedLikeTriton(attnmux.VanillaAttention):
    route = attnmux.TritonAttention.route
    keeps_route = True


def conforming(backend, seeds, device, rng):
    passed = 0
    for seed in seeds:
        rng.seed(seed)
        factory = partial(attnmux.StarAttention, inner_backend=backend) if seed % 3 == 0 else backend
        try:
            run_scenario(factory, random_scenario(seed, "few"), device)
            passed += 1
        except attnmux.UnsupportedError:
            pass
    return passed


@pytest.mark.parametrize("backend", [RoutedLikeFlashInfer, RoutedLikeTriton])
def test_every_route_gives_the_oracles_result_in_torch(backend, whimsical_costs):
    assert conforming(backend, range(40), "cpu", whimsical_costs) > 25


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 160, 20))
@pytest.mark.parametrize("backend", ["FLASHINFER", "TRITON"])
def test_every_route_gives_the_oracles_result_on_the_gpu(backend, first, whimsical_costs):
    assert conforming(backend, range(first, first + 20), "cuda", whimsical_costs) > 5


@pytest.mark.parametrize("change", ["lengths", "pages"])
def test_a_steady_step_routes_again_when_its_rows_have_changed(change, whimsical_costs):
    bench, ids = Bench("VANILLA", page=4), [0, 1]
    bench.layer = RoutedLikeTriton(0, bench.heads, bench.size, bench.kv_heads)
    bench.step([0], [40])
    bench.cache.fork(0, 1)
    bench.history[1] = bench.history[0]
    for _ in range(3):
        bench.step(ids, [1, 1])
    assert "shared prefixes" in bench.metadata.explain()
    steady, bench.metadata = bench.metadata, make_metadata(bench.cache)
    if change == "lengths":
        bench.step(ids, [1, 2])
    else:
        bench.cache.rewind(1, 30)
        bench.history[1] = tuple(x[:-30] for x in bench.history[1])
        bench.step(ids, [0, 30])
    bench.metadata = steady
    bench.step(ids, [1, 1])
