"""What attnmux knows of the common model families, so that it can read their files without Transformers.

These tables need not grow. The RoPE of any other family is checked against the model itself, in `observed.py`.
"""

from typing import Any

from attnmux.configs.reader import Fields, positive_number, read_config

# Their files may omit rope_theta and mean 10,000. For a family that is not listed, that would be a guess.
_WITH_USUAL_THETA = (
    *("codegen", "deepseek_v2", "deepseek_v3", "falcon", "gemma", "gemma2", "glm", "glm4", "glm4_moe", "gpt_neox"),
    *("gptj", "granite", "llama", "mistral", "nemotron", "olmo", "olmo2", "persimmon", "phi", "phi3", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe", "stablelm", "starcoder2"),
)
# Every layer of these applies the RoPE that their fields describe.
WELL_KNOWN = (
    *_WITH_USUAL_THETA,
    *("cohere", "gemma3", "gpt_oss", "mixtral", "olmo3", "phimoe", "qwen2_vl", "qwen2_5_vl"),
)
# The other well-known families ignore a field that asks them to rotate only a part of each head.
_ROTATING_IN_PART = (
    *("codegen", "glm", "glm4", "glm4_moe", "gpt_neox", "gptj"),
    *("nemotron", "persimmon", "phi", "phi3", "stablelm"),
)
WITHOUT_ROPE = ("bert", "bloom", "gpt2", "gpt_bigcode", "gpt_neo", "mpt", "nemotron_h", "opt", "t5")

_GPT_OSS_SCALING = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
# Files may omit what equals their family's default, and nested text_config sections usually do.
_DEFAULTS: dict[tuple[str, ...], Fields] = {
    _WITH_USUAL_THETA: {"rope_theta": 1e4},
    ("gemma", "gemma2", "gemma3", "gemma3n", "gemma4"): {"head_dim": 256},
    ("glm", "glm4", "qwen3"): {"head_dim": 128},
    ("deepseek_v2", "deepseek_v3"): {"qk_rope_head_dim": 64},
    ("codegen", "gptj"): {"rotary_dim": 64},
    ("phi3",): {"original_max_position_embeddings": 4096},
    ("gemma4",): {"sliding_window_pattern": 6, "global_head_dim": 512, "attention_k_eq_v": False},
    ("gemma2",): {"sliding_window_pattern": 2},
    ("gemma3", "gemma3n"): {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
    ("mixtral", "phimoe", "qwen2_vl", "qwen2_5_vl"): {"rope_theta": 1e6},
    ("cohere", "llama4", "mllama"): {"rope_theta": 5e5},
    ("gpt_oss",): {"rope_theta": 1.5e5, "head_dim": 64, "rope_scaling": _GPT_OSS_SCALING},
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"): {"mrope_interleaved": True},
    ("gpt_neox", "qwen3_next", "qwen3_5", "qwen3_5_moe", "stablelm"): {"partial_rotary_factor": 0.25},
    ("glm", "glm4", "glm4_moe", "nemotron", "persimmon", "phi"): {"partial_rotary_factor": 0.5},
    ("falcon", "gpt_bigcode"): {"multi_query": True},
    ("bloom",): {"alibi": True},
}
# The same for the one field that belongs inside the RoPE's section.
DEFAULT_MROPE_SECTIONS = {
    "qwen3_vl": [24, 20, 20],
    "qwen3_vl_moe": [24, 20, 20],
    "qwen3_5": [11, 11, 10],
    "qwen3_5_moe": [11, 11, 10],
}


def family_of(fields: Fields) -> str:
    """The model's family, or "" if the configuration names none."""
    return str(fields.get("model_type", "")).removesuffix("_text")


def is_well_known(fields: Fields) -> bool:
    """Whether the model is known to apply the RoPE that its fields describe."""
    family = family_of(fields)
    rotates_in_part = fields.get("partial_rotary_factor", 1) != 1 or "rotary_dim" in fields
    return family in WELL_KNOWN and (family in _ROTATING_IN_PART or not rotates_in_part)


def read_with_defaults(source: Any) -> Fields:
    """The same as `read_config`, with the family's defaults for what the configuration omits."""
    fields = read_config(source)
    family = family_of(fields)
    defaults: Fields = {} if family else {"rope_theta": 1e4}
    for families, values in _DEFAULTS.items():
        if family in families:
            defaults |= values
    if "rope_parameters" in fields:  # That is the same section, under its new name.
        defaults.pop("rope_scaling", None)
    return defaults | fields


def head_dim_of(fields: Fields) -> int:
    """The size of a head, which some families state under a name of their own and most do not state."""
    for name in ("head_dim", "attention_head_dim", "kv_channels"):
        if name in fields:
            return int(positive_number(fields, name))
    return int(positive_number(fields, "hidden_size") // positive_number(fields, "num_attention_heads"))
