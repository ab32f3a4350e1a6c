"""A model's steps as CUDA graphs of a few sizes: `StepGraphs` for any batch, and `DecodeGraphs` for equal rows."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from attnmux.arrays import IntsLike, as_int, as_ints, check_type
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ids import RequestId
from attnmux.limits import MAX_STEP_TOKENS
from attnmux.metadata.batch import Batch, KVCacheParams
from attnmux.metadata.bidirectional import SpansByRow
from attnmux.metadata.capture import CapturedModel, Run, check_has_cache
from attnmux.metadata.metadata import AttentionMetadata

_DEFAULT_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_DEFAULT_TOKEN_SIZES = (*_DEFAULT_SIZES, *range(384, 1024, 128), *range(1024, 2048 + 1, 256))


class StepGraphs:
    """Captures a model for a few numbers of tokens, and pads each step to the next. A step may be any batch.

    Prompts, chunks, drafts and decode rows can come together. On a CPU nothing is captured, and the padded step runs
    eagerly.

    Args:
        metadata: Metadata with a cache. Each size gets graph metadata that is made from it.
        run: The model, as `run(graph_metadata, *inputs)`. It returns a tensor with one entry for each token, or None
            if it leaves its result in a buffer of its own.
        inputs: Examples of the inputs: tensors with one entry for each token. Only their dtypes and the shapes of
            their entries matter.
        token_sizes: The numbers of tokens to capture. By default they go up to 2,048, or to the metadata's limit.
        max_batch_size: The most rows in a step, by default the metadata's `max_num_requests`. A graph takes no more
            rows than it has tokens.
        per_row: Whether `run` returns one entry for each row instead, such as the logits at `last_token_indices`.

    Raises:
        InvalidInputError: An argument has the wrong type or is out of range, or the metadata has no cache.
    """

    def __init__(
        self,
        metadata: AttentionMetadata,
        run: Run,
        inputs: Iterable[torch.Tensor],
        token_sizes: Sequence[int] | None = None,
        *,
        max_batch_size: int | None = None,
        per_row: bool = False,
    ) -> None:
        check_has_cache(metadata, "StepGraphs")
        most_tokens = min(metadata.max_num_tokens, MAX_STEP_TOKENS)
        if token_sizes is None:
            token_sizes = [min(size, most_tokens) for size in _DEFAULT_TOKEN_SIZES]
        self.token_sizes = _read_sizes(token_sizes, "token_sizes", most_tokens)
        self.max_batch_size = metadata.max_num_requests
        if max_batch_size is not None:
            self.max_batch_size = as_int(max_batch_size, "max_batch_size", 1, metadata.max_num_requests)
        self._metadata = metadata
        self._per_row = bool(per_row)
        self._model = CapturedModel(metadata, run, inputs, self.token_sizes[-1], self._per_row)

    def fits(self, num_rows: int, num_tokens: int) -> bool:
        """Says whether a step is within `max_batch_size` and the largest of `token_sizes`.

        Args:
            num_rows: The rows of the step.
            num_tokens: The tokens in all of them.

        Raises:
            InvalidInputError: A number is negative, or is no integer.
        """
        size = max(as_int(num_rows, "num_rows"), as_int(num_tokens, "num_tokens"))
        return num_rows <= self.max_batch_size and size <= self.token_sizes[-1]

    def capture(self) -> None:
        """Captures all sizes now. Otherwise the first step captures the largest, and each step the one that it needs.

        Raises:
            UnsupportedError: A layer's backend cannot run any batch under a graph.
        """
        for size in reversed(self.token_sizes):
            self._capture(size)

    def step(
        self,
        request_ids: Sequence[RequestId] | None,
        seq_lens: IntsLike,
        *inputs: torch.Tensor,
        kv_cache_params: KVCacheParams | None = None,
        num_contexts: int | None = None,
        num_queries: int | None = None,
        prompt_lens: IntsLike | None = None,
        position_ids: Any = None,
        bidirectional_spans: SpansByRow | None = None,
    ) -> Any:
        """Runs one step. It takes pages and commits like `AttentionMetadata.step`, unless `kv_cache_params` is given.

        Once its size is captured it never waits for the GPU, whether the inputs are on the host or on the device.

        Args:
            request_ids: Each row's request. It may be None if `kv_cache_params` has block tables.
            seq_lens: Each row's new tokens.
            *inputs: The model's inputs for the real tokens, like the examples.
            kv_cache_params: The rows' cached tokens, and optionally the caller's own block tables, as for
                `AttentionMetadata.prepare`. With it, the step neither allocates nor commits.
            num_contexts: How many leading rows are prompts or chunks of them.
            num_queries: How many rows after those are questions about a Star context.
            prompt_lens: The whole length of each row's context, for Star and for sparse attention.
            position_ids: Positions for RoPE, as `[tokens]` or `[3, tokens]`.
            bidirectional_spans: For each row, `(start, end)` ranges of positions whose tokens see each other.

        Returns:
            A copy of the output for the real tokens, or with `per_row` the real rows. It is None if `run` gives None.

        Raises:
            InvalidInputError: The step doesn't fit, or an argument is wrong, or `kv_cache_params` is left out although
                the caller has been giving block tables of its own. Nothing has changed.
            OutOfPagesError: The pool is too full. Nothing has changed.
            UnsupportedError: A layer's backend cannot run any batch under a graph, or `kv_cache_params` is given for
                metadata that carries a `cross`.
        """
        lens = as_ints(seq_lens, "seq_lens", high=MAX_STEP_TOKENS)
        num_rows = len(lens)
        num_tokens = int(lens.sum())
        least_size = max(num_rows, num_tokens)  # A graph takes no more rows than tokens, and rows may be empty.
        if num_rows > self.max_batch_size or least_size > self.token_sizes[-1]:
            raise InvalidInputError(
                f"a step of {num_rows} rows and {num_tokens} tokens exceeds max_batch_size={self.max_batch_size} or "
                f"the largest of token_sizes, {self.token_sizes[-1]}"
            )
        self._model.check_step(inputs, num_rows, num_tokens, kv_cache_params)

        size = self.token_sizes[bisect_left(self.token_sizes, least_size)]
        self._capture(self.token_sizes[-1])  # The largest comes first, so that the others reuse its memory.
        self._capture(size)
        batch = Batch(
            seq_lens=lens,
            num_contexts=num_contexts,
            num_queries=num_queries,
            request_ids=request_ids,
            prompt_lens=prompt_lens,
            position_ids=position_ids,
            kv_cache_params=kv_cache_params,
            bidirectional_spans=bidirectional_spans,
        )
        return self._model.step(size, batch, inputs, num_rows if self._per_row else num_tokens)

    def _capture(self, size: int) -> None:
        if size not in self._model.graphs:
            num_rows = min(self.max_batch_size, size)
            self._model.add_graph(self._metadata.create_cuda_graph_metadata(num_rows, max_num_tokens=size))


class DecodeGraphs:
    """Captures a model's decode step for a few batch sizes, and pads each step to the next size.

    On a CPU nothing is captured, and the padded step runs eagerly.

    Args:
        metadata: Metadata with a cache. Each size gets graph metadata that is made from it.
        run: The model, as `run(graph_metadata, *inputs)`. It returns a tensor with one entry for each token.
        inputs: Examples of the inputs: tensors with one entry for each token. Only their dtypes and the shapes of
            their entries matter.
        batch_sizes: The numbers of rows to capture. By default they go up to 256, or to the metadata's limits.
        max_draft_tokens: Every row has this many tokens, and one more.

    Raises:
        InvalidInputError: An argument has the wrong type or is out of range, or the metadata has no cache.
    """

    def __init__(
        self,
        metadata: AttentionMetadata,
        run: Run,
        inputs: Iterable[torch.Tensor],
        batch_sizes: Sequence[int] | None = None,
        max_draft_tokens: int = 0,
    ) -> None:
        check_has_cache(metadata, "DecodeGraphs")
        self._tokens_per_row = 1 + as_int(max_draft_tokens, "max_draft_tokens", 0, metadata.max_num_tokens - 1)
        self.batch_sizes = _choose_sizes(metadata, batch_sizes, self._tokens_per_row)
        self._metadata = metadata
        self._model = CapturedModel(metadata, run, inputs, self.batch_sizes[-1] * self._tokens_per_row, per_row=False)

    def fits(self, num_rows: int) -> bool:
        """Says whether a step is within the largest of `batch_sizes`.

        Args:
            num_rows: The rows of the step.

        Raises:
            InvalidInputError: `num_rows` is negative, or is no integer.
        """
        return as_int(num_rows, "num_rows") <= self.batch_sizes[-1]

    def capture(self) -> None:
        """Captures all sizes now. Otherwise each is captured by the first step that needs it.

        Raises:
            UnsupportedError: A layer's backend cannot run under a graph.
        """
        for size in reversed(self.batch_sizes):  # The largest comes first, so that the others reuse its memory.
            self._capture(size)

    def step(
        self,
        request_ids: Sequence[RequestId] | None,
        *inputs: torch.Tensor,
        position_ids: Any = None,
        kv_cache_params: KVCacheParams | None = None,
    ) -> torch.Tensor:
        """Runs one step. It takes pages and commits like `AttentionMetadata.step`, unless `kv_cache_params` is given.

        Args:
            request_ids: Each row's request. It may be None if `kv_cache_params` has block tables.
            *inputs: The model's inputs for the real tokens, like the examples.
            position_ids: Positions for RoPE, as `[tokens]` or `[3, tokens]`.
            kv_cache_params: The rows' cached tokens, and optionally the caller's own block tables, as for
                `AttentionMetadata.prepare`. With it, the step neither allocates nor commits.

        Returns:
            A copy of the output for the real tokens.

        Raises:
            InvalidInputError: The step has too many rows, or an argument is wrong, or `kv_cache_params` is left out
                although the caller has been giving block tables of its own.
            OutOfPagesError: The pool is too full. Nothing has changed.
            UnsupportedError: `kv_cache_params` is given for metadata that carries a `cross`.
        """
        num_rows = _count_rows(request_ids, kv_cache_params)
        if num_rows > self.batch_sizes[-1]:
            raise InvalidInputError(
                f"a step of {num_rows} rows exceeds the largest of batch_sizes, {self.batch_sizes[-1]}"
            )
        num_tokens = num_rows * self._tokens_per_row
        self._model.check_step(inputs, num_rows, num_tokens, kv_cache_params)

        batch_size = self.batch_sizes[bisect_left(self.batch_sizes, num_rows)]
        self._capture(batch_size)
        batch = Batch(
            seq_lens=[self._tokens_per_row] * num_rows,
            request_ids=request_ids,
            position_ids=position_ids,
            kv_cache_params=kv_cache_params,
        )
        output: torch.Tensor = self._model.step(batch_size * self._tokens_per_row, batch, inputs, num_tokens)
        return output

    def _capture(self, batch_size: int) -> None:
        if batch_size * self._tokens_per_row not in self._model.graphs:
            self._model.add_graph(self._metadata.create_cuda_graph_metadata(batch_size, self._tokens_per_row - 1))


def _read_sizes(given: Sequence[int], name: str, high: int) -> list[int]:
    sizes: list[int] = sorted(set(as_ints(given, name, high=high).tolist()))
    if not sizes or sizes[0] == 0:
        raise InvalidInputError(f"{name} must be positive, and at least one; got {list(given)}")
    return sizes


def _choose_sizes(metadata: AttentionMetadata, batch_sizes: Sequence[int] | None, tokens_per_row: int) -> list[int]:
    if batch_sizes is None:
        most_rows = min(metadata.max_num_requests, metadata.max_num_tokens // tokens_per_row)
        batch_sizes = [min(size, most_rows) for size in _DEFAULT_SIZES]
    sizes = _read_sizes(batch_sizes, "batch_sizes", metadata.max_num_requests)
    if sizes[-1] * tokens_per_row > MAX_STEP_TOKENS:
        raise InvalidInputError(f"a step takes up to {MAX_STEP_TOKENS} tokens, got {sizes[-1]} x {tokens_per_row}")
    return sizes


def _count_rows(request_ids: Any, params: KVCacheParams | None) -> int:
    check_type(params, "kv_cache_params", KVCacheParams)
    if request_ids is None and params is not None:
        return len(as_ints(params.num_cached_tokens_per_seq, "num_cached_tokens_per_seq"))
    try:
        return len(request_ids)
    except TypeError:
        raise InvalidInputError(f"request_ids must be a list, got {request_ids!r:.80}") from None
