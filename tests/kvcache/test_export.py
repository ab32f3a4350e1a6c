"""A request leaves one cache and goes on in another."""

from unittest.mock import Mock

import pytest
import torch

import attnmux
from attnmux import InvalidInputError, OutOfPagesError, RequestState, UnsupportedError
from attnmux.kvcache import request_state
from attnmux.kvcache.description import StateDescription
from attnmux.metadata.capture import Graph
from tests.helpers import BACKENDS, Bench, make_cache, make_metadata
from tests.kvcache import test_state
from tests.kvcache.test_core import FakeProof, admitted, step
from tests.kvcache.test_provenance import PROMPT, Model, layers_with


def through_json(state, **changes):
    """What a file does to a state."""
    description = StateDescription.model_validate_json(state.description.model_dump_json())
    return RequestState(StateDescription(**dict(description) | changes), state.read)


def tensors(state):
    return {name: state.read(name, 0, spec.shape[0]) for name, spec in state.specs.items()}


def assert_same_bits(first, second):
    assert first.specs == second.specs
    for ours, theirs in zip(tensors(first).values(), tensors(second).values(), strict=True):
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.mark.parametrize(("window", "lazy"), [(None, False), (21, True)])
@pytest.mark.parametrize("backend", [BACKENDS[0], BACKENDS[-1]])
def test_a_request_goes_on_with_another_page_size(backend, window, lazy, monkeypatch):
    monkeypatch.setattr(request_state, "_PIECE_BYTES", 4096)
    source, target = (Bench(backend, page=page, max_attention_window=window) for page in (16, 64))
    target.cache.get_buffers(0).fill_(torch.nan)
    source.step([1, 0], [9, 100], window)
    target.cache.load("moved", through_json(source.cache.export(0, lazy=lazy)))
    target.history["moved"] = source.history[0]
    for count in 1, 30:
        target.step(["moved"], [count], window)
    target.cache.check_integrity()


@pytest.mark.parametrize(
    "shape",
    [
        {"dtype": torch.float8_e4m3fn, "head_dim": [8, 3], "v_head_dim": [4, 3], "index_head_dim": [None, 5]},
        {"dtype": torch.int8, "cache_type": attnmux.CacheType.CROSS},
        {"dtype": torch.bfloat16, "cache_type": attnmux.CacheType.SELFKONLY, "num_kv_heads": [None, 1]},
    ],
)
def test_every_kind_of_cache_keeps_its_bits(shape):
    config = attnmux.KvCacheConfig(max_tokens=60, page_summaries=True)
    shape = {"num_layers": 2, "num_kv_heads": 2, "head_dim": 8, "device": "cpu", **shape}
    source, target = (attnmux.KVCacheManager(config, tokens_per_block=page, **shape) for page in (3, 4))
    for pool in [*source.get_kv_buffers(1), *(source.get_kv_buffers(0) or ()), source.get_index_buffers(1)]:
        if pool is not None:
            pool.copy_(torch.randn(pool.shape) * 9)
    source.add_dummy_requests([1, 0], [4, 13])
    target.load(0, state := source.export(0))
    assert_same_bits(target.export(0), state)
    assert torch.equal(state.read("keys.1", 0, 3).float(), source.get_kv_buffers(1)[0][2].float())
    summaries = target.core.layout(1).summaries
    assert torch.equal(summaries[2], state.read("keys.1", 8, 12).float().mean(0).to(summaries.dtype))


def test_loaded_pages_join_the_prefix_index_under_their_rule():
    source, target = Model(), Model(page=3)
    source.prefill(0, PROMPT)
    target.cache.load(0, through_json(source.cache.export(0)))
    assert target.cache.admit(1, PROMPT) == 12
    with pytest.raises(InvalidInputError, match="reused prefix"):
        target.feed(1, PROMPT[12:], attention_window_size=5)
    target.cache.record_tokens(0, [7, 7, 7])
    target.feed(0, [7, 7, 7])
    target.assert_serves([*PROMPT, 7, 7, 7], 15)


def test_media_and_the_namespace_stay_part_of_the_pages_identity():
    source, target = Model(), Model(page=2)
    media = {"namespace": "a", "contents": [(5, 9, b"cat")], "bidirectional_spans": [(4, 9)]}
    source.cache.admit(0, PROMPT, **media)
    with source.metadata.step([0], [13], bidirectional_spans=[[(4, 9)]]):
        source.run(PROMPT)
    target.cache.load(0, through_json(source.cache.export(0)))
    variants = {}, {"contents": [(5, 9, b"dog")]}, {"namespace": "b"}
    assert [target.cache.match_prefix(PROMPT, **media | each) for each in variants] == [12, 4, 0]


