"""An engine's own block tables: under `DecodeGraphs`, beside the manager's, and where they overwrite a row's past."""

from functools import partial

import numpy as np
import pytest
import torch

import attnmux
from attnmux import CacheType, DecodeGraphs, InvalidInputError, KVCacheManager, KVCacheParams
from tests.helpers import BACKENDS, Bench, assert_close, make_cache, make_metadata


class OwnPages(Bench):
    """An engine that hands out the 8 pages of its own tensors."""

    def __init__(self, backend="VANILLA", page=4, layer=None):
        super().__init__(backend, layer=layer)
        self.pool = torch.zeros(2, 8, page, self.kv_heads, self.size, dtype=self.dtype, device=self.device)
        self.cache = KVCacheManager.from_buffers([self.pool[0]], [self.pool[1]])
        self.metadata = make_metadata(self.cache)

    def params(self, ids, tables):
        return KVCacheParams(True, [len(self.history[i][0]) if i in self.history else 0 for i in ids], tables)

    def run(self, ids, lens, tables, window=None, **rules):
        self.metadata.seq_lens, self.metadata.kv_cache_params = lens, self.params(ids, tables)
        self.metadata.prepare()
        inputs = self.draw(sum(lens))
        out = self.layer(*inputs, self.metadata, attention_window_size=window)
        assert_close(out, self.expect(ids, lens, *inputs, window=window, **rules))

    def graphs(self, metadata=None):
        return DecodeGraphs(metadata or self.metadata, lambda m, *qkv: self.layer(*qkv, m), self.draw(1), [1, 4])

    def refuses(self, message, action):
        before = self.pool.clone()
        with pytest.raises(InvalidInputError, match=message):
            action()
        assert torch.equal(self.pool, before)


@pytest.mark.parametrize("backend", BACKENDS)
def test_decode_graphs_take_the_callers_tables(backend):
    engine, tables = OwnPages(backend, page=16), np.array([[0, 5], [3, 1]], np.int32)
    engine.run([0, 1], [15, 20], tables)
    graphs = engine.graphs()
    kinds = [np.ndarray.tolist, np.asarray, lambda table: torch.from_numpy(table).to(engine.device)]
    for kind in kinds:
        for ids in [0, 1], [1]:
            inputs = engine.draw(len(ids))
            out = graphs.step(None, *inputs, kv_cache_params=engine.params(ids, kind(tables[ids])))
            assert_close(out, engine.expect(ids, [1] * len(ids), *inputs))
    assert engine.cache.stats().used_pages == 0


@pytest.mark.parametrize("use", ["forward", "positions", "last_token_indices"])
@pytest.mark.parametrize("any_batch", [True, False])
def test_a_graphs_model_must_not_use_the_metadata_of_the_eager_steps(any_batch, use):
    """That metadata still describes the last eager step, whose pages the model would overwrite."""
    engine = OwnPages()
    engine.run([0], [1], [[5]])

    def run(graph_metadata, *qkv):
        if use == "forward":
            return engine.layer(*qkv, engine.metadata)
        return getattr(engine.metadata, use)

    inputs = engine.draw(1)
    if any_batch:
        step = partial(attnmux.StepGraphs(engine.metadata, run, inputs, [1]).step, None, [1])
    else:
        step = partial(DecodeGraphs(engine.metadata, run, inputs, [1]).step, None)
    engine.refuses("its first argument", lambda: step(*inputs, kv_cache_params=engine.params([1], [[2]])))
    assert_close(engine.layer(*inputs, engine.metadata), engine.expect([2], [1], *inputs))  # It is still prepared.


def test_nor_may_it_use_their_cross_attention_metadata():
    cross = make_metadata(make_cache(cache_type=CacheType.CROSS))
    metadata = make_metadata(make_cache(), cross=cross)
    with metadata.step([0], [1], seq_lens_kv=[3]):
        pass
    graphs = DecodeGraphs(metadata, lambda graph_metadata, x: x[cross.last_token_indices], [torch.zeros(1)], [1])
    with pytest.raises(InvalidInputError, match="its first argument"):
        graphs.step([0], torch.zeros(1))
    assert metadata.kv_cache_manager.num_tokens(0) == 1


