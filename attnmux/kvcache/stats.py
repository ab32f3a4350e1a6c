"""What a cache reports about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheStats:
    """Pages are summed over the layer groups. Idle ones hold reusable prefixes, and count among the free."""

    num_requests: int
    num_swapped: int
    total_pages: int
    used_pages: int
    free_pages: int
    idle_pages: int
    evictions: int
    admitted_tokens: int
    reused_tokens: int

    @property
    def usage(self) -> float:
        return self.used_pages / self.total_pages

    @property
    def hit_rate(self) -> float:
        return self.reused_tokens / max(self.admitted_tokens, 1)
