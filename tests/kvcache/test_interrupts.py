"""An exception at each line of each call in turn. The call has then happened or it hasn't, and the cache works on."""

import itertools
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch

from attnmux import InvalidInputError
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.provenance import LayerWrite, Rule, ShardReport, StepReport
from tests.helpers import make_cache
from tests.kvcache.interrupts import Interrupt, interrupt_after

pytestmark = pytest.mark.usefixtures("torch_modes_restored")

CAUSAL, TREE = Rule(publishes=True), Rule(mask="custom", publishes_paths=True)
PAGE = 2
PROMPT = list(range(12))
OTHER = list(range(50, 57))
NAMES = ["a", "twin", "b", "tree", "tree twin", "away", "new"]
SHARD = ShardReport(context_lens=np.array([9]), anchor_lens=np.array([2]), stores_tail=True)


class Failed:
    def ready(self):
        return False

    def result(self):
        return False


def transaction_for(cache, ids, lens):
    requests = cache.core.find(ids, known=False)
    tokens = cache.core.lengths(requests) + lens
    return cache.core.transaction(requests, tokens, tokens)


def step(cache, ids, lens, rule=CAUSAL, keep=True, keep_only=None, **report):
    transaction = transaction_for(cache, ids, lens)
    try:
        try:
            transaction.begin()
            if keep_only is not None:
                cache.core.keep_only(ids[0], keep_only)
            if keep:
                transaction.commit(StepReport([LayerWrite(i, rule, 0, len(ids)) for i in range(2)], **report))
        finally:
            transaction.rollback()
    finally:
        transaction.rollback()


def build():
    """Two layer groups, with shared, published, idle, unproven and swapped pages, and an unfinished tree."""
    options = {"max_attention_window": [4, None], "max_rewind_tokens": 4, "enable_block_reuse": True}
    cache = make_cache(64, page=PAGE, layers=2, kv_heads=1, size=1, **options)
    for layer in range(2):
        cache.get_buffers(layer).copy_(torch.arange(128).view(32, 2, PAGE, 1, 1))
    for name, prompt in {"a": PROMPT[:5], "b": OTHER[:5], "away": [70] * 3, "tree": [80] * 2}.items():
        cache.admit(name, prompt)
    step(cache, ["a", "away", "tree"], [5, 3, 2])
    step(cache, ["b"], [5], proof=Failed())
    cache.record_tokens("tree", [81, 82, 83, 84])
    step(cache, ["tree"], [4], TREE)
    cache.fork("tree", "tree twin")
    cache.fork("a", "twin")
    cache.record_tokens("a", PROMPT[5:])
    cache.swap_out("away")
    return cache


def observe(cache):
    """Each request's length and first keys, and the hits. It leaves out the numbers of pages."""
    cache.check_integrity()
    stats = cache.stats()
    seen = {"counts": (stats.num_swapped, stats.admitted_tokens, stats.reused_tokens)}
    seen["hits"] = [cache.match_prefix(prompt) for prompt in (PROMPT, [80, 80, 81, 83, 84], [70] * 3)]
    for name in NAMES:
        if name in cache:
            with suppress(InvalidInputError):  # Most are not swapped out.
                cache.swap_in(name)
            seen[name] = cache.num_tokens(name), keys(cache, name, NUM_KEYS.get(name))
    return seen


def keys(cache, name, count=None):
    found = []
    for layer in range(2):
        pages = np.array(cache.get_batch_cache_indices([name], layer)[0], int)
        values = cache.get_buffers(layer).numpy()[pages, 0].reshape(-1, PAGE)
        values[pages < 0] = -1
        found.append(values.ravel()[: cache.num_tokens(name)][:count].tolist())
    return found


def use_up(cache):
    """Frees every request, and then takes every page."""
    for name in NAMES:
        if name in cache:
            cache.free(name)
    cache.extend("all", 64)
    assert sorted(cache.get_batch_cache_indices(["all"], 1)[0]) == list(range(32))
    cache.check_integrity()


def name_late(cache):
    cache.record_tokens("twin", PROMPT[5:9])


