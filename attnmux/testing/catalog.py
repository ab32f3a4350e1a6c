"""The scenarios that every backend must pass or refuse. Each family is a function that is told whether to be large."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, get_args

import torch

from attnmux.errors import InvalidInputError
from attnmux.testing.architectures import architecture_scenarios
from attnmux.testing.models import model_scenarios
from attnmux.testing.parts import (
    ALIBI,
    DTYPES,
    FP8,
    INT8,
    LATENT_FP8,
    RELATIVE,
    TINY_MLA,
    decode,
    deepseek,
    fills,
    prefill,
    rotary,
)
from attnmux.testing.serving import serving_scenarios
from attnmux.testing.sparse_cases import sparse_scenarios
from attnmux.testing.spec import Event, Fill, Fork, Free, Layer, Rewind, Row, Scenario, Step, Tables


def scenarios(size: Literal["full", "small", "tiny"] = "small") -> list[Scenario]:
    """Lists the conformance scenarios.

    Args:
        size: "full" suits a GPU and "small" a CPU. "tiny" is a handful for interpreters and sanitizers.

    Returns:
        The scenarios, each with a name of its own.

    Raises:
        InvalidInputError: `size` is none of those.
    """
    if size == "tiny":
        return list(_tiny())
    if size not in ("full", "small"):
        raise InvalidInputError(f"size must be 'full', 'small' or 'tiny', got {size!r}")
    families = (
        _dense,
        _ragged,
        _star,
        _graphs,
        _latent_prompts,
        _latent_paths,
        model_scenarios,
        _options_on_every_path,
        _kinds_of_decode,
        _traps,
        serving_scenarios,
        architecture_scenarios,
        sparse_scenarios,
    )
    return [scenario for family in families for scenario in family(size == "full")]


def _dense_layer(full: bool) -> Layer:
    return Layer(64, 16) if full else Layer(4, 1)


def _dense(full: bool) -> Iterator[Scenario]:
    """Seven requests whose last pages end exactly full."""
    layer = _dense_layer(full)
    length = 1024 if full else 256
    depth = 32 if full else 2
    for pages in (4, 1):
        base = Scenario("", (layer,), (), dtype=torch.float16, page_size=length // pages)
        for name, cross_keys in [("causal", None), ("full", None), ("cross32", 32), ("cross64", 64)]:
            rows = [Row(request, 32, "context", cross_keys) for request in range(7)]
            yield replace(
                base,
                name=f"dense-{name}-{pages}pages",
                layers=(replace(layer, mask="causal" if name == "causal" else "full"),),
                events=_ending_at(length, rows),
            )
        for attention, cache in itertools.product(("self", "cross"), ("fp16", "fp8")):
            cross = attention == "cross"
            variant = layer
            if cache == "fp8":
                variant = replace(variant, quant=FP8)
            if cross:
                variant = replace(variant, mask="full")
            yield replace(
                base,
                name=f"inflight-{attention}-{cache}-{pages}pages",
                layers=(variant,) * depth,
                events=_ending_at(length, _two_contexts_and_five_decodes(cross)),
                tables="manager" if pages == 4 else "lists",
            )


def _two_contexts_and_five_decodes(cross: bool) -> list[Row]:
    contexts = [Row(request, 32, "context", 64 if cross else None) for request in range(2)]
    decodes = [Row(request, kv_tokens=0 if cross else None) for request in range(2, 7)]
    return contexts + decodes


def _ending_at(length: int, rows: list[Row]) -> tuple[Event, ...]:
    """A step of these rows, after histories with which every request reaches `length` keys."""
    return (*fills([length - row.new_keys for row in rows]), Step(tuple(rows)))


def _ragged(full: bool) -> Iterator[Scenario]:
    """Fresh prompts with and without a cache. One seed gives both the same data."""
    layer = _dense_layer(full)
    page_size = 256 if full else 64
    paged = Scenario("dense-paged", (layer,), (prefill([32, 200, 1, 77]),), dtype=torch.float16, page_size=page_size)
    yield paged
    yield replace(paged, name="dense-ragged", cached=False)
    cross = Step((Row(0, 32, "context", 64), Row(1, 5, "context", 0), Row(2, 9, "context", 3)))
    yield Scenario("dense-ragged-cross", (replace(layer, mask="full"),), (cross,), dtype=torch.float16, cached=False)


def _star(full: bool) -> Iterator[Scenario]:
    """Contexts, queries and generations in one batch, and then contexts in chunks."""
    heads = 32 if full else 4
    rows = (Row(0, 356, "context"), Row(1, 400, "context"), Row(2, 4, "query"), Row(3, 10, "query"), Row(4), Row(5))
    events = (*fills([318, 356, 256, 258], first=2), Step(rows))
    groups_by_layer = [(4,), (4, 2), (4, None, 2)]
    shapes = itertools.product((64, 128), ("fp16", "bf16"), (64, 128, 256))
    for number, (head_dim, dtype, block) in enumerate(shapes):
        if not full and number % 4 != 1:
            continue
        # Each block size meets each pattern of KV heads, and each head size in each dtype.
        groups = groups_by_layer[(number + number // 3) % 3]
        layers = tuple(Layer(heads, heads // group, head_dim) if group else None for group in groups)
        name = f"star-{dtype}-head{head_dim}-block{block}-{len(layers)}layers"
        yield Scenario(name, layers, events, dtype=DTYPES[dtype], page_size=64, star=(block, 64))

    chunks = [prefill([length, 70 - length]) for length in (5, 50, 1, 33)]
    question = Step((Row(0, 6, "query"), Row(1, 1, "query")))
    for block, anchor in [(50, 0), (50, 13), (37, 37)]:
        name = f"star-chunked-block{block}-anchor{anchor}"
        yield Scenario(name, (Layer(),), (*chunks, question, decode(2)), star=(block, anchor))


def _graphs(full: bool) -> Iterator[Scenario]:
    """One capture serves while lengths grow across pages, and requests come and go."""
    heads = 32 if full else 2
    for batch, groups in itertools.product((1, 16), [(1,), (1, 2)]):
        layers = tuple(Layer(heads, heads // group, 64 * len(groups)) for group in groups)
        events = _traffic(batch, longest=1024, steps=100) if full else _traffic(batch, longest=130, steps=12)
        name = f"graph-batch{batch}-{len(layers)}layers"
        yield Scenario(name, layers, events, dtype=torch.float16, page_size=64, graph_batch=batch, repeat=False)


def _traffic(batch: int, longest: int, steps: int) -> tuple[Event, ...]:
    """Decode steps. Some requests end before every fourth one, and the batch fills up before every eighth."""
    rng = random.Random(batch)
    arrivals = enumerate([1, longest, 62, *rng.choices(range(1, longest), k=batch * steps)])
    live: list[int] = []
    events: list[Event] = []
    for step in range(steps):
        if step % 4 == 3:
            num_ending = rng.randint(1, (len(live) + 3) // 4)
            for _ in range(num_ending):
                ending = live.pop(rng.randrange(len(live)))
                events.append(Free(ending))
        wanted = batch if step % 8 == 0 else 1
        while len(live) < wanted:
            request, length = next(arrivals)
            live.append(request)
            events.append(Fill(request, length))
        events.append(Step(tuple(Row(request) for request in live)))
    return tuple(events)


def _latent_prompts(full: bool) -> Iterator[Scenario]:
    """DeepSeek-V3's attention: contexts, then generation."""
    rng = random.Random(0)
    batches = [[10, 12, 5], [100, 300, 20, 10]]
    if full:
        batches += [[253] * 4, [100, 1110, 1000, 1000]]
        batches += [[rng.randint(1, 600) for _ in range(count)] for count in (2, 7)]
    usual_heads = 128 if full else 4
    steps = 10 if full else 3
    for number, lengths in enumerate(batches):
        heads = 16 if number == 4 else usual_heads
        for turn, (cache, quant) in enumerate([("bf16", None), ("fp8", LATENT_FP8)]):
            # The two caches take turns at draft tokens and at a second layer.
            tokens = 4 if (number + turn) % 2 else 1
            depth = 2 if number % 3 == turn else 1
            events = (prefill(lengths), *[decode(len(lengths), tokens)] * steps)
            name = f"mla-{cache}-{len(lengths)}x{max(lengths)}-{tokens}tokens"
            yield Scenario(name, (deepseek(heads, quant),) * depth, events, page_size=64)


