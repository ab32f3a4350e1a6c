"""The scenarios that every backend must pass or refuse."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from attnmux.configs.layer import MLAParams, PositionalEmbeddingParams, PositionEmbeddingType, QuantAlgo, QuantConfig
from attnmux.configs.rope import RopeParams, RotaryScalingType
from attnmux.errors import InvalidInputError
from attnmux.testing.spec import Event, Fill, Fork, Free, Layer, Reorder, Rewind, Row, Scenario, Step
from attnmux.testing.variants import needs_rare_kernel

FP8 = QuantConfig(kv_cache_quant_algo=QuantAlgo.FP8, k_scale=0.25, v_scale=0.5)
INT8 = QuantConfig(kv_cache_quant_algo=QuantAlgo.INT8, k_scale=0.03, v_scale=0.04)
LATENT_FP8 = QuantConfig(kv_cache_quant_algo=QuantAlgo.FP8, k_scale=0.3)
ALIBI = PositionalEmbeddingParams(type=PositionEmbeddingType.alibi)
RELATIVE = PositionalEmbeddingParams(type=PositionEmbeddingType.relative)
_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def scenarios(size: Literal["full", "small", "tiny"] = "small") -> list[Scenario]:
    """Lists them at "full" size for a GPU or "small" for a CPU; "tiny" is a handful for interpreters and sanitizers."""
    if size == "tiny":
        return list(_tiny())
    if size not in ("full", "small"):
        raise InvalidInputError(f"size must be 'full', 'small' or 'tiny', got {size!r}")
    families = (_dense, _star, _graphs, _latent, _models, _paths, _traps)
    return [scenario for family in families for scenario in family(size == "full")]


def rotary(dim: int, kind: str = "rope_gpt_neox", **fields: Any) -> PositionalEmbeddingParams:
    return PositionalEmbeddingParams(type=PositionEmbeddingType(kind), rope=RopeParams(dim=dim, **fields))


def deepseek(heads: int, quant: QuantConfig | None = None) -> Layer:
    rope = RopeParams(
        dim=64,
        scale_type=RotaryScalingType.yarn,
        scale=40,
        max_positions=163840,
        original_max_positions=4096,
        mscale_all_dim=1,
    )
    return Layer(
        heads,
        mla=MLAParams(q_lora_rank=1536, kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128),
        position=PositionalEmbeddingParams(type=PositionEmbeddingType.yarn, rope=rope, is_neox=False),
        q_scaling=(0.1 * math.log(40) + 1) ** -2,
        quant=quant,
    )


def _fill(lengths: Sequence[int], first: int = 0) -> list[Event]:
    return [Fill(request, length) for request, length in enumerate(lengths, first) if length]


def _prefill(lengths: Sequence[int]) -> Step:
    return Step(tuple(Row(request, length, "context") for request, length in enumerate(lengths)))


def _decode(rows: int, tokens: int = 1) -> Step:
    return Step(tuple(Row(request, tokens) for request in range(rows)))


def _dense(full: bool) -> Iterator[Scenario]:
    """Seven requests whose caches end exactly full."""
    layer, total = (Layer(64, 16), 1024) if full else (Layer(4, 1), 256)
    for pages in (4, 1):
        base = Scenario("", (layer,), (), torch.float16, total // pages)
        for name, keys in [("causal", None), ("full", None), ("cross32", 32), ("cross64", 64)]:
            events = (*_fill([total - (keys or 32)] * 7), Step(tuple(Row(i, 32, "context", keys) for i in range(7))))
            layers = (replace(layer, mask="causal" if name == "causal" else "full"),)
            yield replace(base, name=f"dense-{name}-{pages}pages", layers=layers, events=events)
        for cross, quant in itertools.product((False, True), (None, FP8)):
            rows = [Row(i, 32, "context", 64 if cross else None) for i in range(2)]
            rows += [Row(i, kv_tokens=0 if cross else None) for i in range(2, 7)]
            yield replace(
                base,
                name=f"inflight-{'cross' if cross else 'self'}-{'fp8' if quant else 'fp16'}-{pages}pages",
                layers=(replace(layer, quant=quant, mask="full" if cross else "causal"),) * (32 if full else 2),
                events=(*_fill([total - row.new_keys for row in rows]), Step(tuple(rows))),
                tables="manager" if pages == 4 else "lists",
            )
    # One seed gives both the same data.
    fresh = Scenario("dense-paged", (layer,), (_prefill([32, 200, 1, 77]),), torch.float16, total // 4)
    yield from (fresh, replace(fresh, name="dense-ragged", cached=False))
    encoder = Step((Row(0, 32, "context", 64), Row(1, 5, "context", 0), Row(2, 9, "context", 3)))
    yield Scenario("dense-ragged-cross", (replace(layer, mask="full"),), (encoder,), torch.float16, cached=False)


def _star(full: bool) -> Iterator[Scenario]:
    """Contexts, queries and generations in one batch."""
    heads = 32 if full else 4
    rows = (Row(0, 356, "context"), Row(1, 400, "context"), Row(2, 4, "query"), Row(3, 10, "query"), Row(4), Row(5))
    events = (*_fill([318, 356, 256, 258], first=2), Step(rows))
    groups = [(4,), (4, 2), (4, None, 2)]
    # Each block size meets each pattern of KV heads, and each head size in each dtype.
    for number, (size, dtype, block) in enumerate(itertools.product((64, 128), ("fp16", "bf16"), (64, 128, 256))):
        if full or number % 4 == 1:
            pattern = groups[(number + number // 3) % 3]
            layers = tuple(Layer(heads, heads // group, size) if group else None for group in pattern)
            name = f"star-{dtype}-head{size}-block{block}-{len(layers)}layers"
            yield Scenario(name, layers, events, _DTYPES[dtype], 64, star=(block, 64))
    chunks = [_prefill([n, 70 - n]) for n in (5, 50, 1, 33)]
    question = Step((Row(0, 6, "query"), Row(1, 1, "query")))
    for block, anchor in [(50, 0), (50, 13), (37, 37)]:
        name = f"star-chunked-block{block}-anchor{anchor}"
        yield Scenario(name, (Layer(),), (*chunks, question, _decode(2)), star=(block, anchor))


def _graphs(full: bool) -> Iterator[Scenario]:
    """One capture serves while lengths grow across pages, and requests come and go."""
    heads, longest, steps = (32, 1024, 100) if full else (2, 130, 12)
    for batch, groups in itertools.product((1, 16), [(1,), (1, 2)]):
        rng = random.Random(batch)
        arrivals = enumerate([1, longest, 62, *rng.choices(range(1, longest), k=batch * steps)])
        live: list[int] = []
        events: list[Event] = []
        for step in range(steps):
            if step % 4 == 3:
                events += [
                    Free(live.pop(rng.randrange(len(live)))) for _ in range(rng.randint(1, (len(live) + 3) // 4))
                ]
            while not live or (step % 8 == 0 and len(live) < batch):
                request, length = next(arrivals)
                live.append(request)
                events.append(Fill(request, length))
            events.append(Step(tuple(Row(request) for request in live)))
        layers = tuple(Layer(heads, heads // group, 64 * len(groups)) for group in groups)
        name = f"graph-batch{batch}-{len(layers)}layers"
        yield Scenario(name, layers, tuple(events), torch.float16, 64, graph_batch=batch, repeat=False)


def _latent(full: bool) -> Iterator[Scenario]:
    """DeepSeek-V3's attention: contexts, then generation."""
    rng = random.Random(0)
    contexts = [[10, 12, 5], [100, 300, 20, 10], [253] * 4, [100, 1110, 1000, 1000]]
    contexts += [[rng.randint(1, 600) for _ in range(count)] for count in (2, 7)]
    many, few, steps = (128, 16, 10) if full else (4, 2, 3)
    for (number, lengths), fp8 in itertools.product(enumerate(contexts), (False, True)):
        if full or number < 2:
            tokens, heads = 4 if (number + fp8) % 2 else 1, few if number == 4 else many
            layers = (deepseek(heads, LATENT_FP8 if fp8 else None),) * (2 if number % 3 == fp8 else 1)
            events = (_prefill(lengths), *[_decode(len(lengths), tokens)] * steps)
            name = f"mla-{'fp8' if fp8 else 'bf16'}-{len(lengths)}x{max(lengths)}-{tokens}tokens"
            yield Scenario(name, layers, events, page_size=64)
    layers = (deepseek(few),)
    mixed = Step((Row(2, 21, "context"), Row(0, 70), Row(1)))
    yield Scenario("mla-mixed-and-chunked", layers, (_prefill([40, 64]), mixed, _decode(3)), page_size=64)
    yield Scenario("mla-short-last-page", layers, (Fill(0, 12), _decode(1)), page_size=4, tables="host")
    for tokens in (1, 4):
        events = (_prefill([62, 5, 130]), *(_decode(rows, tokens) for rows in (3, 1, 2)))
        name = f"mla-graph-{tokens}tokens"
        yield Scenario(name, layers, events, page_size=64, graph_batch=4, draft_tokens=tokens - 1)


