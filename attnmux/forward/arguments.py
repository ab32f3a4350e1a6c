"""The arguments of a call to `forward`, and the checks of its tensors, which all run before anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

import torch

from attnmux.configs.layer import AttentionInputType
from attnmux.device import is_capturing
from attnmux.errors import InvalidInputError
from attnmux.forward.layer import LayerSpec, is_finite_number
from attnmux.forward.plan import Plan
from attnmux.kvcache.storage import is_aligned
from attnmux.metadata.step import Step
from attnmux.ops.bias import alibi_slopes, relative_buckets
from attnmux.parallel.mapping import Mapping

HeadsShape = tuple[int, int, int]  # Tokens, heads, and the size of a head.


@dataclass(slots=True)
class Arguments:
    """The one table of `forward`'s arguments, under their public names. They are as the caller gave them, unchecked.

    To add an argument, give it a field here, and the same place in `AttentionBackend.forward`. Autograd and
    torch.compile learn of it from this table. If it changes results, it also belongs in `binding._rule`.
    """

    q: torch.Tensor
    k: torch.Tensor | None = None
    v: torch.Tensor | None = None
    attention_mask: str | None = None
    attention_mask_data: torch.Tensor | Sequence[torch.Tensor] | None = None
    attention_window_size: int | None = None
    attention_sinks: torch.Tensor | None = None
    relative_attention_bias: torch.Tensor | None = None
    attention_input_type: str = AttentionInputType.mixed
    latent_cache: torch.Tensor | None = None
    q_pe: torch.Tensor | None = None
    qkv_bias: torch.Tensor | None = None
    out_scale: float | torch.Tensor | None = None
    output: torch.Tensor | None = None
    return_lse: bool = False
    rotary_cos_sin: torch.Tensor | None = None
    use_bidirectional_spans: bool = True
    key_indices: torch.Tensor | None = None
    key_block: int = 1
    backend_tensors: dict[str, torch.Tensor] | None = None  # Those of the backend's `tensor_names`.

    def by_name(self) -> dict[str, object]:
        """Returns the arguments that are not None, as the keywords that the caller would write."""
        given = {name: getattr(self, name) for name in SHARED_NAMES}
        given.update(self.backend_tensors or {})
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def from_names(cls, given: dict[str, Any]) -> "Arguments":
        """Builds the table from what `by_name` returned."""
        shared = {name: value for name, value in given.items() if name in SHARED_NAMES}
        backend_tensors = {name: value for name, value in given.items() if name not in SHARED_NAMES}
        return cls(**shared, backend_tensors=backend_tensors or None)

    def input_tensors(self) -> list[torch.Tensor]:
        """Returns every tensor but `output`."""
        values = [getattr(self, name) for name in _INPUT_NAMES]
        if self.backend_tensors:
            values += self.backend_tensors.values()
        return [value for value in values if value is not None and isinstance(value, torch.Tensor)]


SHARED_NAMES = tuple(field.name for field in fields(Arguments) if field.name != "backend_tensors")
# The arguments that may be tensors to read. Every call with gradients on goes through them, so the others are left out.
_INPUT_NAMES = tuple(
    field.name
    for field in fields(Arguments)
    if torch.Tensor in (field.type, *get_args(field.type)) and field.name not in ("output", "backend_tensors")
)


def describe(value: object) -> str:
    """Describes a wrong argument for an error message."""
    if isinstance(value, torch.Tensor):
        return f"{list(value.shape)} {value.dtype} on {value.device}"
    return f"{value!r:.80}"


# Queries, keys and values


def as_heads(tensor: object, name: str, shape: HeadsShape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns a `[tokens, heads, size]` view that kernels can read, or a copy where the strides rule that out."""
    tokens, heads, size = shape
    if isinstance(tensor, torch.Tensor) and tensor.dtype is dtype and tensor.device == device:
        given = tensor.shape
        is_flat = given == (tokens, heads * size)
        if is_flat or given == shape:
            view = tensor.view(tokens, heads, size) if is_flat else tensor
            if is_aligned(view):
                return view
            return view.clone(memory_format=torch.contiguous_format)
    raise InvalidInputError(
        f"{name} must be [{tokens}, {heads * size}] or {list(shape)} {dtype} on {device}, "
        f"for this layer and these lengths; got {describe(tensor)}"
    )


