"""Running a model's passes over its caches: eagerly, or as CUDA graphs where a step allows it."""

import logging
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnmux import (
    AttentionBackend,
    AttentionMetadata,
    CacheType,
    DecodeGraphs,
    KvCacheConfig,
    KVCacheManager,
    Mapping,
    StarAttention,
)
from attnmux.arrays import Ints, indptr, ranges
from attnmux.device import upload
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.batches import TokenBatch
from attnmux.integrations.transformers.latent import latent_size
from attnmux.integrations.transformers.layers import Stack
from attnmux.integrations.transformers.passes import Pass, RowLength
from attnmux.integrations.transformers.probe import Site
from attnmux.integrations.transformers.weights import WatchedCache
from attnmux.kvcache.ids import RequestId

logger = logging.getLogger(__name__)

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
# These size the buffers of graphs. An eager step may exceed them.
_METADATA_LIMITS: dict[str, Any] = {"max_num_requests": _GRAPH_SIZES[-1], "max_num_tokens": 8192}
_CACHE_DTYPES = {"FP8": torch.float8_e4m3fn, "INT8": torch.int8}

# The kinds of row, in the order in which MLA and Star need them.
_FRESH_PROMPT = 0  # It has several tokens, and nothing cached.
_LATER_CHUNK = 1  # It has several tokens, which follow cached ones.
_ONE_TOKEN = 2

# The keys of a request's notes in the cache.
_PROMPT_LEN = "prompt_len"
_CONTEXT_CHECKSUM = "checksum"


class _Sorted(NamedTuple):
    """A batch with its rows in the order in which they run."""

    batch: TokenBatch
    places: Ints  # Where each of the caller's tokens went.


