"""A model's decode step as CUDA graphs, one for each of a few batch sizes."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch

from attnmux.arrays import as_int, as_ints
from attnmux.device import allocate
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.views import RequestTables
from attnmux.limits import MAX_STEP_TOKENS
from attnmux.metadata.batch import KVCacheParams
from attnmux.metadata.metadata import AttentionMetadata
from attnmux.metadata.stamps import Write
from attnmux.metadata.writes import check_reads

_DEFAULT_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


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
        run: Callable[..., torch.Tensor],
        inputs: Iterable[torch.Tensor],
        batch_sizes: Sequence[int] | None = None,
        max_draft_tokens: int = 0,
    ) -> None:
        if not isinstance(metadata, AttentionMetadata) or metadata.kv_cache_manager is None:
            raise InvalidInputError("DecodeGraphs needs metadata with a kv_cache_manager")
        if not callable(run):
            raise InvalidInputError(f"run must be a function of the metadata and the inputs, got {run!r:.80}")
        if isinstance(inputs, torch.Tensor) or not isinstance(inputs, Iterable):
            raise InvalidInputError(f"inputs must be a list of tensors, got a {type(inputs).__name__}")
        inputs = list(inputs)
        _check_tensors(inputs)
        self._tokens_per_row = 1 + as_int(max_draft_tokens, "max_draft_tokens", 0, metadata.max_num_tokens - 1)
        self.batch_sizes = _choose_sizes(metadata, batch_sizes, self._tokens_per_row)
        self._metadata = metadata
        self._run = run
        self._device = metadata.kv_cache_manager.device
        self._is_cross = metadata.kv_cache_manager.cache_type == CacheType.CROSS
        most_tokens = self.batch_sizes[-1] * self._tokens_per_row
        self._inputs = [allocate((most_tokens, *each.shape[1:]), each.dtype, self._device) for each in inputs]
        self._graphs: dict[int, _Graph] = {}
        self._memory_pool: Any = None  # Torch's handle for the memory that all the sizes share.
        self._had_given_tables = False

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
            self._graph(size)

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
        self._check_inputs(inputs, num_rows)
        if kv_cache_params is None:
            self._check_manager_owns_pages()
        elif self._metadata.cross not in (None, self._metadata):
            raise UnsupportedError("kv_cache_params cannot describe metadata.cross too; capture such a graph by hand")

        graph = self._graph(self.batch_sizes[bisect_left(self.batch_sizes, num_rows)])
        seq_lens = [self._tokens_per_row] * num_rows
        if kv_cache_params is None:
            with graph.metadata.step(request_ids, seq_lens, position_ids=position_ids):
                return self._replay(graph, inputs, num_rows)
        graph.metadata.request_ids = request_ids
        graph.metadata.seq_lens = seq_lens
        graph.metadata.seq_lens_kv = [0] * num_rows if self._is_cross else None
        graph.metadata.position_ids = position_ids
        graph.metadata.kv_cache_params = kv_cache_params
        graph.metadata.prepare()
        self._had_given_tables |= graph.metadata.core.had_given_tables
        return self._replay(graph, inputs, num_rows)

    def _check_inputs(self, inputs: Sequence[torch.Tensor], num_rows: int) -> None:
        _check_tensors(inputs)
        num_tokens = num_rows * self._tokens_per_row
        expected = [((num_tokens, *buffer.shape[1:]), buffer.dtype) for buffer in self._inputs]
        got = [(tuple(given.shape), given.dtype) for given in inputs]
        if got != expected:
            raise InvalidInputError(f"inputs must be {expected} for {num_rows} rows, got {got}")

    def _check_manager_owns_pages(self) -> None:
        """The manager doesn't know which pages the caller has handed out, so it would hand them out again."""
        cross = self._metadata.cross
        if self._had_given_tables or _uses_given_tables(self._metadata) or (cross and _uses_given_tables(cross)):
            raise InvalidInputError(
                "this metadata uses the caller's own block_ids_per_seq, so the manager must not allocate for it: "
                "pass kv_cache_params=KVCacheParams(True, num_cached_tokens_per_seq, block_ids_per_seq) to step"
            )

    @torch.no_grad()
    def _replay(self, graph: "_Graph", inputs: Sequence[torch.Tensor], num_rows: int) -> torch.Tensor:
        num_tokens = num_rows * self._tokens_per_row
        for buffer, given in zip(self._inputs, inputs, strict=True):
            # The caller may change a pinned tensor as soon as this returns, so that copy must be waited for.
            buffer[:num_tokens].copy_(given, non_blocking=given.is_cuda or not given.is_pinned())
        return graph.replay()[:num_tokens].clone()

    def _graph(self, size: int) -> "_Graph":
        if size not in self._graphs:
            metadata = self._metadata.create_cuda_graph_metadata(size, self._tokens_per_row - 1)
            inputs = [buffer[: metadata.max_num_tokens] for buffer in self._inputs]
            graph = _Graph(metadata, self._run, inputs)
            if self._device.type == "cuda":
                self._memory_pool = graph.capture(self._device, self._memory_pool)
            self._graphs[size] = graph
        return self._graphs[size]


