"""Recurrent state beside the pages. The model here sums its tokens' ids, so a state says which tokens it has seen."""

import itertools
from contextlib import suppress

import pytest
import torch

import attnmux
from attnmux import InvalidInputError, OutOfPagesError, UnsupportedError
from tests.helpers import make_metadata
from tests.kvcache.interrupts import Interrupt, interrupt_after

pytestmark = pytest.mark.usefixtures("torch_modes_restored")

PROMPT = [2**i for i in range(14)]
SHAPES = [None, {"sum": ((), torch.int64), "conv": ((2, 3), torch.bfloat16)}]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_cache(device="cpu", *, shapes=SHAPES, manager=None, **config):
    config = attnmux.KvCacheConfig(**{"max_tokens": 256, "enable_block_reuse": True, **config})
    shape = {"num_layers": 0, "num_kv_heads": [], "head_dim": 1, "tokens_per_block": 4, **(manager or {})}
    return attnmux.KVCacheManager(config, **shape, dtype=torch.float32, device=device, state_shapes=shapes)


def feed(cache, rows, checkpoints=True):
    """Returns each row's state after the step."""
    metadata, sums = make_metadata(cache), cache.get_state_buffers(1)["sum"]
    with metadata.step(list(rows), list(map(len, rows.values()))):
        slots = metadata.state_slots
        before = sums[slots.read]
        after = before + torch.tensor(list(map(sum, rows.values())), device=cache.device)
        sums[slots.write] = after
        for row, num_tokens, slot in slots.checkpoints() if checkpoints else []:
            sums[slot] = before[row] + sum(list(rows.values())[row][:num_tokens])
    return after.tolist()


def state_of(cache, name):
    return feed(cache, {name: []})[0]


def prefill(cache, name, prompt):
    cached = cache.admit(name, prompt)
    assert feed(cache, {name: prompt[cached:]}) == [sum(prompt)]
    return cached


@pytest.mark.parametrize("device", DEVICES)
def test_state_follows_its_request(device):
    cache = make_cache(device, max_rewind_tokens=1)
    assert cache.get_state_buffers(0) is None and cache.get_state_buffers(1)["conv"].shape[1:] == (2, 3)
    feed(cache, {"a": [1, 2]})
    cache.fork("a", "b")
    assert feed(cache, {"b": [8], "a": [4], "new": [5]}) == [11, 7, 5]
    cache.reorder(["a", "b"], [1, 0])
    cache.swap_out("a")
    feed(cache, {"other": [100, 100], "new": [100]})
    cache.swap_in("a")
    assert feed(cache, {"a": [16], "b": [16]}) == [27, 23]
    cache.rewind("a", 1)
    cache.free("new")
    assert feed(cache, {"a": [0], "new": [1]}) == [11, 1]
    cache.check_integrity()


def test_a_failed_step_leaves_the_state_as_it_was():
    cache = make_cache()
    feed(cache, {0: [3]})
    before, metadata = cache.stats(), make_metadata(cache)
    with pytest.raises(ZeroDivisionError), metadata.step([0, 1], [1, 1]):
        slots = metadata.state_slots
        cache.get_state_buffers(1)["sum"][slots.write] = -1
        raise ZeroDivisionError
    assert cache.stats() == before and feed(cache, {0: [1], 1: [1]}) == [4, 1]
    with pytest.raises(InvalidInputError, match="has ended"):
        slots.checkpoints()


def test_a_step_in_which_no_recurrent_layer_ran_publishes_nothing():
    cache = make_cache()
    cache.admit(0, PROMPT)
    with make_metadata(cache).step([0], [8]):
        pass
    assert prefill(cache, 1, PROMPT) == 0


@pytest.mark.parametrize("reuse", [False, True])
def test_a_request_whose_recurrent_layers_were_skipped_goes_on_only_after_a_rewind(reuse):
    cache = make_cache(enable_block_reuse=reuse, max_rewind_tokens=2)
    feed(cache, {"other": [777], "drafted": [1]})
    cache.free("other")
    metadata = make_metadata(cache)
    for _ in range(2):
        with metadata.step(["drafted"], [1]):
            pass
    with pytest.raises(InvalidInputError, match="row 1 has no recurrent state"):
        feed(cache, {"new": [5], "drafted": [2]})
    graph = metadata.create_cuda_graph_metadata(2)
    with pytest.raises(InvalidInputError, match="row 0 has no recurrent state"), graph.step(["drafted"], [1]):
        pass
    with pytest.raises(InvalidInputError, match="skipped the recurrent layers"):
        cache.export("drafted")
    cache.rewind("drafted", 2)
    assert feed(cache, {"drafted": [2]}) == [3] and "new" not in cache
    cache.check_integrity()