def split_qkv(layer: LayerSpec, plan: Plan, arguments: Arguments) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the queries, keys and values as `[tokens, heads, size]`, however they were given."""
    q = arguments.q
    k = arguments.k
    v = arguments.v
    q_shape = plan.num_tokens, layer.num_heads, layer.head_dim
    k_shape = plan.num_keys, layer.num_kv_heads, layer.head_dim
    v_shape = plan.num_keys, layer.num_kv_heads, layer.v_head_dim
    if k is None and v is None:
        if plan.params.cross and not plan.num_keys:
            k = q.new_empty(k_shape)
            v = q.new_empty(v_shape)
        else:
            q, k, v = _split_fused(layer, plan, q)
    dtype = q.dtype
    device = q.device
    return (
        as_heads(q, "q", q_shape, dtype, device),
        as_heads(k, "k", k_shape, dtype, device),
        as_heads(v, "v", v_shape, dtype, device),
    )


def _split_fused(layer: LayerSpec, plan: Plan, qkv: torch.Tensor) -> Sequence[torch.Tensor]:
    widths = _qkv_widths(layer)
    fused = qkv
    if qkv.ndim == 3 and qkv.shape[2] == layer.head_dim:
        fused = qkv.flatten(1)
    if fused.shape != (plan.num_tokens, sum(widths)) or plan.num_keys != plan.num_tokens:
        raise InvalidInputError(
            f"with k = v = None, q must be the fused [Q | K | V] of {plan.num_tokens} queries and {plan.num_keys} new "
            f"keys, {' + '.join(map(str, widths))} wide; got {describe(qkv)}"
        )
    return fused.split_with_sizes(widths, 1)


def split_bias(layer: LayerSpec, bias: object, device: torch.device) -> Sequence[torch.Tensor]:
    """Returns the parts of `qkv_bias` for the queries, the keys and the values."""
    widths = _qkv_widths(layer)
    return as_floats(bias, "qkv_bias", (sum(widths),), device).contiguous().split_with_sizes(widths)


def _qkv_widths(layer: LayerSpec) -> list[int]:
    kv_heads = layer.num_kv_heads
    return [layer.num_heads * layer.head_dim, kv_heads * layer.head_dim, kv_heads * layer.v_head_dim]


def as_floats(tensor: object, name: str, shape: tuple[int | None, ...], device: torch.device) -> torch.Tensor:
    """Returns a floating-point tensor of this shape, in which None stands for any size."""
    if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.device == device:
        given = tensor.shape
        if given == shape:
            return tensor
        if len(given) == len(shape) and all(size in (None, given[axis]) for axis, size in enumerate(shape)):
            return tensor
    expected = ", ".join(str(size or "any") for size in shape)
    raise InvalidInputError(f"{name} must be a floating-point [{expected}] tensor on {device}, got {describe(tensor)}")


# Masks and biases


def custom_mask(data: object, plan: Plan, step: Step) -> torch.Tensor:
    """Returns the rows' custom masks, flattened and joined. They may be given so, stacked, or as a list."""
    if plan.params.mask != "custom":
        raise InvalidInputError("attention_mask_data needs attention_mask=CustomAttentionMask.CUSTOM")
    if isinstance(data, list | tuple):
        return _join_masks([_as_mask(mask, step.device) for mask in data], plan, step)
    mask = _as_mask(data, step.device)
    if mask.ndim == 1 or plan.params.graph:
        return _flat_mask(mask, plan, step)
    return _join_masks(list(mask) if mask.ndim == 3 else [mask], plan, step)


def _as_mask(mask: object, device: torch.device) -> torch.Tensor:
    if not isinstance(mask, torch.Tensor) or mask.dtype != torch.bool or mask.device != device:
        raise InvalidInputError(f"attention_mask_data must be torch.bool on {device}, got {describe(mask)}")
    return mask


def _join_masks(masks: list[torch.Tensor], plan: Plan, step: Step) -> torch.Tensor:
    given = [tuple(mask.shape) for mask in masks]
    if plan.params.graph:
        raise InvalidInputError(f"attention_mask_data must be one flat tensor, under a graph; got {given!r:.200}")
    own = slice(plan.first_row, plan.last_row)
    expected = list(zip(step.rows.q_lens[own].tolist(), step.rows.totals[own].tolist(), strict=True))
    if given != expected:
        raise InvalidInputError(
            f"attention_mask_data must be flat, or the matrices {expected!r:.200}; got {given!r:.200}"
        )
    if not masks:
        return torch.zeros(0, dtype=torch.bool, device=step.device)
    return torch.cat([mask.flatten() for mask in masks])


