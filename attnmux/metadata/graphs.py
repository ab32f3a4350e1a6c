"""A model's decode step as CUDA graphs, one for each of a few batch sizes."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from attnmux.arrays import as_ints
from attnmux.device import allocate
from attnmux.errors import InvalidInputError
from attnmux.kvcache.ledger import RequestId
from attnmux.metadata.metadata import AttentionMetadata

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class DecodeGraphs:
    """Captures `run(graph_metadata, *inputs)`, which returns a tensor with one entry for each token.

    `inputs` are examples: tensors with one entry for each token, of which only the dtype and the entries' shape
    matter. On a CPU the padded step runs eagerly.
    """

    def __init__(
        self,
        metadata: AttentionMetadata,
        run: Callable[..., torch.Tensor],
        inputs: Sequence[torch.Tensor],
        batch_sizes: Sequence[int] | None = None,
        max_draft_tokens: int = 0,
    ) -> None:
        if metadata.kv_cache_manager is None:
            raise InvalidInputError("DecodeGraphs needs metadata with a kv_cache_manager")
        if batch_sizes is None:
            most = min(metadata.max_num_requests, metadata.max_num_tokens // (1 + max_draft_tokens))
            batch_sizes = [min(size, most) for size in _SIZES]
        self.batch_sizes: list[int] = sorted(
            set(as_ints(batch_sizes, "batch_sizes", high=metadata.max_num_requests).tolist())
        )
        if not self.batch_sizes or not self.batch_sizes[0]:
            raise InvalidInputError(f"batch_sizes must be positive, and at least one; got {list(batch_sizes)}")
        self._metadata, self._run, self._tokens_per_row = metadata, run, 1 + max_draft_tokens
        self._device = metadata.kv_cache_manager.device
        tokens = self.batch_sizes[-1] * self._tokens_per_row
        self._inputs = [allocate((tokens, *example.shape[1:]), example.dtype, self._device) for example in inputs]
        self._graphs: dict[int, tuple[AttentionMetadata, Callable[[], torch.Tensor]]] = {}
        self._pool: Any = None

    def fits(self, num_rows: int) -> bool:
        return num_rows <= self.batch_sizes[-1]

    def capture(self) -> None:
        """Captures all sizes now; otherwise each is captured by the first step that needs it."""
        for size in reversed(self.batch_sizes):  # the largest first, so that the others reuse its memory
            self._graph(size)

    def step(self, request_ids: Sequence[RequestId], *inputs: torch.Tensor, position_ids: Any = None) -> torch.Tensor:
        """Runs and commits one step, padded to the next size, and returns the real tokens' output."""
        count, tokens = len(request_ids), len(request_ids) * self._tokens_per_row
        if not self.fits(count):
            raise InvalidInputError(
                f"a step of {count} rows exceeds the largest of batch_sizes, {self.batch_sizes[-1]}"
            )
        expected = [((tokens, *buffer.shape[1:]), buffer.dtype) for buffer in self._inputs]
        if (got := [(tuple(given.shape), given.dtype) for given in inputs]) != expected:
            raise InvalidInputError(f"inputs must be {expected} for {count} rows, got {got}")
        metadata, replay = self._graph(self.batch_sizes[bisect_left(self.batch_sizes, count)])
        with torch.no_grad(), metadata.step(request_ids, [self._tokens_per_row] * count, position_ids=position_ids):
            for buffer, given in zip(self._inputs, inputs, strict=True):
                buffer[:tokens].copy_(given, non_blocking=given.is_cuda or not given.is_pinned())
            return replay()[:tokens].clone()

    @torch.no_grad()
    def _graph(self, size: int) -> tuple[AttentionMetadata, Callable[[], torch.Tensor]]:
        if size not in self._graphs:
            metadata = self._metadata.create_cuda_graph_metadata(size, self._tokens_per_row - 1)
            inputs = [buffer[: size * self._tokens_per_row] for buffer in self._inputs]

            def run() -> torch.Tensor:
                return self._run(metadata, *inputs)

            self._graphs[size] = metadata, self._record(run) if self._device.type == "cuda" else run
        return self._graphs[size]

    def _record(self, run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        run()  # plans and compiles, on padding alone
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # collecting some other graph in mid-capture would invalidate this one
        try:
            with torch.cuda.device(self._device), torch.cuda.graph(graph, self._pool, _capture_stream(self._device)):
                output = run()
        finally:
            if collecting:
                gc.enable()
        self._pool = graph.pool()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Torch's default is one stream for the process, on whichever device captured first."""
    return torch.cuda.Stream(device)
