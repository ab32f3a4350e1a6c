"""Choosing the pages that sparse attention reads, from a summary of each: the mean of its keys.

A page's logit is `scale * q · summary`. On a GPU nothing is read back, so a CUDA graph can hold all of this.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from attnmux.arrays import ceil_div
from attnmux.kvcache.storage import as_integers
from attnmux.ops.dispatch import triton_twin

WORD_BITS = 32  # A word of a page mask has a bit for so many pages.
_REFERENCE_VALUES = 2**24  # The torch versions gather at most about so many values at once.


class Candidates(NamedTuple):
    """The pages that each item may read. An item is a decode row or a tile of a prompt's queries.

    Each field is an int32 tensor with an entry for each item. The candidates are the row's pages `[0, anchor_end)` and
    `[own_start, end)`. The first of them, page `anchor_end - 1` and the pages `[recent, end)` are always kept. The last
    two kinds may be partly filled, so their summaries are not used. The other candidates are the scored pages.

    Attributes:
        q_start: The item's first query.
        q_len: Its number of queries. It is 0 for padding, which is skipped.
        list_start: Page `p` of its row is `pages[list_start + p]` in the pool.
        anchor_end: The end of Star's anchor. It is 0 without Star, and in decode.
        own_start: The first candidate after the anchor.
        recent: The first of the latest pages.
        end: The page after the last candidate.
    """

    q_start: torch.Tensor
    q_len: torch.Tensor
    list_start: torch.Tensor
    anchor_end: torch.Tensor
    own_start: torch.Tensor
    recent: torch.Tensor
    end: torch.Tensor

    def parts(self, size: int) -> Iterator["Candidates"]:
        """Cuts the items into runs of at most `size`."""
        num_items = len(self.q_start)
        if 0 < num_items <= size:
            yield self
            return
        for start in range(0, num_items, size):
            yield Candidates(*(field[start : start + size] for field in self))


class _Roles(NamedTuple):
    """What each page is to each item, as `[items, 1, pages]` booleans."""

    is_candidate: torch.Tensor
    is_scored: torch.Tensor
    is_always_kept: torch.Tensor


def update_summaries(k_pool: torch.Tensor, summaries: torch.Tensor, slots: torch.Tensor) -> None:
    """Summarises the pages that a cache write has filled.

    Args:
        k_pool: The `[pages, page_size, kv_heads, head_dim]` keys, after the write.
        summaries: `[pages, kv_heads, head_dim]`. They are in the pool's units, without its scale.
        slots: The slots that were written, or -1. A page is summarised if its last slot is among them.
    """
    if not len(slots):
        return
    twin = triton_twin("selection", k_pool.device, k_pool.dtype)
    if twin is not None:
        twin.update_summaries(k_pool, summaries, slots)
        return
    page_size = k_pool.shape[1]
    # Picking out the last slots would wait for a GPU, so there every slot's page is summarised. That does no harm: a
    # full page gets the mean that it had, and no other page's summary is used.
    if slots.is_cpu:
        slots = slots[(slots >= 0) & (slots % page_size == page_size - 1)]
    pages_at_once = max(_REFERENCE_VALUES // k_pool[0].numel(), 1)
    for pages in (slots.clamp(min=0) // page_size).split(pages_at_once):
        keys = as_integers(k_pool)[pages].view(k_pool.dtype)
        summaries[pages] = keys.float().mean(1).to(summaries.dtype)


def top_pages(
    q: torch.Tensor,
    summaries: torch.Tensor,
    pages: torch.Tensor,
    candidates: Candidates,
    scale: float,
    count: int,
    max_pages: int,
    tally: torch.Tensor,
) -> torch.Tensor:
    """Picks the pages that each KV head of each decode row reads.

    Each query head spreads a weight of 1 over the scored pages, by the softmax of their logits. A KV head takes the
    pages that get the most from its group of heads. Of equal pages it takes the earlier.

    Args:
        q: The rotated `[tokens, heads, head_dim]` queries.
        summaries: The pool's `[pages, kv_heads, head_dim]` summaries.
        pages: The rows' page tables, joined.
        candidates: The rows. Each has one query, and no anchor.
        scale: The factor of the logits.
        count: How many pages to pick, those that are always kept included.
        max_pages: A bound on `candidates.end`.
        tally: Two int64 counters, which gain the pages kept and the candidates, for each query and KV head.

    Returns:
        int32 `[tokens, kv_heads, count]`: ascending page numbers within the row, and then -1. The entries of tokens
        that belong to no item are undefined.
    """
    num_tokens = len(q)
    kv_heads = summaries.shape[1]
    # The torch version sends padding to one more row.
    out = q.new_empty((num_tokens + 1, kv_heads, count), dtype=torch.int32)
    twin = triton_twin("selection", q.device)
    if twin is not None:
        twin.top_pages(out, q, summaries, pages, candidates, scale, max_pages, tally)
        return out[:num_tokens]
    for items in candidates.parts(_items_at_once(summaries, max_pages)):
        roles = _roles(items, max_pages)
        logits = _logits(_mean_queries(q, items, 1), summaries, pages, items, roles, scale)
        weights = logits.softmax(-1).sum(2).nan_to_num(1)  # A NaN is kept, so that it shows as it would densely.
        scores = weights.masked_fill(roles.is_always_kept, math.inf)
        chosen = top_indices(scores, roles.is_candidate, count)
        out[torch.where(items.q_len > 0, items.q_start, num_tokens)] = chosen
        _add_to_tally(tally, items, roles, chosen >= 0)
    return out[:num_tokens]


def pages_above(
    q: torch.Tensor,
    summaries: torch.Tensor,
    pages: torch.Tensor,
    candidates: Candidates,
    scale: float,
    threshold: float,
    tile_tokens: int,
    max_pages: int,
    tally: torch.Tensor,
) -> torch.Tensor:
    """Marks the pages that each KV head of each tile of a prompt reads.

    A tile stands for the mean of its queries. A scored page passes if, in any head of the group, its softmax weight is
    at least `threshold` times that of the head's best page.

    Args:
        q: The rotated `[tokens, heads, head_dim]` queries.
        summaries: The pool's `[pages, kv_heads, head_dim]` summaries.
        pages: The rows' page tables, joined.
        candidates: The tiles. It is fastest if those of a row are consecutive.
        scale: The factor of the logits.
        threshold: From 0, which keeps every candidate, to 1.
        tile_tokens: A bound on `candidates.q_len`.
        max_pages: A bound on `candidates.end`.
        tally: As for `top_pages`.

    Returns:
        int32 `[tiles, kv_heads, ceil(max_pages / 32)]`. Page `p` of the row is bit `p % 32` of word `p // 32`.
    """
    num_words = ceil_div(max_pages, WORD_BITS)
    out = q.new_zeros((len(candidates.q_start), summaries.shape[1], num_words), dtype=torch.int32)
    if not out.numel():
        return out
    margin = math.log(threshold) if threshold else -math.inf
    twin = triton_twin("selection", q.device)
    if twin is not None:
        twin.pages_above(out, q, summaries, pages, candidates, scale, margin, tally)
        return out
    size = _items_at_once(summaries, max_pages)
    for items, words in zip(candidates.parts(size), out.split(size), strict=True):
        roles = _roles(items, num_words * WORD_BITS)
        logits = _logits(_mean_queries(q, items, tile_tokens), summaries, pages, items, roles, scale)
        fails = (logits < logits.amax(-1, keepdim=True) + margin).all(2)  # A NaN does not fail.
        is_kept = roles.is_always_kept | (roles.is_scored & ~fails)
        bits = is_kept.unflatten(2, (num_words, WORD_BITS)).int() << _bit_numbers(q.device)
        words.copy_(bits.sum(-1, dtype=torch.int32))
        _add_to_tally(tally, items, roles, is_kept)
    return out


def top_indices(scores: torch.Tensor, is_allowed: torch.Tensor, count: int) -> torch.Tensor:
    """The int32 indices of the `count` highest allowed scores along the last axis, ascending, and then -1.

    Of equal scores the earlier is taken.
    """
    width = scores.shape[-1]
    lowest = torch.finfo(scores.dtype).min
    ranked = scores.clamp(min=lowest).masked_fill(~is_allowed, -math.inf).sort(descending=True, stable=True)
    best = ranked.indices[..., :count].masked_fill(ranked.values[..., :count] == -math.inf, width)
    ascending = best.sort().values
    ascending = ascending.masked_fill(ascending == width, -1)
    return torch.nn.functional.pad(ascending, (0, count - ascending.shape[-1]), value=-1).int()


def _items_at_once(summaries: torch.Tensor, max_pages: int) -> int:
    _, kv_heads, head_dim = summaries.shape
    return max(_REFERENCE_VALUES // (max(max_pages, WORD_BITS) * kv_heads * head_dim), 1)


def _bit_numbers(device: torch.device) -> torch.Tensor:
    return torch.arange(WORD_BITS, dtype=torch.int32, device=device)


def _roles(items: Candidates, num_pages: int) -> _Roles:
    page = torch.arange(num_pages, device=items.end.device)
    each = Candidates(*(field[:, None, None] for field in items))
    is_candidate = (each.q_len > 0) & (page < each.end) & ((page < each.anchor_end) | (page >= each.own_start))
    may_be_partial = (page == each.anchor_end - 1) | (page >= each.recent)
    is_first = page == torch.where(each.anchor_end > 0, 0, each.own_start)
    return _Roles(is_candidate, is_candidate & ~may_be_partial, is_candidate & (may_be_partial | is_first))


def _mean_queries(q: torch.Tensor, items: Candidates, max_tokens: int) -> torch.Tensor:
    """float32 `[items, heads, head_dim]`."""
    offsets = torch.arange(max_tokens, device=q.device)
    is_inside = offsets < items.q_len[:, None]
    tokens = (items.q_start[:, None] + offsets) * is_inside
    total = q[tokens].float().masked_fill(~is_inside[:, :, None, None], 0).sum(1)
    return total / items.q_len.clamp(min=1)[:, None, None]


def _logits(
    q: torch.Tensor, summaries: torch.Tensor, pages: torch.Tensor, items: Candidates, roles: _Roles, scale: float
) -> torch.Tensor:
    """`[items, kv_heads, group, pages]`, with -inf for the pages that are not scored."""
    is_scored = roles.is_scored[:, 0]
    entries = items.list_start[:, None] + torch.arange(is_scored.shape[1], device=q.device)
    means = summaries[pages[entries * is_scored] * is_scored].float()
    grouped = q.to(summaries.dtype).float().unflatten(1, (summaries.shape[1], -1))
    # The indices stand for the item, the KV head, the head in its group, the page and the head's size.
    logits = scale * torch.einsum("ikgd,ipkd->ikgp", grouped, means)
    return logits.masked_fill(~is_scored[:, None, None], -math.inf)


def _add_to_tally(tally: torch.Tensor, items: Candidates, roles: _Roles, is_kept: torch.Tensor) -> None:
    kv_heads = is_kept.shape[1]
    tally[0] += (is_kept.sum((1, 2)) * items.q_len).sum()
    tally[1] += (roles.is_candidate.sum((1, 2)) * items.q_len).sum() * kv_heads
