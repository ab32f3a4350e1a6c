"""`prepare(...)`, the one call of an engine that keeps its own books."""

from collections import deque

import numpy as np
import pytest
import torch

import attnmux
from attnmux import InvalidInputError, KVCacheParams
from tests.helpers import BACKENDS, Bench, assert_close, make_cache, make_metadata

TABLE = [[0, 0, 0], [7, 3, 5], [0, 0, 0], [2, 6, 1]]


def check_forward(bench, ids, lens):
    inputs = bench.draw(sum(lens))
    assert_close(bench.layer(*inputs, bench.metadata), bench.expect(ids, lens, *inputs))


def test_the_arguments_replace_the_whole_batch():
    metadata = make_metadata(make_cache(), position_ids=[9, 9], num_contexts=1)
    metadata.prepare([2], kv_cache_params=KVCacheParams(True, [3], [[0, 1]]))
    assert (metadata.positions.tolist(), metadata.num_contexts, metadata.seq_lens) == ([3, 4], None, [2])
    with pytest.raises(InvalidInputError, match="seq_lens is missing"):
        metadata.prepare(num_contexts=0)
    with metadata.step([0], [1]), pytest.raises(InvalidInputError, match="inside step"):
        metadata.prepare([1])


@pytest.mark.parametrize("seq_lens", [[1.0], [1, 1.0], [np.ones(2)], [torch.tensor(1.0)]])
def test_lengths_that_only_equal_one_are_refused(seq_lens):
    with pytest.raises(InvalidInputError, match="seq_lens"):
        make_metadata().prepare(seq_lens)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["lists", "deques", "array", "tensor", "columns"])
def test_a_step_picks_its_rows_of_a_persistent_table(backend, kind):
    bench = Bench(backend)
    tensor = torch.tensor(TABLE, dtype=torch.int32, device=bench.device)
    columns = torch.nn.functional.pad(tensor, (1, 3))[:, 1:4]
    deques = deque(map(deque, TABLE))
    table = {"lists": TABLE, "deques": deques, "array": np.array(TABLE), "tensor": tensor, "columns": columns}[kind]
    for ids, lens, cached in ([3, 1], [20, 32], [0, 0]), ([1, 3], [1, 1], [32, 20]), ([3], [14], [21]):
        bench.metadata.prepare(lens, kv_cache_params=KVCacheParams(True, cached, table, table_rows=ids))
        check_forward(bench, ids, lens)
        if kind in ("tensor", "columns") and bench.device == "cuda":
            assert bench.metadata.core.latest_step().page_entries(0).data_ptr() == table.data_ptr()


@pytest.mark.parametrize(
    ("message", "params"),
    [
        ("table_rows must be from 0 to 3", KVCacheParams(True, [0], TABLE, table_rows=[4])),
        ("table_rows must be a flat list of 1", KVCacheParams(True, [0], TABLE, table_rows=[1, 3])),
        ("which is missing", KVCacheParams(True, [0], table_rows=[1])),
        ("dummy_page must be", KVCacheParams(True, [0], [[0]], dummy_page=64)),
        ("must hold 64-bit integers", KVCacheParams(True, [0], [[0.0]])),
        ("must hold 64-bit integers", KVCacheParams(True, [0], torch.zeros(1, 1))),
        ("must be from 0 to 63, got -1", KVCacheParams(True, [0], [[-1]])),
        ("must be from 0 to 63, got 64", KVCacheParams(True, [0], deque([[64]]))),
        ("must be a list of lists", KVCacheParams(True, [0], {0: [3]})),
        ("give table_rows", KVCacheParams(True, [0], TABLE)),
        ("needs block_ids_per_seq, or request_ids", KVCacheParams(True, [0])),
        ("is use_cache", KVCacheParams([0], [[3]])),
        ("is use_cache", KVCacheParams(np.zeros(1, int), [0])),
        ("must be a flat list", KVCacheParams(True, [0], [[[0]]])),
    ],
)
def test_a_wrong_table_is_named(message, params):
    with pytest.raises(InvalidInputError, match=message):
        make_metadata(make_cache()).prepare([1], kv_cache_params=params)


@pytest.mark.parametrize("window", [None, 8])
def test_own_tables_may_run_past_max_seq_len(window):
    bench = Bench("VANILLA", max_seq_len=8)
    for count, cached in (6, 0), (6, 6), (1, 12):
        tensors = bench.draw(count)
        bench.metadata.prepare([count], kv_cache_params=KVCacheParams(True, [cached], [[3]]))
        out = bench.layer(*tensors, bench.metadata, attention_window_size=window)
        assert_close(out, bench.expect([0], [count], *tensors, window=window))


