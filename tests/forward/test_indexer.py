"""`select_keys` through a cache's life, against the scores of each whole row."""

import pytest
import torch

from attnmux import (
    AttentionMetadata,
    DecodeGraphs,
    InvalidInputError,
    KvCacheConfig,
    KVCacheManager,
    StepGraphs,
    UnsupportedError,
    VanillaAttention,
    select_keys,
)

HEADS = 64
SIZE = 128
COUNT = 6
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_metadata(device="cpu", index_dtype=None, **config):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    shape = {"num_layers": 2, "num_kv_heads": 1, "head_dim": 8, "tokens_per_block": 16}
    config = KvCacheConfig(max_tokens=512, **config)
    index = {"index_head_dim": [SIZE, None], "index_dtype": index_dtype}
    cache = KVCacheManager(config, **shape, **index, dtype=dtype, device=device)
    return AttentionMetadata(max_num_requests=4, max_num_tokens=64, kv_cache_manager=cache)


def run(metadata, q, k, weights):
    return select_keys(q, k, weights, metadata, 0, COUNT)


class Rows:
    """Keeps each request's keys, and says what its new tokens must pick. Small integers make the scores exact."""

    def __init__(self):
        self.keys = {}

    def step(self, counts):
        total = sum(counts.values())
        q, k, weights = (torch.randint(-1, 2, (total, *shape)).float() for shape in ([HEADS, SIZE], [SIZE], [HEADS]))
        expected = []
        for request, count in counts.items():
            for token in range(len(expected), len(expected) + count):
                self.keys[request] = [*self.keys.get(request, []), k[token]]
                scores = (weights[token] @ (q[token] @ torch.stack(self.keys[request]).T).relu()).tolist()
                best = sorted(sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:COUNT])
                expected.append(best + [-1] * (COUNT - len(best)))
        return (q, k, weights), expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("graphs", [False, True])
def test_the_keys_follow_their_requests(device, graphs):
    torch.manual_seed(0)
    metadata = make_metadata(device)
    cache = metadata.kv_cache_manager
    rows = Rows()
    examples = [each.to(device) for each in Rows().step({0: 1})[0]]
    decode_graphs = DecodeGraphs(metadata, run, examples, [4])
    step_graphs = StepGraphs(metadata, run, examples, [64])

    def check(counts):
        inputs, expected = rows.step(counts)
        inputs = [each.to(device) for each in inputs]
        if not graphs:
            with metadata.step(list(counts), list(counts.values())):
                chosen = run(metadata, *inputs)
        elif set(counts.values()) == {1}:
            chosen = decode_graphs.step(list(counts), *inputs)
        else:
            chosen = step_graphs.step(list(counts), list(counts.values()), *inputs)
        assert chosen.tolist() == expected

    check({0: 21, 1: 3})
    check({1: 1, 0: 1})
    cache.fork(0, 2)
    rows.keys[2] = rows.keys[0]
    check({2: 12, 0: 1, 1: 30})
    cache.swap_out(1)
    cache.rewind(2, 5)
    del rows.keys[2][-5:]
    check({0: 1, 2: 1, 3: 1})
    cache.swap_in(1)
    check({1: 1, 2: 1})


def test_it_compiles_as_one_op():
    torch.manual_seed(0)
    metadata = make_metadata()
    rows = Rows()
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for counts in ({0: 21, 1: 3}, {1: 1, 0: 1}, {1: 14, 0: 1}):
        (q, k, weights), expected = rows.step(counts)
        with metadata.step(list(counts), list(counts.values())):
            assert compiled(metadata, q.requires_grad_(), k, weights).tolist() == expected


def test_bad_input_is_refused_before_a_key_is_written():
    metadata = make_metadata()
    q, k, weights = Rows().step({0: 3})[0]
    with pytest.raises(InvalidInputError, match="not prepared"):
        run(metadata, q, k, weights)
    with metadata.step([0], [3]):
        for inputs, message in [
            ((q[:2], k, weights), r"q must be \[3, 64, 128\]"),
            ((q.flatten(1), k, weights), "q must be"),
            ((q, k[:, :8], weights), r"k must be \[3, 128\]"),
            ((q, k.int(), weights), "k must be"),
            ((q, k, weights[:, :1]), r"weights must be \[3, 64\]"),
            ((q, k, None), "weights must be a tensor"),
        ]:
            with pytest.raises(InvalidInputError, match=message):
                run(metadata, *inputs)
        with pytest.raises(InvalidInputError, match="count must be"):
            select_keys(q, k, weights, metadata, 0, 0)
        with pytest.raises(InvalidInputError, match="index_head_dim"):
            select_keys(q, k, weights, metadata, 1, COUNT)
        with pytest.raises(InvalidInputError, match="needs metadata with a kv_cache_manager"):
            select_keys(q, k, weights, None, 0, COUNT)
    assert not metadata.kv_cache_manager.get_index_buffers(0).any()


def attend(metadata, q, layer_idx=0):
    return VanillaAttention(layer_idx, 1, 8).forward(torch.ones(len(q), 24), None, None, metadata)


class TestAStepThatSkipsTheIndexer:
    @pytest.mark.parametrize("earlier_steps", [0, 1])
    def test_it_is_refused_and_caches_nothing(self, earlier_steps):
        metadata = make_metadata()
        q, k, weights = Rows().step({0: 3})[0]
        for _ in range(earlier_steps):
            with metadata.step([0], [3]):
                run(metadata, q, k, weights)
                attend(metadata, q)
        cache = metadata.kv_cache_manager
        with pytest.raises(InvalidInputError, match="select_keys before it"), metadata.step([0], [3]):
            attend(metadata, q)
        assert cache.get_buffers(0)[:, 0].sum() == 8 * 3 * earlier_steps

    def test_a_graph_without_it_is_refused(self):
        metadata = make_metadata()
        graphs = DecodeGraphs(metadata, attend, [torch.ones(1)], [4])
        with pytest.raises(InvalidInputError, match="select_keys before it"):
            graphs.step([0], torch.ones(1))

    def test_a_layer_without_an_indexer_runs(self):
        metadata = make_metadata()
        with metadata.step([0], [3]):
            assert attend(metadata, torch.ones(3), layer_idx=1).eq(1).all()

    def test_a_caller_who_writes_the_keys_is_trusted(self):
        metadata = make_metadata()
        metadata.kv_cache_manager.get_index_buffers(0)[0, :3] = 1
        with metadata.step([0], [3]):
            assert attend(metadata, torch.ones(3)).eq(1).all()


def test_a_layer_that_releases_its_pages_is_refused():
    metadata = make_metadata(max_attention_window=[32])
    with metadata.step([0], [3]), pytest.raises(UnsupportedError, match="keeps only"):
        run(metadata, *Rows().step({0: 3})[0])


def test_int8_keys_are_refused():
    """Without a scale, every query and key below 1 would become 0."""
    metadata = make_metadata(index_dtype=torch.int8)
    with metadata.step([0], [3]), pytest.raises(UnsupportedError, match="int8"):
        run(metadata, *Rows().step({0: 3})[0])


def test_bidirectional_spans_are_refused():
    metadata = make_metadata()
    with metadata.step([0], [3], bidirectional_spans=[[(0, 3)]]), pytest.raises(UnsupportedError, match="spans"):
        run(metadata, *Rows().step({0: 3})[0])
