"""Finding the leading pages that several rows have in common, so that they can be read once for all their queries.

Whether that pays is for each backend to decide. The search sorts the rows by their next page once for each level. The
manager tracks where its tables can agree again after they have parted, so a few entries of each row tell how far it
shares. A caller's own tables promise nothing, and are compared entry by entry.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from attnmux.arrays import Ints, indptr, ranges
from attnmux.forward.segments import Group, Segments
from attnmux.forward.visibility import visibility_of
from attnmux.kvcache.views import PageTable, TrackedTable
from attnmux.metadata.params import PlanParams

_LEVELS = 3  # a system prompt, a document under it, and beams under that
_MAX_QUERY_HEAD_PAIRS = 64  # A row with more fills a kernel's tile by itself.
_FIRST_COMPARISON = 2**14  # So many table entries take no longer to compare than the NumPy calls take to make.
_LARGEST_COMPARISON = 2**17  # So many still fit the processor's cache.
_NARROWEST_STRETCH = 8
_MOST_SINGLE_COMPARISONS = 3  # So few pairs of tables are compared faster one by one than as a matrix.
_MOST_JOINTS = 32  # With more, as among beams that trade tokens, probing before each saves nothing.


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

    first_pages = segments.k_start // params.page_size
    starts = table.starts[segments.row] + first_pages
    if not _has_repeats(table.host[starts[segments.k_len > params.page_size]]):
        return None

    search = _Search(table.host, starts, first_pages, _shareable_pages(segments, params), _joints_of(table))
    levels: list[_Level] = []
    while len(levels) < _LEVELS and (level := search.next_level()):
        levels.append(level)
    if not levels:
        return None

    found = levels[0]
    if len(levels) > 1:
        found = _Level(*map(np.concatenate, zip(*levels, strict=True)))
    return SharedPrefixes(
        group=group,
        sharers=found.sharers,
        members=found.members,
        q_len=np.add.reduceat(segments.q_len[found.members], indptr(found.sharers)[:-1]),
        first_key=found.first_page * params.page_size,
        k_len=found.pages * params.page_size,
        shared_keys=search.shared_pages * params.page_size,
    )


def _shareable_pages(segments: Segments, params: PlanParams) -> Ints:
    """Counts the whole pages that all of a segment's queries see, short of its last key, which stays its own."""
    pages: Ints = np.minimum(segments.k_len - 1, segments.offset) // params.page_size
    starts_a_page = segments.k_start % params.page_size == 0
    has_few_queries = segments.q_len * params.group_size <= _MAX_QUERY_HEAD_PAIRS
    pages *= starts_a_page & has_few_queries
    return pages


def _has_repeats(pages: Ints) -> bool:
    return len(set(pages.tolist())) < len(pages)


def _joints_of(table: PageTable) -> frozenset[int] | None:
    """The only indices at which the rows can agree again after they have parted, or None if that may be anywhere."""
    if not isinstance(table, TrackedTable) or table.joints is None:
        return None
    joints = table.joints()
    return joints if len(joints) <= _MOST_JOINTS else None


