"""The configuration types on their own."""

import numpy as np
import pytest
import torch

from attnmux import (
    InvalidInputError,
    MLAParams,
    PositionalEmbeddingParams,
    PositionEmbeddingType,
    QuantConfig,
    RopeParams,
    RotaryScalingType,
)

HUGE = 2**70
MLA = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


@pytest.mark.parametrize("scale_type", RotaryScalingType)
def test_only_dynamic_scaling_and_longrope_follow_the_length(scale_type):
    lengths = {"max_positions": 64, "original_max_positions": 16}
    rope = RopeParams(2, scale_type=scale_type, short_factor=[1], long_factor=[2], **lengths)
    assert rope.follows_length == (scale_type in ("dynamic", "longrope"))


@pytest.mark.parametrize(
    ("config_type", "fields", "name"),
    [
        *((RopeParams, {"dim": 8}, name) for name in ("dim", "max_positions", "original_max_positions")),
        *((MLAParams, MLA, name) for name in MLAParams.model_fields),
        (PositionalEmbeddingParams, {"type": "relative"}, "max_distance"),
    ],
)
def test_an_integer_that_would_overflow_is_refused(config_type, fields, name):
    with pytest.raises(InvalidInputError, match=f"{name}={HUGE}"):
        config_type(**fields | {name: HUGE})


def test_which_position_embeddings_are_rotary():
    rotary = {kind for kind in PositionEmbeddingType if kind.is_rope()}
    assert rotary == {"rope_gpt_neox", "rope_gptj", "yarn", "long_rope", "mrope"}


LONGROPE = {"scale_type": "longrope", "max_positions": 64, "original_max_positions": 16}
LONGROPE |= {"short_factor": [1] * 4, "long_factor": [2] * 4}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mrope_interleaved": True}, "needs mrope_section"),
        ({"mrope_interleaved": True, "mrope_section": (1, 2, 1)}, "more than every third"),
        ({"rotated_pairs": 5}, "expected up to dim / 2 = 4"),
        ({"rotated_pairs": 2, **LONGROPE}, "no scaling but the linear one"),
        ({"short_mscale": 1.1, **LONGROPE}, "go together"),
        ({"short_mscale": 1.1, "long_mscale": 1.2}, "need scale_type=longrope"),
        ({"short_mscale": 1.1, "long_mscale": 1.2, "attention_factor": 2, **LONGROPE}, "replace attention_factor"),
    ],
)
def test_rope_fields_that_contradict_each_other(fields, cause):
    with pytest.raises(InvalidInputError, match=cause):
        RopeParams(**{"dim": 8} | fields)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (torch.tensor(0.5), 0.5),
        (torch.nn.Parameter(torch.tensor([0.5], dtype=torch.bfloat16)), 0.5),
        (torch.tensor([0.5, 2]).view(2, 1, 1), (0.5, 2)),
        (np.array([0.5, 2], np.float32), (0.5, 2)),
        ([0.5, 2], (0.5, 2)),
    ],
)
def test_scales_as_checkpoints_store_them(given, expected):
    assert QuantConfig("FP8", given, given) == QuantConfig("FP8", expected, expected)
    assert QuantConfig("FP8", given).k_scale == expected


@pytest.mark.parametrize("scale", [[], [1, 0], [1, float("nan")], torch.ones(2, 2), "large"])
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(InvalidInputError, match="v_scale"):
        QuantConfig("FP8", v_scale=scale)
