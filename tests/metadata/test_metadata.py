"""The contracts of the metadata, the registry and the layers as objects."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from contextlib import suppress
from unittest import mock

import numpy as np
import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError, KVCacheParams
from attnmux.backends import registry
from attnmux.testing import reference_attention
from tests.helpers import Bench, assert_close, make_cache, make_metadata


@pytest.fixture
def bench():
    """Request 8 has 90 tokens."""
    bench = Bench("VANILLA")
    bench.step([8], [90])
    return bench


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def check_forward(bench, metadata, ids, lens):
    inputs = bench.draw(sum(lens))
    out = bench.layer(*inputs, metadata)
    assert_close(out, bench.expect(ids, lens, *inputs))
    assert torch.equal(bench.layer(*inputs, metadata), out)


def test_a_step_commits_when_its_block_ends(bench):
    with bench.metadata.step([8, 7], [1, 20]) as metadata:
        assert metadata is bench.metadata and bench.cache.num_tokens(8) == 90
        assert list(metadata.kv_cache_params.num_cached_tokens_per_seq) == [90, 0]
        check_forward(bench, metadata, [8, 7], [1, 20])
    assert (bench.cache.num_tokens(8), bench.cache.num_tokens(7)) == (91, 20)


def test_a_step_rolls_back_on_any_exception(bench):
    before = bench.cache.stats()
    with pytest.raises(KeyboardInterrupt), bench.metadata.step([7, 8], [20, 20]):
        bench.layer(*bench.draw(40), bench.metadata)
        raise KeyboardInterrupt
    assert bench.cache.stats() == before and 7 not in bench.cache
    bench.step([8], [1])


@pytest.mark.parametrize("fails", [False, True])
def test_prepare_inherits_nothing_from_a_step(bench, fails):
    metadata = bench.metadata
    with suppress(KeyError), metadata.step([7], [1], num_contexts=1, prompt_lens=[1], position_ids=[55]):
        if fails:
            raise KeyError
    bench.cache.extend(8, 1)
    metadata.request_ids, metadata.seq_lens, metadata.kv_cache_params = [8], [1], KVCacheParams(True, [90])
    metadata.prepare()
    assert (metadata.positions.tolist(), metadata.num_contexts, metadata.prompt_lens) == ([90], None, None)


def test_prepare_needs_every_token_extended_even_within_a_page(bench):
    metadata = make_metadata(bench.cache, request_ids=[8], seq_lens=[1], kv_cache_params=KVCacheParams(True, [90]))
    with pytest.raises(InvalidInputError, match="needs 91 tokens, but request 8 has 90; extend"):
        metadata.prepare()


def test_cross_metadata_must_be_for_the_same_requests():
    cache, encoded = make_cache(), make_cache(cache_type=CacheType.CROSS)
    metadata = make_metadata(cache, cross=(cross := make_metadata(encoded)))
    with metadata.step(["a", "b"], [2, 2], seq_lens_kv=[3, 3]):
        pass
    metadata.request_ids, metadata.seq_lens, metadata.kv_cache_params = ["a", "b"], [1, 1], KVCacheParams(True, [1, 1])
    cross.seq_lens_kv, cross.kv_cache_params = [0, 0], KVCacheParams(True, [3, 3])
    for cross.request_ids, cross.seq_lens in (["b", "a"], [1, 1]), (["a", "b"], [2, 0]):
        with pytest.raises(InvalidInputError, match="like its parent"):
            metadata.prepare()
        with pytest.raises(InvalidInputError, match="not prepared"):
            attnmux.VanillaAttention(0, 2, 8)(torch.zeros(2, 16), None, None, cross)
    cross.seq_lens = [1, 1]
    metadata.prepare()

    cache.fork("a", "beam")
    with pytest.raises(InvalidInputError, match="'beam' has cached tokens but is not in the cross"):
        metadata.step(["a", "beam"], [1, 1]).__enter__()
    encoded.fork("a", "beam")
    with metadata.step(["a", "beam", "no encoder"], [1, 1, 1]):
        assert list(cross.kv_cache_params.num_cached_tokens_per_seq) == [3, 3, 0]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickle.dumps])
def test_what_owns_buffers_refuses_to_be_copied(bench, clone):
    for each in bench.cache, bench.metadata, make_metadata():
        with pytest.raises(attnmux.UnsupportedError, match="cannot be copied or pickled"):
            clone(each)


def test_graph_metadata_outlives_a_failure_that_also_stops_its_padding(bench):
    graph = bench.metadata.create_cuda_graph_metadata(1)
    bench.layer(*bench.draw(1), graph)
    failure = mock.patch.object(bench.layer.kernel, "plan", side_effect=torch.OutOfMemoryError)
    with failure, pytest.raises(torch.OutOfMemoryError), graph.step([8], [1]):
        pass
    with graph.step([8], [1]):
        check_forward(bench, graph, [8], [1])


def test_star_rotates_a_chunk_by_its_whole_context_on_any_number_of_ranks():
    rope = attnmux.RopeParams(8, scale_type="dynamic", scale=4, max_positions=16)
    layer = attnmux.StarAttention(0, 2, 8, pos_embd_params=attnmux.PositionalEmbeddingParams("rope_gpt_neox", rope))
    qkv, outputs = torch.randn(32, 48), []
    for ranks, count in (1, 32), (1, 16), (2, 16):
        metadata = make_metadata(make_cache(), mapping=attnmux.Mapping(ranks, 0, 1, ranks, {"block_size": 8}))
        with metadata.step([0], [count], num_contexts=1, prompt_lens=[32]):
            outputs.append(layer(qkv[:count], None, None, metadata)[:16])
        assert_close(outputs[-1], outputs[0])


def test_a_rollback_makes_other_metadata_for_its_pages_stale(bench):
    other = make_metadata(bench.cache, request_ids=[8], seq_lens=[20], kv_cache_params=KVCacheParams(True, [90]))
    with pytest.raises(KeyboardInterrupt), bench.metadata.step([8], [20]):
        other.prepare()
        raise KeyboardInterrupt
    with pytest.raises(InvalidInputError, match="changed after prepare"):
        bench.layer(*bench.draw(20), other)


def test_a_star_context_fed_token_by_token_moves_on_to_each_new_block():
    bench = Bench("VANILLA", mapping=attnmux.Mapping(cp_config={"block_size": 4, "cp_anchor_size": 1}))
    layer = attnmux.StarAttention(0, bench.heads, bench.size, bench.kv_heads)
    for _ in range(12):
        inputs = bench.draw(1)
        with bench.metadata.step([0], [1]):
            out = layer(*inputs, bench.metadata, attention_input_type="context_only")
        assert_close(out, bench.expect([0], [1], *inputs, star=(4, 1)))


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, lambda x: torch.tensor(x, dtype=torch.int32)])
def test_the_explicit_form_neither_allocates_nor_commits(bench, kind):
    bench.cache.add_dummy_requests([7, 8], [20, 1])
    before, params = bench.cache.stats(), KVCacheParams(True, kind([0, 90]))
    metadata = make_metadata(bench.cache, seq_lens=kind([20, 1]), request_ids=kind([7, 8]), kv_cache_params=params)
    metadata.prepare()
    check_forward(bench, metadata, [7, 8], [20, 1])
    assert bench.cache.stats() == before and bench.cache.num_tokens(8) == 91

    bench.cache.extend(7, 2)
    metadata.seq_lens, metadata.request_ids, metadata.kv_cache_params = [2], [7], KVCacheParams(True, [20])
    metadata.prepare()
    check_forward(bench, metadata, [7], [2])


@pytest.mark.parametrize("kind", [list, np.array, lambda x: torch.tensor(x, dtype=torch.int32)])
def test_given_tables_win_and_prepare_copies_its_inputs(bench, kind):
    tables, lens = kind([[40, 9, -1, 9999, 0, 0], [0, 1, 2, 3, 4, 5]]), np.array([20, 1])
    metadata = make_metadata(bench.cache, seq_lens=lens, kv_cache_params=KVCacheParams(True, [0, 90], tables))
    metadata.prepare()
    tables[1][0], lens[:] = 77, 5
    check_forward(bench, metadata, [7, 8], [20, 1])
    assert torch.equal(bench.cache.get_buffers(0)[9, 0, :4], bench.history[7][0][16:])


def test_without_a_cache_rows_see_only_themselves_and_buffers_grow():
    bench, metadata = Bench("VANILLA"), attnmux.AttentionMetadata(max_num_requests=1, max_num_tokens=2)
    with metadata.step(None, [5, 9]):
        check_forward(bench, metadata, [0, 1], [5, 9])


def test_the_callers_workspace_may_have_any_dtype(bench):
    bench.metadata = make_metadata(bench.cache, workspace_buffer=torch.empty(3, 5, dtype=torch.float16))
    bench.step([8], [2])


def test_self_metadata_carries_the_cross_step():
    bench, encoder = Bench("VANILLA"), make_cache(size=16, cache_type=CacheType.CROSS)
    metadata = make_metadata(bench.cache, cross=make_metadata(encoder))
    _, k, v = bench.draw(18)
    for lens, kv_lens, keys in (([3, 2], [11, 7], (k, v)), ([1, 1], None, (None, None))):
        q = bench.draw(sum(lens))[0]
        with metadata.step([0, 1], lens, seq_lens_kv=kv_lens):
            check_forward(bench, metadata, [0, 1], lens)
            out = bench.layer(q, *keys, metadata.cross)
        rows = zip(q.split(lens), k.split([11, 7]), v.split([11, 7]), strict=True)
        assert_close(out, torch.cat([reference_attention(*row, causal=False)[0] for row in rows]))
    with pytest.raises(attnmux.OutOfPagesError), metadata.step([0, 2], [1, 1], seq_lens_kv=[0, 999]):
        pass
    assert (bench.cache.num_tokens(0), encoder.num_tokens(0)) == (4, 11) and 2 not in bench.cache


def test_positions_and_last_token_indices(bench):
    with bench.metadata.step([7, 6, 8], [3, 0, 2]) as metadata:
        assert metadata.positions.tolist() == [0, 1, 2, 90, 91]
        assert metadata.last_token_indices.tolist() == [2, 2, 4]
    for given in ([5, 500], torch.tensor([[5, 500], [1, 2], [3, 4]])):
        with metadata.step([7, 8], [1, 1], position_ids=given):
            assert metadata.positions.tolist() == [5, 500]


def test_like_layers_share_a_plan_that_each_prepare_makes_once():
    cache = make_cache(layers=3, kv_heads=[2, 2, 1])
    layers = [attnmux.VanillaAttention(i, 2, 8, heads) for i, heads in enumerate([2, 2, 1])]
    metadata = make_metadata(cache)
    assert metadata.plan_counts == {} and "nothing is planned" in metadata.explain()
    for count in (1, 2):
        with metadata.step([count, 0], [5, 1]):
            assert list(metadata.plan_counts.values()) == [2, 2] * (count - 1)
            for layer in layers:
                layer(torch.randn(6, (2 + 2 * layer.num_kv_heads) * 8), None, None, metadata)
        assert list(metadata.plan_counts.values()) == [count, count]
    assert "VANILLA: 2/1 heads of 8" in metadata.explain() and "6 queries" in metadata.explain()


@pytest.mark.parametrize("drafts", [0, 2])
def test_graph_metadata_pads_with_rows_that_write_nothing_and_give_zeros(bench, drafts):
    graph, each = bench.metadata.create_cuda_graph_metadata(4, drafts), 1 + drafts
    inputs, pool = bench.draw(4 * each), bench.cache.get_buffers(0)
    before, address = pool.clone(), graph.positions.data_ptr()
    assert not bench.layer(*inputs, graph).any() and torch.equal(pool, before)
    with graph.step([8], [each]):
        out = bench.layer(*inputs, graph)
    assert_close(out[:each], bench.expect([8], [each], *(x[:each] for x in inputs)))
    assert not out[each:].any() and (pool != before).any((1, 3, 4)).sum() == each
    assert graph.positions.data_ptr() == address


def test_decode_graphs_pad_to_the_next_size_and_commit(bench):
    sizes = []

    def run(metadata, q, k, v):
        sizes.append(len(q))
        return bench.layer(q, k, v, metadata)

    graphs = attnmux.DecodeGraphs(bench.metadata, run, bench.draw(1), [4, 1])
    graphs.capture()
    bench.step([0, 1], [3, 16])
    for ids in ([8], [0, 8, 1], [1, 0]):
        inputs = bench.draw(len(ids))
        assert_close(graphs.step(ids, *inputs), bench.expect(ids, [1] * len(ids), *inputs))
    assert sizes == [1, 4, 4] and graphs.fits(4) and not graphs.fits(5)
    for ids, tokens, message in (([0, 1, 2, 3, 8], 5, "batch_sizes"), ([8], 2, "inputs")):
        with pytest.raises(InvalidInputError, match=message):
            graphs.step(ids, *bench.draw(tokens))
    assert bench.cache.num_tokens(8) == 92


def test_a_graph_refuses_a_star_row_that_prompt_lens_shows_to_be_a_context():
    cache = make_cache(mapping=attnmux.Mapping(cp_config={"block_size": 4}))
    cache.extend(0, 8)
    graph = make_metadata(cache).create_cuda_graph_metadata(1)
    with pytest.raises(InvalidInputError, match="context rows"), graph.step([0], [1], prompt_lens=[9]):
        pass
    with graph.step([0], [1], prompt_lens=[8]):
        pass


def test_a_star_context_fed_token_by_token_is_not_mistaken_for_a_steady_decode():
    metadata = make_metadata(make_cache(), mapping=attnmux.Mapping(cp_config={"block_size": 4, "cp_anchor_size": 1}))
    layer = attnmux.StarAttention(0, 2, 8)
    with pytest.raises(InvalidInputError, match="num_contexts"):
        for _ in range(12):
            with metadata.step([0], [1], prompt_lens=[12]):
                layer(torch.zeros(1, 48), None, None, metadata)


def test_mapping_and_star_partition():
    config = {"cp_type": "star_attention", "block_size": 4, "cp_anchor_size": 2}
    ranks = [attnmux.Mapping(world_size=6, rank=rank, tp_size=2, cp_size=3, cp_config=config) for rank in (1, 2, 5)]
    assert [mapping.cp_rank for mapping in ranks] == [0, 1, 2]
    assert [attnmux.star_partition(6, mapping).tolist() for mapping in ranks] == [[0, 1, 2, 3], [0, 1, 4, 5], []]


def test_backend_names():
    assert attnmux.get_attention_backend(" vanilla\n") is attnmux.VanillaAttention
    assert attnmux.get_attention_backend("FLASHINFER_STAR_ATTENTION") is attnmux.StarAttention
    assert attnmux.StarAttention.Metadata is attnmux.StarAttentionMetadata
    assert {"AUTO", "VANILLA", "STAR"} <= set(attnmux.available_backends())
    with pytest.raises(attnmux.UnknownBackendError, match=r"did you mean FLASHINFER\?.*VANILLA"):
        attnmux.get_attention_backend("flashinfr")


def test_a_registered_backend_that_cannot_run_says_why(monkeypatch):
    class Absent(attnmux.VanillaAttention):
        @classmethod
        def missing(cls):
            return ["pip install abacus"]

    entries = dict(registry._entries())
    monkeypatch.setattr(registry, "_entries", lambda: entries)
    attnmux.register_backend("absent", Absent)
    assert "ABSENT" not in attnmux.available_backends()
    with pytest.raises(attnmux.BackendUnavailableError, match="pip install abacus"):
        attnmux.create_attention("ABSENT", 0, 2, 8)
    for name, cls, message in (("vanilla", Absent, "taken"), ("other", dict, "subclass")):
        with pytest.raises(InvalidInputError, match=message):
            attnmux.register_backend(name, cls)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (attnmux.UnknownBackendError("x"), ValueError),
        (attnmux.BackendUnavailableError("x"), RuntimeError),
        (attnmux.UnsupportedError("x"), NotImplementedError),
        (InvalidInputError("x"), ValueError),
        (attnmux.OutOfPagesError(3, 2), MemoryError),
    ],
)
def test_errors_are_also_built_in_kinds_and_cross_processes(error, kind):
    assert isinstance(error, attnmux.AttnmuxError) and isinstance(error, kind)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_padded_batches_pack_from_either_side():
    mask, padded = torch.tensor([[0, 1, 1], [1, 0, 0], [0, 0, 0]]), torch.arange(1.0, 10).view(3, 3, 1)
    packed, lens = attnmux.pack_padded(padded, mask)
    assert (packed.flatten().tolist(), lens) == ([2, 3, 4], [2, 1, 0])
    assert torch.equal(attnmux.unpack_padded(packed, mask), padded * mask[..., None])
    with pytest.raises(InvalidInputError, match="mask"):
        attnmux.pack_padded(padded, mask * 2)


def test_a_trees_tokens_see_the_cache_and_their_ancestors():
    assert attnmux.tree_mask([-1, 0, 0, 2], 1).int().tolist() == [
        [1, 1, 0, 0, 0],
        [1, 1, 1, 0, 0],
        [1, 1, 0, 1, 0],
        [1, 1, 0, 1, 1],
    ]
    assert attnmux.tree_positions([-1, 0, 0, 2], 7).tolist() == [7, 8, 8, 9]
    with pytest.raises(InvalidInputError, match="parents"):
        attnmux.tree_mask([-1, 1])


@pytest.mark.parametrize("backend", ["VANILLA", "AUTO", "STAR"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_used_layer_can_be_copied_and_pickled(backend, clone):
    positions = attnmux.PositionalEmbeddingParams("rope_gpt_neox", attnmux.RopeParams(dim=8))
    layer = attnmux.create_attention(backend, 0, 2, 8, pos_embd_params=positions, logits_soft_cap=5)
    mapping = attnmux.Mapping(cp_config={"cp_type": "star_attention", "block_size": 2})
    metadata, qkv = make_metadata(make_cache(), mapping=mapping), torch.randn(7, 48)
    with metadata.step([0], [7], num_contexts=1):
        out = layer(qkv, None, None, metadata)
        assert torch.equal(clone(layer)(qkv, None, None, metadata), out)
    assert list(metadata.plan_counts.values()) == [1]


def test_importing_loads_no_optional_library():
    modules = run_python("import sys, attnmux; print(*sys.modules)")
    assert not {"flashinfer", "triton", "transformers"} & {name.split(".")[0] for name in modules}


LONG_PREFILL = """
import resource, torch, attnmux
from attnmux.testing import reference_attention, relative_error