class Runner:
    """Owns a `PagedModel`'s caches, layers and graphs. It takes inputs that have been checked.

    Attributes:
        cache: The decoder's cache.
        cross_cache: The cache of an encoder's keys and values, or None.
        eager_reason: Why no step is replayed as a graph, or None.
    """

    graph_devices: tuple[str, ...] = ("cuda",)

    def __init__(
        self,
        model: Any,
        attachment: Attachment,
        backend: type[AttentionBackend],
        layer_options: dict[str, Any],
        config: KvCacheConfig,
        *,
        tokens_per_block: int,
        max_encoder_tokens: int,
        mapping: Mapping | None,
        cuda_graphs: bool,
    ) -> None:
        self._model = model
        self._attachment = attachment
        self._device: torch.device = model.device
        self._is_star = issubclass(backend, StarAttention)
        self._spans_ranks = mapping is not None and mapping.cp_size > 1

        sites = attachment.sites
        self._decoder = Stack(backend, sites.decoder, layer_options, is_decoder=True, is_latent=attachment.is_latent)
        # The encoder has no cache to quantise.
        self._encoder = Stack(backend, sites.encoder, {**layer_options, "quant_config": None}, is_decoder=False)

        storage: dict[str, Any] = {
            "tokens_per_block": tokens_per_block,
            "dtype": _cache_dtype(self._decoder.self_sites[0], layer_options),
            "device": self._device,
        }
        self.cache = self._build_cache(config, mapping, storage)
        self.cross_cache: KVCacheManager | None = None
        cross_metadata = None
        if self._decoder.cross_sites:
            cross_config = KvCacheConfig(max_tokens=max_encoder_tokens)
            shape = _cache_shape(self._decoder.cross_sites, is_latent=False)
            self.cross_cache = KVCacheManager(cross_config, CacheType.CROSS, **shape, **storage)
            cross_metadata = backend.Metadata(kv_cache_manager=self.cross_cache, **_METADATA_LIMITS)
            self._encoder_metadata = backend.Metadata(kv_cache_manager=None, **_METADATA_LIMITS)
        self._metadata = backend.Metadata(
            kv_cache_manager=self.cache, mapping=mapping, cross=cross_metadata, **_METADATA_LIMITS
        )

        self.eager_reason = self._why_eager() if cuda_graphs else "cuda_graphs=False"
        self._max_graph_tokens = config.max_rewind_tokens + 1
        self._graphs: dict[int, DecodeGraphs] = {}  # The key is the number of tokens in each row.
        self._weight_moves = attachment.weight_moves

    def check_model(self) -> None:
        """Drops the graphs if they point at replaced weights. Call it before any pass.

        Raises:
            InvalidInputError: The model has changed in a way that needs a new `PagedModel`.
        """
        self._attachment.check_unchanged()
        if self._weight_moves != self._attachment.weight_moves:
            self._graphs.clear()
            self._weight_moves = self._attachment.weight_moves

    def step(self, batch: TokenBatch, all_logits: bool) -> Tensor:
        """Runs one step, and gives the logits of each row's last token, or of all tokens, in the caller's order."""
        if self._fits_graph(batch):
            logits = self._replay(batch, all_logits)
            if logits is not None:
                # A graph reads edited weights as they are, so the search for edits can overlap the GPU's work.
                self.cache.drop_stale_prefixes()
                return logits
        self.cache.drop_stale_prefixes()
        return self._eager_step(batch, all_logits)

    def ingest(self, batch: TokenBatch, context_lens: dict[RequestId, int]) -> None:
        """Runs one step of context rows, which are chunks of contexts with these lengths. It computes no logits."""
        is_fresh = np.array([self._num_cached(request_id) == 0 for request_id in batch.ids])
        rows = _sort(batch, np.where(is_fresh, _FRESH_PROMPT, _LATER_CHUNK)).batch
        whole_lengths = [context_lens[request_id] for request_id in rows.ids]
        num_contexts = len(rows.ids) if self._is_star else int(is_fresh.sum())
        with self._metadata.step(rows.ids, rows.lens, num_contexts=num_contexts, prompt_lens=whole_lengths):
            if len(rows.tokens):
                self._decode(
                    rows.tokens,
                    keep=rows.tokens[:0],
                    row_lengths=list(map(RowLength, rows.lens.tolist(), whole_lengths)),
                    num_context_tokens=int(batch.lens[is_fresh].sum()),
                )

    def encode(self, ids: list[RequestId], inputs: Tensor, lens: list[int]) -> None:
        """Runs the encoder on `inputs`, and caches the keys and values of its `lens` states for each request."""
        with self._metadata.step(ids, [0] * len(ids), seq_lens_kv=lens):
            with self._encoder_metadata.step(None, lens):
                positions = upload(ranges(0, np.array(lens)), self._device)
                states = Pass(self._encoder.walk(), positions, self._encoder_metadata).encode(self._model, inputs)
            # The key and value projections sit inside the decoder's layers, so one dummy token drives them.
            zero = torch.zeros(1, dtype=torch.int64, device=self._device)
            filling = Pass(self._decoder.walk(), zero, self._metadata, keep=zero[:0], fills_cross=True)
            filling.decode(self._model, zero, states)

    def note_prompt(self, request_id: RequestId, length: int) -> None:
        """Remembers the length of a request's whole prompt, by which its later steps may be rotated."""
        self.cache.core.notes(request_id)[_PROMPT_LEN] = length

    def note_context(self, request_id: RequestId, context: Ints) -> None:
        """The same for an ingested context. If ranks share it, each later step checks that they had the same one."""
        self.note_prompt(request_id, len(context))
        if self._spans_ranks:
            self.cache.core.notes(request_id)[_CONTEXT_CHECKSUM] = zlib.crc32(context.tobytes())

    def _build_cache(self, config: KvCacheConfig, mapping: Mapping | None, storage: dict[str, Any]) -> WatchedCache:
        sites = self._decoder.self_sites
        is_latent = self._attachment.is_latent
        if config.max_window_tokens is not None:
            windows = [site.mask.window for site in sites]
            config = KvCacheConfig(**{**config.model_dump(), "max_attention_window": windows})
        return WatchedCache(
            self._attachment.weights,
            config,
            CacheType.SELFKONLY if is_latent else CacheType.SELF,
            max_seq_len=_position_limit(self._model.config),
            mapping=mapping,
            **_cache_shape(sites, is_latent),
            **storage,
        )

    def _why_eager(self) -> str | None:
        if self._attachment.rope_follows_length:
            return "the model's rotary frequencies depend on each request's length"
        if self._attachment.sites.host_sync is not None:
            return f"the model waits for the device in {self._attachment.sites.host_sync}"
        if self._spans_ranks:
            return "the ranks exchange results in every layer"
        if self._device.type not in self.graph_devices:
            return "the model is not on a CUDA device"
        return None

    def _fits_graph(self, batch: TokenBatch) -> bool:
        if self.eager_reason is not None or len(batch.ids) > _GRAPH_SIZES[-1]:
            return False
        longest = int(batch.lens.max())
        return longest <= self._max_graph_tokens and len(batch.tokens) == longest * len(batch.ids)

    def _replay(self, batch: TokenBatch, all_logits: bool) -> Tensor | None:
        """Gives None, and turns graphs off, if a layer refuses to be captured."""
        tokens_per_row = len(batch.tokens) // len(batch.ids)
        tokens = upload(batch.tokens, self._device)
        try:
            if tokens_per_row not in self._graphs:
                run = partial(_graph_pass, self._model, self._decoder)
                self._graphs[tokens_per_row] = DecodeGraphs(
                    self._metadata, run, [tokens], batch_sizes=_GRAPH_SIZES, max_draft_tokens=tokens_per_row - 1
                )
            logits = self._graphs[tokens_per_row].step(batch.ids, tokens)
        except UnsupportedError as refusal:  # It comes from the warm-up, so nothing was captured or cached.
            self.eager_reason = str(refusal)
            logger.info("decoding without CUDA graphs: %s", refusal)
            return None
        if all_logits or tokens_per_row == 1:
            return logits
        return logits[tokens_per_row - 1 :: tokens_per_row]

    def _eager_step(self, batch: TokenBatch, all_logits: bool) -> Tensor:
        kinds = np.array(list(map(self._row_kind, batch.ids, batch.lens.tolist())))
        rows, places = _sort(batch, kinds)
        last_tokens = batch.lens.cumsum() - 1
        row_lengths = self._row_lengths(rows) if self._attachment.rope_follows_length else ()
        counts: dict[str, Any]
        if self._is_star:
            counts = {"num_contexts": 0, "num_queries": int((kinds != _ONE_TOKEN).sum())}
        else:
            counts = {"num_contexts": int((kinds == _FRESH_PROMPT).sum())}
        if self._spans_ranks:
            self._metadata.core.token_checksum = self._checksum(rows)
        with self._metadata.step(rows.ids, rows.lens, **counts):
            return self._decode(
                rows.tokens,
                keep=places if all_logits else places[last_tokens],
                row_lengths=row_lengths,
                num_context_tokens=int(batch.lens[kinds == _FRESH_PROMPT].sum()),
            )

    def _decode(self, tokens: Ints, keep: Ints, row_lengths: Sequence[RowLength], num_context_tokens: int) -> Tensor:
        """Runs the decoder inside a step. The tokens, and the indices of those to keep, share one upload."""
        uploaded = upload(np.concatenate([tokens, keep]), self._device)
        decoding = Pass(
            self._decoder.walk(),
            self._metadata.positions,
            self._metadata,
            keep=uploaded[len(tokens) :],
            row_lengths=row_lengths,
            num_context_tokens=num_context_tokens,
        )
        return decoding.decode(self._model, uploaded[: len(tokens)])

    def _num_cached(self, request_id: RequestId) -> int:
        return self.cache.num_tokens(request_id) if request_id in self.cache else 0

    def _row_kind(self, request_id: RequestId, new_tokens: int) -> int:
        if new_tokens == 1:
            return _ONE_TOKEN
        if self._num_cached(request_id):
            return _LATER_CHUNK
        return _FRESH_PROMPT

    def _row_lengths(self, batch: TokenBatch) -> list[RowLength]:
        """A row is rotated by its request's length after the step, or by that of its prompt if that is longer."""
        lengths = []
        for request_id, new_tokens in zip(batch.ids, batch.lens.tolist(), strict=True):
            prompt_len = self.cache.core.notes(request_id).get(_PROMPT_LEN, 0)
            lengths.append(RowLength(new_tokens, max(self._num_cached(request_id) + new_tokens, prompt_len)))
        return lengths

    def _checksum(self, batch: TokenBatch) -> int:
        """Covers the step's tokens and its requests' contexts, on which all ranks must agree."""
        contexts = [self.cache.core.notes(request_id).get(_CONTEXT_CHECKSUM, 0) for request_id in batch.ids]
        return zlib.crc32(np.concatenate([batch.tokens, contexts]).tobytes())


