"""The configuration types on their own."""

import pytest

from attnmux import InvalidInputError, MLAParams, PositionalEmbeddingParams, RopeParams, RotaryScalingType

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
