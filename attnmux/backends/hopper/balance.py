"""Dividing tiles among the card's processors, so that they finish together. It is one pass, with no search.

A *team* is the few processors that run the same item, each for another slice of heads. A *piece* is a tile with a range
of its blocks of keys. A *chain* is the pieces that one team runs in a row. Chains stand in a queue, from which a team
takes the next one whenever it is free. Costs are counted in the time that a wide tile takes for one block.
"""

import heapq
import itertools
import math
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from attnmux.arrays import Bools, Ints, ceil_div, ranges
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

_BLOCK_COSTS = np.array([NARROW_BLOCK_COST, 1])  # by whether the tile is wide


class Pieces(NamedTuple):
    """Pieces in the queue's order. One that `follows` is in the same chain as the one before it."""

    tile: Ints
    first_block: Ints
    num_blocks: Ints
    follows: Bools


class Work(NamedTuple):
    """What the balance needs to know of each tile.

    Attributes:
        blocks: Its blocks of keys.
        pairs: Its (query, head) pairs.
        key_set: Tiles with the same number read the same keys, and share them in the L2 cache if they run together.
        readers: How many tiles have its `key_set`.
    """

    blocks: Ints
    pairs: Ints
    key_set: Ints
    readers: Ints


def balance(work: Work, teams: int, memory_cost: float) -> Pieces:
    """Divides the tiles so that those bound by memory overlap those bound by arithmetic.

    A tile *streams* if no other reads its keys, for then memory sets its pace. Just enough streams to keep the memory
    busy run beside the other tiles. The rest come last and on all teams, where they even out what went before.

    Args:
        work: The tiles.
        teams: How many teams the card has.
        memory_cost: What it costs to read a block from memory while every team does so.
    """
    costs = (work.blocks + ITEM_COST) * _BLOCK_COSTS.take(work.pairs > WARPGROUP_PAIRS)
    streaming = (work.readers == 1).nonzero()[0]
    if len(streaming) == len(costs):
        line = _Line(streaming, work, costs)
        return line.cut(line.even_marks(0, line.cost, teams))[0]
    multiplying = (work.readers > 1).nonzero()[0]
    compute_cost = float(np.add.reduce(costs[multiplying]))
    if not len(streaming):
        return _in_turn(_pack(multiplying, work, teams, compute_cost / teams))

    line = _Line(streaming, work, costs)
    blocks_from_memory = float(np.add.reduce(work.blocks / work.readers)) - line.blocks
    spare_bandwidth = max(compute_cost * _MEMORY_MARGIN - memory_cost * blocks_from_memory, 0)
    beside_cost = _streams_that_fit(line, memory_cost * line.blocks, spare_bandwidth, teams)

    share = (compute_cost + beside_cost) / teams
    stream_teams = min(round(beside_cost / share), teams - 1)
    packed = _pack(multiplying, work, teams - stream_teams, share)
    packed_chains = sum(len(queue.follows) - int(np.count_nonzero(queue.follows)) for queue in packed)
    stream_teams = max(stream_teams, teams - packed_chains)  # Streams can fill any teams that are left.
    if beside_cost < line.cost or not stream_teams:
        beside_cost = min(share * stream_teams, line.cost)
    early_marks = line.even_marks(0, beside_cost, stream_teams)
    # The teams come free at different times, which shorter chains even out better.
    late_rounds = max(min(int((line.cost - beside_cost) / teams / line.worthwhile_chain), _LATE_ROUNDS), 1)
    late_marks = line.even_marks(beside_cost, line.cost, teams * late_rounds)
    streams, chain_starts = line.cut(np.concatenate([early_marks, late_marks]))
    if not len(late_marks):
        return _in_turn([streams, *packed])
    first_late = chain_starts[len(early_marks)]
    return _in_turn([_select(streams, slice(first_late)), *packed, _select(streams, slice(first_late, None))])


def split_by_own_length(work: Work, teams: int) -> Pieces:
    """Cuts each segment as if it had the card to itself, so that its arithmetic doesn't depend on the batch."""
    segment_blocks = np.bincount(work.key_set, work.blocks).astype(np.int64)[work.key_set]
    most_blocks = np.maximum(ceil_div(segment_blocks, teams), _FEWEST_INVARIANT_BLOCKS)
    pieces = _split_equally(work.blocks, most_blocks)
    return _select(pieces, _queue_order(pieces.num_blocks, work.key_set[pieces.tile], teams))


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
        self._cost_to_end = self._costs.cumsum()  # from the line's start to each tile's end
        self._blocks_to_end = self._blocks.cumsum()
        self.cost = float(self._cost_to_end[-1])
        self.blocks = int(self._blocks_to_end[-1])
        # One warp merges all the parts of up to 16 pairs. Shorter chains would add more to that than they save.
        longest = tiles[self._blocks.argmax()]
        merged_pairs = min(max(int(work.pairs[longest]), 4), 16)
        self._least_share = max(math.sqrt(int(work.blocks[longest]) * merged_pairs * _MERGE_COST), 1)
        self.worthwhile_chain = merged_pairs  # A shorter one is not worth the merge that it adds.

    def even_marks(self, begin: float, end: float, teams: int) -> Floats:
        """The marks that divide a stretch among so many teams, or among fewer if it is short."""
        if end <= begin:
            return np.zeros(0)
        count = min(teams, math.ceil((end - begin) / self._least_share))
        step = (end - begin) / count
        return np.arange(begin, end - step / 2, step, np.float64)

    def cut(self, marks: Floats) -> tuple[Pieces, Ints]:
        """Makes a chain of what lies from each mark to the next. Also returns the first piece after each mark."""
        cuts = self._blocks_before(marks)
        bounds = np.concatenate([cuts, self._blocks_to_end])
        bounds.sort()
        lengths = bounds[1:] - bounds[:-1]
        real = lengths.nonzero()[0]
        begins = bounds[real]
        tile = self._blocks_to_end.searchsorted(begins, "right")
        chain_starts = begins.searchsorted(cuts)
        follows = np.bincount(chain_starts, minlength=len(begins) + 1)[:-1] == 0
        first_block = begins - (self._blocks_to_end - self._blocks)[tile]
        return Pieces(self._tiles[tile], first_block, lengths[real], follows), chain_starts

    def _blocks_before(self, marks: Floats) -> Ints:
        tile = self._cost_to_end[:-1].searchsorted(marks, "right")
        costs = self._costs[tile]
        share_after = (self._cost_to_end[tile] - marks) / costs
        # A cut near the end of a tile moves there. That saves a merge, and costs little while the memory is kept busy.
        chain_cost = self.cost / len(marks)
        reach = max(chain_cost * _SNAP_SHARE, min(_SNAP_COST, chain_cost / 3))
        nearest_end = np.rint(share_after)
        np.copyto(share_after, nearest_end, where=abs(share_after - nearest_end) * costs < reach)
        blocks: Ints = self._blocks_to_end[tile] - np.rint(share_after * self._blocks[tile]).astype(np.int64)
        return blocks


