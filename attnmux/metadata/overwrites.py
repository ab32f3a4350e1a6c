"""Finds where the caller's block tables make a step write over cached tokens of its own rows.

That is a mistake only if a query can still see those tokens. An engine with a sliding window may use its pages as a
ring, or leave stale ids in the entries behind the window. The window is an argument of `forward`, so the step only
records what it overwrites, and each plan checks that against its own window before anything is written.
"""

from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints
from attnmux.errors import InvalidInputError
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import NewKeys, Rows


class Overwritten(NamedTuple):
    """Table entries in which a row loses cached tokens. Tokens are counted by their slot within the request."""

    row: Ints
    page: Ints
    first_token: Ints
    last_token: Ints
    first_query: Ints  # The row's first new token. No later query looks further back.

    def check_hidden(self, params: PlanParams) -> None:
        """Raises InvalidInputError if the layers of this plan would attend over a lost token."""
        visible = np.ones(len(self.row), bool)
        if params.window:
            visible = self.first_query - self.last_token < params.window - params.sink_tokens
            visible |= self.first_token < params.sink_tokens
        if params.chunk:
            visible &= self.last_token // params.chunk == self.first_query // params.chunk
        if visible.any():
            i = visible.argmax()
            raise InvalidInputError(
                f"block_ids_per_seq makes this step overwrite page {self.page[i]}, which holds cached token "
                f"{self.last_token[i]} of row {self.row[i]}, and no attention window hides that token"
            )


class Writes(NamedTuple):
    """What a step's cache write means for the step's own reads."""

    are_private: bool  # No other entry names a page that is written, so a kernel may write while it attends.
    overwritten: Overwritten | None = None
    pool_slots: Ints | None = None  # Those that are written, if the caller's tables name them on the host.


def examine_writes(
    rows: Rows, starts: Ints, entries: Ints, page_size: int, num_pages: int, dummy_page: int | None
) -> Writes:
    """Finds who else reads the pages that the step writes. Row `r` has its pages from `entries[starts[r]]` on.

    Any number of rows may write to `dummy_page`, since nobody wants their results.

    Raises:
        InvalidInputError: Two of the step's tokens go to one slot.
    """
    new_keys = rows.writes(rows.positions())
    key_entries = starts[new_keys.rows] + new_keys.slots // page_size
    pool_slots = np.sort(entries[key_entries] * page_size + new_keys.slots % page_size)
    written = pool_slots
    if dummy_page is not None:
        written = pool_slots[pool_slots // page_size != dummy_page]
    repeated = written[1:][written[1:] == written[:-1]]
    if len(repeated):
        raise InvalidInputError(f"block_ids_per_seq has two tokens write one slot of page {repeated[0] // page_size}")

    is_written = np.zeros(num_pages, bool)
    is_written[written // page_size] = True
    names_written_page = is_written.take(entries, mode="wrap")  # The ids are in range, and this mode is the fastest.
    if np.count_nonzero(names_written_page) == np.count_nonzero(is_written):
        return Writes(are_private=True, pool_slots=pool_slots)

    suspects = names_written_page.nonzero()[0]
    row = np.searchsorted(starts[: rows.num_real], suspects, side="right") - 1
    page = entries[suspects]
    page_start = (suspects - starts[row]) * page_size  # The row's first token in that page.
    first_query = _cached_slots(rows, new_keys)[row]
    num_cached = np.clip(first_query - page_start, 0, page_size)
    first_write = np.searchsorted(written, page * page_size)
    end_write = np.searchsorted(written, page * page_size + num_cached)
    lost = end_write > first_write

    # Rows that are admitted together may share a prefix that one of them computes in this very step. That row writes
    # whole pages, at the same place in its table, and a layer's writes all come before its attention.
    written_at = np.empty(num_pages, np.int64)
    written_at[entries[key_entries]] = new_keys.slots - new_keys.slots % page_size
    lost &= ~((end_write - first_write == page_size) & (written_at[page] == page_start))
    if rows.shard:
        lost &= page_start >= rows.shard.spent_pages(rows.num_contexts or 0, page_size)[row] * page_size
    if not lost.any():
        return Writes(are_private=False, pool_slots=pool_slots)
    overwritten = Overwritten(
        row=row[lost],
        page=page[lost],
        first_token=page_start[lost] + written[first_write[lost]] % page_size,
        last_token=page_start[lost] + written[end_write[lost] - 1] % page_size,
        first_query=first_query[lost],
    )
    if rows.stripes:  # Windows and chunks count positions, which here are further apart than slots.
        overwritten = overwritten._replace(
            first_token=rows.stripes.position_of(overwritten.first_token),
            last_token=rows.stripes.position_of(overwritten.last_token),
            first_query=rows.cached[overwritten.row],
        )
    return Writes(are_private=False, overwritten=overwritten, pool_slots=pool_slots)


def _cached_slots(rows: Rows, new_keys: NewKeys) -> Ints:
    """The slots that each row fills on this rank before the step."""
    if rows.stripes:
        stored: Ints = rows.stripes.count_before(rows.cached)
        return stored
    if rows.shard is None:
        return rows.cached
    slots = rows.slots.copy()
    np.minimum.at(slots, np.arange(rows.count)[new_keys.rows], new_keys.slots)
    return slots
