"""Planning a step for the kernel: shared prefixes, tiles, their schedule, and where each item finds its keys."""

import numpy as np

from attnmux.arrays import Bools, Ints, ceil_div
from attnmux.backends.hopper.schedule import Schedule, choose_slices_per_item, make_schedule
from attnmux.backends.hopper.tiles import Geometry, cut_into_tiles
from attnmux.backends.hopper.variant import Variant
from attnmux.forward.segments import Group
from attnmux.forward.sharing import SharedPrefixes, find_shared_prefixes
from attnmux.kvcache.views import PageTable
from attnmux.limits import MAX_POSITION
from attnmux.metadata.params import PlanParams
from attnmux.metadata.step import Step
from attnmux.routing.card import Card


class Planner:
    """The host's work for a step. It touches no tensor, so it is tested without a GPU.

    Attributes:
        schedule: The latest step's items and queries.
        slices_per_item: The slices of heads that each item stands for.
        stores_keys: Whether the kernel may write the cache itself in that step.
        stores_first: Whether it must do so before it attends. Otherwise it reads the new keys from the inputs.
        num_shared_prefixes: The prefixes that are read once for several rows.
    """

    schedule: Schedule

    def __init__(self, params: PlanParams, card: Card) -> None:
        self.geometry = Geometry.of(params, card)
        self.slices_per_item = 0
        self.stores_keys = False
        self.stores_first = False
        self.num_shared_prefixes = 0
        self._params = params
        self._may_store = Variant.of(params).stores_keys and params.paged
        self._stream_team = choose_slices_per_item(self.geometry, only_streams=True)
        self._arithmetic_team = choose_slices_per_item(self.geometry, only_streams=False)
        self._age = 0
        self._growing: Bools | None = None

    def plan(self, groups: list[Group], step: Step, num_tokens: int, steady: bool) -> None:
        """Takes the arguments of `BatchKernel.plan`, for a call that has tokens."""
        params = self._params
        first_row = step.row_range(params.input_type)[0]
        table = step.page_table(params.layer_group or 0) if params.paged else None
        # A schedule stays balanced until its rows have grown by a block.
        if steady and self._age < self.geometry.block_keys:
            self._add_a_key_to_each_row(step.rows.slots)
        else:
            self._make_schedule(groups, step, table, first_row, num_tokens)

        # A row finds its own new keys among the inputs, but not those of another row. An eager step then leaves the
        # write to a launch of its own, which a graph cannot add.
        reads_own_keys = step.rows.shard is None and step.writes.are_private
        self.stores_keys = self._may_store and (reads_own_keys or params.graph)
        self.stores_first = self.stores_keys and not reads_own_keys

        items = self.schedule.items
        row = self._item_rows
        if table is not None:
            items["first_page"] = table.starts[row]
        if self.stores_first:
            items["first_new_key"] = MAX_POSITION
        elif self.stores_keys or table is None:
            rows = step.rows
            input_shift = rows.kv_starts[:-1] - rows.cached
            if first_row:
                input_shift -= rows.kv_starts[first_row]
            items["first_new_key"] = rows.cached[row]
            items["input_shift"] = input_shift[row]

    def _make_schedule(
        self, groups: list[Group], step: Step, table: PageTable | None, first_row: int, num_tokens: int
    ) -> None:
        params = self._params
        self._age = 0
        self._growing = None
        self.num_shared_prefixes = 0
        if table is not None:
            groups = [part for group in groups for part in self._share_prefixes(group, table)]
        tiles = cut_into_tiles(groups, step.rows, first_row, num_tokens, self.geometry, params.mask == "custom")
        self.slices_per_item = self._stream_team
        if tiles.readers[tiles.readers.argmax()] > 1:
            self.slices_per_item = self._arithmetic_team
        self.schedule = make_schedule(tiles, self.geometry, self.slices_per_item, params.batch_invariant)
        self._item_rows = self.schedule.items["row"].astype(np.int64)  # NumPy indexes faster with these.

    def _add_a_key_to_each_row(self, lengths: Ints) -> None:
        self._age += 1
        items = self.schedule.items
        if self._growing is None:  # The lengths include the new key, so the last step's items end one before.
            self._growing = (items["key_end"] > 0) & (items["key_end"] == lengths[self._item_rows] - 1)
        items["key_end"] += self._growing

    def _share_prefixes(self, group: Group, table: PageTable) -> list[Group]:
        prefixes = find_shared_prefixes(group, table, self._params)
        if prefixes is None or not self._sharing_pays(prefixes):
            return [group]
        self.num_shared_prefixes += prefixes.count
        return [prefixes.own_group(), prefixes.shared_group()]

    def _sharing_pays(self, prefixes: SharedPrefixes) -> bool:
        """It must save a block for each row that then needs a merge, and one for each processor besides."""
        geometry = self.geometry
        saved_reads = prefixes.sharers - ceil_div(prefixes.q_len, geometry.tile_queries)
        saved_blocks = int(np.dot(saved_reads, prefixes.k_len)) / geometry.block_keys
        return saved_blocks > len(prefixes.members) + geometry.processors / geometry.num_slices
