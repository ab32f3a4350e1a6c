"""TRITON's shapes, splits and graphs. Without a GPU, Triton's interpreter runs the kernels."""

import pytest
import torch

from attnmux import MLAParams, PositionalEmbeddingParams, RopeParams, TritonAttention
from attnmux.routing import costs, prefixes
from attnmux.testing import Fill, Fork, Layer, Row, Scenario, Step, run_scenario

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROPE = PositionalEmbeddingParams("rope_gptj", RopeParams(dim=8))
SMALL_MLA = MLAParams(None, kv_lora_rank=40, qk_rope_head_dim=8, qk_nope_head_dim=12, v_head_dim=10)
MIXED = (Fill(0, 37), Step((Row(1, 9, "context"), Row(0, 3))), Step((Row(0), Row(1))))


@pytest.fixture
def always_splits_and_shares(monkeypatch):
    monkeypatch.setattr(costs, "estimate", lambda *_, **__: costs.Estimate(1.0, split=16))
    monkeypatch.setattr(prefixes, "sharing_gain", lambda *_: 100.0)


def run(layer, events=MIXED, **options):
    options = {"dtype": torch.float16, "repeat": False} | options
    run_scenario(TritonAttention, Scenario("triton", (layer,), events, **options), DEVICE)


@pytest.mark.parametrize("size", [150, 512, 600, 700])
def test_heads_of_any_size(size, always_splits_and_shares):
    run(Layer(heads=2, kv_heads=1, head_dim=size))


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
