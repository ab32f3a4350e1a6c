"""Checks a backend on a real model's queries, keys and values, whose outliers random inputs lack.

python -m benchmarks.record_qkv record FILE                       (needs the model)
python -m benchmarks.record_qkv check FILE --backend FLASHINFER   (needs only the file)
"""

import argparse
from pathlib import Path
from typing import Any

import torch

from attnmux import KvCacheConfig, KVCacheManager, create_attention
from attnmux.testing import TOLERANCES, reference_attention, relative_error

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, TOKENS, DECODE_STEPS = (0, 11, 20, 29), 700, 8
TEXT = Path(__file__).parents[1] / "LICENSE"


def record(path: Path) -> None:
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    layers = {}

    def attention(module: Any, *tensors: Any, **keywords: Any) -> Any:
        if module.layer_idx in LAYERS:
            layers[module.layer_idx] = [x[0].transpose(0, 1).to(torch.bfloat16).contiguous() for x in tensors[:3]]
        return AttentionInterface()["sdpa"](module, *tensors, **keywords)

    AttentionInterface.register("recording", attention)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="recording")
    tokens = AutoTokenizer.from_pretrained(MODEL).encode(" ".join(TEXT.read_text().split()))[:TOKENS]
    with torch.no_grad():
        model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(layers, path)
    print(f"{path}: {len(tokens)} tokens of layers {list(layers)}, {path.stat().st_size / 1e6:.1f} MB")


def check(path: Path, backend: str) -> bool:
    """Each recorded layer is one request, so every step is a batch."""
    recorded = torch.load(path, weights_only=True)
    q, k, _ = next(iter(recorded.values()))
    (total, heads, size), kv_heads, ids = q.shape, k.shape[1], list(recorded)
    config = KvCacheConfig(max_tokens=len(ids) * (total + 16))
    cache = KVCacheManager(
        config, num_layers=1, num_kv_heads=kv_heads, head_dim=size, tokens_per_block=16, dtype=q.dtype
    )
    layer = create_attention(backend, 0, heads, size, kv_heads)
    metadata = layer.Metadata(max_num_requests=len(ids), max_num_tokens=len(ids) * total, kv_cache_manager=cache)
    q, k, v = (torch.stack(tensors).to(cache.device) for tensors in zip(*recorded.values(), strict=True))

    prefilled, decoded = total * 2 // 3, total - DECODE_STEPS
    spans = [slice(0, prefilled), slice(prefilled, decoded), *(slice(t, t + 1) for t in range(decoded, total))]
    outputs = []
    for span in spans:
        with metadata.step(ids, [span.stop - span.start] * len(ids)):
            output = layer.forward(*(x[:, span].flatten(0, 1) for x in (q, k, v)), metadata)
        outputs.append(output.unflatten(0, (len(ids), -1)))

    limit, errors = TOLERANCES[q.dtype], []
    print(f"{backend} on {cache.device}: the worst token's relative error, limit {limit}")
    for row, output in enumerate(torch.cat(outputs, dim=1)):
        expected, _ = reference_attention(q[row], k[row], v[row])
        phases = {"prefill": spans[0], "chunk": spans[1], "decode": slice(decoded, total)}
        found = {name: relative_error(output[span], expected[span]) for name, span in phases.items()}
        print(f"layer {ids[row]:2}: " + "  ".join(f"{name} {error:.4f}" for name, error in found.items()))
        errors += found.values()
    return max(errors) <= limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--backend", default="AUTO")
    args = parser.parse_args()
    if args.action == "record":
        record(args.file)
    elif not check(args.file, args.backend):
        raise SystemExit("FAILED: an error is above the limit")


if __name__ == "__main__":
    main()
