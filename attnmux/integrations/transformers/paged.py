"""A Hugging Face model on packed batches and a paged cache."""

import weakref
import zlib
from collections import abc
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from attnmux import KvCacheConfig, KVCacheManager, Mapping, StarAttention, get_attention_backend, star_partition
from attnmux.arrays import Ints, IntsLike, as_int, as_ints, indptr
from attnmux.device import upload
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.probe import feature_shape
from attnmux.integrations.transformers.runner import Runner
from attnmux.kvcache.ledger import RequestId, as_request_id

_LAYER_OPTIONS = ("quant_config", "batch_invariant", "inner_backend")


class PagedModel:
    """Switches a model's attention to attnmux until `detach()`, or raises `UnsupportedError` with the reason.

    `max_tokens` sizes the cache, and `max_encoder_tokens` an encoder-decoder's cross cache (by default the same).
    With `max_window_tokens`, windowed layers get a pool of that size and release what they can no longer see.
    Steps of up to `1 + max_draft_tokens` tokens in every row are replayed as CUDA graphs, where the model allows.
    `layer_options` go to every layer: `quant_config`, `batch_invariant`, and Star's `inner_backend`.
    """

    def __init__(
        self,
        model: Any,
        backend: str = "AUTO",
        max_tokens: int = 32768,
        mapping: Mapping | None = None,
        *,
        tokens_per_block: int = 16,
        enable_block_reuse: bool = False,
        max_encoder_tokens: int | None = None,
        max_window_tokens: int | None = None,
        max_draft_tokens: int = 0,
        cuda_graphs: bool = True,
        **layer_options: Any,
    ) -> None:
        if unknown := [name for name in layer_options if name not in _LAYER_OPTIONS]:
            raise TypeError(f"PagedModel got an unexpected keyword argument {unknown[0]!r}")
        if not isinstance(mapping, Mapping | None):
            raise InvalidInputError(f"mapping must be a Mapping or None, got {mapping!r:.80}")
        layer_class = get_attention_backend(backend)
        config = KvCacheConfig(
            max_tokens=max_tokens,
            enable_block_reuse=enable_block_reuse,
            max_window_tokens=max_window_tokens,
            max_rewind_tokens=as_int(max_draft_tokens, "max_draft_tokens"),
        )
        self.model, self.mapping = model, mapping
        self.is_star = issubclass(layer_class, StarAttention)
        self._attachment = Attachment.acquire(model)
        self._release = weakref.finalize(self, _release, weakref.ref(self._attachment))  # even without detach()
        try:
            self._check_combination(config)
            self._open: Runner | None = Runner(
                model,
                self._attachment,
                layer_class,
                layer_options,
                config,
                tokens_per_block=tokens_per_block,
                max_encoder_tokens=max_tokens if max_encoder_tokens is None else max_encoder_tokens,
                mapping=mapping,
                cuda_graphs=cuda_graphs,
            )
        except BaseException:
            self._release()
            raise
        self._vocab_size: int = model.get_input_embeddings().weight.shape[0]

    def _check_combination(self, config: KvCacheConfig) -> None:
        name, mapping = type(self.model).__name__, self.mapping
        if mapping is not None and mapping.tp_size > 1:
            raise UnsupportedError(f"PagedModel does not shard weights, got mapping.tp_size={mapping.tp_size}")
        if self.is_star != (mapping is not None and mapping.cp_config is not None):
            raise InvalidInputError(f'backend="STAR" and a mapping with a cp_config need each other, got {mapping!r}')
        if self.model.config.is_encoder_decoder and (self.is_star or config.enable_block_reuse):
            raise UnsupportedError(f"{name} is an encoder-decoder, which takes neither STAR nor enable_block_reuse")
        if config.enable_block_reuse and self._attachment.rope_follows_length:
            raise UnsupportedError(
                f"enable_block_reuse: {name} rotates a prefix according to the whole prompt's length"
            )
        windowed = any(site.visibility.window for site in self._attachment.layout.decoder)
        if config.max_window_tokens is not None and not windowed:
            raise InvalidInputError(f"max_window_tokens needs windowed layers, and {name} has none")

    @property
    def cache(self) -> KVCacheManager:
        return self._runner.cache

    @property
    def cross_cache(self) -> KVCacheManager | None:
        return self._runner.cross_cache

    @property
    def eager_reason(self) -> str | None:
        """Why decode steps are not replayed as CUDA graphs, or None if they are."""
        return self._runner.eager_reason

    def step(self, tokens: abc.Mapping[Any, IntsLike], *, all_logits: bool = False) -> Tensor:
        """Appends tokens to requests, new or known, and gives `[requests, vocabulary]` logits in the order given.

        `all_logits` gives one row for every token instead. A step that raises changes nothing.
        """
        runner, cache = self._checked_runner(), self.cache
        ids, flat, lens = self._read(tokens, "tokens", self._vocab_size)
        self._check_encoded(ids)
        whole: list[int] = []
        if self._attachment.rope_follows_length:
            totals = (runner.num_tokens(i) + n for i, n in zip(ids, lens.tolist(), strict=True))
            whole = [max(total, cache._notes(i).get("prompt_len", 0)) for i, total in zip(ids, totals, strict=True)]
        unnamed = {}
        if cache.config.enable_block_reuse:  # a page under the wrong ids would be served to other requests
            spans = zip(ids, pairwise(indptr(lens).tolist()), strict=True)
            unnamed = {i: cache._prefixes.unnamed(i, flat[start:end]) for i, (start, end) in spans}
        logits = runner.step(ids, flat, lens, all_logits, whole)
        for request_id, token_ids in unnamed.items():
            if len(token_ids):
                cache.record_tokens(request_id, token_ids)
        return logits

    def ingest(
        self,
        contexts: abc.Mapping[Any, IntsLike],
        *,
        chunk_size: int = 4096,
        namespace: Any = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> None:
        """Caches the whole contexts of new requests, `chunk_size` tokens at a time: all of them, or none.

        On STAR this is phase 1, and each rank computes only its share. `progress(done, total)` follows every chunk.
        """
        runner, chunk_size = self._checked_runner(), as_int(chunk_size, "chunk_size", 1)
        if self.cross_cache is not None:
            raise InvalidInputError("an encoder-decoder takes its source in encode(), and decoder tokens in step()")
        ids, flat, lens = self._read(contexts, "contexts", self._vocab_size)
        self._check_new(ids, "contexts")
        whole = dict(zip(ids, np.split(flat, lens.cumsum()[:-1]), strict=True))
        try:
            shares = {}
            for request_id, context in whole.items():
                if self.mapping is not None and self.mapping.cp_size > 1:
                    shares[request_id] = context[star_partition(len(context), self.mapping).numpy()]
                else:
                    shares[request_id] = context[self.cache.admit(request_id, context, namespace=namespace) :]
            done, total = 0, sum(map(len, shares.values()))
            for chunks in _chunked(shares, chunk_size):
                runner.ingest(list(chunks), list(chunks.values()), [len(whole[i]) for i in chunks])
                done += sum(map(len, chunks.values()))
                if progress is not None:
                    progress(done, total)
        except BaseException:
            for request_id in ids:
                if request_id in self.cache:
                    self.free(request_id)
            raise
        for request_id, context in whole.items():
            self.cache._notes(request_id).update(prompt_len=len(context), checksum=zlib.crc32(context.tobytes()))

    def encode(self, sources: abc.Mapping[Any, Any]) -> None:
        """Starts requests of an encoder-decoder: runs the encoder and fills the cross cache, once for each.

        A source is token ids, or for Whisper `[mel bins, frames]` features.
        """
        runner, model = self._checked_runner(), self.model
        if self.cross_cache is None:
            raise InvalidInputError(f"encode needs an encoder-decoder, got {type(model).__name__}")
        if model.config.model_type == "whisper":
            ids, inputs = _keys(sources, "sources"), self._read_features(sources)
            lens = [model.config.max_source_positions] * len(ids)
        else:
            ids, flat, counts = self._read(sources, "sources", self._vocab_size)
            inputs, lens = upload(flat, model.device)[None], counts.tolist()
            if max(lens) > (limit := getattr(model.config, "max_position_embeddings", max(lens))):
                raise InvalidInputError(f"sources must have at most {limit} tokens each, got {max(lens)}")
        self._check_new(ids, "sources")
        runner.encode(ids, inputs, lens)

    def admit(self, request_id: RequestId, token_ids: IntsLike, *, namespace: Any = None) -> int:
        """Announces a prompt that `step` will bring, and says how many of its tokens are cached: leave those out."""
        if self.cross_cache is not None:
            raise InvalidInputError("an encoder-decoder's requests start with encode(), not admit()")
        if self.is_star:
            raise InvalidInputError("on STAR, cached prefixes are contexts: start requests with ingest(), not admit()")
        cached = self.cache.admit(request_id, token_ids, namespace=namespace)
        self.cache._notes(request_id)["prompt_len"] = len(token_ids)
        return cached

    def fork(self, parent: RequestId, child: RequestId) -> None:
        for cache in self._caches:
            cache.fork(parent, child)

    def reorder(self, request_ids: Sequence[RequestId], parents: IntsLike) -> None:
        """Beam `b` continues the history of `request_ids[parents[b]]`."""
        for cache in self._caches:
            cache.reorder(request_ids, parents)

    def rewind(self, request_id: RequestId, num_tokens: int) -> None:
        self.cache.rewind(request_id, num_tokens)

    def swap_out(self, request_id: RequestId) -> None:
        """Moves the decoder's pages to the host. Cross pages stay."""
        self.cache.swap_out(request_id)

    def swap_in(self, request_id: RequestId) -> None:
        self.cache.swap_in(request_id)

    def free(self, request_id: RequestId) -> None:
        for cache in self._caches:
            cache.free(request_id)

    def detach(self) -> None:
        """Gives the model its own attention back, and lets go of the caches."""
        if self._open is not None:
            for cache in self._caches:
                cache.shutdown()
            self._open = None
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    @property
    def _runner(self) -> Runner:
        if self._open is None:
            raise InvalidInputError("this PagedModel was detached")
        return self._open

    def _checked_runner(self) -> Runner:
        runner = self._runner
        self._attachment.check_unchanged()
        return runner

    @property
    def _caches(self) -> list[KVCacheManager]:
        return [self.cache] if self.cross_cache is None else [self.cache, self.cross_cache]

    @staticmethod
    def _read(requests: abc.Mapping[Any, IntsLike], name: str, vocab_size: int) -> tuple[list[RequestId], Ints, Ints]:
        ids, flat, lens = _keys(requests, name), list[int](), []
        for request_id, row in requests.items():
            row = row.tolist() if isinstance(row, Tensor | np.ndarray) else row
            if not isinstance(row, list | tuple | range) or not row:
                raise InvalidInputError(f"{name}[{request_id!r}] must be a list of one or more ids, got {row!r:.80}")
            flat += row
            lens.append(len(row))
        return ids, as_ints(flat, f"the token ids in {name}", high=vocab_size - 1), np.array(lens)

    def _read_features(self, sources: abc.Mapping[Any, Any]) -> Tensor:
        shape = feature_shape(self.model.config)
        for request_id, features in sources.items():
            if not isinstance(features, Tensor | np.ndarray) or tuple(features.shape) != shape:
                got = getattr(features, "shape", type(features).__name__)
                raise InvalidInputError(f"sources[{request_id!r}] must be features of shape {shape}, got {got}")
        return torch.stack([torch.as_tensor(x).to(self.model.device, self.model.dtype) for x in sources.values()])

    def _check_new(self, ids: list[RequestId], name: str) -> None:
        if known := [request_id for request_id in ids if request_id in self.cache]:
            raise InvalidInputError(f"{name} must start new requests, but {known[0]!r} exists: use step(), or free it")

    def _check_encoded(self, ids: list[RequestId]) -> None:
        if (cross := self.cross_cache) is not None and (missing := [i for i in ids if i not in cross]):
            raise InvalidInputError(f"tokens names request {missing[0]!r}, which has not been through encode()")


def _release(reference: "weakref.ref[Attachment]") -> None:
    """Held weakly, or a model that owns its PagedModel could never be collected."""
    if (attachment := reference()) is not None:
        attachment.release()


def _keys(requests: Any, name: str) -> list[RequestId]:
    if not isinstance(requests, abc.Mapping) or not requests:
        raise InvalidInputError(f"{name} must be a dict with at least one request id, got {requests!r:.80}")
    return [each if type(each) is int else as_request_id(each) for each in requests]


def _chunked(shares: dict[RequestId, Ints], size: int) -> Iterator[dict[RequestId, Ints]]:
    """Steps of at most `size` tokens. An empty share still gets a row, which tells its rank the context's length."""
    step: dict[RequestId, Ints] = {}
    room = size
    for request_id, rest in shares.items():
        while True:
            step[request_id], rest = rest[:room], rest[room:]
            room -= len(step[request_id])
            if not room:
                yield step
                step, room = {}, size
            if not len(rest):
                break
    if step:
        yield step