_MODEL_AXES: dict[str, Sequence[Any]] = {
    "dtype": list(_DTYPES),
    "head": [32, 64, 80, 96, 104, 112, 128, 160, 256, 64, 128, 128],
    "group": [1, 2, 3, 4, 5, 7, 8, 16, "all"],
    "context": [1, 45, 82, 528, 1016, 2048],
    "paged": [True, True, False],
    "cache": ["plain", "plain", "int8", "fp8"],
    "rope": [None, "rope_gpt_neox", "rope_gptj"],
    "theta": [1e4, 1e6],
    "scaling": [("none", 1), ("linear", 2), ("linear", 3), ("dynamic", 2), ("dynamic", 3)],
    "bias": [False, True],
    "beams": [1, 2, 4],
    "view": ["causal", "causal", "custom", "streaming"],
}


def _models(full: bool) -> Iterator[Scenario]:
    """Fused QKV, a context and seven generation steps. Each value of each axis comes up, paired at random."""
    rng, count = random.Random(0), 36 if full else 12
    columns = {name: rng.sample(([*values] * count)[:count], count) for name, values in _MODEL_AXES.items()}
    for number in range(count):
        yield _model(number, full, rng, **{name: column[number] for name, column in columns.items()})


def _model(number: int, full: bool, rng: random.Random, **axes: Any) -> Scenario:
    size, beams, context = axes["head"], axes["beams"], axes["context"] if full else min(axes["context"], 200)
    heads, kv_heads = (12, 1) if axes["group"] == "all" else (2 * axes["group"], 2)
    scaling, factor = axes["scaling"]
    streaming = axes["view"] == "streaming"
    rope = {"theta": axes["theta"], "scale_type": scaling, "scale": factor, "max_positions": context + 3}
    layer = Layer(
        heads,
        kv_heads,
        size,
        quant={"plain": None, "int8": INT8, "fp8": FP8}[axes["cache"]],
        position=axes["rope"] and rotary(size // 2 if axes["rope"] == "rope_gptj" else size, axes["rope"], **rope),
        mask="custom" if axes["view"] == "custom" else "causal",
        sink_tokens=4 if streaming else None,
        window=max(context // 2, 6) if streaming else None,
        qkv_bias=axes["bias"],
        layout="fused",
    )
    dtype = next(name for name in (axes["dtype"], "bf16", "fp32") if not needs_rare_kernel(layer, _DTYPES[name]))
    events: list[Event] = [_prefill([context, (context + 1) // 2])]
    events += [Fork(request % 2, request) for request in range(2, 2 * beams)]
    for _ in range(7):
        events.append(_decode(2 * beams))
        for first in range(2 if beams > 1 else 0):
            events.append(Reorder(tuple(range(first, 2 * beams, 2)), tuple(rng.choices(range(beams), k=beams))))
    name = f"model{number}-{dtype}-head{size}-group{axes['group']}-{axes['cache']}-{axes['view']}-{beams}beams"
    page_size = 16 if axes["paged"] else context + 7
    return Scenario(name, (layer,), tuple(events), _DTYPES[dtype], page_size, release_pages=streaming, seed=number)


def _paths(full: bool) -> Iterator[Scenario]:
    """Windows and 8-bit scales apply exactly once on every path: prefill, a later chunk, decode and a graph."""
    events = (_prefill([70, 9]), Step((Row(0, 30, "context"), Row(1))), _decode(2), _decode(2))
    layers = {
        "window1": Layer(window=1),
        "window8": Layer(window=8),
        "window33": Layer(head_dim=64, window=33),
        "fp8-scales": Layer(quant=FP8),
        "int8-scales": Layer(quant=INT8),
        "streaming": Layer(window=24, sink_tokens=4, position=rotary(128)),
        "sinks": Layer(sinks=True),
    }
    for name, layer in layers.items():
        yield Scenario(f"{name}-eager", (layer,), events, tables="host")
        yield Scenario(f"{name}-graph", (layer,), events, graph_batch=3, release_pages=layer.window is not None)
    windows = (Layer(window=8), Layer(), Layer(window=40), Layer(window=8))
    yield Scenario("graph-two-windows", windows, events, graph_batch=2)
    yield Scenario("graph-two-windows-released", windows, events, graph_batch=2, release_pages=True)
    for tables in ("manager", "lists", "host", "device"):
        steps = (*_fill([16, 31, 1, 50]), _decode(4), _decode(1), _decode(3), _decode(2))
        yield Scenario(f"graph-padding-{tables}", (Layer(),), steps, graph_batch=6, tables=tables)
    drafts = (_prefill([30, 14]), _decode(2, 4), Rewind(0, 3), Rewind(1, 1), _decode(2, 4), _decode(1, 4))
    yield Scenario("graph-drafts", (Layer(),), drafts, graph_batch=3, draft_tokens=3)
    yield Scenario("graph-draft-trees", (Layer(mask="custom"),), drafts, graph_batch=3, draft_tokens=3)
    encoder = Step((Row(0, 1, "context", 50), Row(1, 3, "context", 16)))
    decoder = Step((Row(0, kv_tokens=0), Row(1, kv_tokens=0)))
    yield Scenario("graph-cross", (Layer(mask="full"),), (encoder, decoder, decoder), graph_batch=3)
    prefix: list[Event] = [Fill(0, 4096 if full else 300), *(Fork(0, child) for child in range(1, 8))]
    yield Scenario("shared-prefix", (Layer(8, 2),), (*prefix, _decode(8, 19), _decode(8), _decode(8)))


def _traps(full: bool) -> Iterator[Scenario]:
    """Shapes on which kernels and engines have gone wrong before."""
    chunks = [_prefill([4, 4])] * 3
    for first, second in [(0, 8), (2, 9)]:
        events = (*_fill([first, second]), *chunks)
        yield Scenario(f"chunks-on-{first}-and-{second}-cached", (Layer(),), events, page_size=4, star=(8, 4))
    keys = 4096 if full else 1024
    wide = Layer(8, 2, mask="full", window=333) if full else Layer(2, 1, mask="full", window=333)
    yield Scenario("two-sided-window-paged", (wide,), (Fill(0, keys - 300), Step((Row(0, 300, "query"),))))
    yield Scenario("two-sided-window-ragged", (wide,), (Step((Row(0, keys, "query"),)),), cached=False)
    yield Scenario("masks-off-byte-bounds", (Layer(mask="custom"),), (*_fill([2, 2]), _prefill([3, 3])))
    plain_after_mask = (Layer(mask="custom"), Layer(), Layer(mask="full"))
    yield Scenario("no-mask-after-a-mask", plain_after_mask, (_prefill([5, 20]), _prefill([20, 5])), cached=False)
    yield Scenario("merging-128-heads", (Layer(128, 8, sinks=True),), (_prefill([110]), _decode(1)))
    for group in (5, 7):
        yield Scenario(f"decode-group{group}", (Layer(2 * group, 2),), (*_fill([1, 15, 16, 700]), _decode(4)))
    skewed = (*_fill([3, 8 * keys, 40]), _decode(3))
    yield Scenario("decode-skewed-fp8", (Layer(quant=FP8),), skewed, tables="device")
    unordered = Step((Row(0), Row(3, 40, "context"), Row(1, 0), Row(4, 0, "context"), Row(2, 7, "context"), Row(5)))
    yield Scenario("empty-and-unordered-rows", (Layer(),), (*_fill([20, 5, 33]), unordered), page_size=1)


def _tiny() -> Iterator[Scenario]:
    """Float32 and float16 without FP8, which is all that Triton's interpreter computes faithfully."""
    events = (Fill(1, 21), Step((Row(0, 19, "context"), Row(1))), _decode(2))
    base = Scenario("", (), events, torch.float32, 4, star=(8, 3), repeat=False)
    layer = Layer(2, 1, 16)
    layers = {
        "plain": layer,
        "streaming": replace(layer, window=9, sink_tokens=2, position=rotary(16)),
        "mask-and-cap": replace(layer, mask="custom", soft_cap=2.0, sinks=True),
        "alibi-chunks": replace(layer, position=ALIBI, chunk=7),
        "relative": replace(layer, position=RELATIVE, mask="full", window=12),
    }
    for name, variant in layers.items():
        yield replace(base, name=f"tiny-{name}", layers=(variant,))
    odd = Layer(3, 1, 24, quant=INT8, position=rotary(8, "rope_gptj"), qkv_bias=True, layout="fused")
    yield replace(base, name="tiny-int8-odd-sizes", layers=(odd,), dtype=torch.float16, page_size=5, tables="device")
    yield replace(base, name="tiny-graph", layers=(layer,), dtype=torch.float16, graph_batch=3)
