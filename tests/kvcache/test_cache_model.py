"""Random sequences of cache operations, against a plain list of what each request must hold.

A token's key in the first layer is a hash of the weights, its namespace and its whole prefix. Its key in the second is
a hash of what the first layer did for it and for every earlier token. So a page shows if it is served to the wrong
request, under the wrong rule, or after a layer was skipped. Its recurrent state is a hash of its first keys.
`ATTNMUX_MODEL_RUNS=2000 pytest tests/kvcache/test_cache_model.py` runs it for longer.
"""

import os
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import attnmux
from tests.helpers import make_metadata
from tests.kvcache.cache_model import LAYERS, PROMPTS, CheckedCalls, Request, Way, keys_of, seeds
from tests.kvcache.leaving_rules import ROUTES, LeavingRules
from tests.kvcache.prompt_rules import PromptRules

pytestmark = pytest.mark.usefixtures("torch_modes_restored")


class Failure(Exception):
    pass


class CacheMachine(PromptRules, LeavingRules, CheckedCalls, RuleBasedStateMachine):
    @initialize(
        reuse=st.sampled_from([True, True, False]),
        windows=st.sampled_from([(None, None), (None, None), (4, None), (3, 3), (1, 6)]),
        sinks=st.sampled_from([0, 1, 3]),
        max_rewind=st.sampled_from([0, 4]),
        page=st.sampled_from([2, 3, 4, 1]),
        tokens=st.sampled_from([48, 24]),
        state=st.sampled_from([None, None, "with checkpoints", "with checkpoints", "without"]),
        host_bytes=st.sampled_from([None, 400, 4000]),
        summaries=st.booleans(),
    )
    def build(self, reuse, windows, sinks, max_rewind, page, tokens, state, host_bytes, summaries):
        options = {
            "page_summaries": summaries,
            "max_attention_window": windows,
            "sink_token_length": sinks,
            "max_rewind_tokens": max_rewind,
        }
        self.options = {"enable_block_reuse": reuse, "host_cache_size": host_bytes if reuse else None, **options}
        self.state_shapes = [{"hash": ((), torch.int64)} if state else None]
        self.cache = self.make_cache(page, max_tokens=tokens, max_state_slots=tokens // 6 * (max_rewind + 1))
        self.states = self.cache.get_state_buffers(0)["hash"].numpy() if state else None
        self.writes_checkpoints = state == "with checkpoints"
        self.reuse, self.windows, self.sinks, self.max_rewind, self.page = reuse, windows, sinks, max_rewind, page
        self.pools = [self.cache.get_buffers(i).numpy()[..., 0, 0] for i in range(LAYERS)]
        self.metadata = make_metadata(self.cache)
        self.first_layers = {scale: attnmux.VanillaAttention(0, 1, 1, q_scaling=scale) for scale in (1.0, 2.0)}
        self.second_layer = attnmux.VanillaAttention(1, 1, 1)
        self.way = Way(windows[0])
        self.rules = [self.way, Way(windows[0], scale=2.0), Way(min(windows[0] or 5, 5)), Way(min(windows[0] or 2, 2))]
        self.requests, self.count = {}, 0
        self.abandoned = deque(maxlen=3)  # histories that requests have left, which the index may still hold
        self.published = set()  # the keys of the tokens that a committed step has written since the last reset
        self.lines_to_interrupt = None
        self.admit(np.random.default_rng(0), None, prefill=True)

    def make_cache(self, page, **sizes):
        shape = {
            "num_layers": LAYERS,
            "num_kv_heads": 1,
            "head_dim": 1,
            "tokens_per_block": page,
            "index_head_dim": [1, None],
        }
        config = attnmux.KvCacheConfig(**self.options | sizes)
        return attnmux.KVCacheManager(
            config, **shape, dtype=torch.float32, device="cpu", state_shapes=self.state_shapes
        )

    has_ready = precondition(lambda self: self.ready())
    has_room = precondition(lambda self: len(self.requests) < 6)

    @has_room
    @rule(rng=seeds, namespace=st.sampled_from([None, None, "a"]), prefill=st.sampled_from([True, True, False]))
    def admit(self, rng, namespace, prefill):
        known = [*PROMPTS, *([*request.tokens, 0] for request in self.requests.values())]
        prompt = known[rng.integers(len(known))]
        prompt = prompt[: max(len(prompt) - rng.integers(8), 1)]
        name = self.admit_prompt(prompt, namespace)
        if prefill:
            self.advance([name], [len(self.requests[name].ahead)], rng)

    def admit_prompt(self, prompt, namespace):
        promised = self.cache.match_prefix(prompt, namespace=namespace)
        name = self.add(None)
        self.call(lambda: self.cache.admit(name, prompt, namespace=namespace))
        assert self.cache.num_tokens(name) == promised
        self.start_from_hit(name, prompt, namespace)
        return name

    def start_from_hit(self, name, prompt, namespace):
        self.requests[name] = request = Request(namespace, ahead=prompt, named=len(prompt))
        cached = self.cache.num_tokens(name)
        assert cached < len(prompt) and cached % self.page == 0 and (self.reuse or not cached)
        request.append(prompt[:cached], self.way_of_hit(name, namespace, prompt[:cached]))
        request.reused, request.hit_weights = cached, self.way.weights
        assert not cached or request.keys[-1] in self.published

    def way_of_hit(self, name, namespace, tokens):
        """A rule under which all the layers, with today's weights, give the keys that a request was served."""
        ways = [each._replace(weights=self.way.weights) for each in self.rules]
        way = next((way for way in ways if self.holds(name, keys_of(namespace, tokens, way))), None)
        assert way, "the prefix index served keys that no rule gives"
        return way

    def advance(self, names, lens, rng, way=None):
        way = way or self.way
        after, keys = self.grown(names, lens, rng, way)
        if fits := self.run_step(names, lens, keys, way):
            self.requests.update(after)
            self.published.update(keys)
            if rng.random() < 0.5:
                self.record_tokens(rng, 0)
        return fits

    @has_ready
    @rule(rng=seeds, most=st.sampled_from([2, 6, 20]))
    def step(self, rng, most):
        names = self.pick(rng, 5)
        self.advance(names, rng.integers(0, most + 1, len(names)).tolist(), rng)

    @has_ready
    @rule(rng=seeds, layers=st.sampled_from([(), (0,), (1,)]))
    def skip_layers(self, rng, layers):
        names = self.pick(rng, 2)
        self.advance(names, rng.integers(1, 9, len(names)).tolist(), rng, self.way._replace(layers=layers))

    @has_ready
    @rule(rng=seeds, count=st.integers(1, 4))
    def draft_and_verify(self, rng, count):
        (name,) = self.pick(rng)
        if self.advance([name], [count], rng, self.way._replace(layers=(0,))):
            drafts = self.requests[name].tokens[-count:]
            if self.take_back(name, count):
                self.requests[name].ahead = drafts
                self.advance([name], [count], rng)

    @has_ready
    @rule(rng=seeds, count=st.integers(1, 4))
    def draft_without_the_recurrent_layer(self, rng, count):
        (name,) = self.pick(rng)
        if self.states is None or not self.cache.can_step([name], [count]):
            return
        after, _ = self.grown([name], [count], rng, self.way._replace(layers=()))
        with self.metadata.step([name], [count]):
            pass
        self.requests.update(after)
        with pytest.raises(attnmux.InvalidInputError, match="no recurrent state"), self.metadata.step([name], [0]):
            self.write_states([], [0])
        if not self.take_back(name, count):
            self.drop(name)

    @has_ready
    @rule(rng=seeds, count=st.integers(1, 6))
    def keep_causal_drafts(self, rng, count):
        (name,) = self.pick(rng)
        if self.advance([name], [count], rng):
            self.accept(name, count, (rng.random(count) < 0.6).nonzero()[0].tolist())

    @rule(index=st.integers(0, 3))
    def change_rule(self, index):
        self.way = self.rules[index]._replace(weights=self.way.weights)

    @rule()
    def load_weights(self):
        self.way = self.way._replace(weights=self.way.weights + 1)
        self.call(self.cache.reset_prefix_cache)
        self.published.clear()
        assert self.cache.stats().idle_pages == 0

    @rule(rng=seeds, most=st.sampled_from([30, 100, 300]))
    def interrupt_the_next_call(self, rng, most):
        self.lines_to_interrupt = int(rng.integers(most))

    @rule(rng=seeds)
    def serve_prompts(self, rng):
        """Two short-lived requests that start together, with a change before each of their chunks."""
        names = [self.admit_prompt(PROMPTS[rng.integers(2)], None) for _ in range(2)]
        for name in rng.permutation(names * 2).tolist():
            event = rng.choice(["none", "rule", "skip", "weights", "interrupt"], p=[0.4, 0.25, 0.1, 0.1, 0.15])
            if event == "rule":
                self.change_rule(rng.integers(len(self.rules)))
            elif event == "weights":
                self.load_weights()
            elif event == "interrupt":
                self.interrupt_the_next_call(rng, 300)
            way = self.way._replace(layers=(0,)) if event == "skip" else self.way
            self.advance([name], [min(int(rng.integers(1, 13)), len(self.requests[name].ahead))], rng, way)
        self.every_hit_is_right()
        for name in names:
            self.drop(name)

    @rule(rng=seeds)
    def serve_a_draft(self, rng):
        """A short-lived request whose drafts are all named, so that a wrong page would be published."""
        name = self.admit_prompt(PROMPTS[2][: rng.integers(6, 14)], f"one of many {self.count}")
        count = len(self.requests[name].ahead)
        if self.advance([name], [count], rng):
            if rng.random() < 0.5:
                self.interrupt_the_next_call(rng, 200)
            self.accept(name, count, (rng.random(count) < 0.7).nonzero()[0].tolist())
            self.every_hit_is_right()
        self.drop(name)

    @has_room
    @rule(rng=seeds)
    def step_without_admission(self, rng):
        request = Request("never admitted", admitted=False)
        request.append(request.next_tokens(count := int(rng.integers(1, 9)), rng), self.way)
        if self.run_step([self.count + 1], [count], request.keys, self.way):
            self.add(request)

    @has_ready
    @rule(rng=seeds)
    def failed_step(self, rng):
        self.fail([*self.pick(rng, 5), "new"], rng)

    def fail(self, names, rng):
        lens, before = rng.integers(0, 5, len(names)).tolist(), self.snapshot()
        with pytest.raises(Failure if self.cache.can_step(names, lens) else attnmux.OutOfPagesError):  # noqa: SIM117
            with self.metadata.step(names, lens):
                self.is_refused(names, self.way, lambda: self.write([(-7, -7)] * sum(lens), self.metadata, self.way))
                if self.states is not None:
                    self.write_states([(-7, -7)] * sum(lens), lens)
                raise Failure
        assert self.snapshot() == before and "new" not in self.cache

    @precondition(lambda self: self.ready() and self.states is None)
    @rule(rng=seeds, count=st.integers(1, 5))
    def extend(self, rng, count):
        (name,) = self.pick(rng)
        params = attnmux.KVCacheParams(True, [len(self.requests[name].tokens)])
        if self.attempt(lambda: self.cache.extend(name, count)):
            metadata = make_metadata(self.cache, seq_lens=[count], request_ids=[name], kv_cache_params=params)
            metadata.prepare()
            after, keys = self.grown([name], [count], rng, self.way)
            if self.is_refused([name], self.way, lambda: self.write(keys, metadata, self.way)):
                self.drop(name)
            else:
                self.requests.update(after)

    @precondition(lambda self: self.requests)
    @rule(rng=seeds, lead=st.integers(-2, 3))
    def record_tokens(self, rng, lead):
        for name, request in self.requests.items():
            if request.admitted and rng.random() < 0.7:
                request.ahead = request.next_tokens(max(lead, len(request.ahead)), rng)
                ids = (request.tokens + request.ahead)[request.named : max(len(request.tokens) + lead, 0)]
                self.cache.record_tokens(name, ids)
                request.named += len(ids)

    @precondition(lambda self: self.ready() and len(self.requests) < 7)
    @rule(rng=seeds)
    def fork(self, rng):
        (name,) = self.pick(rng)
        free = self.cache.get_num_free_blocks()
        child = self.add(self.requests[name].fork())
        self.call(lambda: self.cache.fork(name, child))
        assert self.cache.get_num_free_blocks() == free
        if rng.random() < 0.5:  # two holders of one page, with unequal parts of it
            self.take_back(child, min(1, len(self.requests[child].tokens)))
            self.fail([name, child], rng)

    @has_ready
    @rule(rng=seeds)
    def reorder_by_parents(self, rng):
        names = self.pick(rng, 4)
        parents = rng.integers(0, len(names), len(names)).tolist()
        self.call(lambda: self.cache.reorder(names, parents), lambda: (self.outline(), self.snapshot()))
        chosen = zip(names, [names[parent] for parent in parents], strict=True)
        self.requests.update({name: self.requests[parent].fork() for name, parent in chosen if name != parent})

    @precondition(lambda self: self.ready() and len(self.requests) < 7 and self.states is None)
    @rule(rng=seeds, stickiness=st.sampled_from([1, 3, 100]))
    def reorder_by_indirection(self, rng, stickiness):
        (name,) = self.pick(rng)
        self.cache.fork(name, twin := self.add(self.requests[name].fork()))
        self.advance([name, twin], [int(rng.integers(6))] * 2, rng)
        length = len(self.requests[name].tokens)
        names = [each for each in self.ready() if len(self.requests[each].tokens) == length]
        holders = rng.integers(0, len(names), (len(names), length + 1)).repeat(stickiness, 1)[:, : length + 1]
        if self.attempt(lambda: self.cache.reorder([names], cache_indirection=holders[None]), outline=self.snapshot):
            old = [self.requests[each].fork() for each in names]
            for each, row in zip(names, holders, strict=True):
                request = self.requests[each]
                request.keys = [old[beam].keys[t] for t, beam in enumerate(row[:length])]
                request.peak = max(beam.peak for beam in old)
                request.reused, request.hit_weights = max(beam.reused for beam in old), None
            self.advance(names, [self.page] * len(names), rng)

    @has_ready
    @rule(rng=seeds, most=st.sampled_from([2, 5, 100]))
    def rewind(self, rng, most):
        (name,) = self.pick(rng)
        count = int(rng.integers(min(most, len(self.requests[name].tokens)) + 1))
        self.take_back(name, count)
        if rng.random() < 0.5:
            self.advance([name], [count + self.page], rng)

    def take_back(self, name, count):
        self.abandoned.append((request := self.requests[name]).copy())
        done = self.attempt(lambda: self.cache.rewind(name, count), *self.refusals(request, count))
        if done and count:
            request.truncate(len(request.tokens) - count)
        return done

    @has_ready
    @rule(rng=seeds, count=st.integers(1, 6), shared=st.booleans())
    def keep_path(self, rng, count, shared):
        request = self.requests[name := self.pick(rng)[0]]
        start, path = len(request.tokens), (rng.random(count) < 0.5).nonzero()[0].tolist()
        tree, kept = request.copy(), request.copy()
        tree.append(drafts := request.next_tokens(count, rng), self.way)
        kept.append([drafts[i] for i in path], self.way)
        tree.keys[start:] = [kept.keys[start + path.index(i)] if i in path else (-9, -9) for i in range(count)]
        mask = {
            "attention_mask": "custom",
            "attention_mask_data": torch.ones(count * (start + count), dtype=torch.bool),
        }
        if not self.run_step([name], [count], tree.keys[start:], self.way, **mask):
            return
        self.requests[name] = tree
        self.published.update(tree.keys[start:])
        if tree.admitted and rng.random() < 0.7:
            self.cache.record_tokens(name, ids := tree.tokens[tree.named :])
            tree.named += len(ids)
        if shared:
            self.cache.fork(name, twin := self.add(tree.fork()))
        if not self.accept(name, count, path):
            self.drop(name)
        if shared:  # a whole tree is no history to go on from
            self.contents_are_the_models()
            self.drop(twin)

    def accept(self, name, count, path):
        """The accepted drafts keep the keys that they were given, whatever they saw."""
        drafted = self.requests[name]
        self.abandoned.append(drafted)
        refusals = self.refusals(drafted, count)
        if self.states is not None and path != list(range(len(path))):
            refusals.append(attnmux.UnsupportedError)
        if not self.attempt(lambda: self.cache.keep_path(name, count, path), *refusals):
            return False
        self.requests[name] = kept = drafted.copy()
        start = len(drafted.tokens) - count
        kept.truncate(start)
        kept.tokens += [drafted.tokens[start + i] for i in path]
        kept.keys += [drafted.keys[start + i] for i in path]
        kept.named += sum(start + i < drafted.named for i in path)
        return True

    @precondition(lambda self: self.requests)
    @rule(rng=seeds)
    def free(self, rng):
        self.drop(list(self.requests)[rng.integers(len(self.requests))])

    def drop(self, name):
        self.call(lambda: self.cache.free(name))
        del self.requests[name]

    @invariant()
    def contents_are_the_models(self):
        self.cache.check_integrity()
        assert self.cache.stats().num_requests == len(self.requests)
        for name, request in self.requests.items():
            assert self.cache.num_tokens(name) == len(request.keys)
            if not request.swapped:
                assert self.holds(name, request.keys)
        for layer, (tables, free) in enumerate(zip(*self.snapshot()[:2], strict=True)):
            held = {page for pages in tables for page in pages} - {-1}
            assert len(held) + free == len(self.pools[layer])

    @invariant()
    def every_hit_is_right(self):
        """Admits what requests hold or have left, and the two spliced."""
        known = [*self.abandoned, *self.requests.values()] * self.reuse
        prompts = {(each.namespace, *each.tokens) for each in known}
        for old in list(self.abandoned)[-1:]:
            prompts |= {(old.namespace, *old.tokens, *each.tokens[len(old.tokens) :]) for each in known}
        for namespace, *tokens in sorted(prompts, key=repr):
            cached = self.cache.admit("probe", [*tokens, 0], namespace=namespace)
            self.way_of_hit("probe", namespace, tokens[:cached])
            self.cache.free("probe")

    def teardown(self):
        if hasattr(self, "requests"):
            for name in list(self.requests):
                self.drop(name)
            stats = self.cache.stats()
            assert stats.used_pages == 0 and stats.free_state_slots == stats.total_state_slots


@pytest.mark.parametrize(
    ("page", "state", "host_bytes"), [(2, None, None), (3, None, 900), (2, "with checkpoints", 4000)]
)
@pytest.mark.parametrize("windows", [(None, None), (6, None), (4, 3)])
def test_a_busy_prefix_cache(windows, page, state, host_bytes):
    """Hypothesis leaves out many rules in each run, so its requests seldom meet in the index. These always do."""
    machine, rng = CacheMachine(), np.random.default_rng(page)
    machine.build(
        reuse=True,
        windows=windows,
        sinks=0,
        max_rewind=16,
        page=page,
        tokens=96,
        state=state,
        host_bytes=host_bytes,
        summaries=page == 3,
    )
    for _ in range(40):
        machine.serve_prompts(rng)
        machine.serve_a_draft(rng)
        machine.contents_are_the_models()
    assert machine.cache.stats().hit_rate > 0.1
    for _ in range(30):
        machine.serve_together(rng)
        machine.serve_media(rng)
        if host_bytes and rng.random() < 0.3:
            machine.evict()
    assert (machine.cache.stats().restored_pages > 0) == bool(host_bytes)
    assert machine.num_caught_up > 10 and machine.hits_past_media > 3
    machine.teardown()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("windows", "state"), [((None, None), None), ((6, None), "with checkpoints")])
def test_requests_that_come_back_meet_the_host_tier(windows, state, route):
    machine, rng = CacheMachine(), np.random.default_rng(0)
    sizes = {"sinks": 1, "max_rewind": 4, "page": 2, "tokens": 96, "host_bytes": 4000}
    machine.build(reuse=True, windows=windows, state=state, summaries=True, **sizes)
    for page in [1, 2, 5] * 4:
        machine.admit(rng, None, prefill=True)
        machine.export_and_load(rng, page, lazy=page > 1, route=route)
        machine.step(rng, most=6)
        machine.contents_are_the_models()
        while machine.requests:
            machine.free(rng)
        machine.evict()
    assert machine.cache.stats().restored_pages > 0
    machine.teardown()


TestCache = CacheMachine.TestCase
TestCache.settings = settings(
    max_examples=int(os.environ.get("ATTNMUX_MODEL_RUNS", 50)),
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
