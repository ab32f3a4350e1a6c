"""`attn_implementation="attnmux"`: Transformers keeps its own cache and loop, and attnmux computes the attention."""

import sys
import threading
from enum import Enum, auto
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask, sdpa_mask

from attnmux import (
    AttentionBackend,
    AttentionMetadata,
    CustomAttentionMask,
    KVCacheManager,
    KVCacheParams,
    PositionalEmbeddingParams,
    PredefinedAttentionMask,
    create_attention,
)
from attnmux.arrays import indptr, ranges
from attnmux.device import upload
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers import private
from attnmux.integrations.transformers.layers import bias_table, packed, relative_positions
from attnmux.integrations.transformers.padded import PackedRows, Sequences, read_sequences, rows_of
from attnmux.integrations.transformers.probe import stated_causality, unknown_tensors
from attnmux.integrations.transformers.selections import mask_of_indices

NAME = "attnmux"

# Transformers compiles a model by itself when it generates with a static cache on a GPU.
_WHY_NOT_COMPILED = "attnmux reads the mask on the host, so its attention runs between the compiled graphs"
# These tensors describe packed sequences. The last numbers them for recurrent layers.
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class _Convention(Enum):
    """The attention function for which a model's masks were written."""

    SDPA = auto()  # A missing mask may stand for the causal one, and the layer's `is_causal` then tells.
    EAGER = auto()  # A missing mask hides nothing, whatever the layer says.
    UNKNOWN = auto()  # The model gets the eager masks, and a layer that passes none is taken at its word.


class _Logits(NamedTuple):
    """What shapes a call's logits besides its mask. `positions` and `bias` are T5's buckets and their table."""

    scale: float | None
    soft_cap: float | None
    sinks: Tensor | None
    positions: PositionalEmbeddingParams | None = None
    bias: Tensor | None = None

    def of_head(self, head: int) -> "_Logits":
        sinks = None if self.sinks is None else self.sinks[head, None]
        bias = None if self.bias is None else self.bias[head, None]
        return self._replace(sinks=sinks, bias=bias)


def register() -> None:
    """Makes the name known to Transformers."""
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, build_mask)


@torch.compiler.disable(reason=_WHY_NOT_COMPILED)  # type: ignore[untyped-decorator]
def build_mask(**arguments: Any) -> Tensor | None:
    """Builds SDPA's mask for the models that are tested with SDPA, and the eager one for the others.

    Raises:
        UnsupportedError: The model would never call `attention`.
    """
    config = arguments.get("config")
    is_sdpa = _convention(config) is _Convention.SDPA
    if getattr(config, "num_kv_shared_layers", None):
        # Layers that store no keys may drop all but the last queries, and only a mask then tells where those stand.
        arguments["allow_is_causal_skip"] = False
    build: Any = sdpa_mask if is_sdpa else eager_mask
    mask: Tensor | None = build(**arguments)
    if mask is not None:
        # The layers that share this mask read it once. A caller's own mask has no such memo, since it may change.
        vars(mask)["attnmux_rows"] = {}
    elif is_sdpa and not arguments.get("allow_is_causal_skip", True):
        # A bidirectional mask is never left out, since some encoders' layers claim to be causal. It takes one byte.
        shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        mask = torch.ones((), dtype=torch.bool, device=arguments.get("device")).expand(shape)
        vars(mask)["attnmux_hides_nothing"] = True
    return mask


@torch.compiler.disable(reason=_WHY_NOT_COMPILED)  # type: ignore[untyped-decorator]
def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    """The attention function. It takes `[batch, heads, tokens, size]`, and gives `[batch, tokens, heads, size]`.

    Raises:
        UnsupportedError: The model asks for something that attnmux would have to ignore.
    """
    if keywords.get("indices") is not None:
        attention_mask = mask_of_indices(keywords.pop("indices"), attention_mask, key.shape[2])
    _check_keywords(module, keywords)
    bias_owner = _bias_owner(module, keywords.get("position_bias"))
    if torch.is_autocast_enabled(query.device.type):
        # SDPA casts in the same way. RoPE leaves the queries and keys in float32.
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    # As in eager attention, a batch of one serves every row. Pooling heads have such queries.
    batch = max(len(query), len(key), len(value))
    query, key, value = (tensor.expand(batch, -1, -1, -1) for tensor in (query, key, value))

    logits = _Logits(keywords.get("scaling"), keywords.get("softcap"), keywords.get("s_aux"))
    if bias_owner is not None:
        logits = logits._replace(positions=relative_positions(bias_owner), bias=bias_table(bias_owner))
    masks = _masks_by_head(attention_mask, query.shape[1])
    if len(masks) == 1:
        return _attend_padded(module, query, key, value, masks[0], logits, keywords), None

    # A layer has one mask, so each head becomes a layer.
    group_size = query.shape[1] // key.shape[1]
    outputs = []
    for head, mask in enumerate(masks):
        kv_head = head // group_size
        tensors = (query[:, head, None], key[:, kv_head, None], value[:, kv_head, None])
        outputs.append(_attend_padded(module, *tensors, mask, logits.of_head(head), keywords))
    return torch.cat(outputs, dim=2), None