class _Search:
    """Finds the segments' common pages, a level at a time.

    Args:
        entries: The page tables.
        starts: Where each segment's pages begin in `entries`.
        first_pages: Where they begin in the table of the segment's row.
        shareable: How many of them it may share.
        joints: The result of `_joints_of`.

    Attributes:
        shared_pages: For each segment, its pages in the prefixes that have been found.
    """

    def __init__(
        self, entries: Ints, starts: Ints, first_pages: Ints, shareable: Ints, joints: frozenset[int] | None
    ) -> None:
        self.shared_pages = np.zeros(len(starts), np.int64)
        self._entries = entries
        self._starts = starts
        self._first_pages = first_pages
        self._shareable = shareable
        self._joints = joints
        self._candidates = (shareable > 0).nonzero()[0]  # the segments that may share more

    def next_level(self) -> _Level | None:
        """Finds the segments that have the same page after their `shared_pages`, and how far they then agree."""
        starts = self._starts + self.shared_pages
        next_pages = self._entries[starts[self._candidates]]
        if not _has_repeats(next_pages):
            return None
        places, sharers = _equal_values(next_pages)
        members = self._candidates[places]
        leaders = indptr(sharers)[:-1]  # the place of each prefix's first member
        found_before = self.shared_pages[members]
        pages_left = self._shareable[members] - found_before
        most = np.minimum.reduceat(pages_left, leaders)
        if self._joints is None:
            pages = self._compare_all(starts[members], sharers, leaders, most)
        else:
            joints = [joint - self._first_pages[members] - found_before for joint in self._joints]
            pages = self._compare_a_few(starts[members], sharers, leaders, most, joints)
        found_now = pages.repeat(sharers)
        self.shared_pages[members] = found_before + found_now
        self._candidates = members[pages_left > found_now]
        return _Level(members=members, sharers=sharers, first_page=found_before[leaders], pages=pages)

    def _compare_all(self, starts: Ints, sharers: Ints, leaders: Ints, most: Ints) -> Ints:
        """Counts each prefix's pages, up to `most`, by comparing every member with the first."""
        common = _common_entries(self._entries, starts, starts[leaders].repeat(sharers), most.repeat(sharers))
        pages: Ints = np.minimum.reduceat(common, leaders)
        return pages

    def _compare_a_few(self, starts: Ints, sharers: Ints, leaders: Ints, most: Ints, joints: list[Ints]) -> Ints:
        """Does the same for the manager's tables. `joints` has each joint's distance from each member's start.

        It compares one member of a prefix with the first. The others agree as far if they have the same last page, and
        the same page before each joint. If some have not, one of those is compared next.
        """
        entries = self._entries
        leader_starts = starts[leaders].repeat(sharers)
        pages = most.copy()
        prefixes = np.arange(len(sharers))
        samples = leaders + sharers - 1
        while True:
            pages[prefixes] = _common_entries(entries, starts[samples], leader_starts[samples], pages[prefixes])
            last = (pages - 1).repeat(sharers)
            differs = entries[starts + last] != entries[leader_starts + last]
            for joint in joints:
                before = np.minimum(np.maximum(joint - 1, 0), last)
                differs |= entries[starts + before] != entries[leader_starts + before]
            if not np.count_nonzero(differs):
                return pages
            # Taking the middle one of them halves their number even if they come in the order of their forks.
            counts = np.add.reduceat(differs, leaders, dtype=np.int64)
            prefixes = counts.nonzero()[0]
            samples = differs.nonzero()[0][(indptr(counts)[:-1] + counts // 2)[prefixes]]


def _equal_values(values: Ints) -> tuple[Ints, Ints]:
    """Finds the values that occur more than once. Returns their places, value after value, and the count of each."""
    order = values.argsort(kind="stable")
    in_order = values[order]
    is_bound = np.ones(len(values) + 1, bool)
    is_bound[1:-1] = in_order[1:] != in_order[:-1]
    bounds = is_bound.nonzero()[0]
    counts = bounds[1:] - bounds[:-1]
    repeats = counts > 1
    return order[repeats.repeat(counts)], counts[repeats]


def _common_entries(entries: Ints, left: Ints, right: Ints, most: Ints) -> Ints:
    """Counts for each pair of places in `entries` how many entries agree from there on, up to `most`."""
    if len(most) <= _MOST_SINGLE_COMPARISONS:
        return _compare_one_by_one(entries, left, right, most)
    width = most.item(most.argmax())
    if len(most) * width > _FIRST_COMPARISON:
        return _compare_in_stretches(entries, left, right, most)
    columns = np.arange(width + 1)
    differs = entries.take(left[:, None] + columns, mode="clip") != entries.take(right[:, None] + columns, mode="clip")
    differs[:, width] = True
    common: Ints = np.minimum(differs.argmax(1), most)
    return common


def _compare_one_by_one(entries: Ints, left: Ints, right: Ints, most: Ints) -> Ints:
    common = most.copy()
    for pair, (first, second, count) in enumerate(zip(left.tolist(), right.tolist(), most.tolist(), strict=True)):
        differs = entries[first : first + count] != entries[second : second + count]
        place = differs.argmax()
        if differs[place]:
            common[pair] = place
    return common


def _compare_in_stretches(entries: Ints, left: Ints, right: Ints, most: Ints) -> Ints:
    """Compares stretches that double in width, so long tables that part early cost little."""
    common = most.copy()
    pending = (left != right).nonzero()[0]
    compared = 0
    width = max(_FIRST_COMPARISON // len(most), _NARROWEST_STRETCH)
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
        width = max(min(2 * width, _LARGEST_COMPARISON // max(len(pending), 1)), _NARROWEST_STRETCH)
    return common
