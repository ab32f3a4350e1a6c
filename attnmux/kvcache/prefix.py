"""The prefix cache: offering full pages to later requests, and starting those from the pages that `lookup.py` finds."""

import numpy as np

from attnmux.arrays import Ints, ceil_div, ranges
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.ledger import STEPPING, Ledger
from attnmux.kvcache.lookup import Hit, look_up, on_host
from attnmux.kvcache.pool import PagePool, PublishedPage
from attnmux.kvcache.prompt import Span, root_of
from attnmux.kvcache.proofs import ProofQueue
from attnmux.kvcache.states import ZERO_SLOT
from attnmux.kvcache.tables import RELEASED
from attnmux.kvcache.trail import Trail

_NO_HOLE = Span(0, 0)


class PrefixIndex:
    """Keeps the published entries of all pools. Their keys come from the requests' trails.

    Attributes:
        enabled: Whether prefixes are reused. If not, no request has a trail and nothing is ever published.
        admitted_tokens: The tokens of all prompts that were admitted.
        reused_tokens: Those of them that were found in the cache.
        has_spans: Whether any request has been admitted with bidirectional spans.
    """

    def __init__(self, ledger: Ledger, enabled: bool) -> None:
        self.enabled = enabled
        self.proofs = ProofQueue()
        self.admitted_tokens = 0
        self.reused_tokens = 0
        self.has_spans = False
        self._ledger = ledger

    # Finding pages

    def match(self, prompt: Trail) -> Hit:
        """The longest usable prefix of a prompt, short of the whole. It waits for the proofs that this depends on."""
        hit = look_up(self._ledger, prompt)
        if self.settle(hit.proof):
            return hit
        return look_up(self._ledger, prompt)

    def settle(self, proof: int) -> bool:
        """Waits for the proofs up to this one, and says whether they hold. If not, withdraws what depends on them."""
        failure = self.proofs.failure_up_to(proof)
        if failure is not None:
            self.withdraw(failure)
        return failure is None

    def start(self, request_id: RequestId, hit: Hit) -> None:
        """Starts a request from a hit. It is a new one, or one that has computed nothing yet."""
        ledger = self._ledger
        old = ledger.records.get(request_id, 0)
        admitted_tokens = self.admitted_tokens + (0 if old else hit.trail.prompt.length)
        reused_tokens = self.reused_tokens + hit.length - int(ledger.tokens[old])

        def create() -> None:
            record = ledger.new_record()
            if self.enabled:
                self._adopt(record, hit)
            if old:
                ledger.copy_identity(old, record)
            ledger.bind({request_id: record})
            count()

        def count() -> None:
            if ledger.records.get(request_id, 0) != old:
                self.admitted_tokens = admitted_tokens
                self.reused_tokens = reused_tokens

        ledger.atomically(create, repair=count)

    def follow(self, record: int, trail: Trail) -> None:
        """Gives a new record its trail."""
        self._ledger.trails[record] = trail
        if trail.prompt.spans:
            self.has_spans = True
            self._ledger.spans_end[record] = trail.prompt.spans[-1].end

    def _adopt(self, record: int, hit: Hit) -> None:
        ledger = self._ledger
        self.follow(record, hit.trail)
        if not hit.length:
            return
        for group, pages, previous in zip(ledger.groups, hit.tables, hit.previous, strict=True):
            first_kept = group.first_page_kept(hit.length)
            if first_kept > group.sink_pages:
                pages[group.sink_pages : first_kept] = RELEASED
                group.released[record] = first_kept
            was_there = pages >= 0
            _hold(group.pool, pages)
            group.tables.put(record, pages)
            follows_a_joint = was_there[1:] & (pages[:-1] != RELEASED) & (previous[1:] != pages[:-1])
            ledger.add_joints(record, (follows_a_joint.nonzero()[0] + 1).tolist())
        ledger.may_share = True
        for column in (ledger.tokens, ledger.slots, ledger.trusted, ledger.reused):
            column[record] = hit.length
        ledger.provenance[record] = hit.provenance
        if ledger.states is not None and hit.snapshot is not None:
            slots = np.array([hit.snapshot])
            _hold(ledger.states.pool, slots)
            ledger.states.histories[record, 0] = slots[0]

    # Offering and withdrawing pages

    def publish(self, record: int) -> None:
        """Offers the pages of a request that are full, trusted and named, and their states. It is safe to repeat."""
        ledger = self._ledger
        trail = ledger.trails.get(record)
        if trail is None or not trail.publishes:
            return
        self._publish_pages(record, trail)
        if ledger.states is not None:
            tokens = ledger.tokens.item(record)
            for back, slot in enumerate(ledger.states.histories[record].tolist()):
                if slot != ZERO_SLOT:
                    self.publish_state(record, tokens - back, slot)

    def publish_state(self, record: int, position: int, slot: int) -> None:
        """Offers a request's recurrent state after so many tokens, if they end a page that it has offered."""
        ledger = self._ledger
        trail = ledger.trails.get(record)
        num_pages, rest = divmod(position, ledger.page_size)
        if ledger.states is None or trail is None or not trail.publishes or rest or num_pages >= len(trail.digests):
            return
        pool = ledger.states.pool
        key = trail.digests[num_pages]
        pool.publish(key, PublishedPage(slot, ledger.provenance[record], ledger.proof.item(record), RELEASED))
        if position > trail.prompt.length and key != trail.last_snapshot:
            # Decoding leaves a snapshot at every page, and those would soon push out the ones of the prompts.
            pool.evict_first(trail.last_snapshot)
            trail.last_snapshot = key

    def _publish_pages(self, record: int, trail: Trail) -> None:
        ledger = self._ledger
        last = min(len(trail), ledger.trusted.item(record)) // ledger.page_size
        first = len(trail.digests) - 1
        if first >= last:
            return
        keys, digests = trail.keys_up_to(last)
        provenance = ledger.provenance[record]
        proof = ledger.proof.item(record)
        joints = ledger.joints[record] or ()
        for group in ledger.groups:
            entries = group.tables.entries[group.tables.start.item(record) :]
            previous = entries.item(first - 1) if first else RELEASED
            hole = group.holes.get(record, _NO_HOLE)
            in_hole = range(hole.start // ledger.page_size, ceil_div(hole.end, ledger.page_size))
            for index, page in enumerate(entries[first:last].tolist(), first):
                if index in joints:
                    previous = RELEASED
                if page != RELEASED and index not in in_hole:
                    group.pool.publish(keys[index - first], PublishedPage(page, provenance, proof, previous))
                previous = page
        trail.digests += digests

    def republish(self, record: int) -> None:
        """Offers all of a request's pages again, since those that it published may have been evicted meanwhile."""
        trail = self._ledger.trails.get(record)
        if trail is not None:
            trail.step_back(0)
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
            for pool in ledger.pools:
                pool.unpublish(first_proof)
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
        default_root = root_of(None)
        for record in records.tolist():
            trail = self._ledger.trails.get(record)
            if trail is not None and trail.prompt.root == default_root:
                trail.publishes = False


def _hold(pool: PagePool, pages: Ints) -> None:
    """Adds a holder to a hit's pages. Those on the host come back first, and `pages` then has their new numbers."""
    pool.retain(pages[pages >= 0])
    indices = (pages < RELEASED).nonzero()[0]
    if pool.host is None or not len(indices):
        return
    pages[indices], entries = pool.host.restore(on_host(pages[indices]), pool)
    for index, (key, entry) in zip(indices.tolist(), entries.items(), strict=True):
        previous = pages.item(index - 1) if index else RELEASED
        pool.publish(key, PublishedPage(pages.item(index), entry.provenance, entry.proof, previous))
