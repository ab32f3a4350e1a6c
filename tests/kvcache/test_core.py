"""What the cache offers the rest of the package: proofs that arrive late, and the pairing of two caches."""

import pytest

from attnmux import CacheType, InvalidInputError
from attnmux.kvcache.provenance import LayerWrite, Rule, StepReport
from tests.helpers import make_cache

CAUSAL = Rule(publishes=True)
PROMPT = list(range(13))
OTHER = list(range(50, 63))


class FakeProof:
    def __init__(self, holds, finished=False):
        self.holds, self.finished, self.waited = holds, finished, False

    def ready(self):
        return self.finished

    def result(self):
        self.waited |= not self.finished
        self.finished = True
        return self.holds


def step(cache, ids, count, proof=None, rule=CAUSAL):
    requests = cache.core.find(ids, known=False)
    tokens = cache.core.lengths(requests) + count
    transaction = cache.core.transaction(requests, tokens, tokens)
    transaction.begin()
    transaction.commit(StepReport([LayerWrite(0, rule, 0, len(ids))], proof=proof))


def admitted():
    cache = make_cache(enable_block_reuse=True)
    cache.admit(0, PROMPT)
    cache.admit(1, OTHER)
    step(cache, [0, 1], 5)
    return cache


def test_a_rule_publishes_only_if_it_opts_in():
    cache = admitted()
    step(cache, [0], 8, rule=Rule())
    assert cache.match_prefix(PROMPT) == 4


def test_a_rule_may_publish_prompts_but_not_decoded_tokens():
    cache, rule = admitted(), Rule(publishes=True, publishes_decode=False)
    for count in 3, 1, 4:
        step(cache, [0], count, rule=rule)
    assert cache.match_prefix(PROMPT) == 8


def test_only_a_hit_that_depends_on_a_proof_waits_for_it():
    cache, first, second = admitted(), FakeProof(True), FakeProof(True)
    step(cache, [0], 4, first)
    step(cache, [0], 4, second)
    cache.fork(0, 2)
    cache.free(0)
    assert cache.match_prefix(PROMPT[:5]) == cache.match_prefix(OTHER) == 4 and not first.waited
    assert cache.match_prefix(PROMPT[:9]) == 8 and first.waited and not second.waited
    assert cache.admit(3, PROMPT) == 12 and second.waited


@pytest.mark.parametrize("finished", [False, True])
def test_a_failed_proof_withdraws_what_depends_on_it_however_soon_it_is_known(finished):
    cache = admitted()
    step(cache, [0], 1, FakeProof(False, finished))  # It fills no page itself.
    cache.fork(0, "fork")
    step(cache, [0], 3, FakeProof(True, finished))
    step(cache, [0], 4)
    cache.free(0)
    assert cache.stats().idle_pages == 2
    assert cache.match_prefix(PROMPT) == 4 and cache.stats().idle_pages == 0
    cache.check_integrity()
    step(cache, [1], 8, FakeProof(True, finished))
    assert cache.match_prefix(OTHER) == 12


def test_a_failed_proof_stops_its_requests_and_their_forks():
    cache = make_cache(enable_block_reuse=True)
    cache.admit(0, PROMPT[:5])
    step(cache, [0], 5, FakeProof(False))
    cache.fork(0, 1)
    assert cache.match_prefix(PROMPT) == 0
    cache.swap_out(0)
    cache.swap_in(0)
    for request in (0, 1):
        cache.record_tokens(request, PROMPT[5:])
    step(cache, [0, 1], 8)
    assert cache.match_prefix(PROMPT) == 0


class TwoCaches:
    def __init__(self, ids):
        self.own, self.cross = make_cache(), make_cache(cache_type=CacheType.CROSS)
        self.cross.add_dummy_requests(ids, [6] * len(ids))
        self.step(ids)

    def step(self, ids):
        self.own.core.check_paired(self.cross.core, self.own.core.find(ids, known=False))
        step(self.own, ids, 1)
        self.own.core.pair(self.cross.core, ids)


@pytest.mark.parametrize("comes_back_by", ["step", "extend", "fork"])
def test_an_id_that_was_freed_only_in_the_self_cache_is_refused(comes_back_by):
    caches = TwoCaches([0, 1])
    caches.own.free(0)
    if comes_back_by == "extend":
        caches.own.extend(0, 1)
    elif comes_back_by == "fork":
        caches.own.fork(1, 0)
    with pytest.raises(InvalidInputError, match="request 0 was freed and used again"):
        caches.step([1, 0])
    caches.cross.free(0)
    caches.step([1, 0])
    assert 0 in caches.own


def test_forks_reorders_swaps_and_rewinds_keep_two_caches_paired():
    caches = TwoCaches([0, 1])
    for cache in (caches.own, caches.cross):
        cache.fork(0, 2)
        cache.reorder([0, 1, 2], [1, 2, 0])
        cache.swap_out(1)
        cache.swap_in(1)
    caches.step([0, 1, 2])
    caches.cross.fork(0, 3)  # a new request over the same encoder
    caches.own.reorder([0, 1], [1, 0])  # as beams may, which share an encoder
    caches.own.rewind(2, 2)
    caches.step([0, 1, 2, 3])
    assert [caches.own.num_tokens(i) for i in range(4)] == [3, 3, 1, 1]
