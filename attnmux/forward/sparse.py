"""The plan of a layer with `SparseParams`: it chooses pages on the device, and runs a plan for each phase on them.

Prompts and decode tokens have a plan each, and so may run on different backends. docs/sparse.md defines the choice.
"""

from dataclasses import replace

import numpy as np
import torch

from attnmux.arrays import ceil_div, ranges, zero_padded
from attnmux.configs.sparse import SparseParams
from attnmux.errors import InvalidInputError
from attnmux.forward.candidates import Tiles, cut_into_tiles, recent_pages, with_dense_ends
from attnmux.forward.kernel import Inputs, InputsWithExtras, Operands
from attnmux.forward.keys import PageLists
from attnmux.forward.phases import check_all_rows_decode, of_phase
from attnmux.forward.plan import Plan
from attnmux.forward.segments import Group, Segments
from attnmux.forward.sparse_stats import tallies_of
from attnmux.kvcache.manager import KVCacheManager
from attnmux.metadata.params import PlanParams
from attnmux.metadata.rows import Rows
from attnmux.metadata.step import Step
from attnmux.ops.selection import Candidates, pages_above, top_pages
from attnmux.uploads import StagedArrays

_PAGE_STEP = 32  # The bound on a row's pages grows by so many at a time, so that most steps repeat the last launches.


def phase_params(params: PlanParams, sparse: SparseParams) -> list[PlanParams]:
    """Returns the parameters of the plans that run a sparse layer. Either phase may be dense."""
    dense = replace(params, sparse=None)
    key_block = params.page_size if sparse.decode_tokens else None
    if params.graph and not params.any_batch:  # All its rows are decode rows.
        return [replace(dense, key_block=key_block)]
    prefill = replace(dense, phase="prefill", masks_pages=bool(sparse.prefill_threshold))
    return [prefill, replace(dense, phase="decode", key_block=key_block)]


