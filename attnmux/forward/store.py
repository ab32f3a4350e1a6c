"""The first half of `forward`: split the projections, add the bias, rotate, and append to the cache."""

from dataclasses import dataclass

import torch

from attnmux.configs.layer import MLAParams
from attnmux.errors import InvalidInputError
from attnmux.forward.arguments import Arguments, as_floats, as_heads, split_bias, split_qkv
from attnmux.forward.binding import Binding
from attnmux.forward.layer import LayerSpec
from attnmux.forward.lending import borrow_keys
from attnmux.forward.plan import Plan
from attnmux.forward.scales import NO_HEAD_SCALES
from attnmux.forward.sources import read_back
from attnmux.metadata.step import Step
from attnmux.ops.rope import RotaryTable, Rotation
from attnmux.ops.selection import update_summaries
from attnmux.ops.write import Part, write

_NO_KEYS = torch.empty(0, 0, 0, device="cpu")  # The inputs of a layer that brings no keys, where no kernel reads them.


@dataclass(slots=True)
class Projections:
    """The call's tensors as attention sees them, each `[tokens, heads, size]`.

    Attributes:
        q: The queries, with their bias and rotation.
        sink_q: The same, rotated for StreamingLLM's sink tokens.
        k: The new keys. They have their bias and rotation only if the plan reads them.
        v: The new values, likewise.
        unwritten_slots: The slots of `k` and `v`, if storing them is left to the kernel.
        q_pe: In MLA's generation phase, the positional end of each query head. `q` then holds the rest.
        sink_q_pe: The same, rotated for the sink tokens.
    """

    q: torch.Tensor
    sink_q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    unwritten_slots: torch.Tensor | None = None
    q_pe: torch.Tensor | None = None
    sink_q_pe: torch.Tensor | None = None


def store_keys(layer: LayerSpec, arguments: Arguments, binding: Binding, step: Step) -> Projections:
    """Appends the new keys and values of an ordinary layer."""
    if arguments.latent_cache is not None or arguments.q_pe is not None:
        raise InvalidInputError("latent_cache and q_pe need a layer with mla_params")
    if layer.kv_source_layer is not None:
        return _queries_alone(layer, arguments, binding, step)
    plan = binding.plan
    q, k, v = split_qkv(layer, plan, arguments)
    slots = _slots(binding, step)
    if layer.rope is not None or arguments.qkv_bias is not None or binding.head_scales is not NO_HEAD_SCALES:
        return _transform_and_store(layer, Projections(q, q, k, v), arguments, binding, slots)
    if binding.append is not None and slots is not None and plan.num_keys:
        if plan.writes_cache and binding.kernel_may_write:
            return Projections(q, q, k, v, slots)
        binding.append(k, v, slots)
    return Projections(q, q, k, v)


def _transform_and_store(
    layer: LayerSpec, raw: Projections, arguments: Arguments, binding: Binding, slots: torch.Tensor | None
) -> Projections:
    """Adds the bias, rotates, scales and stores, in one launch. The caller's tensors stay as they are."""
    plan = binding.plan
    scales = binding.head_scales
    rotation = _rotation(layer, arguments, binding)
    q_bias = k_bias = v_bias = None
    if arguments.qkv_bias is not None:
        q_bias, k_bias, v_bias = split_bias(layer, arguments.qkv_bias, raw.q.device)
    q = raw.q.new_empty(raw.q.shape)
    result = Projections(q, q, raw.k, raw.v)
    if binding.sink_rotary is not None:
        result.sink_q = _rotate_for_sink_tokens(layer, raw.q, q_bias, binding.sink_rotary, binding)

    k_out = v_out = None
    if plan.reads_inputs:
        k_out = result.k = raw.k.new_empty(raw.k.shape)
        if v_bias is not None or scales.v_divisors is not None:
            v_out = result.v = raw.v.new_empty(raw.v.shape)

    k_part = v_part = None
    if binding.layout is not None:
        k_part = Part(raw.k, k_bias, k_out, binding.layout.k, binding.k_scale, scales.k_divisors)
        v_part = Part(raw.v, v_bias, v_out, binding.layout.v, binding.v_scale, scales.v_divisors)
    else:
        if k_out is not None:
            k_part = Part(raw.k, k_bias, k_out)
        if v_out is not None:
            v_part = Part(raw.v, v_bias, v_out)

    q_part = Part(raw.q, q_bias, q, None, 1.0, scales.q_divisors)
    if plan.params.cross:  # Its queries and keys differ in number, and it has no rotation.
        write(q_part, None, None, None, None)
        write(None, k_part, v_part, None, slots)
    else:
        write(q_part, k_part, v_part, rotation, slots)
    return result


