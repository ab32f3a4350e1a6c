"""What each request of the cache's state machine must hold, and the checked calls that its rules are made of."""

import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

import attnmux
from attnmux.kvcache.states import ZERO_SLOT
from tests.kvcache.interrupts import Interrupt, interrupt_after

LAYERS = 2
PROMPTS = ([0] * 14, [0] * 6 + [1] * 8, [1, 0] * 7)  # few, so that prefixes meet
seeds = st.integers(0, 2**16).map(np.random.default_rng)


def key_after(*inputs):
    return zlib.crc32(repr(inputs).encode()) % 2**22 + 1  # exact in float32


def state_after(state, keys):
    """The machine's recurrent layer folds in each token's first key."""
    for key in keys:
        state = key_after(int(state), key[0])
    return state


class Way(NamedTuple):
    """How a step runs the model. The window and the scale are the first layer's rule."""

    window: int | None
    scale: float = 1.0
    weights: int = 0
    layers: tuple[int, ...] = (0, 1)


@dataclass
class Request:
    namespace: str | None
    admitted: bool = True
    tokens: list[int] = field(default_factory=list)
    keys: list[tuple] = field(default_factory=list)  # in each layer, or None where that layer was skipped
    ahead: list[int] = field(default_factory=list)  # named, but not yet fed
    named: int = 0
    peak: int = 0  # the greatest length at which a window may have released pages
    swapped: bool = False
    reused: int = 0
    hit_weights: int | None = 0  # with which the reused tokens were computed; None after a load or a trade of tokens

    def append(self, tokens, way):
        for token in tokens:
            before = self.keys[-1] if self.keys else (self.namespace, None)
            first = key_after(before[0], int(token), way.weights)
            seen = min(way.window or 10**6, len(self.keys) + 1)
            keys = first, key_after(before[1], first, seen, way.scale)
            self.keys.append(tuple(key if layer in way.layers else None for layer, key in enumerate(keys)))
            self.tokens.append(token)
        self.ahead, self.peak = self.ahead[len(tokens) :], max(self.peak, len(self.tokens))

    def may_continue(self, way):
        """Whether a step may go on from here. Straight after a hit, it must be one that would give the same keys.

        None means that the cache may decide either way.
        """
        if not 0 < len(self.tokens) <= self.reused:
            return True
        if self.hit_weights is None:
            return None
        return keys_of(self.namespace, self.tokens, way._replace(weights=self.hit_weights, layers=(0, 1))) == self.keys

    def truncate(self, length):
        del self.tokens[length:], self.keys[length:]
        self.ahead, self.named = [], min(self.named, length)
        self.reused = min(self.reused, length)

    def copy(self):
        return replace(self, tokens=self.tokens[:], keys=self.keys[:], ahead=self.ahead[:])

    def fork(self):
        child = self.copy()
        child.truncate(len(child.tokens))
        return child

    def next_tokens(self, count, rng):
        return (self.ahead + (rng.random(count) < 0.3).astype(int).tolist())[:count]


def keys_of(namespace, tokens, way):
    request = Request(namespace)
    request.append(tokens, way)
    return request.keys


