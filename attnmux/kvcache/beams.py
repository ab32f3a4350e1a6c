"""Forking a request, and reordering beams: by their parents, or token by token from a `cache_indirection`.

All three build new records beside the old ones, and then hand all the ids over in one write.
"""

import numpy as np

from attnmux.arrays import Ints, IntsLike, as_array, as_ints, ceil_div
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.group import LayerGroup
from attnmux.kvcache.ids import RequestId, as_id_list
from attnmux.kvcache.ledger import Ledger
from attnmux.kvcache.prompt import Span
from attnmux.kvcache.storage import Move, Storage
from attnmux.kvcache.tables import RELEASED


def fork(ledger: Ledger, parent: int, child: RequestId) -> None:
    """Creates a request that shares the history and the pages of the record `parent`."""
    ledger.atomically(lambda: ledger.bind({child: ledger.clone(parent)}))


def follow_parents(ledger: Ledger, request_ids: object, parents: IntsLike) -> None:
    """Beam `b` continues the history of `request_ids[parents[b]]`, whose pages it shares."""
    requests = ledger.find(request_ids)
    ledger.check_ready(requests)
    count = len(requests.ids)
    sources = requests.records[as_ints(parents, "parents", count, count - 1)]
    changing = (sources != requests.records).nonzero()[0]

    def change() -> None:
        ledger.bind({requests.ids[beam]: ledger.clone(int(sources[beam])) for beam in changing})

    ledger.atomically(change)


def follow_indirection(ledger: Ledger, storage: Storage, request_ids: object, cache_indirection: object) -> None:
    """Token `t` of beam `b` of request `r` becomes that of its beam `cache_indirection[r, b, t]`.

    A page whose tokens all come from one page is shared. Only the others are assembled by copying.
    """
    if ledger.states is not None:
        raise UnsupportedError(
            "recurrent state cannot be mixed token by token: reorder by parents, not cache_indirection"
        )
    if ledger.stripes is not None:
        raise UnsupportedError("across ranks, reorder by parents, not cache_indirection")
    indirection = as_array(cache_indirection, "cache_indirection")
    grid = np.array(as_id_list(request_ids), object)
    requests = ledger.find(grid.ravel())
    ledger.check_ready(requests)
    _check_shape(indirection, grid.shape)
    beams = requests.records.reshape(indirection.shape[:2])
    holders = _check_holders(ledger, beams, indirection)
    gathers = [
        [_Gather(ledger, group, records, each) for group in ledger.groups]
        for records, each in zip(beams, holders, strict=True)
    ]
    for group in ledger.groups:
        group.require(sum(by_group[group.index].num_mixed for by_group in gathers))

    def change() -> None:
        new_records: list[int] = []
        for records, by_group in zip(beams, gathers, strict=True):
            mixed = _mixed_histories(ledger, records)
            for gather in by_group:
                gather.fill(storage, mixed)
            new_records += mixed
        ledger.bind(dict(zip(requests.ids, new_records, strict=True)))

    ledger.atomically(change)


def _check_shape(indirection: Ints, ids_shape: tuple[int, ...]) -> None:
    """The ids may be nested like the first two axes, or flat."""
    shape = indirection.shape
    if len(shape) != 3 or 0 in ids_shape or ids_shape not in (shape[:2], (shape[0] * shape[1],)):
        raise InvalidInputError(
            f"cache_indirection must be [requests, beams, tokens] for request_ids of shape {list(ids_shape)}, "
            f"got {list(shape)}"
        )


def _check_holders(ledger: Ledger, beams: Ints, indirection: Ints) -> list[Ints]:
    """Each request's `[beams, tokens]` part of the indirection, cut to the request's length."""
    lengths = ledger.tokens[beams]
    if (lengths != lengths[:, :1]).any() or ledger.context_len[beams].any():
        raise InvalidInputError("cache_indirection needs the beams of a request equally long, and on one rank")
    if indirection.shape[2] < lengths.max():
        raise InvalidInputError(
            f"cache_indirection has {indirection.shape[2]} tokens, expected {lengths.max()} or more"
        )
    holders = [each[:, :length] for each, length in zip(indirection, lengths[:, 0], strict=True)]
    num_beams = beams.shape[1]
    if any(((each < 0) | (each >= num_beams)).any() for each in holders):
        raise InvalidInputError(f"cache_indirection must name beams from 0 to {num_beams - 1}")
    return holders


