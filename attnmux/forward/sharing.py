"""Reading the pages that several rows share once, for all of their queries."""

import numpy as np

from attnmux.arrays import Ints, indptr, ranges
from attnmux.forward.costs import Card, sharing_gain
from attnmux.forward.segments import Group, Segments, join
from attnmux.metadata.params import PlanParams
from attnmux.metadata.tables import PageTable

_LEVELS = 3  # a system prompt, a document under it, and beams under that
_MAX_PACKED_QUERIES = 64  # a row with more fills a kernel's tile by itself


def share_prefixes(group: Group, table: PageTable | None, params: PlanParams, card: Card) -> list[Group]:
    """The group without its shared prefixes, and a group of those; or the group alone, where that is faster."""
    plain = not (params.graph or params.batch_invariant or params.bias or group.window or params.mask == "custom")
    if table is None or table.host is None or not (table.may_share and plain) or group.segments.size < 2:
        return [group]
    segments, size = group.segments, params.page_size
    starts = table.starts[segments.row] + segments.k_start // size
    # Whole pages that all of a row's queries see, short of its last key so that it keeps a segment of its own.
    pages = np.minimum(segments.k_len - 1, segments.offset) // size
    pages *= (segments.k_start % size == 0) & (segments.q_len * params.group_size <= _MAX_PACKED_QUERIES)
    depth = np.zeros(segments.size, np.int64)
    prefixes, tokens, gain = [], [], 0.0
    for _ in range(_LEVELS):
        members, cluster, length = _clusters(table.host, starts + depth, pages - depth)
        if not len(members):
            break
        rows, queries = np.bincount(cluster), np.bincount(cluster, segments.q_len[members]).astype(np.int64)
        gain += sharing_gain(rows, queries, length * size, params, card)
        leaders = members[indptr(rows)[:-1]]
        prefixes.append(segments.take(leaders).keys(depth[leaders] * size, length * size)._replace(q_len=queries))
        tokens.append(ranges(segments.q_start[members], segments.q_len[members]))
        depth[members] += length[cluster]
    if gain <= 3 * card.launch:  # a gather, a kernel and a merge
        return [group]
    shared: Segments = join(prefixes)
    shared = shared._replace(q_start=indptr(shared.q_len)[:-1], offset=shared.k_len)
    why = f"{shared.size} shared prefixes read once, saving {gain:.0f} us"
    return [
        group._replace(segments=segments.keys(depth * size, segments.k_len - depth * size)),
        group._replace(segments=shared, causal=False, tokens=np.concatenate(tokens), why=why),
    ]


def _clusters(entries: Ints, starts: Ints, pages: Ints) -> tuple[Ints, Ints, Ints]:
    """Rows with the same next page, sorted by cluster; each one's cluster; and each cluster's common pages."""
    rows = (pages > 0).nonzero()[0]
    rows = rows[np.argsort(entries[starts[rows]], kind="stable")]
    same = np.diff(entries[starts[rows]]) == 0
    if not same.any():
        return rows[:0], rows[:0], rows[:0]
    follows, leads = np.concatenate([[False], same]), np.concatenate([same, [False]])
    members, follows = rows[follows | leads], follows[follows | leads]
    cluster, heads = np.cumsum(~follows) - 1, (~follows).nonzero()[0]
    most = np.minimum.reduceat(pages[members], heads)[cluster]
    index, leader = ranges(0, most), members[heads][cluster]
    differs = entries[starts[members].repeat(most) + index] != entries[starts[leader].repeat(most) + index]
    return members, cluster, np.minimum.reduceat(np.where(differs, index, most.repeat(most)), indptr(most)[heads])
