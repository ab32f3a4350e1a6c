"""MLA generation, with RoPE and the cache write, beside FlashInfer's bare MLA kernel."""

from functools import partial

import flashinfer
import numpy as np
import torch

import attnmux
from attnmux.testing import TOLERANCES, reference_attention, relative_error
from benchmarks.stock import ints, offsets, workspace
from benchmarks.timing import capture, gpu_times

ROWS, LENGTH, PAGE, LAYERS = 64, 4096, 64, 2
MLA = attnmux.MLAParams(1536, 512, 64, 128, 128)
ROPE = attnmux.PositionalEmbeddingParams("rope_gptj", attnmux.RopeParams(64))


def time_latent(heads: int, new: int, backends: list[str]) -> dict[str, float]:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    tables = np.random.default_rng(0).permutation(ROWS * LENGTH // PAGE).reshape(ROWS, -1)
    pools = [normal(tables.size, PAGE, 1, 576) for _ in range(LAYERS)]
    q, q_pe, latent = normal(ROWS * new, heads, 576), normal(ROWS * new, heads, 64), normal(ROWS * new, 576)
    metadata = attnmux.AttentionMetadata(
        max_num_requests=ROWS,
        max_num_tokens=len(q),
        kv_cache_manager=attnmux.KVCacheManager.from_buffers(pools, None),
        seq_lens=[new] * ROWS,
        kv_cache_params=attnmux.KVCacheParams(True, [LENGTH - new] * ROWS, tables),
    )
    metadata.prepare()
    stacks = {
        name: [
            attnmux.get_attention_backend(name)(i, heads, 576, mla_params=MLA, pos_embd_params=ROPE)
            for i in range(LAYERS)
        ]
        for name in backends
    }
    scale = stacks[backends[0]][0].softmax_scale

    def run_stack(layers: list[attnmux.AttentionBackend]) -> list[torch.Tensor]:
        return [layer(q, None, None, metadata, latent_cache=latent, q_pe=q_pe) for layer in layers]

    angles = torch.arange(LENGTH - new, LENGTH).repeat(ROWS)[:, None] * 1e4 ** (-torch.arange(32).double() / 32)
    turned = torch.view_as_complex(q_pe.double().unflatten(2, (32, 2))) * (1j * angles.cuda()).exp()[:, None]
    rotated = torch.cat([q[..., :512], torch.view_as_real(turned).flatten(2).bfloat16()], 2)
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(), backend="fa3")
    lists = offsets([new] * ROWS), offsets([LENGTH // PAGE] * ROWS), ints(tables.ravel()), ints([LENGTH] * ROWS)
    wrapper.plan(
        metadata=flashinfer.mla.MLAPlanMetadata.csr(*lists),
        **{"num_heads": heads, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": PAGE, "causal": new > 1},
        **{"sm_scale": scale, "q_data_type": torch.bfloat16, "kv_data_type": torch.bfloat16},
    )
    runs = {name: partial(run_stack, layers) for name, layers in stacks.items()}
    run_stack(stacks[backends[0]])  # This stores the new tokens, which the bare kernel only reads.
    runs = {"bare kernel": lambda: [wrapper.run(query=rotated, kv_cache=pool[:, :, 0]) for pool in pools], **runs}
    for name, run in runs.items():
        out, keys = run()[0][-new:], pools[0][torch.from_numpy(tables[-1]).cuda()].flatten(0, 1)
        expected = reference_attention(rotated[-new:], keys, keys[..., :512], scale=scale)[0]
        if not (error := relative_error(out, expected)) < TOLERANCES[torch.bfloat16]:
            raise AssertionError(f"{name} is wrong on MLA with {heads} heads: relative error {error:.3g}")
    graphs = {name: capture(run) for name, run in runs.items()}
    return {name: time / LAYERS for name, time in gpu_times({n: g.replay for n, g in graphs.items()}).items()}
