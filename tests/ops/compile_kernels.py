"""Compiles every Triton kernel for an H100, without one: `python -m tests.ops.compile_kernels`.

Real layers run on CPU tensors, and each launch compiles its variant and stops there. Triton's interpreter must be off.
"""

import json
import os
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import attnmux
from attnmux import MLAParams, PositionalEmbeddingParams, QuantConfig, RopeParams
from attnmux.backends.triton import variant
from attnmux.ops import gather, merge, write
from attnmux.ops.kernels import launch, masks
from attnmux.ops.kernels.gather import gather_keys
from tests.helpers import make_cache, make_metadata

HEADS, KV_HEADS = 8, 2
H100 = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)


class Anywhere(attnmux.TritonAttention):
    missing = classmethod(lambda cls: [])
    limits = classmethod(lambda cls, params: [])


def run_layer(new, cached, kv_dtype=torch.bfloat16, size=64, layer=None, graph=False, **options):
    cache = make_cache(8192, page=16, kv_heads=KV_HEADS, size=size, dtype=kv_dtype)
    cache.extend(0, cached)
    metadata = make_metadata(cache)
    if graph:
        metadata = metadata.create_cuda_graph_metadata(1, max_num_tokens=new)
    qkv = torch.zeros(new, (HEADS + 2 * KV_HEADS) * size, dtype=torch.bfloat16)
    with metadata.step([0], [new]):
        Anywhere(0, HEADS, size, KV_HEADS, **layer or {})(qkv, None, None, metadata, **options)


def run_mla(heads, latent, kv_dtype=torch.bfloat16, **layer):
    cache = make_cache(256, page=16, kv_heads=1, size=latent + 64, dtype=kv_dtype, cache_type="selfkonly")
    metadata = make_metadata(cache)
    q, entry = (torch.zeros(1, count * (latent + 64), dtype=torch.bfloat16) for count in (heads, 1))
    generation = Anywhere(0, heads, latent + 64, mla_params=MLAParams(None, latent, 64, 128, 128), **layer)
    with metadata.step([0], [1]):
        generation(q, None, None, metadata, latent_cache=entry)


def launch_for_flashinfers_indices():
    if find_spec("flashinfer") is None:
        return
    os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    from attnmux.backends.flashinfer import indices, private

    params = Anywhere(0, HEADS, 64)._forward_path.static_params
    array = torch.zeros(4, dtype=torch.int32)
    _, counts = indices.list_slots(array.expand(4, 1, 4), indices.Queries(*[array] * 4), array, params)
    indices.fit_schedule(*[array.view(torch.uint8)] * 2, private.LatentLayout(*range(6)), counts, 4)


def launch_every_branch():
    neox = PositionalEmbeddingParams("rope_gpt_neox", RopeParams(dim=64))
    fp8 = {"quant_config": QuantConfig("FP8", [0.5, 0.3], [0.25, 0.1]), "pos_embd_params": neox}
    run_layer(1, 4000, torch.float8_e4m3fn, layer=fp8)  # split, and so merged

    gptj = {"pos_embd_params": PositionalEmbeddingParams("rope_gptj", RopeParams(dim=32))}
    bias = torch.zeros((HEADS + 2 * KV_HEADS) * 64, dtype=torch.bfloat16)
    run_layer(40, 0, layer=gptj, qkv_bias=bias, attention_sinks=torch.zeros(HEADS))

    alibi = PositionalEmbeddingParams("alibi")
    int8 = {"quant_config": QuantConfig("INT8", 0.5, 0.25), "logits_soft_cap": 30.0, "pos_embd_params": alibi}
    run_layer(4, 50, torch.int8, size=48, layer=int8, attention_window_size=20)

    relative = {"pos_embd_params": PositionalEmbeddingParams("relative")}
    custom = {"attention_mask": "custom", "attention_mask_data": [torch.ones(4, 54, dtype=torch.bool)]}
    run_layer(4, 50, layer=relative, relative_attention_bias=torch.zeros(HEADS, 32), **custom)

    run_layer(20, 4000, size=512, graph=True, return_lse=True)  # all three tiles
    run_layer(20, 0, layer={"sink_token_length": 2}, attention_window_size=8)  # which the executor merges
    run_mla(16, 512, torch.float8_e4m3fn, quant_config=QuantConfig("FP8", 0.5))
    run_mla(128, 512)
    run_mla(16, 1024)
    for block in (16, 4096):
        run_layer(2, 4000, key_indices=torch.zeros(2, 64, dtype=torch.int32), key_block=block)
    launch_for_flashinfers_indices()

    keys = torch.zeros(16, KV_HEADS, 64).to(torch.float8_e4m3fn)
    index = torch.zeros(4, dtype=torch.int32)
    gather_keys(keys, keys, index, (0.5, 0.25), torch.bfloat16)
    gather.list_pages(index, index, index, index, index, 4, (1, 1, 0))
    masks.pack_masks(torch.ones(64, dtype=torch.bool), masks.MaskSegments(*[index] * 6), None)


def main():
    run, alignment, report = triton.JITFunction.run, variant._alignment, []

    def compile_only(kernel, *arguments, grid, warmup, **options):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **options)
        fused = options.get("enable_fp_fusion", False)
        report.append({"name": compiled.name, "shared": compiled.metadata.shared, "fused": fused})

    triton.runtime.driver.set_active(H100)
    patch.object(triton.JITFunction, "run", compile_only).start()
    patch.object(launch, "capability", lambda device: (9, 0)).start()
    patch.object(variant, "_alignment", lambda params: alignment(replace(params, device_type="cuda"))).start()
    for module in (gather, merge, write):
        patch.object(module, "triton_twin", lambda name, *_: import_module(f"attnmux.ops.kernels.{name}")).start()
    launch_every_branch()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
