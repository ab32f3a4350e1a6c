"""Running a model's passes over its caches: eagerly, or as CUDA graphs where a step allows it."""

import logging
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnmux import AttentionBackend, CacheType, DecodeGraphs, KvCacheConfig, KVCacheManager, Mapping, StarAttention
from attnmux.arrays import Ints, indptr, ranges
from attnmux.device import upload
from attnmux.errors import UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.layers import Stack
from attnmux.integrations.transformers.passes import Pass
from attnmux.kvcache.ledger import RequestId

logger = logging.getLogger(__name__)

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_MAXIMA: dict[str, Any] = {"max_num_requests": _GRAPH_SIZES[-1], "max_num_tokens": 8192}  # eager steps may exceed them


class Runner:
    """Takes checked inputs. `eager_reason` says why no step is replayed as a graph, or is None."""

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
        self._model, self._attachment, self._device = model, attachment, model.device
        self._star = issubclass(backend, StarAttention)
        self._decoder = Stack(backend, attachment.layout.decoder, layer_options, True, attachment.is_latent)
        self._encoder = Stack(backend, attachment.layout.encoder, {**layer_options, "quant_config": None}, False, False)
        self._max_graph_tokens = config.max_rewind_tokens + 1
        self._graphs: dict[int, DecodeGraphs] = {}  # by tokens per row
        self.eager_reason = self._why_eager(mapping) if cuda_graphs else "cuda_graphs=False"

        sites = self._decoder.self_sites
        if config.max_window_tokens is not None:
            windows = [site.visibility.window for site in sites]
            config = KvCacheConfig(**{**config.model_dump(), "max_attention_window": windows})
        algorithm = getattr(layer_options.get("quant_config"), "kv_cache_quant_algo", None)
        dtype = {None: sites[0].dtype, "FP8": torch.float8_e4m3fn, "INT8": torch.int8}[algorithm]
        pages: dict[str, Any] = {"tokens_per_block": tokens_per_block, "dtype": dtype, "device": self._device}
        self.cache = KVCacheManager(
            config,
            CacheType.SELFKONLY if attachment.is_latent else CacheType.SELF,
            max_seq_len=_position_limit(model.config),
            mapping=mapping,
            **self._decoder.cache_shape(sites),
            **pages,
        )
        self.cross_cache = cross = None
        if self._decoder.cross_sites:
            shape = self._decoder.cache_shape(self._decoder.cross_sites)
            cross_config = KvCacheConfig(max_tokens=max_encoder_tokens)
            self.cross_cache = KVCacheManager(cross_config, CacheType.CROSS, **shape, **pages)
            cross = backend.Metadata(kv_cache_manager=self.cross_cache, **_MAXIMA)
            self._encoder_metadata = backend.Metadata(kv_cache_manager=None, **_MAXIMA)
        self.metadata = backend.Metadata(kv_cache_manager=self.cache, mapping=mapping, cross=cross, **_MAXIMA)

    def step(self, ids: list[RequestId], tokens: Ints, lens: Ints, all_logits: bool, whole: Sequence[int]) -> Tensor:
        """Rows in the caller's order. `whole` gives their lengths for the rotation, if that depends on them."""
        width = int(lens[0])
        if self.eager_reason is None and width <= self._max_graph_tokens and len(ids) <= _GRAPH_SIZES[-1]:
            logits = self._replay(ids, tokens, width) if (lens == width).all() else None
            if logits is not None:
                return logits if all_logits or width == 1 else logits[width - 1 :: width]

        # Prompts with nothing cached, then other rows of several tokens, then the rest: as MLA and Star need them.
        kinds = np.array(
            [2 if n == 1 else int(self.num_tokens(i) > 0) for i, n in zip(ids, lens.tolist(), strict=True)]
        )
        order = kinds.argsort(kind="stable")
        sources = ranges(indptr(lens)[order], lens[order])
        places = np.empty_like(sources)
        places[sources] = np.arange(len(sources))
        keep = places if all_logits else places[lens.cumsum() - 1]
        counts: dict[str, Any]
        if self._star:
            counts = {"num_contexts": 0, "num_queries": int((kinds < 2).sum())}
        else:
            counts = {"num_contexts": int((kinds == 0).sum())}
        rows = [(int(lens[i]), whole[i]) for i in order] if whole else []
        if self.metadata.mapping.cp_size > 1:
            contexts = [self.cache._notes(ids[i]).get("checksum", 0) for i in order]
            self.metadata._token_checksum = zlib.crc32(np.concatenate([tokens[sources], contexts]).tobytes())
        with self.metadata.step([ids[i] for i in order], lens[order], **counts):
            return self._decode(tokens[sources], keep, rows, int(lens[kinds == 0].sum()))

    def ingest(self, ids: list[RequestId], chunks: list[Ints], whole: list[int]) -> None:
        """One step of context rows. It computes no logits."""
        lens = [len(chunk) for chunk in chunks]
        order = sorted(range(len(ids)), key=lambda i: self.num_tokens(ids[i]) > 0)
        fresh = [lens[i] for i in order if not self.num_tokens(ids[i])]
        with self.metadata.step(
            [ids[i] for i in order],
            [lens[i] for i in order],
            num_contexts=len(ids) if self._star else len(fresh),
            prompt_lens=[whole[i] for i in order],
        ):
            if any(lens):
                tokens = np.concatenate([chunks[i] for i in order])
                self._decode(tokens, tokens[:0], [(lens[i], whole[i]) for i in order], sum(fresh))

    def encode(self, ids: list[RequestId], inputs: Tensor, lens: list[int]) -> None:
        with self.metadata.step(ids, [0] * len(ids), seq_lens_kv=lens):
            with self._encoder_metadata.step(None, lens):
                positions = upload(ranges(0, np.array(lens)), self._device)
                states = Pass(self._encoder.walk(), positions, self._encoder_metadata).encode(self._model, inputs)
            # The key and value projections sit inside the decoder's layers: one dummy token drives them.
            zero = torch.zeros(1, dtype=torch.int64, device=self._device)
            Pass(self._decoder.walk(), zero, self.metadata, keep=zero[:0], fills_cross=True).decode(
                self._model, zero, states
            )

    def num_tokens(self, request_id: RequestId) -> int:
        return self.cache.num_tokens(request_id) if request_id in self.cache else 0

    def _decode(self, tokens: Ints, keep: Ints, rows: list[tuple[int, int]], num_context_tokens: int) -> Tensor:
        both = upload(np.concatenate([tokens, keep]), self._device)
        metadata = self.metadata
        run = Pass(self._decoder.walk(), metadata.positions, metadata, both[len(tokens) :], rows, num_context_tokens)
        return run.decode(self._model, both[: len(tokens)])

    def _replay(self, ids: list[RequestId], tokens: Ints, width: int) -> Tensor | None:
        on_device = upload(tokens, self._device)
        try:
            if width not in self._graphs:
                run = partial(_graph_pass, self._model, self._decoder)
                self._graphs[width] = DecodeGraphs(
                    self.metadata, run, [on_device], batch_sizes=_GRAPH_SIZES, max_draft_tokens=width - 1
                )
            return self._graphs[width].step(ids, on_device)
        except UnsupportedError as refusal:  # raised in the warm-up, with nothing captured or cached
            self.eager_reason = str(refusal)
            logger.info("decoding without CUDA graphs: %s", refusal)
            return None

    def _why_eager(self, mapping: Mapping | None) -> str | None:
        if self._attachment.rope_follows_length:
            return "the model's rotary frequencies depend on each request's length"
        if self._attachment.layout.host_sync is not None:
            return f"the model waits for the device in {self._attachment.layout.host_sync}"
        if mapping is not None and mapping.cp_size > 1:
            return "the ranks exchange results in every layer"
        return None if self._device.type in self.graph_devices else "the model is not on a CUDA device"


def _graph_pass(model: Any, decoder: Stack, metadata: Any, tokens: Tensor) -> Tensor:
    # Not a method: in a reference cycle, old graphs could be collected in the middle of a later capture.
    return Pass(decoder.walk(), metadata.positions, metadata).decode(model, tokens)


def _position_limit(config: Any) -> int | None:
    """The size of a table of learned positions. Reading past it on a GPU would end the process."""
    config = config.get_text_config() if not config.is_encoder_decoder else config
    if getattr(config, "rope_parameters", None):
        return None
    return getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
