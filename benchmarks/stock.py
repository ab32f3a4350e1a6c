"""FlashInfer wired by hand: what attnmux is compared with."""

from collections.abc import Callable
from functools import cache
from typing import Any

import flashinfer
import numpy as np
import torch

from benchmarks.case import Case, Run


@cache
def workspace() -> torch.Tensor:
    return torch.zeros(2**29, dtype=torch.uint8, device="cuda")


def ints(values: Any) -> torch.Tensor:
    return torch.from_numpy(np.asarray(values).astype(np.int32))


def offsets(lengths: Any) -> torch.Tensor:
    return ints(np.concatenate([[0], np.cumsum(lengths)]))


def pages_of(case: Case, rows: slice) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Offsets on the host, pages on the device, and last pages' lengths on the host."""
    tables, last = case.tables[rows], (case.totals[rows] - 1) % case.workload.page_size + 1
    return offsets([len(table) for table in tables]), ints(np.concatenate(tables)).cuda(), ints(last)


def appender(case: Case) -> Callable[[int], None]:
    """The cache write of one layer. Keys and values for an FP8 cache are converted beforehand, for free."""
    k, v = case.stored(case.k), case.stored(case.v)
    indptr, pages, last = (x.cuda() for x in pages_of(case, slice(None)))
    rows = ints(np.repeat(np.arange(len(case.new)), case.new)).cuda()
    positions = ints(np.concatenate([np.arange(total - new, total) for new, total in case.workload.rows])).cuda()
    pools = list(zip(case.k_pools, case.v_pools, strict=True))
    return lambda i: flashinfer.append_paged_kv_cache(k, v, rows, positions, pools[i], pages, indptr, last)


def planner(case: Case, kernel: str, rows: slice) -> tuple[Any, Callable[[], None]]:
    """A wrapper for these rows, and the call that plans it."""
    w, pages = case.workload, pages_of(case, rows)
    shape, types = (w.heads, w.kv_heads, w.head_dim), {"q_data_type": torch.bfloat16, "kv_data_type": w.kv_dtype}
    if kernel == "tensor-core decode":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), "NHD", use_tensor_cores=True)
        return wrapper, lambda: wrapper.plan(*pages, *shape, w.page_size, **types)
    queries = offsets(case.new[rows])
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "NHD", backend=kernel)
    return wrapper, lambda: wrapper.plan(queries, *pages, *shape, w.page_size, causal=True, **types)


def wired(case: Case, parts: list[tuple[str, slice]]) -> Run:
    append, launches, starts = appender(case), [], offsets(case.new).tolist()
    for kernel, rows in parts:
        if rows.start < rows.stop:
            wrapper, plan = planner(case, kernel, rows)
            plan()
            tokens = slice(starts[rows.start], starts[rows.stop])
            launches.append((wrapper, tokens, case.q[tokens]))
    torch.cuda.synchronize()

    def layer(i: int) -> torch.Tensor:
        append(i)
        out = torch.empty_like(case.q)
        for wrapper, tokens, q in launches:
            wrapper.run(q, (case.k_pools[i], case.v_pools[i]), out=out if len(launches) == 1 else out[tokens])
        return out

    return lambda: [layer(i) for i in range(case.num_layers)]


def stock(case: Case) -> Run:
    """As engines call it: paged prefill with `backend="auto"` for rows of several tokens, and tensor-core decode."""
    split = int((case.new > 1).sum())
    return wired(case, [("auto", slice(0, split)), ("tensor-core decode", slice(split, len(case.new)))])
