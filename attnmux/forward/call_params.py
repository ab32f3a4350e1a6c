"""From a layer, a call and a cache to the `PlanParams` that describe them, with the checks that they fit together."""

from dataclasses import replace
from typing import Literal

import torch

from attnmux.arrays import as_int
from attnmux.configs.layer import AttentionInputType
from attnmux.configs.sparse import SparseParams
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.forward.arguments import Arguments
from attnmux.forward.layer import DTYPES, LayerSpec, optional_size
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.views import LayerLayout
from attnmux.metadata.params import Options, PlanParams

_QUANTIZED_DTYPES = {"FP8": torch.float8_e4m3fn, "INT8": torch.int8}
_MASKS: tuple[Literal["causal", "full", "custom"], ...] = ("causal", "full", "custom")


def static_params(layer: LayerSpec, options: Options) -> PlanParams:
    """Returns what is known before any call. The other fields have their defaults."""
    params = PlanParams(
        backend=type(layer),
        num_heads=layer.num_heads,
        num_kv_heads=layer.num_kv_heads,
        head_dim=layer.head_dim,
        v_head_dim=layer.v_head_dim,
        scale=layer.softmax_scale,
        chunk=layer.attention_chunk_size,
        soft_cap=layer.logits_soft_cap,
        bias=_bias(layer),
        latent=layer.latent,
        batch_invariant=layer.batch_invariant,
        options=options,
    )
    if layer.quant_config and layer.quant_config.kv_cache_quant_algo:
        return replace(params, kv_dtype=_QUANTIZED_DTYPES[layer.quant_config.kv_cache_quant_algo])
    return params


def with_call(params: PlanParams, layer: LayerSpec, arguments: Arguments, cross: bool) -> PlanParams:
    """Adds what the arguments of `forward` say."""
    q = arguments.q
    if q.dtype not in DTYPES:
        raise InvalidInputError(f"q has dtype {q.dtype}, expected one of {DTYPES}")
    mask = _mask(arguments.attention_mask, cross)
    input_type = _input_type(arguments.attention_input_type)
    window = optional_size(arguments.attention_window_size, "attention_window_size")
    use_spans = arguments.use_bidirectional_spans
    if not isinstance(use_spans, bool):
        raise InvalidInputError(f"use_bidirectional_spans must be a bool, got {use_spans!r:.80}")
    params = replace(
        params,
        ignores_spans=not use_spans,
        key_block=_key_block(layer, arguments),
        dtype=q.dtype,
        device_type=q.device.type,
        cross=cross,
        mask=mask,
        window=window,
        sink_tokens=layer.sink_token_length if window else 0,
        input_type=input_type,
    )
    if cross:
        _check_cross(params, layer)
    if params.sink_tokens and mask != "causal":
        raise UnsupportedError(f"no backend runs sink_token_length with the {mask} mask; it needs the causal")
    if window and params.sink_tokens >= window:
        raise InvalidInputError(f"attention_window_size={window} must exceed sink_token_length={params.sink_tokens}")
    if arguments.rotary_cos_sin is not None:
        _check_own_angles(params, layer)
    return params


def with_graph(params: PlanParams, any_batch: bool) -> PlanParams:
    """Adds that the metadata is a graph's. `any_batch` says that it is sized by tokens."""
    if any_batch and params.input_type != AttentionInputType.mixed:
        raise UnsupportedError(
            f"a graph that is sized by tokens takes no call with attention_input_type={params.input_type}, since the "
            "number of such tokens changes from step to step; give all the rows to one call"
        )
    return replace(params, graph=True, any_batch=any_batch)


def with_sparse(params: PlanParams, sparse: SparseParams, layout: LayerLayout | None, decodes: bool) -> PlanParams:
    """Adds a layer's `sparse`, unless the call runs dense. `decodes` says that each row of the step has one token."""
    if layout is None or params.mask != "causal" or params.window or params.chunk:
        return params
    if layout.summaries is None:
        raise InvalidInputError("a layer with sparse needs a KV cache with page_summaries=True")
    if params.graph and not params.any_batch:
        is_sparse = decodes and sparse.decode_tokens is not None
    else:
        is_sparse = bool(sparse.decode_tokens or sparse.prefill_threshold)
    return replace(params, sparse=sparse) if is_sparse else params


def without_cache(params: PlanParams, layer: LayerSpec) -> PlanParams:
    """Adds that the step has no cache. Nothing is stored, so nothing is quantised."""
    if params.latent == "generation":
        raise InvalidInputError("MLA generation needs a KV cache")
    return replace(params, kv_dtype=params.dtype, layer_group=None, page_size=1, pool_steps=(1, 1))


def with_cache(params: PlanParams, layer: LayerSpec, manager: KVCacheManager, layout: LayerLayout) -> PlanParams:
    """Adds where the cache stores the layer."""
    _check_cache_shape(layer, manager, layout)
    _check_cache_dtype(params, manager)
    if manager.config.enable_block_reuse and layer.rope and layer.rope.follows_length:
        raise UnsupportedError(
            f"enable_block_reuse: {layer.rope.scale_type} RoPE rotates a prefix according to its request's length"
        )
    _check_cache_keeps_window(params, layer, layout)
    # MLA's context layer writes the cache, but attends to its inputs.
    kv_dtype = params.dtype if layer.latent == "context" else manager.dtype
    return replace(
        params,
        kv_dtype=kv_dtype,
        layer_group=layout.group,
        page_size=manager.tokens_per_block,
        pool_steps=layout.steps,
    )


