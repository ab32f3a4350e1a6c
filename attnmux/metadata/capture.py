"""What `DecodeGraphs` and `StepGraphs` share: a model's input buffers, and its graph for each size."""

import gc
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch

from attnmux.arrays import check_type
from attnmux.device import allocate
from attnmux.errors import InvalidInputError, UnsupportedError
from attnmux.kvcache.config import CacheType
from attnmux.kvcache.views import RequestTables
from attnmux.metadata.batch import Batch, KVCacheParams
from attnmux.metadata.block import StepBlock
from attnmux.metadata.cross import no_new_keys
from attnmux.metadata.metadata import AttentionMetadata, cross_core
from attnmux.metadata.stamps import Write
from attnmux.metadata.transaction import StepTransaction
from attnmux.metadata.writes import check_reads

Run = Callable[..., torch.Tensor | None]

_NOT_THE_GRAPHS = "a graph's `run` must use the metadata that is its first argument, and no other"


class Graph:
    """The model at one size. It knows which layer calls it has captured, and reports them at each replay."""

    def __init__(self, metadata: AttentionMetadata, run: Run, inputs: list[torch.Tensor], num_outputs: int) -> None:
        self.metadata = metadata
        self._run = run
        self._inputs = inputs
        self._num_outputs = num_outputs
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

    def replay(self) -> torch.Tensor | None:
        """Runs the loaded step, and returns the padded output."""
        if self._graph is None:
            return self._call_model()
        step = self.metadata.core.latest_step()
        if isinstance(step.tables, RequestTables):
            check_reads(step.tables.reused_prefixes(step.rows.cached), self._writes)
        self._graph.replay()
        if self._reports:
            for write in self._writes:
                self._log.note_write(*write)
        return self._output

    def _call_model(self) -> torch.Tensor | None:
        output = self._run(self.metadata, *self._inputs)
        if output is None and self.metadata.core.any_batch:
            return None
        if not isinstance(output, torch.Tensor) or output.ndim == 0:
            raise InvalidInputError(f"run must return a tensor with one entry for each token, got {output!r:.80}")
        if self.metadata.core.any_batch and len(output) != self._num_outputs:
            raise InvalidInputError(
                f"run must return {self._num_outputs} entries for a graph of {self.metadata.max_num_tokens} tokens and "
                f"{self.metadata.max_num_requests} rows, got {len(output)}; `per_row` says which of the two it follows"
            )
        return output


