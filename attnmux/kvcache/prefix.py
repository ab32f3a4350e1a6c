"""The prefix cache: offering full pages to later requests, and finding them again by the tokens that led up to them."""

import hashlib
from functools import partial
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div, ranges
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.ledger import STEPPING, Ledger
from attnmux.kvcache.proofs import ProofQueue
from attnmux.kvcache.provenance import Provenance, agreed_length
from attnmux.kvcache.tables import RELEASED
from attnmux.kvcache.trail import TOKEN_BYTES, Trail


class Hit(NamedTuple):
    """The cached pages that a prompt can start from."""

    trail: Trail  # of the whole prompt
    length: int  # the tokens that the pages hold
    tables: Ints  # [layer groups, pages], with RELEASED where a windowed group has no page
    provenance: Provenance | None  # under which all of the pages are right, if there are any
    proof: int  # the number of the last proof that they depend on


class PrefixIndex:
    """A page's key is the SHA-256 of the key before it, followed by its own tokens. So each hit compares the tokens.

    Attributes:
        enabled: Whether prefixes are reused. If not, no request has a trail and nothing is ever published.
        admitted_tokens: The tokens of all prompts that were admitted.
        reused_tokens: Those of them that were found in the cache.
    """

    def __init__(self, ledger: Ledger, enabled: bool) -> None:
        self.enabled = enabled
        self.proofs = ProofQueue()
        self.admitted_tokens = 0
        self.reused_tokens = 0
        self._ledger = ledger

    # Finding pages

    def match(self, token_ids: Ints, namespace: object) -> Hit:
        """The longest usable prefix of a prompt, short of the whole. It waits for the proofs that this depends on."""
        root = _root(namespace)
        hit = self._look_up(token_ids, root)
        failure = self.proofs.failure_up_to(hit.proof)
        if failure is None:
            return hit
        self.withdraw(failure)
        return self._look_up(token_ids, root)

    def admit(self, request_id: RequestId, token_ids: Ints, namespace: object) -> int:
        """Creates a request that starts from what `match` finds, and returns the number of those tokens."""
        ledger = self._ledger
        hit = self.match(token_ids, namespace)
        admitted_tokens = self.admitted_tokens + len(token_ids)
        reused_tokens = self.reused_tokens + hit.length

        def create() -> None:
            record = ledger.new_record()
            if self.enabled:
                self._adopt(record, hit)
            ledger.bind({request_id: record})
            count()

        def count() -> None:
            if request_id in ledger.records:
                self.admitted_tokens = admitted_tokens
                self.reused_tokens = reused_tokens

        ledger.atomically(create, repair=count)
        return hit.length

    def _look_up(self, token_ids: Ints, root: bytes) -> Hit:
        """Follows a prompt's keys for as long as their pages are published and have one provenance."""
        groups = self._ledger.groups
        page_size = self._ledger.page_size
        trail = Trail(bytearray(token_ids.tobytes()), [root])
        most = (len(trail) - 1) // page_size if self.enabled else 0
        chain = _Chain(self._ledger)
        for index in range(most):
            key = self._key(trail, index)
            if not chain.extend(key):
                break
            trail.digests.append(hashlib.sha256(key).digest())
        tables = np.array(chain.pages, np.int32).reshape(-1, len(groups)).T
        count = self._usable_pages(tables)
        del trail.digests[count + 1 :]
        proof = max(chain.proofs[:count], default=0)
        return Hit(trail, count * page_size, tables[:, :count], chain.provenance, proof)

    def _usable_pages(self, tables: Ints) -> int:
        """The most pages of a chain that a request can start from. A windowed group needs its sinks and last window."""
        counts = np.arange(tables.shape[1] + 1)
        usable = np.ones(len(counts), bool)
        for group, table in zip(self._ledger.groups, tables, strict=True):
            if group.window:
                missing_before = np.concatenate([[0], np.cumsum(table == RELEASED)])
                first_kept = group.first_page_kept(counts * group.page_size)
                usable &= missing_before == missing_before[first_kept]
                usable &= missing_before[np.minimum(counts, group.sink_pages)] == 0
        return int(counts[usable][-1])

    def _adopt(self, record: int, hit: Hit) -> None:
        ledger = self._ledger
        for group, pages in zip(ledger.groups, hit.tables, strict=True):
            first_kept = group.first_page_kept(hit.length)
            if first_kept > group.sink_pages:
                pages[group.sink_pages : first_kept] = RELEASED
                group.released[record] = first_kept
            ledger.share(group, record, pages)
        for column in (ledger.tokens, ledger.slots, ledger.trusted, ledger.reused):
            column[record] = hit.length
        ledger.provenance[record] = hit.provenance
        ledger.trails[record] = hit.trail

    # Naming tokens

    def name_tokens(self, record: int, token_ids: Ints) -> None:
        """Adds ids to a request's trail, and publishes the pages that lacked only those."""

        def change() -> None:
            self._ledger.trails[record].append(token_ids)
            self.publish(record)

        self._ledger.atomically(change, repair=partial(self.publish, record))

    def unnamed(self, request_id: RequestId, token_ids: Ints) -> Ints:
        """Those of a request's next tokens that its trail lacks. The others must match their names."""
        record = self._ledger.records.get(request_id, 0)
        trail = self._ledger.trails.get(record)
        cached = int(self._ledger.tokens[record])
        if trail is None or len(trail) < cached:
            return token_ids[:0]
        if len(trail) == cached:
            return token_ids
        names = trail.ids(cached, cached + len(token_ids))
        differs = names != token_ids[: len(names)]
        if differs.any():
            i = differs.argmax()
            raise InvalidInputError(
                f"token {cached + i} of request {request_id!r} was announced as {names[i]}, got {token_ids[i]}; "
                f"its first {cached} tokens are cached, so give only the rest"
            )
        return token_ids[len(names) :]

    # Offering and withdrawing pages

    def publish(self, record: int) -> None:
        """Offers the pages of a request that are now full, trusted and named. It is safe to repeat."""
        ledger = self._ledger
        trail = ledger.trails.get(record)
        if trail is None or not trail.publishes:
            return
        first = len(trail.digests) - 1
        last = min(len(trail), int(ledger.trusted[record])) // ledger.page_size
        if first >= last:
            return
        provenance = ledger.provenance[record]
        proof = int(ledger.proof[record])
        starts = [int(group.tables.start[record]) for group in ledger.groups]
        for index in range(first, last):
            key = self._key(trail, index)
            for group in ledger.groups:
                page = group.tables.entries.item(starts[group.index] + index)
                if page != RELEASED:
                    group.pool.publish(key, page, provenance, proof)
            trail.digests.append(hashlib.sha256(key).digest())

    def republish(self, record: int) -> None:
        """Offers all of a request's pages again, since those that it published may have been evicted meanwhile."""
        trail = self._ledger.trails.get(record)
        if trail is not None:
            del trail.digests[1:]
            self.publish(record)

    def withdraw(self, first_proof: int = 0) -> None:
        """Unpublishes the pages that depend on this proof or a later one, and stops the requests that do.

        By default that is every page and every request.
        """
        ledger = self._ledger

        def change() -> None:
            for record, trail in ledger.trails.items():
                if ledger.proof[record] >= first_proof:
                    trail.publishes = False
            for group in ledger.groups:
                group.pool.unpublish(first_proof)
            self.proofs.clear()

        ledger.atomically(change, repair=change)

    def withdraw_overwritten(self, pool_slots: Ints) -> None:
        """Makes sure that nothing is served from these slots of the pools, which a caller's own tables will write."""
        ledger = self._ledger
        size = ledger.page_size
        written_pages, offsets = np.divmod(pool_slots, size)
        if any(group.pool.is_published(written_pages).any() for group in ledger.groups):
            self.withdraw()  # The index cannot tell which other pages will be computed from the spoilt one.
            return

        # Requests may also hold tokens that are not published yet, but would be once their page is full and named.
        records = np.array(list(ledger.trails), np.int64)
        lengths = np.maximum(ledger.trusted[records], ledger.tree_end[records])
        lengths = np.where(ledger.state[records] == STEPPING, ledger.slots[records], lengths)
        num_pages = ceil_div(lengths, size)
        owners = records.repeat(num_pages)
        indices = ranges(0, num_pages)
        filled = np.minimum(lengths.repeat(num_pages) - indices * size, size)
        for group in ledger.groups:
            first_offset_written = np.full(group.pool.size, size)
            np.minimum.at(first_offset_written, written_pages, offsets)
            pages = group.pages_at(owners, indices)
            ledger.stop_publishing(owners[(pages != RELEASED) & (first_offset_written[pages] < filled)])

    def require_namespace(self, records: Ints) -> None:
        """Stops those of these requests from publishing that were admitted without a namespace."""
        default_root = _root(None)
        for record in records.tolist():
            trail = self._ledger.trails.get(record)
            if trail is not None and trail.digests[0] == default_root:
                trail.publishes = False

    def _key(self, trail: Trail, index: int) -> bytes:
        width = self._ledger.page_size * TOKEN_BYTES
        return trail.digests[index] + trail.tokens[index * width : (index + 1) * width]