def test_decode_graphs_can_follow_the_managers_tables_without_committing():
    bench = Bench("VANILLA")
    bench.step([0], [16])
    graphs, inputs = DecodeGraphs(bench.metadata, lambda m, *x: bench.layer(*x, m), bench.draw(1), [2]), bench.draw(1)
    bench.cache.extend(0, 1)
    assert_close(graphs.step([0], *inputs, kv_cache_params=KVCacheParams(True, [16])), bench.expect([0], [1], *inputs))
    assert bench.cache.num_tokens(0) == 17
    assert_close(graphs.step([0], *inputs), bench.expect([0], [1], *inputs))


@pytest.mark.parametrize("how", ["carried", "prepared earlier", "given to the graphs"])
def test_decode_graphs_never_allocate_beside_the_callers_tables(how):
    engine = OwnPages()
    graphs = engine.graphs()
    if how == "carried":
        engine.metadata.kv_cache_params = KVCacheParams(True, [3], [[0]])
    elif how == "prepared earlier":
        engine.run([0], [3], [[0]])
        engine.metadata.kv_cache_params = None
    else:
        graphs.step([0], *engine.draw(1), kv_cache_params=KVCacheParams(True, [0], [[0]]))
    engine.refuses("pass kv_cache_params", lambda: graphs.step([0], *engine.draw(1)))
    assert 0 not in engine.cache


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("how", ["step", "graphs", "extend"])
def test_the_manager_warns_when_it_allocates_in_a_pool_that_the_caller_handed_out(how, wrapped, caplog):
    engine = OwnPages()
    if not wrapped:
        engine.cache = make_cache(size=engine.size)
        engine.metadata = make_metadata(engine.cache)
    with engine.metadata.step(["warm-up"], [3]):
        pass
    engine.cache.free("warm-up")
    engine.run([0], [3], [[0]])
    other = make_metadata(engine.cache)

    def step():
        with other.step([1], [1]):
            pass

    actions = {
        "step": step,
        "graphs": lambda: engine.graphs(other).step([1], *engine.draw(1)),
        "extend": lambda: engine.cache.extend(1, 1),
    }
    assert not caplog.text
    actions[how]()
    assert caplog.text.count("handed out by the caller") == 1 and 1 in engine.cache


def test_a_warm_up_on_made_up_tables_may_be_followed_by_the_managers_steps():
    bench = Bench("VANILLA")
    bench.metadata.seq_lens, bench.metadata.kv_cache_params = [3], KVCacheParams(True, [0], [[0]])
    bench.metadata.prepare()
    bench.layer(*bench.draw(3), bench.metadata)
    bench.metadata.kv_cache_params = None
    bench.step([0], [5])
    graphs, inputs = DecodeGraphs(bench.metadata, lambda m, *x: bench.layer(*x, m), bench.draw(1), [2]), bench.draw(1)
    assert_close(graphs.step([0], *inputs), bench.expect([0], [1], *inputs))


def test_tables_that_come_from_the_manager_leave_it_in_charge():
    engine = OwnPages()
    for request in range(2):
        engine.cache.extend(request, 5)
        engine.run([request], [5], engine.cache.get_batch_cache_indices([request]))
    engine.step([0, 1], [4, 1])


@pytest.mark.parametrize("in_context", [True, False])
def test_a_ranks_own_tables_are_checked_in_its_slots(in_context):
    """The second rank has the anchor's 3 tokens on a page of their own, and then tokens 8 to 15."""
    mapping = attnmux.Mapping(2, 1, 1, 2, {"block_size": 8, "cp_anchor_size": 3})
    metadata = make_metadata(make_cache(), mapping=mapping, prompt_lens=[16], num_contexts=int(in_context))
    cached, tokens = (2, 7) if in_context else (16, 1)
    lost = {}
    for table in (0, 1, 2, 3), (0, 1, 2, 0), (0, 1, 2, 1), (0, 1, 0, 3):
        metadata.seq_lens, metadata.kv_cache_params = [tokens], KVCacheParams(True, [cached], [table])
        metadata.prepare()
        lost[table] = metadata.core.latest_step().writes.overwritten is not None
    # A query no longer reads the anchor's copy, so its page may be used again.
    assert [table for table in lost if lost[table]] == [(0, 1, 0, 3) if in_context else (0, 1, 2, 1)]


