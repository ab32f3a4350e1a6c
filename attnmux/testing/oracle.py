"""Attention for one row, densely in float64, and how a result is judged against it. No backend shares this code."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# The bound on `relative_error`, by the output's dtype. An 8-bit cache gets no more, since the oracle quantises too.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float8_e4m3fn: 4e-2}

_LOGITS_AT_ONCE = 2**24


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    positions: Tensor | None = None,
    scale: float | None = None,
    causal: bool = True,
    mask: Tensor | None = None,
    window: int | None = None,
    chunk: int | None = None,
    star: tuple[int, int] | None = None,
    sink_tokens: int = 0,
    sink_q: Tensor | None = None,
    soft_cap: float | None = None,
    bias: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
    spans: Sequence[tuple[int, int]] = (),
    key_indices: Tensor | None = None,
    key_block: int = 1,
) -> tuple[Tensor, Tensor]:
    """Attends one request's queries over its keys. The query at `t` sees the key at `s` if every rule allows it.

    Args:
        q: The queries, `[queries, heads, size]`.
        k: All of the request's keys, `[keys, kv_heads, size]`.
        v: Their values, `[keys, kv_heads, value size]`.
        positions: Each query's `t`. By default the queries stand at the last keys.
        scale: The factor on the logits, by default `1 / sqrt(size)`.
        causal: Whether keys with `s > t` are hidden.
        mask: A boolean `[queries, keys]` matrix, which replaces the causal rule.
        window: Hides keys with `abs(t - s) >= window`.
        chunk: Hides keys with `s // chunk != t // chunk`.
        star: Star's block size and anchor size. A query sees its own block and the anchor.
        sink_tokens: So many leading keys count towards the window and never leave it.
        sink_q: The queries that meet those keys, if they are not `q`.
        soft_cap: Turns a logit `x` into `soft_cap * tanh(x / soft_cap)`.
        bias: Maps the distances `s - t` to a `[heads, queries, keys]` bias on the logits.
        sinks: One more logit for each head, which has no value.
        spans: The starts and ends of runs of positions. Within each, the causal rule and the window hide no later key.
        key_indices: `[queries, count]` or `[queries, kv_heads, count]` indices of blocks of keys. A key counts once for
            each time that its block is named, so the others are hidden.
        key_block: The number of keys in such a block.

    Returns:
        The output, `[queries, heads, value size]`, and the log-sum-exp (LSE), `[queries, heads]`, both in float64.
    """
    num_queries, heads, size = q.shape
    num_keys, _, value_size = v.shape
    if positions is None:
        positions = torch.arange(num_keys - num_queries, num_keys, device=q.device)
    positions = torch.as_tensor(positions, device=q.device)
    if scale is None:
        scale = size**-0.5
    k = k.double()
    v = v.double()
    s = torch.arange(num_keys, device=q.device)

    out = q.new_empty((num_queries, heads, value_size), dtype=torch.float64)
    lse = q.new_empty((num_queries, heads), dtype=torch.float64)
    queries_at_once = max(1, _LOGITS_AT_ONCE // (heads * max(num_keys, 1)))
    for start in range(0, num_queries, queries_at_once):
        part = slice(start, start + queries_at_once)
        t = positions[part, None]
        logits = _products(q[part], k) * scale
        if sink_q is not None:
            logits[..., :sink_tokens] = _products(sink_q[part], k[:sink_tokens]) * scale
        if soft_cap is not None:
            logits = soft_cap * torch.tanh(logits / soft_cap)
        if bias is not None:
            logits += bias(s - t)
        if key_indices is not None:
            counts = _times_named(key_indices[part], key_block, num_keys)
            logits += counts.log().repeat_interleave(heads // len(counts), 0)

        distance = (t - s).abs()
        if mask is not None:
            logits.masked_fill_(~mask[part], -math.inf)
        elif causal:
            is_hidden = s > t
            for first, end in spans:
                is_hidden &= (t < first) | (s >= end)
            logits.masked_fill_(is_hidden, -math.inf)
            distance = t - s
        if window is not None:
            logits.masked_fill_((distance >= window - sink_tokens) & (s >= sink_tokens), -math.inf)
        if chunk is not None:
            logits.masked_fill_(s // chunk != t // chunk, -math.inf)
        if star is not None:
            block, anchor = star
            logits.masked_fill_((s >= anchor) & (s // block != t // block), -math.inf)

        out[part], lse[part] = _softmax_average(logits, v, sinks)
    return out, lse


def _products(q: Tensor, k: Tensor) -> Tensor:
    """The `[heads, queries, keys]` dot products of each query head with its KV head."""
    num_queries, heads, size = q.shape
    num_keys, kv_heads, _ = k.shape
    grouped = q.double().transpose(0, 1).reshape(kv_heads, -1, size)
    return (grouped @ k.permute(1, 2, 0)).view(heads, num_queries, num_keys)


def _times_named(key_indices: Tensor, key_block: int, num_keys: int) -> Tensor:
    """How often each key's block is among a query's indices, as `[1 or kv_heads, queries, keys]`."""
    indices = key_indices.long()
    if indices.ndim == 2:
        indices = indices[:, None]
    num_blocks = math.ceil(num_keys / key_block)
    indices = torch.where((indices >= 0) & (indices < num_blocks), indices, num_blocks)
    counts = indices.new_zeros((*indices.shape[:2], num_blocks + 1), dtype=torch.float64)
    counts.scatter_add_(2, indices, torch.ones_like(indices, dtype=torch.float64))
    block_of_key = torch.arange(num_keys, device=indices.device) // key_block
    return counts[..., block_of_key].transpose(0, 1)


def _softmax_average(logits: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output and the LSE for `[heads, queries, keys]` logits."""
    heads, num_queries, num_keys = logits.shape
    _, kv_heads, value_size = v.shape
    lse = logits.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double()[:, None])
    # A query that sees nothing has an LSE of -inf. Subtracting 0 in its place gives weights of 0, and not NaN.
    weights = (logits - lse.nan_to_num(nan=math.nan, neginf=0)[..., None]).exp()
    grouped = weights.view(kv_heads, heads // kv_heads * num_queries, num_keys)
    out = (grouped @ v.transpose(0, 1)).view(heads, num_queries, value_size)
    return out.transpose(0, 1), lse.T


def relative_error(out: Tensor, ref: Tensor) -> float:
    """Measures a result against the oracle's.

    Args:
        out: The result, with one entry for each token.
        ref: The oracle's result. Each token's entry is flattened, so its shape may differ.

    Returns:
        The worst `|out - ref| / |ref|` of any token. It is infinite for a NaN, or where only `ref` is zero.

    Raises:
        ValueError: The two differ in their tokens, or in the size of a token's entry.
    """
    return float(output_error(out, ref))


def output_error(out: Tensor, ref: Tensor) -> Tensor:
    """The same as `relative_error`, but left on the device."""
    out = out.double().flatten(1)
    ref = ref.double().flatten(1)
    if out.shape != ref.shape:
        raise ValueError(f"cannot compare shapes {list(out.shape)} and {list(ref.shape)}")
    distance = (out - ref).norm(dim=1)
    return _worst(torch.where(distance == 0, 0, distance / ref.norm(dim=1)))


def lse_error(lse: Tensor, ref: Tensor) -> Tensor:
    """The relative error of an LSE. Values below 1 count as 1, since its zero is arbitrary; `-inf` must be exact."""
    distance = torch.where(lse == ref, 0, lse - ref).norm(dim=1)
    magnitude = ref.nan_to_num(neginf=0).abs().clamp(min=1).norm(dim=1)
    return _worst(distance / magnitude)


def _worst(errors: Tensor) -> Tensor:
    if not len(errors):
        return errors.new_zeros(())
    return errors.max().nan_to_num(nan=math.inf, posinf=math.inf)
