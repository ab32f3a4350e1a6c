"""`PagedModel`: a Hugging Face model on packed batches and a paged cache. This file checks what callers ask of it."""

import weakref
from collections import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeAlias, overload

from torch import Tensor

from attnmux import KvCacheConfig, Mapping, SparseParams, StarAttention, get_attention_backend
from attnmux.arrays import IntsLike, as_int, check_type
from attnmux.device import upload
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.adapters import unwrap
from attnmux.integrations.transformers.attachment import Attachment
from attnmux.integrations.transformers.batches import (
    Sampled,
    Wanted,
    check_sampled,
    read_features,
    read_hidden_layers,
    read_ids,
    read_tokens,
)
from attnmux.integrations.transformers.contexts import ingest_contexts
from attnmux.integrations.transformers.options import (
    Options,
    check_options,
    check_takes_rows_beside_trees,
    check_takes_trees,
)
from attnmux.integrations.transformers.passes import StepOutput
from attnmux.integrations.transformers.probe import takes_audio
from attnmux.integrations.transformers.requests import RequestMethods
from attnmux.integrations.transformers.runner import Runner
from attnmux.integrations.transformers.trees import read_trees
from attnmux.kvcache.ids import RequestId
from attnmux.limits import MAX_STEP_TOKENS

_LAYER_OPTIONS = ("quant_config", "batch_invariant", "inner_backend")

_Tokens: TypeAlias = abc.Mapping[Any, IntsLike | Sampled]


