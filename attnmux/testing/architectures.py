"""Scenarios with the layers of particular models: unusual heads, shared keys and values, and images."""

from collections.abc import Iterator
from dataclasses import replace

from attnmux.configs.layer import MLAParams
from attnmux.testing.parts import FP8, decode, deepseek, prefill, rotary, with_head_scales
from attnmux.testing.spec import Fork, Layer, Row, Scenario, Step

_EVENTS = (prefill([70, 9]), Step((Row(0, 30, "context"), Row(1))), Fork(0, 2), decode(3), decode(2))


def architecture_scenarios(full: bool) -> Iterator[Scenario]:
    """Each runs a prefill, a later chunk and decode steps."""
    yield from _heads()
    yield from _latent_layers(full)
    yield from _images()


def _heads() -> Iterator[Scenario]:
    sliding = Layer(window=8, position=rotary(128))
    wide = Layer(4, 1, 512, position=rotary(512, theta=1e6, rotated_pairs=64))
    gemma = (sliding, wide, replace(sliding, kv_source=0), replace(wide, kv_source=1))
    yield Scenario("gemma4", gemma, _EVENTS, graph_batch=3, release_pages=True, repeat=False)

    mimo = Layer(4, 2, 192, v_head_dim=128, position=rotary(64), sinks=True, layout="fused")
    yield Scenario("narrow-values", (mimo,), _EVENTS, graph_batch=3)

    scaled = Layer(quant=with_head_scales(FP8, 2))
    yield Scenario("fp8-head-scales", (scaled, replace(scaled, kv_source=0), Layer(quant=FP8)), _EVENTS, graph_batch=3)


def _latent_layers(full: bool) -> Iterator[Scenario]:
    """Sizes and options that FlashInfer's MLA kernel lacks."""
    usual = deepseek(16 if full else 2)
    sizes = MLAParams(q_lora_rank=None, kv_lora_rank=256, qk_rope_head_dim=64, qk_nope_head_dim=96, v_head_dim=64)
    layers = {
        "other-sizes-window": replace(usual, mla=sizes, window=33),
        "trees": replace(usual, mask="custom"),
        "batch-invariant": replace(usual, batch_invariant=True),
    }
    events = (prefill([70, 9]), Step((Row(0, 30), Row(1))), decode(2, 3), decode(1, 3))
    for name, layer in layers.items():
        yield Scenario(f"mla-{name}", (layer,), events, graph_batch=2, draft_tokens=2, repeat=False)


def _images() -> Iterator[Scenario]:
    """Spans at a row's start, middle and end, side by side, wider than the window, and in a later chunk."""
    prompts = (Row(0, 150, "context", spans=((0, 5), (20, 60), (60, 140))), Row(1, 9, "context"))
    chunks = (Row(1, 30, "query", spans=((14, 30),)), Row(0))
    events = (Step(prompts), Step(chunks), decode(2))
    mrope = rotary(128, "mrope", mrope_section=(24, 20, 20), mrope_interleaved=True)
    layers = (Layer(position=mrope), Layer(window=8, position=rotary(128), own_angles=True), Layer(uses_spans=False))
    base = Scenario("image-spans", layers, events, position_ids=True, repeat=False)
    yield base
    yield replace(base, name="image-spans-any-batch", graph_batch=2, graph_tokens=160)
