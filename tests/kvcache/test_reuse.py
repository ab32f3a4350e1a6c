"""Which pages a prompt finds again, and which it must not."""

import pytest
import torch

import attnmux
from attnmux import PositionalEmbeddingParams
from tests.helpers import make_cache, make_metadata

PROMPT = list(range(13))  # three full pages, and one token to compute
DENSE, STAR = attnmux.VanillaAttention(0, 2, 8), attnmux.StarAttention(0, 2, 8)


def star(block_size):
    return attnmux.Mapping(cp_config={"cp_type": "star_attention", "block_size": block_size, "cp_anchor_size": 2})


def reusing(max_tokens=64, **options):
    return make_cache(max_tokens, enable_block_reuse=True, **options)


def feed(cache, request, count, layer=DENSE, mapping=None, num_contexts=1, **options):
    metadata = make_metadata(cache, mapping=mapping)
    with metadata.step([request], [count], num_contexts=num_contexts):
        layer(torch.randn(count, 48), None, None, metadata, **options)


def prefill(cache, request, prompt, namespace=None, **options):
    cached = cache.admit(request, prompt, namespace=namespace)
    feed(cache, request, len(prompt) - cached, **options)
    return cached


def evict(cache, count):
    stats = cache.stats()
    cache.extend("filler", 4 * (stats.free_pages - stats.idle_pages + count))
    cache.free("filler")


def test_a_hit_shares_whole_pages_and_leaves_a_token_to_compute():
    cache = reusing()
    assert prefill(cache, 0, PROMPT) == 0
    others = [PROMPT, PROMPT[:12], PROMPT[:4], [], [*PROMPT[:7], 99, *PROMPT[8:]], [99, *PROMPT[1:]], PROMPT[4:]]
    assert [cache.match_prefix(each) for each in others] == [12, 8, 0, 0, 4, 0, 0]
    assert cache.admit(1, PROMPT) == 12 == cache.num_tokens(1)
    assert cache.get_batch_cache_indices([1]) == [[0, 1, 2]]
    assert cache.stats().hit_rate == 12 / 26


def test_nothing_is_reused_unless_it_is_asked_for():
    cache = make_cache()
    prefill(cache, 0, PROMPT)
    cache.record_tokens(0, [1])
    assert cache.match_prefix(PROMPT) == cache.admit(1, PROMPT) == 0


def test_pages_are_reusable_only_after_their_step_has_committed():
    cache = reusing()
    cache.admit(0, PROMPT)
    with pytest.raises(KeyError), make_metadata(cache).step([0], [13]):
        raise KeyError
    with make_metadata(cache).step([0], [9]) as metadata:
        DENSE(torch.randn(9, 48), None, None, metadata)
        cache.record_tokens(0, [5])
        assert cache.match_prefix(PROMPT) == 0
    assert cache.match_prefix(PROMPT) == 8


def test_extend_gets_hits_but_publishes_nothing():
    cache = reusing()
    prefill(cache, 0, PROMPT[:5])
    assert cache.admit(1, PROMPT) == 4
    cache.extend(1, 4)
    feed(cache, 1, 5)
    assert cache.match_prefix(PROMPT) == 4


def test_namespaces_never_share():
    cache = reusing(256)
    namespaces = [None, "None", "1", 1, b"1", (1,), ("a", "b"), ("a,b",), (("a",), "b")]
    assert [prefill(cache, i, PROMPT, each) for i, each in enumerate(namespaces)] == [0] * 9
    assert cache.stats().used_pages == 36
    assert [cache.match_prefix(PROMPT, namespace=each) for each in namespaces] == [12] * 9


def test_a_hit_compares_the_tokens_even_if_every_hash_collides(monkeypatch):
    class Constant:
        def digest(self):
            return b"0" * 32

    cache = reusing()
    with monkeypatch.context() as patch:
        patch.setattr("hashlib.sha256", lambda _: Constant())
        prefill(cache, 0, PROMPT)
        assert cache.match_prefix([99] * 13) == 0


