"""The description of one attention layer: its constructor's arguments, checked."""

import math
from collections.abc import Hashable
from numbers import Real
from typing import Literal, TypeGuard

import torch

from attnmux.arrays import as_int, check_type
from attnmux.configs.layer import MLAParams, PositionalEmbeddingParams, QuantConfig
from attnmux.configs.rope import RopeParams
from attnmux.configs.sparse import SparseParams
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.forward.scales import Scale

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MAX_HEADS = 4096
_MAX_HEAD_DIM = 4096


class LayerSpec:
    """The part of `AttentionBackend` that describes the layer. Each attribute is fixed once the layer is built."""

    layer_idx: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    v_head_dim: int
    quant_config: QuantConfig | None
    kv_source_layer: int | None = None  # A layer that an earlier release pickled has none.
    k_scale: Scale
    v_scale: Scale
    softmax_scale: float
    logits_soft_cap: float | None
    pos_embd_params: PositionalEmbeddingParams | None
    rope: RopeParams | None
    mla_params: MLAParams | None
    latent: Literal["context", "generation"] | None  # The phase of multi-head latent attention that this layer runs.
    sink_token_length: int
    attention_chunk_size: int | None
    batch_invariant: bool
    sparse: SparseParams | None = None

    def __init__(
        self,
        layer_idx: int,
        num_heads: int,
        head_dim: int,
        num_kv_heads: int | None = None,
        *,
        v_head_dim: int | None = None,
        kv_source_layer: int | None = None,
        quant_config: QuantConfig | None = None,
        q_scaling: float | None = None,
        softmax_scale: float | None = None,
        pos_embd_params: PositionalEmbeddingParams | None = None,
        mla_params: MLAParams | None = None,
        logits_soft_cap: float | None = None,
        sink_token_length: int | None = None,
        attention_chunk_size: int | None = None,
        batch_invariant: bool = False,
        sparse: SparseParams | None = None,
        **options: Hashable,
    ) -> None:
        """Builds a layer. docs/concepts.md defines what each argument does to the result.

        Args:
            layer_idx: The layer of the cache that it writes and reads.
            num_heads: The query heads on this rank.
            head_dim: The size of a query or key head. With `mla_params`, it tells the context layer from the
                generation layer; where both have the same, `num_kv_heads` or `v_head_dim` does.
            num_kv_heads: The key and value heads, a divisor of `num_heads`. By default there are as many as query
                heads, or one in MLA's generation layer.
            v_head_dim: The size of a value or output head. By default it is `head_dim`, or what `mla_params` says.
            kv_source_layer: Another layer of the cache, whose keys and values this one attends to. It then takes only
                queries, and writes nothing.
            quant_config: The 8-bit type of the cache, and the scales of its keys and values, for all KV heads or for
                each.
            q_scaling: Makes the factor on the logits `1 / (q_scaling * sqrt(head_dim))`. The default is 1.
            softmax_scale: That factor itself, in place of `q_scaling`.
            pos_embd_params: The position encoding that the layer applies: RoPE, ALiBi or T5's relative bias.
            mla_params: The sizes of multi-head latent attention (MLA).
            logits_soft_cap: Bounds the logits by `cap * tanh(x / cap)`. None and 0 turn it off.
            sink_token_length: StreamingLLM's leading tokens, which stay visible when a call has a window.
            attention_chunk_size: Lets a query see only the keys in its own chunk of so many positions.
            batch_invariant: Makes each row's result independent of the other rows, bit for bit, at some cost in speed.
            sparse: Lets the layer read only the pages that seem to matter. The cache needs `page_summaries`.
            **options: The backend's own options, which it lists in `option_defaults`.

        Raises:
            InvalidInputError: If an argument is out of range, or contradicts another.
            UnsupportedError: If the backend cannot run such a layer with any dtype or device.
            TypeError: If a keyword is unknown to the backend.
        """
        check_type(quant_config, "quant_config", QuantConfig)
        check_type(pos_embd_params, "pos_embd_params", PositionalEmbeddingParams)
        check_type(mla_params, "mla_params", MLAParams)
        check_type(batch_invariant, "batch_invariant", bool)
        check_type(sparse, "sparse", SparseParams)
        self.sparse = sparse
        self.quant_config = quant_config
        self.pos_embd_params = pos_embd_params
        self.rope = pos_embd_params.rope if pos_embd_params else None
        self.mla_params = mla_params
        self.batch_invariant = bool(batch_invariant)

        self.layer_idx = as_int(layer_idx, "layer_idx")
        self.num_heads = as_int(num_heads, "num_heads", 1, _MAX_HEADS)
        self.head_dim = as_int(head_dim, "head_dim", 1, _MAX_HEAD_DIM)
        if num_kv_heads is not None:
            num_kv_heads = as_int(num_kv_heads, "num_kv_heads", 1)
        if v_head_dim is not None:
            v_head_dim = as_int(v_head_dim, "v_head_dim", 1, _MAX_HEAD_DIM)
        self.latent = _latent_phase(self, num_kv_heads, v_head_dim)
        self.num_kv_heads = _num_kv_heads(self, num_kv_heads)
        self.v_head_dim = _v_head_dim(self, v_head_dim)
        self.kv_source_layer = _kv_source_layer(self, kv_source_layer)
        if self.rope and self.rope.dim > self.head_dim:
            raise InvalidInputError(f"rope.dim={self.rope.dim} exceeds head_dim={self.head_dim}")

        self.softmax_scale = _softmax_scale(self, softmax_scale, q_scaling)
        self.logits_soft_cap = _positive(logits_soft_cap, "logits_soft_cap") if logits_soft_cap else None
        self.sink_token_length = 0 if sink_token_length is None else as_int(sink_token_length, "sink_token_length")
        self.attention_chunk_size = optional_size(attention_chunk_size, "attention_chunk_size")
        self.k_scale = _scale(self, quant_config.k_scale, "k_scale") if quant_config else 1.0
        self.v_scale = _v_scale(self)
        if sparse is not None:
            _check_can_be_sparse(self)
        self._finish_init(options)

    @property
    def cache_layer(self) -> int:
        """The layer of the cache that holds its keys and values."""
        return self.layer_idx if self.kv_source_layer is None else self.kv_source_layer

    def _finish_init(self, options: dict[str, Hashable]) -> None:
        """Lets `AttentionBackend` continue the constructor without repeating its arguments."""


