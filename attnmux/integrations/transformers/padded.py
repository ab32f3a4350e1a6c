"""From Transformers' padded batch and dense mask to packed rows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnmux.errors import UnsupportedError


@dataclass
class Rows:
    """Who sees whom. `queries` and `keys` index the flattened batch; None takes all of it."""

    q_lens: list[int]
    k_lens: list[int]
    causal: bool = False
    window: int | None = None
    custom: Tensor | None = None
    queries: Tensor | None = None
    keys: Tensor | None = None


def rows_of(mask: Any, batch: int, q_len: int, k_len: int, relative: bool) -> Rows:
    """Drops the padding, and recognises full, causal and windowed masks. Any other stays a custom mask.

    With a `relative` bias the distances must survive, so queries go with their keys and holes are refused.
    """
    visible = _as_bool(mask, q_len, k_len).expand(batch, q_len, k_len)
    keys, queries = visible.any(1), visible.any(2)
    if relative:
        queries = queries & keys[:, _first_query(visible) :][:, :q_len]
    visible = visible & queries[:, :, None]
    q_counts, k_counts = queries.sum(1), keys.sum(1)
    rows = Rows(q_counts.tolist(), k_counts.tolist())
    rows.queries, rows.keys = (None if used.all() else used.flatten().nonzero()[:, 0] for used in (queries, keys))
    both = queries[:, :, None] & keys[:, None, :]
    if relative and ((keys[:, 1:] & ~keys[:, :-1]).sum(1) + keys[:, 0]).max() > 1:
        raise UnsupportedError("attention_mask has holes, which would change the distances of the relative bias")
    if torch.equal(visible, both):
        return rows
    # Positions within the packed rows, aligned bottom-right.
    q_places, k_places = (queries.cumsum(1) + (k_counts - q_counts)[:, None])[:, :, None], keys.cumsum(1)[:, None, :]
    causal = both & (k_places <= q_places)
    if torch.equal(visible, causal) and (q_counts <= k_counts).all():
        rows.causal = True
    elif torch.equal(visible, causal & (k_places > q_places - (window := int(visible.sum(2).max())))):
        rows.causal, rows.window = True, window
    else:
        rows.custom = visible[both]
    return rows


def _first_query(visible: Tensor) -> int:
    """Where the first query's own key lies in self attention. Padding, or a static cache's empty slots, may follow."""
    q_len, k_len = visible.shape[1:]
    if q_len >= k_len:
        return 0
    places = torch.arange(k_len, device=visible.device)
    last_seen = (visible.any(0) * places).amax(1)  # for a real query, its own key
    return min(int((last_seen - places[:q_len]).max()), k_len - q_len)


def _as_bool(mask: Any, q_len: int, k_len: int) -> Tensor:
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1 or mask.shape[2] not in (1, q_len):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise UnsupportedError(f"attention_mask must be [batch, 1, {q_len}, {k_len}], got {got}")
    matrix: Tensor = mask[:, 0, :, :k_len]
    if matrix.dtype == torch.bool:
        return matrix
    if not ((matrix == 0) | (matrix <= -1e4)).all():
        raise UnsupportedError("attention_mask holds a bias: it must be boolean, or hold only 0 and -inf")
    return matrix == 0