def test_eviction_takes_the_least_recently_used_first_and_tails_before_heads():
    cache, prompts = reusing(), [[first, *PROMPT[1:]] for first in (100, 101, 102)]
    for prompt in [*prompts, prompts[0]]:
        prefill(cache, 0, prompt)
        cache.free(0)
    left = []
    for count in (1, 1, 2, 4, 1):
        evict(cache, count)
        left.append([cache.match_prefix(prompt) for prompt in prompts])  # asking is no use
    assert left == [[12, 8, 12], [12, 4, 12], [12, 0, 8], [4, 0, 0], [0, 0, 0]]
    assert cache.stats().evictions == 9


def test_idle_pages_count_as_free_and_held_ones_are_never_evicted():
    cache = reusing()
    prefill(cache, 0, PROMPT)
    cache.free(0)
    assert (cache.stats().idle_pages, cache.get_num_free_blocks()) == (3, 16)
    cache.admit(1, PROMPT[:9])
    evict(cache, 1)
    assert cache.match_prefix(PROMPT) == 8 and cache.get_num_free_blocks() == 14


@pytest.mark.parametrize("lagging", [False, True])
def test_generated_tokens_are_reusable_once_named_and_committed(lagging):
    cache = reusing()
    prefill(cache, 0, PROMPT[:5])
    actions = [lambda: cache.record_tokens(0, PROMPT[5:]), lambda: feed(cache, 0, 8)]
    for action in actions[:: -1 if lagging else 1]:
        assert cache.match_prefix(PROMPT) == 4
        action()
    assert cache.match_prefix(PROMPT) == 12


def test_rewind_drops_recorded_ids_and_leaves_the_published_page_whole():
    cache, other = reusing(), [*PROMPT[:10], 7, 7, 7]
    prefill(cache, 0, PROMPT)
    published = cache.get_buffers(0)[2].clone()
    cache.rewind(0, 3)
    cache.record_tokens(0, other[10:])
    feed(cache, 0, 3)
    assert cache.match_prefix(PROMPT) == cache.match_prefix(other) == 12
    assert torch.equal(cache.get_buffers(0)[2], published)


@pytest.mark.parametrize("change", ["rewind", "fork", "reorder"])
def test_ids_named_ahead_are_not_trusted_after_a_change_of_course(change):
    cache = reusing()
    cache.admit(0, PROMPT)
    feed(cache, 0, 6)
    if change == "rewind":
        cache.rewind(0, 1)
    elif change == "fork":
        cache.fork(0, 1)
    else:
        cache.admit(1, [50])
        cache.reorder([0, 1], [0, 0])
    request = int(change != "rewind")
    cache.record_tokens(request, [7] * 8)
    feed(cache, request, 8)
    assert cache.match_prefix(PROMPT) == cache.match_prefix(PROMPT[:5] + [7] * 8) == 4


def test_a_trees_path_is_reusable_but_the_tree_is_not():
    cache = reusing()
    prefill(cache, 0, PROMPT[:5])
    cache.record_tokens(0, drafts := [20, 21, 22, 23, 24])
    feed(cache, 0, 5, attention_mask="custom", attention_mask_data=attnmux.tree_mask([-1, 0, 0, 1, 2], 5))
    cache.keep_path(0, 5, [0, 2, 4])
    assert cache.match_prefix(PROMPT[:5] + drafts) == 4
    assert cache.match_prefix([*PROMPT[:5], 20, 22, 24, 0]) == 8


