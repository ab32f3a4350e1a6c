"""One workload's tensors, and attnmux set up to run them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import attnmux
from attnmux.testing import TOLERANCES, reference_attention, relative_error
from benchmarks.timing import capture, gpu_times
from benchmarks.workloads import Workload

_DISTINCT_BYTES = 2**28  # read in one replay: five times the L2 cache
Run = Callable[[], list[torch.Tensor]]  # all layers; gives their outputs


class Case:
    """Random queries, keys and values, and several layers of shuffled pages."""

    def __init__(self, workload: Workload) -> None:
        self.workload = w = workload
        self.new, self.totals = (np.array(column) for column in zip(*w.rows, strict=True))
        self.num_layers = int(np.clip(_DISTINCT_BYTES // w.bytes_read + 1, 2, 64))
        shared, own = w.shared // w.page_size, -(-(self.totals - w.shared) // w.page_size)
        ids = np.random.default_rng(0).permutation(shared + own.sum())
        self.tables = [np.concatenate([ids[:shared], pages]) for pages in np.split(ids[shared:], own.cumsum()[:-1])]
        self.scale = 1 / 32 if w.kv_dtype == torch.int8 else 1.0
        torch.manual_seed(0)
        shape = (len(ids), w.page_size, w.kv_heads, w.head_dim)
        self.k_pools, self.v_pools = ([self.stored(_normal(*shape)) for _ in range(self.num_layers)] for _ in "kv")
        self.q, self.k, self.v = (_normal(self.new.sum(), n, w.head_dim) for n in (w.heads, w.kv_heads, w.kv_heads))
        self.cache = attnmux.KVCacheManager.from_buffers(self.k_pools, self.v_pools)
        self._expected: tuple[torch.Tensor, torch.Tensor] | None = None

    def stored(self, x: torch.Tensor) -> torch.Tensor:
        dtype = self.workload.kv_dtype
        return ((x.float() / self.scale).round().clamp(-128, 127) if dtype == torch.int8 else x).to(dtype)

    def describe(self, metadata: attnmux.AttentionMetadata, device_table: bool = False) -> None:
        tables: Any = self.tables
        if device_table:
            width = max(map(len, tables))
            tables = torch.from_numpy(np.stack([np.pad(t, (0, width - len(t))) for t in tables])).int().cuda()
        metadata.seq_lens = self.new
        metadata.kv_cache_params = attnmux.KVCacheParams(True, self.totals - self.new, tables)
        metadata.prepare()

    def metadata(self) -> attnmux.AttentionMetadata:
        return attnmux.AttentionMetadata(
            max_num_requests=len(self.new), max_num_tokens=len(self.q), kv_cache_manager=self.cache
        )

    def ours(self, backend: str, metadata: attnmux.AttentionMetadata | None = None, **options: Any) -> Run:
        w = self.workload
        if metadata is None:
            self.describe(metadata := self.metadata())
        if w.kv_dtype.itemsize == 1:
            algo = "INT8" if w.kv_dtype == torch.int8 else "FP8"
            options["quant_config"] = attnmux.QuantConfig(algo, self.scale, self.scale)
        layers = [
            attnmux.create_attention(backend, i, w.heads, w.head_dim, w.kv_heads, **options)
            for i in range(self.num_layers)
        ]
        return lambda: [
            layer.forward(self.q, self.k, self.v, metadata, attention_window_size=w.window) for layer in layers
        ]

    def time(
        self, runs: dict[str, Run], rounds: int = 30, after_capture: Callable[[], object] = list
    ) -> dict[str, float]:
        """Microseconds per layer, from graph replays whose output is then checked against the oracle."""
        outputs: dict[str, torch.Tensor] = {}
        graphs = {name: capture(lambda name=name: outputs.update({name: runs[name]()[0]})) for name in runs}
        after_capture()
        for output in outputs.values():
            output.fill_(torch.nan)
        times = gpu_times({name: graph.replay for name, graph in graphs.items()}, rounds)
        for name, output in outputs.items():
            self.check(name, output)
        return {name: time / self.num_layers for name, time in times.items()}

    def check(self, name: str, output: torch.Tensor) -> None:
        if self._expected is None:
            self._expected = self._sample()
        tokens, expected = self._expected
        if not (error := relative_error(output[tokens], expected)) < TOLERANCES[output.dtype]:
            raise AssertionError(f"{name} is wrong on {self.workload.name}: relative error {error:.3g}")

    def _sample(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The oracle's result, in the first layer, for up to 8 queries of each of up to 6 rows."""
        starts, tokens, results = np.concatenate([[0], self.new.cumsum()]), [], []
        for row in sorted({*np.linspace(0, len(self.new) - 1, 5).astype(int), int(self.totals.argmax())}):
            cached, table = self.totals[row] - self.new[row], torch.from_numpy(self.tables[row]).cuda()
            k, v = (
                torch.cat(
                    [
                        pool[table].flatten(0, 1)[:cached].float(),
                        self.stored(new)[starts[row] : starts[row + 1]].float(),
                    ]
                )
                for pool, new in ((self.k_pools[0], self.k), (self.v_pools[0], self.v))
            )
            picks = torch.from_numpy(np.unique(np.linspace(0, self.new[row] - 1, 8).astype(int))).cuda()
            tokens.append(picks + starts[row])
            options = {"positions": picks + cached, "window": self.workload.window}
            results.append(reference_attention(self.q[tokens[-1]], k * self.scale, v * self.scale, **options)[0])
        return torch.cat(tokens), torch.cat(results)


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")
