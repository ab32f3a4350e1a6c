"""An engine that keeps its own KV tensors and page tables, and uses attnmux only to attend."""

import torch

from attnmux import KVCacheManager, KVCacheParams, get_attention_backend
from attnmux.testing import TOLERANCES, reference_attention, relative_error

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
HEADS, KV_HEADS, SIZE, PAGES, PAGE_SIZE = 8, 2, 128, 32, 16


def main() -> None:
    k_pool, v_pool = (torch.randn(PAGES, PAGE_SIZE, KV_HEADS, SIZE, device=DEVICE, dtype=DTYPE) for _ in range(2))
    cache = KVCacheManager.from_buffers([k_pool], [v_pool])  # one tensor for each layer; nothing is copied
    backend = get_attention_backend("AUTO")
    layer = backend(layer_idx=0, num_heads=HEADS, head_dim=SIZE, num_kv_heads=KV_HEADS)
    metadata = backend.Metadata(max_num_requests=8, max_num_tokens=512, kv_cache_manager=cache)

    # A new prompt of 20 tokens, and one more token for a request that has 40. Entries past a row's length are ignored.
    table = torch.tensor([[9, 4, 0], [30, 2, 17]], dtype=torch.int32, device=DEVICE)
    params = KVCacheParams(num_cached_tokens_per_seq=[0, 40], block_ids_per_seq=table)
    metadata.prepare([20, 1], kv_cache_params=params)

    q, k, v = (torch.randn(21, n, SIZE, device=DEVICE, dtype=DTYPE) for n in (HEADS, KV_HEADS, KV_HEADS))
    out = layer.forward(q, k, v, metadata)

    assert torch.equal(k_pool[17, 40 % PAGE_SIZE], k[20])  # the new key is in the engine's own tensor
    keys, values = (pool[table[1]].flatten(0, 1)[:41] for pool in (k_pool, v_pool))
    error = relative_error(out[20:], reference_attention(q[20:], keys, values)[0])
    print(f"error against the oracle: {error:.1e}")
    assert error < TOLERANCES[DTYPE]


if __name__ == "__main__":
    main()
