"""The host's part in planning a step: shared prefixes, the table of segments, and bounds on the work list's size."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div
from attnmux.backends.hopper.geometry import Geometry
from attnmux.backends.hopper.layout import SEGMENT, Records
from attnmux.backends.hopper.variant import FEWEST_INVARIANT_BLOCKS, LATE_ROUNDS, Variant
from attnmux.forward.segments import Group
from attnmux.forward.sharing import SharedPrefixes, find_shared_prefixes
from attnmux.kvcache.views import PageTable
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing.card import Card


class Bounds(NamedTuple):
    """The most that the scheduler can make of a step. The host never learns the true numbers.

    Attributes:
        items: The items.
        queries: The entries in the list of queries.
        part_rows: The partial results, counted once for each head.
    """

    items: int
    queries: int
    part_rows: int


class Planner:
    """The host's work for a step. It touches no tensor, and takes a few array operations whatever the batch.

    Attributes:
        segments: The latest step's segments. Every token of the call is in at least one.
        tokens: The list that their `first_query` points into. None if each token is in just one segment, for then
            `first_query` is the token itself.
        num_tokens: The call's tokens.
        slices_per_item: The slices of heads that each item stands for.
        bounds: The room that the scheduler needs.
        stores_keys: Whether the kernel may write the cache itself in that step.
        stores_first: Whether it must do so before it attends. Otherwise it reads the new keys from the inputs.
        reads_copy: Whether the inputs are widening.py's copy of the cache, which still needs the cache's scales.
    """

    segments: Records
    tokens: Ints | None
    bounds: Bounds

    def __init__(self, params: PlanParams, card: Card) -> None:
        self.geometry = Geometry.of(params, card)
        self.num_tokens = 0
        self.slices_per_item = 0
        self.stores_keys = False
        self.stores_first = False
        self.reads_copy = False
        self._params = params
        self._may_store = Variant.of(params).stores_keys and params.paged
        self._prefixes: list[SharedPrefixes | None] = []  # for each group

    @property
    def num_shared_prefixes(self) -> int:
        """The prefixes that are read once for several rows."""
        return sum(prefixes.count for prefixes in self._prefixes if prefixes)

    def plan(self, groups: list[Group], step: Step, num_tokens: int, steady: bool) -> None:
        """Takes the arguments of `BatchKernel.plan`, for a call that has tokens."""
        params = self._params
        table = step.page_table(params.layer_group or 0) if params.paged else None
        if not steady:
            self._prefixes = [self._find_prefixes(group, table) for group in groups]
        groups = _with_prefixes_apart(groups, self._prefixes)

        # A row finds its own new keys among the inputs, but not those of another row. An eager step then leaves the
        # write to a launch of its own, which a graph cannot add.
        reads_own_keys = step.rows.shard is None and step.writes.are_private
        self.stores_keys = self._may_store and (reads_own_keys or params.graph)
        self.stores_first = self.stores_keys and not reads_own_keys
        self.reads_copy = table is None and any(group.source == "gathered" for group in groups)

        self.num_tokens = num_tokens
        self.segments = np.zeros(sum(group.segments.size for group in groups) + 1, SEGMENT)
        tables = []
        start = 0
        for group in groups:
            tables.append(self.segments[start : start + group.segments.size])
            self._describe(tables[-1], group, step, table)
            start += group.segments.size
        num_queries = self._cover_all_tokens(groups, tables)
        if not steady or params.batch_invariant:  # Only under batch invariance do the bounds grow with the keys.
            self._find_sizes(groups, num_queries)

    def _find_prefixes(self, group: Group, table: PageTable | None) -> SharedPrefixes | None:
        """Sharing must save a block for each row that then needs a merge, and one for each processor besides."""
        geometry = self.geometry
        prefixes = None if table is None else find_shared_prefixes(group, table, self._params)
        if prefixes is None:
            return None
        saved_reads = prefixes.sharers - ceil_div(prefixes.q_len, geometry.tile_queries)
        saved_blocks = int(np.dot(saved_reads, prefixes.k_len)) / geometry.block_keys
        if saved_blocks <= len(prefixes.members) + geometry.processors / geometry.num_slices:
            return None
        return prefixes

    def _describe(self, records: Records, group: Group, step: Step, table: PageTable | None) -> None:
        segments = group.segments
        rows = step.rows
        first_row = step.row_range(self._params.input_type)[0]
        records["first_query"] = segments.q_start
        records["num_queries"] = segments.q_len
        records["key_begin"] = segments.k_start
        records["num_keys"] = segments.k_len
        if group.causal or group.window:
            records["offset"] = segments.offset
            records["causal"] = group.causal
        if group.window:
            records["window"] = group.window
        if group.sink_queries:
            records["uses_sink_queries"] = True
        if self._params.mask == "custom":
            starts, widths = segments.mask_layout(rows, first_row)
            records["mask_start"] = starts - segments.k_start
            records["mask_width"] = widths
        if table is not None:
            records["first_page"] = table.starts[segments.row]
        if self.reads_copy:
            records["first_new_key"] = 0
        elif self.stores_first:
            records["first_new_key"] = MAX_POSITION
        elif self.stores_keys or table is None:
            first_new_key = rows.cached[segments.row]
            input_starts = rows.kv_starts[segments.row]
            if first_row:
                input_starts -= rows.kv_starts[first_row]
            records["first_new_key"] = first_new_key
            records["input_shift"] = input_starts - first_new_key

    def _cover_all_tokens(self, groups: list[Group], tables: list[Records]) -> int:
        """Sets `tokens`, and puts those that see nothing, such as padding, in the last segment, which has no keys.

        Returns:
            The queries of all segments together.
        """
        unseen = self.segments[-1]
        num_leading = _count_leading_tokens(groups)
        if num_leading is not None:
            self.tokens = None
            if num_leading < self.num_tokens:
                unseen["first_query"] = num_leading
                unseen["num_queries"] = self.num_tokens - num_leading
            return self.num_tokens

        lists = []
        num_listed = 0
        is_unseen = np.ones(self.num_tokens, bool)
        for group, records in zip(groups, tables, strict=True):
            lists.append(group.token_list())
            is_unseen[lists[-1]] = False
            records["first_query"] = group.segments.q_len.cumsum() - group.segments.q_len + num_listed
            num_listed += len(lists[-1])
        self.tokens = np.concatenate([*lists, is_unseen.nonzero()[0]], dtype=np.int32)
        unseen["first_query"] = num_listed
        unseen["num_queries"] = len(self.tokens) - num_listed
        return len(self.tokens)

    def _find_sizes(self, groups: list[Group], num_queries: int) -> None:
        geometry = self.geometry
        longest = max([group.segments.q_len.item(group.segments.q_len.argmax()) for group in groups], default=0)
        only_streams = longest <= geometry.tile_queries
        self.slices_per_item = geometry.stream_team if only_streams else geometry.arithmetic_team
        sections = geometry.num_slices // self.slices_per_item
        teams = geometry.processors // self.slices_per_item

        if self._params.batch_invariant:
            splits, split_queries = self._bound_invariant_splits(groups)
            splits *= sections
            split_queries *= sections
        else:
            # A team adds at most one split as it streams or two as it multiplies, and one in each late round.
            splits = teams if only_streams else (2 + LATE_ROUNDS) * teams
            split_queries = splits * min(longest, geometry.tile_queries)

        if self.tokens is None:
            listed_queries = 0
            parts = split_queries + min(split_queries, sections * num_queries)
        else:
            listed_queries = parts = split_queries + sections * num_queries
        tiles = len(self.segments) + num_queries // geometry.tile_queries
        # A part's rows begin at its number, and each section's heads push them one part further.
        part_rows = (parts + sections) * self.slices_per_item * geometry.slice_heads
        self.bounds = Bounds(items=sections * tiles + splits, queries=listed_queries, part_rows=part_rows)

    def _bound_invariant_splits(self, groups: list[Group]) -> tuple[int, int]:
        """The most pieces that are split off the tiles of one section, and the most queries that those have."""
        geometry = self.geometry
        teams = max(geometry.processors // geometry.num_slices, 1)
        total_splits = 0
        total_queries = 0
        for group in groups:
            segments = group.segments
            most_blocks = segments.k_len // geometry.block_keys + 2
            tiles = ceil_div(segments.q_len, geometry.tile_queries)
            splits = np.minimum((most_blocks - 1) // FEWEST_INVARIANT_BLOCKS * tiles, teams)
            total_splits += int(splits.sum())
            total_queries += int(splits @ np.minimum(segments.q_len, geometry.tile_queries))
        return total_splits, total_queries


def _with_prefixes_apart(groups: list[Group], found: list[SharedPrefixes | None]) -> list[Group]:
    """The prefixes may have been found in an earlier step, which these groups continue."""
    parts = []
    for group, prefixes in zip(groups, found, strict=True):
        if prefixes is None:
            parts.append(group)
        else:
            prefixes = replace(prefixes, group=group)
            parts += [prefixes.own_group(), prefixes.shared_group()]
    return parts


def _count_leading_tokens(groups: list[Group]) -> int | None:
    """How many of the call's first tokens the groups have, if they have each of those once and no other."""
    if not groups:
        return 0
    if len(groups) > 1 or groups[0].tokens is not None:
        return None
    segments = groups[0].segments
    count = int(np.add.reduce(segments.q_len))
    if count != segments.q_start.item(-1) + segments.q_len.item(-1):
        return None
    return count
