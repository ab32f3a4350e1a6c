"""Prompts that come together, prompts with images, and the calls by which an integration feeds them."""

import numpy as np
import pytest
import torch

import attnmux
from attnmux import InvalidInputError
from tests.helpers import make_cache, make_metadata

PROMPT = list(range(15))
SPAN = (5, 10)


class Engine:
    def __init__(self, **options):
        self.cache = make_cache(**{"enable_block_reuse": True, **options})
        self.metadata = make_metadata(self.cache)
        self.layer = attnmux.VanillaAttention(0, 2, 8)
        self.window = options.get("max_attention_window")
        self.num_computed = 0

    def attend(self, num_tokens):
        self.layer(torch.zeros(num_tokens, 48), None, None, self.metadata, attention_window_size=self.window)
        self.num_computed += num_tokens

    def step(self, lens, spans=None):
        with self.metadata.step(list(lens), list(lens.values()), bidirectional_spans=spans):
            self.attend(sum(lens.values()))

    def serve(self, prompts, chunk=100):
        for name, prompt in prompts.items():
            assert self.cache.admit(name, prompt) == 0
        while waiting := [name for name, prompt in prompts.items() if self.cache.num_tokens(name) < len(prompt)]:
            ready = self.cache.catch_up(waiting)
            self.step({name: min(len(prompts[name]) - cached, chunk) for name, cached in ready.items()})


@pytest.mark.parametrize("chunk", [100, 5, 3])
def test_eight_requests_of_one_prompt_take_eleven_pages(chunk):
    engine = Engine()
    engine.serve(dict.fromkeys(range(8), PROMPT), chunk)
    stats = engine.cache.stats()
    assert (stats.used_pages, engine.num_computed) == (11, 12 + 8 * 3)
    assert (stats.admitted_tokens, stats.reused_tokens) == (8 * 15, 7 * 12)


