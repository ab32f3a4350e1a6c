"""`key_indices` and page masks on TRITON and FLASHINFER, against VANILLA. Without a GPU, Triton interprets."""

import pytest
import torch

import attnmux
from attnmux import MLAParams
from tests.helpers import GPU_IF_PRESENT, assert_close, make_cache, make_metadata

pytestmark = GPU_IF_PRESENT
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEEPSEEK = MLAParams(1536, 512, 64, 128, 128)


def odd_indices(tokens, heads, count, end):
    """In any order and with repeats. Some are negative, past the row or huge, and one token has none."""
    indices = torch.randint(-3, end + 3, (tokens, heads, count), dtype=torch.int32)
    indices[:, :, 1] = 2**31 - 1
    indices[tokens // 2] = -1
    return indices.to(DEVICE)


def compare_with_vanilla(backend, cache, layer, cached, lens, tensors, graph_tokens=None, **call):
    ids = list(range(len(lens)))
    cache.add_dummy_requests(ids, cached)
    pool = cache.get_buffers(0)
    pool.copy_(torch.randn(pool.shape, device=DEVICE))
    if cache.config.page_summaries:
        cache.refresh_summaries()
    total = sum(lens)
    results = []
    for name in backend, "VANILLA":
        metadata = make_metadata(cache)
        tokens = total
        if graph_tokens and name != "VANILLA":
            tokens = graph_tokens
            metadata = metadata.create_cuda_graph_metadata(len(lens), max_num_tokens=graph_tokens)
        attention = attnmux.create_attention(name, 0, **layer) if isinstance(name, str) else name(0, **layer)
        with metadata.step(ids, lens):
            inputs = [x if x is None else x[:tokens] for x in tensors]
            results.append([x[:total] for x in attention(*inputs, metadata, return_lse=True, **call)])
        for request, new in zip(ids, lens, strict=True):
            cache.rewind(request, new)
    (out, lse), (expected, expected_lse) = results
    sees_keys = expected_lse.isfinite().all(1)
    assert_close(out[sees_keys], expected[sees_keys].double())
    torch.testing.assert_close(out[~sees_keys], expected[~sees_keys], atol=0.02, rtol=0.02)
    torch.testing.assert_close(lse, expected_lse, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("heads", "index_heads", "block", "options"),
    [
        (4, 2, 1, {}),
        (4, 1, 16, {"graph_tokens": 5}),
        (40, 2, 5, {"attention_window_size": 200}),
        (2, 1, 2**30, {"attention_mask": "full"}),
    ],
)
def test_triton_reads_the_keys_that_indices_name(heads, index_heads, block, options):
    torch.manual_seed(0)
    cache = make_cache(1024, page=16, size=16, dtype=torch.float16, device=DEVICE)
    tensors = [torch.randn(5, count, 16, dtype=torch.float16, device=DEVICE) for count in (heads, 2, 2)]
    indices = odd_indices(5, index_heads, max(200 // block, 8), end=300 // block)
    layer = {"num_heads": heads, "head_dim": 16, "num_kv_heads": 2}
    options = {"key_indices": indices, "key_block": block} | options
    compare_with_vanilla("TRITON", cache, layer, [300, 0, 20], [1, 3, 1], tensors, **options)


def compare_indexed_mla(backend, heads, count, cached, lens, dtype=torch.bfloat16):
    torch.manual_seed(0)
    cache = make_cache(8192, page=16, kv_heads=1, size=576, dtype=dtype, device=DEVICE, cache_type="selfkonly")
    q, latent = (torch.randn(sum(lens), n * 576, dtype=dtype, device=DEVICE) for n in (heads, 1))
    layer = {"num_heads": heads, "head_dim": 576, "mla_params": DEEPSEEK}
    call = {"latent_cache": latent, "key_indices": odd_indices(sum(lens), 1, count, end=max(cached))}
    compare_with_vanilla(backend, cache, layer, cached, lens, (q, None, None), **call)


def test_triton_reads_indexed_latents():
    compare_indexed_mla("TRITON", 3, 40, [100, 2], [1, 2], torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "count"), [(128, 2500), (20, 70)])
def test_flashinfer_reads_indexed_latents(heads, count):
    compare_indexed_mla("FLASHINFER", heads, count, [5000, 0, 90], [1, 3, 2])


@pytest.mark.parametrize(
    ("heads", "page", "history", "graph_tokens"), [(7, 4, 90, None), (24, 1, 1100, None), (7, 4, 90, 48)]
)
def test_triton_reads_the_pages_that_a_sparse_layer_chooses(heads, page, history, graph_tokens):
    """The tiles of a page mask do not fill the kernel's, and the longest history takes two rounds of listing."""
    torch.manual_seed(0)
    shape = {"page": page, "kv_heads": 1, "size": 16, "dtype": torch.float16, "device": DEVICE}
    cache = make_cache(2048, **shape, page_summaries=True)
    lens = [280 // heads, 1, 2]
    tensors = [torch.randn(48, count, 16, dtype=torch.float16, device=DEVICE) * 2 for count in (heads, 1, 1)]
    sparse = attnmux.SparseParams(decode_tokens=24, prefill_threshold=0.95, recent_tokens=4, dense_prompt_tokens=1)
    layer = {"num_heads": heads, "head_dim": 16, "num_kv_heads": 1, "sparse": sparse}
    compare_with_vanilla("TRITON", cache, layer, [history, 70, 30], lens, tensors, graph_tokens)
    shares = attnmux.keys_read(cache)
    assert shares.prefill < 0.9 and shares.decode < 0.5
