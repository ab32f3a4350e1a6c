"""Merging attention over disjoint sets of keys, by log-sum-exp."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from attnmux.errors import InvalidInputError
from attnmux.ops.dispatch import triton_twin

Merge = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]  # out and lse; the parts' own


def merge_states(
    outputs: Sequence[torch.Tensor] | torch.Tensor, lses: Sequence[torch.Tensor] | torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges what `forward(..., return_lse=True)` gave for the same queries over disjoint keys."""
    if not len(outputs) or len(outputs) != len(lses):
        raise InvalidInputError(f"expected as many outputs as lses, at least one; got {len(outputs)} and {len(lses)}")
    for name, tensors in (("outputs", outputs), ("lses", lses)):
        if not all(isinstance(t, torch.Tensor) and t.is_floating_point() for t in tensors):
            raise InvalidInputError(f"{name} must be floating-point tensors")
        if len(kinds := {(tuple(t.shape), t.dtype, t.device) for t in tensors}) > 1:
            raise InvalidInputError(f"{name} must agree in shape, dtype and device, got {kinds}")
    shape, rows = outputs[0].shape, lses[0].shape
    flat = len(shape) == len(rows) == 2 and shape[0] == rows[0] and rows[1] and shape[1] % rows[1] == 0
    if not (flat or (len(shape) == 3 and shape[:2] == rows)) or outputs[0].device != lses[0].device:
        raise InvalidInputError(
            f"expected outputs [tokens, heads * size] and lses [tokens, heads] on one device, "
            f"got {list(shape)} on {outputs[0].device} and {list(rows)} on {lses[0].device}"
        )
    precise = torch.float64 if outputs[0].dtype == torch.float64 else torch.float32
    values, logs = (torch.stack([t.to(precise) for t in tensors]) for tensors in (outputs, lses))
    out, lse = merge_stacked(values.unflatten(2, (rows[1], -1)) if flat else values, logs)
    return out.view(shape).to(outputs[0].dtype), lse.float()


def merge_stacked(outputs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges `[states, tokens, heads, size]` and `[states, tokens, heads]`."""
    lse = lses.logsumexp(0)
    return _weighted(outputs, lses, lse).sum(0), lse


def _weighted(outputs: torch.Tensor, lses: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    # An empty state may hold anything, and NaN would survive a weight of zero.
    return torch.where((lses == -math.inf)[..., None], 0, outputs * (lses - total).exp()[..., None])


class MergeSpec(NamedTuple):
    """Token `targets[i]` takes the rows `order[bounds[i] : bounds[i + 1]]` of a launch's results."""

    targets: torch.Tensor
    has_state: torch.Tensor  # 1 where the token already has a result, which joins in
    bounds: torch.Tensor
    order: torch.Tensor
    most: int  # rows that one token can have


def merger(spec: MergeSpec, heads: int, size: int, log2: bool) -> Merge:
    """A function that merges parts into `out` and `lse`, for any number of layers of one dtype."""
    kernel = triton_twin("merge", spec.targets.device)
    merge: Merge = kernel.merger(spec, heads, size, log2) if kernel else partial(_merge_into, spec, log2)
    return merge


def _merge_into(
    spec: MergeSpec, log2: bool, out: torch.Tensor, lse: torch.Tensor, parts: torch.Tensor, part_lse: torch.Tensor
) -> None:
    targets, order, unit = spec.targets.long(), spec.order.long(), math.log(2) if log2 else 1.0
    owner = torch.arange(len(targets), device=out.device).repeat_interleave(spec.bounds.diff(), output_size=len(order))
    old = torch.where(spec.has_state[:, None] > 0, lse[targets] * unit, -math.inf)
    new = part_lse[order] * unit
    peak = old.scatter_reduce(0, owner[:, None].expand_as(new), new, "amax").nan_to_num(0, 0, 0)
    total = (old - peak).exp().index_add(0, owner, (new - peak[owner]).exp()).log() + peak
    merged = _weighted(out[targets], old, total).index_add(0, owner, _weighted(parts[order], new, total[owner]))
    out[targets], lse[targets] = merged.to(out.dtype), total / unit
