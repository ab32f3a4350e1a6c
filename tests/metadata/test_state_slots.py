"""`metadata.state_slots`, with a recurrent layer whose state is the sum of its tokens."""

import pytest
import torch

import attnmux
from attnmux import InvalidInputError, KVCacheParams, StepGraphs, UnsupportedError
from tests.helpers import make_cache, make_metadata

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_stateful(device="cpu", **config):
    shape = {"num_layers": 1, "num_kv_heads": [None], "head_dim": 8, "tokens_per_block": 4, "dtype": torch.float32}
    config = attnmux.KvCacheConfig(max_tokens=256, **config)
    cache = attnmux.KVCacheManager(config, **shape, device=device, state_shapes=[{"sum": ((1,), torch.float32)}])
    return cache, cache.get_state_buffers(0)["sum"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("any_batch", [False, True])
def test_state_follows_its_request_through_graphs(device, any_batch):
    cache, sums = make_stateful(device)

    def run(metadata, x):
        slots = metadata.state_slots
        total = sums[slots.read] + x[metadata.last_token_indices]
        sums[slots.write] = total
        return total

    metadata, example = make_metadata(cache), [torch.zeros(1, 1)]
    if any_batch:
        graphs = StepGraphs(metadata, run, example, [8], max_batch_size=4, per_row=True)
    else:
        graphs = attnmux.DecodeGraphs(metadata, run, example, [4])
    expected = dict.fromkeys(range(1, 4), 0)
    for ids in [1, 2], [3, 2, 1], [2], [1, 3]:
        x = torch.tensor(ids, dtype=torch.float32)[:, None]
        out = graphs.step(ids, [1] * len(ids), x) if any_batch else graphs.step(ids, x)
        expected.update({i: expected[i] + i for i in ids})
        assert out.flatten().tolist() == [expected[i] for i in ids]
    assert not sums[0].any()


def test_a_draft_lists_the_states_that_a_rewind_needs():
    cache, _ = make_stateful(max_rewind_tokens=2)
    metadata = make_metadata(cache)
    with metadata.step([0, 1], [1, 3]):
        assert [(each.row, each.num_tokens) for each in metadata.state_slots.checkpoints()] == [(1, 1), (1, 2)]
    assert metadata.create_cuda_graph_metadata(2).state_slots.checkpoints() == []


def test_only_a_step_over_a_cache_with_state_has_slots():
    params = KVCacheParams(True, [0], [[0]])
    for cache in make_cache(), make_stateful()[0]:
        metadata = make_metadata(cache)
        metadata.prepare([1], kv_cache_params=params)
        with pytest.raises(InvalidInputError, match="state_shapes"):
            _ = metadata.state_slots
    with pytest.raises(UnsupportedError, match="needs step"):
        metadata.create_cuda_graph_metadata(1).prepare([1], kv_cache_params=params)
