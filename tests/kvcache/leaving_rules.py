"""The rules of the cache's state machine by which pages leave the device: swapping, exporting and evicting."""

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from tests.kvcache.cache_model import seeds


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
    @rule(rng=seeds, page=st.sampled_from([1, 2, 5]), lazy=st.booleans())
    def export_and_load(self, rng, page, lazy):
        """A request comes back under a new id, by way of a cache with another page size."""
        (name,) = self.pick(rng)
        other = self.make_cache(page, max_tokens=1000, max_state_slots=8, host_cache_size=None)
        other.load(0, self.cache.export(name, lazy=lazy))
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
