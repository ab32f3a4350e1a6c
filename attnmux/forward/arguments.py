"""Checking the tensors of a call to `forward`, before anything is written."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from attnmux.device import is_capturing
from attnmux.errors import InvalidInputError
from attnmux.forward.executor import Plan
from attnmux.forward.layer import LayerSpec
from attnmux.kvcache.storage import is_aligned
from attnmux.metadata.step import Step
from attnmux.ops.bias import alibi_slopes, relative_buckets
from attnmux.parallel.mapping import Mapping


class Call(NamedTuple):
    """The arguments of `forward`, unchecked. Those that may be tensors come first."""

    q: torch.Tensor
    k: Any
    v: Any
    mask_data: Any
    sinks: Any
    relative_bias: Any
    latent_cache: Any
    q_pe: Any
    qkv_bias: Any
    out_scale: Any
    mask: Any
    window: Any
    input_type: Any
    return_lse: bool

    def tensors(self) -> list[torch.Tensor]:
        return [x for x in self[:10] if isinstance(x, torch.Tensor)]


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{list(value.shape)} {value.dtype} on {value.device}"
    return f"{value!r:.80}"


def as_heads(
    tensor: Any, name: str, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """A `[tokens, heads, size]` view that kernels can read; a copy only where the strides rule that out."""
    tokens, heads, size = shape
    same_kind = isinstance(tensor, torch.Tensor) and tensor.dtype is dtype and tensor.device == device
    if same_kind and (given := tensor.shape) in (shape, (tokens, heads * size)):
        view: torch.Tensor = tensor if len(given) == 3 else tensor.view(tokens, heads, size)
        return view if is_aligned(view) else view.clone(memory_format=torch.contiguous_format)
    raise InvalidInputError(
        f"{name} must be [{tokens}, {heads * size}] or {list(shape)} {dtype} on {device}, "
        f"for this layer and these lengths; got {describe(tensor)}"
    )


def split_qkv(
    layer: LayerSpec, plan: Plan, q: torch.Tensor, k: Any, v: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    count = plan.keys.stop - plan.keys.start
    q_shape = plan.num_tokens, layer.num_heads, layer.head_dim
    k_shape, v_shape = (count, layer.num_kv_heads, layer.head_dim), (count, layer.num_kv_heads, layer.v_head_dim)
    if k is None and v is None:
        if plan.params.cross and not count:
            k, v = q.new_empty(k_shape), q.new_empty(v_shape)
        else:
            widths = [heads * size for _, heads, size in (q_shape, k_shape, v_shape)]
            fused = q.flatten(1) if q.ndim == 3 and q.shape[2] == layer.head_dim else q
            if fused.shape != (plan.num_tokens, sum(widths)) or count != plan.num_tokens:
                raise InvalidInputError(
                    f"with k = v = None, q must be the fused [Q | K | V] of {plan.num_tokens} queries and {count} new "
                    f"keys, {' + '.join(map(str, widths))} wide; got {describe(q)}"
                )
            q, k, v = fused.split_with_sizes(widths, 1)
    dtype, device = q.dtype, q.device
    return (
        as_heads(q, "q", q_shape, dtype, device),
        as_heads(k, "k", k_shape, dtype, device),
        as_heads(v, "v", v_shape, dtype, device),
    )


def as_floats(tensor: Any, name: str, shape: tuple[int | None, ...], device: torch.device) -> torch.Tensor:
    """None in `shape` is any size."""
    if (
        isinstance(tensor, torch.Tensor)
        and tensor.is_floating_point()
        and tensor.device == device
        and tensor.ndim == len(shape)
        and all(size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True))
    ):
        return tensor
    expected = ", ".join(str(size or "any") for size in shape)
    raise InvalidInputError(f"{name} must be a floating-point [{expected}] tensor on {device}, got {describe(tensor)}")


def split_bias(layer: LayerSpec, bias: Any, device: torch.device) -> Sequence[torch.Tensor]:
    widths = [heads * layer.head_dim for heads in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)]
    return as_floats(bias, "qkv_bias", (sum(widths),), device).contiguous().split_with_sizes(widths)


def custom_mask(data: Any, plan: Plan, step: Step) -> torch.Tensor:
    """The rows' masks, flattened and joined."""
    if plan.params.mask != "custom":
        raise InvalidInputError("attention_mask_data needs attention_mask=CustomAttentionMask.CUSTOM")
    rows, (first, last), graph = step.rows, plan.row_range, plan.params.graph
    masks = data if isinstance(data, list | tuple) else [data]
    for mask in masks:
        if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool or mask.device != step.device:
            raise InvalidInputError(f"attention_mask_data must be torch.bool on {step.device}, got {describe(mask)}")
    if masks is data or (data.ndim != 1 and not graph):
        shapes = list(zip(rows.q_lens[first:last].tolist(), rows.totals[first:last].tolist(), strict=True))
        got = [tuple(mask.shape) for mask in (masks if masks is data or data.ndim != 3 else data)]
        if graph or got != shapes:
            expected = "one flat tensor, under a graph" if graph else f"flat, or the matrices {shapes!r:.200}"
            raise InvalidInputError(f"attention_mask_data must be {expected}; got {got!r:.200}")
        return torch.cat([mask.flatten() for mask in masks] or [torch.zeros(0, dtype=torch.bool, device=step.device)])
    if data.ndim != 1 or len(data) < plan.mask_size or (len(data) > plan.mask_size and not graph):
        raise InvalidInputError(
            f"attention_mask_data must be flat with {plan.mask_size} entries, new tokens times total keys of each row; "
            f"got {describe(data)}"
        )
    if graph and is_capturing(step.device):
        plan.mask_capacity = min(len(data), plan.mask_capacity or len(data))
    return data.contiguous()  # type: ignore[no-any-return]


