"""The token ids of one request, as far as its caller has named them, and the keys that they give its pages."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from attnmux.arrays import Ints
from attnmux.kvcache.prompt import Prompt

TOKEN_BYTES = 8


@dataclass(slots=True)
class Trail:
    """Only a request that was admitted to a cache with prefix reuse has a trail.

    A page's key is the SHA-256 of the key before it, followed by its own tokens. So each hit compares the tokens.

    Attributes:
        prompt: What the request was admitted with.
        page_size: The tokens of a page.
        tokens: The ids, as 64-bit integers. They may lag behind the cached tokens, or run ahead of them.
        digests: The SHA-256 of the namespace, and then of each page that has been offered to the prefix index.
        open: Whether further ids may be added. It ends once it is unclear at which position they would stand.
        publishes: Whether further pages may be offered. It ends with a reset of the prefix cache, a failed proof, or
            anything else that shapes the request's keys and that no step reports.
        branches: The positions at which other prompts are known to part from this one.
        last_snapshot: The key of the latest recurrent state that it has offered past the end of its prompt.
        awaited: The trail of the request that was to compute its next page when it last waited; see `together.py`.
    """

    prompt: Prompt
    page_size: int
    tokens: bytearray
    digests: list[bytes]
    open: bool = True
    publishes: bool = True
    branches: frozenset[int] = frozenset()
    last_snapshot: bytes = b""
    awaited: "Trail | None" = None

    @classmethod
    def of(cls, prompt: Prompt, token_ids: Ints, page_size: int) -> Self:
        """The trail of a new request."""
        return cls(prompt, page_size, bytearray(token_ids.tobytes()), [prompt.root])

    def __len__(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def reusable_pages(self) -> int:
        """The most pages that the request may take from the cache. Its prompt's last token must be computed."""
        return (min(len(self), self.prompt.length) - 1) // self.page_size

    def copy(self) -> Self:
        """An independent copy, for a fork."""
        return replace(self, tokens=self.tokens.copy(), digests=self.digests.copy())

    def ids(self, start: int, stop: int) -> Ints:
        """The ids that are known of the positions `[start, stop)`."""
        return np.frombuffer(self.tokens[start * TOKEN_BYTES : stop * TOKEN_BYTES], np.int64)

    def next_key(self) -> bytes:
        """The key of the first page that has no digest yet."""
        return self._key(len(self.digests) - 1, self.digests[-1])

    def pass_page(self, key: bytes) -> None:
        """Moves on from the page whose key `next_key` gave."""
        self.digests.append(hashlib.sha256(key).digest())

    def keys_up_to(self, num_pages: int) -> tuple[list[bytes], list[bytes]]:
        """The keys, and the digests, of those among the first pages that have no digest yet."""
        keys = []
        digests = self.digests[-1:]
        for index in range(len(self.digests) - 1, num_pages):
            key = self._key(index, digests[-1])
            keys.append(key)
            digests.append(hashlib.sha256(key).digest())
        return keys, digests[1:]

    def append(self, token_ids: Ints) -> None:
        """Adds ids, unless the trail is closed."""
        if self.open:
            self.tokens += token_ids.tobytes()

    def step_back(self, length: int) -> None:
        """Lets the pages from position `length` on be offered again."""
        del self.digests[length // self.page_size + 1 :]

    def cut(self, length: int, num_cached: int) -> None:
        """Forgets the ids from position `length` on, for a request that has `num_cached` tokens so far."""
        # Ids that were named ahead of the cache may or may not be fed after all, and nor may the prompt's contents.
        # A wrong guess would serve wrong pages.
        if len(self) > num_cached or length < self.prompt.marked_end:
            self.open = False
        self.step_back(length)
        del self.tokens[length * TOKEN_BYTES :]

    def snapshot_positions(self, total: int) -> set[int]:
        """Where a later prompt is likely to resume: at a branch, or after the last page of `total` tokens."""
        if not self.publishes:
            return set()
        if total == self.prompt.length:
            total -= 1  # The same prompt must compute its last token again.
        return {self._last_stop(position) for position in (total, *self.branches) if position <= len(self)}

    def _key(self, index: int, digest_before: bytes) -> bytes:
        width = self.page_size * TOKEN_BYTES
        return digest_before + self.tokens[index * width : (index + 1) * width] + self.prompt.marks.get(index, b"")

    def _last_stop(self, position: int) -> int:
        """The last position up to this one at which a hit may end."""
        position -= position % self.page_size
        while self.prompt.splits_a_span(position):
            position -= self.page_size
        return position