def test_pages_that_cannot_be_trusted_are_not_published_by_a_load():
    source, target = admitted(), make_cache(enable_block_reuse=True)
    step(source, [0], 8, FakeProof(False))
    target.load(0, source.export(0))
    source.reset_prefix_cache()
    target.load(1, source.export(1))
    target.free(0)
    target.free(1)
    assert target.stats().idle_pages == 0


@pytest.mark.parametrize("reuse", [False, True])
def test_another_rule_is_refused_before_it_writes(reuse):
    source, target = Model(reuse), Model(reuse=False)
    source.prefill(0, PROMPT)
    state = through_json(source.cache.export(0))
    target.cache.load(0, state)
    with pytest.raises(InvalidInputError, match="attention_window_size was None, but here it is 5"):
        target.feed(0, [1], attention_window_size=5)
    target.feed_tree(0, [1, 2, 3], [-1, 0, 0])

    scaled = Model(reuse=False)
    scaled.layers = [attnmux.VanillaAttention(i, 2, 8, q_scaling=2.0) for i in range(2)]
    scaled.feed(0, [1])
    with pytest.raises(InvalidInputError, match="another layer 0: its softmax_scale was"):
        scaled.cache.load(1, state)


@pytest.mark.parametrize("kind", ["attention_window_size", "attention_chunk_size"])
@pytest.mark.parametrize("reuse", [False, True])
def test_a_window_or_a_chunk_that_has_hidden_nothing_is_no_difference(kind, reuse):
    """The source drops it from the rule, since it covers that cache's longest request."""

    def feed(model, tokens, size):
        if kind == "attention_window_size":
            return model.feed(0, tokens, attention_window_size=size)
        return model.feed(0, tokens, layers_with(attention_chunk_size=size))

    source = Model(reuse, max_seq_len=13)
    source.cache.admit(0, PROMPT)
    feed(source, PROMPT, 13)
    target = Model(reuse)
    target.cache.load(0, through_json(source.cache.export(0)))
    with pytest.raises(InvalidInputError, match=f"{kind} was None, but here it is 12"):
        feed(target, [1, 2], 12)
    torch.testing.assert_close(feed(target, [1, 2], 13), feed(Model(reuse), [*PROMPT, 1, 2], 13)[13:])


@pytest.mark.parametrize("has_helper", [False, True])
def test_a_replay_checks_a_loaded_request_without_a_prefix_cache_too(has_helper):
    source, target = Model(reuse=False), Model(reuse=False)
    source.feed(0, PROMPT, attention_window_size=5)
    target.cache.load(0, source.cache.export(0))
    target.metadata = target.metadata.create_cuda_graph_metadata(1)
    replay = Mock()  # A CPU has no graphs, and a replay runs no Python.
    if has_helper:
        graph = Graph(target.metadata, lambda _: target.run([0]), [], 1)
        graph._output = graph._call_model()
        graph._writes = graph._log.writes()
        graph._graph = replay
    else:
        graph = replay
        target.run([0])
    with pytest.raises(InvalidInputError, match="attention_window_size was 5"), target.metadata.step([0], [1]):
        graph.replay()
    assert replay.replay.called != has_helper and target.cache.num_tokens(0) == len(PROMPT)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"quant_config": attnmux.QuantConfig("FP8", k_scale=(0.5, 2.0))}, "k_scale"),
        ({"quant_config": attnmux.QuantConfig("FP8", k_scale=(0.5, 0.25), v_scale=3.0)}, "v_scale"),
        ({"pos_embd_params": None}, "pos_embd_params"),
        ({"logits_soft_cap": 30}, "logits_soft_cap"),
    ],
)
def test_layers_that_have_not_run_refuse_a_state_before_a_page_changes(other, cause):
    options = {
        "quant_config": attnmux.QuantConfig("FP8", k_scale=(0.5, 0.25)),
        "pos_embd_params": attnmux.PositionalEmbeddingParams(type="rope_gpt_neox", rope=attnmux.RopeParams(dim=8)),
    }
    source, target = (Model(dtype=torch.float8_e4m3fn) for _ in range(2))
    source.layers = layers_with(**options)
    source.prefill(0, PROMPT)
    state = through_json(source.cache.export(0))
    before = target.cache.stats()
    with pytest.raises(InvalidInputError, match=f"another layer 0: its {cause} was"):
        target.cache.load(0, state, layers=layers_with(**options | other))
    for layers in source.layers[0], [torch.nn.Identity()]:
        with pytest.raises(InvalidInputError, match="layers must"):
            target.cache.load(0, state, layers=layers)
    assert target.cache.stats() == before
    target.cache.load(0, state, layers=layers_with(**options))