def _queries_alone(layer: LayerSpec, arguments: Arguments, binding: Binding, step: Step) -> Projections:
    """A layer with a `kv_source_layer` has only queries to bias, rotate and scale."""
    if arguments.k is not None or arguments.v is not None:
        raise InvalidInputError("a layer with a kv_source_layer takes no k and no v: pass None for both")
    plan = binding.plan
    dtype = arguments.q.dtype
    device = arguments.q.device
    raw_q = as_heads(arguments.q, "q", (plan.num_tokens, layer.num_heads, layer.head_dim), dtype, device)
    rotation = _rotation(layer, arguments, binding)
    divisors = binding.head_scales.q_divisors
    bias = None
    if arguments.qkv_bias is not None:
        bias = as_floats(arguments.qkv_bias, "qkv_bias", (layer.num_heads * layer.head_dim,), device).contiguous()

    q = raw_q
    if rotation is not None or bias is not None or divisors is not None:
        q = raw_q.new_empty(raw_q.shape)
        write(Part(raw_q, bias, q, divisors=divisors), None, None, rotation, None)
    result = Projections(q, q, _NO_KEYS, _NO_KEYS)
    if binding.sink_rotary is not None:
        result.sink_q = _rotate_for_sink_tokens(layer, raw_q, bias, binding.sink_rotary, binding)

    # The layer shares its plan with those that write, so a kernel may expect the step's keys among its inputs.
    slots = _slots(binding, step)
    if binding.layout is None:
        result.k, result.v, _ = borrow_keys(layer, plan, step)
    elif plan.reads_inputs and slots is not None and binding.v_pool is not None:
        result.k = read_back(binding.layout.k, slots, binding.k_scale, dtype)
        result.v = read_back(binding.v_pool, slots, binding.v_scale, dtype)
    return result


def store_latents(layer: LayerSpec, mla: MLAParams, arguments: Arguments, binding: Binding, step: Step) -> Projections:
    """Appends `latent_cache` with its positional end rotated, as both phases of multi-head latent attention do."""
    if layer.latent == "context":
        _refuse_given(layer, qkv_bias=arguments.qkv_bias, q_pe=arguments.q_pe)
    else:
        _refuse_given(layer, qkv_bias=arguments.qkv_bias, k=arguments.k, v=arguments.v)
    q = arguments.q
    shape = binding.plan.num_tokens, 1, mla.kv_lora_rank + mla.qk_rope_head_dim
    latent = as_heads(arguments.latent_cache, "latent_cache", shape, q.dtype, q.device)
    if layer.latent == "context":
        return _store_context(layer, mla, arguments, latent, binding, step)
    return _store_generation(layer, mla, arguments, latent, binding, step)


def _store_context(
    layer: LayerSpec, mla: MLAParams, arguments: Arguments, latent: torch.Tensor, binding: Binding, step: Step
) -> Projections:
    """The context layer attends to its own expanded keys, whose end is replaced by the rotated positional key."""
    q, k, v = split_qkv(layer, binding.plan, arguments)
    rotated_latent = None
    if layer.rope is not None:
        rotated_latent = latent.new_empty(latent.shape)
    q, sink_q = _write_latent(layer, q, latent, rotated_latent, arguments, binding, step)
    if rotated_latent is not None:
        latent = rotated_latent
    k_pe = latent[..., mla.kv_lora_rank :].expand(-1, layer.num_heads, -1)
    k = torch.cat([k[..., : mla.qk_nope_head_dim], k_pe], 2)
    return Projections(q, sink_q, k, v)