class _Chooser:
    """Chooses the pages of one phase. Under a graph, its tensors keep their sizes and their addresses."""

    def __init__(self, params: PlanParams, sparse: SparseParams, manager: KVCacheManager) -> None:
        self._params = params
        self._sparse = sparse
        self._tallies = tallies_of(manager)
        # The lists are one for each row, which is as few as a graph of rows has.
        self._lists = PageLists(replace(params, any_batch=False), manager.device)
        pool_pages = manager.core.pool_sizes[params.layer_group or 0]
        self._most_pages = min(pool_pages, ceil_div(manager.max_seq_len, params.page_size))
        if params.star:  # A rank's copy of the anchor keeps its place in the table after its pages are released.
            self._most_pages += min(ceil_div(params.star.cp_anchor_size, params.page_size), pool_pages)

    def plan(self, groups: list[Group], step: Step, tokens: slice) -> None:
        """Finds each tile's candidates, and lists the pages of its row on the device."""
        params = self._params
        rows = step.rows
        num_tokens = tokens.stop - tokens.start
        tiles = cut_into_tiles(groups, params.tile_tokens, params.page_size, self._sparse)
        token_tiles = np.zeros(num_tokens if params.masks_pages else 0, np.int64)
        if params.masks_pages:
            tiles = with_dense_ends(tiles, rows, tokens.start, self._sparse)
            token_tiles[ranges(tiles.q_start, tiles.q_len)] = np.arange(len(tiles.row)).repeat(tiles.q_len)
        if params.graph:
            self._max_pages = self._most_pages
            tiles = self._padded(tiles, rows, num_tokens)
        else:
            self._max_pages = ceil_div(int(tiles.end.max()), _PAGE_STEP) * _PAGE_STEP

        listed = self._whole_rows(tiles, rows)
        bounds = self._lists.bounds(listed, by_token=False)
        fields = {**tiles._asdict(), "list_start": bounds[tiles.row]}
        candidates = [fields[name] for name in Candidates._fields]
        _, self._token_tiles, *on_device = self._lists.stage(listed, step, False, bounds, token_tiles, *candidates)
        self._candidates = Candidates(*on_device)

    def choose(self, q: torch.Tensor, inputs: Inputs, summaries: torch.Tensor) -> Inputs:
        """Returns the inputs with the pages that these queries read."""
        params = self._params
        sparse = self._sparse
        chosen = InputsWithExtras.of(inputs)
        among = (q, summaries, self._lists.pages, self._candidates, params.scale * inputs.k_scale)
        if sparse.prefill_threshold and params.masks_pages:
            threshold = sparse.prefill_threshold
            chosen.page_mask = pages_above(
                *among, threshold, params.tile_tokens, self._max_pages, self._tallies.prefill
            )
            chosen.token_tiles = self._token_tiles
        elif sparse.decode_tokens:
            budget = max(ceil_div(sparse.decode_tokens, params.page_size), 1 + recent_pages(sparse, params.page_size))
            # The lists' length must not follow the other rows, where it may decide the order of a row's sums.
            longest = max(self._most_pages, self._max_pages) if params.batch_invariant else self._max_pages
            chosen.key_indices = top_pages(*among, min(budget, longest), self._max_pages, self._tallies.decode)
        return chosen

    def _padded(self, tiles: Tiles, rows: Rows, num_tokens: int) -> Tiles:
        """Adds tiles without queries, up to the most that a step of the graph can have."""
        params = self._params
        capacity = rows.num_listed
        if params.masks_pages:
            # Each row, each of its blocks and either end of a few bidirectional spans may leave one tile short.
            num_blocks = num_tokens // params.star.block_size if params.star else 0
            capacity = min(num_tokens // params.tile_tokens + 4 * rows.num_listed + num_blocks, num_tokens)
        if tiles.end.max(initial=0) > self._most_pages:
            raise InvalidInputError(f"a row has {tiles.end.max()} pages; this sparse graph takes {self._most_pages}")
        if len(tiles.row) > capacity:
            raise InvalidInputError(
                f"this step's bidirectional spans cut it into {len(tiles.row)} tiles; this graph takes {capacity}"
            )
        return Tiles(*(zero_padded(field, capacity) for field in tiles))

    def _whole_rows(self, tiles: Tiles, rows: Rows) -> Segments:
        """Returns a segment for each row, from its first key up to the last that its tiles see."""
        count = rows.num_listed if self._params.graph else rows.count
        num_pages = np.zeros(count, np.int64)
        np.maximum.at(num_pages, tiles.row, tiles.end)
        zeros = np.zeros(count, np.int64)
        row = np.arange(count) * (num_pages > 0)  # A graph lists more rows than the step may have.
        return Segments(row, zeros, zeros, zeros, num_pages * self._params.page_size, zeros)


class _Phase:
    """The plan of one phase, and what chooses its pages unless it is dense."""

    def __init__(self, plan: Plan, sparse: SparseParams, manager: KVCacheManager) -> None:
        self.plan = plan
        self.chooser: _Chooser | None = None
        if plan.params.key_block or plan.params.masks_pages:
            self.chooser = _Chooser(plan.params, sparse, manager)

    def run(self, operands: Operands, summaries: torch.Tensor) -> None:
        """Fills all of the output, with zeros for the other phase's tokens."""
        if self.chooser is not None:
            operands = replace(operands, inputs=self.chooser.choose(operands.q, operands.inputs, summaries))
        self.plan.run(operands)


class SparsePlan(Plan):
    """Runs the phases that a step has, and joins their results.

    Args:
        params: The layer's parameters.
        sparse: Its `params.sparse`.
        plans: A plan for each of `phase_params`.
        manager: The cache.
    """

    def __init__(self, params: PlanParams, sparse: SparseParams, plans: list[Plan], manager: KVCacheManager) -> None:
        super().__init__(params)
        self._takes_any_groups = True
        self._phases = [_Phase(plan, sparse, manager) for plan in plans]
        self._active: list[_Phase] = []
        self._staged_flags = StagedArrays(torch.bool)

    def run(self, operands: Operands) -> None:
        """Fills `operands.out` and `operands.lse`."""
        inputs = operands.inputs
        if not isinstance(inputs, InputsWithExtras) or inputs.summaries is None:
            raise AssertionError("a sparse layer is bound only to a cache with summaries")
        out = operands.out
        lse = operands.lse
        if not self._active:  # This rank holds none of the keys.
            out.zero_()
            if lse is not None:
                lse.fill_(-torch.inf)
            return

        self._active[0].run(operands, inputs.summaries)
        if len(self._active) == 1:
            return
        decode = replace(operands, out=torch.empty_like(out), lse=None if lse is None else torch.empty_like(lse))
        self._active[1].run(decode, inputs.summaries)
        torch.where(self._is_decode[:, None, None], decode.out, out, out=out)
        if lse is not None and decode.lse is not None:
            torch.where(self._is_decode[:, None], decode.lse, lse, out=lse)

    def explain(self) -> list[str]:
        return [line for phase in self._active for line in phase.plan.explain()]

    def _plan_groups(self, groups: list[Group], step: Step) -> None:
        if self.params.graph and not self.params.any_batch:
            check_all_rows_decode(step.rows, self.params)
        active = []
        is_decode = np.zeros(self.num_tokens, bool)
        for phase in self._phases:
            own_groups = of_phase(groups, step.rows, phase.plan.params)
            if not own_groups and not self.params.graph:
                continue
            phase.plan.plan_for(step)
            if phase.chooser is not None:
                phase.chooser.plan(own_groups, step, self.tokens)
            if phase.plan.params.phase == "decode":
                for group in own_groups:
                    is_decode[group.segments.q_start] = True
            active.append(phase)
        if len(active) > 1:
            (self._is_decode,) = self._staged_flags(step.uploads, is_decode)
        self._active = active
        self.reads_inputs = any(phase.plan.reads_inputs for phase in active)

    def _advance(self, previous_rows: Rows, step: Step) -> None:
        raise AssertionError("a sparse layer keeps no route")