CALLS = {
    "commit": lambda cache: step(cache, ["a", "twin", "new"], [6, 1, 3]),
    "commit across ranks": lambda cache: step(cache, ["b"], [1], shard=SHARD),
    "commit in part": lambda cache: step(cache, ["a"], [6], keep_only=9),
    "rollback": lambda cache: step(cache, ["a", "twin", "new"], [6, 1, 3], keep=False),
    "extend": lambda cache: cache.add_dummy_requests(["twin", "new"], [30, 1]),
    "free": lambda cache: cache.free("a"),
    "free a swapped request": lambda cache: cache.free("away"),
    "fork": lambda cache: cache.fork("a", "new"),
    "admit": lambda cache: cache.admit("new", PROMPT),
    "admit with media": lambda cache: cache.admit("new", PROMPT, contents=[(5, 7, 0)], bidirectional_spans=[(3, 7)]),
    "join_twins": lambda cache: cache.core.join_twins(["a", "new"], np.array([0, 0])),
    "rewind": lambda cache: cache.rewind("a", 3),
    "keep_path": lambda cache: cache.keep_path("tree", 4, [0, 2, 3]),
    "reorder": lambda cache: cache.reorder(["a", "b"], [1, 0]),
    "gather": lambda cache: cache.reorder([["a", "b"]], cache_indirection=[[[0, 1, 1, 1, 0], [1, 1, 0, 0, 0]]]),
    "swap_out": lambda cache: cache.swap_out("a"),
    "swap_in": lambda cache: cache.swap_in("away"),
    "record_tokens": name_late,
    "reset_prefix_cache": lambda cache: cache.reset_prefix_cache(),
}
# No layer writes the tokens that these calls add, so only the older keys can be compared.
NUM_KEYS = {"a": 5, "twin": 5, "b": 5, "new": 0}


def prepared(call):
    cache = build()
    if call == "record_tokens":
        step(cache, ["twin"], [4])
    elif call == "join_twins":
        cache.admit("new", PROMPT)
    return cache


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupted_call_has_happened_or_it_has_not(call):
    done = prepared(call)
    CALLS[call](done)
    outcomes = [observe(prepared(call)), observe(done)]
    for num_lines in itertools.count():
        cache = prepared(call)
        with suppress(Interrupt), interrupt_after(num_lines):
            CALLS[call](cache)
            break
        assert observe(cache) in outcomes, num_lines
        use_up(cache)
    assert num_lines > 20


def test_an_interrupt_cannot_make_a_failed_proof_be_forgotten():
    for num_lines in itertools.count():
        cache = build()
        with suppress(Interrupt), interrupt_after(num_lines):
            cache.match_prefix(OTHER)
            break
        assert cache.match_prefix(OTHER) == 0 and cache.match_prefix(PROMPT) == 4
        use_up(cache)


def test_a_transaction_knows_whether_an_interrupted_commit_happened():
    answers = set()
    for num_lines in itertools.count():
        cache = make_cache()
        transaction = transaction_for(cache, [0], [5])
        transaction.begin()
        with suppress(Interrupt), interrupt_after(num_lines):
            transaction.commit(StepReport())
            break
        transaction.rollback()
        assert transaction.committed == (0 in cache)
        answers.add(transaction.committed)
    assert answers == {False, True}


def test_an_interrupt_leaves_another_open_step_whole():
    for num_lines in itertools.count(step=3):
        cache = build()
        transaction = transaction_for(cache, ["twin"], [3])  # It holds the page that it has copied, for a rollback.
        before = keys(cache, "twin")
        transaction.begin()
        with suppress(Interrupt), interrupt_after(num_lines):
            cache.free("a")
            break
        transaction.rollback()
        cache.check_integrity()
        assert keys(cache, "twin") == before


def test_a_second_interrupt_during_the_repair_leaves_it_to_the_next_call(monkeypatch):
    def interrupt(*_):
        raise Interrupt

    cache = build()
    with monkeypatch.context() as patch, pytest.raises(Interrupt):
        patch.setattr(Ledger, "truncate", interrupt)
        cache.rewind("a", 3)
    assert cache.num_tokens("a") == 2
    use_up(cache)


def test_the_ledger_and_its_tables_survive_an_interrupt_while_they_grow():
    for num_lines in itertools.count(step=2):
        cache = make_cache(1024, page=1, kv_heads=1, size=1)
        cache.add_dummy_requests(range(63), [1] * 63)
        with suppress(Interrupt), interrupt_after(num_lines):
            cache.add_dummy_requests([5, "new"], [20, 1])
            break
        cache.add_dummy_requests(range(100, 170), [2] * 70)
        cache.check_integrity()
        assert cache.get_batch_cache_indices([5])[0][0] == 5


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_real_signals():
    def interrupt(*_):
        raise Interrupt

    rng = np.random.default_rng(0)
    earlier = signal.signal(signal.SIGALRM, interrupt)
    try:
        for _ in range(200):
            cache = build()
            with suppress(Interrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1.5e-3))
                for call in ("rollback", "keep_path", "gather", "commit", "reorder", "swap_in", "rewind", "free"):
                    CALLS[call](cache)
                signal.setitimer(signal.ITIMER_REAL, 0)
            cache.check_integrity()
            use_up(cache)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
