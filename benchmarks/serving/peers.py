"""FlashAttention-3 (FA3) and stock FlashInfer, driven as vLLM and SGLang drive them.

Decode steps replay CUDA graphs. Steps with a prompt run eagerly, and plan once for all layers. Both peers store keys
and values with attnmux's kernel, which skips padding.
"""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from attnmux.arrays import Ints, ceil_div, indptr, ranges
from attnmux.device import upload
from attnmux.ops.write import appender
from benchmarks import fa3
from benchmarks.serving.engine import DECODE_SIZES, Engine, Model
from benchmarks.serving.paging import MAX_PAGES, Batch, Pages
from benchmarks.serving.trace import MAX_LENGTH, MAX_ROWS, MAX_STEP_TOKENS, PAGE_SIZE, Arrival, Step
from benchmarks.timing import capture

Attend = Callable[[torch.Tensor, torch.Tensor], object]  # one layer's attention, given its key pool and value pool


class Peer(Engine):
    """The block manager, the cache write and the graphs. A subclass brings the attention."""

    def __init__(self, model: Model, max_tokens: int) -> None:
        self.model = model
        self.pages = Pages(model, max_tokens)
        qkv = model.projections().unflatten(1, (-1, model.head_dim))
        q, self._k, self._v = qkv.split([model.heads, model.kv_heads, model.kv_heads], 1)
        self.q = q.contiguous()
        self.out = torch.zeros_like(self.q)
        self._slots = torch.zeros(MAX_STEP_TOKENS, dtype=torch.int64, device=model.device)
        self._pools = [tuple(layer) for layer in self.pages.pools]
        self._writers = [appender(k_pool, v_pool, 1.0, 1.0) for k_pool, v_pool in self._pools]
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    @abstractmethod
    def plan(self, batch: Batch, num_prompts: int) -> None:
        """Sends a step to the device. A step without prompts has been padded to one of `DECODE_SIZES`."""

    @abstractmethod
    def attention(self, batch: Batch, num_prompts: int) -> Attend:
        """The call for each layer of the planned step. It reads `q` and fills `out`."""

    def capture(self) -> None:
        nothing = np.zeros(0, np.int64)
        for size in reversed(DECODE_SIZES):
            batch = Batch(nothing, nothing, nothing, nothing).padded(size)
            self._load(batch, 0)
            self._graphs[size] = capture(lambda batch=batch: self._run_layers(batch, 0))

    def admit(self, arrival: Arrival) -> None:
        self.pages.admit(arrival)

    def fork(self, parent: int, child: int) -> None:
        self.pages.fork(parent, child)

    def free(self, request_id: int) -> None:
        self.pages.free(request_id)

    def run(self, step: Step) -> torch.Tensor:
        batch = self.pages.extend(step)
        if step.num_prompts:
            self._load(batch, step.num_prompts)
            self._run_layers(batch, step.num_prompts)
        else:
            size = DECODE_SIZES[bisect_left(DECODE_SIZES, len(step.ids))]
            self._load(batch.padded(size), 0)
            self._graphs[size].replay()
        return self.out[: len(batch.slots)]

    def _load(self, batch: Batch, num_prompts: int) -> None:
        self._slots[: len(batch.slots)].copy_(_pinned(batch.slots, np.int64), non_blocking=True)
        self.plan(batch, num_prompts)

    def _run_layers(self, batch: Batch, num_prompts: int) -> None:
        attend = self.attention(batch, num_prompts)
        k, v, slots = (tensor[: len(batch.slots)] for tensor in (self._k, self._v, self._slots))
        for write, pools in zip(self._writers, self._pools, strict=True):
            write(k, v, slots)
            attend(*pools)