def _mixed_histories(ledger: Ledger, beams: Ints) -> list[int]:
    """New records for beams that trade tokens: their ids are then unknown, and each may hold reused or loaded ones."""
    most_reused = beams[ledger.reused[beams].argmax()]
    most_loaded = beams[ledger.loaded[beams].argmax()]
    joints = ledger.joints_of(beams)
    records = []
    for beam in beams.tolist():
        record = ledger.copy_history(beam)
        ledger.forget_from(record, 0)
        if record in ledger.trails:
            ledger.trails[record].open = False
        ledger.reused[record] = ledger.reused[most_reused]
        ledger.provenance[record] = ledger.provenance[most_reused]
        ledger.loaded[record] = ledger.loaded[most_loaded]
        ledger.loaded_provenance[record] = ledger.loaded_provenance[most_loaded]
        ledger.add_joints(record, joints)
        records.append(record)
    return records


class _Gather:
    """Where the tokens of one request's beams come from, in one layer group. Building one changes nothing."""

    def __init__(self, ledger: Ledger, group: LayerGroup, beams: Ints, holders: Ints) -> None:
        size = group.page_size
        self._ledger = ledger
        self._group = group
        self._length = holders.shape[1]
        self._holes = [group.holes[beam] for beam in beams.tolist() if beam in group.holes]
        self._first_kept = group.released[beams].max()
        old_tables = np.stack([ledger.pages(group, record) for record in beams])
        self._positions = np.arange(ceil_div(self._length, size) * size).reshape(-1, size)  # [pages, page size]
        # The unfilled end of the last page counts as coming from where the last token does.
        positions = np.minimum(self._positions, self._length - 1)
        self._source_pages = old_tables[holders[:, positions], positions // size]  # [beams, pages, page size]
        # For each page but the first, the page before it in the table that it comes from.
        self._previous_pages = old_tables[holders[:, positions[1:, 0]], np.arange(len(positions))[:-1]]
        self._is_released = (old_tables == RELEASED).any(axis=0)
        has_several_sources = (self._source_pages != self._source_pages[..., :1]).any(axis=-1)
        self._is_mixed = has_several_sources & ~self._is_released  # [beams, pages]
        self.num_mixed = int(self._is_mixed.sum())

    def fill(self, storage: Storage, records: list[int]) -> None:
        """Gives each beam's new record its page table."""
        group = self._group
        tables = np.where(self._is_released, RELEASED, self._source_pages[..., 0])
        assembled = self._assemble(storage)
        tables[self._is_mixed] = assembled
        follows_a_joint = (tables[:, :-1] != self._previous_pages) & ~self._is_mixed[:, 1:]
        for record, pages, joints in zip(records, tables, follows_a_joint, strict=True):
            self._ledger.share(group, record, pages)
            self._ledger.add_joints(record, (joints.nonzero()[0] + 1).tolist())
            group.released[record] = self._first_kept
            if self._holes:
                group.holes[record] = Span(
                    min(hole.start for hole in self._holes), max(hole.end for hole in self._holes)
                )
        group.pool.release(assembled)  # The tables hold them now.

    def _assemble(self, storage: Storage) -> Ints:
        """Copies the tokens of each mixed page into a new one."""
        size = self._group.page_size
        pages = self._group.pool.take(self.num_mixed)
        _, indices = self._is_mixed.nonzero()
        filled = self._positions[indices] < self._length
        offsets = np.arange(size)
        sources = self._source_pages[self._is_mixed] * size + offsets
        targets = pages[:, None] * size + offsets
        storage.copy_slots([Move(self._group.index, sources[filled], targets[filled])])
        storage.summarise(self._group.index, pages)
        return pages
