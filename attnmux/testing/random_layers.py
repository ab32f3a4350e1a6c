"""Draws the layers of a random scenario, with the options that they are built and called with."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from attnmux.configs.layer import MLAParams, PositionalEmbeddingParams
from attnmux.configs.sparse import SparseParams
from attnmux.testing.dice import Dice
from attnmux.testing.parts import ALIBI, FP8, INT8, LATENT_FP8, RELATIVE, TINY_MLA, deepseek, rotary, with_head_scales
from attnmux.testing.spec import Layer, Layout, Mask
from attnmux.testing.variants import needs_rare_kernel


class Model(NamedTuple):
    """What `random_model` gives."""

    layers: tuple[Layer | None, ...]
    dtype: torch.dtype
    page_size: int
    cross: bool


class _Variant(NamedTuple):
    """The choices that select a compiled kernel. A window of 1 stands for any, whose size is drawn later."""

    layer: Layer
    dtype: torch.dtype
    page_size: int


_SATURATING_FP8 = FP8.model_copy(update={"k_scale": 0.003, "v_scale": 0.7})
_LATENT_INT8 = INT8.model_copy(update={"v_scale": 1.0})
_TWO_SIDED = RELATIVE.model_copy(update={"bidirectional": True})
_SMALL_MLA = MLAParams(q_lora_rank=None, kv_lora_rank=96, qk_rope_head_dim=64, qk_nope_head_dim=32, v_head_dim=48)

# In these lists, a value that is repeated is drawn more often.
_FEW_VARIANTS = [
    *[_Variant(Layer(8, 2), torch.bfloat16, page_size=16)] * 6,
    _Variant(Layer(5, 1, 64), torch.float16, page_size=5),
    _Variant(Layer(2, 2, 256), torch.bfloat16, page_size=1),
    *[_Variant(Layer(8, 2, window=1), torch.bfloat16, page_size=16)] * 4,
    *[_Variant(Layer(8, 2, quant=FP8), torch.float16, page_size=16)] * 2,
    _Variant(Layer(8, 2, soft_cap=3.0), torch.bfloat16, page_size=16),
    _Variant(Layer(8, 2, position=ALIBI), torch.bfloat16, page_size=16),
    _Variant(Layer(3, 1, 80, quant=INT8), torch.float16, page_size=16),
    _Variant(Layer(4, 2, 32, position=RELATIVE, window=1), torch.float32, page_size=16),
    _Variant(Layer(8, 2, 192, v_head_dim=128), torch.bfloat16, page_size=16),
    _Variant(Layer(8, 1, 512), torch.bfloat16, page_size=16),
    _Variant(replace(deepseek(16), mla=_SMALL_MLA, window=1), torch.bfloat16, page_size=16),
    _Variant(deepseek(16), torch.bfloat16, page_size=16),
    _Variant(deepseek(16, LATENT_FP8), torch.bfloat16, page_size=16),
]
_SELF_MASKS: list[Mask] = ["causal", "causal", "causal", "causal", "full", "causal", "custom"]
_CROSS_MASKS: list[Mask] = ["full", "full", "custom"]
_LAYOUTS: list[Layout] = ["flat", "heads", "strided", "fused"]


def random_model(dice: Dice) -> Model:
    """Draws the layers, and what else selects their kernels."""
    variant = dice.choice(_FEW_VARIANTS) if dice.few else _variant(dice)
    layer = variant.layer
    may_be_cross = not (layer.mla or layer.position or layer.window)
    cross = may_be_cross and dice.chance(0.15)
    layer = _with_call_options(dice, layer, cross)
    if not layer.mla:
        layer = _with_scales_rope_and_bias(dice, layer, cross)
    if layer.rotates and not layer.sink_tokens:
        layer = replace(layer, own_angles=dice.chance(0.15))
    if dice.chance(0.1):
        layer = _with_key_indices(dice, layer)
    elif not (layer.mla or cross or layer.position in (ALIBI, RELATIVE, _TWO_SIDED)) and dice.chance(0.15):
        layer = replace(layer, sparse=_sparse(dice))
    return Model(_stack(dice, layer, variant.dtype), variant.dtype, variant.page_size, cross)


def _variant(dice: Dice) -> _Variant:
    kv_heads = dice.randint(1, 2 if dice.tiny else 3)
    group = dice.choice([1, 2, 3, 4, 7, 8])
    if dice.tiny:
        head_dim = dice.choice([16, 24])
        quant = dice.maybe(0.25, INT8)
        dtypes = [torch.float32, torch.float16]
    else:
        head_dim = dice.choice([32, 64, 64, 80, 104, 128, 128, 192, 256, 512])
        quant = dice.maybe(0.3, INT8, FP8, _SATURATING_FP8)
        dtypes = [torch.float32, torch.float16, torch.bfloat16]
    layer = Layer(
        kv_heads * group,
        kv_heads,
        head_dim,
        v_head_dim=dice.maybe(0.2, head_dim // 2, head_dim - 8),
        quant=quant,
        position=dice.maybe(0.2, ALIBI, RELATIVE, _TWO_SIDED),
        soft_cap=dice.maybe(0.15, 2.0, 30.0),
        window=dice.maybe(0.35, 1),
        batch_invariant=dice.chance(0.05),
    )
    if dice.chance(0.15):
        layer = _latent(dice, group, layer)
    return _Variant(layer, dice.choice(dtypes), page_size=dice.choice([1, 3, 4, 16, 16, 64, 100]))


def _latent(dice: Dice, heads: int, like: Layer) -> Layer:
    """An MLA layer with the window, the cap and the `batch_invariant` of another."""
    if dice.tiny:
        position = dice.maybe(0.8, rotary(8, "rope_gptj"))
        layer = Layer(heads, mla=TINY_MLA, position=position, quant=dice.maybe(0.25, _LATENT_INT8))
    else:
        layer = deepseek(heads, dice.maybe(0.4, LATENT_FP8))
        layer = replace(layer, mla=dice.choice([layer.mla, _SMALL_MLA]))
    if layer.mla and dice.chance(0.25):
        odd = {"qk_rope_head_dim": 0, "v_head_dim": 24, "kv_lora_rank": dice.choice([layer.mla.qk_nope_head_dim, 40])}
        layer = replace(layer, mla=layer.mla.model_copy(update=odd), position=None)
    return replace(layer, window=like.window, soft_cap=like.soft_cap, batch_invariant=like.batch_invariant)


def _with_call_options(dice: Dice, layer: Layer, cross: bool) -> Layer:
    sink_tokens = window = chunk = None
    if layer.window:
        sink_tokens = dice.maybe(0.35, 1, 4)
        window = dice.length() + (sink_tokens or 0)
    mask: Mask = "causal"
    if not sink_tokens:
        mask = dice.choice(_CROSS_MASKS if cross else _SELF_MASKS)
    if not cross:
        chunk = dice.maybe(0.12, dice.length() + 1)
    # In a narrow output, FP8's rounding alone may exceed the tolerance.
    value_size = layer.mla.v_head_dim if layer.mla else layer.cache_shape.value_size
    wide = layer.heads * value_size >= 256
    return replace(
        layer,
        window=window,
        sink_tokens=sink_tokens,
        mask=mask,
        chunk=chunk,
        sinks=dice.chance(0.2),
        out_scale=dice.maybe(0.08 if wide else 0, 24.0, 300.0),
        own_output=dice.chance(0.2),
        layout=dice.choice(_LAYOUTS),
    )


def _with_scales_rope_and_bias(dice: Dice, layer: Layer, cross: bool) -> Layer:
    divided = replace(layer, q_scaling=1.7)
    scaled = replace(layer, softmax_scale=1.2 / layer.head_dim**0.5)
    layer = dice.choice([layer, layer, divided, scaled])
    if layer.quant and dice.chance(0.4):
        layer = replace(layer, quant=with_head_scales(layer.quant, layer.kv_heads))
    if cross:
        return layer
    if layer.position is None and dice.chance(0.5):
        layer = replace(layer, position=_rope(dice, layer.head_dim))
    return replace(layer, qkv_bias=dice.chance(0.15))


def _with_key_indices(dice: Dice, layer: Layer) -> Layer:
    count = dice.choice([1, 5, dice.length(), 3 * dice.length()])
    block = dice.choice([1, 16] if dice.few else [1, 1, 3, 4, 16, 64])
    return replace(layer, key_indices=count, key_block=block, indices_by_head=dice.chance(0.5))


def _sparse(dice: Dice) -> SparseParams:
    """Random keys give all pages about the same weight, so only a threshold near 1 drops any."""
    threshold = dice.maybe(0.7, 0.0, 0.7, 0.9, 0.97, 1.0)
    return SparseParams(
        decode_tokens=dice.maybe(1 if threshold is None else 0.7, 1, dice.length(), 4 * dice.length()),
        prefill_threshold=threshold,
        recent_tokens=dice.choice([1, 1, dice.length()]),
        dense_prompt_tokens=dice.choice([1, 1, dice.length()]),
    )


def _rope(dice: Dice, head_dim: int) -> PositionalEmbeddingParams:
    dim = head_dim if dice.few else dice.choice([head_dim, head_dim, head_dim // 2, 8])
    half = dim // 2
    original = dice.length() + 16
    lengths = {"original_max_positions": original, "max_positions": 64 * original}
    factors = {name: [dice.uniform(1, 5) for _ in range(half)] for name in ("short_factor", "long_factor")}
    section = (half - 2 * (half // 3), half // 3, half // 3)
    scalings: list[dict[str, Any]] = [
        {},
        {"rotated_pairs": half // 4},
        {"scale_type": "linear", "scale": 3},
        {"scale_type": "dynamic", "scale": 2, "max_positions": original},
        {"scale_type": "llama3", "scale": 8, "high_freq_factor": dice.choice([1, 4]), **lengths},
        {"scale_type": "yarn", "scale": 4, "truncate": dice.chance(0.5), **lengths},
        {"scale_type": "longrope", "attention_factor": 1.1, **factors, **lengths},
        {"scale_type": "longrope", "short_mscale": dice.choice([0.9, 1]), "long_mscale": 1.1, **factors, **lengths},
        {"mrope_section": section},
        {"mrope_section": section, "mrope_interleaved": True},
    ]
    fields = dice.choice(scalings)
    kind = "mrope" if "mrope_section" in fields else dice.choice(["rope_gpt_neox", "rope_gptj"])
    return rotary(dim, kind, theta=dice.choice([1e4, 1e6]), **fields)


def _stack(dice: Dice, layer: Layer, dtype: torch.dtype) -> tuple[Layer | None, ...]:
    """The layer alone, with a second one, or with one that reads its keys and values."""
    second = replace(layer, sinks=False, uses_spans=dice.chance(0.7))
    if layer.key_indices and dice.chance(0.5):  # The two share a plan all the same.
        second = replace(second, key_indices=layer.key_indices + 9, indices_by_head=not layer.indices_by_head)
    if not layer.mla and dice.chance(0.15):
        reader = replace(second, kv_source=0)
        return dice.choice([(layer, reader), (layer, second, reader), (layer, reader, second)])
    if layer.window:
        second = replace(second, window=dice.maybe(0.5, layer.window + 7))
    if not layer.mla and layer.head_dim <= 256 and dice.chance(0.3):
        wider = replace(second, head_dim=2 * layer.head_dim, v_head_dim=None, softmax_scale=None)
        if not dice.few or (layer.head_dim in (128, 256) and not needs_rare_kernel(wider, dtype)):
            second = wider
    return dice.choice([(layer,), (layer,), (layer, second), (second, None, layer)])