def _flat_mask(mask: torch.Tensor, plan: Plan, step: Step) -> torch.Tensor:
    """A graph's mask is a buffer that serves every replay, so it may be longer than this step needs."""
    graph = plan.params.graph
    if mask.ndim != 1 or len(mask) < plan.mask_size or (len(mask) > plan.mask_size and not graph):
        raise InvalidInputError(
            f"attention_mask_data must be flat with {plan.mask_size} entries, new tokens times total keys of each row; "
            f"got {describe(mask)}"
        )
    if graph and is_capturing(step.device):
        plan.mask_capacity = min(len(mask), plan.mask_capacity or len(mask))
    return mask.contiguous()


def as_key_indices(indices: object, plan: Plan, device: torch.device) -> torch.Tensor:
    """Returns `Inputs.key_indices`. The values are not read, since kernels hide any that are out of range."""
    tokens = plan.num_tokens
    kv_heads = plan.params.num_kv_heads
    if isinstance(indices, torch.Tensor) and indices.dtype == torch.int32 and indices.device == device:
        by_head = indices[:, None] if indices.ndim == 2 else indices
        if by_head.ndim == 3 and by_head.shape[:2] in ((tokens, 1), (tokens, kv_heads)) and by_head.shape[2]:
            return by_head.contiguous()
    raise InvalidInputError(
        f"key_indices must be [{tokens}, k] or [{tokens}, {kv_heads}, k] torch.int32 on {device}, with k above 0; "
        f"got {describe(indices)}"
    )


def position_bias(layer: LayerSpec, table: object, plan: Plan, mapping: Mapping, device: torch.device) -> torch.Tensor:
    """Returns `Inputs.bias`: ALiBi's slopes, or T5's `table` looked up for each distance."""
    params = plan.params
    positions = layer.pos_embd_params
    if params.bias == "alibi" and table is None:
        return alibi_slopes(layer.num_heads, mapping.tp_size, mapping.tp_rank, device)
    if params.bias != "relative" or positions is None:
        raise InvalidInputError("relative_attention_bias needs a layer with pos_embd_params of type relative")
    table = as_floats(table, "relative_attention_bias", (layer.num_heads, None), device)
    bidirectional = positions.bidirectional
    if bidirectional is None:
        bidirectional = params.mask != "causal"
    num_buckets = table.shape[1]
    exact_buckets = num_buckets // (4 if bidirectional else 2)  # Half of each side's buckets hold one distance each.
    if not 0 < exact_buckets < positions.max_distance:
        raise InvalidInputError(
            f"relative_attention_bias has {num_buckets} buckets, which don't suit max_distance={positions.max_distance}"
        )
    buckets = relative_buckets(num_buckets, positions.max_distance, bidirectional, device)
    return torch.index_select(table, 1, buckets).float()


# The output


def as_out_scale(scale: object, device: torch.device) -> float | torch.Tensor:
    """Returns `out_scale` as a float, or as a tensor of one element on `device`."""
    if isinstance(scale, torch.Tensor):
        if scale.numel() == 1 and scale.is_floating_point():
            if scale.device == device:
                return scale
            if scale.is_cpu:
                return float(scale)
    elif is_finite_number(scale):
        return float(scale)
    raise InvalidInputError(f"out_scale must be a number or a one-element tensor on {device}, got {describe(scale)}")


def output_dtype(arguments: Arguments) -> torch.dtype:
    """Returns the dtype of the call's result."""
    if arguments.out_scale is None:
        return arguments.q.dtype
    return torch.float8_e4m3fn


def check_output(output: object, shape: HeadsShape, dtype: torch.dtype, device: torch.device) -> None:
    """Refuses an `output` that cannot take the result."""
    tokens, heads, size = shape
    if (
        not isinstance(output, torch.Tensor)
        or output.shape not in (shape, (tokens, heads * size))
        or output.dtype != dtype
        or output.device != device
        or output.requires_grad
        or _is_broadcast(output)
    ):
        raise InvalidInputError(
            f"output must be a writable [{tokens}, {heads * size}] {dtype} tensor on {device}, got {describe(output)}"
        )


def _is_broadcast(tensor: torch.Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape, strict=True))
