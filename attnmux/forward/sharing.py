"""Finding the leading pages that several rows have in common, so that they can be read once for all their queries.

Whether that pays is for each backend to decide. The search sorts the rows once for each level, and compares page tables
little further than they agree.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attnmux.arrays import Ints, indptr, ranges
from attnmux.forward.segments import Group, Segments
from attnmux.forward.visibility import visibility_of
from attnmux.kvcache.views import PageTable
from attnmux.metadata.params import PlanParams

_LEVELS = 3  # a system prompt, a document under it, and beams under that
_MAX_QUERY_HEAD_PAIRS = 64  # A row with more fills a kernel's tile by itself.
_FIRST_COMPARISON = 2**15  # So many table entries take no longer to compare than the NumPy calls take to make.


@dataclass(frozen=True, kw_only=True)
class SharedPrefixes:
    """Runs of whole pages that several segments of a group have in common. A run may follow an earlier one.

    Attributes:
        group: The group that was searched.
        sharers: For each prefix, how many segments share it.
        members: The indices of those segments in the group, prefix after prefix.
        q_len: For each prefix, the queries of all its members.
        first_key: For each prefix, where it begins among the keys of a member.
        k_len: For each prefix, its keys.
        shared_keys: For each segment of the group, how many of its leading keys are in prefixes.
    """

    group: Group
    sharers: Ints
    members: Ints
    q_len: Ints
    first_key: Ints
    k_len: Ints
    shared_keys: Ints

    @property
    def count(self) -> int:
        """The number of prefixes."""
        return len(self.sharers)

    def own_group(self) -> Group:
        """Returns the searched group without the prefixes. Each segment keeps at least one key."""
        segments = self.group.segments
        return self.group._replace(segments=segments.keys(self.shared_keys, segments.k_len - self.shared_keys))

    def shared_group(self) -> Group:
        """Returns a group with one unmasked segment for each prefix, whose queries are listed in `tokens`."""
        segments = self.group.segments
        leaders = self.members[indptr(self.sharers)[:-1]]  # Any member's page table would do.
        prefixes = Segments(
            row=segments.row[leaders],
            q_start=indptr(self.q_len)[:-1],
            q_len=self.q_len,
            k_start=segments.k_start[leaders] + self.first_key,
            k_len=self.k_len,
            offset=self.k_len,
        )
        tokens = ranges(segments.q_start[self.members], segments.q_len[self.members])
        return self.group._replace(segments=prefixes, causal=False, tokens=tokens)


class _Level(NamedTuple):
    """The prefixes that one pass finds. A segment is in at most one of them."""

    members: Ints  # segments, prefix after prefix
    sharers: Ints  # for each prefix
    first_page: Ints
    pages: Ints


def find_shared_prefixes(group: Group, table: PageTable, params: PlanParams) -> SharedPrefixes | None:
    """Searches the page tables of a group's segments for common prefixes.

    Args:
        group: Segments that read their keys from pages.
        table: The step's page table for the layer.
        params: The layer.

    Returns:
        The prefixes. None if there are none, if the table is not on the host, or if the layer's `Visibility` or the
        group's window rules sharing out.
    """
    segments = group.segments
    if table.host is None or not table.may_share or segments.size < 2:
        return None
    if group.window or not visibility_of(params).shares_prefixes:
        return None

    starts = table.starts[segments.row] + segments.k_start // params.page_size
    shareable = _shareable_pages(segments, params)
    shared_pages = np.zeros(segments.size, np.int64)
    levels = []
    for _ in range(_LEVELS):
        level = _next_level(table.host, starts, shared_pages, shareable)
        if level is None:
            break
        levels.append(level)
        shared_pages[level.members] += level.pages.repeat(level.sharers)
    if not levels:
        return None

    found = _Level(*map(np.concatenate, zip(*levels, strict=True)))
    return SharedPrefixes(
        group=group,
        sharers=found.sharers,
        members=found.members,
        q_len=np.add.reduceat(segments.q_len[found.members], indptr(found.sharers)[:-1]),
        first_key=found.first_page * params.page_size,
        k_len=found.pages * params.page_size,
        shared_keys=shared_pages * params.page_size,
    )


def _shareable_pages(segments: Segments, params: PlanParams) -> Ints:
    """Counts the whole pages that all of a segment's queries see, short of its last key, which stays its own."""
    pages = np.minimum(segments.k_len - 1, segments.offset) // params.page_size
    starts_a_page = segments.k_start % params.page_size == 0
    has_few_queries = segments.q_len * params.group_size <= _MAX_QUERY_HEAD_PAIRS
    return np.where(starts_a_page & has_few_queries, pages, 0)


def _next_level(entries: Ints, starts: Ints, shared_pages: Ints, shareable: Ints) -> _Level | None:
    """Finds the segments that have the same page after their `shared_pages`, and how far they then agree."""
    starts = starts + shared_pages
    pages_left = shareable - shared_pages
    candidates = (pages_left > 0).nonzero()[0]
    candidates = candidates[np.argsort(entries[starts[candidates]], kind="stable")]
    next_page = entries[starts[candidates]]
    same = next_page[1:] == next_page[:-1]
    if not same.any():
        return None

    like_previous = np.concatenate([[False], same])
    like_next = np.concatenate([same, [False]])
    is_member = like_previous | like_next
    members = candidates[is_member]
    leaders = (~like_previous[is_member]).nonzero()[0]  # the place of each prefix's first member
    sharers = np.add.reduceat(np.ones_like(members), leaders)

    most = np.minimum.reduceat(pages_left[members], leaders)
    leader_starts = starts[members[leaders]]
    common = _common_entries(entries, starts[members], leader_starts.repeat(sharers), most.repeat(sharers))
    pages = np.minimum.reduceat(common, leaders)
    return _Level(members=members, sharers=sharers, first_page=shared_pages[members[leaders]], pages=pages)


def _common_entries(entries: Ints, left: Ints, right: Ints, most: Ints) -> Ints:
    """Counts for each pair of places in `entries` how many entries agree from there on, up to `most`.

    It compares stretches that double in width, so long tables that part early cost little.
    """
    common = most.copy()
    pending = (left != right).nonzero()[0]
    compared = 0
    width = max(_FIRST_COMPARISON // len(most), 8)
    while len(pending):
        left_at = left[pending] + compared
        right_at = right[pending] + compared
        room = len(entries) - max(left_at.max(), right_at.max())
        stretch = int(min(width, room, most[pending].max() - compared))
        stretches = sliding_window_view(entries, stretch)
        differs = stretches[left_at] != stretches[right_at]

        parts = differs.any(1)
        parted = pending[parts]
        common[parted] = np.minimum(compared + differs.argmax(1)[parts], most[parted])
        compared += stretch
        pending = pending[~parts & (most[pending] > compared)]
        width *= 2
    return common
