"""The rules of the cache's state machine by which pages leave the device: swapping, saving, sending, evicting."""

import tempfile
from collections import deque
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

import attnmux
from attnmux.saving import manifest, ranks
from tests.kvcache.cache_model import seeds


@contextmanager
def through_a_file(state):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "state.safetensors"
        attnmux.save_states(path, {"request": state})
        with attnmux.open_states(path) as saved:
            yield saved.states["request"]


def through_messages(state):
    """Runs the sender and then the receiver, with queues in place of a process group. tests/saving has real ones."""
    version = manifest.raw_bytes(torch.tensor([manifest.FORMAT_VERSION]))
    queues = {0: deque([version]), 1: deque()}  # by receiving rank
    with mock.patch.object(ranks, "dist") as dist:
        dist.get_process_group_ranks.return_value = [0, 1]
        dist.send = lambda tensor, dst, group: queues[dst].append(tensor.clone())
        dist.recv = lambda tensor, src, group: tensor.copy_(queues[1 - src].popleft().view_as(tensor))
        attnmux.send_states({"request": state}, 1)
        received = attnmux.receive_states(0)
    assert not queues[1]
    return nullcontext(received.states["request"])


ROUTES = [nullcontext, through_a_file, through_messages]


class LeavingRules:
    @precondition(lambda self: self.requests)
    @rule(rng=seeds)
    def swap(self, rng):
        swapped = [name for name, request in self.requests.items() if request.swapped]
        if swapped and (not self.ready() or rng.random() < 0.7):
            self.requests[swapped[0]].swapped = not self.attempt(lambda: self.cache.swap_in(swapped[0]))
        else:
            (name,) = self.pick(rng)
            self.call(lambda: self.cache.swap_out(name))
            self.requests[name].swapped = True

    @precondition(lambda self: self.ready() and len(self.requests) < 7)
    @rule(rng=seeds, page=st.sampled_from([1, 2, 5]), lazy=st.booleans(), route=st.sampled_from(ROUTES))
    def export_and_load(self, rng, page, lazy, route):
        """A request comes back under a new id, by way of the route and a cache with another page size."""
        (name,) = self.pick(rng)
        other = self.make_cache(page, max_tokens=1000, max_state_slots=8, host_cache_size=None)
        with route(self.cache.export(name, lazy=lazy)) as state:
            other.load(0, state, layers=[*self.first_layers.values(), self.second_layer])
        other.check_integrity()
        state = other.export(0, lazy=lazy)
        if self.attempt(lambda: self.cache.load(self.count + 1, state)):
            request = self.requests[self.add(self.requests[name].copy())]
            request.reused, request.hit_weights = len(request.tokens), None
            if rng.random() < 0.5:
                self.drop(name)

    @rule()
    def evict(self):
        """Takes and spoils every page that the fullest pool calls free."""
        count = self.cache.get_num_free_blocks() * self.page
        if self.run_step(["filler"], [count], [(-5, -5)] * count, self.way):
            self.cache.free("filler")
        else:
            assert self.states is not None and self.cache.stats().free_state_slots <= self.max_rewind
