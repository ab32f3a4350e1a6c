"""Star attention on one device: each block of the context sees itself and the anchor, and the question sees all."""

import torch

from attnmux import KvCacheConfig, KVCacheManager, Mapping, get_attention_backend
from attnmux.testing import TOLERANCES, reference_attention, relative_error

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
HEADS, KV_HEADS, SIZE = 8, 2, 128
CONTEXT, QUESTION, BLOCK, ANCHOR = 500, 12, 128, 32


def main() -> None:
    backend = get_attention_backend("STAR")
    mapping = Mapping(cp_config={"cp_type": "star_attention", "block_size": BLOCK, "cp_anchor_size": ANCHOR})
    cache = KVCacheManager(
        KvCacheConfig(max_tokens=1024),
        num_layers=1,
        num_kv_heads=KV_HEADS,
        head_dim=SIZE,
        tokens_per_block=16,
        dtype=DTYPE,
        mapping=mapping,
    )
    layer = backend(layer_idx=0, num_heads=HEADS, head_dim=SIZE, num_kv_heads=KV_HEADS)
    metadata = backend.Metadata(max_num_requests=1, max_num_tokens=CONTEXT, kv_cache_manager=cache, mapping=mapping)

    q, k, v = (
        torch.randn(CONTEXT + QUESTION, n, SIZE, device=DEVICE, dtype=DTYPE) for n in (HEADS, KV_HEADS, KV_HEADS)
    )
    context = q[:CONTEXT], k[:CONTEXT], v[:CONTEXT]
    with metadata.step([0], [CONTEXT], num_contexts=1):
        blocks = layer.forward(*context, metadata)
    print(metadata.explain())
    with metadata.step([0], [QUESTION], num_contexts=0, num_queries=1):
        answer = layer.forward(q[CONTEXT:], k[CONTEXT:], v[CONTEXT:], metadata)

    error = max(
        relative_error(blocks, reference_attention(*context, star=(BLOCK, ANCHOR))[0]),
        relative_error(answer, reference_attention(q[CONTEXT:], k, v)[0]),
    )
    print(f"error against the oracle: {error:.1e}")
    assert error < TOLERANCES[DTYPE]


if __name__ == "__main__":
    main()
