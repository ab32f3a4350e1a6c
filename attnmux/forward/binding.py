"""What a layer looks up once for each metadata object and kind of call, so that later calls have only to launch."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.forward import call_params
from attnmux.forward.arguments import Arguments
from attnmux.forward.choice import choose_backend
from attnmux.forward.executor import LaunchPlan
from attnmux.forward.layer import LayerSpec
from attnmux.forward.plan import BatchPlan, Plan
from attnmux.forward.ranks import RankMerge
from attnmux.forward.scales import HeadScales, common_scale, head_scales
from attnmux.forward.sparse import SparsePlan, phase_params
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.provenance import Rule
from attnmux.kvcache.views import LayerLayout
from attnmux.metadata.metadata import AttentionMetadata
from attnmux.metadata.params import Options, PlanParams
from attnmux.metadata.step import Step
from attnmux.ops.rope import RotaryTable
from attnmux.ops.write import Append, appender
from attnmux.parallel.mapping import Mapping, star_config

if TYPE_CHECKING:
    from attnmux.forward.backend import AttentionBackend


@dataclass(frozen=True)
class LayerSetup:
    """What a layer is, beyond its `LayerSpec`.

    Attributes:
        runner: The backend that answers for the layer's segments: its own class, or STAR's inner backend.
        star: Whether context rows follow Star's rule, with the sizes in the metadata's mapping.
        options: That backend's options, and the attributes that a subclass has given the layer.
    """

    runner: "type[AttentionBackend]"
    star: bool
    options: Options


@dataclass(slots=True)
class Binding:
    """One layer's view of a metadata object. The plan, the rotary tables and the rank merge are shared by like layers.

    Attributes:
        plan: The attention plan.
        rule: What the cache records about the pages that this call writes.
        k_scale: The scale of the cached keys, as the kernels take it.
        v_scale: That of the values.
        head_scales: What makes up for those two, where the heads have scales of their own.
        needs_epilogue: Whether every call has work to do after its kernels, whatever its arguments.
        chooses_keys: Whether the call has `key_indices`, or the layer is sparse.
        has_indexer: Whether the pages that the call writes hold an indexer's keys too.
        kernel_may_write: Whether the cache write may be left to a kernel that offers it.
        layout: Where the cache stores the layer's keys and values, or None without a cache.
        v_pool: The values that kernels read. In a latent cache they are the start of each entry.
        summaries: The summaries of the pages, if the cache keeps them.
        append: Stores keys and values that need no rotation, no bias and no scale for each head.
        rotary: The step's RoPE angles, unless the call brings its own.
        sink_rotary: With StreamingLLM, the angles at which queries meet the sink tokens.
        rank_merge: The exchange with the other ranks that share the contexts.
    """

    plan: Plan
    rule: Rule
    k_scale: float
    v_scale: float
    head_scales: HeadScales
    needs_epilogue: bool = False
    chooses_keys: bool = False
    has_indexer: bool = False
    kernel_may_write: bool = False
    layout: LayerLayout | None = None
    v_pool: torch.Tensor | None = None
    summaries: torch.Tensor | None = None
    append: Append | None = None
    rotary: RotaryTable | None = None
    sink_rotary: RotaryTable | None = None
    rank_merge: RankMerge | None = None


def bind(layer: LayerSpec, setup: LayerSetup, metadata: AttentionMetadata, step: Step, arguments: Arguments) -> Binding:
    """Checks everything about a call that does not change from step to step, and finds or makes its plan."""
    params = call_params.static_params(layer, setup.options)
    params = call_params.with_call(params, layer, arguments, step.rows.cross)
    manager = metadata.kv_cache_manager
    if manager is None or step.tables is None:
        layout = None
        params = call_params.without_cache(params, layer)
    else:
        layout = _layout(layer, manager)
        params = call_params.with_cache(params, layer, manager, layout)
        simpler = call_params.without_idle_rules(params, metadata.core.max_seq_len)
        metadata.core.relies_on_max_seq_len |= simpler != params
        params = simpler
    if metadata.core.shape is not None:
        params = call_params.with_graph(params, metadata.core.any_batch)
    params = _with_ranks(params, setup, metadata.mapping)
    if layer.sparse is not None:
        params = call_params.with_sparse(params, layer.sparse, layout, step.rows.single)

    plans = metadata.core.plans
    plan = _find_plan(params, setup, metadata, step.device)
    k_scale = 1.0 if layout is None else layer.k_scale
    v_scale = 1.0 if layout is None else layer.v_scale
    binding = Binding(
        plan=plan,
        rule=_rule(layer, setup, plan, arguments, manager),
        chooses_keys=bool(params.key_block or params.sparse),
        k_scale=common_scale(k_scale),
        v_scale=common_scale(v_scale),
        head_scales=head_scales(k_scale, v_scale, params.group_size, step.device),
    )
    if manager is not None and layout is not None:
        _bind_pools(binding, layer, layout)
        manager.core.note_rule(layer.layer_idx, binding.rule)

    rope = layer.rope
    if rope and arguments.rotary_cos_sin is None:
        binding.rotary = plans.get_or_create((rope, None), lambda: RotaryTable(rope, None, step.device))
        if params.sink_tokens and params.window:
            last = params.window - 1  # A query meets the sink tokens as if it stood no further than this.
            binding.sink_rotary = plans.get_or_create((rope, last), lambda: RotaryTable(rope, last, step.device))

    mapping = metadata.mapping
    if _has_other_ranks(mapping) and (params.star or (mapping.is_exact and not params.cross)):
        binding.rank_merge = plans.get_or_create(
            (RankMerge, params.input_type), lambda: RankMerge(mapping, params.input_type, step.device, params.graph)
        )
    binding.needs_epilogue = binding.rank_merge is not None or binding.head_scales.out_factors is not None
    return binding


def _layout(layer: LayerSpec, manager: KVCacheManager) -> LayerLayout:
    """Finds where the cache stores the keys and values that the layer attends to."""
    layout = manager.core.layout(layer.layer_idx)
    source = layer.kv_source_layer
    if source is None:
        if layout is None:
            raise InvalidInputError(f"layer_idx={layer.layer_idx} has no cache: its num_kv_heads there is None")
        return layout
    if layout is not None:
        raise InvalidInputError(
            f"layer {layer.layer_idx} has a kv_source_layer and writes nothing, so its num_kv_heads in the cache "
            "must be None"
        )
    source_layout = manager.core.layout(source) if source < manager.num_layers else None
    if source_layout is None:
        raise InvalidInputError(f"kv_source_layer={source} is not a layer that the cache stores")
    return source_layout


def _bind_pools(binding: Binding, layer: LayerSpec, layout: LayerLayout) -> None:
    binding.layout = layout
    binding.summaries = layout.summaries
    binding.has_indexer = layout.index_keys is not None and layer.kv_source_layer is None
    binding.kernel_may_write = layout.summaries is None and not binding.chooses_keys
    binding.v_pool = layout.k[..., : layer.v_head_dim] if layout.v is None else layout.v
    if layout.v is not None and layer.kv_source_layer is None:
        binding.append = appender(layout.k, layout.v, binding.k_scale, binding.v_scale)


def _has_other_ranks(mapping: Mapping) -> bool:
    return mapping.cp_size > 1 or mapping.cp_group is not None


def _with_ranks(params: PlanParams, setup: LayerSetup, mapping: Mapping) -> PlanParams:
    if params.cross:  # Every rank holds all of the encoder's keys.
        return params
    if params.key_block and mapping.cp_size > 1:
        raise UnsupportedError("no backend runs key_indices on a context that is split across ranks")
    if setup.star:
        if params.any_batch and _has_other_ranks(mapping):
            raise UnsupportedError(
                "STAR across ranks cannot run in a graph that is sized by tokens, since the number of tokens that the "
                "ranks exchange changes from step to step"
            )
        return replace(params, star=star_config(mapping))
    if mapping.cp_size > 1 and not mapping.is_exact:
        raise UnsupportedError(f"{setup.runner.name} cannot attend across cp_size={mapping.cp_size} ranks; STAR can")
    return params


def _find_plan(params: PlanParams, setup: LayerSetup, metadata: AttentionMetadata, device: torch.device) -> Plan:
    """Settles the backend, which may differ between the phases of a sparse layer, and finds or makes the plan."""
    plans = metadata.core.plans
    manager = metadata.kv_cache_manager
    sparse = params.sparse
    if sparse is None or manager is None:
        params = choose_backend(setup.runner, params)
        return plans.get_or_create(params, lambda: _new_plan(params, device))
    if metadata.mapping.cp_size > 1 and not params.star:
        raise UnsupportedError("no backend runs sparse under exact context parallelism; it combines with STAR")
    phases = [choose_backend(setup.runner, each) for each in phase_params(params, sparse)]
    params = replace(params, backend=setup.runner)
    return plans.get_or_create(
        params, lambda: SparsePlan(params, sparse, [_new_plan(each, device) for each in phases], manager)
    )


def _new_plan(params: PlanParams, device: torch.device) -> Plan:
    kernel = params.backend.make_batch_kernel(params, device)
    if kernel is None:
        return LaunchPlan(params, device)
    return BatchPlan(params, kernel)


def _rule(
    layer: LayerSpec, setup: LayerSetup, plan: Plan, arguments: Arguments, manager: KVCacheManager | None
) -> Rule:
    """Describes the call for the prefix cache, which serves a page only to calls that would have computed the same."""
    details: dict[str, object] = {
        "softmax_scale": layer.softmax_scale,
        "logits_soft_cap": layer.logits_soft_cap,
        "pos_embd_params": layer.pos_embd_params,
        "k_scale": layer.k_scale,
        "v_scale": layer.v_scale,
        "kv_source_layer": layer.kv_source_layer,
        "ignores_spans": plan.params.ignores_spans,
        # These tensors are weights, and whoever changes weights resets the prefix cache. Their presence is the rule.
        "attention_sinks": arguments.attention_sinks is not None,
        "qkv_bias": arguments.qkv_bias is not None,
        "rotary_cos_sin": arguments.rotary_cos_sin is not None,
    }
    # Backends compute the same, and so share pages, unless options or a route that may hide keys set one apart.
    if setup.options:
        details["options"] = (setup.runner, setup.options)
    if not plan.params.backend.keeps_route:
        details["route"] = plan.params.backend
    # A backend's own tensors may hold anything, such as a choice of keys, so nothing computed with them is published.
    has_unknown_inputs = bool(arguments.backend_tensors)
    if arguments.key_indices is not None:
        details["key_block"] = plan.params.key_block
        # A model's own indexer derives them from the tokens so far. Any others may differ from request to request.
        has_unknown_inputs |= manager is None or not manager.core.has_index_keys
    sparse = layer.sparse
    if sparse is not None and sparse.prefill_threshold:
        details["sparse_prefill"] = (sparse.prefill_threshold, sparse.recent_tokens, sparse.dense_prompt_tokens)
    if arguments.backend_tensors:
        details["tensors"] = frozenset(arguments.backend_tensors)

    visibility = plan.visibility
    return Rule(
        mask=visibility.mask,
        window=visibility.window,
        chunk=visibility.chunk,
        sink_tokens=visibility.sink_tokens,
        star=visibility.star,
        details=tuple(details.items()),
        publishes=visibility.publishes and not has_unknown_inputs,
        publishes_decode=sparse is None or sparse.decode_tokens is None,
        publishes_paths=visibility.publishes_paths and not has_unknown_inputs,
    )