class CapturedModel:
    """A model's graphs by their number of tokens. They share the input buffers and their memory.

    Args:
        metadata: The metadata that each graph's own is made from.
        run: The model.
        inputs: Examples of its inputs.
        most_tokens: The tokens of the largest graph.
        per_row: Whether the model's output has an entry for each row, and not for each token.
    """

    def __init__(
        self, metadata: AttentionMetadata, run: Run, inputs: Iterable[torch.Tensor], most_tokens: int, per_row: bool
    ) -> None:
        if not callable(run):
            raise InvalidInputError(f"run must be a function of the metadata and the inputs, got {run!r:.80}")
        if isinstance(inputs, torch.Tensor) or not isinstance(inputs, Iterable):
            raise InvalidInputError(f"inputs must be a list of tensors, got a {type(inputs).__name__}")
        inputs = list(inputs)
        _check_tensors(inputs)
        self.graphs: dict[int, Graph] = {}
        self._metadata = metadata
        self._run = partial(_run_without, metadata, run)
        self._per_row = per_row
        self._device = metadata.core.resources.device
        self._inputs = [allocate((most_tokens, *each.shape[1:]), each.dtype, self._device) for each in inputs]
        self._memory_pool: Any = None  # Torch's handle for the memory that all the sizes share.
        self._had_given_tables = False

    def add_graph(self, metadata: AttentionMetadata) -> None:
        """Captures the model on this graph metadata. A CPU has nothing to capture."""
        num_tokens = metadata.max_num_tokens
        num_outputs = metadata.max_num_requests if self._per_row else num_tokens
        graph = Graph(metadata, self._run, [buffer[:num_tokens] for buffer in self._inputs], num_outputs)
        if self._device.type == "cuda":
            self._memory_pool = graph.capture(self._device, self._memory_pool)
        self.graphs[num_tokens] = graph

    def check_step(
        self, inputs: Sequence[torch.Tensor], num_rows: int, num_tokens: int, params: KVCacheParams | None
    ) -> None:
        """Raises what can be known of a step before its graph is captured."""
        _check_tensors(inputs)
        expected = [((num_tokens, *buffer.shape[1:]), buffer.dtype) for buffer in self._inputs]
        got = [(tuple(given.shape), given.dtype) for given in inputs]
        if got != expected:
            raise InvalidInputError(f"inputs must be {expected} for {num_rows} rows, got {got}")
        check_type(params, "kv_cache_params", KVCacheParams)
        if params is None:
            self._check_manager_owns_pages()
        elif self._metadata.cross not in (None, self._metadata):
            raise UnsupportedError("kv_cache_params cannot describe metadata.cross too; capture such a graph by hand")

    def step(self, size: int, batch: Batch, inputs: Sequence[torch.Tensor], num_outputs: int) -> Any:
        """Replays the graph of `size` tokens, and returns a copy of its first outputs, or None if it has none."""
        graph = self.graphs[size]
        metadata = graph.metadata
        if batch.kv_cache_params is None:
            with StepBlock(metadata, StepTransaction(metadata.core, cross_core(metadata)), batch):
                return self._replay(graph, inputs, num_outputs)
        manager = metadata.kv_cache_manager
        if manager is not None and manager.cache_type == CacheType.CROSS:
            batch = batch._replace(seq_lens_kv=no_new_keys(batch.seq_lens))
        metadata.core.assign_all(batch)
        metadata.prepare()
        self._had_given_tables |= metadata.core.had_given_tables
        return self._replay(graph, inputs, num_outputs)

    def _check_manager_owns_pages(self) -> None:
        """The manager doesn't know which pages the caller has handed out, so it would hand them out again."""
        cross = self._metadata.cross
        if self._had_given_tables or _uses_given_tables(self._metadata) or (cross and _uses_given_tables(cross)):
            raise InvalidInputError(
                "this metadata uses the caller's own block_ids_per_seq, so the manager must not allocate for it: "
                "pass kv_cache_params=KVCacheParams(True, num_cached_tokens_per_seq, block_ids_per_seq) to step"
            )

    @torch.no_grad()
    def _replay(self, graph: Graph, inputs: Sequence[torch.Tensor], num_outputs: int) -> torch.Tensor | None:
        # The input buffers and the graphs' memory are shared, so a step that was loaded aside joins the cache's order.
        graph.metadata.core.resources.streams.enter()
        for buffer, given in zip(self._inputs, inputs, strict=True):
            source = given
            if buffer.is_cuda and given.is_cpu:
                # The caller may change its tensor as soon as this returns, and a copy from pageable memory may wait.
                source = torch.empty(given.shape, dtype=given.dtype, device="cpu", pin_memory=True).copy_(given)
            buffer[: len(given)].copy_(source, non_blocking=buffer.is_cuda)
        output = graph.replay()
        if output is None:
            return None
        return output[:num_outputs].clone()


def check_has_cache(metadata: object, owner: str) -> None:
    """Raises InvalidInputError unless this is metadata that graphs can be made from."""
    if not isinstance(metadata, AttentionMetadata) or metadata.kv_cache_manager is None:
        raise InvalidInputError(f"{owner} needs metadata with a kv_cache_manager")


def _run_without(origin: AttentionMetadata, run: Run, *arguments: object) -> torch.Tensor | None:
    """A model that still used the metadata that its graphs come from would run that one's last step, on its pages."""
    call = partial(run, *arguments)
    cross = cross_core(origin)
    if cross is not None:
        call = partial(cross.call_unprepared, _NOT_THE_GRAPHS, call)
    return origin.core.call_unprepared(_NOT_THE_GRAPHS, call)


def _check_tensors(inputs: Sequence[object]) -> None:
    for index, given in enumerate(inputs):
        if not isinstance(given, torch.Tensor):
            raise InvalidInputError(f"inputs[{index}] must be a tensor, got a {type(given).__name__}")


def _uses_given_tables(metadata: AttentionMetadata) -> bool:
    """Whether the metadata carries the caller's own block tables, or has been prepared with any."""
    params = metadata.core.assigned.kv_cache_params
    carries_tables = isinstance(params, KVCacheParams) and params.block_ids_per_seq is not None
    return carries_tables or metadata.core.had_given_tables


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch's default is one stream for the process, on whichever device captured first."""
    return torch.cuda.Stream(device)