@pytest.mark.parametrize("change", ["trade tokens", "grow and move on"])
def test_a_loaded_request_keeps_its_rules_until_a_layer_has_checked_them(change):
    source, target = Model(reuse=False), Model(reuse=False)
    source.feed(0, PROMPT, attention_window_size=5)
    target.cache.load(0, source.cache.export(0))
    if change == "trade tokens":
        target.cache.fork(0, 1)
        target.cache.reorder([[0, 1]], cache_indirection=[[[0] * 13, [1] * 6 + [0] * 7]])
    else:
        target.cache.extend(0, 1)
        target.cache.load(1, target.cache.export(0))
    with pytest.raises(InvalidInputError, match="attention_window_size was 5"):
        target.feed(1, [1])


def test_what_has_varied_in_a_cache_without_reuse_is_not_held_against_a_request():
    source, target = Model(reuse=False), Model(reuse=False)
    source.feed(0, PROMPT, attention_window_size=5)
    source.feed(1, PROMPT)
    target.cache.load(0, source.cache.export(0))
    with pytest.raises(InvalidInputError, match="attention_mask was causal"):
        target.feed(0, [1], attention_mask="full")
    expected = source.feed(0, [1], attention_window_size=5)
    torch.testing.assert_close(target.feed(0, [1], attention_window_size=5), expected)


def test_recurrent_state_moves_with_as_much_reach_as_both_caches_have():
    source, target = (test_state.make_cache(max_rewind_tokens=reach) for reach in (3, 1))
    test_state.prefill(source, 0, test_state.PROMPT[:12])
    target.load(0, through_json(source.export(0)))
    assert test_state.prefill(target, 1, test_state.PROMPT) == 12
    target.rewind(0, 1)
    assert test_state.state_of(target, 0) == sum(test_state.PROMPT[:11])
    with pytest.raises(InvalidInputError, match="not kept"):
        target.rewind(0, 1)


def test_tokens_that_a_smaller_page_had_released_can_be_neither_rewound_to_nor_reused():
    options = {"max_attention_window": 3, "sink_token_length": 1, "enable_block_reuse": True}
    source, target = make_cache(page=1, **options), make_cache(page=8, **options)
    source.admit(0, PROMPT)
    step(source, [0], 10)
    target.load(0, source.export(0))
    assert target.match_prefix(PROMPT) == 0
    with pytest.raises(InvalidInputError, match="max_rewind_tokens"):
        target.rewind(0, 1)
    assert_same_bits(target.export(0), source.export(0))
    target.rewind(0, 9)


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("num_queries", [0, 2])
def test_a_star_ranks_share_takes_the_slots_that_steps_would_give_it(rank, num_queries):
    mapping = attnmux.Mapping(world_size=3, cp_size=3, rank=rank, cp_config={"block_size": 6, "cp_anchor_size": 5})
    positions = attnmux.star_partition(20, mapping)

    def filled(page):
        cache = make_cache(page=page, kv_heads=1, size=1, mapping=mapping)
        metadata = make_metadata(cache, mapping=mapping)
        for count, contexts in [(len(positions), 1)] + [(1, 0)] * num_queries:
            with metadata.step([0], [count], num_contexts=contexts, prompt_lens=[20]):
                (slots,) = metadata.core.latest_step().slots
                cache.get_kv_buffers(0)[0].view(-1)[slots[slots >= 0]] = metadata.positions[slots >= 0] + 1.0
        return cache

    def held(cache):
        keys = cache.get_kv_buffers(0)[0].view(-1, 4)
        return [keys[page].tolist() if page >= 0 else None for page in cache.get_batch_cache_indices([0])[0]]

    target = make_cache(page=4, kv_heads=1, size=1, mapping=mapping)
    target.load(0, through_json(filled(page=3).export(0)))
    assert held(target) == held(filled(page=4))
    with make_metadata(target, mapping=mapping).step([0], [1], num_contexts=0):
        pass
    target.check_integrity()


