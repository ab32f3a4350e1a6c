"""The first half of `forward`: split, add the bias, rotate, and append to the cache."""

from typing import NamedTuple

import torch

from attnmux.errors import InvalidInputError
from attnmux.forward.arguments import Call, as_heads, split_bias, split_qkv
from attnmux.forward.executor import Plan, Queries
from attnmux.forward.layer import LayerSpec
from attnmux.kvcache.storage import LayerPool
from attnmux.metadata.step import Step
from attnmux.ops.rope import RotaryTable, Rotation
from attnmux.ops.write import Append, Part, write

# As attention sees them: the queries, those for the sinks, and k and v, which are rotated only if the plan reads them.
Stored = tuple[Queries, Queries, torch.Tensor, torch.Tensor]


class Binding(NamedTuple):
    """What a layer looks up once for each metadata object and kind of call."""

    plan: Plan
    pool: LayerPool | None
    tables: tuple[RotaryTable, ...]  # the step's angles; with StreamingLLM, also those for querying the sinks
    append: Append | None


def store_keys(layer: LayerSpec, call: Call, binding: Binding, step: Step) -> Stored:
    plan, pool, tables, append = binding
    if call.latent_cache is not None or call.q_pe is not None:
        raise InvalidInputError("latent_cache and q_pe need a layer with mla_params")
    q, k, v = split_qkv(layer, plan, call.q, call.k, call.v)
    if append and pool and not tables and call.qkv_bias is None:
        if plan.keys.stop > plan.keys.start:
            append(k, v, _part(step.slots[pool.group], plan.keys))
        return (q, None), (q, None), k, v
    q_bias = k_bias = v_bias = q_part = k_out = v_out = rotation = None
    if call.qkv_bias is not None:
        q_bias, k_bias, v_bias = split_bias(layer, call.qkv_bias, q.device)
    sink_q = q
    if tables or q_bias is not None:
        rotation, q_part, q, sink_q = _turn_queries(layer, plan, tables, q, q_bias)
        if plan.reads_inputs:
            k_out, v_out = k.new_empty(k.shape), None if v_bias is None else v.new_empty(v.shape)
        if plan.params.cross:  # its queries and keys differ in number
            write(q_part, None, None, None, None)
            q_part = None
    if pool is not None:
        k_part, v_part = Part(k, k_bias, k_out, pool.k, layer.k_scale), Part(v, v_bias, v_out, pool.v, layer.v_scale)
        write(q_part, k_part, v_part, rotation, _part(step.slots[pool.group], plan.keys))
    elif k_out is not None:
        write(q_part, Part(k, k_bias, k_out), None if v_out is None else Part(v, v_bias, v_out), rotation, None)
    return ((q, None), (sink_q, None), k if k_out is None else k_out, v if v_out is None else v_out)


def store_latents(layer: LayerSpec, call: Call, binding: Binding, step: Step) -> Stored:
    """Both phases of MLA append `latent_cache`, with its positional part rotated."""
    plan, pool, tables, _ = binding
    context, mla, count, heads = layer.latent == "context", layer.mla_params, plan.num_tokens, layer.num_heads
    unused = {"qkv_bias": call.qkv_bias, **({"q_pe": call.q_pe} if context else {"k": call.k, "v": call.v})}
    if mla is None or (given := [name for name, value in unused.items() if value is not None]):
        raise InvalidInputError(f"MLA's {layer.latent} layer takes no {' or '.join(given)}")
    rank, positional = mla.kv_lora_rank, mla.qk_rope_head_dim
    kind = call.q.dtype, call.q.device
    latent = as_heads(call.latent_cache, "latent_cache", (count, 1, rank + positional), *kind)
    if context:
        q, k, v = split_qkv(layer, plan, call.q, call.k, call.v)
        turned = q
    else:
        q, k, v = as_heads(call.q, "q", (count, heads, layer.head_dim), *kind), latent, latent
        turned = q[..., rank:] if call.q_pe is None else as_heads(call.q_pe, "q_pe", (count, heads, positional), *kind)
    rotation, q_part, sink_turned, rotated = None, None, turned, None
    if tables:
        rotation, q_part, turned, sink_turned = _turn_queries(layer, plan, tables, turned, None)
        rotated = latent.new_empty(latent.shape) if context else None
    slots = None if pool is None else _part(step.slots[pool.group], plan.keys)
    write(q_part, Part(latent, None, rotated, None if pool is None else pool.k, layer.k_scale), None, rotation, slots)
    if not context:  # the two parts of a query stay apart, which saves copying the large one
        return ((q[..., :rank], turned), (q[..., :rank], sink_turned), k, v)
    k_pe = (latent if rotated is None else rotated)[..., rank:]
    return ((turned, None), (sink_turned, None), torch.cat([k[..., :-positional], k_pe.expand(-1, heads, -1)], 2), v)


def _turn_queries(
    layer: LayerSpec, plan: Plan, tables: tuple[RotaryTable, ...], q: torch.Tensor, bias: torch.Tensor | None
) -> tuple[Rotation | None, Part, torch.Tensor, torch.Tensor]:
    """The rotation and the part for the caller's `write`, the queries that this will fill, and those for the sinks."""
    neox = bool(layer.pos_embd_params and layer.pos_embd_params.is_neox)
    rotations = [Rotation(_part(each.table, plan.tokens), neox, bool(layer.latent)) for each in tables]
    out = for_sinks = q.new_empty(q.shape)
    if len(rotations) == 2:
        for_sinks = q.new_empty(q.shape)
        write(Part(q, bias, for_sinks), None, None, rotations[1], None)
    return rotations[0] if rotations else None, Part(q, bias, out), out, for_sinks


def _part(tensor: torch.Tensor, tokens: slice) -> torch.Tensor:
    return tensor if tokens.stop - tokens.start == tensor.shape[0] else tensor[tokens]