@pytest.mark.parametrize("window", [None, 6])
def test_nested_prompts_compute_each_part_once(window):
    engine = Engine(max_attention_window=window)
    engine.serve({i: [0] * 8 + [1 + i // 2] * 8 + [i] for i in range(4)})
    assert engine.num_computed == 8 + 2 * 8 + 4


def test_another_request_takes_over_from_one_that_leaves():
    cache = Engine().cache
    for name in range(3):
        cache.admit(name, PROMPT)
    cache.admit("adapter", PROMPT, namespace="adapter")
    assert cache.catch_up([0, 1, 2, "adapter"]) == {0: 0, "adapter": 0}
    cache.free(0)
    assert cache.catch_up([1, 2]) == {1: 0} and cache.catch_up([2]) == {2: 0}


def test_nobody_waits_without_prefix_reuse():
    engine = Engine(enable_block_reuse=False)
    engine.serve(dict.fromkeys(range(2), PROMPT))
    assert engine.num_computed == 30


def test_a_twin_takes_its_leaders_pages_and_goes_on_publishing():
    engine = Engine()
    cache, core = engine.cache, engine.cache.core
    for name, prompt in enumerate([PROMPT, PROMPT, PROMPT[:-1]]):
        cache.admit(name, prompt)
    assert core.prompt_identity(0) == core.prompt_identity(1) != core.prompt_identity(2)
    engine.step({0: 6})
    core.join_twins([0, 1], np.array([0, 0]))
    cache.free(0)
    engine.step({1: 9})
    assert cache.match_prefix(PROMPT) == 12 and core.prompt_identity(1) is None


def test_a_steps_tokens_are_named_together():
    engine = Engine()
    cache, core = engine.cache, engine.cache.core
    cache.admit(0, PROMPT[:3])
    cache.admit(1, [7] * 9)
    tokens, lens = np.array([*PROMPT[:5], 7, 7, 1]), np.array([5, 2, 1])
    assert core.count_unnamed([0, 1, "new"], tokens, lens).tolist() == [2, 0, 0]
    with pytest.raises(InvalidInputError, match="announced as 7, got a token on the device"):
        core.count_unnamed([1], np.array([-1]), np.array([1]))
    engine.step({0: 5, 1: 2, "new": 1})
    assert cache.match_prefix(PROMPT) == 0
    core.name_tokens([0, 1, "new"], np.array([3, 4, 1]), np.array([2, 0, 1]))
    assert cache.match_prefix(PROMPT) == 4


def test_prompts_share_pages_up_to_the_first_content_in_which_they_differ():
    engine = Engine()
    engine.cache.admit(0, PROMPT, contents=[(9, 14, ("dog", 2)), (5, 7, b"cat")])
    engine.step({0: 15})
    cases = {
        12: [(5, 7, b"cat"), (9, 14, ("dog", 2))],
        8: [(5, 7, b"cat"), (9, 14, ("dog", 3))],
        4: [(5, 8, b"cat"), (9, 14, ("dog", 2))],
    }
    for expected, contents in cases.items():
        assert engine.cache.match_prefix(PROMPT, contents=contents) == expected
    assert engine.cache.match_prefix(PROMPT) == 4


def test_a_hit_takes_all_of_a_span_or_none():
    engine = Engine()
    engine.cache.admit(0, PROMPT, bidirectional_spans=[SPAN])
    engine.step({0: 15}, [[SPAN]])
    for changed, expected in (14, 12), (11, 4), (9, 4):
        prompt = [99 if t == changed else t for t in PROMPT]
        assert engine.cache.match_prefix(prompt, bidirectional_spans=[SPAN]) == expected
    assert engine.cache.match_prefix(PROMPT) == 4


@pytest.mark.parametrize(("admitted", "given"), [([SPAN], []), ([], [SPAN]), ([SPAN], [(5, 9)])])
def test_a_step_with_other_spans_than_its_prompt_publishes_nothing(admitted, given):
    engine = Engine()
    engine.cache.admit(0, PROMPT, bidirectional_spans=admitted)
    engine.step({0: 4})
    engine.step({0: 11}, [given])
    assert [engine.cache.match_prefix(PROMPT, bidirectional_spans=spans) for spans in (admitted, given)] == [4, 4]


def test_a_span_is_refused_over_a_prefix_that_was_computed_without_it():
    engine = Engine()
    engine.serve({0: PROMPT})
    assert engine.cache.admit(1, PROMPT) == 12
    with pytest.raises(InvalidInputError, match="without the bidirectional span"):
        engine.step({1: 3}, [[SPAN]])
    assert engine.cache.num_tokens(1) == 12


def test_what_replaces_a_rewound_content_is_not_published():
    engine = Engine()
    image = {"contents": [(5, 10, "cat")]}
    engine.cache.admit(0, PROMPT[:10], **image)
    engine.step({0: 10})
    engine.cache.rewind(0, 1)
    engine.cache.record_tokens(0, PROMPT[9:])
    engine.step({0: 6})
    assert engine.cache.match_prefix(PROMPT, **image) == 8


@pytest.mark.parametrize("fails", [False, True])
def test_a_step_can_keep_only_its_first_tokens(fails):
    engine = Engine(max_attention_window=4)
    cache = engine.cache
    cache.admit(0, PROMPT, bidirectional_spans=[SPAN])
    with pytest.raises(InvalidInputError, match="in no step"):
        cache.core.keep_only(0, 0)
    try:
        with engine.metadata.step([0, 1], [10, 2], bidirectional_spans=[[SPAN], []]):
            engine.attend(12)
            cache.core.keep_only(0, 5)
            if fails:
                raise ZeroDivisionError
    except ZeroDivisionError:
        engine.step({0: 5})
    assert cache.num_tokens(0) == 5 and cache.get_batch_cache_indices([0]) == [[0, 1]]
    engine.step({0: 10}, [[SPAN]])
    assert cache.num_tokens(0) == 15 and cache.match_prefix(PROMPT, bidirectional_spans=[SPAN]) == 12
    cache.check_integrity()


@pytest.mark.parametrize(
    "media",
    [
        {"contents": [(0, 16, "a")]},
        {"contents": [(3, 3, "a")]},
        {"contents": [(0, 4)]},
        {"contents": [(0, 4, None)]},
        {"contents": [(0, 4, object())]},
        {"contents": 3},
        {"bidirectional_spans": [(0, 4), (3, 6)]},
        {"bidirectional_spans": [0, 4]},
    ],
)
def test_malformed_media_are_refused(media):
    cache = Engine().cache
    with pytest.raises(InvalidInputError, match=next(iter(media))):
        cache.admit(0, PROMPT, **media)
    assert 0 not in cache
