"""Prefill, a mixed batch and decode, with pages that attnmux manages."""

import torch

from attnmux import KvCacheConfig, KVCacheManager, get_attention_backend
from attnmux.testing import TOLERANCES, reference_attention, relative_error

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
HEADS, KV_HEADS, SIZE = 8, 2, 128


def main() -> None:
    backend = get_attention_backend("AUTO")
    cache = KVCacheManager(
        KvCacheConfig(max_tokens=1024),
        num_layers=1,
        num_kv_heads=KV_HEADS,
        head_dim=SIZE,
        tokens_per_block=16,
        dtype=DTYPE,
    )
    layer = backend(layer_idx=0, num_heads=HEADS, head_dim=SIZE, num_kv_heads=KV_HEADS)
    metadata = backend.Metadata(max_num_requests=8, max_num_tokens=512, kv_cache_manager=cache)

    keys, values = [], []  # of request 7, only for the check below
    # Request 7 brings its prompt. Request 8 joins while 7 decodes. Then both decode.
    for request_ids, seq_lens in [([7], [100]), ([8, 7], [30, 1]), ([8, 7], [1, 1])]:
        q, k, v = (torch.randn(sum(seq_lens), n, SIZE, device=DEVICE, dtype=DTYPE) for n in (HEADS, KV_HEADS, KV_HEADS))
        with metadata.step(request_ids, seq_lens):  # reserves pages, and commits the tokens when the block ends
            out = layer.forward(q, k, v, metadata)  # [tokens, HEADS * SIZE]
        print(f"requests {request_ids}, lengths {seq_lens}\n{metadata.explain()}")
        keys.append(k[-seq_lens[-1] :])
        values.append(v[-seq_lens[-1] :])

    expected, _ = reference_attention(q[-1:], torch.cat(keys), torch.cat(values))
    error = relative_error(out[-1:], expected)
    print(f"request 7 has {cache.num_tokens(7)} tokens; error against the oracle: {error:.1e}")
    assert error < TOLERANCES[DTYPE]
    cache.free(7)
    cache.free(8)


if __name__ == "__main__":
    main()
