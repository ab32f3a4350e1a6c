"""What a step and a forward cost on the host."""

from collections.abc import Callable

import torch

import attnmux
from benchmarks import stock
from benchmarks.case import Case
from benchmarks.timing import host_times
from benchmarks.workloads import WORKLOADS, Workload, even

ROWS = 256


def decode_step(backend: str, length: int, graph: bool = False) -> Callable[[], None]:
    """A steady decode step with one plan. Rows differ by a few tokens, so that some need a page in every step."""
    config = attnmux.KvCacheConfig(max_tokens=ROWS * (length + 512))
    shape = {"num_layers": 1, "num_kv_heads": 8, "head_dim": 128, "tokens_per_block": 16, "dtype": torch.bfloat16}
    cache = attnmux.KVCacheManager(config, attnmux.CacheType.SELF, **shape)
    ids, lens = list(range(ROWS)), [1] * ROWS
    cache.add_dummy_requests(ids, [length + i % 16 for i in ids])
    metadata = attnmux.AttentionMetadata(max_num_requests=ROWS, max_num_tokens=ROWS, kv_cache_manager=cache)
    metadata = metadata.create_cuda_graph_metadata(ROWS) if graph else metadata
    qkv = torch.randn(ROWS, 48 * 128, dtype=torch.bfloat16, device="cuda")
    with metadata.step(ids, lens):
        attnmux.create_attention(backend, 0, 32, 128, 8)(qkv, None, None, metadata)

    def step() -> None:
        with metadata.step(ids, lens):
            pass

    return step


def time_steps(backend: str) -> dict[str, float]:
    _, plan = stock.planner(Case(Workload("", even(ROWS, 1, 4096))), "tensor-core decode", slice(0, ROWS))
    return host_times(
        {
            "stock plan": plan,
            "step, 4,096": decode_step(backend, 4096),
            "step, 32,768": decode_step(backend, 32768),
            "graph step, 4,096": decode_step(backend, 4096, graph=True),
        }
    )


def time_forward(name: str, backends: list[str]) -> dict[str, float]:
    case = Case(WORKLOADS[name])
    runs = {"stock": stock.stock(case)} | {backend: case.ours(backend) for backend in backends}
    return {name: time / case.num_layers for name, time in host_times(dict(runs), 6, 4).items()}
