"""TRITON's shapes, splits and graphs. Without a GPU, Triton's interpreter runs the kernels."""

from functools import partial

import pytest
import torch

from attnmux import MLAParams, PositionalEmbeddingParams, RopeParams, TritonAttention, UnsupportedError
from attnmux.routing import costs, prefixes
from attnmux.testing import Fill, Fork, Layer, Row, Scenario, Step, reference_attention, run_scenario
from tests.helpers import GPU_IF_PRESENT, assert_close, make_cache, make_metadata

pytestmark = GPU_IF_PRESENT
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROPE = PositionalEmbeddingParams("rope_gptj", RopeParams(dim=8))
SMALL_MLA = MLAParams(None, kv_lora_rank=40, qk_rope_head_dim=8, qk_nope_head_dim=12, v_head_dim=10)
MIXED = (Fill(0, 37), Step((Row(1, 9, "context"), Row(0, 3))), Step((Row(0), Row(1))))


@pytest.fixture
def always_splits_and_shares(monkeypatch):
    monkeypatch.setattr(costs, "estimate", lambda *_, **__: costs.Estimate(1.0, split=16))
    monkeypatch.setattr(prefixes, "sharing_gain", lambda *_: 100.0)


def run(layer, events=MIXED, backend=TritonAttention, **options):
    options = {"dtype": torch.float16, "repeat": False} | options
    run_scenario(backend, Scenario("triton", (layer,), events, **options), DEVICE)


@pytest.mark.parametrize(("keys", "values"), [(150, 150), (192, 128), (24, 300), (512, 512), (600, 8), (700, 700)])
def test_heads_of_any_size(keys, values, always_splits_and_shares):
    run(Layer(heads=2, kv_heads=1, head_dim=keys, v_head_dim=values))


@pytest.mark.parametrize(
    "changes",
    [{}, {"window": 11}, {"mask": "custom"}, {"batch_invariant": True}, {"window": 20, "sink_tokens": 3}],
    ids=lambda changes: " ".join(changes) or "plain",
)
def test_mla_with_any_rule(changes):
    run(Layer(heads=3, mla=SMALL_MLA, position=ROPE, **changes))


@pytest.mark.parametrize(("latent", "positional"), [(512, 64), (600, 8), (24, 300)])
def test_mla_of_any_size(latent, positional, always_splits_and_shares):
    run(Layer(heads=2, mla=MLAParams(None, latent, positional, 12, 10)))


@pytest.mark.parametrize("graph_batch", [None, 4])
@pytest.mark.parametrize(
    "changes",
    [{}, {"window": 40, "sink_tokens": 3, "position": ROPE}, {"mask": "custom"}, {"sinks": True}],
    ids=lambda changes: " ".join(changes) or "plain",
)
def test_split_and_shared_keys_are_merged(changes, graph_batch, always_splits_and_shares):
    drafts = Step((Row(1, 2), Row(2, 2), Row(0, 2)))
    events = (Fill(0, 50), Fork(0, 1), Fill(2, 3), drafts, Step(drafts.rows[1:]))
    run(Layer(heads=6, kv_heads=1, head_dim=16, **changes), events, graph_batch=graph_batch, draft_tokens=1)


@pytest.fixture
def recorded_launches(monkeypatch):
    """Each launch of the attention and merge kernels, with its arguments, as a CUDA graph would keep it."""
    from attnmux.backends.triton import launches

    recorded = []

    def record(launcher, *arguments):
        recorded.append(partial(launcher, *arguments))
        launcher(*arguments)

    for name in "_attend", "_merge":
        monkeypatch.setattr(launches, name, partial(record, getattr(launches, name)))
    return recorded


def test_launches_made_on_padding_serve_any_batch(recorded_launches, always_splits_and_shares):
    cache = make_cache(4096, page=16, kv_heads=1, size=16, device=DEVICE)
    cache.add_dummy_requests([0, 2], [48, 1500])
    cache.get_buffers(0).normal_()
    cache.fork(0, 1)
    graph = make_metadata(cache).create_cuda_graph_metadata(4, max_num_tokens=24)
    layer = TritonAttention(0, 4, 16, 1)
    q, k, v = (torch.randn(24, heads, 16, device=DEVICE) for heads in (4, 1, 1))
    with graph.step([], []):
        out = layer(q, k, v, graph)
    captured = list(recorded_launches)
    assert len(captured) == 4  # three sizes of tile, and the merge

    totals = {0: 48, 1: 48, 2: 1500, 3: 0}
    # The second batch outgrows every buffer, and the third shares a prefix.
    for ids, lens in ([3], [20]), ([2, 3, 0], [1, 18, 5]), ([0, 3, 1], [1, 1, 1]):
        with graph.step(ids, lens):
            layer(q, k, v, graph)  # This writes the cache.
            out.fill_(torch.nan)
            for launch in captured:
                launch()
            explanation = graph.explain()
        for request, row_q, row_out in zip(ids, q[: sum(lens)].split(lens), out[: sum(lens)].split(lens), strict=True):
            totals[request] += len(row_q)
            (pages,) = cache.get_batch_cache_indices([request])
            keys, values = cache.get_buffers(0)[pages].transpose(0, 1).flatten(1, 2)[:, : totals[request]]
            assert_close(row_out, reference_attention(row_q, keys, values)[0])
        assert not out[sum(lens) :].any()
    assert "shared prefixes" in explanation


class Rerouted(TritonAttention):
    @classmethod
    def route(cls, group, step, params):
        return super().route(group, step, params)


def test_a_subclass_keeps_its_route_under_a_graph_of_rows(always_splits_and_shares):
    layer = Layer(heads=2, kv_heads=1, head_dim=16)
    run(layer, backend=Rerouted, graph_batch=3)
    with pytest.raises(UnsupportedError, match="its own route"):
        run(layer, backend=Rerouted, graph_batch=3, graph_tokens=16)


def test_a_launch_that_needs_too_much_shared_memory_takes_a_smaller_shape(monkeypatch):
    import triton

    from attnmux.backends.triton import launches

    launcher, stages_tried = launches._attend, []

    def cramped(*arguments):
        stages_tried.append(arguments[-1])
        if arguments[-1] > 1:
            raise triton.OutOfResources(2**18, 2**16, "shared memory")
        return launcher(*arguments)

    monkeypatch.setattr(launches, "_attend", cramped)
    run(Layer(heads=2, kv_heads=1, head_dim=16), (Fill(0, 37), Step((Row(0),))))
    assert stages_tried[0] > stages_tried[-1] == 1
