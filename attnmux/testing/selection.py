"""The oracle's choice of pages under `SparseParams`, one tile at a time. No backend shares this code.

A choice is discrete, so rounding may rightly tip a close one either way. Such queries are marked, and not compared.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux.configs.sparse import SparseParams
from attnmux.device import upload
from attnmux.testing.spec import Layer

_TILE_QUERY_HEADS = 128  # A tile of a prompt has so many pairs of a query and a head of its group.
_NOISE = 2e-3  # This is how far a page's logit may be off, as a share of the logits' spread.
_NOISE_WITH_HEAD_SCALES = 1.5e-2  # The queries are then rounded otherwise than here.


class Choice(NamedTuple):
    """The pages that some queries read."""

    is_read: Tensor  # The shape is [queries, kv_heads, pages].
    is_close: Tensor  # For each query, whether rounding could change its pages.


class PageChooser:
    """Chooses among the pages of one row.

    Args:
        layer: The layer.
        sparse: Its settings.
        dtype: The dtype of its inputs.
        stored_keys: All the row's keys as the cache holds them, `[keys, kv_heads, size]`.
        scales: The factor on each KV head's logits, which includes its scale in the cache.
        page_size: The tokens in a page.
    """

    def __init__(
        self,
        layer: Layer,
        sparse: SparseParams,
        dtype: torch.dtype,
        stored_keys: Tensor,
        scales: Tensor,
        page_size: int,
    ) -> None:
        self._sparse = sparse
        self._dtype = dtype
        self._scales = scales
        self._page_size = page_size
        self._tile_tokens = max(_TILE_QUERY_HEADS // (layer.heads // layer.kv_heads), 1)
        self._num_keys = len(stored_keys)
        self._num_pages = math.ceil(self._num_keys / page_size)
        self._num_recent = max(math.ceil(sparse.recent_tokens / page_size), min(sparse.recent_tokens, 2))
        has_head_scales = layer.quant is not None and isinstance(layer.quant.k_scale, tuple)
        self._noise = _NOISE_WITH_HEAD_SCALES if has_head_scales else _NOISE

        self._summary_dtype = stored_keys.dtype if stored_keys.itemsize > 1 else torch.bfloat16
        num_full = self._num_keys // page_size
        pages = stored_keys[: num_full * page_size].double().unflatten(0, (num_full, page_size))
        self._summaries = pages.mean(1).to(self._summary_dtype).double()

    def for_decode(self, q: Tensor) -> Choice:
        """The first page, the latest ones, and those of the others that get the most weight from a group's heads."""
        choice = self._everything(q)
        if self._sparse.decode_tokens is None:
            return choice
        budget = max(math.ceil(self._sparse.decode_tokens / self._page_size), 1 + self._num_recent)
        if budget >= self._num_pages:
            return choice
        first_recent = self._num_pages - self._num_recent
        logits, noise = self._logits(q, list(range(first_recent)))
        ranked = logits.softmax(2).sum(1)[:, 1:].log().sort(descending=True)
        num_best = budget - 1 - self._num_recent
        choice.is_read[0].scatter_(1, 1 + ranked.indices[:, num_best:], False)
        if num_best:
            gaps = ranked.values[:, num_best - 1] - ranked.values[:, num_best]
            choice.is_close[:] = (gaps < 2 * noise).any()
        return choice

    def for_prompt(self, q: Tensor, star: tuple[int, int] | None, spans: Sequence[tuple[int, int]]) -> Choice:
        """Cuts the queries into tiles, which start afresh at each of Star's blocks and at either end of a span."""
        choice = self._everything(q)
        if not self._sparse.prefill_threshold:
            return choice
        cached = self._num_keys - len(q)
        block, anchor = star or (self._num_keys + 1, 0)
        cuts = {cached, self._num_keys}
        cuts.update(position for position in range(cached, self._num_keys) if position % block == 0)
        for start, end in spans:
            if end - start > 1:
                cuts.update((start, end))

        for run_start, run_end in pairwise(sorted(cuts)):
            for start in range(run_start, run_end, self._tile_tokens):
                end = min(start + self._tile_tokens, run_end)
                if end > self._num_keys - self._sparse.dense_prompt_tokens:
                    continue
                tile = slice(start - cached, end - cached)
                self._drop_weak_pages(
                    q[tile], start, block, anchor, Choice(choice.is_read[tile], choice.is_close[tile])
                )
        return choice

    def _drop_weak_pages(self, q: Tensor, position: int, block: int, anchor: int, choice: Choice) -> None:
        """Takes from a tile's choice the pages that are far below the best in every head of their group."""
        own_start = position // block * block // self._page_size
        first_recent = position // self._page_size + 1 - self._num_recent
        anchor_pages = min(math.ceil(anchor / self._page_size), own_start)
        # The anchor's last page may be partly filled on another rank, so it is read without a score.
        scored = [*range(anchor_pages - 1), *range(own_start, first_recent)]
        if not scored:
            return
        logits, noise = self._logits(q, scored)
        best = logits.amax(2, keepdim=True)
        margins = logits - best - math.log(self._sparse.prefill_threshold or 1)
        margins = margins.masked_fill(logits == best, math.inf).amax(1)
        first_page = 0 if anchor_pages else own_start
        if scored[0] == first_page:
            margins[:, 0] = math.inf
        choice.is_read[:, :, self._indices(scored)] = margins >= 0
        choice.is_close[:] = (margins.abs() < 2 * noise).any()

    def _logits(self, q: Tensor, pages: list[int]) -> tuple[Tensor, Tensor]:
        """The `[kv_heads, group, pages]` logits of the mean query, and how far rounding may move one."""
        mean = q.to(self._dtype).double().mean(0).to(self._summary_dtype).double()
        grouped = mean.unflatten(0, (len(self._scales), -1)) * self._scales[:, None, None]
        summaries = self._summaries[self._indices(pages)].permute(1, 2, 0)
        spread = (grouped.square() @ summaries.square()).sqrt().max()
        return grouped @ summaries, self._noise * spread

    def _everything(self, q: Tensor) -> Choice:
        is_read = q.new_ones((len(q), len(self._scales), self._num_pages), dtype=torch.bool)
        return Choice(is_read, is_close=q.new_zeros(len(q), dtype=torch.bool))

    def _indices(self, pages: list[int]) -> Tensor:
        return upload(np.array(pages), self._summaries.device)
