"""A page is served only if every layer wrote it, for its tokens, under the rule that the reader uses.

The model has two layers, and the second one's keys come from the first one's output.
"""

import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError
from tests.helpers import make_cache, make_metadata

PROMPT = list(range(13))  # three full pages, and one token to compute
WIDTH = 16


class Model:
    def __init__(self, reuse=True, layer_indices=(0, 1), **cache):
        self.cache = make_cache(128, enable_block_reuse=reuse, **{"layers": 2, **cache})
        self.metadata = make_metadata(self.cache)
        self.layers = [attnmux.VanillaAttention(i, 2, 8) for i in layer_indices]
        generator = torch.Generator().manual_seed(0)
        self.embedding = torch.randn(100, WIDTH, generator=generator)
        self.weights = torch.randn(2, WIDTH, 3 * WIDTH, generator=generator) / 4

    def run(self, tokens, layers=None, **options):
        hidden = self.embedding[tokens]
        for layer in self.layers if layers is None else layers:
            qkv = hidden @ self.weights[min(layer.layer_idx, 1)]
            hidden = hidden + layer(qkv, None, None, self.metadata, **options)
        return hidden

    def feed(self, request, tokens, layers=None, **options):
        with self.metadata.step([request], [len(tokens)]):
            return self.run(tokens, layers, **options)

    def prefill(self, request, prompt, layers=None, **options):
        return self.feed(request, prompt[self.cache.admit(request, prompt) :], layers, **options)

    def feed_tree(self, request, tokens, parents):
        mask = attnmux.tree_mask(parents, self.cache.num_tokens(request))
        self.cache.record_tokens(request, tokens)
        self.feed(request, tokens, attention_mask="custom", attention_mask_data=mask)

    def assert_serves(self, prompt, expected, layers=None, **options):
        """So many tokens hit, and the prompt then gives what it gives without reuse."""
        assert self.cache.match_prefix(prompt) == expected
        fresh = Model(reuse=False)
        fresh.weights = self.weights
        dense = fresh.feed(0, prompt, layers, **options)
        torch.testing.assert_close(self.prefill("reader", prompt, layers, **options)[-1], dense[-1])
        self.cache.free("reader")
        self.cache.check_integrity()


def layers_with(**options):
    return [attnmux.VanillaAttention(i, 2, 8, **options) for i in range(2)]


# Layers that did not run


@pytest.mark.parametrize("ran", [[], [0], [1], [0, 0]])
def test_a_step_that_skips_a_layer_publishes_nothing(ran):
    model = Model()
    model.feed("earlier", [99] * 13)
    model.cache.free("earlier")
    model.prefill(0, PROMPT, [model.layers[i] for i in ran])
    model.cache.free(0)
    model.assert_serves(PROMPT, 0)


def test_a_step_that_catches_a_layers_error_publishes_nothing():
    model = Model()
    model.cache.admit(0, PROMPT)
    with model.metadata.step([0], [13]):
        model.run(PROMPT, model.layers[:1])
        with pytest.raises(InvalidInputError):
            model.run(PROMPT[:5], model.layers[1:])
    model.assert_serves(PROMPT, 0)


def test_tokens_after_a_skipped_layer_are_not_published_either():
    model = Model()
    model.cache.admit(0, PROMPT)
    model.feed(0, PROMPT[:5])
    model.feed(0, PROMPT[5:6], model.layers[:1])
    model.feed(0, PROMPT[6:])
    model.assert_serves(PROMPT, 4)


def test_a_layer_without_a_cache_need_not_run():
    model = Model(layer_indices=(0, 2), layers=3, kv_heads=[2, None, 2])
    model.prefill(0, PROMPT)
    assert model.cache.match_prefix(PROMPT) == 12