@pytest.mark.parametrize("cp_config", [None, {"block_size": 8}])
def test_stars_keys_cannot_leave_a_cache_that_would_describe_them_as_others(cp_config):
    model = Model(mapping=attnmux.Mapping(cp_config=cp_config))
    model.metadata = make_metadata(model.cache, mapping=attnmux.Mapping(cp_config={"block_size": 4}))
    with model.metadata.step([0], [13], num_contexts=1):
        model.run(PROMPT, [attnmux.create_attention("STAR", i, 2, 8) for i in range(2)])
    with pytest.raises(InvalidInputError, match="the same mapping as the metadata"):
        model.cache.export(0)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"layers": 2}, "it has 1 layers, and this cache has 2"),
        ({"size": 4}, r"layers\[0\].head_dim is 8, and this cache's is 4"),
        ({"dtype": torch.float16}, "dtype is 'float32'"),
        ({"max_attention_window": 4}, "window is None"),
        ({"cache_type": attnmux.CacheType.CROSS}, "cache_type"),
        ({"mapping": attnmux.Mapping(world_size=2, tp_size=2, rank=1)}, "tp_size is 1"),
        ({"mapping": attnmux.Mapping(cp_config={"block_size": 8})}, "cp_config is None"),
        ({"max_seq_len": 8}, "past max_seq_len=8"),
    ],
)
def test_another_kind_of_cache_is_refused_with_the_cause(other, cause):
    source, target = make_cache(), make_cache(**other)
    source.extend(0, 9)
    with pytest.raises(InvalidInputError, match=cause):
        target.load(0, source.export(0))
    assert 0 not in target


@pytest.mark.parametrize(
    "damage",
    [
        {"num_tokens": 2**30},
        {"num_tokens": 2**60},
        {"holes": [{"start": 2, "end": 6}]},
        {"holes": []},
        {"context_len": 4},
        {"state_ages": [0]},
        {"trusted": True},
    ],
)
def test_a_description_that_contradicts_itself_is_refused(damage):
    cache = make_cache()
    cache.extend(0, 9)
    with pytest.raises(InvalidInputError):
        cache.load(1, through_json(cache.export(0), **damage))
    assert cache.stats().used_pages == 3


def test_a_load_that_fails_leaves_no_request():
    cache = make_cache(24)
    cache.extend(0, 9)
    state = cache.export(0)
    with pytest.raises(InvalidInputError, match="rows 0 to 9 of keys"):
        cache.load(1, RequestState(state.description, lambda *piece: state.read(*piece)[:8]))
    with pytest.raises(OutOfPagesError):
        cache.load(1, through_json(state, num_tokens=2**30, num_stored=2**30))
    cache.check_integrity()
    assert cache.stats().used_pages == 3 and 1 not in cache


@pytest.mark.parametrize("change", ["extend", "rewind", "swap_out", "free"])
def test_a_lazy_state_notices_that_its_request_has_changed(change):
    cache = make_cache()
    cache.get_buffers(0).normal_()
    cache.extend(0, 9)
    eager, lazy = cache.export(0), cache.export(0, lazy=True)
    assert_same_bits(eager, lazy)
    getattr(cache, change)(*[0, 1][: 1 + (change in ("extend", "rewind"))])
    with pytest.raises(InvalidInputError, match="changed after its lazy export"):
        lazy.read("keys.0", 0, 1)
    cache.load(1, eager)


def test_a_stale_lazy_state_evicts_no_prefix():
    source, target = Model(), Model()
    source.cache.extend(0, 128)
    stale = source.cache.export(0, lazy=True)
    source.cache.free(0)
    target.prefill(0, PROMPT)
    target.cache.free(0)
    with pytest.raises(InvalidInputError, match="changed after its lazy export"):
        target.cache.load(0, stale)
    target.assert_serves(PROMPT, 12)


def test_notes_travel_if_they_are_json():
    cache = make_cache()
    cache.extend(0, 1)
    cache.core.notes(0)["offset"] = [3]
    cache.load(1, through_json(cache.export(0).with_fingerprint("model")))
    assert cache.core.notes(1) == {"offset": [3]}
    cache.core.notes(0)["picture"] = object()
    with pytest.raises(UnsupportedError, match="picture"):
        cache.export(0)


@pytest.mark.parametrize("length", [0, 11])
def test_a_request_moves_between_an_engines_own_strided_tensors(length):
    with torch.inference_mode():
        pools = [torch.randn(8, 2, 2, page, 6).transpose(2, 3) for page in (4, 2)]
    source, target = (attnmux.KVCacheManager.from_buffers([pool[:, 0]], [pool[:, 1]]) for pool in pools)
    source.extend(0, length)
    target.load(0, through_json(source.export(0)))
    assert torch.equal(pools[1][:, 1].flatten(0, 1)[:length], pools[0][:, 1].flatten(0, 1)[:length])
    assert_same_bits(target.export(0, lazy=True), source.export(0))
