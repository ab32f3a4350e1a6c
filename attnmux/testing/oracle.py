"""Attention for one row, densely in float64, and how a result is judged against it. No backend shares this code."""

import math
from collections.abc import Callable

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
) -> tuple[Tensor, Tensor]:
    """Attends `q [n, heads, size]` over `k, v [s, kv_heads, size]`; returns `[n, heads, size]` and lse `[n, heads]`.

    `positions` places the queries among the keys; by default they are the last `n`. A key is visible when every rule
    allows it. `mask [n, s]` replaces the causal rule. `star` is the block size and the anchor size. The first
    `sink_tokens` keys count towards the window and never leave it; they meet `sink_q` in place of `q`, if given.
    `bias` maps the distances `s - t` to `[heads, n, s]`. `sinks` is one more logit per head, which has no value.
    """
    count, heads, size = q.shape
    total, kv_heads, value_size = v.shape
    s = torch.arange(total, device=q.device)
    if positions is None:
        positions = torch.arange(total - count, total, device=q.device)
    positions = torch.as_tensor(positions, device=q.device)
    scale = size**-0.5 if scale is None else scale
    keys, values = k.double().permute(1, 2, 0), v.double().transpose(0, 1)

    def products(queries: Tensor, keys: Tensor) -> Tensor:
        grouped = queries.double().transpose(0, 1).reshape(kv_heads, -1, size)
        return (grouped @ keys).view(heads, len(queries), keys.shape[2]) * scale

    out = q.new_empty((count, heads, value_size), dtype=torch.float64)
    lse = q.new_empty((count, heads), dtype=torch.float64)
    stride = max(1, _LOGITS_AT_ONCE // (heads * max(total, 1)))
    for start in range(0, count, stride):
        part = slice(start, start + stride)
        t = positions[part, None]
        logits = products(q[part], keys)
        if sink_q is not None:
            logits[..., :sink_tokens] = products(sink_q[part], keys[..., :sink_tokens])
        if soft_cap is not None:
            logits = soft_cap * torch.tanh(logits / soft_cap)
        if bias is not None:
            logits += bias(s - t)

        if mask is not None:
            logits.masked_fill_(~mask[part], -math.inf)
        elif causal:
            logits.masked_fill_(s > t, -math.inf)
        if window is not None:
            logits.masked_fill_(((t - s).abs() >= window - sink_tokens) & (s >= sink_tokens), -math.inf)
        if chunk is not None:
            logits.masked_fill_(s // chunk != t // chunk, -math.inf)
        if star is not None:
            block, anchor = star
            logits.masked_fill_((s >= anchor) & (s // block != t // block), -math.inf)

        denominator = logits.logsumexp(-1)
        if sinks is not None:
            denominator = torch.logaddexp(denominator, sinks.double()[:, None])
        weights = (logits - denominator.nan_to_num(nan=math.nan, neginf=0)[..., None]).exp()
        mixed = weights.view(kv_heads, heads // kv_heads * len(t), total) @ values
        out[part] = mixed.view(heads, len(t), value_size).transpose(0, 1)
        lse[part] = denominator.T
    return out, lse


def relative_error(out: Tensor, ref: Tensor) -> float:
    """The worst `|out - ref| / |ref|` of any token. It is infinite for a NaN, or where only `ref` is zero."""
    return float(output_error(out, ref))


def output_error(out: Tensor, ref: Tensor) -> Tensor:
    """`relative_error`, left on the device."""
    out, ref = out.double().flatten(1), ref.double().flatten(1)
    if out.shape != ref.shape:
        raise ValueError(f"cannot compare shapes {list(out.shape)} and {list(ref.shape)}")
    distance = (out - ref).norm(dim=1)
    return _worst(torch.where(distance == 0, 0, distance / ref.norm(dim=1)))


def lse_error(lse: Tensor, ref: Tensor) -> Tensor:
    """The like for a log-sum-exp. Values below 1 count as 1, since its zero is arbitrary; `-inf` must be exact."""
    distance = torch.where(lse == ref, 0, lse - ref).norm(dim=1)
    return _worst(distance / ref.nan_to_num(neginf=0).abs().clamp(min=1).norm(dim=1))


def _worst(errors: Tensor) -> Tensor:
    return errors.max().nan_to_num(nan=math.inf, posinf=math.inf) if len(errors) else errors.new_zeros(())