class CheckedCalls:
    """Calls on the machine's `cache`, which may be interrupted or refused, compared with its `requests`."""

    def ready(self):
        return [name for name, request in self.requests.items() if not request.swapped]

    def pick(self, rng, most=1):
        names = self.ready()
        return [names[i] for i in rng.permutation(len(names))[: rng.integers(1, most + 1)]]

    def add(self, request):
        self.count += 1
        self.requests[self.count] = request
        return self.count

    def snapshot(self):
        tables = [self.cache.get_batch_cache_indices(self.ready(), layer) for layer in range(LAYERS)]
        free_pages = [self.cache.get_num_free_blocks(layer) for layer in range(LAYERS)]
        return tables, free_pages, self.cache.stats().free_state_slots

    def outline(self):
        """What shows whether an interrupted call has happened."""
        lengths = {
            name: self.cache.num_tokens(name) for name in [*range(self.count + 2), "filler"] if name in self.cache
        }
        return lengths, self.cache.stats().num_swapped

    def call(self, action, outline=None):
        """Runs an action, interrupted if that is due. One that has then not happened is run again."""
        num_lines, self.lines_to_interrupt = self.lines_to_interrupt, None
        if num_lines is not None:
            outline = outline or self.outline
            before = outline()
            with suppress(Interrupt), interrupt_after(num_lines):
                action()
                return
            self.cache.check_integrity()
            if outline() != before:
                return
        action()

    def attempt(self, action, *errors, outline=None):
        """Whether the action worked. If not, it must have changed nothing."""
        before = self.snapshot(), self.cache.stats()
        try:
            self.call(action, outline)
        except (attnmux.OutOfPagesError, *errors) as error:
            assert not isinstance(error, attnmux.OutOfPagesError) or error.needed > error.free
            assert (self.snapshot(), self.cache.stats()) == before
            return False
        return True

    def write(self, keys, metadata, way, **options):
        calls = [(self.first_layers[way.scale], way.window), (self.second_layer, self.windows[1])]
        index_keys = self.cache.get_index_buffers(0).view(-1, 1)
        for i in way.layers:
            layer, window = calls[i]
            k = torch.tensor([key[i] for key in keys], dtype=torch.float32).view(-1, 1)
            layer(k * 0, k, -k, metadata, attention_window_size=window, **options)
            if i == 0:  # It has an indexer.
                index_keys[metadata.core.latest_step().slots[0]] = 2 * k

    def write_states(self, keys, lens):
        """Like a real layer, it reads each row's state only after the earlier rows have written theirs."""
        slots = self.metadata.state_slots
        checkpoints = slots.checkpoints() if self.writes_checkpoints else []
        for row, count in enumerate(lens):
            new_keys, keys = keys[:count], keys[count:]
            state = self.states[slots.read[row]]
            self.states[slots.write[row]] = state_after(state, new_keys)
            for checkpoint in checkpoints:
                if checkpoint.row == row:
                    assert 0 < checkpoint.num_tokens < count
                    self.states[checkpoint.slot] = state_after(state, new_keys[: checkpoint.num_tokens])

    def grown(self, names, lens, rng, way):
        after, keys = {}, []
        for name, count in zip(names, lens, strict=True):
            after[name] = request = self.requests[name].copy()
            request.append(request.next_tokens(count, rng), way)
            keys += request.keys[len(request.keys) - count :]
        return after, keys

    def is_refused(self, names, way, run):
        """Runs layers, which must be refused exactly if they would continue a prefix that another rule wrote."""
        verdicts = [self.requests[name].may_continue(way) for name in names if name in self.requests]
        try:
            run()
        except attnmux.InvalidInputError as error:
            assert ("reused prefix" in str(error) or "was loaded" in str(error)) and not all(verdicts)
            return True
        assert False not in verdicts or 0 not in way.layers
        return False

    def run_step(self, names, lens, keys, way, spans=None, **options):
        def step():
            with self.metadata.step(names, lens, bidirectional_spans=spans):
                self.write(keys, self.metadata, way, **options)
                if self.states is not None:
                    self.write_states(keys, lens)

        if not self.cache.can_step(names, lens):
            assert not self.attempt(step)
            return False
        return not self.is_refused(names, way, lambda: self.call(step))

    def refusals(self, request, count):
        """Only a rewind beyond `max_rewind_tokens` may be refused, or one to a state that was never stored."""
        length = len(request.tokens) - count
        deep = request.peak - length > self.max_rewind
        if self.states is None:
            return [attnmux.InvalidInputError] * (deep and any(self.windows))
        return [attnmux.InvalidInputError] * (deep or length < request.reused or not self.writes_checkpoints)

    def holds_states(self, name, keys):
        ledger = self.cache._ledger
        history = ledger.states.histories[ledger.records[name]].tolist()
        assert self.states[ZERO_SLOT] == 0 and not any(history[len(keys) :])
        kept = [back for back, slot in enumerate(history) if back == 0 or slot != ZERO_SLOT]
        return all(self.states[history[back]] == state_after(0, keys[: len(keys) - back]) for back in kept)

    def holds(self, name, keys):
        if self.states is not None and not self.holds_states(name, keys):
            return False
        t = np.arange(len(keys))
        for layer, (window, pool) in enumerate(zip(self.windows, self.pools, strict=True)):
            (pages,) = self.cache.get_batch_cache_indices([name], layer)
            assert len(pages) == -(-len(keys) // self.page)
            page = np.array(pages, int)[t // self.page]
            held = page >= 0
            ledger = self.cache._ledger
            start, end = ledger.groups[self.cache.core.layout(layer).group].holes.get(ledger.records[name], (0, 0))
            held[start:end] = False
            assert held[(t < self.sinks) | (t > len(keys) - (window or 10**6))].all()
            expected = np.array([key[layer] or 0 for key in keys])
            held &= expected != 0  # What a skipped layer holds is anyone's guess.
            if pool[page, :, t % self.page][held].tolist() != (expected[held, None] * [1, -1]).tolist():
                return False
            layout = self.cache.core.layout(layer)
            if layout.index_keys is not None:
                assert (layout.index_keys.numpy()[page, t % self.page, 0, 0] == 2 * expected)[held].all()
            if layout.summaries is not None:
                full = page[held & (t % self.page == self.page - 1)]
                assert np.allclose(layout.summaries.numpy()[full, 0, 0], pool[full, 0].mean(1))
        return True