def _masks_by_head(mask: Any, heads: int) -> list[Any]:
    """Gives one mask if the heads agree, and otherwise that of each head."""
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != heads or heads == 1:
        return [mask]
    masks = list(mask.split_with_sizes([1] * heads, dim=1))
    if torch.equal(mask, masks[0].expand_as(mask)):
        return masks[:1]
    return masks


def _attend_padded(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, logits: _Logits, keywords: dict[str, Any]
) -> Tensor:
    batch, _, q_len, _ = query.shape
    k_len = key.shape[2]
    sequences = read_sequences(keywords, batch, q_len, k_len)
    if sequences is not None and logits.bias is not None:
        raise UnsupportedError("cu_seq_lens_q cannot be combined with T5's position bias")

    if mask is not None and not getattr(mask, "attnmux_hides_nothing", False):
        memo = getattr(mask, "attnmux_rows", {})
        reading = (batch, q_len, k_len, logits.bias is not None, sequences)
        if reading not in memo:
            memo[reading] = rows_of(mask, *reading)
        rows = memo[reading]
    else:
        causal = mask is None and q_len > 1 and _causal_without_mask(module, keywords)
        if causal and sequences is None:
            # As for SDPA, any further keys are a static cache's empty slots.
            k_len = q_len
            key = key[:, :, :k_len]
            value = value[:, :, :k_len]
        sequences = sequences or Sequences((q_len,) * batch, (k_len,) * batch)
        rows = PackedRows(list(sequences.q_lens), list(sequences.k_lens), causal)
    output: Tensor = _attend(rows, packed(query), packed(key), packed(value), logits).unflatten(0, (batch, q_len))
    return output


def _convention(config: object) -> _Convention:
    config_class: type = type(config)
    return _convention_of_class(config_class)


@lru_cache
def _convention_of_class(config_class: type) -> _Convention:
    """Asks the model classes in the file that goes with the configuration's, or with that of one of its bases."""
    private.check()
    for base in config_class.__mro__:
        file_name = base.__module__.replace(".configuration_", ".modeling_")
        if file_name == base.__module__ or file_name not in sys.modules or file_name == PreTrainedModel.__module__:
            continue
        members = vars(sys.modules[file_name])
        if "ALL_ATTENTION_FUNCTIONS" not in members:
            raise UnsupportedError(
                f'attn_implementation="{NAME}" cannot run {getattr(base, "model_type", base.__name__)}: '
                "its layers do not call Transformers' attention interface"
            )
        classes = [item for item in members.values() if isinstance(item, type) and item.__module__ == file_name]
        if all(private.supports_sdpa(model) for model in classes if issubclass(model, PreTrainedModel)):
            return _Convention.SDPA
        return _Convention.EAGER
    return _Convention.UNKNOWN


def _causal_without_mask(module: Any, keywords: dict[str, Any]) -> bool:
    if _convention(getattr(module, "config", None)) is _Convention.EAGER:
        return False
    stated = stated_causality(module, keywords)
    if stated is None:  # SDPA would take it for causal, and eager attention would not.
        raise UnsupportedError(f"{type(module).__name__} passes no mask, and has no is_causal to say what it sees")
    return stated


def _check_keywords(module: Any, keywords: dict[str, Any]) -> None:
    name = type(module).__name__
    if keywords.get("dropout"):
        raise UnsupportedError(f"{name} asks for dropout, but attnmux is for inference: call model.eval()")
    unknown = [name for name in unknown_tensors(keywords) if name not in _PACKING]
    if "position_bias" in unknown and hasattr(module, "has_relative_attention_bias"):
        unknown.remove("position_bias")
    if unknown:
        raise UnsupportedError(f"{name} passes {', '.join(unknown)} to its attention, which attnmux cannot honour")


def _bias_owner(module: Any, bias: Any) -> Any:
    """The module whose table a dense position bias came from, or None.

    T5's first layer makes the bias from its table, and the later ones get that same tensor. Cross layers get zeros.
    """
    if bias is None:
        return None
    foreign = UnsupportedError(f"{type(module).__name__} has a position bias that is not T5's")
    if module.has_relative_attention_bias:
        if not hasattr(module, "relative_attention_max_distance") or not hasattr(module, "is_decoder"):
            raise foreign
        bias.attnmux_owner = module
    owner = getattr(bias, "attnmux_owner", None)
    if owner is None and bias.any():
        raise foreign
    return owner


