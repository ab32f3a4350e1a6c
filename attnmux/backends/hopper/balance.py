"""Dividing tiles among the card's processors, so that they finish together. It is one pass, with no search.

A *team* is the few processors that run the same item, each for another slice of heads. A *piece* is a tile with a range
of its blocks of keys. A *chain* is the pieces that one team runs in a row. Chains stand in a queue, from which a team
takes the next one whenever it is free. Costs are counted in the time that a wide tile takes for one block.
"""

import heapq
import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from attnmux.arrays import Bools, Ints, ceil_div, indptr, ranges
from attnmux.backends.hopper.variant import WARPGROUP_PAIRS

Floats: TypeAlias = NDArray[np.float64]

# These were measured on an H100. They decide only the speed: any values give a correct schedule.
NARROW_BLOCK_COST = 0.8  # One warpgroup multiplies half as much, but nothing hides its softmax.
ITEM_COST = 1.0  # Loading an item's queries and writing its results.
SPLIT_COST = 7  # Splitting a wide tile adds an item, two partial results and their merge.
_MERGE_COST = 1 / 48  # Merging one part of one pair.
_MEMORY_MARGIN = 1.1  # A resource counts as full a little before it is.

_FEWEST_BLOCKS = 3  # No piece of a wide tile is shorter.
_FEWEST_INVARIANT_BLOCKS = 4  # Under batch invariance, no shorter tile is split.
_SMALL_SHARE = 1 / 8  # The queue evens out pieces that are below this part of a team's work.
_SORTED_ROUNDS = 4  # So many of each team's last pieces come strictly longest first.
_LATE_ROUNDS = 4  # The streams that come last give each team up to so many chains.

# A cut moves to the end of a tile if that is within this part of a chain, or within this cost.
_SNAP_SHARE = 1 / 16
_SNAP_COST = 1.2


class Pieces(NamedTuple):
    """Pieces in the queue's order. A piece with the same `chain` as the one before it follows that one."""

    tile: Ints
    first_block: Ints
    num_blocks: Ints
    chain: Ints


class Work(NamedTuple):
    """What the balance needs to know of each tile.

    Attributes:
        blocks: Its blocks of keys.
        pairs: Its (query, head) pairs.
        key_set: Tiles with the same number read the same keys, and share them in the L2 cache if they run together.
    """

    blocks: Ints
    pairs: Ints
    key_set: Ints


def balance(work: Work, teams: int, memory_cost: float) -> Pieces:
    """Divides the tiles so that those bound by memory overlap those bound by arithmetic.

    A tile *streams* if no other reads its keys, for then memory sets its pace. Just enough streams to keep the memory
    busy run beside the other tiles. The rest come last and on all teams, where they even out what went before.

    Args:
        work: The tiles.
        teams: How many teams the card has.
        memory_cost: What it costs to read a block from memory while every team does so.
    """
    costs = (work.blocks + ITEM_COST) * np.where(work.pairs > WARPGROUP_PAIRS, 1, NARROW_BLOCK_COST)
    readers = np.bincount(work.key_set)[work.key_set]
    streaming = (readers == 1).nonzero()[0]
    multiplying = (readers > 1).nonzero()[0]
    if not len(streaming):
        return _pack(multiplying, work, teams, costs.sum() / teams)
    line = _Line(streaming, work, costs)
    if not len(multiplying):
        return line.cut(line.even_marks(0, line.cost, teams))

    compute_cost = costs[multiplying].sum()
    memory_time = memory_cost * work.blocks / readers
    spare_bandwidth = max(compute_cost * _MEMORY_MARGIN - memory_time[multiplying].sum(), 0)
    beside_cost = _streams_that_fit(line, memory_time[streaming].sum(), spare_bandwidth, teams)
    share = (compute_cost + beside_cost) / teams
    stream_teams = min(round(beside_cost / share), teams - 1)
    packed = _pack(multiplying, work, teams - stream_teams, share)

    stream_teams = max(stream_teams, teams - int(packed.chain[-1]) - 1)  # Streams can fill any teams that are left.
    if beside_cost < line.cost or not stream_teams:
        beside_cost = min(share * stream_teams, line.cost)
    early_marks = line.even_marks(0, beside_cost, stream_teams)
    # The teams come free at different times, which shorter chains even out better.
    late_rounds = max(min(int((line.cost - beside_cost) / teams / line.worthwhile_chain), _LATE_ROUNDS), 1)
    late_marks = line.even_marks(beside_cost, line.cost, teams * late_rounds)
    streams = line.cut(np.concatenate([early_marks, late_marks]))
    is_early = streams.chain < len(early_marks)
    return _in_turn(_select(streams, is_early), packed, _select(streams, ~is_early))


