"""Reads a model's configuration, in the forms that people ship and save it, into plain and typed fields."""

import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from attnmux.errors import InvalidInputError

Fields: TypeAlias = dict[str, Any]

_MAX_FILE_BYTES = 2**26

# A multimodal model keeps its language model's fields in one of these sections.
TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_TODAYS_NAMES = {
    "n_embd": "hidden_size",
    "d_model": "hidden_size",
    "n_head": "num_attention_heads",
    "n_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
    "global_rope_theta": "rope_theta",
    "local_rope_theta": "rope_local_base_freq",
    "rotary_pct": "partial_rotary_factor",
    "rope_pct": "partial_rotary_factor",
    "torch_dtype": "dtype",
    "type": "rope_type",
}
_WHOLE_NUMBERS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "attention_head_dim", "kv_channels", "rotary_dim", "mrope_section"),
    *("max_position_embeddings", "original_max_position_embeddings", "sliding_window", "max_window_layers"),
    *("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
    *("global_head_dim", "num_global_key_value_heads", "num_attention_heads_per_layer", "n_heads_in_group"),
    *("swa_head_dim", "swa_v_head_dim", "swa_num_attention_heads", "swa_num_key_value_heads", "hybrid_layer_pattern"),
)
_NUMBERS = (
    *("rope_theta", "rope_local_base_freq", "partial_rotary_factor", "factor", "attention_factor"),
    *("mscale", "mscale_all_dim", "beta_fast", "beta_slow", "short_mscale", "long_mscale", "swa_rope_theta"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "attn_logit_softcapping"),
)
_FLAGS = (
    *("truncate", "mrope_interleaved", "use_sliding_window", "multi_query", "new_decoder_architecture", "alibi"),
    *("attention_k_eq_v", "no_op", "replace_with_linear"),
)
_NAMES = ("model_type", "rope_type", "dtype")
_KNOWN_FIELDS = (
    *(*_WHOLE_NUMBERS, *_NUMBERS, *_FLAGS, *_NAMES, *_TODAYS_NAMES, *TEXT_SECTIONS, *_ROPE_SECTIONS),
    *("layer_types", "sliding_window_pattern"),
)


def load_config(source: Any) -> Mapping[str, Any]:
    """Gives a configuration's fields as they were written.

    Args:
        source: The path of a config.json or of its folder, a dict, or an object such as Transformers' configuration.

    Raises:
        InvalidInputError: The file cannot be read, or `source` has no named fields.
    """
    if isinstance(source, str | os.PathLike):
        return _load_file(Path(source))
    return as_mapping(source)


def read_config(source: Any) -> Fields:
    """Gives the language model's fields from anything that `load_config` takes.

    A nested `text_config` is flattened, older names become today's, and the numbers that attention needs are numbers
    even if the file quotes them. Null fields are dropped, except where null may mean that there is no RoPE.

    Raises:
        InvalidInputError: The configuration cannot be loaded, or a field has the wrong type.
    """
    fields = _clean(load_config(source))
    sections = [read_config(as_mapping(fields.pop(name), name)) for name in TEXT_SECTIONS if name in fields]
    if any("model_type" in section for section in sections):
        # The language model is then built from its section alone, and the outer sizes are those of other parts.
        fields = {name: value for name, value in fields.items() if name == "dtype"}
    for section in sections:
        fields |= section
    return fields


def as_mapping(source: Any, name: str = "the configuration") -> Mapping[str, Any]:
    """Gives the fields of a dict or an object. `name` is what an error calls it."""
    if isinstance(source, Mapping):
        return source
    if hasattr(source, "to_dict"):
        return as_mapping(source.to_dict(), name)
    if not any(hasattr(source, field) for field in _KNOWN_FIELDS):
        raise InvalidInputError(f"{name} must be an object with named fields, got {source!r:.80}")
    # The known fields may be properties. The others count too, since one of them may change the RoPE.
    known = {field: getattr(source, field) for field in _KNOWN_FIELDS if hasattr(source, field)}
    return {**getattr(source, "__dict__", {}), **known}


