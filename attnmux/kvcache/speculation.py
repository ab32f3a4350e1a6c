"""Taking back the last tokens of a request: all of them, or all but one path of a tree."""

from collections.abc import Callable
from functools import partial

import numpy as np

from attnmux.arrays import Ints, IntsLike, as_int, as_ints, ranges
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache import windows
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.prefix import PrefixIndex
from attnmux.kvcache.storage import Move, SlotWrite, Storage


def rewind(ledger: Ledger, record: int, num_tokens: int) -> None:
    """Drops a request's last tokens, with their ids and their provenance."""
    count = _check_reach(ledger, record, num_tokens, "num_tokens")
    if not count:
        return
    tokens = int(ledger.tokens[record]) - count
    shorten = _shortening(ledger, record, count)

    def change() -> None:
        ledger.forget_from(record, tokens)
        shorten()
        _forget_if_empty(ledger, record)

    ledger.atomically(change, repair=change)


def keep_path(
    ledger: Ledger, storage: Storage, prefixes: PrefixIndex, record: int, num_draft: int, accepted: IntsLike
) -> None:
    """Moves the accepted ones of a request's last `num_draft` tokens together, and drops the others."""
    count = _check_reach(ledger, record, num_draft, "num_draft")
    path = _check_path(ledger, record, count, accepted)
    start = int(ledger.tokens[record]) - count
    num_unmoved = int(np.count_nonzero(path == np.arange(len(path))))  # The path rises, so these come first.
    unmoved_end = start + num_unmoved
    tokens = start + len(path)
    if ledger.states is not None and num_unmoved < len(path):
        raise UnsupportedError(
            f"accepted={path.tolist()} skips a draft, but recurrent state has seen the drafts in a row: "
            "keep only the first of them"
        )
    if ledger.stripes is not None and num_unmoved < len(path):
        raise UnsupportedError(
            f"accepted={path.tolist()} skips a draft, so tokens would have to move between ranks: "
            "keep only the first of them"
        )
    shorten = _shortening(ledger, record, count - len(path))
    # After causal steps, a token that moves has seen one that is dropped, so only the unmoved ones stay trusted.
    in_one_tree = _lies_in_one_tree(ledger, record, start, unmoved_end)
    moved = path[num_unmoved:]
    moved_ids = _names(ledger, record, start + moved)
    writes = _read_moved_tokens(ledger, storage, record, count, moved, num_unmoved)

    def change() -> None:
        storage.write_slots(writes)
        ledger.forget_from(record, unmoved_end)
        if record in ledger.trails:
            ledger.trails[record].append(moved_ids)
        if len(path) < count:
            shorten()
            _forget_if_empty(ledger, record)
        ledger.tree_end[record] = 0
        if writes:
            _summarise_from(ledger, storage, record, int(ledger.slots[record]) - len(moved))
        if in_one_tree:
            ledger.trusted[record] = tokens
            prefixes.publish(record)

    ledger.atomically(change, repair=change)


def _check_reach(ledger: Ledger, record: int, given: int, name: str) -> int:
    """Checks a number of last tokens. A context that is split across ranks cannot be taken back."""
    length = ledger.tokens[record]
    count = as_int(given, name, 0, max(length - ledger.context_len[record], 0))
    if count and not windows.has_history(ledger, np.array([record]), np.array([length - count]))[0]:
        raise _released(name, count)
    return count


def _check_path(ledger: Ledger, record: int, num_draft: int, accepted: IntsLike) -> Ints:
    path = as_ints(accepted, "accepted", high=max(num_draft - 1, 0))
    if len(path) > num_draft or (np.diff(path) <= 0).any():
        raise InvalidInputError(f"accepted must be rising indices below num_draft={num_draft}, got {path.tolist()}")
    start = ledger.tokens[record] - num_draft
    if len(path) and not ledger.context_len[record] and not windows.holds_from(ledger, record, start):
        raise _released("num_draft", num_draft)
    return path


def _released(name: str, count: int) -> InvalidInputError:
    return InvalidInputError(
        f"{name}={count} reaches pages that the window has released; raise KvCacheConfig.max_rewind_tokens"
    )


