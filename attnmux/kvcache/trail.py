"""The token ids of one request, as far as its caller has named them."""

from dataclasses import dataclass, replace

import numpy as np

from attnmux.arrays import Ints

TOKEN_BYTES = 8


@dataclass
class Trail:
    """Only a request that was admitted to a cache with prefix reuse has a trail.

    Attributes:
        tokens: The ids, as 64-bit integers. They may lag behind the cached tokens, or run ahead of them.
        digests: The SHA-256 of the namespace, and then of each page that has been offered to the prefix index.
        open: Whether further ids may be added. It ends once it is unclear at which position they would stand.
        publishes: Whether further pages may be offered. It ends with a reset of the prefix cache, a failed proof, or
            anything else that shapes the request's keys and that no step reports.
    """

    tokens: bytearray
    digests: list[bytes]
    open: bool = True
    publishes: bool = True

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def copy(self) -> "Trail":
        """An independent copy, for a fork."""
        return replace(self, tokens=self.tokens.copy(), digests=self.digests.copy())

    def ids(self, start: int, stop: int) -> Ints:
        """The ids that are known of the positions `[start, stop)`."""
        return np.frombuffer(self.tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES], np.int64)

    def append(self, token_ids: Ints) -> None:
        """Adds ids, unless the trail is closed."""
        if self.open:
            self.tokens += token_ids.tobytes()

    def cut(self, length: int, num_cached: int, page_size: int) -> None:
        """Forgets the ids from position `length` on, for a request that has `num_cached` tokens so far."""
        if len(self) > num_cached:
            # Ids that were named ahead of the cache may or may not be fed after all. A wrong guess would serve
            # wrong pages.
            self.open = False
        del self.digests[length // page_size + 1 :]
        del self.tokens[length * TOKEN_BYTES :]
