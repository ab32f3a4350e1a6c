"""Merging the results of attention over disjoint sets of keys, by their log-sum-exp (LSE)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch

from attnmux.errors import InvalidInputError
from attnmux.ops.dispatch import triton_twin

# It takes `out`, `lse`, `parts` and `part_lse`, and updates the first two.
Merge: TypeAlias = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], None]


def merge_states(
    outputs: Sequence[torch.Tensor] | torch.Tensor, lses: Sequence[torch.Tensor] | torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges what `forward(..., return_lse=True)` gave for the same queries over disjoint sets of keys.

    Args:
        outputs: For each set a `[tokens, heads * size]` or `[tokens, heads, size]` tensor, in a list or stacked.
        lses: For each set the `[tokens, heads]` natural log-sum-exp. Where it is -inf, the output is ignored.

    Returns:
        The output over all the keys, shaped like one of `outputs` and of its dtype, and its float32 log-sum-exp.

    Raises:
        InvalidInputError: There are no tensors, they are not floating-point, or their shapes or devices disagree.
    """
    if not len(outputs) or len(outputs) != len(lses):
        raise InvalidInputError(f"expected as many outputs as lses, at least one; got {len(outputs)} and {len(lses)}")
    _check_alike(outputs, "outputs")
    _check_alike(lses, "lses")
    first = outputs[0]
    _check_fit(first, lses[0])

    precise = torch.float64 if first.dtype == torch.float64 else torch.float32
    stacked_outputs = torch.stack([output.to(precise) for output in outputs])
    stacked_lses = torch.stack([lse.to(precise) for lse in lses])
    if first.ndim == 2:
        heads = stacked_lses.shape[2]
        stacked_outputs = stacked_outputs.unflatten(2, (heads, -1))
    out, lse = merge_stacked(stacked_outputs, stacked_lses)
    return out.view(first.shape).to(first.dtype), lse.float()


def _check_alike(tensors: Sequence[torch.Tensor] | torch.Tensor, name: str) -> None:
    if not all(isinstance(tensor, torch.Tensor) and tensor.is_floating_point() for tensor in tensors):
        raise InvalidInputError(f"{name} must be floating-point tensors")
    kinds = {(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in tensors}
    if len(kinds) > 1:
        raise InvalidInputError(f"{name} must agree in shape, dtype and device, got {kinds}")


def _check_fit(output: torch.Tensor, lse: torch.Tensor) -> None:
    if output.ndim == 2 and lse.ndim == 2:
        tokens, heads = lse.shape
        fits = output.shape[0] == tokens and heads > 0 and output.shape[1] % heads == 0
    else:
        fits = output.ndim == 3 and output.shape[:2] == lse.shape
    if not fits or output.device != lse.device:
        raise InvalidInputError(
            f"expected outputs [tokens, heads * size] and lses [tokens, heads] on one device, "
            f"got {list(output.shape)} on {output.device} and {list(lse.shape)} on {lse.device}"
        )


def merge_stacked(outputs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges `[parts, tokens, heads, size]` outputs by their `[parts, tokens, heads]` natural LSEs, unchecked."""
    lse = lses.logsumexp(0)
    return _weighted(outputs, lses, lse).sum(0), lse


def _weighted(outputs: torch.Tensor, lses: torch.Tensor, merged_lse: torch.Tensor) -> torch.Tensor:
    weights = (lses - merged_lse).exp()
    # An empty part may hold anything, and NaN would survive a weight of zero.
    return torch.where((lses == -math.inf)[..., None], 0, outputs * weights[..., None])


class MergeSpec(NamedTuple):
    """Where a launch's partial results go: token `targets[i]` takes the parts `order[bounds[i] : bounds[i + 1]]`.

    Attributes:
        targets: Tokens of the output, each listed once.
        has_state: For each target, 1 if it already has a result, which then joins in.
        bounds: Where each target's parts begin in `order`, and the total.
        order: Indices into the launch's results.
        most: The most parts that one target can have.
    """

    targets: torch.Tensor
    has_state: torch.Tensor
    bounds: torch.Tensor
    order: torch.Tensor
    most: int


def merger(spec: MergeSpec, heads: int, size: int, log2: bool) -> Merge:
    """Returns a function that merges parts into `out` and `lse`, for any number of layers of one dtype.

    Args:
        spec: Which parts go to which tokens.
        heads: The heads of a token.
        size: The values of a head.
        log2: Whether the LSEs are in base 2, and not natural.
    """
    twin = triton_twin("merge", spec.targets.device)
    if twin is None:
        return partial(_merge_into, spec, log2)
    merge: Merge = twin.merger(spec, heads, size, log2)
    return merge


def _merge_into(
    spec: MergeSpec, log2: bool, out: torch.Tensor, lse: torch.Tensor, parts: torch.Tensor, part_lse: torch.Tensor
) -> None:
    targets = spec.targets.long()
    order = spec.order.long()
    owner = torch.arange(len(targets), device=out.device).repeat_interleave(spec.bounds.diff(), output_size=len(order))
    to_natural = math.log(2) if log2 else 1.0
    old_lse = torch.where(spec.has_state[:, None] > 0, lse[targets] * to_natural, -math.inf)
    new_lse = part_lse[order] * to_natural

    peak = old_lse.scatter_reduce(0, owner[:, None].expand_as(new_lse), new_lse, "amax")
    peak = peak.nan_to_num(nan=0, posinf=0, neginf=0)
    total = (old_lse - peak).exp().index_add(0, owner, (new_lse - peak[owner]).exp())
    merged_lse = total.log() + peak

    merged = _weighted(out[targets], old_lse, merged_lse)
    merged = merged.index_add(0, owner, _weighted(parts[order], new_lse, merged_lse[owner]))
    out[targets] = merged.to(out.dtype)
    lse[targets] = merged_lse / to_natural
