"""Star attention across ranks: each stores its share of the context, and all get the same answer.

python examples/star_ranks.py
torchrun --standalone --nproc-per-node 2 examples/star_ranks.py
"""

import os

import torch
import torch.distributed as dist

from attnmux import KvCacheConfig, KVCacheManager, Mapping, get_attention_backend, star_partition
from attnmux.testing import TOLERANCES, reference_attention, relative_error

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
HEADS, KV_HEADS, SIZE = 8, 2, 128
CONTEXT, QUESTION, BLOCK, ANCHOR = 500, 12, 128, 32


def join_ranks() -> tuple[int, int]:
    """This rank and their number."""
    if "RANK" not in os.environ:
        return 0, 1
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")  # NCCL needs a GPU each
    return dist.get_rank(), dist.get_world_size()


def main() -> None:
    rank, ranks = join_ranks()
    backend = get_attention_backend("STAR")
    star = {"cp_type": "star_attention", "block_size": BLOCK, "cp_anchor_size": ANCHOR}
    mapping = Mapping(world_size=ranks, rank=rank, cp_size=ranks, cp_config=star)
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

    torch.manual_seed(0)  # every rank has the same prompt
    q, k, v = (torch.randn(CONTEXT + QUESTION, n, SIZE).to(DEVICE, DTYPE) for n in (HEADS, KV_HEADS, KV_HEADS))

    # Phase 1 needs no communication: a rank feeds a copy of the anchor, then its own blocks.
    mine = star_partition(CONTEXT, mapping).to(DEVICE)
    with metadata.step([0], [len(mine)], num_contexts=1, prompt_lens=[CONTEXT]):
        layer.forward(q[mine], k[mine], v[mine], metadata)

    # Phase 2: every rank feeds the whole question, and the layer merges their results.
    with metadata.step([0], [QUESTION], num_contexts=0, num_queries=1):
        answer = layer.forward(q[CONTEXT:], k[CONTEXT:], v[CONTEXT:], metadata)

    error = relative_error(answer, reference_attention(q[CONTEXT:], k, v)[0])
    print(f"rank {rank} of {ranks} fed {len(mine)} of {CONTEXT} context tokens; error against the oracle: {error:.1e}")
    assert error < TOLERANCES[DTYPE]
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