class _Chain:
    """Published pages that follow one another, and are all right under the provenance of the latest.

    Several requests may have written them, under rules that differ only where it had no effect yet.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.pages: list[list[int]] = []  # by index, then by layer group
        self.proofs: list[int] = []  # by index
        self.provenance: Provenance | None = None
        self._ledger = ledger
        self._length = 0  # the tokens up to the end of the latest page

    def extend(self, key: bytes) -> bool:
        """Adds each group's page with this key, if the chain can go on."""
        pages = []
        proof = 0
        for group in self._ledger.groups:
            entry = group.pool.published.get(key)
            if entry is None:
                if not group.window:
                    return False
                pages.append(RELEASED)
                continue
            if entry.provenance is not self.provenance:
                if self.provenance is not None and agreed_length(self.provenance, entry.provenance) < self._length:
                    return False
                self.provenance = entry.provenance
            self._length = (len(self.pages) + 1) * group.page_size
            pages.append(entry.page)
            proof = max(proof, entry.proof)
        self.pages.append(pages)
        self.proofs.append(proof)
        return True


def _root(namespace: object) -> bytes:
    """The digest from which the keys of a namespace's pages start."""
    return hashlib.sha256(_spell(namespace).encode()).digest()


def _spell(namespace: object) -> str:
    """Takes only types whose text is their whole identity, since an object's address can come round again."""
    if isinstance(namespace, tuple):
        return f"({','.join(map(_spell, namespace))})"
    if namespace is None or isinstance(namespace, str | bytes | int):
        return repr(namespace)
    raise InvalidInputError(f"namespace must be a string, bytes, an integer or a tuple of them, got {namespace!r:.80}")