@pytest.mark.parametrize("phase", ["context_only", "generation_only"])
def test_only_the_rows_that_every_layer_covered_are_published(phase):
    model, other = Model(), [50, 51, 52, 53, 54]
    model.cache.admit("context", PROMPT)
    model.cache.admit("generation", other)
    model.feed("generation", other[:3])
    with model.metadata.step(["context", "generation"], [13, 1], num_contexts=1):
        model.run(PROMPT + other[3:4], model.layers[:1])
        model.run(PROMPT if phase == "context_only" else other[3:4], model.layers[1:], attention_input_type=phase)
    hits = [model.cache.match_prefix(PROMPT), model.cache.match_prefix(other)]
    assert hits == ([12, 0] if phase == "context_only" else [0, 4])


def test_the_two_phases_of_an_mla_layer_continue_each_others_pages():
    cache = make_cache(cache_type=CacheType.SELFKONLY, kv_heads=1, size=24, enable_block_reuse=True)
    metadata = make_metadata(cache)
    mla = attnmux.MLAParams(q_lora_rank=8, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8)
    context = attnmux.VanillaAttention(0, 2, 16, 2, mla_params=mla)
    generation = attnmux.VanillaAttention(0, 2, 24, 1, mla_params=mla)

    def generate(request, count):
        with metadata.step([request], [count], num_contexts=0):
            generation(torch.randn(count, 48), None, None, metadata, latent_cache=torch.randn(count, 24))

    cache.admit(0, PROMPT)
    with metadata.step([0], [6], num_contexts=1):
        q, k, v = torch.randn(6, 32), torch.randn(6, 32), torch.randn(6, 16)
        context(q, k, v, metadata, latent_cache=torch.randn(6, 24))
    generate(0, 7)
    assert cache.admit(1, PROMPT) == 12
    generate(1, 1)


def test_the_verified_page_is_served_and_not_the_drafts():
    model = Model()
    model.prefill(0, PROMPT[:5])
    for token in PROMPT[5:]:
        model.cache.record_tokens(0, [token])
        model.feed(0, [token], model.layers[:1])
    model.cache.rewind(0, 8)
    model.cache.record_tokens(0, PROMPT[5:])
    model.feed(0, PROMPT[5:])
    model.assert_serves(PROMPT, 12)


# Paths


def test_of_causal_drafts_only_the_unmoved_ones_are_published():
    model = Model()
    model.prefill(0, PROMPT[:6])
    model.cache.record_tokens(0, [20, 21, 22, 23])
    model.feed(0, [20, 21, 22, 23])
    model.cache.keep_path(0, 4, [0, 2])
    model.assert_serves([*PROMPT[:6], 20, 22, 0], 4)


def test_causal_drafts_that_stay_in_place_go_on_publishing():
    model = Model()
    model.prefill(0, PROMPT[:5])
    model.cache.record_tokens(0, [5, 6, 90, 91])
    model.feed(0, [5, 6, 90, 91])
    model.cache.keep_path(0, 4, [0, 1])
    model.cache.record_tokens(0, PROMPT[7:])
    model.feed(0, PROMPT[7:])
    model.assert_serves(PROMPT, 12)


def test_a_trees_path_is_served_with_the_tokens_that_follow_it():
    model = Model()
    model.prefill(0, PROMPT[:5])
    model.feed_tree(0, [5, 90, 6, 91, 7], [-1, 0, 0, 1, 2])
    model.cache.keep_path(0, 5, [0, 2, 4])
    model.cache.record_tokens(0, PROMPT[8:])
    model.feed(0, PROMPT[8:])
    model.assert_serves(PROMPT, 12)


def test_a_path_through_two_tree_steps_is_not_published():
    model = Model()
    model.prefill(0, PROMPT[:6])
    model.feed_tree(0, [6, 90], [-1, -1])
    model.feed_tree(0, [7], [-1])  # It sees both nodes of the first step.
    model.cache.keep_path(0, 3, [0, 2])
    model.assert_serves(PROMPT[:9], 4)


