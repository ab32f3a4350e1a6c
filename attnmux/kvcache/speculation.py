"""Taking back the last tokens of a request: all of them, or all but one path of a tree."""

import numpy as np

from attnmux.arrays import Ints, IntsLike, as_int, as_ints
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import Ledger, RequestId
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.reservation import Reservation


def rewind(ledger: Ledger, prefixes: PrefixIndex, request_id: RequestId, num_tokens: int) -> None:
    row = ledger.row(request_id)
    _drop(ledger, prefixes, row, _check_reach(ledger, row, num_tokens, "num_tokens"))


def keep_path(ledger: Ledger, prefixes: PrefixIndex, request_id: RequestId, num_draft: int, accepted: IntsLike) -> None:
    row = ledger.row(request_id)
    count = _check_reach(ledger, row, num_draft, "num_draft")
    path = as_ints(accepted, "accepted", high=max(count - 1, 0))
    if len(path) > count or (np.diff(path) <= 0).any():
        raise InvalidInputError(f"accepted must be rising indices below num_draft={count}, got {path.tolist()}")
    start = ledger.tokens[row] - count
    if len(path) and not ledger.context_len[row] and not ledger.holds_from(row, start):
        raise _released("num_draft", count)
    moved = (path != np.arange(len(path))).nonzero()[0]
    if len(moved) and not ledger.remote_tail[row]:
        base = ledger.slots[row] - count
        _move(ledger, request_id, base + path[moved], base + moved)
    trusted = ledger.reusable[row] >= start and ledger.tree_end[row] == ledger.tokens[row]
    names = prefixes.cut(row, start)
    _drop(ledger, prefixes, row, count - len(path))
    if trusted:
        ledger.reusable[row] = ledger.tree_end[row] = ledger.tokens[row]
    if len(names):
        prefixes.record(row, names[path[path < len(names)]])


def _check_reach(ledger: Ledger, row: int, count: int, name: str) -> int:
    count = as_int(count, name, 0, max(ledger.tokens[row] - ledger.context_len[row], 0))
    if count and not ledger.has_history(row, ledger.tokens[row] - count):
        raise _released(name, count)
    return count


def _released(name: str, count: int) -> InvalidInputError:
    return InvalidInputError(
        f"{name}={count} reaches pages that the window has released; raise KvCacheConfig.max_rewind_tokens"
    )


def _drop(ledger: Ledger, prefixes: PrefixIndex, row: int, count: int) -> None:
    if count:
        prefixes.cut(row, ledger.tokens[row] - count)
        ledger.truncate(row, ledger.slots[row] - (0 if ledger.remote_tail[row] else count))
        ledger.tokens[row] -= count
        if not ledger.tokens[row]:
            ledger.notes.pop(row, None)


def _move(ledger: Ledger, request_id: RequestId, sources: Ints, targets: Ints) -> None:
    """Copies tokens within a request, having made the pages from the first target on its own."""
    ids, rows = ledger.find([request_id])
    own = Reservation(ledger, ids, rows, ledger.slots[rows], targets[:1])
    own.take()
    own.commit(ledger.tokens[rows])
    locate, row = ledger.locate, rows[0]
    ledger.copy_slots([(each.index, locate(each, row, sources), locate(each, row, targets)) for each in ledger.groups])