def test_slots_count_in_can_step_and_in_the_stats():
    cache = make_cache(max_state_slots=3)
    feed(cache, {0: [1], 1: [1]})
    assert (cache.stats().total_state_slots, cache.stats().free_state_slots) == (3, 1)
    assert cache.can_step([0, 1], [9, 0]) and not cache.can_step([0, 1], [1, 1])
    with pytest.raises(OutOfPagesError, match=r"slots of recurrent state: 2 needed, 1 free.*max_state_slots"):
        feed(cache, {0: [1], 2: [1]})
    assert 2 not in cache and feed(cache, {0: [1]}) == [2]


def test_a_name_that_no_export_could_hold_is_refused_at_once():
    with pytest.raises(InvalidInputError, match="must be strings"):
        make_cache(shapes=[{0: ((2,), torch.float32)}])


def test_the_default_has_room_for_a_full_batch_of_drafts():
    cache = make_cache(max_rewind_tokens=3, enable_block_reuse=False, manager={"max_batch_size": 5})
    for _ in range(3):
        sums = feed(cache, {name: [1] * 4 for name in range(5)})
    assert sums == [12] * 5 and cache.stats().total_state_slots == 40


def test_rewind_is_exact_within_its_reach_and_raises_beyond():
    cache = make_cache(max_rewind_tokens=3)
    feed(cache, {0: PROMPT[:8]})
    feed(cache, {0: PROMPT[8:10]})
    with pytest.raises(InvalidInputError, match="max_rewind_tokens is 3"):
        cache.rewind(0, 4)
    for count in 1, 2:
        cache.rewind(0, count)
        assert state_of(cache, 0) == sum(PROMPT[: cache.num_tokens(0)])
    with pytest.raises(InvalidInputError, match="not kept"):
        cache.rewind(0, 1)
    cache.rewind(0, 7)
    assert state_of(cache, 0) == 0 and cache.stats().free_state_slots == cache.stats().total_state_slots


def test_without_checkpoints_only_the_ends_of_steps_are_kept():
    cache = make_cache(max_rewind_tokens=3)
    cache.admit(0, PROMPT)
    feed(cache, {0: PROMPT[:4]}, checkpoints=False)
    feed(cache, {0: PROMPT[4:11]}, checkpoints=False)
    feed(cache, {0: PROMPT[11:]}, checkpoints=False)
    assert cache.match_prefix(PROMPT) == 4
    with pytest.raises(InvalidInputError, match="checkpoints"):
        cache.rewind(0, 2)
    cache.rewind(0, 3)
    assert state_of(cache, 0) == sum(PROMPT[:11])


def test_keep_path_keeps_only_the_first_drafts():
    cache = make_cache(max_rewind_tokens=2)
    feed(cache, {0: PROMPT[:6]})
    with pytest.raises(UnsupportedError, match="skips a draft"):
        cache.keep_path(0, 4, [0, 2])
    with pytest.raises(InvalidInputError, match="max_rewind_tokens"):
        cache.keep_path(0, 4, [0])
    cache.keep_path(0, 4, [0, 1])
    assert state_of(cache, 0) == sum(PROMPT[:4])


@pytest.mark.parametrize(("length", "reusable"), [(14, 12), (12, 8), (4, 0)])
def test_a_prompt_resumes_from_the_snapshot_at_its_last_page(length, reusable):
    cache = make_cache()
    assert prefill(cache, 0, PROMPT[:length]) == 0
    cache.free(0)
    assert prefill(cache, 1, PROMPT[:length]) == reusable
    cache.reset_prefix_cache()
    assert cache.stats().state_snapshots == 0 and prefill(cache, 2, PROMPT[:length]) == 0


def test_the_second_prompt_to_branch_off_leaves_a_snapshot_there():
    cache = make_cache()
    assert [prefill(cache, name, PROMPT[:9] + [name] * 9) for name in range(3)] == [0, 0, 8]


def test_prompts_that_come_together_get_a_snapshot_where_they_part():
    cache = make_cache()
    prompts = {name: PROMPT[:9] + [name] * 9 for name in range(3)}
    for name, prompt in prompts.items():
        cache.admit(name, prompt)
    assert cache.catch_up([0, 1, 2]) == {0: 0}
    feed(cache, {0: prompts[0]})
    assert cache.catch_up([1, 2]) == {1: 8, 2: 8}
    assert feed(cache, {name: prompts[name][8:] for name in (1, 2)}) == [sum(prompts[1]), sum(prompts[2])]