@pytest.mark.parametrize(("accepted", "expected"), [([0, 2, 3], 8), ([1, 2, 3], 4)])
def test_a_path_must_keep_the_causal_token_that_its_tree_grew_from(accepted, expected):
    model, drafts = Model(), [20, 21, 22, 23]
    model.prefill(0, PROMPT[:5] + drafts[:1])
    model.feed_tree(0, drafts[1:], [-1, -1, 1])
    model.cache.keep_path(0, 4, accepted)
    model.assert_serves([*PROMPT[:5], *(drafts[i] for i in accepted), 0], expected)


@pytest.mark.parametrize("second_layer", ["skipped", "causal"])
def test_a_path_needs_every_layer_to_have_seen_the_tree(second_layer):
    model, drafts = Model(), [5, 90, 6, 7]
    model.prefill(0, PROMPT[:5])
    model.cache.record_tokens(0, drafts)
    with model.metadata.step([0], [4]):
        mask = attnmux.tree_mask([-1, 0, 0, 2], 5)
        model.run(drafts, model.layers[:1], attention_mask="custom", attention_mask_data=mask)
        if second_layer == "causal":
            model.run(drafts, model.layers[1:])
    model.cache.keep_path(0, 4, [0, 2, 3])
    model.assert_serves(PROMPT[:9], 4)


# Rules

OTHER_RULES = {
    "window": {"attention_window_size": 3},
    "sink tokens": {"attention_window_size": 6, "layers": layers_with(sink_token_length=2)},
    "chunk": {"layers": layers_with(attention_chunk_size=8)},
    "scale": {"layers": layers_with(q_scaling=2.0)},
    "soft cap": {"layers": layers_with(logits_soft_cap=1.0)},
    "ALiBi": {"layers": layers_with(pos_embd_params=attnmux.PositionalEmbeddingParams("alibi"))},
}


@pytest.mark.parametrize("rule", OTHER_RULES)
@pytest.mark.parametrize("plain", ["writer", "reader"])
def test_a_prefix_is_refused_to_a_layer_with_another_rule(rule, plain):
    model = Model()
    writer, reader = ({}, OTHER_RULES[rule]) if plain == "writer" else (OTHER_RULES[rule], {})
    model.prefill(0, PROMPT, **writer)
    with pytest.raises(InvalidInputError, match=r"reused prefix.*namespace.*reset_prefix_cache"):
        model.prefill(1, PROMPT, **reader)
    assert model.cache.num_tokens(1) == 12
    model.assert_serves(PROMPT, 12, **writer)
    model.cache.reset_prefix_cache()
    model.assert_serves(PROMPT, 0, **reader)


@pytest.mark.parametrize("carrier", ["fork", "reorder", "swap", "extend"])
def test_a_reused_prefix_keeps_its_rule_wherever_it_goes(carrier):
    model = Model()
    cache = model.cache
    model.prefill(0, PROMPT, attention_window_size=3)
    cache.admit(1, PROMPT)
    request = 2 if carrier in ("fork", "reorder") else 1
    if carrier == "fork":
        cache.fork(1, 2)
    elif carrier == "reorder":
        cache.extend(2, 1)
        cache.reorder([1, 2], [0, 0])
    elif carrier == "swap":
        cache.swap_out(1)
        cache.swap_in(1)
    with pytest.raises(InvalidInputError, match="reused prefix"):
        if carrier == "extend":
            cache.extend(1, 1)
            prepare(model, 1, cached=12, count=1)
            model.run([12])
        else:
            model.feed(request, [12])


def prepare(model, request, cached, count):
    model.metadata.request_ids, model.metadata.seq_lens = [request], [count]
    model.metadata.kv_cache_params = attnmux.KVCacheParams(True, [cached])
    model.metadata.prepare()