def _lies_in_one_tree(ledger: Ledger, record: int, start: int, unmoved_end: int) -> bool:
    """Whether the drafts end with all of one step's tree, and the path keeps every token that the tree grew from."""
    tree_start = ledger.trusted[record]
    ends_with_tree = tree_start < ledger.tree_end[record] == ledger.tokens[record]
    return bool(ends_with_tree and start <= tree_start <= unmoved_end)


def _names(ledger: Ledger, record: int, positions: Ints) -> Ints:
    """The ids of the tokens at these rising positions, as far as they are known."""
    trail = ledger.trails.get(record)
    if trail is None or not len(positions):
        return positions[:0]
    known = positions[positions < len(trail)]
    ids: Ints = trail.ids(positions[0], len(trail))[known - positions[0]]
    return ids


def _shortening(ledger: Ledger, record: int, count: int) -> Callable[[], None]:
    """A change, safe to repeat, that drops the pages and the recurrent state of a request's last `count` tokens.

    Raises:
        InvalidInputError: The recurrent state from before those tokens is not kept.
    """
    tokens = int(ledger.tokens[record]) - count
    slots = int(ledger.slots[record])
    if ledger.stripes is not None:
        slots = int(ledger.stripes.count_before(tokens))
    elif not ledger.remote_tail[record]:
        slots -= count
    states = ledger.states
    if states is not None:
        if tokens and not states.reaches(record, count):
            raise _state_is_gone(count, states.reach)
        history = states.rewound(record, count)

    def shorten() -> None:
        ledger.truncate(record, slots)
        if states is not None:
            states.assign(record, history)
        ledger.tokens[record] = tokens

    return shorten


def _state_is_gone(count: int, reach: int) -> InvalidInputError:
    if count > reach:
        cause = f"KvCacheConfig.max_rewind_tokens is {reach} (PagedModel sets it to max_draft_tokens)"
    else:
        cause = "it lies before a prefix hit or an earlier rewind's reach, or in a step that wrote no checkpoints()"
    return InvalidInputError(f"the recurrent state from {count} tokens ago is not kept: {cause}")


def _forget_if_empty(ledger: Ledger, record: int) -> None:
    if not ledger.tokens[record]:  # Nothing is left of its history.
        ledger.notes.pop(record, None)
        ledger.partner_cache[record] = 0


def _read_moved_tokens(
    ledger: Ledger, storage: Storage, record: int, num_draft: int, moved: Ints, num_unmoved: int
) -> list[SlotWrite]:
    """Reads the drafts that move, having made the pages that they go to the request's own."""
    if not len(moved) or ledger.remote_tail[record]:
        return []
    first_draft = ledger.slots[record] - num_draft
    sources = first_draft + moved
    targets = first_draft + num_unmoved + np.arange(len(moved))
    _unshare(ledger, storage, record, np.unique(targets // ledger.page_size))
    moves = [Move(group.index, group.locate(record, sources), group.locate(record, targets)) for group in ledger.groups]
    return storage.read_slots(moves)


def _summarise_from(ledger: Ledger, storage: Storage, record: int, first_slot: int) -> None:
    """Renews the summaries of the full pages to which tokens have moved."""
    indices = np.arange(first_slot // ledger.page_size, ledger.slots[record] // ledger.page_size)
    for group in ledger.groups:
        storage.summarise(group.index, group.pages_at(record, indices))


def _unshare(ledger: Ledger, storage: Storage, record: int, indices: Ints) -> None:
    """Replaces the shared ones among a request's pages at these indices with copies. What it holds stays the same."""
    shared = {group: indices[group.pool.is_shared(group.pages_at(record, indices))] for group in ledger.groups}
    for group, to_copy in shared.items():
        group.require(len(to_copy))
    for group, to_copy in shared.items():
        if len(to_copy):
            ledger.atomically(partial(_copy_pages, ledger, storage, group, record, to_copy))


def _copy_pages(ledger: Ledger, storage: Storage, group: LayerGroup, record: int, indices: Ints) -> None:
    originals = group.pages_at(record, indices)
    copies = group.pool.take(len(indices))
    whole = np.full(len(indices), group.page_size)
    storage.copy_slots([Move(group.index, ranges(originals * whole, whole), ranges(copies * whole, whole))])
    storage.summarise(group.index, copies)
    ledger.touch(record)
    ledger.add_joints(record, (indices + 1).tolist())
    group.tables.write(group.tables.start[record] + indices, copies)
    group.pool.release(originals)