def positive_number(fields: Mapping[str, Any], name: str, default: Any = None) -> Any:
    """Gives a field that must be one positive number, and must be there unless it has a default."""
    value = fields.get(name, default)
    if value is None:
        raise InvalidInputError(
            f"the configuration has no {name}; if the file leaves it to the model's defaults, "
            "pass transformers.AutoConfig.from_pretrained(...) instead"
        )
    if isinstance(value, list) or value <= 0:
        raise InvalidInputError(f"{name} in the configuration must be one positive number, got {value!r:.80}")
    return value


def _load_file(path: Path) -> Mapping[str, Any]:
    try:
        if path.is_dir():
            path = path / "config.json"
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise InvalidInputError(f"{path} has more than {_MAX_FILE_BYTES >> 20} MiB, so it is no config.json")
    if not data.strip():
        raise InvalidInputError(f"{path} is empty")
    try:
        content = json.loads(data, object_pairs_hook=_without_conflicts)
    except InvalidInputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid JSON: {error}") from None
    return as_mapping(content, str(path))


def _without_conflicts(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    for name, value in pairs:
        if value is not fields[name] and value != fields[name]:  # NaN equals nothing, not even itself.
            raise InvalidInputError(f"the configuration gives {name} twice: {value!r:.40} and {fields[name]!r:.40}")
    return fields


def _clean(fields: Mapping[str, Any]) -> Fields:
    # Older names come first, so that today's overwrite them.
    older = [name for name in fields if name in _TODAYS_NAMES]
    others = [name for name in fields if name not in _TODAYS_NAMES]
    result: Fields = {}
    for name in older + others:
        value = fields[name]
        todays_name = _TODAYS_NAMES.get(name, name)
        is_null = value is None or (isinstance(value, str) and not value.strip())
        if not is_null:
            result[todays_name] = _typed(todays_name, name, value)
        elif todays_name == "rope_theta":
            result.setdefault(todays_name, None)
    return result


def _typed(todays_name: str, name: str, value: Any) -> Any:
    """Converts the value of a field that attention needs. Errors use `name`, which is the file's own."""
    if todays_name in _ROPE_SECTIONS:
        return _clean_rope_section(as_mapping(value, name))
    if todays_name in _NAMES:
        return str(value).strip().lower().removeprefix("torch.")
    convert: Callable[[str, object], object]
    if todays_name in _WHOLE_NUMBERS:
        convert = _whole_number
    elif todays_name in _NUMBERS:
        convert = _number
    elif todays_name in _FLAGS:
        convert = _flag
    else:
        return value
    if isinstance(value, list | tuple):
        return [convert(name, item) for item in value]
    return convert(name, value)


def _clean_rope_section(section: Mapping[str, Any]) -> Fields:
    """The section may hold one of its own for each type of layer. A null one stands for layers without RoPE."""
    result = _clean(section)
    for layer_type, value in section.items():
        if isinstance(value, Mapping):
            result[layer_type] = _clean(value)
        elif value is None and str(layer_type).endswith("_attention"):
            result[layer_type] = {"rope_theta": None}
    return result


def _parse_float(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _number(name: str, value: object) -> float:
    number = _parse_float(value)
    if not math.isfinite(number):
        raise InvalidInputError(f"{name} in the configuration must be a number, got {value!r:.80}")
    return number


def _whole_number(name: str, value: object) -> int:
    number = _parse_float(value)
    if not number.is_integer():
        raise InvalidInputError(f"{name} in the configuration must be a whole number, got {value!r:.80}")
    return int(number)


def _flag(name: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "1", "false", "0"):
        raise InvalidInputError(f"{name} in the configuration must be true or false, got {value!r:.80}")
    return text in ("true", "1")
