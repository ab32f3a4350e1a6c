"""From Transformers' padded batch and dense mask to packed rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnmux.errors import UnsupportedError

_HIDING_BIAS = -1e4  # An additive mask hides a key with this value or a lower one.


@dataclass
class PackedRows:
    """A padded batch without its padding, and which keys its queries see.

    Attributes:
        q_lens: The number of real queries in each row.
        k_lens: The number of real keys.
        causal: Whether the mask is causal, with a row's queries standing at its last keys.
        window: The size of a causal window, if there is one.
        custom: For any other mask but the full one, the rows' flattened matrices.
        queries: The real queries' indices in the flattened batch. None stands for all of them.
        keys: The same for the keys.
    """

    q_lens: list[int]
    k_lens: list[int]
    causal: bool = False
    window: int | None = None
    custom: Tensor | None = None
    queries: Tensor | None = None
    keys: Tensor | None = None


def rows_of(mask: object, batch: int, q_len: int, k_len: int, relative: bool) -> PackedRows:
    """Drops the padding, and recognises full, causal and windowed masks. Any other stays a custom mask.

    Args:
        mask: Transformers' `[batch, 1, q_len, k_len]` mask, boolean or additive.
        batch: The number of rows.
        q_len: The padded number of queries.
        k_len: The padded number of keys.
        relative: Whether a bias depends on the distances. These must then survive, so a query is dropped with its own
            key, and padding between real keys is refused.

    Raises:
        UnsupportedError: The mask has another shape, holds a bias, or has such padding.
    """
    visible = _as_bool(mask, q_len, k_len).expand(batch, q_len, k_len)
    real_keys = visible.any(1)
    real_queries = visible.any(2)
    if relative:
        _check_no_holes(real_keys)
        first = _first_query(visible)
        real_queries = real_queries & real_keys[:, first : first + q_len]
    visible = visible & real_queries[:, :, None]
    q_counts = real_queries.sum(1)
    k_counts = real_keys.sum(1)
    rows = PackedRows(q_counts.tolist(), k_counts.tolist(), queries=_indices(real_queries), keys=_indices(real_keys))

    real_pairs = real_queries[:, :, None] & real_keys[:, None, :]
    if torch.equal(visible, real_pairs):
        return rows
    # These are the positions within the packed rows, where the last query stands at the last key.
    q_positions = (real_queries.cumsum(1) + (k_counts - q_counts)[:, None])[:, :, None]
    k_positions = real_keys.cumsum(1)[:, None, :]
    causal = real_pairs & (k_positions <= q_positions)
    if torch.equal(visible, causal) and (q_counts <= k_counts).all():
        rows.causal = True
        return rows
    window = int(visible.sum(2).max())
    if torch.equal(visible, causal & (k_positions > q_positions - window)):
        rows.causal = True
        rows.window = window
    else:
        rows.custom = visible[real_pairs]
    return rows


def _as_bool(mask: object, q_len: int, k_len: int) -> Tensor:
    """Gives the mask as `[batch, queries, keys]`, with True where a key is visible."""
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] != 1:
        raise UnsupportedError(f"attention_mask must be [batch, 1, {q_len}, {k_len}], got a mask for each head")
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[2] not in (1, q_len):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise UnsupportedError(f"attention_mask must be [batch, 1, {q_len}, {k_len}], got {got}")
    matrix = mask[:, 0, :, :k_len]
    if matrix.dtype == torch.bool:
        return matrix
    if not ((matrix == 0) | (matrix <= _HIDING_BIAS)).all():
        raise UnsupportedError("attention_mask holds a bias: it must be boolean, or hold only 0 and -inf")
    return matrix == 0


def _check_no_holes(real_keys: Tensor) -> None:
    starts_after_padding = real_keys[:, 1:] & ~real_keys[:, :-1]
    num_runs = real_keys[:, 0] + starts_after_padding.sum(1)
    if num_runs.max() > 1:
        raise UnsupportedError("attention_mask has holes, which would change the distances of the relative bias")


def _first_query(visible: Tensor) -> int:
    """Where the first query's own key lies in self attention. Padding, or a static cache's empty slots, may follow."""
    _, q_len, k_len = visible.shape
    if q_len >= k_len:
        return 0
    places = torch.arange(k_len, device=visible.device)
    last_seen = (visible.any(0) * places).amax(1)  # For a real query, this is its own key.
    return min(int((last_seen - places[:q_len]).max()), k_len - q_len)


def _indices(real: Tensor) -> Tensor | None:
    if real.all():
        return None
    return real.flatten().nonzero()[:, 0]
