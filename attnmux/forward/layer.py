"""The description of one attention layer, checked, and what it makes of a call."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import torch

from attnmux.arrays import as_int
from attnmux.configs.layer import AttentionInputType, MLAParams, PositionalEmbeddingParams, QuantConfig
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.manager import KVCacheManager
from attnmux.kvcache.storage import LayerPool
from attnmux.metadata.params import PlanParams

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_QUANTIZED = {"FP8": torch.float8_e4m3fn, "INT8": torch.int8}


class LayerSpec:
    def __init__(
        self,
        layer_idx: int,
        num_heads: int,
        head_dim: int,
        num_kv_heads: int | None = None,
        *,
        quant_config: QuantConfig | None = None,
        q_scaling: float | None = None,
        softmax_scale: float | None = None,
        pos_embd_params: PositionalEmbeddingParams | None = None,
        mla_params: MLAParams | None = None,
        logits_soft_cap: float | None = None,
        sink_token_length: int | None = None,
        attention_chunk_size: int | None = None,
        batch_invariant: bool = False,
    ) -> None:
        for name, value, kind in (
            ("quant_config", quant_config, QuantConfig),
            ("pos_embd_params", pos_embd_params, PositionalEmbeddingParams),
            ("mla_params", mla_params, MLAParams),
            ("batch_invariant", batch_invariant, bool),
        ):
            if value is not None and not isinstance(value, kind):
                raise InvalidInputError(f"{name} must be a {kind.__name__}, got {value!r:.80}")
        if q_scaling is not None and softmax_scale is not None:
            raise InvalidInputError("q_scaling and softmax_scale say the same thing: give one of them")
        self.layer_idx = as_int(layer_idx, "layer_idx")
        self.num_heads, self.head_dim = as_int(num_heads, "num_heads", 1, 4096), as_int(head_dim, "head_dim", 1, 4096)
        self.quant_config, self.pos_embd_params, self.mla_params = quant_config, pos_embd_params, mla_params
        self.rope = pos_embd_params.rope if pos_embd_params else None
        self.latent = self._latent_phase()
        default_kv_heads = 1 if self.latent == "generation" else self.num_heads
        self.num_kv_heads = default_kv_heads if num_kv_heads is None else as_int(num_kv_heads, "num_kv_heads", 1)
        if self.num_heads % self.num_kv_heads or (self.latent and self.num_kv_heads != default_kv_heads):
            expected = (
                f"{default_kv_heads} in MLA's {self.latent} phase" if self.latent else f"a divisor of {num_heads}"
            )
            raise InvalidInputError(f"num_kv_heads is {num_kv_heads}, expected {expected}")
        if self.rope and self.rope.dim > self.head_dim:
            raise InvalidInputError(f"rope.dim={self.rope.dim} exceeds head_dim={self.head_dim}")
        self.v_head_dim, scaled_by = self.head_dim, self.head_dim
        if mla := mla_params:
            self.v_head_dim = mla.v_head_dim if self.latent == "context" else mla.kv_lora_rank
            scaled_by = mla.qk_nope_head_dim + mla.qk_rope_head_dim
        self.softmax_scale = _positive(softmax_scale, "softmax_scale") or 1 / (
            (_positive(q_scaling, "q_scaling") or 1) * math.sqrt(scaled_by)
        )
        self.logits_soft_cap = _positive(logits_soft_cap or None, "logits_soft_cap")
        self.sink_token_length = 0 if sink_token_length is None else as_int(sink_token_length, "sink_token_length")
        self.attention_chunk_size = _optional_size(attention_chunk_size, "attention_chunk_size")
        self.batch_invariant = bool(batch_invariant)
        self.k_scale, self.v_scale = (quant_config.k_scale, quant_config.v_scale) if quant_config else (1.0, 1.0)
        if self.latent:
            if self.v_scale not in (1, self.k_scale):
                raise InvalidInputError(f"a latent cache has one scale, k_scale; got v_scale={self.v_scale}")
            self.v_scale = self.k_scale
        self._finish_init()

    def _finish_init(self) -> None:
        """For subclasses, so that they need not repeat the arguments."""

    def _latent_phase(self) -> Literal["context", "generation"] | None:
        if (mla := self.mla_params) is None:
            return None
        if self.rope and self.rope.dim != mla.qk_rope_head_dim:
            raise InvalidInputError(f"rope.dim is {self.rope.dim}, expected qk_rope_head_dim={mla.qk_rope_head_dim}")
        context, generation = mla.qk_nope_head_dim + mla.qk_rope_head_dim, mla.kv_lora_rank + mla.qk_rope_head_dim
        if self.head_dim not in (context, generation) or context == generation:
            raise InvalidInputError(
                f"head_dim is {self.head_dim}; it must tell MLA's context layer ({context}) from its generation "
                f"layer ({generation})"
            )
        return "context" if self.head_dim == context else "generation"

    def _static_params(self) -> PlanParams:
        """What is known before any call."""
        algo = self.quant_config and self.quant_config.kv_cache_quant_algo
        kind = self.pos_embd_params and self.pos_embd_params.type
        return PlanParams(
            backend=type(self),
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            v_head_dim=self.v_head_dim,
            scale=self.softmax_scale,
            kv_dtype=_QUANTIZED[algo] if algo else torch.bfloat16,
            chunk=self.attention_chunk_size,
            soft_cap=self.logits_soft_cap,
            bias="alibi" if kind == "alibi" else "relative" if kind == "relative" else None,
            latent=self.latent,
            batch_invariant=self.batch_invariant,
        )

    def _call_params(
        self, q: torch.Tensor, cross: bool, manager: KVCacheManager | None, mask: Any, window: Any, input_type: Any
    ) -> tuple[PlanParams, LayerPool | None]:
        if q.dtype not in DTYPES:
            raise InvalidInputError(f"q has dtype {q.dtype}, expected one of {DTYPES}")
        if mask not in (None, "causal", "full", "custom"):
            raise InvalidInputError(f"attention_mask must be a PredefinedAttentionMask or CUSTOM, got {mask!r:.80}")
        if input_type not in list(AttentionInputType):
            raise InvalidInputError(f"attention_input_type must be an AttentionInputType, got {input_type!r:.80}")
        mask = str(mask or ("full" if cross else "causal"))
        window = _optional_size(window, "attention_window_size")
        sinks = self.sink_token_length if window else 0
        params = replace(self._static_params(), dtype=q.dtype, device_type=q.device.type, cross=cross, mask=mask)
        params = replace(params, window=window, sink_tokens=sinks, input_type=AttentionInputType(input_type))
        self._check_rules(params)
        if manager is None:
            if params.quantized or self.latent == "generation":
                raise InvalidInputError(f"{'quant_config' if params.quantized else 'MLA generation'} needs a KV cache")
            return replace(params, kv_dtype=q.dtype, layer_group=None, page_size=1, pool_steps=(1, 1)), None
        pool = self._check_cache(manager, params)
        kv_dtype = q.dtype if self.latent == "context" else manager.dtype
        layout: dict[str, Any] = {"layer_group": pool.group, "page_size": manager.tokens_per_block}
        return replace(params, kv_dtype=kv_dtype, pool_steps=pool.steps, **layout), pool

    def _check_rules(self, params: PlanParams) -> None:
        if params.cross:
            options = {
                "the causal mask": params.mask == "causal",
                "a window": params.window,
                "attention_chunk_size": params.chunk,
                "sink_token_length": self.sink_token_length,
                "pos_embd_params": self.rope or params.bias,
                "mla_params": self.latent,
            }
            if given := [name for name, value in options.items() if value]:
                raise UnsupportedError(
                    f"no backend runs cross attention with {' or '.join(given)}: it has no positions"
                )
        if params.sink_tokens and params.mask != "causal":
            raise UnsupportedError(
                f"no backend runs sink_token_length with the {params.mask} mask; it needs the causal"
            )
        if params.window and params.sink_tokens >= params.window:
            raise InvalidInputError(
                f"attention_window_size={params.window} must exceed sink_token_length={params.sink_tokens}"
            )

    def _check_cache(self, manager: KVCacheManager, params: PlanParams) -> LayerPool:
        if (pool := manager._layer(self.layer_idx)) is None:
            raise InvalidInputError(f"layer_idx={self.layer_idx} has no cache: its num_kv_heads there is None")
        if bool(self.latent) != (manager.cache_type == CacheType.SELFKONLY):
            raise InvalidInputError(
                f"mla_params and a SELFKONLY cache go together; this cache is {manager.cache_type.name}"
            )
        mla = self.mla_params
        entry = (1, mla.kv_lora_rank + mla.qk_rope_head_dim) if mla else (self.num_kv_heads, self.head_dim)
        if pool.k.shape[2:] != entry:
            raise InvalidInputError(
                f"layer {self.layer_idx} of the cache has num_kv_heads and head_dim {tuple(pool.k.shape[2:])}, "
                f"expected {entry} like the layer"
            )
        if manager.dtype != (expected := params.kv_dtype if params.quantized else params.dtype):
            raise InvalidInputError(
                f"the cache has dtype {manager.dtype}, expected {expected} from "
                + ("quant_config" if params.quantized else "q; an 8-bit cache needs a quant_config")
            )
        if manager.config.enable_block_reuse and self.rope and self.rope.scale_type in ("dynamic", "longrope"):
            raise UnsupportedError(
                f"enable_block_reuse: {self.rope.scale_type} RoPE rotates a prefix according to its request's length"
            )
        kept, sinks = manager._ledger.groups[pool.group].window, manager._ledger.sinks
        if kept and not (params.window and params.window <= kept and params.sink_tokens <= sinks):
            raise InvalidInputError(
                f"layer {self.layer_idx} of the cache keeps a window of {kept} and {sinks} sink tokens, "
                f"got attention_window_size={params.window} and sink_token_length={self.sink_token_length}"
            )
        return pool


def _positive(value: Any, name: str) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InvalidInputError(f"{name} must be a positive number, got {value!r:.80}")
    return None if value is None else float(value)


def _optional_size(value: Any, name: str) -> int | None:
    return None if value is None else as_int(value, name, 1)
