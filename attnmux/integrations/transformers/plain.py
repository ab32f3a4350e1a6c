"""`attn_implementation="attnmux"`: Transformers keeps its own cache and loop, and attnmux computes the attention."""

import sys
import threading
from functools import lru_cache
from typing import Any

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
    PredefinedAttentionMask,
    create_attention,
)
from attnmux.arrays import indptr, ranges
from attnmux.device import upload
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.layers import packed, relative_positions
from attnmux.integrations.transformers.padded import Rows, rows_of
from attnmux.integrations.transformers.probe import is_causal, unknown_tensors

NAME = "attnmux"


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, build_mask)


def build_mask(**arguments: Any) -> Tensor | None:
    """SDPA's mask, which may be None, for models that are tested with that; the eager one for the others."""
    config_class: Any = type(arguments.get("config"))
    mask: Any = (sdpa_mask if _takes_sdpa_masks(config_class) else eager_mask)(**arguments)
    if mask is not None:
        mask.attnmux_rows = {}  # the layers that share this mask read it once; a caller's own mask may change
    return mask  # type: ignore[no-any-return]


@lru_cache
def _takes_sdpa_masks(config_class: Any) -> bool:
    name = config_class.__module__.replace(".configuration_", ".modeling_")
    if ".modeling_" not in name or name not in sys.modules:
        return False
    members = vars(sys.modules[name])
    if "ALL_ATTENTION_FUNCTIONS" not in members:
        raise UnsupportedError(
            f'attn_implementation="{NAME}" cannot run {config_class.model_type}: '
            "its layers do not call Transformers' attention interface"
        )
    models = [item for item in members.values() if isinstance(item, type) and issubclass(item, PreTrainedModel)]
    return all(model._supports_sdpa for model in models if model.__module__ == name)


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    name = type(module).__name__
    if keywords.get("dropout"):
        raise UnsupportedError(f"{name} asks for dropout, but attnmux is for inference: call model.eval()")
    if unknown := unknown_tensors(keywords, *["position_bias"] * hasattr(module, "has_relative_attention_bias")):
        raise UnsupportedError(f"{name} passes {', '.join(unknown)} to its attention, which attnmux cannot honour")
    owner = _bias_owner(module, keywords.get("position_bias"))
    if torch.is_autocast_enabled(device_type := query.device.type):  # as SDPA does; RoPE leaves q and k in float32
        query, key, value = (x.to(torch.get_autocast_dtype(device_type)) for x in (query, key, value))
    (batch, _, q_len, _), k_len = query.shape, key.shape[2]
    if attention_mask is not None:
        known = getattr(attention_mask, "attnmux_rows", {})
        if (shape := (batch, q_len, k_len, owner is not None)) not in known:
            known[shape] = rows_of(attention_mask, *shape)
        rows = known[shape]
    elif q_len > 1 and is_causal(module, keywords):  # as for SDPA, any further keys are a static cache's empty slots
        rows, key, value = Rows([q_len] * batch, [q_len] * batch, causal=True), key[:, :, :q_len], value[:, :, :q_len]
    else:
        rows = Rows([q_len] * batch, [k_len] * batch)

    return _attend(rows, packed(query), packed(key), packed(value), owner, keywords).unflatten(0, (batch, q_len)), None


def _bias_owner(module: Any, bias: Any) -> Any:
    """T5's first layer makes a dense bias from its table, and later ones get that tensor. Cross layers get zeros."""
    if bias is not None and module.has_relative_attention_bias:
        if not hasattr(module, "relative_attention_max_distance") or not hasattr(module, "is_decoder"):
            raise UnsupportedError(f"{type(module).__name__} has a position bias that is not T5's")
        bias.attnmux_owner = module
    owner = getattr(bias, "attnmux_owner", None)
    if owner is None and bias is not None and bias.any():
        raise UnsupportedError(f"{type(module).__name__} has a position bias that is not T5's")
    return owner