def split_by_own_length(work: Work, teams: int) -> Pieces:
    """Cuts each segment as if it had the card to itself, so that its arithmetic doesn't depend on the batch."""
    segment_blocks = np.bincount(work.key_set, work.blocks).astype(np.int64)[work.key_set]
    most_blocks = np.maximum(ceil_div(segment_blocks, teams), _FEWEST_INVARIANT_BLOCKS)
    pieces = _split_equally(np.arange(len(work.blocks)), work.blocks, most_blocks)
    return _queue_singly(pieces, work, teams)


def _streams_that_fit(line: "_Line", memory_time: float, spare_bandwidth: float, teams: int) -> float:
    """How much of the line's cost should run beside the arithmetic: as much as the bandwidth that it spares feeds."""
    excess_bandwidth = memory_time - line.cost * _MEMORY_MARGIN  # What streams take beyond their processors' share.
    if excess_bandwidth <= spare_bandwidth:
        return line.cost
    fitting = line.cost * spare_bandwidth / excess_bandwidth
    if line.cost - fitting < teams * line.worthwhile_chain:  # The rest is too little to spread over the card.
        return line.cost
    return fitting


class _Line:
    """Tiles laid end to end, to be cut into chains at any block. A *mark* is the cost that lies before a cut."""

    def __init__(self, tiles: Ints, work: Work, costs: Floats) -> None:
        self._tiles = tiles
        self._blocks = work.blocks[tiles]
        self._costs = costs[tiles]
        self._cost_before = np.concatenate([[0], self._costs.cumsum()])
        self.cost = float(self._cost_before[-1])
        # One warp merges all the parts of up to 16 pairs. Shorter chains would add more to that than they save.
        longest = tiles[self._blocks.argmax()]
        merged_pairs = min(max(int(work.pairs[longest]), 4), 16)
        self._least_share = max(math.sqrt(work.blocks[longest] * merged_pairs * _MERGE_COST), 1)
        self.worthwhile_chain = merged_pairs  # A shorter one is not worth the merge that it adds.

    def even_marks(self, begin: float, end: float, teams: int) -> Floats:
        """The marks that divide a stretch among so many teams, or among fewer if it is short."""
        if end <= begin:
            return np.zeros(0)
        count = min(teams, math.ceil((end - begin) / self._least_share))
        return begin + np.arange(count) * ((end - begin) / count)

    def cut(self, marks: Floats) -> Pieces:
        """Makes chain `i` of what lies from mark `i` to the next. A chain may come out empty."""
        blocks_before = indptr(self._blocks)
        tile = np.searchsorted(self._cost_before[:-1], marks, "right") - 1
        fraction = (marks - self._cost_before[tile]) / self._costs[tile]
        # A cut near the end of a tile moves there. That saves a merge, and costs little while the memory is kept busy.
        to_an_end = np.minimum(fraction, 1 - fraction) * self._costs[tile]
        share = self.cost / len(marks)
        reach = max(share * _SNAP_SHARE, min(_SNAP_COST, share / 3))
        fraction = np.where(to_an_end < reach, fraction.round(), fraction)
        cuts = blocks_before[tile] + (fraction * self._blocks[tile]).round().astype(np.int64)

        bounds = np.union1d(blocks_before, cuts)
        begins = bounds[:-1]
        tile = np.searchsorted(blocks_before, begins, "right") - 1
        return Pieces(
            tile=self._tiles[tile],
            first_block=begins - blocks_before[tile],
            num_blocks=bounds[1:] - begins,
            chain=np.searchsorted(cuts, begins, "right") - 1,
        )


