"""What a model's configuration means for attention: its RoPE and its shapes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from attnmux.configs.reader import read_config
from attnmux.errors import InvalidInputError, UnsupportedError

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_WITHOUT_ROPE = ("bert", "bloom", "gpt2", "gpt_bigcode", "gpt_neo", "mpt", "opt", "t5")
# Families whose files may omit rope_theta and mean 10,000. For one that isn't listed, that would be a guess.
_WITH_USUAL_THETA = """codegen deepseek_v2 deepseek_v3 falcon gemma gemma2 glm glm4 glm4_moe gpt_neox gptj granite llama
    mistral nemotron olmo olmo2 persimmon phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe stablelm starcoder2"""
_ROPE_KINDS = {"default": "none", "mrope": "none", "su": "longrope"} | {
    kind: kind for kind in ("linear", "dynamic", "llama3", "yarn", "longrope")
}
_KIND_FIELDS = {
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate", "attention_factor"),
    "longrope": ("short_factor", "long_factor", "attention_factor"),
}
_ROPE_FIELDS = {name for names in _KIND_FIELDS.values() for name in names} | {
    *("rope_type", "rope_theta", "factor", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    *("max_position_embeddings", "original_max_position_embeddings", "finetuned"),
}
# Files may omit what equals their family's default, and nested text_config sections usually do.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256, "sliding_window_pattern": 2},
    "gemma3 gemma3n": {
        "head_dim": 256,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    "mixtral phimoe qwen2_vl qwen2_5_vl": {"rope_theta": 1e6},
    "cohere llama4 mllama": {"rope_theta": 5e5},
    "gpt_oss": {"rope_theta": 1.5e5},
    "qwen3_vl qwen3_vl_moe": {"mrope_interleaved": True},
    "gpt_neox qwen3_next qwen3_5 qwen3_5_moe stablelm": {"partial_rotary_factor": 0.25},
    "glm glm4 glm4_moe nemotron persimmon phi": {"partial_rotary_factor": 0.5},
    "falcon gpt_bigcode": {"multi_query": True},
    "bloom": {"alibi": True},
}


def _number(fields: Mapping[str, Any], name: str, default: Any = None) -> Any:
    value = fields.get(name, default)
    if value is None:
        raise InvalidInputError(
            f"the configuration has no {name}; if the file leaves it to the model's defaults, "
            "pass transformers.AutoConfig.from_pretrained(...) instead"
        )
    if isinstance(value, list) or value <= 0:
        raise InvalidInputError(f"{name} in the configuration must be one positive number, got {value!r:.80}")
    return value


def _head_dim(fields: Mapping[str, Any]) -> int:
    for name in ("head_dim", "attention_head_dim", "kv_channels"):
        if name in fields:
            return int(_number(fields, name))
    return int(_number(fields, "hidden_size") // _number(fields, "num_attention_heads"))


def _with_defaults(source: Any) -> dict[str, Any]:
    fields = read_config(source)
    family = fields.get("model_type", "").removesuffix("_text")
    defaults = next((each for families, each in _FAMILY_DEFAULTS.items() if family in families.split()), {})
    theta = {"rope_theta": 1e4} if not family or family in _WITH_USUAL_THETA.split() else {}
    return theta | defaults | fields


def rope_fields(source: Any, layer_type: str | None = None) -> dict[str, Any]:
    """The keywords of `RopeParams` for a model, or for its layers of one type, such as "sliding_attention"."""
    fields = _with_defaults(source)
    if fields.get("model_type") in _WITHOUT_ROPE or fields.get("alibi"):
        raise InvalidInputError(f"this {fields.get('model_type', 'ALiBi')} model has no rotary embedding")
    own = _rope_section(fields, layer_type)
    name = own.get("rope_type", "default")
    if name not in _ROPE_KINDS:
        raise InvalidInputError(f"unknown kind of RoPE {name!r}; the known ones are {', '.join(_ROPE_KINDS)}")
    if own.get("mrope_interleaved", fields.get("mrope_interleaved")):
        raise UnsupportedError("mrope_interleaved is not supported: each axis must have one run of frequencies")
    if unknown := sorted(own.keys() - _ROPE_FIELDS):
        raise UnsupportedError(f"the configuration's RoPE has fields that attnmux would ignore: {', '.join(unknown)}")
    if "rope_type" not in own and own.get("factor", 1) != 1:
        raise InvalidInputError(f"the configuration's RoPE has factor={own['factor']} but no rope_type")
    if name == "mrope" and "mrope_section" not in own:
        raise InvalidInputError("the configuration's RoPE is mrope but has no mrope_section")
    kind = "longrope" if name == "yarn" and "long_factor" in own else _ROPE_KINDS[name]  # early Phi-3's spelling

    merged = fields | own
    dim = merged.get("qk_rope_head_dim") or merged.get("rotary_dim")
    result = {
        "dim": dim or int(_head_dim(fields) * _number(merged, "partial_rotary_factor", 1)),
        "theta": _number(merged, "rope_theta"),
        "scale_type": kind,
        "max_positions": fields.get("max_position_embeddings"),
        "mrope_section": own.get("mrope_section"),
        **{field: own.get(field) for field in _KIND_FIELDS.get(kind, ())},
    }
    if kind in _KIND_FIELDS:
        # Phi-3 keeps the original length at the top level, and Transformers lets that one win.
        original = _number(own | fields, "original_max_position_embeddings", result["max_positions"])
        result["original_max_positions"] = original
    if kind == "yarn" and "attention_factor" not in own:
        mscale, all_dim = own.get("mscale", 1), own.get("mscale_all_dim", 0)
        if (mscale, all_dim) != (1, 0) and not (own.get("mscale") and all_dim):
            raise UnsupportedError(
                "the configuration's YaRN has only one of mscale and mscale_all_dim, which Transformers ignores and "
                "DeepSeek's own code applies; give both, or attention_factor"
            )
    if kind == "longrope":
        if result["attention_factor"] is None and "factor" in own and original > 1:
            result["attention_factor"] = math.sqrt(1 + math.log(max(_number(own, "factor"), 1)) / math.log(original))
    elif kind == "yarn" and "factor" not in own:
        result["scale"] = _number(fields, "max_position_embeddings") / original
    elif kind != "none":
        result["scale"] = _number(own, "factor")
    return {field: value for field, value in result.items() if value is not None}


def _rope_section(fields: dict[str, Any], layer_type: str | None) -> dict[str, Any]:
    section: dict[str, Any] = fields.get("rope_parameters", {}) | fields.get("rope_scaling", {})
    by_type = {name: each for name, each in section.items() if isinstance(each, dict)}
    if by_type and (loose := sorted(section.keys() - by_type.keys() - {"rope_type"})):
        raise InvalidInputError(f"the configuration's RoPE is per layer type, but {', '.join(loose)} is in none")
    if not by_type and "rope_local_base_freq" in fields:
        by_type = {"full_attention": section, "sliding_attention": {"rope_theta": fields["rope_local_base_freq"]}}
    elif not by_type and fields.get("model_type") == "olmo3":  # its sliding layers are not scaled
        plain = {name: value for name, value in section.items() if name == "rope_theta"}
        by_type = {"full_attention": section, "sliding_attention": plain}
    if not by_type:  # a second theta is for some kind of layer that we can't tell
        return section | {name: value for name, value in fields.items() if name.endswith("_rope_theta")}
    if layer_type in by_type:
        return by_type[layer_type]
    first = next(iter(by_type.values()))
    if layer_type is None and all(each == first for each in by_type.values()):
        return first
    raise InvalidInputError(
        f"this model's RoPE differs by layer: layer_type must be one of {', '.join(by_type)}, got {layer_type!r}"
    )


class AttentionShapes(NamedTuple):
    """What decides the kernels that a model needs."""

    num_heads: int
    num_kv_heads: int
    head_dim: int  # MLA: that of the context phase
    dtype: torch.dtype | None  # None if the configuration doesn't say
    windows: tuple[int | None, ...]  # those in use, each once; None is a layer that sees everything
    logits_soft_cap: float | None
    alibi: bool
    mla: dict[str, int | None] | None  # the keywords of MLAParams


def attention_shapes(source: Any) -> AttentionShapes:
    """Reads them from anything that `read_config` takes."""
    fields = _with_defaults(source)
    heads = _number(fields, "num_attention_heads")
    one_kv_head = fields.get("multi_query") and not fields.get("new_decoder_architecture")
    kv_heads = 1 if one_kv_head else _number(fields, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise InvalidInputError(f"num_attention_heads={heads} is no multiple of num_key_value_heads={kv_heads}")
    mla = None
    if "kv_lora_rank" in fields:
        sizes = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
        mla = {"q_lora_rank": fields.get("q_lora_rank"), **{name: _number(fields, name) for name in sizes}}
    dtype = fields.get("dtype", "auto")
    if dtype != "auto" and dtype not in _DTYPES:
        raise InvalidInputError(f"dtype in the configuration must be one of {', '.join(_DTYPES)}, got {dtype!r}")
    return AttentionShapes(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=mla["qk_nope_head_dim"] + mla["qk_rope_head_dim"] if mla else _head_dim(fields),
        dtype=_DTYPES.get(dtype),
        windows=_windows(fields),
        logits_soft_cap=_number(fields, "attn_logit_softcapping") if fields.get("attn_logit_softcapping") else None,
        alibi=fields.get("alibi", False),
        mla=mla,
    )


def _windows(fields: dict[str, Any]) -> tuple[int | None, ...]:
    if not fields.get("sliding_window") or not fields.get("use_sliding_window", True):
        return (None,)
    window = _number(fields, "sliding_window")
    if "layer_types" in fields:
        kinds = fields["layer_types"]
        if not isinstance(kinds, list | tuple):
            raise InvalidInputError(f"layer_types in the configuration must be a list, got {kinds!r:.80}")
        sliding = {str(kind).strip().lower() == "sliding_attention" for kind in kinds}
    elif "max_window_layers" in fields:  # the layers before it see everything
        first = fields["max_window_layers"] and _number(fields, "max_window_layers")
        sliding = {first <= 0, first < _number(fields, "num_hidden_layers")}
    else:
        sliding = {True, "sliding_window_pattern" not in fields}
    return tuple(window if slides else None for slides in sorted(sliding))
