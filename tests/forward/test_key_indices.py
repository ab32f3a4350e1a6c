"""`key_indices` hides the keys that a token does not list, under every other rule."""

import math

import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError, MLAParams
from attnmux.testing import reference_attention
from tests.helpers import Bench, assert_close, make_cache, make_metadata

INT32 = torch.iinfo(torch.int32)


def over_listed_keys(q, k, v, indices, key_block=1, window=None, **rules):
    """Attends each query, and each KV head, over a copy of the keys that it lists. The queries are the last tokens."""
    group = q.shape[1] // k.shape[1]
    out = torch.zeros(*q.shape[:2], v.shape[2], dtype=torch.float64)
    for i, lists in enumerate(indices.view(len(q), -1, indices.shape[-1]).expand(-1, k.shape[1], -1).tolist()):
        position = len(k) - len(q) + i
        for head, blocks in enumerate(lists):
            keys = [block * key_block + j for block in blocks for j in range(key_block)]
            keys = [key for key in keys if 0 <= key <= position and position - key < (window or math.inf)]
            heads = slice(head * group, (head + 1) * group)
            if keys:
                own = [x[keys, head : head + 1] for x in (k, v)]
                out[i, heads] = reference_attention(q[i : i + 1, heads], *own, causal=False, **rules)[0].view(group, -1)
    return out


def draw_indices(*shape, high):
    """With repeats, blanks and indices far outside the row."""
    indices = torch.randint(-1, high, shape, dtype=torch.int32)
    indices.view(-1)[::7] = INT32.max
    indices.view(-1)[::11] = INT32.min
    return indices


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize(("heads", "key_block"), [((), 1), ((2,), 1), ((2,), 5), ((1,), 16)])
def test_a_token_sees_the_keys_that_it_lists(heads, key_block, window):
    bench = Bench("VANILLA")
    for lens in ([40, 3, 40], [6, 1, 1], [1, 1, 1]):
        qkv = bench.draw(sum(lens))
        bench.expect([0, 1, 2], lens, *qkv)
        with bench.metadata.step([0, 1, 2], lens):
            for k in (4, 9):  # Another list needs no other plan.
                indices = draw_indices(sum(lens), *heads, k, high=55 // key_block)
                options = {"key_block": key_block, "attention_window_size": window}
                out = bench.layer(*qkv, bench.metadata, key_indices=indices, **options)
                rows = zip(qkv[0].split(lens), bench.history.values(), indices.split(lens), strict=True)
                assert_close(out, torch.cat([over_listed_keys(q, *kv, own, key_block, window) for q, kv, own in rows]))
    assert list(bench.metadata.core.plans.counts().values()) == [3]


@torch.no_grad()
def test_compiled_without_a_cache():
    metadata = make_metadata()
    layer = attnmux.VanillaAttention(0, 2, 8)
    compiled = torch.compile(layer.forward, backend="aot_eager", fullgraph=True)
    q, k, v = torch.randn(3, 12, 2, 8)
    indices = draw_indices(12, 3, high=6)
    with metadata.step(None, [12]):
        out = compiled(q, k, v, metadata, key_indices=indices, key_block=2)
    assert_close(out, over_listed_keys(q, k, v, indices, 2))


def test_latent_attention_in_a_graph_that_is_sized_by_tokens():
    layer = attnmux.VanillaAttention(0, 3, 24, mla_params=MLAParams(None, 16, 8, 4, 4))
    cache = make_cache(kv_heads=1, size=24, cache_type=CacheType.SELFKONLY)
    metadata = make_metadata(cache).create_cuda_graph_metadata(2, max_num_tokens=16)
    q, latents = torch.randn(16, 4, 24).split([3, 1], 1)
    indices = draw_indices(16, 5, high=12)
    with metadata.step([0], [11]):
        out = layer(q, None, None, metadata, latent_cache=latents, key_indices=indices)
    expected = over_listed_keys(q[:11], latents[:11], latents[:11, :, :16], indices[:11], scale=12**-0.5)
    assert_close(out[:11], expected)


def test_pages_that_were_computed_with_indices_are_not_reused():
    cache = make_cache(enable_block_reuse=True)
    metadata = make_metadata(cache)
    cache.admit(0, list(range(13)))
    with metadata.step([0], [13]):
        attnmux.VanillaAttention(0, 2, 8)(*torch.randn(3, 13, 2, 8), metadata, key_indices=draw_indices(13, 3, high=9))
    assert cache.admit(1, list(range(13))) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"key_indices": torch.zeros(5, 3, dtype=torch.int64)},
        {"key_indices": torch.zeros(4, 3, dtype=torch.int32)},
        {"key_indices": torch.zeros(5, 4, 3, dtype=torch.int32)},
        {"key_indices": torch.zeros(5, 0, dtype=torch.int32)},
        {"key_indices": [[0]] * 5},
        {"key_indices": torch.zeros(5, 3, dtype=torch.int32), "key_block": 0},
        {"key_indices": torch.zeros(5, 3, dtype=torch.int32), "key_block": 2.0},
        {"key_block": 4},
    ],
)
def test_bad_indices_are_refused_before_anything_is_written(options):
    cache = make_cache()
    metadata = make_metadata(cache)
    with metadata.step([0], [5]), pytest.raises(InvalidInputError, match=r"key_(indices|block)"):
        attnmux.VanillaAttention(0, 4, 8, 2)(torch.randn(5, 64), None, None, metadata, **options)
    assert not cache.get_buffers(0).any()