def _latent_paths(full: bool) -> Iterator[Scenario]:
    """The same attention in a mixed batch, on the caller's own tables, and under a graph."""
    layers = (deepseek(16 if full else 2),)
    mixed = Step((Row(2, 21, "context"), Row(0, 70), Row(1)))
    yield Scenario("mla-mixed-and-chunked", layers, (prefill([40, 64]), mixed, decode(3)), page_size=64)
    yield Scenario("mla-short-last-page", layers, (Fill(0, 12), decode(1)), page_size=4, tables="host")
    for tokens in (1, 4):
        events = (prefill([62, 5, 130]), decode(3, tokens), decode(1, tokens), decode(2, tokens))
        name = f"mla-graph-{tokens}tokens"
        yield Scenario(name, layers, events, page_size=64, graph_batch=4, draft_tokens=tokens - 1)


def _options_on_every_path(full: bool) -> Iterator[Scenario]:
    """Windows and 8-bit scales apply exactly once on every path: prefill, a later chunk, decode and a graph."""
    events = (prefill([70, 9]), Step((Row(0, 30, "context"), Row(1))), decode(2), decode(2))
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


def _kinds_of_decode(full: bool) -> Iterator[Scenario]:
    """Padded batches, drafts and cross attention under a graph, and rows that share a prefix."""
    padded = (*fills([16, 31, 1, 50]), decode(4), decode(1), decode(3), decode(2))
    for tables in get_args(Tables):
        yield Scenario(f"graph-padding-{tables}", (Layer(),), padded, graph_batch=6, tables=tables)

    drafts = (prefill([30, 14]), decode(2, 4), Rewind(0, 3), Rewind(1, 1), decode(2, 4), decode(1, 4))
    yield Scenario("graph-drafts", (Layer(),), drafts, graph_batch=3, draft_tokens=3)
    yield Scenario("graph-draft-trees", (Layer(mask="custom"),), drafts, graph_batch=3, draft_tokens=3)

    encoder = Step((Row(0, 1, "context", 50), Row(1, 3, "context", 16)))
    decoder = Step((Row(0, kv_tokens=0), Row(1, kv_tokens=0)))
    yield Scenario("graph-cross", (Layer(mask="full"),), (encoder, decoder, decoder), graph_batch=3)

    prefix = Fill(0, 4096 if full else 300)
    forks: list[Event] = [Fork(0, child) for child in range(1, 8)]
    yield Scenario("shared-prefix", (Layer(8, 2),), (prefix, *forks, decode(8, 19), decode(8), decode(8)))