def test_a_graph_that_has_left_out_its_window_refuses_a_row_past_max_seq_len():
    bench, long_row = Bench("VANILLA", max_seq_len=8), KVCacheParams(True, [8], [[3]])
    plain, windowed = (bench.metadata.create_cuda_graph_metadata(1) for _ in range(2))
    bench.layer(*bench.draw(1), plain)
    bench.layer(*bench.draw(1), windowed, attention_window_size=8)
    plain.prepare([1], kv_cache_params=long_row)
    with pytest.raises(InvalidInputError, match="past max_seq_len=8"):
        windowed.prepare([1], kv_cache_params=long_row)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_engines_padding_rows_may_share_a_dummy_page(backend):
    bench, tables = Bench(backend), [[4, 2], [9], [9], [9, 9]]
    for lens, cached in ([20, 1, 1, 1], [0, 0, 0, 0]), ([1, 1, 1, 1], [20, 0, 3, 16]):
        with pytest.raises(InvalidInputError, match="two tokens write one slot of page 9"):
            bench.metadata.prepare(lens, kv_cache_params=KVCacheParams(True, cached, tables))
        bench.metadata.prepare(lens, kv_cache_params=KVCacheParams(True, cached, tables, dummy_page=9))
        inputs = bench.draw(sum(lens))
        out = bench.layer(*inputs, bench.metadata)
        assert_close(out[: lens[0]], bench.expect([0], lens[:1], *(x[: lens[0]] for x in inputs)))
    with pytest.raises(InvalidInputError, match="one slot of page 4"):
        bench.metadata.prepare([1, 1], kv_cache_params=KVCacheParams(True, [0, 0], [[4], [4]], dummy_page=9))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_same_call_warms_up_before_there_is_a_cache(backend):
    bench = Bench(backend)
    bench.metadata = make_metadata()
    bench.metadata.prepare([9, 4], kv_cache_params=KVCacheParams(True, [0, 0], [[], []]))
    check_forward(bench, ["warm", "up"], [9, 4])
    bench.metadata.kv_cache_manager = bench.cache
    with pytest.raises(InvalidInputError, match="not prepared"):
        bench.layer(*bench.draw(13), bench.metadata)
    for lens, cached in ([9], [0]), ([4], [9]):
        bench.metadata.prepare(lens, kv_cache_params=KVCacheParams(True, cached, [[3]]))
        check_forward(bench, [0], lens)
    with pytest.raises(InvalidInputError, match="fixed"):
        bench.metadata.kv_cache_manager = make_cache()


def test_metadata_that_gets_its_cache_late_takes_its_mapping():
    mapping = attnmux.Mapping(cp_config={"block_size": 4})
    metadata = make_metadata()
    with pytest.raises(InvalidInputError, match="KVCacheManager"):
        metadata.kv_cache_manager = "cache"
    metadata.kv_cache_manager = make_cache(mapping=mapping)
    assert metadata.mapping == mapping


def test_a_step_keeps_the_bidirectional_spans_that_it_brings():
    metadata, spans = make_metadata(make_cache()), [[(12, 15), (2, 6), (6, 8)], None, [], [(0, 2)]]
    found = []
    for lens in [10, 1, 1, 2], [5, 1, 1, 1], [1, 1, 1, 1]:
        with metadata.step([0, 1, 2, 3], lens, bidirectional_spans=spans):
            marked = metadata.core.latest_step().rows.bidirectional
            found.append(marked and np.array(marked).T.tolist())
    assert found == [[[0, 2, 6], [0, 6, 8], [3, 0, 2]], [[0, 12, 15]], None]


@pytest.mark.parametrize(
    ("message", "spans"),
    [
        ("in one step", [[(3, 6)]]),
        ("in one step", [[(6, 11)]]),
        ("overlap", [[(4, 7), (6, 8)]]),
        ("not empty", [[(5, 5)]]),
        ("pairs", [(4, 6)]),
        ("each of the 1 rows", [[], []]),
        ("integers", [[(4.0, 6)]]),
        ("from 0", [[(-1, 2)]]),
    ],
)
def test_wrong_spans_change_nothing(message, spans):
    cache = make_cache()
    cache.extend(0, 4)
    with (
        pytest.raises(InvalidInputError, match=message),
        make_metadata(cache).step([0], [6], bidirectional_spans=spans),
    ):
        pass
    assert cache.num_tokens(0) == 4


def test_a_span_among_reused_tokens_must_have_been_computed_as_one():
    bench, prompt = Bench("VANILLA", enable_block_reuse=True), list(range(20))
    bench.cache.admit(0, prompt)
    bench.step([0], [20])
    bench.cache.admit(1, prompt)
    with pytest.raises(InvalidInputError, match="span"), bench.metadata.step([1], [4], bidirectional_spans=[[(2, 9)]]):
        pass
    assert bench.cache.num_tokens(1) == 16


def test_a_decode_graph_refuses_spans():
    graph = make_metadata(make_cache()).create_cuda_graph_metadata(1, 1)
    with pytest.raises(InvalidInputError, match="max_num_tokens"), graph.step([0], [2], bidirectional_spans=[[(0, 2)]]):
        pass


def test_lists_of_tensors_keep_their_shape_and_bools_are_no_lengths():
    metadata = make_metadata(make_cache())
    with metadata.step([0], [1], position_ids=[torch.tensor([7]), torch.tensor([2]), torch.tensor([3])]):
        assert metadata.positions.tolist() == [7]
    with pytest.raises(InvalidInputError, match="integers"):
        make_metadata().prepare([True, False])
