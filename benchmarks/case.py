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
_FP8_PRODUCT_ERROR = 0.1  # FA3 rounds queries and weights to FP8. This only shows that it was called correctly.
_MOST_DRAFTED_TOKENS = 8
WITHOUT_SINKS = "without sinks"  # ends the name of a run that leaves them out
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
        padding = (0, 0, 0, 0, 0, -len(self.q) % 128)
        self._padded_qkv = [torch.nn.functional.pad(x, padding) for x in (self.q, self.k, self.v)]
        self.sinks = _normal(w.heads) if w.sinks else None
        self.cache = attnmux.KVCacheManager.from_buffers(self.k_pools, self.v_pools)
        self._expected: dict[bool, tuple[torch.Tensor, torch.Tensor]] = {}  # by whether sinks apply

    def stored(self, x: torch.Tensor) -> torch.Tensor:
        dtype = self.workload.kv_dtype
        return ((x.float() / self.scale).round().clamp(-128, 127) if dtype == torch.int8 else x).to(dtype)

    def device_table(self) -> torch.Tensor:
        width = max(map(len, self.tables))
        return torch.from_numpy(np.stack([np.pad(t, (0, width - len(t))) for t in self.tables])).int().cuda()

    def slots(self) -> np.ndarray:
        """Where each new token is stored."""
        size, slots = self.workload.page_size, []
        for table, (new, total) in zip(self.tables, self.workload.rows, strict=True):
            page, offset = np.divmod(np.arange(total - new, total), size)
            slots.append(table[page] * size + offset)
        return np.concatenate(slots)

    def describe(self, metadata: attnmux.AttentionMetadata, device_table: bool = False) -> None:
        tables = self.device_table() if device_table else self.tables
        metadata.seq_lens = self.new
        metadata.kv_cache_params = attnmux.KVCacheParams(True, self.totals - self.new, tables)
        metadata.prepare()

    def metadata(self) -> attnmux.AttentionMetadata:
        return attnmux.AttentionMetadata(
            max_num_requests=len(self.new), max_num_tokens=len(self.q), kv_cache_manager=self.cache
        )

    def graph_metadata(self) -> attnmux.AttentionMetadata:
        """Graph metadata that has seen nothing but padding, as an engine's has when it captures.

        Decode rows and drafts get a graph of their rows. Other batches get a graph of any batch, with room for 256
        rows and for their tokens rounded up to a multiple of 128.
        """
        new = int(self.new.max())
        if new <= _MOST_DRAFTED_TOKENS and self.new.min() == new:
            return self.metadata().create_cuda_graph_metadata(len(self.new), new - 1)
        tokens = len(self._padded_qkv[0])
        metadata = attnmux.AttentionMetadata(max_num_requests=256, max_num_tokens=tokens, kv_cache_manager=self.cache)
        return metadata.create_cuda_graph_metadata(min(256, tokens), max_num_tokens=tokens)

    def ours(
        self, backend: str, metadata: attnmux.AttentionMetadata | None = None, sinks: bool = True, **options: Any
    ) -> Run:
        """Runs all layers. `sinks=False` leaves out a workload's sinks, and `options` go to the layers."""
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
        keywords = {"attention_window_size": w.window, "attention_sinks": self.sinks if sinks else None}
        qkv = [self.q, self.k, self.v]
        if metadata.max_num_tokens > len(self.q):
            qkv = self._padded_qkv
        return lambda: [layer.forward(*qkv, metadata, **keywords) for layer in layers]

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
        sinks = not name.endswith(WITHOUT_SINKS)
        if sinks not in self._expected:
            self._expected[sinks] = self._sample(self.sinks if sinks else None)
        tokens, expected = self._expected[sinks]
        tolerance = TOLERANCES[output.dtype]
        if name.startswith("FA3") and self.workload.kv_dtype == torch.float8_e4m3fn:
            tolerance = _FP8_PRODUCT_ERROR
        if not (error := relative_error(output[tokens], expected)) < tolerance:
            raise AssertionError(f"{name} is wrong on {self.workload.name}: relative error {error:.3g}")

    def _sample(self, sinks: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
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
            options = {"positions": picks + cached, "window": self.workload.window, "sinks": sinks}
            results.append(reference_attention(self.q[tokens[-1]], k * self.scale, v * self.scale, **options)[0])
        return torch.cat(tokens), torch.cat(results)


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")
