"""Letting requests that were admitted together compute their common prompt once.

The first of them computes a page and publishes it. The others sit that step out, and then take the page from the prefix
cache. No request ever holds a page that is yet to be written, so any of them may be freed, or fail, at any time.
A caller that can copy one row's output to another may go further, and let one request step for all of its twins.
"""

from collections.abc import Hashable

import numpy as np

from attnmux.arrays import Ints
from attnmux.kvcache.ids import RequestId, Requests
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.trail import Trail


def catch_up(ledger: Ledger, prefixes: PrefixIndex, requests: Requests) -> dict[RequestId, int]:
    """See `KVCacheManager.catch_up`."""
    ledger.check_ready(requests)
    for request_id in requests.ids:
        _take_new_pages(ledger, prefixes, request_id)
    records = {request_id: ledger.records[request_id] for request_id in requests.ids}
    writers: dict[bytes, Trail] = {}  # by the key of the page that each is about to publish
    waiting = set()
    # Those that have begun come first, since only the others can wait.
    for record in sorted(records.values(), key=lambda record: not _has_begun(ledger, record)):
        trail = _publishing_trail(ledger, record)
        if trail is None:
            continue
        writer = writers.setdefault(trail.next_key(), trail)
        if writer is not trail and not _has_begun(ledger, record) and not _waited_in_vain(trail):
            waiting.add(record)
            trail.awaited = writer
            if ledger.states is not None:
                writer.branches |= {_common_length(writer, trail)}
    return {request_id: int(ledger.tokens[record]) for request_id, record in records.items() if record not in waiting}


def prompt_identity(ledger: Ledger, record: int) -> Hashable | None:
    """See `CacheCore.prompt_identity`."""
    trail = ledger.trails.get(record)
    if trail is None or not trail.open or not trail.publishes or trail.prompt.marks:
        return None
    cached = int(ledger.tokens[record])
    if len(trail) <= cached or ledger.trusted[record] < cached:
        return None
    return cached, trail.prompt.root, bytes(trail.tokens)


def join_twins(ledger: Ledger, prefixes: PrefixIndex, requests: Requests, leaders: Ints) -> None:
    """See `CacheCore.join_twins`."""
    ledger.check_ready(requests)
    sources = requests.records[leaders]
    followers = (sources != requests.records).nonzero()[0].tolist()
    gained = ledger.tokens[sources] - ledger.tokens[requests.records]
    reused_tokens = prefixes.reused_tokens + int(gained.sum())

    def change() -> None:
        clones = {}
        for row in followers:
            source = sources.item(row)
            clone = ledger.clone(source)
            ledger.trails[clone] = ledger.trails[source].copy()  # Unlike a fork, a twin will be fed the same prompt.
            clones[requests.ids[row]] = clone
        ledger.bind(clones)
        count()

    def count() -> None:
        if any(ledger.records[requests.ids[row]] != requests.records[row] for row in followers):
            prefixes.reused_tokens = reused_tokens

    ledger.atomically(change, repair=count)


def _take_new_pages(ledger: Ledger, prefixes: PrefixIndex, request_id: RequestId) -> None:
    """Moves a request that has computed nothing yet up to the longest prefix that is cached."""
    record = ledger.records[request_id]
    trail = _publishing_trail(ledger, record)
    if trail is None or _has_begun(ledger, record):
        return
    key = trail.next_key()
    if all(group.window or key in group.pool.published or group.pool.find_on_host(key) for group in ledger.groups):
        hit = prefixes.match(trail)
        if hit.length > ledger.tokens[record]:
            hit.trail.awaited = None
            prefixes.start(request_id, hit)


def _waited_in_vain(trail: Trail) -> bool:
    """Whether the page that a request waited for has been computed, yet did not help it. It must not queue again."""
    return trail.awaited is not None and len(trail.awaited.digests) > len(trail.digests)


def _has_begun(ledger: Ledger, record: int) -> bool:
    """Whether a request has tokens of its own."""
    return bool(ledger.tokens[record] > ledger.reused[record])


def _publishing_trail(ledger: Ledger, record: int) -> Trail | None:
    """A request's trail, if its next page is one of its prompt that it can publish and that others can reuse."""
    trail = ledger.trails.get(record)
    if trail is None or not trail.publishes or ledger.trusted[record] < ledger.tokens[record]:
        return None
    if ledger.tokens[record] // ledger.page_size >= trail.reusable_pages:
        return None
    return trail


def _common_length(first: Trail, second: Trail) -> int:
    """The leading tokens whose pages the second prompt could take from the first."""
    length = min(len(first), second.reusable_pages * second.page_size)
    ends = np.flatnonzero(first.ids(0, length) != second.ids(0, length))[:1].tolist()
    different_marks = first.prompt.marks.items() ^ second.prompt.marks.items()
    ends += [index * first.page_size for index, _ in different_marks]
    return min([length, *ends])