@pytest.mark.parametrize("wide", [{"attention_window_size": 12}, {"layers": layers_with(attention_chunk_size=12)}])
def test_a_difference_that_hides_nothing_of_the_prefix_is_no_difference(wide):
    model, longer = Model(), list(range(21))
    model.prefill(0, PROMPT)
    model.assert_serves(longer, 12, **wide)
    model.assert_serves(longer, 20, **wide)  # three pages of one rule, and two of the other
    model.assert_serves(PROMPT, 12)
    with pytest.raises(InvalidInputError, match="reused prefix of 20 tokens"):
        model.prefill(1, longer)


def test_a_hit_ends_where_the_provenance_changes():
    model = Model()
    for request in ("short", "long"):  # Neither gets a hit, and the first to finish gets the first page's place.
        model.cache.admit(request, PROMPT)
    model.feed("short", PROMPT[:5], attention_window_size=3)
    model.feed("long", PROMPT)
    model.assert_serves(PROMPT, 4, attention_window_size=3)


def test_a_tree_may_follow_a_reused_prefix():
    model = Model()
    model.prefill(0, PROMPT[:5])
    model.cache.admit(1, PROMPT[:5])
    model.cache.record_tokens(1, [90, 5, 6, 7])
    mask = attnmux.tree_mask([-1, 0, 0, 2, 3], 4)
    model.feed(1, [4, 90, 5, 6, 7], attention_mask="custom", attention_mask_data=mask)
    model.cache.keep_path(1, 5, [0, 2, 3, 4])
    model.assert_serves(PROMPT[:9], 8)


def test_a_request_may_change_its_rule_after_its_first_step_but_then_stops_publishing():
    model, fresh = Model(), Model(reuse=False)
    model.prefill(0, PROMPT[:5])
    results = []
    for each in (model, fresh):
        each.prefill(1, PROMPT[:9])
        each.cache.record_tokens(1, PROMPT[9:])
        results.append(each.feed(1, PROMPT[9:], attention_window_size=3))
    torch.testing.assert_close(*results)
    model.assert_serves(PROMPT, 8)


def test_a_page_that_two_rules_wrote_is_not_published():
    model = Model()
    model.cache.admit(0, PROMPT)
    model.feed(0, PROMPT[:3], attention_window_size=2)
    model.feed(0, PROMPT[3:])
    model.assert_serves(PROMPT, 0)


def test_a_layer_that_ran_under_two_rules_publishes_nothing():
    model = Model()
    model.cache.admit(0, PROMPT)
    with model.metadata.step([0], [13]):
        model.run(PROMPT, attention_window_size=3)
        model.run(PROMPT, model.layers[:1])
    model.assert_serves(PROMPT, 0)


def test_prepare_inside_a_step_remembers_the_layers_that_have_run():
    model = Model()
    model.cache.admit(0, PROMPT)
    with model.metadata.step([0], [13]):
        model.run(PROMPT, model.layers[:1], attention_mask="full")
        model.metadata.prepare()
        model.run(PROMPT, model.layers[1:])
    model.assert_serves(PROMPT, 0)


def test_tokens_that_an_explicit_prepare_overwrote_are_not_published():
    model = Model()
    model.prefill(0, PROMPT[:7])
    prepare(model, 0, cached=5, count=2)
    model.run([90, 91])
    model.cache.record_tokens(0, PROMPT[7:])
    model.feed(0, PROMPT[7:])
    model.assert_serves(PROMPT, 4)


def second_metadata(model, request, cached, count, own_tables):
    tables = model.cache.get_batch_cache_indices([request]) if own_tables else None
    params = attnmux.KVCacheParams(True, [cached], tables)
    metadata = make_metadata(model.cache, request_ids=[request], seq_lens=[count], kv_cache_params=params)
    metadata.prepare()
    return metadata


def spoil(model, metadata, count):
    model.layers[1](torch.randn(count, 3 * WIDTH), None, None, metadata)


