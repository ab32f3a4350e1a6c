"""Which pages each tile of a sparse layer's queries may choose among, and which it reads in any case."""

from typing import NamedTuple

import numpy as np

from attnmux.arrays import Ints, ceil_div, ranges
from attnmux.configs.sparse import SparseParams
from attnmux.forward.segments import Group, join
from attnmux.metadata.rows import Rows


class Tiles(NamedTuple):
    """Runs of queries that choose their pages together. A decode token is a tile by itself.

    The candidates are the pages `[0, anchor_end)` and `[own_start, end)` of the tile's row, on this rank. Those from
    `recent` on are always read. They include every page that may be partly filled, and so has no summary.
    """

    row: Ints
    q_start: Ints
    q_len: Ints
    anchor_end: Ints
    own_start: Ints
    recent: Ints
    end: Ints


def cut_into_tiles(groups: list[Group], tile_tokens: int, page_size: int, sparse: SparseParams) -> Tiles:
    """Cuts each run of queries into tiles. A run has one segment, and in a Star context another for the anchor."""
    if not groups:
        return Tiles(*np.zeros((len(Tiles._fields), 0), np.int64))
    segments = join([group.segments for group in groups])
    is_causal = np.repeat([group.causal for group in groups], [group.segments.size for group in groups])
    order = np.lexsort((segments.k_start, segments.q_start))
    is_last_of_run = np.append(np.diff(segments.q_start[order]) > 0, True)
    is_first_of_run = np.roll(is_last_of_run, 1)
    own = order[is_last_of_run]
    anchor = order[is_first_of_run]
    anchor_keys = np.where(anchor == own, 0, segments.k_len[anchor])

    counts = ceil_div(segments.q_len[own], tile_tokens)
    owner = own.repeat(counts)
    runs = segments.take(owner)
    first_query = ranges(0, counts) * tile_tokens
    tiles = runs.queries(first_query, np.minimum(runs.q_len - first_query, tile_tokens))

    # On a rank that holds only earlier keys, the last of them stands in for the query's own.
    own_key = tiles.k_start + np.minimum(tiles.offset, tiles.k_len - 1)
    num_keys = np.where(is_causal[owner], np.minimum(tiles.offset + tiles.q_len, tiles.k_len), tiles.k_len)
    own_start = tiles.k_start // page_size
    return Tiles(
        row=tiles.row,
        q_start=tiles.q_start,
        q_len=tiles.q_len,
        anchor_end=np.minimum(ceil_div(anchor_keys, page_size).repeat(counts), own_start),
        own_start=own_start,
        recent=np.maximum(own_key // page_size + 1 - recent_pages(sparse, page_size), own_start),
        end=ceil_div(tiles.k_start + num_keys, page_size),
    )


def with_dense_ends(tiles: Tiles, rows: Rows, first_token: int, sparse: SparseParams) -> Tiles:
    """Lets the tiles that hold a prompt's last tokens read every page. `first_token` is the call's among the step's."""
    prompt_ends = rows.totals[tiles.row]
    prompt_lens = rows.shard.context_lens if rows.shard else rows.given_prompt_lens
    if prompt_lens is not None:
        prompt_ends = np.maximum(prompt_ends, prompt_lens[tiles.row])
    last_positions = rows.positions()[first_token + tiles.q_start + tiles.q_len - 1]
    is_dense = last_positions >= prompt_ends - sparse.dense_prompt_tokens
    # With an anchor, all pages from the first are marked. The segments still hide those before the tile's block.
    first_page = np.where(tiles.anchor_end > 0, 0, tiles.own_start)
    return tiles._replace(
        anchor_end=np.where(is_dense, 0, tiles.anchor_end),
        own_start=np.where(is_dense, first_page, tiles.own_start),
        recent=np.where(is_dense, first_page, tiles.recent),
    )


def recent_pages(sparse: SparseParams, page_size: int) -> int:
    """Returns how many pages are always read, up to and including that of a tile's first query."""
    if sparse.recent_tokens == 1:
        return 1
    # A query may be the first token of its page, and with that page alone it would lose even the token before it.
    return max(int(ceil_div(sparse.recent_tokens, page_size)), 2)