def position_bias(layer: LayerSpec, table: Any, plan: Plan, mapping: Mapping, device: torch.device) -> torch.Tensor:
    """See `Inputs.bias`."""
    params, positions = plan.params, layer.pos_embd_params
    if params.bias == "alibi" and table is None:
        return alibi_slopes(layer.num_heads, mapping.tp_size, mapping.tp_rank, device)
    if params.bias != "relative" or positions is None:
        raise InvalidInputError("relative_attention_bias needs a layer with pos_embd_params of type relative")
    table = as_floats(table, "relative_attention_bias", (layer.num_heads, None), device)
    both_ways = params.mask != "causal" if positions.bidirectional is None else positions.bidirectional
    if not 0 < table.shape[1] // (4 if both_ways else 2) < positions.max_distance:
        raise InvalidInputError(
            f"relative_attention_bias has {table.shape[1]} buckets, "
            f"which don't suit max_distance={positions.max_distance}"
        )
    buckets = relative_buckets(table.shape[1], positions.max_distance, both_ways, device)
    return torch.index_select(table, 1, buckets).float()


def check_out_scale(scale: Any, device: torch.device) -> None:
    if isinstance(scale, torch.Tensor):
        valid = scale.numel() == 1 and scale.is_floating_point() and (scale.is_cpu or scale.device == device)
    else:
        valid = isinstance(scale, Real) and math.isfinite(scale)
    if not valid:
        raise InvalidInputError(
            f"out_scale must be a number or a one-element tensor on {device}, got {describe(scale)}"
        )


def check_output(output: Any, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> None:
    if not (
        isinstance(output, torch.Tensor)
        and output.shape in (shape, (shape[0], shape[1] * shape[2]))
        and (output.dtype, output.device) == (dtype, device)
        and not output.requires_grad
        and all(stride or size < 2 for stride, size in zip(output.stride(), output.shape, strict=True))
    ):
        raise InvalidInputError(
            f"output must be a writable [{shape[0]}, {shape[1] * shape[2]}] {dtype} tensor on {device}, "
            f"got {describe(output)}"
        )


def writable_output(
    output: torch.Tensor, shape: tuple[int, int, int], dtype: torch.dtype, inputs: Sequence[torch.Tensor]
) -> torch.Tensor | None:
    """`output` as `shape`, or None if kernels cannot write it directly."""
    check_output(output, shape, dtype, inputs[0].device)
    memory = output.untyped_storage().data_ptr()
    if dtype != inputs[0].dtype or not output.is_contiguous() or output.data_ptr() % 16:
        return None
    return None if any(t.untyped_storage().data_ptr() == memory for t in inputs) else output.view(shape)
