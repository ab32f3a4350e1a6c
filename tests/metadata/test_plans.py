"""A step plans ahead only for the layers in use, and forgets the plans that have fallen out of use."""

import weakref

import pytest
import torch

import attnmux
from attnmux.metadata.plans import IDLE_STEPS
from tests.helpers import Bench, assert_close, make_cache, make_metadata


def counts_by_window(metadata):
    return {params.window: count for params, count in metadata.plan_counts.items()}


def test_a_window_that_is_no_longer_used_costs_nothing_and_is_dropped():
    bench = Bench("VANILLA")
    bench.step([0], [5], window=1)
    first = weakref.ref(bench.metadata.core.plans.entries()[0])
    for window in range(2, 131):
        bench.step([0], [1], window=window)
        assert max(bench.metadata.plan_counts.values()) <= 2  # Its own step planned it, and so did the next.
        assert len(bench.metadata.plan_counts) <= 2 * IDLE_STEPS
    assert first() is None
    for _ in range(2 * IDLE_STEPS):
        bench.step([0], [1])
    assert list(counts_by_window(bench.metadata)) == [None] and len(bench.metadata.core.bindings) == 1
    bench.step([0], [3], window=1)


def test_rotary_tables_are_dropped_too():
    metadata = make_metadata()
    for theta in range(2, 3 * IDLE_STEPS):
        positions = attnmux.PositionalEmbeddingParams("rope_gpt_neox", attnmux.RopeParams(8, theta=theta))
        with metadata.step(None, [1]):
            attnmux.VanillaAttention(0, 2, 8, pos_embd_params=positions)(torch.zeros(1, 48), None, None, metadata)
        assert len(metadata.core.plans.entries()) <= 2 * IDLE_STEPS + 1
        assert len(metadata.core.bindings) <= 2 * IDLE_STEPS


def test_a_step_without_layers_says_nothing_about_use():
    bench = Bench("VANILLA")
    bench.step([0], [5])
    for _ in range(3 * IDLE_STEPS):
        with bench.metadata.step([1], [1]):
            pass
    assert counts_by_window(bench.metadata) == {None: 1 + 3 * IDLE_STEPS}


def test_plans_that_take_turns_are_made_by_their_forward():
    bench = Bench("VANILLA")
    for window in [None, None, 3, None, None, 3, 3, None]:
        bench.step([0, 1], [1, 1], window=window)
    assert counts_by_window(bench.metadata) == {None: 7, 3: 5}


def test_a_prepare_inside_a_step_keeps_the_earlier_layers_in_use():
    bench = Bench("VANILLA")
    with bench.metadata.step([0], [1]):
        bench.layer(*bench.draw(1), bench.metadata, attention_window_size=3)
        bench.metadata.prepare()
        bench.layer(*bench.draw(1), bench.metadata)
    with bench.metadata.step([0], [1]):
        assert counts_by_window(bench.metadata) == {3: 3, None: 2}


def test_graph_metadata_keeps_planning_what_may_have_been_captured():
    bench = Bench("VANILLA")
    graph = bench.metadata.create_cuda_graph_metadata(1)
    bench.layer(*bench.draw(1), graph, attention_window_size=3)
    for _ in range(3 * IDLE_STEPS):
        inputs = bench.draw(1)
        with graph.step([0], [1]):
            assert_close(bench.layer(*inputs, graph), bench.expect([0], [1], *inputs))
    assert counts_by_window(graph) == {3: 1 + 3 * IDLE_STEPS, None: 3 * IDLE_STEPS}


def test_shutdown_lets_go_of_the_pools_that_the_bindings_hold():
    cache = make_cache()
    metadata = make_metadata(cache)
    with metadata.step([0], [1]):
        attnmux.VanillaAttention(0, 2, 8)(torch.zeros(1, 48), None, None, metadata)
    assert metadata.core.bindings
    cache.shutdown()
    assert not metadata.core.bindings


@pytest.mark.parametrize("name", ["num_contexts", "seq_lens"])
def test_compiled_code_can_read_the_batch(name):
    metadata = make_metadata()
    read = torch.compile(lambda x: x + torch.tensor(getattr(metadata, name)).sum(), fullgraph=True, backend="eager")
    for count in 1, 2:
        with metadata.step(None, [1] * count, num_contexts=count):
            assert read(torch.zeros(())) == count