def _attend(rows: PackedRows, q: Tensor, k: Tensor, v: Tensor, logits: _Logits) -> Tensor:
    """Attends over `[tokens, heads, size]` tensors that still hold the padding. Its outputs are 0."""
    padded_tokens, heads, head_dim = q.shape
    _, kv_heads, value_dim = v.shape
    if value_dim > head_dim:
        raise UnsupportedError(f"the model's values have size {value_dim}, more than its keys' {head_dim}")
    if rows.queries is not None:
        q = q[rows.queries]
    if rows.keys is not None:
        k = k[rows.keys]
        v = v[rows.keys]
    if value_dim < head_dim:  # DeepSeek's expanded heads are like this.
        v = torch.nn.functional.pad(v, (0, head_dim - value_dim))

    options = _mask_options(rows)
    options["attention_sinks"] = logits.sinks
    options["relative_attention_bias"] = logits.bias
    layer = _layer(heads, head_dim, kv_heads, logits.scale, logits.soft_cap, logits.positions)

    if rows.q_lens != rows.k_lens and (rows.causal or logits.bias is not None):
        metadata, k, v = _after_past(rows, k, v)
    else:
        metadata = _CACHELESS.prepared(rows, q.device)
    output: Tensor = layer.forward(q, k, v, metadata, **options).unflatten(1, (heads, head_dim))[:, :, :value_dim]
    if rows.queries is None:
        return output.contiguous()
    return output.new_zeros(padded_tokens, heads, value_dim).index_copy_(0, rows.queries, output)


def _mask_options(rows: PackedRows) -> dict[str, Any]:
    if rows.custom is not None:
        return {"attention_mask": CustomAttentionMask.CUSTOM, "attention_mask_data": rows.custom}
    if rows.causal:
        return {"attention_mask": PredefinedAttentionMask.CAUSAL, "attention_window_size": rows.window}
    return {"attention_mask": PredefinedAttentionMask.FULL}


@lru_cache(maxsize=256)
def _layer(
    heads: int,
    head_dim: int,
    kv_heads: int,
    scale: float | None,
    soft_cap: float | None,
    positions: PositionalEmbeddingParams | None,
) -> AttentionBackend:
    return create_attention(
        "AUTO", 0, heads, head_dim, kv_heads, softmax_scale=scale, logits_soft_cap=soft_cap, pos_embd_params=positions
    )


class _Prepared(NamedTuple):
    metadata: AttentionMetadata
    q_lens: list[int]
    k_lens: list[int]


class _Cacheless(threading.local):
    """Metadata that outlives a call, so that a pass's layers share its plans and later passes its kernels' state."""

    def __init__(self) -> None:
        self._latest: dict[tuple[torch.device, bool], _Prepared] = {}  # Self and cross attention have one each.

    def prepared(self, rows: PackedRows, device: torch.device) -> AttentionMetadata:
        is_cross = rows.q_lens != rows.k_lens
        # The entry is taken out meanwhile, so that a failed prepare leaves none that claims the old lengths.
        latest = self._latest.pop((device, is_cross), None)
        if latest is None:
            latest = _Prepared(AttentionMetadata(max_num_requests=1, max_num_tokens=1, kv_cache_manager=None), [], [])
        metadata = latest.metadata
        if latest.q_lens != rows.q_lens or latest.k_lens != rows.k_lens:
            metadata.seq_lens = rows.q_lens
            metadata.seq_lens_kv = rows.k_lens if is_cross else None
            metadata.prepare()
        self._latest[device, is_cross] = _Prepared(metadata, rows.q_lens, rows.k_lens)
        return metadata


_CACHELESS = _Cacheless()


def _after_past(rows: PackedRows, k: Tensor, v: Tensor) -> tuple[AttentionMetadata, Tensor, Tensor]:
    """Gives metadata, and the new keys and values, for queries that stand after earlier keys.

    Such queries need a cache. The packed keys serve as one, with pages of one token.
    """
    new_tokens = np.array(rows.q_lens)
    all_tokens = np.array(rows.k_lens)
    bounds = indptr(all_tokens)
    # These are copies, since forward writes to its cache.
    key_pages = k[:, None].clone(memory_format=torch.contiguous_format)
    value_pages = v[:, None].clone(memory_format=torch.contiguous_format)
    block_tables = [list(range(start, end)) for start, end in pairwise(bounds.tolist())]
    metadata = AttentionMetadata(
        max_num_requests=len(new_tokens),
        max_num_tokens=int(new_tokens.sum()),
        kv_cache_manager=KVCacheManager.from_buffers([key_pages], [value_pages]),
        seq_lens=new_tokens,
        kv_cache_params=KVCacheParams(
            use_cache=True, num_cached_tokens_per_seq=all_tokens - new_tokens, block_ids_per_seq=block_tables
        ),
    )
    metadata.prepare()
    latest = upload(ranges(bounds[1:] - new_tokens, new_tokens), k.device)
    return metadata, k[latest], v[latest]
