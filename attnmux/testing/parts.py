"""The options, layers and events that scenarios are built from."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from attnmux.configs.layer import MLAParams, PositionalEmbeddingParams, PositionEmbeddingType, QuantAlgo, QuantConfig
from attnmux.configs.rope import RopeParams, RotaryScalingType
from attnmux.testing.spec import Event, Fill, Fork, Layer, Row, Step

FP8 = QuantConfig(kv_cache_quant_algo=QuantAlgo.FP8, k_scale=0.25, v_scale=0.5)
INT8 = QuantConfig(kv_cache_quant_algo=QuantAlgo.INT8, k_scale=0.03, v_scale=0.04)
LATENT_FP8 = QuantConfig(kv_cache_quant_algo=QuantAlgo.FP8, k_scale=0.3)
ALIBI = PositionalEmbeddingParams(type=PositionEmbeddingType.alibi)
RELATIVE = PositionalEmbeddingParams(type=PositionEmbeddingType.relative)
TINY_MLA = MLAParams(q_lora_rank=None, kv_lora_rank=24, qk_rope_head_dim=8, qk_nope_head_dim=12, v_head_dim=10)
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def rotary(dim: int, kind: str = "rope_gpt_neox", **fields: Any) -> PositionalEmbeddingParams:
    """A rotary embedding of the given kind. `fields` are those of `RopeParams`."""
    return PositionalEmbeddingParams(type=PositionEmbeddingType(kind), rope=RopeParams(dim=dim, **fields))


def with_head_scales(quant: QuantConfig, kv_heads: int) -> QuantConfig:
    """The same format with a scale for each KV head. No two heads' scales are equal, or a power of two apart."""
    spread = 1 + 0.37 * np.arange(kv_heads)
    return QuantConfig(
        kv_cache_quant_algo=quant.kv_cache_quant_algo,
        k_scale=tuple(spread * quant.k_scale),
        v_scale=tuple(spread[::-1] * quant.v_scale),
    )


def deepseek(heads: int, quant: QuantConfig | None = None) -> Layer:
    """DeepSeek-V3's latent attention, with any number of heads."""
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
        q_scaling=(0.1 * math.log(rope.scale) + 1) ** -2,
        quant=quant,
    )


def fills(lengths: Sequence[int], first: int = 0) -> list[Event]:
    """Histories of these lengths for the requests from `first` on. A length of 0 starts no request."""
    return [Fill(request, length) for request, length in enumerate(lengths, first) if length]


def nested_forks(prompt: int, questions: Sequence[int], samples: int) -> list[Event]:
    """A system prompt, questions of these lengths after it, and samples of each. The requests count from 0."""
    askers = range(len(questions))
    events: list[Event] = [Fill(0, prompt)]
    events += [Fork(0, request) for request in askers[1:]]
    events.append(Step(tuple(Row(request, questions[request]) for request in askers)))
    events += [Fork(request % len(askers), request) for request in range(len(askers), samples * len(askers))]
    return events


def prefill(lengths: Sequence[int]) -> Step:
    """A step of context rows of these lengths, for the requests from 0 on."""
    return Step(tuple(Row(request, length, "context") for request, length in enumerate(lengths)))


def decode(rows: int, tokens: int = 1) -> Step:
    """A step of generation rows for the requests from 0 on."""
    return Step(tuple(Row(request, tokens) for request in range(rows)))