def _traps(full: bool) -> Iterator[Scenario]:
    """Shapes on which kernels and engines have gone wrong before."""
    chunks = [prefill([4, 4])] * 3
    for first, second in [(0, 8), (2, 9)]:
        events = (*fills([first, second]), *chunks)
        yield Scenario(f"chunks-on-{first}-and-{second}-cached", (Layer(),), events, page_size=4, star=(8, 4))

    keys = 4096 if full else 1024
    two_sided = replace(Layer(8, 2) if full else Layer(2, 1), mask="full", window=333)
    yield Scenario("two-sided-window-paged", (two_sided,), (Fill(0, keys - 300), Step((Row(0, 300, "query"),))))
    yield Scenario("two-sided-window-ragged", (two_sided,), (Step((Row(0, keys, "query"),)),), cached=False)

    yield Scenario("masks-off-byte-bounds", (Layer(mask="custom"),), (*fills([2, 2]), prefill([3, 3])))
    plain_after_mask = (Layer(mask="custom"), Layer(), Layer(mask="full"))
    yield Scenario("no-mask-after-a-mask", plain_after_mask, (prefill([5, 20]), prefill([20, 5])), cached=False)

    yield Scenario("merging-128-heads", (Layer(128, 8, sinks=True),), (prefill([110]), decode(1)))
    for group in (5, 7):
        yield Scenario(f"decode-group{group}", (Layer(2 * group, 2),), (*fills([1, 15, 16, 700]), decode(4)))
    skewed = (*fills([3, 8 * keys, 40]), decode(3))
    yield Scenario("decode-skewed-fp8", (Layer(quant=FP8),), skewed, tables="device")

    unordered = Step((Row(0), Row(3, 40, "context"), Row(1, 0), Row(4, 0, "context"), Row(2, 7, "context"), Row(5)))
    yield Scenario("empty-and-unordered-rows", (Layer(),), (*fills([20, 5, 33]), unordered), page_size=1)


def _tiny() -> Iterator[Scenario]:
    """Float32 and float16 without FP8, which is all that Triton's interpreter computes faithfully."""
    events = (Fill(1, 21), Step((Row(0, 19, "context"), Row(1))), decode(2))
    base = Scenario("", (), events, dtype=torch.float32, page_size=4, star=(8, 3), repeat=False)
    layer = Layer(2, 1, 16)
    variants = {
        "plain": layer,
        "streaming": replace(layer, window=9, sink_tokens=2, position=rotary(16)),
        "mask-and-cap": replace(layer, mask="custom", soft_cap=2.0, sinks=True),
        "alibi-chunks": replace(layer, position=ALIBI, chunk=7),
        "relative": replace(layer, position=RELATIVE, mask="full", window=12),
    }
    for name, variant in variants.items():
        yield replace(base, name=f"tiny-{name}", layers=(variant,))
    odd = Layer(3, 1, 24, quant=INT8, position=rotary(8, "rope_gptj"), qkv_bias=True, layout="fused")
    yield replace(base, name="tiny-int8-odd-sizes", layers=(odd,), dtype=torch.float16, page_size=5, tables="device")
    yield replace(base, name="tiny-graph", layers=(layer,), dtype=torch.float16, graph_batch=3)

    image = (Fill(1, 21), Step((Row(0, 19, "query", spans=((3, 12),)), Row(1))), decode(2))
    narrow = replace(layer, v_head_dim=8, window=6)
    readers = (narrow, replace(narrow, kv_source=0))
    yield replace(base, name="tiny-any-batch", layers=readers, events=image, graph_batch=3, graph_tokens=24)
    latent = Layer(2, mla=TINY_MLA, position=rotary(8, "rope_gptj"), window=9)
    yield replace(base, name="tiny-mla", layers=(latent,))
    yield replace(base, name="tiny-key-indices", layers=(replace(layer, key_indices=5, key_block=3),))