class PagedModel(RequestMethods):
    """Switches a model's attention to attnmux, until `detach()` or the end of a `with` block.

    The weights may change in between. Cached prefixes and CUDA graphs that belong to the old ones are then dropped;
    `reset_prefix_cache` tells of the changes that cannot be noticed.

    Args:
        model: A Transformers model with a language-model head, on its final device and in its final dtype. It may
            be wrapped by PEFT.
        backend: The name of the attention backend.
        max_tokens: The size of the cache.
        mapping: The ranks that share each context: exactly, or under Star's rule, which goes with `backend="STAR"`.
        tokens_per_block: The size of a page.
        enable_block_reuse: Whether `admit` and `ingest` reuse cached prefixes.
        max_encoder_tokens: The size of an encoder-decoder's cross cache. The default is `max_tokens`.
        max_window_tokens: Gives windowed layers a pool of this size, in which they release what they no longer see.
        max_draft_tokens: The most draft tokens that follow a row's first. `rewind` can always go back so far.
        cuda_graphs: Whether to use graphs where the model allows them.
        max_graph_tokens: A step with prompts is replayed as a graph if it has at most so many tokens.
        max_state_slots: How many states of its recurrent layers the cache holds, as in `KvCacheConfig`.
        host_cache_size: The bytes of pinned memory that keep the prefix cache's evicted pages.
        sparse: Lets the decoder read only the pages that seem to matter. It is an approximation.
        **layer_options: `quant_config`, `batch_invariant` and Star's `inner_backend`, which go to every layer.
            `quant_config` may also be a list with the scales of each of a decoder's attention layers.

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
        max_graph_tokens: int = 4096,
        max_state_slots: int | None = None,
        host_cache_size: int | None = None,
        sparse: SparseParams | None = None,
        **layer_options: Any,
    ) -> None:
        for name in layer_options:
            if name not in _LAYER_OPTIONS:
                raise TypeError(f"PagedModel got an unexpected keyword argument {name!r}")
        if not isinstance(mapping, Mapping | None):
            raise InvalidInputError(f"mapping must be a Mapping or None, got {mapping!r:.80}")
        check_type(sparse, "sparse", SparseParams)
        if sparse is not None:
            layer_options["sparse"] = sparse
        layer_class = get_attention_backend(backend)
        config = KvCacheConfig(
            max_tokens=max_tokens,
            enable_block_reuse=enable_block_reuse,
            max_window_tokens=max_window_tokens,
            max_state_slots=max_state_slots,
            host_cache_size=host_cache_size,
            page_summaries=sparse is not None,
            max_rewind_tokens=as_int(max_draft_tokens, "max_draft_tokens"),
        )
        options = Options(
            backend=layer_class,
            layer_options=layer_options,
            cache_config=config,
            tokens_per_block=tokens_per_block,
            max_encoder_tokens=max_tokens if max_encoder_tokens is None else max_encoder_tokens,
            mapping=mapping,
            cuda_graphs=cuda_graphs,
            max_graph_tokens=as_int(max_graph_tokens, "max_graph_tokens", 1, MAX_STEP_TOKENS),
        )
        self._options = options
        self.model = model
        self._model = unwrap(model)
        self.mapping = mapping
        self.is_star = issubclass(layer_class, StarAttention)
        self._attachment = Attachment.acquire(self._model)
        # The model is restored even if this object is collected without a call of detach().
        self._release = weakref.finalize(self, _release, weakref.ref(self._attachment))
        try:
            check_options(options, self._model, self._attachment)
            decoder = self._model.get_decoder() if self._model.config.is_encoder_decoder else self._model
            self._vocab_size = _vocab_size(decoder)
            self._open_runner = Runner(self._model, self._attachment, options)
        except BaseException:
            self._release()
            raise

    @property
    def eager_reason(self) -> str | None:
        """Why decode steps are not replayed as CUDA graphs, or None if they are."""
        return self._runner.graphs.eager_reason

    @property
    def prefill_eager_reason(self) -> str | None:
        """Why steps with prompts, chunks or unequal rows are not replayed as CUDA graphs, or None if they are."""
        return self._runner.graphs.prefill_eager_reason

    def capture_graphs(self) -> None:
        """Captures the CUDA graphs of all sizes now. Otherwise each is captured by the first step that needs it.

        Raises:
            InvalidInputError: The model was moved, resized or switched to training.
        """
        self._checked_runner().graphs.capture()

    @overload
    def step(self, tokens: _Tokens, *, hidden_layers: None = None, **options: Any) -> Tensor: ...

    @overload
    def step(self, tokens: _Tokens, *, hidden_layers: Sequence[int], **options: Any) -> StepOutput: ...

    def step(  # type: ignore[misc]
        self,
        tokens: _Tokens,
        *,
        all_logits: bool = False,
        sampled: Tensor | None = None,
        trees: abc.Mapping[Any, IntsLike] | None = None,
        hidden_layers: Sequence[int] | None = None,
    ) -> Tensor | StepOutput:
        """Appends tokens to requests, and runs the model on them. A step that raises changes nothing.

        Args:
            tokens: For each request id, one or more token ids or a `Sampled`. An unknown request starts here.
            all_logits: Whether every token gets logits, and not only each request's last.
            sampled: The flat tensor of ids, on the model's device, into which each `Sampled` points. The step does
                not wait for its values, so on a GPU they must be in the vocabulary.
            trees: For each request whose tokens form a tree of drafts, the index of each token's parent among them, or
                -1 for a root. Call `keep_path` before that request's next step.
            hidden_layers: Indices into the `hidden_states` that Transformers' model returns. -1 is the final state.

        Returns:
            `[requests, vocabulary]` logits, or `[tokens, vocabulary]`, in the order of `tokens`. With `hidden_layers`,
            a `StepOutput` of those logits and the states.

        Raises:
            OutOfPagesError: The cache has no room for the tokens.
            InvalidInputError: A token is outside the vocabulary or differs from the admitted prompt, a request would
                grow too long or still holds a tree, or the model was moved, resized or switched to training.
            UnsupportedError: The model cannot take a tree.
        """
        runner = self._checked_runner()
        if sampled is not None:
            check_sampled(sampled, runner.cache.device)
        batch = read_tokens(tokens, "tokens", self._vocab_size, sampled)
        self._check_encoded(batch.ids)
        ancestries = {}
        if trees is not None:
            ancestries = read_trees(trees, dict(zip(batch.ids, batch.lens.tolist(), strict=True)))
        if ancestries:
            check_takes_trees(self._options, self._model, self._attachment, max(map(len, ancestries.values())))
            if len(ancestries) < len(batch.ids):
                check_takes_rows_beside_trees(self._options)
        if hidden_layers is None:
            return runner.step(batch, Wanted(bool(all_logits)), ancestries).logits
        return runner.step(batch, Wanted(bool(all_logits), read_hidden_layers(hidden_layers)), ancestries)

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
        if self.cross_cache is not None:
            raise InvalidInputError("an encoder-decoder takes its source in encode(), and decoder tokens in step()")
        batch = read_tokens(contexts, "contexts", self._vocab_size)
        self._check_new(batch.ids, "contexts")
        try:
            ingest_contexts(runner, batch.by_request(), self._options, chunk_size, namespace, progress)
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
        model = self._model
        if self.cross_cache is None:
            raise InvalidInputError(f"encode needs an encoder-decoder, got {type(model).__name__}")
        if takes_audio(model):
            ids = read_ids(sources, "sources")
            inputs = read_features(sources, model)
            lens = [model.config.max_source_positions] * len(ids)
        else:
            batch = read_tokens(sources, "sources", _vocab_size(model.get_encoder()))
            ids = batch.ids
            inputs = upload(batch.tokens, model.device)[None]
            lens = batch.lens.tolist()
            limit = getattr(model.config, "max_position_embeddings", None)
            if limit is not None and max(lens) > limit:
                raise InvalidInputError(f"sources must have at most {limit} tokens each, got {max(lens)}")
        self._check_new(ids, "sources")
        runner.encode(ids, inputs, lens)

    def admit(
        self,
        request_id: RequestId,
        token_ids: IntsLike,
        *,
        namespace: Any = None,
        media: abc.Mapping[str, Any] | None = None,
    ) -> int:
        """Starts a request by announcing the prompt that `step` will bring.

        Args:
            request_id: The new request's id.
            token_ids: Its whole prompt.
            namespace: Prefixes are reused only among requests with equal namespaces.
            media: The processor's other tensors for this prompt, such as `pixel_values`. The model's encoders run on
                them here.

        Returns:
            How many of the prompt's tokens are cached already. Give `step` the rest, of which there is at least one.

        Raises:
            InvalidInputError: The request exists, the prompt is empty or too long, or requests must start with
                `encode` (an encoder-decoder) or `ingest` (STAR).
        """
        runner = self._runner
        if self.cross_cache is not None:
            raise InvalidInputError("an encoder-decoder's requests start with encode(), not admit()")
        if self.is_star:
            raise InvalidInputError("on STAR, cached prefixes are contexts: start requests with ingest(), not admit()")
        if media is None:
            num_cached = runner.cache.admit(request_id, token_ids, namespace=namespace)
        else:
            runner.check_model()
            num_cached = runner.graphs.with_room(partial(runner.media.admit, request_id, token_ids, media, namespace))
            runner.note_media(request_id, media)
        runner.cache.note_prompt(request_id, len(token_ids))
        return num_cached

    def reset_prefix_cache(self) -> None:
        """Forgets every cached prefix, here and in any other `PagedModel` on the same model.

        Requests in flight go on with the keys that they have, but none of their pages is reused. Most changes to the
        weights have this effect by themselves. Call it after those that raise no tensor's version: writes through
        `.data`, by a collective or by a kernel of your own, and edits of tensors that were made in inference mode.
        """
        cache = self._runner.cache
        weights = self._attachment.weights
        weights.note_change()
        cache.follow_weights(weights.count_changes())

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


def _vocab_size(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def _release(reference: weakref.ref[Attachment]) -> None:
    """The finalizer holds the attachment weakly, or a model that owns its `PagedModel` could never be collected."""
    attachment = reference()
    if attachment is not None:
        attachment.release()
