"""A decoder attends over an encoder's keys, which go into a paged cache once for each request."""

import torch

from attnmux import CacheType, KvCacheConfig, KVCacheManager, get_attention_backend
from attnmux.testing import TOLERANCES, reference_attention, relative_error

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
HEADS, SIZE = 4, 128


def draw(tokens: int) -> torch.Tensor:
    return torch.randn(tokens, HEADS, SIZE, device=DEVICE, dtype=DTYPE)


def main() -> None:
    backend = get_attention_backend("AUTO")
    cache = KVCacheManager(
        KvCacheConfig(max_tokens=1024),
        CacheType.CROSS,
        num_layers=1,
        num_kv_heads=HEADS,
        head_dim=SIZE,
        tokens_per_block=16,
        dtype=DTYPE,
    )
    layer = backend(layer_idx=0, num_heads=HEADS, head_dim=SIZE)
    metadata = backend.Metadata(max_num_requests=8, max_num_tokens=512, kv_cache_manager=cache)

    k, v = draw(150 + 40), draw(150 + 40)  # the encoder's output for two requests
    with metadata.step([0, 1], seq_lens=[3, 1], seq_lens_kv=[150, 40]):  # seq_lens_kv selects cross attention
        layer.forward(draw(3 + 1), k, v, metadata)

    q = draw(2)
    with metadata.step([0, 1], seq_lens=[1, 1], seq_lens_kv=[0, 0]):  # later steps bring no keys
        out = layer.forward(q, None, None, metadata)

    error = relative_error(out[1:], reference_attention(q[1:], k[150:], v[150:], causal=False)[0])
    print(f"error against the oracle: {error:.1e}")
    assert error < TOLERANCES[DTYPE]


if __name__ == "__main__":
    main()
