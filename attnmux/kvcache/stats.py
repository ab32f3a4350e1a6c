"""What a cache reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheStats:
    """A snapshot of a cache. Pages are summed over the layer groups.

    Attributes:
        num_requests: The requests in the cache, swapped ones included.
        num_swapped: Those whose pages are in host memory.
        total_pages: The size of the pools.
        used_pages: The pages that requests hold.
        free_pages: The pages that a step could take, idle ones included.
        idle_pages: The pages that nobody holds, but that keep a reusable prefix until they are evicted.
        evictions: The idle pages that have been evicted so far.
        admitted_tokens: The tokens of all the prompts that `admit` has been given.
        reused_tokens: Those of them that it found in the cache.
        total_state_slots: The slots of recurrent state, or 0 if the cache has none.
        free_state_slots: Those that a step could take, idle snapshots included.
        state_snapshots: The states from which a prompt could resume.
        total_host_pages: The size of the host tier, or 0 if there is none.
        host_pages: The pages whose copies it holds.
        restored_pages: The pages that hits have brought back from it so far.
    """

    num_requests: int
    num_swapped: int
    total_pages: int
    used_pages: int
    free_pages: int
    idle_pages: int
    evictions: int
    admitted_tokens: int
    reused_tokens: int
    total_state_slots: int = 0
    free_state_slots: int = 0
    state_snapshots: int = 0
    total_host_pages: int = 0
    host_pages: int = 0
    restored_pages: int = 0

    @property
    def usage(self) -> float:
        """The share of the pages that requests hold."""
        return self.used_pages / self.total_pages

    @property
    def hit_rate(self) -> float:
        """The share of the admitted tokens that were reused."""
        return self.reused_tokens / max(self.admitted_tokens, 1)