def without_idle_rules(params: PlanParams, max_seq_len: int) -> PlanParams:
    """Drops a window or a chunk that no request can outgrow, so that it changes neither the backend nor the route."""
    # StreamingLLM also limits the position at which a query meets the sink tokens, and `position_ids` may be anything.
    if params.window and params.window >= max_seq_len and not params.sink_tokens:
        params = replace(params, window=None)
    if params.chunk and params.chunk >= max_seq_len:
        params = replace(params, chunk=None)
    return params


def _bias(layer: LayerSpec) -> Literal["alibi", "relative"] | None:
    kind = layer.pos_embd_params.type if layer.pos_embd_params else None
    if kind == "alibi":
        return "alibi"
    if kind == "relative":
        return "relative"
    return None


def _mask(given: object, cross: bool) -> Literal["causal", "full", "custom"]:
    if given is None:
        return "full" if cross else "causal"
    for mask in _MASKS:
        if isinstance(given, str) and given == mask:
            return mask
    raise InvalidInputError(f"attention_mask must be a PredefinedAttentionMask or CUSTOM, got {given!r:.80}")


def _key_block(layer: LayerSpec, arguments: Arguments) -> int | None:
    key_block = as_int(arguments.key_block, "key_block", 1)
    if arguments.key_indices is None:
        if key_block != 1:
            raise InvalidInputError("key_block needs key_indices")
        return None
    if layer.sparse is not None:
        raise InvalidInputError("a layer with sparse chooses its keys itself, and takes no key_indices")
    return key_block


def _input_type(given: object) -> AttentionInputType:
    if not isinstance(given, str) or given not in list(AttentionInputType):
        raise InvalidInputError(f"attention_input_type must be an AttentionInputType, got {given!r:.80}")
    return AttentionInputType(given)


def _check_own_angles(params: PlanParams, layer: LayerSpec) -> None:
    if layer.rope is None:
        raise InvalidInputError("rotary_cos_sin needs a layer whose pos_embd_params say which values to rotate")
    if params.sink_tokens:
        raise UnsupportedError(
            "no backend runs rotary_cos_sin with sink_token_length: queries meet the sink tokens at other angles"
        )


def _check_cross(params: PlanParams, layer: LayerSpec) -> None:
    positional = []
    if params.mask == "causal":
        positional.append("the causal mask")
    if params.window:
        positional.append("a window")
    if params.chunk:
        positional.append("attention_chunk_size")
    if layer.sink_token_length:
        positional.append("sink_token_length")
    if layer.rope or params.bias:
        positional.append("pos_embd_params")
    if layer.latent:
        positional.append("mla_params")
    if positional:
        raise UnsupportedError(f"no backend runs cross attention with {' or '.join(positional)}: it has no positions")


def _check_cache_shape(layer: LayerSpec, manager: KVCacheManager, layout: LayerLayout) -> None:
    mla = layer.mla_params
    if (mla is not None) != (manager.cache_type == CacheType.SELFKONLY):
        raise InvalidInputError(
            f"mla_params and a SELFKONLY cache go together; this cache is {manager.cache_type.name}"
        )
    expected = (layer.num_kv_heads, layer.head_dim)
    if mla:
        expected = (1, mla.kv_lora_rank + mla.qk_rope_head_dim)
    stored = tuple(layout.k.shape[2:])
    if stored != expected:
        raise InvalidInputError(
            f"layer {layer.cache_layer} of the cache has num_kv_heads and head_dim {stored}, "
            f"expected {expected} like the layer"
        )
    if layout.v is not None and layout.v.shape[3] != layer.v_head_dim:
        raise InvalidInputError(
            f"layer {layer.cache_layer} of the cache has v_head_dim={layout.v.shape[3]}, "
            f"expected {layer.v_head_dim} like the layer"
        )


def _check_cache_dtype(params: PlanParams, manager: KVCacheManager) -> None:
    if params.quantized:
        expected = params.kv_dtype
        source = "quant_config"
    else:
        expected = params.dtype
        source = "q; an 8-bit cache needs a quant_config"
    if manager.dtype != expected:
        raise InvalidInputError(f"the cache has dtype {manager.dtype}, expected {expected} from {source}")


def _check_cache_keeps_window(params: PlanParams, layer: LayerSpec, layout: LayerLayout) -> None:
    """A cache that releases pages must still hold every key that the call can see."""
    if not layout.window:
        return
    if not params.window or params.window > layout.window or params.sink_tokens > layout.sinks:
        raise InvalidInputError(
            f"layer {layer.cache_layer} of the cache keeps a window of {layout.window} and {layout.sinks} sink tokens, "
            f"got attention_window_size={params.window} and sink_token_length={layer.sink_token_length}"
        )