def _sort(batch: TokenBatch, kinds: Ints) -> _Sorted:
    order = kinds.argsort(kind="stable")
    lens = batch.lens[order]
    sources = ranges(indptr(batch.lens)[order], lens)
    places = np.empty_like(sources)
    places[sources] = np.arange(len(sources))
    ids = [batch.ids[row] for row in order.tolist()]
    return _Sorted(TokenBatch(ids, batch.tokens[sources], lens), places)


def _graph_pass(model: Any, decoder: Stack, metadata: AttentionMetadata, tokens: Tensor) -> Tensor:
    # This is no method, because in a reference cycle old graphs could be collected in the middle of a later capture.
    return Pass(decoder.walk(), metadata.positions, metadata).decode(model, tokens)


def _cache_shape(sites: list[Site], is_latent: bool) -> dict[str, Any]:
    """The keywords of `KVCacheManager` that these sites decide."""
    if is_latent:
        return {"num_layers": len(sites), "num_kv_heads": [1] * len(sites), "head_dim": latent_size(sites[0].module)}
    kv_heads = [site.num_kv_heads for site in sites]
    return {"num_layers": len(sites), "num_kv_heads": kv_heads, "head_dim": sites[0].head_dim}


def _cache_dtype(site: Site, layer_options: dict[str, Any]) -> torch.dtype:
    quant_config = layer_options.get("quant_config")
    if quant_config is None or quant_config.kv_cache_quant_algo is None:
        return site.dtype
    return _CACHE_DTYPES[quant_config.kv_cache_quant_algo]


def _position_limit(config: Any) -> int | None:
    """The size of a table of learned positions. Reading past it on a GPU would end the process."""
    if not config.is_encoder_decoder:
        config = config.get_text_config()
    if getattr(config, "rope_parameters", None):
        return None
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