class FlashAttention3(Peer):
    """One call for the whole batch. The block table is mirrored on the device, and each step gathers its rows.

    Args:
        splits: The most pieces into which a small batch's rows are cut. With 0 the library chooses.
    """

    def __init__(self, model: Model, max_tokens: int, splits: int) -> None:
        super().__init__(model, max_tokens)
        self._splits = splits
        self._table = upload(self.pages.table, model.device)
        self._step_table = torch.zeros_like(self._table[:MAX_ROWS])
        self._query_starts = torch.zeros(MAX_ROWS + 1, dtype=torch.int32, device=model.device)
        self._totals = torch.zeros_like(self._query_starts)
        self.capture()

    def plan(self, batch: Batch, num_prompts: int) -> None:
        device = self.model.device
        if self.pages.changed:
            entries = np.unique(np.concatenate(self.pages.changed))
            self._table.view(-1)[upload(entries, device)] = upload(self.pages.table.reshape(-1)[entries], device)
            self.pages.changed.clear()
        rows = len(batch.new)
        torch.index_select(self._table, 0, upload(batch.table_rows, device), out=self._step_table[:rows])
        self._query_starts[: rows + 1].copy_(_pinned(indptr(batch.new)), non_blocking=True)
        self._totals[:rows].copy_(_pinned(batch.totals), non_blocking=True)

    def attention(self, batch: Batch, num_prompts: int) -> Attend:
        rows = len(batch.new)
        tokens = len(batch.slots)
        longest = int(batch.totals.max())
        if not num_prompts:  # A graph must suit any lengths. Its schedule is made on the device, at each replay.
            longest = MAX_LENGTH
        attend = fa3.scheduled(
            self.q[:tokens],
            kv_heads=self.model.kv_heads,
            page_size=PAGE_SIZE,
            page_table=self._step_table[:rows],
            cu_seqlens_q=self._query_starts[: rows + 1],
            seqused_k=self._totals[:rows],
            max_seqlen_q=int(batch.new.max()),
            max_seqlen_k=longest,
            num_splits=self._splits if tokens <= fa3.MOST_TOKENS_TO_SPLIT else 0,
        )
        return partial(attend, out=self.out[:tokens])


class Stock(Peer):
    """The paged prefill wrapper for prompts, and the tensor-core decode wrapper, with one for each graph."""

    def __init__(self, model: Model, max_tokens: int) -> None:
        import flashinfer

        from benchmarks.stock import workspace

        def ints(count: int) -> torch.Tensor:
            return torch.zeros(count, dtype=torch.int32, device=model.device)

        def decode_wrapper(**options: Any) -> Any:
            return flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), "NHD", use_tensor_cores=True, **options)

        super().__init__(model, max_tokens)
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD", backend="auto")
        self._decode = decode_wrapper()
        page_list = ints(MAX_ROWS * MAX_PAGES)
        self._graph_wrappers = {
            size: decode_wrapper(
                use_cuda_graph=True,
                paged_kv_indptr_buffer=ints(size + 1),
                paged_kv_indices_buffer=page_list,
                paged_kv_last_page_len_buffer=ints(size),
            )
            for size in DECODE_SIZES
        }
        self._planned = torch.cuda.Event()
        self.capture()

    def plan(self, batch: Batch, num_prompts: int) -> None:
        model = self.model
        shape = (model.heads, model.kv_heads, model.head_dim, PAGE_SIZE)
        self.pages.changed.clear()
        self._planned.synchronize()  # The decode wrapper would overwrite a pinned plan that is still being copied.
        if num_prompts:
            queries = _pinned(indptr(batch.new[:num_prompts]))
            lists = self._page_lists(batch, slice(num_prompts))
            self._prefill.plan(queries, *lists, *shape, causal=True, q_data_type=model.dtype)
        if num_prompts < len(batch.new):
            lists = self._page_lists(batch, slice(num_prompts, None))
            self._decode_wrapper(batch, num_prompts).plan(*lists, *shape, q_data_type=model.dtype)
        self._planned.record()

    def attention(self, batch: Batch, num_prompts: int) -> Attend:
        first_decode = int(batch.new[:num_prompts].sum())
        parts = [
            (self._prefill, slice(0, first_decode)),
            (self._decode_wrapper(batch, num_prompts), slice(first_decode, len(batch.slots))),
        ]
        launches = [(wrapper, self.q[part], self.out[part]) for wrapper, part in parts if part.start < part.stop]
        return lambda *pools: [wrapper.run(q, pools, out=out) for wrapper, q, out in launches]

    def _decode_wrapper(self, batch: Batch, num_prompts: int) -> Any:
        if num_prompts:
            return self._decode
        return self._graph_wrappers[len(batch.new)]

    def _page_lists(self, batch: Batch, rows: slice) -> tuple[torch.Tensor, ...]:
        """Offsets on the host, pages on the device, and last pages' lengths on the host, as `plan` wants them."""
        totals = batch.totals[rows]
        counts = ceil_div(totals, PAGE_SIZE)
        pages = self.pages.table.reshape(-1)[ranges(batch.table_rows[rows] * MAX_PAGES, counts)]
        return _pinned(indptr(counts)), upload(pages, self.model.device), _pinned((totals - 1) % PAGE_SIZE + 1)


def _pinned(values: Ints, dtype: type = np.int32) -> torch.Tensor:
    return torch.from_numpy(values.astype(dtype)).pin_memory()
