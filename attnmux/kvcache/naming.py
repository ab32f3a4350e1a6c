"""The ids of a whole step's tokens at once, for an integration that feeds the tokens and names them too."""

import numpy as np

from attnmux.arrays import Ints, indptr
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ids import RequestId, Requests
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.trail import TOKEN_BYTES


def count_unnamed(ledger: Ledger, requests: Requests, token_ids: Ints, lens: Ints) -> Ints:
    """See `CacheCore.count_unnamed`."""
    trails = map(ledger.trails.get, requests.records.tolist())
    named = np.array([-1 if trail is None else len(trail.tokens) // TOKEN_BYTES for trail in trails], np.int64)
    named_ahead = named - ledger.tokens[requests.records]
    starts = indptr(lens)
    for row in (named_ahead > 0).nonzero()[0].tolist():
        _check_names(ledger, requests.ids[row], token_ids[starts[row] : starts[row + 1]])
    return np.where(named_ahead < 0, 0, np.maximum(lens - named_ahead, 0))


def name_tokens(ledger: Ledger, prefixes: PrefixIndex, records: Ints, token_ids: Ints, lens: Ints) -> None:
    """Adds each row's ids to its record's trail, if it has one, and publishes the pages that lacked only those."""
    packed = token_ids.astype(np.int64, copy=False).tobytes()
    bounds = (indptr(lens) * TOKEN_BYTES).tolist()
    page_bytes = ledger.page_size * TOKEN_BYTES
    additions = []
    for record, start, end in zip(records.tolist(), bounds, bounds[1:], strict=False):
        trail = ledger.trails.get(record)
        if trail is not None and trail.open:
            additions.append((record, trail.tokens, len(trail.tokens), packed[start:end]))

    def change() -> None:
        for record, names, old_size, new_names in additions:
            names[old_size:] = new_names
            if len(names) // page_bytes > old_size // page_bytes:
                prefixes.publish(record)

    ledger.atomically(change, repair=change)


def _check_names(ledger: Ledger, request_id: RequestId, token_ids: Ints) -> None:
    """Raises InvalidInputError unless a request's next tokens match the ids that were named ahead."""
    record = ledger.records[request_id]
    cached = int(ledger.tokens[record])
    names = ledger.trails[record].ids(cached, cached + len(token_ids))
    differs = names != token_ids[: len(names)]
    if differs.any():
        i = differs.argmax()
        given = token_ids[i] if token_ids[i] >= 0 else "a token on the device"
        raise InvalidInputError(
            f"token {cached + i} of request {request_id!r} was announced as {names[i]}, got {given}; "
            f"its first {cached} tokens are cached, so give only the rest"
        )