def test_one_kv_cache_params_cannot_describe_two_caches():
    metadata = make_metadata(make_cache(), cross=make_metadata(make_cache(cache_type=CacheType.CROSS)))
    graphs = DecodeGraphs(metadata, lambda _, x: x, [torch.zeros(1)])
    with pytest.raises(attnmux.UnsupportedError, match="cross"):
        graphs.step([0], torch.zeros(1), kv_cache_params=KVCacheParams(True, [0], [[0]]))


def test_the_examples_of_the_inputs_may_come_from_a_generator():
    graphs = DecodeGraphs(make_metadata(make_cache()), lambda _, x: x + 1, (torch.zeros(1) for _ in range(1)))
    assert graphs.step([0], torch.ones(1)).tolist() == [2]


def test_a_row_must_not_overwrite_its_own_history():
    engine = OwnPages()
    engine.run([0], [8], [[0, 1]])
    for window in None, 9:
        message = "overwrite page 0, which holds cached token 0 of row 0"
        engine.refuses(message, lambda window=window: engine.run([0], [1], [[0, 1, 0]], window))
    engine.run([0], [1], [[0, 1, 2, 0, 0]])


@pytest.mark.parametrize(("tokens", "table"), [(1, [1]), (4, [1]), (2, [0])])
def test_a_row_must_not_overwrite_another_rows_history(tokens, table):
    engine = OwnPages()
    engine.run([0], [8], [[0, 1]])
    engine.refuses("of row 1", lambda: engine.run([1, 0], [tokens, 1], [table, [0, 1, 2]]))


def test_a_replay_must_not_overwrite_history_either():
    engine = OwnPages()
    engine.run([0], [7], [[0, 1]])
    graph = engine.metadata.create_cuda_graph_metadata(2)
    engine.layer(*engine.draw(2), graph)
    graph.seq_lens, graph.kv_cache_params = [1], KVCacheParams(True, [8], [[0, 1, 0]])
    engine.refuses("overwrite page 0", graph.prepare)


def test_rows_may_share_pages_that_they_only_read():
    engine = OwnPages()
    engine.run([0], [6], [[0, 1]])
    engine.history[1] = tuple(x[:4] for x in engine.history[0])
    engine.history[2] = engine.history[0]
    engine.run([0, 1, 2], [1, 2, 0], [[0, 1], [0, 2], [0, 1]])


def test_a_row_may_read_whole_pages_that_another_computes_in_the_same_step():
    engine = OwnPages()
    engine.metadata.seq_lens, engine.metadata.kv_cache_params = [5, 1], KVCacheParams(True, [0, 4], [[0, 1], [0, 2]])
    engine.metadata.prepare()
    q, k, v = engine.draw(6)
    engine.history[1] = k[:4], v[:4]
    assert_close(engine.layer(q, k, v, engine.metadata), engine.expect([0, 1], [5, 1], q, k, v))


@pytest.mark.parametrize(("window", "chunk"), [(8, None), (None, 8)])
def test_a_ring_of_pages_may_overwrite_what_no_query_sees(window, chunk):
    engine = OwnPages(layer={"attention_chunk_size": chunk})
    for _ in range(20):
        engine.run([0], [1], [[0, 1] * 3], window, chunk=chunk)


def test_a_ring_must_spare_the_sink_tokens_and_the_first_querys_window():
    engine = OwnPages(layer={"sink_token_length": 1})
    engine.history[0] = tuple(engine.draw(8)[1:])
    engine.refuses("overwrite page 0", lambda: engine.run([0], [1], [[0, 1, 0]], window=4))
    engine = OwnPages()
    engine.run([0], [8], [[0, 1]])
    engine.refuses("cached token 2", lambda: engine.run([0], [3], [[0, 1, 0]], window=7))
    engine.run([0], [3], [[0, 1, 0]], window=6)
