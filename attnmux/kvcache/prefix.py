"""Finding full pages again by the tokens that led up to them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnmux.arrays import Ints
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import Ledger, RequestId
from attnmux.kvcache.tables import RELEASED

_TOKEN_BYTES = 8


@dataclass
class Trail:
    """The token ids of one request, as far as they are known."""

    tokens: bytearray
    digests: list[bytes] = field(default_factory=list)  # of the namespace, then of each published page
    open: bool = True  # False once it is unclear where further ids would stand
    publishes: bool = True

    def __len__(self) -> int:
        return len(self.tokens) // _TOKEN_BYTES

    def copy(self) -> "Trail":
        return Trail(self.tokens.copy(), self.digests.copy(), self.open, self.publishes)


class PrefixIndex:
    """A page's key is its own tokens after the SHA-256 of the key before it, so each hit compares the tokens."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.trails: dict[int, Trail] = {}  # by row

    def match(self, token_ids: Ints, root: bytes) -> tuple[Trail, list[Ints]]:
        """The trail of a prompt, and each group's pages for its longest usable prefix short of the whole."""
        ledger = self._ledger
        trail = Trail(bytearray(token_ids.tobytes()), [root])
        found = []
        for key in self._keys(trail, (len(trail) - 1) // ledger.page_size):
            pages = [group.pool.find(key) for group in ledger.groups]
            if any(page < 0 and not group.window for page, group in zip(pages, ledger.groups, strict=True)):
                break
            found.append(pages)
        tables = np.array(found, np.int32).reshape(-1, len(ledger.groups)).T
        counts = np.arange(len(found) + 1)
        usable = np.ones(len(counts), bool)
        for group, table in zip(ledger.groups, tables, strict=True):
            if group.window:  # needs only the sinks and the last window of a prefix
                missing = np.concatenate([[0], np.cumsum(table < 0)])
                first = ledger.first_page_kept(group, counts * ledger.page_size)
                usable &= (missing == missing[first]) & (missing[np.minimum(counts, ledger.sink_pages)] == 0)
        count = int(counts[usable][-1])
        del trail.digests[count + 1 :]
        return trail, list(tables[:, :count])

    def adopt(self, row: int, trail: Trail, tables: list[Ints]) -> int:
        """Gives a new row what `match` found, and returns the number of tokens."""
        ledger = self._ledger
        cached = len(tables[0]) * ledger.page_size
        for group, pages in zip(ledger.groups, tables, strict=True):
            if (first := ledger.first_page_kept(group, cached)) > ledger.sink_pages:
                pages[ledger.sink_pages : first] = RELEASED
                group.released[row] = first
            ledger.share(group, row, pages)
        ledger.tokens[row] = ledger.slots[row] = ledger.reusable[row] = ledger.reused[row] = cached
        ledger.tree_end[row], self.trails[row] = cached, trail
        return cached

    def record(self, row: int, token_ids: Ints) -> None:
        if self.trails[row].open:
            self.trails[row].tokens += token_ids.tobytes()
            self.publish(row)

    def unnamed(self, request_id: RequestId, token_ids: Ints) -> Ints:
        """Those of a request's next tokens that `record` has yet to get. The others must match their names."""
        row = self._ledger.rows.get(request_id, 0)
        trail, cached = self.trails.get(row), int(self._ledger.tokens[row])
        if trail is None or len(trail) < cached:
            return token_ids[:0]
        named = trail.tokens[cached * _TOKEN_BYTES : (cached + len(token_ids)) * _TOKEN_BYTES]
        if not token_ids.tobytes().startswith(named):
            names = np.frombuffer(named, np.int64)
            i = (names != token_ids[: len(names)]).argmax()
            raise InvalidInputError(
                f"token {cached + i} of request {request_id!r} was announced as {names[i]}, got {token_ids[i]}; "
                f"its first {cached} tokens are cached, so give only the rest"
            )
        return token_ids[len(named) // _TOKEN_BYTES :]

    def publish(self, row: int) -> None:
        """Makes the pages findable that are now full, committed and named."""
        if (trail := self.trails.get(row)) is None or not trail.publishes:
            return
        ledger, done = self._ledger, len(trail.digests) - 1
        for index, key in enumerate(self._keys(trail, min(len(trail), ledger.reusable[row]) // ledger.page_size), done):
            for group in ledger.groups:
                if (page := int(group.tables.entries[group.tables.start[row] + index])) != RELEASED:
                    group.pool.publish(page, key)

    def republish(self, row: int) -> None:
        """Offers all of a row's pages again, since those that it published may have been evicted meanwhile."""
        if (trail := self.trails.get(row)) is not None:
            del trail.digests[1:]
            self.publish(row)

    def inherit(self, copy: int, row: int) -> None:
        """Gives a clone the ids of the tokens that it has. It may not be fed those that its parent named ahead."""
        if row in self.trails:
            self.trails[copy] = self.trails[row].copy()
            self.cut(copy, self._ledger.tokens[copy])

    def mix(self, beams: Ints) -> None:
        """After `[requests, beams]` rows have traded tokens: their ids are unknown, and any may hold reused ones."""
        reused = self._ledger.reused[beams].max(1, keepdims=True)
        for row in beams.ravel().tolist():
            self.cut(row, 0, close=True)
        self._ledger.reused[beams] = reused

    def cut(self, row: int, length: int, *, close: bool = False) -> Ints:
        """Forgets, and returns, the ids of a row from `length` on. Called before its tokens are dropped."""
        ledger = self._ledger
        for column in (ledger.reusable, ledger.tree_end, ledger.reused):
            column[row] = min(column[row], length)
        if (trail := self.trails.get(row)) is None:
            return np.zeros(0, np.int64)
        # Ids ahead of the cache may or may not be fed after all. A wrong guess would serve wrong pages.
        trail.open &= not close and len(trail) <= int(ledger.tokens[row])
        dropped = np.frombuffer(trail.tokens[length * _TOKEN_BYTES :], np.int64)
        del trail.tokens[length * _TOKEN_BYTES :], trail.digests[length // ledger.page_size + 1 :]
        return dropped

    def _keys(self, trail: Trail, count: int) -> Iterator[bytes]:
        """The keys of the pages from the trail's last digest up to `count`. It gains their digests."""
        width = self._ledger.page_size * _TOKEN_BYTES
        for index in range(len(trail.digests) - 1, count):
            key = trail.digests[-1] + trail.tokens[index * width : (index + 1) * width]
            trail.digests.append(hashlib.sha256(key).digest())
            yield key


def namespace_digest(namespace: Any) -> bytes:
    return hashlib.sha256(_spell(namespace).encode()).digest()


def _spell(namespace: Any) -> str:
    """Only types whose text is their whole identity: an object's address can come round again."""
    if isinstance(namespace, tuple):
        return f"({','.join(map(_spell, namespace))})"
    if namespace is None or isinstance(namespace, str | bytes | int):
        return repr(namespace)
    raise InvalidInputError(f"namespace must be a string, bytes, an integer or a tuple of them, got {namespace!r:.80}")
