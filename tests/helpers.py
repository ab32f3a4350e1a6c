"""Small builders that the core's tests share."""

import pytest
import torch

import attnmux
from attnmux.testing import TOLERANCES, Step, reference_attention, relative_error

HOPPER = pytest.param("HOPPER", marks=[pytest.mark.gpu, pytest.mark.hopper])
GPU_BACKENDS = [HOPPER, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("FLASHINFER", "TRITON", "AUTO"))]
BACKENDS = ["VANILLA", *GPU_BACKENDS]
# For tests that use the GPU if there is one, and Triton's interpreter otherwise.
GPU_IF_PRESENT = [pytest.mark.gpu] if torch.cuda.is_available() else []


def make_cache(max_tokens=256, *, page=4, layers=1, kv_heads=2, size=8, dtype=torch.float32, device="cpu", **options):
    manager = {name: options.pop(name) for name in ("mapping", "max_seq_len", "max_batch_size") if name in options}
    kind = options.pop("cache_type", attnmux.CacheType.SELF)
    shape = {"num_layers": layers, "num_kv_heads": kv_heads, "head_dim": size, "tokens_per_block": page}
    config = attnmux.KvCacheConfig(max_tokens=max_tokens, **options)
    return attnmux.KVCacheManager(config, kind, **shape, dtype=dtype, device=device, **manager)


def make_metadata(cache=None, **fields):
    return attnmux.AttentionMetadata(max_num_requests=256, max_num_tokens=8192, kv_cache_manager=cache, **fields)


def has_spans_in_contexts(scenario):
    """Star's blocks would cut those."""
    rows = [row for event in scenario.events if isinstance(event, Step) for row in event.rows]
    return any(row.spans and row.kind == "context" for row in rows)


class Bench:
    """One layer over one cache, on the backend's own kind of device, and the oracle beside it."""

    def __init__(self, backend, max_tokens=4096, *, heads=8, kv_heads=2, page=16, layer=None, **cache):
        self.device = "cpu" if backend == "VANILLA" else "cuda"
        self.dtype = torch.float32 if backend == "VANILLA" else torch.bfloat16
        self.size = 16 if backend == "VANILLA" else 128
        self.heads, self.kv_heads, self.history = heads, kv_heads, {}
        cache.setdefault("dtype", self.dtype)
        self.cache = make_cache(max_tokens, page=page, kv_heads=kv_heads, size=self.size, device=self.device, **cache)
        self.layer = attnmux.create_attention(backend, 0, heads, self.size, kv_heads, **layer or {})
        self.metadata = make_metadata(self.cache)
        self.generator = torch.Generator(self.device).manual_seed(0)

    def draw(self, tokens):
        options = {"dtype": self.dtype, "device": self.device, "generator": self.generator}
        return [torch.randn(tokens, n, self.size, **options) for n in (self.heads, self.kv_heads, self.kv_heads)]

    def expect(self, ids, lens, q, k, v, **rules):
        """The oracle's output for a step. It also appends to the history."""
        results = []
        for request, *row in zip(ids, q.split(lens), k.split(lens), v.split(lens), strict=True):
            old = self.history.get(request, (k[:0], v[:0]))
            self.history[request] = torch.cat([old[0], row[1]]), torch.cat([old[1], row[2]])
            results.append(reference_attention(row[0], *self.history[request], **rules)[0])
        return torch.cat(results)

    def step(self, ids, lens, window=None):
        q, k, v = self.draw(sum(lens))
        with self.metadata.step(ids, lens):
            out = self.layer(q, k, v, self.metadata, attention_window_size=window)
        assert_close(out, self.expect(ids, lens, q, k, v, window=window))


def assert_close(out, expected):
    assert relative_error(out, expected) < TOLERANCES[out.dtype]