@pytest.mark.parametrize("own_tables", [False, True])
def test_a_step_whose_tokens_another_metadata_overwrote_publishes_nothing(own_tables):
    model = Model()
    model.cache.admit(0, PROMPT)
    with model.metadata.step([0], [13]):
        model.run(PROMPT)
        spoil(model, second_metadata(model, 0, 0, 13, own_tables), 13)
    model.assert_serves(PROMPT, 0)


@pytest.mark.parametrize(("cached", "expected"), [(5, 4), (7, 12)])
def test_the_callers_tables_stop_a_request_only_if_they_overwrite_its_tokens(cached, expected):
    model = Model()
    model.prefill(0, PROMPT[:7])
    spoil(model, second_metadata(model, 0, cached, 1, own_tables=True), 1)
    model.cache.record_tokens(0, PROMPT[7:])
    model.feed(0, PROMPT[7:])
    model.assert_serves(PROMPT, expected)


@pytest.mark.parametrize(("page", "expected"), [(0, 0), (20, 12)])
def test_a_warm_up_on_made_up_tables_leaves_no_spoilt_page_in_the_index(page, expected):
    model = Model()
    model.prefill(0, PROMPT)
    model.cache.free(0)
    metadata = make_metadata(model.cache, seq_lens=[1], kv_cache_params=attnmux.KVCacheParams(True, [0], [[page]]))
    metadata.prepare()
    spoil(model, metadata, 1)
    model.assert_serves(PROMPT, expected)


@pytest.mark.parametrize("encoder_first", [False, True])
@pytest.mark.parametrize(
    ("namespace", "encoder_len", "expected"), [(None, 5, 0), ("this source", 5, 12), (None, 0, 12)]
)
def test_a_decoder_that_saw_an_encoder_publishes_only_in_a_namespace(namespace, encoder_len, expected, encoder_first):
    model = Model()
    model.metadata.cross = make_metadata(make_cache(cache_type=CacheType.CROSS))
    if encoder_first:
        model.metadata.cross.kv_cache_manager.extend(0, encoder_len)
    model.cache.admit(0, PROMPT, namespace=namespace)
    with model.metadata.step([0], [13], seq_lens_kv=None if encoder_first else [encoder_len]):
        model.run(PROMPT)
    assert model.cache.match_prefix(PROMPT, namespace=namespace) == expected


# Resets


def test_a_reset_frees_the_idle_pages_and_keeps_the_held_ones():
    model = Model()
    model.prefill(0, PROMPT)
    model.cache.free(0)
    model.cache.admit(1, PROMPT[:5])
    model.cache.reset_prefix_cache()
    stats = model.cache.stats()
    assert (stats.used_pages, stats.idle_pages, stats.free_pages, stats.evictions) == (1, 0, 31, 0)
    torch.testing.assert_close(model.feed(1, PROMPT[4:]), Model(reuse=False).feed(0, PROMPT)[4:])
    model.weights = model.weights.flip(0)
    model.assert_serves(PROMPT, 0)
    model.assert_serves(PROMPT, 12)


@pytest.mark.parametrize("state", ["ready", "swapped", "forked later", "inside a step", "unnamed"])
def test_a_request_in_flight_publishes_nothing_after_a_reset(state):
    model = Model()
    cache, request = model.cache, 0
    model.prefill(0, PROMPT[:5])
    if state == "swapped":
        cache.swap_out(0)
    with model.metadata.step([0] if state == "inside a step" else ["other"], [4]):
        model.run(PROMPT[5:9])
        cache.reset_prefix_cache()
    if state == "swapped":
        cache.swap_in(0)
    elif state == "forked later":
        cache.fork(0, request := 1)
    if state != "unnamed":
        cache.record_tokens(request, PROMPT[5:])
    model.feed(request, PROMPT[cache.num_tokens(request) :])
    if state == "unnamed":
        cache.record_tokens(request, PROMPT[5:])
    model.assert_serves(PROMPT, 0)
