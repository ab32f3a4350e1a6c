"""The indexer of DeepSeek's sparse attention, which picks the keys that each token reads."""

import torch

from attnmux.ops.dispatch import triton_twin
from attnmux.ops.selection import top_indices

_REFERENCE_VALUES = 2**24  # The torch version gathers at most about so many values at once.


def top_keys(
    q: torch.Tensor,
    weights: torch.Tensor,
    key_pool: torch.Tensor,
    pages: torch.Tensor,
    list_starts: torch.Tensor,
    lengths: torch.Tensor,
    count: int,
    max_keys: int,
) -> torch.Tensor:
    """Scores each token's keys as `sum(weights[head] * relu(q[head] · key))`, and picks the highest.

    Tokens are scored a few at a time, so the scratch memory is bounded. On a GPU nothing is read back.

    Args:
        q: The indexer's `[tokens, heads, size]` queries.
        weights: `[tokens, heads]`. They may be negative.
        key_pool: The indexer's `[pages, page_size, size]` keys, which all its heads share.
        pages: The rows' page tables, joined.
        list_starts: Where the table of each token's row begins in `pages`.
        lengths: How many of its row's first keys each token may pick from. It is 0 for padding.
        count: How many keys to pick.
        max_keys: A bound on `lengths`.

    Returns:
        int32 `[tokens, count]`, for `key_indices`: ascending positions in the row, and then -1. Of keys with equal
        scores the earlier is taken.
    """
    out = q.new_empty((len(q), count), dtype=torch.int32)
    twin = triton_twin("indexer", q.device)
    if twin is not None:
        twin.top_keys(out, q, weights, key_pool, pages, list_starts, lengths, max_keys)
        return out
    _, page_size, size = key_pool.shape
    key = torch.arange(max_keys, device=q.device)
    tokens_at_once = max(_REFERENCE_VALUES // (max(max_keys, 1) * max(size, q.shape[1])), 1)
    for start in range(0, len(q), tokens_at_once):
        part = slice(start, start + tokens_at_once)
        is_allowed = key < lengths[part, None]
        entries = (list_starts[part, None] + key // page_size) * is_allowed
        keys = key_pool[pages[entries] * is_allowed, key % page_size]
        by_head = (q[part].float() @ keys.float().mT).relu()
        scores = (weights[part, None].float() @ by_head)[:, 0]
        out[part] = top_indices(scores, is_allowed, count)
    return out