count = 32768
q, k, v = torch.randn(3, count, 8, 64, generator=torch.Generator().manual_seed(0))
cache = attnmux.KVCacheManager(attnmux.KvCacheConfig(max_tokens=count), num_layers=1, num_kv_heads=8, head_dim=64,
                               tokens_per_block=16, dtype=torch.float32, device="cpu")
metadata = attnmux.AttentionMetadata(max_num_requests=1, max_num_tokens=count, kv_cache_manager=cache)
with open("/proc/self/statm") as pages:
    before = int(pages.read().split()[1]) * resource.getpagesize()
with metadata.step([0], [count]):
    out = attnmux.VanillaAttention(0, 8, 64)(q, k, v, metadata)
with open("/proc/self/status") as status:  # `ru_maxrss` would include the parent's peak
    peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
rows = torch.tensor([0, 127, 128, 255, 256, 12345, count - 2, count - 1])
print(peak - before, relative_error(out[rows], reference_attention(q[rows], k, v, positions=rows)[0]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory use from /proc")
def test_vanillas_long_prefill_builds_no_score_matrix():
    grown, error = run_python(LONG_PREFILL)
    assert int(grown) < 2e9 and float(error) < 1e-5


def test_dropped_metadata_frees_its_plans_without_the_collector():
    bench = Bench("VANILLA")
    bench.step([0], [5])
    plan = weakref.ref(bench.metadata.core.plans.entries()[0])
    gc.disable()
    try:
        bench.metadata = None
        assert plan() is None
    finally:
        gc.enable()
