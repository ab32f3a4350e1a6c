"""Compiles the kernels that choose pages and keys for an H100, without one, and prints their shared memory."""

import json
from unittest.mock import patch

import torch
import triton

from attnmux.ops.kernels import indexer, selection
from attnmux.ops.selection import Candidates
from tests.ops.compile_kernels import H100


def launch_all(heads, kv_heads, size, dtype, pool_dtype):
    q = torch.zeros(4, heads, size, dtype=dtype)
    pool = torch.zeros(8, 16, kv_heads, size).to(pool_dtype)
    summaries = torch.zeros(8, kv_heads, size, dtype=dtype)
    integers = torch.zeros(4, dtype=torch.int32)
    out = torch.zeros(4, kv_heads, 16, dtype=torch.int32)
    tally = torch.zeros(2, dtype=torch.int64)
    candidates = Candidates(*[integers] * 7)
    selection.update_summaries(pool, summaries, integers.long())
    selection.top_pages(out, q, summaries, integers, candidates, 0.1, 8192, tally)
    selection.pages_above(out, q, summaries, integers, candidates, 0.1, -1.0, tally)
    indexer.top_keys(out[:, 0], q, q[:, :, 0].float(), pool[:, :, 0].to(dtype), integers, integers, integers, 8192)


def main():
    run = triton.JITFunction.run
    shared_bytes = {}

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        shared_bytes[compiled.name] = max(compiled.metadata.shared, shared_bytes.get(compiled.name, 0))

    triton.runtime.driver.set_active(H100)
    with patch.object(triton.JITFunction, "run", compile_only):
        launch_all(32, 8, 128, torch.bfloat16, torch.float8_e4m3fn)
        launch_all(32, 4, 512, torch.bfloat16, torch.bfloat16)
        launch_all(3, 3, 40, torch.float32, torch.int8)
    print(json.dumps(shared_bytes))


if __name__ == "__main__":
    main()
