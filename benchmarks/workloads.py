"""The batches that the benchmarks time."""

from dataclasses import dataclass

import numpy as np
import torch

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Workload:
    name: str
    rows: tuple[tuple[int, int], ...]  # new tokens and total length; rows of several tokens come first
    kv_dtype: torch.dtype = torch.bfloat16
    shared: int = 0  # leading tokens that all rows have on the same pages
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    window: int | None = None
    sinks: bool = False

    @property
    def bytes_read(self) -> int:
        tokens = sum(min(total, self.window or total) for _, total in self.rows) - self.shared * (len(self.rows) - 1)
        return 2 * tokens * self.kv_heads * self.head_dim * self.kv_dtype.itemsize

    @property
    def flops(self) -> int:
        pairs = sum(new * min(2 * total - new + 1, 2 * (self.window or total)) // 2 for new, total in self.rows)
        return 4 * pairs * self.heads * self.head_dim


def even(count: int, new: int, total: int) -> tuple[tuple[int, int], ...]:
    return ((new, total),) * count


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode-1x1k", even(1, 1, 1024)),
        Workload("decode-1x32k", even(1, 1, 32768)),
        Workload("decode-16x2k", even(16, 1, 2048)),
        Workload("decode-64x4k", even(64, 1, 4096)),
        Workload("decode-256x1k", even(256, 1, 1024)),
        Workload("decode-skewed", even(1, 1, 65536) + even(63, 1, 512)),
        Workload("decode-shared", even(64, 1, 8448), shared=8192),
        Workload("decode-fp8-16x2k", even(16, 1, 2048), FP8),
        Workload("decode-fp8-64x4k", even(64, 1, 4096), FP8),
        Workload("verify", even(32, 4, 4096)),
        Workload("prefill-16x1k", even(16, 1024, 1024)),
        Workload("prefill-1x8k", even(1, 8192, 8192)),
        Workload("chunk-512", even(1, 512, 16384)),
        Workload("chunk-128", even(1, 128, 32768)),
        Workload("chunk-fp8", even(1, 2048, 32768), FP8),
        Workload("turns", even(1, 2048, 2048) + even(15, 32, 8192)),
        Workload("mixed", even(1, 2048, 2048) + even(63, 1, 4096)),
    )
}


_OTHER_LAYERS = {
    "64/8 x 64": {"heads": 64, "head_dim": 64},
    "64/8 x 64, sinks": {"heads": 64, "head_dim": 64, "sinks": True},
    "64/8 x 64, sinks, window 128": {"heads": 64, "head_dim": 64, "sinks": True, "window": 128},
    "16/2 x 256": {"heads": 16, "kv_heads": 2, "head_dim": 256},
    "8/1 x 128": {"heads": 8, "kv_heads": 1},
}
OTHER_LAYERS = [
    Workload(f"{name}, {phase}", rows, **shape)
    for name, shape in _OTHER_LAYERS.items()
    for phase, rows in (("decode", even(32, 1, 4096)), ("prefill", even(1, 4096, 4096)))
]
WIDE_HEADS = [
    Workload("32/4 x 512, decode", even(32, 1, 4096), kv_heads=4, head_dim=512),
    Workload("32/4 x 512, prefill", even(1, 4096, 4096), kv_heads=4, head_dim=512),
]


def log_normal(rng: np.random.Generator, count: int, median: int, most: int, sigma: float = 1.1) -> np.ndarray:
    """Lengths as a server meets them: most are short, and a few very long."""
    return np.clip(rng.lognormal(np.log(median), sigma, count), 2, most).astype(int)


def random_workload(seed: int) -> Workload:
    """Log-normal lengths. The seed cycles through the head counts, and through five kinds of batch."""
    rng = np.random.default_rng(seed)
    heads, kv_heads = ((32, 8), (64, 8), (28, 4), (32, 32))[seed % 4]
    kind = ("decode", "mixed", "verify", "prefill", "turns")[seed % 5]

    def lengths(count: int, median: int, most: int) -> list[int]:
        return log_normal(rng, count, median, most).tolist()

    cached = lengths(int(2 ** rng.uniform(1, 7.5)), 1200, 65536)
    if kind == "prefill":
        rows = [(new, new) for new in lengths(int(rng.integers(1, 17)), 400, 8192)]
    elif kind == "turns":
        rows = [(new, new + old) for new, old in zip(lengths(24, 40, 2048), cached, strict=False)]
    else:
        new = int(rng.integers(2, 7)) if kind == "verify" else 1
        rows = [(new, new + old) for old in cached]
    if kind == "mixed":
        chunks = lengths(int(rng.integers(1, 4)), 400, 4096)
        rows = [(new, new + int(rng.integers(2)) * lengths(1, 2000, 32768)[0]) for new in chunks] + rows
    return Workload(f"{kind}-{seed}", tuple(rows), heads=heads, kv_heads=kv_heads)
