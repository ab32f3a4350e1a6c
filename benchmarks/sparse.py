"""Sparse attention beside dense AUTO, selection included.

The inputs are synthetic. All queries lean one way, and so do the keys of a chosen share of each KV head's pages. Those
pages take nearly all the weight, so the sparse result is checked against the dense one.
"""

import math
from functools import partial

import numpy as np
import torch

import attnmux
from attnmux.testing import TOLERANCES, reference_attention, relative_error
from benchmarks.latent import MLA, ROPE
from benchmarks.timing import capture, gpu_times

HEADS = 32
KV_HEADS = 8
HEAD_DIM = 128
PAGE_SIZE = 16
LENGTH = 131072
_LEAN = math.sqrt(14 * math.sqrt(HEAD_DIM))  # A leaning key's logit is about 14 higher than the others'.
_PREFILL = attnmux.SparseParams(prefill_threshold=0.01)
_MIB = 2**20


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _queries(tokens: int) -> torch.Tensor:
    q = _normal(tokens, HEADS, HEAD_DIM)
    q[..., 0] += _LEAN
    return q


def _lean(pages: torch.Tensor, share: float) -> None:
    """Makes a random share of `[pages, page_size, heads, size]` keys matter, and the first page."""
    matters = torch.rand(len(pages), 1, KV_HEADS, device="cuda") < share
    matters[0] = True
    pages[..., 0] += _LEAN * matters


def _prompt(tokens: int) -> list[torch.Tensor]:
    """Queries, keys and values in which a tenth of the pages matter."""
    k = _normal(tokens, KV_HEADS, HEAD_DIM)
    _lean(k.unflatten(0, (-1, PAGE_SIZE)), 0.1)
    return [_queries(tokens), k, _normal(tokens, KV_HEADS, HEAD_DIM)]


def _metadata(max_tokens: int) -> attnmux.AttentionMetadata:
    cache = attnmux.KVCacheManager(
        attnmux.KvCacheConfig(max_tokens=max_tokens, page_summaries=True),
        num_layers=1,
        num_kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        tokens_per_block=PAGE_SIZE,
        dtype=torch.bfloat16,
    )
    return attnmux.AttentionMetadata(max_num_requests=16, max_num_tokens=LENGTH, kv_cache_manager=cache)


def _layers(sparse: attnmux.SparseParams) -> dict[str, attnmux.AttentionBackend]:
    layer = partial(attnmux.AutoAttention, 0, HEADS, HEAD_DIM, KV_HEADS)
    return {"dense": layer(), "sparse": layer(sparse=sparse)}


def _check(name: str, output: torch.Tensor, expected: torch.Tensor) -> None:
    if not (error := relative_error(output, expected)) < 2 * TOLERANCES[torch.bfloat16]:  # Both sides may be rounded.
        raise AssertionError(f"sparse {name} is wrong: relative error {error:.3g}")


def time_decode(rows: int = 16) -> tuple[dict[str, float], float]:
    """Microseconds of a graph's replay with `decode_tokens=4096`, and the share of the keys that it reads."""
    metadata = _metadata(rows * LENGTH).create_cuda_graph_metadata(rows)
    cache = metadata.kv_cache_manager
    cache.add_dummy_requests(range(rows), [LENGTH - 1] * rows)
    k_pool, v_pool = cache.get_kv_buffers(0)
    k_pool.normal_()
    v_pool.normal_()
    _lean(k_pool, 1 / 64)
    cache.refresh_summaries()
    qkv = [_queries(rows), _normal(rows, KV_HEADS, HEAD_DIM), _normal(rows, KV_HEADS, HEAD_DIM)]
    outputs = {}

    def run(name: str, layer: attnmux.AttentionBackend) -> None:
        outputs[name] = layer.forward(*qkv, metadata)

    layers = _layers(attnmux.SparseParams(decode_tokens=4096))
    graphs = {name: capture(partial(run, name, layer)) for name, layer in layers.items()}
    with metadata.step(range(rows), [1] * rows):
        times = gpu_times({name: graph.replay for name, graph in graphs.items()})
    _check("decode", outputs["sparse"], outputs["dense"])
    return times, attnmux.keys_read(cache).decode


def time_prefill() -> tuple[dict[str, float], float]:
    """Microseconds of one long prompt, and the share of the keys that it reads."""
    metadata = _metadata(LENGTH)
    qkv = _prompt(LENGTH)
    runs = {name: partial(layer.forward, *qkv, metadata) for name, layer in _layers(_PREFILL).items()}
    with metadata.step([0], [LENGTH]):
        _check("prefill", runs["sparse"]()[::61], runs["dense"]()[::61])
        times = gpu_times(runs, rounds=1, repeats=2)
    return times, attnmux.keys_read(metadata.kv_cache_manager).prefill


def scratch_by_length(chunk: int = 8192, length: int = 2**20) -> dict[int, float]:
    """Runs one prompt in chunks. Gives the peak MiB besides the cache and the inputs, up to each power of two."""
    metadata = _metadata(length)
    qkv = _prompt(chunk)
    layer = _layers(_PREFILL)["sparse"]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    peaks = {}
    for end in range(chunk, length + 1, chunk):
        with metadata.step([0], [chunk], prompt_lens=[length]):
            is_finite = layer.forward(*qkv, metadata)[-1].isfinite().all()
        if end.bit_count() == 1:
            peaks[end] = (torch.cuda.max_memory_allocated() - before) / _MIB
    if not is_finite:
        raise AssertionError("the last chunk's output is not finite")
    return peaks


def time_latent_decode(rows: int = 64, heads: int = 128, length: int = 32768, chosen: int = 2048) -> dict[str, float]:
    """Microseconds of MLA decode on `chosen` random keys of each row, and of dense decode on rows that short."""
    page_size = 64
    tables = np.random.default_rng(0).permutation(rows * length // page_size).reshape(rows, -1)
    pool = _normal(tables.size, page_size, 1, 576)
    cache = attnmux.KVCacheManager.from_buffers([pool], None)
    layer = attnmux.AutoAttention(0, heads, 576, mla_params=MLA, pos_embd_params=ROPE)
    q = _normal(rows, heads, 576)
    q[..., 512:] = 0  # The check then needs no rotation.
    inputs = {"latent_cache": _normal(rows, 576), "q_pe": torch.zeros_like(q[..., 512:])}
    indices = torch.rand(rows, length, device="cuda").topk(chosen).indices.int()

    def run_on(total: int, **options: torch.Tensor) -> partial:
        metadata = attnmux.AttentionMetadata(max_num_requests=rows, max_num_tokens=rows, kv_cache_manager=cache)
        metadata.prepare([1] * rows, kv_cache_params=attnmux.KVCacheParams(True, [total - 1] * rows, tables))
        return partial(layer.forward, q, None, None, metadata, **inputs, **options)

    runs = {"dense": run_on(chosen), "sparse": run_on(length, key_indices=indices)}
    output = runs["sparse"]()[-1:]
    keys = pool[torch.from_numpy(tables[-1]).cuda()].flatten(0, 1)[indices[-1].long()]
    _check("MLA", output, reference_attention(q[-1:], keys, keys[..., :512], scale=layer.softmax_scale)[0])
    graphs = {name: capture(run) for name, run in runs.items()}
    return gpu_times({name: graph.replay for name, graph in graphs.items()})