SPEC_ATTRIBUTES = tuple(LayerSpec.__annotations__)


def optional_size(value: object, name: str) -> int | None:
    """Returns a number of tokens from 1 up to the longest request, or None."""
    if value is None:
        return None
    return as_int(value, name, 1)


def is_finite_number(value: object) -> TypeGuard[Real]:
    """Returns whether a value is a real number that a float can hold."""
    try:
        return isinstance(value, Real) and math.isfinite(value)
    except OverflowError:
        return False


def has_q_scaling(layer: LayerSpec, value: object) -> bool:
    """Returns whether the layer scales its logits as this `q_scaling` says. None says nothing."""
    if value is None:
        return True
    usual_scale = _softmax_scale(layer, softmax_scale=None, q_scaling=None)
    return is_finite_number(value) and math.isclose(layer.softmax_scale * float(value), usual_scale)


def _positive(value: object, name: str) -> float:
    if not is_finite_number(value) or float(value) <= 0:
        raise InvalidInputError(f"{name} must be a positive number, got {value!r:.80}")
    return float(value)


def _latent_phase(
    layer: LayerSpec, num_kv_heads: int | None, v_head_dim: int | None
) -> Literal["context", "generation"] | None:
    mla = layer.mla_params
    if mla is None:
        return None
    if layer.rope and layer.rope.dim != mla.qk_rope_head_dim:
        raise InvalidInputError(f"rope.dim is {layer.rope.dim}, expected qk_rope_head_dim={mla.qk_rope_head_dim}")
    context_dim = mla.qk_nope_head_dim + mla.qk_rope_head_dim
    generation_dim = mla.kv_lora_rank + mla.qk_rope_head_dim
    may_be_context = layer.head_dim == context_dim
    may_be_generation = layer.head_dim == generation_dim
    if may_be_context and may_be_generation:
        may_be_context = num_kv_heads in (None, layer.num_heads) and v_head_dim in (None, mla.v_head_dim)
        may_be_generation = num_kv_heads in (None, 1) and v_head_dim in (None, mla.kv_lora_rank)
    if may_be_context == may_be_generation:
        raise InvalidInputError(
            f"head_dim is {layer.head_dim}; it must tell MLA's context layer ({context_dim}) from its generation "
            f"layer ({generation_dim}). Where those two are equal, num_kv_heads or v_head_dim must"
        )
    return "context" if may_be_context else "generation"