def test_requests_do_not_wait_twice_for_a_snapshot_that_nobody_writes():
    cache = make_cache()
    for name in range(3):
        cache.admit(name, PROMPT)
    assert cache.catch_up([0, 1, 2]) == {0: 0}
    feed(cache, {0: PROMPT}, checkpoints=False)
    assert cache.catch_up([1, 2]) == {1: 0, 2: 0}


def test_decoding_leaves_its_latest_snapshot_and_spares_those_of_prompts():
    cache = make_cache(max_state_slots=5)
    prefill(cache, 0, PROMPT)
    for _ in range(40):
        feed(cache, {0: [1]})
        cache.record_tokens(0, [1])
    assert prefill(cache, 1, PROMPT + [1] * 40) == 52 and cache.match_prefix(PROMPT) == 12


def test_a_hybrid_publishes_no_state_unless_its_attention_layers_ran():
    cache = make_cache(manager={"num_layers": 2, "num_kv_heads": [1, None]})
    prefill(cache, 0, PROMPT)
    assert cache.stats().state_snapshots == 0 and cache.match_prefix(PROMPT) == 0


def test_what_state_cannot_follow_is_refused():
    cache = make_cache()
    feed(cache, {0: [1], 1: [2]})
    with pytest.raises(UnsupportedError, match="grows only in step"):
        cache.extend(0, 1)
    with pytest.raises(UnsupportedError, match="by parents"):
        cache.reorder([[0, 1]], cache_indirection=[[[1], [0]]])
    ranks = attnmux.Mapping(world_size=2, cp_size=2, cp_config={"block_size": 8})
    with pytest.raises(UnsupportedError, match="cp_size"):
        make_cache(manager={"mapping": ranks})
    metadata = attnmux.AttentionMetadata(max_num_requests=1, max_num_tokens=8, kv_cache_manager=cache, mapping=ranks)
    with pytest.raises(UnsupportedError, match="cp_size"), metadata.step([2], [8], num_contexts=1, prompt_lens=[16]):
        pass
    with pytest.raises(InvalidInputError, match="CROSS"):
        make_cache(enable_block_reuse=False, manager={"cache_type": attnmux.CacheType.CROSS})
    with pytest.raises(InvalidInputError, match="max_state_slots=3 is too few"):
        make_cache(max_state_slots=3, max_rewind_tokens=2)


@pytest.mark.parametrize(
    "shapes", [{"a": ((1,), torch.int8)}, [3], [{"a": (1, 2)}], [{"a": ((0,), torch.int8)}], [{"a": ((1,), "int8")}]]
)
def test_malformed_shapes_are_refused(shapes):
    with pytest.raises(InvalidInputError, match="state_shapes"):
        make_cache(shapes=shapes)


def build():
    """Shared, published, swapped and rewindable states, and a request that can catch up."""
    cache = make_cache(max_tokens=64, max_rewind_tokens=1, max_state_slots=16)
    cache.admit("late", PROMPT[:7])
    prefill(cache, "a", PROMPT[:6])
    feed(cache, {"away": [3, 4]})
    cache.swap_out("away")
    cache.fork("a", "twin")
    cache.record_tokens("a", PROMPT[6:])
    return cache


def observe(cache):
    cache.check_integrity()
    seen = {"hit": cache.match_prefix(PROMPT), "swapped": cache.stats().num_swapped}
    for name in [name for name in ("a", "twin", "late", "away", "new") if name in cache]:
        with suppress(InvalidInputError):  # Most are not swapped out.
            cache.swap_in(name)
        seen[name] = [cache.num_tokens(name), state_of(cache, name)]
        with suppress(InvalidInputError):
            cache.rewind(name, 1)
            seen[name].append(state_of(cache, name))
        cache.free(name)
    assert cache.stats().free_state_slots == 16
    return seen


CALLS = {
    "step": lambda cache: feed(cache, {"a": PROMPT[6:], "new": [5]}),
    "free": lambda cache: cache.free("a"),
    "reorder": lambda cache: cache.reorder(["a", "late"], [1, 0]),
    "catch_up": lambda cache: cache.catch_up(["late"]),
    "rewind": lambda cache: cache.rewind("a", 1),
    "swap_out": lambda cache: cache.swap_out("a"),
    "swap_in": lambda cache: cache.swap_in("away"),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupted_call_has_happened_or_it_has_not(call):
    done = build()
    CALLS[call](done)
    outcomes = [observe(build()), observe(done)]
    assert outcomes[0] != outcomes[1]
    for num_lines in itertools.count():
        cache = build()
        with suppress(Interrupt), interrupt_after(num_lines):
            CALLS[call](cache)
            break
        assert observe(cache) in outcomes, num_lines