class _Graph:
    """The model at one batch size. It knows which layer calls it has captured, and reports them at each replay."""

    def __init__(self, metadata: AttentionMetadata, run: Callable[..., torch.Tensor], inputs: list[torch.Tensor]):
        self.metadata = metadata
        self._run = run
        self._inputs = inputs
        self._log = metadata.core.resources.log
        self._reports = self._log.stamps is not None  # Only a prefix cache asks which layers ran.
        self._log.stamps = None  # The host knows of each replay, so the device need not bear witness.
        self._graph: torch.cuda.CUDAGraph | None = None
        self._writes: list[Write] = []

    @torch.no_grad()
    def capture(self, device: torch.device, memory_pool: Any) -> Any:
        """Captures the model, and returns the memory pool for the next graph to share."""
        self._call_model()  # This plans and compiles, on padding alone.
        self._log.start_step()
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        try:
            gc.disable()  # Collecting some other graph in mid-capture would invalidate this one.
            with torch.cuda.device(device), torch.cuda.graph(graph, memory_pool, _capture_stream(device)):
                self._output = self._call_model()
        finally:
            if was_collecting:
                gc.enable()
        self._writes = self._log.writes()
        self._graph = graph
        return graph.pool()

    def replay(self) -> torch.Tensor:
        """Runs the loaded step, and returns the padded output."""
        if self._graph is None:
            return self._call_model()
        if not self._reports:
            self._graph.replay()
            return self._output
        step = self.metadata.core.latest_step()
        if isinstance(step.tables, RequestTables):
            check_reads(step.tables.reused_prefixes(step.rows.cached), self._writes)
        self._graph.replay()
        for write in self._writes:
            self._log.note_write(*write)
        return self._output

    def _call_model(self) -> torch.Tensor:
        output = self._run(self.metadata, *self._inputs)
        if not isinstance(output, torch.Tensor) or output.ndim == 0:
            raise InvalidInputError(f"run must return a tensor with one entry for each token, got {output!r:.80}")
        return output


def _choose_sizes(metadata: AttentionMetadata, batch_sizes: Sequence[int] | None, tokens_per_row: int) -> list[int]:
    if batch_sizes is None:
        most_rows = min(metadata.max_num_requests, metadata.max_num_tokens // tokens_per_row)
        batch_sizes = [min(size, most_rows) for size in _DEFAULT_SIZES]
    sizes: list[int] = sorted(set(as_ints(batch_sizes, "batch_sizes", high=metadata.max_num_requests).tolist()))
    if not sizes or sizes[0] == 0:
        raise InvalidInputError(f"batch_sizes must be positive, and at least one; got {list(batch_sizes)}")
    if sizes[-1] * tokens_per_row > MAX_STEP_TOKENS:
        raise InvalidInputError(f"a step takes up to {MAX_STEP_TOKENS} tokens, got {sizes[-1]} x {tokens_per_row}")
    return sizes


def _check_tensors(inputs: Sequence[object]) -> None:
    for index, given in enumerate(inputs):
        if not isinstance(given, torch.Tensor):
            raise InvalidInputError(f"inputs[{index}] must be a tensor, got a {type(given).__name__}")


def _count_rows(request_ids: Any, params: KVCacheParams | None) -> int:
    if params is not None and not isinstance(params, KVCacheParams):
        raise InvalidInputError(f"kv_cache_params must be a KVCacheParams, got {params!r:.80}")
    if request_ids is None and params is not None:
        return len(as_ints(params.num_cached_tokens_per_seq, "num_cached_tokens_per_seq"))
    try:
        return len(request_ids)
    except TypeError:
        raise InvalidInputError(f"request_ids must be a list, got {request_ids!r:.80}") from None


def _uses_given_tables(metadata: AttentionMetadata) -> bool:
    """Whether the metadata carries the caller's own block tables, or has been prepared with any."""
    params = metadata.core.assigned.kv_cache_params
    carries_tables = isinstance(params, KVCacheParams) and params.block_ids_per_seq is not None
    return carries_tables or metadata.core.had_given_tables


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch's default is one stream for the process, on whichever device captured first."""
    return torch.cuda.Stream(device)