@pytest.mark.parametrize(
    ("layer", "window"),
    [({}, 4), ({"attention_chunk_size": 8}, None), ({"pos_embd_params": PositionalEmbeddingParams("alibi")}, None)],
)
def test_a_path_is_not_reusable_where_distances_count_the_trees_other_nodes(layer, window):
    cache, options = reusing(), {"layer": attnmux.VanillaAttention(0, 2, 8, **layer), "attention_window_size": window}
    prefill(cache, 0, PROMPT[:5], **options)
    feed(cache, 0, 5, attention_mask="custom", attention_mask_data=attnmux.tree_mask([-1, 0, 0, 1, 2], 5), **options)
    cache.keep_path(0, 5, [0, 2, 4])
    cache.record_tokens(0, [20, 22, 24])
    assert cache.match_prefix([*PROMPT[:5], 20, 22, 24, 0]) == 4


@pytest.mark.parametrize("grow", [lambda c: c.extend(0, 13), lambda c: feed(c, 0, 13, attention_mask="full")])
def test_a_path_is_reusable_only_if_a_step_wrote_it_as_a_tree(grow):
    cache = reusing()
    cache.admit(0, PROMPT)
    grow(cache)
    cache.keep_path(0, 13, range(13))
    assert cache.match_prefix(PROMPT) == 0


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_rotation_that_follows_the_length_refuses_reuse(kind):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    rope = attnmux.RopeParams(8, scale_type=kind, max_positions=64, original_max_positions=16, **factors)
    layer = attnmux.VanillaAttention(0, 2, 8, pos_embd_params=PositionalEmbeddingParams("rope_gpt_neox", rope))
    with pytest.raises(attnmux.UnsupportedError, match=f"enable_block_reuse: {kind}"):
        prefill(reusing(), 0, PROMPT, layer=layer)


def test_a_request_that_is_swapped_in_publishes_its_pages_again():
    cache = reusing()
    prefill(cache, 0, PROMPT)
    cache.swap_out(0)
    evict(cache, 3)
    assert cache.match_prefix(PROMPT) == 0
    cache.swap_in(0)
    assert cache.match_prefix(PROMPT) == 12


def test_a_windowed_hit_needs_only_the_last_window_and_can_be_rewound():
    cache, prompt = reusing(max_attention_window=4, max_rewind_tokens=4), list(range(21))
    prefill(cache, 0, prompt, attention_window_size=4)
    evict(cache, 3)
    assert cache.admit(1, prompt) == 20
    assert cache.get_batch_cache_indices([1]) == [[-1, -1, -1, 3, 4]]
    cache.rewind(1, 4)
    assert cache.match_prefix(prompt[:17]) == 0


@pytest.mark.parametrize(
    ("assumed", "options"),
    [
        (None, {"layer": STAR, "mapping": star(4)}),
        (None, {"attention_mask": "full"}),
        (star(4), {"layer": STAR, "mapping": star(8)}),
        (star(4), {"layer": DENSE}),
        (star(4), {"layer": STAR, "num_contexts": 0}),
    ],
)
def test_pages_written_under_another_rule_are_not_published(assumed, options):
    cache = reusing(mapping=assumed)
    prefill(cache, 0, PROMPT, **options)
    assert cache.match_prefix(PROMPT) == 0


@pytest.mark.parametrize("mix_beams", [False, True])
@pytest.mark.parametrize(
    ("assumed", "layer", "mapping"), [(star(4), DENSE, None), (star(4), STAR, star(8)), (None, STAR, star(4))]
)
def test_reused_pages_are_refused_to_a_layer_with_another_rule(assumed, layer, mapping, mix_beams):
    cache = reusing(mapping=assumed)
    prefill(cache, 0, PROMPT, layer=STAR if assumed else DENSE)
    assert cache.admit(1, PROMPT) == 12
    if mix_beams:
        cache.extend(2, 12)
        cache.reorder([[1, 2]], cache_indirection=torch.zeros(1, 2, 12, dtype=torch.int32))
    with pytest.raises(attnmux.InvalidInputError, match="reused prefix"):
        feed(cache, 2 if mix_beams else 1, 1, layer, mapping)
