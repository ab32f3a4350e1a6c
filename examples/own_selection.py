"""A selection rule of your own on `key_indices`: each token reads recent pages, and ever fewer of the older ones."""

import torch

from attnmux import AttentionMetadata, KvCacheConfig, KVCacheManager, create_attention
from attnmux.testing import TOLERANCES, reference_attention, relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
PAGE = 16
PROMPT = 1500
DISTANCES = torch.tensor([0, 1, 2, 4, 8, 16, 32, 64], device=DEVICE)  # in pages, back from the token's own


def choose_pages(positions: torch.Tensor) -> torch.Tensor:
    """The rule. It runs on the device, so it could be part of a CUDA graph, or depend on the queries."""
    pages = positions[:, None] // PAGE - DISTANCES
    pages = pages.masked_fill(pages <= 0, -1)  # A repeated index would count twice, and page 0 is added below.
    return torch.nn.functional.pad(pages, (1, 0), value=0).int()


cache = KVCacheManager(
    KvCacheConfig(max_tokens=2048), num_layers=1, num_kv_heads=2, head_dim=128, tokens_per_block=PAGE, dtype=DTYPE
)
metadata = AttentionMetadata(max_num_requests=1, max_num_tokens=2048, kv_cache_manager=cache)
layer = create_attention("AUTO", layer_idx=0, num_heads=8, head_dim=128, num_kv_heads=2)
q, k, v = (torch.randn(PROMPT + 1, heads, 128, device=DEVICE, dtype=DTYPE) for heads in (8, 2, 2))

with metadata.step([0], [PROMPT]):  # The prompt is read densely.
    layer.forward(q[:PROMPT], k[:PROMPT], v[:PROMPT], metadata)
with metadata.step([0], [1]):
    pages = choose_pages(metadata.positions)
    out = layer.forward(q[PROMPT:], k[PROMPT:], v[PROMPT:], metadata, key_indices=pages, key_block=PAGE)

read = torch.isin(torch.arange(PROMPT + 1, device=DEVICE) // PAGE, pages[0])
error = relative_error(out, reference_attention(q[PROMPT:], k[read], v[read])[0])
print(f"the last token read {int(read.sum())} of {PROMPT + 1} keys; error against the oracle: {error:.1e}")
assert error < TOLERANCES[DTYPE]