def _pack(tiles: Ints, work: Work, teams: int, share: float) -> list[Pieces]:
    """Chains the large tiles team by team, and queues the small ones behind them to fill the gaps."""
    blocks = work.blocks[tiles]
    is_large = blocks > max(share * _SMALL_SHARE, _FEWEST_BLOCKS)
    num_large = np.count_nonzero(is_large)
    queues = []
    if num_large:
        queues.append(_fill_teams(tiles[is_large].tolist(), blocks[is_large].tolist(), teams, share))
    if num_large < len(tiles):
        small = tiles[~is_large]
        small = small[_queue_order(work.blocks[small], work.key_set[small], teams)]
        queues.append(Pieces(small, np.zeros(len(small), np.int64), work.blocks[small], np.zeros(len(small), bool)))
    return queues


def _fill_teams(tiles: list[int], blocks: list[int], teams: int, share: float) -> Pieces:
    """Gives each piece, the longest first, to the team with the least work. What passes its limit goes to the next.

    A tile here is at least an eighth of a team's share, so the loops are short whatever the batch.
    """
    # A team may go over its share by as much as a split would cost.
    limit = max(share, (sum(blocks) + len(tiles) * ITEM_COST) / teams) + SPLIT_COST
    most_blocks = int(limit - ITEM_COST + 0.5)
    pieces = []
    for tile, length in zip(tiles, blocks, strict=True):
        if length <= most_blocks:
            pieces.append((length, tile, 0))
            continue
        count = ceil_div(length, most_blocks)
        for begin, end in itertools.pairwise(number * length // count for number in range(count + 1)):
            pieces.append((end - begin, tile, begin))
    pieces.sort(key=itemgetter(0), reverse=True)

    limit = max(share, (sum(blocks) + len(pieces) * ITEM_COST) / teams) + SPLIT_COST
    loads = [(0.0, team) for team in range(teams)]
    chains: list[list[int]] = [[] for _ in range(teams)]  # Each has the fields of its pieces, one after another.
    for blocks_left, tile, first_block in pieces:
        while blocks_left:
            load, team = loads[0]
            taken = blocks_left
            if load + ITEM_COST + taken > limit:
                taken = max(int(limit - load - ITEM_COST), _FEWEST_BLOCKS)
                if blocks_left - taken < _FEWEST_BLOCKS:
                    taken = blocks_left
            chains[team] += (tile, first_block, taken, load > 0)
            heapq.heapreplace(loads, (load + taken + ITEM_COST, team))
            first_block += taken
            blocks_left -= taken
    fields = np.fromiter(itertools.chain.from_iterable(chains), np.int64)
    return Pieces(tile=fields[0::4], first_block=fields[1::4], num_blocks=fields[2::4], follows=fields[3::4] > 0)


def _queue_order(blocks: Ints, key_set: Ints, teams: int) -> Ints:
    """Orders pieces that are each a chain. Those of the same keys stand together, and the shortest come last."""
    shortness = -blocks
    if len(blocks) <= _SORTED_ROUNDS * teams:
        return shortness.argsort(kind="stable")
    longest = np.zeros(int(key_set.max()) + 1, np.int64)
    np.maximum.at(longest, key_set, blocks)
    order: Ints = np.lexsort((shortness, key_set, -longest[key_set]))
    last_rounds = order[-_SORTED_ROUNDS * teams :]
    last_rounds[:] = last_rounds[shortness[last_rounds].argsort(kind="stable")]
    return order


def _split_equally(blocks: Ints, most_blocks: Ints) -> Pieces:
    counts = ceil_div(blocks, most_blocks)
    tile = np.arange(len(blocks)).repeat(counts)
    number = ranges(0, counts)
    begins = number * blocks[tile] // counts[tile]
    ends = (number + 1) * blocks[tile] // counts[tile]
    return Pieces(tile=tile, first_block=begins, num_blocks=ends - begins, follows=np.zeros(len(tile), bool))


def _select(pieces: Pieces, which: Ints | slice) -> Pieces:
    return Pieces(pieces.tile[which], pieces.first_block[which], pieces.num_blocks[which], pieces.follows[which])


def _in_turn(queues: list[Pieces]) -> Pieces:
    """One queue after another."""
    return Pieces(*map(np.concatenate, zip(*queues, strict=True)))
