"""`PagedModel`: a Hugging Face model on packed batches and a paged cache. This file checks what callers ask of it."""

import weakref
from collections import abc
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor

from attnmux import KvCacheConfig, KVCacheManager, Mapping, StarAttention, get_attention_backend, star_partition
from attnmux.arrays import Ints, IntsLike, as_int
from attnmux.device import upload
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.batches import chunked, read_features, read_ids, read_tokens
from attnmux.integrations.transformers.runner import Runner
from attnmux.kvcache.ids import RequestId

_LAYER_OPTIONS = ("quant_config", "batch_invariant", "inner_backend")


class PagedModel:
    """Switches a model's attention to attnmux, until `detach()` or the end of a `with` block.

    The weights may change in between. Cached prefixes and CUDA graphs that belong to the old ones are then dropped;
    `reset_prefix_cache` tells of the changes that cannot be noticed.

    Args:
        model: A Transformers model with a language-model head, on its final device and in its final dtype.
        backend: The name of the attention backend.
        max_tokens: The size of the cache.
        mapping: Star's block size and ranks. It goes with `backend="STAR"`.
        tokens_per_block: The size of a page.
        enable_block_reuse: Whether `admit` and `ingest` reuse cached prefixes.
        max_encoder_tokens: The size of an encoder-decoder's cross cache. The default is `max_tokens`.
        max_window_tokens: Gives windowed layers a pool of this size, in which they release what they no longer see.
        max_draft_tokens: Steps with up to `1 + max_draft_tokens` tokens in every row are replayed as CUDA graphs.
        cuda_graphs: Whether to use graphs where the model allows them.
        **layer_options: `quant_config`, `batch_invariant` and Star's `inner_backend`, which go to every layer.

    Raises:
        UnsupportedError: The model cannot run on pages, or not with these options. It is left as it was.
        InvalidInputError: An argument is wrong.
        UnknownBackendError: No backend has that name.
        BackendUnavailableError: The backend cannot run here, or the installed Transformers does not fit attnmux.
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
        for name in layer_options:
            if name not in _LAYER_OPTIONS:
                raise TypeError(f"PagedModel got an unexpected keyword argument {name!r}")
        if not isinstance(mapping, Mapping | None):
            raise InvalidInputError(f"mapping must be a Mapping or None, got {mapping!r:.80}")
        layer_class = get_attention_backend(backend)
        config = KvCacheConfig(
            max_tokens=max_tokens,
            enable_block_reuse=enable_block_reuse,
            max_window_tokens=max_window_tokens,
            max_rewind_tokens=as_int(max_draft_tokens, "max_draft_tokens"),
        )
        self.model = model
        self.mapping = mapping
        self.is_star = issubclass(layer_class, StarAttention)
        self._attachment = Attachment.acquire(model)
        # The model is restored even if this object is collected without a call of detach().
        self._release = weakref.finalize(self, _release, weakref.ref(self._attachment))
        try:
            self._check_combination(config)
            self._open_runner: Runner | None = Runner(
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

    @property
    def cache(self) -> KVCacheManager:
        """The decoder's cache."""
        return self._runner.cache

    @property
    def cross_cache(self) -> KVCacheManager | None:
        """The cache of an encoder's keys and values, or None if the model is a decoder alone."""
        return self._runner.cross_cache

    @property
    def eager_reason(self) -> str | None:
        """Why decode steps are not replayed as CUDA graphs, or None if they are."""
        return self._runner.eager_reason

    def step(self, tokens: abc.Mapping[Any, IntsLike], *, all_logits: bool = False) -> Tensor:
        """Appends tokens to requests, and runs the model on them. A step that raises changes nothing.

        Args:
            tokens: One or more token ids for each request id. A request that is not known yet starts here.
            all_logits: Whether every token gets logits, and not only each request's last.

        Returns:
            `[requests, vocabulary]` logits, or `[tokens, vocabulary]`, in the order of `tokens`.

        Raises:
            OutOfPagesError: The cache has no room for the tokens.
            InvalidInputError: A token is outside the vocabulary or differs from the admitted prompt, a request would
                grow too long, or the model was moved, resized or switched to training.
        """
        runner = self._checked_runner()
        batch = read_tokens(tokens, "tokens", self._vocab_size)
        self._check_encoded(batch.ids)
        cache = runner.cache
        if not cache.config.enable_block_reuse:
            return runner.step(batch, all_logits)

        # A page under the wrong ids would be served to other requests, so announced ids are compared first.
        unnamed = {request_id: cache.core.unnamed(request_id, row) for request_id, row in batch.by_request().items()}
        logits = runner.step(batch, all_logits)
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
        """Caches the whole contexts of new requests, without logits: all of them, or none.

        On STAR this is phase 1, and each rank computes only its share.

        Args:
            contexts: The token ids of each new request.
            chunk_size: The most tokens that one pass through the model takes.
            namespace: Prefixes are reused only among requests with equal namespaces.
            progress: Is called after every chunk, with the tokens computed so far and their total.

        Raises:
            OutOfPagesError: The cache has no room for the contexts.
            InvalidInputError: A request exists, a token is outside the vocabulary, or the model has an encoder.
        """
        runner = self._checked_runner()
        chunk_size = as_int(chunk_size, "chunk_size", 1)
        if runner.cross_cache is not None:
            raise InvalidInputError("an encoder-decoder takes its source in encode(), and decoder tokens in step()")
        batch = read_tokens(contexts, "contexts", self._vocab_size)
        self._check_new(batch.ids, "contexts")
        whole = batch.by_request()
        try:
            self._compute_contexts(whole, chunk_size, namespace, progress)
            for request_id, context in whole.items():
                runner.note_context(request_id, context)
        except BaseException:
            for request_id in batch.ids:
                if request_id in runner.cache:
                    self.free(request_id)
            raise

    def encode(self, sources: abc.Mapping[Any, Any]) -> None:
        """Starts requests of an encoder-decoder: runs the encoder, and fills the cross cache once for each.

        Args:
            sources: For each new request its token ids, or for Whisper its `[mel bins, frames]` features.

        Raises:
            OutOfPagesError: The cross cache has no room for the sources.
            InvalidInputError: A request exists, a source does not fit the model, or the model has no encoder.
        """
        runner = self._checked_runner()
        model = self.model
        if runner.cross_cache is None:
            raise InvalidInputError(f"encode needs an encoder-decoder, got {type(model).__name__}")
        if model.config.model_type == "whisper":
            ids = read_ids(sources, "sources")
            inputs = read_features(sources, model)
            lens = [model.config.max_source_positions] * len(ids)
        else:
            batch = read_tokens(sources, "sources", self._vocab_size)
            ids = batch.ids
            inputs = upload(batch.tokens, model.device)[None]
            lens = batch.lens.tolist()
            limit = getattr(model.config, "max_position_embeddings", None)
            if limit is not None and max(lens) > limit:
                raise InvalidInputError(f"sources must have at most {limit} tokens each, got {max(lens)}")
        self._check_new(ids, "sources")
        runner.encode(ids, inputs, lens)

    def admit(self, request_id: RequestId, token_ids: IntsLike, *, namespace: Any = None) -> int:
        """Starts a request by announcing the prompt that `step` will bring.

        Args:
            request_id: The new request's id.
            token_ids: Its whole prompt.
            namespace: Prefixes are reused only among requests with equal namespaces.

        Returns:
            How many of the prompt's tokens are cached already. Give `step` the rest, of which there is at least one.

        Raises:
            InvalidInputError: The request exists, the prompt is empty or too long, or requests must start with
                `encode` (an encoder-decoder) or `ingest` (STAR).
        """
        runner = self._runner
        if runner.cross_cache is not None:
            raise InvalidInputError("an encoder-decoder's requests start with encode(), not admit()")
        if self.is_star:
            raise InvalidInputError("on STAR, cached prefixes are contexts: start requests with ingest(), not admit()")
        num_cached = runner.cache.admit(request_id, token_ids, namespace=namespace)
        runner.note_prompt(request_id, len(token_ids))
        return num_cached

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix, here and in any other `PagedModel` on the same model.

        Requests in flight go on with the keys that they have, but none of their pages is reused. Most changes to the
        weights have this effect by themselves. Call it after those that raise no tensor's version: writes through
        `.data`, by a collective or by a kernel of your own, and edits of tensors that were made in inference mode.
        """
        cache = self._runner.cache
        self._attachment.weights.note_change()
        cache.drop_stale_prefixes()

    def fork(self, parent: RequestId, child: RequestId) -> None:
        """Starts a request that shares another's pages.

        Args:
            parent: The id of a known request.
            child: The new request's id.

        Raises:
            InvalidInputError: `parent` is unknown, or `child` exists.
        """
        if any(child in cache for cache in self._caches):
            raise InvalidInputError(f"request {child!r} is already in the cache")
        try:
            for cache in self._caches:
                cache.fork(parent, child)
        except BaseException:  # An interrupt must not leave the child in one cache of two.
            self._free_everywhere(child)
            raise

    def reorder(self, request_ids: Sequence[RequestId], parents: IntsLike) -> None:
        """Exchanges histories among beams.

        Args:
            request_ids: The beams' ids.
            parents: Beam `b` continues the history of `request_ids[parents[b]]`.

        Raises:
            InvalidInputError: A request is unknown, or a parent is out of range.
        """
        for cache in self._caches:
            cache.reorder(request_ids, parents)

    def rewind(self, request_id: RequestId, num_tokens: int) -> None:
        """Drops a request's latest tokens, such as rejected drafts.

        Args:
            request_id: The request's id.
            num_tokens: How many to drop.

        Raises:
            InvalidInputError: The request is unknown, or cannot go back so far.
        """
        self.cache.rewind(request_id, num_tokens)

    def swap_out(self, request_id: RequestId) -> None:
        """Moves a request's decoder pages to the host. Its cross pages stay.

        Args:
            request_id: The request's id.

        Raises:
            InvalidInputError: The request is unknown, or is swapped out already.
        """
        self.cache.swap_out(request_id)

    def swap_in(self, request_id: RequestId) -> None:
        """Brings back a request that was swapped out.

        Args:
            request_id: The request's id.

        Raises:
            OutOfPagesError: The cache has no room for it.
            InvalidInputError: The request is not swapped out.
        """
        self.cache.swap_in(request_id)

    def free(self, request_id: RequestId) -> None:
        """Ends a request, and gives its pages back.

        Args:
            request_id: The request's id.

        Raises:
            InvalidInputError: The request is unknown.
        """
        try:
            for cache in self._caches:
                cache.free(request_id)
        except BaseException:
            if request_id not in self.cache:  # An interrupt must not leave the encoder's keys behind.
                self._free_everywhere(request_id)
            raise

    def detach(self) -> None:
        """Lets go of the caches, and gives the model its own attention back unless another `PagedModel` uses it.

        Calling it again does nothing. Any other method then raises `InvalidInputError`.
        """
        if self._open_runner is None:
            return
        for cache in self._caches:
            cache.shutdown()
        self._open_runner = None
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()

    @property
    def _runner(self) -> Runner:
        if self._open_runner is None:
            raise InvalidInputError("this PagedModel was detached")
        return self._open_runner

    @property
    def _caches(self) -> list[KVCacheManager]:
        if self.cross_cache is None:
            return [self.cache]
        return [self.cache, self.cross_cache]

    def _free_everywhere(self, request_id: RequestId) -> None:
        for cache in self._caches:
            if request_id in cache:
                cache.free(request_id)

    def _checked_runner(self) -> Runner:
        runner = self._runner
        runner.check_model()
        return runner

    def _compute_contexts(
        self,
        contexts: dict[RequestId, Ints],
        chunk_size: int,
        namespace: Any,
        progress: Callable[[int, int], object] | None,
    ) -> None:
        """Runs the model on what is left of each context: this rank's share, or what follows a cached prefix."""
        remaining = {}
        for request_id, context in contexts.items():
            if self.mapping is not None and self.mapping.cp_size > 1:
                remaining[request_id] = context[star_partition(len(context), self.mapping).numpy()]
            else:
                num_cached = self.cache.admit(request_id, context, namespace=namespace)
                remaining[request_id] = context[num_cached:]
        context_lens = {request_id: len(context) for request_id, context in contexts.items()}
        total = sum(map(len, remaining.values()))
        done = 0
        for chunk in chunked(remaining, chunk_size):
            self._runner.ingest(chunk, context_lens)
            done += len(chunk.tokens)
            if progress is not None:
                progress(done, total)

    def _check_combination(self, config: KvCacheConfig) -> None:
        name = type(self.model).__name__
        mapping = self.mapping
        if mapping is not None and mapping.tp_size > 1:
            raise UnsupportedError(f"PagedModel does not shard weights, got mapping.tp_size={mapping.tp_size}")
        has_star_config = mapping is not None and mapping.cp_config is not None
        if self.is_star != has_star_config:
            raise InvalidInputError(f'backend="STAR" and a mapping with a cp_config need each other, got {mapping!r}')
        if self.model.config.is_encoder_decoder and (self.is_star or config.enable_block_reuse):
            raise UnsupportedError(f"{name} is an encoder-decoder, which takes neither STAR nor enable_block_reuse")
        if config.enable_block_reuse and self._attachment.rope_follows_length:
            raise UnsupportedError(
                f"enable_block_reuse: {name} rotates a prefix according to the whole prompt's length"
            )
        has_windows = any(site.mask.window for site in self._attachment.sites.decoder)
        if config.max_window_tokens is not None and not has_windows:
            raise InvalidInputError(f"max_window_tokens needs windowed layers, and {name} has none")

    def _check_new(self, ids: list[RequestId], name: str) -> None:
        for request_id in ids:
            if request_id in self.cache:
                raise InvalidInputError(
                    f"{name} must start new requests, but {request_id!r} exists: use step(), or free it"
                )

    def _check_encoded(self, ids: list[RequestId]) -> None:
        cross_cache = self.cross_cache
        if cross_cache is None:
            return
        for request_id in ids:
            if request_id not in cross_cache:
                raise InvalidInputError(f"tokens names request {request_id!r}, which has not been through encode()")


def _release(reference: weakref.ref[Attachment]) -> None:
    """The finalizer holds the attachment weakly, or a model that owns its `PagedModel` could never be collected."""
    attachment = reference()
    if attachment is not None:
        attachment.release()