def _attend(rows: Rows, q: Tensor, k: Tensor, v: Tensor, owner: Any, keywords: dict[str, Any]) -> Tensor:
    tokens, heads, size = q.shape
    value_size = v.shape[2]
    if value_size > size:
        raise UnsupportedError(f"the model's values have size {value_size}, more than its keys' {size}")
    if rows.queries is not None:
        q = q[rows.queries]
    if rows.keys is not None:
        k, v = k[rows.keys], v[rows.keys]
    if value_size < size:  # DeepSeek's expanded heads
        v = torch.nn.functional.pad(v, (0, size - value_size))

    options: dict[str, Any] = {"attention_sinks": keywords.get("s_aux"), "attention_window_size": rows.window}
    options["attention_mask"] = PredefinedAttentionMask.CAUSAL if rows.causal else PredefinedAttentionMask.FULL
    if rows.custom is not None:
        options.update(attention_mask=CustomAttentionMask.CUSTOM, attention_mask_data=rows.custom)
    if owner is not None:
        options["relative_attention_bias"] = owner.relative_attention_bias.weight.T
    positions = None if owner is None else relative_positions(owner)
    layer = _layer(heads, size, k.shape[1], keywords.get("scaling"), keywords.get("softcap"), positions)

    if rows.q_lens != rows.k_lens and (rows.causal or owner is not None):
        metadata, k, v = _after_past(rows, k, v)
    else:
        metadata = _cacheless(rows, q.device)
    output: Tensor = layer.forward(q, k, v, metadata, **options).unflatten(1, (heads, size))[:, :, :value_size]
    if rows.queries is not None:
        return output.new_zeros(tokens, heads, value_size).index_copy_(0, rows.queries, output)
    return output.contiguous()


@lru_cache(maxsize=256)
def _layer(heads: int, size: int, kv_heads: int, scale: float | None, cap: float | None, bias: Any) -> AttentionBackend:
    return create_attention(
        "AUTO", 0, heads, size, kv_heads, softmax_scale=scale, logits_soft_cap=cap, pos_embd_params=bias
    )


class _Prepared(threading.local):
    """Metadata outlives a call, so that a pass's layers share its plans and later passes its wrappers."""

    def __init__(self) -> None:
        self.metadata: dict[tuple[torch.device, bool], tuple[AttentionMetadata, Any]] = {}


_PREPARED = _Prepared()


def _cacheless(rows: Rows, device: torch.device) -> AttentionMetadata:
    cross = rows.q_lens != rows.k_lens
    metadata, lens = _PREPARED.metadata.pop((device, cross), (None, None))
    if metadata is None:
        metadata = AttentionMetadata(max_num_requests=1, max_num_tokens=1, kv_cache_manager=None)
    if lens != (rows.q_lens, rows.k_lens):
        metadata.seq_lens, metadata.seq_lens_kv = rows.q_lens, rows.k_lens if cross else None
        metadata.prepare()
    _PREPARED.metadata[device, cross] = metadata, (rows.q_lens, rows.k_lens)
    return metadata


def _after_past(rows: Rows, k: Tensor, v: Tensor) -> tuple[AttentionMetadata, Tensor, Tensor]:
    """Queries that stand after earlier keys need a cache. The packed keys serve as one, with pages of one token."""
    new, total = np.array(rows.q_lens), np.array(rows.k_lens)
    bounds = indptr(total)
    pages = [tensor[:, None].clone(memory_format=torch.contiguous_format) for tensor in (k, v)]  # forward writes
    tables = [list(range(start, start + count)) for start, count in zip(bounds.tolist(), rows.k_lens, strict=False)]
    metadata = AttentionMetadata(
        max_num_requests=len(new),
        max_num_tokens=int(new.sum()),
        kv_cache_manager=KVCacheManager.from_buffers(pages[:1], pages[1:]),
        seq_lens=new,
        kv_cache_params=KVCacheParams(True, total - new, tables),
    )
    metadata.prepare()
    latest = upload(ranges(bounds[1:] - new, new), k.device)
    return metadata, k[latest], v[latest]
