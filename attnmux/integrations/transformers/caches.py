"""Building a model's caches, in the shapes that its layers need."""

from typing import Any

import torch

from attnmux import CacheType, KvCacheConfig, KVCacheManager, Mapping
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.mixers import Mixer
from attnmux.integrations.transformers.model_cache import ModelCache
from attnmux.integrations.transformers.sites import Site

_CACHE_DTYPES = {"FP8": torch.float8_e4m3fn, "INT8": torch.int8}


def build_cache(
    model: Any,
    attachment: Attachment,
    sites: list[Site],
    config: KvCacheConfig,
    mapping: Mapping | None,
    storage: dict[str, Any],
) -> ModelCache:
    """Builds the decoder's cache for these sites. `storage` has the manager's page size, dtype and device."""
    if config.max_window_tokens is not None:
        config = _with_windows(config, sites, len(attachment.mixers))
    shape = _shape(sites)
    if attachment.sites.is_indexed:
        shape["index_head_dim"] = [site.index_head_dim for site in sites]
        storage = {**storage, "index_dtype": sites[0].dtype}
    if attachment.mixers:
        shape = _with_states(shape, attachment.mixers)
    return ModelCache(
        attachment.weights,
        config,
        CacheType.SELFKONLY if attachment.sites.is_latent else CacheType.SELF,
        max_seq_len=_position_limit(model.config),
        mapping=mapping,
        **shape,
        **storage,
    )


def build_cross_cache(sites: list[Site], max_tokens: int, storage: dict[str, Any]) -> KVCacheManager:
    """Builds the cache of an encoder's keys and values."""
    return KVCacheManager(KvCacheConfig(max_tokens=max_tokens), CacheType.CROSS, **_shape(sites), **storage)


def cache_dtype(model: Any, sites: list[Site], layer_options: dict[str, Any]) -> torch.dtype:
    """The dtype in which keys and values are stored."""
    quant_config = layer_options.get("quant_config")
    if isinstance(quant_config, list | tuple):
        quant_config = quant_config[0]
    if quant_config is not None and quant_config.kv_cache_quant_algo is not None:
        return _CACHE_DTYPES[quant_config.kv_cache_quant_algo]
    dtype: torch.dtype = sites[0].dtype if sites else model.dtype
    return dtype


def _shape(sites: list[Site]) -> dict[str, Any]:
    """The keywords of `KVCacheManager` that these sites decide."""
    latents = [site.latent for site in sites if site.latent is not None]
    if latents:
        sizes = [latent.cached_size for latent in latents]
        return {"num_layers": len(sites), "num_kv_heads": [1] * len(sites), "head_dim": sizes}
    return {
        "num_layers": len(sites),
        "num_kv_heads": [site.num_kv_heads if site.kv_source is None else None for site in sites],
        "head_dim": [site.head_dim for site in sites],
        "v_head_dim": [site.value_dim for site in sites],
    }


def _with_states(shape: dict[str, Any], mixers: list[Mixer]) -> dict[str, Any]:
    """Attention layers and recurrent layers are each numbered from 0, so the shorter kind is padded with None."""
    by_layer = {name: sizes for name, sizes in shape.items() if name != "num_layers"}
    by_layer["state_shapes"] = [mixer.state_shapes for mixer in mixers]
    num_layers = max(shape["num_layers"], len(mixers))
    padded = {name: entries + [None] * (num_layers - len(entries)) for name, entries in by_layer.items()}
    return {"num_layers": num_layers, **padded}


def _with_windows(config: KvCacheConfig, sites: list[Site], num_mixers: int) -> KvCacheConfig:
    """The configuration under which windowed layers release their pages."""
    max_draft_tokens = config.max_rewind_tokens
    windows = _kept_windows(sites, max_draft_tokens)
    fields = config.model_dump()
    fields["max_attention_window"] = windows + [None] * (num_mixers - len(windows))
    if not num_mixers:  # `keep_path` reaches back over a tree's root too. Recurrent layers take no trees.
        fields["max_rewind_tokens"] = 1 + max_draft_tokens
    return KvCacheConfig(**fields)


def _kept_windows(sites: list[Site], max_draft_tokens: int) -> list[int | None]:
    """How many tokens each layer keeps: all that it or a layer which reads its pages can see, also from a tree."""
    windows = [site.mask.window for site in sites]
    for site in sites:
        if site.kv_source is None:
            continue
        kept = windows[site.kv_source]
        if kept is not None:
            windows[site.kv_source] = None if site.mask.window is None else max(kept, site.mask.window)
    return [None if window is None else window + max_draft_tokens for window in windows]


def _position_limit(config: Any) -> int | None:
    """The size of a table of learned positions. Reading past it on a GPU would end the process."""
    if not config.is_encoder_decoder:
        config = config.get_text_config()
    if getattr(config, "rope_parameters", None):
        return None
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
