"""From Transformers' padded batch and dense mask to packed rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux.device import upload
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


class Sequences(NamedTuple):
    """The sequences that a flattening collator has joined into a batch of one."""

    q_lens: tuple[int, ...]
    k_lens: tuple[int, ...]


def read_sequences(keywords: dict[str, Any], batch: int, q_len: int, k_len: int) -> Sequences | None:
    """Reads `cu_seq_lens_q` and `cu_seq_lens_k` from an attention function's keywords, if they are there.

    Raises:
        UnsupportedError: They do not cut this call's tokens into sequences.
    """
    given = [keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")]
    if all(bounds is None for bounds in given):
        return None
    q_bounds, k_bounds = ([] if bounds is None else torch.as_tensor(bounds).flatten().tolist() for bounds in given)
    if batch != 1 or len(q_bounds) != len(k_bounds) or not _cuts(q_bounds, q_len) or not _cuts(k_bounds, k_len):
        raise UnsupportedError(
            f"cu_seq_lens_q and cu_seq_lens_k must cut one row of {q_len} queries and {k_len} keys into sequences, "
            f"got {q_bounds!r:.80} and {k_bounds!r:.80} for a batch of {batch}"
        )
    return Sequences(tuple(np.diff(q_bounds).tolist()), tuple(np.diff(k_bounds).tolist()))


def rows_of(
    mask: object, batch: int, q_len: int, k_len: int, relative: bool, sequences: Sequences | None = None
) -> PackedRows:
    """Drops the padding, and recognises full, causal and windowed masks. Any other stays a custom mask.

    Args:
        mask: Transformers' `[batch, 1, q_len, k_len]` mask, boolean or additive.
        batch: The number of rows.
        q_len: The padded number of queries.
        k_len: The padded number of keys.
        relative: Whether a bias depends on the distances. These must then survive, so a query is dropped with its own
            key, and padding between real keys is refused.
        sequences: What a batch of one consists of. Each sequence then becomes a row, and sees no other.

    Raises:
        UnsupportedError: The mask has another shape, holds a bias, or has such padding.
    """
    visible = _as_bool(mask, q_len, k_len).expand(batch, q_len, k_len)
    sequences = sequences or Sequences((q_len,) * batch, (k_len,) * batch)
    q_rows = _row_numbers(sequences.q_lens, visible.device).view(batch, q_len)
    k_rows = _row_numbers(sequences.k_lens, visible.device).view(batch, k_len)
    same_row = q_rows[:, :, None] == k_rows[:, None, :]
    visible = visible & same_row

    real_keys = visible.any(1)
    real_queries = visible.any(2)
    if relative:
        _check_no_holes(real_keys)
        first = _first_query(visible)
        real_queries = real_queries & real_keys[:, first : first + q_len]
    visible = visible & real_queries[:, :, None]
    q_counts = q_rows[real_queries].bincount(minlength=len(sequences.q_lens))
    k_counts = k_rows[real_keys].bincount(minlength=len(sequences.k_lens))
    rows = PackedRows(q_counts.tolist(), k_counts.tolist(), queries=_indices(real_queries), keys=_indices(real_keys))

    real_pairs = real_queries[:, :, None] & real_keys[:, None, :] & same_row
    if torch.equal(visible, real_pairs):
        return rows
    # These count from the end of each packed row, where the last query stands at the last key.
    q_positions = _from_row_ends(real_queries, q_counts, q_rows)[:, :, None]
    k_positions = _from_row_ends(real_keys, k_counts, k_rows)[:, None, :]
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


def _cuts(bounds: list[int], length: int) -> bool:
    return len(bounds) > 1 and bounds[0] == 0 and bounds[-1] == length and bounds == sorted(bounds)


def _row_numbers(lens: tuple[int, ...], device: torch.device) -> Tensor:
    return upload(np.arange(len(lens)).repeat(lens), device)


def _from_row_ends(real: Tensor, counts: Tensor, row_numbers: Tensor) -> Tensor:
    """Each real token's position in its packed row, less that of the row's last."""
    return real.flatten().cumsum(0).view_as(real) - counts.cumsum(0)[row_numbers]


def _as_bool(mask: object, q_len: int, k_len: int) -> Tensor:
    """Gives the mask as `[batch, queries, keys]`, with True where a key is visible."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1 or mask.shape[2] not in (1, q_len):
        got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise UnsupportedError(f"attention_mask must be [batch, 1 or heads, {q_len}, {k_len}], got {got}")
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