def _num_kv_heads(layer: LayerSpec, given: int | None) -> int:
    default = 1 if layer.latent == "generation" else layer.num_heads
    if given is None:
        return default
    if layer.latent and given != default:
        raise InvalidInputError(f"num_kv_heads is {given}, expected {default} in MLA's {layer.latent} phase")
    if layer.num_heads % given:
        raise InvalidInputError(f"num_kv_heads is {given}, expected a divisor of {layer.num_heads}")
    return given


def _v_head_dim(layer: LayerSpec, given: int | None) -> int:
    mla = layer.mla_params
    if mla is None:
        return given or layer.head_dim
    size = mla.v_head_dim if layer.latent == "context" else mla.kv_lora_rank
    if given not in (None, size):
        raise InvalidInputError(f"v_head_dim is {given}, expected {size} in MLA's {layer.latent} phase")
    return size


def _kv_source_layer(layer: LayerSpec, given: int | None) -> int | None:
    if given is None:
        return None
    source = as_int(given, "kv_source_layer")
    if source == layer.layer_idx:
        raise InvalidInputError(f"kv_source_layer must be another layer than layer_idx={layer.layer_idx}")
    if layer.latent:
        raise UnsupportedError("no backend runs a layer that has both mla_params and a kv_source_layer")
    return source


def _check_can_be_sparse(layer: LayerSpec) -> None:
    if layer.latent:
        raise UnsupportedError("no backend runs sparse with mla_params; such a layer can be given key_indices")
    if layer.pos_embd_params and layer.pos_embd_params.type in ("alibi", "relative"):
        raise UnsupportedError("no backend runs sparse with a position bias, which the choice of pages would ignore")


def _softmax_scale(layer: LayerSpec, softmax_scale: float | None, q_scaling: float | None) -> float:
    if softmax_scale is not None:
        if q_scaling is not None:
            raise InvalidInputError("q_scaling and softmax_scale say the same thing: give one of them")
        return _positive(softmax_scale, "softmax_scale")
    divisor = 1.0 if q_scaling is None else _positive(q_scaling, "q_scaling")
    head_dim = layer.head_dim
    if layer.mla_params:  # Both phases compute the same logits, whose heads have the context layer's size.
        head_dim = layer.mla_params.qk_nope_head_dim + layer.mla_params.qk_rope_head_dim
    return 1 / (divisor * math.sqrt(head_dim))


def _scale(layer: LayerSpec, given: Scale, name: str) -> Scale:
    """Scales that are the same for all heads become one number, which costs a call nothing."""
    if not isinstance(given, tuple):
        return given
    num_heads = 1 if layer.latent else layer.num_kv_heads
    if len(given) not in (1, num_heads):
        raise InvalidInputError(
            f"{name} has {len(given)} entries, expected one, or one for each of this rank's {num_heads} KV heads"
        )
    if len(set(given)) == 1:
        return given[0]
    return given


def _v_scale(layer: LayerSpec) -> Scale:
    v_scale = _scale(layer, layer.quant_config.v_scale, "v_scale") if layer.quant_config else 1.0
    if not layer.latent:
        return v_scale
    if v_scale not in (1, layer.k_scale):
        raise InvalidInputError(f"a latent cache has one scale, k_scale; got v_scale={v_scale}")
    return layer.k_scale
