"""One captured decode step, replayed as requests grow and leave. On a CPU the padded step runs eagerly.

`attnmux.DecodeGraphs` does all this for several batch sizes, and `attnmux.StepGraphs` for batches with prompts too.
"""

from collections.abc import Callable

import torch

from attnmux import KvCacheConfig, KVCacheManager, get_attention_backend
from attnmux.testing import TOLERANCES, reference_attention, relative_error

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
HEADS, KV_HEADS, SIZE, MAX_BATCH = 8, 2, 128, 4


def capture(run: Callable[[], object]) -> Callable[[], object]:
    run()  # plans and compiles; the metadata holds only padding, so nothing is written
    if DEVICE == "cpu":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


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
    metadata = backend.Metadata(max_num_requests=MAX_BATCH, max_num_tokens=512, kv_cache_manager=cache)

    graph_metadata = metadata.create_cuda_graph_metadata(MAX_BATCH)
    qkv = torch.zeros(MAX_BATCH, HEADS + 2 * KV_HEADS, SIZE, device=DEVICE, dtype=DTYPE)  # fused [Q | K | V]
    out = qkv.new_zeros(MAX_BATCH, HEADS * SIZE)
    replay = capture(lambda: layer.forward(qkv, None, None, graph_metadata, output=out))

    prompts = torch.randn(60, *qkv.shape[1:], device=DEVICE, dtype=DTYPE)
    with metadata.step([0, 1, 2], [30, 20, 10]):  # prompts run outside the graph
        layer.forward(prompts, None, None, metadata)

    history = [prompts[:30]]  # of request 0, only for the check below
    for request_ids in [[0, 1, 2], [0, 1, 2], [0, 2], [0]]:
        qkv.normal_()
        with graph_metadata.step(request_ids, [1] * len(request_ids)):  # the real rows; the rest is padding
            replay()
        history.append(qkv[:1].clone())

    q, k, v = torch.cat(history).split([HEADS, KV_HEADS, KV_HEADS], 1)
    error = relative_error(out[:1], reference_attention(q[-1:], k, v)[0])
    print(f"error against the oracle: {error:.1e}")
    assert error < TOLERANCES[DTYPE] and not out[1:].any()


if __name__ == "__main__":
    main()