def _store_generation(
    layer: LayerSpec, mla: MLAParams, arguments: Arguments, latent: torch.Tensor, binding: Binding, step: Step
) -> Projections:
    """The generation layer attends to the cache. A query's two parts stay apart, which saves copying the large one."""
    num_tokens = binding.plan.num_tokens
    dtype = latent.dtype
    device = latent.device
    q = as_heads(arguments.q, "q", (num_tokens, layer.num_heads, layer.head_dim), dtype, device)
    if not mla.qk_rope_head_dim:
        _refuse_given(layer, q_pe=arguments.q_pe)
        _write_latent(layer, q, latent, None, arguments, binding, step)
        return Projections(q, q, latent, latent)
    if arguments.q_pe is None:
        q_pe = q[..., mla.kv_lora_rank :]
    else:
        q_pe = as_heads(arguments.q_pe, "q_pe", (num_tokens, layer.num_heads, mla.qk_rope_head_dim), dtype, device)
    q_pe, sink_q_pe = _write_latent(layer, q_pe, latent, None, arguments, binding, step)
    q = q[..., : mla.kv_lora_rank]
    return Projections(q, q, latent, latent, None, q_pe, sink_q_pe)


def _write_latent(
    layer: LayerSpec,
    q: torch.Tensor,
    latent: torch.Tensor,
    rotated_latent: torch.Tensor | None,
    arguments: Arguments,
    binding: Binding,
    step: Step,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stores the latents, and fills `rotated_latent`. Returns the rotated queries, and those for the sink tokens."""
    rotation = _rotation(layer, arguments, binding)
    q_part = None
    rotated_q = q
    if rotation is not None:
        rotated_q = q.new_empty(q.shape)
        q_part = Part(q, None, rotated_q)
    sink_q = rotated_q
    if binding.sink_rotary is not None:
        sink_q = _rotate_for_sink_tokens(layer, q, None, binding.sink_rotary, binding)
    pool = None if binding.layout is None else binding.layout.k
    latent_part = Part(latent, None, rotated_latent, pool, binding.k_scale)
    write(q_part, latent_part, None, rotation, _slots(binding, step))
    return rotated_q, sink_q


def _refuse_given(layer: LayerSpec, **unused: object) -> None:
    given = [name for name, value in unused.items() if value is not None]
    if given:
        raise InvalidInputError(f"MLA's {layer.latent} layer takes no {' or '.join(given)}")


def _rotate_for_sink_tokens(
    layer: LayerSpec, q: torch.Tensor, bias: torch.Tensor | None, rotary: RotaryTable, binding: Binding
) -> torch.Tensor:
    rotation = _rotation_by(layer, _angles_of_call(rotary, binding.plan))
    sink_q = q.new_empty(q.shape)
    write(Part(q, bias, sink_q, divisors=binding.head_scales.q_divisors), None, None, rotation, None)
    return sink_q


def _rotation(layer: LayerSpec, arguments: Arguments, binding: Binding) -> Rotation | None:
    """The rotation of the call's tokens, by the step's angles or by the caller's own."""
    if binding.rotary is not None:
        return _rotation_by(layer, _angles_of_call(binding.rotary, binding.plan))
    if layer.rope is None:
        return None
    shape = binding.plan.num_tokens, layer.rope.dim
    table = as_floats(arguments.rotary_cos_sin, "rotary_cos_sin", shape, arguments.q.device)
    return _rotation_by(layer, table.float().contiguous())


def _angles_of_call(rotary: RotaryTable, plan: Plan) -> torch.Tensor:
    """The call's part of the step's table. That is usually all of it, and slicing takes time."""
    if plan.num_tokens == rotary.table.shape[0]:
        return rotary.table
    return rotary.table[plan.tokens]


def _rotation_by(layer: LayerSpec, table: torch.Tensor) -> Rotation:
    positions = layer.pos_embd_params
    neox = positions is not None and positions.is_neox
    at_end = layer.latent is not None
    return Rotation(table, neox, at_end)


def summarise_filled_pages(layer: LayerSpec, binding: Binding, step: Step) -> None:
    """Follows a layer's write. A dense layer does it too, since a sparse one may come to read its pages."""
    slots = _slots(binding, step)
    if layer.kv_source_layer is None and binding.layout and binding.summaries is not None and slots is not None:
        update_summaries(binding.layout.k, binding.summaries, slots)


def _slots(binding: Binding, step: Step) -> torch.Tensor | None:
    """Where the pool stores each of the call's new keys."""
    if binding.layout is None:
        return None
    slots = step.arrays.slots[binding.layout.group]
    if binding.plan.num_keys == step.rows.num_keys:
        return slots
    return slots[binding.plan.keys]