def _pack(tiles: Ints, work: Work, teams: int, share: float) -> Pieces:
    """Chains the large tiles team by team, and queues the small ones behind them to fill the gaps."""
    blocks = work.blocks[tiles]
    is_large = blocks > max(share * _SMALL_SHARE, _FEWEST_BLOCKS)
    small = _queue_singly(_whole(tiles[~is_large], blocks[~is_large]), work, teams)
    if not is_large.any():
        return small
    blocks = blocks[is_large]
    # A team may go over its share by as much as a split would cost.
    limit = max(share, (blocks + ITEM_COST).sum() / teams) + SPLIT_COST
    large = _split_equally(tiles[is_large], blocks, int(limit - ITEM_COST + 0.5))
    limit = max(share, (large.num_blocks + ITEM_COST).sum() / teams) + SPLIT_COST
    return _in_turn(_fill_teams(large, teams, limit), small)


def _fill_teams(pieces: Pieces, teams: int, limit: float) -> Pieces:
    """Gives each piece, the longest first, to the team with the least work. What passes `limit` goes to the next.

    A piece here is at least an eighth of a team's share, so the loop is short whatever the batch.
    """
    order = np.argsort(-pieces.num_blocks, kind="stable")
    loads = [(0.0, team) for team in range(teams)]
    placed = []
    columns = (pieces.tile[order].tolist(), pieces.first_block[order].tolist(), pieces.num_blocks[order].tolist())
    for tile, first_block, blocks_left in zip(*columns, strict=True):
        while blocks_left:
            load, team = loads[0]
            taken = max(int(limit - load - ITEM_COST), _FEWEST_BLOCKS)
            if blocks_left - taken < _FEWEST_BLOCKS:
                taken = blocks_left
            placed.append((tile, first_block, taken, team))
            heapq.heapreplace(loads, (load + taken + ITEM_COST, team))
            first_block += taken
            blocks_left -= taken
    filled = Pieces(*np.array(placed).T)
    return _select(filled, np.argsort(filled.chain, kind="stable"))


def _queue_singly(pieces: Pieces, work: Work, teams: int) -> Pieces:
    """Makes each piece a chain. Those of the same keys stand together, and the queue ends in the shortest."""
    keys = work.key_set[pieces.tile]
    longest = np.zeros(int(keys.max(initial=0)) + 1, np.int64)
    np.maximum.at(longest, keys, pieces.num_blocks)
    order = np.lexsort((-pieces.num_blocks, keys, -longest[keys]))
    last_rounds = order[-_SORTED_ROUNDS * teams :]
    last_rounds[:] = last_rounds[np.argsort(-pieces.num_blocks[last_rounds], kind="stable")]
    return _select(pieces, order)._replace(chain=np.arange(len(order)))


def _whole(tiles: Ints, blocks: Ints) -> Pieces:
    return Pieces(tile=tiles, first_block=np.zeros_like(blocks), num_blocks=blocks, chain=np.arange(len(tiles)))


def _split_equally(tiles: Ints, blocks: Ints, most_blocks: Ints | int) -> Pieces:
    counts = ceil_div(blocks, most_blocks)
    owner = np.arange(len(tiles)).repeat(counts)
    number = ranges(0, counts)
    begins = number * blocks[owner] // counts[owner]
    ends = (number + 1) * blocks[owner] // counts[owner]
    return Pieces(tile=tiles[owner], first_block=begins, num_blocks=ends - begins, chain=np.arange(len(owner)))


def _select(pieces: Pieces, which: Ints | Bools) -> Pieces:
    return Pieces(*(column[which] for column in pieces))


def _in_turn(*queues: Pieces) -> Pieces:
    """One queue after another."""
    renumbered = []
    chains_before = 0
    for queue in queues:
        renumbered.append(queue._replace(chain=queue.chain + chains_before))
        chains_before += int(queue.chain.max(initial=-1)) + 1
    return Pieces(*map(np.concatenate, zip(*renumbered, strict=True)))
